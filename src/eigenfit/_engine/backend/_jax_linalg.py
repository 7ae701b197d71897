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


@_seeing_batches
def cholesky(matrix: Native) -> Native:
    if _are_many(matrix):
        return _factor_by_columns(matrix)
    return _in_turn(partial(jax.lax.linalg.cholesky, symmetrize_input=False), matrix)


def _inverse(upper: Native) -> Native:
    identity = jnp.broadcast_to(jnp.eye(upper.shape[-1], dtype=upper.dtype), upper.shape)
    return jax.lax.linalg.triangular_solve(upper, identity, left_side=True)


@_seeing_batches
def invert_upper(upper: Native) -> Native:
    return _invert_by_rows(upper) if _are_many(upper) else _in_turn(_inverse, upper)
