"""What users run today, for each backend."""

import os

import numpy as np
import scipy.sparse.linalg

from .problems import installed

SKLEARN_SOLVERS = ("auto", "full", "covariance_eigh", "arpack", "randomized")


def sklearn_pca(x, k, solvers=SKLEARN_SOLVERS):
    from sklearn.decomposition import PCA

    def fit(solver):
        return lambda: PCA(k, svd_solver=solver, random_state=0).fit(x).explained_variance_

    return {f"scikit-learn {'default' if s == 'auto' else s}": fit(s) for s in solvers}


def _sklearn_on_device(x, k):
    import sklearn
    from sklearn.decomposition import PCA

    with sklearn.config_context(array_api_dispatch=True):
        return PCA(k, svd_solver="covariance_eigh").fit(x).explained_variance_


def tall_pca(lane, x, k):
    peers = {}
    if lane.name == "numpy":
        peers |= sklearn_pca(x, k, ["auto"])
        if installed("sklearnex"):
            from sklearnex.decomposition import PCA as IntelPCA

            peers["scikit-learn-intelex"] = lambda: IntelPCA(k).fit(x).explained_variance_
    elif lane.name != "jax" and installed("sklearn") and os.environ.get("SCIPY_ARRAY_API") == "1":
        peers["scikit-learn Array API"] = lambda: _sklearn_on_device(x, k)
    if lane.name == "torch":
        import torch

        peers["torch.pca_lowrank"] = lambda: torch.pca_lowrank(x, k)[1] ** 2 / (len(x) - 1)
    if lane.name == "cupy" and installed("cuml"):
        import cuml

        peers["cuML"] = lambda: cuml.PCA(n_components=k).fit(x).explained_variance_
    return peers


def regression(lane, x, y):
    peers = {}
    if lane.name == "numpy":
        from sklearn.linear_model import LinearRegression

        peers["LinearRegression"] = lambda: LinearRegression().fit(x, y).coef_
        if installed("sklearnex"):
            from sklearnex.linear_model import LinearRegression as IntelRegression

            peers["scikit-learn-intelex"] = lambda: IntelRegression().fit(x, y).coef_
    elif lane.name == "cupy":
        import cupy

        peers["lstsq"] = lambda: cupy.linalg.lstsq(x - x.mean(0), y - y.mean(), rcond=None)[0]
        if installed("cuml"):
            import cuml

            peers["cuML"] = lambda: cuml.LinearRegression().fit(x, y).coef_
    elif lane.name == "torch":
        import torch

        peers["lstsq"] = lambda: torch.linalg.lstsq(x - x.mean(0), (y - y.mean())[:, None])[0][:, 0]
    return peers


def bare_product(lane, x):
    product = lane.peer(lambda x: x.T @ x)
    return {"x.T @ x": lambda: product(x)}


def eigh(lane, matrix, k):
    decompose = lane.peer(lambda c: tuple(lane.xp.linalg.eigh(c)))
    return {"eigh": lambda: lane.xp.flip(lane.wait(decompose(matrix))[0])[:k]}


def eigsh(lane, matrix, k):
    if lane.name != "numpy":
        return {}
    start = np.random.default_rng(0).standard_normal(len(matrix)).astype(matrix.dtype)
    return {"eigsh": lambda: scipy.sparse.linalg.eigsh(matrix, k, which="LA", v0=start)[0][::-1]}
