"""The result of `ols` and `lm`."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import numpy as np

from eigenfit._data.members import Members
from eigenfit._data.options import check_choice
from eigenfit._engine.backend import Array, Native, eager, entry, picking, to_numpy
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.sources import Source
from eigenfit._models.affine import affine
from eigenfit._models.hints import A, on_rows
from eigenfit._models.linear import predictions_in_graph
from eigenfit._models.one_sample import per_sample
from eigenfit._models.result import scoped, scoped_property, unwrapped

from . import inference
from .contrasts import test_contrast
from .diagnostics import (
    Deletion,
    Interval,
    Scale,
    block_half_width,
    block_hat_values,
    deletion_statistic,
    leverage_from_rows,
)
from .hypothesis import read_hypothesis
from .means import Means, predicted_means
from .moderation import moderated
from .properties import LeastSquares
from .rows import Compute, NewRows, new_rows
from .solution import Regression
from .tested import Contrast


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OLSResult(LeastSquares[A]):
    """A least-squares fit. It is frozen and holds no training rows.

    Methods that take rows need `weights` too if the fit had them and the answer depends on them,
    and likewise the labels `by` or `absorb`. A frame supplies labels from its columns of the same
    names. For a fit from `lm` it also supplies y, and weights that were named.
    """

    @entry
    def __getitem__(self, member: Any) -> Self:
        """One member of a batch; or if this is not one, one of its responses, by name or place."""
        solution = self._solution
        if self.ok.ndim or solution.about.one_response:
            return super().__getitem__(member)
        names = self.labels.responses or range(solution._n_responses)
        place = Members(("response",), (np.array(names, object),), (None,)).place_of(member)
        with self._backend.scope():
            return replace(self, _solution=solution._of_response(place))

    # Groups and absorbed effects

    @property
    @eager
    def groups(self) -> np.ndarray | None:
        """With `by`: the label of each member of the batch, or a tuple of them."""
        if (grouping := self._solution.about.grouping) is None:
            return None
        first, *others = grouping.columns
        return np.fromiter(grouping.keys(), object) if others else first.copy()

    @property
    def n_unlabelled(self) -> int:
        """With `by`: the rows that were dropped for lack of a group."""
        return self._solution.about.n_unlabelled

    @picking
    def within_r2(self) -> Native | None:
        """With absorbed effects: the share that x explains of the variation that they leave."""
        absorbed = self._solution.absorbed
        return None if absorbed is None else self._last(absorbed.r2)

    @property
    def n_singletons(self) -> int:
        """The rows left out because an absorbed effect would have fitted them exactly."""
        absorbed = self._solution.absorbed
        return 0 if absorbed is None else absorbed.n_singletons

    def effects(self) -> dict[str, Any]:
        """For each absorbed factor, a frame of its levels' effects, to be added to `x @ coef`.

        The factor with most levels carries the overall level. Each other averages zero over the
        rows of each connected set, so effects can be compared only within one.
        """
        solution = self._on_host
        if solution.absorbed is None:
            raise ValueError(
                "This fit absorbed no effects. Fit with absorb=, or with y ~ x | group."
            )
        coef, x_mean, y_mean = widened(solution._plane)
        level = (y_mean.high - x_mean.high @ coef) + (y_mean.low - x_mean.low @ coef)
        names = ["effect"] if solution.about.one_response else solution._response_names
        return solution.absorbed._frames(np.asarray(level), names)

    # Tests

    @scoped
    def vif(self) -> A:
        """The factor by which collinearity inflates each coefficient's variance: 1 / (1 - R²).

        That R² is of its column on the others: uncentred without an intercept, and within any
        absorbed effects. The factor is infinite for a coefficient that is not identified.
        """
        return cast(A, inference.inflation(self._solution))

    @scoped
    def test(self, hypothesis: Any, value: Any = None) -> Contrast[A]:
        """Test linear combinations of the coefficients together, under the fit's kind of errors.

        Parameters
        ----------
        hypothesis : str, list of str, or array, (r, p) or (p,)
            Equations in the names that `table()` shows, such as `"a = b, 2 * c + d = 1"`. A side
            that is left out is zero, and a formula's term stands for all its columns. A matrix
            has a column for each coefficient, and may have a first one for the intercept.
        value : number or array, (r,), optional
            What a matrix's combinations are tested against. By default, zero.
        """
        return test_contrast(self._solution, read_hypothesis(self._solution, hypothesis, value))

    @scoped
    def means(self, factor: Any, at: Any = None, by: Any = None) -> Means[A]:
        """From `lm`: the predicted mean for each level of a factor, under the fit's kind of errors.

        As in R's emmeans, each number is held at its mean over the fitted rows, and other factors
        are averaged with equal weights. The result is a `Contrast` that also has `pairwise()`.

        Parameters
        ----------
        factor : str or list of str
            Several give a mean for each combination. A number takes its values from `at`.
        at : dict, optional
            A value for each of some variables, or several to show or to average over.
        by : str or list of str, optional
            Gives the means, and compares them, within each level of these.
        """
        return predicted_means(self._solution, factor, at, by)

    @scoped
    def moderated(self) -> Self:
        """The fit with each response's variance drawn towards the others' (Smyth 2004).

        Its `sigma`, errors, t and F tests, intervals and contrasts all use the moderated variance.
        """
        return replace(self, _solution=moderated(self._solution, False))

    @scoped_property
    def prior_df(self) -> Native:
        """If moderated: how many rows' worth of residuals the common variance counts for."""
        prior = self._solution.prior
        return None if prior is None else unwrapped(prior[..., 0])

    @scoped_property
    def prior_variance(self) -> Native:
        """If moderated: the variance that the responses are drawn towards."""
        prior = self._solution.prior
        return None if prior is None else prior[..., 1] ** 2

    # Single rows

    @on_rows
    @affine(predictions_in_graph)
    @per_sample
    def predict(self, x: Any, *, by: Any = None, absorb: Any = None) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name.

        From `lm` they are NaN where the fitted rows cannot tell, as in an empty cell of `a * b`.
        """
        rows = new_rows(self._solution, x, by=by, absorb=absorb)
        return self._per_row(rows, Regression._predictions, 1)

    @on_rows
    @per_sample
    def residuals(self, x: Any, y: Any = None, *, by: Any = None, absorb: Any = None) -> Native:
        """`y - predict(x)`."""
        rows = new_rows(self._solution, x, y, with_y=True, by=by, absorb=absorb)
        return self._per_row(rows, Regression._residuals, -1)

    def score(
        self, x: Any, y: Any = None, *, weights: Any = None, by: Any = None, absorb: Any = None
    ) -> Native:
        """R² on these rows, about their own mean, for each response and group.

        It is NaN if any row has no prediction or no y.
        """
        rows = new_rows(
            self._solution, x, y, with_y=True, weights=weights, scores=True, by=by, absorb=absorb
        )
        scores = rows.summarised(lambda solution, source: solution._score(source, rows.effects))
        with rows.source.backend.scope():
            return self._last(scores)

    @on_rows
    @per_sample
    def predict_interval(
        self,
        x: Any,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "confidence"] = "prediction",
        weights: Any = None,
        by: Any = None,
    ) -> Native:
        """Limits for a new value at each row, or for the mean, along a new last axis.

        They are NaN for a row that the fit knows nothing about: one that breaks a pattern that
        tied the fitted columns together, or, with robust errors, one that rests on a single row or
        cluster.
        """
        is_new = check_choice("kind", kind, ("prediction", "confidence")) == "prediction"
        weights = weights if is_new else None
        rows = self._measured("predict_interval", x, weights=weights, weighted=is_new, by=by)

        def half_widths(solution: Regression, source: Source) -> Array:
            inference.require_covariance(solution)
            model = solution.model._replace(residual_rms=inference.residual_rms(solution))
            interval = Interval(
                t=inference.t_multiplier(solution, level),
                sigma=inference.sigma(solution) if is_new else None,
                n=solution.n,
                df=inference.freedom(solution).residual,
            )
            return source.map(
                solution._n_responses,
                block_half_width,
                model,
                solution.robust,
                solution.fit.span,
                interval,
            )

        width = self._per_row(rows, half_widths)
        centre = self._per_row(rows, Regression._predictions)
        backend = rows.source.backend
        with backend.scope():
            signs = backend.from_numpy(np.array([-1.0, 1.0]), rows.solution.fit.coef.dtype)
            return centre[..., None] + width[..., None] * signs

    @on_rows
    @per_sample
    def leverage(self, x: Any, *, weights: Any = None, by: Any = None) -> Native:
        """The diagonal of the hat matrix, for the rows that were fitted.

        A wide or large sparse ridge fit needs them all at once.
        """

        def leverages(solution: Regression, source: Source) -> Array:
            ridge = solution.wide_ridge
            if ridge is None or solution.fit.whitener.shape[-1]:
                return source.map(1, block_hat_values, solution.model)
            return leverage_from_rows(source, solution.fit, solution.about.intercept, ridge)

        rows = self._measured("leverage", x, weights=weights, weighted=True, by=by)
        with rows.source.backend.scope():
            return rows.each(leverages)[..., 0]

    @on_rows
    @per_sample
    def studentized_residuals(
        self, x: Any, y: Any = None, *, weights: Any = None, external: bool = True, by: Any = None
    ) -> Native:
        """Residuals over their deviations, estimated without their own row if `external`."""
        statistic: Deletion = "external" if external else "internal"
        return self._deletion("studentized_residuals", statistic, x, y, weights=weights, by=by)

    @on_rows
    @per_sample
    def cooks_distance(
        self, x: Any, y: Any = None, *, weights: Any = None, by: Any = None
    ) -> Native:
        """How far the fit would move without each of the rows that were fitted.

        Where a row holds nearly all of a leverage or of the residual sum of squares, this and
        `studentized_residuals` refit without it. That needs all the fitted rows and their values;
        for a subset, a Dask array or under `jit`, such a row gets NaN.
        """
        return self._deletion("cooks_distance", "cook", x, y, weights=weights, by=by)

    def _per_row(self, rows: NewRows, compute: Compute, sign: int = 0) -> Native:
        """With any absorbed effects added, times `sign`."""
        with rows.source.backend.scope():
            values = rows.each(compute)
            return self._shown(values if rows.effects is None else values + sign * rows.effects)

    def _measured(self, method: str, x: Any, y: Any = None, **more: Any) -> NewRows:
        """Rows for a method that needs their leverage."""
        if self._solution.absorbed is not None:
            raise ValueError(
                f"{method} does not combine with absorbed effects, whose leverages are never "
                "computed. Put the factors among the predictors, as in y ~ x + C(group)."
            )
        return new_rows(self._solution, x, y, **more)

    def _deletion(self, method: str, statistic: Deletion, x: Any, y: Any, **more: Any) -> Native:
        def values(solution: Regression, source: Source) -> Array:
            solution = inference.unmoderated(solution)
            scale = Scale(inference.sigma(solution), inference.freedom(solution))
            return deletion_statistic(source, solution.model, scale, statistic, solution.n)

        rows = self._measured(method, x, y, with_y=True, weighted=True, **more)
        return self._per_row(rows, values)

    @property
    def _graph_parts(self) -> tuple[Any, ...] | None:
        fit = self._solution.fit
        about = self._solution.about
        if any(
            part is not None for part in (about.design, about.grouping, self._solution.absorbed)
        ):
            return None
        return about.one_response, fit.coef, *fit.x_mean, *fit.y_mean

    def _repr(self) -> str:
        solution = self._solution
        m = solution._n_responses

        def details() -> str:
            r2 = f", r2={float(to_numpy(self.r2)):.4g}" if solution.about.one_response else ""
            return f"n_samples={int(self.n_samples)}, rank={int(self.rank)}{r2}"

        shape = f"predictors={solution._n_predictors}" + f", responses={m}" * (m > 1)
        return self._described(shape, details)
