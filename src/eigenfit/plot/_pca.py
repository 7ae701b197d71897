"""Plots of principal components. Components are counted from 0 and labelled from PC1."""

from typing import Any

import numpy as np

from eigenfit._data.options import check_count
from eigenfit._models.calibration import OutlierLimits, PCRResult, PLSResult
from eigenfit._models.calibration.result import Calibration
from eigenfit._models.pca import PCAResult

from ._data import check_labels, host, host_columns, names_of, row_names
from ._drawing import (
    ACCENT,
    GUIDE,
    POINTS,
    Axes,
    arrows,
    canvas,
    name_points,
    points,
    profile,
    whole_ticks,
)
from ._help import GENES, described

# Beyond this many components, bars and markers run together.
MAX_SCREE_BARS = 60
# If the first variance is this many times the third, bars would show only a spike.
STEEP = 25
# Equal scales on both axes leave most of a plot empty if the ranges differ by more than this.
MAX_RANGE_RATIO = 2.5


def _components_of(model: Any) -> PCAResult | PLSResult:
    if isinstance(model, PCRResult):
        return model.pca
    if not isinstance(model, PCAResult | PLSResult):
        raise TypeError(
            f"This plot shows components, and a {type(model).__name__} has none. Pass the result "
            "of pca or pcr, or for scores and loadings that of pls."
        )
    return model


def _loadings(model: PCAResult | PLSResult) -> np.ndarray:
    """A row for each component."""
    own = model._single("A plot")
    return host(own.x_loadings.T if isinstance(model, PLSResult) else own.components)


def _title(model: PCAResult | PLSResult, component: int) -> str:
    k = len(_loadings(model))
    why = f"components count from 0, and there are {k}"
    component = check_count("component", component, 0, k - 1, why)
    if isinstance(model, PLSResult):
        return f"LV{component + 1}"
    return f"PC{component + 1} ({host(model.explained_variance_ratio)[component]:.1%})"


@described(GENES, "ef.pca(x)")
def scree(model: PCAResult | PCRResult, *, log: bool | None = None, ax: Axes | None = None) -> Axes:
    """The fraction of the variance that each component explains, and the running total."""
    if isinstance(space := _components_of(model), PLSResult):
        raise TypeError("PLS does not order its components by variance. Use plot.cv_curve.")
    shares = space._single("A plot").explained_variance_ratio
    numbers = np.arange(1, len(shares) + 1)
    few = len(shares) <= MAX_SCREE_BARS
    ax = canvas(ax, "principal component", "fraction of variance")
    real = shares[shares > 0]
    if log is None:
        log = len(real) > 2 and real[0] > STEEP * real[2]
    if log:
        ax.plot(numbers[: len(real)], real, color=POINTS, marker="o" * few, ms=4, label="each")
        ax.set_yscale("log")
    elif few:
        ax.bar(numbers, shares, color=POINTS, label="each")
    else:
        ax.stairs(shares, np.arange(len(shares) + 1) + 0.5, fill=True, color=POINTS, label="each")
    ax.plot(numbers, shares.cumsum(), color=ACCENT, marker="o" * few, ms=4, label="cumulative")
    if not log:
        ax.set_ylim(0, 1.03)
    ax.legend(frameon=False, loc="best" if few else "center right")
    whole_ticks(ax)
    return ax


@described(GENES, "ef.pca(x[:, :2]), x[:, :2]")
def principal_axes(model: PCAResult, x: Any, *, k: int = 1, ax: Axes | None = None) -> Axes:
    """Two variables, with `k` axes drawn two deviations either side of the mean.

    The scales are equal, so that right angles look right, unless the ranges differ greatly.
    """
    if not isinstance(model, PCAResult):
        raise TypeError("This plot shows the axes of a PCA. Pass the result of pca.")
    model = model._single("A plot")
    if model.components.shape[1] != 2:
        raise ValueError(
            f"This plot needs two variables, and the model has {model.components.shape[1]}. "
            "Use plot.scores or plot.biplot."
        )
    data = host_columns(x, model.labels.variables, model.variables)
    centre = host(model._standardisation.shift)[0]
    ax = canvas(ax, *names_of(model, 2))
    points(ax, data[:, 0], data[:, 1])
    for i in range(check_count("k", k, 1, len(model.components))):
        reach = 2 * np.sqrt(model.explained_variance[i]) * model.components[i] * model.scale
        ends = np.stack([centre - reach, centre + reach], axis=1)
        ax.plot(*ends, color=(ACCENT, GUIDE)[i], lw=2, label=_title(model, i))
    if max(ax.dataLim.size) <= MAX_RANGE_RATIO * min(ax.dataLim.size):
        ax.set_aspect("equal", adjustable="datalim")
    ax.legend(frameon=False, loc="upper left")
    return ax


