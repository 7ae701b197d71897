"""All the data arguments of a call, checked against each other and joined in one source."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import HOST, Backend, DType, backend_of, is_tracked, refuse_tracked
from eigenfit._engine.primitives.blocks import Block, Reading
from eigenfit._engine.sources import DiskArray, Source, UnusableDataError

from .arrays import Argument, as_columns, in_memory, is_dask, read
from .coordinates import check_indexes
from .diagnosis import diagnose
from .frames import Labels, Names, is_real
from .groups import Groups
from .levels import Factor, read_clusters
from .options import check_choice, check_flag
from .placement import check_gradients, choose_backend, choose_dtype, make_source, staged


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
                remedies, names = (on_nan, on_nan_y or on_nan), (self.labels, self.y_name)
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
        if type(self.one_matrix(function).source) is not Source:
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


def _check_rows(x: Argument, other: Argument, shape: tuple[int, ...]) -> None:
    rows = (x.shape[-2], other.shape[-2])
    if rows[0] != rows[1] and not any(map(math.isnan, rows)):
        raise ValueError(
            f"x has {rows[0]} rows but {other.name} has {rows[1]} (shape {shape}). "
            "They need one row for each sample."
        )
    if other.shape[:-2] != x.shape[:-2]:
        raise ValueError(
            f"x has batch axes {x.shape[:-2]} but {other.name} has {other.shape[:-2]} "
            f"(shape {shape}). Broadcast them to match."
        )


def _predictors(argument: Argument, by_rows: bool, model: Fitted | None) -> Argument:
    name, shape = argument.name, argument.shape
    argument = as_columns(argument, len(shape) == 1, by_rows)
    if 0 in (*argument.shape[:-2], argument.shape[-1]) and (model is None or model.columns):
        raise ValueError(f"x has shape {shape}, which holds no variables. Pass at least one.")
    if math.isnan(argument.shape[-1]):
        raise ValueError("x has an unknown number of variables. Call x.compute_chunk_sizes().")
    if model is not None and len(shape) == 1 and model.columns != 1:
        raise ValueError(
            f"{name} is a vector, which is read as a single variable, but the model needs a matrix "
            f"with {model.columns} {'rows' if by_rows else 'columns'}. For one sample, add an "
            f"axis: {'x[:, None]' if by_rows else 'x[None]'} for an array, or frame.iloc[[0]]."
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


def _responses(argument: Argument, x: Argument) -> tuple[Argument, bool]:
    shape, axes = argument.shape, len(x.shape)
    if len(shape) not in (axes - 1, axes) or shape[axes - 1 :] == (0,):
        raise ValueError(
            f"{argument.name} has shape {shape}, but x has {x.shape}. Pass {argument.name} with "
            f"shape {x.shape[:-1]}, or with a last axis more for several."
        )
    argument = as_columns(argument, len(shape) < axes)
    _check_rows(x, argument, shape)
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
    _check_rows(x, argument, shape)
    return argument


def _labels(groups: Groups, x: Argument, missing: str, is_vector: bool = True) -> Argument:
    codes = _per_row(groups.codes, x, is_vector)
    if groups.missing and missing == "raise":
        raise ValueError(
            f"{codes.name} has {groups.missing} missing labels. Fill them in, or pass "
            'missing="drop" to leave out those rows.'
        )
    return codes


def _placement(
    arguments: list[Argument], name: str | None, model: Fitted | None
) -> tuple[Backend, DType]:
    if model is None:
        backend = choose_backend(arguments, name)
        # Covariates do not set the float type.
        return backend, choose_dtype([a for a in arguments if a.name in ("x", "y")], backend)
    # A model on the host follows its input to a device; otherwise the input comes to the model.
    backend = choose_backend(arguments, None)
    # Dask can hold only arrays that have NumPy's types.
    movable = arguments[0].kind != "dask" or isinstance(model.backend.widest_float, np.dtype | type)
    if model.backend.name not in ("numpy", backend.name) and movable:
        backend = model.backend
    return backend, backend.xp.float32 if model.float_bits == 32 else backend.widest_float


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
    known = Labels(wanted) if model is None else model.labels

    def take(data: Any, name: str, wanted: Names | None, **layout: Any) -> Argument:
        argument = read(data, name, wanted, **layout)
        return staged(argument) if chunk else argument

    layout = {"by_rows": by_rows, "shifts": centred}
    first = take(x, "x" if model is None else model.name, known.variables, **layout)
    first = _predictors(first, by_rows, model)
    given, axes = {"x": first}, len(first.shape) - 1
    one_response, sizes = False, tuple[int, ...]()
    if y is not None:
        y = [y] if model is not None and is_real(y) else y
        responses = take(y, y_name, known.responses, axes=axes, shifts=centred)
        given["y"], one_response = _responses(responses, first)
    if weights is not None:
        given["weights"] = _per_row(take(weights, "weights", None, axes=axes), first)
    if clusters is not None:
        groups, sizes = read_clusters(clusters, axes > 1)
        given["codes"] = _labels(groups, first, missing, len(sizes) == 1)
    arguments = list(given.values())
    indexes = {argument.name: argument.row_labels for argument in arguments}
    check_indexes(indexes)
    for factor in factors:
        codes = _labels(factor.groups(), first, missing if model is None else "drop")
        check_indexes(indexes | {codes.name: codes.row_labels})
    target, dtype = _placement(arguments, backend, model)
    tracked = [(a.name, a.values) for a in arguments if is_tracked(a.values)]
    tracked += [] if model is None or model.tracked is None else [("The model", model.tracked)]
    check_gradients(tracked, first.kind, target)

    # Only x decides how the data is read. The rest stays lazy if it can be read the same way.
    lazy = {"memory": None, "dask": "dask"}.get(first.kind, "disk")
    given |= {key: in_memory(a) for key, a in given.items() if key != "x" and a.kind != lazy}
    if tracked:
        # The backward pass reads them again, and cannot tell if the user has written to them since.
        on_host = {key: a for key, a in given.items() if a.backend is HOST}
        given |= {key: a._replace(values=a.values.copy()) for key, a in on_host.items()}
    data = Block(**{name: argument.values for name, argument in given.items()})
    reading, progress = Reading(dtype, missing == "drop"), check_flag("progress", progress)
    with target.scope():
        source = make_source(first, data, target, reading, progress, chunk)
    labels = Labels(first.columns, given["y"].columns if "y" in given else None, first.library)
    origin = _origin(first, given.get("y"))
    return Problem(source, labels, one_response, sizes, by_rows, first.row_labels, y_name, origin)


def _origin(x: Argument, y: Argument | None) -> Origin | None:
    origins = (x.origin, None if y is None else y.origin)
    if origins[0] is None and origins[1] is None:
        return None
    return Origin(*(np.zeros(1) if origin is None else origin for origin in origins))
