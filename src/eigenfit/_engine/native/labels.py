"""The primitives of `_engine/primitives/labels.py`."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import Native, merge_in_order
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.primitives.sums import Sums, merge_sums

from .launch import PAD, READ_WORK, Job, column_panels, job_for, labels_of, padded, rows_of
from .sums import PANEL

# What adding a value to a place that its label picks costs, in multiply-adds.
SCATTER_WORK = 8
# The groups' sums may take this many times their usual room, or they would keep to one thread.
GROUP_ROOM = 16


def sums_by_label(values: Native, codes: Native, labels: int) -> Any:
    if (job := job_for(codes, x=values)) is None:
        return NotImplemented
    job = job.given(indices=labels_of(codes))
    width = values.shape[-1]
    panels = column_panels(width, PANEL)
    return job.total("sums_by_label", panels, SCATTER_WORK, (labels, width), pad=True)


def _labelled(block: Any) -> tuple[Job | None, int]:
    """The job for a block's rows and labels, and the number of columns in [x, y]."""
    job = rows_of(block, with_y=True)
    width = block.x.shape[-1] + (0 if block.y is None else block.y.shape[-1])
    return job and job.given(indices=labels_of(block.codes)), width


def _padded_width(width: int) -> int:
    return -(-width // PAD) * PAD


def level_sums(block: Any, levels: int) -> Any:
    job, width = _labelled(block)
    if job is None or job.drop_missing:
        return NotImplemented
    half = _padded_width(width)
    work = SCATTER_WORK * block.codes.shape[-1]
    sums = job.total("level_sums", column_panels(width, PANEL), work, (levels, 2 * half), pad=True)
    return sums[:, :width] + sums[:, half : half + width]


def less_levels(whole: Any, table: Native, may_overwrite: bool) -> Any:
    job, width = _labelled(whole)
    if job is None or table.dtype != np.float64:
        return NotImplemented
    x = whole.x
    in_place = may_overwrite and whole.y is None and x.flags.carray and x.dtype == np.float64
    rest = x if in_place else np.empty((len(x), width))
    job = job.given(operand=padded(table), scores=rest)
    work = SCATTER_WORK * whole.codes.shape[-1]
    return rest, job.total("less_levels", column_panels(width, PANEL), work, (1, width), pad=True)


def _as_sums(part: Native, p: int, q: int) -> Sums:
    """From the kernel's rows for each group. The groups become the fast axis, as NumPy likes."""
    rest: Native = np.asfortranarray(part[:, 1:, :q])
    weight, kept, dropped, logarithm, product = (part[:, :1, j : j + 1].copy() for j in range(5))
    tally: Native = np.concatenate([kept + dropped, kept, dropped], axis=-1).astype(np.int64)
    log_weight = logarithm + np.log(np.where(kept > 0, product, 1.0))
    mean = DoubleWord(rest[:, :1], rest[:, 1:2])
    products = rest[:, 2:]
    squares = products.diagonal(0, -2, -1)[:, None, :].copy("F")
    return Sums(tally, weight, log_weight, mean, squares, products[:, :p, :p], products[:, :p, p:])


def group_sums(block: Any, groups: int) -> Any:
    job, q = _labelled(block)
    if job is None:
        return NotImplemented
    x = block.x
    shape = (groups * (q + 3), _padded_width(q))
    size = (float(x.shape[0] * q * (SCATTER_WORK * q + READ_WORK)), GROUP_ROOM * x.nbytes)
    parts = job.sums_of_parts("group_sums", column_panels(q + 1), 0, shape, pad=True, size=size)[0]
    by_group = (_as_sums(part.reshape(groups, q + 3, -1), x.shape[-1], q) for part in parts)
    sums: Any = merge_in_order(merge_sums, by_group)
    if block.missing is not None:
        lost = block.codes[block.missing & (block.codes >= 0)]
        sums.tally[:, 0, 2] = np.bincount(lost, minlength=groups)
    return sums
