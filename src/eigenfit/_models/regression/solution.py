"""What a least-squares result holds: the solver's fit, its robust errors, and what was asked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.lstsq.fit import Fit, Span, degrees_of_freedom
from eigenfit._core.lstsq.model import Hyperplane, Model, model_as_kept
from eigenfit._data import Labels, Origin
from eigenfit._data.formula.design import Design
from eigenfit._data.levels import Levels
from eigenfit._engine.backend import Array, Native, backend_of, move, namespace, to_numpy, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import above, at_least, with_zero_rows
from eigenfit._engine.linalg.precision import SINGLE, precision_of
from eigenfit._engine.sources import Source
from eigenfit._models.linear import Linear, moved_to
from eigenfit._models.result import placed_like, static, unwrapped

from .absorbed import Absorbed
from .diagnostics import block_gaps
from .sandwich.pivotal import most_heavy
from .sandwich.solve import CovType, Robust


class About(NamedTuple):
    """What a result says of the call that made it."""

    labels: Labels
    one_response: bool
    intercept: bool
    is_weighted: bool
    cov_type: CovType | None
    """`None` for a ridge fit."""
    cluster_ways: int = 1
    grouping: Levels | None = None
    n_unlabelled: int = 0
    """With `by`: the rows that were dropped for lack of a group."""
    design: Design | None = None
    omits: bool = False
    """Whether terms and predictions that cannot be estimated are shown as NaN."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regression(Linear):
    """Its terms are the slopes and last the intercept, with a column for each response."""

    fit: Fit
    robust: Robust | None = None
    absorbed: Absorbed | None = None
    prior: Array | None = None
    """If moderated, (..., 3): the prior's degrees of freedom, its deviation, and the degrees of
    freedom that it was estimated from."""
    wide_ridge: Array | None = None
    """The penalty, (..., 1, 1), if x was wide, or sparse and large. There is then no whitener."""
    about: About = static()

    @classmethod
    def of(
        cls,
        fit: Fit,
        about: About,
        robust: Robust | None = None,
        ridge: Array | None = None,
        rows: float = 0,
        absorbed: Absorbed | None = None,
    ) -> Self:
        """With no more than its methods need. `rows` are those of x, if there is a ridge."""
        backend = backend_of(fit.coef)
        if about.labels.variables == ():
            fit, robust = _without_placeholder(fit, robust)
        p = fit.coef.shape[-2]
        is_deficient = fit.span and backend.possibly_any((fit.rank[..., 0, 0] < p) & fit.ok)
        fit = fit._replace(span=fit.span if is_deficient else None, workings=None)
        robust = robust and robust._replace(leverage=None)
        if ridge is None:
            return cls(fit=fit, robust=robust, absorbed=absorbed, about=about)

        about = about._replace(cov_type=None)
        if rows >= p and fit.whitener.shape[-1]:
            return cls(fit=fit, about=about)
        # The whitener would be as large as a dense x.
        none = backend.full((*fit.ok.shape, p, 0), 0.0, fit.coef.dtype)
        ridge = backend.cast(ridge, fit.coef.dtype) + backend.xp.zeros_like(fit.root_weight)
        return cls(fit=fit._replace(whitener=none, span=None), wide_ridge=ridge, about=about)

    def with_fit(self, **changes: Any) -> Self:
        return replace(self, fit=self.fit._replace(**changes))

    def with_about(self, **changes: Any) -> Self:
        return replace(self, about=self.about._replace(**changes))

    @property
    def ok(self) -> Native:
        return unwrapped(self.fit.ok)

    @property
    def labels(self) -> Labels:
        return self.about.labels

    @property
    def _plane(self) -> Hyperplane:
        return Hyperplane(self.fit.coef, self.fit.x_mean, self.fit.y_mean)

    @property
    def _one_response(self) -> bool:
        return self.about.one_response

    @property
    def _grouping(self) -> Levels | None:
        return self.about.grouping

    @property
    def model(self) -> Model:
        return model_as_kept(self.fit, self.about.intercept)

    # Terms

    @property
    def terms(self) -> Array:
        """Those of one fit to the rows. Any other predicts what can be estimated alike."""
        return above(self.fit.coef, self.fit.intercept)

    @property
    def is_term(self) -> Array:
        """A column: whether the model has each, as it may not the intercept."""
        p = self._n_predictors
        return self._backend.arange(p + 1)[:, None] < p + self.about.intercept

    @property
    def estimates(self) -> Array:
        """The terms, with NaN for those that the data does not identify."""
        xp = self._backend.xp
        return xp.where(self.fit.identified.mT | ~self.is_term, self.terms, xp.nan)

    def _as_shown(self, name: Any) -> Any:
        """Text that names terms, with the formula's variables spelt as in tables."""
        design = self.about.design
        is_shown = design is None or not isinstance(name, str) or name in design.names
        return name if design is None or is_shown else design.as_shown(name)

    # Counts

    @property
    def n(self) -> Array:
        """The rows, as a float, (..., 1, 1)."""
        count: Any = self.fit.n_samples
        count = np.asarray(count) if isinstance(count, int) else count
        return move(count, self._backend, self.fit.coef.dtype)[..., None, None]

    @property
    def n_absorbed(self) -> int:
        return 0 if self.absorbed is None else self.absorbed.n_parameters

    @property
    def df_resid(self) -> Any:
        """As whole numbers."""
        n = self.fit.n_samples
        rank: Any = self.fit.rank
        ok: Any = self.fit.ok
        if isinstance(n, int | np.generic | np.ndarray):
            # A `Moments` counts on the host, since a device's integers may be too short.
            rank, ok = (np.asarray(to_numpy(array), np.int64) for array in (rank, ok))
        df = degrees_of_freedom(n, rank[..., 0, 0], self.about.intercept, absorbed=self.n_absorbed)
        spare = namespace(rank).where(ok, df.residual, 0)
        return int(spare) if isinstance(n, int) else unwrapped(spare)

    # New rows

    def _gaps(self, rows: Source) -> Array | None:
        """For a fit that shows only estimates: NaN for each row that has none, or else zero."""
        if not self.about.omits or self.absorbed is not None or self.fit.span is None:
            return None
        return rows.x_alone().map(1, block_gaps, self.model, self.fit.span, self.n)

    def _predictions(self, rows: Source) -> Array:
        values = super()._predictions(rows)
        return values if (gaps := self._gaps(rows)) is None else values + gaps

    def _residuals(self, rows: Source) -> Array:
        values = super()._residuals(rows)
        return values if (gaps := self._gaps(rows)) is None else values + gaps

    def _score(self, rows: Source, effects: Array | None = None) -> Array:
        return super()._score(rows, self._gaps(rows) if effects is None else effects)

    def allowing_float32(self) -> Self:
        """For rows, or a span, that may be off the fitted ones' span by float32's rounding."""
        if (span := self.fit.span) is None:
            return self
        least = float(rank_threshold(SINGLE.eps, self._n_predictors))
        return self.with_fit(span=span._replace(threshold=at_least(span.threshold, least)))

    def _unlabelled(self) -> Self:
        about = self.about
        labels = replace(about.labels, members=None)
        return self.with_about(labels=labels, grouping=None, n_unlabelled=0)

    def _of_response(self, place: int) -> Self:
        """Of several that were fitted together."""
        which = slice(place, place + 1)
        names = ("coef", "intercept", "y_mean", "residual_rms", "y_rms", "r2")
        own = {name: tree_map(lambda a: a[..., which], getattr(self.fit, name)) for name in names}
        robust = self.robust
        if robust is not None:
            factor, shared = tree_map(lambda a: a[which, ...], (robust.factor, robust.shared))
            columns = {"stderr": robust.stderr[..., which], "wald": robust.wald[..., which]}
            robust = robust._replace(**columns, factor=factor, shared=shared)
        labels = self.labels
        labels = replace(labels, responses=labels.responses and labels.responses[which])
        design = self.about.design and self.about.design.of_response(place, self._n_responses)
        absorbed = self.absorbed and self.absorbed._of_responses(which)
        solution = replace(self.with_fit(**own), robust=robust, absorbed=absorbed)
        return solution.with_about(labels=labels, one_response=True, design=design)

    def _with_every_part(self) -> Self:
        fit = self.fit
        robust = self.robust
        *batch, p, width = fit.whitener.shape
        if fit.span is None and self.wide_ridge is None:
            # Every row lies in the whole space.
            basis = np.broadcast_to(np.eye(p, width), fit.whitener.shape)
            threshold = np.full((*batch, 1, 1), rank_threshold(precision_of(fit.coef).eps, p))
            size = fit.spread
            if self._backend.is_concrete(size):
                # No two leaves may share their memory, or a result could not be donated.
                size = placed_like(to_numpy(size).copy(), fit.coef)
            span = Span(placed_like(basis, fit.coef), size, placed_like(threshold, fit.coef))
            fit = fit._replace(span=span)
        elif fit.span is not None:
            fit = fit._replace(span=fit.span._replace(basis=_filled(fit.span.basis, width)))
        if robust is not None:
            none = placed_like(np.zeros((*batch, width + 1, 0)), fit.coef)
            slots = self.about.cluster_ways * most_heavy(width + 1)
            pivotal = none if robust.pivotal is None else robust.pivotal
            robust = robust._replace(pivotal=_filled(pivotal, slots))
        return replace(self, fit=fit, robust=robust)

    # Changes of type and origin

    def _cast(self, bits: int) -> Self:
        solution = super()._cast(bits)
        return solution if bits > 32 else solution.allowing_float32()

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        return self.with_fit(x_mean=change(self.fit.x_mean), y_mean=change(self.fit.y_mean))

    def _with_origin(self, origin: Origin) -> Self:
        plane, change = moved_to(self._plane, origin)
        intercept = self.fit.intercept
        if self.absorbed is None:
            intercept = self._backend.cast(intercept + change, intercept.dtype)
        return self.with_fit(x_mean=plane.x_mean, y_mean=plane.y_mean, intercept=intercept)

    def _repr(self) -> str:
        return f"Regression({self.about})"


def _filled(matrix: Array, columns: int) -> Array:
    """With columns of zeros, up to so many."""
    with backend_of(matrix).scope():
        return matrix if matrix.shape[-1] >= columns else with_zero_rows(matrix.mT, columns).mT


def _without_placeholder(fit: Fit, robust: Robust | None) -> tuple[Fit, Robust | None]:
    """A model with no predictors is solved with one column of zeros, which is taken out here."""
    rows = {name: getattr(fit, name)[..., 1:, :] for name in ("coef", "whitener")}
    names = ("x_mean", "spread", "identified")
    columns = {name: tree_map(lambda row: row[..., 1:], getattr(fit, name)) for name in names}
    if robust is not None:
        robust = robust._replace(
            stderr=robust.stderr[..., 1:, :], decided=robust.decided[..., 1:, :]
        )
    return fit._replace(**rows, **columns), robust
