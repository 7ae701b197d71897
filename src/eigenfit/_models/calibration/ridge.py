"""`ridge_cv`: ridge regression, with its penalty cross-validated."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np

from eigenfit._core.summary.solve import summarise
from eigenfit._data import Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY, out_of_range
from eigenfit._data.options import check_flag, required
from eigenfit._engine.backend import (
    Array,
    Native,
    check_fits,
    entry,
    or_on_host,
    refuse_tracked,
    to_numpy,
    tree_map,
)
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import nonzero
from eigenfit._engine.primitives.blocks import Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source
from eigenfit._models.hints import A, HostData, Kept, NumPy, OnHost
from eigenfit._models.pca import PCAResult
from eigenfit._models.pca.fit import pca_of_problem
from eigenfit._models.replicates import MOST_COPIES, find_replicates
from eigenfit._models.result import static

from .folds import Folds, Splits, read_folds
from .held_out import HeldOut, held_out_errors
from .leave_groups_out import leave_groups_out
from .leave_one_out import held_out_residuals, leave_one_out
from .outliers import (
    limits_of_pca,
    most_distinct_components,
    most_held_out_components,
    sample_codes,
)
from .paths import finished, fitted_fields, plane_fields
from .result import Calibration
from .ridge_path import MAX_PENALTIES, Grid
from .summaries import all_rows
from .validate import Validated, cross_validate, final_path, meets_contract, one_problem

# Up to this many groups, refitting without each takes little time.
FEW_GROUPS = 32
# Leaving out each of more groups needs the rows in memory, which is done up to this many values.
LOADED_VALUES = 2**27


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RidgeResult(Calibration[A]):
    """A ridge regression. With `per_response`, `cv_mse` has a column for each response."""

    ridge: Native
    """The penalty with the least cross-validated error, or one for each response."""
    penalties: A
    """Those that were tried."""
    effective_df: Native
    """The trace of the hat matrix, without the intercept."""
    pca: PCAResult[A] | None = None
    """From `with_limits`."""

    is_scaled: bool = static()
    """Whether each variable was divided by its standard deviation."""
    _has_intercept: bool = static()
    _is_weighted: bool | None = static()

    _title = "Ridge regression"

    @property
    def _centres(self) -> bool:
        return self._has_intercept

    def _default_folds(self, problem: Problem) -> Folds:
        return _default_folds(problem)

    def _check_weighted(self, has_weights: bool) -> None:
        if self._is_weighted and not has_weights:
            raise ValueError("This fit has weights, so pass weights= for these rows too.")
        super()._check_weighted(has_weights and self._is_weighted is False)

    def _held_out_errors(self, source: Source, splits: Splits) -> HeldOut:
        center = self._has_intercept
        source = _standardised(source, center)[0] if self.is_scaled else source
        penalties = np.ravel(to_numpy(self.ridge)).astype(float)
        if not (splits.is_partition and splits.folds[0] == source.rows):
            return held_out_errors(source, splits, Grid(penalties).path, center, False)
        distinct, chosen = np.unique(penalties, return_inverse=True)
        residuals = _left_out_residuals(source, Grid(distinct), center)
        return HeldOut.once(residuals[:, chosen, np.arange(source.responses)])

    @property
    def _space(self) -> PCAResult:
        if self.pca is None:
            raise ValueError(
                "A ridge calibration has T² and Q once it has limits: use with_limits."
            )
        return self.pca

    @or_on_host
    def with_limits(
        self, x: Any, y: Any = None, *, level: float = 0.95, groups: Any = None
    ) -> Self:
        """This calibration with limits from its training rows: see `outlier_limits`.

        They are for as many principal components as the fit has effective degrees of freedom.
        """
        fit, problem = self._training_rows(x, y)
        codes = sample_codes(problem, groups, self.fold_codes)
        # Components beyond the number of samples would only tell replicates apart.
        samples = codes if groups is None and self.fold_codes is None else sample_codes(problem)
        most = min(most_held_out_components(problem, codes), most_distinct_components(samples))
        k = round(float(to_numpy(self.effective_df).max()))
        problem = replace(problem, source=problem.source.with_data(y=None))
        model = pca_of_problem(problem, max(1, min(k, most)), scale=self.is_scaled)
        limits = limits_of_pca(problem, model, self.is_scaled, level, codes)
        return replace(fit, pca=model, limits=limits)._translated(problem.origin)

    def _candidates(self) -> tuple[str, np.ndarray, Any]:
        penalties = to_numpy(self.penalties)
        ridge = to_numpy(self.ridge)
        return "penalty", penalties, np.argmax(penalties == ridge[..., None], axis=-1)

    def _choice_notes(self, mean: np.ndarray | None) -> list[str]:
        low = np.min(self.ridge)
        high = np.max(self.ridge)
        df = np.max(self.effective_df)
        notes = [f"Penalty {low:.4g}, with {df:.3g} effective degrees of freedom"]
        if low < high:
            notes = [f"Penalties from {low:.4g} to {high:.4g}"]
        for end, word in ((self.penalties.min(), "smallest"), (self.penalties.max(), "largest")):
            notes += [f"The best is the {word} tried"] * (
                end in (low, high) and len(self.penalties) > 1
            )
        return notes

    def _repr(self) -> str:
        def details() -> str:
            return "per_response" if self.ridge.ndim else f"ridge={float(self.ridge):.4g}"

        return self._described(f"predictors={self._n_predictors}", details)


class RidgeOptions(TypedDict, total=False):
    folds: Any
    per_response: bool
    scale: bool
    intercept: bool
    weights: Any


@overload
def ridge_cv(
    x: HostData,
    y: HostData,
    penalties: Any = ...,
    *,
    backend: OnHost = ...,
    **options: Unpack[RidgeOptions],
) -> RidgeResult[NumPy]: ...
@overload
def ridge_cv(
    x: HostData,
    y: Kept,
    penalties: Any = ...,
    *,
    backend: None = ...,
    **options: Unpack[RidgeOptions],
) -> RidgeResult[Kept]: ...
@overload
def ridge_cv(
    x: Kept, y: Any, penalties: Any = ..., *, backend: None = ..., **options: Unpack[RidgeOptions]
) -> RidgeResult[Kept]: ...
@overload
def ridge_cv(
    x: Any,
    y: Any,
    penalties: Any = ...,
    *,
    backend: str | None = ...,
    **options: Unpack[RidgeOptions],
) -> RidgeResult: ...
@entry
@or_on_host
def ridge_cv(
    x: Any,
    y: Any,
    penalties: Any = None,
    *,
    folds: Any = None,
    per_response: bool = False,
    scale: bool = False,
    intercept: bool = True,
    weights: Any = None,
    backend: str | None = None,
) -> RidgeResult:
    """Ridge regression with the penalty that has the least cross-validated error.

    Parameters
    ----------
    x : array or frame, (n, p)
        A row for each sample.
    y : array or frame, (n,) or (n, m)
        One response, or m of them.
    penalties : array of positive numbers, optional
        Each is a `ridge` as in `ols`. By default they span the spectrum of `x`, from nearly least
        squares to nearly a constant, four to each factor of ten.
    folds : int, labels, "loo" or a scikit-learn splitter, optional
        As in `pcr`. By default each row is left out in turn, together with any replicates: rows
        that are near copies of it in x. With "loo" it is left out alone.
    per_response : bool
        Whether each response gets its own penalty.
    scale : bool
        Whether to divide each variable by its standard deviation over all the rows, or without an
        intercept by its root mean square. It makes a dense copy of x. `coef` is in x's own units.
    intercept : bool
        Whether to fit a constant term.
    weights : array, (n,), optional
        They weight both the fit and its held-out errors.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    RidgeResult
        The fit at the best penalty, which is its `ridge`, and the error at each.

    Notes
    -----
    One decomposition gives the fit at every penalty. A residual over one minus its
    leverage is the error of the fit that leaves out its row, and a group has a like formula.

    References
    ----------
    Rifkin and Lippert (2007). Notes on regularized least squares. MIT-CSAIL-TR-2007-025.

    Examples
    --------
    >>> fit = ridge_cv([0, 1, 2, 3, 4], [0.1, 0.8, 2.2, 2.9, 4.1], [0.01, 10])
    >>> print(fit.ridge, fit.cv_mse.round(3))
    0.01 [0.052 1.338]
    """
    per_response = check_flag("per_response", per_response)
    center = check_flag("intercept", intercept)
    problem = open_problem(x, required(y), weights=weights, backend=backend, centred=center)
    problem = one_problem(problem, "ridge_cv")
    source = problem.source
    grid = Grid(_read_penalties(penalties))
    with problem.solving(2 + center, FILL_REMEDY):
        folds = _default_folds(problem) if folds is None else read_folds(folds, problem)
        if scale := check_flag("scale", scale):
            source, x_mean, deviations = _standardised(source, center)
        (curve,), whole, is_exact = _validate(source, folds, grid, center)
        is_each = per_response and not problem.one_response
        chosen = curve.by_response.argmin(axis=0) if is_each else curve.mean[:, 0].argmin()
        path, whole = final_path(source, whole, is_exact, grid.path, chosen, center)

        target = source.backend
        xp = source.backend.xp
        filters = xp.take(
            path.filters, target.from_numpy(np.ravel(chosen), target.arange(0).dtype), axis=1
        )
        df = target.cast(xp.sum(filters * path.lengths, axis=0), source.dtype)
        coef = grid.coef(whole, chosen)
        fields = fitted_fields(path, filters, coef, whole, problem.one_response)
        if scale:
            means = x_mean, whole.mean.columns(slice(source.columns, None))
            own = plane_fields(
                coef / deviations.mT, *means, coef, whole.dtype, problem.one_response
            )
            fields |= {name: own[name] for name in ("_plane", "intercept")}
        fields |= curve.fields(problem, folds, whole.n)
        if is_each:
            fields["cv_mse"] = fields["cv_rmse"] ** 2
        if folds.is_labelled and source.weighted:
            # The training rows that `with_limits` takes are those with a weight.
            codes = fields["fold_codes"][to_numpy(source.gather(row_weights))[:, 0] > 0]
            fields["fold_codes"] = np.unique(codes, return_inverse=True)[1]
        assert grid.values is not None
        if grid.values.min() < source.precision.tiny or grid.values.max() > source.precision.huge:
            raise out_of_range(xp.finfo(source.dtype).bits)
        for name, values in (("penalties", grid.values), ("ridge", grid.values[chosen])):
            fields[name] = target.from_numpy(np.asarray(values), source.dtype)
        fields["effective_df"] = df if is_each else df[0]
        fit = RidgeResult(
            **finished(fields, whole),
            is_scaled=scale,
            _has_intercept=center,
            _is_weighted=weights is not None,
            _one_response=problem.one_response,
            labels=problem.labels,
        )
    return fit._translated(problem.origin)


def _standardised(source: Source, center: bool) -> tuple[Source, DoubleWord, Array]:
    """In memory and in the widest float, with the means and the deviations that were taken out."""
    size = 8.0 * source.rows * source.columns
    check_fits(source.backend, size, "A scaled copy of x", "Scale its columns yourself.")
    xp = source.backend.xp
    summary = summarise(source.x_alone().widened(), center=center, gram=False, min_rows=2)
    mean = summary.given_mean
    mean = mean if center else tree_map(xp.zeros_like, mean)
    spread = summary.given_spread
    deviations = nonzero(spread * xp.sqrt(summary.n / (summary.n - 1)))
    source = source.in_memory()
    x = source.widened().gather(standardise, Standardisation(*mean, 1 / deviations))
    # A column keeps the rounding of its old size.
    eps = to_numpy(source.rounding * xp.hypot(spread, mean.high) / deviations).astype(float)
    return replace(source.with_data(x=x), x_eps=np.minimum(eps, 1)), mean, deviations


def _can_load(source: Source) -> bool:
    return type(source) is Source or source.rows * source.columns <= LOADED_VALUES


def _default_folds(problem: Problem) -> Folds:
    source = problem.source
    folds = Folds.of_samples(find_replicates(source))
    if folds.groups is None or _can_load(source):
        return folds
    return Folds.dealt(source.host_responses(), folds.groups)


def _suit_the_formula(sizes: np.ndarray, source: Source) -> bool:
    """For groups of these sizes. Its time and memory grow with their squares."""
    squares = sizes.astype(float) ** 2
    held = squares.max() * max(min(source.rows, source.columns), MAX_PENALTIES)
    are_small = squares.mean() <= MOST_COPIES**2 and held <= LOADED_VALUES
    return len(sizes) > FEW_GROUPS and are_small and _can_load(source)


def _validate(source: Source, folds: Folds, grid: Grid, center: bool) -> Validated:
    """Single rows and many small groups are left out by formula, and other folds by refitting."""
    codes = folds.splits.labels[:, 0]
    is_partition = folds.splits.is_partition
    if is_partition and folds.splits.folds[0] == source.rows:
        whole, ridges, is_exact = grid.for_leaving_out(source, center)
        return Validated([leave_one_out(source, whole, ridges)], whole, is_exact)
    if is_partition and _suit_the_formula(np.bincount(codes), source):
        source = source.in_memory()
        whole, ridges, is_exact = grid.for_leaving_out(source, center)
        return Validated([leave_groups_out(source, codes, whole, ridges)], whole, is_exact)
    return cross_validate(source, folds.splits, grid.methods_for, center=center)


def leave_one_out_residuals(
    x: Any, y: Any, penalties: Any, intercept: bool, weights: Any
) -> np.ndarray:
    """(n, penalties, m), on the host."""
    problem = one_problem(open_problem(x, y, weights=weights, centred=intercept), "RidgeCV")
    grid = Grid(_read_penalties(penalties))
    with problem.solving(2 + intercept, FILL_REMEDY):
        return _left_out_residuals(problem.source, grid, intercept)


def _left_out_residuals(source: Source, grid: Grid, center: bool) -> np.ndarray:
    whole, ridges, _ = grid.for_leaving_out(source, center)
    parts = held_out_residuals(source, whole, ridges)
    return np.concatenate([*map(to_numpy, parts)], axis=1)


def ridge_of_each(
    x: Any, y: Any, penalties: np.ndarray, intercept: bool, weights: Any
) -> tuple[np.ndarray, np.ndarray] | None:
    """The slopes and intercepts on the host, for a positive penalty for each response.

    They come from one decomposition, and are `None` if that might miss the contract.
    """
    problem = open_problem(x, y, weights=weights).one_matrix("Ridge")
    with problem.solving(1 + intercept, FILL_REMEDY):
        whole = all_rows(problem.source, True, intercept)
        grid = Grid(penalties)
        path = grid.path(whole)
        least = int(penalties.argmin())
        path = path._replace(filters=path.filters[:, least : least + 1])
        if not meets_contract(problem.source, path, whole, 0):
            return None
        coef = grid.coef(whole, np.arange(len(penalties)))
        p = problem.source.columns
        means = whole.mean.columns(slice(p)), whole.mean.columns(slice(p, None))
        fields = plane_fields(coef, *means, coef[:1, :], whole.dtype, False)
        return to_numpy(fields["_plane"].coef), to_numpy(fields["intercept"])


def _read_penalties(penalties: Any) -> np.ndarray | None:
    if penalties is None:
        return None
    refuse_tracked(penalties, "penalties", "ridge_cv")
    values = np.atleast_1d(np.array(to_numpy(penalties), np.float64))
    if values.ndim > 1 or not (values.size and np.all((values > 0) & np.isfinite(values))):
        raise ValueError(
            "penalties must be a list of finite numbers above zero. For zero, use ols."
        )
    return values
