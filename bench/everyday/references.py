"""Right answers, in float64 by textbook methods that share nothing with eigenfit."""

import numpy as np

# Singular values of scaled columns below this share of the first are rounding.
NULL = 1e-13


def centred(x, weights=None):
    rough = x - np.average(x, axis=0, weights=weights)
    return rough - np.average(rough, axis=0, weights=weights)


def _spreads(z):
    spreads = np.linalg.norm(z, axis=0)
    return np.where(spreads > 0, spreads, 1.0)


def slopes(x, y, weights=None, ridge=0.0):
    """Of minimum norm. Independent columns are scaled first, which changes no answer."""
    roots = 1.0 if weights is None else np.sqrt(weights)
    z = (centred(x, weights).T * roots).T
    target = centred(y, weights) * roots
    if ridge or condition(x) > 1 / NULL:
        left, values, right = np.linalg.svd(z, full_matrices=False)
        filters = np.where(values > NULL * values[0], values / (values**2 + ridge + 1e-300), 0)
        return right.T @ (filters * (left.T @ target))
    spreads = _spreads(z)
    return np.linalg.lstsq(z / spreads, target, NULL)[0] / spreads


def condition(x):
    """Of the centred and scaled columns that vary."""
    z = centred(x)
    z = z[:, z.any(axis=0)]
    if len(z) <= z.shape[1]:
        return np.inf
    values = np.linalg.svd(z / _spreads(z), compute_uv=False)
    return values[0] / values[-1] if values[-1] else np.inf


def wide_condition(x):
    """Of the centred rows, less the direction that centring takes away."""
    values = np.linalg.svd(centred(x), compute_uv=False)
    return values[0] / values[-2]


def has_full_rank(x):
    return bool(np.ptp(x, axis=0).all()) and condition(x) < 1e7


def standard_errors(x, y, kind, clusters=None, lags=0, absorbed=0):
    """Of the slopes of a design of full rank."""
    n, p = x.shape
    z = centred(x)
    q, r = np.linalg.qr(z)
    residuals = centred(y) - q @ (q.T @ centred(y))
    inverse = np.linalg.inv(r)
    df = n - p - 1 - absorbed
    if kind == "classical":
        return np.linalg.norm(inverse, axis=1) * np.sqrt(residuals @ residuals / df)
    if kind == "hc3":
        residuals = residuals / (1 - 1 / n - np.sum(q * q, axis=1))
    scores = q @ inverse.T * residuals[:, None]
    if kind == "cluster":
        sums = np.add.reduceat(scores, np.flatnonzero(np.diff(clusters, prepend=-1)))
        return np.linalg.norm(sums, axis=0) * np.sqrt(len(sums) / (len(sums) - 1) * (n - 1) / df)
    variances = np.sum(scores * scores, axis=0)
    for lag in range(1, lags + 1):
        variances += 2 * (1 - lag / (lags + 1)) * np.sum(scores[lag:] * scores[:-lag], axis=0)
    return np.sqrt(variances * (1 if kind == "hc3" else n / df))


def within(values, groups):
    """Less the mean of each run of rows."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return values - (np.add.reduceat(values, starts).T / np.bincount(groups)).T[groups]


def variances(x, scale=False):
    z = centred(x)
    z = z / _spreads(z) * (len(z) - 1) ** 0.5 if scale else z
    return np.linalg.svd(z, compute_uv=False) ** 2 / (len(z) - 1)


def pcr_slopes(x, y, k):
    left, values, right = np.linalg.svd(centred(x), full_matrices=False)
    return right[:k].T @ (left[:, :k].T @ centred(y) / values[:k])


def pls_path(x, y, k):
    """The slopes for 1 to k components, as columns: least squares on a Krylov space."""
    z = centred(x)
    left = centred(y)
    weights = np.zeros((x.shape[1], 0))
    scores = np.zeros((len(x), 0))
    for _ in range(k):
        weights = np.c_[weights, _orthonormal(z.T @ left, weights)]
        scores = np.c_[scores, _orthonormal(z @ weights[:, -1], scores)]
        left = left - scores @ (scores.T @ left)
    directions = weights @ np.linalg.inv(np.triu(scores.T @ (z @ weights)))
    return np.cumsum(directions * (scores.T @ centred(y)), axis=1)


def _orthonormal(vector, basis):
    for _ in range(2):
        vector = vector - basis @ (basis.T @ vector)
    return vector / np.linalg.norm(vector)


def pls_curve(x, y, k, folds):
    errors = []
    for fold in np.unique(folds):
        train = folds != fold
        fitted = (x[~train] - x[train].mean(axis=0)) @ pls_path(x[train], y[train], k)
        errors.append(np.mean((y[~train, None] - y[train].mean() - fitted) ** 2, axis=0))
    return np.mean(errors, axis=0)


# How far an answer is from them


def slope_error(reference, x, y):
    """In norm, with columns of unit spread, as the contract measures it."""
    spreads = x.std(axis=0)
    size = max(np.linalg.norm(reference * spreads), y.std())
    return lambda found: np.linalg.norm((np.ravel(found) - reference) * spreads) / size


def each_error(reference, least=0.0):
    """The worst relative error of the entries above this share of the largest."""
    floor = least * np.max(abs(reference))

    def error(found):
        found = np.ravel(found)[: reference.size]
        wanted = reference.ravel()[: found.size]
        return np.max(np.where(abs(wanted) > floor, abs(found / (wanted + 1e-300) - 1), 0))

    return error


def norm_error(reference):
    return lambda found: np.linalg.norm(np.asarray(found) - reference) / np.linalg.norm(reference)
