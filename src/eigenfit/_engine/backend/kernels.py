"""The replacements for the primitives. `native` and `fused` put theirs here."""

import os
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache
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
# Each tries one of those on a backend, as it would be before an ordinary call.
FUSED_TRIALS: list[Callable[[Any], object]] = []


def chosen_kernels() -> str:
    return os.environ.get("EIGENFIT_KERNELS") or "auto"


@dataclass
class Trust:
    """What has been tried on one device. One failure ends the trust in all of its kernels."""

    device: str
    is_intact: bool
    passed: set[Hashable] = field(default_factory=set)

    def allows(self, name: str, form: Hashable, is_right: Callable[[], bool]) -> bool:
        """Whether a kernel may run in this `form`. The first time, `is_right` tries it."""
        if self.is_intact and (name, form) not in self.passed:
            try:
                fault = None if is_right() else "gave a wrong answer"
            except MemoryError:
                raise
            except Exception as error:
                # Compilers and drivers each have their own exceptions.
                fault = f"could not run ({error})"
            if fault is None:
                self.passed.add((name, form))
            elif self.is_intact:
                self.is_intact = False
                warnings.warn(
                    f"eigenfit's kernel for {name} {fault} when it was tried on {self.device}. "
                    "That device now takes the standard path, which is as accurate but slower. "
                    "Please report this.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return self.is_intact


@cache
def trust_in(device: str) -> Trust:
    return Trust(device, chosen_kernels() != STANDARD)


class Fusing(Protocol):
    """What a backend needs for the primitives in `fused`."""

    @property
    def trust(self) -> Trust: ...

    @property
    def processors(self) -> int: ...

    @property
    def has_tensor_cores(self) -> bool:
        """For float64."""

    def launch(self, source: str, name: str, blocks: int, threads: int, *args: Any) -> None:
        """Run a CUDA kernel. An array or `None` is passed as a `Matrix`, and numbers in 64 bits."""

    def joined_rows(self, x: Array, y: Any, shift: Any, factors: Any, dtype: DType) -> Array:
        """[x - shift, y - shift, 1] * factors, with zeros wherever the factor is zero.

        Every array has two axes, and all but x may be `None`.
        """

    def lower_product(self, rows: Array) -> Array:
        """The lower triangle of `rows.mT @ rows`."""
