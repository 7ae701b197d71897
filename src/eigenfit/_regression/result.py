"""The result of `ols`: the model and its inference, diagnostics for rows, and tables."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, Self

import numpy as np

from .._backend import Array
from .._input import Problem
from .._input.frames import listing, make_frame
from .._input.options import check_choice, check_share
from .._kernels.plane import block_leverage
from .._report import Report
from .._result import variable_names
from .diagnostics import Errors, Scale, Span, Statistic, block_reach, deletion_statistic
from .distributions import t_multiplier
from .inference import InferentialModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OLSResult(InferentialModel):
    """A least-squares fit. It is frozen and holds no training rows.

    Methods that take rows need `weights` too if the fit had them and the answer depends on them.
    """

    def _weighted_rows(self, x: Any, y: Any, weights: Any) -> tuple[Self, Problem]:
        if self.is_weighted and weights is None:
            raise ValueError("This fit has weights, so pass weights= for these rows too.")
        model, problem = self._rows(x, y, weights)
        if weights is not None:
            problem.check_weights()
        return model, problem

    @property
    def _errors(self) -> Errors:
        if self.robust_stderr is not None and self.score_factor is None:
            raise ValueError(
                "The robust covariance matrices of this many responses would have been far larger "
                "than the data, so they were not kept. Fit fewer responses at once for intervals."
            )
        span = None
        if self.span is not None and self.x_size is not None and self.rank_threshold is not None:
            span = Span(self.span, self.x_size[..., None, :], self.rank_threshold[..., None, None])
        return Errors(self._df, self.score_factor, self.pivotal, span)

    def _deletion(self, x: Any, y: Any, weights: Any, statistic: Statistic) -> Array:
        model, problem = self._weighted_rows(x, y, weights)
        with model._backend.scope():
            parameters = model._float(model.rank) + int(model.has_intercept)
            scale, n = Scale(model._sigma, model._df, parameters), model._float(model.n_samples)
            values = deletion_statistic(problem.source, model._plane, scale, statistic, n)
            return model._squeezed(values)

    def predict_interval(
        self,
        x: Any,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "confidence"] = "prediction",
        weights: Any = None,
    ) -> Array:
        """Limits for a new value at each row, or for the mean, along a new last axis.

        They are NaN for a row that the fit knows nothing about: one outside the span of a
        deficient design, or, with robust errors, one that rests on a single row or cluster.
        """
        check_choice("kind", kind, ("prediction", "confidence"))
        is_new = kind == "prediction"
        model, problem = self._weighted_rows(x, None, weights) if is_new else self._rows(x)
        with model._backend.scope():
            t = t_multiplier(check_share("level", level), model._test_df)
            sigma = model._sigma if is_new else None
            plane, width = model._plane, model._coef_matrix.shape[-1]
            reach = problem.source.map(block_reach, plane, model._errors, sigma, t, width=width)
            reach = model._squeezed(reach)
            signs = model._backend.from_numpy(np.array([-1.0, 1.0]), model.coef.dtype)
            return model._squeezed(model._fitted(problem))[..., None] + reach[..., None] * signs

    def leverage(self, x: Any, *, weights: Any = None) -> Array:
        """The diagonal of the hat matrix, for the rows that were fitted."""
        model, problem = self._weighted_rows(x, None, weights)
        with model._backend.scope():
            return problem.source.map(block_leverage, model._plane, width=1)[..., 0]

    def studentized_residuals(
        self, x: Any, y: Any, *, weights: Any = None, external: bool = True
    ) -> Array:
        """Residuals over their deviations, estimated without their own row if `external`."""
        return self._deletion(x, y, weights, "external" if external else "internal")

    def cooks_distance(self, x: Any, y: Any, *, weights: Any = None) -> Array:
        """How far the fit would move without each of the rows that were fitted."""
        return self._deletion(x, y, weights, "cook")

    def _table_columns(self, level: float) -> tuple[dict[str, list[Any]], dict[str, np.ndarray]]:
        p, m = self._coef_matrix.shape
        order = [p] * self.has_intercept + list(range(p))
        names = [*variable_names(self.labels, p), "intercept"]
        keys = {"term": [names[j] for j in order] * m}
        if not self._one_response:
            responses = self.labels.responses or [f"y{i}" for i in range(m)]
            keys = {"response": [name for name in responses for _ in order], **keys}
        columns = {"coef": self._terms}
        if self.cov_type is not None:
            with self._backend.scope():
                low, high = self._term_bounds(level)
                columns |= {"stderr": self._term_errors, "tvalue": self._term_t}
                columns |= {"pvalue": self._term_p, "ci_low": low, "ci_high": high}
        return keys, {name: values[order].T.ravel() for name, values in columns.items()}

    def table(self, level: float = 0.95) -> Any:
        """A frame with a row for each term, in the frame library of the input."""
        return make_frame(*self._single("table()")._table_columns(level), self.labels.library)

    def _missing_errors(self) -> list[str]:
        """Which terms have no standard error, and why."""
        names = [*variable_names(self.labels, len(self.x_mean)), "intercept"]
        names = names if self.has_intercept else names[:-1]
        unit = "row" if self.n_clusters is None else "cluster"
        reasons = {"constant or a combination of other columns": ~self.identified}
        if self.decided is not None:
            reason = f"cannot be estimated once a single {unit} is left out"
            reasons[reason] = self.decided & self.identified
        terms = {why: list(compress(names, flags)) for why, flags in reasons.items()}
        return [f"No standard error for {listing(t)}: {why}" for why, t in terms.items() if t]

    def _notes(self, level: float) -> list[str]:
        p, r2 = len(self.x_mean), "R²" if self.has_constant else "Uncentred R²"
        notes = [f"{self.n_samples} rows, {self.n_dropped} dropped; rank {self.rank} of {p}"]
        notes[0] += f"; condition number {self.condition:.3g}; solver {self.solver}"
        if self.cov_type is None:
            return [f"{r2} {self.r2:.4f}", *notes] if self._one_response else notes
        clusters = "" if self.n_clusters is None else f" ({self.n_clusters} clusters)"
        df = f"{self._test_df[0, 0]:.0f}"
        notes.append(
            f"Standard errors: {self.cov_type}{clusters}; {100 * level:g}% limits from t({df})"
        )
        notes += self._missing_errors()
        if not self._one_response:
            return notes
        return [
            f"{r2} {self.r2:.4f}, adjusted {self.adjusted_r2:.4f}; sigma {self.sigma:.6g}",
            f"F({self._model_df[0, 0]:.0f}, {df}) = {self.fvalue:.6g}, p = {self.f_pvalue:.3g}; "
            f"AIC {self.aic:.6g}, BIC {self.bic:.6g}",
            *notes,
        ]

    def summary(self, level: float = 0.95) -> Report:
        """The table and the fit's statistics, as text that a notebook shows as HTML."""
        fit = self._single("summary()")
        keys, columns = fit._table_columns(level)
        title = "Ridge regression" if self.cov_type is None else "Least squares"
        if self._one_response and self.labels.responses:
            title += f" for {self.labels.responses[0]}"
        cells: list[Any] = [[str(label) for label in labels] for labels in keys.values()]
        return Report.of(
            title, fit._notes(level), [*keys, *columns], [*cells, *map(list, columns.values())]
        )

    def _repr_html_(self) -> str | None:
        return None if self.ok.ndim else self.summary()._repr_html_()

    def _repr(self) -> str:
        p, m = self._coef_matrix.shape[-2:]

        def details() -> str:
            r2 = f", r2={float(self.r2):.4g}" if self._one_response else ""
            return f"n_samples={int(self.n_samples)}, rank={int(self.rank)}{r2}"

        return self._described(f"predictors={p}" + f", responses={m}" * (m > 1), details)
