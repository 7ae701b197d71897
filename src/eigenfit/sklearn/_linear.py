"""`LinearRegression`, `Ridge` and `RidgeCV`."""

import numbers
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, RegressorMixin

from eigenfit import moments, ols, ridge_cv
from eigenfit._data.arrays import is_sparse
from eigenfit._engine.backend import refuse_tracked, to_numpy
from eigenfit._models.calibration.ridge import leave_one_out_residuals, ridge_of_each

from ._base import ATTRIBUTES, Regressor, checks_gaps, following, like
from ._parameters import LINEAR_REGRESSION, RIDGE, RIDGE_CV

# Each variable enters and leaves the active set a few times at most; SciPy allows only three.
NNLS_STEPS = 30
# Up to this many penalties, a fit for each takes less time than one decomposition for all.
FEW_PENALTIES = 3


def _weights(sample_weight: Any, X: Any) -> Any:
    is_number = isinstance(sample_weight, numbers.Real)
    refuse_tracked(sample_weight, "sample_weight", ATTRIBUTES)
    return following(np.full(X.shape[0], sample_weight) if is_number else sample_weight, X)


def _non_negative(summary: Any, intercept: bool, alphas: np.ndarray) -> np.ndarray:
    """(m, p). The triangular factor has the rows' sums of squares, and is far smaller."""
    from scipy.optimize import nnls

    p = summary._n_variables
    factor, mean, weight = summary._triangle
    if not intercept:
        factor = np.vstack([factor, np.sqrt(weight) * mean.high])
    coef = []
    for y, alpha in zip(factor[:, p:].T, np.broadcast_to(alphas, factor.shape[1] - p), strict=True):
        x = np.vstack([factor[:, :p], np.sqrt(alpha) * np.eye(p * bool(alpha), p)])
        # The solver's tolerance is absolute, so every column gets unit length. Unlike their largest
        # entries, lengths are the same in any factor, and so is the choice among equal fits.
        lengths = np.hypot.reduce(x, axis=0), np.hypot.reduce(y)
        sizes, unit = (np.where(a > 0, a, 1.0) for a in lengths)
        found = nnls(x / sizes, np.pad(y / unit, (0, len(x) - len(y))), maxiter=NNLS_STEPS * p)[0]
        coef.append(found * unit / sizes)
    return np.array(coef)


class _Linear(Regressor):
    fit_intercept: bool

    def _is_special(self, X: Any, weights: Any) -> bool:
        """Whether `ols` cannot make the fit: it is constrained, or has only a mean to go on."""
        rows = X.shape[0] if weights is None else np.count_nonzero(to_numpy(weights))
        return bool(getattr(self, "positive", False) or (rows == 1 and self.fit_intercept))

    def _fit_summary(self, X: Any, y: Any, weights: Any, alphas: Any, is_vector: bool) -> None:
        summary = moments(X, y, weights=weights).to("numpy")
        if not summary.n_samples:
            raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
        p = summary._n_variables
        coef = _non_negative(summary, self.fit_intercept, alphas)
        mean = summary._triangle.mean.high[0]
        intercept = (mean[p:] - coef @ mean[:p]) * self.fit_intercept
        coef, intercept = (a.astype(summary._dtype) for a in (coef, intercept))
        self.coef_ = coef[0] if is_vector else coef
        self.intercept_ = intercept[0] if y.ndim == 1 else intercept

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        return tags


