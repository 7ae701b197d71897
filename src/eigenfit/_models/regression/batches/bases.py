"""Groups, windows and responses that a formula's shared basis cannot resolve.

`poly` and `scale` measure x from the mean of all the rows, and round at that size. A member that
covers a share s of their range has only the power s of the degree of a column to itself. Once that
nears the rounding, no solver can recover the fit that the member would have on its own.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from eigenfit._data.caller import warn
from eigenfit._data.formula.design import Design, Variable
from eigenfit._data.formula.expression import Interpreter, columns_in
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


class Centred(NamedTuple):
    """A call that measures x from its mean."""

    text: str
    x: np.ndarray
    columns: list[str]
    degree: int


def _largest(members: Any, values: np.ndarray) -> np.ndarray:
    """In each window, or in each row of a sparse matrix of other members. NaN is left out."""
    if isinstance(members, Windows):
        return members.largest(values)
    largest = np.full(members.shape[0], np.nan)
    member, row = members.nonzero()
    np.fmax.at(largest, member, values[row])
    return largest


class SharedBasis(NamedTuple):
    """The calls that one term multiplies together, or that make one response."""

    calls: list[Centred]

    @property
    def text(self) -> str:
        return ":".join(call.text for call in self.calls)

    @np.errstate(all="ignore")
    def growth(self, members: Any, kept: np.ndarray) -> np.ndarray:
        """How many times its rounding is magnified in each member."""
        growth = np.ones(members.shape[0])
        for call in self.calls:
            x = np.where(kept, call.x, np.nan)
            high = _largest(members, x)
            low = -_largest(members, -x)
            reach = np.hypot(np.nanstd(x), high - np.nanmean(x))
            growth *= np.where(high > low, reach / (CAPACITY * (high - low)), 1) ** call.degree
        return growth


def shared_bases(design: Design, table: Table) -> list[SharedBasis]:
    def calls_in(variable: Variable, others: list[Variable]) -> list[Centred]:
        """Powers may be spelt out, so the degree is the number of columns made from the same x."""
        if variable.levels is not None or not design.learnt:
            return []
        interpreter = Interpreter(table, design.learnt)
        interpreter.variable(variable.expression)
        names = columns_in(variable.expression, table)
        alike = (v for v in others if not v.levels and columns_in(v.expression, table) == names)
        degree = max(1, sum(len(other.column_names()) for other in alike))
        return [Centred(text, x, names, degree) for text, x in interpreter.centred.items()]

    own = [calls_in(variable, design.variables) for variable in design.variables]
    terms = ([call for i in term.variables for call in own[i]] for term in design.terms)
    responses = (calls_in(response, []) for response in design.responses)
    return [SharedBasis(calls) for calls in (*terms, *responses) if calls]


def in_curves(bases: list[SharedBasis]) -> set[str]:
    """The columns whose powers they take."""
    return {name for b in bases for call in b.calls if call.degree > 1 for name in call.columns}


def without_unresolved(
    solution: Regression, basis: SharedBasis, members: Any, kept: np.ndarray, precision: Precision
) -> Regression:
    """With NaN for those `members`, where the basis was made in this `precision`."""
    error = precision.eps * basis.growth(members, kept)
    is_lost = (error > max(BASIS_ERROR, precision.variance_error)) & to_numpy(solution.fit.ok)
    if not is_lost.any():
        return solution
    warn(
        f"{basis.text} is made from all the rows, and {is_lost.sum()} of the {len(is_lost)} fits "
        "cover too little of their range to be accurate with it, so they are NaN. Take out any "
        "wild value, or fit those rows on their own."
    )
    counts = {name: getattr(solution.fit, name) for name in ("n_samples", "n_dropped")}
    fit, robust = blanked((solution.fit, solution.robust), is_lost, solution._backend)
    return replace(solution, fit=fit._replace(**counts), robust=robust)
