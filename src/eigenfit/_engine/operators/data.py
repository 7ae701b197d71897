"""The Gram matrix of a source's rows as an operator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, cast

from eigenfit._engine.backend import Array, backend_of, cached_property, compiled, namespace, spans
from eigenfit._engine.linalg.factorisations import deflate, remainder_of
from eigenfit._engine.linalg.matrices import above
from eigenfit._engine.linalg.precision import Precision, widened
from eigenfit._engine.linalg.products import column_squares, cross
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Standardisation,
    add_all,
    root_weighted,
    row_weights,
    times,
)
from eigenfit._engine.primitives.projection import (
    gram_times,
    project,
    row_squares,
    standardise,
    weighted_rows,
)
from eigenfit._engine.primitives.sums import gram_matrix
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.base import SparseRows

# Rows per block for a product with a few vectors, whose result is as large as that many rows.
PRODUCT_ROWS = 128
# Below this density, sparse products form ZZᵀ faster than dense slabs, this many columns at a time.
SPARSE_DENSITY = 0.06
SPARSE_VECTORS = 16

RowKernel: TypeAlias = Callable[[Array, Any], Array]


def is_sparse(rows: Source) -> bool:
    return rows.stored_values < SPARSE_DENSITY * rows.rows * rows.columns


@compiled
def scaled_gram(gram: Array, multiplier: Array | None) -> Array:
    return gram if multiplier is None else gram * multiplier * multiplier.mT


def _variables_as_rows(block: Block, weights: Array | None) -> Array:
    """From a block of a transposed source, whose reading has standardised each variable."""
    rows = standardise(block, Standardisation())
    if weights is None:
        return rows
    return namespace(rows).where(weights.mT > 0, root_weighted(rows, weights.mT), 0.0)


def _on_rows(
    block: Block, how: Any, wide: bool, removed: Array | None, kernel: RowKernel, operand: Any
) -> Array:
    rows = _variables_as_rows(block, how) if wide else weighted_rows(block, how)
    return kernel(rows if removed is None else remainder_of(rows, removed), operand)


def _gram(rows: Array, locked: Array | None) -> Array:
    rows = deflate(rows, locked)
    return cross(rows, rows)


def _gram_times(rows: Array, vectors: Array) -> Array:
    return gram_times(Block(rows), Standardisation(), vectors)


def _scores(rows: Array, vectors: Array) -> Array:
    # In this order the result is laid out as the components will be.
    return (backend_of(rows).cast(vectors, rows.dtype) @ rows.mT).mT


def _weighted_scores(block: Block, projection: Projection) -> Array:
    return root_weighted(project(block, projection), block.weights)


def _squares(rows: Array, wide: bool) -> Array:
    return row_squares(rows) if wide else column_squares(rows)


def _leak(rows: Array, axes: Array) -> Array:
    return cross(rows @ axes.mT, remainder_of(rows, axes))


@compiled
def _centred(vectors: Array) -> Array:
    return vectors - namespace(vectors).mean(vectors, axis=-1, keepdims=True)


class DataGram:
    """The smaller of ZᵀZ and ZZᵀ, for the standardised and weighted rows Z.

    `known` is the centred but unscaled ZᵀZ, if the summary has it. `dual` asks for ZZᵀ whatever
    the shape.
    """

    def __init__(
        self,
        rows: Source,
        how: Standardisation,
        precision: Precision,
        known: Array | None = None,
        dual: bool = False,
    ) -> None:
        self.rows = rows
        self.how = how
        self.precision = precision
        self.known = known
        self.wide = dual or rows.columns > rows.rows
        self.order = int(rows.rows if self.wide else rows.columns)
        self._how: Any = how.in_dtype(rows.reading.dtype) if known is None else how
        if self.wide:
            self._how = rows.without_x().gather(row_weights) if rows.weighted else None
        if rows.backend.compiles:
            # Arrays first made inside a traced loop could not be used outside it.
            _ = self._long

    @cached_property
    def _long(self) -> Source:
        """The side that passes run along."""
        rows = self.rows
        return rows.transposed(self.how.in_dtype(rows.reading.dtype)) if self.wide else rows

    def sharing_cores(self) -> AbstractContextManager[object]:
        return self.rows.backend.sharing_cores()

    def _sum(self, kernel: RowKernel, operand: Any, removed: Array | None = None) -> Array:
        blocks = self._long.in_blocks_of(None if kernel is _gram else PRODUCT_ROWS)
        return blocks.reduce(_on_rows, add_all, self._how, self.wide, removed, kernel, operand)

    @property
    def _direct(self) -> Standardisation | None:
        """How a primitive gets Z from the long side, unless that has weights on its columns."""
        if not self.wide:
            return cast(Standardisation, self._how)
        return None if self.rows.weighted else Standardisation()

    def matrix(self, locked: Array | None) -> Array:
        if self.known is not None:
            return scaled_gram(self.known, self.how.multiplier)
        if is_sparse(self.rows) and self.wide and locked is None and self._sparse is not None:
            backend = self.rows.backend
            identity = backend.eye(self.order, backend.widest_float)
            groups = spans(self.order, SPARSE_VECTORS)
            return above(*(self.times(identity[start:stop, :]) for start, stop in groups))
        if locked is not None or self._direct is None:
            return self._sum(_gram, locked)
        return self._long.in_blocks_of().reduce(gram_matrix, add_all, self._direct)

    @cached_property
    def _sparse(self) -> SparseRows | None:
        return self.rows.sparse_rows(self.how)

    def times(self, vectors: Array) -> Array:
        if (z := self._sparse) is not None:
            columns = vectors.mT
            return (z.times(z.transposed_times(columns)) if self.wide else z.gram_times(columns)).mT
        if self._direct is None:
            return self._sum(_gram_times, vectors)
        blocks = self._long.in_blocks_of(PRODUCT_ROWS)
        return blocks.reduce(gram_times, add_all, self._direct, vectors)

    def loadings(self, vectors: Array) -> Array:
        """For wide data: from eigenvectors of ZZᵀ to those of ZᵀZ, not normalised."""
        if self._sparse is not None:
            return self._sparse.transposed_times(vectors.mT).mT
        data = self
        small_shift = self.how.shift is not None and self.how.low is None
        if small_shift and not (self.rows.weighted or self.rows.device.has_kernels):
            # Vectors that sum to zero do not see a small mean, which saves subtracting it.
            vectors = _centred(vectors)
            data = DataGram(self.rows, self.how._replace(shift=None), self.precision)
        if data._direct is None:
            scores = data._long.gather(_on_rows, data._how, True, None, _scores, vectors)
        else:
            scores = data._long.gather(project, Projection(data._direct, vectors.mT))
        return widened(scores.mT)

    def scores(self, columns: Array) -> Array:
        """Z times these columns."""
        if self._sparse is not None:
            return self._sparse.times(columns)
        return self.rows.gather(_weighted_scores, Projection(self.how, columns))


class RemainderGram(DataGram):
    """The same for what is left of Z without the `axes`, and of its `live` variables only.

    The axes are projected out of the rows before any product, which keeps quiet variables' digits.
    """

    def __init__(self, whole: DataGram, axes: Array, live: Array) -> None:
        how = whole.how
        kept = backend_of(axes).cast(live, axes.dtype)
        # A wide variable is a row, and is dropped as it is read. A tall one is dropped afterwards.
        self.axes = axes
        self.kept = None if whole.wide else kept
        how = how._replace(multiplier=times(kept, how.multiplier)) if whole.wide else how
        super().__init__(whole.rows, how, whole.precision)

    def matrix(self, locked: Array | None) -> Array:
        return scaled_gram(self._sum(_gram, None, self.axes), self.kept)

    def times(self, vectors: Array) -> Array:
        return times(self._sum(_gram_times, times(vectors, self.kept), self.axes), self.kept)

    def squares(self) -> Array:
        """The sum of squares of each variable."""
        if self.wide:
            return self._long.gather(_on_rows, self._how, True, self.axes, _squares, True).mT
        return self._sum(_squares, False, self.axes)

    def leak(self) -> Array:
        """The products of the axes' scores with what is left, which should be zero."""
        return times(self._sum(_leak, self.axes), self.kept)
