"""The warning for a design whose columns are dependent."""

from itertools import compress

import numpy as np

from eigenfit._data.caller import warn
from eigenfit._data.frames import listing
from eigenfit._engine.backend import to_numpy
from eigenfit._engine.linalg.precision import SINGLE, precision_of

from .solution import Regression


class RankWarning(UserWarning):
    """Some columns of x are linear combinations of others."""


def warn_if_deficient(solution: Regression) -> None:
    fit = solution.fit
    with solution._backend.scope():
        is_deficient = (fit.rank[..., 0, 0] < solution._n_predictors) & fit.ok
        if solution._backend.known_any(is_deficient):
            warn(_message(solution, np.argwhere(to_numpy(is_deficient))), RankWarning)


def _message(solution: Regression, members: np.ndarray) -> str:
    fit = solution.fit
    grouping = solution.about.grouping
    p = solution._n_predictors
    first = tuple(map(int, members[0]))
    names = solution.labels.variables or range(p)
    is_dependent = ~to_numpy(fit.identified)[first][0, :-1]
    columns = listing(list(compress(names, is_dependent.tolist())))

    member = f"batch member {first}"
    if grouping is not None:
        noun = "response" if grouping.names == ("response",) else "group"
        member = f"{noun} {grouping.keys()[first[0]]!r}"
    elif (windows := solution.labels.members) is not None:
        member = f"the window that ends at {', '.join(str(c[first[0]]) for c in windows.columns)}"
    where = f" in {member}, one of {len(members)} like it" if first else ""

    others = "others" if solution.absorbed is None else "others and the absorbed effects"
    outcome = "their coefficients are those of minimum norm, and have no standard errors"
    remedy = "Drop the redundant columns" + ", or use ridge" * (solution.absorbed is None)
    if grouping is not None and first:
        outcome = "they have no estimates"
        remedy = "It may lack the rows that would tell them apart"
    elif solution.about.design is not None:
        outcome = "they are omitted, and their coefficients are NaN"
        remedy = "The others are those of the model without them"
    if precision_of(fit.coef).bits == SINGLE.bits:
        remedy += ". That is to float32's digits, so float64 may tell them apart"
    return (
        f"x has rank {to_numpy(fit.rank)[first].item()} but {p} columns{where}. Columns {columns} "
        f"are constant or combinations of {others}: {outcome}. {remedy}."
    )
