"""CuPy's Array API namespace, with reductions that occupy the whole device.

CuPy gives each few outputs of a reduction one block of threads, however long the axis. The sums of
a tall matrix's columns would run on two or three multiprocessors out of a hundred.
"""

from collections.abc import Callable
from typing import Any

import cupy
from array_api_compat import cupy as standard
from array_api_compat.cupy import *  # noqa: F403
from array_api_compat.cupy import __array_namespace_info__, linalg  # noqa: F401

# An axis at least this long is first reduced in runs of this many values...
LONG_AXIS = 4096
RUN = 256
# ...unless there are enough outputs to fill a device anyway.
MANY_OUTPUTS = 2**14


def in_runs(reduce: Callable[..., Any], then: Callable[..., Any] | None = None) -> Any:
    """`then` reduces the results of the runs, if it is not the same."""

    def run(array: Any, /, *, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        length = array.shape[axis] if isinstance(axis, int) else 0
        if length < LONG_AXIS or array.size >= MANY_OUTPUTS * length:
            return reduce(array, axis=axis, keepdims=keepdims, **options)
        rows = cupy.moveaxis(array, axis, 0)
        whole = (length - 1) // RUN * RUN
        runs = reduce(rows[:whole].reshape(whole // RUN, RUN, *rows.shape[1:]), axis=1, **options)
        last = reduce(rows[whole:], axis=0, keepdims=True, **options)
        result = (then or run)(cupy.concatenate([runs, last]), axis=0, **options)
        return cupy.expand_dims(result, axis) if keepdims else result

    return run


sum = in_runs(standard.sum)
max = in_runs(standard.max)
min = in_runs(standard.min)
any = in_runs(standard.any)
all = in_runs(standard.all)


def mean(array: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    if not isinstance(axis, int) or array.shape[axis] < LONG_AXIS:
        return standard.mean(array, axis=axis, keepdims=keepdims)
    return sum(array, axis=axis, keepdims=keepdims) / array.shape[axis]
