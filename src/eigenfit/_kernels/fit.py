"""A least-squares solution in the user's units, and how much of y it explains."""

from typing import NamedTuple

from .._backend import Array, DType, backend_of, compiled, namespace
from .matrices import all_finite, at_least, finisher, nonzero, total
from .normal_equations import Equations
from .pairs import Pair, as_pair, narrow
from .refinement import Estimate
from .scaling import Summary
from .whitening import Whitening


class Fit(NamedTuple):
    coef: Array
    coef_error: Array
    """What narrowing to the user's float type took from `coef`."""
    intercept: Array
    residual_rms: Array
    """Weighted root mean square of the residuals."""
    y_rms: Array
    """The same of y: about its mean if the model can fit a constant, and otherwise about zero."""
    r2: Array
    has_constant: Array
    constant_axis: Array
    """Without an intercept: the projection of a column of ones, in whitened coordinates."""
    x_mean: Pair
    y_mean: Pair
    spread: Array
    whitener: Array
    """Makes the columns of `(x - x_mean) / spread` uncorrelated, with unit mean square."""
    span: Array
    """An orthonormal basis for the rows of `(x - x_mean) / size`, among columns of zeros."""
    size: Array
    threshold: Array
    root_weight: Array
    log_weight: Array
    rank: Array
    identified: Array
    tally: Array
    solver: Array
    ok: Array


def _explained(
    xy: Array, variance: Array, estimate: Estimate, equations: Equations, whitening: Whitening
) -> Array:
    """The part of y's `variance` that the fit removes, given y's covariances with x."""
    xp, penalty = namespace(xy), equations.design.penalty
    direct = total((whitening.matrix.mT @ xy) ** 2, -2)
    if penalty is not None:
        direct = direct + total(penalty * estimate.coef.high**2, -2)
    # Subtracting the residuals from the total cancels when little is explained. Summing squared
    # effects does not, but errs in proportion to the condition number.
    little = 4 * direct * whitening.gain**2 < variance * xy.shape[-2] ** 0.5
    return xp.where(little, direct, variance - at_least(estimate.mean_square, 0.0))


@compiled
def in_user_units(
    estimate: Estimate,
    equations: Equations,
    whitening: Whitening,
    summary: Summary,
    has_constant: Array | None,
    dtype: DType,
) -> Fit:
    """`has_constant` is `None` for a model with an intercept."""
    backend = backend_of(equations.xy)
    xp, units, design = backend.xp, equations.units, equations.design
    assert units.y is not None
    variance = equations.y.variance
    explained = _explained(equations.xy, variance, estimate, equations, whitening)
    axis = xp.zeros_like(whitening.matrix[..., :1, :])
    if (centred := summary.centred) is not None:
        assert centred.y is not None
        x_unit, y_unit = units.x / summary.units.x, units.y / summary.units.y
        own = at_least(centred.y.squares, 0.0) / centred.weight * y_unit * y_unit
        xy = centred.xy * (y_unit / centred.weight) * x_unit.mT
        # Ridge shrinks the constant too, so its fitted values do not average to y's mean.
        about_mean = own - estimate.mean_square
        if design.penalty is None:
            about_mean = _explained(xy, own, estimate, equations, whitening)
        variance = xp.where(has_constant, own, variance)
        explained = xp.where(has_constant, about_mean, explained)
        axis = xp.where(has_constant, (centred.x.mean.high * x_unit) @ whitening.matrix, 0.0)

    spread = nonzero(design.spread)
    coef = narrow(as_pair(estimate.coef.high * (units.x.mT / units.y)), dtype)
    ok = summary.ok & ~estimate.failed & all_finite(coef.high) & all_finite(spread)
    final = finisher(ok, dtype)
    refined = xp.astype(estimate.steps > 0, estimate.steps.dtype)
    is_empty = (design.spread == 0) & (design.mean == 0)

    return Fit(
        coef=final(coef.high),
        coef_error=coef.low,
        intercept=final(estimate.intercept / units.y),
        residual_rms=final(xp.sqrt(at_least(estimate.mean_square, 0.0)) / units.y),
        y_rms=final(xp.sqrt(variance) / units.y),
        r2=final(explained / xp.where(variance > 0, variance, xp.nan)),
        has_constant=xp.ones_like(whitening.squared) if has_constant is None else has_constant,
        constant_axis=axis,
        x_mean=Pair(*map(final, narrow(equations.x.mean.scaled(1 / units.x), dtype))),
        y_mean=Pair(*map(final, narrow(equations.y.mean.scaled(1 / units.y), dtype))),
        spread=final(spread / units.x),
        whitener=final(whitening.matrix * spread.mT),
        span=backend.cast(whitening.span, dtype),
        size=backend.cast(xp.where(is_empty, 0.0, design.size / units.x), dtype),
        threshold=backend.cast(design.threshold, dtype),
        root_weight=final(xp.sqrt(equations.weight) / xp.sqrt(units.weights)),
        log_weight=final(summary.log_weight),
        rank=whitening.rank,
        identified=whitening.identified,
        tally=summary.sums.tally,
        solver=xp.where(whitening.squared[..., 0, 0], refined, refined + 2),
        ok=ok,
    )
