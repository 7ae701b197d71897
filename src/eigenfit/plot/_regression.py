"""Plots of regressions."""

from typing import Any

import numpy as np
import scipy.special

from .._calibration import PCRResult
from .._regression import OLSResult
from ._data import host, host_columns, names_of
from ._drawing import ACCENT, GUIDE, POINTS, Axes, canvas, name_points, points, profile, whole_ticks


def _response_name(result: OLSResult | PCRResult) -> str:
    if result.ok.ndim or not (result._one_response or result.coef.shape[-1] == 1):
        raise ValueError(
            f"This plot shows one response of one problem, but coef has shape "
            f"{tuple(result.coef.shape)}. Fit the one to plot on its own."
        )
    return str(result.labels.responses[0]) if result.labels.responses else "y"


def _predictor(result: OLSResult | PCRResult, x: Any) -> tuple[np.ndarray, str]:
    name = str(result.labels.variables[0]) if result.labels.variables else "x"
    return host_columns(x, result.labels.variables)[:, 0], name


def fit(
    result: OLSResult, x: Any, y: Any, *, level: float | None = 0.95, ax: Axes | None = None
) -> Axes:
    """The data and the fitted line, with a confidence band unless `level` is `None`."""
    response, p = _response_name(result), result.x_mean.shape[-1]
    if p != 1:
        raise ValueError(f"A line needs one predictor, and this fit has {p}. Use plot.predicted.")
    # Also checks that x and y correspond.
    deviations = host(result.residuals(x, y)).ravel()
    across, name = _predictor(result, x)
    ax = canvas(ax, name, response)
    points(ax, across, host(result.predict(x)).ravel() + deviations)
    grid = np.linspace(np.nanmin(across), np.nanmax(across), 200)
    ax.plot(grid, host(result.predict(grid)).ravel(), color=ACCENT, lw=2)
    if level is not None and result.cov_type is not None:
        band = host(result.predict_interval(grid, level, kind="confidence")).reshape(-1, 2)
        ax.fill_between(grid, band[:, 0], band[:, 1], color=ACCENT, alpha=0.2, lw=0)
    return ax


def residuals(result: OLSResult, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Residuals against the predictor, or against the fitted values if there are several."""
    response = _response_name(result)
    if result.x_mean.shape[-1] == 1:
        across, name = _predictor(result, x)
    else:
        across, name = host(result.predict(x)).ravel(), f"fitted {response}"
    ax = canvas(ax, name, f"residual of {response}")
    points(ax, across, host(result.residuals(x, y)).ravel())
    ax.axhline(0, color=ACCENT, lw=1.5)
    return ax


def predicted(result: OLSResult | PCRResult, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Predicted against measured values, with the line on which they are equal."""
    response = _response_name(result)
    deviations, fitted = host(result.residuals(x, y)).ravel(), host(result.predict(x)).ravel()
    ax = canvas(ax, f"measured {response}", f"predicted {response}")
    points(ax, fitted + deviations, fitted)
    middle = float(np.nanmean(fitted))
    ax.axline((middle, middle), slope=1, color=ACCENT, lw=1.2)
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def qq(result: OLSResult, x: Any, y: Any, *, weights: Any = None, ax: Axes | None = None) -> Axes:
    """Studentised residuals against the quantiles of a normal distribution."""
    _response_name(result)
    values = host(result.studentized_residuals(x, y, weights=weights)).ravel()
    used = np.isfinite(values) & (True if weights is None else host_columns(weights)[:, 0] > 0)
    values = np.sort(values[used])
    ax = canvas(ax, "normal quantile", "studentised residual")
    points(ax, scipy.special.ndtri((np.arange(len(values)) + 0.5) / len(values)), values)
    ax.axline((0, 0), slope=1, color=ACCENT, lw=1.2)
    return ax


def influence(
    result: OLSResult, x: Any, y: Any, *, weights: Any = None, top: int = 3, ax: Axes | None = None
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
    result: OLSResult | PCRResult, *, positions: Any = None, ax: Axes | None = None
) -> Axes:
    """Each variable's coefficient; as a line over `positions`, such as wavelengths, if given."""
    label, values = f"coefficient for {_response_name(result)}", host(result.coef).ravel()
    return profile(
        ax, values, names_of(result, len(values)), label, positions, 5 * (positions is None)
    )


def cv_curve(result: PCRResult, *, ax: Axes | None = None) -> Axes:
    """Cross-validated error against the number of components, with the choice marked."""
    if result.cv_mse is None:
        raise ValueError('This fit has no cross-validation curve. Fit with pcr(x, y, k="cv").')
    mse, stderr = host(result.cv_mse), host(result.cv_stderr)
    ax = canvas(ax, "components", "cross-validated mean squared error")
    ax.errorbar(np.arange(1, len(mse) + 1), mse, stderr, color=POINTS, marker="o", ms=4, capsize=2)
    best = np.argmin(mse)
    ax.axhline(mse[best] + stderr[best], color=GUIDE, lw=0.8, ls="--", label="best + 1 s.e.")
    ax.axvline(result.k, color=ACCENT, lw=1.2, label=f"k = {result.k}")
    if best == len(mse) - 1:
        ax.set_title("the best is the last tried", loc="right", fontsize="small")
    if mse[best] > 0 and mse.max() > 10 * mse[best]:
        ax.set_yscale("log")
    ax.legend(frameon=False)
    whole_ticks(ax)
    return ax
