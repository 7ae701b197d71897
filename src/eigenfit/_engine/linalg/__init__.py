"""Small matrices, tolerances, double-word arithmetic, exact products and Lanczos.

Functions here and in the solvers are pure, batched and of fixed shape. Every value is a matrix
behind the batch axes, so that it broadcasts without reshaping: a value for each column is
(..., 1, p), for each row (..., n, 1), and for each problem (..., 1, 1). Only the flags of loops
have the bare batch shape.
"""
