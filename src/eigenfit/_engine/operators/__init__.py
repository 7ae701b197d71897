"""Symmetric matrices as the eigen solvers see them: formed on request, or only multiplied by."""

from .data import DataGram, RemainderGram, scaled_gram
from .given import GivenMatrix, RelayedMatrix
from .iteration import Operator

__all__ = ["DataGram", "GivenMatrix", "Operator", "RelayedMatrix", "RemainderGram", "scaled_gram"]
