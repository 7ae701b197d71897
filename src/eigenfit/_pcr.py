"""`pcr`: regression on principal components, with the number of them cross-validated."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ._backend import Array, backend_of, compiled, namespace, spans, to_numpy, tree_map
from ._input import Problem, open_problem
from ._input.diagnosis import FILL_REMEDY
from ._input.options import check_choice, check_count
from ._kernels.blocks import Block
from ._kernels.matrices import all_finite, diagonal_matrix, invert_factor, ratio, root, total
from ._kernels.pairs import Pair, narrow, two_sum
from ._kernels.sums import Sums, block_sums, merge_sums
from ._pca import PCAResult
from ._pca.fit import pca_of_problem
from ._pca.folds import FOLD_BATCH_VALUES, fold_codes, training_sets, whole_matrix
from ._regression.model import LinearModel
from ._report import Report
from ._result import static, unwrapped
from ._solvers.summary import UnusableDataError, summarise

DEFAULT_MAX_K = 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCRResult(LinearModel):
    """A principal component regression, with `coef` and `intercept` in the original variables."""

    pca: PCAResult
    r2: Array
    """On the training rows."""
    cv_mse: Array | None
    """With `k="cv"`: the folds' average mean squared error for 1, 2, ... components."""
    cv_stderr: Array | None
    """The standard error of that average."""
    k: int = static()

    @property
    def rank(self) -> Array:
        """How many of the k components are not null."""
        return self.pca.rank

    @property
    def solver(self) -> str:
        return self.pca.solver

    def summary(self) -> Report:
        """The components used, or the cross-validation curve if there is one."""
        fit = self._single("summary()")
        if fit.cv_mse is None or fit.cv_stderr is None:
            return fit.pca.summary()
        ks = [str(k + 1) for k in range(len(fit.cv_mse))]
        notes = [f"k = {self.k} is the smallest within one standard error of the best"]
        if np.argmin(fit.cv_mse) == len(ks) - 1:
            more = ", so more components may do better" * (len(ks) < len(fit.x_mean))
            notes.append(f"The best is the last tried, k = {len(ks)}{more}")
        columns = [ks, fit.cv_mse, fit.cv_stderr]
        return Report.of("Principal component regression", notes, ["k", "MSE", "stderr"], columns)

    def _repr_html_(self) -> str | None:
        return None if self.ok.ndim else self.summary()._repr_html_()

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
    if y is None:
        raise TypeError("y is None. Pass the response, with one value for each row of x.")
    problem = open_problem(x, y, backend=backend)
    mse = stderr = None
    if isinstance(k, str):
        check_choice("k", k, ("cv",))
        k, mse, stderr = _cross_validate(
            whole_matrix(problem, 'pcr with k="cv"'), scale, folds, max_k
        )
    model, sums = _regress_on_scores(problem, k, scale)
    with problem.source.backend.scope():
        arrays = _in_original_variables(_projection(model), sums, problem.one_response)
        arrays["ok"] = arrays["ok"] & model.ok
    return PCRResult(
        **{name: unwrapped(array) for name, array in arrays.items()},
        x_mean=model.mean,
        x_mean_error=model.mean_error,
        n_samples=model.n_samples,
        pca=model,
        cv_mse=mse,
        cv_stderr=stderr,
        k=model.components.shape[-2],
        labels=problem.labels,
    )


def _projection(model: PCAResult) -> tuple[Pair, Array]:
    """The mean, and the matrix from deviations to scores of unit variance."""
    space = model._subspace
    axes = ratio((space.components / space.scale).mT, root(space.variances))
    return Pair(space.mean, space.mean_error), axes


def _scores(x: Array, projection: tuple[Pair, Array]) -> Array:
    mean, axes = tree_map(lambda array: namespace(x).astype(array, x.dtype), projection)
    return (x - mean.high - mean.low) @ axes


def _score_sums(block: Block, projection: tuple[Pair, Array]) -> Sums:
    return block_sums(block._replace(x=_scores(block.x, projection)), True, True)


def _regress_on_scores(problem: Problem, k: int, scale: bool) -> tuple[PCAResult, Sums]:
    source = problem.source
    of_x = replace(problem, source=replace(source, data=source.data._replace(y=None)))
    model = pca_of_problem(of_x, k, scale=scale, on_nan=FILL_REMEDY)
    with problem.solving(2, FILL_REMEDY):
        sums = source.widened().reduce(_score_sums, merge_sums, _projection(model))
        if source.backend.surely(~all_finite(sums.xy)):
            raise UnusableDataError
    return model, sums


