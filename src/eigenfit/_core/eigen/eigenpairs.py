"""The leading eigenpairs of a symmetric operator, by block Lanczos or a full decomposition."""

from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import (
    Array,
    backend_of,
    compiled,
    namespace,
    take_rows,
    to_numpy,
)
from eigenfit._engine.linalg.factorisations import deflate, descending_eigh, inverse_cholesky
from eigenfit._engine.linalg.matrices import diagonal, diagonal_matrix, nonzero, take_sorted
from eigenfit._engine.linalg.precision import Precision
from eigenfit._engine.operators import GivenMatrix, Operator
from eigenfit._engine.operators.iteration import Locked, leading_ritz_pairs
from eigenfit._engine.operators.plan import Plan

EIGH = 0
KRYLOV = 1
LOW_RANK = 2


class Eigenpairs(NamedTuple):
    """The leading eigenvalues, as a column, and eigenvectors, as rows."""

    values: Array
    vectors: Array
    lowest: Array
    """The most negative eigenvalue that came to light."""
    solver: Array
    ok: Array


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
        ritz = leading_ritz_pairs(operator, k, trace, width, plan, locked, first)
        solver = backend.full(trace.shape[:-2], KRYLOV)
        pairs = Eigenpairs(ritz.values, ritz.vectors, ritz.lowest, solver, ritz.complete)
        return pairs, ritz.converged

    if not plan.widths:
        return decompose()
    pairs, converged = iterate(plan.widths[0], first)
    if len(plan.widths) > 1:
        # An eigenvalue may have more copies than the narrow block could find.
        pairs = backend.when(converged & ~pairs.ok, lambda: iterate(plan.widths[1])[0], pairs)
    return backend.when(~pairs.ok, decompose, pairs) if plan.can_decompose else pairs


@compiled
def _decompose(matrix: Array, k: int) -> Eigenpairs:
    backend = backend_of(matrix)
    batch = matrix.shape[:-2]
    values, vectors = descending_eigh(matrix)
    return Eigenpairs(
        values=values[..., :k, :],
        vectors=vectors[..., :k, :],
        lowest=values[..., -1:, :],
        solver=backend.full(batch, EIGH),
        ok=backend.full(batch, True),
    )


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
    xp = namespace(axes)
    place = places(old.values) - locked

    def joined(kept: Array, new: Array) -> Array:
        return xp.where(place < 0, kept, take_sorted(new, xp.where(place < 0, 0, place), -2))

    vectors = joined(axes, deflate(more.vectors, axes))
    solver = xp.minimum(old.solver, more.solver)
    return Eigenpairs(joined(old.values, more.values), vectors, old.lowest, solver, more.ok)


def orthonormalise(rows: Array, used: Array) -> Array:
    """Make nearly orthogonal rows orthonormal, moving the later ones; unused rows become zero."""
    backend = backend_of(rows)
    xp = backend.xp
    gram = rows @ rows.mT
    lengths = xp.sqrt(diagonal(gram))
    inverses = xp.where(used.mT & (lengths > 0), 1 / nonzero(lengths), 0.0)
    gram = gram * inverses * inverses.mT + diagonal_matrix(backend.cast(inverses == 0, rows.dtype))
    return (inverse_cholesky(gram).mT * inverses) @ rows
