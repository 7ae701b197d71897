"""A job for a kernel: a block read in place, and cut into tasks that depend on shapes alone."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eigenfit._engine.backend import Native, spans
from eigenfit._engine.backend.kernels import HOST_KERNELS
from eigenfit._engine.backend.threads import allowed_threads
from eigenfit._engine.linalg.products import add_runs
from eigenfit._engine.primitives.blocks import Standardisation

try:
    from ._kernels import run, supports
except ModuleNotFoundError:
    BUILT: tuple[str, ...] = ()
else:
    BUILT = ("avx512", "avx2", "baseline")

# Thin matrices are padded to whole cache lines, which are also the widest vectors.
PAD = 8
# Work on single columns goes in panels this wide, which are long stretches of memory.
WIDE_PANEL = 512
# Work is counted in multiply-adds. Reading a value from memory costs about this many.
READ_WORK = 24
# A task should take some tens of microseconds, and starting a thread pays after a few tasks.
TASK_WORK = 2**21
THREAD_WORK = 2**22
# Enough tasks to even out the threads' speeds.
MAX_TASKS = 128
# The parts' separate sums take at most this share of the input's memory, or too little to matter.
SUMS_SHARE = 1 / 64
SMALL_SUMS_BYTES = 2**20
# Room allowing, a part adds up at most this many rows, which keeps its chains of additions short.
MAX_PART_ROWS = 2**16
# About as many rows as a kernel's sample has.
SAMPLED_ROWS = 32
# The kernels take these small arrays in one layout only.
ROWS_OF_DOUBLES = {"shift", "low", "offset", "constants"}
READABLE_TYPES = (np.dtype(np.float64), np.dtype(np.float32))


def variants() -> tuple[str, ...]:
    """Those that this processor can run, fastest first."""
    return tuple(name for name in BUILT if supports(name))


def padded_zeros(*shape: int) -> np.ndarray:
    """Zeros whose rows are padded to, and start on, whole cache lines."""
    shape = (*shape[:-1], -(-shape[-1] // PAD) * PAD)
    memory = np.zeros(math.prod(shape) + PAD)
    start = -memory.__array_interface__["data"][0] // 8 % PAD
    return memory[start : start + len(memory) - PAD].reshape(shape)


def padded(matrix: np.ndarray) -> np.ndarray:
    result = padded_zeros(*matrix.shape)
    result[..., : matrix.shape[-1]] = matrix
    return result


def cuts(start: int, length: int, widest: int, unit: int = PAD) -> list[tuple[int, int]]:
    """Columns as (start, length) pieces of about equal width, a multiple of `unit`."""
    width = math.ceil(length / math.ceil(length / widest) / unit) * unit
    return [(start + a, b - a) for a, b in spans(length, width)]


def as_panels(panels: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Each has the start and length of its left columns, and then of any right ones."""
    return np.array([(*panel, 0, 0)[:4] for panel in panels], np.int64)


@lru_cache(maxsize=64)
def column_panels(columns: int, widest: int | None = None) -> np.ndarray:
    return as_panels(cuts(0, columns, widest or columns))


