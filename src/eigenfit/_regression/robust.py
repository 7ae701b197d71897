"""The extra pass behind heteroscedasticity-robust and clustered standard errors."""

from typing import Literal, get_args

from .._backend import Array, compiled, namespace
from .._input import Problem
from .._kernels.blocks import add_all
from .._kernels.matrices import count
from .._kernels.normal_equations import Fit
from .._kernels.products import cross
from .._kernels.sandwich import block_cluster_scores, block_meat, plane_of

CovType = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster"]
COV_TYPES = get_args(CovType)
# Each residual is divided by this power of one minus its leverage.
LEVERAGE_POWERS = {"hc0": 0.0, "hc1": 0.0, "hc2": 0.5, "hc3": 1.0}


@compiled
def _corrected(meat: Array, groups: Array | None, fit: Fit, intercept: bool, kind: str) -> Array:
    """Apply the small-sample correction."""
    xp = namespace(meat)
    n = xp.astype(fit.tally[..., 1:2], meat.dtype)
    df = n - xp.astype(fit.rank, meat.dtype) - int(intercept)
    factor = n / df if kind == "hc1" else xp.ones_like(n)
    if groups is not None:
        groups = xp.astype(groups, meat.dtype)
        factor = xp.where(groups > 1, groups / (groups - 1) * (n - 1) / df, xp.nan)
    return xp.astype(meat * xp.where(df > 0, factor, xp.nan)[..., None], fit.coef.dtype)


def robust_meat(
    problem: Problem, fit: Fit, intercept: bool, cov_type: CovType
) -> tuple[Array | None, Array | None]:
    """The covariance of the whitened coefficients over the residuals' mean square, and G."""
    if cov_type == "classical":
        return None, None
    source, plane = problem.source.widened(), plane_of(fit, intercept)
    if cov_type != "cluster":
        meat = source.reduce(block_meat, add_all, plane, LEVERAGE_POWERS[cov_type])
        return _corrected(meat, None, fit, intercept, cov_type), None
    # Every block returns a row for each cluster, so it should be at least that long.
    size = problem.clusters
    scores, rows = source.reduce(block_cluster_scores, add_all, plane, size, min_rows=size)
    groups = count(rows > 0)
    if source.backend.surely(groups < 2):
        raise ValueError(
            "clusters has only one label among the rows used. Clustered standard errors need "
            "at least two clusters, and many more to be reliable."
        )
    return _corrected(cross(scores, scores), groups, fit, intercept, cov_type), groups[..., 0, 0]
