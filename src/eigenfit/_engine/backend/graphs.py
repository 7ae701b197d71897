"""Letting projections into a graph that PyTorch compiles."""

import sys
from collections.abc import Callable
from typing import Any

from . import COMPILER
from .types import Native

RECORDED: dict[str, Callable[..., Native]] = {}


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
