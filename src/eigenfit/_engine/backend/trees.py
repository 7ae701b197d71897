"""Nested tuples of arrays, the only containers that kernels exchange."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple

from .types import T


class Call(NamedTuple, Generic[T]):
    """A kernel with all its arguments but the block. As a tuple, a compiler can look inside it."""

    kernel: Callable[..., T]
    args: tuple[Any, ...]

    def __call__(self, block: Any) -> T:
        return self.kernel(block, *self.args)


def tree_map(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply `function` to corresponding leaves, leaving `None` in place."""
    if not isinstance(tree, tuple):
        return tree if tree is None else function(tree, *others)
    if others:
        items = [tree_map(function, *parts) for parts in zip(tree, *others, strict=True)]
    else:
        items = [tree_map(function, part) for part in tree]
    return tuple.__new__(type(tree), items)


def is_array_leaf(leaf: object) -> bool:
    """As opposed to the numbers, types and functions that a tree may also hold."""
    return hasattr(type(leaf), "mT")


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is neither a tuple nor `None`."""
    found = []
    for item in tree if isinstance(tree, tuple) else (tree,):
        if isinstance(item, tuple):
            found += leaves(item)
        elif item is not None:
            found.append(item)
    return found


def take_rows(tree: T, start: int, stop: int) -> T:
    """Slice the rows of every array in `tree`."""
    return tree_map(lambda array: array[..., start:stop, :], tree)


def spans(length: int, step: int) -> list[tuple[int, int]]:
    """Cut `range(length)` into consecutive (start, stop) pieces; there is always one."""
    return [(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def merge_in_order(merge: Callable[[T, T], T], parts: Iterable[T]) -> T:
    """Merge neighbours pairwise, so that rounding and memory grow only with log(parts)."""
    stack: list[T] = []
    for count, part in enumerate(parts, start=1):
        stack.append(part)
        while count % 2 == 0:
            stack[-2:] = [merge(*stack[-2:])]
            count //= 2
    while len(stack) > 1:
        stack[-2:] = [merge(*stack[-2:])]
    return stack[0]
