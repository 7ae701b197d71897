"""Least squares. `solve.py` is the outline."""
