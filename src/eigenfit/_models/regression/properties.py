"""The numbers and tables of a least-squares result, worked out from its solution on request."""

from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from eigenfit._core.lstsq.precondition import SOLVER_NAMES
from eigenfit._data import Labels
from eigenfit._data.frames import make_frame
from eigenfit._data.members import Members
from eigenfit._engine.backend import Array, Native, eager, picking, to_numpy
from eigenfit._models.hints import A
from eigenfit._models.report import Report
from eigenfit._models.result import Result, scoped, scoped_property, unwrapped

from . import inference
from .anova import anova_table
from .contrasts import covariance_matrix
from .moderation import adjusted_in_family
from .solution import Regression
from .summary import regression_report
from .tables import one_term, statistic_columns, table_columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquares(Result[A]):
    _solution: Regression

    def _shown(self, matrix: Array) -> Native:
        """A matrix with a column for each response, in the shape that users see."""
        return matrix[..., 0] if self._solution.about.one_response else matrix

    def _layout(self, method: str) -> tuple[int | None, bool, int]:
        """See `per_sample`. A formula reads its variables by name."""
        layout = self._solution._layout(method)
        return layout if self._solution.about.design is None else (None, *layout[1:])

    @property
    def _member_labels(self) -> Members | None:
        return self._solution._member_labels

    def _slopes(self, terms: Array) -> Native:
        return self._shown(terms[..., :-1, :])

    def _last(self, terms: Array) -> Native:
        row = terms[..., -1, :]
        return unwrapped(row[..., 0]) if self._solution.about.one_response else row

    @property
    def _shows_gaps(self) -> bool:
        """Whether a term that cannot be estimated is NaN."""
        return self._solution.about.omits

    @property
    def _on_host(self) -> Regression:
        return self._solution.to("numpy")

    # The fit

    @picking
    def coef(self) -> A:
        """The slope on each predictor: (..., p), or (..., p, m) for several responses."""
        if self._shows_gaps:
            return cast(A, self._slopes(_estimates(self._solution)))
        return cast(A, self._shown(self._solution.fit.coef))

    @picking
    def intercept(self) -> Native:
        """The fitted value where every predictor is zero: (...), or (..., m)."""
        solution = self._solution
        return self._last(_estimates(solution) if self._shows_gaps else solution.fit.intercept)

    @picking
    def r2(self) -> Native:
        """The share of y's variation explained in the training rows, and NaN if it has none."""
        return self._last(self._solution.fit.r2)

    @picking
    def has_constant(self) -> Native:
        """Whether there is an intercept, or the columns can make one. If not, R² is uncentred."""
        return unwrapped(self._solution.fit.has_constant[..., 0, 0])

    @picking
    def rank(self) -> Native:
        """Of the centred design, not counting the intercept."""
        return unwrapped(self._solution.fit.rank[..., 0, 0])

    @property
    def n_samples(self) -> Any:
        """The rows of positive weight."""
        return unwrapped(self._solution.fit.n_samples)

    @property
    def n_dropped(self) -> Any:
        """The rows that `missing="drop"` left out."""
        return unwrapped(self._solution.fit.n_dropped)

    @scoped_property
    def df_resid(self) -> Any:
        """The rows less the parameters."""
        return self._solution.df_resid

    @property
    def ok(self) -> Native:
        """False for a problem with no answer, whose numbers are NaN.

        That is a group or response with too few rows, or bad input under `jit` or `vmap`.
        """
        return self._solution.ok

    @property
    def labels(self) -> Labels:
        """Its `variables` and `responses` are the names that came with the data, or `None`."""
        return self._solution.about.labels

    @scoped_property
    def condition(self) -> Native:
        """The condition number of the centred, scaled design; infinite if it is deficient.

        It is NaN for a wide or large sparse ridge fit.
        """
        return unwrapped(inference.condition(self._solution))

    @property
    @eager
    def solver(self) -> str:
        """How the fit was found; in a batch, for its hardest member."""
        used = np.unique(to_numpy(self._solution.fit.solver))
        return max(
            (SOLVER_NAMES[code] for code in used), key=lambda name: ("svd" in name, len(name))
        )

    @property
    def formula(self) -> str | None:
        """From `lm`: its text."""
        design = self._solution.about.design
        return None if design is None else design.formula

    # Inference

    @property
    def cov_type(self) -> str | None:
        """The kind of standard errors, or `None` for a ridge fit, which has none."""
        return self._solution.about.cov_type

    @picking
    def n_clusters(self) -> Native | None:
        """With several cluster variables, the number in the one that has fewest.

        With `time`, the number of distinct times.
        """
        robust = self._solution.robust
        return _count(robust and robust.n_clusters)

    @picking
    def lags(self) -> Native | None:
        """With `cov_type="hac"`: over how many rows or times errors could be correlated."""
        robust = self._solution.robust
        return _count(robust and robust.lags)

    @scoped_property
    def sigma(self) -> Native:
        """The residual standard deviation of a row of unit weight."""
        return self._last(inference.sigma(self._solution))

    @scoped_property
    def stderr(self) -> A:
        """Standard errors of `coef`; NaN where the data cannot give one, and `summary` says why."""
        return cast(A, self._slopes(inference.stderr(self._solution)))

    @scoped_property
    def intercept_stderr(self) -> Native:
        """NaN if the model has no intercept."""
        return self._last(inference.stderr(self._solution))

    @scoped_property
    def tvalue(self) -> A:
        """`coef` over `stderr`."""
        return cast(A, self._slopes(inference.t_values(self._solution)))

    @scoped_property
    def intercept_tvalue(self) -> Native:
        """`intercept` over its standard error."""
        return self._last(inference.t_values(self._solution))

    @scoped_property
    def pvalue(self) -> A:
        """Two-sided, on `df_resid` degrees of freedom, or G - 1 with G clusters or times."""
        return cast(A, self._slopes(inference.p_values(self._solution)))

    @scoped_property
    def intercept_pvalue(self) -> Native:
        """As `pvalue`, for the intercept."""
        return self._last(inference.p_values(self._solution))

    @scoped_property
    def adjusted_pvalue(self) -> A:
        """The false discovery rate at each p-value, among that term's tests of all responses.

        With one response it is among the groups of `by`, and with neither it is an error.
        """
        return cast(A, self._slopes(self._adjusted(inference.p_values(self._solution))))

    @scoped
    def conf_int(self, level: float = 0.95) -> A:
        """Confidence limits for `coef`, lower and upper along a new last axis."""
        bounds = inference.bounds(self._solution, level)
        return cast(A, self._backend.xp.stack([*map(self._slopes, bounds)], axis=-1))

    @scoped
    def intercept_conf_int(self, level: float = 0.95) -> A:
        """Confidence limits for `intercept`."""
        bounds = inference.bounds(self._solution, level)
        return cast(A, self._backend.xp.stack([*map(self._last, bounds)], axis=-1))

    @scoped_property
    def adjusted_r2(self) -> Native:
        """R², less what that many predictors would explain by chance."""
        return self._last(inference.adjusted_r2(self._solution))

    @scoped_property
    def fvalue(self) -> Native:
        """F against a constant model, or else against zero.

        With robust errors it is a Wald test, and NaN if clusters are too few or one decides a term.
        """
        return self._last(inference.f_values(self._solution))

    @scoped_property
    def f_pvalue(self) -> Native:
        """Of `fvalue`."""
        return self._last(inference.f_p_values(self._solution))

    @scoped_property
    def adjusted_f_pvalue(self) -> Native:
        """The false discovery rate at each `f_pvalue`, among all the responses or else groups."""
        return self._last(self._adjusted(inference.f_p_values(self._solution)))

    @scoped_property
    def log_likelihood(self) -> Native:
        """Under normal errors, as in statsmodels."""
        return self._last(-0.5 * inference.deviance(self._solution, 0.0))

    @scoped_property
    def aic(self) -> Native:
        """As in statsmodels. R also counts sigma as a parameter, and so reports 2 more."""
        return self._last(inference.deviance(self._solution, 2.0))

    @scoped_property
    def bic(self) -> Native:
        """As in statsmodels. R reports log(n) more."""
        price = self._backend.xp.log(self._solution.n)
        return self._last(inference.deviance(self._solution, price))

    @scoped_property
    def cov(self) -> A:
        """The covariance matrix of `coef`: (..., p, p), or (..., m, p, p) for m responses."""
        matrices = covariance_matrix(self._solution)
        return cast(A, matrices[..., 0, :, :] if self._solution.about.one_response else matrices)

    def _adjusted(self, pvalues: Array) -> Array:
        return adjusted_in_family(pvalues, self._solution.about.grouping is not None)

    # Tables

    def anova(self, type: Literal[1, 2, 3] = 2) -> Any:
        """A frame of df, sum_sq, fvalue and pvalue for each term of the formula, or else column.

        Type 1 tests a term after those before it, and type 2 after all that do not contain it.
        Type 3 tests it after all the others, as if every factor's contrasts summed to zero.
        """
        return anova_table(self._on_host, type)

    def table(self, level: float = 0.95, *, term: Any = None) -> Any:
        """A frame with a row for each term, response and group, in the library of the input.

        With a `term`, it lists that one alone, most significant first, with `adjusted_pvalue` if
        there are several responses or groups. A term that cannot be estimated is NaN.
        """
        if isinstance(level, str):
            raise TypeError(f"level is a number. For one term, pass term={level!r}.")
        solution = self._on_host
        columns = (
            table_columns(solution, level) if term is None else one_term(solution, level, term)
        )
        return make_frame(*columns, self.labels.library)

    def statistics(self) -> Any:
        """A frame of n, R², sigma, the F test, AIC and BIC, for each member and response."""
        return make_frame(*statistic_columns(self._on_host), self.labels.library)

    def summary(self, level: float = 0.95) -> Report:
        """The table and the fit's statistics, as text that a notebook shows as HTML."""
        is_grouped = self._solution.about.grouping is not None
        solution = self._on_host if is_grouped else self._single("summary()")._solution
        return regression_report(solution, level)


@eager
@scoped
def _estimates(solution: Regression) -> Array:
    return solution.estimates


def _count(array: Any) -> Native | None:
    return None if array is None else unwrapped(array[..., 0, 0])
