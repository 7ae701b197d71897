"""Tukey's adjustment: the tail of the studentised range of several means.

SciPy's integrates each value on its own and subtracts it from one, which takes minutes for a table
of genes and leaves small p-values no digits. Here one trapezoid rule serves all the values.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from eigenfit._engine.backend import spans

# The range of normal values has a tail below the least float beyond this.
WIDEST_RANGE = 56.0
# These grids give eight digits, from 2 to 1000 means on any degrees of freedom.
RANGES = np.linspace(0, WIDEST_RANGE, 2801)
MAXIMA = np.linspace(-9, 9, 241)
SCALES = np.linspace(-4.5, 3.5, 321)
# Values that are integrated at once, so that their nodes stay in the cache.
AT_ONCE = 256


@lru_cache(maxsize=16)
def _log_range_tail(means: int) -> Any:
    """The logarithm of the chance that so many standard normal values span more than w."""
    from scipy.interpolate import CubicSpline
    from scipy.special import log_ndtr, logsumexp

    # The largest value is z, and not all the others lie within w of it.
    w = RANGES[:, None]
    z = w / 2 + MAXIMA
    below = log_ndtr(z)
    share = np.exp(np.maximum(log_ndtr(z - w) - below, math.log(np.finfo(float).tiny)))
    with np.errstate(divide="ignore"):
        outside = np.log(-np.expm1((means - 1) * np.log1p(-share)))
    logs = logsumexp(outside + (means - 1) * below - z * z / 2, axis=1)
    return CubicSpline(RANGES, logs - logs[0])


def _tail(t: np.ndarray, means: int, df: np.ndarray) -> np.ndarray:
    """For columns. It averages that chance over u, the logarithm of the estimated deviation."""
    from scipy.special import gammaln

    half = df / 2
    width = 1 / np.sqrt(2 * df)
    u = -np.log(np.hypot(1, t / np.sqrt(df))) + width * np.sinh(SCALES)
    constant = math.log(2) + half * np.log(half) - half - gammaln(half)
    density = constant + df * (u - np.expm1(2 * u) / 2)
    ranges = np.minimum(math.sqrt(2) * t * np.exp(u), WIDEST_RANGE)
    heights = np.exp(density + _log_range_tail(means)(ranges))
    return np.asarray(heights @ np.cosh(SCALES) * width[:, 0] * (SCALES[1] - SCALES[0]))


def tukey_pvalues(tvalues: Any, means: int, df: Any) -> np.ndarray:
    """For the t statistics of differences among so many means."""
    t, df = np.broadcast_arrays(abs(np.asarray(tvalues, float)), np.asarray(df, float))
    pvalues = np.where(np.isinf(t) & (df > 0), 0.0, np.nan)
    places = np.flatnonzero(np.isfinite(t) & (df > 0))
    for start, stop in spans(len(places), AT_ONCE):
        own = places[start:stop]
        pvalues.flat[own] = _tail(t.flat[own][:, None], means, df.flat[own][:, None])
    return np.asarray(np.minimum(pvalues, 1))


def tukey_multipliers(level: float, means: int, df: np.ndarray) -> np.ndarray:
    """Half the width, in standard errors, of intervals that cover all the differences together."""
    from scipy.optimize import brentq
    from scipy.special import stdtrit

    def multiplier(df: float) -> float:
        if not df > 0:
            return math.nan
        # It lies between those for half a pair and, by Bonferroni's rule, for over twice them all.
        least, most = np.maximum(-stdtrit(df, (1 - level) / np.array([1, 2 * means**2])), 0)
        column = np.full((1, 1), df)
        return float(
            brentq(lambda t: _tail(np.full((1, 1), t), means, column)[0] - 1 + level, least, most)
        )

    distinct, which = np.unique(df, return_inverse=True)
    return np.array([*map(multiplier, distinct)])[which].reshape(df.shape)
