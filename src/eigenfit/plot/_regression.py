"""Plots of regressions."""

from typing import Any

import numpy as np
import scipy.special

from eigenfit._data.formula.table import Table
from eigenfit._models.calibration.result import Calibration
from eigenfit._models.regression import OLSResult, PerResponseResult

from ._data import host, host_columns, names_of, row_names
from ._drawing import (
    ACCENT,
    GUIDE,
    POINTS,
    Axes,
    LogLocator,
    canvas,
    name_points,
    points,
    profile,
    whole_ticks,
)
from ._help import CRICKETS, GENES, described
from ._response import (
    LinearModel,
    Response,
    design_of,
    grouping_of,
    has_effects,
    has_errors,
    numeric_names,
    predictors_of,
    variables_of,
)

# A curve goes on to twice the chosen number of components, or to this many.
FEWEST_SHOWN = 10


@described(CRICKETS, "ef.ols(x, y), x, y")
def residuals(
    result: LinearModel, x: Any, y: Any = None, *, response: Any = None, ax: Axes | None = None
) -> Axes:
    """Residuals against the predictor, or against the fitted values if there are several."""
    own = Response.of(result, response)
    is_simple = predictors_of(result) == 1 or design_of(result) is not None
    variables = variables_of(result, x) if is_simple else {}
    if len(variables) == len(numeric_names(variables)) == 1:
        [(name, across)] = ((name, np.asarray(column)) for name, column in variables.items())
    else:
        across = own.values(result.predict(x))
        name = f"fitted {own.name}"
    ax = canvas(ax, name, f"residual of {own.name}")
    points(ax, across, own.values(result.residuals(x, y)))
    ax.axhline(0, color=ACCENT, lw=1.5)
    return ax


