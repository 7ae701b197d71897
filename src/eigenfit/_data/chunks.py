"""Streams of chunks, such as generators and data loaders."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eigenfit._engine.backend import tree_map
from eigenfit._engine.linalg.matrices import above
from eigenfit._engine.primitives.blocks import Block
from eigenfit._engine.sources import Source

from .options import check_flag, float_bits
from .problem import Problem

PARTS = ("x", "y", "weights")
# Short chunks are joined up to this many rows for each column, whose products outweigh a merge...
GATHERED_ROWS_PER_COLUMN = 32
# ...or, if they are narrow, the Python around it; and up to what is harmless to hold twice.
MIN_GATHERED_VALUES = 2**17
MAX_GATHERED_VALUES = 2**24


def is_stream(data: Any) -> bool:
    """A list is not one: it stands for an array, as it does everywhere else."""
    is_table = any(hasattr(data, name) for name in ("shape", "columns", "__array__"))
    is_plain = isinstance(data, list | tuple | range | str | bytes | Mapping)
    if hasattr(data, "__getitem__") and not (is_table or isinstance(data, Iterable)):
        raise TypeError(
            f"x is a {type(data).__name__}, which gives one sample at a time. Pass a loader of its "
            "batches, such as DataLoader(x, batch_size=4096)."
        )
    return isinstance(data, Iterable) and not (is_table or is_plain)


def chunks_of(stream: Iterable[Any], progress: bool) -> Iterator[tuple[Any, ...]]:
    """Each chunk as (x, y, weights)."""
    if check_flag("progress", progress):
        from tqdm.auto import tqdm

        stream = tqdm(stream, desc="eigenfit moments", unit="chunk")
    count = 0
    for count, chunk in enumerate(stream, start=1):
        # A data loader gives its tuples as lists.
        is_loaded = isinstance(chunk, list) and chunk and hasattr(chunk[0], "shape")
        parts = tuple(chunk) if is_loaded or isinstance(chunk, tuple) else (chunk,)
        if not 1 <= len(parts) <= len(PARTS) or isinstance(chunk, Mapping):
            raise ValueError(
                f"Chunk {count} is a {type(chunk).__name__} of {len(chunk)} items. Let the stream "
                "yield x, (x, y) or (x, y, weights)."
            )
        if len(parts) == 1 and len(getattr(parts[0], "shape", ())) == 1:
            raise ValueError(
                f"Chunk {count} is a vector, which could be one row or one variable. Yield a "
                "matrix: chunk[None] for a row, or chunk[:, None] for a variable."
            )
        if len(parts) == len(PARTS) and not float_bits(getattr(parts[-1], "dtype", float)):
            raise ValueError(
                f"The third part of chunk {count} holds whole numbers, as an index does. Leave it "
                "out, or if it holds weights convert it to floats."
            )
        yield parts + (None,) * (len(PARTS) - len(parts))
    if not count:
        raise ValueError("x yielded no chunks. If it is a generator, make a new one.")


def _kind(problem: Problem) -> Any:
    """Equal for chunks that can be joined, and `None` for one that is best left alone."""
    source = problem.source
    is_plain = type(source) is Source and problem.origin is None and not source.batch
    if not is_plain or source.is_differentiable or source.backend.compiles:
        return None
    layout = tree_map(lambda part: [part.shape[-1], part.dtype], source.data)
    rounding = np.ravel(source.x_eps).tolist()
    return source.backend, layout, rounding, problem.labels, problem.one_response


def _values(problem: Problem) -> float:
    source = problem.source
    return source.rows * (source.columns + source.responses)


def _with_data(problem: Problem, data: Block) -> Problem:
    return replace(problem, source=replace(problem.source, data=data))


def gathered(problems: Iterable[Problem]) -> Iterator[list[Problem]]:
    """Runs of short chunks that can be joined, since each summary costs a factorisation."""
    run: list[Problem] = []
    kind = None
    room = 0.0
    for problem in problems:
        own = _kind(problem)
        if run and (own != kind or _values(problem) > room):
            yield run
            run = []
        if not run:
            kind = own
            wanted = max(GATHERED_ROWS_PER_COLUMN * problem.source.columns**2, MIN_GATHERED_VALUES)
            room = min(wanted, MAX_GATHERED_VALUES)
            if kind is None or 2 * _values(problem) > room:
                yield [problem]
                continue
        room -= _values(problem)
        # The stream may fill the same array again.
        with problem.source.backend.scope():
            run.append(_with_data(problem, tree_map(lambda a: a * 1, problem.source.data)))
    if run:
        yield run


def joined(chunks: list[Problem]) -> Problem:
    with chunks[0].source.backend.scope():
        data = tree_map(above, *(chunk.source.data for chunk in chunks))
    return replace(_with_data(chunks[0], data), index=None)
