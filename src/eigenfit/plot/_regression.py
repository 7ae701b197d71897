"""Plots of regressions."""

from typing import Any

import numpy as np
import scipy.special

from .._calibration.result import Calibration
from .._formula.expression import columns_in
from .._formula.table import Table
from .._input.levels import Factor, crossed
from .._regression import OLSResult
from ._data import host, host_columns, names_of
from ._drawing import (
    ACCENT,
    GUIDE,
    MARKER_COLOURS,
    POINTS,
    Axes,
    canvas,
    level_colour,
    name_points,
    points,
    profile,
    whole_ticks,
)

# A curve is drawn through this many points, and more curves than this would fill the plot.
GRID_POINTS, MAX_CURVES = 200, 100


def _response_name(result: OLSResult | Calibration) -> str:
    if result.ok.ndim or not (result._one_response or result.coef.shape[-1] == 1):
        raise ValueError(
            f"This plot shows one response of one problem, but coef has shape "
            f"{tuple(result.coef.shape)}. Fit the one to plot on its own."
        )
    return str(result.labels.responses[0]) if result.labels.responses else "y"


def _variables(result: OLSResult | Calibration, x: Any) -> dict[str, np.ndarray | Factor]:
    """What the model reads of x: the data columns behind a formula, or else the predictors."""
    design = getattr(result, "design", None)
    if design is None:
        p = result.x_mean.shape[-1]
        names = result.labels.variables or (["x"] if p == 1 else range(p))
        return dict(zip(map(str, names), host_columns(x, result.labels.variables).T, strict=True))
    table, found = Table(x, "x"), dict[str, np.ndarray | Factor]()
    for text in (text for factor in design.absorbed for text in factor):
        found |= {name: table.factor(name) for name in columns_in(text, table)}
    for variable in design.variables:
        for name in columns_in(variable.expression, table):
            if isinstance(column := table.column(name), np.ndarray) and variable.levels is None:
                found[name] = column
            elif name not in found:
                found[name] = table.factor(name)
    return found


def _numeric(variables: dict[str, Any]) -> list[str]:
    return [name for name, column in variables.items() if isinstance(column, np.ndarray)]


def fit(
    result: OLSResult, x: Any, y: Any = None, *, level: float | None = 0.95, ax: Axes | None = None
) -> Axes:
    """The data and the fitted line, with a confidence band unless `level` is `None`.

    A formula's one numeric variable may have any curve, with one for each level of its factors.
    """
    response, variables = _response_name(result), _variables(result, x)
    if len(numeric := _numeric(variables)) != 1:
        raise ValueError(
            f"A line needs one predictor, and this fit has {len(numeric)}. Use plot.predicted."
        )
    absorbs = getattr(result, "absorbed", None) is not None
    if absorbs and result.design is None:
        raise ValueError("Lines for absorbed levels need a fit from lm. Use plot.predicted.")
    # Also checks that x and y correspond.
    measured = host(result.residuals(x, y)).ravel() + host(result.predict(x)).ravel()
    name, across = numeric[0], np.asarray(variables.pop(numeric[0]))
    ax, factors = (
        canvas(ax, name, response),
        [f for f in variables.values() if isinstance(f, Factor)],
    )
    levels: list[dict[str, Any]] = [{}]
    codes, shown = np.zeros(len(across), int), np.isfinite(across + measured)
    if factors:
        _, codes, cells, _ = crossed(factors)
        levels = [
            dict(zip(variables, row, strict=True)) for row in zip(*cells.columns, strict=True)
        ]
    if len(levels) > MAX_CURVES:
        raise ValueError(f"That would be {len(levels):,} lines. Use plot.predicted.")
    is_coloured = 1 < len(levels) <= MARKER_COLOURS
    names = [", ".join(map(str, cell.values())) for cell in levels]
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    points(
        ax,
        across[order],
        measured[order],
        np.array(names, object)[codes[order]] if is_coloured else None,
    )
    has_band = result.cov_type is not None and not absorbs and len(levels) <= MARKER_COLOURS
    for code, cell in enumerate(levels):
        if not len(own := across[shown & (codes == code)]):
            continue
        grid = np.linspace(own.min(), own.max(), GRID_POINTS)
        rows = grid if getattr(result, "design", None) is None else {name: grid, **cell}
        colour = level_colour(code) if is_coloured else ACCENT
        ax.plot(grid, host(result.predict(rows)).ravel(), color=colour, lw=2 if has_band else 1)
        if has_band and level is not None:
            band = host(result.predict_interval(rows, level, kind="confidence")).reshape(-1, 2)
            ax.fill_between(grid, band[:, 0], band[:, 1], color=colour, alpha=0.2, lw=0)
    return ax


