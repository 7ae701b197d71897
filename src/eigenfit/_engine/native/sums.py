"""The sums of `_engine/primitives/sums.py`."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from eigenfit._engine.backend import Native, leaves, merge_in_order, spans, take_rows
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.primitives.blocks import Block, Projection, Reading, Standardisation
from eigenfit._engine.primitives.sums import (
    MAX_FREE_GRAM,
    MAX_SHIFTS,
    Sums,
    centred_sums,
    far_from_shift,
    gram_rows,
    merge_sums,
)
from eigenfit._engine.primitives.sums import shifted_sums as any_shifted_sums

from .launch import WIDE_PANEL, Job, added, as_panels, column_panels, cuts, rows_of, shifted_rows_of
from .projection import projected

# A panel of products, and the rows that make it, fit a second-level cache. Its width is a
# multiple of every variant's patch.
PANEL = 240
PANEL_UNIT = 48
# With this many columns for each row, writing a Gram matrix is its cost, and BLAS does that faster.
WRITING_BOUND = 8
# With up to this many responses, their products with each other cost less than another pass.
FEW_RESPONSES = 16
# A member with up to this many values finds its shift in the same task as its sums.
SMALL_MEMBER = 2**14
# With this many members for each column, the batch becomes the fast axis of the sums. NumPy keeps
# that layout through the solver, where its loops would otherwise be a few values long.
MANY_MEMBERS = 64
# Projected rows are made this many values at a time, which pays for starting the kernels' threads.
PROJECTED_VALUES = 2**20
# A matrix to project by stays in the cache up to this many values. Beyond that, BLAS is better.
CACHED_MATRIX_VALUES = 2**18


@lru_cache(maxsize=64)
def _triangle_panels(columns: int) -> np.ndarray:
    """Those on the diagonal are half the work, so they come last to even out the threads."""
    pieces = cuts(0, columns, PANEL, PANEL_UNIT)
    below = [left + right for i, left in enumerate(pieces) for right in pieces[:i]]
    return as_panels(below + [piece + piece for piece in pieces])


def _gram(
    job: Job, columns: int, tally: bool = False, kernel: str = "cross"
) -> tuple[Native, Native]:
    panels = _triangle_panels(columns)
    shape = (columns, columns)
    parts, counts = job.sums_of_parts(kernel, panels, columns / 2, shape, tally=tally)
    return added(parts), counts


def _in_type_of(block: Any, job: Job, order: int) -> Job:
    """A Gram matrix is summed in float32 only if that was asked for and saves time."""
    in_floats = order > MAX_FREE_GRAM and block.dtype == np.float32
    return job._replace(in_floats=True) if in_floats else job


def _sums_about(job: Job, p: int, gram: bool, jointly: bool, missing: Native, sample: bool) -> Sums:
    """About the job's shift, which is first found if `sample`. x is the first p columns."""
    shift = job.arrays["shift"][..., :-1]
    rows = job.arrays["x"].shape[-2]
    q = shift.shape[-1]
    weighted = job.drop_missing or job.arrays["weights"] is not None
    together = sample and jointly and rows * q <= SMALL_MEMBER and q < PANEL // 2
    if sample and not together:
        job.once("centres", column_panels(q + 1, PANEL))
    if jointly:
        products, counts = _gram(job, q + 1, weighted, "centred_cross" if together else "cross")
        if math.prod(job.batch) > MANY_MEMBERS * q:
            products = np.asfortranarray(products)
            shift = np.asfortranarray(shift)
        sums = products[..., q:, :]
        squares = products.diagonal(0, -2, -1)[..., None, :]
        xx = products[..., :p, :p]
        yx = products[..., p:q, :p]
    else:
        panels = column_panels(q + 1, WIDE_PANEL)
        parts, counts = job.sums_of_parts("column_sums", panels, 2, (2, q + 1), tally=weighted)
        both = added(parts)
        sums = both[..., :1, :]
        squares = both[..., 1:, :]
        xx = _gram(job, p)[0] if gram else None
        if q > p:
            pairs = [
                y + x
                for y in cuts(p, q - p, PANEL, PANEL_UNIT)
                for x in cuts(0, p, PANEL, PANEL_UNIT)
            ]
            yx = job.total("cross", as_panels(pairs), p * (q - p) / q, (q - p, p))

    tally: Native = np.zeros((*job.batch, 1, 3), np.int64)
    log_weight: Native = np.zeros((*job.batch, 1, 1))
    tally[..., :2] = rows
    if weighted:
        counts = added(counts)
        tally[..., 1:] = counts[..., :2]
        log_weight = counts[..., 2:]
    if missing is not None:
        tally[..., 2] = missing.sum(axis=-2)
    return centred_sums(
        tally=tally,
        weight=sums[..., q:],
        log_weight=log_weight,
        shift=shift,
        sums=sums[..., :q],
        squares=squares[..., :q],
        xx=xx,
        yx=yx if q > p else None,
    )


