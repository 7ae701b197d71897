"""NumPy: cache-sized blocks on our own threads, each over single-threaded BLAS."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any, Self, cast

import numpy as np

from . import _numpy_namespace
from .base import Backend
from .kernels import HOST_KERNELS
from .threads import free_cores, holding_blas
from .trees import Call, leaves, merge_in_order, spans, take_rows, tree_map
from .types import DType, Namespace, Native, T

# A block and its shifted copy fit a 2 MB second-level cache, or nearly.
BLOCK_VALUES = 160_000
# Rows up to this wide are too short to be worth a loop each.
NARROW_COLUMNS = 12
# Above this, a block keeps BLAS's own threads busy and one copy per thread is too much memory.
MAX_THREADED_BLOCK_VALUES = 4_000_000
# Multiplications for which BLAS would wake its threads, and waking them takes longer than the work.
BRIEF_WORK = range(100_000, 5_000_000)
# It factors matrices up to this order without them.
UNTHREADED_ORDER = 25
# A pass is shared out as this many tasks, which is enough to even out the threads' speeds.
TASKS_PER_PASS = 32
# A slice of a batch: large enough to amortise the solver's Python, yet modest in memory.
BATCH_SLICE_VALUES = 5_000_000
# Up to this size the steps on a batch of narrow members are so brief that threads would spend
# their time handing over the interpreter lock. The kernels still use every core.
BRIEF_BATCH_VALUES = 20_000_000
# NumPy's matmul keeps the interpreter lock unless it has more outputs than this.
MATMUL_UNLOCKS_ABOVE = 500
# Below this order one LAPACK call beats halving.
DIRECT_INVERSE_ORDER = 48
# A tile of this order stays in the cache, and this many in a row are worth starting threads for.
MIRRORED_TILE = 376
MIRRORED_TILES = 4
# SciPy has the triangular routines that NumPy lacks, but also its own pool of BLAS threads, which
# spin against NumPy's. From this order on they save more than that costs.
SCIPY_ORDER = 1500


def _by_members(task: Callable[[Any], T], data: Any, step: int, each: Callable[..., Any]) -> T:
    """`task(data)`, for `step` members of the first batch axis at a time."""

    def on_slice(span: tuple[int, int]) -> T:
        return task(tree_map(lambda a: a[slice(*span)] if isinstance(a, np.ndarray) else a, data))

    first, *others = each(on_slice, spans(len(leaves(data)[0]), step))
    whole: T = tree_map(lambda *parts: np.concatenate(parts), first, *others) if others else first
    return whole


def _are_many(matrices: np.ndarray) -> bool:
    """Whether a loop over the rows of all these small matrices beats LAPACK's over the matrices."""
    return bool(matrices.size >= DIRECT_INVERSE_ORDER * matrices.shape[-1] ** 2)


def _is_batch_fastest(matrices: np.ndarray) -> bool:
    """If so, einsum's loops run along the batch, where others would be a few values long."""
    is_narrow = matrices.ndim > 2 and matrices.shape[-1] <= NARROW_COLUMNS
    return is_narrow and matrices.strides[0] == matrices.itemsize


def _is_large(matrices: np.ndarray) -> bool:
    return matrices.ndim == 2 and len(matrices) >= SCIPY_ORDER


def _lapack(name: str, matrix: np.ndarray) -> Any:
    import scipy.linalg

    return scipy.linalg.get_lapack_funcs(name, (matrix,))


def _cholesky(matrices: np.ndarray) -> np.ndarray:
    """Raises or gives NaN where there is none."""
    if matrices.ndim > 2 and matrices.shape[-1] <= NARROW_COLUMNS and _are_many(matrices):
        return _factor_by_columns(matrices)
    if _is_large(matrices):
        upper, failed = _lapack("potrf", matrices)(matrices.T)
        if failed:
            raise np.linalg.LinAlgError
        return np.asarray(upper.T)
    return np.linalg.cholesky(matrices)


def _batch_last(matrices: np.ndarray) -> np.ndarray:
    return np.moveaxis(matrices, (-2, -1), (0, 1)).copy()


def _back_substitute(upper: np.ndarray) -> np.ndarray:
    """Invert many small matrices a row at a time, with the batch as the fast axis."""
    rows = _batch_last(upper)
    for i in reversed(range(len(rows))):
        rest = slice(i + 1, None)
        rows[i, i] = 1 / rows[i, i]
        rows[i, rest] = np.einsum("j...,jk...->k...", rows[i, rest], rows[rest, rest]) * -rows[i, i]
    return np.moveaxis(rows, (0, 1), (-2, -1))


