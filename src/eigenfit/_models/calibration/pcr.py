"""`pcr`: regression on principal components."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from eigenfit._core.eigen.solve import solve_axes
from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.model import model_of
from eigenfit._core.lstsq.solve import solve_least_squares
from eigenfit._core.summary.solve import rows_behind, summarise
from eigenfit._core.summary.triangle import Triangle, summary_of
from eigenfit._data import Labels, Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.options import check_flag, required
from eigenfit._engine.backend import Native, backend_of, compiled, entry, or_on_host
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.operators.plan import Costs
from eigenfit._engine.primitives.blocks import Projection
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._models.hints import A, Count, HostData, Kept, NumPy, OnHost
from eigenfit._models.pca import PCAResult
from eigenfit._models.pca.fit import pca_of_problem
from eigenfit._models.pca.request import requested_axes
from eigenfit._models.pca.result import pca_result
from eigenfit._models.result import unwrapped

from .components import ComponentCalibration, ComponentOptions, choose_components, is_validated
from .folds import Splits
from .outliers import limits_of_pca, sample_codes
from .paths import Path, fitted_fields, nested_path, plane_fields
from .training import Training
from .validate import Validated, cross_validate, final_path, one_problem, relayed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCRResult(ComponentCalibration[A]):
    """A principal component regression."""

    pca: PCAResult[A]
    """The components that y is regressed on."""

    _title = "Principal component regression"

    @property
    def _space(self) -> PCAResult:
        return self.pca

    @property
    def rank(self) -> Native:
        """How many of the k components are not null."""
        return self.pca.rank

    @property
    def solver(self) -> str:
        """How the components were found."""
        return self.pca.solver

    def _path_for(self, training: Training) -> Path:
        return _path(training, self.k, self.is_scaled)

    @or_on_host
    def with_limits(
        self, x: Any, y: Any = None, *, level: float = 0.95, groups: Any = None
    ) -> Self:
        """This calibration with limits from its training rows: see `outlier_limits`."""
        fit, problem = self._training_rows(x, y)
        codes = sample_codes(problem, groups, self.fold_codes)
        limits = limits_of_pca(problem, fit.pca, self.is_scaled, level, codes)
        return replace(fit, limits=limits)._translated(problem.origin)


@overload
def pcr(
    x: HostData,
    y: HostData,
    k: Count | Literal["cv"],
    *,
    backend: OnHost = ...,
    **options: Unpack[ComponentOptions],
) -> PCRResult[NumPy]: ...
@overload
def pcr(
    x: HostData,
    y: Kept,
    k: Count | Literal["cv"],
    *,
    backend: None = ...,
    **options: Unpack[ComponentOptions],
) -> PCRResult[Kept]: ...
@overload
def pcr(
    x: Kept,
    y: Any,
    k: Count | Literal["cv"],
    *,
    backend: None = ...,
    **options: Unpack[ComponentOptions],
) -> PCRResult[Kept]: ...
@overload
def pcr(
    x: Any,
    y: Any,
    k: Count | Literal["cv"],
    *,
    backend: str | None = ...,
    **options: Unpack[ComponentOptions],
) -> PCRResult: ...
@entry
@or_on_host
def pcr(
    x: Any,
    y: Any,
    k: Count | Literal["cv"],
    *,
    scale: bool = False,
    folds: Any = None,
    max_k: Count | None = None,
    backend: str | None = None,
) -> PCRResult:
    """Regress `y` on the first `k` principal components of `x`.

    Parameters
    ----------
    x : array or frame, (n, p)
        A row for each sample.
    y : array or frame, (n,) or (n, m)
        One response, or m of them.
    k : int or "cv"
        With "cv", cross-validate every number of components up to `max_k`, and take the smallest
        whose error is within one standard error of the best.
    scale : bool
        Whether to divide each variable by its standard deviation, within each fold.
    folds : int, labels, "loo" or a scikit-learn splitter, optional
        A number of consecutive runs of rows; a label for each row, where rows with the same label
        are held out together; one row at a time; or a splitter or its splits. By default short
        runs of rows are dealt to ten folds in turn, and rows that are near copies in x stay
        together. With a whole k, the folds only report its error.
    max_k : int, optional
        By default 200, or as many as the smallest training set allows.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    PCRResult
        With `coef` in the original variables, and the `pca` behind it.

    Notes
    -----
    Each fold is summarised once, and a training set's summary is the merge of the others'. Without
    cross-validation, x may be anything that `ols` takes.

    References
    ----------
    Massy (1965). Principal components regression in exploratory statistical research. Journal of
    the American Statistical Association 60, 234–256.

    Examples
    --------
    >>> fit = pcr([[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7], k=2)
    >>> print(fit.coef.round(9))
    [2. 1.]
    """
    problem = open_problem(x, required(y), backend=backend, centred=True)
    scale = check_flag("scale", scale)
    problem.without_gradient("pcr")
    if not is_validated(k, folds):
        model, fields = _regress_on_scores(problem, k, scale)
    else:
        problem = one_problem(problem, "Cross-validation")
        with problem.solving(3, FILL_REMEDY):
            near = relayed(problem)
            k, _, _, (_, whole, is_exact), fields = choose_components(
                near, k, folds, max_k, partial(_validate, near.source, scale)
            )
            models = []

            def kept_path(training: Training) -> Path:
                models.append(_components(training, int(k), scale, problem.labels))
                return _along(models[-1], training)

            path, whole = final_path(near.source, whole, is_exact, kept_path, k - 1)
            filters = path.filters[:, -1:]
            coef = path.directions @ (filters * path.effects)
            fields |= fitted_fields(path, filters, coef, whole, problem.one_response)
            model = models[-1]
    fields = {name: unwrapped(array) for name, array in fields.items()}
    fields = {
        "is_chosen": False,
        "fold_codes": None,
        "ok": model.ok,
        "n_samples": model.n_samples,
    } | fields
    fit = PCRResult(
        **fields,
        _one_response=problem.one_response,
        pca=model,
        k=int(k),
        is_scaled=scale,
        labels=problem.labels,
    )
    return fit._on(problem.source.backend)._translated(problem.origin)


def _components(training: Training, k: int, scale: bool, labels: Labels) -> PCAResult:
    backend = backend_of(training.x)
    p = training.x.shape[-1]
    ones = backend.xp.ones_like(training.weight)
    count = training.n
    triangle = Triangle(training.x, training.mean.columns(slice(p)), ones)
    summary = summary_of(
        triangle, count, 0 * ones, training.rounding, training.coarse, p, True, False
    )
    solve = partial(solve_axes, summary, None, scale=scale, dtype=training.dtype)
    axes = requested_axes(
        solve, Costs.of_rows(rows_behind(summary, None, p)[0]), (k, ""), k, None, "auto"
    )
    model = pca_result(axes, replace(labels, responses=None), False)
    return replace(model, n_samples=unwrapped(backend.cast(count[..., 0, 0], model.rank.dtype)))


def _validate(source: Source, scale: bool, splits: Splits, k: int) -> Validated:
    return cross_validate(source, splits, lambda _: [partial(_path, k=k, scale=scale)], scale=scale)


def _path(training: Training, k: int, scale: bool) -> Path:
    return _along(_components(training, k, scale, Labels()), training)


def _along(model: PCAResult, training: Training) -> Path:
    return nested_path(widened(model._projection(True)).folded().matrix, training)


def _regress_on_scores(problem: Problem, k: Any, scale: bool) -> tuple[PCAResult, dict[str, Any]]:
    """From the rows themselves, which may be too many and too wide for any summary."""
    source = problem.source
    of_x = replace(problem, source=problem.source.with_data(y=None))
    model = pca_of_problem(of_x, k, scale=scale, on_nan=FILL_REMEDY)
    with problem.solving(2, FILL_REMEDY):
        # The PCA has judged the rank already, so the rounding of x is not held against the scores.
        scores = replace(source.projected(model._projection(True)), x_eps=0.0)
        summary = summarise(scores.widened(), center=True, gram=True, min_rows=2)
        fit = solve_least_squares(summary, scores, None, source.dtype, False)
        if source.backend.known_any(~fit.ok):
            raise UnusableDataError
        fields = _in_original_variables(model._projection(True), fit, problem.one_response)
        return model, fields | {"ok": fit.ok & model.ok}


@compiled
def _in_original_variables(scores: Projection, fit: Fit, one_response: bool) -> dict[str, Any]:
    shift, low, _ = widened(scores.how)
    on_scores, _, y_mean = model_of(fit, True).plane
    assert shift is not None and low is not None
    coef = widened(scores).folded().matrix @ on_scores
    dtype = fit.coef.dtype
    fields = plane_fields(coef, DoubleWord(shift, low), y_mean, fit.r2, dtype, one_response)
    return fields | {"rmse": fit.residual_rms[..., 0, 0 if one_response else slice(None)]}
