"""`LinearRegression`, `Ridge` and `RidgeCV`."""

import numbers
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from .. import ols, ridge_cv
from .._backend import to_numpy
from .._calibration.ridge import leave_one_out_residuals
from ._base import Regressor


def _weights(sample_weight: Any, X: Any) -> Any:
    is_number = isinstance(sample_weight, numbers.Real)
    return np.full(X.shape[0], sample_weight) if is_number else sample_weight


class LinearRegression(Regressor):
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
        result = ols(X, y, intercept=self.fit_intercept, weights=_weights(sample_weight, X))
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


class _Penalised(Regressor):
    fit_intercept: bool

    def _attributes(self) -> tuple[np.ndarray, Any]:
        """scikit-learn's ridge gives a single column of y a vector's coefficients."""
        coef, intercept = super()._attributes()
        return coef[0] if coef.shape[:-1] == (1,) else coef, intercept

    def predict(self, X: Any) -> Any:
        values = super().predict(X)
        return values[:, 0] if values.ndim > np.ndim(self.coef_) else values

    def _fit_penalties(self, X: Any, y: Any, weights: Any, alpha: Any) -> Self:
        """With one penalty, or one for each response."""
        alphas, m = np.ravel(to_numpy(alpha)), y.shape[1] if y.ndim > 1 else 1
        if len(alphas) not in (1, m):
            raise ValueError(
                f"There are {len(alphas)} penalties for {m} targets. Pass one, or {m}."
            )
        fit = partial(ols, X, intercept=self.fit_intercept, weights=weights)
        if len(distinct := np.unique(alphas)) == 1:
            return self._keep(fit(y, ridge=float(distinct[0])))
        self.__dict__.pop("result_", None)
        fits = [
            fit(y[:, np.flatnonzero(alphas == a)], ridge=float(a)).to("numpy") for a in distinct
        ]
        places = np.argsort(np.argsort(alphas, kind="stable"))
        self.coef_ = np.concatenate([part.coef.T for part in fits])[places]
        self.intercept_ = np.concatenate([part.intercept for part in fits])[places]
        return self


class Ridge(_Penalised):
    """`sklearn.linear_model.Ridge`, fitted by `eigenfit.ols`.

    The fit is exact, so `solver`, `tol`, `max_iter` and `random_state` change nothing.
    """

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.positive:
            raise ValueError("positive=True is not supported. Use scikit-learn's own estimator.")
        X, y = self._training_rows(X, y)
        self.n_iter_ = 1
        return self._fit_penalties(X, y, _weights(sample_weight, X), self.alpha)


class _Identity(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that have been made already."""

    def predict(self, predictions: Any) -> Any:
        return predictions


class RidgeCV(_Penalised):
    """`sklearn.linear_model.RidgeCV`. Leaving one out is exact, so `gcv_mode` changes nothing.

    As there, `cv` runs a grid search that scores by R², and targets count in their own units.
    """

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, y = self._training_rows(X, y)
        weights, alphas = _weights(sample_weight, rows), np.ravel(to_numpy(self.alphas))
        if self.cv is not None:
            self._search(X, y, weights, alphas)
        else:
            scores = self._leave_one_out(rows, y, weights, alphas)
            self.alpha_, self.best_score_ = alphas[scores.argmax(axis=0)], scores.max(axis=0)
        return self._fit_penalties(rows, y, weights, self.alpha_)

    def _search(self, X: Any, y: Any, weights: Any, alphas: np.ndarray) -> None:
        from sklearn.model_selection import GridSearchCV

        if self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None. Leave one out.")
        options = {"cv": self.cv, "scoring": self.scoring, "refit": False}
        search = GridSearchCV(Ridge(fit_intercept=self.fit_intercept), {"alpha": alphas}, **options)
        search.fit(X, y, **({} if weights is None else {"sample_weight": weights}))
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_

    def _leave_one_out(self, X: Any, y: Any, weights: Any, alphas: np.ndarray) -> np.ndarray:
        """The score of each penalty, for each target if they choose their own."""
        is_each = self.alpha_per_target and y.ndim > 1 and y.shape[1] > 1
        options = {"intercept": self.fit_intercept, "weights": weights}
        w = np.ones(y.shape[0]) if weights is None else to_numpy(weights)
        if self.scoring is None and not self.store_cv_results:
            fit = ridge_cv(X, y, alphas, per_response=is_each, **options)
            return np.asarray(-to_numpy(fit.cv_mse) * w.mean())
        y = to_numpy(y)
        residuals = leave_one_out_residuals(X, y, alphas, **options)
        if self.scoring is None:
            results = residuals**2 * w[:, None, None]
            scores = -results.mean(axis=0 if is_each else (0, 2))
        else:
            from sklearn.metrics import get_scorer

            results, scorer = y.reshape(len(y), 1, -1) - residuals, get_scorer(self.scoring)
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
