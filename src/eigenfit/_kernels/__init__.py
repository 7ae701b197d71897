"""Pure, fixed-shape, batched functions of arrays.

Everything is kept as a matrix behind the batch axes, so that it broadcasts without reshaping:
a value per column is (..., 1, p), per row (..., n, 1), and per problem (..., 1, 1). Only loop
flags have the bare batch shape.
"""
