"""The spectrum of a matrix whose rows are weighted and whose columns are scaled at will."""

from typing import NamedTuple

import numpy as np

from eigenfit._core.eigen.standardise import standardisation_of
from eigenfit._core.summary.solve import summarise
from eigenfit._engine.backend import Array, cached_property, to_numpy
from eigenfit._engine.linalg.matrices import beside, quotient
from eigenfit._engine.linalg.precision import precision_for
from eigenfit._engine.operators import DataGram
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.projection import row_squares, standardise
from eigenfit._engine.sources import Source

# The loadings of wide data are summed this many at a time, since all of them fill a dense x.
LOADINGS_AT_ONCE = 32


class Spectrum(NamedTuple):
    """Of Z: the centred and weighted rows, with each column times its `multiplier`."""

    multiplier: np.ndarray
    gram: np.ndarray
    """The smaller of ZᵀZ and ZZᵀ."""
    values: np.ndarray
    """Its eigenvalues, from the largest."""
    vectors: np.ndarray
    """Its eigenvectors, as columns."""

    def arbitrary_axis(self) -> np.ndarray:
        """A column that follows no pattern that data could have."""
        return np.sin(np.arange(1.0, len(self.values) + 1) ** 2)[:, None]


def _row_sums(block: Block, how: Standardisation, axes: Array, coefficients: Array) -> Array:
    z = standardise(block, how)
    scores = z @ axes
    return beside(row_squares(z), (scores * scores) @ coefficients)


