"""The number of components with the most Bayesian evidence, by Laplace's method (Minka 2000)."""

import numpy as np

from eigenfit._engine.linalg.precision import DOUBLE


@np.errstate(all="ignore")
def most_evident(variances: np.ndarray, n: int) -> int:
    """From all p `variances` of n samples, in descending order. It is under p."""
    from scipy.special import gammaln

    p = len(variances)
    rank = int(np.count_nonzero(variances))
    if rank == 0 or p == 1:
        return 0
    values = variances.astype(np.float64) / variances[0]
    k = np.arange(1, p)
    earlier = np.triu(np.ones((p, p), bool), 1)
    noise = np.maximum(np.cumsum(values[::-1])[-2::-1] / (p - k), DOUBLE.null_share)
    angles = p * k - k * (k + 1) / 2
    halves = (p - k + 1) / 2

    def sums(gaps: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
        return np.asarray(np.log(np.where(mask, gaps, 1.0)).sum(axis=axis))

    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    likelihood = -n / 2 * (np.cumsum(np.log(values))[:-1] + (p - k) * np.log(noise))
    # The log determinant of the Hessian has a term for each pair with at least one kept variance.
    curvature = np.cumsum(sums(values[:, None] - values, earlier, 1))[:-1]
    curvature += np.cumsum(sums(1 / values - 1 / values[:, None], earlier, 0))[:-1]
    curvature += (p - k) * sums(1 / noise - 1 / values[:, None], earlier[:, 1:], 0)
    evidence = prior + likelihood + (angles + k) / 2 * np.log(2 * np.pi / n) - curvature / 2
    return 1 + int(np.argmax(np.nan_to_num(evidence[:rank], nan=-np.inf)))
