"""What the results of all linear models share: a hyperplane through the means of the data."""

from dataclasses import dataclass
from typing import Any, Self

from .._backend import Array, Native
from .._linalg.double_word import DoubleWord
from .._lstsq.model import Hyperplane, block_residuals
from .._result import Result, unwrapped
from .._sources import Source


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearResult(Result):
    coef: Native
    """(..., p), or (..., p, m) for several responses."""
    intercept: Native
    r2: Native
    """The share of y's variation explained in the training rows, and NaN if it has none."""
    n_samples: Any
    """The rows of positive weight."""
    x_mean: Native
    x_mean_error: Native
    y_mean: Native
    y_mean_error: Native

    def predict(self, x: Any) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name."""
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return fit._squeezed(rows.project(fit._plane.prediction()))

    def residuals(self, x: Any, y: Any) -> Native:
        """`y - predict(x)`."""
        fit, rows = self._rows(x, y)
        with rows.backend.scope():
            return fit._squeezed(rows.map(rows.responses, block_residuals, fit._plane))

    @property
    def _one_response(self) -> bool:
        return bool(self.coef.ndim == self.x_mean.ndim)

    def _response_row(self, values: Array) -> Array:
        """A value for each response as (..., 1, m)."""
        return values[..., None, None] if self._one_response else values[..., None, :]

    def _squeezed(self, matrix: Array) -> Native:
        """Drop the last axis, of responses, if y had none."""
        return unwrapped(matrix[..., 0]) if self._one_response else matrix

    @property
    def _plane(self) -> Hyperplane:
        x_mean = DoubleWord(self.x_mean[..., None, :], self.x_mean_error[..., None, :])
        y_mean = DoubleWord(self._response_row(self.y_mean), self._response_row(self.y_mean_error))
        return Hyperplane(self.coef[..., None] if self._one_response else self.coef, x_mean, y_mean)

    def _rows(self, x: Any, y: Any = None, weights: Any = None) -> tuple[Self, Source]:
        """This result on the backend of these new rows, and the rows."""
        fit, problem = self._open(self.coef, self.x_mean.shape[-1], x, y, weights=weights)
        given, m = problem.source.responses, 1 if self._one_response else self.coef.shape[-1]
        if y is not None and given != m:
            raise ValueError(f"y has {given} responses, but the model has {m}. Pass the same ones.")
        problem.check_weights()
        return fit, problem.source


def hyperplane_fields(
    plane: Hyperplane, intercept: Array, r2: Array, one_response: bool
) -> dict[str, Any]:
    """The fields of a `LinearResult`, in the user's shapes."""
    responses = 0 if one_response else slice(None)
    return {
        "coef": plane.coef[..., responses],
        "intercept": intercept[..., 0, responses],
        "r2": r2[..., 0, responses],
        "x_mean": plane.x_mean.high[..., 0, :],
        "x_mean_error": plane.x_mean.low[..., 0, :],
        "y_mean": plane.y_mean.high[..., 0, responses],
        "y_mean_error": plane.y_mean.low[..., 0, responses],
    }
