"""The factors that stand out once every variable's noise has the same variance.

A variable's noise is at most what is left of it after any regression on the others. Scaled by that,
noise gives no eigenvalue beyond a known edge, however strong the factors are. The regressions come
from the spectrum, and the spectrum from the scales, so the two are found in turn.
"""

import math
from typing import NamedTuple

import numpy as np

from eigenfit._engine.linalg.matrices import quotient
from eigenfit._engine.sources import Source

from .reweighted import Reweighted, Spectrum
from .samples import find_samples

# The 97.5% point of the Tracy–Widom law. Scaled variables pass it about once in a hundred times.
TRACY_WIDOM = 1.45
# A row makes a component of its own from 1 + √(n / p) times the usual variance. If any does, rows
# are held to this share of that excess. Weighting all would correlate skewed data, such as counts.
LOUD_ROW = 0.5
# The rounds after the first, and whether each weighs the rows. New weights unsettle the columns'
# scales, which get a round to themselves before the rows are measured again.
WEIGHS_ROWS = (True, False, True)
# With this many rows to a column, a pass over them costs far more than all the decompositions...
VERY_TALL = 1000
# ...so it is made only for an eigenvalue that uneven rows could explain: one within this many times
# √(p / n) of the edge.
ROWS_REACH = 64
# A second pass only corrects the first, so it is spared sooner, and reaches less far.
TALL_AGAIN = 100
REACH_AGAIN = 8
# A row that has less than this weight, and yet more than this leverage, has a component to itself.
LIGHT_ROW = 0.5
OWN_LEVERAGE = 0.9
# No variable's noise is taken to be under this many roundings of its values.
NOISE_ROUNDINGS = 4
# Two columns are the same if their fingerprints agree to this many times the rounding of a sum.
COPY_ROUNDINGS = 64


class Edge(NamedTuple):
    """Where the spectrum of noise ends, given how the rows' variances spread about one."""

    second: float = 1.0
    third: float = 1.0
    """Their second and third moments."""

    @classmethod
    def of_rows(cls, variances: np.ndarray, p: float) -> "Edge":
        """Less the spread that a variance of only p normal values has by chance."""
        squares = variances * variances
        mean = variances.mean()
        second = max(1.0, squares.mean() / mean**2 / (1 + 2 / p))
        third = squares @ variances / len(variances) / mean**3 / (1 + 2 / p) / (1 + 4 / p)
        return cls(second, max(second**2, third))

    def repeated(self, times: float) -> "Edge":
        """A row that comes several times acts as one with that many times the variance."""
        return Edge(self.second * times, self.third * times**2)

    def at(self, n: float, p: float) -> float:
        """The largest sum of squares along any axis, in n × p values of unit variance."""
        # Uneven rows act like fewer and louder even rows, plus a constant.
        loudness = self.third / self.second
        rows = n * self.second / loudness**2
        # A scaled variable's own variance does not vary, which counts where either side is short.
        a, b = (math.sqrt(max(side - 1, 1)) for side in (rows, p))
        spread = (a + b) * math.cbrt(1 / a + 1 / b) * (1 - 1 / max(min(n, p), 2))
        return n - rows * loudness + loudness * ((a + b) ** 2 + TRACY_WIDOM * spread)


