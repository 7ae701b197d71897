"""Robust and clustered standard errors. `solve.py` is the outline."""
