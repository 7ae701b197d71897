"""Keeping the solvers out of a graph that PyTorch compiles, and letting projections in."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from .types import Native, P, T

COMPILER = "torch._dynamo"
RECORDED: dict[str, Callable[..., Native]] = {}


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Under `torch.compile`, one graph break around a function that decides by its values."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if COMPILER not in sys.modules:
            return function(*args, **kwargs)
        from ._torch_compile import outside_graph

        result: T = outside_graph(function, *args, **kwargs)
        return result

    return run


def is_compiling(x: Any) -> bool:
    """Whether `x` is a tensor in a function that `torch.compile` is reading."""
    if COMPILER not in sys.modules:
        return False
    from ._torch_compile import is_compiling

    return is_compiling(x)


def in_graph(key: str, x: Native, *args: Any) -> Native:
    """`RECORDED[key](x, *args)` as part of that graph, with any arrays as tensors beside `x`."""
    from ._torch_compile import in_graph

    return in_graph(key, x, args)
