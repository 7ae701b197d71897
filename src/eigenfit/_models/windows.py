"""`window=`: a batch with a member for each row, whose window ends there.

Running sums give every window's summary at a cost that does not grow with its length. Those that
cannot vouch for the contract are gathered and solved from their rows, as any batch is. A long one
is first tried from a triangular factor, which keeps twice the digits and needs few of its rows.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np

from eigenfit._core.summary.runs import RunTree
from eigenfit._core.summary.solve import Summary, summarise, summarise_windows
from eigenfit._core.summary.triangle import summary_of
from eigenfit._data import Labels, Problem
from eigenfit._data.levels import Factor, crossed, read_times
from eigenfit._data.members import Members
from eigenfit._data.options import check_count
from eigenfit._engine.backend import (
    Array,
    T,
    backend_of,
    cached_property,
    check_fits,
    namespace,
    to_numpy,
    tree_map,
)
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.windows import middle_of_three, window_sums
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._engine.sources.base import rows_at
from eigenfit._engine.sources.buckets import Bucket

from .batches import assembled, filled
from .hints import Count

# The sums of the windows that are solved together hold about this many blocks of values.
CHUNK_BLOCKS = 2
# Up to this many rows, and this many for each column, reading a window costs little more than
# merging the triangles that make it up.
SHORT_WINDOW = 512
SHORT_WINDOW_COLUMNS = 16
# A result is held this many times while its parts are joined.
RESULT_COPIES = 2

Window: TypeAlias = Count | str | None
# The members that the entries of a batch answer for, or -1; and that batch.
Answers: TypeAlias = tuple[np.ndarray, T]


@dataclass(frozen=True)
class Windows:
    """Places count along the rows once those are in order."""

    length: int
    min_rows: int | None
    order: np.ndarray | None
    """Of the rows, by group and then time, unless they are in it already."""
    edges: np.ndarray
    """The place at which each group starts, and last the end of them all."""
    labels: Labels

    @property
    def _starts(self) -> np.ndarray:
        """The place at which each window's group starts."""
        return self.edges[:-1].repeat(np.diff(self.edges))

    @property
    def firsts(self) -> np.ndarray:
        """The place at which each window starts."""
        starts = self._starts
        return np.asarray(
            np.maximum(starts, np.arange(1 - self.length, len(starts) + 1 - self.length))
        )

    def in_order(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[self.order]

    def counts(self, flags: np.ndarray) -> np.ndarray:
        """How many of the rows in each window are flagged. Both are in order."""
        before = np.concatenate([[0], np.cumsum(flags)])
        return np.asarray(before[1:] - before[self.firsts])

    @property
    def shape(self) -> tuple[int, int]:
        """With `@`, it is the matrix of the windows by the rows that they hold, as given."""
        return (int(self.edges[-1]),) * 2

    def __matmul__(self, flags: np.ndarray) -> np.ndarray:
        return self._as_given(self.counts(self.in_order(flags)))

    def largest(self, values: np.ndarray) -> np.ndarray:
        """In each window, leaving out NaN. Both are as given."""
        largest = self.in_order(values)
        places = np.arange(len(values))
        starts = self._starts
        covered = 1
        while covered < self.length:
            step = min(covered, self.length - covered)
            largest = np.fmax(largest, largest[np.maximum(places - step, starts)])
            covered += step
        return self._as_given(largest)

    def _as_given(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[np.argsort(self.order)]


def refuse_with_window(window: Window, min_rows: Any, **others: Any) -> None:
    """`others` are options, each true if it was given."""
    if window is None and min_rows is not None:
        raise ValueError("min_rows is for windows. Pass window= too, or leave it out.")
    for name, is_given in others.items() if window is not None else ():
        if is_given:
            raise ValueError(f"window does not combine with {name}. Leave out one of them.")


def read_windows(
    problem: Problem,
    window: Window,
    min_rows: Any,
    time: Any = None,
    by: list[Factor] | None = None,
) -> Windows:
    rows = int(problem.one_matrix("window").source.sized().rows)
    if isinstance(window, str) and window.lower() != "expanding":
        raise ValueError(f'window={window!r} is unknown. Pass a number of rows, or "expanding".')
    length = math.inf if isinstance(window, str) else check_count("window", window, 1, math.inf)
    if min_rows is not None:
        min_rows = check_count("min_rows", min_rows, 1, length, "no window has more")

    keys = [*([] if time is None else [read_times(time)]), *([crossed(by)] if by else [])]
    for key in keys:
        if len(key.codes) != rows or key.n_missing:
            raise ValueError(
                f"{key.argument} has {len(key.codes) - key.n_missing} labels for {rows} rows. A "
                "window needs one for every row: fill them in, or take out those rows."
            )
    order = np.lexsort([key.codes for key in keys]) if keys else None
    if order is not None and time is not None:
        is_tied = np.all([np.diff(key.codes[order]) == 0 for key in keys], axis=0)
        if is_tied.any():
            raise ValueError(
                f"time is the same in rows {order[is_tied.argmax()]} and "
                f"{order[is_tied.argmax() + 1]}, so a window would not know which came first. "
                "Give each row its own time, or for a panel pass by=."
            )
    edges = np.cumsum([0, *np.bincount(keys[-1].codes)]) if by else np.array([0, rows])
    is_sorted = order is None or bool(np.all(np.diff(order) > 0))
    labels = replace(problem.labels, members=_members(problem, time, keys, bool(by)))
    longest = int(min(length, np.diff(edges).max()))
    return Windows(longest, min_rows, None if is_sorted else order, edges, labels)


def _members(problem: Problem, time: Any, keys: list[Factor], is_grouped: bool) -> Members | None:
    own = Members.of_index(problem.index)
    if hasattr(time, "to_numpy") and hasattr(time, "isin") and hasattr(time, "name"):
        own = Members.of_pandas([time])
    elif time is not None:
        own = Members.of_levels(keys[0].levels, keys[0].codes)
    if not is_grouped:
        return own
    own = own or Members(("row",), (np.arange(len(keys[-1].codes)),), (None,))
    return own.after(Members.of_levels(keys[-1].levels, keys[-1].codes))


class Method(NamedTuple, Generic[T]):
    """An analysis of a batch, which gives a tuple of arrays."""

    from_summary: Callable[[Summary], Answers[T] | None]
    """For those of the windows that it is sure of. The summary may have a factor."""
    from_rows: Callable[[Source], Answers[T] | None]
    """For those whose answers its float type can hold."""
    center: bool
    fewest: int
    """The rows that it can do anything with."""
    min_length: int
    """A window is padded to this many rows, so that all the answers have one shape."""
    values: int
    """Roughly how many numbers one answer holds."""


def trusted(summary: Summary, is_sure: Array) -> Answers[Summary] | None:
    """Those members alone, for a solver that would stop at the others."""
    if not len(places := np.flatnonzero(to_numpy(is_sure))):
        return None
    xp = namespace(is_sure)
    index = backend_of(is_sure).from_numpy(places, summary.sums.tally.dtype)
    names: tuple[str, ...] = ("sums", "about_mean", "n", "ok", "factor")
    names += ("units",) * (not summary.units.are_plain)
    parts = {name: getattr(summary, name) for name in names}
    if len(places) < is_sure.shape[0]:
        parts = {name: tree_map(lambda a: xp.take(a, index, axis=0), parts[name]) for name in names}
    return places, summary._replace(**parts, noise=precision_of(summary.n).gram_noise)


def solved_where(is_ok: Array, solve: Callable[[Source], T], rows: Source) -> Answers[T] | None:
    """Likewise for a batch of rows."""
    if not len(places := np.flatnonzero(to_numpy(is_ok))):
        return None
    if len(places) == is_ok.shape[0]:
        return places, solve(rows)
    index = rows.backend.from_numpy(places, rows.backend.arange(0).dtype)
    data = tree_map(lambda array: rows.backend.xp.take(array, index, axis=0), rows.data)
    return places, solve(rows.with_block(data))


def over_windows(source: Source, windows: Windows, method: Method[T]) -> tuple[T, np.ndarray]:
    """The answers, blank for a window with too few rows; and each one's rows used and dropped."""
    backend = source.backend
    source = source.sized()
    rows = int(source.rows)
    size = RESULT_COPIES * source.value_bytes * rows * method.values
    check_fits(
        backend, size, f"A result for each of {rows:,} windows", "Pass fewer rows or columns."
    )
    # A bad value is an error even in a window that is too short to be fitted.
    summarise(source.widened(), center=True, gram=False, min_rows=0)
    source = source.in_memory()
    source = source.with_block(rows_at(source.data, windows.order, backend))
    solver = _Solver(source, windows, method)

    chunks = [*solver.chunks()]
    if windows.order is None and len(windows.edges) == 2 and not backend.compiles:
        edges = [*(int(chunk.firsts[0, 0]) for chunk in chunks), rows]
        if (whole := filled(solver.answers, chunks, edges, backend)) is not None:
            return whole, solver.tally[:, 1:]
    found = [part for part in backend.each(solver.solved, chunks) if part is not None]
    if not found:
        raise UnusableDataError
    given = np.arange(rows) if windows.order is None else windows.order
    whole = assembled([(given[places], answers) for places, answers in found], rows, backend)
    return whole, solver.tally[np.argsort(given), 1:]


class _Chunk(NamedTuple):
    """Stretches of one length, each from its first place, within its group's start and end."""

    length: int
    firsts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class _Solver(Generic[T]):
    """For rows that are in memory and in order."""

    def __init__(self, source: Source, windows: Windows, method: Method[T]) -> None:
        self.source = source
        self.windows = windows
        self.method = method
        rows = int(source.rows)
        weights, missing = source.host_weights(np.zeros(rows, bool))
        self.used = np.arange(rows) if weights is None else np.flatnonzero(weights)
        self.firsts = windows.firsts
        seen = np.arange(1, rows + 1) - self.firsts
        kept = seen if weights is None else windows.counts(weights > 0)
        self.tally = np.stack([seen, kept, windows.counts(missing)], axis=-1)
        fewest = max(windows.min_rows or 0, method.fewest)
        self.is_wanted = kept >= fewest
        if not self.is_wanted.any():
            raise ValueError(
                f"Each window needs at least {fewest} rows, and the fullest has "
                f"{kept.max(initial=0)}. Use a longer window, or fewer columns."
            )

    def _per_chunk(self, values: int) -> int:
        return max(1, CHUNK_BLOCKS * self.source.backend.block_values // values)

    def chunks(self) -> Iterator[_Chunk]:
        edges = self.windows.edges
        sizes = np.diff(edges)
        # A group shorter than the window is one stretch, padded to a power of two.
        lengths = np.minimum(2 ** np.ceil(np.log2(np.maximum(sizes, 1))), self.windows.length)
        p = self.source.columns
        for length in np.unique(lengths).astype(int).tolist():
            groups = np.flatnonzero(lengths == length)
            stretches = -(-sizes[groups] // length)
            own = groups.repeat(stretches)
            turns = np.arange(len(own)) - (np.cumsum(stretches) - stretches).repeat(stretches)
            places = (edges[own] + turns * length, edges[own], edges[own + 1])
            step = self._per_chunk(length * p * (p + self.source.responses))
            for start in range(0, len(own), step):
                yield _Chunk(length, *(part[start : start + step, None] for part in places))

    def _rows(self, places: np.ndarray, is_real: np.ndarray) -> Source:
        places = np.clip(places, 0, int(self.source.rows) - 1)
        return Bucket(places[:, 0], places, is_real).gathered(self.source)

    def _summary(self, chunk: _Chunk, places: np.ndarray) -> Summary:
        length, firsts, starts, ends = chunk
        backend = self.source.backend
        span = firsts + np.arange((1 - length) * bool(np.any(firsts > starts)), length)
        rows = self._rows(span, (span >= starts) & (span < ends)).widened()

        # Every window of a stretch is near its first row, so three rows from there give the shift.
        low, middle, high = (np.searchsorted(self.used, part) for part in (starts, firsts, ends))
        near = np.minimum(np.maximum(middle - 1, low) + np.arange(3), high - 1)
        anchors = self._rows(self.used[near], np.ones(near.shape, bool)).widened()
        shift = middle_of_three(anchors.already_read().data)

        tally = backend.from_numpy(self.tally[places, None, :], backend.arange(0).dtype)
        sums = window_sums(rows.already_read().data, shift, tally, length)
        return summarise_windows(sums, rows, self.method.center)

    def solved(self, chunk: _Chunk) -> Answers[T] | None:
        """The places of its windows, and their answers."""
        backend = self.source.backend
        padded = (chunk.firsts + np.arange(chunk.length)).ravel()
        is_real = padded < chunk.ends.repeat(chunk.length)
        padded = np.where(is_real, padded, 0)
        places = padded[is_real]
        is_pending = is_real & self.is_wanted[padded]
        parts: list[Answers[T]] = []

        # Windows with fewer rows than columns are smaller than their sums.
        if chunk.length >= self.source.columns and is_pending.any():
            summary = self._summary(chunk, padded)
            summary = summary._replace(ok=summary.ok & backend.from_numpy(is_pending))
            if (sure := self.method.from_summary(summary)) is not None:
                members, answers = sure
                if np.array_equal(members, np.arange(len(padded))):
                    return places, answers
                is_pending[members[members >= 0]] = False
                parts.append((np.where(members < 0, -1, np.cumsum(is_real)[members] - 1), answers))

        own = np.flatnonzero(is_pending[is_real])
        is_left = np.ones(len(own), bool)
        for some, answers in self._from_triangles(places[own]):
            is_left[some[some >= 0]] = False
            parts.append((np.where(some < 0, -1, own[some]), answers))
        own = own[is_left]
        parts += [(own[some], answers) for some, answers in self._from_rows(places[own])]
        return (places, assembled(parts, len(places), backend)) if parts else None

    def answers(self, chunk: _Chunk) -> T | None:
        return None if (found := self.solved(chunk)) is None else found[1]

    @cached_property
    def _tree(self) -> RunTree:
        return RunTree.of(self.source.widened().already_read().data, self.source.columns)

    def _from_triangles(self, ends: np.ndarray) -> Iterator[Answers[T]]:
        """For those of the windows that end at these places which are long."""
        source = self.source
        p = source.columns
        long = np.flatnonzero(self.tally[ends, 0] > SHORT_WINDOW + SHORT_WINDOW_COLUMNS * p)
        nodes = self.windows.length.bit_length()
        step = self._per_chunk(nodes * (p + 2) * (p + source.responses) // CHUNK_BLOCKS)
        for some in (long[start : start + step] for start in range(0, len(long), step)):
            triangle, log_weight = self._tree.of_runs(self.firsts[ends[some]], ends[some] + 1)
            n = source.backend.from_numpy(self.tally[ends[some], 1:2, None], log_weight.dtype)
            about = source.rounding, source.is_coarse, p, self.method.center, True
            summary = summary_of(triangle, n, log_weight, *about)
            if (found := self.method.from_summary(summary)) is not None:
                members, answers = found
                yield np.where(members < 0, -1, some[members]), answers

    def _from_rows(self, ends: np.ndarray) -> Iterator[Answers[T]]:
        """For the windows that end at these places, in batches of similar lengths."""
        source = self.source
        kinds = np.frexp(self.tally[ends, 0])[1]
        for kind in np.unique(kinds):
            alike = np.flatnonzero(kinds == kind)
            length = max(self.tally[ends[alike], 0].max(), self.method.min_length)
            step = self._per_chunk(length * (source.columns + source.responses) // CHUNK_BLOCKS)
            for some in np.split(alike, range(step, len(alike), step)):
                places = self.firsts[ends[some], None] + np.arange(length)
                found = self.method.from_rows(self._rows(places, places <= ends[some, None]))
                if found is not None:
                    yield some[found[0]], found[1]
