"""A user's call, made on other terms than its arrays came in, with its result brought back.

Arrays in the host's memory are lent to NumPy as views, so that JAX compiles nothing and PyTorch
dispatches nothing. Each library says in `Backend.visit` what suits its arrays. The solvers see no
difference.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from . import LIBRARIES, _backend_class, backend_named
from ._numpy import NumpyBackend
from .base import VISITED, Backend, Visit
from .trees import tree_map
from .types import Native, T

PLAIN_TYPES = {np.ndarray, type(None), bool, int, float, str}


def _library(item: Any) -> type[Backend] | None:
    """That of an array which is not NumPy's."""
    kind: type = type(item)
    is_array = hasattr(kind, "dtype") or hasattr(kind, "__array_namespace__")
    if kind in PLAIN_TYPES or not is_array:
        return None
    library = _backend_class(kind)
    is_unnamed_array = hasattr(kind, "__array_namespace__") or hasattr(kind, "dask")
    is_foreign = is_unnamed_array if library is Backend else library is not NumpyBackend
    return library if is_foreign else None


def _parts(item: Any) -> Any:
    """Of a container that may hold arrays. A list that starts with a number holds only numbers."""
    if isinstance(item, dict):
        return item.values()
    is_sequence = isinstance(item, list | tuple) and item and not np.isscalar(item[0])
    return item if is_sequence else ()


def _arrays(items: Any) -> Iterator[Native]:
    for item in items:
        if type(item) in PLAIN_TYPES:
            continue
        if _library(item) is not None:
            yield item
        elif hasattr(type(item), "_leaves"):
            if not isinstance(item.ok, np.ndarray | np.generic):
                yield from _arrays(item._leaves())
        else:
            yield from _arrays(_parts(item))
            if isinstance(item, list):
                # One array cannot be stacked from two libraries, so these count as a second.
                yield from (part for part in _parts(item) if type(part) is np.ndarray)


def _entered(item: Any, enter: Callable[[Native], Native]) -> Any:
    if _library(item) is not None:
        return enter(item)
    if next(_arrays([item]), None) is None:
        return item
    if hasattr(type(item), "_leaves"):
        return item._with_arrays(lambda leaf: _entered(leaf, enter))
    if isinstance(item, dict):
        return {key: _entered(value, enter) for key, value in item.items()}
    if isinstance(item, tuple):
        return tree_map(lambda part: _entered(part, enter), item)
    return [_entered(part, enter) for part in item]


def _left(result: Any, plan: Visit) -> Any:
    is_fit = hasattr(type(result), "_leaves")
    if is_fit and plan.leave_fit is not None:
        plan = plan._replace(leave=partial(plan.leave_fit, np.ndim(result.ok)))

    def leave(array: Any) -> Any:
        is_own = isinstance(array, np.ndarray | np.generic) if plan.is_on_host else _library(array)
        return plan.leave(array) if is_own else array

    if is_fit:
        return (result if plan.home.has_float64 else result._in_float32())._with_arrays(leave)
    return tuple(map(leave, result)) if type(result) is tuple else leave(result)


def _library_of_call(arrays: list[Native], name: Any) -> type[Backend] | None:
    """The one that has all the arrays, and that is named if any is."""
    libraries = {*map(_library, arrays)}
    if isinstance(name, str) and name.lower() in LIBRARIES:
        libraries.add(type(backend_named(name)))
    elif name is not None:
        return None
    return libraries.pop() if len(libraries) == 1 else None


def _values(argument: Any) -> int:
    shape = getattr(argument, "shape", ())
    return math.prod(shape) if all(isinstance(length, int) for length in shape) else 0


def visit(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    given = (*args, *kwargs.values())
    arrays = list(_arrays(given))
    if (library := _library_of_call(arrays, kwargs.get("backend"))) is None:
        return function(*args, **kwargs)
    plan = library.visit(arrays, max(map(_values, (*given, *arrays))))
    try:
        return function(*args, **kwargs) if plan is None else _made(function, args, kwargs, plan)
    except TypeError as error:
        if not library.needed_values(error):
            raise
        raise TypeError(
            f"{function.__name__} with these arguments decides by the values, so it cannot be "
            "traced or differentiated. Call it outside jit, vmap and grad."
        ) from error


def _made(
    function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], plan: Visit
) -> T:
    token = VISITED.set(plan.home)
    try:
        with plan.context:
            args = tuple(_entered(item, plan.enter) for item in args)
            kwargs = {name: _entered(item, plan.enter) for name, item in kwargs.items()}
            if plan.is_on_host and "backend" in kwargs:
                kwargs["backend"] = "numpy"
            result = function(*args, **kwargs)
        left: T = _left(result, plan)
        return left
    finally:
        VISITED.reset(token)