class Regressions:
    """Of each column on the others, and of each row, through the components above a `level`.

    Such a component leaves `level / value` of itself in the residuals, so one that is barely above
    is still treated as noise, and does not shrink the scales that it is judged by.
    """

    def __init__(
        self, data: Reweighted, spectrum: Spectrum, level: float, rows_each: float
    ) -> None:
        self.data = data
        self.spectrum = spectrum
        values = spectrum.values[spectrum.values > level]
        left = level / values
        # These turn squares along the components into the squares explained, and into leverages.
        self.coefficients = np.column_stack([1 - left**2, (1 - left) / values])
        # The degrees of freedom of the fits, and of their residuals.
        self.used = float(np.sum(1 - left**2))
        self.free = max(data.n - 1 - rows_each * self.used, 1)

    def _residual(self, squares: np.ndarray, explained: np.ndarray) -> np.ndarray:
        return np.asarray(np.maximum(squares - explained, self.data.precision.eps * squares))

    def _left_out(self, residual: np.ndarray, leverage: np.ndarray) -> np.ndarray:
        """What the sums of squares would be if nothing had a part in its own fit."""
        return np.asarray(residual / np.maximum(1 - leverage, self.data.precision.eps) ** 2)

    def multiplier(self) -> np.ndarray:
        """What gives each column's noise a variance of one, or less."""
        data = self.data
        multiplier = self.spectrum.multiplier
        squares = data.squares * multiplier**2
        explained, leverage = data.column_sums(self.spectrum, self.coefficients).T
        noise = self._left_out(self._residual(squares, explained), leverage)
        noise = np.minimum(noise * (data.n - 1) / self.free, squares)
        # Below this it is the rounding of the eigenvalues, or of the data.
        least = data.precision.gram_noise * data.p * squares
        least += NOISE_ROUNDINGS**2 * data.rounding * multiplier**2
        return quotient(multiplier, np.sqrt(np.maximum(noise, least) / (data.n - 1)))

    def row_variances(self) -> np.ndarray:
        """Of each row's noise before weighting, as a multiple of the usual one after it."""
        weights = self.data.weights
        squares, sums = self.data.row_sums(self.spectrum, self.coefficients)
        residual = self._residual(squares, sums[:, 0])
        if residual.sum() < self.data.precision.gram_noise * squares.sum():
            # The fit is exact, and no row's rounding is louder than another's.
            return np.ones(self.data.n)
        # The share of a row's variance that centring leaves.
        centred = 1 - weights / weights.sum()
        noise = np.minimum(self._left_out(residual, sums[:, 1] / centred), squares)
        return np.asarray(noise / (centred * weights * (residual.sum() / self.free)))


class Factors(NamedTuple):
    data: Reweighted
    spectrum: Spectrum
    axes: np.ndarray
    """A column for each factor: an axis of the spectrum's Gram matrix, with scores of length 1."""


def find_factors(source: Source) -> Factors:
    data = Reweighted(source)
    samples = find_samples(data)
    if samples.firsts is not None:
        factors = _of_distinct_columns(Reweighted(source, samples.firsts), 1.0)
        if factors.axes.size or not samples.may_be_classes:
            return factors
    return _of_distinct_columns(data, samples.rows_each)


def _of_distinct_columns(data: Reweighted, rows_each: float) -> Factors:
    spectrum = data.standardised
    copies = _copies(data, spectrum)
    if not copies.any():
        return _factors(data, spectrum, rows_each)
    # A copy shares its original's noise, so it is left out, unless copies are all there is to find.
    distinct = spectrum.multiplier * ~copies
    factors = _factors(data, data.spectrum(distinct), rows_each)
    is_mostly_copies = np.count_nonzero(copies) >= np.count_nonzero(distinct)
    if is_mostly_copies and not factors.axes.size:
        return _factors(data, spectrum, rows_each)
    return factors


def _copies(data: Reweighted, spectrum: Spectrum) -> np.ndarray:
    """Which columns repeat another, told by their covariances with one arbitrary score."""
    products = abs(data.loadings(spectrum, spectrum.arbitrary_axis())[:, 0])
    sizes = np.sqrt(data.squares)
    fingerprints = sizes * products
    varying = np.flatnonzero(spectrum.multiplier)
    order = varying[np.argsort(fingerprints[varying])]
    tolerance = COPY_ROUNDINGS * data.precision.gram_noise * products.max() * sizes[order[1:]]
    copies = np.zeros(data.p, bool)
    copies[order[1:]] = np.diff(fingerprints[order]) < tolerance
    return copies


