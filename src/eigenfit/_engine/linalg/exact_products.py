"""Matrix products in double-word precision, from ordinary `matmul` (Ozaki and others, 2012).

Each operand is cut into slices of so few bits that their products make no rounding error. That
needs nothing beyond the standard, and works on a device with no float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, namespace

from .double_word import DoubleWord, add, as_double_word, two_sum
from .matrices import beside, largest, power_of_two, with_zero_rows
from .precision import Precision, precision_of


class Sliced(NamedTuple):
    """A matrix as Σ slices[i]·2^(-i·bits) times a scale per column (Ozaki's scheme).

    All slices but the last hold integers so small that `matmul` makes no rounding error on them.
    """

    slices: tuple[Array, ...]
    scale: Array


def slice_bits(precision: Precision) -> int:
    """Bits in a slice: two slices' product, summed over `exact_terms`, must fit a significand."""
    return (precision.bits - math.ceil(math.log2(precision.exact_terms))) // 2


def slice_columns(matrix: tuple[Array, Array | None], depth: int) -> Sliced:
    """Cut `depth` exact slices, each adding `slice_bits` bits to the precision of a product.

    `matrix` is a double word, whose low part may be `None`.
    """
    high, low = matrix
    xp = namespace(matrix[0])
    step = 2.0 ** slice_bits(precision_of(high))
    scale = power_of_two(largest(xp.abs(high), -2) / step) * 2
    inverse: Array | float = 1 / scale
    rest = high * inverse
    slices = []
    for level in range(depth):
        if level == 2 and low is not None:
            # The third slice reaches the bits of the low part.
            rest, low = two_sum(rest, low * (inverse * step**2))
            inverse = step**-2
        slices.append(xp.round(rest))
        rest -= slices[-1]
        rest *= step
    if low is not None:
        rest += low * (inverse * step**depth)
    return Sliced((*slices, rest), scale)


def _split_rows(array: Array, run: int) -> Array:
    """Split the rows into runs along a new axis, padding with zeros."""
    *batch, rows, width = array.shape
    runs = -(-rows // run)
    run = min(rows, run)
    return namespace(array).reshape(with_zero_rows(array, runs * run), (*batch, runs, run, width))


def _crosses(a: Array, b: Array, run: int) -> Array:
    """`a.mT @ b` for each run. Only b, the thin one, is transposed."""
    # XLA would fold the transposes into the product, which then takes four times as long.
    barrier = backend_of(a).barrier
    return barrier(barrier(_split_rows(b, run).mT) @ _split_rows(a, run)).mT


def _products(a: Array, b: Array, run: int) -> Array:
    """`a @ b` for each run, likewise."""
    xp = namespace(a)
    right = _split_rows(b, run)
    runs, run = right.shape[-3:-1]
    if spare := runs * run - a.shape[-1]:
        a = beside(a, xp.zeros_like(a[..., :spare]))
    return xp.moveaxis(xp.reshape(a, (*a.shape[:-1], runs, run)), -2, -3) @ right


def _add_exactly(integers: Array) -> DoubleWord:
    """Sum along the axis of runs, the upper and lower halves of the bits apart."""
    if integers.shape[-3] == 1:
        return as_double_word(integers[..., 0, :, :])
    xp = namespace(integers)
    half = 2.0 ** (precision_of(integers).bits // 2)
    upper = xp.round(integers / half) * half
    return two_sum(xp.sum(upper, axis=-3), xp.sum(integers - upper, axis=-3))


def _by_levels(
    in_runs: Callable[[Array, Array, int], Array], a: tuple[Array, ...], b: Sliced
) -> DoubleWord:
    xp = namespace(b.scale)
    precision = precision_of(b.scale)
    step = 2.0 ** -slice_bits(precision)
    width = b.scale.shape[-1]
    depth = len(b.slices) - 1
    zeros = xp.zeros_like(b.slices[0])
    # The products of slices i and j belong to level i + j, and those below `depth` are exact. The
    # others are rounded anyway, so for those the tail of b's slices is taken as one.
    tail = zeros
    products = []
    for i, part in enumerate(a):
        tail = b.slices[depth - i] + tail * step if i else b.slices[depth]
        right = xp.concat([*[zeros] * i, *b.slices[: depth - i], tail], axis=-1)
        products.append(in_runs(part, right, precision.exact_terms))
    levels = sum(products[1:], products[0])

    result = as_double_word(xp.sum(levels[..., depth * width :], axis=-3))
    exact = _add_exactly(levels[..., : depth * width])
    for level in reversed(range(depth)):
        result = add(result.scaled(step), exact.columns(slice(level * width, (level + 1) * width)))
    return result.scaled(b.scale)


def exact_cross(a: tuple[Array, ...], b: Sliced) -> DoubleWord:
    """`a.mT @ b` for a matrix `a` given by its slices alone."""
    return _by_levels(_crosses, a, b)


def exact_product(a: Sliced, b: DoubleWord) -> DoubleWord:
    """`a @ b`."""
    scaled = slice_columns(b.scaled(a.scale.mT), len(a.slices) - 1)
    return _by_levels(_products, a.slices, scaled)
