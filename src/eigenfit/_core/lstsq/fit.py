"""A least-squares solution in the user's units, and how much of y it explains."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word, narrow
from eigenfit._engine.linalg.matrices import all_finite, at_least, nonzero, total
from eigenfit._engine.linalg.precision import precision_for
from eigenfit._engine.primitives.sums import Sums

from .accuracy import Solution
from .equilibrate import Equations, rank_threshold
from .precondition import Preconditioner


class Span(NamedTuple):
    """What a deficient design has seen."""

    basis: Array
    """Orthonormal, for the rows of `(x - x_mean) / size`, among columns of zeros."""
    size: Array
    threshold: Array
    """Of rank, in those units."""


class Workings(NamedTuple):
    """What robust errors and absorbed effects need of a solve, and a result does not."""

    coef_error: Array
    """What narrowing to the user's float type took from `coef`."""
    effects: Array
    """The whitened coordinates of the fitted values."""
    constant_axis: Array
    """Those of a constant among the columns, or zeros."""
    spread: Array
    whitener: Array
    """Both as they were before narrowing, whose rounding the condition number would magnify."""
    row_whitener: Any = None
    """For the derivatives of a ridge fit that may have too few rows: one within their span."""


class Fit(NamedTuple):
    """Each is a matrix with a column for each variable or response, but for the last four."""

    coef: Array
    intercept: Array
    x_mean: DoubleWord
    y_mean: DoubleWord
    residual_rms: Array
    """Weighted root mean square of the residuals."""
    y_rms: Array
    """The same of y: about its mean if the model can fit a constant, and otherwise about zero."""
    r2: Array
    spread: Array
    whitener: Array
    """Makes the columns of `(x - x_mean) / spread` uncorrelated, with unit mean square."""
    root_weight: Array
    log_weight: Array
    has_constant: Array
    rank: Array
    identified: Array
    """For each slope, and last the intercept: whether the data determines it."""
    span: Any
    """A `Span`, unless the design is known to have full rank."""
    workings: Any
    """`Workings`, which a result does not keep."""
    n_samples: Any
    n_dropped: Any
    solver: Array
    ok: Array


# The fields that are in the user's float type, and NaN for a problem that is not ok.
ANSWERS = Fit._fields[: Fit._fields.index("has_constant")]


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
    little = 4 * direct * preconditioner.growth**2 < variance * effects.shape[-2] ** 0.5
    return namespace(direct).where(little, direct, variance - solution.mean_square)


def _about_constant(
    solution: Solution, equations: Equations, preconditioner: Preconditioner, centred: Sums
) -> tuple[Array, Array, Array]:
    """If the columns make a constant: y's variance, the part explained, and its axis."""
    assert centred.xy is not None
    w = preconditioner.matrix
    multiplier = equations.multiplier
    variance = equations.y(
        at_least(centred.squares, 0.0) / centred.weight * multiplier * multiplier
    )
    axis = equations.x(centred.mean.high * multiplier) @ w
    if equations.penalty is not None:
        # Ridge shrinks the constant too, so its fitted values do not average to y's mean.
        return variance, variance - solution.mean_square, axis
    xy = centred.xy * (equations.y(multiplier) / centred.weight) * equations.x(multiplier).mT
    return variance, _explained(w.mT @ xy, variance, solution, equations, preconditioner), axis


