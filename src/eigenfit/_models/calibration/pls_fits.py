"""Where PLS gets its training sets: from the rows themselves or from summaries, as is cheaper."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from eigenfit._core.summary.solve import Summary, summarise
from eigenfit._core.summary.triangle import triangle_of
from eigenfit._data import Problem
from eigenfit._data.options import check_count
from eigenfit._engine.backend import Array, backend_of, compiled, merge_in_order, to_numpy, tree_map
from eigenfit._engine.linalg.matrices import nonzero, ratio, total
from eigenfit._engine.primitives.blocks import Standardisation, add_all
from eigenfit._engine.sources import Source
from eigenfit._models.pca.request import most_components

from .curves import Curve, FoldErrors
from .folds import Splits
from .held_out import HeldOut
from .held_out_distances import weighted_out
from .masks import masked, unmasked
from .nipals import Components, Scaled, pls_components
from .paths import Path, response_units
from .summaries import TooCoarseError, all_rows
from .training import Training
from .validate import SUMMARIES_HELD, Validated, cross_validate, may_be_copied, meets_contract

# Costs in multiplications of a large matrix product. Reading a value for a thin one costs this...
READING_WORK = 8
# ...and the Python around a fold's summary this much.
SUMMARY_WORK = 1e7
# A component reads each earlier score this many times.
SCORE_READINGS = 8
# It reads or writes each response this many times.
RESPONSE_READINGS = 16
# Merging and factoring a fold's summary costs this much times the cube of its order.
FACTOR_WORK = 8


def _are_rows_cheaper(source: Source, k: int, fits: int) -> bool:
    n = source.rows
    p = source.columns
    products = 2 * k * n * p * (READING_WORK + fits)
    orthogonality = fits * n * k * (k + SCORE_READINGS) * SCORE_READINGS * READING_WORK / 2
    m = source.responses
    deflation = fits * k * n * (m - 1) * (p + RESPONSE_READINGS * READING_WORK)
    summaries = n * p * (p + READING_WORK) / 2 + fits * (FACTOR_WORK * p**3 + SUMMARY_WORK)
    return products + orthogonality + deflation < summaries + n * (m - 1) * (p + READING_WORK)


def _if_rows_serve(source: Source, k: int, fits: int) -> Summary | None:
    """A summary without products, if PLS should run on the rows themselves."""
    is_here = type(source) is Source and source.remote is None
    # A copy of so few rows for each column takes no more memory than the folds' summaries would.
    are_few = source.rows <= min(SUMMARIES_HELD * source.columns, source.rows_to_copy)
    is_at_hand = is_here and not source.weighted and (are_few or may_be_copied(source))
    if not (is_at_hand and _are_rows_cheaper(source, k, fits)):
        return None
    columns = source.widened().read_with(join_y=True)
    summary = summarise(columns, center=True, gram=False, min_rows=2)
    return summary if summary.units.are_plain else None


def fitted(source: Source, k: int, scaled: Scaled) -> tuple[Training, Components]:
    """Of all the rows."""
    source = source.sized()
    k = check_count("k", k, 1, *most_components(int(source.rows), source.columns, True))
    if (summary := _if_rows_serve(source, k, 1)) is not None:
        whole = unmasked(source, summary)
        return whole, pls_components(whole, scaled, k)
    with source.sharing_cores(None):
        if type(source) is Source and source.rows > source.columns:
            with suppress(TooCoarseError):
                whole = all_rows(source, False)
                found = pls_components(whole, scaled, k)
                if meets_contract(source, found.path, whole, k - 1):
                    return whole, found
        return _from_factor(source, k, scaled)


def _from_factor(source: Source, k: int, scaled: Scaled) -> tuple[Training, Components]:
    triangle, summary = triangle_of(source)
    whole = Training.of(triangle, summary.n, source, True)
    return whole, pls_components(whole, scaled, k)


def refitted(
    problem: Problem, k: int, scaled: Scaled, folds: np.ndarray, is_used: np.ndarray
) -> Iterator[tuple[np.ndarray, Training, Components]]:
    """A few folds at a time, with fits to the used rows outside each."""
    source = problem.source
    count = int(folds.max()) + 1
    if _if_rows_serve(source, k, count) is None:
        for some, batch in weighted_out(problem, folds, is_used):
            yield some, *_from_factor(batch.source, k, scaled)
        return
    for some, training in masked(source, folds, count, is_used, k):
        yield some, training, pls_components(training, scaled, k)


def held_out_on_rows(source: Source, splits: Splits, k: int, scaled: Scaled) -> HeldOut | None:
    """Each row's error with k components, unless summaries would find those sooner."""
    if not splits.is_partition or _if_rows_serve(source, k, splits.folds[0]) is None:
        return None
    folds = splits.labels[:, 0]
    is_used = np.ones(len(folds), bool)
    errors = np.zeros((len(folds), source.responses))
    for some, training in masked(source, folds, splits.folds[0], is_used, _values(source, k)):
        found = pls_components(training, scaled, k)
        residuals = to_numpy(_residuals(found, training, source.data.y))
        member, row = np.nonzero(folds == some[:, None])
        errors[row] = residuals[member, row]
    return HeldOut.once(errors)


