"""The middle of the sandwich estimators, in coordinates where the bread is the identity."""

from typing import NamedTuple, TypeVar

from .._backend import Array, backend_of, namespace, tree_map
from .blocks import Block, weighted
from .matrices import at_least, nonzero, norm, ratio, total
from .normal_equations import Fit
from .pairs import Pair
from .precision import precision_of
from .products import cross

T = TypeVar("T")

# A leverage this many roundings from one is one: the row fits itself and has no residual.
UNIT_LEVERAGE_ROUNDINGS = 1000


class Plane(NamedTuple):
    """The part of a fit that rows are measured against."""

    coef: Array
    x_mean: Pair
    y_mean: Pair
    spread: Array
    whitener: Array
    root_weight: Array
    residual_rms: Array
    has_intercept: bool


def plane_of(fit: Fit, has_intercept: bool) -> Plane:
    fields = {name: getattr(fit, name) for name in Plane._fields if name != "has_intercept"}
    return Plane(**fields, has_intercept=has_intercept)


def _like(block: Block, arrays: T) -> T:
    return tree_map(lambda array: backend_of(block.x).cast(array, block.x.dtype), arrays)


def block_residuals(block: Block, coef: Array, x_mean: Pair, y_mean: Pair) -> Array:
    coef, x_mean, y_mean = _like(block, (coef, x_mean, y_mean))
    level = y_mean.low - x_mean.low @ coef
    return (block.y - y_mean.high) - ((block.x - x_mean.high) @ coef + level)


def block_coordinates(block: Block, plane: Plane) -> Array:
    """Rows in a basis with uncorrelated columns of unit mean square; the constant comes last."""
    xp = namespace(block.x)
    mean, spread, whitener = _like(block, (plane.x_mean, plane.spread, plane.whitener))
    whitened = (block.x - mean.high - mean.low) / spread @ whitener
    constant = xp.full_like(whitened[..., :1], float(plane.has_intercept))
    return xp.concat([whitened, constant], axis=-1)


def _shares(block: Block, plane: Plane) -> Array:
    """Each row's share of the total weight."""
    root = _like(block, plane.root_weight)
    return weighted(1 / root, block.weights) / root


def block_leverage(block: Block, plane: Plane) -> Array:
    return _shares(block, plane) * total(block_coordinates(block, plane) ** 2, -1)


def free_share(leverage: Array, plane: Plane) -> Array:
    """One minus the leverage, and exactly zero for a row that fits itself."""
    blur = UNIT_LEVERAGE_ROUNDINGS * precision_of(plane.coef).eps
    return namespace(leverage).where(1 - leverage > blur, 1 - leverage, 0.0)


def _pulls(block: Block, plane: Plane) -> Array:
    """How hard each row pulls on the fit, relative to a typical residual: (..., m, n, 1)."""
    typical = _like(block, nonzero(plane.residual_rms))
    pulls = (
        block_residuals(block, plane.coef, plane.x_mean, plane.y_mean)
        / typical
        * _shares(block, plane)
    )
    return pulls.mT[..., None]


def block_meat(block: Block, plane: Plane, leverage_power: float) -> Array:
    """Σ s sᵀ over the rows' scores s, for each response: (..., m, q, q)."""
    coordinates, pulls = block_coordinates(block, plane), _pulls(block, plane)
    if leverage_power:
        free = free_share(_shares(block, plane) * total(coordinates**2, -1), plane)
        pulls = ratio(pulls, free[..., None, :, :] ** leverage_power)
    scores = coordinates[..., None, :, :] * pulls
    return cross(scores, scores)


def _cluster_totals(values: Array, codes: Array, clusters: int) -> Array:
    """Sums of the rows that share a code. The standard has no scatter, so this sorts."""
    backend = backend_of(values)
    xp, (*batch, rows, width) = backend.xp, values.shape
    members = xp.reshape(codes, (-1, rows)).shape[0]
    offsets = backend.arange(members)[:, None] * clusters
    codes = xp.reshape(xp.where(codes < 0, 0, codes), (members, rows))
    codes = xp.reshape(backend.cast(codes, offsets.dtype) + offsets, (-1,))
    order = xp.argsort(codes)
    ordered = xp.take(xp.reshape(values, (-1, width)), order, axis=0)
    running = xp.cumulative_sum(backend.cast(ordered, backend.wide), axis=0, include_initial=True)
    edges = xp.searchsorted(xp.take(codes, order), backend.arange(members * clusters + 1))
    totals = xp.take(running, edges, axis=0)
    return xp.reshape(totals[1:, :] - totals[:-1, :], (*batch, clusters, width))


def block_cluster_scores(block: Block, plane: Plane, clusters: int) -> tuple[Array, Array]:
    """Each cluster's summed scores, (..., m, G, q), and its count of rows, (..., G, 1)."""
    backend = backend_of(block.x)
    xp = backend.xp
    scores = block_coordinates(block, plane)[..., None, :, :] * _pulls(block, plane)
    beside = xp.moveaxis(scores, -3, -2)
    totals = _cluster_totals(xp.reshape(beside, (*beside.shape[:-2], -1)), block.clusters, clusters)
    totals = xp.moveaxis(xp.reshape(totals, (*totals.shape[:-1], *beside.shape[-2:])), -2, -3)
    present = weighted(xp.ones_like(block.x[..., :1]), block.weights) > 0
    return totals, _cluster_totals(backend.cast(present, totals.dtype), block.clusters, clusters)


def standard_errors(rows: Array, residual_rms: Array, meat: Array | None, df: Array) -> Array:
    """Of the fitted value at each row of whitened coordinates, for each response."""
    xp = namespace(rows)
    if meat is None:
        return norm(rows, -1) * (residual_rms / xp.sqrt(df))
    rows = rows[..., None, :, :]
    return xp.sqrt(at_least(xp.sum((rows @ meat) * rows, axis=-1).mT, 0.0)) * residual_rms
