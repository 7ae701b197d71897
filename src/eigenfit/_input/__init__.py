"""From users' arrays and frames to a checked source and its labels."""

from .frames import Labels
from .problem import Problem, open_problem

__all__ = ["Labels", "Problem", "open_problem"]
