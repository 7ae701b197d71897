"""The fits of ridge regression at every penalty, from one decomposition."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.summary.solve import summarise
from eigenfit._core.summary.triangle import has_few_rows
from eigenfit._engine.backend import Array, backend_of, compiled, namespace, to_numpy
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.factorisations import descending_eigh, graded_svd
from eigenfit._engine.linalg.matrices import above, beside, largest, norm, root, safe_norm
from eigenfit._engine.linalg.precision import FACTORISATION_ROUNDINGS, precision_of
from eigenfit._engine.primitives.blocks import Block, Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source

from .paths import Path
from .summaries import TooCoarseError, all_rows
from .training import Training
from .validate import Method, is_too_coarse

# The default penalties run from this far below the least eigenvalue to as far above the greatest,
# which takes the fit from least squares to a constant, each to within a thousandth.
MARGIN = 1e3
# The error changes little within a factor of two, so there are this many for each factor of ten.
PER_DECADE = 4
MAX_PENALTIES = 100


class Complete(NamedTuple):
    """Some rows of left singular vectors that span everything but a constant."""

    vectors: Array
    values: Array
    effects: Array
    roots: Array
    """Of those rows' shares of the weight."""


class Ridges(NamedTuple):
    """What the formulas for leaving rows out need."""

    path: Path
    penalties: Array
    center: bool
    complete: Complete | None
    """For all the rows with a weight, if the path came from that."""


class Mirror(NamedTuple):
    """A reflection that takes the constant to the first axis. The others span the centred rows."""

    normal: Array | None

    @classmethod
    def of(cls, roots: Array, center: bool) -> Self:
        first = backend_of(roots).arange(roots.shape[0])[:, None] == 0
        return cls(
            roots / norm(roots) + backend_of(roots).cast(first, roots.dtype) if center else None
        )

    def reflected(self, rows: Array) -> Array:
        if (normal := self.normal) is None:
            return rows
        return rows[1:, :] - normal[1:, :] * (normal.mT @ rows / normal[:1, :])

    def back(self, rows: Array) -> Array:
        if (normal := self.normal) is None:
            return rows
        return above(0 * rows[:1, :], rows) - normal * (normal[1:, :].mT @ rows / normal[:1, :])


def joint_rows(block: Block, mean: DoubleWord, weight: Array) -> Array:
    """x and y about their `mean`, with the constant last, and each times the root of its share."""
    how = Standardisation(*mean)
    p = mean.high.shape[-1] - block.y.shape[-1]
    x = standardise(block, how.columns(slice(p)))
    rows = beside(x, how.columns(slice(p, None)).apply(block.y), block.ones())
    rows *= (row_weights(block) / weight) ** 0.5
    return rows


class _Spectrum(NamedTuple):
    training: Training
    left: Array
    path: Path
    """It lacks its filters, and also its directions if it is from the rows' products."""

    @property
    def is_from_products(self) -> bool:
        return self.path.directions.shape[-2] == 0


@compiled
def _singular(x: Array, y: Array) -> tuple[Array, Path]:
    left, values, right = graded_svd(x)
    return left, Path(right.mT, values, values, left.mT @ y)


def _rounding(whole: Training) -> Array:
    """What it can make of a singular value along each variable."""
    sizes = namespace(whole.x).hypot(whole.x_spread, whole.mean.high[:, : whole.x.shape[-1]])
    # A null singular value has the decomposition's rounding as well as the data's.
    eps = whole.rounding + FACTORISATION_ROUNDINGS * precision_of(sizes).eps
    rounding: Array = rank_threshold(eps, sizes.shape[-1]) * sizes
    return rounding


