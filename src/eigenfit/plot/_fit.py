"""The data with its fitted line or curves."""

from typing import Any

import numpy as np

from eigenfit._data.formula.table import Table
from eigenfit._data.levels import crossed

from ._data import check_labels, host_columns
from ._drawing import (
    ACCENT,
    MARKER_COLOURS,
    Axes,
    canvas,
    key,
    level_colour,
    points,
    to_rgb,
    withStroke,
)
from ._help import CRICKETS, described
from ._response import (
    LinearModel,
    Response,
    design_of,
    grouping_of,
    has_effects,
    has_errors,
    numeric_names,
    variables_of,
)

# A curve is drawn through this many points, and more curves than this would fill the plot.
GRID_POINTS = 200
MAX_CURVES = 100
# A predictor is made from another if that predicts it to within this share of its deviation.
SMOOTH = 0.1


def _draw_fit(
    ax: Axes, result: Any, own: Response, rows: Any, at: np.ndarray, colour: Any, level: Any
) -> Any:
    """The predictions for these rows as a line over `at`. It returns any band."""
    order = np.argsort(at)
    values = own.values(result.predict(rows))[order]
    # A pale edge sets the line off from points of its own colour.
    edge = [withStroke(linewidth=3.6, foreground="white", alpha=0.85)]
    ax.plot(at[order], values, color=0.75 * np.array(to_rgb(colour)), lw=2, path_effects=edge)
    if level is None:
        return None
    band = own.limits(result.predict_interval(rows, level, kind="confidence"))[order]
    label = f"{100 * level:g}% confidence band"
    return ax.fill_between(at[order], *band.T, color=colour, alpha=0.2, lw=0, label=label)


def _along(along: Any, x: Any, variables: dict[str, Any], count: int) -> tuple[str, np.ndarray]:
    if isinstance(along, str):
        column = variables[along] if along in variables else Table(x, "x").column(along)
        return along, host_columns(column)[:, 0]
    check_labels(x, "columns", along)
    if (values := host_columns(along)).shape != (count, 1):
        raise ValueError(f"along has shape {values.shape}. Pass a value for each of {count} rows.")
    return str(getattr(along, "name", None) or "x"), values[:, 0]


def _is_made_from(across: np.ndarray, column: np.ndarray) -> bool:
    """Whether it is a smooth function: what a cubic leaves of it lies between its neighbours."""
    known = np.flatnonzero(np.isfinite(across + column))
    t, values = (part[known[np.argsort(across[known])]] for part in (across, column))
    if len(t) < 3 or not np.ptp(t) > 0:
        return True
    basis = np.vander((t - t[0]) / np.ptp(t) - 0.5, min(4, len(t) - 1))
    rest = values - values.mean() - basis @ np.linalg.lstsq(basis, values - values.mean())[0]
    reach = t[2:] - t[:-2]
    share = (t[1:-1] - t[:-2]) / np.where(reach > 0, reach, np.inf)
    roughness = rest[1:-1] - (1 - share) * rest[:-2] - share * rest[2:]
    return bool(np.sqrt(np.mean(roughness**2)) <= SMOOTH * values.std())


@described(CRICKETS, "ef.ols(x, y), x, y")
def fit(
    result: LinearModel,
    x: Any,
    y: Any = None,
    *,
    level: float | None = 0.95,
    along: Any = None,
    response: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The data and the fitted line or curve, with a confidence band unless `level` is `None`.

    There is one for each level of a formula's factors. With several numbers, choose one as `along`.
    """
    own = Response.of(result, response)
    variables = variables_of(result, x)
    # Also checks that x and y correspond.
    measured = own.values(result.residuals(x, y)) + own.values(result.predict(x))
    absorbs = has_effects(result)
    level = level if has_errors(result) and not absorbs else None
    numbers = {name: np.asarray(variables.pop(name)) for name in numeric_names(variables)}
    if along is not None:
        name, across = _along(along, x, numbers, len(measured))
    elif len(numbers) == 1:
        [(name, across)] = numbers.items()
    else:
        raise ValueError(
            f"A line needs one predictor, and this fit has {len(numbers)}. Pass along= to draw it "
            "against one, with the others held fixed, or use plot.predicted."
        )
    if (absorbs or grouping_of(result) is not None) and design_of(result) is None:
        raise ValueError(
            "Lines for groups or absorbed levels need a fit from lm. Use plot.predicted."
        )
    same = [key for key, column in numbers.items() if np.array_equal(column, across, True)]
    made = [key for key in numbers if key not in same and _is_made_from(across, numbers[key])]
    held = {key: np.nanmean(numbers[key]) for key in numbers if key not in same + made}
    if not same + made:
        raise ValueError(
            "No predictor is made from along. Pass one that is, or use plot.predicted."
        )
    codes, levels = _cells(variables, len(across))
    is_coloured = 1 < len(levels) <= MARKER_COLOURS
    names = np.array([", ".join(map(str, cell.values())) for cell in levels], object)
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    ax = canvas(ax, name, own.name)
    level = level if len(levels) <= MARKER_COLOURS else None
    points(ax, across[order], measured[order], names[codes[order]] if is_coloured else None)
    shown = np.isfinite(across + measured)
    band = None
    for code, cell in enumerate(levels):
        if len(seen := np.flatnonzero(shown & (codes == code))):
            # What is made from the variable is known only at the data's own values.
            at = (
                across[seen]
                if made
                else np.linspace(across[seen].min(), across[seen].max(), GRID_POINTS)
            )
            columns = dict.fromkeys(same, at) | {key: numbers[key][seen] for key in made}
            columns |= {key: np.full(len(at), mean) for key, mean in held.items()}
            rows: Any = columns | cell
            if design_of(result) is None:
                rows = np.stack([columns[key] for key in numbers], axis=1)
            colour = level_colour(code) if is_coloured else ACCENT
            band = _draw_fit(ax, result, own, rows, at, colour, level)
    if held:
        ax.set_title("other variables at their means", loc="right", fontsize="small")
    if band is not None:
        key(ax, band)
    return ax


def _cells(factors: dict[str, Any], rows: int) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Each row's combination of levels, and those combinations."""
    if not factors:
        return np.zeros(rows, int), [{}]
    _, codes, cells, _, _ = crossed([*factors.values()])
    if len(cells) > MAX_CURVES:
        raise ValueError(f"That would be {len(cells):,} lines. Use plot.predicted.")
    return codes, [dict(zip(factors, row, strict=True)) for row in zip(*cells.columns, strict=True)]
