"""Block Lanczos with full reorthogonalisation and thick restarts (Wu and Simon 2000).

Each step adds a block to an orthonormal basis V, and so rows to T = V A Vᵀ. An eigenpair (θ, s) of
T gives the Ritz pair (θ, s V), whose residual is the norm of R times the last block of s, where R
comes from orthonormalising the next block.

Vectors are rows. The newest block is the last of the basis, and until the basis is full its
first rows are absent or, where shapes must not change, zero. The basis stays where the operator
is, and T may be kept on the host, with one trip for each step.
"""

import math
from typing import NamedTuple

from eigenfit._engine.backend import (
    Array,
    Backend,
    backend_of,
    compiled,
    for_small_matrices,
    namespace,
    transfer,
)

from .factorisations import descending_eigh, remainder_of
from .matrices import above, anywhere, beside, diagonal_matrix, largest, norm, total
from .precision import Precision, precision_of

# Values this many residuals apart could be copies of one eigenvalue.
REPEAT_RESIDUALS = 1000
# Progress is first judged after this share of the steps allowed. Lanczos speeds up as it goes, so
# it is given up only if it is this many times too slow to finish.
FIRST_VERDICT = 0.3
ACCELERATION = 2
# Projecting out less than this many times the root of eps leaves a block orthonormal.
NEGLIGIBLE_LEAK = 0.1
# A full decomposition costs as many multiplications of a large matrix product as this times the
# order cubed, and this times its square. They were measured with OpenBLAS.
EIGH_WORK = 4
EIGH_SQUARE_WORK = 4000
# However dear that is, the basis grows by no more than this factor without one.
GROWTH_BETWEEN_VERDICTS = 1.25


class StoppingRule(NamedTuple):
    k: int
    wanted: Array | int
    """How many of the k pairs must converge."""
    floor: Array | float
    """A residual that is small enough however small the eigenvalue."""
    precision: Precision
    capacity: int
    max_steps: int
    step_work: float
    """The cost of a step, in the units of `decomposing_work`."""


class Lanczos(NamedTuple):
    basis: Array
    projected: Array
    """The operator in that basis."""
    values: Array
    ritz_coefficients: Array
    """Its eigenvalues and, as rows, its eigenvectors."""
    next_block: Array
    """Orthonormal, and orthogonal to the basis."""
    noise: Array
    room: Array | None
    """For a basis that grows: the array whose first rows it is. These three and the basis are where
    the operator is."""
    filled: Array
    steps: Array
    lowest: Array
    converged: Array
    full: Array
    pending: Array


def _orthonormal(rows: Array) -> tuple[Array, Array]:
    q, r = backend_of(rows).qr(rows.mT)
    return q.mT, r


@compiled
def start(noise: Array, capacity: int, grows: bool) -> Lanczos:
    """The state before any step. `noise` is orthonormal."""
    rows = 0 if grows else capacity
    backend = backend_of(noise)
    batch = noise.shape[:-2]
    order = noise.shape[-1]
    near = for_small_matrices(backend, batch)

    def zeros(place: Backend, *shape: int) -> Array:
        return place.full((*batch, *shape), 0.0, place.widest_float)

    return Lanczos(
        basis=zeros(backend, rows, order),
        projected=zeros(near, rows, rows),
        values=zeros(near, rows, 1),
        ritz_coefficients=zeros(near, rows, rows),
        next_block=noise,
        noise=noise,
        room=backend.empty((capacity, order), backend.widest_float) if grows else None,
        filled=near.full((*batch, 1, 1), 0),
        steps=near.full(batch, 0),
        lowest=zeros(near, 1, 1),
        converged=near.full(batch, False),
        full=near.full(batch, False),
        pending=near.full(batch, True),
    )


def _expand(state: Lanczos, product: Array, drop: int) -> tuple[Lanczos, Array, Array]:
    """The work on long vectors. Also the new rows of T, and R."""
    backend = backend_of(product)
    near = backend_of(state.values)
    eps = precision_of(product).eps
    if drop or state.room is None:
        basis = above(state.basis[..., drop:, :], state.next_block)
    else:
        rows = state.basis.shape[-2]
        basis = backend.with_rows(state.room, rows, state.next_block)
        basis = basis[: rows + product.shape[-2], :]
    overlap = product @ basis.mT
    remainder = product - overlap @ basis
    block, coupling = _orthonormal(remainder)
    leak = block @ basis.mT
    block = block - leak @ basis
    overlap, coupling, leak = transfer((overlap, coupling, leak), near)

    def again() -> tuple[Array, Array]:
        # On a matrix of low rank the remainder vanishes; noise at rounding level then carries on.
        size = norm(overlap) + norm(state.projected) + precision_of(product).tiny ** 0.25
        noise = backend.xp.roll(state.noise, 1, axis=-1)
        block = _orthonormal(remainder + transfer(eps * size, backend) * noise)[0]
        return _orthonormal(remainder_of(block, basis))[0], noise

    leaks = anywhere(norm(leak) > NEGLIGIBLE_LEAK * eps**0.5)
    block, noise = near.when(leaks, again, (block, state.noise))
    return state._replace(basis=basis, next_block=block, noise=noise), overlap, coupling


def decomposing_work(order: int) -> float:
    return order**2 * (EIGH_WORK * order + EIGH_SQUARE_WORK)


