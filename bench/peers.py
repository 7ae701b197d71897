"""What users run today, for each backend."""

import os

import numpy as np

from .problems import installed

SKLEARN_SOLVERS = ("auto", "full", "covariance_eigh", "arpack", "randomized")
BY_HAND = "NumPy by hand"
# Beyond these multiplications a full decomposition takes many seconds, and cannot be the best.
MAX_SVD_WORK = 10**10
MAX_EIGH_ORDER = 2000


def sklearn_pca(x, k, solvers=SKLEARN_SOLVERS):
    from sklearn.decomposition import PCA

    def fit(solver):
        return lambda: PCA(k, svd_solver=solver, random_state=0).fit(x).explained_variance_

    return {f"scikit-learn {'default' if s == 'auto' else s}": fit(s) for s in solvers}


def of_sklearn(peers):
    return [name for name in peers if name.startswith("scikit-learn ")]


def _affordable_svd(x):
    return x.size * min(x.shape) <= MAX_SVD_WORK


def _pca_by_hand(x, k):
    z = x - x.mean(axis=0)
    values, vectors = np.linalg.eigh(z.T @ z if len(z) >= z.shape[1] else z @ z.T)
    if len(z) < z.shape[1]:
        vectors = z.T @ vectors[:, -k:] / np.sqrt(values[-k:])
    return values[::-1][:k] / (len(z) - 1)


def host_pca(x, k):
    """Every solver that has a chance on this shape."""
    solvers = ["auto", "arpack", "randomized", *["full"] * _affordable_svd(x)]
    peers = sklearn_pca(x, k, solvers + ["covariance_eigh"] * (x.shape[1] <= MAX_EIGH_ORDER))
    if min(x.shape) <= MAX_EIGH_ORDER:
        peers[BY_HAND] = lambda: _pca_by_hand(x, k)
    if installed("sklearnex") and x.shape[1] <= MAX_EIGH_ORDER:
        from sklearnex.decomposition import PCA as IntelPCA

        peers["scikit-learn-intelex"] = lambda: IntelPCA(k).fit(x).explained_variance_
    return peers


def normal_equations(x, y, ridge=0.0):
    """Centred, through the smaller of the two Gram matrices, for one problem or a batch."""
    z = x - x.mean(axis=-2, keepdims=True)
    y = (y - y.mean(axis=-1, keepdims=True))[..., None]
    if x.shape[-2] > x.shape[-1]:
        return np.linalg.solve(z.mT @ z, z.mT @ y)[..., 0]
    # Adding a constant fills the null direction that centring leaves, and changes no answer.
    gram = z @ z.mT + 1 + ridge * np.eye(len(z), dtype=z.dtype)
    return (z.mT @ np.linalg.solve(gram, y))[..., 0]


def _sklearn_on_device(x, k):
    import sklearn
    from sklearn.decomposition import PCA

    with sklearn.config_context(array_api_dispatch=True):
        return PCA(k, svd_solver="covariance_eigh").fit(x).explained_variance_


def tall_pca(lane, x, k):
    peers = {}
    if lane.name == "numpy":
        peers |= host_pca(x, k)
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

        peers[BY_HAND] = lambda: normal_equations(x, y)
        if _affordable_svd(x):
            peers["LinearRegression"] = lambda: LinearRegression().fit(x, y).coef_
        if installed("sklearnex") and x.shape[1] <= MAX_EIGH_ORDER:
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


def bare_product(x):
    return {"x.T @ x": lambda: x.T @ x}
