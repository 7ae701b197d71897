"""Groups and windows that a formula's shared basis cannot resolve.

`poly` and `scale` measure x from the mean of all the rows, and round at that size. A member that
covers a share s of their range has only the power s of the degree of a column to itself. Once that
nears the rounding, no solver can recover the fit that the member would have on its own.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from eigenfit._data.caller import warn
from eigenfit._data.formula.design import Design
from eigenfit._data.formula.expression import Centred, Interpreter
from eigenfit._data.formula.table import Table
from eigenfit._engine.backend import to_numpy
from eigenfit._engine.linalg.precision import Precision
from eigenfit._models.batches import blanked
from eigenfit._models.regression.solution import Regression
from eigenfit._models.windows import Windows

# The error that the rounding of a basis may leave in a member's fitted values, unless its float
# type promises less. Plain powers of a calendar year commonly leave as much.
BASIS_ERROR = 1e-6
# On any interval, a power differs from every lower polynomial by about that power of this share
# of the interval's length (Chebyshev).
CAPACITY = 1 / 4


def _largest(members: Any, values: np.ndarray) -> np.ndarray:
    """In each of the windows, or in each row of a sparse matrix of groups. NaN is left out."""
    if isinstance(members, Windows):
        return members.largest(values)
    largest = np.full(members.shape[0], np.nan)
    member, row = members.nonzero()
    np.fmax.at(largest, member, values[row])
    return largest


@np.errstate(all="ignore")
def _is_unresolved(centred: Centred, members: Any, kept: np.ndarray, precision: Precision) -> Any:
    x = np.where(kept, centred.x, np.nan)
    high = _largest(members, x)
    low = -_largest(members, -x)
    reach = np.hypot(np.nanstd(x), high - np.nanmean(x))
    error = precision.eps * (reach / (CAPACITY * (high - low))) ** centred.degree
    return (high > low) & (error > max(BASIS_ERROR, precision.variance_error))


def centred_in(design: Design, table: Table) -> list[Centred]:
    """Each use of `poly`, `scale` or the like among the predictors."""
    interpreter = Interpreter(table, design.learnt)
    for variable in design.variables:
        if variable.levels is None and design.learnt:
            interpreter.variable(variable.expression)
    return interpreter.centred


def without_unresolved(
    solution: Regression, uses: list[Centred], members: Any, kept: np.ndarray, precision: Precision
) -> Regression:
    """With NaN for those `members`, where the basis was made in this `precision`."""
    for centred in uses:
        is_lost = _is_unresolved(centred, members, kept, precision) & to_numpy(solution.fit.ok)
        if not is_lost.any():
            continue
        noun = "windows" if isinstance(members, Windows) else "groups"
        warn(
            f"{centred.text} is made from all the rows, and {is_lost.sum()} of the {noun} cover "
            "too little of their range to be fitted accurately with it, so they are NaN. Take out "
            "any wild value, or fit those rows on their own."
        )
        counts = {name: getattr(solution.fit, name) for name in ("n_samples", "n_dropped")}
        fit, robust = blanked((solution.fit, solution.robust), is_lost, solution._backend)
        solution = replace(solution, fit=fit._replace(**counts), robust=robust)
    return solution
