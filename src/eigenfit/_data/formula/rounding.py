"""How much of its variables' rounding a design inherits.

`center(x)` is as coarse as x in absolute terms, however small its own values are. And `x` and
`I(x^2)` share one rounding, which mostly cancels where they do. The rule for rank must know both,
or it would take rounding for a direction, or a direction for rounding. Moving the variables of a
few rows by their rounding, and watching the design, serves for any formula.
"""

from collections.abc import Sequence
from copy import copy

import numpy as np

from eigenfit._engine.backend import spans
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.linalg.precision import DOUBLE, SINGLE

from .coding import CODED_AT_ONCE, design_rows, sample_of
from .design import Design
from .expression import Interpreter, Value, columns_in
from .large import Shifted
from .syntax import label_of
from .table import Categories, Table

# Each move is of about this many roundings, so that it survives its own.
STEP = 4
# Fewer rows than this are used several times, lest a few moves cancel by chance.
MIN_MOVES = 64
# This share of the rows is set aside: those that move most, as one near a pole does.
WILD_SHARE = 0.05


def _eps_of(name: str, table: Table, kept: np.ndarray) -> float:
    """Of a column of numbers. Float32 holds whole numbers exactly, up to a point."""
    column = table.column(name)
    if isinstance(column, Categories) or not table.is_single.get(name):
        return DOUBLE.eps
    is_exact = (column == np.floor(column)) & (abs(column) < 2.0**SINGLE.bits)
    return DOUBLE.eps if np.all(is_exact | ~kept) else SINGLE.eps


def _moved(table: Table, eps: dict[str, float], rows: np.ndarray, seed: int) -> Table:
    """These rows, with every number moved towards the middle of its range.

    Some splines refuse to leave that range. And two such tables lie on one side of any step.
    """
    moved = copy(table)
    rng = np.random.default_rng(seed)
    moved.frame = table.frame[rows]
    moved.rows = len(rows)
    moved.read = {}
    for name in eps:
        column = table.exact(name)
        if isinstance(column, Categories):
            moved.read[name] = column.at(rows)
        elif isinstance(column, Shifted):
            moved.read[name] = column._replace(offsets=column.offsets[rows])
        else:
            own = column[rows]
            # The difference of two such sizes has a mean square of one.
            sizes = 1 + 6**0.5 * rng.random(len(rows))
            inward = np.where(own - np.fmin.reduce(own) <= np.fmax.reduce(own) - own, 1, -1)
            moved.read[name] = own + inward * sizes * STEP * eps[name] * abs(own)
    return moved


def aliasing_of(
    design: Design, table: Table, values: Sequence[Value], kept: np.ndarray, exact: set[str]
) -> Aliasing:
    """For a design made in float64 from its variables' `values`, in the rows that are `kept`.

    The `exact` columns are those of a curve that several fits share. Their rounding only moves
    a row along the curve, but that of distant rows would hide a narrow fit's highest power.
    """
    p = len(design.names)
    numeric = [v.expression for v in design.variables if v.levels is None]
    eps = {name: _eps_of(name, table, kept) for text in numeric for name in columns_in(text, table)}
    eps |= dict.fromkeys(exact & eps.keys(), DOUBLE.eps)
    coarsest = max(eps.values(), default=DOUBLE.eps)
    own = np.full((1, max(p, 1)), DOUBLE.eps)
    if coarsest == DOUBLE.eps and all(label_of(text) in table.names for text in numeric):
        return Aliasing(own, own[:0])

    sample = sample_of(kept)
    rows = np.resize(sample, max(len(sample), MIN_MOVES))
    tables = [_moved(table, eps, rows, seed) for seed in (0, 1)]
    first, second = (_columns(design, moved, values, rows) for moved in tables)
    with np.errstate(all="ignore"):
        change = np.nan_to_num((second - first) / STEP / abs(first).max(axis=0), posinf=0, neginf=0)
        ordinary = np.argsort(abs(change).max(axis=1))[: round((1 - WILD_SHARE) * len(rows))]
        lengths = np.linalg.norm(np.nan_to_num(first / abs(first).max(axis=0))[ordinary], axis=0)
    # A column that these rows leave empty is charged with the coarsest rounding.
    own[0, lengths == 0] = coarsest
    return Aliasing(own, change[ordinary] / np.where(lengths > 0, lengths, np.inf))


def in_float32(
    aliasing: Aliasing, design: Design, values: Sequence[Value], kept: np.ndarray
) -> Aliasing:
    """The same for a design that is narrowed, which rounds every column that it changes."""
    rows = design_rows(design, values, len(kept), np.float64, shifts=True)[0]
    own = aliasing.own.copy()
    for start, stop in spans(len(kept), 1 + CODED_AT_ONCE // own.size):
        tile = rows[start:stop, :][kept[start:stop]]
        is_changed = np.any(abs(tile - tile.astype(np.float32)) > 0, axis=0)
        own[0, np.flatnonzero(is_changed)] = SINGLE.eps
    return aliasing._replace(own=own)


def _columns(design: Design, moved: Table, values: Sequence[Value], rows: np.ndarray) -> np.ndarray:
    """The design at these `rows`, with the numbers of `moved` and the categories of `values`."""
    interpreter = Interpreter(moved, design.learnt)
    own = [
        value.at(rows)
        if isinstance(value, Categories)
        else interpreter.variable(variable.expression)
        for variable, value in zip(design.variables, values, strict=True)
    ]
    return np.asarray(design_rows(design, own, len(rows), np.float64, shifts=True)[0][:, :])
