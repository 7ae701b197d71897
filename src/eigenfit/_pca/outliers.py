"""`outlier_limits`: how large T² and Q may be for an ordinary new sample."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._backend import Array, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY
from .._input.options import check_count, check_share
from .._result import Result, static, unwrapped
from .fit import pca_of_problem
from .folds import training_sets, whole_matrix

# Up to this many samples each is held out alone; beyond, a twentieth is hardly missed.
LEAVE_ONE_OUT_ROWS, FOLDS = 64, 20
# With this many held-out values beyond it, their own quantile is steady enough to be the limit.
ENOUGH_IN_TAIL = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutlierLimits(Result):
    """An ordinary new sample exceeds each limit with probability about `1 - level`."""

    t2: Array
    q: Array
    k: int = static()
    level: float = static()

    def _repr(self) -> str:
        return self._described(
            f"k={self.k}, level={self.level}",
            lambda: f"t2={float(self.t2):.6g}, q={float(self.q):.6g}",
        )


def outlier_limits(
    x: Any,
    k: int,
    level: float = 0.95,
    *,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    backend: str | None = None,
) -> OutlierLimits:
    """Limits on `t2` and `q` for new samples, under the model `pca(x, k, scale=scale)`.

    The T² limit is from the F distribution. The Q limit is from the residuals of samples held out
    of the fit, since the training residuals are too small, above all for wide data.
    """
    import scipy.special

    level = check_share("level", level)
    problem = whole_matrix(open_problem(x, variables=variables, backend=backend), "outlier_limits")
    source = problem.source
    n, p = int(source.rows), source.columns
    folds = n if n <= LEAVE_ONE_OUT_ROWS else FOLDS
    with problem.solving(3, FILL_REMEDY):
        why = f"x has {n} samples of {p} variables, and some samples are held out"
        k = check_count("k", k, 1, min(n - -(-n // folds) - 1, p), why)
    # Null components add nothing to T², so only the real ones count.
    rank = max(1, int(pca_of_problem(problem, k, scale=scale, on_nan=FILL_REMEDY).rank))
    t2 = rank * (n * n - 1) / (n * (n - rank)) * scipy.special.fdtri(rank, n - rank, level)
    q = _upper_limit(_held_out_q(problem, k, scale, np.arange(n) % folds), level)
    with source.backend.scope():
        t2, q = (unwrapped(source.backend.full((), float(v), source.dtype)) for v in (t2, q))
        ok = unwrapped(source.backend.full((), True))
    return OutlierLimits(t2=t2, q=q, k=k, level=level, ok=ok, labels=problem.labels)


def _held_out_q(problem: Problem, k: int, scale: bool, codes: np.ndarray) -> np.ndarray:
    values = []
    with problem.source.backend.scope():
        for training, held_out in training_sets(problem, codes):
            q = pca_of_problem(training, k, scale=scale).q(training.source.data.x)
            values.append(to_numpy(q)[to_numpy(held_out)[..., 0]])
    return np.concatenate(values).astype(np.float64)


def _upper_limit(values: np.ndarray, level: float) -> float:
    """What one more value like these stays under with probability `level`."""
    import scipy.special

    n = len(values)
    if n * (1 - level) >= ENOUGH_IN_TAIL:
        return float(np.quantile(values, level, method="weibull"))
    # Q is nearly a multiple of a chi-squared variable, whose cube root is nearly normal
    # (Wilson and Hilferty), so the normal prediction limit applies to the cube roots.
    roots = np.cbrt(values)
    reach = scipy.special.stdtrit(n - 1, level) * np.sqrt(1 + 1 / n)
    return float(max(roots.mean() + reach * roots.std(ddof=1), 0.0) ** 3)
