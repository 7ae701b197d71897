"""What a user would write by hand, in any library, and cuML where it is installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg

from eigenfit._engine.backend import Native, namespace

from .lanes import Lane
from .timing import Runner

K = 10


def centre_and_multiply(x: Native) -> Native:
    z = x - namespace(x).mean(x, axis=0)
    return z.T @ z / (len(z) - 1)


def eigh(matrix: Native) -> tuple[Native, Native]:
    values, vectors = namespace(matrix).linalg.eigh(matrix)
    return namespace(matrix).flip(values, axis=0), vectors


def wide_pca(x: Native) -> tuple[Native, Native]:
    z = x - namespace(x).mean(x, axis=0)
    values, vectors = eigh(z @ z.T)
    return values[:K] / (len(z) - 1), z.T @ (vectors[:, -K:] / values[:K] ** 0.5)


def svd(x: Native) -> tuple[Native, Native]:
    _, values, axes = namespace(x).linalg.svd(x - namespace(x).mean(x, axis=0), full_matrices=False)
    return values[:K] ** 2 / (len(x) - 1), axes[:K]


def normal_equations(x: Native, y: Native) -> Native:
    z = x - namespace(x).mean(x, axis=0)
    return namespace(x).linalg.solve(z.T @ z, z.T @ (y - namespace(x).mean(y)))


def gram(x: Native) -> Native:
    return x.T @ x


def tall_pca(x: Native) -> tuple[Native, Native]:
    values, vectors = eigh(centre_and_multiply(x))
    return values[:K], vectors[:, -K:]


def by_qr(x: Native, y: Native) -> Native:
    xp = namespace(x)
    q, r = xp.linalg.qr(x - xp.mean(x, axis=0))
    return xp.linalg.solve(r, q.mT @ (y - xp.mean(y)))


def implicitly_centred(x: Any) -> tuple[Native, Native]:
    """For a SciPy matrix, as scikit-learn and scanpy do it."""
    n, p = x.shape
    mean = np.ravel(x.mean(axis=0))

    def product(vector: np.ndarray) -> Any:
        return (x.T @ (x @ vector) - n * mean * (mean @ vector)) / (n - 1)

    operator = scipy.sparse.linalg.LinearOperator((p, p), product, dtype=x.dtype)
    values, vectors = scipy.sparse.linalg.eigsh(operator, K, v0=np.ones(p, x.dtype))
    return values[::-1], vectors


def _with_cuml(lane: Lane, run: Callable[[Any], Any]) -> dict[str, Runner]:
    if lane.name != "cupy" or importlib.util.find_spec("cuml") is None:
        return {}
    return {"cuML": lane.run(lambda: run(importlib.import_module("cuml")))}


def cuml_slopes(lane: Lane, x: Native, y: Native) -> dict[str, Runner]:
    return _with_cuml(lane, lambda cuml: cuml.LinearRegression().fit(x, y).coef_)


def cuml_axes(lane: Lane, x: Native) -> dict[str, Runner]:
    def fit(cuml: Any) -> tuple[Native, Native]:
        model = cuml.PCA(n_components=K).fit(x)
        return model.explained_variance_, model.components_

    return _with_cuml(lane, fit)
