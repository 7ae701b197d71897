"""A square root of a Gram matrix that is as accurate as a QR decomposition of the rows.

A Gram matrix has rounded away the directions in which the data is small. Turning the rows onto
its eigenvectors puts those directions in columns of their own, and the Gram matrix of the turned
rows, scaled to a unit diagonal, holds them to full relative precision.
"""

import math
from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .blocks import Block, View
from .matrices import anywhere, at_least, descending_eigh, diagonal, diagonal_matrix, nonzero, svd
from .precision import precision_of
from .sums import Sums, block_sums

# One turn resolves about half the digits that are left; this is ample even in float32.
MAX_TURNS = 5


class Root(NamedTuple):
    """`factor.mT @ factor` is the Gram matrix."""

    factor: Array
    turns: Array
    pending: Array


def _is_rough(gram: Array) -> Array:
    """Whether rounding in `gram` blurs a direction that rounding in the data does not."""
    xp, precision = namespace(gram), precision_of(gram)
    floor = gram.shape[-1] * precision.gram_noise**2
    floored = gram + diagonal_matrix(xp.full_like(diagonal(gram), floor))
    size = xp.sqrt(diagonal(floored))
    values = descending_eigh(floored / size / size.mT)[0]
    return anywhere(values < precision.well_conditioned)


def _root(gram: Array) -> Array:
    backend = backend_of(gram)
    size = backend.xp.sqrt(at_least(diagonal(gram), 0.0))
    values, vectors = descending_eigh(gram / nonzero(size) / nonzero(size).mT)
    # In triangular form the small rows stay small, so turning them back keeps their digits.
    return backend.qr_factor(backend.xp.sqrt(at_least(values, 0.0)) * vectors * size)


@compiled
def first_root(gram: Array, must_turn: bool) -> Root:
    """The root of a Gram matrix whose diagonal is near one or zero."""
    backend = backend_of(gram)
    batch = gram.shape[:-2]
    pending = backend.full(batch, True) if must_turn else _is_rough(gram)
    return Root(_root(gram), backend.full(batch, 0), pending)


@compiled
def principal_turn(root: Root) -> Array:
    return svd(root.factor)[2].mT


def turned_sums(block: Block, view: View, turn: Array, center: bool) -> Sums:
    turned = view.shifted(block.x) @ (view.units.mT * turn)
    return block_sums(Block(turned, None, block.weights), center, True)


@compiled
def next_root(root: Root, turn: Array, turned: Sums, penalty: Array | None) -> Root:
    """The root from the Gram matrix of the turned rows, both per unit of weight."""
    gram = turned.xx / nonzero(turned.weight)
    if penalty is not None:
        gram = gram + turn.mT @ (penalty * turn)
    turns = root.turns + 1
    return Root(_root(gram) @ turn.mT, turns, _is_rough(gram) & (turns < MAX_TURNS))


def rank_threshold(eps: Array, columns: int) -> Array:
    """Singular values up to this, of columns with unit uncentred norm, are rounding error."""
    return 4 * eps * math.sqrt(columns)
