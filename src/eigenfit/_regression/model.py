"""What the results of all linear models do alike: predict, and give residuals."""

from typing import Any, Protocol

from .._backend import Array
from .._input import Problem
from .._linalg.double_word import DoubleWord
from .._lstsq.model import Hyperplane, block_residuals
from .._result import unwrapped


class LinearFields(Protocol):
    """The fields of a result that is a hyperplane through the means of the data."""

    @property
    def coef(self) -> Array: ...
    @property
    def x_mean(self) -> Array: ...
    @property
    def x_mean_error(self) -> Array: ...
    @property
    def y_mean(self) -> Array: ...
    @property
    def y_mean_error(self) -> Array: ...


def has_one_response(result: LinearFields) -> bool:
    return result.coef.ndim == result.x_mean.ndim


def response_row(result: LinearFields, values: Array) -> Array:
    """A value for each response as (..., 1, m)."""
    return values[..., None, None] if has_one_response(result) else values[..., None, :]


def squeezed(result: LinearFields, matrix: Array) -> Array:
    """Drop the last axis, of responses, if y had none."""
    return unwrapped(matrix[..., 0]) if has_one_response(result) else matrix


def hyperplane(result: LinearFields) -> Hyperplane:
    return Hyperplane(
        result.coef[..., None] if has_one_response(result) else result.coef,
        DoubleWord(result.x_mean[..., None, :], result.x_mean_error[..., None, :]),
        DoubleWord(response_row(result, result.y_mean), response_row(result, result.y_mean_error)),
    )


def hyperplane_fields(
    plane: Hyperplane, intercept: Array, r2: Array, one_response: bool
) -> dict[str, Any]:
    """The other way: a result's fields, in the user's shapes."""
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


def open_rows(result: Any, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, Problem]:
    """The result on the backend of these new rows, and the rows."""
    model, problem = result._open(result.coef, result.x_mean.shape[-1], x, y, weights=weights)
    given, m = problem.source.responses, 1 if has_one_response(result) else result.coef.shape[-1]
    if y is not None and given != m:
        raise ValueError(f"y has {given} responses, but the model has {m}. Pass the same ones.")
    return model, problem


def predictions_of(result: LinearFields, x: Any) -> Array:
    result, problem = open_rows(result, x)
    with problem.source.backend.scope():
        return squeezed(result, problem.source.project(hyperplane(result).prediction()))


def residuals_of(result: LinearFields, x: Any, y: Any) -> Array:
    result, problem = open_rows(result, x, y)
    with problem.source.backend.scope():
        rows = problem.source
        return squeezed(result, rows.map(rows.responses, block_residuals, hyperplane(result)))
