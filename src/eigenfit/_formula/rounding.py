"""How much of its columns' rounding an expression passes on.

`center(x)` is as coarse as x in absolute terms, however small its own values are. The rule for rank
must know that, or it would take the rounding for a direction of its own. Moving the columns of a
few rows by their rounding, and watching the result, serves for any expression.
"""

from copy import copy
from typing import Any

import numpy as np

from .._linalg.precision import DOUBLE, SINGLE
from .design import Design, Variable
from .expression import Interpreter, columns_in
from .functions import Basis
from .table import Categories, Table
from .terms import label_of

# These many rows are moved, each by these many roundings so that the move survives its own.
SAMPLED_ROWS, STEP = 1000, 4


def sample_of(kept: np.ndarray) -> np.ndarray:
    """Evenly spaced places among the rows that are `kept`."""
    rows = np.arange(0, len(kept), max(1, int(np.count_nonzero(kept)) // SAMPLED_ROWS))
    return rows[kept[rows]] if kept[rows].any() else np.flatnonzero(kept)


def _moved(table: Table, names: list[str], rows: np.ndarray, step: float) -> Table:
    moved, rng = copy(table), np.random.default_rng(0)
    moved.frame, moved.rows, moved.read = table.frame[rows], len(rows), {}
    for name in names:
        if isinstance(column := table.column(name), Categories):
            moved.read[name] = column._replace(
                factor=column.factor._replace(codes=column.factor.codes[rows])
            )
            continue
        own, eps = column[rows], (SINGLE if table.is_single.get(name) else DOUBLE).eps
        change = step * eps * rng.choice([-1, 1], len(rows))
        # Some splines refuse to leave their range.
        moved.read[name] = np.clip(own * (1 + change), own.min(), own.max())
    return moved


def rounding_of(variable: Variable, design: Design, table: Table, rows: np.ndarray) -> float:
    """Relative to its values, or zero if they are as fine as float64 holds."""
    text = variable.expression
    if variable.levels is not None:
        return 0.0
    if label_of(text) in table.names:
        return SINGLE.eps * table.is_single.get(label_of(text), False)

    def values(step: float) -> Any:
        value: Any = Interpreter(
            _moved(table, columns_in(text, table), rows, step), design.learnt
        ).variable(text)
        return np.atleast_2d(value.values if isinstance(value, Basis) else value)

    base = values(0)
    with np.errstate(all="ignore"):
        # A step function jumps on one side only, and the median ignores a pole.
        change = np.median(np.minimum(abs(values(STEP) - base), abs(values(-STEP) - base)), axis=1)
        eps = np.max(np.nan_to_num(change / STEP / abs(base).mean(axis=1), posinf=0.0))
    is_single = any(table.is_single.get(name) for name in columns_in(text, table))
    return min(max(float(eps) * (eps > STEP * DOUBLE.eps), SINGLE.eps * is_single), 1.0)
