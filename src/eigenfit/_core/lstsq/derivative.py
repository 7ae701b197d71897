"""The implicit derivative of a least-squares fit: one step of refinement on the moved data."""

from functools import cache
from typing import Any, cast

from eigenfit._core.summary.linearised import Rows, in_types_of
from eigenfit._engine.backend import Array
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import (
    count,
    largest,
    least_positive,
    nonzero,
    power_of_two,
    ratio,
    root,
    safe_quotient,
    total,
)
from eigenfit._engine.linalg.precision import SINGLE, precision_of, widened
from eigenfit._engine.sources import Source

from .fit import Fit
from .row_space import Normal, mix_of_rows, outside_span, projections_needed

USED = ("coef", "whitener", "spread")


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
    own = fit
    xp = backend.xp
    data = precision_of(fit.coef)
    fit = fit._replace(**{name: widened(getattr(fit, name)) for name in USED})
    old, new = Rows.of(source, moved_source, intercept)
    given = [0.0 if r is None else r for r in (*ridges, *moved_ridges)]
    old_ridge = given[0] / old.weight
    ridge = safe_quotient(given[1], new.weight)
    x_unit: Any = 1.0
    if precision_of(fit.coef) is SINGLE:
        # With nothing wider to work in, (XᵀX)⁻¹ is out of range unless x is brought near one.
        x_unit = power_of_two(root(largest(fit.spread)) * root(least_positive(fit.spread)))
        old, new = old.over(x_unit), new.over(x_unit)
        if ridges[0] is not None:
            old_ridge, ridge = (value / x_unit / x_unit for value in (old_ridge, ridge))
        fit = fit._replace(coef=fit.coef * x_unit, spread=fit.spread / x_unit)
    old_whitener = fit.whitener / fit.spread.mT
    normal = Normal(old, old_ridge, old_whitener)
    inverse = normal.inverse

    # A minimum-norm solution and its whitener are combinations of the rows, and move with them.
    is_short = count(largest(abs(fit.whitener), -2) > 0) < source.columns
    may_be_short = backend.possibly_any(is_short)

    def outside(mix: Array, shares: Array = old.shares) -> Array:
        needed = projections_needed(fit.spread, fit.whitener, data)
        projections = backend.constant(xp.where(is_short, needed, 0.0))
        return outside_span(new.transposed_times(shares * mix), normal, projections)

    if may_be_short:
        noise = data.gram_noise * total(abs(fit.coef * fit.spread.mT), -2)
        mix, finer = mix_of_rows(normal, fit.coef, noise)

    def residuals(coef: Array) -> Array:
        plain: Array = new.y - new.times(coef)
        if not may_be_short:
            return plain
        change = plain - backend.constant(plain)
        return xp.where(is_short, backend.constant(finer) + change, plain)

    gradient = new.transposed_times(new.shares * residuals(fit.coef)) - ridge * fit.coef
    coef = fit.coef + inverse(gradient)
    if may_be_short:
        # Under a penalty, a row that gains its first weight brings in its own direction.
        is_joining = (old.shares == 0) & (old_ridge > 0)
        coef = coef + outside(mix, xp.where(is_joining, new.shares, old.shares))

    @cache
    def whitener() -> Array:
        image = new.gram_times(old_whitener) + ridge * old_whitener
        moved = 1.5 * old_whitener - 0.5 * inverse(image)
        if not may_be_short:
            return moved
        scores = old.times(old_whitener)
        floor = precision_of(scores).gram_noise * backend.eye(scores.shape[-1], scores.dtype)
        products = scores.mT @ (old.shares * scores) + floor
        return moved + outside(scores @ xp.linalg.solve(products, old_whitener.mT @ old_whitener))

    x_mean = cache(lambda: intercept * new.mean())
    sizes = backend.constant(fit.spread)
    spread = cache(lambda: nonzero(root(new.mean_squares(sizes) + ridge / sizes / sizes)) * sizes)
    # In this unit, the squares of y and their derivatives stay within range.
    unit = backend.constant(nonzero(widened(fit.y_rms)))
    deviations = new.y - xp.where(fit.has_constant, new.shares.mT @ new.y, 0.0)
    squares = cache(lambda: new.shares.mT @ (residuals(coef) / unit) ** 2)
    variance = new.shares.mT @ (deviations / unit) ** 2
    later: dict[str, Any] = {
        "spread": lambda: spread() * x_unit,
        "whitener": lambda: whitener() * spread().mT,
    }
    workings = own.workings._replace(
        effects=lambda: whitener().mT @ new.transposed_times(new.shares * new.y),
        constant_axis=lambda: xp.where(
            fit.has_constant, new.shares.mT @ new.times(whitener()), 0.0
        ),
        **later,
    )
    later |= {
        "intercept": lambda: new.y_mean - x_mean() @ coef,
        "residual_rms": lambda: root(squares()) * unit,
        "r2": lambda: 1 - ratio(squares(), variance),
        "x_mean": fit.x_mean._replace(high=cast(Array, lambda: x_mean() * x_unit)),
    }
    moved = own._replace(
        coef=coef / x_unit,
        y_rms=root(variance) * unit,
        workings=workings,
        y_mean=DoubleWord(new.y_mean, fit.y_mean.low),
        root_weight=xp.sqrt(new.weight),
        log_weight=total(xp.log(nonzero(new.weights))),
        **later,
    )
    return in_types_of(own, moved)