def residuals(result: OLSResult, x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """Residuals against the predictor, or against the fitted values if there are several."""
    response = _response_name(result)
    is_simple = result.x_mean.shape[-1] == 1 or getattr(result, "design", None) is not None
    variables = _variables(result, x) if is_simple else {}
    if len(variables) == len(_numeric(variables)) == 1:
        [(name, across)] = ((name, np.asarray(column)) for name, column in variables.items())
    else:
        across, name = host(result.predict(x)).ravel(), f"fitted {response}"
    ax = canvas(ax, name, f"residual of {response}")
    points(ax, across, host(result.residuals(x, y)).ravel())
    ax.axhline(0, color=ACCENT, lw=1.5)
    return ax


def predicted(
    result: OLSResult | Calibration, x: Any, y: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Predicted against measured values, with the line on which they are equal."""
    response = _response_name(result)
    deviations, fitted = host(result.residuals(x, y)).ravel(), host(result.predict(x)).ravel()
    ax = canvas(ax, f"measured {response}", f"predicted {response}")
    points(ax, fitted + deviations, fitted)
    middle = float(np.nanmean(fitted))
    ax.axline((middle, middle), slope=1, color=ACCENT, lw=1.2)
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def qq(
    result: OLSResult, x: Any, y: Any = None, *, weights: Any = None, ax: Axes | None = None
) -> Axes:
    """Studentised residuals against the quantiles of a normal distribution."""
    _response_name(result)
    values = host(result.studentized_residuals(x, y, weights=weights)).ravel()
    if weights is None and result.design is not None:
        weights = result.design.weights
    weights = Table(x, "x").column(weights) if isinstance(weights, str) else weights
    used = np.isfinite(values) & (True if weights is None else host_columns(weights)[:, 0] > 0)
    values = np.sort(values[used])
    ax = canvas(ax, "normal quantile", "studentised residual")
    points(ax, scipy.special.ndtri((np.arange(len(values)) + 0.5) / len(values)), values)
    ax.axline((0, 0), slope=1, color=ACCENT, lw=1.2)
    return ax


def influence(
    result: OLSResult,
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    top: int = 3,
    ax: Axes | None = None,
) -> Axes:
    """Studentised residuals against leverage; the `top` rows by Cook's distance are numbered."""
    _response_name(result)
    leverage = host(result.leverage(x, weights=weights))
    values = host(result.studentized_residuals(x, y, weights=weights)).ravel()
    distance = host(result.cooks_distance(x, y, weights=weights)).ravel()
    ax = canvas(ax, "leverage", "studentised residual")
    ax.axhline(0, color=GUIDE, lw=0.8)
    points(ax, leverage, values)
    worst = np.argsort(-distance)[:top]
    worst = worst[np.isfinite(values[worst])]
    ax.scatter(leverage[worst], values[worst], s=70, facecolors="none", edgecolors=ACCENT)
    name_points(ax, leverage[worst], values[worst], [f"row {row}" for row in worst], ACCENT)
    return ax


def coefficients(
    result: OLSResult | Calibration, *, positions: Any = None, ax: Axes | None = None
) -> Axes:
    """Each variable's coefficient; as a line over `positions`, such as wavelengths, if given."""
    label, values = f"coefficient for {_response_name(result)}", host(result.coef).ravel()
    return profile(
        ax, values, names_of(result, len(values)), label, positions, 5 * (positions is None)
    )


def cv_curve(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Cross-validated error against the number of components or the penalty, with the choice."""
    if (criterion := getattr(result, "_criterion", None)) is None:
        raise ValueError('This fit has no cross-validation curve. Fit with pcr(x, y, k="cv").')
    (mse, stderr), (name, values, chosen) = criterion, result._candidates()
    what = "mean squared error" if result.cv_criterion is None else "error, over each variance"
    ax, best, order = (
        canvas(ax, name, f"cross-validated {what}"),
        np.argmin(mse),
        np.argsort(values),
    )
    is_ridge = name == "penalty"
    if is_ridge:
        ax.plot(values[order], mse[order], color=POINTS)
        band = (mse - stderr)[order], (mse + stderr)[order]
        ax.fill_between(values[order], *band, color=POINTS, alpha=0.2, lw=0, label="± 1 s.e.")
        ax.set_xscale("log")
    else:
        ax.errorbar(values, mse, stderr, color=POINTS, marker="o", ms=4, capsize=2)
        ax.axhline(mse[best] + stderr[best], color=GUIDE, lw=0.8, ls="--", label="best + 1 s.e.")
        whole_ticks(ax)
    first, *others = np.unique(values[np.minimum(chosen, len(values) - 1)])
    label = "chosen" if others else f"penalty = {first:.3g}" if is_ridge else f"k = {first}"
    ax.axvline(first, color=ACCENT, lw=1.2, label=label)
    for value in others:
        ax.axvline(value, color=ACCENT, lw=1.2)
    if best == order[-1] or (is_ridge and best == order[0]):
        ax.set_title("the best is the last tried", loc="right", fontsize="small")
    if mse[best] > 0 and mse.max() > 10 * mse[best]:
        ax.set_yscale("log")
    ax.legend(frameon=False)
    return ax
