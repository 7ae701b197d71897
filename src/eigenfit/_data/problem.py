"""All the data arguments of a call, checked against each other and joined in one source."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import (
    HOST,
    Backend,
    DType,
    backend_named,
    backend_of,
    is_tracked,
    leaves,
    refuse_tracked,
    results_on,
)
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.primitives.blocks import Block, Reading
from eigenfit._engine.sources import DiskArray, Source, StreamedSource, UnusableDataError
from eigenfit._engine.sources.base import to_device
from eigenfit._engine.sources.streamed import PaddedSource

from .arrays import Argument, as_columns, in_memory, is_dask, read
from .coordinates import check_indexes
from .diagnosis import diagnose
from .frames import Labels, Names, is_real
from .integers import unless_blurred
from .levels import Factor, read_clusters
from .options import check_choice, check_flag


class Fitted(NamedTuple):
    """What a fitted model asks of new rows."""

    name: str
    """Of the argument that holds them."""
    labels: Labels
    columns: int
    batch: tuple[int, ...]
    backend: Backend
    float_bits: int
    tracked: Any = None
    """One of its arrays, if that has a gradient."""


class Origin(NamedTuple):
    """What has been subtracted from each column of x and of y."""

    x: np.ndarray
    y: np.ndarray

    def negated(self) -> "Origin":
        return Origin(-self.x, -self.y)


@dataclass(frozen=True)
class Problem:
    source: Source
    labels: Labels
    one_response: bool = False
    clusters: tuple[int, ...] = ()
    """At least the number of clusters in each column of their codes: see `read_clusters`."""
    by_rows: bool = False
    index: Any = None
    """The pandas index or the coordinates of the samples, if they came with any."""
    y_name: str = "y"
    origin: Origin | None = None
    """Of large integers. A result must be moved there: see `Result._translated`."""

    @contextmanager
    def solving(
        self, min_rows: int, on_nan: str, order: int | None = None, on_nan_y: str | None = None
    ) -> Iterator[None]:
        """The backend's scope, in which a solve stopped by bad values raises a clear error.

        `on_nan` is the remedy for gaps, and `on_nan_y` for those in y if it differs.
        `order` is that of its matrices, if not the shorter side of x.
        """
        with self.source.backend.scope(), self.source.sharing_cores(order):
            if self.source.rows < min_rows:
                rows = self.source.rows
                raise ValueError(
                    f"x has {rows} sample{'s' * (rows != 1)}, and at least {min_rows} are needed. "
                    f"Samples are its {'columns' if self.by_rows else 'rows'}: pass more of them."
                )
            try:
                yield
            except UnusableDataError as error:
                source = error.args[0] if error.args else self.source
                remedies = (on_nan, on_nan_y or on_nan)
                names = (self.labels, self.y_name)
                raise diagnose(
                    source, names, min_rows, remedies, self.by_rows, self.index
                ) from None

    def without_gradient(self, function: str) -> Self:
        for name, array in zip(("x", self.y_name, "weights"), self.source.data, strict=False):
            refuse_tracked(array, name, function)
        return self

    def one_matrix(self, function: str) -> Self:
        """One problem whose values can be read."""
        source = self.source
        if source.batch:
            raise ValueError(f"{function} takes one matrix, but x has batch axes {source.batch}.")
        if not source.is_concrete:
            raise TypeError(
                f"{function} decides by the values, so it cannot be traced. Call it eagerly."
            )
        return self.without_gradient(function)

    def whole_matrix(self, function: str) -> Self:
        """The same, dense and in memory, for a function that reads it many times."""
        if self.one_matrix(function).source.is_being_uploaded:
            with self.source.backend.scope():
                return replace(self, source=self.source.in_memory())
        if type(self.source) is not Source:
            raise TypeError(
                f"{function} needs x as a dense array in memory, not sparse, lazy or on disk. "
                "Load it, or a random sample of its rows."
            )
        return self

    def check_weights(self) -> None:
        """For passes that would not notice a negative weight, and that are not lazy."""
        weights = self.source.data.weights
        if weights is None or isinstance(weights, DiskArray) or is_dask(weights):
            return
        with self.source.backend.scope():
            negative = backend_of(weights).known_any(weights < 0)
        if negative:
            raise ValueError(
                "weights has negative values. A weight is a precision: pass zero or more."
            )


def _check_rows(x_shape: tuple[int, ...], other: Argument, given: tuple[int, ...]) -> None:
    """`given` is the shape in which the `other` argument came."""
    *batch, rows, _ = other.values.shape
    if rows != x_shape[-2] and not (math.isnan(rows) or math.isnan(x_shape[-2])):
        raise ValueError(
            f"x has {x_shape[-2]} rows but {other.name} has {rows} (shape {given}). "
            "They need one row for each sample."
        )
    if tuple(batch) != x_shape[:-2]:
        raise ValueError(
            f"x has batch axes {x_shape[:-2]} but {other.name} has {tuple(batch)} "
            f"(shape {given}). Broadcast them to match."
        )


def _predictors(argument: Argument, by_rows: bool, model: Fitted | None) -> Argument:
    name = argument.name
    shape = argument.shape
    argument = as_columns(argument, len(shape) == 1, by_rows)
    *batch, _, columns = argument.values.shape
    if 0 in (*batch, columns) and (model is None or model.columns):
        raise ValueError(f"x has shape {shape}, which holds no variables. Pass at least one.")
    if math.isnan(columns):
        raise ValueError("x has an unknown number of variables. Call x.compute_chunk_sizes().")
    if model is not None and len(shape) == 1 and model.columns != 1:
        raise ValueError(
            f"{name} is a vector of {shape[0]} values, and the model has {model.columns} "
            f"variables. Pass a matrix with so many {'rows' if by_rows else 'columns'}, or for one "
            "sample a vector of that length, with the model's names if it has any."
        )
    if model is not None and argument.shape[-1] != model.columns:
        raise ValueError(
            f"{name} has shape {shape}, but the model needs {model.columns} values for each sample."
        )
    if model is not None and model.batch and argument.shape[:-2] not in ((), model.batch):
        raise ValueError(
            f"{name} has batch axes {argument.shape[:-2]} but the model has {model.batch}. "
            "Make them match, or pass one matrix for all."
        )
    return argument


def _responses(argument: Argument, x_shape: tuple[int, ...]) -> tuple[Argument, bool]:
    """Also whether there is one, with no axis of its own."""
    shape = argument.shape
    axes = len(x_shape)
    if len(shape) not in (axes - 1, axes) or shape[axes - 1 :] == (0,):
        raise ValueError(
            f"{argument.name} has shape {shape}, but x has {x_shape}. Pass {argument.name} with "
            f"shape {x_shape[:-1]}, or with a last axis more for several."
        )
    argument = as_columns(argument, len(shape) < axes)
    _check_rows(x_shape, argument, shape)
    return argument, len(shape) < axes


def _per_row(argument: Argument, x: Argument, is_vector: bool = True) -> Argument:
    """One value for each row, or a row of them. A single vector serves every member of a batch."""
    shape = argument.shape if is_vector else argument.shape[:-1]
    if len(shape) not in (1, len(x.shape) - 1):
        raise ValueError(
            f"{argument.name} has shape {shape}. Pass one value for each row of x: {x.shape[:-1]}."
        )
    argument = as_columns(argument, is_vector)
    if len(shape) == 1 and len(x.shape) > 2:
        argument = in_memory(argument)
        values = argument.backend.xp.broadcast_to(argument.values, (*x.shape[:-2], *argument.shape))
        argument = argument._replace(values=values)
    _check_rows(x.shape, argument, shape)
    return argument


def _codes(factor: Factor, x: Argument, missing: str, is_vector: bool = True) -> Argument:
    codes = _per_row(factor.as_argument, x, is_vector)
    if missing == "raise" and (count := factor.n_missing):
        count //= codes.shape[-1]
        raise ValueError(
            f"{codes.name} has {count} missing labels. Fill them in, or pass "
            'missing="drop" to leave out those rows.'
        )
    return codes


def _beside_model(arguments: list[Argument], model: Fitted) -> tuple[Backend, DType]:
    """A model on the host follows its input to a device; otherwise the input comes to the model."""
    backend = choose_backend(arguments, None)
    # Dask can hold only arrays that have NumPy's types.
    movable = arguments[0].kind != "dask" or isinstance(model.backend.widest_float, np.dtype | type)
    if model.backend.name not in ("numpy", backend.name) and movable:
        backend = model.backend
    return backend, backend.xp.float32 if model.float_bits == 32 else backend.widest_float


def _check_labels(arguments: list[Argument], factors: Sequence[Factor], missing: str) -> None:
    """That all agree on which row is which."""
    indexes = {each.name: each.row_labels for each in arguments if each.row_labels is not None}
    if len(indexes) > 1:
        check_indexes(indexes)
    for factor in factors:
        codes = _codes(factor, arguments[0], missing)
        check_indexes(indexes | {codes.name: codes.row_labels})


def _block_of(given: dict[str, Argument], target: Backend, model: Fitted | None) -> Block:
    kind = given["x"].kind
    tracked = [(each.name, each.values) for each in given.values() if is_tracked(each.values)]
    if model is not None and model.tracked is not None:
        tracked.append(("The model", model.tracked))
    if tracked:
        check_gradients(tracked, kind, target)

    # Only x decides how the data is read. The rest stays lazy if it can be read the same way.
    lazy = {"memory": None, "dask": "dask"}.get(kind, "disk")
    values = {}
    for key, argument in given.items():
        if key != "x" and argument.kind not in ("memory", lazy):
            argument = in_memory(argument)
        # The backward pass reads them again, and cannot tell if the user has written to them since.
        is_copied = tracked and argument.backend is HOST
        values[key] = argument.values.copy() if is_copied else argument.values
    return Block(**values)


def open_problem(
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    clusters: Any = None,
    factors: Sequence[Factor] = (),
    missing: str = "raise",
    variables: str = "columns",
    backend: str | None = None,
    progress: bool = False,
    model: Fitted | None = None,
    wanted: Names | None = None,
    chunk: bool = False,
    y_name: str = "y",
    centred: bool = False,
) -> Problem:
    """Check and join the data. A frame's variables are matched to `wanted`, or to the `model`'s.

    `factors` are only checked against the rows. A `chunk` is one of many of any length, so its
    length must not cost a compilation. Only for a model that is `centred` can large integers be
    shifted.
    """
    missing = check_choice("missing", missing, ("raise", "drop"))
    by_rows = check_choice("variables", variables, ("columns", "rows")) == "rows"
    known_x = wanted if model is None else model.labels.variables
    known_y = None if model is None else model.labels.responses

    x_name = "x" if model is None else model.name
    first = read(x, x_name, known_x, by_rows=by_rows, shifts=centred)
    first = _predictors(staged(first) if chunk else first, by_rows, model)
    shape = first.shape
    axes = len(shape) - 1
    given = {"x": first}
    one_response = False
    sizes: tuple[int, ...] = ()
    if y is not None:
        y = [y] if model is not None and is_real(y) else y
        y = read(y, y_name, known_y, axes=axes, shifts=centred)
        y, one_response = _responses(staged(y) if chunk else y, shape)
        given["y"] = y
    if weights is not None:
        weights = read(weights, "weights", axes=axes)
        given["weights"] = _per_row(staged(weights) if chunk else weights, first)
    if clusters is not None:
        factor, sizes = read_clusters(clusters, axes > 1)
        given["codes"] = _codes(factor, first, missing, len(sizes) == 1)
    arguments = list(given.values())
    _check_labels(arguments, factors, missing if model is None else "drop")

    if model is None:
        target = choose_backend(arguments, backend)
        # Covariates do not set the float type.
        dtype = choose_dtype([first] if y is None or y_name != "y" else [first, y], target)
    else:
        target, dtype = _beside_model(arguments, model)
    if model is None and not target.has_float64:
        given |= {name: _in_a_trace(given[name]) for name in given.keys() & {"x", "y"}}
    data = _block_of(given, target, model)
    reading = Reading(dtype, missing == "drop")
    with target.scope():
        source = make_source(first, data, target, reading, check_flag("progress", progress), chunk)

    labels = Labels(first.columns, None if y is None else y.columns, first.library)
    origin = _origin(first.origin, None if y is None else y.origin)
    return Problem(source, labels, one_response, sizes, by_rows, first.row_labels, y_name, origin)


def _in_a_trace(argument: Argument) -> Argument:
    values = argument.values
    is_whole = str(values.dtype).endswith("int32") and argument.kind == "memory"
    if not is_whole or argument.backend.is_concrete(values) or not argument.shape[-2]:
        return argument
    return argument._replace(values=unless_blurred(values, -2))


def _origin(x: np.ndarray | None, y: np.ndarray | None) -> Origin | None:
    if x is None and y is None:
        return None
    return Origin(*(np.zeros(1) if origin is None else origin for origin in (x, y)))


# Where the work happens, in which float type, and through which kind of source


def choose_backend(arguments: Sequence[Argument], name: str | None) -> Backend:
    """The named backend, or else that of the data; host data follows the rest."""
    placed = [argument for argument in arguments if argument.backend is not HOST]
    if name is not None:
        named = backend_named(name)
        placed = [argument for argument in placed if argument.backend.xp is named.xp]
        if not placed:
            return named
    for first, other in pairwise(placed):
        a = first.backend
        b = other.backend
        if a.xp is not b.xp:
            raise TypeError(
                f"{first.name} is a {a.name} array and {other.name} is a {b.name} array. "
                "Convert one, or say where to work with backend=."
            )
        if a.device != b.device and None not in (a.device, b.device) and not a.compiles:
            raise ValueError(
                f"{first.name} is on device {a.device} and {other.name} is on {b.device}. "
                "Move them to the same device."
            )
    return placed[0].backend if placed else HOST


def check_gradients(tracked: Iterable[tuple[str, Any]], kind: str, target: Backend) -> None:
    """A gradient can flow only through dense arrays in its own library's memory."""
    for name, array in tracked:
        if kind != "memory":
            refuse_tracked(array, name, "data that is sparse, lazy or on disk")
        if backend_of(array).xp is not target.xp:
            refuse_tracked(array, name, f"work that is done in {target.name}")


