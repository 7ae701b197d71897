"""Scans that run only when a pass has left a doubt: for extreme values, bad ones and exact ones."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, leaves, namespace, primitive
from eigenfit._engine.linalg.matrices import beside, count, largest, with_zero_rows
from eigenfit._engine.linalg.precision import SINGLE

from .blocks import Block


class Faults(NamedTuple):
    """Per column of x, y and weights side by side, along a leading axis of kinds.

    The kinds are NaN, infinite and negative.
    """

    rows: Array
    counts: Array
    first_rows: Array


@primitive
def find_faults(block: Block) -> Faults:
    block = block.read()
    backend = backend_of(block.x)
    xp = backend.xp
    values = beside(*leaves((*block.values, block.weights)))
    found = xp.stack([xp.isnan(values), xp.isinf(values), values < 0])
    first = xp.argmax(xp.astype(found, xp.int8), axis=-2, keepdims=True)
    return Faults(backend.full((), values.shape[-2], first.dtype), count(found, -2), first)


def merge_faults(a: Faults, b: Faults) -> Faults:
    first = namespace(a.counts).where(a.counts > 0, a.first_rows, a.rows + b.first_rows)
    return Faults(a.rows + b.rows, a.counts + b.counts, first)


@primitive
def magnitudes(block: Block) -> Array:
    """The largest magnitude in each column of x and y, and last among the weights."""
    block = block.read()
    # A compiler would take long to fold a whole column of ones.
    one = backend_of(block.x).full((*block.x.shape[:-2], 1, 1), 1.0, block.x.dtype)
    parts = (*block.values, one if block.weights is None else block.weights)
    return beside(*(largest(with_zero_rows(abs(part), 1), -2) for part in parts))


def count_inexact(block: Block) -> Array:
    """For each column of x: one if any value is not a whole number that float32 holds exactly."""
    x = block.read().x
    xp = namespace(x)
    is_inexact = (x != xp.floor(x)) | (abs(x) >= 2.0**SINGLE.bits)
    return xp.astype(xp.any(is_inexact, axis=-2, keepdims=True), xp.int32)


def merge_magnitudes(a: Array, b: Array) -> Array:
    return namespace(a).maximum(a, b)
