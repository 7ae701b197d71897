"""What `torch.compile` is told about eigenfit. This is imported only once it is in use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import eager, graphs
from .types import Native, T


@torch.compiler.disable
def outside_graph(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


@torch.compiler.allow_in_graph
def _recorded(key: str, x: Native, *args: Any) -> Native:
    """The compiler records the tensor operations that this makes, without reading its Python."""
    return graphs.RECORDED[key](x, *args)


def in_graph(key: str, x: Native, args: tuple[Any, ...]) -> Native:
    placed = [
        a if a is None or isinstance(a, str | int) else torch.as_tensor(a, device=x.device)
        for a in args
    ]
    return _recorded(key, x, *placed)


def is_compiling(x: Any) -> bool:
    return torch.compiler.is_compiling() and isinstance(x, torch.Tensor)


# The wrappers all share this code. Compiled as a frame of its own, it would be a second break, and
# would be compiled again for each function until the compiler complained. Only a private function
# prevents that, so if PyTorch changes it, calls still run and merely compile more.
with suppress(Exception):
    from torch._dynamo.eval_frame import skip_code

    skip_code(eager(outside_graph).__code__)
