"""Least squares and principal axes of a source, with more passes only where they are needed."""
