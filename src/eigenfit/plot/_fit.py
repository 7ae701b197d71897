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


def _draw_fit(
    ax: Axes, result: Any, own: Response, rows: Any, at: np.ndarray, colour: Any, level: Any
) -> Any:
    """The predictions for these rows as a line over `at`. It returns any band."""
    order = np.argsort(at)
    values = own.values(result.predict(rows))[order]
    ax.plot(at[order], values, color=colour, lw=1.2 if level is None else 2)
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

    A formula's one numeric variable may have any curve, with one for each level of its factors.
    """
    own = Response.of(result, response)
    variables = variables_of(result, x)
    # Also checks that x and y correspond.
    measured = own.values(result.residuals(x, y)) + own.values(result.predict(x))
    absorbs = has_effects(result)
    level = level if has_errors(result) and not absorbs else None
    if along is not None and not (isinstance(along, str) and [along] == numeric_names(variables)):
        if len(numeric_names(variables)) < len(variables):
            raise ValueError("One curve cannot pass through several groups. Use plot.predicted.")
        name, across = _along(along, x, variables, len(measured))
        points(ax := canvas(ax, name, own.name), across, measured)
        if band := _draw_fit(ax, result, own, x, across, ACCENT, level):
            key(ax, band)
        return ax
    if len(numeric := numeric_names(variables)) != 1:
        raise ValueError(
            f"A line needs one predictor, and this fit has {len(numeric)}. If they are all made "
            "from one variable, pass it as along=; otherwise use plot.predicted."
        )
    if (absorbs or grouping_of(result) is not None) and design_of(result) is None:
        raise ValueError(
            "Lines for groups or absorbed levels need a fit from lm. Use plot.predicted."
        )
    name = numeric[0]
    across = np.asarray(variables.pop(numeric[0]))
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
        if len(seen := across[shown & (codes == code)]):
            grid = np.linspace(seen.min(), seen.max(), GRID_POINTS)
            rows = grid if design_of(result) is None else {name: grid, **cell}
            colour = level_colour(code) if is_coloured else ACCENT
            band = _draw_fit(ax, result, own, rows, grid, colour, level)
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
