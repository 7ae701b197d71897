"""The source of blocks that every solver reads, and its simplest form: arrays in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from .._backend import HOST, Array, Backend, DType, leaves, to_numpy, tree_map
from .._kernels.blocks import Block, Reading, Units, add_all, on_prepared
from .._kernels.members import put_members, take_members
from .._kernels.precision import Precision, precision_for
from .._kernels.scaling import Origin
from .._kernels.standardise import (
    Standard,
    after_products,
    before_products,
    raw_products,
    standardised,
)
from .._kernels.sums import (
    Sums,
    block_magnitudes,
    block_sums,
    gram_rows,
    merge_magnitudes,
    merge_sums,
)

T = TypeVar("T")

# A backend that sums a block tile by tile can take this many blocks at once.
LONG_BLOCKS = 10
# Rows per block for a product with a few vectors, whose result is as large as that many rows.
PRODUCT_ROWS = 128


def _projected(block: Block, standard: Standard, matrix: Array, offset: Array) -> Array:
    return standardised(block.x, standard) @ matrix + offset


@dataclass(frozen=True, eq=False)
class Source:
    """Rows of x with their y, weights and clusters. Kernels see them one block at a time."""

    data: Block
    backend: Backend
    dtype: DType
    """The float type of the work, and so of its results."""
    reading: Reading
    origin: Origin | None = None
    x_eps: float | np.ndarray = 0.0
    """The precision in which x was given, where that is coarser than `dtype`: for all its columns,
    or as a row."""

    is_lazy: ClassVar[bool] = False
    """Whether `map` only describes its work."""

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.data.x.shape[:-2])

    @property
    def rows(self) -> float:
        """How many rows there are, or infinity if only a pass can tell."""
        rows: float = self.data.x.shape[-2]
        return math.inf if math.isnan(rows) else rows

    @property
    def columns(self) -> int:
        return int(self.data.x.shape[-1])

    @property
    def stored_values(self) -> float:
        """How many numbers of x a product with it has to touch, per problem."""
        return self.rows * self.columns

    @property
    def precision(self) -> Precision:
        return precision_for(self.backend.xp, self.dtype)

    @property
    def rounding(self) -> Array | float:
        """The relative rounding of the values in each column of x, which is what limits rank."""
        eps = np.maximum(self.x_eps, self.precision.eps)
        return self.backend.from_numpy(eps, self.backend.wide) if eps.ndim else float(eps)

    @property
    def is_concrete(self) -> bool:
        return all(self.backend.is_concrete(array) for array in leaves(self.data))

    @property
    def weighted(self) -> bool:
        return self.data.weights is not None or self.reading.drop_missing

    @property
    def _reads_in_place(self) -> bool:
        reading = self.reading
        changes = self.weighted or reading.units is not None or reading.join_y
        dtype = self.data.x.dtype
        at_home = isinstance(dtype, np.dtype) == (self.backend is HOST)
        return not changes and at_home and dtype == reading.dtype

    @property
    def gram_rows(self) -> int:
        return gram_rows(self.columns)

    def in_units(self, units: Units | None) -> Self:
        return replace(self, reading=self.reading._replace(units=units))

    def widened(self) -> Self:
        """The same source, read in the widest float type."""
        return replace(self, reading=self.reading._replace(dtype=self.backend.wide))

    def joined(self) -> Self:
        """The same source, with y read as further columns of x."""
        return replace(self, reading=self.reading._replace(join_y=True))

    def responses(self, start: int, stop: int) -> Self:
        """The same source with only these columns of y."""
        return replace(self, data=self.data._replace(y=self.data.y[..., start:stop]))

    def sized(self) -> Self:
        """The same source with its number of rows known, which may cost a pass."""
        return self

    def transposed(self, beside: Any) -> Self:
        """A source whose rows are the columns of x, with the rows of `beside` as their y."""
        carried = tree_map(lambda row: row.mT, beside)
        return replace(
            self, data=Block(self._x_transposed(), carried), reading=Reading(self.reading.dtype)
        )

    def _x_transposed(self) -> Any:
        return self.data.x.mT

    def reduce(
        self, kernel: Callable[..., T], merge: Callable[[T, T], T], *args: Any, min_rows: int = 0
    ) -> T:
        """Merge `kernel(block, *args)` over all the blocks, in order."""
        return fold_in_memory(self.backend, self.data, self.reading, kernel, merge, args, min_rows)

    def gather(self, kernel: Callable[..., Array], *args: Any) -> Array:
        """The rows that `kernel(block, *args)` gives for each block, as one array in memory."""
        return self.backend.map_rows(on_prepared, self.data, self.reading, kernel, *args)

    def map(self, kernel: Callable[..., Array], *args: Any, width: int) -> Array:
        """As `gather`, but lazy if the source is. `width` is the number of columns returned."""
        return self.gather(kernel, *args)

    def when(self, needed: Array, compute: Callable[..., T], otherwise: T, *arrays: Any) -> T:
        """`compute(source, *arrays)` for the members of the batch that need it.

        If those are few they are taken out first, so that a hard member costs only its own time.
        """
        backend, axes = self.backend, len(self.batch)
        if axes and type(self) is Source and backend.is_concrete(needed):
            flags = to_numpy(needed).ravel()
            members = np.flatnonzero(flags)
            if 0 < 2 * len(members) <= len(flags):
                places = np.where(flags, len(flags) + np.cumsum(flags) - 1, np.arange(len(flags)))
                if backend.compiles:
                    # Repeating members up to a power of two leaves few shapes to compile for.
                    members = np.resize(members, 1 << (len(members) - 1).bit_length())
                whole = (self.data, self.reading.units, self.origin, arrays)
                data, units, origin, own = take_members(backend.from_numpy(members), whole, axes)
                part = replace(self, data=data, origin=origin).in_units(units)
                return put_members(backend.from_numpy(places), otherwise, compute(part, *own), axes)
        return backend.when(needed, lambda: compute(self, *arrays), otherwise)

    def solve(self, solver: Callable[..., T], nearby: Callable[..., T], *arrays: Array) -> T:
        """`solver(self, *arrays)`, which transformations differentiate through `nearby`.

        `nearby(solution, source, moved_source, arrays, moved_arrays)` is the solution for
        slightly different data, right to first order.
        """
        if self.origin is not None:
            return solver(self, *arrays)

        def solve_part(data: Any) -> T:
            return solver(replace(self, data=data[0]), *data[1])

        def first_order(solution: T, data: Any, moved: Any) -> T:
            sources = (replace(self, data=data[0]), replace(self, data=moved[0]))
            return nearby(solution, *sources, data[1], moved[1])

        return self.backend.implicit(
            lambda data: self.backend.map_batch(solve_part, data), first_order, (self.data, arrays)
        )

    # Passes that a sparse source does without making its blocks dense

    def sums(self, gram: bool) -> Sums:
        min_rows = self.gram_rows if gram else 0
        if self.backend.tiles and self._reads_in_place:
            # Reading copies nothing, so a long block costs no memory and saves merges.
            min_rows = max(min_rows, LONG_BLOCKS * self.backend.block_rows(self.data))
        return self.reduce(block_sums, merge_sums, True, gram, min_rows=min_rows)

    def magnitudes(self) -> Block:
        return self.reduce(block_magnitudes, merge_magnitudes)

    def project(self, mean: Array, matrix: Array, offset: Array) -> Array:
        """`(x - mean) @ matrix + offset`."""
        standard = Standard(None, mean, None, None)
        return self.map(_projected, standard, matrix, offset, width=matrix.shape[-1])

    def implicit_gram(
        self, standard: Standard, wide: bool, finely: bool
    ) -> Callable[[Array], Array] | None:
        """A way to multiply by the standardised Gram matrix without centring each block.

        Its rounding grows with the mean, so it is for neither large means nor working `finely`.
        """
        if wide or finely or standard.units is not None or standard.mean_error is not None:
            return None

        def apply(vectors: Array) -> Array:
            scaled, offsets = before_products(vectors, standard, self.reading.dtype)
            sums = self.reduce(raw_products, add_all, scaled, offsets, min_rows=PRODUCT_ROWS)
            return after_products(*sums, standard)

        return apply


def fold_in_memory(
    backend: Backend,
    data: Block,
    reading: Reading,
    kernel: Callable[..., T],
    merge: Callable[[T, T], T],
    args: tuple[Any, ...],
    min_rows: int,
) -> T:
    rows = backend.block_rows(data, min_rows)
    return backend.fold(on_prepared, merge, data, reading, kernel, *args, rows=rows)
