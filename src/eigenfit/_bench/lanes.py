"""A backend and a float type to race in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigenfit._engine.backend import HOST, Backend, Native, T, backend_of, leaves, move, to_numpy
from eigenfit._engine.linalg.precision import DOUBLE, SINGLE, Precision

DTYPES = ("float64", "float32")


@dataclass(frozen=True)
class Lane:
    backend: Backend
    dtype: str
    quick: bool = False
    """Whether to use small sizes, which check the answers and measure nothing."""

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def contract(self) -> Precision:
        return SINGLE if self.dtype == "float32" else DOUBLE

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def rounded(self, array: Any) -> np.ndarray:
        """`array` in this lane's float type, on the host."""
        return np.asarray(array, dtype=self.dtype)

    def put(self, array: Any) -> Native:
        return self.wait(move(array, self.backend))

    def wait(self, answer: T) -> T:
        """Return `answer` once the device has finished it."""
        for array in leaves(answer) if self.backend is not HOST else ():
            backend_of(array).wait(array)
        return answer

    def run(self, function: Callable[..., T], *arrays: Native) -> Callable[[], T]:
        """`function(*arrays)` as its library runs it best: compiled if it compiles."""

        def run() -> T:
            with self.backend.scope():
                return self.backend.run(function, *arrays)

        return run


def host(array: Any) -> np.ndarray:
    return np.asarray(to_numpy(array), dtype=np.float64)