def _span(equations: Equations, basis: Array, dtype: DType) -> Span:
    backend = backend_of(basis)
    xp = backend.xp
    is_zero = (equations.spread == 0) & (equations.x(equations.mean.high) == 0)
    size = xp.where(is_zero, 0.0, equations.span_units / equations.x(equations.units))
    # The span is kept in `dtype`, so rows are compared with it no more finely than that.
    least = rank_threshold(precision_for(xp, dtype).eps, size.shape[-1])
    parts = (basis, size, backend.at_least(equations.threshold, least))
    return Span(*(backend.cast(part, dtype) for part in parts))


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
    w = preconditioner.matrix
    backend = backend_of(w)
    xp = backend.xp
    p = w.shape[-2]
    x_units = equations.x(equations.units)
    y_units = equations.y(equations.units)

    variance = equations.y(equations.variance)
    explained = _explained(solution.effects, variance, solution, equations, preconditioner)
    axis = backend.full((*w.shape[:-2], 1, w.shape[-1]), 0.0, w.dtype)
    if has_constant is None:
        has_constant = preconditioner.rank >= 0
    else:
        assert summary.about_mean is not None
        own = _about_constant(solution, equations, preconditioner, summary.about_mean)
        choose = partial(xp.where, has_constant)
        variance, explained, axis = map(choose, own, (variance, explained, axis))

    coef = solution.coef * (x_units.mT / y_units)
    mean = equations.mean.scaled(1 / equations.units)
    spread = nonzero(equations.spread)
    scales = {"spread": spread / x_units, "whitener": w * spread.mT}
    no_error = backend.full(coef.shape, 0.0, dtype)
    tally = summary.sums.tally
    refined = backend.cast(solution.refined, tally.dtype)
    # The members of a batch must all have the same parts.
    has_span = w.ndim > 2 or backend.possibly_any(preconditioner.rank < p)
    ok = summary.ok & ~solution.inaccurate & all_finite(coef)
    if equations.penalty is not None:
        # A traced ridge may be negative or NaN, which would pass every column off as constant.
        ok = ok & all_finite(equations.penalty)
    fit = Fit(
        coef=coef,
        intercept=solution.intercept / y_units,
        x_mean=mean.columns(slice(p)),
        y_mean=mean.columns(slice(p, None)),
        residual_rms=xp.sqrt(solution.mean_square) / y_units,
        y_rms=xp.sqrt(variance) / y_units,
        r2=explained / xp.where(variance > 0, variance, xp.nan),
        **scales,
        root_weight=xp.sqrt(equations.weight) / summary.units.weight**0.5,
        log_weight=summary.sums.log_weight,
        has_constant=has_constant,
        rank=backend.cast(preconditioner.rank, tally.dtype),
        identified=preconditioner.identified,
        span=_span(equations, preconditioner.span, dtype) if has_span else None,
        workings=Workings(no_error, solution.effects / y_units, axis, **scales),
        n_samples=tally[..., 0, 1],
        n_dropped=tally[..., 0, 2],
        solver=backend.cast(preconditioner.method[..., 0, 0], tally.dtype) + refined,
        ok=ok,
    )
    fit = fit if coef.dtype == dtype else _narrowed(fit, dtype)
    return _with_failures_blank(fit) if backend.possibly_any(~fit.ok) else fit


def _with_answers(fit: Fit, change: Callable[[Array], Array]) -> Fit:
    return fit._replace(**{name: tree_map(change, getattr(fit, name)) for name in ANSWERS})


def _narrowed(fit: Fit, dtype: DType) -> Fit:
    coef = narrow(as_double_word(fit.coef), dtype)
    fit = fit._replace(
        coef=coef.high,
        x_mean=narrow(fit.x_mean, dtype),
        y_mean=narrow(fit.y_mean, dtype),
        workings=fit.workings._replace(coef_error=coef.low),
        ok=fit.ok & all_finite(coef.high),
    )
    return _with_answers(fit, partial(backend_of(coef.high).cast, dtype=dtype))


def _with_failures_blank(fit: Fit) -> Fit:
    xp = namespace(fit.coef)
    return _with_answers(fit, lambda answer: xp.where(fit.ok[..., None, None], answer, xp.nan))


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
    # This is the greater of the difference and zero, for plain numbers and arrays alike.
    residual = (n - parameters + abs(n - parameters)) // 2
    test = residual if clusters is None else clusters - 1
    explanatory = parameters - constant
    return Freedom(parameters, residual, explanatory, rank if absorbed else explanatory, test)
