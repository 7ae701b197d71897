"""A backend and a float type to run a race in."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eigenfit._backend import backend_named, leaves, move, to_numpy

# The accuracy contract, which every timed answer of ours must meet.
COEF_ERROR = {"float64": 1e-10, "float32": 1e-4}
VARIANCE_ERROR = {"float64": 1e-8, "float32": 1e-3}


@dataclass(frozen=True)
class Lane:
    name: str
    dtype: str
    gpu: bool = False

    def __str__(self):
        return f"{self.name}-{self.dtype}"

    @cached_property
    def backend(self):
        backend = backend_named(self.name)
        backend.enable_float64()
        if self.gpu and self.name == "torch":
            return type(backend).of(backend.xp.zeros(1, device="cuda"))
        return backend

    @property
    def xp(self):
        return self.backend.xp

    @property
    def coef_error(self):
        return COEF_ERROR[self.dtype]

    @property
    def variance_error(self):
        return VARIANCE_ERROR[self.dtype]

    def rounded(self, array):
        """`array` in this lane's float type, on the host."""
        return np.asarray(array, dtype=self.dtype)

    def put(self, array):
        return self.wait(move(array, self.backend))

    def wait(self, answer):
        """Return `answer` once the device has finished it."""
        for array in leaves(answer):
            if self.name != "numpy" and not isinstance(array, np.ndarray | np.generic):
                self.backend.wait(array)
        return answer

    def peer(self, function):
        """`function` as its library runs it best: compiled for JAX, at full precision."""
        if self.name == "jax":
            import jax

            function = jax.jit(function)

        def run(*arrays):
            with self.backend.scope():
                return function(*arrays)

        return run

    def release(self):
        """Hand cached GPU memory back, for the next library."""
        if self.name == "cupy":
            import cupy

            cupy.get_default_memory_pool().free_all_blocks()
        elif self.name == "torch" and self.gpu:
            import torch

            torch.cuda.empty_cache()


def host(array):
    return np.asarray(to_numpy(array), dtype=np.float64)