def _values(source: Source, k: int) -> int:
    """How many a fold's model and its errors hold for each row."""
    return k * (2 + source.responses)


class Validation:
    """Cross-validates each of the `ways` of scaling, and then gives one's fit to all the rows."""

    def __init__(self, source: Source, ways: list[Scaled]) -> None:
        self.source = source
        self.ways = ways
        self._of_all_rows: tuple[Components, ...] = ()

    def __call__(self, splits: Splits, k: int) -> Validated:
        source = self.source
        if splits.is_partition and _if_rows_serve(source, k, splits.folds[0]) is not None:
            return self._on_rows(splits, k)
        methods = [partial(_path, scaled=way, k=k) for way in self.ways]
        return cross_validate(source, splits, lambda _: methods, scale=self.ways[0].x)

    def final(
        self, validated: Validated, way: int, k: int, most: int
    ) -> tuple[Training, Components]:
        """With the `most` components, of which k are to be used."""
        whole = validated.whole
        if self._of_all_rows:
            return whole, self._of_all_rows[way]
        found = pls_components(whole, self.ways[way], most)
        if validated.is_exact or meets_contract(self.source, found.path, whole, k - 1):
            return whole, found
        whole = all_rows(self.source, True)
        return whole, pls_components(whole, self.ways[way], most)

    def _on_rows(self, splits: Splits, k: int) -> Validated:
        """Fold zero is empty, so the fit to all the rows shares the others' products."""
        source = self.source
        folds = splits.labels[:, 0] + 1
        is_used = np.ones(len(folds), bool)
        sums: list[list[FoldErrors]] = [[] for _ in self.ways]
        values = _values(source, k)
        for some, training in masked(source, folds, 1 + splits.folds[0], is_used, values):
            found = tuple(pls_components(training, way, k) for way in self.ways)
            if not some[0]:
                whole = training.first_masked()
                unit = response_units(whole)
                self._of_all_rows = tree_map(lambda array: array[0, ...], found)
            is_held = source.backend.from_numpy((folds == some[:, None])[..., None], unit.dtype)
            for components, parts in zip(found, sums, strict=True):
                parts.append(_errors(components, training, source.data.y, is_held, unit))
        curves = [Curve.of(merge_in_order(add_all, parts), unit) for parts in sums]
        return Validated(curves, whole, True)


def _path(training: Training, k: int, scaled: Scaled) -> Path:
    return pls_components(training, scaled, k).path


def _scores_and_responses(found: Components, training: Training, y: Array) -> tuple[Array, Array]:
    """Of every row, held out or not, about the training set's mean."""
    assert training.mask is not None
    scores = found.images.mT - training.mask.offset @ found.path.directions
    y_mean = training.mean.columns(slice(training.x.shape[-1], None))
    return scores, Standardisation(*y_mean).apply(backend_of(scores).cast(y, scores.dtype))


@compiled
def _residuals(found: Components, training: Training, y: Array) -> Array:
    scores, y = _scores_and_responses(found, training, y)
    return y - scores @ (found.path.filters[..., -1:] * found.path.effects)


@compiled
def _errors(
    found: Components, training: Training, y: Array, is_held: Array, unit: Array
) -> FoldErrors:
    backend = backend_of(unit)
    counts = total(is_held)
    roots = is_held / backend.xp.sqrt(nonzero(counts))
    scores, y = _scores_and_responses(found, training, y)
    errors = found.path.mean_squares(scores * roots, y * roots, unit)
    # Folds count equally.
    return FoldErrors.of(errors, ratio(counts, counts), counts, unit, each=True)
