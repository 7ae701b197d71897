"""Double-word numbers: the unevaluated sum of two floats, with twice the digits (Dekker 1971)."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, namespace

from .precision import precision_of


class DoubleWord(NamedTuple):
    high: Array
    low: Array

    def scaled(self, power_of_two: Array | float) -> "DoubleWord":
        return DoubleWord(self.high * power_of_two, self.low * power_of_two)

    def columns(self, which: slice) -> "DoubleWord":
        return DoubleWord(self.high[..., which], self.low[..., which])


def as_double_word(array: Array) -> DoubleWord:
    return DoubleWord(array, namespace(array).zeros_like(array))


def two_sum(a: Array, b: Array) -> DoubleWord:
    """`a + b` and its rounding error (Knuth)."""
    a, b = backend_of(a).barrier((a, b))
    high = a + b
    b_part = high - a
    # (a - (high - b_part)) + (b - b_part), reusing the temporaries to stay in the cache.
    low = b_part - high
    low += a
    b_part -= b
    low -= b_part
    return DoubleWord(high, low)


def add(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    high, error = two_sum(a.high, b.high)
    return two_sum(high, error + (a.low + b.low))


def subtract(a: DoubleWord, b: DoubleWord) -> DoubleWord:
    return add(a, DoubleWord(-b.high, -b.low))


def narrow(number: DoubleWord, dtype: object) -> DoubleWord:
    """The same number as two floats of type `dtype`."""
    backend = backend_of(number.high)
    if number.high.dtype == dtype:
        return number
    high = backend.barrier(backend.cast(number.high, dtype))
    low = (number.high - backend.cast(high, number.high.dtype)) + number.low
    return DoubleWord(high, backend.cast(low, dtype))


def _halves(array: Array) -> DoubleWord:
    """Veltkamp's split. The product is by a power of two, so fusing it changes nothing."""
    shifted = array * 2.0 ** -(-precision_of(array).bits // 2) + array
    shifted = backend_of(array).barrier(shifted)
    high = shifted - (shifted - array)
    return DoubleWord(high, array - high)


def multiply(number: DoubleWord, factor: Array) -> DoubleWord:
    a = _halves(number.high)
    b = _halves(factor)
    product = add(two_sum(a.high * b.high, a.high * b.low), two_sum(a.low * b.high, a.low * b.low))
    return two_sum(product.high, product.low + number.low * factor)
