"""Making a call again on the host, after a GPU has run out of room."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import HOST, backend_named, backend_of, is_tracked, move, to_numpy
from .base import Backend
from .trees import is_array_leaf


def _values(argument: Any) -> Any:
    """A sparse matrix shows its device by its values."""
    return getattr(argument, "data", None) if hasattr(type(argument), "tocsr") else argument


def device_for(arguments: tuple[Any, ...], name: Any) -> Backend | None:
    """The accelerator that a call works on, unless it has a gradient that the host would lose."""
    arrays = [array for array in map(_values, arguments) if is_array_leaf(array)]
    places = [backend_of(array) for array in arrays if hasattr(array, "device")]
    places += [a._backend for a in arguments if hasattr(a, "_on")]
    with suppress(ValueError):
        places = [*(p for p in places if p.name == name), backend_named(name)] if name else places
    devices = [place for place in places if place.accelerator]
    return devices[0] if devices and not is_tracked(arguments) else None


def off_device(argument: Any) -> Any:
    """A result, an array or a sparse matrix on the host, if it was on an accelerator."""
    if hasattr(argument, "_on"):
        return argument._on(HOST)
    values = _values(argument)
    if not (is_array_leaf(values) and backend_of(values).accelerator):
        return argument
    with backend_of(values).scope():
        return to_numpy(argument) if values is argument else argument.get()


def on_host(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: Backend
) -> Any:
    """Its result goes to the `device`."""
    kwargs = {name: off_device(value) for name, value in kwargs.items()}
    if not any(hasattr(argument, "_on") for argument in args):
        kwargs["backend"] = "numpy"
    result = function(*map(off_device, args), **kwargs)
    if hasattr(result, "_on"):
        return result._on(device)
    return move(result, device) if is_array_leaf(result) else result
