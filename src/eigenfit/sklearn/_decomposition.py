"""`PCA`."""

import math
import numbers
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_array, check_is_fitted

from .. import PCAResult, pca
from .._backend import backend_of, to_numpy
from .._input.options import check_choice
from .._linalg.entries import ratio
from .._linalg.precision import precision_of
from ._base import FLOATS, Estimator, affine, as_precise_as, on_device


def _padded(model: PCAResult) -> PCAResult:
    """The model with one more component, which is null."""
    backend = backend_of(model.components)
    with backend.scope():
        components, variances = (
            backend.xp.concat([array, backend.xp.zeros_like(array[:1, ...])], axis=0)
            for array in (model.components, model.explained_variance)
        )
    return replace(model, components=components, explained_variance=variances)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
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
        X = as_precise_as(X, self._checked(X, reset=True, ensure_all_finite=False))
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
        return affine(rows, self.mean_, axes, 0.0)

    def inverse_transform(self, X: Any) -> Any:
        check_is_fitted(self)
        scores = X if on_device(X) else check_array(X, dtype=FLOATS)
        if not self._is_edited:
            return self.result_.inverse_transform(scores, whiten=self.whiten)
        sizes = np.sqrt(self.explained_variance_)[:, None] if self.whiten else 1.0
        return affine(scores, 0.0, np.asarray(self.components_) * sizes, self.mean_)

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
            centred = to_numpy(affine(rows, self.mean_, np.eye(len(precision)), 0.0))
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
