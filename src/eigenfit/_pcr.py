"""`pcr`: regression on principal components, with the number of them cross-validated."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ._backend import Array, backend_of, compiled, namespace, to_numpy, tree_map
from ._input import Problem, open_problem
from ._input.diagnosis import FILL_REMEDY
from ._input.options import check_choice, check_count
from ._kernels.blocks import Block
from ._kernels.matrices import all_finite, diagonal_matrix, invert_factor, ratio, root, total
from ._kernels.pairs import Pair, narrow, two_sum
from ._kernels.sums import Sums, block_sums, merge_sums
from ._pca import PCAResult
from ._pca.fit import pca_of_problem
from ._pca.folds import fold_codes, training_sets, whole_matrix
from ._regression.model import LinearModel
from ._report import Report
from ._result import static, unwrapped
from ._solvers.summary import UnusableDataError, summarise

DEFAULT_MAX_K = 20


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
    folds: Any = 10,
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
    folds : int or labels, (n,)
        A number of consecutive runs of rows, or a label for each row; rows with the same label are
        held out together.
    max_k : int, optional
        By default 20, or as many as the smallest training set allows.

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
    x: Array, y: Array, held_out: Array, projection: tuple[Pair, Array], sums: Sums
) -> Array:
    """Each fold's mean squared error on its own rows, for each number of components."""
    backend = backend_of(x)
    assert sums.y is not None
    xp, (whitener, effects) = backend.xp, _whitened(sums)
    scores = _scores(backend.cast(x, backend.wide), projection) @ whitener
    residuals = backend.cast(y, backend.wide) - sums.y.mean.high - sums.y.mean.low
    shares = backend.cast(held_out, backend.wide)
    shares = shares / (total(shares) * y.shape[-1])
    errors = []
    for j in range(effects.shape[-2]):
        residuals = residuals - scores[..., j : j + 1] * effects[..., j : j + 1, :]
        errors.append(xp.sum(shares * residuals * residuals, axis=(-2, -1)))
    return xp.stack(errors, axis=-1)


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
    max_k = check_count(
        "max_k", min(DEFAULT_MAX_K, max(limit, 1)) if max_k is None else max_k, 1, limit, why
    )
    errors = []
    with backend.scope():
        for training, held_out in training_sets(problem, codes):
            models, sums = _regress_on_scores(training, max_k, scale)
            data = source.data
            errors.append(
                to_numpy(_fold_errors(data.x, data.y, held_out, _projection(models), sums))
            )
        curves = np.concatenate(errors)
        mse, stderr = curves.mean(axis=0), curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
        best = np.argmin(mse)
        k = 1 + int(np.argmax(mse <= mse[best] + stderr[best]))
        return k, backend.from_numpy(mse, source.dtype), backend.from_numpy(stderr, source.dtype)
