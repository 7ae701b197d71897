"""One batch of results from parts that were solved apart."""

from collections.abc import Sequence

import numpy as np

from eigenfit._engine.backend import Array, Backend, T, leaves, namespace, tree_map


def _blank(member: Array) -> Array:
    xp = namespace(member)
    is_float = xp.isdtype(member.dtype, "real floating")
    return xp.full_like(member, xp.nan) if is_float else xp.zeros_like(member)


def joined(parts: Sequence[T], backend: Backend) -> T:
    """One batch of them all, in order."""
    if len(parts) == 1:
        return parts[0]
    fields = [*zip(*map(leaves, parts), strict=True)]
    whole = iter(backend.each(lambda arrays: backend.xp.concat(arrays, axis=0), fields))
    return tree_map(lambda _: next(whole), parts[0])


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
