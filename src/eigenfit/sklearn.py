"""scikit-learn estimators over eigenfit's functions: change the import, keep the code.

Fitted attributes are NumPy arrays with scikit-learn's shapes, and `result_` is eigenfit's own
result. Array input from another library is fitted on its device.
"""

import math
import numbers
from dataclasses import replace
from typing import Any, ClassVar, Self

import array_api_compat
import numpy as np

from . import PCAResult, ols, pca, pcr
from ._backend import HOST, backend_of, to_numpy
from ._input import open_problem
from ._input.arrays import Argument
from ._input.options import check_choice
from ._linalg.entries import ratio
from ._linalg.precision import precision_of
from ._primitives.blocks import Projection, Standardisation

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        MultiOutputMixin,
        RegressorMixin,
        TransformerMixin,
    )
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("eigenfit.sklearn needs scikit-learn: pip install scikit-learn.") from error

__all__ = ["PCA", "PCR", "LinearRegression"]

_FLOATS = (np.float64, np.float32)


def _on_device(array: Any) -> bool:
    return bool(array_api_compat.is_array_api_obj(array)) and backend_of(array) is not HOST


def _affine(rows: Any, mean: Any, matrix: np.ndarray, offset: Any) -> Any:
    """`(rows - mean) @ matrix + offset` from attributes that the user has set, where `rows` are."""
    source = open_problem(rows).source
    if source.columns != len(matrix):
        raise ValueError(
            f"X has {source.columns} features, but the estimator's attributes have {len(matrix)}."
        )
    parts = (np.zeros((1, len(matrix))) + mean, matrix, np.zeros((1, matrix.shape[1])) + offset)
    with source.backend.scope():
        shift, *linear = (source.backend.from_numpy(a, source.dtype) for a in parts)
        return source.project(Projection(Standardisation(shift), *linear))


def _as_precise_as(given: Any, rows: Any) -> Any:
    """The checked `rows`, marked with the columns that were float32 before scikit-learn's check."""
    single = np.array([str(dtype).lower() == "float32" for dtype in getattr(given, "dtypes", ())])
    is_mixed = single.any() and isinstance(rows, np.ndarray) and rows.dtype == np.float64
    return Argument("x", rows, "memory", HOST, single=single) if is_mixed else rows


