"""The leading eigenpairs of an operator, by block Lanczos or a full decomposition."""

import math
from contextlib import nullcontext
from typing import Literal, NamedTuple

import numpy as np

from .._backend import Array, Backend, compiled, namespace, take_rows, to_numpy
from .._kernels import krylov
from .._kernels.axes import KRYLOV, Eigenpairs, deflate, leading_eigenpairs
from .._kernels.matrices import nonzero
from .._kernels.precision import Precision
from .._sources import Operator

Solver = Literal["auto", "eigh", "krylov"]
SOLVER_NAMES = ("eigh", "krylov")

# Costs in multiplications of a large matrix product, measured with OpenBLAS; only their ratios
# matter. A full decomposition costs this much times the order cubed:
EIGH_WORK = 4
# A thin product is bound by memory, and costs per stored value as if it had this many more rows:
THIN_PRODUCT_ROWS = 24
# The Python and the small decompositions in one step:
STEP_WORK = 6e7
# Krylov is tried if it should take under this share of the full decomposition's time...
WORTH_TRYING = 0.6
# ...and abandoned after this share, unless it was expected to need about that long.
WORTH_WASTING = 0.22
# The steps allowed when Krylov is demanded, or is the only solver that fits.
PATIENT_STEPS = 2000
# A full decomposition holds about this many copies of the matrix.
EIGH_COPIES = 4


class Plan(NamedTuple):
    """The block widths to try in turn, and whether a full decomposition may follow."""

    widths: tuple[int, ...]
    max_steps: int
    can_decompose: bool


def _capacity(k: int, width: int) -> int:
    """Rows of the basis: a dozen steps between restarts, or what a restart must keep, twice."""
    return width * max(12, 2 * math.ceil(k / width) + 8)


def eigh_bytes(backend: Backend, batch: tuple[int, ...], order: int) -> int:
    return EIGH_COPIES * math.prod(batch) * order**2 * int(backend.xp.finfo(backend.wide).bits) // 8


def plan(
    backend: Backend,
    batch: tuple[int, ...],
    order: int,
    work: tuple[float, float],
    k: int,
    solver: Solver,
) -> Plan:
    """Choose by cost. `work` is that of forming the matrix and of one product with a vector."""
    fits = order <= backend.max_eigh_order and eigh_bytes(backend, batch, order) <= backend.memory()
    # On a GPU a step costs its latency, so few wide steps beat many narrow ones.
    width = 32 if backend.accelerator else 8 if k <= 24 else 16
    if solver == "krylov" and _capacity(k, width) + width > order:
        width = 2
    widths = tuple(w for w in sorted({width, max(width, k)}) if _capacity(k, w) + w <= order)
    full = work[0] + EIGH_WORK * order**3
    basis = _capacity(k, width)
    step = (
        work[1] * (width + THIN_PRODUCT_ROWS) + STEP_WORK + 20 * basis * (order * width + basis**2)
    )
    expected = 10 + 3 * k / width
    if solver == "eigh" or not widths:
        return Plan((), 0, fits)
    if solver == "krylov" or not fits:
        return Plan(widths, PATIENT_STEPS, fits)
    if not expected * step < WORTH_TRYING * full:
        return Plan((), 0, fits)
    return Plan(widths, int(max(WORTH_WASTING * full / step, 1.5 * expected)), fits)


class Deflation(NamedTuple):
    """Axes to project out, and what is wanted of the rest."""

    axes: Array
    wanted: Array
    floor: Array


@compiled
def _deflated(rows: Array, axes: Array | None, size: Array | None) -> Array:
    rows = deflate(rows, axes)
    return rows if size is None else rows / size


@compiled
def _as_eigenpairs(state: krylov.Lanczos, target: krylov.Target, size: Array) -> Eigenpairs:
    values, vectors, complete = krylov.ritz_pairs(state, target)
    solver = namespace(values).full_like(state.steps, KRYLOV)
    return Eigenpairs(values * size, vectors, state.lowest * size, solver, complete)


def fixed_noise(backend: Backend, batch: tuple[int, ...], rows: int, order: int) -> Array:
    """Random-looking rows that are the same on every call and every backend."""
    noise = np.random.default_rng(0).standard_normal((rows, order))
    return backend.xp.broadcast_to(backend.from_numpy(noise, backend.wide), (*batch, rows, order))


def _lanczos(
    operator: Operator,
    k: int,
    trace: Array,
    width: int,
    max_steps: int,
    deflation: Deflation | None,
) -> tuple[Eigenpairs, Array]:
    """The eigenpairs, and whether their residuals converged."""
    backend, batch = operator.backend, trace.shape[:-2]
    # Dividing by the trace keeps the squares in the residual norms within range.
    size, capacity = nonzero(trace), _capacity(k, width)
    axes, wanted, floor = (None, k, 0.0) if deflation is None else deflation
    floor = 0.0 if deflation is None else floor / size
    target = krylov.Target(k, wanted, floor, operator.precision, capacity, max_steps)
    keep = width * (capacity // width // 2)

    def step(state: krylov.Lanczos) -> krylov.Lanczos:
        product = operator.times(
            state.fresh if axes is None else _deflated(state.fresh, axes, None)
        )
        state = krylov.extend(state, _deflated(product, axes, size), target)
        return backend.when(state.full, lambda: krylov.restart(state, keep), state)

    fixed_shapes = backend.compiles or bool(batch)
    noise = fixed_noise(backend, batch, width, operator.order)
    with backend.sharing_cores() if operator.forming_work else nullcontext():
        state = backend.loop(step, krylov.start(noise, capacity if fixed_shapes else 0))
    return _as_eigenpairs(state, target, size), state.converged


def top_eigenpairs(
    operator: Operator, k: int, trace: Array, chosen: Plan, deflation: Deflation | None = None
) -> Eigenpairs:
    """The k leading pairs. Their `ok` is false only if no solver that fits converged."""
    backend = operator.backend

    def decompose() -> Eigenpairs:
        return leading_eigenpairs(operator.matrix(None if deflation is None else deflation.axes), k)

    if not chosen.widths:
        return decompose()
    pairs, converged = _lanczos(operator, k, trace, chosen.widths[0], chosen.max_steps, deflation)
    if len(chosen.widths) > 1:
        pairs = backend.when(
            converged & ~pairs.ok,
            lambda: _lanczos(operator, k, trace, chosen.widths[1], chosen.max_steps, deflation)[0],
            pairs,
        )
    return backend.when(~pairs.ok, decompose, pairs) if chosen.can_decompose else pairs


def reaching(pairs: Eigenpairs, trace: Array, share: float | None, data: Precision) -> Eigenpairs:
    """The fewest leading pairs that explain `share` of the trace, or all if none do."""
    if share is None or share == 1:
        return pairs
    explained = np.cumsum(to_numpy(pairs.values)[:, 0])
    k = 1 + int(np.sum(explained < (share - data.gram_noise) * to_numpy(trace)[0, 0]))
    values, vectors = take_rows((pairs.values, pairs.vectors), 0, min(k, len(explained)))
    return pairs._replace(values=values, vectors=vectors)
