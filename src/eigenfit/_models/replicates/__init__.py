"""Which rows are measurements of one sample."""

from .near_copies import MOST_COPIES
from .search import SKETCH_COLUMNS, classes_of, find_replicates

__all__ = ["MOST_COPIES", "SKETCH_COLUMNS", "classes_of", "find_replicates"]