@described(GENES, "ef.pls(x, y, 2), x, y")
def predicted(
    result: LinearModel,
    x: Any,
    y: Any = None,
    *,
    held_out: bool = False,
    weights: Any = None,
    response: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Predicted against measured values, with the line on which they are equal."""
    own = Response.of(result, response)
    deviations = own.values(result.residuals(x, y))
    fitted = own.values(result.predict(x))
    measured = fitted + deviations
    if held_out:
        if not isinstance(result, Calibration):
            raise TypeError(
                "Only a calibration has held-out predictions. Use pls, pcr or ridge_cv."
            )
        fitted = own.values(result.cross_predict(x, y, weights=weights))
    ax = canvas(ax, f"measured {own.name}", f"predicted {own.name}{', held out' * held_out}")
    points(ax, measured, fitted)
    middle = float(np.nanmean(fitted))
    ax.axline((middle, middle), slope=1, color=ACCENT, lw=1.2)
    ax.set_aspect("equal", adjustable="datalim")
    return ax


@described(CRICKETS, "ef.ols(x, y), x, y")
def qq(
    result: LinearModel,
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    response: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Studentised residuals against the quantiles of a normal distribution.

    For a fit that has none, such as a calibration, the residuals are over their root mean square.
    """
    own = Response.of(result, response)
    if weights is None and (design := design_of(result)) is not None:
        weights = design.weights
    weights = Table(x, "x").column(weights) if isinstance(weights, str) else weights
    given = 1.0 if weights is None else host_columns(weights)[:, 0]
    plain = not has_errors(result) or has_effects(result)
    if isinstance(result, Calibration) or plain:
        values = own.values(result.residuals(x, y)) * np.sqrt(given)
        kind = "standardised"
    else:
        values = own.values(result.studentized_residuals(x, y, weights=weights))
        kind = "studentised"
    values = np.sort(values[np.isfinite(values) & (given > 0)])
    if plain and values.any():
        values = values / np.sqrt(np.mean(values**2))
    ax = canvas(ax, "normal quantile", f"{kind} residual")
    points(ax, scipy.special.ndtri((np.arange(len(values)) + 0.5) / len(values)), values)
    ax.axline((0, 0), slope=1, color=ACCENT, lw=1.2)
    return ax


@described(CRICKETS, "ef.ols(x, y), x, y")
def influence(
    result: OLSResult | PerResponseResult,
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    top: int = 3,
    response: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Studentised residuals against leverage; the `top` rows by Cook's distance are named."""
    own = Response.of(result, response)
    if isinstance(result, Calibration):
        raise TypeError("A calibration has no Cook's distance. Use plot.outliers.")
    rows = (x, y) if isinstance(result, PerResponseResult) else (x,)
    leverage = own.values(result.leverage(*rows, weights=weights))
    values = own.values(result.studentized_residuals(x, y, weights=weights))
    distance = own.values(result.cooks_distance(x, y, weights=weights))
    ax = canvas(ax, "leverage", "studentised residual")
    ax.axhline(0, color=GUIDE, lw=0.8)
    points(ax, leverage, values)
    worst = np.argsort(-distance)[:top]
    worst = worst[np.isfinite(values[worst])]
    ax.scatter(leverage[worst], values[worst], s=70, facecolors="none", edgecolors=ACCENT)
    name_points(ax, leverage[worst], values[worst], row_names(x, "columns", worst, y), ACCENT)
    return ax


@described(GENES, "ef.ols(x[:, :5], y)")
def coefficients(
    result: LinearModel,
    *,
    positions: Any = None,
    level: float | None = 0.95,
    response: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Each variable's coefficient, with its confidence interval if the fit has one.

    With `positions`, such as wavelengths, they are drawn as a line.
    """
    own = Response.of(result, response)
    limits = None
    if grouping_of(result) is not None:
        raise ValueError("Each group has its own coefficients. Use fit.table().")
    label = f"coefficient for {own.name}"
    values = own.values(result.coef)
    names = names_of(result, len(values))
    top = 5 * (positions is None)
    if has_errors(result) and not isinstance(result, Calibration):
        # A coefficient of minimum norm has no interval, and would look the surest of all.
        each = isinstance(result, PerResponseResult)
        known = host(result._solution.fit.identified)[..., 0, :-1] > 0
        known = known[own.place] if each else known
        values = np.where(known, values, np.nan)
        notes = np.where(known | (positions is not None), "", " (no estimate)")
        names = [name + note for name, note in zip(names, notes, strict=True)]
    if level is not None and has_errors(result) and not isinstance(result, Calibration):
        limits = own.limits(result.conf_int(level)), f"{100 * level:g}% confidence interval"
    return profile(ax, values, names, label, positions, top, limits, bars=False)


@described(GENES, "ef.ridge_cv(x, y)")
def cv_curve(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """Cross-validated RMSE against the number of components or the penalty, around the choice.

    With several responses it is the curve that decided, where each is over its standard deviation.
    """
    if (criterion := getattr(result, "_criterion", None)) is None:
        raise ValueError('This fit has no cross-validation curve. Fit with pcr(x, y, k="cv").')
    mse, stderr = criterion
    best = np.argmin(mse)
    name, values, chosen = result._candidates()
    is_one = result._n_responses == 1 and result.cv_rmse is not None
    if is_one:
        mse, stderr = np.ravel(host(result.cv_rmse)) ** 2, host(result.cv_stderr)
    ax = canvas(ax, name, "cross-validated RMSE" + ", over each deviation" * (not is_one))
    order = np.argsort(values)
    is_ridge = name == "penalty"
    shown = order if is_ridge else order[: max(FEWEST_SHOWN, 2 * (chosen + 1))]
    low, rmse, high = np.sqrt(np.maximum([mse - stderr, mse, mse + stderr], 0))[:, shown]
    if is_ridge:
        ax.plot(values[shown], rmse, color=POINTS)
        ax.fill_between(values[shown], low, high, color=POINTS, alpha=0.2, lw=0, label="± 1 s.e.")
        ax.set_xscale("log")
    else:
        bars = [rmse - low, high - rmse]
        ax.errorbar(values[shown], rmse, bars, color=POINTS, marker="o", ms=4, capsize=2)
        reach = np.sqrt(mse[best] + stderr[best])
        ax.axhline(reach, color=GUIDE, lw=0.8, ls="--", label="best + 1 s.e.")
        whole_ticks(ax)
    first, *others = np.unique(values[np.minimum(chosen, len(values) - 1)])
    label = "chosen" if others else f"penalty = {first:.3g}" if is_ridge else f"k = {first}"
    ax.axvline(first, color=ACCENT, lw=1.2, label=label)
    for value in others:
        ax.axvline(value, color=ACCENT, lw=1.2)
    if best == order[-1] or (is_ridge and best == order[0]):
        ax.set_title("the best is the last tried", loc="right", fontsize="small")
    elif best not in shown:
        ax.set_title(f"the best is k = {values[best]}", loc="right", fontsize="small")
    if rmse.min() > 0 and rmse.max() > 10 * rmse.min():
        ax.set_yscale("log")
        if rmse.max() < 1000 * rmse.min():
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            ax.yaxis.set_major_formatter("{x:g}")
    ax.legend(edgecolor="none", framealpha=0.95)
    return ax
