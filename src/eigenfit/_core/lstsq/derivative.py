"""The implicit derivative of a least-squares fit: refinement on the moved data."""

from functools import cache
from typing import Any, cast

from eigenfit._core.summary.linearised import Rows, in_types_of
from eigenfit._engine.backend import Array, namespace
from eigenfit._engine.backend.derivatives import spoiled
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import (
    anywhere,
    largest,
    least_positive,
    nonzero,
    power_of_two,
    ratio,
    root,
    safe_quotient,
    total,
)
from eigenfit._engine.linalg.precision import MAX_GRADIENT_ERROR, SINGLE, precision_of, widened
from eigenfit._engine.primitives.projection import row_squares
from eigenfit._engine.sources import Source

from .fit import Fit
from .model import model_of
from .moved_steps import STIFF_STEPS, Iterate
from .row_space import MovingSpan, Normal

# A derivative errs by the widest float's rounding times the condition, as one through QR does. The
# solve's refinement cannot mend that, so past this share the derivative is NaN.
MAX_CONDITION_ERROR = 1e-2


def _inflation(normal: Normal, spread: Array) -> Array:
    """The largest VIF, which is about the squared condition."""
    return largest(row_squares(normal.whitener * spread.mT))


def _heavy_row_error(normal: Normal, spread: Array) -> Array:
    """Of the whitener's derivative by a heavy row, in the directions that light rows decide."""
    rows, _, whitener = normal
    xp = namespace(spread)
    inflation = _inflation(normal, spread)
    extent = largest(xp.where(rows.shares > 0, row_squares(rows.times(whitener)), 0.0))
    growth = root(inflation) * root(xp.minimum(inflation, extent))
    return precision_of(spread).eps * largest(rows.shares) * growth


def linearised_fit(
    fit: Fit,
    source: Source,
    moved_source: Source,
    ridges: tuple[Array | None],
    moved_ridges: tuple[Array | None],
    *,
    intercept: bool,
) -> Fit:
    backend = source.backend
    xp = backend.xp
    data = precision_of(fit.coef)
    model = model_of(fit, intercept)
    old_coef, old_spread = model.plane.coef, model.spread
    old, new = Rows.of(source, moved_source, intercept)
    given = [0.0 if r is None else r for r in (*ridges, *moved_ridges)]
    old_ridge = given[0] / old.weight
    ridge = safe_quotient(given[1], new.weight)
    x_unit: Any = 1.0
    if precision_of(old_coef) is SINGLE:
        # With nothing wider to work in, (XᵀX)⁻¹ is out of range unless x is brought near one.
        x_unit = power_of_two(root(largest(old_spread)) * root(least_positive(old_spread)))
        old, new = old.over(x_unit), new.over(x_unit)
        if ridges[0] is not None:
            old_ridge, ridge = (value / x_unit / x_unit for value in (old_ridge, ridge))
        old_coef = old_coef * x_unit
        old_spread = old_spread / x_unit

    def span_of(whitener: Array) -> MovingSpan:
        normal = Normal(old, old_ridge, widened(whitener) / old_spread.mT)
        return MovingSpan.of(normal, new, ridge, old_spread, data)

    own_span = cache(lambda: span_of(fit.workings.whitener))
    if fit.workings.row_whitener is None:
        span = own_span()
    else:
        span = span_of(fit.workings.row_whitener).free_to_grow(old_spread, data)

    error = precision_of(old_coef).eps * root(_inflation(span.before, old_spread))
    residuals = spoiled(new.y - new.times(old_coef), error > MAX_CONDITION_ERROR)
    start = Iterate(span, old_coef, residuals)
    terms = total(abs(old_coef * old_spread.mT), -2)
    if span.projections is not None:
        start = start.with_span(data.gram_noise * terms)
    is_stiff = source.data.weights is not None or span.is_free is not None
    for _ in range(STIFF_STEPS if is_stiff else 0):
        start = start.after(start.step())
    step = start.step()
    coef = start.coef + step + start.step_outside()

    # In this unit, the squares of y and their derivatives stay within range.
    unit = backend.constant(nonzero(widened(fit.y_rms)))

    @cache
    def squares() -> Array:
        # Where the fit all but interpolates, the residuals after one step are mostly rounding.
        last = start.after(step)
        if precision_of(old_coef) is SINGLE:
            is_coarse = anywhere(SINGLE.eps * terms > data.coef_error * fit.residual_rms)
            needed = is_coarse & ~anywhere(span.is_short)
            last = last.with_exact_residuals(source, model.plane, needed)
        return new.shares.mT @ (last.after(last.step()).residuals / unit) ** 2

    @cache
    def whitener() -> Array:
        moved = own_span().whitener()
        if source.data.weights is None:
            return moved
        return spoiled(moved, _heavy_row_error(own_span().before, old_spread) > MAX_GRADIENT_ERROR)

    x_mean = cache(lambda: intercept * new.mean())
    sizes = backend.constant(old_spread)
    spread = cache(lambda: nonzero(root(new.mean_squares(sizes) + ridge / sizes / sizes)) * sizes)
    deviations = new.y - xp.where(fit.has_constant, new.shares.mT @ new.y, 0.0)
    variance = new.shares.mT @ (deviations / unit) ** 2
    later: dict[str, Any] = {
        "spread": lambda: spread() * x_unit,
        "whitener": lambda: whitener() * spread().mT,
    }
    workings = fit.workings._replace(
        effects=lambda: whitener().mT @ new.transposed_times(new.shares * new.y),
        constant_axis=lambda: xp.where(
            fit.has_constant, new.shares.mT @ new.times(whitener()), 0.0
        ),
        **later,
    )
    if workings.row_whitener is not None:
        workings = workings._replace(row_whitener=lambda: span.whitener() * spread().mT)
    later |= {
        "intercept": lambda: new.y_mean - x_mean() @ coef,
        "residual_rms": lambda: root(squares()) * unit,
        "r2": lambda: 1 - ratio(squares(), variance),
        "x_mean": fit.x_mean._replace(high=cast(Array, lambda: x_mean() * x_unit)),
    }
    moved = fit._replace(
        coef=coef / x_unit,
        y_rms=root(variance) * unit,
        workings=workings,
        y_mean=DoubleWord(new.y_mean, fit.y_mean.low),
        root_weight=xp.sqrt(new.weight),
        log_weight=total(xp.log(nonzero(new.weights))),
        **later,
    )
    return in_types_of(fit, moved)
