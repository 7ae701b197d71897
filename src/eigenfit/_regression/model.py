"""The fields of a regression, and what follows from them without distribution theory."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._backend import Array, move
from .._input import Problem
from .._kernels.condition import condition_number, wide_ridge_condition
from .._kernels.pairs import Pair
from .._kernels.plane import Plane, block_residuals
from .._result import Result, scoped, solver_name, static, unwrapped
from .._solvers.least_squares import SOLVER_NAMES


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel(Result):
    """A plane through the means of the data."""

    coef: Array
    """(..., p), or (..., p, m) for several responses."""
    intercept: Array
    x_mean: Array
    x_mean_error: Array
    """What rounding took from `x_mean`; it keeps predictions right under large offsets."""
    y_mean: Array
    y_mean_error: Array
    n_samples: Array
    """The rows of positive weight."""

    @property
    def _one_response(self) -> bool:
        return bool(self.coef.ndim == self.ok.ndim + 1)

    def _as_row(self, per_response: Array) -> Array:
        """A value for each response as (..., 1, m)."""
        return per_response[..., None, None] if self._one_response else per_response[..., None, :]

    def _squeezed(self, matrix: Array) -> Array:
        """Drop the last axis, of responses, if y had none."""
        return unwrapped(matrix[..., 0]) if self._one_response else matrix

    @property
    def _coef_matrix(self) -> Array:
        return self.coef[..., None] if self._one_response else self.coef

    @property
    def _means(self) -> tuple[Pair, Pair]:
        return (
            Pair(self.x_mean[..., None, :], self.x_mean_error[..., None, :]),
            Pair(self._as_row(self.y_mean), self._as_row(self.y_mean_error)),
        )

    def _rows(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Self, Problem]:
        model, problem = self._open(self.coef, self.x_mean.shape[-1], x, y, weights=weights)
        responses = self._coef_matrix.shape[-1]
        if y is not None and problem.source.data.y.shape[-1] != responses:
            raise ValueError(
                f"y has {problem.source.data.y.shape[-1]} responses, but the model has "
                f"{responses}. Pass the same responses."
            )
        return model, problem

    @scoped
    def _fitted(self, problem: Problem) -> Array:
        coef, (x_mean, y_mean) = self._coef_matrix, self._means
        level = y_mean.high + (y_mean.low - x_mean.low @ coef)
        return problem.source.project(x_mean.high, coef, level)

    def predict(self, x: Any) -> Array:
        """Fitted values for the rows of `x`. A frame's columns are matched by name."""
        model, problem = self._rows(x)
        return model._squeezed(model._fitted(problem))

    def residuals(self, x: Any, y: Any) -> Array:
        """`y - predict(x)`."""
        model, problem = self._rows(x, y)
        with model._backend.scope():
            surface = (model._coef_matrix, *model._means)
            width = surface[0].shape[-1]
            return model._squeezed(problem.source.map(block_residuals, *surface, width=width))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquaresModel(LinearModel):
    rank: Array
    """Of the centred design, not counting the intercept."""
    df_resid: Array
    n_dropped: Array
    """The rows that `missing="drop"` left out."""
    r2: Array
    """The share of y's variation explained, and NaN if it has none. See `has_constant`."""
    has_constant: Array
    """Whether there is an intercept, or the columns can make one. If not, R² is about zero."""
    residual_rms: Array
    y_rms: Array
    """Weighted root mean squares of the residuals, and of the variation that R² is a share of."""
    x_spread: Array
    whitener: Array
    """Makes the columns of `(x - x_mean) / x_spread` uncorrelated, with unit mean square."""
    identified: Array
    """For each coefficient, and last the intercept: whether the data determines it."""
    span: Array | None
    """For a deficient design: an orthonormal basis for the rows of `(x - x_mean) / x_size`."""
    x_size: Array | None
    rank_threshold: Array | None
    ridge: Array | None
    """For a wide ridge fit, whose whitener covers only the span of the rows: the penalty."""
    root_weight: Array
    """The square root of the total weight."""
    log_weight: Array
    solver_code: Array
    has_intercept: bool = static()
    is_weighted: bool = static()

    def _float(self, counts: Array) -> Array:
        """A count for each problem as floats, (..., 1, 1)."""
        counts = np.asarray(counts) if isinstance(counts, int) else counts
        return move(counts, self._backend, self.coef.dtype)[..., None, None]

    def _per_response(self, row: Array) -> Array:
        return self._squeezed(row[..., 0, :])

    @property
    def _plane(self) -> Plane:
        x_mean, y_mean = self._means
        return Plane(
            self._coef_matrix,
            y_mean,
            self._as_row(self.residual_rms),
            x_mean,
            self.x_spread[..., None, :],
            self.whitener,
            self.root_weight[..., None, None],
            self.has_intercept,
        )

    @property
    def _unexplained(self) -> Array:
        xp, y_rms = self._backend.xp, self._as_row(self.y_rms)
        return (self._as_row(self.residual_rms) / xp.where(y_rms > 0, y_rms, xp.nan)) ** 2

    @property
    @scoped
    def condition(self) -> Array:
        """The condition number of the centred, scaled design; infinite if it is deficient."""
        xp, plane = self._backend.xp, self._plane
        condition = condition_number(self.whitener, self.rank[..., None, None])
        if self.ridge is not None:
            ridge = self.ridge[..., None, None]
            roots = xp.sqrt(ridge) / plane.root_weight / plane.spread
            condition = xp.where(ridge == 0, condition, wide_ridge_condition(self.whitener, roots))
        return unwrapped(xp.where(self.ok, condition[..., 0, 0], xp.nan))

    @property
    def solver(self) -> str:
        """How the fit was found; in a batch, for its hardest member."""
        return solver_name(self.solver_code, SOLVER_NAMES, np.max)