class Grid:
    """The penalties, and the paths along them. It keeps the latest decomposition."""

    def __init__(self, given: np.ndarray | None) -> None:
        self.given = self.values = given
        self._latest: _Spectrum | None = None

    def _decomposed(self, training: Training) -> _Spectrum:
        if self._latest is None or self._latest.training is not training:
            self._latest = _Spectrum(training, *_singular(training.x, training.y))
        return self._latest

    def methods_for(self, whole: Training) -> list[Method]:
        """Sets any default penalties from all the rows."""
        if self.given is None:
            spectrum = self._decomposed(whole)
            real = values = to_numpy(spectrum.path.lengths).astype(float)[:, 0]
            if not spectrum.is_from_products:
                floor = to_numpy(safe_norm(spectrum.path.directions * _rounding(whole).mT, -2))[0]
                real = values[values > floor] if np.any(values > floor) else np.ones(1)
            logs = 2 * np.log10([real.min(), real.max()]) + np.log10(float(whole.weight[0, 0]))
            low, high = logs + np.log10([1 / MARGIN, MARGIN])
            count = min(round(PER_DECADE * (high - low)) + 1, MAX_PENALTIES)
            with np.errstate(all="ignore"):
                self.values = np.logspace(low, high, count)
        return [self.path]

    def _row(self, training: Training) -> Array:
        assert self.values is not None
        return backend_of(training.x).from_numpy(self.values[None, :], training.x.dtype)

    def path(self, training: Training) -> Path:
        path = self._decomposed(training).path
        penalties = self._row(training) / training.weight
        return path._replace(filters=path.lengths / (path.lengths**2 + penalties))

    def coef(self, whole: Training, chosen: Any) -> Array:
        """At the `chosen` places: one for all the responses, or one for each."""
        assert self.values is not None
        spectrum = self._decomposed(whole)
        directions, values, _, effects = spectrum.path
        ridge = backend_of(values).from_numpy(self.values[None, np.ravel(chosen)], values.dtype)
        ridge = ridge / whole.weight
        if not spectrum.is_from_products:
            return directions @ (values / (values**2 + ridge) * effects)
        # A step on the true residuals squares the error that the products have left.
        left = spectrum.left
        mix = left @ (effects / (values**2 + ridge))
        coef = whole.x.mT @ mix
        residuals = whole.y - whole.x @ coef - ridge * mix
        return coef + whole.x.mT @ (left @ (left.mT @ residuals / (values**2 + ridge)))

    def for_leaving_out(self, source: Source, center: bool) -> tuple[Training, Ridges, bool]:
        """A summary of all the rows, its path, and whether it is exact."""
        whole, complete = self._if_wide(source, center) or (None, None)
        is_exact = True
        if whole is None:
            whole, is_exact = self._fine_enough(source, center)
        self.methods_for(whole)
        return whole, Ridges(self.path(whole), self._row(whole), center, complete), is_exact

    def _fine_enough(self, source: Source, center: bool) -> tuple[Training, bool]:
        """Sums of products are tried first only if reading the rows again is cheap."""
        if type(source) is Source and not has_few_rows(source.rows, source.columns):
            with suppress(TooCoarseError):
                whole = all_rows(source, False, center)
                self.methods_for(whole)
                growth = self.path(whole).own_growth(whole)
                if not is_too_coarse(growth, source.precision.variance_error):
                    return whole, False
        return all_rows(source, True, center), True

    def _if_wide(self, source: Source, center: bool) -> tuple[Training, Complete] | None:
        """Wide rows are their own factor, so one decomposition serves the fit and its errors."""
        p = source.columns
        if source.rows > p:
            return None
        rows = source.widened()
        summary = summarise(rows, center=center, gram=False, min_rows=1 + center)
        if not summary.units.are_plain:
            return None
        if rows.weighted:
            rows = rows.in_memory(np.flatnonzero(to_numpy(rows.gather(row_weights))))
        mean = summary.sums.mean
        matrix = rows.gather(joint_rows, mean, summary.sums.weight)
        roots = matrix[:, -1:]
        mirror = Mirror.of(roots, center)
        factor = mirror.reflected(matrix)
        of_source = source.rounding, source.is_coarse, source.dtype
        whole = Training(
            factor[:, :p], factor[:, p:-1], mean, summary.sums.weight, summary.n, *of_source
        )
        self._latest = self._from_products(whole, source.precision.variance_error)
        _, left, path = self._decomposed(whole)
        return whole, Complete(mirror.back(left), path.lengths, path.effects, roots)

    def _from_products(self, whole: Training, allowed: float) -> _Spectrum | None:
        """From the rows' products with each other, if those hold the errors to `allowed`."""
        backend = backend_of(whole.x)
        squares, vectors = descending_eigh(whole.x @ whole.x.mT)
        least = squares[-1:, :]
        if self.given is not None:
            least = least + float(self.given.min()) / whole.weight
        elif backend.known_any(least <= largest(_rounding(whole)) ** 2):
            return None
        if is_too_coarse(backend.xp.where(least > 0, squares[:1, :] / least, np.inf), allowed):
            return None
        values = root(squares)
        return _Spectrum(whole, vectors.mT, Path(vectors[:0, :], values, values, vectors @ whole.y))