class Job(NamedTuple):
    """The arrays are named as in `c/job.h`. Each is one matrix, or one for each of the `batch`."""

    batch: tuple[int, ...]
    arrays: dict[str, Any]
    drop_missing: bool = False
    in_floats: bool = False

    def given(self, **arrays: Any) -> "Job":
        for name in ROWS_OF_DOUBLES & arrays.keys():
            if arrays[name] is not None:
                arrays[name] = np.ascontiguousarray(arrays[name], np.float64)
        return Job(self.batch, self.arrays | arrays, *self[2:])

    def _work(self, per_value: float) -> float:
        x = self.arrays["x"]
        y = self.arrays.get("y")
        columns = x.shape[-1] + (0 if y is None else y.shape[-1])
        return float(math.prod(self.batch) * x.shape[-2] * columns * (per_value + READ_WORK))

    def _parts(self, work: float, panels: np.ndarray, most: float = math.inf) -> int:
        """A power of two, since numbers of threads often are."""
        if work < 2 * TASK_WORK and self.arrays["x"].shape[-2] <= MAX_PART_ROWS:
            return 1
        wanted = min(work / TASK_WORK, MAX_TASKS) / (math.prod(self.batch) * len(panels))
        wanted = max(wanted, 2 * self.arrays["x"].shape[-2] / MAX_PART_ROWS)
        return 1 << int(math.log2(max(min(wanted, most), 1)))

    def _run(self, kernel: str, work: float, parts: int, **more: Any) -> None:
        arrays = self.arrays
        batch = self.batch
        if len(batch) > 1:
            arrays = {name: _flat(array, batch) for name, array in arrays.items()}
        threads = min(allowed_threads(), int(work / THREAD_WORK)) if work >= 2 * THREAD_WORK else 1
        members = math.prod(batch)
        run(HOST_KERNELS.name, kernel, threads, members, parts, *self[2:], arrays | more)

    def fill(self, kernel: str, panels: np.ndarray, per_value: float, out: np.ndarray) -> Native:
        """For a kernel that writes its own rows of `out`, with `per_value` multiply-adds."""
        work = self._work(per_value)
        flat = out.reshape(math.prod(self.batch), *out.shape[-2:])
        self._run(kernel, work, self._parts(work, panels), panels=panels, out=flat)
        return out

    def once(self, kernel: str, panels: np.ndarray) -> None:
        """For a kernel that looks at a few rows of each member."""
        share = min(SAMPLED_ROWS / max(self.arrays["x"].shape[-2], 1), 1)
        self._run(kernel, self._work(0) * share, 1, panels=panels)

    def sums_of_parts(
        self,
        kernel: str,
        panels: np.ndarray,
        per_value: float,
        shape: tuple[int, int],
        *,
        pad: bool = False,
        tally: bool = False,
        size: tuple[float, int] | None = None,
    ) -> tuple[Native, Native]:
        """For a kernel that adds up rows: (*batch, parts, *shape), and likewise any `tally`.

        `size` is the work and the input's bytes, if x does not show them.
        """
        work, given = size or (self._work(per_value), self.arrays["x"].nbytes)
        members = math.prod(self.batch)
        room = max(given * SUMS_SHARE, SMALL_SUMS_BYTES)
        parts = self._parts(work, panels, room / max(8 * members * math.prod(shape), 1))
        slots = members * parts
        out = padded_zeros(slots, *shape)[..., : shape[1]] if pad else np.zeros((slots, *shape))
        counts = np.zeros((slots, 1, 3)) if tally else None
        self._run(kernel, work, parts, panels=panels, out=out, tally=counts)
        counts = None if counts is None else counts.reshape(*self.batch, parts, 1, 3)
        return out.reshape(*self.batch, parts, *shape), counts

    def total(self, *args: Any, **options: Any) -> Native:
        """The same, added over the parts, without a tally."""
        return added(self.sums_of_parts(*args, **options)[0])


def added(parts: Native) -> Native:
    return parts[..., 0, :, :] if parts.shape[-3] == 1 else add_runs(parts)


def _flat(array: np.ndarray | None, batch: tuple[int, ...]) -> np.ndarray | None:
    if array is None or array.ndim == 2:
        return array
    matrix = array.shape[-2:]
    return np.broadcast_to(array, (*batch, *matrix)).reshape(math.prod(batch), *matrix)


def job_for(*others: Native, drop_missing: bool = False, **arrays: Native) -> Job | None:
    """The batch is that of the `arrays` and the `others` together."""
    if arrays["x"].shape[-1] == 0:
        return None
    for array in arrays.values():
        is_readable = (
            type(array) is np.ndarray and array.dtype in READABLE_TYPES and array.flags.aligned
        )
        if array is not None and not is_readable:
            return None
    batches = {array.shape[:-2] for array in (*arrays.values(), *others) if array is not None}
    batch = np.broadcast_shapes(*batches) if len(batches) > 1 else batches.pop()
    return Job(batch, arrays, drop_missing)


def rows_of(block: Any, *others: Native, with_y: bool = False) -> Job | None:
    """The block's x and weights, and its y if wanted. `others` may add batch axes."""
    x, y, weights, codes, scaling, reading, _ = block
    if reading is None:
        return job_for(*others, x=x, y=y if with_y else None, weights=weights)
    if reading.steps:
        return None
    if scaling is not None:
        shift, low, scale = scaling.how
        job = job_for(*others, x=x, row_shift=shift, row_low=low, row_scale=scale)
        return job if scaling.units is None else None
    # A NaN in y or a missing label drops its row too.
    needs_y = reading.drop_missing or reading.join_y
    if needs_y and not with_y:
        return None
    if reading.drop_missing and codes is not None and codes.min(initial=0) < 0:
        return None
    y = y if with_y else None
    return job_for(*others, x=x, y=y, weights=weights, drop_missing=reading.drop_missing)


def shifted_rows_of(block: Any, how: Standardisation, *others: Native) -> Job | None:
    """The same for x less `how`'s shift. Its multiplier is left for the caller to apply."""
    job = rows_of(block, *how, *others)
    return job and job.given(shift=how.shift, low=how.low)


def labels_of(codes: Native) -> Native:
    is_native = codes.dtype in (np.int32, np.int64) and codes.flags.aligned
    return codes if is_native else codes.astype(np.int64)
