"""A vector as long as a model's variables is one sample, and its answer has no axis of samples."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from eigenfit._data.arrays import is_dask, is_labelled, is_sparse
from eigenfit._data.frames import is_real
from eigenfit._engine.backend import backend_of

from .result import unwrapped

Method = TypeVar("Method", bound=Callable[..., Any])
# The arguments that have a value for each sample, or a vector of them; and those that have a label.
VALUES = ("y", "covariates")
LABELS = ("weights", "by", "absorb")


def _length(x: Any, is_named: bool) -> int | None:
    """If x is a vector. One with labels is matched to a model's names instead, if it has any."""
    if isinstance(x, list | tuple):
        return len(x) if x and (is_real(x[0]) or getattr(x[0], "ndim", None) == 0) else None
    is_vector = getattr(x, "ndim", None) == 1 and not (is_named and is_labelled(x))
    return x.shape[0] if is_vector else None


def _scope(array: Any) -> AbstractContextManager[object]:
    return nullcontext() if is_dask(array) else backend_of(array).scope()


def _as_row(values: Any) -> Any:
    if not hasattr(values, "ndim"):
        return [values]
    if is_sparse(values):
        return values.reshape((1, -1))
    values = np.asarray(values) if is_labelled(values) else values
    with _scope(values):
        return values[None, ...]


def _axes(value: Any) -> int:
    return int(value.ndim if hasattr(value, "ndim") else np.ndim(value))


def _for_one_row(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _for_one_row(name, part) for key, part in value.items()}
    if value is None or name not in VALUES + LABELS:
        return value
    return _as_row(value) if _axes(value) < 1 + (name in VALUES) else value


def per_sample(method: Method) -> Method:
    """For a method that answers for each row of its first argument, which is x or `scores`.

    The model's `_layout` says how long a sample is, or `None` if a vector is never one, and where
    the samples' axis lies.
    """
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]

    @wraps(method)
    def run(model: Any, /, *args: Any, **options: Any) -> Any:
        x: Any = args[0] if args else options.get(names[0])
        if getattr(x, "ndim", 1) != 1:
            return method(model, *args, **options)
        length, is_column, axis = model._layout(method.__name__)
        if length is None or _length(x, model.labels.variables is not None) != length:
            return method(model, *args, **options)
        given = dict(zip(names, args, strict=False)) | options
        given = {name: _for_one_row(name, value) for name, value in given.items()}
        given[names[0]] = _as_row(x)
        if is_column:
            given[names[0]] = [[value] for value in x] if type(x) in (list, tuple) else _as_row(x).T
        answer = method(model, **given)
        with _scope(answer):
            return unwrapped(answer[(*[slice(None)] * axis, 0, ...)])

    return cast(Method, run)
