"""Factorisations in XLA: in few operations, and for a batch on a CPU without stalling."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.custom_batching
import jax.numpy as jnp

from .threads import allowed_threads
from .types import Native, T

# For this many matrices up to this order, a loop over their columns beats LAPACK's over the batch.
MANY_MATRICES = 64
NARROW_ORDER = 12
# jaxlib shares a batch among XLA's threads, and waits in one of them. If as many factorisations run
# at once as there are threads, all wait for ever. A solve starts fewer than this many.
FEW_THREADS = 4
# From the first of these orders on, LAPACK wakes its threads, which then spin against XLA's for
# longer than a pass takes. It factors a block on one thread. Past the last, it is worth the wait.
BLOCKED_ORDERS = range(32, 1025)
BLOCK = 16


def _may_stall() -> bool:
    return jax.default_backend() == "cpu" and allowed_threads() < FEW_THREADS


def _seeing_batches(factorise: Callable[[Native], T]) -> Callable[[Native], T]:
    """Where a batch might stall, `factorise` is given the axes that vmap would hide from it."""
    batched = jax.custom_batching.custom_vmap(factorise)

    def whole_batch(_: int, __: object, matrices: Native) -> tuple[T, T]:
        parts = differentiable(matrices)
        return parts, jax.tree.map(lambda _: True, parts)

    batched.def_vmap(whole_batch)
    # A function with its own rule for vmap has no reverse mode, so derivatives go round it.
    differentiable = jax.custom_jvp(lambda matrix: batched(matrix))
    differentiable.defjvp(partial(jax.jvp, factorise))

    def call(matrix: Native) -> T:
        may_be_hidden = isinstance(matrix, jax.core.Tracer) and _may_stall()
        return (differentiable if may_be_hidden else factorise)(matrix)

    return call


def _in_turn(factorise: Callable[[Native], T], matrix: Native) -> T:
    """`factorise(matrix)`, one member at a time where a whole batch might never return."""
    *batch, rows, columns = matrix.shape
    if math.prod(batch) < 2 or not _may_stall():
        return factorise(matrix)
    parts = jax.lax.map(factorise, matrix.reshape(-1, rows, columns))
    whole: T = jax.tree.map(lambda part: part.reshape(*batch, *part.shape[1:]), parts)
    return whole


def factored(factorise: Callable[[Native], T], matrix: Native) -> T:
    return _seeing_batches(partial(_in_turn, factorise))(matrix)


def _are_many(matrices: Native) -> bool:
    return math.prod(matrices.shape[:-2]) >= MANY_MATRICES and matrices.shape[-1] <= NARROW_ORDER


def diagonal(matrix: Native) -> Native:
    order = min(matrix.shape[-2:])
    return jnp.sum(jnp.where(jnp.eye(order, dtype=bool), matrix[..., :order, :order], 0), axis=-2)


@jax.jit  # type: ignore[untyped-decorator]
def _factor_by_columns(matrices: Native) -> Native:
    index = jnp.arange(matrices.shape[-1])

    def step(j: Native, lower: Native) -> Native:
        column = matrices[..., j] - jnp.sum(lower * lower[..., j, None, :], axis=-1)
        column = jnp.where(index >= j, column / jnp.sqrt(column[..., j, None]), 0)
        return jnp.where(index == j, column[..., None], lower)

    return jax.lax.fori_loop(0, len(index), step, jnp.zeros_like(matrices))


@jax.jit  # type: ignore[untyped-decorator]
def _invert_by_rows(upper: Native) -> Native:
    index = jnp.arange(upper.shape[-1])

    def step(done: Native, inverse: Native) -> Native:
        i = len(index) - 1 - done
        row = (index == i) - jnp.sum(upper[..., i, :, None] * inverse, axis=-2)
        return jnp.where(index[:, None] == i, (row / upper[..., i, i, None])[..., None, :], inverse)

    return jax.lax.fori_loop(0, len(index), step, jnp.zeros_like(upper))


def _library_factor(matrix: Native) -> Native:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def _library_inverse(upper: Native) -> Native:
    identity = jnp.broadcast_to(jnp.eye(upper.shape[-1], dtype=upper.dtype), upper.shape)
    return jax.lax.linalg.triangular_solve(upper, identity, left_side=True)


def _is_best_in_blocks(matrix: Native) -> bool:
    return jax.default_backend() == "cpu" and matrix.shape[-1] in BLOCKED_ORDERS


def _solved(upper: Native, right: Native, transposed: bool = False) -> Native:
    """With one step of refinement, a block's inverse is as accurate as substitution."""
    inverse = _library_inverse(upper)
    matrix, inverse = (upper.mT, inverse.mT) if transposed else (upper, inverse)
    first = inverse @ right
    return first + inverse @ (right - matrix @ first)


def _block(matrix: Native, start: Native, axis: int) -> Native:
    return jax.lax.dynamic_slice_in_dim(matrix, start, BLOCK, matrix.ndim + axis)


def _by_blocks(rows_at: Callable[..., Native], matrix: Native, upwards: bool) -> Native:
    """An upper triangle, whose blocks of rows are `rows_at(start, matrix, those found so far)`."""
    order = matrix.shape[-1]
    index = jnp.arange(order + -order % BLOCK)
    widths = [(0, 0)] * (matrix.ndim - 2) + [(0, len(index) - order)] * 2
    padded = jnp.pad(matrix, widths) + jnp.diag(index >= order)

    def step(found: Native, start: Native) -> tuple[Native, None]:
        rows = rows_at(start, padded, found)
        rows = jnp.where(index >= start + index[:BLOCK, None], rows, 0)
        return jax.lax.dynamic_update_slice_in_dim(found, rows, start, found.ndim - 2), None

    found = jax.lax.scan(step, jnp.zeros_like(padded), index[::BLOCK], reverse=upwards)[0]
    return found[..., :order, :order]


def _factor_rows(start: Native, matrix: Native, upper: Native) -> Native:
    rest = _block(matrix, start, -1).mT - _block(upper, start, -1).mT @ upper
    corner = _library_factor(_block(rest, start, -1).mT).mT
    rows = _solved(corner, rest, transposed=True)
    return jax.lax.dynamic_update_slice_in_dim(rows, corner, start, rows.ndim - 1)


def _inverse_rows(start: Native, upper: Native, inverse: Native) -> Native:
    index = jnp.arange(upper.shape[-1])
    rows = _block(upper, start, -2)
    identity = index == start + index[:BLOCK, None]
    return _solved(_block(rows, start, -1), identity - rows @ inverse)


@jax.jit  # type: ignore[untyped-decorator]
def _factor_by_blocks(matrix: Native) -> Native:
    return _by_blocks(_factor_rows, matrix, upwards=False).mT


@jax.jit  # type: ignore[untyped-decorator]
def _invert_by_blocks(upper: Native) -> Native:
    return _by_blocks(_inverse_rows, upper, upwards=True)


@_seeing_batches
def cholesky(matrix: Native) -> Native:
    if _are_many(matrix):
        return _factor_by_columns(matrix)
    return _in_turn(_factor_by_blocks if _is_best_in_blocks(matrix) else _library_factor, matrix)


@_seeing_batches
def invert_upper(upper: Native) -> Native:
    if _are_many(upper):
        return _invert_by_rows(upper)
    return _in_turn(_invert_by_blocks if _is_best_in_blocks(upper) else _library_inverse, upper)
