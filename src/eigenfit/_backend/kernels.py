"""The compiled kernels in use for host memory. `_native` puts them here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

STANDARD = "standard"

Primitives: TypeAlias = Mapping[str, Callable[..., Any]]


@dataclass
class Kernels:
    name: str = STANDARD
    primitives: Primitives = field(default_factory=dict)
    """They take and return NumPy arrays."""


HOST_KERNELS = Kernels()