def _is_verdict_due(state: Lanczos, rule: StoppingRule) -> bool:
    """While the basis grows, T is not decomposed until the steps have cost as much as that does."""
    rows = state.basis.shape[-2]
    before = state.values.shape[-2]
    if state.room is None or rows == rule.capacity:
        return True
    steps = (rows - before) / state.next_block.shape[-2]
    is_cheap = steps * rule.step_work >= decomposing_work(rows)
    return rows >= rule.k and (is_cheap or rows >= GROWTH_BETWEEN_VERDICTS * before)


def _is_hopeless(worst: Array, steps: Array, width: int, rule: StoppingRule) -> Array:
    """Whether residuals that are `worst` times too large fall too slowly for the steps allowed."""
    backend = backend_of(worst)
    tolerance = rule.precision.residual
    # The last pair hardly starts to converge until the basis has twice as many rows.
    lead = min(2 * rule.k / width, rule.max_steps / 2)
    spent = (backend.cast(steps, worst.dtype) - lead) / (rule.max_steps - lead)
    needed = backend.xp.exp(spent * (math.log(tolerance) / ACCELERATION))
    return (spent > FIRST_VERDICT) & (worst * tolerance > needed)


@compiled
def extend(state: Lanczos, product: Array, rule: StoppingRule) -> Lanczos:
    """Add the next block, whose image under the operator is `product`."""
    backend = backend_of(state.values)
    xp = backend.xp
    width = product.shape[-2]
    drop = width if state.basis.shape[-2] == rule.capacity else 0
    state, overlap, coupling = _expand(state, product, drop)
    rows = state.basis.shape[-2]
    filled = state.filled + width
    upper = beside(state.projected[..., drop:, drop:], overlap[..., : rows - width].mT)
    projected = above(upper, overlap)
    if not _is_verdict_due(state, rule):
        return state._replace(projected=projected, filled=filled, steps=state.steps + 1)
    projected = (projected + projected.mT) / 2

    size = norm(projected) + precision_of(product).tiny ** 0.25
    index = backend.arange(rows)[:, None]
    # Placeholders get an eigenvalue below any real one, so they sort last and mix with none.
    placeholders = xp.where(index.mT < rows - filled, -2 * size, 0.0)
    values, ritz_coefficients = descending_eigh(projected + diagonal_matrix(placeholders))

    residuals = norm(ritz_coefficients[..., rows - width :] @ coupling.mT, -1)
    floor = rule.precision.gram_noise * size + rule.floor
    allowed = rule.precision.residual * xp.abs(values) + floor
    converged = ~anywhere(((residuals > allowed) & (index < rule.wanted)) | (filled < rule.k))
    steps = state.steps + 1
    lowest = xp.minimum(state.lowest, -largest(xp.where(index < filled, -values, 0.0)))
    worst = largest(xp.where(index < rule.wanted, residuals / allowed, 0.0))[..., 0, 0]
    stalled = (steps >= rule.max_steps) | _is_hopeless(worst, steps, width, rule)
    pending = ~converged & (~stalled | anywhere(filled < rule.k))
    full = pending & anywhere(filled == rule.capacity)
    return Lanczos(
        basis=state.basis,
        projected=projected,
        values=values,
        ritz_coefficients=ritz_coefficients,
        next_block=state.next_block,
        noise=state.noise,
        room=state.room,
        filled=filled,
        steps=steps,
        lowest=lowest,
        converged=converged,
        full=full,
        pending=pending,
    )


def _ritz_vectors(state: Lanczos, k: int) -> Array:
    return transfer(state.ritz_coefficients[..., :k, :], backend_of(state.basis)) @ state.basis


@compiled
def restart(state: Lanczos, keep: int) -> Lanczos:
    """Make room, keeping the leading Ritz vectors."""
    room = state.basis.shape[-2] - keep

    def after_zeros(array: Array, kept: Array) -> Array:
        return above(namespace(array).zeros_like(array[..., :room, :]), kept)

    return state._replace(
        room=None,
        basis=after_zeros(state.basis, _ritz_vectors(state, keep)),
        projected=diagonal_matrix(after_zeros(state.values, state.values[..., :keep, :]).mT),
        filled=namespace(state.filled).full_like(state.filled, keep),
    )


@compiled
def ritz_pairs(state: Lanczos, rule: StoppingRule) -> tuple[Array, Array, Array]:
    """The k leading values and vectors, and whether they are certainly the k leading.

    A block can find no more copies of an eigenvalue than it is wide, and the residuals do not
    show the ones it missed.
    """
    backend = backend_of(state.values)
    xp = backend.xp
    k = rule.k
    width = state.next_block.shape[-2]
    values = state.values[..., :k, :]
    floor = rule.precision.gram_noise * values[..., :1, :] + rule.floor
    blur = REPEAT_RESIDUALS * rule.precision.residual * xp.abs(values) + floor
    copies = total(backend.cast(xp.abs(values - values.mT) <= blur, values.dtype), -1)
    is_wanted = backend.arange(k)[:, None] < rule.wanted
    last = -largest(xp.where(is_wanted, -values, -xp.inf))
    # Further copies of the last wanted value would change nothing.
    displacing = values - last > rule.precision.residual * xp.abs(values) + floor
    complete = state.converged & ~anywhere((copies >= width) & displacing)
    return values, _ritz_vectors(state, k), complete
