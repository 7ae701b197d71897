"""The leading eigenpairs of a symmetric operator, by block Lanczos or a full decomposition."""

from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import (
    Array,
    Backend,
    backend_of,
    compiled,
    for_small_matrices,
    namespace,
    take_rows,
    to_numpy,
    transfer,
)
from eigenfit._engine.linalg import lanczos
from eigenfit._engine.linalg.entries import nonzero
from eigenfit._engine.linalg.factorisations import deflate, descending_eigh, inverse_cholesky
from eigenfit._engine.linalg.lanczos import Lanczos, StoppingRule
from eigenfit._engine.linalg.matrices import diagonal, diagonal_matrix, take_sorted
from eigenfit._engine.linalg.precision import Precision

from .operators import DataGram, GivenMatrix, Operator
from .plan import Plan, basis_rows

EIGH, KRYLOV, LOW_RANK = 0, 1, 2
# Not a seed that users pick, or their simulated factors would be our starting vectors.
NOISE_SEED = 0x45494745_4E464954
# Drawing takes as long as a few steps on a GPU, so the latest draws are kept unless they are large.
MAX_KEPT_NOISE = 2**20


class Eigenpairs(NamedTuple):
    """The leading eigenvalues, as a column, and eigenvectors, as rows."""

    values: Array
    vectors: Array
    lowest: Array
    """The most negative eigenvalue that came to light."""
    solver: Array
    ok: Array


class Locked(NamedTuple):
    """Eigenvectors that are known already and are to be projected out."""

    axes: Array
    wanted: Array
    """How many more pairs are needed."""
    floor: Array
    """A residual that is small enough, however small the eigenvalue."""


def top_eigenpairs(
    operator: Operator,
    k: int,
    trace: Array,
    plan: Plan,
    locked: Locked | None = None,
    first: Array | None = None,
) -> Eigenpairs:
    """The k leading pairs. Their `ok` is false only if no solver that fits converged.

    `first` is the operator's product with Lanczos's first block, if that is known already.
    """
    backend = backend_of(trace)

    def decompose() -> Eigenpairs:
        matrix = operator.matrix(None if locked is None else locked.axes)
        if plan.once_formed is None or locked is not None:
            return _decompose(matrix, k)
        return top_eigenpairs(GivenMatrix(matrix, operator.precision), k, trace, plan.once_formed)

    def iterate(width: int, first: Array | None = None) -> tuple[Eigenpairs, Array]:
        return _lanczos(operator, k, trace, width, plan.max_steps, locked, first)

    if not plan.widths:
        return decompose()
    pairs, converged = iterate(plan.widths[0], first)
    if len(plan.widths) > 1:
        # An eigenvalue may have more copies than the narrow block could find.
        pairs = backend.when(converged & ~pairs.ok, lambda: iterate(plan.widths[1])[0], pairs)
    return backend.when(~pairs.ok, decompose, pairs) if plan.can_decompose else pairs


@compiled
def _decompose(matrix: Array, k: int) -> Eigenpairs:
    backend, batch = backend_of(matrix), matrix.shape[:-2]
    values, vectors = descending_eigh(matrix)
    flags = backend.full(batch, EIGH), backend.full(batch, True)
    return Eigenpairs(values[..., :k, :], vectors[..., :k, :], values[..., -1:, :], *flags)


