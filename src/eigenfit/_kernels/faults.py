"""Locating the values that made a pass fail, for the error message."""

from typing import NamedTuple

from .._backend import Array, backend_of, namespace
from .blocks import Block
from .matrices import count


class Faults(NamedTuple):
    """Per column of x, y and weights side by side, along a leading axis of kinds.

    The kinds are NaN, infinite and negative.
    """

    rows: Array
    counts: Array
    first_rows: Array


def block_faults(block: Block) -> Faults:
    backend = backend_of(block.x)
    xp = backend.xp
    values = xp.concat([a for a in (block.x, block.y, block.weights) if a is not None], axis=-1)
    found = xp.stack([xp.isnan(values), xp.isinf(values), values < 0])
    first = xp.argmax(xp.astype(found, xp.int8), axis=-2, keepdims=True)
    return Faults(backend.full((), values.shape[-2], first.dtype), count(found, -2), first)


def merge_faults(a: Faults, b: Faults) -> Faults:
    first = namespace(a.counts).where(a.counts > 0, a.first_rows, a.rows + b.first_rows)
    return Faults(a.rows + b.rows, a.counts + b.counts, first)
