"""Arithmetic on columns of integers that float64 would round, such as times in nanoseconds."""

import ast
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._data.integers import LARGE, would_blur


class Shifted(NamedTuple):
    """`origin + offsets`, which are never added while that can be helped."""

    origin: float
    offsets: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if np.ndim(value):
            return cls(0.0, value)
        return cls.about(Fraction(value if type(value) is int else float(value)), 0.0)

    @classmethod
    def about(cls, origin: Fraction, offsets: Any) -> Self:
        """What rounding takes from the origin goes to the offsets."""
        return cls(float(origin), offsets + float(origin - Fraction(float(origin))))

    def rounded(self, must_be_harmless: bool) -> np.ndarray:
        values = np.asarray(self.origin + self.offsets)
        if must_be_harmless:
            extent = np.nanmax(self.offsets) - np.nanmin(self.offsets)
            if would_blur(self.origin, extent):
                raise ValueError(
                    f"numbers near {self.origin:.3g} that span only {extent:.3g} would be rounded. "
                    "Subtract a start first, as in I(t - min(t)) or center(t)"
                )
        return values


def exactly(op: type, operands: list[Any]) -> Shifted | np.ndarray | None:
    """A sum, a difference or a multiple; `None` for anything else."""
    if len(operands) != 2:
        return None
    a, b = map(Shifted.of, operands)
    if op in (ast.Add, ast.Sub):
        sign = 1 if op is ast.Add else -1
        found = Shifted.about(
            Fraction(a.origin) + sign * Fraction(b.origin), a.offsets + sign * b.offsets
        )
        is_cancelled = abs(found.origin) < min(abs(a.origin), abs(b.origin), LARGE)
        return found.rounded(False) if is_cancelled else found
    a, b = (b, a) if op is ast.Mult and not np.ndim(a.offsets) else (a, b)
    if op not in (ast.Mult, ast.Div) or np.ndim(b.offsets) or not b.origin:
        return None
    factor = Fraction(b.origin) ** (1 if op is ast.Mult else -1)
    return Shifted.about(Fraction(a.origin) * factor, a.offsets * float(factor))
