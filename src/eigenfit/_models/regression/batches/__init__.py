"""Many regressions from one table, as a batch: one for each group, or for each response."""