def _projected_sums(block: Any, gram: bool) -> Any:
    """For rows that are read through one projection. Both kernels run on each slab in turn."""
    reading = block.reading
    projection, *others = reading.steps
    if others or block.row_scaling or not isinstance(projection, Projection):
        return NotImplemented
    p, k = projection.matrix.shape[-2:]
    if not 0 < p * k <= CACHED_MATRIX_VALUES or reading.dtype != np.float64:
        return NotImplemented
    raw = block._replace(reading=None)
    if not raw.x.size or (job := rows_of(raw, *leaves(projection), with_y=True)) is None:
        return NotImplemented

    def of_slab(span: tuple[int, int]) -> Any:
        slab = take_rows(raw, *span)
        if reading.join_y and slab.y is not None:
            slab = slab._replace(x=beside(slab.x, slab.y), y=None)
        images = projected(Block(slab.x, reading=Reading(reading.dtype)), projection)
        rest = reading._replace(join_y=False, steps=())
        return any_shifted_sums(slab._replace(x=images, reading=rest), gram)

    width = math.prod(job.batch) * (p + k if reading.join_y else k)
    rows = max(PROJECTED_VALUES // width, gram_rows(k) if gram else 1)
    return merge_in_order(merge_sums, map(of_slab, spans(raw.x.shape[-2], rows)))


def shifted_sums(block: Any, gram: bool) -> Any:
    if block.reading and block.reading.steps:
        return _projected_sums(block, gram)
    if (job := rows_of(block, with_y=True)) is None:
        return NotImplemented
    q = block.x.shape[-1] + (0 if block.y is None else block.y.shape[-1])
    p = q if block.reading is not None and block.reading.join_y else block.x.shape[-1]
    jointly = gram and q - p <= FEW_RESPONSES
    if job.drop_missing and (q >= PANEL or not (jointly or (q == p and not gram))):
        # Only a kernel that sees whole rows can tell which to drop.
        return NotImplemented
    if gram and p > max(PANEL, WRITING_BOUND * block.x.shape[-2]):
        return NotImplemented

    job = _in_type_of(block, job, gram * p).given(shift=np.zeros((*job.batch, 1, q + 1)))
    for attempt in range(MAX_SHIFTS):
        sums: Any = _sums_about(job, p, gram, jointly, block.missing, attempt == 0)
        far: Native = far_from_shift(sums)
        if attempt == MAX_SHIFTS - 1 or not far.any():
            break
        job.arrays["shift"][..., :q][far] += sums.mean.low[far]
    return sums


def gram_matrix(block: Any, how: Standardisation) -> Any:
    if (job := shifted_rows_of(block, how)) is None:
        return NotImplemented
    p = block.x.shape[-1]
    gram = _gram(_in_type_of(block, job, p), p)[0]
    return gram if how.multiplier is None else gram * how.multiplier * how.multiplier.mT