@described(GENES, "ef.pca(x), x, groups=y")
def scores(
    model: PCAResult | PCRResult | PLSResult,
    x: Any,
    *,
    components: tuple[int, int] = (0, 1),
    groups: Any = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Samples on two components, coloured by `groups`: labels, or a number such as time."""
    space = _components_of(model)
    ax = canvas(ax, *(_title(space, component) for component in components))
    check_labels(x, getattr(space, "variables", "columns"), groups)
    options: dict[str, Any] = {} if covariates is None else {"covariates": covariates}
    values = host(space.transform(x, **options))
    ax.axhline(0, color=GUIDE, lw=0.5, zorder=0)
    ax.axvline(0, color=GUIDE, lw=0.5, zorder=0)
    points(ax, values[:, components[0]], values[:, components[1]], groups)
    return ax


@described(GENES, "ef.pca(x)")
def loadings(
    model: PCAResult | PCRResult | PLSResult,
    component: int = 0,
    *,
    positions: Any = None,
    top: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """One component's loadings, with the `top` largest named, or as a line over `positions`."""
    space = _components_of(model)
    label = f"loading on {_title(space, component)}"
    values = _loadings(space)[component]
    return profile(
        ax, values, names_of(model, len(values)), label, positions, top * (positions is None)
    )


@described(GENES, "ef.pca(x), x")
def biplot(
    model: PCAResult | PCRResult | PLSResult,
    x: Any,
    *,
    components: tuple[int, int] = (0, 1),
    groups: Any = None,
    covariates: Any = None,
    top: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """Scores, with arrows for the `top` variables in their plane, all stretched by one factor."""
    ax = scores(model, x, components=components, groups=groups, covariates=covariates, ax=ax)
    directions = _loadings(_components_of(model))[list(components)].T
    lengths = np.hypot(*directions.T)
    longest = np.argsort(-lengths, kind="stable")[:top]
    reach = 0.9 * min(np.abs(ax.get_xlim()).max(), np.abs(ax.get_ylim()).max())
    tips = directions[longest] * reach / (lengths.max() or 1)
    arrows(ax, tips, ACCENT)
    # The margins leave room for names.
    ax.update_datalim(tips * [1.7, 1.1])
    ax.autoscale_view()
    names = names_of(model, len(directions))
    name_points(ax, tips[:, 0], tips[:, 1], [names[j] for j in longest], outward=True)
    return ax


@described(GENES, "ef.pca(x, scale=True), x, y")
def correlations(
    model: PCAResult | PCRResult,
    x: Any,
    others: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    covariates: Any = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Each variable's correlations with two components, within the unit circle.

    The `top` that lie nearest the circle get arrows and names, as do so many of the `others`.
    """
    if isinstance(space := _components_of(model), PLSResult):
        raise TypeError("This plot shows principal components. Use plot.loadings.")
    ax = canvas(ax, *(_title(space, component) for component in components))
    turn = np.linspace(0, 2 * np.pi, 200)
    ax.plot(np.cos(turn), np.sin(turn), color=GUIDE, lw=0.8)
    ax.axhline(0, color=GUIDE, lw=0.5, zorder=0)
    ax.axvline(0, color=GUIDE, lw=0.5, zorder=0)
    tips = []
    names = []
    colours = []
    for variables, colour in [(None, POINTS), *[(others, ACCENT)] * (others is not None)]:
        titles, values = space._correlations(x, variables, covariates)[:2]
        values = values[:, list(components)]
        lengths = np.hypot(*values.T)
        longest = np.argsort(-lengths, kind="stable")[: min(top, np.isfinite(lengths).sum())]
        rest = np.delete(values, longest, axis=0)
        ax.scatter(rest[:, 0], rest[:, 1], s=6, color=colour, alpha=0.3, lw=0)
        arrows(ax, values[longest], colour)
        tips += [*values[longest]]
        names += [str(titles[j]) for j in longest]
        colours += [colour] * len(longest)
    # The margins leave room for names.
    ax.set(xlim=(-1.8, 1.8), ylim=(-1.15, 1.15), aspect="equal")
    across, up = np.reshape(tips, (-1, 2)).T
    name_points(ax, across, up, names, colours, outward=True)
    return ax


def _check_limits(model: PCAResult, limits: OutlierLimits) -> None:
    k = len(model.components)
    names = (model.labels.variables, limits.labels.variables)
    if limits.k != k:
        raise ValueError(f"The limits are for k={limits.k} but the model has {k}. Use the same k.")
    named = None not in names and set(names[0] or ()) != set(names[1] or ())
    if named or (limits._scale is not None and limits._scale.shape != model.scale.shape):
        raise ValueError("The limits are for other variables than the model's. Use the same data.")
    if limits._scale is not None and np.all(limits._scale == 1) != np.all(model.scale == 1):
        raise ValueError("Only one of the limits and the model is scaled. Use the same scale=.")
    if np.any(limits._mean) and not np.any(model.mean):
        raise ValueError("The limits are for a centred model. Fit it with center=True.")


@described(GENES, "ef.pca(x, 3), x, ef.outlier_limits(x, 3)")
def outliers(
    model: PCAResult | Calibration,
    x: Any,
    limits: OutlierLimits | None = None,
    *,
    groups: Any = None,
    covariates: Any = None,
    top: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """Q against T², with the limits; the `top` samples furthest beyond them are named.

    Training outliers are ringed, and named first. A result of `with_limits` brings its own.
    """
    space: Any = (model if isinstance(model, Calibration) else _components_of(model))._single(
        "A plot"
    )
    if isinstance(model, Calibration):
        space = space if isinstance(model, PLSResult) else space._space
        if limits is not None and isinstance(model, PLSResult) and limits is not model.limits:
            raise ValueError("A PLS calibration needs its own limits. Add them with with_limits.")
    limits = limits or model.limits
    k = space.k if isinstance(space, PLSResult) else len(space.components)
    if limits is not None and isinstance(space, PCAResult):
        _check_limits(space, limits.to("numpy"))
    check_labels(x, by := getattr(space, "variables", "columns"), groups)
    options: dict[str, Any] = {} if covariates is None else {"covariates": covariates}
    t2 = host(model.t2(x, **options))
    q = host(model.q(x, **options))
    ax = canvas(ax, f"Hotelling's T² (within {k} components)", "Q (distance from the model)")
    points(ax, t2, q, groups)
    ax.update_datalim([(0, 0)])
    if limits is not None:
        t2_limit = float(limits.t2)
        q_limit = float(limits.q)
        ax.axvline(t2_limit, color=ACCENT, lw=1.2, ls="--")
        ax.axhline(q_limit, color=ACCENT, lw=1.2, ls="--")
        ax.update_datalim([(t2_limit, q_limit)])
        title = f"dashed: {100 * limits.level:g}% limits"
        excess = np.maximum(t2 / t2_limit, q / (q_limit or np.inf))
        if (is_known := limits._recognises(t2, q)).any():
            ax.scatter(t2[is_known], q[is_known], s=110, facecolors="none", edgecolors=ACCENT)
            title += "; ringed: training outliers"
        ax.set_title(title, loc="right", fontsize="small")
        worst = np.lexsort((-excess, ~is_known))[: min(top, int(np.sum(is_known | (excess > 1))))]
        name_points(ax, t2[worst], q[worst], row_names(x, by, worst))
    return ax