def _lanczos(
    operator: Operator,
    k: int,
    trace: Array,
    width: int,
    max_steps: int,
    locked: Locked | None,
    first: Array | None,
) -> tuple[Eigenpairs, Array]:
    """The eigenpairs, and whether their residuals converged."""
    backend, batch = backend_of(trace), trace.shape[:-2]
    # Dividing by the trace keeps the squares in the residual norms within range.
    size, capacity, axes = nonzero(trace), basis_rows(k, width), None
    rule = StoppingRule(k, k, 0.0, operator.precision, capacity, max_steps)
    if locked is not None:
        axes, rule = locked.axes, rule._replace(wanted=locked.wanted, floor=locked.floor / size)
    near = for_small_matrices(backend, batch)
    rule, keep = transfer(rule, near), width * (capacity // width // 2)

    def step(old: Lanczos, product: Array | None = None) -> Lanczos:
        block = old.next_block if axes is None else backend.run(deflate, old.next_block, axes)
        product = operator.times(block) if product is None else product
        state = lanczos.extend(old, _scaled(product, axes, size), rule)
        return near.when(state.full, lambda: lanczos.restart(state, keep), state)

    noise = fixed_noise(backend, batch, width, operator.order, orthonormal=True)
    # Unless the products are BLAS's own, its threads would only be in their way.
    in_blas = not (backend.has_kernels or backend.compiles or isinstance(operator, DataGram))
    with nullcontext() if in_blas else backend.sharing_cores():
        start = lanczos.start(noise, capacity if backend.compiles or batch else 0)
        start = start if first is None else step(start, first)
        return _as_eigenpairs(near.loop(step, start), rule, size)


@compiled
def _scaled(product: Array, axes: Array | None, size: Array) -> Array:
    return deflate(product, axes) / size


@compiled
def _as_eigenpairs(state: Lanczos, rule: StoppingRule, size: Array) -> tuple[Eigenpairs, Array]:
    values, vectors, complete = lanczos.ritz_pairs(state, rule)
    solver = namespace(values).full_like(state.steps, KRYLOV)
    small = (values, state.lowest, solver, complete, state.converged)
    values, lowest, solver, complete, converged = transfer(small, backend_of(size))
    return Eigenpairs(values * size, vectors, lowest * size, solver, complete), converged


def fixed_noise(
    backend: Backend, batch: tuple[int, ...], rows: int, order: int, orthonormal: bool = False
) -> Array:
    """Standard normal rows that are the same on every call and every backend."""
    draw = _kept_noise if rows * order <= MAX_KEPT_NOISE else _noise
    noise = backend.from_numpy(draw(rows, order, orthonormal), backend.widest_float)
    return backend.xp.broadcast_to(noise, (*batch, rows, order))


def _noise(rows: int, order: int, orthonormal: bool) -> np.ndarray:
    noise = np.random.default_rng(NOISE_SEED).standard_normal((rows, order))
    return np.ascontiguousarray(np.linalg.qr(noise.T)[0].T) if orthonormal else noise


_kept_noise = lru_cache(maxsize=6)(_noise)


def reaching(pairs: Eigenpairs, trace: Array, share: float | None, data: Precision) -> Eigenpairs:
    """The fewest leading pairs that explain `share` of the trace, or all if none do."""
    if share is None or share == 1:
        return pairs
    explained = np.cumsum(to_numpy(pairs.values)[:, 0])
    k = 1 + int(np.sum(explained < (share - data.gram_noise) * to_numpy(trace)[0, 0]))
    values, vectors = take_rows((pairs.values, pairs.vectors), 0, min(k, len(explained)))
    return pairs._replace(values=values, vectors=vectors)


def places(values: Array) -> Array:
    """0, 1, ... down a column of eigenvalues."""
    return backend_of(values).arange(values.shape[-2])[:, None]


def joined_pairs(old: Eigenpairs, locked: Array, axes: Array, more: Eigenpairs) -> Eigenpairs:
    """The `locked` old values with their `axes`, then as many of `more` as there is room for."""
    xp, place = namespace(axes), places(old.values) - locked

    def joined(kept: Array, new: Array) -> Array:
        return xp.where(place < 0, kept, take_sorted(new, xp.where(place < 0, 0, place), -2))

    vectors, solver = joined(axes, deflate(more.vectors, axes)), xp.minimum(old.solver, more.solver)
    return Eigenpairs(joined(old.values, more.values), vectors, old.lowest, solver, more.ok)


def orthonormalise(rows: Array, used: Array) -> Array:
    """Make nearly orthogonal rows orthonormal, moving the later ones; unused rows become zero."""
    backend = backend_of(rows)
    xp, gram = backend.xp, rows @ rows.mT
    lengths = xp.sqrt(diagonal(gram))
    inverses = xp.where(used.mT & (lengths > 0), 1 / nonzero(lengths), 0.0)
    gram = gram * inverses * inverses.mT + diagonal_matrix(backend.cast(inverses == 0, rows.dtype))
    return (inverse_cholesky(gram).mT * inverses) @ rows
