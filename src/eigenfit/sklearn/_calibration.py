"""`PCR` and `PLSRegression`."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn import cross_decomposition
from sklearn.utils.validation import check_array, check_is_fitted

from eigenfit import pcr, pls
from eigenfit._engine.backend import to_numpy
from eigenfit._engine.linalg.matrices import ratio

from ._base import FLOATS, Regressor, affine, on_device


def _with_columns(matrix: np.ndarray, count: int) -> np.ndarray:
    """A copy, with zeros for any that it lacks."""
    padded = np.zeros((len(matrix), count), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


class PCR(Regressor):
    """Principal component regression, fitted by `eigenfit.pcr`.

    Parameters
    ----------
    n_components : int or "cv"
        A count, or "cv" to choose it by cross-validation.
    scale : bool
        Whether to divide each variable by its standard deviation.
    folds : int, labels, "loo" or a splitter, optional
        As for `eigenfit.pcr`.
    max_components : int, optional
        The most that "cv" tries.

    Attributes
    ----------
    coef_, intercept_
        In the original variables.
    n_components_ : int
        The count in use.
    result_ : PCRResult
        The whole fit, with its errors and components.

    Examples
    --------
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7]
    >>> print(PCR(2).fit(X, y).coef_.round(9))
    [2. 1.]
    """

    def __init__(
        self,
        n_components: int | str = "cv",
        *,
        scale: bool = False,
        folds: Any = None,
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
        folds = min(self.folds, X.shape[0]) if isinstance(self.folds, int) else self.folds
        folds = (folds if groups is None else groups) if isinstance(k, str) else None
        result = pcr(X, y, k, scale=self.scale, folds=folds, max_k=self.max_components)
        self.n_components_ = result.k
        return self._keep(result)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # The few components with most variance need not be those that predict.
        tags.regressor_tags.poor_score = self.n_components != "cv"
        return tags


class PLSRegression(Regressor, cross_decomposition.PLSRegression):
    """`sklearn.cross_decomposition.PLSRegression`, fitted by `eigenfit.pls`.

    Parameters
    ----------
    n_components : int
        How many components.
    scale : bool
        Whether to divide each variable and each target by its standard deviation.
    max_iter, tol, copy
        These change nothing: no iteration is involved, and X is never written to.

    Attributes
    ----------
    result_ : PLSResult
        The whole fit, with VIP, T² and Q. The other attributes are scikit-learn's.

    Examples
    --------
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7]
    >>> print(PLSRegression(2).fit(X, y).predict([[4, 2]]).round(9))
    [10.]
    """

    x_loadings_: np.ndarray
    x_rotations_: np.ndarray
    y_loadings_: np.ndarray
    y_rotations_: np.ndarray
    _y_mean: np.ndarray
    _y_std: np.ndarray

    def __init__(
        self,
        n_components: int = 2,
        *,
        scale: bool = True,
        max_iter: int = 500,
        tol: float = 1e-6,
        copy: bool = True,
    ) -> None:
        super().__init__(n_components, scale=scale, max_iter=max_iter, tol=tol, copy=copy)

    def fit(self, X: Any, y: Any) -> Self:
        """Find the components, and fit y on them."""
        X, y = self._training_rows(X, y)
        n, p = X.shape
        k: Any = self.n_components
        if not (isinstance(k, numbers.Integral) and 1 <= int(k) <= min(n, p)):
            raise ValueError(
                f"n_components={k!r} is impossible with n_samples={n} and n_features={p}. "
                f"It must be a whole number from 1 to {min(n, p)}."
            )
        k = int(k)
        # scikit-learn allows n components of n samples. The last is null.
        self.result_ = pls(X, y, max(1, min(k, n - 1)), scale=self.scale)
        self.coef_, self.intercept_ = self._attributes()
        fit = self.result_.to("numpy")
        y = to_numpy(y).reshape(n, -1)
        spread = y.std(axis=0, ddof=1) * self.scale
        self._y_mean = np.ravel(fit._plane.y_mean.high[0, :])
        self._y_std = np.where(spread > 0, spread, 1)
        own = (
            fit.x_weights,
            fit.x_loadings,
            fit.x_rotations,
            fit.y_loadings / self._y_std[:, None],
        )
        scores = to_numpy(self.result_.transform(X))
        *own_x, self.y_loadings_, self.x_scores_ = (_with_columns(a, k) for a in (*own, scores))
        self.x_weights_, self.x_loadings_, self.x_rotations_ = own_x
        self.y_weights_ = q = self.y_loadings_
        self.y_rotations_ = np.linalg.pinv(q, max(q.shape) * np.finfo(q.dtype).eps).T
        # Each score of y is of what the earlier components have left.
        left = (y - self._y_mean) / self._y_std @ q - self.x_scores_ @ np.triu(q.T @ q, 1)
        self.y_scores_ = ratio(left, np.sum(q * q, axis=0))
        self.n_iter_ = [1] * k
        # Packages that explain a PLS model read these two of scikit-learn's private attributes.
        self._x_mean = np.ravel(fit._plane.x_mean.high[0, :])
        self._x_std = fit.scale
        return self

    def _attributes(self) -> tuple[np.ndarray, Any]:
        """As in scikit-learn, the intercept is the mean of y, for X about its own."""
        fit = self.result_.to("numpy")
        return np.atleast_2d(fit.coef.T).copy(), np.ravel(fit._plane.y_mean.high[0, :]).copy()

    def _edited_prediction(self, rows: Any) -> Any:
        values = affine(
            rows,
            to_numpy(self.result_._plane.x_mean.high[0, :]),
            np.asarray(self.coef_).T,
            self.intercept_,
        )
        return values[..., 0] if self.result_._one_response else values

    @property
    def _n_features_out(self) -> int:
        return int(self.x_rotations_.shape[1])

    def transform(self, X: Any, y: Any = None, copy: bool = True) -> Any:
        """The scores of X, and with `y` also those of y."""
        rows = self._new_rows(X)
        fit = self.result_.to("numpy")
        if np.array_equal(self.x_rotations_, fit.x_rotations):
            scores = self.result_.transform(rows)
        else:
            scores = affine(
                rows, fit._plane.x_mean.high[0, :], self.x_rotations_ / fit.scale[:, None], 0.0
            )
        if y is None:
            return scores
        y = to_numpy(y) if on_device(y) else check_array(y, ensure_2d=False, dtype=FLOATS)
        return scores, (y.reshape(len(y), -1) - self._y_mean) / self._y_std @ self.y_rotations_

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        return self.fit(X, y).transform(X, y)

    def inverse_transform(self, X: Any, y: Any = None) -> Any:
        """The points that have these scores."""
        check_is_fitted(self)
        fit = self.result_.to("numpy")
        points = affine(X, 0.0, self.x_loadings_.T * fit.scale, fit._plane.x_mean.high[0, :])
        if y is None:
            return points
        return points, affine(y, 0.0, self.y_loadings_.T * self._y_std, self._y_mean)

    def predict(self, X: Any, copy: bool = True) -> Any:
        """Fitted values for the rows of X."""
        return super().predict(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
