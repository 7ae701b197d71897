"""`pcr`: regression on principal components, with the number of them cross-validated."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .._backend import Array, Native, backend_of, compiled, spans, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY, out_of_range
from .._input.options import check_choice, check_count
from .._linalg.double_word import DoubleWord
from .._linalg.entries import largest, nonzero
from .._linalg.precision import widened
from .._lstsq.fit import Fit
from .._lstsq.model import Hyperplane, model_of
from .._lstsq.solve import solve_least_squares
from .._pca import PCAResult
from .._pca.fit import pca_of_problem
from .._primitives.blocks import Block, Projection
from .._primitives.projection import project
from .._regression.model import LinearResult, hyperplane_fields, required
from .._report import Report
from .._result import static, unwrapped
from .._summary.solve import UnusableDataError, summarise
from .folds import FOLD_BATCH_VALUES, fold_codes, training_sets

DEFAULT_MAX_K = 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCRResult(LinearResult):
    """A principal component regression, with `coef` and `intercept` in the original variables."""

    pca: PCAResult
    cv_mse: Native | None
    """With `k="cv"`: the folds' average mean squared error for 1, 2, ... components."""
    cv_stderr: Native | None
    """The standard error of that average."""
    k: int = static()

    @property
    def rank(self) -> Native:
        """How many of the k components are not null."""
        return self.pca.rank

    @property
    def solver(self) -> str:
        return self.pca.solver

    def summary(self) -> Report:
        """The components used, or the cross-validation curve if there is one."""
        fit = self._single("summary()")
        if self.cv_mse is None:
            return self.pca.summary()
        ks = [str(k + 1) for k in range(len(fit.cv_mse))]
        notes = [f"k = {self.k} is the smallest within one standard error of the best"]
        if np.argmin(fit.cv_mse) == len(ks) - 1:
            more = ", so more components may do better" * (len(ks) < len(fit.x_mean))
            notes.append(f"The best is the last tried, k = {len(ks)}{more}")
        columns = [ks, fit.cv_mse, fit.cv_stderr]
        return Report.of("Principal component regression", notes, ["k", "MSE", "stderr"], columns)

    def _repr(self) -> str:
        shape = f"k={self.k}, predictors={self.x_mean.shape[-1]}"
        return self._described(shape, lambda: f"n_samples={int(self.n_samples)}")


def pcr(
    x: Any,
    y: Any,
    k: int | Literal["cv"],
    *,
    scale: bool = False,
    folds: Any = None,
    max_k: int | None = None,
    backend: str | None = None,
) -> PCRResult:
    """Regress `y` on the first `k` principal components of `x`.

    Parameters
    ----------
    k : int or "cv"
        With "cv", cross-validate every number of components up to `max_k`, and take the smallest
        whose error is within one standard error of the best.
    scale : bool
        Whether to divide each variable by its standard deviation, within each fold.
    folds : int or labels, (n,), optional
        A number of consecutive runs of rows, or a label for each row; rows with the same label are
        held out together. By default short runs of rows are dealt to ten folds in turn.
    max_k : int, optional
        By default 200, or as many as the smallest training set allows.

    The other parameters are those of `ols`.
    """
    problem = open_problem(x, required(y), backend=backend)
    mse = stderr = None
    if isinstance(k, str):
        check_choice("k", k, ("cv",))
        whole = problem.whole_matrix('pcr with k="cv"')
        k, mse, stderr = _cross_validate(whole, scale, folds, max_k)
    model, fit = _regress_on_scores(problem, k, scale)
    with problem.source.backend.scope():
        arrays = _in_original_variables(model._projection(True), fit, problem.one_response)
        arrays |= {"ok": fit.ok & model.ok, "n_samples": model.n_samples}
    arrays, k = {name: unwrapped(array) for name, array in arrays.items()}, int(k)
    return PCRResult(**arrays, pca=model, cv_mse=mse, cv_stderr=stderr, k=k, labels=problem.labels)


def _regress_on_scores(problem: Problem, k: int, scale: bool) -> tuple[PCAResult, Fit]:
    source, of_x = problem.source, replace(problem, source=problem.source.with_data(y=None))
    model = pca_of_problem(of_x, k, scale=scale, on_nan=FILL_REMEDY)
    with problem.solving(2, FILL_REMEDY):
        # The PCA has judged the rank already, so the rounding of x is not held against the scores.
        scores = replace(source.projected(model._projection(True)), x_eps=0.0)
        summary = summarise(scores.widened(), center=True, gram=True, min_rows=2)
        fit = solve_least_squares(summary, scores, None, source.dtype, False)
        if source.backend.known_any(~fit.ok):
            raise UnusableDataError
    return model, fit


