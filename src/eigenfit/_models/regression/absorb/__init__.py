"""Least squares with the effects of factors absorbed. `solve.py` is the outline."""
