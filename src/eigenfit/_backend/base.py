"""A backend: what the Array API standard lacks, with defaults written in the standard alone."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from .linalg import LinearAlgebra
from .scheduling import Scheduling


class Backend(LinearAlgebra, Scheduling):
    """One array library on one device. Any conforming library works through the defaults."""

    primitives: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    """Faster versions of the functions in `_primitives`, by name. Each takes the same arguments,
    and may return `NotImplemented` to leave a case to the default."""
