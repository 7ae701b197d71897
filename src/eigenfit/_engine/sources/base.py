"""The source of blocks that every solver reads, and its simplest form: arrays in memory."""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, Concatenate, NamedTuple, Self, TypeAlias

import numpy as np

from eigenfit._engine.backend import (
    HOST,
    PRIMITIVES,
    Backend,
    backend_of,
    check_fits,
    for_small_matrices,
    is_tracked,
    move,
    namespace,
    suits_the_host,
    to_numpy,
    transfer,
)
from eigenfit._engine.backend.trees import Call, leaves, merge_in_order, spans, take_rows, tree_map
from eigenfit._engine.backend.types import Array, DType, P, T
from eigenfit._engine.linalg.matrices import beside, with_zero_rows
from eigenfit._engine.linalg.precision import SINGLE, Precision, precision_for
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Reading,
    RowScaling,
    Standardisation,
    Units,
    add_all,
    row_weights,
    times,
)
from eigenfit._engine.primitives.projection import project
from eigenfit._engine.primitives.scans import count_inexact, magnitudes, merge_magnitudes
from eigenfit._engine.primitives.sums import Sums, gram_rows, merge_sums, shifted_sums

from .members import on_members

# Up to this order, a factorisation gains little from BLAS's threads.
SMALL_ORDER = 512
# From this many values on, a pass is worth sharing among threads.
LONG_PASS_VALUES = 300_000
# Up to this rank, the host decomposes a factor in less time than a GPU takes to compile for it.
MAX_HOST_RANK = 1024
# A column of measurements nearly always shows a fraction within this many rows.
HEAD_ROWS = 256

Kernel: TypeAlias = Callable[Concatenate[Block, P], T]


class UnusableDataError(Exception):
    """Stops a solve whose values are known to be bad. The public function says why.

    Its argument, if any, is the source to examine in place of the caller's own.
    """


class SparseRows(NamedTuple):
    """Multiplication of some columns by Z, by Zᵀ and by ZᵀZ."""

    times: Callable[[Array], Array]
    transposed_times: Callable[[Array], Array]
    gram_times: Callable[[Array], Array]


def _in_place(data: Block, reading: Reading, kernel: Callable[..., T], args: Any) -> T:
    """What the backend's replacement for a primitive makes of the raw rows, or `NotImplemented`."""
    faster = kernel in PRIMITIVES and backend_of(data.x).replacement(kernel.__name__)
    result: T = faster(data.to_be_read(reading), *args) if faster else NotImplemented
    return result


def _on_block(data: Block, reading: Reading, kernel: Callable[..., T], args: Any, kwargs: Any) -> T:
    """A primitive gets the block raw if it can use it so, and any other kernel gets it read."""
    result = _in_place(data, reading, kernel, args)
    if result is not NotImplemented:
        return result
    block = data.to_be_read(reading)
    # A replacement that could not use the raw block may yet take it once read.
    stays_raw = block.row_scaling is not None and kernel in PRIMITIVES
    return kernel(block if stays_raw else block.read(), *args, **kwargs)


