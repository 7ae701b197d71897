"""`python -m eigenfit bench`. The project's own benchmarks run the same cases."""
