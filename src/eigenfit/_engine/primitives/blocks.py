"""A block of rows, how it is read, and how its columns are centred and scaled."""

from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, DType, T, backend_of, leaves, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, narrow
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.linalg.precision import widened


class Standardisation(NamedTuple):
    """`(x * unit - shift - low) * multiplier` for each column. A step may be `None`."""

    shift: Array | None = None
    low: Array | None = None
    """What rounding took from the shift. It matters when the shift dwarfs the spread."""
    multiplier: Array | None = None
    unit: Array | None = None
    """A power of two that brings extreme values into a safe range without rounding them."""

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
        """The first two steps alone. The others can be applied to a product afterwards."""
        values = times(values, self.unit)
        return values if self.shift is None else backend_of(values).subtract_row(values, self.shift)

    def apply(self, values: Array) -> Array:
        values = self.shifted(values)
        return times(values if self.low is None else values - self.low, self.multiplier)


class Projection(NamedTuple):
    """The map from rows x to `how.apply(x) @ matrix + offset`."""

    how: Standardisation
    matrix: Array
    offset: Array | None = None

    def folded(self) -> "Projection":
        """The same map with only a unit and a shift, which saves two sweeps over the rows."""
        how, matrix, offset = self
        matrix = matrix if how.multiplier is None else how.multiplier.mT * matrix
        if how.low is not None:
            offset = -(how.low @ matrix) if offset is None else offset - how.low @ matrix
        return Projection(Standardisation(how.shift, unit=how.unit), matrix, offset)

    def apply(self, values: Array, column_major: bool = False) -> Array:
        how, matrix, offset = tree_map(lambda a: backend_of(a).cast(a, values.dtype), self).folded()
        rows = how.shifted(values)
        product = (matrix.mT @ rows.mT).mT if column_major else rows @ matrix
        return product if offset is None else product + offset


class Reading(NamedTuple):
    """What is to be done to a raw block before it is used."""

    dtype: DType
    drop_missing: bool = False
    weight_unit: Array | None = None
    """A power of two that brings extreme weights into a safe range."""
    join_y: bool = False
    """Whether y is read as further columns of x."""
    projections: tuple[Projection, ...] = ()
    """After that, x is replaced by its image under each of these in turn."""

    @property
    def only_casts(self) -> bool:
        changes = self.drop_missing or self.join_y or self.projections
        return not changes and self.weight_unit is None


class Block(NamedTuple):
    """The same rows of every input, each (..., rows, columns)."""

    x: Array
    y: Any = None
    """The responses, or a `Standardisation` of each row, which reading applies."""
    weights: Array | None = None
    clusters: Any = None
    """Codes from zero, a column for each way of labelling. All are -1 where a label is missing."""
    missing: Array | None = None
    """Once read: the rows that were dropped for a missing value."""
    reading: Reading | None = None
    """Until it is read: how to read it."""

    def read(self) -> "Block":
        """The block in one float type, with zero weight and zero values in each dropped row."""
        if (reading := self.reading) is None:
            return self
        backend, dtype, missing = backend_of(self.x), reading.dtype, None
        xp, x = backend.xp, backend.cast(self.x, dtype)
        y = tree_map(lambda array: backend.cast(array, dtype), self.y)
        if isinstance(y, Standardisation):
            x, y = y.apply(x), None
        elif reading.join_y and y is not None:
            x, y = beside(x, y), None
        for projection in reading.projections:
            x = projection.apply(x)
        weights = None if self.weights is None else widened(self.weights)
        if reading.drop_missing:
            missing = xp.any(xp.isnan(x), axis=-1, keepdims=True)
            for other in leaves((y, weights)):
                missing = missing | xp.any(xp.isnan(other), axis=-1, keepdims=True)
            if self.clusters is not None:
                missing = missing | (self.clusters[..., :1] < 0)
            kept = widened(~missing)
            weights = kept if weights is None else xp.where(missing, 0.0, weights)
        if weights is not None:
            dropped = weights == 0
            x, y = tree_map(lambda array: xp.where(dropped, 0.0, array), (x, y))
            weights = backend.cast(times(weights, reading.weight_unit), dtype)
        return Block(x, y, weights, self.clusters, missing)

    @property
    def dtype(self) -> DType:
        """The float type that it has once read."""
        return self.x.dtype if self.reading is None else self.reading.dtype

    @property
    def is_transposed(self) -> bool:
        """Whether the rows are variables, each still to be standardised."""
        return isinstance(self.y, Standardisation)

    def ones(self) -> Array:
        """A column of ones, as long as the block."""
        return backend_of(self.x).full((*self.x.shape[:-1], 1), 1.0, self.x.dtype)


def scaled_rows(rows: Array, factors: Array) -> Block:
    """`rows * factors` as a raw block, for a primitive that may never form the product."""
    return Block(rows, Standardisation(multiplier=factors), reading=Reading(rows.dtype))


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
