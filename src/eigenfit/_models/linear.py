"""What all linear models share: a hyperplane through the means of the data, and new rows for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from eigenfit._core.lstsq.model import Hyperplane, block_residuals
from eigenfit._data import Origin
from eigenfit._data.levels import Factor, Levels
from eigenfit._data.members import Members
from eigenfit._engine.backend import Array, Native, backend_of, namespace
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import beside, largest, take_sorted, total
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.primitives.blocks import Block, row_weights
from eigenfit._engine.sources import Source
from eigenfit._models.hints import A

from .affine import projected
from .result import Result, mean_plus, unwrapped, variable_names


def predictions_in_graph(
    x: Native, _: bool, one_response: bool, coef: Array, *means: Array
) -> Native:
    plane = Hyperplane(coef, DoubleWord(*means[:2]), DoubleWord(*means[2:4]))
    values = projected(x, plane.prediction())
    return values[..., 0] if one_response else values


class Linear(Result[A]):
    if TYPE_CHECKING:

        @property
        def _plane(self) -> Hyperplane: ...
        @property
        def _one_response(self) -> bool:
            """Whether y had no axis of responses."""

    @property
    def _grouping(self) -> Levels | None:
        """The labels of the batch's members, if they have any."""
        return None

    @property
    def _member_labels(self) -> Members | None:
        if (grouping := self._grouping) is None:
            return super()._member_labels
        return Members.of_levels(replace(grouping, names=tuple(grouping.titles("group"))))

    @property
    def _n_predictors(self) -> int:
        return self._plane.coef.shape[-2]

    @property
    def _n_responses(self) -> int:
        return self._plane.coef.shape[-1]

    def _squeezed(self, values: Array) -> Native:
        """Without the last axis, of responses, if y had none."""
        return unwrapped(values[..., 0]) if self._one_response else values

    # New rows

    def _layout(self, method: str) -> tuple[int | None, bool, int]:
        """See `per_sample`."""
        length = None if self._n_predictors == 1 else self._n_predictors
        return length, False, self.ok.ndim * (self._grouping is None)

    def _rows(
        self, x: Any, y: Any = None, weights: Any = None, factors: Sequence[Factor] = ()
    ) -> tuple[Self, Source]:
        """This result on the backend of these new rows, and the rows."""
        per_row = {"weights": weights, "factors": factors, "centred": True}
        fit, problem = self._open(self._plane.coef, self._n_predictors, x, y, "x", **per_row)
        given = problem.source.responses
        if y is not None and given != self._n_responses:
            raise ValueError(
                f"y has {given} responses, but the model has {self._n_responses}. "
                "Pass the same ones."
            )
        problem.check_weights()
        return fit, problem.source

    def _predictions(self, rows: Source) -> Array:
        return rows.project(self._plane.prediction())

    def _residuals(self, rows: Source) -> Array:
        return rows.map(rows.responses, block_residuals, self._plane)

    def _score(self, rows: Source, effects: Array | None = None) -> Array:
        """R², (..., 1, m), with any `effects` added to the predictions."""
        xp = rows.backend.xp
        m = rows.responses
        columns = widened(rows.gather(_scored_columns, self._plane))
        residuals = columns[..., :m] if effects is None else columns[..., :m] - effects
        y = columns[..., m:-1]
        shares = columns[..., -1:] / total(columns[..., -1:])
        # Measuring y from one of its rows makes a constant exactly zero.
        y = y - take_sorted(y, xp.argmax(shares, axis=-2, keepdims=True), -2)
        parts = [xp.where(shares > 0, part, 0.0) for part in (residuals, y - total(shares * y, -2))]
        unit = largest(abs(parts[1]), -2)
        left, whole = (total(shares * (part / unit) ** 2, -2) for part in parts)
        return rows.backend.cast(1 - left / whole, rows.dtype)

    # Names for tables

    @property
    def _response_names(self) -> Sequence[Any]:
        return self.labels.responses or [f"y{i}" for i in range(self._n_responses)]

    @property
    def _variable_names(self) -> Sequence[Any]:
        return variable_names(self.labels, self._n_predictors)

    @property
    def _term_names(self) -> list[Any]:
        """The intercept's, and then the variables'."""
        names = self._variable_names
        return ["(intercept)" if "intercept" in names else "intercept", *names]

    def _row_keys(self, terms: Sequence[Any]) -> dict[str, np.ndarray]:
        """The labels for a row for each member of the batch, response and term, in that order."""
        responses = np.array(self._response_names, object)
        taken = ["term"] if self._one_response else ["term", "response"]
        members = self._member_keys(len(responses) * len(terms))
        keys = {title + "_" * (title in taken): labels for title, labels in members.items()}
        if not self._one_response:
            keys["response"] = np.tile(responses.repeat(len(terms)), self.ok.size)
        return keys | {"term": np.tile(np.array(terms, object), self.ok.size * len(responses))}


def _scored_columns(block: Block, plane: Hyperplane) -> Array:
    columns = (block_residuals(block, plane), block.y, row_weights(block))
    xp = namespace(columns[0])
    rows = columns[0].shape[:-1]
    return beside(*(xp.broadcast_to(part, (*rows, part.shape[-1])) for part in columns))


def moved_to(plane: Hyperplane, origin: Origin) -> tuple[Hyperplane, Array]:
    """For the same rows with `origin` added: the plane, and the change in its intercept."""
    backend = backend_of(plane.coef)
    # Fitted apart, the responses are the members of a batch.
    y_origin = origin.y[:, None, None] if len(origin.y) > plane.coef.shape[-1] else origin.y
    coef = widened(plane.coef)
    x, y = (backend.from_numpy(part, coef.dtype) for part in (origin.x, y_origin))
    means = mean_plus(plane.x_mean, origin.x), mean_plus(plane.y_mean, y_origin)
    return Hyperplane(plane.coef, *means), y - total(x[:, None] * coef, -2)
