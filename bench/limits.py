"""What the host's processor can do at best, measured with NumPy's BLAS."""

import timeit
from functools import cache

import numpy as np

ORDER = 2000
VALUES = 50_000_000


def _fastest(function):
    return min(timeit.repeat(function, number=1, repeat=5))


@cache
def bytes_per_second():
    values = np.ones(VALUES)
    return values.nbytes / _fastest(lambda: values @ values)


@cache
def flops_per_second(dtype):
    a, b = np.ones((2, ORDER, ORDER), dtype)
    return 2 * ORDER**3 / _fastest(lambda: a @ b)


def limit(x, flops):
    """Seconds for one read of x or for these operations, whichever is longer, and which."""
    return max(
        (x.nbytes / bytes_per_second(), "one read"),
        (flops / flops_per_second(x.dtype), "arithmetic at peak"),
    )