def _factor_by_columns(matrices: np.ndarray) -> np.ndarray:
    """Likewise their Cholesky factors, which hold NaN where there is none."""
    lower = _batch_last(matrices)
    for j in range(len(lower)):
        lower[j:, j] -= np.einsum("ik...,k...->i...", lower[j:, :j], lower[j, :j])
        lower[j:, j] /= np.sqrt(lower[j, j])
        lower[:j, j] = 0
    return np.moveaxis(lower, (0, 1), (-2, -1))


class NumpyBackend(Backend):
    symmetric_gram = True

    @classmethod
    def of(cls, array: Native) -> Self:
        return cls.default()

    @classmethod
    @cache
    def default(cls) -> Self:
        return cls(cast(Namespace, _numpy_namespace))

    name = "numpy"

    widest_float = np.float64
    has_float64 = True
    accelerator = False
    relays = relays_passes = False

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        return HOST_KERNELS.primitives.get(primitive)

    @property
    def kernels(self) -> str:
        return HOST_KERNELS.name

    @property
    def has_kernels(self) -> bool:
        return bool(HOST_KERNELS.primitives)

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        return np.asarray(array, dtype=dtype)

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.asarray(array)

    def compact(self, array: Native) -> Native:
        return np.ascontiguousarray(array)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Native:
        result = np.empty(shape, type(value) if dtype is None else dtype)
        result.fill(value)
        return result

    def arange(self, stop: int) -> Native:
        return np.arange(stop)

    def eye(self, order: int, dtype: DType) -> Native:
        identity = np.zeros((order, order), dtype)
        identity.flat[:: order + 1] = 1
        return identity

    def cast(self, array: Native, dtype: DType) -> Native:
        return array if array.dtype == dtype else array.astype(dtype)

    def leading_bit(self, positive: Native, eps: float) -> Native:
        # The significand's other bits are the lowest, and there are -log2(eps) of them.
        return (positive.view(f"i{positive.itemsize}") & -int(1 / eps)).view(positive.dtype)

    def matmul(self, a: Native, b: Native) -> Native:
        if a.ndim == b.ndim == 2 and a.shape[0] * b.shape[1] <= MATMUL_UNLOCKS_ABOVE:
            return a.dot(b)
        if _is_batch_fastest(a):
            return np.einsum("...ij,...jk->...ik", a, b)
        return a @ b

    def own_product(self, rows: Native) -> Native:
        order = rows.shape[-1]
        if rows.ndim > 2 or order < MIRRORED_TILES * MIRRORED_TILE:
            return rows.mT @ rows
        # NumPy would mirror one triangle afterwards, on one core and against the cache.
        product = np.empty((order, order), rows.dtype)
        parts = [slice(*span) for span in spans(order, MIRRORED_TILE)]

        def fill(i: int) -> None:
            for other in parts[i:]:
                tile = np.matmul(rows[:, parts[i]].T, rows[:, other], out=product[parts[i], other])
                product[other, parts[i]] = tile.T

        list(self.each(fill, range(len(parts))))
        return product

    def diagonal(self, matrix: Native) -> Native:
        return matrix.diagonal(0, -2, -1)

    at_least: Any = np.maximum
    at_most: Any = np.minimum

    def pad_rows(self, matrix: Native, rows: int) -> Native:
        # Zeros that are never written take neither time nor memory.
        padded = np.zeros((*matrix.shape[:-2], rows, matrix.shape[-1]), matrix.dtype)
        padded[..., : matrix.shape[-2], :] = matrix
        return padded

    def subtract_row(self, values: Native, row: Native) -> Native:
        alike = row.shape == (*values.shape[:-2], 1, values.shape[-1]) and row.dtype == values.dtype
        if not (alike and 1 < values.shape[-1] <= NARROW_COLUMNS and values.flags.c_contiguous):
            return values - row
        # Broadcasting starts a loop for every row, which costs more than a short row does.
        repeated = np.repeat(row, values.shape[-2], axis=-2)
        return np.subtract(values, repeated, out=repeated)

    def row_squares(self, values: Native) -> Native:
        if _is_batch_fastest(values):
            return np.einsum("...j,...j->...", values, values)[..., None]
        return np.vecdot(values, values)[..., None]

    def column_squares(self, values: Native) -> Native:
        return np.einsum("...ij,...ij->...j", values, values)[..., None, :]

    def cholesky(self, matrix: Native) -> Native:
        try:
            return _cholesky(matrix)
        except np.linalg.LinAlgError:
            if matrix.ndim == 2:
                return np.zeros_like(matrix)
        # Where one member has failed many may, and each would cost LAPACK several calls.
        is_small = matrix.shape[-1] <= DIRECT_INVERSE_ORDER
        return _factor_by_columns(matrix) if is_small else super().cholesky(matrix)

    def inverse_cholesky(self, matrix: Native) -> Native:
        # A factor that LAPACK does not refuse needs no cleaning.
        try:
            return self.invert_upper(_cholesky(matrix).mT)
        except np.linalg.LinAlgError:
            return super().inverse_cholesky(matrix)

    def invert_upper(self, upper: Native) -> Native:
        if _is_large(upper):
            return _lapack("trtri", upper)(upper)[0]
        order = upper.shape[-1]
        if order <= DIRECT_INVERSE_ORDER:
            return (
                _back_substitute(upper)
                if upper.ndim > 2 and _are_many(upper)
                else np.linalg.inv(upper)
            )
        half = order // 2
        inverse = np.zeros_like(upper)
        inverse[..., :half, :half] = first = self.invert_upper(upper[..., :half, :half])
        inverse[..., half:, half:] = last = self.invert_upper(upper[..., half:, half:])
        inverse[..., :half, half:] = -(first @ upper[..., :half, half:]) @ last
        return inverse

    def qr_factor(self, matrix: Native) -> Native:
        return np.linalg.qr(matrix, mode="r")

    def svd(self, matrix: Native) -> tuple[Native, Native, Native]:
        if matrix.shape[-2] >= matrix.shape[-1]:
            return np.linalg.svd(matrix, full_matrices=False)
        # LAPACK works down columns, and takes several times as long over a wide matrix.
        right, values, left = np.linalg.svd(matrix.mT, full_matrices=False)
        return left.mT, values, right.mT

    def eigh(self, matrix: Native) -> tuple[Native, Native]:
        return np.linalg.eigh(matrix)

    def known_any(self, condition: Native) -> bool:
        return bool(condition if type(condition) is np.bool else np.count_nonzero(condition))

    possibly_any = known_any

    block_values = BLOCK_VALUES

    def sharing_cores(self) -> AbstractContextManager[object]:
        return holding_blas()

    def one_core(self) -> AbstractContextManager[object]:
        return holding_blas(1)

    def each(self, task: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        if len(items) == 1 or free_cores.get() == 1:
            return map(task, items)
        with self._results(task, items) as results:
            return list(results)

    @contextmanager
    def _results(self, task: Callable[[Any], T], items: Sequence[Any]) -> Iterator[Iterable[T]]:
        """`task(item)` for each item in order, as the threads finish them."""

        def work(item: Any) -> T:
            with self.one_core(), self.scope():
                return task(item)

        with holding_blas() as cores:
            pool = ThreadPoolExecutor(cores)
            try:
                yield map(task, items) if cores == 1 else pool.map(work, items)
            finally:
                pool.shutdown(cancel_futures=True)

    def reduce_blocks(self, call: Call[T], merge: Callable[[T, T], T], data: Any, rows: int) -> T:
        in_turn = super().reduce_blocks
        first = leaves(data)[0]
        length = first.shape[-2]
        if length <= 2 * rows or first.size // length * rows > MAX_THREADED_BLOCK_VALUES:
            return in_turn(call, merge, data, rows)
        tasks = spans(length, rows * math.ceil(math.ceil(length / rows) / TASKS_PER_PASS))

        def on_span(span: tuple[int, int]) -> T:
            return in_turn(call, merge, take_rows(data, *span), rows)

        with self._results(on_span, tasks) as parts:
            return merge_in_order(merge, parts)

    def reduce_tiles(
        self, call: Call[T], merge: Callable[[T, T], T], block: Any, min_rows: int
    ) -> T:
        if block[0].ndim == 2:
            return super().reduce_tiles(call, merge, block, min_rows)
        # A tile of a batch is a few of its members.
        members = max(1, BLOCK_VALUES // max(block[0][0].size, 1))
        whole: T = _by_members(lambda part: part[1](part[0]), (block, call), members, map)
        return whole

    def map_batch(self, solve: Callable[[Any], T], data: Any) -> T:
        first, *others = leaves(data)
        values = sum(map(attrgetter("size"), others), first.size)
        order = min(first.shape[-2:])
        in_blas = order > UNTHREADED_ORDER or not self.has_kernels
        if in_blas and values <= 2 * BLOCK_VALUES and values * order in BRIEF_WORK:
            with self.one_core():
                return solve(data)
        if first.ndim == 2 or first.size <= BLOCK_VALUES:
            return solve(data)
        members = first.shape[0]
        if (
            self.has_kernels
            and first.shape[-1] <= NARROW_COLUMNS
            and first.size <= BRIEF_BATCH_VALUES
        ):
            return solve(data)
        step = max(1, min(members * BATCH_SLICE_VALUES // first.size, -(-members // 2)))
        return _by_members(solve, data, step, self.each)
