"""Rows measured against a fit: residuals, whitened coordinates and leverage."""

from typing import NamedTuple, TypeVar

from .._backend import Array, backend_of, namespace, tree_map
from .blocks import Block, weighted
from .fit import Fit
from .matrices import norm, total
from .pairs import Pair

T = TypeVar("T")


class Plane(NamedTuple):
    """The part of a fit that rows are measured against."""

    coef: Array
    y_mean: Pair
    residual_rms: Array
    x_mean: Pair
    spread: Array
    whitener: Array
    root_weight: Array
    has_intercept: bool

    def responses(self, start: int, stop: int) -> "Plane":
        own = tree_map(lambda a: a[..., start:stop], (self.coef, self.y_mean, self.residual_rms))
        return self._replace(coef=own[0], y_mean=own[1], residual_rms=own[2])

    def widened(self) -> "Plane":
        backend = backend_of(self.coef)
        arrays = tree_map(lambda array: backend.cast(array, backend.wide), tuple(self[:-1]))
        return Plane._make((*arrays, self.has_intercept))


def plane_of(fit: Fit, has_intercept: bool) -> Plane:
    """In the widest float, with the digits that narrowing took from the coefficients."""
    backend = backend_of(fit.coef)
    coef = backend.cast(fit.coef, backend.wide) + backend.cast(fit.coef_error, backend.wide)
    fields = (fit.y_mean, fit.residual_rms, fit.x_mean, fit.spread, fit.whitener, fit.root_weight)
    return Plane(coef, *fields, has_intercept).widened()


def like(block: Block, arrays: T) -> T:
    return tree_map(lambda array: backend_of(block.x).cast(array, block.x.dtype), arrays)


def block_residuals(block: Block, coef: Array, x_mean: Pair, y_mean: Pair) -> Array:
    coef, x_mean, y_mean = like(block, (coef, x_mean, y_mean))
    level = y_mean.low - x_mean.low @ coef
    return (block.y - y_mean.high) - ((block.x - x_mean.high) @ coef + level)


def with_constant(rows: Array, plane: Plane) -> Array:
    """With a last column of ones, or of zeros for a fit without an intercept."""
    xp = namespace(rows)
    return xp.concat([rows, xp.full_like(rows[..., :1], float(plane.has_intercept))], axis=-1)


def block_coordinates(block: Block, plane: Plane) -> Array:
    """Rows in a basis with uncorrelated columns of unit mean square; the constant comes last."""
    mean, spread, whitener = like(block, (plane.x_mean, plane.spread, plane.whitener))
    return with_constant((block.x - mean.high - mean.low) / spread @ whitener, plane)


def term_rows(plane: Plane, origin: Array | float = 0.0) -> Array:
    """The coordinates of each slope times its column's spread, and last of the fit at `origin`."""
    xp = namespace(plane.whitener)
    offset = ((origin - plane.x_mean.high) - plane.x_mean.low) / plane.spread @ plane.whitener
    slopes = xp.concat([plane.whitener, xp.zeros_like(plane.spread.mT)], axis=-1)
    return xp.concat([slopes, with_constant(offset, plane)], axis=-2)


def unused_axes(plane: Plane) -> Array:
    """Ones for the coordinates that are zero in every row, as a row."""
    backend = backend_of(plane.whitener)
    used = with_constant(norm(plane.whitener, -2), plane)
    return backend.cast(used == 0, used.dtype)


def shares(block: Block, plane: Plane) -> Array:
    """Each row's share of the total weight."""
    root = like(block, plane.root_weight)
    return weighted(1 / root, block.weights) / root


def block_leverage(block: Block, plane: Plane) -> Array:
    return shares(block, plane) * total(block_coordinates(block, plane) ** 2, -1)
