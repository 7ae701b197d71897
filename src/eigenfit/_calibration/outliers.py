"""`outlier_limits`: how large T² and Q may be for an ordinary new sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from .._backend import Array, Native, eager, namespace, spans, to_numpy, tree_map
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY
from .._input.options import check_count, check_share
from .._pca import PCAResult
from .._pca.fit import pca_of_problem
from .._primitives.blocks import Block
from .._result import Result, static, unwrapped
from .folds import group_codes
from .summaries import BATCH_VALUES

# Up to this many samples or groups each is held out alone; beyond, a twentieth is hardly missed.
LEAVE_ONE_OUT_ROWS, FOLDS = 64, 20
# With this many held-out values beyond it, their own quantile is steady enough to be the limit.
ENOUGH_IN_TAIL = 5

# From a batch of training sets to their models, and those models' loadings as columns.
Refit: TypeAlias = Callable[[Problem], tuple[Any, Array]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutlierLimits(Result):
    """An ordinary new sample exceeds each limit with probability about `1 - level`."""

    t2: Native
    """The limit on Hotelling's T²."""
    q: Native
    """The limit on the squared distance from the model."""
    mean: Native | None
    # Those of the model that the limits are for; `None` in limits saved without them.
    scale: Native | None
    k: int = static()
    """The number of components that they are for."""
    level: float = static()
    """The share of ordinary samples within each."""

    def _repr(self) -> str:
        shape = f"k={self.k}, level={self.level}"
        return self._described(shape, lambda: f"t2={float(self.t2):.6g}, q={float(self.q):.6g}")


@eager
def outlier_limits(
    x: Any,
    k: int,
    level: float = 0.95,
    *,
    scale: bool = False,
    groups: Any = None,
    variables: Literal["columns", "rows"] = "columns",
    backend: str | None = None,
) -> OutlierLimits:
    """Limits on `t2` and `q` for new samples, under the model `pca(x, k, scale=scale)`.

    Parameters
    ----------
    x : array or frame, (n, p)
        The training samples: one dense matrix in memory.
    k : int
        How many components.
    level : float
        The share of ordinary new samples that each limit should pass.
    scale : bool
        Whether to divide each variable by its standard deviation first.
    groups : labels, (n,), optional
        Samples with the same label, such as replicates, are held out together, and the limits are
        for a sample from a new group. Without it, replicates make the limits far too tight.
    variables : {"columns", "rows"}
        With "rows", x is (p, n).
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    OutlierLimits
        With `t2` and `q`.

    Notes
    -----
    The T² limit is from the F distribution. The Q limit is from the residuals of samples held out
    of the fit, since the training residuals are too small, above all for wide data. If too few lie
    beyond the level, it is from a normal fit to their cube roots.

    References
    ----------
    Wilson and Hilferty (1931). The distribution of chi-square. Proceedings of the National Academy
    of Sciences 17, 684–688.

    Examples
    --------
    >>> limits = outlier_limits(np.random.default_rng(0).standard_normal((200, 5)), 2)
    >>> print(limits.t2.round(1))
    6.1
    """
    problem = open_problem(x, variables=variables, backend=backend).whole_matrix("outlier_limits")
    with problem.solving(3, FILL_REMEDY):
        k = _checked(k, problem, groups)
    model = pca_of_problem(problem, k, scale=scale, on_nan=FILL_REMEDY)
    return limits_of_pca(problem, replace(model, variables="columns"), scale, level, groups)


def _groups_and_folds(problem: Problem, groups: Any) -> tuple[np.ndarray, np.ndarray]:
    n = int(problem.source.rows)
    codes = np.arange(n) if groups is None else group_codes(groups, "groups", problem)
    return codes, codes if codes.max() < LEAVE_ONE_OUT_ROWS else codes % FOLDS


def most_held_out_components(problem: Problem, groups: Any) -> int:
    folds = _groups_and_folds(problem, groups)[1]
    return min(len(folds) - int(np.bincount(folds).max()) - 1, problem.source.columns)


def _checked(k: int, problem: Problem, groups: Any) -> int:
    n, p = problem.source.rows, problem.source.columns
    why = f"x has {n} samples of {p} variables, and some samples are held out"
    return check_count("k", k, 1, most_held_out_components(problem, groups), why)


