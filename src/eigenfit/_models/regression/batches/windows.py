"""A regression for each window of rows."""

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.solve import least_squares, solve_if_easy
from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, to_numpy, tree_map
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.sources import Source
from eigenfit._models.windows import Answers, Method, Windows, over_windows

from .parts import with_counts


class _DeficientError(Exception):
    """A window needs its span, after they were all to be left out."""


def fit_windows(
    source: Source,
    windows: Windows,
    intercept: bool,
    ridge: Array | None,
    aliasing: Aliasing | None,
) -> Fit:
    backend = source.backend
    p = source.columns

    def ridges(members: int) -> Array | None:
        return tree_map(lambda array: backend.xp.broadcast_to(array, (members, 1, 1)), ridge)

    def kept(fit: Fit) -> Fit:
        """The spans would be a third of the result, and most designs need none."""
        if not has_spans and backend.known_any(fit.ok & (fit.rank[..., 0, 0] < p)):
            raise _DeficientError
        return fit._replace(workings=None, span=fit.span if has_spans else None)

    def from_summary(summary: Summary) -> Answers[Fit]:
        members = summary.ok.shape[0]
        fit = solve_if_easy(summary, ridges(members), source.dtype, aliasing is not None)
        return np.where(to_numpy(fit.ok), np.arange(members), -1), kept(fit)

    def from_rows(rows: Source) -> Answers[Fit]:
        fit = least_squares(rows, intercept=intercept, ridge=ridges(*rows.batch), aliasing=aliasing)
        return np.arange(*rows.batch), kept(fit)

    fewest = intercept + (p if ridge is None else 1)
    values = 2 * p * p + (p + 3) * (source.responses + 6)
    method = Method(from_summary, from_rows, intercept, fewest, p, values)
    has_spans = False
    try:
        fit, counts = over_windows(source, windows, method)
    except _DeficientError:
        has_spans = True
        fit, counts = over_windows(source, windows, method)
    return with_counts(fit, counts[:, 0], counts[:, 1])
