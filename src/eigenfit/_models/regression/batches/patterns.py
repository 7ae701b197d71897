"""A regression for each response on its own observed rows, as one batch.

Responses with the same gaps share a design. So each pattern of gaps is one problem with several
responses, and patterns with about as many responses are solved together.
"""

from functools import partial
from typing import Any

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.solve import least_squares
from eigenfit._core.summary.solve import summarise
from eigenfit._engine.backend import Array, compiled, namespace, to_numpy, tree_map
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._engine.sources.buckets import buckets
from eigenfit._models.batches import assembled
from eigenfit._models.regression.sandwich.serial import lags_for
from eigenfit._models.regression.sandwich.solve import Robust, Sandwich, robust_errors

from .parts import Part, alike, with_counts

# A response costs far less than a call does, so a batch's patterns may differ this much in number.
PATTERN_GROWTH = 24
# A batch holds about this many values of the designs, and as many of the responses.
PATTERN_VALUES = 2**22
# The fields that have a column for each response, and those that have a matrix.
BY_COLUMN = {"coef", "coef_error", "intercept", "residual_rms", "y_rms", "r2", "effects", "y_mean"}
BY_COLUMN |= {"stderr", "wald"}
BY_MATRIX = {"factor", "shared"}


def _patterns(observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each response its pattern, and for each pattern its first response."""
    packed = np.packbits(observed, axis=0)
    words = np.ascontiguousarray(np.pad(packed, ((0, -len(packed) % 8), (0, 0))).T)
    keys = words.view(np.uint64 if words.shape[1] == 8 else f"V{words.shape[1]}")[:, 0]
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return codes, first


@compiled
def _by_response(solution: Any, pattern: Array, place: Array) -> Any:
    """A fit or its errors with a member for each response, given its pattern and its flat place."""
    xp = namespace(place)

    def pick(name: str, array: Array) -> Array:
        if name in BY_COLUMN:
            return xp.take(xp.reshape(array.mT, (-1, array.shape[-2], 1)), place, axis=0)
        if name in BY_MATRIX:
            return xp.take(xp.reshape(array, (-1, 1, *array.shape[-2:])), place, axis=0)
        return xp.take(array, pattern, axis=0)

    def each(name: str, value: Any) -> Any:
        if name == "workings":
            return value._make(map(each, value._fields, value))
        return tree_map(partial(pick, name), value)

    return solution._make(map(each, solution._fields, solution))


def _lags(kind: Sandwich | None, times: Array | None, observed: np.ndarray) -> Any:
    """For each pattern, from its number of rows or of distinct times."""
    if kind is None:
        return 0
    if kind.lags is None and times is not None:
        at_time = np.zeros((kind.clusters[0], observed.shape[1]), bool)
        np.logical_or.at(at_time, to_numpy(times)[:, 0], observed)
        observed = at_time
    return lags_for(kind.lags, observed.sum(axis=0))


def fit_responses(
    source: Source,
    intercept: bool,
    ridge: Array | None,
    kind: Sandwich | None,
    aliasing: Aliasing | None,
) -> tuple[Fit, Robust | None]:
    """A row with a gap in x, its weight or its cluster is missing for every response."""
    source = source.in_memory()
    backend = source.backend
    n = int(source.rows)
    p = source.columns
    m = source.responses
    xp = backend.xp
    integer = backend.arange(0).dtype
    x, y, _, clusters, *_ = source.data
    of_x = source.with_data(y=None).read_with(drop_missing=True)
    weights, missing = of_x.host_weights(np.zeros(n, bool))
    assert weights is not None
    gaps = to_numpy(xp.isnan(y)) | missing[:, None]
    observed = ~gaps & (weights != 0)[:, None]
    codes, first = _patterns(observed)
    counts = observed.sum(axis=0)
    sizes = counts[first]
    y = xp.where(backend.from_numpy(gaps), 0.0, backend.cast(y, source.dtype)).mT
    if not np.any(sizes > intercept):
        raise ValueError(f"No response has {1 + intercept} observed rows. Pass some that do.")
    column = backend.from_numpy(weights[:, None], backend.widest_float)
    filled = source.with_data(y=y.mT, weights=column)
    try:
        summarise(filled, center=True, gram=False, min_rows=0)
    except UnusableDataError:
        raise UnusableDataError(filled) from None

    fits: list[Part] = []
    robusts: list[Part] = []
    kinds = np.where(sizes > intercept, _lags(kind, clusters, observed[:, first]), -1)
    most = PATTERN_VALUES / (n * p)
    for bucket in buckets(
        codes, kinds, backend, max_rows=PATTERN_VALUES / n, max_groups=most, growth=PATTERN_GROWTH
    ):
        members = len(bucket.groups)
        own = xp.take(y, backend.from_numpy(bucket.rows.ravel(), integer), axis=0)
        mask = observed[:, first[bucket.groups]].T[..., None] * weights[:, None]
        shared = tree_map(
            lambda a, b=members: xp.broadcast_to(a, (b, *a.shape)), (x, clusters, ridge)
        )
        rows = source.with_data(
            x=shared[0],
            y=xp.reshape(own, (members, -1, n)).mT,
            weights=backend.from_numpy(mask, backend.widest_float),
            codes=shared[1],
        )
        fit = least_squares(rows, intercept=intercept, ridge=shared[2], aliasing=aliasing)
        if backend.known_any(~fit.ok):
            raise UnusableDataError(filled)
        places = np.nonzero(bucket.is_real)[0], np.flatnonzero(bucket.is_real)
        pattern, place = (backend.from_numpy(index, integer) for index in places)
        fits.append((bucket.rows[bucket.is_real], _by_response(fit, pattern, place)))
        if kind is not None:
            errors = kind._replace(lags=int(kinds[bucket.groups[0]]))
            robust = robust_errors(rows, fit, intercept, errors)
            robusts.append((fits[-1][0], _by_response(robust, pattern, place)))

    fit = with_counts(assembled(fits, m, backend), counts, gaps.sum(axis=0))
    return fit, assembled(alike(robusts), m, backend) if robusts else None
