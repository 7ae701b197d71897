"""The summary of the rows, least squares and the eigenproblem, written once for every backend."""
