"""Principal axes. `solve.py` is the outline for data, and `given.py` for a covariance matrix."""
