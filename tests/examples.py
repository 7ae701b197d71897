"""Small data sets and plain NumPy references. Tests share shapes, so JAX compiles each once."""

import numpy as np

N, P = 200, 4
B = np.tile([[2.0, 0], [-2, 0], [0, 1], [0, -1]], (25, 1))
B_VARIANCES = np.array([200 / 99, 50 / 99])


def regression(rng, n=N, p=P, batch=()):
    x = rng.standard_normal((*batch, n, p)) * np.arange(1, p + 1) + 3
    noise = rng.standard_normal((*batch, n)) * (1 + abs(x[..., 0]) / 4)
    return x, x @ np.linspace(-1, 2, p) + 5 + noise


def factors(rng, n, p, rank=8, noise=0.1):
    loadings = rng.standard_normal((rank, p)) / np.arange(1, rank + 1)[:, None]
    return rng.standard_normal((n, rank)) @ loadings + noise * rng.standard_normal((n, p)) + 3


def signed(components):
    first = np.abs(components).argmax(axis=-1)[..., None]
    return components * np.sign(np.take_along_axis(components, first, axis=-1))


def svd_pca(x, k=None, *, center=True, scale=False, weights=None):
    """Variances and components, from an SVD."""
    weights = np.ones(len(x)) if weights is None else weights
    n, z = np.count_nonzero(weights), np.asarray(x, np.float64)
    for _ in range(2 * center):
        z = z - np.average(z, axis=0, weights=weights)
    z = z * np.sqrt(weights / weights.sum() * n / (n - 1))[:, None]
    _, values, vectors = np.linalg.svd(z / (np.linalg.norm(z, axis=0) if scale else 1), False)
    k = k or min(len(x) - center, x.shape[1])
    return values[:k] ** 2, signed(vectors[:k])


def lstsq(x, y):
    """Minimum-norm slopes, and the intercept."""
    coef = np.linalg.lstsq(x - x.mean(axis=0), y - y.mean(axis=0), rcond=1e-11)[0]
    return coef, y.mean(axis=0) - x.mean(axis=0) @ coef


class CountingArray:
    def __init__(self, values):
        self.values, self.rows_read = values, 0
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, None

    def __getitem__(self, key):
        self.rows_read += len(self.values[key])
        return self.values[key]
