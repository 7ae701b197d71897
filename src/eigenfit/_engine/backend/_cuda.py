"""CuPy's own sweeps over the data, launching ours, and products that copy nothing."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np

from . import _cupy_namespace
from .threads import allowed_threads
from .trees import spans
from .types import DType, Native

# CuPy compiles every kernel to flush float32 subnormals, unless it names the instruction.
# The tests define the same for the host.
WIDEN = """
template <typename T, typename X> __device__ T widen(X value) { return value; }
template <> __device__ inline double widen<double, float>(float value)
{
#ifdef __CUDA_ARCH__
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
#else
    return without_flushing(value);
#endif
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

# A piece of an upload: 16 MB of float64 takes about a millisecond.
UPLOAD_VALUES = 2**21
# A piece of a download that has gaps, which must be copied first.
GAPPED_VALUES = 2**17
# Contraction would spoil the sums of double words.
OPTIONS = ("--std=c++17", "--fmad=false")
MATRIX_STRUCT = np.dtype([("fields", np.int64, 7)])


def uploaded(array: np.ndarray, dtype: DType) -> Native:
    """A large array goes up in pieces, each while other threads copy the next to pinned memory.

    CuPy would first copy the whole on one thread, which takes longer than the transfer.
    """
    if array.size < 2 * UPLOAD_VALUES:
        return cupy.asarray(array, dtype=dtype)
    if abs(array.strides[0]) < abs(array.strides[-1]):
        return uploaded(array.T, dtype).T
    there = cupy.empty(array.shape, np.dtype(dtype or array.dtype).newbyteorder("="))
    pinned = cupyx.empty_pinned(there.shape, there.dtype)

    def stage(span: tuple[int, int]) -> slice:
        pinned[slice(*span)] = array[slice(*span)]
        return slice(*span)

    stream = cupy.cuda.get_current_stream()
    pieces = spans(len(array), max(1, UPLOAD_VALUES * len(array) // array.size))
    with ThreadPoolExecutor(allowed_threads()) as pool:
        for piece in pool.map(stage, pieces):
            there[piece].set(pinned[piece], stream)
    # The pinned memory must outlive its transfers.
    stream.synchronize()
    return there


def downloaded(array: Native) -> np.ndarray:
    """CuPy would first close the gaps of an array in a copy of the whole, on the device."""
    if array.flags.forc or array.size <= GAPPED_VALUES:
        return np.asarray(cupy.asnumpy(array, order="A"))
    here = np.empty(array.shape, array.dtype)
    for start, stop in spans(len(array), max(1, GAPPED_VALUES * len(array) // array.size)):
        here[start:stop] = cupy.asnumpy(array[start:stop])
    return here


def widened(array: Native) -> Native:
    return _widen(array, cupy.empty_like(array, np.float64))


def squares(values: Native, axis: int) -> Native:
    return _cupy_namespace.in_runs(_squares, _cupy_namespace.sum)(values, axis=axis, keepdims=True)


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


def lower_product(rows: Native) -> Native:
    from cupy.cublas import syrk

    # Unless the output is in the same order as the input, CuPy copies that.
    out = cupy.zeros((rows.shape[1],) * 2, rows.dtype)
    return syrk("T", cupy.ascontiguousarray(rows), out, lower=True)


def are_right() -> bool:
    """Whether the kernels above, which any path may use, give the exact answers to a few sums."""
    whole = np.arange(1.0, 601.0).reshape(200, 3)
    values = cupy.asarray(whole)
    least = np.finfo(np.float32).smallest_subnormal
    count, logarithms = positive_tally(cupy.asarray([[0.0], [1.0], [1.0]]))
    pairs = (
        (widened(cupy.asarray(np.array([-least, 3], np.float32))), [-float(least), 3]),
        (squares(values, -1)[:, 0], (whole * whole).sum(axis=1)),
        (squares(values, -2)[0], (whole * whole).sum(axis=0)),
        (stacked_product(values[None].mT, values[None])[0], whole.T @ whole),
        (lower_product(values), np.tril(whole.T @ whole)),
        (count + logarithms, [[2]]),
    )
    return all(np.array_equal(found.get(), right) for found, right in pairs)


@cache
def _kernel(source: str, name: str) -> Any:
    return cupy.RawKernel(WIDEN + source, name, OPTIONS)


def _argument(value: Any) -> Any:
    if isinstance(value, int | float):
        return np.int64(value) if isinstance(value, int) else np.float64(value)
    matrix = np.zeros(1, MATRIX_STRUCT)
    if value is not None:
        lacking = 3 - value.ndim
        # An axis of length one is repeated, as in broadcasting.
        steps = np.array(value.strides) // value.itemsize * (np.array(value.shape) > 1)
        matrix["fields"] = (value.data.ptr, *[1] * lacking, *value.shape, *[0] * lacking, *steps)
    return matrix


def launch(source: str, name: str, blocks: int, threads: int, *args: Any) -> None:
    _kernel(source, name)((blocks,), (threads,), tuple(map(_argument, args)))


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
    if not (alike and a.dtype.char in "df" and a.size and b.size and a.shape[2] == b.shape[1]):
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
