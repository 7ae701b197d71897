"""A regression for each group of rows, as one batch.

One pass summarises every group, and that settles the easy ones. The others, and all of them if the
errors are robust, are laid out as padded batches for the ordinary solvers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import Array, Backend, T, namespace, to_numpy, tree_map
from ._linalg.matrices import with_zero_rows
from ._lstsq.fit import Fit
from ._lstsq.solve import least_squares, solve_if_easy
from ._sandwich.serial import lags_for
from ._sandwich.solve import Robust, Sandwich, robust_errors
from ._sources import Source
from ._sources.buckets import buckets
from ._summary.solve import UnusableDataError, summarise, summarise_groups

# With more columns than this, a matrix product for each group beats adding up its rows one by one.
MAX_SUMMED_COLUMNS = 16

Part = tuple[np.ndarray, Any]


def fit_groups(
    source: Source,
    codes: np.ndarray,
    groups: int,
    intercept: bool,
    ridge: Array | None,
    kind: Sandwich | None,
) -> tuple[Fit, Robust | None]:
    """`codes` has each row's group, or -1. One with fewer rows than parameters is not ok.

    Newey-West errors with `lags=None` take the default for each group's length.
    """
    backend, p = source.backend, source.columns
    fewest = intercept + (p if ridge is None else 1)
    fits: list[Part] = []
    robusts: list[Part] = []
    tally, pending = np.zeros((groups, 1, 3), np.int64), np.ones(groups, bool)

    def ridges(members: int) -> Array | None:
        return tree_map(lambda array: backend.xp.broadcast_to(array, (members, 1, 1)), ridge)

    if kind is None and intercept and p + source.responses <= MAX_SUMMED_COLUMNS:
        summary = summarise_groups(source.labelled(codes[:, None]), groups)
        fit = solve_if_easy(summary, ridges(groups), source.dtype)
        tally = to_numpy(fit.tally).astype(np.int64)
        pending = ~to_numpy(fit.ok) | (tally[:, 0, 1] < fewest)
        if not pending.any():
            return fit, None
        fits.append((np.where(pending, -1, np.arange(groups)), fit))

    places = None if pending.all() else np.flatnonzero(np.append(pending, False)[codes])
    source, codes = source.in_memory(places), codes if places is None else codes[places]
    weights, missing = source.host_weights(codes < 0)
    used = codes if weights is None else np.where(weights == 0, -1, codes)
    counts = (np.bincount(some + 1, None, groups + 1)[1:] for some in (codes, used, codes[missing]))
    tally[pending, 0] = np.stack([*counts], axis=-1)[pending]
    # A bad value is an error even in a group that is too small to be fitted.
    summarise(source.widened(), center=True, gram=False, min_rows=0)

    sizes = tally[:, 0, 1]
    if not np.any(sizes >= fewest):
        raise ValueError(
            f"Each group needs at least {fewest} rows, and the largest has {sizes.max(initial=0)}. "
            "Use fewer predictors or coarser groups."
        )
    kinds = np.where(
        pending & (sizes >= fewest), 0 if kind is None else lags_for(kind.lags, sizes), -1
    )
    for bucket in buckets(used, kinds, backend, p):
        rows = bucket.of(source)
        fit = least_squares(rows, intercept=intercept, ridge=ridges(len(bucket.groups)))
        if backend.known_any(~fit.ok):
            raise UnusableDataError
        fits.append((bucket.groups, fit))
        if kind is not None:
            own = kind._replace(lags=int(kinds[bucket.groups[0]]))
            rows, own = _with_own_clusters(rows, own)
            robusts.append((bucket.groups, robust_errors(rows, fit, intercept, own)))

    fit = _assembled(fits, groups, backend)
    fit = fit._replace(tally=backend.from_numpy(tally, fit.tally.dtype))
    return fit, _assembled(_alike(robusts), groups, backend) if robusts else None


def _with_own_clusters(rows: Source, kind: Sandwich) -> tuple[Source, Sandwich]:
    """Each group's clusters numbered from zero, so that it keeps no sums for the others'."""
    if not kind.clusters:
        return rows, kind
    labels = to_numpy(rows.data.clusters)
    order = np.argsort(labels, axis=1)
    ordered = np.take_along_axis(labels, order, axis=1)
    own = np.empty_like(labels)
    np.put_along_axis(own, order, np.cumsum(np.diff(ordered, 1, 1, ordered[:, :1]) > 0, axis=1), 1)
    return rows.labelled(own), kind._replace(clusters=tuple(map(int, own.max(axis=(0, 1)) + 1)))


def _alike(parts: list[Part]) -> list[Part]:
    """With the same fields in the same shapes, so that they can be joined."""
    keep = all(robust.factor is not None for _, robust in parts)
    width = max(0 if r.pivotal is None else r.pivotal.shape[-1] for _, r in parts)

    def padded(robust: Robust) -> Robust:
        none = robust.stderr[..., :0]
        pivotal = with_zero_rows((none if robust.pivotal is None else robust.pivotal).mT, width).mT
        robust = robust._replace(pivotal=pivotal if width else None)
        return robust if keep else robust._replace(factor=None, shared=None)

    return [(members, padded(robust)) for members, robust in parts]


def _blank(member: Array) -> Array:
    xp = namespace(member)
    is_float = xp.isdtype(member.dtype, "real floating")
    return xp.full_like(member, xp.nan) if is_float else xp.zeros_like(member)


def _assembled(parts: Sequence[tuple[np.ndarray, T]], groups: int, backend: Backend) -> T:
    """One batch from parts that each say which group their members are. Any other is blank."""
    members = np.concatenate([members for members, _ in parts])
    places = np.full(groups + 1, len(members))
    places[members] = np.arange(len(members))
    xp, index = backend.xp, backend.from_numpy(places[:-1], backend.arange(0).dtype)

    def join(first: Array, *others: Array) -> Array:
        pieces = [first, *(backend.cast(a, first.dtype) for a in others), _blank(first[:1, ...])]
        return xp.take(xp.concat(pieces, axis=0), index, axis=0)

    return tree_map(join, *(part for _, part in parts))
