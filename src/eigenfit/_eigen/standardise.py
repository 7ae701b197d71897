"""How a principal component analysis centres and scales its variables, from their summary."""

from .._backend import Array, DType, compiled, namespace
from .._linalg.entries import anywhere, at_least, at_most, largest, nonzero, total
from .._linalg.precision import precision_for
from .._primitives.blocks import times
from .._summary.solve import Summary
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


@compiled
def standardisation_of(
    summary: Summary, scale: bool, dtype: DType
) -> tuple[Array | None, Totals, Array]:
    """The multiplier of each variable, the totals, and whether the mean's low part matters."""
    sums, xp, units = summary.sums, namespace(summary.n), summary.units
    precision, factor = precision_for(xp, dtype), variance_factor(summary)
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

    offsets = xp.where(squares > 0, mean.high, 0.0) * xp.sqrt(sums.weight)
    rounding = times(xp.hypot(eps * xp.sqrt(squares), eps * offsets), multiplier)
    mean = mean if units is None else mean.scaled(1 / units)
    totals = Totals(trace, total_variance, mean, scales, sums.tally, rounding, ok)
    noticed = min(precision.null_share, precision.variance_error * precision.variance_range)
    negligible = NEGLIGIBLE * noticed * trace / at_most(summary.n, squares.shape[-1])
    return multiplier, totals, total(times(precision.eps * offsets, multiplier) ** 2) > negligible
