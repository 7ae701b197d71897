"""Filling gaps by Bayesian PCA. `solve.py` is the outline."""
