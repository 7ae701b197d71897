"""The result of a principal component analysis."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from eigenfit._core.eigen.axes import Axes, Taps
from eigenfit._core.eigen.taps import coupled, is_live, noted, sized
from eigenfit._data import Labels, Origin, Problem, open_problem
from eigenfit._data.arrays import read, sample_labels, swapped
from eigenfit._data.coordinates import check_indexes
from eigenfit._data.frames import as_names, make_frame
from eigenfit._data.options import check_choice, check_count
from eigenfit._engine.backend import (
    Array,
    Native,
    check_fits,
    compiled,
    eager,
    entry,
    or_on_host,
    to_numpy,
)
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import ratio, root
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.operators.plan import EIGEN_SOLVER_NAMES
from eigenfit._engine.primitives.blocks import Projection, Standardisation
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.residual import Removed, less
from eigenfit._models.affine import affine, projected
from eigenfit._models.distances import Space, Statistic, block_contributions, block_distances
from eigenfit._models.hints import A, on_rows
from eigenfit._models.one_sample import per_sample
from eigenfit._models.report import Report
from eigenfit._models.result import (
    Record,
    mean_plus,
    placed_like,
    scoped_property,
    static,
    transient,
    unwrapped,
    variable_names,
)

from .covariates import Adjustment
from .imputation.new_rows import FactorModel, block_filled
from .reading import NamedRows, computed, correlations_with, frame_of_samples, pairwise_correlations

if TYPE_CHECKING:
    from eigenfit._models.calibration.outliers import OutlierLimits


def _as_type(values: Native, source: Source) -> Native:
    return (
        values.astype(source.dtype) if source.is_lazy else source.backend.cast(values, source.dtype)
    )


def _component_names(k: int) -> tuple[str, ...]:
    return tuple(f"PC{i + 1}" for i in range(k))


class _Noted:
    """A field whose use in a loss is noted in one of the result's taps: see `taps.py`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: "PCAResult", value: Native) -> None:
        model.__dict__[self.name] = value

    def __get__(self, model: "PCAResult | None", owner: type) -> Native:
        if model is None:
            raise AttributeError(self.name)
        value = model.__dict__[self.name]
        taps = model._taps
        if taps is None or taps.axes_read is None or not is_live(taps.axes_read):
            return value
        with model._backend.scope():
            if self.name == "components":
                return noted(noted(value, taps.handed_out), taps.axes_read, taps.rounding)
            return noted(value[..., None], taps.variances_read)[..., 0]


GRAPH_FIELDS = ("components", "explained_variance", "mean", "_mean_error", "scale", "variables")


def _model_in_graph(parts: tuple[Any, ...]) -> "PCAResult":
    """With only the fields that its affine maps read."""
    model = object.__new__(PCAResult)
    *own, coupling = parts
    taps = None if coupling is None else Taps(coupling)
    vars(model).update(zip(GRAPH_FIELDS, own, strict=True), _taps=taps)
    return model


def _scores_in_graph(x: Native, whiten: bool, *parts: Any) -> Native:
    model = _model_in_graph(parts)
    return projected(model._as_given(x) if x.ndim > 1 else x, model._projection(whiten))


