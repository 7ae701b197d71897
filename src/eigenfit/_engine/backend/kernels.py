"""The replacements for the primitives. `native` and `fused.py` put theirs here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from .types import Array, DType

STANDARD = "standard"

Primitives: TypeAlias = Mapping[str, Callable[..., Any]]


@dataclass
class Kernels:
    name: str = STANDARD
    primitives: Primitives = field(default_factory=dict)
    """They take and return NumPy arrays."""


HOST_KERNELS = Kernels()
FUSED_PRIMITIVES: dict[str, Callable[..., Any]] = {}


class Fusing(Protocol):
    """What a backend needs for those. Every array has two axes, and all but x may be `None`."""

    def joined_rows(self, x: Array, y: Any, shift: Any, factors: Any, dtype: DType) -> Array:
        """[x - shift, y - shift, 1] * factors, with zeros wherever the factor is zero."""

    def joined_grams(
        self, x: Array, y: Any, shift: Any, factors: Any, dtype: DType
    ) -> Array | None:
        """The Gram matrices of short runs of those rows, or `None` if they are too wide."""

    def row_squares(self, values: Array) -> Array: ...
