"""Principal components, and a covariance matrix, for each window of rows."""

from functools import partial
from typing import Any

from eigenfit._core.eigen.axes import Axes
from eigenfit._core.eigen.covariance import covariance_matrix, has_covariance, solve_covariance
from eigenfit._core.eigen.solve import Question, principal_axes, solve_axes
from eigenfit._core.eigen.standardise import standardisation_of
from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._core.summary.factor import factor_if_sound
from eigenfit._core.summary.solve import Summary, summarise
from eigenfit._data.options import check_count
from eigenfit._engine.backend import Array
from eigenfit._engine.operators.plan import Plan
from eigenfit._engine.sources import Source
from eigenfit._models.windows import Answers, Method, Windows, over_windows, solved_where, trusted

from .request import most_components


def axes_of_windows(source: Source, windows: Windows, k: Any, center: bool, scale: bool) -> Axes:
    backend = source.backend
    p = source.columns
    most, why = most_components(windows.length, p, center)
    k = most if k is None else check_count("k", k, 1, most, why.replace("x has", "a window has"))
    question = Question(k, Plan((), 0, True))

    def is_in_range(summary: Summary) -> Array:
        return standardisation_of(summary, scale, source.dtype)[1].ok

    def from_summary(summary: Summary) -> Answers[Axes] | None:
        least = SAFETY * summary.noise / source.precision.variance_error
        if summary.factor is None:
            factor, is_sound = factor_if_sound(summary.sums, least)
            summary = summary._replace(factor=factor)
        else:
            is_sound = factor_if_sound(summary.sums, max(least**2, SAFETY * summary.noise))[1]
        if (sure := trusted(summary, is_in_range(summary) & is_sound)) is None:
            return None
        return sure[0], solve_axes(sure[1], None, question, scale, source.dtype)

    def from_rows(rows: Source) -> Answers[Axes] | None:
        summary = summarise(rows.widened(), center=center, gram=False, min_rows=2)
        solve = partial(principal_axes, question=question, center=center, scale=scale)
        return solved_where(is_in_range(summary), solve, rows)

    method = Method(from_summary, from_rows, center, 2, k + 1, (k + 3) * p)
    axes, counts = over_windows(source, windows, method)
    tally = backend.from_numpy(counts[:, None, [0, 0, 1]], axes.rank.dtype)
    return axes._replace(tally=tally)


def covariances_of_windows(source: Source, windows: Windows) -> Array:
    def from_summary(summary: Summary) -> Answers[Array] | None:
        sure = trusted(summary, has_covariance(summary, source.dtype))
        return sure and (sure[0], solve_covariance(sure[1], None, source.dtype))

    def from_rows(rows: Source) -> Answers[Array] | None:
        summary = summarise(rows.widened(), center=True, gram=False, min_rows=2)
        return solved_where(has_covariance(summary, source.dtype), covariance_matrix, rows)

    method = Method(from_summary, from_rows, True, 2, 2, source.columns**2)
    return over_windows(source, windows, method)[0]
