"""How the levels of two factors lie within each other, from a code for each row."""

import numpy as np


def partners_of(codes: np.ndarray, size: int, others: np.ndarray) -> np.ndarray:
    """For each level, the other factor's level in one of its rows."""
    partners = np.zeros(size, others.dtype)
    partners[codes] = others
    return partners


def is_nested(codes: np.ndarray, size: int, coarser: np.ndarray) -> bool:
    """Whether each level lies within one of the `coarser` factor's."""
    return np.array_equal(partners_of(codes, size, coarser).take(codes), coarser)
