"""Cross-validation, for any method that gives a path from a training set's summary."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import Array, backend_of, compiled, merge_in_order, namespace, to_numpy
from .._input import Problem
from .._input.diagnosis import out_of_range
from .._input.options import check_fits
from .._linalg.entries import largest, nonzero, safe_norm
from .._linalg.matrices import beside
from .._linalg.precision import precision_of
from .._primitives.blocks import Standardisation, add_all
from .._primitives.projection import standardise
from .._sources import Source
from .._summary.solve import summarise
from .._summary.triangle import SHORT_ROWS_PER_COLUMN, Triangle
from .folds import Splits, is_small
from .paths import Path, response_units
from .summaries import FoldSummaries, TooCoarseError, Training

Method: TypeAlias = Callable[[Training], Path]
# With this many columns for each row, the folds are solved within the span of the rows.
WIDE = 2
# The tree of ten folds' summaries, and a training set's solver.
SUMMARIES_HELD = 24
# Wide data is its own summary, and is held this many times.
WIDE_COPIES = 5


class Errors(NamedTuple):
    """Weighted sums over the folds, with a row for each candidate. Each response is in its unit."""

    by_response: Array
    """Weighted by rows, where the next two count the folds equally."""
    averages: Array
    squares: Array
    """Two columns: for the responses' average in those units, and in one unit for all."""
    rows: Array
    weight: Array
    folds: Array

    @classmethod
    def of(cls, errors: Array, weights: Array, rows: Array, unit: Array) -> "Errors":
        """From mean squares, (folds, candidates, m), and the folds' two weights, (folds, 1, 1)."""
        xp, relative = namespace(errors), (unit / largest(unit)) ** 2
        errors = xp.where(weights > 0, errors, 0.0)
        averages = errors @ beside(xp.ones_like(unit).mT, relative.mT) / unit.shape[-1]
        weighted = (errors * rows, averages * weights, averages**2 * weights)
        parts = (*weighted, rows, weights, xp.astype(weights > 0, weights.dtype))
        return cls(*(xp.sum(part, axis=0) for part in parts))


class Curve(NamedTuple):
    """Mean squared errors on the host, with a row for each candidate."""

    by_response: np.ndarray
    """Over each response's variance."""
    mean: np.ndarray
    stderr: np.ndarray
    """Columns as in `Errors`. The first decides, so that the responses' units do not."""
    unit: np.ndarray

    @classmethod
    def of(cls, errors: Errors, unit: Array) -> "Curve":
        pooled, sums, squares, rows, weight, count = (to_numpy(a).astype(float) for a in errors)
        variance = np.maximum(squares / weight - (sums / weight) ** 2, 0)
        stderr = np.sqrt(variance / max(count.item() - 1, 1))
        return cls(pooled / rows, sums / weight, stderr, to_numpy(unit).astype(float)[0])

    def within_one_error(self) -> int:
        """The first candidate that is within one standard error of the best."""
        mean, stderr = self.mean[:, 0], self.stderr[:, 0]
        return int(np.argmax(mean <= mean.min() + stderr[mean.argmin()]))

    def is_near(self, other: "Curve", candidate: int) -> bool:
        """Whether it is no more than a standard error worse than `other` there."""
        return bool(self.mean[candidate, 0] <= (other.mean + other.stderr)[candidate, 0])

    def fields(
        self, source: Source, one_response: bool, judge: "Curve | None" = None
    ) -> dict[str, Any]:
        """Those of a calibration. `judge` is the curve that decided, if it was another."""
        backend, unit, precision = source.backend, self.unit.max(), source.precision
        with np.errstate(all="ignore"):
            mse, stderr = (curve[:, 1] * unit * unit for curve in (self.mean, self.stderr))
        if self.mean.any() and not precision.tiny <= mse.max() <= precision.huge:
            raise out_of_range(backend.xp.finfo(source.dtype).bits)
        rmse = np.sqrt(self.by_response) * self.unit
        arrays = {
            "cv_mse": mse,
            "cv_stderr": stderr,
            "cv_rmse": rmse[:, 0] if one_response else rmse,
        }
        if len(self.unit) > 1:
            judge = judge or self
            arrays["cv_criterion"] = np.stack([judge.mean[:, 0], judge.stderr[:, 0]])
        return {name: backend.from_numpy(a, source.dtype) for name, a in arrays.items()}


