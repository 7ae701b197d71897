"""Tail probabilities and quantiles. They are computed on the host, in float64, on request."""

from typing import Any

import numpy as np

from .._backend import Array, backend_of, to_numpy
from .._result import unwrapped


def _on_host(function: str, like: Array, *arguments: Any) -> Array:
    import scipy.special

    floats = (np.asarray(to_numpy(argument), dtype=np.float64) for argument in arguments)
    values = np.asarray(getattr(scipy.special, function)(*floats))
    return unwrapped(backend_of(like).from_numpy(values, like.dtype))


def f_tail(value: Array, df_model: Array | int, df_error: Array) -> Array:
    return _on_host("fdtrc", value, df_model, df_error, value)


def two_sided_t_tail(t: Array, df: Array) -> Array:
    return 2 * _on_host("stdtr", t, df, -abs(t))


def t_multiplier(level: float, df: Array) -> Array:
    """Half the width of an interval, in standard errors."""
    return -_on_host("stdtrit", df, df, (1 - level) / 2)
