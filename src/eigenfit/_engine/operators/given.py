"""A symmetric matrix that is given whole."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, T, backend_of, compiled, for_small_matrices, transfer
from eigenfit._engine.linalg.matrices import diagonal, total
from eigenfit._engine.linalg.noise import fixed_noise
from eigenfit._engine.linalg.precision import Precision, widened
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation
from eigenfit._engine.primitives.projection import project, symmetric_times

# A thinner product takes as long, and XLA sums it so coarsely that it would raise false alarms.
MIN_PRODUCT_ROWS = 8


class GivenMatrix(NamedTuple):
    values: Array
    precision: Precision

    @property
    def order(self) -> int:
        return int(self.values.shape[-1])

    def matrix(self, locked: Array | None) -> Array:
        # A decomposition in float32 errs by more than a float32 matrix's small eigenvalues allow.
        return widened(self.values)

    def times(self, vectors: Array) -> Array:
        return backend_of(vectors).run(symmetric_times, self.values, vectors)

    def sharing_cores(self) -> AbstractContextManager[object]:
        backend = backend_of(self.values)
        is_blas = not (backend.has_kernels or backend.compiles)
        return nullcontext() if is_blas else backend.sharing_cores()


class Probe(NamedTuple):
    """What one reading of every entry shows. The first three are where the solver is."""

    variances: Array
    vectors: Array
    images: Array
    """A few random rows, and their products with the matrix."""
    trace: Array
    first: Array | None
    """The product with Lanczos's first block, if the rows were taken from that."""


class RelayedMatrix:
    """A matrix on its device, and the `backend` for a solver of k components.

    That is the host if the components are small and the device is better left to the matrix.
    """

    def __init__(self, values: Array, k: int) -> None:
        self._values = values
        self._device = backend_of(values)
        self.backend = for_small_matrices(self._device, values.shape[:-2], k * values.shape[-1])

    def run(self, work: Callable[..., T], *args: Any) -> T:
        """`work(matrix, *args)`. The arguments go up in one trip, and the result down in one."""
        return transfer(work(self._values, *transfer(args, self._device)), self.backend)

    def probe(self, count: int, block_width: int | None, carried: T) -> tuple[Probe, T]:
        """With `count` vectors. Any `carried` arrays come to the solver in the same trip."""
        is_first = block_width is not None
        shape = (block_width or MIN_PRODUCT_ROWS, self._values.shape[-1])
        vectors = fixed_noise(self._device, (), *shape, orthonormal=is_first)
        variances, trace, product, images = _read(self._values, vectors, count)
        variances, images, carried = transfer((variances, images, carried), self.backend)
        vectors = fixed_noise(self.backend, (), *shape, orthonormal=is_first)[:count, :]
        return Probe(variances, vectors, images, trace, product if is_first else None), carried


@compiled
def _read(matrix: Array, vectors: Array, count: int) -> tuple[Array, Array, Array, Array]:
    variances = widened(diagonal(matrix))
    if backend_of(matrix).has_kernels:
        # Their symmetric product would read only one triangle.
        product = widened(project(Block(matrix), Projection(Standardisation(), vectors.mT))).mT
    else:
        product = symmetric_times(matrix, vectors)
    return variances, total(variances), product, product[..., :count, :]
