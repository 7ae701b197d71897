"""One batch of results from parts that were solved apart."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eigenfit._engine.backend import Array, Backend, T, leaves, namespace, tree_map


def _blank(member: Array) -> Array:
    xp = namespace(member)
    is_float = xp.isdtype(member.dtype, "real floating")
    return xp.full_like(member, xp.nan) if is_float else xp.zeros_like(member)


def filled(
    solve: Callable[[Any], T | None], parts: Sequence[Any], edges: Sequence[int], backend: Backend
) -> T | None:
    """One batch of parts that lie between `edges`. Each is written in place as it is solved.

    Their memory is then reused, where fresh memory would take as long to get as to fill. A part
    with no answer is blank, and if the last has none, nothing is solved.
    """
    if (last := solve(parts[-1])) is None or len(parts) == 1:
        return last
    whole = tree_map(lambda own: backend.empty((edges[-1], *own.shape[1:]), own.dtype), last)
    blank = tree_map(lambda array: _blank(array[:1, ...]), last)

    def fill(i: int) -> None:
        answers = last if i == len(parts) - 1 else solve(parts[i])
        answers = blank if answers is None else answers
        for array, own in zip(leaves(whole), leaves(answers), strict=True):
            array[edges[i] : edges[i + 1], ...] = backend.cast(own, array.dtype)

    list(backend.each(fill, range(len(parts))))
    return whole


def assembled(parts: Sequence[tuple[np.ndarray, T]], groups: int, backend: Backend) -> T:
    """One batch from parts that each say which group their members are. Any other is blank."""
    members = np.concatenate([members for members, _ in parts])
    places = np.full(groups + 1, len(members))
    places[members] = np.arange(len(members))
    xp = backend.xp
    index = backend.from_numpy(places[:-1], backend.arange(0).dtype)

    def join(first: Array, *others: Array) -> Array:
        pieces = [first, *(backend.cast(a, first.dtype) for a in others), _blank(first[:1, ...])]
        return xp.take(xp.concat(pieces, axis=0), index, axis=0)

    return tree_map(join, *(part for _, part in parts))


def blanked(batch: T, is_blank: np.ndarray, backend: Backend) -> T:
    """With no answer for those members."""
    members = np.arange(len(is_blank))
    return assembled([(np.where(is_blank, -1, members), batch)], len(members), backend)