@compiled
def _in_original_variables(scores: Projection, fit: Fit, one_response: bool) -> dict[str, Any]:
    backend, (shift, low, multiplier, _) = backend_of(fit.coef), scores.how
    assert shift is not None and low is not None and multiplier is not None
    high, rest, axes = widened((shift, low, multiplier.mT * scores.matrix))
    on_scores, _, y_mean = model_of(fit, True).plane
    coef = axes @ on_scores
    intercept = (y_mean.high - high @ coef) + (y_mean.low - rest @ coef)
    plane = Hyperplane(backend.cast(coef, shift.dtype), DoubleWord(shift, low), fit.y_mean)
    return hyperplane_fields(plane, backend.cast(intercept, shift.dtype), fit.r2, one_response)


@compiled
def _fold_errors(data: Block, own: Any, to_scores: Projection, fit: Fit, unit: Array) -> Array:
    """Each fold's mean squared error over `unit` squared, for each number of components.

    The scores are uncorrelated, so the fit on the first few has the same coefficients as on all.
    """
    (rows, shares), backend, shape = own, backend_of(unit), (*own[1].shape[:2], -1)
    xp, widest = backend.xp, backend.widest_float
    x, y = (backend.cast(xp.reshape(xp.take(a, rows, axis=0), shape), widest) for a in data[:2])
    coef, _, y_mean = model_of(fit, True).plane
    scores, y = project(Block(x), to_scores), y - y_mean.high - y_mean.low
    errors = xp.zeros_like(scores)
    for start, stop in spans(y.shape[-1], max(1, FOLD_BATCH_VALUES // math.prod(scores.shape))):
        fitted = xp.cumulative_sum(scores[..., None] * coef[:, None, :, start:stop], axis=-2)
        errors = errors + xp.sum(((y[..., None, start:stop] - fitted) / unit) ** 2, axis=-1)
    return xp.sum(shares * errors, axis=-2) / y.shape[-1]


def _own_rows(held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's rows, made equal in number by rows with no share, and their shares."""
    counts = held_out.sum(axis=1, keepdims=True)
    rows = np.argsort(~held_out, axis=1, kind="stable")[:, : counts.max()]
    return rows.ravel(), np.take_along_axis(held_out, rows, axis=1)[..., None] / counts[..., None]


def _cross_validate(
    problem: Problem, scale: bool, folds: Any, max_k: int | None
) -> tuple[int, Array, Array]:
    source = problem.source
    backend, p = source.backend, source.columns
    with problem.solving(3, FILL_REMEDY):
        # Checked here, so that an error points into the data and not into a batch of folds.
        summarise(source, center=True, gram=False, min_rows=3)
        y = widened(source.data.y)
        unit = nonzero(largest(abs(y - y[:1, :])))
    codes = fold_codes(folds, problem)
    fewest = len(codes) - int(np.bincount(codes).max())
    limit, why = min(fewest - 1, p), f"the smallest training set has {fewest} rows of {p} variables"
    is_capped = max_k is None and limit > DEFAULT_MAX_K
    default = min(DEFAULT_MAX_K, max(limit, 1))
    max_k = check_count("max_k", default if max_k is None else max_k, 1, limit, why)
    errors = []
    with backend.scope():
        for training, held_out in training_sets(problem, codes):
            models, fits = _regress_on_scores(training, max_k, scale)
            rows, shares = _own_rows(held_out[..., 0])
            own = backend.from_numpy(rows), backend.from_numpy(shares, backend.widest_float)
            errors.append(_fold_errors(source.data, own, models._projection(True), fits, unit))
        curves = np.concatenate(list(map(to_numpy, errors)), dtype=np.float64)
        mse, stderr = curves.mean(axis=0), curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
        best = np.argmin(mse)
        k = 1 + int(np.argmax(mse <= mse[best] + stderr[best]))
        if is_capped and best == max_k - 1:
            advice = f"More may do better: raise max_k, up to {limit}."
            warnings.warn(f"The best of {max_k} components is the last. {advice}", stacklevel=3)
        mse, stderr = (curve * float(unit[0, 0]) * float(unit[0, 0]) for curve in (mse, stderr))
        if curves.any() and not source.precision.tiny <= mse.max() <= source.precision.huge:
            raise out_of_range(backend.xp.finfo(source.dtype).bits)
        return k, backend.from_numpy(mse, source.dtype), backend.from_numpy(stderr, source.dtype)
