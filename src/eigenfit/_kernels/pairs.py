"""Numbers held as the unevaluated sum of two floats, and products that lose none of it."""

import math
from typing import NamedTuple

from .._backend import Array, backend_of, namespace
from .matrices import largest, power_of_two
from .precision import Precision, precision_of


class Pair(NamedTuple):
    high: Array
    low: Array

    @property
    def value(self) -> Array:
        return self.high + self.low

    def scaled(self, power_of_two: Array) -> "Pair":
        return Pair(self.high * power_of_two, self.low * power_of_two)


def as_pair(array: Array) -> Pair:
    return Pair(array, namespace(array).zeros_like(array))


def two_sum(a: Array, b: Array) -> Pair:
    """`a + b` and its rounding error (Knuth)."""
    a, b = backend_of(a).barrier((a, b))
    high = a + b
    b_part = high - a
    # (a - (high - b_part)) + (b - b_part), reusing the temporaries to stay in the cache.
    low = b_part - high
    low += a
    b_part -= b
    low -= b_part
    return Pair(high, low)


def add(a: Pair, b: Pair) -> Pair:
    high, error = two_sum(a.high, b.high)
    return two_sum(high, error + (a.low + b.low))


def subtract(a: Pair, b: Pair) -> Pair:
    return add(a, Pair(-b.high, -b.low))


def narrow(pair: Pair, dtype: object) -> Pair:
    """The same number as two floats of type `dtype`."""
    backend = backend_of(pair.high)
    if pair.high.dtype == dtype:
        return pair
    high = backend.barrier(backend.cast(pair.high, dtype))
    low = (pair.high - backend.cast(high, pair.high.dtype)) + pair.low
    return Pair(high, backend.cast(low, dtype))


def _halves(array: Array) -> Pair:
    """Veltkamp's split. The product is by a power of two, so fusing it changes nothing."""
    shifted = array * 2.0 ** -(-precision_of(array).bits // 2) + array
    shifted = backend_of(array).barrier(shifted)
    high = shifted - (shifted - array)
    return Pair(high, array - high)


def multiply(pair: Pair, factor: Array) -> Pair:
    a, b = _halves(pair.high), _halves(factor)
    product = add(two_sum(a.high * b.high, a.high * b.low), two_sum(a.low * b.high, a.low * b.low))
    return two_sum(product.high, product.low + pair.low * factor)


class Sliced(NamedTuple):
    """A matrix as Σ slices[i]·2^(-i·bits) times a scale per column (Ozaki's scheme).

    All slices but the last hold integers so small that `matmul` makes no rounding error on them.
    """

    slices: tuple[Array, ...]
    scale: Array


def slice_bits(precision: Precision) -> int:
    """Bits in a slice: two slices' product, summed over `exact_terms`, must fit a significand."""
    return (precision.bits - math.ceil(math.log2(precision.exact_terms))) // 2


def slice_columns(pair: Pair, depth: int) -> Sliced:
    """Cut `depth` exact slices, each adding `slice_bits` bits to the precision of a product.

    The low part may be `None`.
    """
    xp = namespace(pair.high)
    step = 2.0 ** slice_bits(precision_of(pair.high))
    scale = power_of_two(largest(xp.abs(pair.high), -2) / step) * 2
    inverse = 1 / scale
    rest, low = pair.high * inverse, pair.low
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


def _in_runs(array: Array, run: int) -> Array:
    """Split the rows into runs along a new axis, padding with zeros."""
    backend = backend_of(array)
    *batch, rows, width = array.shape
    if rows > run and rows % run:
        padding = backend.full((*batch, -rows % run, width), 0.0, array.dtype)
        array = backend.xp.concat([array, padding], axis=-2)
    return backend.xp.reshape(array, (*batch, -(-rows // run), min(rows, run), width))


def _add_runs(integers: Array) -> Pair:
    """Sum along the axis of runs, the upper and lower halves of the bits apart."""
    if integers.shape[-3] == 1:
        return as_pair(integers[..., 0, :, :])
    xp = namespace(integers)
    half = 2.0 ** (precision_of(integers).bits // 2)
    upper = xp.round(integers / half) * half
    return two_sum(xp.sum(upper, axis=-3), xp.sum(integers - upper, axis=-3))


def exact_cross(a: tuple[Array, ...], b: Sliced) -> Pair:
    """`a.mT @ b` for a matrix `a` given by its slices alone."""
    xp, precision = namespace(b.scale), precision_of(b.scale)
    step = 2.0 ** -slice_bits(precision)
    width, depth = b.scale.shape[-1], len(b.slices) - 1
    beside = _in_runs(xp.concat(b.slices, axis=-1), precision.exact_terms)
    terms: dict[int, list[Array]] = {}
    for i, part in enumerate(a):
        products = _in_runs(part, precision.exact_terms).mT @ beside
        for j in range(depth + 1):
            terms.setdefault(i + j, []).append(products[..., j * width : (j + 1) * width])
    inexact = sum(sum(terms[level]) * step**level for level in terms if level >= depth)
    result = as_pair(xp.sum(inexact, axis=-3))
    for level in reversed(range(depth)):
        result = add(result, _add_runs(sum(terms[level])).scaled(step**level))
    return result.scaled(b.scale)


def exact_product(a: Sliced, b: Pair) -> Pair:
    """`a @ b`."""
    scaled = slice_columns(b.scaled(a.scale.mT), len(a.slices) - 1)
    return exact_cross(tuple(part.mT for part in a.slices), scaled)
