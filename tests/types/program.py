"""A user's program, which mypy and pyright check and nothing runs.

Each line that is marked as ignored must be an error, since an unused mark is one too.
"""

from typing import Any, assert_type

import jax
import numpy as np
import scipy.sparse
import torch
from matplotlib.axes import Axes

import eigenfit as ef

NumPy = np.ndarray[Any, np.dtype[Any]]


def on_numpy(x: np.typing.NDArray[np.float64], y: np.typing.NDArray[np.float64]) -> float:
    fit = ef.ols(x, y, cov_type="HC3", weights=y)
    assert_type(fit, ef.OLSResult[NumPy])
    assert_type(fit.coef, NumPy)
    assert_type(fit.stderr, NumPy)
    assert_type(fit.conf_int(0.9), NumPy)
    assert_type(fit.predict(x), NumPy)
    assert_type(fit.predict([[1.0, 2.0]]), NumPy)
    assert_type(fit.predict_interval(x, 0.9, kind="confidence"), NumPy)
    assert_type(fit.test("x0 = x1").estimate, NumPy)
    assert_type(fit[0].coef, NumPy)
    assert_type(ef.ols([1, 2, 3], [2, 4, 7], backend="numpy").coef, NumPy)
    assert_type(ef.lm("y ~ x", {"x": x, "y": y}).means("x").pairwise().stderr, NumPy)

    model = ef.pca(x, 2, scale=True)
    assert_type(model.components, NumPy)
    assert_type(model.explained_variance_ratio, NumPy)
    assert_type(model.inverse_transform(model.transform(x, whiten=True)), NumPy)
    assert_type(model.with_limits(x).outliers(x), NumPy)
    assert_type(ef.pca_from_covariance(ef.covariance(x), k=1).explained_variance, NumPy)
    assert_type((ef.moments(x, y) + ef.moments(x, y)).ols().coef, NumPy)
    assert_type(ef.pls(x, y, "cv").vip, NumPy)
    assert_type(ef.pcr(x, y, 2).pca.components, NumPy)
    assert_type(ef.ridge_cv(x, y).cross_predict(x, y), NumPy)
    assert_type(ef.impute(x, 2), NumPy)
    assert_type(ef.pca(x, np.argmin(y)).components, NumPy)
    assert_type(ef.ols(x, y, lags=np.int64(2)).coef, NumPy)
    assert_type(ef.choose_k(x), int)

    assert_type(ef.plot.scree(model), Axes)
    assert_type(ef.datasets.load_spellman().genes, tuple[str, ...])
    print(fit.summary().to_latex(), ef.compare([fit, fit]), fit.predict(x=x))
    return float(round(fit.r2, 3))


def on_other_libraries(tensor: torch.Tensor, array: jax.Array, x: NumPy) -> None:
    assert_type(ef.ols(tensor, tensor, ridge=tensor[0]).coef, torch.Tensor)
    assert_type(ef.ols(array, array).predict(array), jax.Array)
    assert_type(ef.ols(x, tensor).coef, torch.Tensor)
    assert_type(ef.pls(x, array, 2).coef, jax.Array)
    assert_type(ef.pca(array).components, jax.Array)
    assert_type(ef.covariance(tensor), torch.Tensor)
    assert_type(ef.pca(x).transform(tensor), torch.Tensor)
    assert_type(ef.pca(tensor).transform(x), torch.Tensor)
    assert_type(ef.pca(tensor).to("numpy").components, NumPy)
    assert_type(ef.pca(x).to("torch").components, Any)
    assert_type(ef.pca(x, backend="jax").components, Any)
    ef.pca(scipy.sparse.eye_array(3), 1).components.round(3)


def mistakes(x: NumPy, fit: ef.OLSResult) -> None:
    ef.ols(x, x, cov_type="hc9")  # type: ignore[call-overload]
    ef.pca(x, scaled=True)  # type: ignore[call-overload]
    ef.pca(x).transform(x, white=True)  # type: ignore[call-overload]
    ef.ols(x, x).coef.detach()  # type: ignore[attr-defined]
    ef.plot.screen(fit)  # type: ignore[attr-defined]
    ef.plot.scree(fit)  # type: ignore[arg-type]
    ef.pls_regression(x, x)  # type: ignore[attr-defined]
