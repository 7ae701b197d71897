"""Tail probabilities and quantiles. They are computed on the host, in float64, on request.

Probabilities come in the widest float, since float32 cannot hold one below 1e-38.
"""

from typing import Any

import numpy as np

from .._backend import Array, DType, backend_of, to_numpy
from .._result import unwrapped


def _on_host(function: str, like: Array, dtype: DType, *arguments: Any) -> Array:
    import scipy.special

    floats = (np.asarray(to_numpy(argument), dtype=np.float64) for argument in arguments)
    values = np.asarray(getattr(scipy.special, function)(*floats))
    return unwrapped(backend_of(like).from_numpy(values, dtype))


def f_tail(value: Array, df_model: Array | int, df_error: Array) -> Array:
    return _on_host("fdtrc", value, backend_of(value).wide, df_model, df_error, value)


def two_sided_t_tail(t: Array, df: Array) -> Array:
    return 2 * _on_host("stdtr", t, backend_of(t).wide, df, -abs(t))


def t_multiplier(level: float, df: Array) -> Array:
    """Half the width of an interval, in standard errors."""
    return -_on_host("stdtrit", df, df.dtype, df, (1 - level) / 2)