def require_float64(backend: Backend, name: str) -> None:
    if not backend.has_float64:
        raise ValueError(
            f"{name} is float64, which {backend.name} cannot hold as it is set up. Either "
            f"{backend.float64_remedy}, or convert the data to float32."
        )


def choose_dtype(arguments: Sequence[Argument], backend: Backend) -> DType:
    """float32 if every argument is, and otherwise the widest float of the backend."""
    home = results_on(backend)
    is_single = True
    for argument in arguments:
        bits = argument.float_bits
        if bits == 64 and home is not HOST and argument.is_typed:
            require_float64(home, argument.name)
        is_single = is_single and bits == 32
    return backend.xp.float32 if is_single or not home.has_float64 else backend.widest_float


def given_eps(x: Argument) -> float | np.ndarray:
    """The rounding that float32 left in x, or in each of its columns. Widening does not undo it."""
    own = SINGLE.eps if x.float_bits == 32 else 0.0
    return own if x.eps is None else np.maximum(x.eps[None, :], own)


def make_source(
    x: Argument, data: Block, backend: Backend, reading: Reading, progress: bool, padded: bool
) -> Source:
    fields = (backend, reading.dtype, reading, given_eps(x))
    if x.kind == "dask":
        from eigenfit._engine.sources.dask import DaskSource, in_row_blocks

        return DaskSource(in_row_blocks(data), *fields, progress=progress)
    if x.kind == "sparse":
        from eigenfit._engine.sources.sparse import SparseSource
        from eigenfit._engine.sources.stored import stored_for

        stored: Any = stored_for(data.x, backend)
        return SparseSource(data._replace(x=stored), *fields, progress=progress)
    if padded and backend.compiles and all(isinstance(a, np.ndarray) for a in leaves(data)):
        return PaddedSource(data, *fields)
    uploads = backend.accelerator and not x.backend.accelerator
    too_large = uploads and math.prod(x.shape) > backend.block_values
    streams = (too_large or progress) and all(map(backend.is_concrete, leaves(data)))
    streams = streams and not is_tracked(data)
    if x.kind != "memory" or streams:
        return StreamedSource(data, *fields, progress=progress)
    return Source(to_device(data, backend, reading.dtype), *fields)


def staged(argument: Argument) -> Argument:
    """For a chunk of a stream: its values on the host, if reshaping them would compile."""
    backend = argument.backend
    values = argument.values
    if not (backend.compiles and backend.device is not None and backend.is_concrete(values)):
        return argument
    if backend.accelerator and math.prod(argument.shape) > backend.block_values:
        # The round trip would take longer than compiling.
        return argument
    return argument._replace(values=backend.to_numpy(values))
