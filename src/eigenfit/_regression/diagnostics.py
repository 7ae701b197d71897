"""Kernels for what a fit says about single rows. None makes an n × n matrix."""

from .._backend import Array, namespace
from .._kernels.blocks import Block, root_weighted
from .._kernels.matrices import at_least
from .._kernels.sandwich import (
    Plane,
    block_coordinates,
    block_leverage,
    block_residuals,
    free_share,
    standard_errors,
)


def block_reach(
    block: Block, plane: Plane, meat: Array | None, df: Array, sigma: Array | None, t: Array
) -> Array:
    """Half the width of the interval for the mean, or, given `sigma`, for a new value."""
    xp = namespace(block.x)
    error = standard_errors(block_coordinates(block, plane), plane.residual_rms, meat, df)
    if sigma is not None:
        error = xp.hypot(error, sigma if block.weights is None else sigma / xp.sqrt(block.weights))
    return t * error


def _standardised(block: Block, plane: Plane, sigma: Array) -> tuple[Array, Array]:
    xp, leverage = namespace(block.x), block_leverage(block, plane)
    free = free_share(leverage, plane)
    residuals = block_residuals(block, plane.coef, plane.x_mean, plane.y_mean)
    residuals = root_weighted(residuals, block.weights)
    return residuals / (sigma * xp.sqrt(xp.where(free > 0, free, xp.nan))), leverage


def block_studentized(block: Block, plane: Plane, sigma: Array, df: Array | None) -> Array:
    """Given `df`, each residual is judged by the sigma of the fit without its row."""
    residuals = _standardised(block, plane, sigma)[0]
    if df is None:
        return residuals
    return residuals * namespace(residuals).sqrt((df - 1) / at_least(df - residuals**2, 0.0))


def block_cooks_distance(block: Block, plane: Plane, sigma: Array, parameters: Array) -> Array:
    residuals, leverage = _standardised(block, plane, sigma)
    return residuals**2 * leverage / (1 - leverage) / parameters
