"""Running block Lanczos on an operator, with each part of its state where it is cheapest."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from eigenfit._engine.backend import Array, backend_of, compiled, for_small_matrices, transfer
from eigenfit._engine.linalg import lanczos
from eigenfit._engine.linalg.factorisations import deflate
from eigenfit._engine.linalg.lanczos import Lanczos, StoppingRule
from eigenfit._engine.linalg.matrices import nonzero
from eigenfit._engine.linalg.noise import fixed_noise
from eigenfit._engine.linalg.precision import Precision

from .plan import Plan, basis_rows, growing_rows


class Operator(Protocol):
    @property
    def precision(self) -> Precision:
        """That of its products."""

    @property
    def order(self) -> int: ...

    def matrix(self, locked: Array | None) -> Array:
        """The matrix in the widest float, with the `locked` axes projected out."""

    def times(self, vectors: Array) -> Array:
        """`vectors @ matrix`."""

    def sharing_cores(self) -> AbstractContextManager[object]:
        """Wrap a run of products. Unless they are BLAS's own, its threads would be in their way."""


class Locked(NamedTuple):
    """Eigenvectors that are known already and are to be projected out."""

    axes: Array
    wanted: Array
    """How many more pairs are needed."""
    floor: Array
    """A residual that is small enough, however small the eigenvalue."""


class RitzPairs(NamedTuple):
    values: Array
    vectors: Array
    lowest: Array
    converged: Array
    """Whether their residuals did."""
    complete: Array
    """Whether they are certainly the leading ones."""


def leading_ritz_pairs(
    operator: Operator,
    k: int,
    trace: Array,
    width: int,
    plan: Plan,
    locked: Locked | None,
    first: Array | None,
) -> RitzPairs:
    """`first` is the operator's product with the first block, if that is known already."""
    backend = backend_of(trace)
    batch = trace.shape[:-2]
    # Dividing by the trace keeps the squares in the residual norms within range.
    size = nonzero(trace)
    grows = not (backend.compiles or batch)
    capacity = growing_rows(k, width, operator.order) if grows else basis_rows(k, width)
    kept_on_restart = width * (capacity // width // 2)
    axes = None if locked is None else locked.axes
    rule = StoppingRule(k, k, 0.0, operator.precision, capacity, plan.max_steps, plan.product_work)
    if locked is not None:
        rule = rule._replace(wanted=locked.wanted, floor=locked.floor / size)
    near = for_small_matrices(backend, batch)
    rule = transfer(rule, near)

    def step(old: Lanczos, product: Array | None = None) -> Lanczos:
        block = old.next_block if axes is None else backend.run(deflate, old.next_block, axes)
        product = operator.times(block) if product is None else product
        state = lanczos.extend(old, _scaled(product, axes, size), rule)
        return near.when(state.full, lambda: lanczos.restart(state, kept_on_restart), state)

    noise = fixed_noise(backend, batch, width, operator.order, orthonormal=True)
    with operator.sharing_cores():
        start = lanczos.start(noise, capacity, grows)
        start = start if first is None else step(start, first)
        return _unscaled(near.loop(step, start), rule, size)


@compiled
def _scaled(product: Array, axes: Array | None, size: Array) -> Array:
    return deflate(product, axes) / size


@compiled
def _unscaled(state: Lanczos, rule: StoppingRule, size: Array) -> RitzPairs:
    values, vectors, complete = lanczos.ritz_pairs(state, rule)
    small = (values, state.lowest, state.converged, complete)
    values, lowest, converged, complete = transfer(small, backend_of(size))
    return RitzPairs(values * size, vectors, lowest * size, converged, complete)
