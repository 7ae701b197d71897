"""A least-squares solution in the user's units, and how much of y it explains."""

from typing import Any, NamedTuple

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word, narrow
from eigenfit._engine.linalg.entries import all_finite, at_least, finisher, nonzero, total
from eigenfit._engine.linalg.precision import precision_for

from .accuracy import Solution
from .equilibrate import Equations, rank_threshold
from .precondition import Preconditioner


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
    effects: Array
    constant_axis: Array
    """The whitened coordinates of the fitted values, and of a constant among the columns."""
    x_mean: DoubleWord
    y_mean: DoubleWord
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
    effects: Array,
    variance: Array,
    solution: Solution,
    equations: Equations,
    preconditioner: Preconditioner,
) -> Array:
    """The part of y's `variance` that the fit removes."""
    direct = total(effects * effects, -2)
    if equations.penalty is not None:
        direct = direct + total(equations.penalty * solution.coef**2, -2)
    # Subtracting the residuals from the total cancels when little is explained. Summing squared
    # effects does not, but errs with the squared condition number. The smaller error is chosen.
    little = 4 * direct * preconditioner.inverse_norm**2 < variance * effects.shape[-2] ** 0.5
    return namespace(direct).where(little, direct, variance - solution.mean_square)


@compiled
def in_user_units(
    solution: Solution,
    equations: Equations,
    preconditioner: Preconditioner,
    summary: Summary,
    has_constant: Array | None,
    dtype: DType,
) -> Fit:
    """`has_constant` is `None` for a model with an intercept."""
    backend, w, x, y = backend_of(equations.xy), preconditioner.matrix, equations.x, equations.y
    xp, x_units, y_units = backend.xp, x(equations.units), y(equations.units)
    solution = solution._replace(mean_square=at_least(solution.mean_square, 0.0))
    variance, axis = y(equations.variance), xp.zeros_like(w[..., :1, :])
    explained = _explained(solution.effects, variance, solution, equations, preconditioner)
    if (centred := summary.centred) is not None:
        assert centred.xy is not None
        multiplier = equations.multiplier
        own = y(at_least(centred.squares, 0.0) / centred.weight * multiplier * multiplier)
        xy = centred.xy * (y(multiplier) / centred.weight) * x(multiplier).mT
        # Ridge shrinks the constant too, so its fitted values do not average to y's mean.
        about_mean = own - solution.mean_square
        if equations.penalty is None:
            about_mean = _explained(w.mT @ xy, own, solution, equations, preconditioner)
        variance = xp.where(has_constant, own, variance)
        explained = xp.where(has_constant, about_mean, explained)
        axis = xp.where(has_constant, x(centred.mean.high * multiplier) @ w, 0.0)

    spread, p = nonzero(equations.spread), w.shape[-2]
    coef = narrow(as_double_word(solution.coef * (x_units.mT / y_units)), dtype)
    ok = summary.ok & ~solution.inaccurate & all_finite(coef.high)
    final = finisher(ok, dtype)
    mean = DoubleWord(*map(final, narrow(equations.mean.scaled(1 / equations.units), dtype)))
    size = equations.span_units / x_units
    # The span is kept in `dtype`, so rows are compared with it no more finely than that.
    threshold = at_least(equations.threshold, rank_threshold(precision_for(xp, dtype).eps, p))
    if backend.possibly_any(equations.spread == 0):
        size = xp.where((equations.spread == 0) & (x(equations.mean.high) == 0), 0.0, size)
    root_weight = xp.sqrt(equations.weight) / summary.units.weight**0.5
    integer = summary.sums.tally.dtype
    refined = backend.cast(solution.refined, integer)

    return Fit(
        coef=final(coef.high),
        coef_error=coef.low,
        intercept=final(solution.intercept / y_units),
        residual_rms=final(xp.sqrt(solution.mean_square) / y_units),
        y_rms=final(xp.sqrt(variance) / y_units),
        r2=final(explained / xp.where(variance > 0, variance, xp.nan)),
        has_constant=backend.full(root_weight.shape, True)
        if has_constant is None
        else has_constant,
        effects=solution.effects / y_units,
        constant_axis=axis,
        x_mean=mean.columns(slice(p)),
        y_mean=mean.columns(slice(p, None)),
        spread=final(spread / x_units),
        whitener=final(w * spread.mT),
        span=backend.cast(preconditioner.span, dtype),
        size=backend.cast(size, dtype),
        threshold=backend.cast(threshold, dtype),
        root_weight=final(root_weight),
        log_weight=final(summary.sums.log_weight),
        rank=backend.cast(preconditioner.rank, integer),
        identified=preconditioner.identified,
        tally=summary.sums.tally,
        solver=xp.where(preconditioner.from_gram[..., 0, 0], refined, refined + 2),
        ok=ok,
    )


class Freedom(NamedTuple):
    """Degrees of freedom, as whatever kind of numbers they were counted from."""

    parameters: Any
    residual: Any
    explanatory: Any
    """The parameters beyond a constant."""
    model: Any
    """Those of them that are not absorbed, which the F statistic tests."""
    test: Any
    """Those of the t and F distributions."""


def degrees_of_freedom(
    n: Any, rank: Any, intercept: bool, constant: Any = 0, clusters: Any = None, absorbed: int = 0
) -> Freedom:
    """`constant` is one if the model can fit a constant, and `clusters` is their number.

    Any `absorbed` parameters include that constant.
    """
    parameters = rank + int(intercept) + absorbed
    residual = (n - parameters + abs(n - parameters)) // 2
    test = residual if clusters is None else clusters - 1
    explanatory = parameters - constant
    return Freedom(parameters, residual, explanatory, rank if absorbed else explanatory, test)