def _factors(data: Reweighted, spectrum: Spectrum, rows_each: float) -> Factors:
    """From the `spectrum` of the correlations, where a sample has `rows_each` rows."""
    n = data.n - 1
    p = int(np.count_nonzero(spectrum.multiplier))
    if (order := min(n, p)) < 2:
        return Factors(data, spectrum, data.unit_axes(spectrum, 0))

    # 1. Regress on nearly every component, which uncovers factors of all sizes at once. The last
    # few are spared, or one total among the columns would leave none of them any noise.
    lowest = spectrum.values[order - math.isqrt(order)]
    level = max(lowest, data.precision.eps * spectrum.values[0])
    spectrum = data.spectrum(Regressions(data, spectrum, level, rows_each).multiplier())

    # 2. Regress on only those that pass the edge, and give loud rows less weight.
    edge = Edge().repeated(rows_each)
    level = edge.at(n, p)
    excess = math.sqrt(n / rows_each / p)
    is_measured = False
    for weighs_rows in WEIGHS_ROWS:
        regressions = Regressions(data, spectrum, level, rows_each)
        if weighs_rows and _rows_matter(data, spectrum.values / level, is_measured):
            is_measured = True
            variances = regressions.row_variances()
            if data.weighted or variances.max() > 1 + excess:
                loud = 1 + LOUD_ROW * excess
                data = Reweighted(data.source, data.kept, loud / np.maximum(variances, loud))
            edge = Edge.of_rows(variances * data.weights, max(p - regressions.used, 1))
            edge = edge.repeated(rows_each)
        spectrum = data.spectrum(regressions.multiplier())
        level = edge.at(regressions.free, p - regressions.used)

    # 3. Keep those that are shared among rows, and among enough columns.
    axes = data.unit_axes(spectrum, int(np.sum(spectrum.values > level)))
    if axes.size and data.weighted:
        axes = _shared_by_rows(data, spectrum, axes)
    if axes.size:
        axes = _shared_by_columns(data, spectrum, axes, edge)
    return Factors(data, spectrum, axes)


def _rows_matter(data: Reweighted, multiples: np.ndarray, is_measured: bool) -> bool:
    """Given the eigenvalues as `multiples` of the edge."""
    tall, reach = (TALL_AGAIN, REACH_AGAIN) if is_measured else (VERY_TALL, ROWS_REACH)
    if data.n < tall * data.p:
        return True
    return bool(np.any((multiples > 1) & (multiples < 1 + reach * math.sqrt(data.p / data.n))))


def _shared_by_rows(data: Reweighted, spectrum: Spectrum, axes: np.ndarray) -> np.ndarray:
    """The mixes of the `axes` that are not one row's own.

    Columns whose only value is in the same row agree perfectly, however little that row weighs.
    """
    if (light := np.flatnonzero(data.weights < LIGHT_ROW)).size == 0:
        return axes
    scores = data.scores(spectrum, axes)[light]
    own = scores[np.sum(scores * scores, axis=1) > OWN_LEVERAGE]
    return np.asarray(axes @ np.linalg.qr(own.T, mode="complete")[0][:, len(own) :])


def _shared_by_columns(
    data: Reweighted, spectrum: Spectrum, axes: np.ndarray, edge: Edge
) -> np.ndarray:
    """The mixes of the `axes` that pass the edge, each with its own variance counted as noise.

    Two variables that agree by chance seem to have no noise, and so make a component of any size.
    """
    lengths = np.sqrt(data.squares) * spectrum.multiplier
    correlations = quotient(data.loadings(spectrum, axes), lengths[:, None])
    # Ordered by their share of the correlations, what only a few variables have comes apart.
    rotation = np.linalg.eigh(correlations.T @ correlations)[1]
    shares = (correlations @ rotation) ** 2
    left = np.maximum(1 - shares.sum(axis=1, keepdims=True), data.precision.gram_noise * data.p)
    free = data.n - axes.shape[1]
    sizes = free * np.sum(shares / (shares + left), axis=0)
    passes = np.flatnonzero(sizes > edge.at(free, int(np.count_nonzero(lengths))))
    return np.asarray(axes @ rotation[:, passes])
