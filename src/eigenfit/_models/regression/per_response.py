"""The result of `missing="per_response"`: a batch of fits, shown as one fit of many responses."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._data import Labels, open_problem
from eigenfit._data.arrays import sample_labels
from eigenfit._data.coordinates import check_indexes
from eigenfit._data.levels import Levels
from eigenfit._engine.backend import Array, Native, backend_of, move
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._models.report import Report
from eigenfit._models.result import Result, scoped, scoped_property, unwrapped

from .assemble import About, regression_result
from .contrasts import Contrast
from .moderation import adjusted, moderated
from .result import OLSResult
from .rows import new_rows, responses_in
from .sandwich.solve import Robust


def _each(name: str) -> Native:
    """A property of the fits, with the responses' axis last."""

    def get(result: "PerResponseResult") -> Native:
        return result._by_response(getattr(result.fits, name))

    get.__doc__ = f"`OLSResult.{name}`, with a last axis for the responses."
    return scoped_property(get)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PerResponseResult(Result):
    """Least squares for each response on its own observed rows.

    It also has the numbers of an `OLSResult` of m responses, in the same shapes: `coef`,
    `intercept`, `stderr`, `tvalue`, `pvalue`, `r2`, `sigma`, `fvalue` and so on. Each response has
    its own `n_samples`, `df_resid`, `rank` and `ok`. That is false, and the numbers NaN, for one
    with too few rows.
    """

    fits: OLSResult
    """A batch with a member for each response."""

    r2, adjusted_r2 = map(_each, ("r2", "adjusted_r2"))
    n_samples, n_dropped, df_resid, rank = map(
        _each, ("n_samples", "n_dropped", "df_resid", "rank")
    )
    sigma, stderr, tvalue, pvalue = map(_each, ("sigma", "stderr", "tvalue", "pvalue"))
    intercept_stderr, intercept_tvalue = map(_each, ("intercept_stderr", "intercept_tvalue"))
    intercept_pvalue, fvalue, f_pvalue = map(_each, ("intercept_pvalue", "fvalue", "f_pvalue"))
    log_likelihood, aic, bic, condition = map(_each, ("log_likelihood", "aic", "bic", "condition"))
    n_clusters, lags, has_constant = map(_each, ("n_clusters", "lags", "has_constant"))

    @classmethod
    def _of(
        cls, fit: Fit, about: About, ridge: Array | None, robust: Robust | None, ways: int
    ) -> Self:
        names = about.labels.responses or [f"y{i}" for i in range(fit.ok.shape[0])]
        grouping = Levels(("response",), (np.array(names, object),))
        own = about._replace(labels=replace(about.labels, responses=None), one_response=True)
        ridge = None if ridge is None else ridge + 0 * fit.root_weight
        fits = regression_result(fit, own, ridge, robust, grouping=grouping, cluster_ways=ways)
        return cls(fits=fits, ok=fits.ok, labels=about.labels)

    def _by_response(self, array: Native, axis: int = -1) -> Native:
        return None if array is None else backend_of(array).xp.moveaxis(array, 0, axis)

    @property
    def _batch(self) -> OLSResult:
        """The fits, for methods in which every member takes the same rows."""
        return replace(self.fits, grouping=None)

    @scoped_property
    def coef(self) -> Native:
        """(p, m), and NaN for a term that a response's gaps have hidden."""
        return self._by_response(self.fits._slopes(self.fits._estimates))

    @scoped_property
    def intercept(self) -> Native:
        """(m,), and NaN likewise."""
        return self.fits._last(self.fits._estimates)

    @property
    def cov_type(self) -> str | None:
        """As `OLSResult.cov_type`."""
        return self.fits.cov_type

    @property
    def formula(self) -> str | None:
        """As `OLSResult.formula`."""
        return self.fits.formula

    @property
    def solver(self) -> str:
        """As `OLSResult.solver`."""
        return self.fits.solver

    @property
    def cov(self) -> Native:
        """The covariance matrix of each response's coefficients, (m, p, p)."""
        return self.fits.cov

    @scoped_property
    def adjusted_pvalue(self) -> Native:
        """The false discovery rate at each p-value, among that term's tests of all responses."""
        return adjusted(self.pvalue, -1)

    @scoped_property
    def adjusted_f_pvalue(self) -> Native:
        """As `OLSResult.adjusted_f_pvalue`."""
        return adjusted(self.f_pvalue, -1)

    @scoped
    def conf_int(self, level: float = 0.95) -> Native:
        """Confidence limits for `coef`, lower and upper along a new last axis."""
        return self._by_response(self.fits.conf_int(level), -2)

    def intercept_conf_int(self, level: float = 0.95) -> Native:
        """As `OLSResult.intercept_conf_int`."""
        return self.fits.intercept_conf_int(level)

    @scoped
    def vif(self) -> Native:
        """As `OLSResult.vif`."""
        return self._by_response(self.fits.vif())

    @scoped
    def test(self, hypothesis: Any, value: Any = None) -> Contrast:
        """As `OLSResult.test`, with each response's own covariance and degrees of freedom."""
        test = self.fits.test(hypothesis, value)
        arrays = {name: self._by_response(getattr(test, name)) for name in ("estimate", "stderr")}
        return replace(
            test,
            **arrays,
            ok=unwrapped(self._backend.xp.any(self.ok)),
            labels=self.labels,
            is_grouped=False,
        )

    def anova(self, type: Any = 2) -> Any:
        """As `OLSResult.anova`."""
        return self.fits.anova(type)

    @scoped
    def moderated(self) -> Self:
        """As `OLSResult.moderated`. A response with no residuals of its own takes the prior's."""
        return replace(self, fits=moderated(self.fits, True))

    @scoped_property
    def prior_df(self) -> Native:
        """As `OLSResult.prior_df`."""
        return None if self.fits.prior is None else self.fits.prior_df[0]

    @scoped_property
    def prior_variance(self) -> Native:
        """As `OLSResult.prior_variance`."""
        return None if self.fits.prior is None else self.fits.prior_variance[0]

    @scoped
    def predict(self, x: Any) -> Native:
        """Fitted values, (n, m), also where y had a gap."""
        rows = new_rows(self._batch, x)
        with rows.source.backend.scope():
            return rows.fit._predictions(rows.source.in_memory())[..., 0].mT

    def _responses(self, x: Any, y: Any, predicted: Native) -> Native:
        y = responses_in(self.fits, x, y)
        check_indexes({"x": sample_labels(x, False), "y": sample_labels(y, False)})
        given = open_problem(y, wanted=self.labels.responses).source.loaded_x()
        if given.shape != predicted.shape:
            raise ValueError(f"y has shape {tuple(given.shape)}. Pass {tuple(predicted.shape)}.")
        return move(given, backend_of(predicted), predicted.dtype)

    @scoped
    def residuals(self, x: Any, y: Any = None) -> Native:
        """`y - predict(x)`."""
        predicted = self.predict(x)
        return self._responses(x, y, predicted) - predicted

    @scoped
    def _on_observed(self, method: Any, x: Any, y: Any, weights: Any, /, **options: Any) -> Native:
        """A method of the fits, for a batch in which each response's gaps have no weight."""
        weighted = method is not OLSResult.score
        rows, predicted = (
            new_rows(self._batch, x, weights=weights, weighted=weighted, scores=True),
            self.predict(x),
        )
        xp, data = rows.source.backend.xp, rows.source.in_memory().data
        y = self._responses(x, y, predicted).mT
        weights = row_weights(data._replace(x=predicted)).mT
        observed = ~xp.isnan(y) & ~xp.isnan(weights) & ~xp.any(xp.isnan(data.x), axis=-1)
        plain = replace(rows.fit, design=None, labels=Labels())
        x = xp.broadcast_to(data.x, (y.shape[0], *data.x.shape))
        given = (x,) if method is OLSResult.leverage else (x, y)
        values = method(plain, *given, weights=xp.where(observed, weights, 0.0), **options)
        return xp.where(observed, values, xp.nan).mT if weighted else values

    def score(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """R² for each response, on those of these rows in which it was observed."""
        return self._on_observed(OLSResult.score, x, y, weights)

    def leverage(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """(n, m), and NaN at a gap. It needs y, to know where those are."""
        return self._on_observed(OLSResult.leverage, x, y, weights)

    def studentized_residuals(
        self, x: Any, y: Any = None, *, weights: Any = None, external: bool = True
    ) -> Native:
        """As `OLSResult.studentized_residuals`, and NaN at a gap."""
        return self._on_observed(OLSResult.studentized_residuals, x, y, weights, external=external)

    def cooks_distance(self, x: Any, y: Any = None, *, weights: Any = None) -> Native:
        """As `OLSResult.cooks_distance`, and NaN at a gap."""
        return self._on_observed(OLSResult.cooks_distance, x, y, weights)

    def predict_interval(
        self, x: Any, level: float = 0.95, *, kind: Any = "prediction", weights: Any = None
    ) -> Native:
        """As `OLSResult.predict_interval`: (n, m, 2)."""
        limits = self._batch.predict_interval(x, level, kind=kind, weights=weights)
        return self._by_response(limits, -2)

    def table(self, level: float = 0.95, *, term: Any = None) -> Any:
        """As `OLSResult.table`."""
        return self.fits.table(level, term=term)

    def summary(self, level: float = 0.95) -> Report:
        """As `OLSResult.summary`."""
        return self.fits.summary(level)

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    def _repr(self) -> str:
        m, p = self.fits.x_mean.shape
        return f"PerResponseResult(predictors={p}, responses={m}, backend={self._backend.name!r})"