def one_problem(problem: Problem, function: str) -> Problem:
    """With its number of rows known, and in memory if it is small."""
    source = problem.one_matrix(function).source.sized()
    order = min(source.rows, source.columns)
    size = 8.0 * order * (source.columns + source.responses)
    held = SUMMARIES_HELD if source.rows > source.columns else WIDE_COPIES
    what = f"Cross-validating {source.columns:,} columns"
    check_fits(source.backend, held * size, what, "Select fewer, or use pcr with a fixed k.")
    with source.backend.scope():
        return replace(problem, source=source.in_memory() if is_small(source) else source)


def in_row_space(source: Source, center: bool) -> Source:
    """Wide rows turned into as many columns as there are rows, which changes no distance."""
    rows = source.widened()
    sums = summarise(rows, center=center, gram=False, min_rows=2)
    if source.columns < WIDE * source.rows or sums.units is not None:
        return source
    x = rows.gather(standardise, Standardisation(*sums.sums.mean).columns(slice(source.columns)))
    turned = source.backend.qr_factor(x.mT).mT
    # Every new column carries the rounding of all the old ones.
    rounding = safe_norm(rows.gather(standardise, Standardisation()) * source.rounding)
    eps = to_numpy(rounding / (source.columns**0.5 * nonzero(safe_norm(turned, -2))))
    return replace(source.with_data(x=turned), x_eps=np.minimum(eps.astype(float), 1))


@compiled
def _fold_errors(
    path: Path, training: Training, folds: Triangle, weights: tuple[Array, Array], unit: Array
) -> tuple[Errors, Array]:
    errors = path.mean_squares(*training.centred(folds), unit)
    return Errors.of(errors, *weights, unit), largest(path.growth(training, unit, errors))


def is_too_coarse(growth: Array, allowed: float) -> bool:
    return backend_of(growth).known_any(~(growth * precision_of(growth).gram_noise <= allowed))


def _curves(summaries: FoldSummaries, whole: Training, methods: Sequence[Method]) -> list[Curve]:
    source, unit = summaries.source, response_units(whole)
    sums: list[list[Errors]] = [[] for _ in methods]
    for training, folds, counts in summaries.batches():
        # Folds count equally, but for the mean weight of their rows.
        rows = folds.weight / whole.weight
        weights = rows / source.backend.from_numpy(counts[:, None, None], unit.dtype), rows
        for method, parts in zip(methods, sums, strict=True):
            errors, growth = _fold_errors(method(training), training, folds, weights, unit)
            if not summaries.exact and is_too_coarse(growth, source.precision.variance_error):
                raise TooCoarseError
            parts.append(errors)
    return [Curve.of(merge_in_order(add_all, parts), unit) for parts in sums]


class Validated(NamedTuple):
    curves: list[Curve]
    """One for each method."""
    whole: Training
    is_exact: bool
    """If not, `whole` is from sums of products."""


def cross_validate(
    source: Source,
    splits: Splits,
    methods_for: Callable[[Training], Sequence[Method]],
    *,
    center: bool = True,
    scale: bool = False,
) -> Validated:
    """`methods_for` is shown all the rows first. The source is read once, or else twice."""
    if source.columns >= WIDE * source.rows and not scale:
        whole = FoldSummaries.without_folds(source, True, center).whole
        summaries = FoldSummaries(in_row_space(source, center), splits, True, center)
        return Validated(_curves(summaries, whole, methods_for(whole)), whole, True)

    def attempt(exact: bool) -> Validated:
        summaries = FoldSummaries(source, splits, exact, center)
        whole = summaries.whole
        return Validated(_curves(summaries, whole, methods_for(whole)), whole, exact)

    shortest = min(np.bincount(column)[:folds].min() for column, folds in splits.rounds())
    if shortest > SHORT_ROWS_PER_COLUMN * source.columns:
        with suppress(TooCoarseError):
            return attempt(False)
    return attempt(True)


def final_path(
    source: Source,
    whole: Training,
    is_exact: bool,
    method: Method,
    chosen: Any,
    center: bool = True,
) -> tuple[Path, Training]:
    """For all the rows, which are read again if the `chosen` candidates might miss the contract."""
    path = method(whole)
    if not is_exact:
        unit, xp = response_units(whole), source.backend.xp
        growth = path.growth(whole, unit, path.mean_squares(whole.x, whole.y, unit))
        index = source.backend.from_numpy(np.unique(chosen), source.backend.arange(0).dtype)
        if is_too_coarse(xp.take(growth, index, axis=0), source.precision.coef_error):
            whole = FoldSummaries.without_folds(source, True, center).whole
            path = method(whole)
    return path, whole