def _points_in_graph(scores: Native, whiten: bool, *parts: Any) -> Native:
    model = _model_in_graph(parts)
    points = projected(scores, model._reconstruction(whiten))
    return model._as_given(points) if points.ndim > model.components.ndim - 1 else points


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCAResult(Record[A]):
    """Principal components. The result is frozen and holds no training rows."""

    components: A = _Noted()  # type: ignore[assignment]
    """(..., k, p). The first `rank` rows are orthonormal, and any others are zero.

    The first of a row's largest loadings is positive.
    """
    explained_variance: A = _Noted()  # type: ignore[assignment]
    """(..., k): of the scores on each component, dividing by n - 1."""
    total_variance: Native
    """Of all the variables, after any scaling."""
    mean: A | None
    """Zero without centring, and `None` for a covariance matrix given without one."""
    # What rounding took from `mean`; it keeps scores right under large offsets.
    _mean_error: Native | None
    scale: A
    """The divisor of each variable: one without scaling, and for a constant variable."""
    rank: Native
    """How many of the k components are not null."""
    n_samples: Native | None
    """The rows of positive weight, or `None` for a covariance matrix."""
    n_dropped: Native | None
    """The rows that `missing="drop"` left out."""
    _solver_code: Native
    adjustment: Adjustment | None = None
    """With covariates: its `coef` has the variables' slopes on them."""
    limits: "OutlierLimits | None" = None
    """From `with_limits`."""
    _imputes: bool = static(False)
    _taps: Taps | None = transient()
    variables: Literal["columns", "rows"] = static()
    """How the data was laid out, and so how its methods take and give samples."""

    @scoped_property
    def explained_variance_ratio(self) -> A:
        """Each component's share of the total variance, kept or not."""
        return cast(A, ratio(self.explained_variance, self.total_variance[..., None]))

    @property
    @eager
    def solver(self) -> str:
        """One of "eigh", "krylov" or "low-rank"; in a batch, "eigh" if any member needed it."""
        return EIGEN_SOLVER_NAMES[to_numpy(self._solver_code).min()]

    @property
    def _standardisation(self) -> Standardisation:
        if self.mean is None or self._mean_error is None:
            raise ValueError(
                "This model came from a covariance matrix, so it does not know where the data is "
                "centred. Pass mean= to pca_from_covariance."
            )
        rows: Any = (self.mean, self._mean_error, 1 / self.scale)
        return Standardisation(*(row[..., None, :] for row in rows))

    def _axes(self, power: float, is_noted: bool = True) -> Array:
        """The components, each times a `power` of its variance."""
        axes: Array = vars(self)["components"]
        if power:
            axes, variances = coupled(axes, vars(self)["explained_variance"], self._taps, power)
            deviations = root(variances[..., None])
            axes = axes * deviations if power > 0 else ratio(axes, deviations)
        return noted(axes, self._taps.axes_read) if self._taps is not None and is_noted else axes

    def _projection(self, whiten: bool) -> Projection:
        """From samples to their scores."""
        return Projection(self._standardisation, self._axes(-0.5 * whiten).mT)

    def _reconstruction(self, whiten: bool) -> Projection:
        """From scores to the points that have them."""
        axes = self._axes(0.5 * whiten) * self.scale[..., None, :]
        return Projection(Standardisation(), axes, self._standardisation.shift)

    @property
    def _graph_parts(self) -> list[Any] | None:
        taps = self._taps
        needs_more = self.adjustment is not None or self._imputes
        if needs_more or (taps is not None and taps.axes_read is not None):
            return None
        coupling = None if taps is None else taps.coupling
        return [*(getattr(self, name) for name in GRAPH_FIELDS), coupling]

    def _with_every_part(self) -> Self:
        variances = vars(self)["explained_variance"]

        def zeros(width: int) -> Array:
            return placed_like(np.zeros((*variances.shape, width)), variances)

        coupling, *columns = self._taps or Taps(zeros(variances.shape[-1]))
        columns = [zeros(1) if tap is None else tap for tap in columns]
        return self._changed(_taps=Taps(coupling, *columns))

    def _layout(self, method: str) -> tuple[int | None, bool, int]:
        """See `per_sample`."""
        *batch, k, p = vars(self)["components"].shape
        by_rows = self.variables == "rows"
        axis = len(batch) + (by_rows and method in ("inverse_transform", "contributions"))
        if p == 1:
            return None, False, axis
        return (k, False, axis) if method == "inverse_transform" else (p, by_rows, axis)

    def _rows(self, x: Any) -> tuple[Self, Problem]:
        options: dict[str, Any] = {"variables": self.variables, "centred": self.mean is not None}
        model, problem = self._open(self.components, self.components.shape[-1], x, **options)
        return model, replace(problem, source=model._filled(problem)) if self._imputes else problem

    def _filled(self, problem: Problem) -> Source:
        """The rows in memory, with each gap at its expected value."""
        p = self.components.shape[-1]
        source = problem.source.sized()
        size = 8.0 * math.prod(source.batch) * source.rows * p
        check_fits(source.backend, size, "Filling these rows' gaps", "Pass fewer at a time.")
        with source.backend.scope():
            source = source.in_memory()
            parts = widened(
                (self.components, self.explained_variance[:, None], self.total_variance)
            )
            how = widened(self._standardisation)
            filled = source.widened().gather(block_filled, how, FactorModel.of(*parts))
            return source.with_data(x=source.backend.cast(filled, source.dtype))

    def _with_origin(self, origin: Origin) -> Self:
        """The covariates take the place of y."""
        adjustment = self.adjustment
        if adjustment is not None:
            adjustment = adjustment._with_means(lambda mean: mean_plus(mean, origin.y))
        model = self._with_means(lambda mean: mean_plus(mean, origin.x))
        limits = self.limits and self.limits._with_origin(origin)
        return model._changed(adjustment=adjustment, limits=limits)

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        if self.mean is None or self._mean_error is None:
            return self
        mean, error = change(DoubleWord(self.mean, self._mean_error))
        return self._changed(mean=mean, _mean_error=error)

    def _as_given(self, rows: Native) -> Native:
        return rows if self.variables == "columns" else swapped(rows)

    def _covariates(self, covariates: Any, rows: Problem) -> tuple[Array, Array] | None:
        """Centred, with their slopes, in the widest float."""
        if self.adjustment is not None:
            return self.adjustment._centred(covariates, rows), widened(self.adjustment.coef)
        if covariates is not None:
            raise ValueError(
                "This model was fitted without covariates, so leave them out here too."
            )
        return None

    def _adjusted_rows(self, rows: Problem, covariates: Any) -> Source:
        """With covariates, their centred residuals."""
        if (fitted := self._covariates(covariates, rows)) is None:
            return rows.source
        shift, low, _ = widened(self._standardisation)
        assert shift is not None and low is not None
        return less(rows.source.sized(), Removed(shift, low, *fitted, 1 + 0 * shift))

    @on_rows
    @affine(_scores_in_graph)
    @or_on_host
    @per_sample
    def transform(self, x: Any, *, whiten: bool = False, covariates: Any = None) -> Native:
        """Scores, (..., n, k); with `whiten`, of unit variance. Null components score zero."""
        model, problem = self._rows(x)
        with model._backend.scope():
            source = problem.source
            projection = model._projection(whiten)
            if (fitted := model._covariates(covariates, problem)) is None:
                return source.project(projection)
            projection = widened(projection)
            scores = source.sized().widened().project(projection)
            scores = scores - fitted[0] @ (fitted[1] @ projection.folded().matrix)
            return _as_type(scores, source)

    @on_rows
    @affine(_points_in_graph)
    @per_sample
    def inverse_transform(
        self, scores: Any, *, whiten: bool = False, covariates: Any = None
    ) -> Native:
        """The points that have these scores, in the original variables."""
        k = self.components.shape[-2]
        # Columns that are named as in `loadings()` are matched by those names.
        names = _component_names(k)
        given = getattr(scores, "columns", scores.index if hasattr(scores, "iloc") else ())
        labels = Labels(names if set(names) <= set(as_names(given)) else None)
        model, problem = self._open(self.components, k, scores, name="scores", labels=labels)
        with model._backend.scope():
            back = model._reconstruction(whiten)
            points = problem.source.project(back)
            if model._taps is not None and back.offset is not None:
                points = sized(points, back.offset, model.scale[..., None, :], model._taps.rounding)
            if (fitted := model._covariates(covariates, problem)) is not None:
                points = points + model._backend.cast(fitted[0] @ fitted[1], model.scale.dtype)
            return model._as_given(points)

    @or_on_host
    def _per_sample(self, x: Any, covariates: Any, statistic: Statistic, summed: bool) -> Native:
        model, problem = self._rows(x)
        with model._backend.scope():
            rows = model._adjusted_rows(problem, covariates)
            axes = model._axes(0, is_noted=False)
            to_scores = (model._axes(-0.5, is_noted=False) if statistic == "t2" else axes).mT
            space = Space(model._standardisation, to_scores, axes)
            if model.adjustment is not None:
                space = widened(space._replace(how=space.how._replace(shift=None, low=None)))
            if summed:
                return _as_type(rows.map(1, block_distances, space, statistic)[..., 0], rows)
            parts = rows.map(rows.columns, block_contributions, space, statistic)
            return model._as_given(_as_type(parts, rows))

    @on_rows
    @per_sample
    def t2(self, x: Any, *, covariates: Any = None) -> Native:
        """Hotelling's T² of each sample: its squared distance within the model, in variances."""
        return self._per_sample(x, covariates, "t2", True)

    @on_rows
    @per_sample
    def q(self, x: Any, *, covariates: Any = None) -> Native:
        """Each sample's squared distance from the model, after any scaling."""
        return self._per_sample(x, covariates, "q", True)

    @on_rows
    @per_sample
    def contributions(
        self, x: Any, statistic: Statistic = "q", *, covariates: Any = None
    ) -> Native:
        """Each variable's part in each sample's "q" or "t2"; the parts add up to it."""
        statistic = check_choice("statistic", statistic, ("q", "t2"))
        return self._per_sample(x, covariates, statistic, False)

    def with_limits(self, x: Any, *, level: float = 0.95, groups: Any = None) -> Self:
        """This model with limits from its training rows: see `outlier_limits`."""
        # The limits are found by refitting, and so their module imports this one.
        from eigenfit._models.calibration.outliers import limits_of_model

        self._single("with_limits()")
        model, problem = self._rows(x)
        limits = limits_of_model(model, problem, level, groups)
        return model._changed(limits=limits)._translated(problem.origin)

    @on_rows
    @per_sample
    def outliers(self, x: Any) -> Native:
        """Whether each sample is beyond either limit, has no score, or is a training outlier."""
        if self.limits is None:
            raise ValueError("This model has no limits. Add them with model.with_limits(x).")
        t2 = self.t2(x)
        q = self.q(x)
        with self._backend.scope():
            return self.limits._flags(t2, q)

    def _host_scores(self, x: Any, what: str, **options: Any) -> np.ndarray:
        self._single(what)
        scores = np.atleast_2d(computed(self.transform(x, **options)))
        if scores.ndim > 2:
            raise ValueError(f"{what} takes one matrix. For a batch of them, use transform.")
        return scores

    def scores(self, x: Any, *, whiten: bool = False, covariates: Any = None) -> Any:
        """Those of `transform` as a frame, with x's index and a column for each component."""
        scores = self._host_scores(x, "scores()", whiten=whiten, covariates=covariates)
        columns = dict(zip(_component_names(scores.shape[1]), scores.T, strict=True))
        return frame_of_samples(columns, x, self.variables == "rows", self.labels.library)

    def correlations(self, x: Any, others: Any = None, *, covariates: Any = None) -> Any:
        """A frame of each variable's correlation with each component's scores, over these samples.

        The variables are the model's own, less any covariates. Or they are the `others`, a column
        for each, over the samples that have it.
        """
        names, values, library = self._correlations(x, others, covariates)
        columns = dict(zip(_component_names(values.shape[1]), values.T, strict=True))
        return make_frame({"variable": names}, columns, self.labels.library or library)

    @entry
    def _correlations(self, x: Any, others: Any, covariates: Any) -> NamedRows:
        scores = self._host_scores(x, "correlations()", covariates=covariates)
        if others is None:
            model, variables = self._rows(x)
            with model._backend.scope():
                rows = model._adjusted_rows(variables, covariates)
            variables = replace(variables, source=rows, labels=self.labels)
            values = correlations_with(scores, variables)
        else:
            variables = open_problem(read(others, "others"))
            index = sample_labels(x, self.variables == "rows")
            check_indexes({"x": index, "others": variables.index})
            values = pairwise_correlations(scores, variables)
        names = list(variable_names(variables.labels, len(values)))
        return NamedRows(names, values, variables.labels.library)

    def loadings(self) -> Any:
        """A frame with a row for each variable and a column for each component."""
        components = self._single("loadings()").components
        keys = {"variable": list(variable_names(self.labels, components.shape[1]))}
        columns = dict(zip(_component_names(len(components)), components, strict=True))
        return make_frame(keys, columns, self.labels.library)

    def top_variables(self, component: int = 0, n: int = 10) -> Any:
        """A frame of the `n` largest loadings, by magnitude, of `components[component]`."""
        components = self._single("top_variables()").components
        why = f"components count from 0, and there are {len(components)}"
        loadings = components[check_count("component", component, 0, len(components) - 1, why)]
        top = np.argsort(-np.abs(loadings), kind="stable")[: check_count("n", n, 1, np.inf)]
        names = variable_names(self.labels, len(loadings))
        keys = {"variable": [names[j] for j in top]}
        return make_frame(keys, {"loading": loadings[top]}, self.labels.library)

    def table(self) -> Any:
        """A frame of the variances and their shares, for each member of a batch and component."""
        model = self.to("numpy")
        shares = model.explained_variance_ratio
        k = model.components.shape[-2]
        keys = model._member_keys(k)
        keys["component"] = np.tile(np.array(_component_names(k), object), model.ok.size)
        columns = {
            "variance": model.explained_variance.ravel(),
            "share": shares.ravel(),
            "cumulative": shares.cumsum(axis=-1).ravel(),
        }
        return make_frame(keys, columns, self.labels.library)

    def summary(self) -> Report:
        """The variance of each component, as text that a notebook shows as HTML."""
        model = self._single("summary()")
        shares = model.explained_variance_ratio
        k, p = model.components.shape
        names = variable_names(self.labels, p)
        tops = [str(names[abs(row).argmax()]) if row.any() else "" for row in model.components]
        dropped = f" ({model.n_dropped} more dropped for missing values)" * bool(model.n_dropped)
        samples = "" if model.n_samples is None else f"{model.n_samples} samples{dropped}, "
        size = f"{samples}{p} variables; total variance {model.total_variance:.6g}"
        header = ["component", "variance", "share", "cumulative", "largest loading"]
        titles = [*_component_names(k)]
        columns = [titles, model.explained_variance, shares, shares.cumsum(), tops]
        notes = [size, f"Solver: {model.solver}", *["Gaps are imputed"] * self._imputes]
        notes += [] if model.limits is None else model.limits._notes()
        return Report.of("Principal components", notes, header, columns)

    def _repr(self) -> str:
        k, p = self.components.shape[-2:]

        def details() -> str:
            explained = to_numpy(self.explained_variance_ratio).sum()
            return f"rank={int(self.rank)}, explained={explained:.4g}"

        return self._described(f"k={k}, variables={p}", details)


@compiled
def _in_user_shapes(axes: Axes) -> dict[str, Any]:
    mean = axes.mean
    tally = axes.tally
    return {
        "components": axes.components,
        "explained_variance": axes.variances[..., 0],
        "total_variance": axes.total_variance[..., 0, 0],
        "mean": None if mean is None else mean.high[..., 0, :],
        "_mean_error": None if mean is None else mean.low[..., 0, :],
        "scale": axes.scale[..., 0, :],
        "rank": axes.rank[..., 0, 0],
        "n_samples": None if tally is None else tally[..., 0, 1],
        "n_dropped": None if tally is None else tally[..., 0, 2],
        "_solver_code": axes.solver,
        "ok": axes.ok,
        "_taps": axes.taps,
    }


def pca_result(axes: Axes, labels: Labels, by_rows: bool) -> PCAResult:
    arrays = {name: unwrapped(array) for name, array in _in_user_shapes(axes).items()}
    return PCAResult(**arrays, labels=labels, variables="rows" if by_rows else "columns")
