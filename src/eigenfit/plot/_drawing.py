"""Marks and text shared by the plots."""

from collections.abc import Iterator, Sequence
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
    from matplotlib.colors import to_rgb
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D
    from matplotlib.patches import ConnectionPatch, Patch
    from matplotlib.patheffects import withStroke
    from matplotlib.ticker import LogLocator, MaxNLocator
    from matplotlib.transforms import Affine2D, Bbox, offset_copy
except ImportError as error:
    raise ImportError("Plots need Matplotlib: pip install matplotlib.") from error

__all__ = ["Axes", "LogLocator", "to_rgb", "withStroke"]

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
# A label starts this many points from its mark, and moves by up to this many of its heights.
LABEL_GAP = 4
LABEL_RINGS = 12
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


def _places_around(anchor: np.ndarray, size: np.ndarray, sides: Sequence[int]) -> Iterator[Bbox]:
    """For a label, to the right (1) or the left (-1) of its point, the nearest first."""
    width, height = size
    for ring in range(LABEL_RINGS):
        for steps in sorted(range(-ring, ring + 1), key=abs, reverse=True):
            across = LABEL_GAP + (ring - abs(steps)) * height
            up = (steps - 0.5) * height
            for side in sides:
                corner = anchor + np.array([across if side > 0 else -across - width, up])
                yield Bbox([corner, corner + size])


def name_points(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    names: Sequence[str],
    colour: Any = "black",
    outward: bool = False,
) -> None:
    """Label points in order of importance, each within the axes and clear of the earlier ones.

    At the tips of arrows they lie `outward`, away from the shafts.
    """
    if not len(names):
        return
    figure: Any = ax.figure.figure
    # Sizes are known only once the layout has settled.
    figure.draw_without_rendering()
    to_points = Affine2D().scale(72 / figure.dpi)
    frame = ax.get_window_extent().transformed(to_points)
    anchors = (ax.transData + to_points).transform(np.c_[x, y])
    taken = [Bbox([anchor, anchor]).padded(LABEL_GAP / 2) for anchor in anchors]
    colours = np.broadcast_to(colour, len(names))
    for point, anchor, name, ink in zip(np.c_[x, y], anchors, names, colours, strict=True):
        style = {"fontsize": "small", "color": ink, "va": "bottom", "in_layout": False, **PLAIN}
        label = ax.annotate(name, point, (0, 0), textcoords="offset points", **style)
        label.set_path_effects([withStroke(linewidth=2, foreground="white", alpha=0.8)])
        size = np.add(label.get_window_extent().transformed(to_points).size, 1)
        side = -1 if outward and point[0] < 0 else 1
        boxes = [*_places_around(anchor, size, [side] if outward else [1, -1])]
        boxes += _places_around(anchor, size, [-side] * outward)
        inside = [box for box in boxes if frame.contains(*box.p0) and frame.contains(*box.p1)]
        box = min(inside, key=lambda box: box.count_overlaps(taken), default=None)
        box = box or Bbox([anchor, anchor + size])
        taken.append(box)
        label.set_position(tuple(box.p0 - anchor))
        nearest = np.clip(anchor, box.p0, box.p1) - anchor
        if np.hypot(*nearest) > 1.5 * LABEL_GAP:
            end = offset_copy(ax.transData, figure, nearest[0], nearest[1], "points")
            leader = ConnectionPatch(point, point, ax.transData, end, color="#aaaaaa", lw=0.5)
            ax.add_artist(leader).set_in_layout(False)


def arrows(ax: Axes, tips: np.ndarray, colour: str) -> None:
    """From the origin."""
    style = {"arrowstyle": "->", "color": colour, "lw": 1, "shrinkA": 0, "shrinkB": 0}
    for tip in tips:
        ax.annotate("", tip, (0, 0), arrowprops=style)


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
    bars: bool = True,
) -> Axes:
    """A value for each variable: named bars or points for a few, or else points or a line.

    `limits` has a lower and an upper one for each, and what to call them. A value that lacks its
    limits is hollow.
    """
    is_unsure = np.isfinite(values) & (limits is not None and np.isnan(limits[0][:, 0]))
    names = [
        name + " (no interval)" * bool(flag and positions is None)
        for name, flag in zip(names, is_unsure, strict=True)
    ]
    if positions is None and len(values) <= MAX_BARS:
        ax = canvas(ax, label, "")
        rows = np.arange(len(values))
        if limits is not None:
            key(ax, ax.hlines(rows, *limits[0].T, color=POINTS, lw=1.4, label=limits[1]))
        if bars:
            ax.barh(rows, values, color=POINTS)
        else:
            faces = np.where(is_unsure, "white", POINTS)
            ax.scatter(values, rows, s=32, facecolors=faces, edgecolors=POINTS, zorder=3)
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
    if is_unsure.any():
        ax.scatter(at[is_unsure], values[is_unsure], s=32, facecolors="white", edgecolors=POINTS)
    peaks = np.argsort(-np.abs(values), kind="stable")[: min(top, np.isfinite(values).sum())]
    name_points(ax, at[peaks], values[peaks], [names[j] for j in peaks])
    return ax
