"""The result of `missing="per_response"`: a batch of fits, whose axis is shown as the response."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from eigenfit._data import Labels, open_problem
from eigenfit._data.arrays import sample_labels
from eigenfit._data.coordinates import check_indexes
from eigenfit._data.frames import Names
from eigenfit._engine.backend import Array, Native, backend_of, move
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._models.hints import A, on_rows
from eigenfit._models.one_sample import per_sample
from eigenfit._models.result import scoped, scoped_property, static

from .means import Means
from .moderation import moderated
from .properties import LeastSquares
from .result import OLSResult
from .rows import new_rows, responses_in
from .solution import Regression
from .tested import Contrast


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PerResponseResult(LeastSquares[A]):
    """Least squares for each response on its own observed rows.

    Its numbers have the shapes of those of an `OLSResult` of m responses, and a term that a
    response's gaps have hidden is NaN. Each response has its own `n_samples`, `df_resid`, `rank`
    and `ok`. That is false, and the numbers NaN, for one with too few rows.
    """

    _responses: Names | None = static()

    _shows_gaps = True

    def _shown(self, matrix: Array) -> Native:
        return matrix[..., 0].mT

    @property
    def labels(self) -> Labels:
        """Its `variables` and `responses` are the names that came with the data, or `None`."""
        return replace(self._solution.labels, responses=self._responses)

    @property
    def fits(self) -> OLSResult[A]:
        """A batch with a member for each response."""
        return OLSResult(_solution=self._solution)

    def __getitem__(self, response: Any) -> Any:
        """The fit of one response."""
        return self.fits[response]

    @scoped
    def vif(self) -> A:
        """As `OLSResult.vif`."""
        return cast(A, self.fits.vif().mT)

    @scoped
    def test(self, hypothesis: Any, value: Any = None) -> Contrast[A]:
        """As `OLSResult.test`, with each response's own covariance and degrees of freedom."""
        return self.fits.test(hypothesis, value)._across_responses(self.labels)

    @scoped
    def means(self, factor: Any, at: Any = None, by: Any = None) -> Means[A]:
        """As `OLSResult.means`, with each response's own errors.

        Parameters
        ----------
        factor : str or list of str
            Those that get a mean for each level.
        at : dict, optional
            Values for some variables.
        by : str or list of str, optional
            Gives the means within each level of these.
        """
        return self.fits.means(factor, at, by)._across_responses(self.labels)

    @scoped
    def moderated(self) -> Self:
        """As `OLSResult.moderated`. A response with no residuals of its own takes the prior's."""
        return replace(self, _solution=moderated(self._solution, True))

    @scoped_property
    def prior_df(self) -> Native:
        """As `OLSResult.prior_df`."""
        return None if self._solution.prior is None else self.fits.prior_df[0]

    @scoped_property
    def prior_variance(self) -> Native:
        """As `OLSResult.prior_variance`."""
        return None if self._solution.prior is None else self.fits.prior_variance[0]

    # Single rows, which every member takes

    @property
    def _ungrouped(self) -> Regression:
        return self._solution.with_about(grouping=None)

    @on_rows
    @scoped
    @per_sample
    def predict(self, x: Any) -> Native:
        """Fitted values, (n, m), also where y had a gap."""
        rows = new_rows(self._ungrouped, x)
        with rows.source.backend.scope():
            return self._shown(rows.solution._predictions(rows.source.in_memory()))

    @on_rows
    @scoped
    @per_sample
    def residuals(self, x: Any, y: Any = None) -> Native:
        """`y - predict(x)`."""
        predicted = self.predict(x)
        return self._given(x, y, predicted) - predicted

    def score(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """R² for each response, on those of these rows in which it was observed."""
        return self._on_observed(OLSResult.score, x, y, weights)

    @on_rows
    @scoped
    @per_sample
    def predict_interval(
        self, x: Any, level: float = 0.95, *, kind: Any = "prediction", weights: Any = None
    ) -> Native:
        """As `OLSResult.predict_interval`: (n, m, 2)."""
        batch = OLSResult(_solution=self._ungrouped)
        limits = batch.predict_interval(x, level, kind=kind, weights=weights)
        return backend_of(limits).xp.moveaxis(limits, 0, -2)

    @on_rows
    @per_sample
    def leverage(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """(n, m), and NaN at a gap. It needs y, to know where those are."""
        return self._on_observed(OLSResult.leverage, x, y, weights)

    @on_rows
    def studentized_residuals(
        self, x: Any, y: Any = None, *, weights: Any = None, external: bool = True
    ) -> Native:
        """As `OLSResult.studentized_residuals`, and NaN at a gap."""
        return self._on_observed(OLSResult.studentized_residuals, x, y, weights, external=external)

    @on_rows
    def cooks_distance(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """As `OLSResult.cooks_distance`, and NaN at a gap."""
        return self._on_observed(OLSResult.cooks_distance, x, y, weights)

    def _given(self, x: Any, y: Any, predicted: Native) -> Native:
        """The responses, with their gaps, beside the predictions."""
        y = responses_in(self._solution, x, y)
        check_indexes({"x": sample_labels(x, False), "y": sample_labels(y, False)})
        given = open_problem(y, wanted=self._responses).source.loaded_x()
        if given.shape != predicted.shape:
            raise ValueError(f"y has shape {tuple(given.shape)}. Pass {tuple(predicted.shape)}.")
        return move(given, backend_of(predicted), predicted.dtype)

    @scoped
    def _on_observed(
        self, method: Callable[..., Native], x: Any, y: Any, weights: Any, /, **options: Any
    ) -> Native:
        """A method of the fits, for a batch in which each response's gaps have no weight."""
        is_per_row = method is not OLSResult.score
        rows = new_rows(self._ungrouped, x, weights=weights, weighted=is_per_row, scores=True)
        xp = rows.source.backend.xp
        predicted = self.predict(x)
        source = rows.source.in_memory()
        y = self._given(x, y, predicted).mT
        x = source.loaded_x()
        weights = row_weights(source.data._replace(x=predicted)).mT
        observed = ~xp.isnan(y) & ~xp.isnan(weights) & ~xp.any(xp.isnan(x), axis=-1)

        batch = OLSResult(_solution=rows.solution.with_about(design=None, labels=Labels()))
        x = xp.broadcast_to(x, (y.shape[0], *x.shape))
        given = (x,) if method is OLSResult.leverage else (x, y)
        values = method(batch, *given, weights=xp.where(observed, weights, 0.0), **options)
        return xp.where(observed, values, xp.nan).mT if is_per_row else values

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _repr(self) -> str:
        shape = f"predictors={self._solution._n_predictors}, responses={self.ok.shape[0]}"
        return f"PerResponseResult({shape}, backend={self._backend.name!r})"
