"""Analysis of variance by terms, from the fit alone. These take a result of NumPy arrays.

Leaving out some terms is the hypothesis that their coefficients are zero. What one more term adds
is the Wald statistic of leaving out both it and them, less that of leaving out them alone. Where
columns are aliased, only the combinations that the data can estimate are tested.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eigenfit._data.frames import make_frame
from eigenfit._engine.linalg.entries import count
from eigenfit._engine.linalg.precision import DOUBLE, FACTORISATION_ROUNDINGS, precision_of
from eigenfit._models.result import unwrapped, variable_names

from .contrasts import combinations_of, f_statistic, standard_scores
from .inference import tail
from .tables import row_keys

COLUMNS = ("df", "sum_sq", "fvalue", "pvalue")
ROMAN = {"i": 1, "ii": 2, "iii": 3}
# The null space is known to the threshold of rank times the whitener's norm, times about this.
NULL_SLACK = 4


def _estimable(fit: Any, rows: np.ndarray) -> np.ndarray:
    """An orthonormal basis for the estimable combinations of independent `rows`, in size units."""
    basis = np.linalg.qr(rows.T)[0].T
    if fit.span is None or not len(rows):
        return basis
    span, whitener = fit.span.astype(float), fit.whitener * (_sizes(fit) / fit.x_spread)[:, None]
    left, values, _ = np.linalg.svd(basis - basis @ span @ span.T, full_matrices=False)
    noise = NULL_SLACK * fit.rank_threshold * (1 + np.linalg.norm(whitener))
    noise += FACTORISATION_ROUNDINGS * DOUBLE.eps
    return np.asarray(
        left[:, values <= min(noise, precision_of(fit.coef).eps ** (1 / 3))].T @ basis
    )


def _sizes(fit: Any) -> np.ndarray:
    size = fit.x_spread if fit.span is None else np.where(fit.x_size > 0, fit.x_size, 1.0)
    return np.asarray(size, float)


def added_by(fit: Any, tested: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """`COLUMNS` by responses, for the combinations `tested` in the model without the `ignored`."""
    sizes, m = _sizes(fit), fit._plane.coef.shape[-1]
    rows = np.concatenate([ignored, tested]) / sizes
    rows /= abs(rows).max(axis=1, keepdims=True, initial=0)
    before, both = _estimable(fit, rows[: len(ignored)]), _estimable(fit, rows)
    if (df := len(both) - len(before)) <= 0:
        return np.array([0, 0, np.nan, np.nan])[:, None].repeat(m, 1)
    rows = both
    if fit.span is not None:
        added = np.linalg.svd(both - both @ before.T @ before, full_matrices=False)[2][:df]
        rows = np.concatenate([before, added])

    matrix: Any = np.pad(rows * sizes, ((0, 0), (0, 1)))
    coordinates, unit, known, estimable = combinations_of(fit, matrix)
    estimates = matrix @ fit._terms / unit
    effects: Any = standard_scores(fit, coordinates, estimates, False)[-df:, :] * fit.root_weight
    f = f_statistic(fit, coordinates, estimates, df) * (np.nan if count(known != estimable) else 1)
    p = tail("fdtrc", np.asarray(df), fit._inference.df.test, f)
    return np.array([np.full(m, df), np.sum(effects**2, axis=0), f[0], p[0, :]])


def residual_squares(fit: Any) -> np.ndarray:
    return np.asarray((np.ravel(fit.residual_rms).astype(float) * float(fit.root_weight)) ** 2)


def _terms(fit: Any, kind: int) -> tuple[Sequence[Any], np.ndarray, list[Any], list[Any]]:
    """The labels, the coefficients as rows, and for each term the rows it tests and ignores."""
    p, design = fit.x_mean.shape[-1], fit.design
    labels, matrix = variable_names(fit.labels, p), np.eye(p)
    spans = factors = [{j} for j in range(p)]
    if design is not None:
        labels, factors = [*map(":".join, design.term_parts())], design.term_variables()
        matrix, spans = design.to_sum_coding()
    tested, ignored = [], []
    for i, own in enumerate(spans):
        before = (
            range(i) if kind == 1 else (j for j, f in enumerate(factors) if not factors[i] <= f)
        )
        kept = set().union(*(spans[j] for j in before))
        tested.append(sorted(own - kept))
        ignored.append([] if kind == 3 else sorted({*range(len(matrix))} - kept - own))
    return labels, matrix, tested, ignored


def anova_table(fit: Any, kind: Any) -> Any:
    kind = ROMAN.get(kind.lower(), kind) if isinstance(kind, str) else kind
    if isinstance(kind, bool) or kind not in (1, 2, 3):
        raise ValueError(f"type={kind!r} is unknown. Choose from 1, 2, 3.")
    fit._errors  # noqa: B018  A fit without inference refuses here.
    labels, matrix, own, ignored = _terms(fit, kind)
    table = np.full((*fit.ok.shape, fit._plane.coef.shape[-1], len(labels) + 1, 4), np.nan)
    table[..., 0] = 0
    with fit._backend.scope():
        for place in filter(lambda place: fit.ok[place], np.ndindex(fit.ok.shape)):
            member = fit._members(lambda array, at=place: unwrapped(array[at])) if place else fit
            for i, (tested, others) in enumerate(zip(own, ignored, strict=True)):
                table[place][:, i] = added_by(member, matrix[tested], matrix[others]).T
            table[place][:, -1, 0] = member.df_resid
            table[place][:, -1, 1] = residual_squares(member)
    columns = dict(zip(COLUMNS, table.reshape(-1, 4).T, strict=True))
    columns["df"] = columns["df"].astype(int)
    return make_frame(row_keys(fit, [*labels, "Residual"]), columns, fit.labels.library)
