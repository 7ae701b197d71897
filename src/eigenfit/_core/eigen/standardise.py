"""How a principal component analysis centres and scales its variables, from their summary."""

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, DType, compiled, namespace
from eigenfit._engine.linalg.entries import anywhere, at_least, at_most, largest, nonzero, total
from eigenfit._engine.linalg.precision import Precision, precision_for
from eigenfit._engine.primitives.blocks import times
from eigenfit._engine.primitives.sums import Sums

from .axes import Totals

# The mean's rounding error enters the variances squared. It is left in only if that square is
# this small a share of the smallest error that the contract or the null rule could notice.
NEGLIGIBLE = 1e-2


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
    sums, xp, units = summary.sums, namespace(summary.n), summary.units
    factor = variance_factor(summary)
    squares, mean, eps = at_least(sums.squares, 0.0), sums.mean, summary.rounding
    multiplier, scales, common = None, xp.ones_like(squares), None
    if scale:
        # A spread within the rounding of the values is no spread.
        deviation = xp.sqrt(squares * factor)
        varies = deviation > eps * abs(mean.high)
        multiplier = xp.where(varies, 1 / nonzero(deviation), 0.0)
        scales = xp.where(varies, deviation if units is None else deviation / units, 1.0)
    elif units is not None:
        # All columns must share their units again: those of the widest.
        rescaled = xp.any(units != 1, axis=-1, keepdims=True)
        common = xp.where(rescaled, nonzero(largest(xp.sqrt(squares * factor) / units)), 1.0)
        multiplier = xp.where(squares > 0, 1 / (units * common), 0.0)
    trace = total(times(times(squares, multiplier), multiplier))
    total_variance = times(times(trace * factor, common), common)
    ok = summary.ok & representable(total_variance, trace > 0, dtype)

    mean = mean if units is None else mean.scaled(1 / units)
    return multiplier, Totals(trace, total_variance, mean, scales, sums.tally, None, ok)


@compiled
def rounding_of(summary: Summary, multiplier: Array | None) -> Array:
    """For `Totals.rounding`."""
    xp, sums = namespace(summary.n), summary.sums
    size = xp.hypot(xp.sqrt(at_least(sums.squares, 0.0)), _offsets(sums))
    return times(size * summary.rounding, multiplier)


@compiled
def low_matters(summary: Summary, multiplier: Array | None, trace: Array, sums: Precision) -> Array:
    """Whether a pass in the precision `sums` needs the low part of the mean."""
    noticed = min(sums.null_share, sums.variance_error * sums.variance_range)
    negligible = NEGLIGIBLE * noticed * trace / at_most(summary.n, summary.sums.squares.shape[-1])
    return total(times(sums.eps * _offsets(summary.sums), multiplier) ** 2) > negligible
