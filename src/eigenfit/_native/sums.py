"""The sums of `_primitives/sums.py`."""

from functools import lru_cache
from typing import Any

import numpy as np

from .._backend import Native
from .._primitives.blocks import Standardisation
from .._primitives.sums import Sums, centred_sums
from .launch import Job, added, as_panels, column_panels, cuts
from .rows import dtype_of, job_for, rows_of, shifted_rows_of

# A panel of products, and the rows that make it, fit a second-level cache. Its width is a
# multiple of every variant's patch.
PANEL, PATCH = 240, 24
# Sums of single columns go in wider panels, which are longer stretches of memory.
WIDE_PANEL = 512
# Beyond this many columns, BLAS's float32 products outrun a pass in float64.
MAX_FLOAT32_GRAM = 128
# With up to this many responses, their products with each other cost less than another pass.
FEW_RESPONSES = 16
# The shift is the mean of one row in 16, within these limits.
SAMPLE_STRIDE, MIN_SAMPLE, MAX_SAMPLE = 16, 16, 128
# Taking out a shift's error of two deviations costs two bits. A worse one is replaced by the mean
# that it gave, which gains all of a float's digits each time.
MAX_SQUARED_ERROR, MAX_SHIFTS = 4, 4


@lru_cache(maxsize=64)
def _triangle_panels(columns: int) -> np.ndarray:
    """Those on the diagonal are half the work, so they come last to even out the threads."""
    pieces = cuts(0, columns, PANEL, PATCH)
    below = [left + right for i, left in enumerate(pieces) for right in pieces[:i]]
    return as_panels(below + [piece + piece for piece in pieces])


def _gram(job: Job, columns: int, tally: bool = False) -> tuple[Native, Native]:
    panels, shape = _triangle_panels(columns), (columns, columns)
    parts, counts = job.sums_of_parts("cross", panels, columns / 2, shape, tally=tally)
    return added(parts), counts


def _sampled_shift(job: Job, columns: int) -> Native:
    rows = job.arrays["x"].shape[-2]
    stride = max(rows // min(max(rows // SAMPLE_STRIDE, MIN_SAMPLE), MAX_SAMPLE), 1)
    every = (..., slice(stride // 2, None, stride), slice(None))
    sample = job.given(**{name: a[every] for name, a in job.arrays.items() if a is not None})
    out = np.zeros((*job.batch, 1, columns + 1))
    return sample.fill("centres", column_panels(columns + 1, PANEL), 0, out)[..., :-1]


def _sums_about(job: Job, p: int, gram: bool, jointly: bool, missing: Native) -> Sums:
    """The first p columns are those of x."""
    shift, rows = job.arrays["shift"], job.arrays["x"].shape[-2]
    q, weighted = shift.shape[-1], job.drop_missing or job.arrays["weights"] is not None
    if jointly:
        products, counts = _gram(job, q + 1, weighted)
        sums, squares = products[..., q:, :], products.diagonal(0, -2, -1)[..., None, :]
        xx, yx = products[..., :p, :p], products[..., p:q, :p]
    else:
        panels = column_panels(q + 1, WIDE_PANEL)
        parts, counts = job.sums_of_parts("column_sums", panels, 2, (2, q + 1), tally=weighted)
        both = added(parts)
        sums, squares, xx = both[..., :1, :], both[..., 1:, :], _gram(job, p)[0] if gram else None
        if q > p:
            pairs = [y + x for y in cuts(p, q - p, PANEL, PATCH) for x in cuts(0, p, PANEL, PATCH)]
            yx = job.total("cross", as_panels(pairs), p * (q - p) / q, (q - p, p))

    tally: Native = np.zeros((*job.batch, 1, 3), np.int64)
    log_weight: Native = np.zeros((*job.batch, 1, 1))
    tally[..., :2] = rows
    if weighted:
        counts = added(counts)
        tally[..., 1:], log_weight = counts[..., :2], counts[..., 2:]
    if missing is not None:
        tally[..., 2] = missing.sum(axis=-2)
    about_shift = (sums[..., :q], squares[..., :q], xx, yx if q > p else None)
    return centred_sums(tally, sums[..., q:], log_weight, shift, *about_shift)


def shifted_sums(block: Any, units: Native, gram: bool) -> Any:
    if units is not None or (job := rows_of(block, with_y=True)) is None:
        return NotImplemented
    q = block.x.shape[-1] + (0 if block.y is None else block.y.shape[-1])
    p = q if block.reading is not None and block.reading.join_y else block.x.shape[-1]
    jointly = gram and q - p <= FEW_RESPONSES
    if job.drop_missing and (q >= PANEL or not (jointly or (q == p and not gram))):
        # Only a kernel that sees whole rows can tell which to drop.
        return NotImplemented
    if gram and p > MAX_FLOAT32_GRAM and dtype_of(block) == np.float32:
        return NotImplemented

    shift = _sampled_shift(job, q)
    for _ in range(MAX_SHIFTS):
        sums: Any = _sums_about(job.given(shift=shift), p, gram, jointly, block.missing)
        error = sums.mean.low
        far = error * error * sums.weight > MAX_SQUARED_ERROR * abs(sums.squares)
        if not far.any():
            break
        shift = np.where(far, shift + error, shift)
    return sums


def gram_matrix(block: Any, how: Standardisation) -> Any:
    job, p = shifted_rows_of(block, how), block.x.shape[-1]
    if job is None or (p > MAX_FLOAT32_GRAM and dtype_of(block) == np.float32):
        return NotImplemented
    gram = _gram(job, p)[0]
    return gram if how.multiplier is None else gram * how.multiplier * how.multiplier.mT


def sums_by_label(values: Native, codes: Native, labels: int, factors: Native = None) -> Any:
    if (job := job_for(codes, x=values, weights=factors)) is None:
        return NotImplemented
    job, width = job.given(indices=np.asarray(codes, np.int32)), values.shape[-1]
    return job.total("sums_by_label", column_panels(width, PANEL), 8, (labels, width), pad=True)
