"""`ridge_cv`: ridge regression, with its penalty cross-validated."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.summary.triangle import SHORT_ROWS_PER_COLUMN
from eigenfit._data import Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY, out_of_range
from eigenfit._data.options import check_flag, required
from eigenfit._engine.backend import (
    Array,
    Native,
    backend_of,
    compiled,
    eager,
    refuse_tracked,
    to_numpy,
)
from eigenfit._engine.linalg.factorisations import graded_svd
from eigenfit._engine.linalg.matrices import safe_norm
from eigenfit._engine.linalg.precision import FACTORISATION_ROUNDINGS, precision_of
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source
from eigenfit._models.pca import PCAResult
from eigenfit._models.pca.fit import pca_of_problem
from eigenfit._models.replicates import MOST_COPIES, find_replicates

from .folds import Folds, read_folds
from .leave_groups_out import leave_groups_out
from .leave_one_out import held_out_residuals, leave_one_out
from .outliers import (
    limits_of_pca,
    most_distinct_components,
    most_held_out_components,
    sample_codes,
)
from .paths import Path, finished, fitted_fields
from .result import Calibration
from .summaries import TooCoarseError, all_rows
from .training import Training
from .validate import Method, Validated, cross_validate, final_path, is_too_coarse, one_problem

# The default penalties run from this far below the least eigenvalue to as far above the greatest,
# which takes the fit from least squares to a constant, each to within a thousandth.
MARGIN = 1e3
# The error changes little within a factor of two, so there are this many for each factor of ten.
PER_DECADE = 4
MAX_PENALTIES = 100
# Up to this many groups, refitting without each takes little time.
FEW_GROUPS = 32
# Leaving out each of more groups needs the rows in memory, which is done up to this many values.
LOADED_VALUES = 2**27


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RidgeResult(Calibration):
    """A ridge regression. With `per_response`, `cv_mse` has a column for each response."""

    ridge: Native
    """The penalty with the least cross-validated error, or one for each response."""
    penalties: Native
    """Those that were tried."""
    effective_df: Native
    """The trace of the hat matrix, without the intercept."""
    pca: PCAResult | None = None
    """From `with_limits`."""

    _title = "Ridge regression"

    @property
    def _space(self) -> PCAResult:
        if self.pca is None:
            raise ValueError(
                "A ridge calibration has T² and Q once it has limits: use with_limits."
            )
        return self.pca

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
        model = pca_of_problem(problem, max(1, min(k, most)))
        limits = limits_of_pca(problem, model, False, level, codes)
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


@eager
def ridge_cv(
    x: Any,
    y: Any,
    penalties: Any = None,
    *,
    folds: Any = None,
    per_response: bool = False,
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
    One singular value decomposition gives the fit at every penalty. A residual over one minus its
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
        fields = fitted_fields(path, filters, whole, problem.one_response)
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
            **finished(fields, whole), _one_response=problem.one_response, labels=problem.labels
        )
    return fit._translated(problem.origin)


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


def _validate(source: Source, folds: Folds, grid: "Grid", center: bool) -> Validated:
    """Single rows and many small groups are left out by formula, and other folds by refitting."""
    codes = folds.splits.labels[:, 0]
    is_partition = folds.splits.is_partition
    if is_partition and folds.splits.folds[0] == source.rows:
        whole, is_exact = grid.fine_enough(source, center)
        curve = leave_one_out(source, grid.path(whole), whole, grid.row(whole), center)
        return Validated([curve], whole, is_exact)
    if is_partition and _suit_the_formula(np.bincount(codes), source):
        source = source.in_memory()
        whole, is_exact = grid.fine_enough(source, center)
        curve = leave_groups_out(source, codes, grid.path(whole), whole, grid.row(whole), center)
        return Validated([curve], whole, is_exact)
    return cross_validate(source, folds.splits, grid.methods_for, center=center)


def leave_one_out_residuals(
    x: Any, y: Any, penalties: Any, intercept: bool, weights: Any
) -> np.ndarray:
    """(n, penalties, m), on the host."""
    problem = one_problem(open_problem(x, y, weights=weights, centred=intercept), "RidgeCV")
    source = problem.source
    grid = Grid(_read_penalties(penalties))
    with problem.solving(2 + intercept, FILL_REMEDY):
        whole = grid.fine_enough(source, intercept)[0]
        parts = held_out_residuals(source, grid.path(whole), whole, grid.row(whole), intercept)
        return np.concatenate([*map(to_numpy, parts)], axis=1)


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


@compiled
def _spectrum(training: Training) -> Path:
    """A path that still lacks its filters."""
    left, values, right = graded_svd(training.x)
    return Path(right.mT, values, values, left.mT @ training.y)


class Grid:
    """The penalties, and the paths along them. It keeps the latest decomposition."""

    def __init__(self, given: np.ndarray | None) -> None:
        self.given = self.values = given
        self._latest: tuple[Training, Path] | None = None

    def _decomposed(self, training: Training) -> Path:
        if self._latest is None or self._latest[0] is not training:
            self._latest = training, _spectrum(training)
        return self._latest[1]

    def methods_for(self, whole: Training) -> list[Method]:
        """Sets any default penalties from all the rows."""
        if self.given is None:
            spectrum = self._decomposed(whole)
            xp = backend_of(whole.x).xp
            sizes = xp.hypot(safe_norm(whole.x, -2), whole.mean.high[:, : whole.x.shape[-1]])
            # A null singular value has the decomposition's rounding as well as the data's.
            eps = whole.rounding + FACTORISATION_ROUNDINGS * precision_of(sizes).eps
            rounding = rank_threshold(eps, sizes.shape[-1]) * sizes
            floor = to_numpy(safe_norm(spectrum.directions * rounding.mT, -2))[0]
            values = to_numpy(spectrum.lengths).astype(float)[:, 0]
            real = values[values > floor] if np.any(values > floor) else np.ones(1)
            logs = 2 * np.log10([real.min(), real.max()]) + np.log10(float(whole.weight[0, 0]))
            low, high = logs + np.log10([1 / MARGIN, MARGIN])
            count = min(round(PER_DECADE * (high - low)) + 1, MAX_PENALTIES)
            with np.errstate(all="ignore"):
                self.values = np.logspace(low, high, count)
        return [self.path]

    def row(self, training: Training) -> Array:
        assert self.values is not None
        return backend_of(training.x).from_numpy(self.values[None, :], training.x.dtype)

    def path(self, training: Training) -> Path:
        path = self._decomposed(training)
        penalties = self.row(training) / training.weight
        return path._replace(filters=path.lengths / (path.lengths**2 + penalties))

    def fine_enough(self, source: Source, center: bool) -> tuple[Training, bool]:
        """A summary of all the rows for leaving one out, and whether it is exact.

        Sums of products are tried first only if reading the rows again is cheap.
        """
        if type(source) is Source and source.rows > SHORT_ROWS_PER_COLUMN * source.columns:
            with suppress(TooCoarseError):
                whole = all_rows(source, False, center)
                self.methods_for(whole)
                growth = self.path(whole).own_growth(whole)
                if not is_too_coarse(growth, source.precision.variance_error):
                    return whole, False
        whole = all_rows(source, True, center)
        self.methods_for(whole)
        return whole, True