def _whitened(sums: Sums) -> tuple[Array, Array]:
    """A triangular whitener of the scores, and y's coordinates along the whitened scores.

    The scores are uncorrelated but for rounding. Being triangular, the whitener removes that
    rounding for every number of leading components at once.
    """
    backend = backend_of(sums.xx)
    null = diagonal_matrix(backend.cast(sums.x.squares == 0, backend.wide))
    whitener = invert_factor(backend.cholesky(sums.xx + null).mT)
    return whitener, whitener.mT @ sums.xy


@compiled
def _in_original_variables(
    projection: tuple[Pair, Array], sums: Sums, one_response: bool
) -> dict[str, Array]:
    (mean, axes), backend = projection, backend_of(sums.xy)
    assert sums.y is not None
    xp, (whitener, effects), y_mean = backend.xp, _whitened(sums), two_sum(*sums.y.mean)
    coef = backend.cast(axes, backend.wide) @ (whitener @ effects)
    rows = {
        "intercept": y_mean.high - backend.cast(mean.high, backend.wide) @ coef,
        "r2": total(effects * effects, -2) / xp.where(sums.y.squares > 0, sums.y.squares, xp.nan),
    }
    rows["y_mean"], rows["y_mean_error"] = narrow(y_mean, axes.dtype)
    arrays = {name: row[..., 0, :] for name, row in rows.items()} | {"coef": coef}
    arrays = {
        name: backend.cast(a[..., 0] if one_response else a, axes.dtype)
        for name, a in arrays.items()
    }
    return arrays | {"ok": all_finite(coef)}


@compiled
def _fold_errors(
    data: Block, rows: Array, shares: Array, projection: tuple[Pair, Array], sums: Sums
) -> Array:
    """Each fold's mean squared error on its own `rows`, for each number of components."""
    backend = backend_of(rows)
    assert sums.y is not None
    xp, (whitener, effects) = backend.xp, _whitened(sums)
    x, y = (
        backend.cast(xp.reshape(xp.take(a, rows, axis=0), (*shares.shape[:2], -1)), backend.wide)
        for a in (data.x, data.y)
    )
    scores = _scores(x, projection) @ whitener
    y = y - sums.y.mean.high - sums.y.mean.low
    errors = xp.zeros_like(scores)
    for start, stop in spans(y.shape[-1], max(1, FOLD_BATCH_VALUES // math.prod(scores.shape))):
        fitted = xp.cumulative_sum(scores[..., None] * effects[:, None, :, start:stop], axis=-2)
        errors = errors + xp.sum((y[..., None, start:stop] - fitted) ** 2, axis=-1)
    return xp.sum(shares * errors, axis=-2) / y.shape[-1]


def _own_rows(held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fold's rows, made equal in number by rows with no share, and their shares."""
    counts = held_out.sum(axis=1, keepdims=True)
    rows = np.argsort(~held_out, axis=1, kind="stable")[:, : counts.max()]
    return rows.ravel(), np.take_along_axis(held_out, rows, axis=1) / counts


def _cross_validate(
    problem: Problem, scale: bool, folds: Any, max_k: int | None
) -> tuple[int, Array, Array]:
    source = problem.source
    backend, p = source.backend, source.columns
    with problem.solving(3, FILL_REMEDY):
        # Checked here, so that an error points into the data and not into a batch of folds.
        summarise(source, center=True, gram=False, min_rows=3)
    codes = fold_codes(folds, problem)
    fewest = len(codes) - int(np.bincount(codes).max())
    limit, why = min(fewest - 1, p), f"the smallest training set has {fewest} rows of {p} variables"
    is_capped = max_k is None and limit > DEFAULT_MAX_K
    max_k = check_count(
        "max_k", min(DEFAULT_MAX_K, max(limit, 1)) if max_k is None else max_k, 1, limit, why
    )
    errors = []
    with backend.scope():
        for training, held_out in training_sets(problem, codes):
            models, sums = _regress_on_scores(training, max_k, scale)
            rows, shares = _own_rows(held_out[..., 0])
            own = backend.from_numpy(rows), backend.from_numpy(shares[..., None], backend.wide)
            errors.append(to_numpy(_fold_errors(source.data, *own, _projection(models), sums)))
        curves = np.concatenate(errors)
        mse, stderr = curves.mean(axis=0), curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
        best = np.argmin(mse)
        k = 1 + int(np.argmax(mse <= mse[best] + stderr[best]))
        if is_capped and best == max_k - 1:
            advice = f"More may do better: raise max_k, up to {limit}."
            warnings.warn(f"The best of {max_k} components is the last. {advice}", stacklevel=3)
        return k, backend.from_numpy(mse, source.dtype), backend.from_numpy(stderr, source.dtype)
