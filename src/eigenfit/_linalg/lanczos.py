"""Block Lanczos with full reorthogonalisation and thick restarts (Wu and Simon 2000).

Each step adds a block to an orthonormal basis V and decomposes T = V A Vᵀ. An eigenpair (θ, s) of
T gives the Ritz pair (θ, s V), whose residual is the norm of R times the last block of s, where R
comes from orthonormalising the next block.

Vectors are rows. The newest block is the last of the basis, and until the basis is full its
first rows are absent or, where shapes must not change, zero.
"""

import math
from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .entries import anywhere, largest, norm, total
from .factorisations import descending_eigh
from .matrices import above, beside, diagonal_matrix
from .precision import Precision, precision_of

# Values this many residuals apart could be copies of one eigenvalue.
REPEAT_RESIDUALS = 1000
# Progress is first judged after this share of the steps allowed. Lanczos speeds up as it goes, so
# it is given up only if it is this many times too slow to finish.
FIRST_VERDICT, ACCELERATION = 0.3, 2


class StoppingRule(NamedTuple):
    k: int
    wanted: Array | int
    """How many of the k pairs must converge."""
    floor: Array | float
    """A residual that is small enough however small the eigenvalue."""
    precision: Precision
    capacity: int
    max_steps: int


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
    filled: Array
    steps: Array
    lowest: Array
    converged: Array
    full: Array
    pending: Array


def _orthonormal(rows: Array) -> tuple[Array, Array]:
    q, r = namespace(rows).linalg.qr(rows.mT)
    return q.mT, r


@compiled
def start(noise: Array, rows: int) -> Lanczos:
    """The state before any step, with `rows` placeholders in the basis."""
    backend = backend_of(noise)
    batch, order = noise.shape[:-2], noise.shape[-1]

    def zeros(*shape: int) -> Array:
        return backend.full((*batch, *shape), 0.0, noise.dtype)

    return Lanczos(
        basis=zeros(rows, order),
        projected=zeros(rows, rows),
        values=zeros(rows, 1),
        ritz_coefficients=zeros(rows, rows),
        next_block=_orthonormal(noise)[0],
        noise=noise / norm(noise, -1),
        filled=backend.full((*batch, 1, 1), 0),
        steps=backend.full(batch, 0),
        lowest=zeros(1, 1),
        converged=backend.full(batch, False),
        full=backend.full(batch, False),
        pending=backend.full(batch, True),
    )


def _orthogonal_block(remainder: Array, basis: Array, noise: Array) -> tuple[Array, Array]:
    # On a matrix of low rank the remainder vanishes; noise at rounding level then carries on.
    next_block, coupling = _orthonormal(remainder + noise)
    for _ in range(2):
        next_block = next_block - (next_block @ basis.mT) @ basis
    return _orthonormal(next_block)[0], coupling


def _is_hopeless(worst: Array, steps: Array, rule: StoppingRule) -> Array:
    """Whether residuals that are `worst` times too large fall too slowly for the steps allowed."""
    backend, tolerance = backend_of(worst), rule.precision.residual
    spent = backend.cast(steps, worst.dtype) / rule.max_steps
    needed = backend.xp.exp(spent * (math.log(tolerance) / ACCELERATION))
    return (spent > FIRST_VERDICT) & (worst * tolerance > needed)


@compiled
def extend(state: Lanczos, product: Array, rule: StoppingRule) -> Lanczos:
    """Add the next block, whose image under the operator is `product`."""
    backend = backend_of(product)
    xp, width = backend.xp, product.shape[-2]
    drop = width if state.basis.shape[-2] == rule.capacity else 0
    basis = xp.concat([state.basis[..., drop:, :], state.next_block], axis=-2)
    rows, filled = basis.shape[-2], state.filled + width
    overlap = product @ basis.mT
    upper = beside(state.projected[..., drop:, drop:], overlap[..., : rows - width].mT)
    projected = above(upper, overlap)
    projected = (projected + projected.mT) / 2

    eps = precision_of(product).eps
    size = norm(projected) + precision_of(product).tiny ** 0.25
    index = backend.arange(rows)[:, None]
    # Placeholders get an eigenvalue below any real one, so they sort last and mix with none.
    placeholders = xp.where(index.mT < rows - filled, -2 * size, 0.0)
    values, ritz_coefficients = descending_eigh(projected + diagonal_matrix(placeholders))
    noise = xp.roll(state.noise, 1, axis=-1)
    next_block, coupling = _orthogonal_block(product - overlap @ basis, basis, eps * size * noise)

    residuals = norm(ritz_coefficients[..., rows - width :] @ coupling.mT, -1)
    floor = rule.precision.gram_noise * size + rule.floor
    allowed = rule.precision.residual * xp.abs(values) + floor
    converged = ~anywhere(((residuals > allowed) & (index < rule.wanted)) | (filled < rule.k))
    steps = state.steps + 1
    lowest = xp.minimum(state.lowest, -largest(xp.where(index < filled, -values, 0.0)))
    worst = largest(xp.where(index < rule.wanted, residuals / allowed, 0.0))[..., 0, 0]
    stalled = (steps >= rule.max_steps) | _is_hopeless(worst, steps, rule)
    pending = ~converged & (~stalled | anywhere(filled < rule.k))
    full = pending & anywhere(filled == rule.capacity)
    status = (filled, steps, lowest, converged, full, pending)
    return Lanczos(basis, projected, values, ritz_coefficients, next_block, noise, *status)


@compiled
def restart(state: Lanczos, keep: int) -> Lanczos:
    """Make room, keeping the leading Ritz vectors."""
    xp = namespace(state.basis)
    room = state.basis.shape[-2] - keep

    def after_zeros(array: Array, kept: Array) -> Array:
        return xp.concat([xp.zeros_like(array[..., :room, :]), kept], axis=-2)

    return state._replace(
        basis=after_zeros(state.basis, state.ritz_coefficients[..., :keep, :] @ state.basis),
        projected=diagonal_matrix(after_zeros(state.values, state.values[..., :keep, :]).mT),
        filled=xp.full_like(state.filled, keep),
    )


@compiled
def ritz_pairs(state: Lanczos, rule: StoppingRule) -> tuple[Array, Array, Array]:
    """The k leading values and vectors, and whether they are certainly the k leading.

    A block can find no more copies of an eigenvalue than it is wide, and the residuals do not
    show the ones it missed.
    """
    backend = backend_of(state.basis)
    xp, k, width = backend.xp, rule.k, state.next_block.shape[-2]
    values = state.values[..., :k, :]
    floor = rule.precision.gram_noise * values[..., :1, :] + rule.floor
    blur = REPEAT_RESIDUALS * rule.precision.residual * xp.abs(values) + floor
    copies = total(backend.cast(xp.abs(values - values.mT) <= blur, values.dtype), -1)
    is_wanted = backend.arange(k)[:, None] < rule.wanted
    last = -largest(xp.where(is_wanted, -values, -xp.inf))
    # Further copies of the last wanted value would change nothing.
    displacing = values - last > rule.precision.residual * xp.abs(values) + floor
    complete = state.converged & ~anywhere((copies >= width) & displacing)
    return values, state.ritz_coefficients[..., :k, :] @ state.basis, complete
