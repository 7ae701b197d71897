"""Where the work happens, in which float type, and through which kind of source."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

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
)
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.primitives.blocks import Block, Reading
from eigenfit._engine.sources import Source, StreamedSource
from eigenfit._engine.sources.streamed import PaddedSource, to_device

from .arrays import Argument


def choose_backend(arguments: Sequence[Argument], name: str | None) -> Backend:
    """The named backend, or else that of the data; host data follows the rest."""
    placed = [argument for argument in arguments if argument.backend is not HOST]
    if name is not None:
        named = backend_named(name)
        placed = [argument for argument in placed if argument.backend.xp is named.xp]
        if not placed:
            return named
    for first, other in pairwise(placed):
        a, b = first.backend, other.backend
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
    if backend.widest_float != backend.xp.float64:
        raise ValueError(
            f"{name} is float64, which {backend.name} cannot hold as it is set up. Either "
            f"{backend.float64_remedy}, or convert the data to float32."
        )


def choose_dtype(arguments: Sequence[Argument], backend: Backend) -> DType:
    """float32 if every argument is, and otherwise the widest float of the backend."""
    for argument in arguments:
        if argument.float_bits == 64:
            require_float64(backend, argument.name)
    single = all(argument.float_bits == 32 for argument in arguments)
    return backend.xp.float32 if single else backend.widest_float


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
        from eigenfit._engine.sources.sparse_matrix import canonical

        return SparseSource(data._replace(x=canonical(data.x)), *fields, progress=progress)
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
    backend, values = argument.backend, argument.values
    if not (backend.compiles and backend.device is not None and backend.is_concrete(values)):
        return argument
    if backend.accelerator and math.prod(argument.shape) > backend.block_values:
        # The round trip would take longer than compiling.
        return argument
    return argument._replace(values=backend.to_numpy(values))
