"""How a principal component analysis centres and scales its variables, from their summary."""

from typing import NamedTuple

from eigenfit._core.summary.solve import Summary, rows_behind
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace
from eigenfit._engine.linalg.matrices import anywhere, at_least, at_most, largest, nonzero, total
from eigenfit._engine.linalg.precision import SINGLE, Precision, precision_for
from eigenfit._engine.operators import DataGram
from eigenfit._engine.primitives.blocks import Standardisation, times
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source, UnusableDataError

from .axes import Totals

# The mean's rounding error enters the variances squared. It is left in only if that square is
# this small a share of the smallest error that the contract or the null rule could notice.
NEGLIGIBLE = 1e-2


class Standardised(NamedTuple):
    """The data Z of an analysis."""

    summary: Summary
    rows: Source
    how: Standardisation
    """What makes Z of the rows."""
    gram: DataGram
    totals: Totals
    contract: Precision
    """That of the results' float type."""
    summed_in: Precision
    """That of the sums in `gram`."""

    @property
    def null_share(self) -> float:
        return (SINGLE if self.summary.coarse else self.contract).null_share


def standardised(summary: Summary, rows: Source | None, scale: bool, dtype: DType) -> Standardised:
    """Each step that the data does not need is left out, which saves a sweep over every block."""
    backend = backend_of(summary.n)
    multiplier, totals = standardisation_of(summary, scale, dtype)
    if backend.known_any(~totals.ok):
        raise UnusableDataError
    rows, how = rows_behind(summary, rows, summary.sums.squares.shape[-1])
    how = how._replace(multiplier=multiplier)
    if not summary.is_centred:
        how = how._replace(shift=None, low=None)

    contract = precision_for(backend.xp, dtype)
    summed_in = rows.summed_in(contract)
    quick = how
    if how.low is not None and summary.sums.xx is None:
        matters = backend.possibly_any(_low_matters(summary, multiplier, totals.trace, summed_in))
        quick = how if matters else how._replace(low=None)
    gram = DataGram(rows, quick, contract.summed_in(summed_in), summary.sums.xx)
    return Standardised(summary, rows, how, gram, totals, contract, summed_in)


def representable(variance: Array, varies: Array, dtype: DType) -> Array:
    precision = precision_for(namespace(variance), dtype)
    return ~anywhere(varies & ~((variance >= precision.tiny) & (variance <= precision.huge)))


def variance_factor(summary: Summary) -> Array:
    """From sums of squares to variances."""
    return summary.n / (summary.n - 1) / summary.sums.weight


def _offsets(sums: Sums) -> Array:
    """The root of what each varying column's mean adds to its sum of squares."""
    xp = namespace(sums.weight)
    return xp.where(sums.squares > 0, sums.mean.high, 0.0) * xp.sqrt(sums.weight)


@compiled
def standardisation_of(summary: Summary, scale: bool, dtype: DType) -> tuple[Array | None, Totals]:
    """The multiplier of each variable, and the totals."""
    sums = summary.sums
    xp = namespace(summary.n)
    units = summary.units.columns
    factor = variance_factor(summary)
    squares = at_least(sums.squares, 0.0)
    mean = sums.mean
    eps = summary.rounding
    multiplier = None
    scales = xp.ones_like(squares)
    common = None
    if scale:
        # A spread within the rounding of the values is no spread.
        deviation = xp.sqrt(squares * factor)
        varies = deviation > eps * abs(mean.high)
        multiplier = xp.where(varies, 1 / nonzero(deviation), 0.0)
        scales = xp.where(varies, deviation / units, 1.0)
    elif not summary.units.are_plain:
        # All columns must share their units again: those of the widest.
        rescaled = xp.any(units != 1, axis=-1, keepdims=True)
        common = xp.where(rescaled, nonzero(largest(xp.sqrt(squares * factor) / units)), 1.0)
        multiplier = xp.where(squares > 0, 1 / (units * common), 0.0)
    trace = total(times(times(squares, multiplier), multiplier))
    total_variance = times(times(trace * factor, common), common)
    ok = summary.ok & representable(total_variance, trace > 0, dtype)

    return multiplier, Totals(
        trace, total_variance, summary.given_mean, scales, sums.tally, None, ok
    )


@compiled
def rounding_of(summary: Summary, multiplier: Array | None) -> Array:
    """For `Totals.rounding`."""
    xp = namespace(summary.n)
    sums = summary.sums
    size = xp.hypot(xp.sqrt(at_least(sums.squares, 0.0)), _offsets(sums))
    return times(size * summary.rounding, multiplier)


@compiled
def _low_matters(
    summary: Summary, multiplier: Array | None, trace: Array, sums: Precision
) -> Array:
    """Whether a pass in the precision `sums` needs the low part of the mean."""
    noticed = min(sums.null_share, sums.variance_error * sums.variance_range)
    negligible = NEGLIGIBLE * noticed * trace / at_most(summary.n, summary.sums.squares.shape[-1])
    return total(times(sums.eps * _offsets(summary.sums), multiplier) ** 2) > negligible
