"""A result's affine maps, such as `predict`, as part of a graph that PyTorch compiles."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from eigenfit._engine.backend import Native, backend_of, entry
from eigenfit._engine.backend.graphs import RECORDED, in_graph, is_compiling
from eigenfit._engine.primitives.blocks import Projection

Method = TypeVar("Method", bound=Callable[..., Any])


def projected(x: Native, projection: Projection) -> Native:
    """With no blocks and no look at the number of rows, which the compiler may leave open."""
    columns = projection.matrix.shape[-2]
    if x.ndim == 1 and columns != 1:
        return projected(x[None, :], projection)[..., 0, :]
    rows = x[:, None] if x.ndim == 1 else x
    if rows.shape[-1] != columns:
        raise ValueError(f"The input has {rows.shape[-1]} columns, and the model needs {columns}.")
    return projection.apply(backend_of(x).cast(rows, projection.matrix.dtype))


def _in_scope(apply: Callable[..., Native], x: Native, *args: Any) -> Native:
    with backend_of(x).scope():
        return apply(x, *args)


def affine(apply: Callable[..., Native]) -> Callable[[Method], Method]:
    """Let a method compile as `apply(x, whiten, *result._graph_parts)`.

    Those are arrays and constants, since nothing else can enter a graph. They are `None` for a
    result whose maps need more than the rows.
    """
    key = f"{apply.__module__}.{apply.__name__}"
    RECORDED[key] = partial(_in_scope, apply)

    def decorate(method: Method) -> Method:
        outside = entry(method)

        @wraps(method)
        def run(result: Any, /, *args: Any, **options: Any) -> Any:
            others = [value for name, value in options.items() if name != "whiten"]
            is_plain = len(args) == 1 and all(value is None for value in others)
            parts = result._graph_parts if is_plain and is_compiling(args[0]) else None
            if parts is None:
                return outside(result, *args, **options)
            return in_graph(key, args[0], options.get("whiten", False), *parts)

        vars(run)["compiles"] = True
        return cast(Method, run)

    return decorate
