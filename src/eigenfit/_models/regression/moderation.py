"""Borrowing strength across many responses: moderated variances, and false discovery rates.

The responses' variances are taken to be drawn from one scaled inverse chi-squared distribution,
whose two parameters are matched to the mean and variance of their logarithms (Smyth 2004). Both
are computed on the host.
"""

import math
from dataclasses import replace

import numpy as np

from eigenfit._engine.backend import Array, backend_of, to_numpy
from eigenfit._engine.linalg.precision import DOUBLE, precision_of

from . import inference
from .solution import Regression

# Newton's method on 1 / trigamma rises to its root, and has all its digits long before this.
MAX_NEWTON_STEPS = 50
# Residuals within this many roundings of y show a constant or exact response, not its noise.
EXACT_ROUNDINGS = 4


def _inverse_trigamma(value: float) -> float:
    from scipy.special import polygamma

    root = 0.5 + 1 / value
    for _ in range(MAX_NEWTON_STEPS):
        trigamma = polygamma(1, root)
        step = trigamma * (1 - trigamma / value) / polygamma(2, root)
        root += step
        if abs(step) < DOUBLE.gram_noise * root:
            break
    return float(root)


def _prior(sigma: np.ndarray, df: np.ndarray) -> tuple[float, float]:
    """Its degrees of freedom and the root of its variance, from the responses that have noise."""
    from scipy.special import digamma, polygamma

    if len(sigma) < 2:
        raise ValueError(
            f"Moderation pools the residuals of many responses, and {len(sigma)} here have any. "
            "Fit more responses at once, or use the fit as it is."
        )
    distinct, which, counts = np.unique(df / 2, return_inverse=True, return_counts=True)
    logs = 2 * np.log(sigma) - (digamma(distinct) - np.log(distinct))[which]
    excess = logs.var(ddof=1) - polygamma(1, distinct) @ counts / len(logs)
    if excess <= 0:
        return np.inf, float(np.exp(logs.mean() / 2))
    half = _inverse_trigamma(excess)
    return 2 * half, float(np.exp((logs.mean() + digamma(half) - np.log(half)) / 2))


def moderated(solution: Regression, across_batch: bool) -> Regression:
    """Across the responses of each member, or across a batch of single responses."""
    if solution.about.cov_type != "classical":
        raise ValueError(
            "Moderation needs classical errors. Fit without cov_type, clusters, lags or ridge."
        )
    solution = inference.unmoderated(solution)
    backend = solution._backend
    fit = solution.fit
    y_size = backend.xp.hypot(fit.y_rms, fit.y_mean.high)
    has_noise = fit.residual_rms > EXACT_ROUNDINGS * precision_of(y_size).eps * y_size
    arrays = (inference.sigma(solution), inference.freedom(solution).residual, has_noise)

    batch = tuple(fit.ok.shape)
    families = 1 if across_batch else math.prod(batch)
    by_family = (a.reshape(families, -1) for a in np.broadcast_arrays(*map(to_numpy, arrays)))
    priors = np.full((families, 3), np.nan)
    for i, (sigma, df, noisy) in enumerate(zip(*by_family, strict=True)):
        if (used := noisy & (df > 0)).any() or families == 1:
            priors[i] = *_prior(sigma[used].astype(float), df[used].astype(float)), df[used].sum()
    priors = np.broadcast_to(priors, (math.prod(batch), 3)).reshape(*batch, 3)
    prior = backend.from_numpy(priors, fit.coef.dtype)
    prior = backend.refusing_gradient(prior, fit.residual_rms, "moderated variances")
    return replace(solution, prior=prior)


def has_family(pvalues: Array, is_grouped: bool) -> bool:
    """Whether there are tests to adjust for: of several responses, which come last, or groups."""
    return is_grouped or pvalues.shape[-1] > 1


def adjusted_in_family(pvalues: Array, is_grouped: bool) -> Array:
    """Across the responses, or if there is only one, across the groups along the first axis."""
    if not has_family(pvalues, is_grouped):
        raise ValueError(
            "There is nothing to adjust for: p-values are adjusted across responses or across the "
            "groups of by, and this fit has neither. Use pvalue, or to adjust across its terms, "
            "pass that to scipy.stats.false_discovery_control."
        )
    return adjusted(pvalues, -1 if pvalues.shape[-1] > 1 else 0)


def adjusted(pvalues: Array, axis: int) -> Array:
    """Benjamini and Hochberg's (1995), along an axis. NaN is no test, and is not counted."""
    p = np.moveaxis(to_numpy(pvalues), axis, -1)
    order = np.argsort(p, axis=-1)
    tests = np.count_nonzero(~np.isnan(p), axis=-1, keepdims=True)
    scaled = np.take_along_axis(p, order, -1) * tests / np.arange(1, p.shape[-1] + 1)
    rates = np.empty_like(p)
    np.put_along_axis(rates, order, np.fmin.accumulate(scaled[..., ::-1], axis=-1)[..., ::-1], -1)
    backend = backend_of(pvalues)
    found = backend.from_numpy(np.moveaxis(rates, -1, axis), pvalues.dtype)
    return backend.refusing_gradient(found, pvalues, "p-values")
