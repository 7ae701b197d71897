"""Streams of chunks, such as generators and data loaders."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .options import check_flag, float_bits

PARTS = ("x", "y", "weights")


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