class LinearRegression(_Linear):
    """`sklearn.linear_model.LinearRegression`, fitted by `eigenfit.ols`.

    Parameters
    ----------
    fit_intercept : bool
        Whether to fit a constant term.
    positive : bool
        Whether to keep every coefficient at zero or above.
    copy_X, tol, n_jobs
        These change nothing: X is never written to, the fit is exact, and BLAS's limit sets the
        threads.

    Attributes
    ----------
    result_ : OLSResult
        The whole fit, with standard errors and tests. There is none with `positive=True` or a
        single row. The other attributes are scikit-learn's.

    Examples
    --------
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7]
    >>> print(LinearRegression().fit(X, y).coef_.round(9))
    [2. 1.]
    """

    _allowed = LINEAR_REGRESSION

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive

    @checks_gaps
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y on X, with an optional weight for each row."""
        X, y = self._training_rows(X, y)
        weights = _weights(sample_weight, X)
        if self._is_special(X, weights):
            self._fit_summary(X, y, weights, 0.0, y.ndim == 1)
            self.rank_ = None if self.positive else 0
        else:
            self._keep(ols(X, y, intercept=self.fit_intercept, weights=weights))
            self.rank_ = int(self.result_.rank)
        return self._placed_beside(X)

    @property
    def singular_(self) -> Any:
        """The singular values of the centred, weighted X."""
        if self.rank_ == 0 and not hasattr(self, "result_"):
            return like(np.zeros(1), self.coef_)
        fit = self.result_.to("numpy")._solution.fit
        inverses = np.linalg.svd(fit.whitener / fit.spread.T, compute_uv=False)
        values = np.zeros_like(inverses)
        values[: self.rank_] = fit.root_weight[0] / inverses[: self.rank_][::-1]
        return like(values[: int(fit.n_samples)], self.coef_)


class _Penalised(_Linear):
    def _attributes(self) -> tuple[np.ndarray, Any]:
        """scikit-learn's ridge gives a single column of y a vector's coefficients."""
        coef, intercept = super()._attributes()
        return coef[0] if coef.shape[:-1] == (1,) else coef, intercept

    def predict(self, X: Any) -> Any:
        """Fitted values for the rows of X."""
        values = super().predict(X)
        return values[:, 0] if values.ndim > to_numpy(self.coef_).ndim else values

    def _fit_penalties(self, X: Any, y: Any, weights: Any, alpha: Any) -> Self:
        """With one penalty, or one for each response."""
        alphas = np.ravel(to_numpy(alpha))
        m = y.shape[1] if y.ndim > 1 else 1
        if len(alphas) not in (1, m):
            raise ValueError(
                f"There are {len(alphas)} penalties for {m} targets. Pass one, or {m}."
            )
        if self._is_special(X, weights):
            self._fit_summary(X, y, weights, alphas, m == 1)
            return self
        fit = partial(ols, X, intercept=self.fit_intercept, weights=weights)
        if len(distinct := np.unique(alphas)) == 1:
            return self._keep(fit(y, ridge=float(distinct[0])))
        are_many = len(distinct) > FEW_PENALTIES and distinct[0] > 0 and not is_sparse(X)
        if are_many and (found := ridge_of_each(X, y, alphas, self.fit_intercept, weights)):
            self.coef_ = found[0].T
            self.intercept_ = found[1]
            return self
        fits = [fit(to_numpy(y)[:, alphas == a], ridge=float(a)).to("numpy") for a in distinct]
        places = np.argsort(np.argsort(alphas, kind="stable"))
        self.coef_ = np.concatenate([part.coef.T for part in fits])[places]
        self.intercept_ = np.concatenate([part.intercept for part in fits])[places]
        return self


class Ridge(_Penalised):
    """`sklearn.linear_model.Ridge`, fitted by `eigenfit.ols`.

    Parameters
    ----------
    alpha : float or array
        The penalty on the squared coefficients, or one for each target.
    fit_intercept : bool
        Whether to fit a constant term, which is not penalised.
    positive : bool
        Whether to keep every coefficient at zero or above.
    copy_X, max_iter, tol, solver, random_state
        These change nothing: X is never written to, and the fit is exact.

    Attributes
    ----------
    result_ : OLSResult
        The whole fit. There is none with `positive=True`, a single row, or penalties that differ.
        The other attributes are scikit-learn's.

    Examples
    --------
    >>> print(Ridge(alpha=2.0).fit([[0], [1], [2]], [0, 1, 2]).coef_.round(9))
    [0.5]
    """

    _allowed = RIDGE

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    @checks_gaps
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit y on X, with an optional weight for each row."""
        X, y = self._training_rows(X, y)
        self.solver_ = "cholesky" if self.solver == "auto" else self.solver
        self.n_iter_ = 1
        return self._fit_penalties(X, y, _weights(sample_weight, X), self.alpha)._placed_beside(X)


