"""The public functions and their results, which compose the solvers of `_core`."""
