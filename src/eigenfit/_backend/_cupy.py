"""CuPy: the input's device, silent solvers, and cuSOLVER's size limits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import array_api_compat.cupy
import cupy
import cupyx
import numpy as np

from .base import Backend
from .trees import spans
from .types import DType, Native

# Batched eigh counts its workspace in 32 bits and overflowed near two million 4 x 4 matrices.
MAX_BATCHED_EIGH_VALUES = 2**22
# The batched routine is Jacobi's method, built for small matrices.
MAX_BATCHED_EIGH_ORDER = 32


class CupyBackend(Backend):
    """`device` is the GPU's number, or `None` for whichever is current."""

    # cuSOLVER's eigensolver has been reported to fail above about this order.
    max_eigh_order = 25_000

    @classmethod
    def of(cls, array: Native) -> Self:
        return cls(array_api_compat.cupy, array.device.id)

    @classmethod
    def default(cls) -> Self:
        try:
            cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(
                f"CuPy found no CUDA GPU with a working driver ({error}). "
                "Install the NVIDIA driver, and check it with nvidia-smi"
            ) from error
        return cls(array_api_compat.cupy)

    def devices(self) -> list[str]:
        runtime = cupy.cuda.runtime
        names = (runtime.getDeviceProperties(i)["name"] for i in range(runtime.getDeviceCount()))
        return [f"cuda:{i} {name.decode()}" for i, name in enumerate(names)]

    @property
    def accelerator(self) -> bool:
        return True

    @property
    def widest_float(self) -> DType:
        return np.float64

    def memory(self) -> int:
        return int(cupy.cuda.Device(self.device).mem_info[1])

    # CuPy makes arrays on the current device, whatever `device=` says; `scope` selects it.
    _new_on = None

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        with cupy.cuda.Device(self.device):
            return cupy.asarray(array, dtype=dtype)

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.asarray(cupy.asnumpy(array))

    def compact(self, array: Native) -> Native:
        return cupy.asarray(array, order="C")

    def wait(self, array: Native) -> None:
        array.device.synchronize()

    def qr_factor(self, matrix: Native) -> Native:
        return cupy.linalg.qr(matrix, mode="r")

    def eigh(self, matrix: Native) -> tuple[Native, Native]:
        if matrix.ndim == 2:
            return super().eigh(matrix)
        order = matrix.shape[-1]
        stack = matrix.reshape(math.prod(matrix.shape[:-2]), order, order)
        if order > MAX_BATCHED_EIGH_ORDER:
            groups = list(stack)
        else:
            step = MAX_BATCHED_EIGH_VALUES // order**2
            groups = [stack[start:stop] for start, stop in spans(len(stack), step)]
        values, vectors = map(cupy.concatenate, zip(*map(cupy.linalg.eigh, groups), strict=True))
        return values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        # Checking a solver's status would wait for the device; its output is checked instead.
        with cupy.cuda.Device(self.device), cupyx.errstate(linalg="ignore"):
            yield
