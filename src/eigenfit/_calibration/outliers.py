"""`outlier_limits`: how large T² and Q may be for an ordinary new sample."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .._backend import Native, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY
from .._input.options import check_count, check_share
from .._pca import PCAResult
from .._pca.fit import pca_of_problem
from .._result import Result, static, unwrapped
from .folds import group_codes, training_sets

# Up to this many samples or groups each is held out alone; beyond, a twentieth is hardly missed.
LEAVE_ONE_OUT_ROWS, FOLDS = 64, 20
# With this many held-out values beyond it, their own quantile is steady enough to be the limit.
ENOUGH_IN_TAIL = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutlierLimits(Result):
    """An ordinary new sample exceeds each limit with probability about `1 - level`."""

    t2: Native
    q: Native
    mean: Native | None
    scale: Native | None
    """Those of the model that the limits are for; `None` in limits saved without them."""
    k: int = static()
    level: float = static()

    def _repr(self) -> str:
        shape = f"k={self.k}, level={self.level}"
        return self._described(shape, lambda: f"t2={float(self.t2):.6g}, q={float(self.q):.6g}")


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

    The T² limit is from the F distribution. The Q limit is from the residuals of samples held out
    of the fit, since the training residuals are too small, above all for wide data.

    Parameters
    ----------
    groups : labels, (n,), optional
        Samples with the same label, such as replicates, are held out together, and the limits are
        for a sample from a new group. Without it, replicates make the limits far too tight.

    The other parameters are those of `pca`.
    """
    import scipy.special

    level = check_share("level", level)
    problem = open_problem(x, variables=variables, backend=backend).whole_matrix("outlier_limits")
    source = problem.source
    n, p = int(source.rows), source.columns
    with problem.solving(3, FILL_REMEDY):
        codes = np.arange(n) if groups is None else group_codes(groups, "groups", problem)
        folds = codes if codes.max() < LEAVE_ONE_OUT_ROWS else codes % FOLDS
        why = f"x has {n} samples of {p} variables, and some samples are held out"
        k = check_count("k", k, 1, min(n - int(np.bincount(folds).max()) - 1, p), why)
    model = pca_of_problem(problem, k, scale=scale, on_nan=FILL_REMEDY)
    model = replace(model, variables="columns")
    # Null components add nothing to T², so only the real ones count.
    rank = max(1, int(model.rank))
    count = _independent(to_numpy(model.transform(source.data.x, whiten=True))[:, :rank], codes)
    df = max(count - rank, 1)
    t2 = rank * (count + 1) / df * (n - 1) / n * scipy.special.fdtri(rank, df, level)
    held_out = _held_out_q(problem, model, scale, folds)
    q = _upper_limit(held_out, _independent(np.cbrt(held_out)[:, None], codes), level)
    with source.backend.scope():
        t2, q = (unwrapped(source.backend.full((), float(v), source.dtype)) for v in (t2, q))
    fitted = {"mean": model.mean, "scale": model.scale, "ok": model.ok}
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


def _held_out_q(problem: Problem, whole: PCAResult, scale: bool, folds: np.ndarray) -> np.ndarray:
    backend, q = problem.source.backend, np.empty(len(folds))
    xp = backend.xp
    with backend.scope():
        for training, held_out in training_sets(problem, folds):
            models = pca_of_problem(training, whole.components.shape[0], scale=scale)
            # A variable that is constant without this fold has no scale there, so it borrows one.
            constant = xp.all(models.components == 0, axis=-2) & (models.scale == 1)
            models = replace(models, scale=xp.where(constant, whole.scale, models.scale))
            fold, row = np.nonzero(held_out[..., 0])
            q[row] = to_numpy(models.q(training.source.data.x))[fold, row]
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
