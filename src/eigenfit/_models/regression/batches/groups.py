"""A regression for each group of rows, as one batch.

One pass summarises every group, and that settles the easy ones. The others, and all of them if the
errors are robust, are laid out as padded batches for the ordinary solvers.
"""

from typing import Any

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.solve import least_squares, solve_if_easy
from eigenfit._core.summary.solve import summarise, summarise_groups
from eigenfit._engine.backend import Array, to_numpy, tree_map
from eigenfit._engine.backend.packing import download
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._engine.sources.buckets import buckets
from eigenfit._models.batches import assembled
from eigenfit._models.regression.sandwich.serial import lags_for
from eigenfit._models.regression.sandwich.solve import Robust, Sandwich, robust_errors

from .parts import Part, alike, with_counts

# With more columns than this, a matrix product for each group beats adding up its rows one by one.
MAX_SUMMED_COLUMNS = 17


def fit_groups(
    source: Source,
    codes: np.ndarray,
    groups: int,
    intercept: bool,
    ridge: Array | None,
    kind: Sandwich | None,
    aliasing: Aliasing | None,
) -> tuple[Fit, Robust | None]:
    """`codes` has each row's group, or -1. One with too few rows for its parameters is not ok.

    Newey-West errors with `lags=None` take the default for each group's length.
    """
    backend = source.backend
    p = source.columns
    fewest = intercept + (p if ridge is None else 1)
    fits: list[Part] = []
    robusts: list[Part] = []
    tally = np.zeros((groups, 1, 3), np.int64)
    pending = np.ones(groups, bool)

    def ridges(members: int) -> Array | None:
        return tree_map(lambda array: backend.xp.broadcast_to(array, (members, 1, 1)), ridge)

    if kind is None and intercept and p + source.responses <= MAX_SUMMED_COLUMNS:
        summary = summarise_groups(source.with_columns(codes=codes[:, None]), groups)
        fit = solve_if_easy(summary, ridges(groups), source.dtype, aliasing is not None)
        counted, ok = download(backend, [summary.sums.tally, fit.ok])
        tally = counted.astype(np.int64)
        pending = ~ok | (tally[:, 0, 1] < fewest)
        if not pending.any():
            return fit, None
        fits.append((np.where(pending, -1, np.arange(groups)), fit))

    places = None if pending.all() else np.flatnonzero(np.append(pending, False)[codes])
    source = source.in_memory(places)
    codes = codes if places is None else codes[places]
    weights, missing = source.host_weights(codes < 0)
    used = codes if weights is None else np.where(weights == 0, -1, codes)
    counts = (np.bincount(some + 1, None, groups + 1)[1:] for some in (codes, used, codes[missing]))
    tally[pending, 0] = np.stack([*counts], axis=-1)[pending]
    # A bad value is an error even in a group that is too small to be fitted.
    summarise(source.widened(), center=True, gram=False, min_rows=0)

    sizes = tally[:, 0, 1]
    # With constant columns, a short group may still have rows to spare.
    has_hope = pending & (sizes >= min(fewest, intercept + 1 + (ridge is None)))
    kinds = np.where(has_hope, _lags(kind, source, used, sizes), -1)
    for bucket in buckets(used, kinds, backend, p, source.rows_to_copy):
        rows = bucket.of(source)
        own_ridge = ridges(len(bucket.groups))
        fit = least_squares(rows, intercept=intercept, ridge=own_ridge, aliasing=aliasing)
        if backend.known_any(~fit.ok):
            raise UnusableDataError
        own_sizes = sizes[bucket.groups]
        is_enough = (own_sizes >= fewest) | (own_sizes > to_numpy(fit.rank)[:, 0, 0] + intercept)
        fits.append((np.where(is_enough, bucket.groups, -1), fit))
        if kind is not None:
            own = kind._replace(lags=int(kinds[bucket.groups[0]]))
            rows, own = _with_own_clusters(rows, own)
            robusts.append((fits[-1][0], robust_errors(rows, fit, intercept, own)))

    if not any(np.any(members >= 0) for members, _ in fits):
        raise ValueError(
            f"Each group needs at least {fewest} rows, and the largest has {sizes.max(initial=0)}. "
            "Use fewer predictors or coarser groups."
        )
    fit = with_counts(assembled(fits, groups, backend), sizes, tally[:, 0, 2])
    return fit, assembled(alike(robusts), groups, backend) if robusts else None


def _lags(kind: Sandwich | None, source: Source, codes: np.ndarray, sizes: np.ndarray) -> Any:
    """For each group, from its number of rows or of distinct times."""
    if kind is None:
        return 0
    if kind.lags is None and kind.clusters:
        times = to_numpy(source.data.codes)[codes >= 0, 0]
        pairs = np.unique(codes[codes >= 0] * np.int64(kind.clusters[0]) + times)
        sizes = np.bincount(pairs // kind.clusters[0], minlength=len(sizes))
    return lags_for(kind.lags, sizes)


def _with_own_clusters(rows: Source, kind: Sandwich) -> tuple[Source, Sandwich]:
    """Each group's clusters numbered from zero, so that it keeps no sums for the others'."""
    if not kind.clusters:
        return rows, kind
    labels = to_numpy(rows.data.codes)
    order = np.argsort(labels, axis=1)
    ordered = np.take_along_axis(labels, order, axis=1)
    own = np.empty_like(labels)
    np.put_along_axis(own, order, np.cumsum(np.diff(ordered, 1, 1, ordered[:, :1]) > 0, axis=1), 1)
    counts = np.where(kind.clusters, own.max(axis=(0, 1)) + 1, 0)
    return rows.with_columns(codes=own), kind._replace(clusters=tuple(counts.tolist()))
