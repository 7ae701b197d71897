"""A backend: what the Array API standard lacks, with defaults written in the standard alone."""

from collections.abc import Callable
from typing import Any

from .kernels import STANDARD
from .linalg import LinearAlgebra
from .relay import Relay
from .scheduling import Scheduling


class Backend(LinearAlgebra, Scheduling, Relay):
    """One array library on one device. Any conforming library works through the defaults."""

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        """A faster version of the function of this name in `_primitives`, if there is one.

        It takes the same arguments, and may return `NotImplemented` to leave a case to the default.
        """
        return None

    @property
    def kernels(self) -> str:
        """Which compiled kernels stand in for the primitives."""
        return STANDARD

    @property
    def has_kernels(self) -> bool:
        return self.kernels != STANDARD

    @property
    def widens_freely(self) -> bool:
        """Whether a pass over float32 data costs no more in float64."""
        return self.has_kernels
