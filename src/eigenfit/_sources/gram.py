"""Symmetric matrices as the eigen solvers see them: formed on request, or only multiplied by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from .._backend import Array, Backend, backend_of, compiled
from .._kernels.blocks import Block, add_all, weighted
from .._kernels.matrices import total
from .._kernels.precision import Precision
from .._kernels.products import column_squares, cross
from .._kernels.standardise import (
    Standard,
    gram_of,
    gram_times,
    in_dtype,
    projection,
    remainder_of,
    scaled_gram,
    tall_block,
    wide_block,
)
from .base import PRODUCT_ROWS, Source


class Operator(Protocol):
    @property
    def backend(self) -> Backend: ...

    @property
    def precision(self) -> Precision:
        """Of its products."""

    @property
    def order(self) -> int: ...

    @property
    def forming_work(self) -> float:
        """Multiplications needed to form the matrix."""

    @property
    def product_work(self) -> float:
        """Multiplications needed to apply it to one vector."""

    def matrix(self, settled: Array | None) -> Array:
        """The matrix, with the `settled` axes projected out."""

    def times(self, vectors: Array) -> Array:
        """`vectors @ matrix`."""


@compiled
def _times(matrix: Array, vectors: Array) -> Array:
    backend = backend_of(matrix)
    # With the thin factor on the left, BLAS streams the matrix about twice as fast.
    return backend.cast(backend.cast(vectors, matrix.dtype) @ matrix, backend.wide)


@dataclass(frozen=True, eq=False)
class GivenMatrix:
    values: Array
    backend: Backend
    precision: Precision
    forming_work = 0.0

    @property
    def order(self) -> int:
        return int(self.values.shape[-1])

    @property
    def product_work(self) -> float:
        return self.order**2

    def matrix(self, settled: Array | None) -> Array:
        # A decomposition in float32 errs by more than a float32 matrix's small eigenvalues allow.
        return self.backend.cast(self.values, self.backend.wide)

    def times(self, vectors: Array) -> Array:
        return _times(self.values, vectors)


def _on_standardised(
    block: Block,
    standardise: Callable[..., Array],
    how: Any,
    kernel: Callable[..., Array],
    arg: Any,
) -> Array:
    return kernel(standardise(block, how), arg)


@compiled
def _centred(vectors: Array) -> Array:
    return vectors - backend_of(vectors).xp.mean(vectors, axis=-1, keepdims=True)


def _weights(block: Block) -> Array:
    return block.weights


@dataclass(frozen=True, eq=False)
class DataGram:
    """The smaller of ZᵀZ and ZZᵀ, for the standardised and weighted data Z."""

    source: Source
    standard: Standard
    precision: Precision
    known: Array | None = None
    """The centred but unscaled ZᵀZ, if the first pass formed it."""
    finely: bool = False
    """Whether variances far below the largest are wanted from it."""

    def __post_init__(self) -> None:
        # Made now, because arrays first made inside a traced loop could not be used outside it.
        _ = self._blocks

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def wide(self) -> bool:
        return self.source.columns > self.source.rows

    @property
    def order(self) -> int:
        return int(min(self.source.rows, self.source.columns))

    @property
    def forming_work(self) -> float:
        return self.source.rows * self.source.columns * self.order / 2

    @property
    def product_work(self) -> float:
        return 2 * self.source.stored_values

    @cached_property
    def _blocks(self) -> tuple[Source, Callable[..., Array], Any]:
        """The source that runs along the long side, and how to standardise its blocks."""
        source = self.source
        standard = in_dtype(self.standard, source.reading.dtype)
        if not self.wide:
            # The source applies the units itself.
            return source, tall_block, standard._replace(units=None)
        weights = source.gather(_weights) if source.weighted else None
        return source.transposed(standard), wide_block, weights

    @cached_property
    def _shortcut(self) -> Callable[[Array], Array] | None:
        return self.source.implicit_gram(self.standard, self.wide, self.finely)

    def _sum(self, kernel: Callable[..., Array], arg: Any, min_rows: int) -> Array:
        source, *how = self._blocks
        return source.reduce(_on_standardised, add_all, *how, kernel, arg, min_rows=min_rows)

    def matrix(self, settled: Array | None) -> Array:
        if self.known is not None:
            return scaled_gram(self.known, self.standard.multiplier)
        return self._sum(gram_of, settled, self._blocks[0].gram_rows)

    def times(self, vectors: Array) -> Array:
        if self._shortcut is not None:
            return self._shortcut(vectors)
        return self._sum(gram_times, vectors, PRODUCT_ROWS)

    def lift(self, vectors: Array) -> Array:
        """From eigenvectors of ZZᵀ to those of ZᵀZ, not normalised."""
        data, standard = self, self.standard
        small_mean = standard.mean is not None and standard.mean_error is None
        if small_mean and not (self.finely or self.source.weighted):
            # Vectors that sum to zero do not see the mean, which saves subtracting it.
            vectors = _centred(vectors)
            data = replace(self, standard=standard._replace(mean=None))
        source, *how = data._blocks
        lifted = source.gather(_on_standardised, *how, projection, vectors)
        return self.backend.cast(lifted.mT, self.backend.wide)


def _remainder_gram(rows: Array, settled: Array) -> Array:
    return gram_of(remainder_of(rows, settled), None)


def _remainder_times(rows: Array, settled_and_vectors: tuple[Array, Array]) -> Array:
    settled, vectors = settled_and_vectors
    return gram_times(remainder_of(rows, settled), vectors)


def _column_remainders(rows: Array, settled: Array) -> Array:
    return column_squares(remainder_of(rows, settled))


def _row_remainders(rows: Array, settled: Array) -> Array:
    return total(remainder_of(rows, settled) ** 2, -1)


def _leak(rows: Array, settled: Array) -> Array:
    return cross(rows @ settled.mT, remainder_of(rows, settled))


@dataclass(frozen=True, eq=False, kw_only=True)
class RemainderGram(DataGram):
    """The same for what is left of Z without the `settled` axes and the spent variables.

    The axes are projected out of the rows before any product, which keeps the quiet variables'
    digits. Made by `of`.
    """

    settled: Array
    kept: Array | None
    """For tall data: one for each variable that is not spent, and zero for the others."""

    @classmethod
    def of(cls, whole: DataGram, settled: Array, live: Array) -> "RemainderGram":
        standard, kept = whole.standard, whole.backend.cast(live, settled.dtype)
        if whole.wide:
            standard, kept = standard._replace(multiplier=weighted(kept, standard.multiplier)), None
        return cls(whole.source, standard, whole.precision, settled=settled, kept=kept)

    def matrix(self, settled: Array | None) -> Array:
        gram = self._sum(_remainder_gram, self.settled, self._blocks[0].gram_rows)
        return scaled_gram(gram, self.kept)

    def times(self, vectors: Array) -> Array:
        operands = (self.settled, weighted(vectors, self.kept))
        return weighted(self._sum(_remainder_times, operands, PRODUCT_ROWS), self.kept)

    def squares(self) -> Array:
        """The sum of squares of each variable."""
        if not self.wide:
            return self._sum(_column_remainders, self.settled, 0)
        source, *how = self._blocks
        return source.gather(_on_standardised, *how, _row_remainders, self.settled).mT

    def leak(self) -> Array:
        """The products of the settled scores with what is left, which should be zero."""
        return weighted(self._sum(_leak, self.settled, PRODUCT_ROWS), self.kept)
