"""CuPy: the input's device, fused sweeps, silent solvers, and cuSOLVER's size limits."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import array_api_compat.cupy
import cupy
import cupyx
import numpy as np

from . import _cuda
from .base import Backend, without_bfloat16
from .kernels import FUSED_PRIMITIVES
from .trees import spans
from .types import DType, Native

# Batched eigh takes about a thousand values of workspace for each matrix, however small, and counts
# them in 32 bits. This many matrices need under a gigabyte.
MAX_BATCHED_EIGH = 2**15
# The batched routine is Jacobi's method, built for small matrices.
MAX_BATCHED_EIGH_ORDER = 32
# Batched QR takes the matrices in turn, which with this many for each column is the slower way.
MATRICES_PER_COLUMN = 4
# Data-centre GPUs take twice as long in float64, and the others 32 or 64 times.
MAX_FLOAT64_SLOWDOWN = 4


@cache
def _check_compiler() -> None:
    try:
        cupy.zeros(1) + 1
    except (RuntimeError, OSError, ImportError) as error:
        raise RuntimeError(
            f"CuPy cannot compile a kernel ({error}). Install the CUDA toolkit's parts with "
            'pip install "cupy-cuda12x[ctk]" (CUDA 13: "cupy-cuda13x[ctk]")'
        ) from error


class CupyBackend(Backend):
    """`device` is the GPU's number, or `None` for whichever is current."""

    # cuSOLVER's eigensolver has been reported to fail above about this order.
    max_eigh_order = 25_000
    flushes_subnormals = True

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
        _check_compiler()
        return cls(array_api_compat.cupy)

    def devices(self) -> list[str]:
        runtime = cupy.cuda.runtime
        names = (runtime.getDeviceProperties(i)["name"] for i in range(runtime.getDeviceCount()))
        return [f"cuda:{i} {name.decode()}" for i, name in enumerate(names)]

    @property
    def device_name(self) -> str:
        return self.devices()[int(cupy.cuda.Device(self.device).id)].partition(" ")[2]

    @property
    def accelerator(self) -> bool:
        return True

    @property
    def widest_float(self) -> DType:
        return np.float64

    @property
    def widens_freely(self) -> bool:
        slowdown = cupy.cuda.Device(self.device).attributes["SingleToDoublePrecisionPerfRatio"]
        return bool(slowdown <= MAX_FLOAT64_SLOWDOWN)

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        return FUSED_PRIMITIVES.get(primitive)

    joined_rows = staticmethod(_cuda.joined_rows)
    joined_grams = staticmethod(_cuda.joined_grams)

    def row_squares(self, values: Native) -> Native:
        return _cuda.squares(values, -1)

    def column_squares(self, values: Native) -> Native:
        return _cuda.squares(values, -2)

    def positive_tally(self, values: Native) -> tuple[Native, Native]:
        return _cuda.positive_tally(values)

    def matmul(self, a: Native, b: Native) -> Native:
        return _cuda.stacked_product(a, b)

    def at_least(self, array: Native, floor: float) -> Native:
        return cupy.maximum(array, floor)

    def at_most(self, array: Native, ceiling: float) -> Native:
        return cupy.minimum(array, ceiling)

    def cast(self, array: Native, dtype: DType) -> Native:
        widens = array.dtype == np.float32 and dtype == np.float64
        return _cuda.widened(array) if widens else array.astype(dtype, copy=False)

    def memory(self) -> int:
        return int(cupy.cuda.Device(self.device).mem_info[1])

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    # CuPy makes arrays on the current device, whatever `device=` says; `scope` selects it.
    _new_on = None

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        with cupy.cuda.Device(self.device):
            return cupy.asarray(without_bfloat16(array), dtype=dtype)

    def on_device(self, device: Any) -> Self:
        if isinstance(device, str):
            device = int(device.removeprefix("cuda").removeprefix(":") or 0)
        with cupy.cuda.Device(int(device)):
            return self.of(cupy.zeros(1))

    def put(self, array: Native) -> Native:
        with cupy.cuda.Device(self.device):
            return cupy.asarray(array)

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.asarray(cupy.asnumpy(array))

    def compact(self, array: Native) -> Native:
        return cupy.asarray(array, order="C")

    def wait(self, array: Native) -> None:
        array.device.synchronize()

    def qr_factor(self, matrix: Native) -> Native:
        *batch, rows, columns = matrix.shape
        if rows >= columns and math.prod(batch) > MATRICES_PER_COLUMN * columns:
            return self.gram_schmidt_factor(matrix)
        return cupy.linalg.qr(matrix, mode="r")

    def eigh(self, matrix: Native) -> tuple[Native, Native]:
        if matrix.ndim == 2:
            return super().eigh(matrix)
        order = matrix.shape[-1]
        stack = matrix.reshape(math.prod(matrix.shape[:-2]), order, order)
        if order > MAX_BATCHED_EIGH_ORDER:
            groups = list(stack)
        else:
            groups = [stack[start:stop] for start, stop in spans(len(stack), MAX_BATCHED_EIGH)]
        values, vectors = map(cupy.concatenate, zip(*map(cupy.linalg.eigh, groups), strict=True))
        return values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        # Checking a solver's status would wait for the device; its output is checked instead.
        with cupy.cuda.Device(self.device), cupyx.errstate(linalg="ignore"), super().scope():
            yield
