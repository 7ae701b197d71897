"""Cross-validation, for any method that gives a path from a training set's summary."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eigenfit._core.summary.solve import summarise
from eigenfit._core.summary.triangle import SHORT_ROWS_PER_COLUMN, Triangle
from eigenfit._data import Problem
from eigenfit._engine.backend import (
    Array,
    backend_of,
    check_fits,
    compiled,
    merge_in_order,
    roomiest,
    to_numpy,
)
from eigenfit._engine.linalg.matrices import largest, nonzero, safe_norm
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Standardisation, add_all
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.base import SMALL_ORDER

from .curves import Curve, FoldErrors
from .folds import Splits
from .paths import Path, response_units
from .summaries import FoldSummaries, TooCoarseError, all_rows
from .training import Training

Method: TypeAlias = Callable[[Training], Path]
# With this many columns for each row, the folds are solved within the span of the rows.
WIDE = 2
# The tree of ten folds' summaries, and a training set's solver.
SUMMARIES_HELD = 24
# Wide data is its own summary, and is held this many times.
WIDE_COPIES = 5
# Up to this many values, or if it is wide, data is read into memory once and for all.
SMALL_DATA = 2**22


def one_problem(problem: Problem, function: str) -> Problem:
    """With its number of rows known, and in memory if it is small."""
    source = problem.one_matrix(function).source.sized()
    order = min(source.rows, source.columns)
    size = 8.0 * order * (source.columns + source.responses)
    held = SUMMARIES_HELD if source.rows > source.columns else WIDE_COPIES
    what = f"Cross-validating {source.columns:,} columns"
    check_fits(
        roomiest(source.backend), held * size, what, "Select fewer, or use pcr with a fixed k."
    )
    with source.backend.scope():
        return replace(problem, source=source.in_memory() if may_be_copied(source) else source)


def relayed(problem: Problem) -> Problem:
    """Tall rows are only summarised, so on a GPU all the rest is better done by the host."""
    source = problem.source
    if source.rows <= SHORT_ROWS_PER_COLUMN * source.columns:
        return problem
    values = source.columns * (source.columns + source.responses)
    return replace(problem, source=source.relayed(values))


def may_be_copied(source: Source) -> bool:
    is_small = source.rows * source.columns <= SMALL_DATA and source.rows <= source.rows_to_copy
    return is_small or source.rows <= source.columns


def in_row_space(source: Source, center: bool) -> Source:
    """Wide rows turned into as many columns as there are rows, which changes no distance."""
    rows = source.widened()
    sums = summarise(rows, center=center, gram=False, min_rows=2)
    if source.columns < WIDE * source.rows or not sums.units.are_plain:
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
) -> tuple[FoldErrors, Array]:
    x, y = training.centred(folds)
    errors = path.mean_squares(x @ path.directions, y, unit)
    growth = largest(path.growth(training, unit, errors))
    return FoldErrors.of(errors, *weights, unit, each=True), growth


def is_too_coarse(growth: Array, allowed: float) -> bool:
    return backend_of(growth).known_any(~(growth * precision_of(growth).gram_noise <= allowed))


def _curves(summaries: FoldSummaries, whole: Training, methods: Sequence[Method]) -> list[Curve]:
    source = summaries.source
    unit = response_units(whole)
    sums: list[list[FoldErrors]] = [[] for _ in methods]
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
    # The folds' small factorisations are slower on BLAS's threads than side by side without them.
    with source.backend.sharing_cores() if source.columns <= SMALL_ORDER else nullcontext():
        return _validated(source, splits, methods_for, center, scale)


def _validated(
    source: Source,
    splits: Splits,
    methods_for: Callable[[Training], Sequence[Method]],
    center: bool,
    scale: bool,
) -> Validated:
    if source.columns >= WIDE * source.rows and not scale:
        whole = all_rows(source, True, center)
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
    if is_exact or meets_contract(source, path, whole, chosen):
        return path, whole
    whole = all_rows(source, True, center)
    return method(whole), whole


def meets_contract(source: Source, path: Path, whole: Training, chosen: Any) -> bool:
    """Whether the `chosen` candidates do, though `whole` is from sums of products."""
    backend = source.backend
    index = backend.from_numpy(np.unique(chosen), backend.arange(0).dtype)
    growth = backend.xp.take(path.own_growth(whole), index, axis=-2)
    return not is_too_coarse(growth, source.precision.coef_error)
