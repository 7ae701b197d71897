"""What the results of all linear models share: a hyperplane through the means of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from eigenfit._core.lstsq.model import Hyperplane, block_residuals
from eigenfit._data import Origin
from eigenfit._data.levels import Factor
from eigenfit._engine.backend import Array, Native, namespace
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.entries import largest, total
from eigenfit._engine.linalg.matrices import beside, take_sorted
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.primitives.blocks import Block, row_weights
from eigenfit._engine.sources import Source
from eigenfit._models.affine import affine, projected
from eigenfit._models.result import Result, unwrapped

GRAPH_FIELDS = ("ok", "coef", "x_mean", "x_mean_error", "y_mean", "y_mean_error")


def predictions_in_graph(fit: "LinearResult", x: Native, _: bool) -> Native:
    return fit._squeezed(projected(x, fit._plane.prediction()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearResult(Result):
    coef: Native
    """The slope on each predictor: (..., p), or (..., p, m) for several responses."""
    intercept: Native
    """The fitted value where every predictor is zero: (...), or (..., m)."""
    r2: Native
    """The share of y's variation explained in the training rows, and NaN if it has none."""
    n_samples: Any
    """The rows of positive weight."""
    x_mean: Native
    x_mean_error: Native
    y_mean: Native
    y_mean_error: Native

    @affine(predictions_in_graph, *GRAPH_FIELDS)
    def predict(self, x: Any) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name."""
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return fit._squeezed(fit._predictions(rows))

    def residuals(self, x: Any, y: Any) -> Native:
        """`y - predict(x)`."""
        fit, rows = self._rows(x, required(y))
        with rows.backend.scope():
            return fit._squeezed(fit._residuals(rows))

    def score(self, x: Any, y: Any, *, weights: Any = None) -> Native:
        """R² on these rows, about their own mean, for each response. It can be negative."""
        fit, rows = self._rows(x, required(y), weights)
        with rows.backend.scope():
            return fit._squeezed(fit._score(rows)[..., 0, :])

    def _predictions(self, rows: Source) -> Array:
        return rows.project(self._plane.prediction())

    def _residuals(self, rows: Source) -> Array:
        return rows.map(rows.responses, block_residuals, self._plane)

    def _score(self, rows: Source, effects: Array | None = None) -> Array:
        """(..., 1, m), with any `effects` added to the predictions."""
        xp, m = rows.backend.xp, rows.responses
        columns = widened(rows.gather(_scored_columns, self._plane))
        residuals, y, weights = columns[..., :m], columns[..., m:-1], columns[..., -1:]
        residuals = residuals if effects is None else residuals - effects
        shares = weights / total(weights)
        # Measuring y from one of its rows makes a constant exactly zero.
        y = y - take_sorted(y, xp.argmax(shares, axis=-2, keepdims=True), -2)
        parts = [xp.where(shares > 0, part, 0.0) for part in (residuals, y - total(shares * y, -2))]
        unit = largest(abs(parts[1]), -2)
        left, whole = (total(shares * (part / unit) ** 2, -2) for part in parts)
        return rows.backend.cast(1 - left / whole, rows.dtype)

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

    def _with_origin(self, origin: Origin) -> Self:
        means = self._mean_plus("x_mean", origin.x) | self._mean_plus("y_mean", origin.y)
        return replace(
            self, **means, intercept=self._squeezed(self._intercept_at(origin)[..., 0, :])
        )

    def _intercept_at(self, origin: Origin) -> Array:
        """(..., 1, m), once the rows have `origin` added."""
        backend, coef = self._backend, widened(self._plane.coef)
        x, y = (backend.from_numpy(part, coef.dtype) for part in origin)
        # Fitted apart, the responses are the members of a batch.
        y = y[:, None, None] if self._one_response and y.shape[0] > 1 else y
        change = y - total(x[:, None] * coef, -2)
        return backend.cast(self._intercept_row + change, self.coef.dtype)

    @property
    def _intercept_row(self) -> Array:
        return self._response_row(self.intercept)

    def _rows(
        self, x: Any, y: Any = None, weights: Any = None, factors: Sequence[Factor] = ()
    ) -> tuple[Self, Source]:
        """This result on the backend of these new rows, and the rows."""
        per_row = {"weights": weights, "factors": factors, "centred": True}
        fit, problem = self._open(self.coef, self.x_mean.shape[-1], x, y, "x", **per_row)
        given, m = problem.source.responses, 1 if self._one_response else self.coef.shape[-1]
        if y is not None and given != m:
            raise ValueError(f"y has {given} responses, but the model has {m}. Pass the same ones.")
        problem.check_weights()
        return fit, problem.source


def required(y: Any) -> Any:
    if y is None:
        raise TypeError("y is None. Pass the response, with one value for each row of x.")
    return y


def _scored_columns(block: Block, plane: Hyperplane) -> Array:
    columns = (block_residuals(block, plane), block.y, row_weights(block))
    xp, rows = namespace(columns[0]), columns[0].shape[:-1]
    return beside(*(xp.broadcast_to(part, (*rows, part.shape[-1])) for part in columns))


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
