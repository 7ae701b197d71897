"""Analysis of variance by terms, from the fit alone. These take a solution of NumPy arrays.

Leaving out some terms is the hypothesis that their coefficients are zero. What one more term adds
is the Wald statistic of leaving out both it and them, less that of leaving out them alone. Where
columns are aliased, only the combinations that the data can estimate are tested.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from eigenfit._data.frames import make_frame
from eigenfit._engine.linalg.matrices import count, nonzero, total
from eigenfit._engine.linalg.precision import DOUBLE, FACTORISATION_ROUNDINGS, precision_of, widened

from . import inference
from .contrasts import combinations_of, f_statistic, standard_scores
from .solution import Regression
from .summary import number

COLUMNS = ("df", "sum_sq", "fvalue", "pvalue")
ROMAN = {"i": 1, "ii": 2, "iii": 3}
# The null space is known to the threshold of rank times the whitener's norm, times about this.
NULL_SLACK = 4


def _estimable(solution: Regression, rows: np.ndarray) -> np.ndarray:
    """An orthonormal basis for the estimable combinations of independent `rows`, in size units."""
    fit = solution.fit
    basis = np.linalg.qr(rows.T)[0].T
    if fit.span is None or not len(rows):
        return basis
    span = np.asarray(fit.span.basis, float)
    whitener = np.asarray(fit.whitener * (_sizes(solution) / fit.spread).mT)
    left, values, _ = np.linalg.svd(basis - basis @ span @ span.T, full_matrices=False)
    noise = NULL_SLACK * number(fit.span.threshold) * (1 + np.linalg.norm(whitener))
    noise += FACTORISATION_ROUNDINGS * DOUBLE.eps
    is_inside = values <= min(noise, precision_of(fit.coef).eps ** (1 / 3))
    return np.asarray(left[:, is_inside].T @ basis)


def _sizes(solution: Regression) -> Any:
    fit = solution.fit
    return widened(fit.spread if fit.span is None else nonzero(fit.span.size))


def added_by(solution: Regression, tested: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """`COLUMNS` by responses, for the combinations `tested` in the model without the `ignored`."""
    sizes = _sizes(solution)
    m = solution._n_responses
    rows = np.concatenate([ignored, tested]) / sizes
    rows /= abs(rows).max(axis=1, keepdims=True, initial=0)
    before = _estimable(solution, rows[: len(ignored)])
    rows = both = _estimable(solution, rows)
    if (df := len(both) - len(before)) <= 0:
        return np.array([0, 0, np.nan, np.nan])[:, None].repeat(m, 1)
    if solution.fit.span is not None:
        added = np.linalg.svd(both - both @ before.T @ before, full_matrices=False)[2][:df]
        rows = np.concatenate([before, added])

    matrix: Any = np.pad(rows * sizes, ((0, 0), (0, 1)))
    coordinates, unit, known, estimable = combinations_of(solution, matrix)
    estimates = matrix @ solution.terms / unit
    scores = standard_scores(solution, coordinates, estimates, None)[-df:, :]
    squares = total((scores * solution.fit.root_weight) ** 2, -2)
    f = f_statistic(solution, coordinates, estimates, df)
    f = f * (np.nan if count(known != estimable) else 1)
    p = inference.tail("fdtrc", np.asarray(df), inference.freedom(solution).test, f)
    return np.array([np.full(m, df), squares[0], f[0], p[0]])


def residual_squares(solution: Regression) -> np.ndarray:
    fit = solution.fit
    return np.asarray((widened(fit.residual_rms) * fit.root_weight)[0, :] ** 2)


def _terms(
    solution: Regression, kind: int
) -> tuple[Sequence[Any], np.ndarray, list[Any], list[Any]]:
    """The labels, the coefficients as rows, and for each term the rows it tests and ignores."""
    p = solution._n_predictors
    design = solution.about.design
    labels = solution._variable_names
    matrix = np.eye(p)
    spans = [{j} for j in range(p)]
    factors: Sequence[set[Any]] = spans
    if design is not None:
        labels = [*map(":".join, design.term_parts())]
        factors = design.term_variables()
        matrix, spans = design.to_sum_coding()
    tested = []
    ignored = []
    for i, own in enumerate(spans):
        before = (
            range(i) if kind == 1 else (j for j, f in enumerate(factors) if not factors[i] <= f)
        )
        kept = set().union(*(spans[j] for j in before))
        tested.append(sorted(own - kept))
        ignored.append([] if kind == 3 else sorted({*range(len(matrix))} - kept - own))
    return labels, matrix, tested, ignored


def anova_table(solution: Regression, kind: Any) -> Any:
    kind = ROMAN.get(kind.lower(), kind) if isinstance(kind, str) else kind
    if isinstance(kind, bool) or kind not in (1, 2, 3):
        raise ValueError(f"type={kind!r} is unknown. Choose from 1, 2, 3.")
    inference.require_covariance(solution)
    labels, matrix, own, ignored = _terms(solution, kind)
    table = np.full((*solution.ok.shape, solution._n_responses, len(labels) + 1, 4), np.nan)
    table[..., 0] = 0
    with solution._backend.scope():
        for place in map(tuple, np.argwhere(solution.ok)):
            member = solution._members(itemgetter(place)) if place else solution
            for i, (tested, others) in enumerate(zip(own, ignored, strict=True)):
                table[place][:, i] = added_by(member, matrix[tested], matrix[others]).T
            table[place][:, -1, 0] = member.df_resid
            table[place][:, -1, 1] = residual_squares(member)
    columns = dict(zip(COLUMNS, table.reshape(-1, 4).T, strict=True))
    columns["df"] = columns["df"].astype(int)
    return make_frame(solution._row_keys([*labels, "Residual"]), columns, solution.labels.library)