class _Estimator(BaseEstimator):
    def _checked(self, X: Any, y: Any = "no_validation", *, reset: bool, **checks: Any) -> Any:
        """scikit-learn's checks and bookkeeping; eigenfit's own cover arrays on a device."""
        checks |= {"accept_sparse": ("csr", "csc"), "dtype": _FLOATS}
        return validate_data(self, X, y, reset=reset, skip_check_array=_on_device(X), **checks)

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._checked(X, reset=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class _Regressor(MultiOutputMixin, RegressorMixin, _Estimator):
    def _training_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        # eigenfit finds NaN in its one pass; a scan beforehand would add half as much again.
        checks = {"multi_output": True, "y_numeric": True, "ensure_all_finite": False}
        rows, y = self._checked(X, y, reset=True, **checks)
        if isinstance(y, np.ndarray) and not _on_device(X):
            # scikit-learn works in the float type of X.
            y = y.astype(rows.dtype, copy=False)
        return _as_precise_as(X, rows), y

    def _keep(self, result: Any) -> Self:
        self.result_ = result
        self.coef_, self.intercept_ = self._attributes()
        return self

    def _attributes(self) -> tuple[np.ndarray, Any]:
        return to_numpy(self.result_.coef).T.copy(), to_numpy(self.result_.intercept).copy()[()]

    def predict(self, X: Any) -> Any:
        rows, own = self._new_rows(X), (self.coef_, self.intercept_)
        if hasattr(self, "result_") and all(map(np.array_equal, own, self._attributes())):
            # The result also knows the data's mean, which keeps digits under large offsets.
            return self.result_.predict(rows)
        coef = np.asarray(self.coef_)
        values = _affine(rows, 0.0, np.atleast_2d(coef).T, self.intercept_)
        return values[..., 0] if coef.ndim == 1 else values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        from sklearn.metrics import r2_score

        y, predicted, weights = (
            to_numpy(a) if _on_device(a) else a for a in (y, self.predict(X), sample_weight)
        )
        return float(r2_score(y, predicted, sample_weight=weights))


class LinearRegression(_Regressor):
    """`sklearn.linear_model.LinearRegression`, fitted by `eigenfit.ols`.

    `copy_X` and `n_jobs` change nothing: X is never written to, and BLAS's limit sets the threads.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.positive = positive

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.positive:
            raise ValueError("positive=True is not supported. Use scikit-learn's own estimator.")
        X, y = self._training_rows(X, y)
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.full(X.shape[0], sample_weight)
        result = ols(X, y, intercept=self.fit_intercept, weights=sample_weight)
        self.rank_ = int(result.rank)
        return self._keep(result)

    @property
    def singular_(self) -> np.ndarray:
        """The singular values of the centred, weighted X."""
        fit = self.result_.to("numpy")
        inverses = np.linalg.svd(fit.whitener / fit.x_spread[:, None], compute_uv=False)
        values = np.zeros_like(inverses)
        values[: self.rank_] = fit.root_weight / inverses[: self.rank_][::-1]
        return values


class PCR(_Regressor):
    """Principal component regression, fitted by `eigenfit.pcr`.

    `n_components` is a count, or "cv" to choose it with `folds` and `max_components`.
    """

    def __init__(
        self,
        n_components: int | str = "cv",
        *,
        scale: bool = False,
        folds: int | None = None,
        max_components: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.folds = folds
        self.max_components = max_components

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows with the same label in `groups` are held out together."""
        X, y = self._training_rows(X, y)
        k: Any = self.n_components
        folds = self.folds and min(self.folds, X.shape[0]) if groups is None else groups
        result = pcr(X, y, k, scale=self.scale, folds=folds, max_k=self.max_components)
        self.n_components_ = result.k
        return self._keep(result)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.n_components != "cv"
        # The few components with most variance need not be those that predict.
        tags.regressor_tags.poor_score = self.n_components != "cv"
        return tags


def _padded(model: PCAResult) -> PCAResult:
    """The model with one more component, which is null."""
    backend = backend_of(model.components)
    with backend.scope():
        components, variances = (
            backend.xp.concat([array, backend.xp.zeros_like(array[:1, ...])], axis=0)
            for array in (model.components, model.explained_variance)
        )
    return replace(model, components=components, explained_variance=variances)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """`sklearn.decomposition.PCA`, fitted by `eigenfit.pca`.

    Every `svd_solver` is accurate and deterministic, so `random_state` changes nothing; nor does
    `copy`, since X is never written to.
    """

    _SOLVERS: ClassVar[dict[str, Any]] = {
        "auto": "auto",
        "full": "eigh",
        "covariance_eigh": "eigh",
        "arpack": "krylov",
        "randomized": "auto",
    }

    def __init__(
        self,
        n_components: float | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.random_state = random_state

    def _request(self, n: int, p: int) -> tuple[dict[str, Any], int | None]:
        """The arguments for `pca`, and the number of components to report if that is known."""
        wanted: Any = min(n, p) if self.n_components is None else self.n_components
        if isinstance(wanted, numbers.Integral) and 1 <= int(wanted) <= min(n, p):
            # scikit-learn allows n components of n samples. The last is null.
            return {"k": max(1, min(int(wanted), n - 1))}, int(wanted)
        if isinstance(wanted, numbers.Real) and 0 < float(wanted) < 1:
            return {"variance": wanted}, None
        raise ValueError(
            f"n_components={wanted!r} is not supported. Pass None, a count from 1 to "
            f"min(n_samples, n_features)={min(n, p)}, or a share of the variance between 0 and 1."
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        solver = check_choice("svd_solver", self.svd_solver, tuple(self._SOLVERS))
        X = _as_precise_as(X, self._checked(X, reset=True, ensure_all_finite=False))
        n, p = X.shape
        request, reported = self._request(n, p)
        model = pca(X, **request, solver=self._SOLVERS[solver])
        self.result_ = model = _padded(model) if reported == n else model
        host = model.to("numpy")
        self.components_, self.mean_, self.explained_variance_ = map(np.copy, self._attributes())
        self.explained_variance_ratio_ = host.explained_variance_ratio
        self.singular_values_ = np.sqrt(host.explained_variance * (n - 1))
        self.n_samples_, self.n_components_ = n, len(host.components)
        discarded = min(n, p) - self.n_components_
        left = max(host.total_variance - host.explained_variance.sum(), 0.0)
        if discarded and left < precision_of(host.components).trusted_share * host.total_variance:
            # So little is left that the subtraction has cancelled, so sum the residuals instead.
            left = 0.0 if host.rank < len(host.components) else to_numpy(model.q(X)).sum() / (n - 1)
        self.noise_variance_ = left / discarded if discarded else 0.0
        return self

    def _attributes(self) -> list[np.ndarray]:
        model = self.result_
        return [to_numpy(a) for a in (model.components, model.mean, model.explained_variance)]

    @property
    def _is_edited(self) -> bool:
        own = (self.components_, self.mean_, getattr(self, "explained_variance_", np.nan))
        return not (hasattr(self, "result_") and all(map(np.array_equal, own, self._attributes())))

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def transform(self, X: Any) -> Any:
        rows = self._new_rows(X)
        if not self._is_edited:
            return self.result_.transform(rows, whiten=self.whiten)
        axes: Any = np.asarray(self.components_).T
        if self.whiten:
            axes = ratio(axes, np.sqrt(self.explained_variance_))
        return _affine(rows, self.mean_, axes, 0.0)

    def inverse_transform(self, X: Any) -> Any:
        check_is_fitted(self)
        scores = X if _on_device(X) else check_array(X, dtype=_FLOATS)
        if not self._is_edited:
            return self.result_.inverse_transform(scores, whiten=self.whiten)
        sizes = np.sqrt(self.explained_variance_)[:, None] if self.whiten else 1.0
        return _affine(scores, 0.0, np.asarray(self.components_) * sizes, self.mean_)

    def get_covariance(self) -> np.ndarray:
        """The covariance matrix of the probabilistic PCA model."""
        check_is_fitted(self)
        signal = np.maximum(self.explained_variance_ - self.noise_variance_, 0)
        noise = self.noise_variance_ * np.eye(self.n_features_in_, dtype=signal.dtype)
        return np.asarray((self.components_.T * signal) @ self.components_ + noise)

    def get_precision(self) -> np.ndarray:
        return np.asarray(np.linalg.inv(self.get_covariance()))

    def score_samples(self, X: Any) -> np.ndarray:
        """The log likelihood of each sample under the probabilistic PCA model."""
        rows, model = self._new_rows(X), self.result_
        if self._is_edited:
            precision = self.get_precision()
            centred = to_numpy(_affine(rows, self.mean_, np.eye(len(precision)), 0.0))
            distance = np.sum(centred @ precision * centred, axis=1)
            constant = len(precision) * math.log(2 * math.pi) - np.linalg.slogdet(precision)[1]
            return np.asarray(-0.5 * (distance + constant))
        rank = int(model.rank)
        deviance: np.ndarray = (
            to_numpy(model.t2(rows)) + np.log(self.explained_variance_[:rank]).sum()
        )
        if unexplained := self.n_features_in_ - rank:
            if self.noise_variance_ == 0:
                # The model has no spread outside its components, so no density.
                return np.full_like(deviance, -np.inf)
            deviance += to_numpy(model.q(rows)) / self.noise_variance_
            deviance += unexplained * np.log(self.noise_variance_)
        deviance += self.n_features_in_ * math.log(2 * math.pi)
        return np.asarray(-0.5 * deviance)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log likelihood of the samples."""
        return float(self.score_samples(X).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