def limits_of_pca(
    problem: Problem, model: PCAResult, scale: bool, level: float, groups: Any
) -> OutlierLimits:
    def refit(training: Problem) -> tuple[PCAResult, Array]:
        models = pca_of_problem(training, model.components.shape[0], scale=scale)
        return models, models.components.mT

    problem = replace(problem, source=problem.source.with_data(y=None))
    return limits_of(problem, model, model.mean, refit, level, groups)


def limits_of(
    problem: Problem, model: Any, mean: Native, refit: Refit, level: float, groups: Any
) -> OutlierLimits:
    """For a model with `transform`, `q`, `rank` and `scale`."""
    import scipy.special

    level, source, n = check_share("level", level), problem.source, int(problem.source.rows)
    scores = to_numpy(model.transform(source.data.x, whiten=True))
    k = _checked(scores.shape[1], problem, groups)
    codes, folds = _groups_and_folds(problem, groups)
    # Null components add nothing to T², so only the real ones count.
    rank = max(1, int(model.rank))
    count = _independent(scores[:, :rank], codes)
    df = max(count - rank, 1)
    t2 = rank * (count + 1) / df * (n - 1) / n * scipy.special.fdtri(rank, df, level)
    held_out = _held_out_q(problem, model.scale, refit, folds)
    q = _upper_limit(held_out, _independent(np.cbrt(held_out)[:, None], codes), level)
    with source.backend.scope():
        t2, q = (unwrapped(source.backend.full((), float(v), source.dtype)) for v in (t2, q))
    fitted = {"mean": mean, "scale": model.scale, "ok": model.ok}
    return OutlierLimits(t2=t2, q=q, k=k, level=level, labels=problem.labels, **fitted)


def _independent(values: np.ndarray, codes: np.ndarray) -> float:
    """How many independent rows `values` is worth in these groups: n over Kish's design effect."""
    n, sizes = len(codes), np.bincount(codes)
    centred = values - values.mean(axis=0, dtype=np.float64)
    squares = float(np.sum(centred**2))
    if len(sizes) == n or squares == 0:
        return n
    between = sum(np.sum(np.bincount(codes, column) ** 2 / sizes) for column in centred.T)
    correlation = max(0.0, 1 - (squares - between) / (n - len(sizes)) / (squares / (n - 1)))
    return max(2.0, float(n / (1 + (sizes @ sizes / n - 1) * correlation)))


def _repeated(copies: int, array: Array) -> Array:
    return namespace(array).broadcast_to(array, (copies, *array.shape))


def _held_out_q(problem: Problem, scale: Array, refit: Refit, folds: np.ndarray) -> np.ndarray:
    """From batches of problems that each give one fold no weight."""
    source, backend, q = problem.source, problem.source.backend, np.empty(len(folds))
    xp, step = backend.xp, max(1, BATCH_VALUES // math.prod(source.data.x.shape))
    with backend.scope():
        for start, stop in spans(int(folds.max()) + 1, step):
            held_out = folds == np.arange(start, stop)[:, None]
            x, y = tree_map(partial(_repeated, stop - start), source.data[:2])
            data = Block(x, y, backend.from_numpy(1.0 - held_out[..., None], backend.widest_float))
            models, loadings = refit(
                replace(problem, source=replace(source, data=data), by_rows=False)
            )
            # A variable that is constant without this fold has no scale there, so it borrows one.
            constant = xp.all(loadings == 0, axis=-1) & (models.scale == 1)
            models = replace(models, scale=xp.where(constant, scale, models.scale))
            fold, row = np.nonzero(held_out)
            q[row] = to_numpy(models.q(x))[fold, row]
    return q


def _upper_limit(values: np.ndarray, n: float, level: float) -> float:
    """What one more value stays under with probability `level`, if these are worth `n`."""
    import scipy.special

    if n * (1 - level) >= ENOUGH_IN_TAIL:
        return float(np.quantile(values, level, method="weibull"))
    # Q is nearly a multiple of a chi-squared variable, whose cube root is nearly normal
    # (Wilson and Hilferty), so the normal prediction limit applies to the cube roots.
    roots = np.cbrt(values)
    reach = scipy.special.stdtrit(n - 1, level) * np.sqrt(1 + 1 / n)
    return float(max(roots.mean() + reach * roots.std(ddof=1), 0.0) ** 3)
