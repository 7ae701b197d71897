"""Residuals and their products with x, in plain or double-word precision.

A `depth` of 0 is plain arithmetic, and each level above it adds one exact slice to the products.
"""

from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, namespace, primitive, tree_map
from eigenfit._engine.linalg.double_word import (
    DoubleWord,
    add,
    as_double_word,
    multiply,
    subtract,
    two_sum,
)
from eigenfit._engine.linalg.exact_products import exact_cross, exact_product, slice_columns
from eigenfit._engine.linalg.products import column_sums, cross

from .blocks import Block, Standardisation, times

# Sums of double words round about ten times more than sums of exact slices, so they go no deeper.
DOUBLE_WORD_DEPTH = 3


class Residuals(NamedTuple):
    """Weighted sums of the residuals times x, times one, and times themselves."""

    gradient: DoubleWord
    total: DoubleWord
    squares: Array


def _shifted_exactly(
    values: Array, how: Standardisation, weights: Array | None
) -> tuple[Array, Any]:
    parts = (values, None) if how.shift is None else two_sum(values, -how.shift)
    if weights is None:
        return parts
    # A dropped row lies far from the shift, and would set the scale of the slices.
    return tree_map(lambda part: namespace(part).where(weights > 0, part, 0.0), parts)


def _exactly(values: Array, how: Standardisation, weights: Array | None) -> DoubleWord:
    high, low = _shifted_exactly(values, how, weights)
    number = as_double_word(high) if low is None else DoubleWord(high, low)
    return number if how.multiplier is None else number.scaled(how.multiplier)


@primitive
def standardise_exactly(
    block: Block, x: Standardisation, y: Standardisation
) -> tuple[DoubleWord, DoubleWord]:
    """x and y shifted and scaled by powers of two, with no rounding. `low` parts are not used."""
    block = block.read()
    return _exactly(block.x, x, block.weights), _exactly(block.y, y, block.weights)


@primitive
def residual_products(
    block: Block,
    x: Standardisation,
    y: Standardisation,
    coef: DoubleWord,
    level: DoubleWord,
    depth: int,
) -> Residuals:
    """For the residuals r = y - x coef - level, with x and y as `standardise_exactly` has them."""
    block = block.read()
    multiplier = 1.0 if x.multiplier is None else x.multiplier.mT
    weights = block.weights
    coef = coef.scaled(multiplier)
    if depth == 0:
        rows = x.shifted(block.x)
        plain = times(y.shifted(block.y), y.multiplier) - (rows @ coef.high + level.high)
        weighted = times(plain, weights)
        gradient = cross(rows, weighted) * multiplier
        sums = column_sums(weighted)
        squares = column_sums(weighted * plain)
        return Residuals(as_double_word(gradient), as_double_word(sums), squares)
    sliced = slice_columns(_shifted_exactly(block.x, x, weights), depth)
    residuals = subtract(_exactly(block.y, y, weights), add(exact_product(sliced, coef), level))
    exact = residuals if weights is None else multiply(residuals, weights)
    right = slice_columns(exact, depth)
    return Residuals(
        exact_cross(sliced.slices, right).scaled(sliced.scale.mT * multiplier),
        exact if block.x.shape[-2] == 1 else exact_cross((block.ones(),), right),
        column_sums(exact.high * residuals.high),
    )


def merge_residuals(a: Residuals, b: Residuals) -> Residuals:
    return Residuals(add(a.gradient, b.gradient), add(a.total, b.total), a.squares + b.squares)
