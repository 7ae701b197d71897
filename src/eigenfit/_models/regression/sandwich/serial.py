"""The meat for errors that are correlated from row to row (Newey and West 1987).

With Bartlett's weights and L lags, it is Σ S Sᵀ / (L + 1) over the sums S of every L + 1
consecutive scores, with zeros beyond both ends. A sum of squares keeps the accuracy of the other
sandwiches. Each block keeps its first and last L scores, for the sums that cross its borders.
Dropped rows close up, so their neighbours count as consecutive.

Where rows are labelled by their times, the same is done with the sum of each time's scores
(Driscoll and Kraay 1998).
"""

import math
from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import Array, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.factorisations import square_factor
from eigenfit._engine.linalg.matrices import above, count, take_sorted, with_zero_rows
from eigenfit._engine.linalg.products import cross


def lags_for(given: int | None, rows: np.ndarray) -> np.ndarray:
    """For problems of these lengths. The default is Newey and West's (1994), as in statsmodels."""
    default = np.clip(4 * (rows / 100) ** (2 / 9), 0, np.maximum(rows - 1, 0)).astype(np.int32)
    return default if given is None else np.full(np.shape(rows), given, np.int32)


class Stretch(NamedTuple):
    """Of consecutive scores, each (..., m, rows, width)."""

    head: Array
    tail: Array
    """Its first and last L scores. If it has fewer, zeros follow the head and lead the tail."""
    length: Array
    """At most L."""
    gram: Array | None
    factor: Array | None
    """Of the sums that lie within it: their Gram matrix, or else its triangular factor."""


def _moving_sums(rows: Array, width: int) -> Array:
    """By doubling, since differences of running sums would spread a loud row's rounding."""
    windows = rows.shape[-2] - width + 1
    sums = []
    start = 0
    span = 1
    while span <= width:
        if width & span:
            sums.append(rows[..., start : start + windows, :])
            start += span
        if 2 * span <= width:
            rows = rows[..., :-span, :] + rows[..., span:, :]
        span *= 2
    return sum(sums[1:], sums[0])


def _from(rows: Array, start: Array, length: int) -> Array:
    index = backend_of(rows).arange(length)[:, None]
    return take_sorted(rows, backend_of(rows).cast(start, index.dtype) + index, -2)


def serial_sums(scores: Array, is_present: Array, lags: int) -> Array:
    """From each time's scores, (..., m, T, width), to the rows S / √(L + 1) whose squares add up.

    Times that have no rows close up.
    """
    if not lags:
        return scores
    xp = namespace(scores)
    order = xp.argsort(xp.astype(~is_present, xp.int8), axis=-2)[..., None, :, :]
    zeros = with_zero_rows(scores[..., :0, :], lags)
    padded = above(zeros, take_sorted(scores, order, -2), zeros)
    return _moving_sums(padded, lags + 1) / math.sqrt(lags + 1)


def stretch_of(scores: Array, weights: Array | None, lags: int, factored: bool) -> Stretch:
    backend = backend_of(scores)
    rows = scores.shape[-2]
    xp = backend.xp
    length = backend.full((*scores.shape[:-3], 1, 1, 1), rows)
    if weights is not None:
        dropped = (weights == 0)[..., None, :, :]
        scores = take_sorted(scores, xp.argsort(xp.astype(dropped, xp.int8), axis=-2), -2)
        length = count(~dropped)
    padded = with_zero_rows(scores, rows + lags)
    sums = _moving_sums(padded, lags + 1)
    sums = xp.where(backend.arange(rows)[:, None] + lags < length, sums, 0.0)
    head = padded[..., :lags, :]
    tail = _from(above(xp.zeros_like(head), scores), length, lags)
    totals = (None, square_factor(sums)) if factored else (cross(sums, sums), None)
    return Stretch(head, tail, xp.where(length < lags, length, lags), *totals)


def join_stretches(a: Stretch, b: Stretch) -> Stretch:
    backend = backend_of(a.head)
    lags = a.head.shape[-2]
    xp = backend.xp
    start = backend.arange(lags)[:, None]
    zeros = backend.xp.zeros_like(a.head)
    sums = _moving_sums(above(a.tail, b.head), lags + 1)
    sums = xp.where((start >= lags - a.length) & (start < b.length), sums, 0.0)
    length = a.length + b.length
    return Stretch(
        gram=tree_map(lambda left, right: left + right + cross(sums, sums), a.gram, b.gram),
        factor=tree_map(lambda *both: square_factor(above(*both, sums)), a.factor, b.factor),
        head=a.head + _from(above(zeros, b.head), lags - a.length, lags),
        tail=b.tail + _from(above(a.tail, zeros), b.length, lags),
        length=xp.where(length < lags, length, lags),
    )


@compiled
def serial_meat(whole: Stretch) -> Array:
    """The meat of all the rows, or its factor if that is what the stretch holds."""
    xp = namespace(whole.head)
    lags = whole.head.shape[-2]
    beyond = tree_map(xp.zeros_like, whole)._replace(length=xp.full_like(whole.length, lags))
    gram, factor = join_stretches(join_stretches(beyond, whole), beyond)[-2:]
    if gram is not None:
        return gram / (lags + 1)
    assert factor is not None
    return factor / math.sqrt(lags + 1)
