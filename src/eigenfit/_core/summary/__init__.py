"""What the solvers start from: counts, means, and a Gram matrix or a triangular factor."""
