"""CuPy's sweeps over the data: fused kernels, and a stacked product that copies nothing."""

import math
from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from .types import DType, Native

C_TYPES = {np.dtype(np.float64): "double", np.dtype(np.float32): "float"}

# CuPy compiles every kernel to flush float32 subnormals, so their values are read from their bits.
WIDEN = """
template <typename T, typename X> __device__ T widen(X value) { return value; }
template <> __device__ inline double widen<double, float>(float value)
{
    int bits;
    memcpy(&bits, &value, sizeof bits);
    if (bits & 0x7f800000)
        return value;
    return ldexp((bits < 0 ? -1.0 : 1.0) * (bits & 0x7fffff), -149);
}
"""
_widen = cupy.ElementwiseKernel(
    "float32 value", "float64 out", "out = widen<double>(value)", "eigenfit_widen", preamble=WIDEN
)
_shift = cupy.ElementwiseKernel(
    "X value, T shift, T factor",
    "T out",
    "out = factor == 0 ? 0 : (widen<T>(value) - shift) * factor",
    "eigenfit_shift",
    preamble=WIDEN,
)
_squares = cupy.ReductionKernel(
    "T value", "T sum", "value * value", "a + b", "sum = a", "0", "eigenfit_squares"
)

_positives = cupy.ReductionKernel(
    "T value", "int64 count", "value > 0", "a + b", "count = a", "0", "eigenfit_positives"
)
_logarithms = cupy.ReductionKernel(
    "T value", "T sum", "value == 0 ? 0 : log(value)", "a + b", "sum = a", "0", "eigenfit_logs"
)

# A tile takes 32 kB of shared memory in float64, and a patch of sums 32 registers.
TILE_VALUES = 4096
PATCH = 4
# With more columns than this the arithmetic outweighs the reading, and cuBLAS does it better.
MAX_JOINED_COLUMNS = 128
# That takes 17 warps, which get registers as if they were 20. With more than this many for each
# thread, the block could not be launched.
MAX_REGISTERS = 96
# Enough threads in a block, and blocks in a launch, to fill a large device.
THREADS = 256
BLOCKS = 1024
# The rows in one chain of additions, for each column: more would let rounding build up, and fewer
# would write nearly as much as they read.
MIN_CHAIN = 8
MAX_CHAIN = 16


def widened(array: Native) -> Native:
    return _widen(array, cupy.empty_like(array, np.float64))


def squares(values: Native, axis: int) -> Native:
    return _squares(values, axis=axis, keepdims=True)


def positive_tally(values: Native) -> tuple[Native, Native]:
    whole = {"axis": (-2, -1), "keepdims": True}
    return _positives(values, **whole), _logarithms(values, **whole)


def joined_rows(x: Native, y: Native, shift: Native, factors: Native, dtype: DType) -> Native:
    p = x.shape[1]
    m = 0 if y is None else y.shape[1]
    rows = cupy.empty((len(x), p + m + 1), dtype)
    factors = rows.dtype.type(1) if factors is None else factors
    for values, columns in ((x, slice(p)), (y, slice(p, p + m))):
        if values is not None:
            by = rows.dtype.type(0) if shift is None else shift[:, columns]
            _shift(values, by, factors, rows[:, columns])
    rows[:, -1:] = factors
    return rows


def gram_source(x: str, y: str, sums: str) -> str:
    names = {"X": x, "Y": y, "T": sums}
    types = "".join(f"typedef {kind} {name};\n" for name, kind in names.items())
    sizes = f"const int TILE_VALUES = {TILE_VALUES}, PATCH = {PATCH};\n"
    return WIDEN + types + sizes + (files(__package__) / "joined_gram.cu").read_text("utf-8")


@cache
def _gram_kernel(*dtypes: np.dtype) -> Any:
    source = gram_source(*(C_TYPES[dtype] for dtype in dtypes))
    return cupy.RawKernel(source, "joined_gram", (f"--maxrregcount={MAX_REGISTERS}",))


def _located(matrix: Native) -> tuple[Any, ...]:
    """Its address, its steps in values, and its columns."""
    if matrix is None:
        return np.uintp(0), np.int64(0), np.int64(0), np.int32(0)
    steps = (np.int64(stride // matrix.itemsize) for stride in matrix.strides)
    return matrix, *steps, np.int32(matrix.shape[1])


def joined_grams(x: Native, y: Native, shift: Native, factors: Native, dtype: DType) -> Native:
    columns = x.shape[1] + (0 if y is None else y.shape[1]) + 1
    if columns > MAX_JOINED_COLUMNS:
        return None
    side = math.ceil(columns / PATCH)
    width = side * PATCH
    patches = side * (side + 1) // 2
    groups = max(THREADS // patches, 1)
    chain = min(max(len(x) // (BLOCKS * groups), MIN_CHAIN * width), MAX_CHAIN * width)
    blocks = math.ceil(len(x) / (chain * groups))
    out = cupy.empty((blocks * groups, width, width), dtype)
    shift = None if shift is None else cupy.ascontiguousarray(shift)
    rows = (*_located(x), *_located(y), _located(shift)[0], *_located(factors)[:2])
    kernel = _gram_kernel(x.dtype, (x if y is None else y).dtype, out.dtype)
    kernel((blocks,), (groups * patches,), (*rows, np.int64(len(x)), np.int64(chain * groups), out))
    return out[:, :columns, :columns]


def _as_operand(stack: Native) -> tuple[int, int, int] | None:
    """How cuBLAS reads each matrix's transpose in place: transposed or not, and its two steps."""
    rows, columns = stack.shape[1:]
    member, row, column = (stride // stack.itemsize for stride in stack.strides)
    if member < 0 or max(row, column) > np.iinfo(np.int32).max:
        return None
    if (columns == 1 or column == 1) and (rows == 1 or row >= columns):
        return 0, max(row, columns), member
    return (1, column, member) if (rows == 1 or row == 1) and column >= rows else None


def stacked_product(a: Native, b: Native) -> Native:
    """`a @ b`, for which CuPy itself would copy each operand that is not in row-major order."""
    alike = a.ndim == b.ndim == 3 and len(a) == len(b) and a.dtype == b.dtype
    if not (alike and a.dtype in C_TYPES and a.size and b.size and a.shape[2] == b.shape[1]):
        return a @ b
    left = _as_operand(a)
    right = _as_operand(b)
    if left is None or right is None:
        return a @ b
    cublas = cupy.cuda.cublas
    runtime = cupy.cuda.runtime
    count, rows, depth = a.shape
    columns = b.shape[2]
    out, one, zero = cupy.empty((count, rows, columns), a.dtype), *np.array([[1], [0]], a.dtype)
    kind = runtime.CUDA_R_64F if a.dtype == np.float64 else runtime.CUDA_R_32F
    # cuBLAS is column-major, so it is asked for bᵀ aᵀ.
    cublas.gemmStridedBatchedEx(
        *(cupy.cuda.device.get_cublas_handle(), right[0], left[0], columns, rows, depth),
        *(one.ctypes.data, b.data.ptr, kind, *right[1:], a.data.ptr, kind, *left[1:]),
        *(zero.ctypes.data, out.data.ptr, kind, columns, rows * columns),
        *(count, kind, cublas.CUBLAS_GEMM_DEFAULT),
    )
    return out
