"""CuPy: the input's device, fused sweeps, silent solvers, and cuSOLVER's size limits."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self, cast

import cupy
import cupyx
import numpy as np

from . import _cuda, _cupy_namespace
from .base import Backend, without_bfloat16
from .kernels import FUSED_PRIMITIVES, FUSED_TRIALS, STANDARD, Trust, trust_in
from .types import DType, Namespace, Native

NAMESPACE = cast(Namespace, _cupy_namespace)

# The batched eigensolver is Jacobi's method, built for small matrices.
MAX_BATCHED_EIGH_ORDER = 32
# Batched QR takes the matrices in turn, which with this many for each column is the slower way.
MATRICES_PER_COLUMN = 4
# Data-centre GPUs take twice as long in float64, and the others 32 or 64 times.
MAX_FLOAT64_SLOWDOWN = 4
# A pass holds temporaries as large as this many blocks.
WORKING_BLOCKS = 6
# From this compute capability on, the first kind have tensor cores for it.
TENSOR_CAPABILITY = 80


@cache
def _check_compiler() -> None:
    try:
        cupy.zeros(1) + 1
    except (RuntimeError, OSError, ImportError) as error:
        raise RuntimeError(
            f"CuPy cannot compile a kernel ({error}). Install the CUDA toolkit's parts with "
            'pip install "cupy-cuda12x[ctk]" (CUDA 13: "cupy-cuda13x[ctk]")'
        ) from error


class _Card(NamedTuple):
    memory: int
    processors: int
    capability: int
    float64_slowdown: int


@cache
def _card(number: int) -> _Card:
    """CuPy asks the driver for every attribute whenever it is asked for one."""
    device = cupy.cuda.Device(number)
    attributes = device.attributes
    return _Card(
        memory=int(device.mem_info[1]),
        processors=int(attributes["MultiProcessorCount"]),
        capability=int(device.compute_capability),
        float64_slowdown=int(attributes["SingleToDoublePrecisionPerfRatio"]),
    )


class CupyBackend(Backend):
    """`device` is the GPU's number, or `None` for whichever is current."""

    name = "cupy"
    flushes_subnormals = True

    @classmethod
    def of(cls, array: Native) -> Self:
        return cls(NAMESPACE, array.device.id)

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
        return cls(NAMESPACE)

    def devices(self) -> list[str]:
        runtime = cupy.cuda.runtime
        names = (runtime.getDeviceProperties(i)["name"] for i in range(runtime.getDeviceCount()))
        return [f"cuda:{i} {name.decode()}" for i, name in enumerate(names)]

    @property
    def _number(self) -> int:
        return int(cupy.cuda.Device(self.device).id)

    @property
    def device_name(self) -> str:
        return self.devices()[self._number].partition(" ")[2]

    @property
    def accelerator(self) -> bool:
        return True

    @property
    def widest_float(self) -> DType:
        return np.float64

    @property
    def widens_freely(self) -> bool:
        return _card(self._number).float64_slowdown <= MAX_FLOAT64_SLOWDOWN

    @property
    def trust(self) -> Trust:
        return trust_in(f"cuda:{self._number}")

    @property
    def _has_sweeps(self) -> bool:
        """Whether the simple kernels of `_cuda` may run, on which the others depend."""
        return self.trust.allows("sweeps", None, _cuda.are_right)

    @property
    def processors(self) -> int:
        return _card(self._number).processors

    @property
    def has_tensor_cores(self) -> bool:
        return self.widens_freely and _card(self._number).capability >= TENSOR_CAPABILITY

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        return FUSED_PRIMITIVES.get(primitive) if self._has_sweeps else None

    @property
    def kernels(self) -> str:
        with self.scope():
            for trial in FUSED_TRIALS:
                trial(self)
            if not self._has_sweeps:
                return STANDARD
        return "cuda-tensor" if self.has_tensor_cores else "cuda"

    has_kernels = False

    launch = staticmethod(_cuda.launch)
    joined_rows = staticmethod(_cuda.joined_rows)
    lower_product = staticmethod(_cuda.lower_product)

    def row_squares(self, values: Native) -> Native:
        return _cuda.squares(values, -1) if self._has_sweeps else super().row_squares(values)

    def column_squares(self, values: Native) -> Native:
        return _cuda.squares(values, -2) if self._has_sweeps else super().column_squares(values)

    def positive_tally(self, values: Native) -> tuple[Native, Native]:
        return _cuda.positive_tally(values) if self._has_sweeps else super().positive_tally(values)

    def matmul(self, a: Native, b: Native) -> Native:
        return _cuda.stacked_product(a, b) if self._has_sweeps else a @ b

    def at_least(self, array: Native, floor: float) -> Native:
        return cupy.maximum(array, floor)

    def at_most(self, array: Native, ceiling: float) -> Native:
        return cupy.minimum(array, ceiling)

    def cast(self, array: Native, dtype: DType) -> Native:
        widens = array.dtype == np.float32 and dtype == np.float64 and self._has_sweeps
        return _cuda.widened(array) if widens else array.astype(dtype, copy=False)

    def memory(self) -> int:
        with cupy.cuda.Device(self.device):
            return int(cupy.get_default_memory_pool().get_limit() or _card(self._number).memory)

    def free_memory(self) -> int:
        with cupy.cuda.Device(self.device):
            used = int(cupy.get_default_memory_pool().used_bytes())
        return max(self.memory() - used - 8 * WORKING_BLOCKS * self.block_values, 0)

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    # CuPy makes arrays on the current device, whatever `device=` says; `scope` selects it.
    _new_on = None

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        with cupy.cuda.Device(self.device):
            return _cuda.uploaded(without_bfloat16(array), dtype)

    def from_scipy(self, matrix: Any) -> Any:
        from cupyx.scipy.sparse import csr_matrix

        with cupy.cuda.Device(self.device):
            return csr_matrix(matrix)

    def on_device(self, device: Any) -> Self:
        if isinstance(device, str):
            device = int(device.removeprefix("cuda").removeprefix(":") or 0)
        with cupy.cuda.Device(int(device)):
            return self.of(cupy.zeros(1))

    def put(self, array: Native) -> Native:
        with cupy.cuda.Device(self.device):
            return cupy.asarray(array)

    def to_numpy(self, array: Native) -> np.ndarray:
        with cupy.cuda.Device(self.device):
            return _cuda.downloaded(array)

    def compact(self, array: Native) -> Native:
        return cupy.asarray(array, order="C")

    def wait(self, array: Native) -> None:
        array.device.synchronize()

    def qr_factor(self, matrix: Native) -> Native:
        *batch, rows, columns = matrix.shape
        if rows >= columns and math.prod(batch) > MATRICES_PER_COLUMN * columns:
            return self.gram_schmidt_factor(matrix)
        return cupy.linalg.qr(matrix, mode="r")

    def _eigh_members(self, order: int) -> int:
        return 1 if order > MAX_BATCHED_EIGH_ORDER else super()._eigh_members(order)

    def _eigh(self, matrix: Native) -> tuple[Native, Native]:
        is_one = math.prod(matrix.shape[:-2]) == 1
        values, vectors = cupy.linalg.eigh(matrix.reshape(matrix.shape[-2:]) if is_one else matrix)
        return values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        # Checking a solver's status would wait for the device; its output is checked instead.
        with cupy.cuda.Device(self.device), cupyx.errstate(linalg="ignore"), super().scope():
            yield