@dataclass(frozen=True, eq=False)
class Source:
    """Rows of x with their y, weights and codes. Kernels see them one block at a time."""

    data: Block
    backend: Backend
    dtype: DType
    """The float type of the results."""
    reading: Reading
    x_eps: float | np.ndarray = 0.0
    """The precision in which x was given, if that is coarser than `dtype`: one value, or a row."""
    min_rows: int = 0
    """The fewest rows in a block."""
    remote: Backend | None = None
    """The device that makes the passes, if the solver's own `backend` is the host instead."""
    is_differentiated: bool = False
    """Whether the solution will be linearised, though these arrays no longer show it."""

    batch: tuple[int, ...] = field(init=False)
    rows: float = field(init=False)
    """How many there are, or infinity if only a pass can tell."""
    columns: int = field(init=False)
    responses: int = field(init=False)

    is_lazy: ClassVar[bool] = False
    """Whether `map` only describes its work."""
    can_relay: ClassVar[bool] = True
    reading_cost: ClassVar[float] = 0
    """Of fetching a value, in multiples of its part in a product with a few vectors."""

    def __post_init__(self) -> None:
        *batch, rows, columns = self.data.x.shape
        for step in self.reading.steps:
            columns = step.matrix.shape[-1] if isinstance(step, Projection) else columns
        vars(self).update(
            batch=tuple(batch),
            rows=math.inf if math.isnan(rows) else rows,
            columns=columns,
            responses=0 if self.data.y is None else self.data.y.shape[-1],
        )

    @classmethod
    def of(cls, x: Array, y: Array | None = None) -> Self:
        """A matrix that is already on its device, in the float type to work in."""
        return cls(Block(x, y), backend_of(x), x.dtype, Reading(x.dtype))

    @classmethod
    def of_factor(cls, factor: Array) -> Self:
        """A thin factor, placed where it is soonest decomposed. It may lose its rows of zeros."""
        backend = backend_of(factor)
        if backend.compiles and (factor.shape[0] <= MAX_HOST_RANK or not backend.accelerator):
            # The host needs no compiling, so it can leave out the rows of zeros.
            on_host: Any = to_numpy(factor)
            factor = on_host[on_host.any(axis=1)]
        return cls.of(with_zero_rows(factor, 2)).relayed(math.prod(factor.shape))

    @property
    def _x(self) -> Any:
        """x as the kind of array that this source holds."""
        return self.data.x

    @property
    def device(self) -> Backend:
        """Where the passes run."""
        return self.remote or self.backend

    @property
    def stored_values(self) -> float:
        """How many numbers of x a product with it has to touch, per problem."""
        return self.rows * self.columns

    @property
    def precision(self) -> Precision:
        return precision_for(self.backend.xp, self.dtype)

    @property
    def value_bytes(self) -> int:
        """Those of one value of a result."""
        return 4 if self.precision is SINGLE else 8

    @property
    def rounding(self) -> Array | float:
        """The relative rounding of the values in each column of x, which is what limits rank."""
        if isinstance(self.x_eps, float):
            return max(self.x_eps, self.precision.eps)
        eps = np.maximum(self.x_eps, self.precision.eps)
        return self.backend.from_numpy(eps, self.backend.widest_float)

    @property
    def is_coarse(self) -> bool:
        """Whether any column of x was given in float32."""
        return not isinstance(self.x_eps, float) or self.x_eps > 0

    @property
    def is_being_uploaded(self) -> bool:
        """Whether x is an array in the host's memory, of which a GPU gets a part at a time."""
        return self.backend.accelerator and isinstance(self._x, np.ndarray)

    @property
    def is_concrete(self) -> bool:
        return all(self.device.is_concrete(array) for array in leaves(self.data))

    @property
    def is_differentiable(self) -> bool:
        return self.device.is_differentiable(self.data)

    @property
    def may_be_differentiated(self) -> bool:
        """A tracing library gives a solve plain arrays, whether or not a derivative follows."""
        return self.is_differentiated or (self.backend.compiles and type(self) is Source)

    @property
    def _flushes(self) -> bool:
        return self.dtype == self.backend.xp.float32 and self.device.flushes_subnormals

    @property
    def value_range(self) -> Precision:
        """That of the narrowest float whose limits its values must stay within."""
        return SINGLE if self._flushes else precision_for(self.backend.xp, self.reading.dtype)

    def summed_in(self, otherwise: Precision) -> Precision:
        """The precision of its sums, on a device where a wider one is a choice."""
        own = precision_for(self.backend.xp, self.reading.dtype)
        return own if self.device.widens_freely else otherwise

    @property
    def weighted(self) -> bool:
        return self.data.weights is not None or self.reading.drop_missing

    # The same rows, read differently

    def read_with(self, **changes: Any) -> Self:
        """With these fields of the `Reading` changed."""
        return replace(self, reading=self.reading._replace(**changes))

    def widened(self) -> Self:
        widest = self.backend.widest_float
        return self if self.reading.dtype == widest else self.read_with(dtype=widest)

    def widened_if_free(self, thin: bool) -> Self:
        """Widened unless that would slow the passes, which may be `thin` products."""
        # Without compiled kernels, each thin product would make a wider copy of the rows.
        is_free = self.device.widens_freely and (self.device.has_kernels or not thin)
        return self.widened() if is_free else self

    def widened_unless_slow(self) -> Self:
        if self.reading.dtype == self.backend.widest_float:
            return self
        is_slow = self.device.accelerator and not self.device.widens_freely
        return self if is_slow else self.widened()

    def projected(self, projection: Projection) -> Self:
        return self.read_with(steps=(*self.reading.steps, projection))

    def in_units(self, units: Units) -> Self:
        return self if units.are_plain else self.read_with(steps=(*self.reading.steps, units))

    def with_data(self, **changes: Any) -> Self:
        return self.with_block(self.data._replace(**changes))

    def with_block(self, data: Block) -> Self:
        is_same = all(map(operator.is_, data, self.data))
        return self if is_same else replace(self, data=data)

    def refiller(self) -> Callable[[Block], "Source"]:
        """`with_block`, for a function that may outlive a trace and so must hold none of it."""
        if not self.backend.compiles or self.is_concrete:
            return self.with_block
        own = [f.name for f in fields(self) if f.init and f.name != "data"]
        return partial(type(self), **{name: getattr(self, name) for name in own})

    def x_alone(self) -> Self:
        """For passes that read only x. It keeps y if that decides which rows there are, or is x."""
        return self if self.reading.drop_missing or self.reading.join_y else self.with_data(y=None)

    def without_x(self) -> "Source":
        """For passes on y and the weights. x is kept, unless it is sound and dear to read."""
        return self

    def in_blocks_of(self, min_rows: int | None = None) -> Self:
        """With blocks of at least `min_rows`; by default, long enough to form a Gram matrix."""
        return replace(self, min_rows=min_rows or gram_rows(self.columns))

    def with_rows_settled(self) -> Self:
        """With no weight in the rows that reading drops, so that slicing y cannot restore them."""
        if not self.reading.drop_missing:
            return self
        weights = self.widened().gather(row_weights)
        return self.with_columns(weights=weights).read_with(drop_missing=False)

    def some_responses(self, which: slice) -> Self:
        """Unless that is all of them, the rows must be settled."""
        is_all = which.indices(self.responses) == (0, self.responses, 1)
        return self if is_all else self.with_data(y=self.data.y[..., which])

    def with_columns(self, **columns: Any) -> Self:
        """As `with_data`, for arrays in memory that are not yet where this source keeps its own."""
        return self.with_data(**{name: move(a, self.device) for name, a in columns.items()})

    def in_memory(self, rows: np.ndarray | None = None) -> "Source":
        """All the rows, or those at these ascending places, as arrays on the device."""
        if self.remote is None:
            return self._like(self._rows_at(rows))
        near = self._for_device().in_memory(rows)._for_host()
        if for_small_matrices(near.device, (), near.rows * near.columns) is HOST:
            # So few are sooner fetched than read where they are.
            return replace(near, data=transfer(near.data, HOST), remote=None)
        return near

    def already_read(self) -> Self:
        """For rows in memory: a copy that needs no more reading."""
        data = self.data.to_be_read(self.reading).read()
        return replace(self, data=data, reading=Reading(self.reading.dtype))

    def loaded_x(self, rows: np.ndarray | None = None) -> Array:
        """x itself, not yet read. It is for a model that must hold it whole, as no solver does."""
        return self._rows_at(rows).x

    @property
    def _like(self) -> "Callable[[Block], Source]":
        """Makes a source of other rows in memory. It holds no data, so it can go to a worker."""
        fields = {"dtype": self.dtype, "reading": self.reading, "x_eps": self.x_eps}
        return partial(Source, backend=self.backend, **fields)

    def _rows_at(self, rows: np.ndarray | None) -> Block:
        return rows_at(self.data, rows, self.backend)

    def host_responses(self) -> np.ndarray:
        """All of y, as it was given."""
        y = self.data.y[..., :, :]
        return to_numpy(y.compute() if hasattr(y, "compute") else y)

    def host_weights(self, unlabelled: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The weights of one problem, unless all are one, and which rows are missing.

        Those are the `unlabelled` rows and those that reading drops, and their weight is zero.
        """
        if not self.weighted:
            return None, unlabelled
        weights, gaps = to_numpy(self.widened().gather(_weights_and_gaps)).T.astype(np.float64)
        missing = unlabelled | (gaps > 0)
        return np.where(missing, 0.0, weights), missing

    def sized(self) -> Self:
        """With the number of rows known, which may cost a pass."""
        return self

    def transposed(self, how: Standardisation) -> Self:
        """A source whose rows are the standardised columns of x, which is not projected."""
        scaling = RowScaling(how)
        for step in self.reading.steps:
            assert isinstance(step, Units)
            scaling = RowScaling(how, times(step.columns[..., : self.columns], scaling.units))
        if self.remote is not None:
            scaling = transfer(scaling, self.remote)
        data = Block(self._x_transposed(), row_scaling=tree_map(lambda row: row.mT, scaling))
        return replace(self, data=data, reading=Reading(self.reading.dtype))

    def relayed(self, values: float) -> Self:
        """For a solver on the host, if that pays where its largest matrix has this many `values`.

        The rows stay where they are. Each pass's arguments go up in one trip, and its result comes
        down in another.
        """
        device = self.backend
        is_small = suits_the_host(self.batch, values)
        if not (self.can_relay and device.relays_passes and is_small) or is_tracked(self.data):
            return self
        return self._for_host()

    def _for_host(self) -> Self:
        device = self.backend
        reading = transfer(self.reading, HOST)
        reading = reading._replace(dtype=device.numpy_type(reading.dtype))
        dtype = device.numpy_type(self.dtype)
        return replace(self, backend=HOST, remote=device, dtype=dtype, reading=reading)

    def _for_device(self, reading: Reading | None = None) -> Self:
        """The reverse. The `reading` is its own, if that is on the device already."""
        device = self.device
        reading = reading or transfer(self.reading, device)
        dtype, read_as = (getattr(device.xp, np.dtype(t).name) for t in (self.dtype, reading.dtype))
        reading = reading._replace(dtype=read_as)
        return replace(self, backend=device, remote=None, dtype=dtype, reading=reading)

    def _on_device(self, run: Callable[..., T], *args: Any) -> T:
        """`run(source, *args)`, with the source and the arguments as the device needs them."""
        if (device := self.remote) is None:
            return run(self, *args)
        reading, args = transfer((self.reading, args), device)
        with device.scope():
            return transfer(run(self._for_device(reading), *args), HOST)

    def _x_transposed(self) -> Any:
        return self.data.x.mT

    # Passes

    def sharing_cores(self, order: int | None) -> AbstractContextManager[object]:
        """Wrap a solve. If its passes are long and its matrices small, the passes get the cores.

        Once woken for a small matrix, BLAS's threads would spin through the next pass.
        """
        rows = self.rows
        columns = self.columns
        values = math.prod(self.batch) * rows * (columns + self.responses)
        suits = values > LONG_PASS_VALUES and (order or min(rows, columns)) <= SMALL_ORDER
        return self.backend.sharing_cores() if suits and not self.is_lazy else nullcontext()

    def block_rows(self, least: int) -> int:
        """How many rows of x a block holds, if it must have at least so many."""
        return self.backend.block_rows(self.data.x, least)

    @property
    def rows_to_copy(self) -> float:
        """The most that should be copied at once."""
        device = self.device
        return device.block_rows(self.data.x, self.columns) if device.accelerator else math.inf

    def reduce(
        self, kernel: Kernel[P, T], merge: Callable[[T, T], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Merge `kernel(block, *args)` over all the blocks, in order."""

        def run(rows: Source, *args: Any) -> T:
            return rows._reduce(rows._call(kernel, args, kwargs), merge, rows.min_rows)

        return self._on_device(run, *args)

    def reduce_slabs(self, task: "Callable[[Source], T]", merge: Callable[[T, T], T]) -> T:
        """One pass, in which `task` has each slab in memory to read as often as it likes."""
        if self.remote is not None:
            return self._for_device()._reduce_slabs(lambda slab: task(slab._for_host()), merge)
        return self._reduce_slabs(task, merge)

    def _reduce_slabs(self, task: "Callable[[Source], T]", merge: Callable[[T, T], T]) -> T:
        if self.rows <= self.rows_to_copy:
            return task(self)
        slabs = spans(int(self.rows), int(self.rows_to_copy))
        parts = (task(replace(self, data=take_rows(self.data, *span))) for span in slabs)
        return merge_in_order(merge, parts)

    def gather(self, kernel: Kernel[P, Array], *args: P.args, **kwargs: P.kwargs) -> Array:
        """The rows that `kernel(block, *args)` gives for each block, as one array in memory."""

        def run(rows: Source, *args: Any) -> Array:
            return rows._gather(rows._call(kernel, args, kwargs))

        return self._on_device(run, *args)

    def map(self, width: int, kernel: Kernel[P, Array], *args: P.args, **kwargs: P.kwargs) -> Array:
        """As `gather`, but lazy if the source is. `width` is the number of columns returned."""
        # A library that compiles may spread the result over several devices.
        if not (self.is_lazy or self.backend.compiles):
            size = self.value_bytes * math.prod(self.batch) * self.rows * width
            check_fits(self.backend, size, "The result", "Pass fewer rows at a time.")
        return self._map(self._call(kernel, args, kwargs), width)

    def _call(self, kernel: Callable[..., T], args: Any, kwargs: Any) -> Call[T]:
        return Call(_on_block, (self.reading, kernel, args, kwargs))

    def _reduce(self, call: Call[T], merge: Callable[[T, T], T], min_rows: int) -> T:
        return reduce_in_memory(self.backend, call, merge, min_rows, self.data)

    def _gather(self, call: Call[Array]) -> Array:
        return gather_in_memory(self.backend, call, self.data)

    def _map(self, call: Call[Array], width: int) -> Array:
        return self._gather(call)

    # Primitives over the whole source. A sparse one does these without making its blocks dense.

    def sums(self, gram: bool) -> Sums:
        if self.remote is not None:
            return self._on_device(Source.sums, gram)
        backend = self.backend
        rows = gram_rows(self.columns) if gram else 0
        if not backend.has_kernels and self._is_read_in_place:
            # A long block then costs no memory, and saves merges.
            rows = max(rows, backend.tiled_rows(self.data))
        return self._reduce(self._call(shifted_sums, (gram,), {}), merge_sums, rows)

    @property
    def _is_read_in_place(self) -> bool:
        """Whether reading a block copies nothing."""
        dtype = self.data.x.dtype
        is_same_library = isinstance(dtype, np.dtype) == (self.backend is HOST)
        is_as_given = self.reading.only_casts and not self.weighted
        return is_as_given and is_same_library and bool(dtype == self.reading.dtype)

    def magnitudes(self) -> Array:
        return self.widened().reduce(magnitudes, merge_magnitudes)

    def check_magnitudes(self, sizes: Array) -> None:
        """Refuse columns so small that reading them would lose their values."""
        least = SINGLE.tiny / SINGLE.eps
        if self._flushes and self.backend.known_any((sizes > 0) & (sizes < least)):
            raise ValueError(
                f"The data has a float32 column whose values are all under {least:.0e}, and "
                f"{self.device.name} takes the smallest such values for zero. Rescale it, or "
                "convert the data to float64."
            )

    def exact_columns(self) -> Array:
        """Which columns of x hold whole numbers, and have no rounding from before they did."""
        rows = self.x_alone()
        head = rows._head()
        is_whole = head.reduce(count_inexact, add_all) == 0
        if head is not rows and self.backend.possibly_any(is_whole):
            is_whole = rows.reduce(count_inexact, add_all) == 0
        return is_whole & (self.rounding <= SINGLE.eps)

    def _head(self) -> Self:
        """The first rows, where those can be had at no cost. Otherwise all."""
        is_cheap = type(self) is Source and self.rows > HEAD_ROWS and not self.backend.compiles
        return self.with_block(take_rows(self.data, 0, HEAD_ROWS)) if is_cheap else self

    def project(self, projection: Projection) -> Array:
        return self.map(projection.matrix.shape[-1], project, projection)

    def sparse_rows(self, how: Standardisation) -> SparseRows | None:
        """If x is sparse and can be used so: its standardised and weighted rows."""
        return None

    # Batches and derivatives

    def when(
        self,
        needed: Array,
        compute: Callable[Concatenate[Self, P], T],
        otherwise: T,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """`compute(source, *args)` for the members of the batch that need it, and else `otherwise`.

        If those are few they are taken out first, so that a hard member costs only its own time.
        """
        backend = self.backend
        if not backend.possibly_any(needed):
            return otherwise
        is_here = type(self) is Source and self.remote is None
        if needed.ndim and is_here and backend.is_concrete(needed):
            flags = to_numpy(needed)
            if 2 * flags.sum() <= flags.size:

                def on_part(part: Any) -> T:
                    return compute(replace(self, data=part[0], reading=part[1]), *part[2], **kwargs)

                inputs = (self.data, self.reading, args)
                return on_members(backend, flags, on_part, inputs, otherwise)
        return backend.when(needed, lambda: compute(self, *args, **kwargs), otherwise)

    def differentiably(
        self, solve: Callable[..., T], linearised: Callable[..., T], *arrays: Array | None
    ) -> T:
        """`solve(self, *arrays)`, which transformations differentiate through `linearised`.

        `linearised(solution, source, moved_source, arrays, moved_arrays)` is the solution for
        slightly different data, right to first order.
        """
        if type(self) is not Source or self.remote is not None:
            return solve(self, *arrays)

        backend = self.backend
        tracked = is_tracked((*self.data, *arrays))
        of = (replace(self, is_differentiated=True) if tracked else self).refiller()

        def solve_batch(inputs: Any) -> T:
            return backend.map_batch(lambda part: solve(of(part[0]), *part[1]), inputs)

        def first_order(solution: T, inputs: Any, moved: Any) -> T:
            return linearised(solution, of(inputs[0]), of(moved[0]), inputs[1], moved[1])

        return backend.implicit(solve_batch, first_order, (self.data, arrays))


def _weights_and_gaps(block: Block) -> Array:
    weights = row_weights(block)
    gaps = backend_of(weights).xp.zeros_like(weights) if block.missing is None else block.missing
    return beside(weights, backend_of(weights).cast(gaps, weights.dtype))


def to_device(block: Block, backend: Backend, dtype: DType) -> Block:
    """Move a block to the backend, for work in `dtype`."""

    def moved(array: Array) -> Array:
        # An array already in the library is cast later, one small block at a time.
        return array if namespace(array) is backend.xp else move(array, backend, dtype)

    x, y, weights, codes, row_scaling, *_ = block
    return Block(
        moved(x),
        None if y is None else moved(y),
        None if weights is None else move(weights, backend, backend.widest_float),
        None if codes is None else move(codes, backend),
        row_scaling and tree_map(moved, row_scaling),
    )


def rows_at(data: Block, rows: np.ndarray | None, backend: Backend) -> Block:
    """`rows` may have several axes, which then lead the result's."""
    if rows is None:
        return data
    xp = backend.xp
    places = backend.from_numpy(rows.ravel(), backend.arange(0).dtype)
    return tree_map(
        lambda array: xp.reshape(xp.take(array, places, axis=0), (*rows.shape, array.shape[-1])),
        data,
    )


def reduce_in_memory(
    backend: Backend, call: Call[T], merge: Callable[[T, T], T], min_rows: int, data: Block
) -> T:
    # A replacement may copy nothing and make its own tiles, so it is offered all the rows.
    whole: T = _in_place(data, *call.args[:3])
    if whole is not NotImplemented:
        return whole
    return backend.reduce_blocks(call, merge, data, backend.block_rows(data, min_rows))


def gather_in_memory(backend: Backend, call: Call[Array], data: Block) -> Array:
    whole: Array = _in_place(data, *call.args[:3])
    return backend.map_blocks(call, data) if whole is NotImplemented else whole
