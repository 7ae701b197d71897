"""The primitives of `_engine/primitives/labels.py`.

Rows are taken in the order of their labels, and nothing is scattered, so the bits never vary.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import HOST, Array, backend_of
from eigenfit._engine.linalg.products import SHORT_RUN, column_sums
from eigenfit._engine.primitives import labels as standard
from eigenfit._engine.primitives.blocks import Block
from eigenfit._engine.primitives.labels import Segments

from .launch import in_type, is_in_doubles, is_plain, joined_columns, launch_each, sums_of_segments
from .trials import EXAMPLE_LABELS, EXAMPLE_ROWS, Trial, replaces, whole_numbers

# A thread that takes the levels out of a column takes them out of this many rows.
LEVELLED_ROWS = 64


class _Pieces(NamedTuple):
    """Segments cut so short that no thread has much more to add than another."""

    edges: Array
    firsts: Array
    """The edges of the whole segments, among the pieces."""

    @classmethod
    def of(cls, segments: Segments) -> Self:
        backend = backend_of(segments.edges)
        xp = backend.xp
        whole = backend.cast(segments.edges, xp.int64)
        cuts = backend.arange(-(-segments.picks.shape[0] // SHORT_RUN)) * SHORT_RUN
        edges = xp.sort(xp.concat([whole, xp.maximum(cuts, whole[:1])]))
        return cls(edges, xp.searchsorted(edges, whole))

    @property
    def number(self) -> int:
        return int(self.edges.shape[0]) - 1

    def added(self, sums: Array) -> Array:
        """From the sums of the pieces to those of the segments."""
        reshape = backend_of(sums).xp.reshape
        count = self.firsts.shape[0] - 1
        whole = sums_of_segments(Block(reshape(sums, (self.number, -1))), count, self.firsts)
        return reshape(whole, (count, *sums.shape[1:]))


def _is_one_matrix(block: Block, *_: Any) -> bool:
    return block.x.ndim == 2 and is_plain(block) and (is_in_doubles(block) or block.reading is None)


def _list_types(_: Block, segments: Segments) -> tuple[Any, ...]:
    numpy_type = backend_of(segments.picks).numpy_type
    factors = segments.picks if segments.factors is None else segments.factors
    return numpy_type(segments.picks.dtype), numpy_type(factors.dtype)


def _example_segments(block: Block, pick: Any = np.int64, factor: Any = np.int64) -> Any:
    segments = Segments.by_label(block.codes, EXAMPLE_LABELS)
    factors = whole_numbers(EXAMPLE_ROWS, dtype=factor) if np.dtype(factor).kind == "f" else None
    return block, segments._replace(picks=HOST.cast(segments.picks, pick), factors=factors)


@replaces(standard.segment_sums, _is_one_matrix, Trial(_example_segments, _list_types))
def _segment_sums(block: Block, segments: Segments) -> Array:
    pieces = _Pieces.of(segments)
    lists = (pieces.edges, segments.picks, segments.factors)
    return pieces.added(sums_of_segments(block, pieces.number, *lists))[:, 0, :]


def _example_shifts(block: Block) -> tuple[Any, ...]:
    return *_example_segments(block), whole_numbers(EXAMPLE_LABELS, joined_columns(block))


@replaces(standard.segment_products, _is_one_matrix, Trial(_example_shifts))
def _segment_products(block: Block, segments: Segments, shifts: Array) -> Array:
    backend = backend_of(shifts)
    q = joined_columns(block)
    pieces = _Pieces.of(segments)
    labels = backend.xp.searchsorted(segments.edges, pieces.edges, side="right") - 1
    out = backend.empty((pieces.number, q + 1, q), backend.widest_float)
    lists = in_type((pieces.edges, segments.picks, labels), backend.xp.int64)
    items = pieces.number * (q + 1) * q
    launch_each("segment_products", items, block, *lists, in_type(shifts, out.dtype), out)
    return pieces.added(out)


def _example_levels(block: Block) -> tuple[Any, ...]:
    codes = np.column_stack([block.codes, EXAMPLE_LABELS - block.codes]).astype(np.int32)
    table = whole_numbers(EXAMPLE_LABELS + 1, joined_columns(block))
    return block._replace(codes=codes, reading=None), table, False


def _suits_levels(whole: Block, table: Array, may_overwrite: bool) -> bool:
    is_usual = whole.codes.dtype == backend_of(table).xp.int32
    return bool(is_usual and whole.x.ndim == 2 and is_plain(whole))


@replaces(standard.less_levels, _suits_levels, Trial(_example_levels))
def _less_levels(whole: Block, table: Array, may_overwrite: bool) -> tuple[Array, Array]:
    backend = backend_of(table)
    rows = whole.x.shape[0]
    width = joined_columns(whole)
    in_place = may_overwrite and whole.y is None and whole.x.dtype == table.dtype
    rest = whole.x if in_place else backend.empty((rows, width), table.dtype)
    squares = backend.empty((-(-rows // LEVELLED_ROWS), width), table.dtype)
    arrays = (whole.codes, table, rest, squares)
    items = squares.shape[0] * width
    launch_each("less_levels", items, whole, *arrays, share=LEVELLED_ROWS, Pick=whole.codes.dtype)
    return rest, column_sums(squares)
