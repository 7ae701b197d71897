"""x less its means and a fit of low rank, never formed whole for stored, sparse or large x."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import Array, cached_property, move, tree_map
from eigenfit._engine.linalg.double_word import as_double_word
from eigenfit._engine.linalg.matrices import above, beside, total
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, Standardisation, times
from eigenfit._engine.primitives.projection import standardise, weighted_rows
from eigenfit._engine.primitives.sums import Sums

from .base import Source, SparseRows
from .streamed import StreamedSource


class Removed(NamedTuple):
    """What is left is `(x - mean - mean_error - covariates @ coef) * kept`."""

    mean: Array
    mean_error: Array
    covariates: Array
    coef: Array
    kept: Array

    def of_rows(self, start: int, stop: int) -> "Removed":
        return self._replace(covariates=self.covariates[start:stop, :])

    def left_of(self, x: Array) -> Array:
        return (((x - self.mean) - self.mean_error) - self.covariates @ self.coef) * self.kept


def _block_left(block: Block, fitted: Removed) -> Array:
    return fitted._replace(covariates=block.y).left_of(standardise(block, Standardisation()))


def less(source: Source, fitted: Removed, loud: np.ndarray | None = None) -> Source:
    """The residuals of a source with no y, in the widest float. `fitted` is on its backend.

    Sparse x stays sparse if `loud` is given: the columns of which little is left.
    """
    source = source.widened()
    own = {field.name: getattr(source, field.name) for field in fields(source) if field.init}
    if type(source) is Source and not source.batch and source.rows > source.rows_to_copy:
        source = StreamedSource(**own)
    if isinstance(source, StreamedSource):
        return ResidualSource(**own, whole=source, fitted=fitted, loud=loud)
    plain = (
        source.with_data(weights=None)
        .read_with(drop_missing=False)
        .with_columns(y=fitted.covariates)
    )
    return source.with_data(x=plain.map(source.columns, _block_left, fitted))


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualSource(StreamedSource):
    whole: StreamedSource
    fitted: Removed
    loud: np.ndarray | None
    is_transposed: bool = False
    can_relay = False

    @property
    def slab_values(self) -> int:
        return self.whole.slab_values

    def transposed(self, how: Standardisation) -> Self:
        whole = replace(self.whole, reading=self.reading).transposed(how)
        return replace(
            self, whole=whole, data=whole.data, reading=whole.reading, is_transposed=True
        )

    def _read(self, start: int, stop: int) -> Block:
        block = replace(self.whole, data=self.data)._read(start, stop)
        x = self.backend.cast(block.x, self.reading.dtype)
        if not self.is_transposed:
            return block._replace(x=self.fitted.of_rows(start, stop).left_of(x))
        own = tree_map(lambda row: row[:, start:stop], self.fitted)
        return block._replace(x=own._replace(covariates=self.fitted.covariates).left_of(x.mT).mT)

    # Sparse x keeps its own products, which are corrected afterwards. That would cancel in the loud
    # columns, so those are emptied and join the covariates as dense residuals.

    @cached_property
    def _split(self) -> tuple[Source, Array, Sums] | None:
        """The residuals are a sparse source, centred, less its y times a matrix. Also its sums."""
        is_as_given = not (self.is_transposed or self.reading.steps)
        if self.loud is None or not (is_as_given and getattr(self.whole, "_is_plain", False)):
            return None
        backend = self.backend
        fitted = self.fitted
        whole = self.whole
        left = fitted.covariates
        right = fitted.coef
        if len(loud := np.flatnonzero(self.loud)):
            x = whole._x
            place = backend.from_numpy(loud)
            own = tree_map(
                lambda row: backend.xp.take(row, place, axis=1), (*fitted[:2], *fitted[3:])
            )
            dense = move(x.dense_columns(x.backend.from_numpy(loud)), backend, left.dtype)
            left = beside(left, Removed(*own[:2], left, *own[2:]).left_of(dense))
            picks = backend.cast(place[:, None] == backend.arange(self.columns), left.dtype)
            right = above(backend.xp.where(backend.from_numpy(self.loud), 0.0, right), -picks)
            whole = whole.with_data(x=x.without_columns(self.loud))
        whole = whole.with_columns(y=left)
        return whole, right, whole.sums(gram=False)

    @cached_property
    def _own(self) -> tuple[Array, Array]:
        """The sparse part's y, centred and weighted, and its products with itself."""
        assert self._split is not None
        whole, _, sums = self._split
        how = Standardisation(*sums.mean).columns(slice(self.columns, None))
        weights = tree_map(lambda w: move(w[:, :], self.backend), self.data.weights)
        rows = Source.of(whole.data.y).with_data(weights=weights).gather(weighted_rows, how)
        return rows, cross(rows, rows)

    @property
    def reading_cost(self) -> float:  # type: ignore[override]
        return self.whole.reading_cost

    @property
    def stored_values(self) -> float:
        return super().stored_values if self._split is None else self.whole.stored_values

    def sums(self, gram: bool) -> Sums:
        if self._split is None or self.data.y is not None:
            return super().sums(gram)
        whole, right, sums = self._split
        p = self.columns
        assert sums.xy is not None
        half = sums.xy - right.mT @ self._own[1] / 2
        squares = sums.squares[:, :p] - 2 * total(half.mT * right, -2)
        xx = whole.with_data(y=None).sums(gram=True).xx if gram else None
        xx = None if xx is None else xx - (half @ right + (half @ right).mT)
        return sums._replace(mean=as_double_word(0 * squares), squares=squares, xx=xx, xy=None)

    def sparse_rows(self, how: Standardisation) -> SparseRows | None:
        if self._split is None:
            return None
        whole, right, sums = self._split
        left, gram = self._own
        centring = Standardisation(*sums.mean).columns(slice(self.columns))
        z = whole.sparse_rows(centring._replace(multiplier=how.multiplier))
        assert z is not None and sums.xy is not None
        right = times(right, how.multiplier)
        mixed = times(sums.xy.mT, how.multiplier)

        def gram_times(vectors: Array) -> Array:
            taken = right @ vectors
            return (
                z.gram_times(vectors)
                - mixed.mT @ taken
                - right.mT @ (mixed @ vectors - gram @ taken)
            )

        return SparseRows(
            lambda vectors: z.times(vectors) - left @ (right @ vectors),
            lambda scores: z.transposed_times(scores) - right.mT @ (left.mT @ scores),
            gram_times,
        )
