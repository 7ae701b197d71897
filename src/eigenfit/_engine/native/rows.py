"""A block as the kernels read it: in place, or not at all."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import Native
from eigenfit._engine.primitives.blocks import Standardisation

from .launch import Job

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def is_readable(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype in FLOATS and array.flags.aligned


def job_for(*others: Native, drop_missing: bool = False, **arrays: Native) -> Job | None:
    """The batch is that of the `arrays` and the `others` together."""
    present = [array for array in arrays.values() if array is not None]
    if not all(map(is_readable, present)) or arrays["x"].shape[-1] == 0:
        return None
    batches = {array.shape[:-2] for array in (*present, *others) if array is not None}
    batch = np.broadcast_shapes(*batches) if len(batches) > 1 else batches.pop()
    return Job(batch, arrays, drop_missing)


def rows_of(block: Any, *others: Native, with_y: bool = False) -> Job | None:
    """The block's x and weights, and its y if wanted. `others` may add batch axes."""
    x, y, weights, codes, scaling, reading, _ = block
    if reading is None:
        return job_for(*others, x=x, y=y if with_y else None, weights=weights)
    if reading.steps:
        return None
    if scaling is not None:
        shift, low, scale = scaling.how
        job = job_for(*others, x=x, row_shift=shift, row_low=low, row_scale=scale)
        return job if scaling.units is None else None
    # A NaN in y or a missing label drops its row too.
    needs_y = reading.drop_missing or reading.join_y
    if needs_y and not with_y:
        return None
    if reading.drop_missing and codes is not None and codes.min(initial=0) < 0:
        return None
    y = y if with_y else None
    return job_for(*others, x=x, y=y, weights=weights, drop_missing=reading.drop_missing)


def shifted_rows_of(block: Any, how: Standardisation, *others: Native) -> Job | None:
    """The same for x less `how`'s shift. Its multiplier is left for the caller to apply."""
    job = rows_of(block, *how, *others)
    return job and job.given(shift=how.shift, low=how.low)


def labels_of(codes: Native) -> Native:
    is_native = codes.dtype in (np.int32, np.int64) and codes.flags.aligned
    return codes if is_native else codes.astype(np.int64)
