"""A result's affine maps, such as `predict`, as part of a graph that PyTorch compiles."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

from eigenfit._engine.backend import Native, backend_of
from eigenfit._engine.backend.graphs import RECORDED, eager, in_graph, is_compiling
from eigenfit._engine.primitives.blocks import Projection

from .result import KINDS

Method = TypeVar("Method", bound=Callable[..., Any])


def projected(x: Native, projection: Projection) -> Native:
    """With no blocks and no look at the number of rows, which the compiler may leave open."""
    rows, columns = x[:, None] if x.ndim == 1 else x, projection.matrix.shape[-2]
    if rows.shape[-1] != columns:
        raise ValueError(f"The input has {rows.shape[-1]} columns, and the model needs {columns}.")
    return projection.apply(backend_of(x).cast(rows, projection.matrix.dtype))


def _on_fields(apply: Callable[..., Native], names: Any, x: Native, *args: Any) -> Native:
    """Only arrays and constants can enter a graph, so the result is put together again here."""
    kind, whiten, *values = args
    result: Any = object.__new__(KINDS[kind])
    vars(result).update(zip(names, values, strict=True))
    with backend_of(x).scope():
        return apply(result, x, whiten)


def affine(apply: Callable[[Any, Native, bool], Native], *names: str) -> Callable[[Method], Method]:
    """Let a method compile as `apply(result, x, whiten)`, which reads only the fields named."""
    key = f"{apply.__module__}.{apply.__name__}"
    RECORDED[key] = partial(_on_fields, apply, names)

    def decorate(method: Method) -> Method:
        outside = eager(method)

        @wraps(method)
        def run(result: Any, /, *args: Any, **options: Any) -> Any:
            others = [value for name, value in options.items() if name != "whiten"]
            is_plain = len(args) == 1 and all(value is None for value in others)
            if not (is_plain and is_compiling(args[0]) and result._is_affine):
                return outside(result, *args, **options)
            fields = [getattr(result, name) for name in names]
            kind = type(result).__name__
            return in_graph(key, args[0], kind, options.get("whiten", False), *fields)

        vars(run)["compiles"] = True
        return cast(Method, run)

    return decorate
