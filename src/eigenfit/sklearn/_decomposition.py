"""`PCA`."""

import math
import numbers
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from eigenfit import PCAResult, moments, pca
from eigenfit._data.arrays import is_sparse
from eigenfit._engine.backend import backend_of, refuse_tracked, to_numpy
from eigenfit._engine.linalg.matrices import ratio
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._models.pca.evidence import most_evident

from ._base import FLOATS, Estimator, affine, as_precise_as, checks_gaps, like, on_device
from ._parameters import PRINCIPAL_COMPONENTS

SOLVERS: dict[str, Any] = {"full": "eigh", "covariance_eigh": "eigh"}
# A share of the variance this many roundings from the one asked for counts as equal to it.
BOUNDARY_ROUNDINGS = 16


def _with_count(model: PCAResult, count: int) -> PCAResult:
    """The first `count` components. scikit-learn allows n of n samples, and the last is null."""
    backend = backend_of(model.components)
    with backend.scope():
        components, variances = (
            backend.xp.concat([array, backend.xp.zeros_like(array[:1, ...])], axis=0)[:count, ...]
            for array in (model.components, model.explained_variance)
        )
        rank = backend.xp.clip(model.rank, max=count)
    return replace(model, components=components, explained_variance=variances, rank=rank)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """`sklearn.decomposition.PCA`, fitted by `eigenfit.pca`.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        A count; a share of the variance to exceed; or "mle" for the count with most evidence in
        Minka's sense. By default all.
    whiten : bool
        Whether the scores have a variance of one.
    svd_solver : str
        Every choice is exact. "full" and "covariance_eigh" ask for a full decomposition.
    copy, tol, iterated_power, n_oversamples, power_iteration_normalizer, random_state
        These change nothing: X is never written to, and there is no approximation to tune.

    Attributes
    ----------
    result_ : PCAResult
        The whole fit, with T² and Q, unless X has one row. The other attributes are scikit-learn's.

    References
    ----------
    Minka (2000). Automatic choice of dimensionality for PCA. Advances in Neural Information
    Processing Systems 13, 598–604.

    Examples
    --------
    >>> print(PCA(1).fit([[2, 0], [-2, 0], [0, 1], [0, -1]]).explained_variance_ratio_)
    [0.8]
    """

    _allowed = PRINCIPAL_COMPONENTS

    components_: Any
    explained_variance_: Any
    mean_: Any

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def _solve(self, X: Any) -> tuple[PCAResult, int]:
        """A model, and the number of components to report."""
        n, p = X.shape
        solver = SOLVERS.get(self.svd_solver, "auto")
        # ARPACK cannot find the last component, so scikit-learn leaves it out by default.
        every = min(n, p) - (self.svd_solver in ("arpack", *["auto"] * is_sparse(X)))
        wanted: Any = every if self.n_components is None else self.n_components
        if wanted == "mle":
            variances = to_numpy((model := pca(X)).explained_variance)
            return model, most_evident(np.pad(variances, (0, p - len(variances))), n)
        if not isinstance(wanted, numbers.Integral):
            model = pca(X, variance=wanted, solver=solver)
            shares = to_numpy(model.explained_variance_ratio)
            # scikit-learn's components must exceed the share, where eigenfit's need only reach it.
            if shares.sum() > wanted * (1 + BOUNDARY_ROUNDINGS * precision_of(model.scale).eps):
                return model, len(shares)
            wanted = min(len(shares) + 1, n, p)
        return pca(X, max(1, min(int(wanted), n - 1)), solver=solver), int(wanted)

    @checks_gaps
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of X. y is ignored."""
        self._start_fit()
        rows = as_precise_as(X, self._checked(X, reset=True, ensure_all_finite=False))
        n, p = rows.shape
        wanted = self.n_components
        if wanted == "mle" and n < p:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features.")
        if isinstance(wanted, numbers.Integral) and int(wanted) > min(n, p):
            raise ValueError(
                f"n_components={wanted} must be between 0 and min(n_samples, n_features)="
                f"{min(n, p)} with svd_solver={self.svd_solver!r}."
            )
        if n == 1:
            self._keep_single(rows)
        else:
            self._keep(*self._solve(rows), rows)
        self.n_components_ = len(self.components_)
        self.n_samples_ = n
        return self._placed_beside(X)

    def _keep_single(self, row: Any) -> None:
        """One sample has a mean, but no variances."""
        summary = moments(row).to("numpy")
        count = int(self.n_components != 0)
        self.mean_ = to_numpy(summary._triangle.mean.high)[0].astype(summary._dtype)
        self.components_ = np.zeros_like(self.mean_, shape=(count, len(self.mean_)))
        for name in ("explained_variance_", "explained_variance_ratio_", "singular_values_"):
            setattr(self, name, np.full_like(self.mean_[:count], np.nan))
        self.noise_variance_ = 0.0 if count else np.nan

    def _keep(self, model: PCAResult, count: int, rows: Any) -> None:
        self.result_ = model if count == model.components.shape[0] else _with_count(model, count)
        n, p = rows.shape
        host: PCAResult = self.result_.to("numpy")
        self.components_, self.mean_, self.explained_variance_ = map(np.copy, self._attributes())
        self.explained_variance_ratio_ = host.explained_variance_ratio
        self.singular_values_ = np.sqrt(host.explained_variance * (n - 1))
        discarded = min(n, p) - count
        left = max(host.total_variance - host.explained_variance.sum(), 0.0)
        if discarded and left < precision_of(host.components).trusted_share * host.total_variance:
            left = 0.0 if host.rank < count else self._little_left(rows, count)
        self.noise_variance_ = left / discarded if discarded else 0.0

    def _little_left(self, rows: Any, count: int) -> Any:
        """The variance beyond `count` components, where taking theirs from the total cancels."""
        n = rows.shape[0]
        model = self.result_
        if count >= n - 1:
            return 0.0
        left = to_numpy(model.q(rows)).sum() / (n - 1)
        may_be_rounding = precision_of(model.scale).variance_range * to_numpy(model.total_variance)
        # If the next component is null, the residuals are only rounding.
        return 0.0 if left < may_be_rounding and pca(rows, count + 1).rank <= count else left

    def _attributes(self) -> list[np.ndarray]:
        model = self.result_
        return [to_numpy(a) for a in (model.components, model.mean, model.explained_variance)]

    @property
    def _own(self) -> list[np.ndarray]:
        """The same as the estimator has them now."""
        variances = getattr(self, "explained_variance_", np.nan)
        return [to_numpy(array) for array in (self.components_, self.mean_, variances)]

    @property
    def _follows_result(self) -> bool:
        has_axes = hasattr(self, "result_") and self.n_components_ > 0
        return has_axes and all(map(np.array_equal, self._own, self._attributes()))

    @property
    def _n_features_out(self) -> int:
        return int(self.components_.shape[0])

    def transform(self, X: Any) -> Any:
        """The scores of X."""
        rows = self._new_rows(X)
        self._refuse_elsewhere(X, self.components_, "transform")
        if self._follows_result:
            return self._result_for(X).transform(rows, whiten=self.whiten)
        components, mean, variances = self._own
        axes: Any = components.T
        axes = ratio(axes, np.sqrt(variances)) if self.whiten else axes
        return affine(rows, mean, axes, 0.0)

    def inverse_transform(self, X: Any) -> Any:
        """The points that have these scores."""
        check_is_fitted(self)
        scores = X if on_device(X) else check_array(X, dtype=FLOATS, ensure_min_features=0)
        if self._follows_result:
            return self._result_for(X).inverse_transform(scores, whiten=self.whiten)
        components, mean, variances = self._own
        if not len(components):
            return like(np.tile(mean, (scores.shape[0], 1)), scores)
        sizes = np.sqrt(variances)[:, None] if self.whiten else 1.0
        return affine(scores, 0.0, components * sizes, mean)

    def _covariance(self) -> np.ndarray:
        check_is_fitted(self)
        components, _, variances = self._own
        noise = float(self.noise_variance_)
        signal = (components.T * np.maximum(variances - noise, 0)) @ components
        return np.asarray(signal + noise * np.eye(len(signal), dtype=signal.dtype))

    @property
    def _is_singular(self) -> bool:
        """Whether there is a direction in which the model has no spread."""
        check_is_fitted(self)
        if self.noise_variance_ > 0:
            return False
        components, mean, variances = self._own
        axes = components[variances > 0]
        if len(axes) < len(mean):
            return True
        return not self._follows_result and bool(np.linalg.matrix_rank(axes) < len(mean))

    def get_covariance(self) -> Any:
        """The covariance matrix of the probabilistic PCA model."""
        return like(self._covariance(), self.components_)

    def get_precision(self) -> Any:
        """The inverse of `get_covariance()`. A singular model has none, which is an error."""
        if self._is_singular:
            raise np.linalg.LinAlgError(
                "The model's covariance is singular, so it has no inverse: the components hold all "
                f"the variance of X, but do not span its {len(self.mean_)} features. "
                "Fit with n_components below the rank of X, so that the rest is modelled as noise."
            )
        if not self._follows_result:
            return like(np.linalg.inv(self._covariance()), self.components_)
        # Forming the covariance would round away its small variances, which dominate the inverse.
        components, _, variances = self._own
        noise = float(self.noise_variance_)
        precision = (components.T / np.maximum(variances, noise)) @ components
        if len(components) < len(precision):
            outside = np.eye(len(precision), dtype=precision.dtype) - components.T @ components
            precision += outside / noise
        return like(precision, self.components_)

    def score_samples(self, X: Any) -> Any:
        """The log likelihood of each sample under the probabilistic PCA model.

        A singular model has no density, and gives every sample minus infinity.
        """
        refuse_tracked(X, "X", "score_samples")
        rows = self._new_rows(X)
        if self._is_singular:
            return like(np.full(rows.shape[0], -np.inf, self._own[0].dtype), self.components_)
        deviance = self._deviance(rows) if self._follows_result else self._edited_deviance(rows)
        constant = self.components_.shape[1] * math.log(2 * math.pi)
        return like(-0.5 * (deviance + constant), self.components_)

    def _edited_deviance(self, rows: Any) -> Any:
        precision = np.linalg.inv(self._covariance())
        centred = to_numpy(affine(rows, self._own[1], np.eye(len(precision)), 0.0))
        return np.sum(centred @ precision * centred, axis=1) - np.linalg.slogdet(precision)[1]

    def _deviance(self, rows: Any) -> Any:
        model = self.result_
        noise = float(self.noise_variance_)
        rank = int(model.rank)
        deviance = to_numpy(model.t2(rows)) + np.log(self._own[2][:rank]).sum()
        if not (unexplained := self.n_features_in_ - rank):
            return deviance
        return deviance + to_numpy(model.q(rows)) / noise + unexplained * math.log(noise)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log likelihood of the samples."""
        return float(to_numpy(self.score_samples(X)).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.array_api_support = True
        return tags