class Reweighted:
    """A source with weights on its rows. The backend does the work, and results are on the host.

    If only some rows are `kept`, the weights and all results are for those alone.
    """

    def __init__(
        self, source: Source, kept: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> None:
        self.source = source.widened()
        self.precision = precision_for(source.backend.xp, source.backend.widest_float)
        self.kept = kept
        self.n = int(source.rows) if kept is None else len(kept)
        self.p = source.columns
        self.wide = self.p > source.rows
        self.weighted = weights is not None
        self.weights = np.broadcast_to(1.0, self.n) if weights is None else weights
        rows = self.source
        if weights is not None or kept is not None:
            rows = rows.with_columns(weights=self._for_all_rows(self.weights[:, None]))
        self.summary = summarise(rows, center=True, gram=not self.wide, min_rows=2)
        self._rows = self.source.in_units(self.summary.units)
        self.squares = to_numpy(self.summary.sums.squares)[0].astype(np.float64)
        """Of each column about its mean."""

    def _for_all_rows(self, values: np.ndarray) -> np.ndarray:
        """With zeros for the rows that are left out."""
        if self.kept is None:
            return values
        padded = np.zeros((int(self.source.rows), values.shape[1]))
        padded[self.kept] = values
        return padded

    def _for_kept_rows(self, values: Array) -> np.ndarray:
        return to_numpy(values) if self.kept is None else to_numpy(values)[self.kept]

    @cached_property
    def standardised(self) -> Spectrum:
        """With unit variance in each column, or a multiplier of zero for a constant one."""
        multiplier, _ = standardisation_of(self.summary, True, self.source.dtype)
        return self.spectrum(np.asarray(to_numpy(multiplier)[0], np.float64))

    @cached_property
    def rounding(self) -> np.ndarray:
        """The sum of squares that one rounding of every value adds to each column."""
        mean = to_numpy(self.summary.sums.mean.high)[0].astype(np.float64)
        eps = np.ravel(to_numpy(self.source.rounding))
        return np.asarray(eps**2 * self.squares + self.n * (eps * mean) ** 2)

    def _on_backend(self, values: np.ndarray) -> Array:
        backend = self.source.backend
        return backend.from_numpy(values.copy(), backend.widest_float)

    def _how(self, multiplier: np.ndarray) -> Standardisation:
        row = self._on_backend(multiplier[None, :])
        return Standardisation(*self.summary.sums.mean, row)

    def _operator(self, multiplier: np.ndarray) -> DataGram:
        """Tall data has the weights in its summary. Wide data takes them after each product."""
        return DataGram(self._rows, self._how(multiplier), self.precision, self.summary.sums.xx)

    def spectrum(self, multiplier: np.ndarray) -> Spectrum:
        gram = to_numpy(self._operator(multiplier).matrix(None))
        if self.wide and self.kept is not None:
            gram = gram[np.ix_(self.kept, self.kept)]
        if self.wide and self.weighted:
            gram = gram * np.outer(np.sqrt(self.weights), np.sqrt(self.weights))
        values, vectors = map(to_numpy, self.source.backend.eigh(self._on_backend(gram)))
        return Spectrum(multiplier, gram, values[::-1].astype(np.float64), vectors[:, ::-1])

    def loadings(self, spectrum: Spectrum, axes: np.ndarray) -> np.ndarray:
        """The products of Z's columns with the scores along these `axes` of its Gram matrix."""
        if not self.wide:
            return np.asarray(spectrum.gram @ axes)
        weighted = self._on_backend(self._for_all_rows(axes * np.sqrt(self.weights)[:, None]).T)
        return to_numpy(self._operator(spectrum.multiplier).loadings(weighted)).T

    def scores(self, spectrum: Spectrum, axes: np.ndarray) -> np.ndarray:
        """Of Z's rows, along these `axes` of its Gram matrix."""
        return axes if self.wide else self._times(spectrum.multiplier, axes)

    def _times(self, multiplier: np.ndarray, columns: np.ndarray) -> np.ndarray:
        product = self._for_kept_rows(self._operator(multiplier).scores(self._on_backend(columns)))
        return product * np.sqrt(self.weights)[:, None] if self.weighted else product

    def unit_axes(self, spectrum: Spectrum, k: int) -> np.ndarray:
        """The first k axes of the Gram matrix, scaled so that their scores have unit length."""
        axes = spectrum.vectors[:, :k]
        return axes if self.wide else axes / np.sqrt(spectrum.values[:k])

    def column_sums(self, spectrum: Spectrum, coefficients: np.ndarray) -> np.ndarray:
        """Each column's squares along the leading components, times their `coefficients`."""
        if not self.wide:
            return self._short_side(spectrum, coefficients)
        k = len(coefficients)
        sums = np.zeros((self.p, coefficients.shape[1]))
        for start in range(0, k, LOADINGS_AT_ONCE):
            stop = min(start + LOADINGS_AT_ONCE, k)
            loadings = self.loadings(spectrum, spectrum.vectors[:, start:stop])
            sums += loadings**2 @ coefficients[start:stop]
        return sums

    def row_sums(
        self, spectrum: Spectrum, coefficients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's sum of squares, and the same as `column_sums` for the rows."""
        if self.wide:
            return np.diag(spectrum.gram), self._short_side(spectrum, coefficients)
        axes = self._on_backend(spectrum.vectors[:, : len(coefficients)])
        how = self._how(spectrum.multiplier)
        sums = self._rows.gather(_row_sums, how, axes, self._on_backend(coefficients))
        weighted = np.multiply(self._for_kept_rows(sums).T, self.weights, order="C")
        return weighted[0], weighted[1:].T

    def _short_side(self, spectrum: Spectrum, coefficients: np.ndarray) -> np.ndarray:
        k = len(coefficients)
        return np.asarray(spectrum.vectors[:, :k] ** 2 @ (spectrum.values[:k, None] * coefficients))

    def correlations(
        self, directions: np.ndarray, spectrum: Spectrum, axes: np.ndarray
    ) -> np.ndarray:
        """Between scores along some `directions` in x's own units, and along the unit `axes`.

        Each row is for what its direction's scores add to those of the ones before.
        """
        directions = directions / to_numpy(self.summary.units.columns).T
        if self.wide:
            own = self._times(np.ones(self.p), directions)
            return np.asarray(np.linalg.qr(own)[0].T @ axes)
        # A square root of the Gram matrix has the same products as the rows, and is shorter.
        whole = self.standardised
        root = np.sqrt(np.maximum(whole.values, 0))[:, None] * whole.vectors.T
        root = quotient(root, whole.multiplier)
        wanted = root @ (spectrum.multiplier[:, None] * axes)
        return np.asarray(np.linalg.qr(root @ directions)[0].T @ np.linalg.qr(wanted)[0])
