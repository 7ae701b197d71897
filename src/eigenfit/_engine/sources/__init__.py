"""Blocks of rows from memory, from disk, from Dask or from a sparse matrix. No statistics."""

from .base import Source, UnusableDataError
from .streamed import DiskArray, StreamedSource

__all__ = ["DiskArray", "Source", "StreamedSource", "UnusableDataError"]
