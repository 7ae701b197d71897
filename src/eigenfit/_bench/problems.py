"""The benchmarks' data, and reference answers that owe nothing to eigenfit."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from eigenfit import datasets

from .lanes import host

SPELLMAN_GENES = 4381
SPELLMAN_TIMES = 23
FACTORS = 50
NOISE = 0.3
MEAN = 3.0
# The variances that make a matrix of full rank are spread evenly over this range.
OWN_VARIANCES = (0.05, 0.15)

COUNT_RATE = 0.1
# Of what collinear columns share. The condition number is then near 2e6, or 1e3 in float32.
SHARED_BITS = {"float64": 20, "float32": 9}

Error: TypeAlias = Callable[[Any], Any]


@lru_cache(maxsize=1)
def factor_data(rows: int, columns: int) -> np.ndarray:
    """50 factors of strength 1/j, plus noise of 0.3, plus a mean of 3."""
    generator = np.random.default_rng(0)
    loadings = generator.standard_normal((FACTORS, columns)) / np.arange(1, FACTORS + 1)[:, None]
    x = generator.normal(MEAN, NOISE, (rows, columns))
    for start in range(0, rows, 100_000):
        part = x[start : start + 100_000]
        part += generator.standard_normal((len(part), FACTORS)) @ loadings
    return x


def response(x: np.ndarray, seed: int = 1) -> np.ndarray:
    generator = np.random.default_rng(seed)
    coef = generator.standard_normal(x.shape[-1:])
    return np.asarray(x @ coef.astype(x.dtype) + generator.standard_normal(x.shape[:-1]), x.dtype)


def collinear(rows: int, columns: int, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, y and the exact slopes, in whole numbers. The columns differ little from one another.

    Each row comes twice, with opposite residuals, so that those are orthogonal to every column.
    """
    generator = np.random.default_rng(0)
    shared = 2 ** SHARED_BITS[dtype]
    half = generator.integers(-shared, shared, (rows // 2, 1))
    half = half + generator.integers(-4, 5, (len(half), columns))
    coef = generator.integers(-3, 4, columns)
    residuals = generator.integers(-9, 10, len(half))
    x = np.concatenate([half, half])
    y = x @ coef + np.concatenate([residuals, -residuals])
    return x.astype(dtype), y.astype(dtype), coef.astype(float)


def log_counts(rows: int, columns: int) -> np.ndarray:
    """Like single cells' genes: about nine in ten are zero, and the rates follow `factor_data`."""
    rates = COUNT_RATE * np.exp((factor_data(rows, columns) - MEAN) / 2)
    return np.asarray(np.log1p(np.random.default_rng(3).poisson(rates)))


def spellman(genes: int = SPELLMAN_GENES) -> tuple[datasets.Expression, str]:
    """The real table if it is at hand and of this size, and what to call it."""
    try:
        if genes == SPELLMAN_GENES:
            return datasets.load_spellman(), "Spellman"
    except FileNotFoundError:
        pass
    return datasets.simulate_spellman(SPELLMAN_TIMES, genes), "simulated Spellman"


class Covariance(NamedTuple):
    """`rows.T @ rows + diag(own)`."""

    rows: np.ndarray
    own: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, full_rank: bool = False) -> "Covariance":
        own = np.random.default_rng(2).uniform(*OWN_VARIANCES, x.shape[1:]) * full_rank
        return cls(centred(x) / np.sqrt(len(x) - 1), own)

    def matrix(self, dtype: str) -> np.ndarray:
        rows = self.rows.astype(dtype)
        matrix = rows.T @ rows
        matrix[np.diag_indices_from(matrix)] += self.own
        return np.asarray(matrix)

    def top_eigenvalues(self, k: int) -> np.ndarray:
        rows, own = self
        if not own.any():
            return np.asarray(scipy.linalg.svdvals(rows)[:k] ** 2)
        operator = scipy.sparse.linalg.LinearOperator(
            (len(own), len(own)), lambda v: (rows @ v) @ rows + own * v, dtype=np.float64
        )
        return np.asarray(scipy.sparse.linalg.eigsh(operator, k, v0=own)[0][::-1])

    def power_sums(self) -> np.ndarray:
        """The sum of the eigenvalues, and that of their squares."""
        rows, own = self
        diagonal = np.square(rows).sum(axis=0)
        squares = np.square(rows @ rows.T).sum() + own @ (2 * diagonal + own)
        return np.array([diagonal.sum() + own.sum(), squares])


def centred(x: np.ndarray) -> np.ndarray:
    x = np.asarray(x, np.float64)
    return np.asarray(x - x.mean(axis=-2, keepdims=True))


def top_eigenvalues(matrix: Any, k: int) -> np.ndarray:
    order = len(matrix)
    values = scipy.linalg.eigvalsh(host(matrix), subset_by_index=(order - k, order - 1))
    return np.asarray(values[::-1])


def top_variances(x: np.ndarray, k: int) -> np.ndarray:
    """For data whose leading variances are within a few decades of each other."""
    z = centred(x)
    return top_eigenvalues((z.T @ z if len(z) > z.shape[1] else z @ z.T) / (len(z) - 1), k)


def slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For well-conditioned data: centred normal equations in float64."""
    z = centred(x)
    return np.linalg.solve(z.mT @ z, z.mT @ centred(y[..., None]))[..., 0]


def each_error(reference: np.ndarray) -> Error:
    """The largest relative error of any value."""
    return lambda answer: np.max(np.abs(host(answer) / reference - 1))


def norm_error(reference: np.ndarray) -> Error:
    """The relative error in norm, of the worst member of a batch."""
    size = np.linalg.norm(reference, axis=-1)
    return lambda answer: np.max(np.linalg.norm(host(answer) - reference, axis=-1) / size)
