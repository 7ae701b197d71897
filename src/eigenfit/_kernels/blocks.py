"""A block of rows, and how it is made ready for a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._backend import Array, DType, backend_of, tree_map

T = TypeVar("T")


class Block(NamedTuple):
    """The same rows of every input, each (..., rows, columns)."""

    x: Array
    y: Any = None
    weights: Array | None = None
    clusters: Array | None = None
    """Codes from zero; -1 where the label is missing."""
    missing: Array | None = None
    """Set on reading: the rows dropped for a missing value."""


class Units(NamedTuple):
    """Powers of two that bring each column into a safe range without rounding it."""

    x: Array
    """`None` in a reading that leaves x as it is."""
    y: Array | None
    weights: Array


class View(NamedTuple):
    """The solver's x is `(block.x - shift) * units`. Kernels move the units onto small factors."""

    shift: Array | None
    units: Array

    def shifted(self, x: Array) -> Array:
        return x if self.shift is None else backend_of(x).subtract_row(x, self.shift)


class Reading(NamedTuple):
    """How a pass wants its blocks."""

    dtype: DType
    drop_missing: bool = False
    units: Units | None = None
    join_y: bool = False
    """Whether y is read as further columns of x."""


def prepare(block: Block, reading: Reading) -> Block:
    """Cast and rescale a block, giving each dropped row zero weight and zero values."""
    backend = backend_of(block.x)
    xp, dtype, units = backend.xp, reading.dtype, reading.units
    x, y = tree_map(lambda array: backend.cast(array, dtype), (block.x, block.y))
    if reading.join_y and y is not None:
        x, y = xp.concat([x, y], axis=-1), None
    weights = None if block.weights is None else backend.cast(block.weights, backend.wide)
    missing = None
    if reading.drop_missing:
        missing = xp.any(xp.isnan(x), axis=-1, keepdims=True)
        for other in (y, weights):
            if other is not None:
                missing = missing | xp.any(xp.isnan(other), axis=-1, keepdims=True)
        if block.clusters is not None:
            missing = missing | (block.clusters < 0)
        kept = backend.cast(~missing, backend.wide)
        weights = kept if weights is None else xp.where(missing, 0.0, weights)
    if weights is not None:
        dropped = weights == 0
        x, y = tree_map(lambda array: xp.where(dropped, 0.0, array), (x, y))
        weights = backend.cast(weights if units is None else weights * units.weights, dtype)
    if units is not None:
        x = x if units.x is None else x * backend.cast(units.x, dtype)
        y = None if units.y is None or y is None else y * backend.cast(units.y, dtype)
    return Block(x, y, weights, block.clusters, missing)


def on_prepared(block: Block, reading: Reading, kernel: Callable[..., T], *args: Any) -> T:
    return kernel(prepare(block, reading), *args)


def weighted(array: Array, weights: Array | None) -> Array:
    return array if weights is None else array * weights


def root_weighted(array: Array, weights: Array | None) -> Array:
    """Rows scaled so that their plain products are the weighted ones."""
    return array if weights is None else array * backend_of(array).xp.sqrt(weights)


def add_all(a: T, b: T) -> T:
    """Merge two summaries that are plain sums."""
    return tree_map(lambda first, second: first + second, a, b)
