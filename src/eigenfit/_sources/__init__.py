"""Passes over data, wherever it lives: in memory, on disk, in Dask or in a sparse matrix."""

from .base import Source
from .gram import DataGram, GivenMatrix, Operator, RemainderGram
from .streamed import DiskArray, StreamedSource

__all__ = [
    "DataGram",
    "DiskArray",
    "GivenMatrix",
    "Operator",
    "RemainderGram",
    "Source",
    "StreamedSource",
]
