"""Marks and text shared by the plots."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from eigenfit._data.arrays import sample_labels
from eigenfit._data.codes import encode, host_labels
from eigenfit._data.coordinates import row_index

from ._data import host_columns

try:
    import matplotlib as mpl
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import LogLocator, MaxNLocator
except ImportError as error:
    raise ImportError("Plots need Matplotlib: pip install matplotlib.") from error

__all__ = ["Axes", "LogLocator"]

POINTS = "#33668f"
ACCENT = "#c8502a"
GUIDE = "#666666"
# Beyond this many points, only one is drawn in each cell of a grid this fine.
MANY_POINTS = 10_000
GRID = 220
# Colours and markers can tell this many groups apart; a legend has room for no more.
MAX_LEGEND = 30
MARKERS = "o^s"
MARKER_COLOURS = 10
# Up to this many variables get a bar and a name each.
MAX_BARS = 30
# A user's text is shown as written, never typeset.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def canvas(ax: Axes | None, xlabel: object, ylabel: object) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(6, 4.2), layout="constrained")[1]
    ax.set_xlabel(str(xlabel), **PLAIN)
    ax.set_ylabel(str(ylabel), **PLAIN)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def whole_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _cells(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    def position(values: np.ndarray) -> np.ndarray:
        return np.asarray((values - values.min()) / (np.ptp(values) or 1) * (GRID - 1), np.intp)

    return np.asarray(position(x) * GRID + position(y))


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The points to draw, and if not all, how many each stands for. Outliers always remain."""
    shown = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(shown) <= MANY_POINTS:
        return shown, None
    # Shuffled, so that a cell's colour is a fair draw from the groups in it.
    shown = np.random.default_rng(0).permutation(shown)
    cells = _cells(x[shown], y[shown])
    delegate = np.zeros(GRID * GRID, np.intp)
    counts = np.bincount(cells, minlength=GRID * GRID)
    delegate[cells] = shown
    order = np.flatnonzero(counts)[np.argsort(counts[counts > 0], kind="stable")]
    return delegate[order], counts[order]


def points(ax: Axes, x: np.ndarray, y: np.ndarray, groups: Any = None) -> None:
    """A scatter plot that stays quick and legible at any size."""
    shown, counts = _thinned(x, y)
    size = float(np.clip(600 / np.sqrt(max(len(shown), 1)), 5, 32))
    style: dict[str, Any] = {"s": size, "linewidths": 0, "rasterized": counts is not None}
    if groups is not None:
        _grouped_points(ax, x, y, shown, groups, style)
    elif counts is None:
        ax.scatter(x[shown], y[shown], color=POINTS, alpha=0.7, **style)
    else:
        shades = mpl.colors.LinearSegmentedColormap.from_list("density", ["#9dbfdc", "#0b2740"])
        ax.scatter(x[shown], y[shown], c=np.log(counts), cmap=shades, **style)


def level_colour(code: Any) -> Any:
    return mpl.colormaps["tab10"](code % MARKER_COLOURS)


