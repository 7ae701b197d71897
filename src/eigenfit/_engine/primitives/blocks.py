"""A block of rows, how it is read, and how its columns are centred and scaled."""

from collections.abc import Callable
from operator import matmul
from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, DType, T, backend_of, leaves, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, narrow
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.linalg.precision import widened


class Standardisation(NamedTuple):
    """`(x - shift - low) * multiplier` for each column. A step may be `None`."""

    shift: Array | None = None
    low: Array | None = None
    """What rounding took from the shift. It matters when the shift dwarfs the spread."""
    multiplier: Array | None = None

    def columns(self, which: slice) -> "Standardisation":
        return tree_map(lambda row: row[..., which], self)

    def in_dtype(self, dtype: DType) -> "Standardisation":
        """For a pass in `dtype`. What narrowing takes from the shift goes into `low`."""
        how = self
        if self.shift is not None and self.low is not None:
            shift, low = narrow(DoubleWord(self.shift, self.low), dtype)
            how = self._replace(shift=shift, low=low)
        return tree_map(lambda row: backend_of(row).cast(row, dtype), how)

    def shifted(self, values: Array) -> Array:
        """The first step alone. The others can be applied to a product afterwards."""
        return values if self.shift is None else backend_of(values).subtract_row(values, self.shift)

    def apply(self, values: Array) -> Array:
        values = self.shifted(values)
        if self.low is not None:
            values = backend_of(values).subtract_row(values, self.low)
        return times(values, self.multiplier)


class Projection(NamedTuple):
    """The map from rows x to `how.apply(x) @ matrix + offset`."""

    how: Standardisation
    matrix: Array
    offset: Array | None = None

    def folded(self) -> "Projection":
        """The same map with only a shift, which saves two sweeps over the rows."""
        how, matrix, offset = self
        matrix = matrix if how.multiplier is None else how.multiplier.mT * matrix
        if how.low is not None:
            offset = -(how.low @ matrix) if offset is None else offset - how.low @ matrix
        return Projection(Standardisation(how.shift), matrix, offset)

    def apply(self, values: Array, multiply: Callable[[Array, Array], Array] = matmul) -> Array:
        how, matrix, offset = tree_map(lambda a: backend_of(a).cast(a, values.dtype), self).folded()
        product = multiply(how.shifted(values), matrix)
        return product if offset is None else product + offset


class Units(NamedTuple):
    """Powers of two that bring extreme values into a safe range without rounding them.

    Ordinary data is read as it was given, and its units are plain ones.
    """

    columns: Any = 1.0
    """A row, for x and then y."""
    weight: Any = 1.0

    @property
    def are_plain(self) -> bool:
        return isinstance(self.columns, float)

    def apply(self, block: "Block") -> "Block":
        p = block.x.shape[-1]
        columns = backend_of(block.x).cast(self.columns, block.x.dtype)
        return block._replace(
            x=block.x * columns[..., :p],
            y=None if block.y is None else block.y * columns[..., p:],
            weights=None if block.weights is None else block.weights * self.weight,
        )


class RowScaling(NamedTuple):
    """A shift and a scale for each row, as columns: when the rows are variables, or scores."""

    how: Standardisation
    units: Array | None = None
    """Applied first."""


class Reading(NamedTuple):
    """What is to be done to a raw block before it is used."""

    dtype: DType
    drop_missing: bool = False
    join_y: bool = False
    """Whether y is read as further columns of x."""
    steps: tuple[Units | Projection, ...] = ()
    """After that, these are applied in turn. A projection replaces x by its image."""

    @property
    def only_casts(self) -> bool:
        return not (self.drop_missing or self.join_y or self.steps)


class Block(NamedTuple):
    """The same rows of every input, each (..., rows, columns)."""

    x: Array
    y: Any = None
    weights: Array | None = None
    codes: Any = None
    """Each row's label, from zero, with a column for each way of labelling the rows.

    All are -1 where a label is missing.
    """
    row_scaling: RowScaling | None = None
    """Until it is read: what reading does to each row of x."""
    reading: Reading | None = None
    """Until it is read: how to read it."""
    missing: Array | None = None
    """Once read: the rows that were dropped for a missing value."""

    def to_be_read(self, reading: Reading) -> "Block":
        return Block(self.x, self.y, self.weights, self.codes, self.row_scaling, reading)

    def read(self) -> "Block":
        """The block in one float type, with zero weight and zero values in each dropped row."""
        if (reading := self.reading) is None:
            return self
        backend = backend_of(self.x)
        xp = backend.xp
        x, y, scaling = tree_map(
            lambda array: backend.cast(array, reading.dtype), (self.x, self.y, self.row_scaling)
        )
        if scaling is not None:
            x = scaling.how.apply(times(x, scaling.units))
        if reading.join_y and y is not None:
            x = beside(x, y)
            y = None
        block = Block(x, y, widened(self.weights), self.codes)
        for step in reading.steps:
            if isinstance(step, Units):
                block = step.apply(block)
            else:
                block = block._replace(x=step.apply(block.x))
        if reading.drop_missing:
            block = block._without_gaps()
        if block.weights is None:
            return block
        is_dropped = block.weights == 0
        x, y = tree_map(lambda array: xp.where(is_dropped, 0.0, array), (block.x, block.y))
        return block._replace(x=x, y=y, weights=backend.cast(block.weights, reading.dtype))

    def _without_gaps(self) -> "Block":
        """With no weight in each row that has a NaN or lacks a label."""
        xp = namespace(self.x)
        missing = xp.any(xp.isnan(self.x), axis=-1, keepdims=True)
        for other in leaves((self.y, self.weights)):
            missing = missing | xp.any(xp.isnan(other), axis=-1, keepdims=True)
        if self.codes is not None:
            missing = missing | (self.codes[..., :1] < 0)
        if self.weights is None:
            return self._replace(weights=widened(~missing), missing=missing)
        return self._replace(weights=xp.where(missing, 0.0, self.weights), missing=missing)

    @property
    def values(self) -> list[Array]:
        """x, and y if there is one."""
        return [self.x] if self.y is None else [self.x, self.y]

    @property
    def dtype(self) -> DType:
        """The float type that it has once read."""
        return self.x.dtype if self.reading is None else self.reading.dtype

    def ones(self) -> Array:
        """A column of ones, as long as the block."""
        return backend_of(self.x).full((*self.x.shape[:-1], 1), 1.0, self.x.dtype)


def scaled_rows(rows: Array, factors: Array) -> Block:
    """`rows * factors` as a raw block, for a primitive that may never form the product."""
    scaling = RowScaling(Standardisation(multiplier=factors))
    return Block(rows, row_scaling=scaling, reading=Reading(rows.dtype))


def times(array: Array, factor: Array | None) -> Array:
    """`array * factor`, where `None` stands for ones."""
    return array if factor is None else array * factor


def root_weighted(rows: Array, weights: Array | None) -> Array:
    """Rows scaled so that their plain products are the weighted ones."""
    return rows if weights is None else rows * namespace(rows).sqrt(weights)


def row_weights(block: Block) -> Array:
    return times(block.ones(), block.weights)


def add_all(a: T, b: T) -> T:
    """Merge two results that are plain sums."""
    return tree_map(lambda first, second: first + second, a, b)
