"""The benchmarks' data, and reference answers that owe nothing to eigenfit."""

import importlib.util
import tracemalloc
from functools import lru_cache

import numpy as np
import scipy.linalg

from eigenfit import datasets

from .lanes import host

SPELLMAN_GENES = 4381
FACTORS, NOISE, MEAN = 50, 0.3, 3.0


def installed(module):
    return importlib.util.find_spec(module) is not None


@lru_cache(maxsize=1)
def factor_data(rows, columns):
    """50 factors of strength 1/j, plus noise of 0.3, plus a mean of 3."""
    generator = np.random.default_rng(0)
    loadings = generator.standard_normal((FACTORS, columns)) / np.arange(1, FACTORS + 1)[:, None]
    x = generator.normal(MEAN, NOISE, (rows, columns))
    for start in range(0, rows, 100_000):
        part = x[start : start + 100_000]
        part += generator.standard_normal((len(part), FACTORS)) @ loadings
    return x


def response(x, seed=1):
    generator = np.random.default_rng(seed)
    coef = generator.standard_normal(x.shape[-1])
    return (x @ coef.astype(x.dtype) + generator.standard_normal(x.shape[:-1])).astype(x.dtype)


def spellman():
    """The real table if it is at hand, and what to call it."""
    try:
        return datasets.load_spellman(), "Spellman"
    except FileNotFoundError:
        return datasets.simulate_spellman(), "simulated Spellman"


def centred(x):
    x = np.asarray(x, np.float64)
    return x - x.mean(axis=-2, keepdims=True)


def top_eigenvalues(matrix, k):
    order = len(matrix)
    return scipy.linalg.eigvalsh(host(matrix), subset_by_index=(order - k, order - 1))[::-1]


def top_variances(x, k):
    """For data whose leading variances are within a few decades of each other."""
    z = centred(x)
    return top_eigenvalues(z.T @ z if len(z) > z.shape[1] else z @ z.T, k) / (len(z) - 1)


def slopes(x, y):
    """For well-conditioned data: centred normal equations in float64."""
    z = centred(x)
    return np.linalg.solve(z.mT @ z, z.mT @ centred(y[..., None]))[..., 0]


def each_error(reference):
    """The largest relative error of any value."""
    return lambda answer: np.max(np.abs(host(answer) / reference - 1))


def norm_error(reference):
    """The relative error in norm, of the worst member of a batch."""
    size = np.linalg.norm(reference, axis=-1)
    return lambda answer: np.max(np.linalg.norm(host(answer) - reference, axis=-1) / size)


def peak_allocation(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