class _Identity(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that have been made already."""

    def predict(self, predictions: Any) -> Any:
        return predictions


class RidgeCV(_Penalised):
    """`sklearn.linear_model.RidgeCV`, fitted by `eigenfit.ridge_cv`.

    Parameters
    ----------
    alphas : array
        The penalties to try.
    fit_intercept : bool
        Whether to fit a constant term, which is not penalised.
    scoring : str or callable, optional
        By default the mean squared error, where targets count in their own units; with `cv`, R².
    cv : int or a splitter, optional
        The folds of a grid search. By default each row is left out in turn, without refitting.
    gcv_mode : str, optional
        It changes nothing, since leaving one out is exact.
    store_cv_results : bool
        Whether to keep each row's squared error, or with `scoring` its prediction.
    alpha_per_target : bool
        Whether each target chooses its own penalty.

    Attributes
    ----------
    result_ : OLSResult
        The fit at `alpha_`, if the targets share one. The other attributes are scikit-learn's.

    Examples
    --------
    >>> X, y = [[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7]
    >>> print(RidgeCV(alphas=[0.01, 1, 100]).fit(X, y).alpha_)
    0.01
    """

    _allowed = RIDGE_CV

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    @checks_gaps
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `alpha_`, and fit y on X with it. `params`, such as groups, go to the splitter."""
        if params and self.cv is None:
            raise TypeError(f"{', '.join(params)} is for a splitter. Pass cv=, or leave it out.")
        rows, y = self._training_rows(X, y)
        weights = _weights(sample_weight, rows)
        alphas = np.ravel(to_numpy(self.alphas))
        if self.cv is not None:
            self._search(X, y, weights, alphas, params)
        else:
            scores = self._leave_one_out(rows, y, weights, alphas)
            self.alpha_ = alphas[scores.argmax(axis=0)]
            self.best_score_ = scores.max(axis=0)
        return self._fit_penalties(rows, y, weights, self.alpha_)._placed_beside(X)

    def _search(self, X: Any, y: Any, weights: Any, alphas: np.ndarray, params: Any) -> None:
        from sklearn.model_selection import GridSearchCV

        if self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None. Leave one out.")
        options = {"cv": self.cv, "scoring": self.scoring, "refit": False}
        ridge = Ridge(fit_intercept=self.fit_intercept)
        if get_config()["enable_metadata_routing"]:
            ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(ridge, {"alpha": alphas}, **options)
        search.fit(X, y, **params, **({} if weights is None else {"sample_weight": weights}))
        self.alpha_ = search.best_params_["alpha"]
        self.best_score_ = search.best_score_

    def _leave_one_out(self, X: Any, y: Any, weights: Any, alphas: np.ndarray) -> np.ndarray:
        """The score of each penalty, for each target if they choose their own."""
        is_each = self.alpha_per_target and y.ndim > 1 and y.shape[1] > 1
        options = {"intercept": self.fit_intercept, "weights": weights}
        w = np.ones(y.shape[0]) if weights is None else to_numpy(weights)
        if self.scoring is None and not self.store_cv_results:
            fit = ridge_cv(X, y, alphas, folds="loo", per_response=is_each, **options)
            return np.asarray(-to_numpy(fit.cv_mse) * w.mean())
        y = to_numpy(y)
        residuals = leave_one_out_residuals(X, y, alphas, **options)
        if self.scoring is None:
            results = residuals**2 * w[:, None, None]
            scores = -results.mean(axis=0 if is_each else (0, 2))
        else:
            from sklearn.metrics import get_scorer

            results = y.reshape(len(y), 1, -1) - residuals
            scorer = get_scorer(self.scoring)
            score = partial(
                scorer, _Identity(), **({} if weights is None else {"sample_weight": w})
            )
            scores = np.array(
                [
                    [*map(score, predicted.T, y.T)]
                    if is_each
                    else score(predicted.reshape(y.shape), y)
                    for predicted in results.swapaxes(0, 1)
                ]
            )
        if self.store_cv_results:
            self.cv_results_ = results.mT if y.ndim > 1 else results[..., 0]
        return np.asarray(scores)