def _grouped_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, shown: np.ndarray, groups: Any, style: dict[str, Any]
) -> None:
    title = str(getattr(groups, "name", None) or "")
    values, missing, _ = host_labels(groups, "groups")
    if values.dtype == object and all(type(value) in (int, float) for value in values.flat):
        values = np.array(values.tolist())
    if values.shape != x.shape:
        raise ValueError(
            f"groups has shape {values.shape}. Pass one label for each of {len(x)} samples."
        )
    codes, labels = encode(values, missing)
    is_number = values.dtype.kind in "iuf" and len(labels) > MARKER_COLOURS
    # Consecutive whole numbers are the names of clusters; other numbers measure something.
    if is_number and (len(labels) > MAX_LEGEND or np.any(np.diff(labels) != 1)):
        marks = ax.scatter(x[shown], y[shown], c=values[shown], cmap="viridis", **style)
        ax.figure.colorbar(marks, ax=ax).set_label(title, **PLAIN)
        return
    names = ["(missing)", *map(str, labels)]
    cycle = level_colour(np.arange(len(labels)))
    colours = np.array([mpl.colors.to_rgba("#bbbbbb"), *cycle])
    shapes = np.array([0, *(np.arange(len(labels)) // MARKER_COLOURS % len(MARKERS))])
    for shape in np.unique(shapes):
        rows = shown[shapes[codes[shown] + 1] == shape]
        ax.scatter(x[rows], y[rows], c=colours[codes[rows] + 1], marker=MARKERS[shape], **style)
    present = np.unique(codes) + 1
    if len(present) <= MAX_LEGEND:
        keys = [Line2D([], [], color=colours[i], marker=MARKERS[shapes[i]], ls="") for i in present]
        columns = 1 + (len(keys) - 1) // 15
        outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": columns}
        legend = ax.legend(keys, ["-"] * len(keys), frameon=False, fontsize="small", **outside)
        legend.set_title(title)
        legend.get_title().set(fontsize="small", **PLAIN)
        for text, i in zip(legend.get_texts(), present, strict=True):
            text.set(text=names[i], **PLAIN)


def name_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, names: Sequence[str], colour: str = "black"
) -> None:
    """Label points in order of importance, moving each label clear of the earlier ones."""
    ax.autoscale_view()
    left, right = ax.get_xlim()
    bottom, top = ax.get_ylim()
    taken: list[tuple[float, float]] = []
    for x_i, y_i, name in zip(x, y, names, strict=True):
        across = (x_i - left) / (right - left)
        up = (y_i - bottom) / (top - bottom)
        inward = -1 if up > 0.5 else 1
        place = up
        while any(
            abs(across - a) < 0.017 * len(name) + 0.02 and abs(place - b) < 0.04 for a, b in taken
        ):
            place += 0.02 * inward
        taken.append((across, place))
        side = -1 if across > 0.85 else 1
        ax.annotate(
            name,
            (x_i, y_i),
            (across + 0.015 * side, place),
            textcoords="axes fraction",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
            color=colour,
            arrowprops=None if place == up else {"arrowstyle": "-", "color": "#aaaaaa", "lw": 0.5},
            **PLAIN,
        )


def key(ax: Axes, mark: Any) -> None:
    """Name a mark by its label, leaving any legend of groups in place."""
    style: dict[str, Any] = {"loc": "best", "frameon": False, "fontsize": "small"}
    if ax.get_legend() is None:
        ax.legend(handles=[mark], **style)
    else:
        neutral = Patch(color=GUIDE, alpha=0.25, lw=0)
        ax.add_artist(Legend(ax, [neutral], [mark.get_label()], **style))


def _places(positions: Any, names: list[str]) -> np.ndarray:
    """A series that is indexed by the variables is put in their order."""
    at = host_columns(positions)[:, 0]
    index = row_index(sample_labels(positions, False))
    order = {} if index is None else {str(label): i for i, label in enumerate(index)}
    return at[[order[name] for name in names]] if order.keys() == set(names) else at


def profile(
    ax: Axes | None,
    values: np.ndarray,
    names: list[str],
    label: str,
    positions: Any,
    top: int,
    limits: tuple[np.ndarray, str] | None = None,
) -> Axes:
    """A value for each variable: named bars for a few, or else points or a line.

    `limits` has a lower and an upper one for each, and what to call them.
    """
    if positions is None and len(values) <= MAX_BARS:
        ax = canvas(ax, label, "")
        rows = np.arange(len(values))
        ax.barh(rows, values, color=POINTS, alpha=1 if limits is None else 0.45)
        if limits is not None:
            key(ax, ax.hlines(rows, *limits[0].T, color="black", lw=1.4, label=limits[1]))
        ax.set_yticks(np.arange(len(values)), names, **PLAIN)
        ax.axvline(0, color=GUIDE, lw=0.8)
        # From the top down, with room above for the legend.
        ax.set_ylim(len(values) - 0.4, -0.6 - (limits is not None) * (0.2 + len(values) / 10))
        return ax
    at = np.arange(len(values)) if positions is None else _places(positions, names)
    if at.shape != values.shape:
        raise ValueError(
            f"positions has {len(at)} values. Pass one for each of {len(values)} variables."
        )
    ax = canvas(ax, "variable" if positions is None else "", label)
    ax.axhline(0, color=GUIDE, lw=0.8)
    if positions is None:
        points(ax, at, values)
    else:
        ax.plot(at, values, color=POINTS, lw=1.2)
    if limits is not None:
        style: dict[str, Any] = {"color": POINTS, "alpha": 0.25, "label": limits[1]}
        draw = ax.vlines if positions is None else partial(ax.fill_between, lw=0)
        key(ax, draw(at, *limits[0].T, **style))
    peaks = np.argsort(-np.abs(values), kind="stable")[: min(top, np.isfinite(values).sum())]
    name_points(ax, at[peaks], values[peaks], [names[j] for j in peaks])
    return ax
