"""From users' arrays and frames to a checked source and its labels."""

from .frames import Labels
from .problem import Origin, Problem, open_problem

__all__ = ["Labels", "Origin", "Problem", "open_problem"]
