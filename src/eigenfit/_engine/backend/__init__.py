"""Finding the backend of an array, or of a name. Optional libraries load on first use."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from ._numpy import NumpyBackend
from .base import VISITED, Backend, is_bfloat16
from .conformance import check_conforms
from .forks import cached_property
from .packing import download, upload
from .trees import Call, is_array_leaf, leaves, merge_in_order, spans, take_rows, tree_map
from .types import Array, DType, Getter, Namespace, Native, P, T

__all__ = [
    "HOST",
    "LIBRARIES",
    "PRIMITIVES",
    "Array",
    "Backend",
    "BackendInfo",
    "Call",
    "DType",
    "Namespace",
    "Native",
    "P",
    "T",
    "accepted",
    "backend_named",
    "backend_of",
    "backend_of_device",
    "backends",
    "brought_to",
    "cached_property",
    "check_fits",
    "compiled",
    "eager",
    "entry",
    "for_small_matrices",
    "imported",
    "is_bfloat16",
    "is_tracked",
    "leaves",
    "merge_in_order",
    "move",
    "namespace",
    "or_on_host",
    "picking",
    "primitive",
    "refuse_tracked",
    "register_result",
    "results_on",
    "roomiest",
    "share_devices",
    "spans",
    "suits_the_host",
    "take_rows",
    "to_numpy",
    "transfer",
    "tree_map",
]

HOST: Backend = NumpyBackend.default()
# Its arrays, and what reducing one to a flag gives.
HOST_TYPES = (np.ndarray, np.bool)
COMPILER = "torch._dynamo"
PRIMITIVES: set[Callable[..., Any]] = set()
# Up to about this size the host factors a matrix in the few milliseconds that a device would spend
# on launches alone.
MAX_RELAYED_VALUES = 2**17
# Any host has this many bytes, and asking it takes time.
ALWAYS_FITS = 1e7
# DLPack's numbers for a GPU's memory, plain and managed.
CUDA_MEMORY = (2, 13)


class Library(NamedTuple):
    module: str
    backend: str
    install: str


LIBRARIES = {
    "numpy": Library("._numpy", "NumpyBackend", "pip install numpy"),
    "cupy": Library("._cupy", "CupyBackend", 'pip install "cupy-cuda12x[ctk]" (CUDA 13: 13x)'),
    "jax": Library("._jax", "JaxBackend", 'pip install jax (for a GPU: "jax[cuda12]")'),
    "torch": Library("._torch", "TorchBackend", "pip install torch"),
}


def _load(name: str) -> type[Backend]:
    module, backend, _ = LIBRARIES[name]
    loaded: type[Backend] = getattr(importlib.import_module(module, __name__), backend)
    return loaded


@cache
def _backend_class(array_type: type) -> type[Backend]:
    for ancestor in array_type.__mro__:
        package = ancestor.__module__.partition(".")[0].replace("jaxlib", "jax")
        # Other libraries borrow their operators from this one class of NumPy's.
        if package in LIBRARIES and ancestor is not np.lib.mixins.NDArrayOperatorsMixin:
            return _load(package)
    return Backend


def backend_of(array: Array) -> Backend:
    """The library and device that hold `array`."""
    kind: type = type(array)
    return HOST if kind in HOST_TYPES else _backend_class(kind).of(array)


def namespace(array: Array) -> Namespace:
    """The Array API namespace of `array`."""
    kind: type = type(array)
    return HOST.xp if kind in HOST_TYPES else backend_of(array).xp


def accepted(array: Array, name: str) -> tuple[Array, Backend]:
    """A user's array with its backend, unless eigenfit cannot use it."""
    kind: type = type(array)
    if _backend_class(kind) is Backend:
        check_conforms(array, name)
    backend = backend_of(array)
    return backend.accepted(array, name), backend


def backend_named(name: str) -> Backend:
    """The named library on its default device, or an error that says what to install."""
    if not isinstance(name, str) or (name := name.lower()) not in LIBRARIES:
        raise ValueError(f"backend={name!r} is unknown. Choose from {', '.join(LIBRARIES)}.")
    try:
        return _load(name).default()
    except ImportError as error:
        raise ValueError(
            f"backend={name!r} could not be imported ({error}). "
            f"Install it: {LIBRARIES[name].install}."
        ) from error
    except RuntimeError as error:
        raise ValueError(f"backend={name!r} is installed but unusable: {error}.") from error


def backend_of_device(device: Any, otherwise: Backend) -> Backend:
    """A device object's own library on it; for a name or number, the `otherwise` library."""
    kind: type = type(device)
    backend = otherwise if _backend_class(kind) is Backend else _backend_class(kind).default()
    try:
        return backend.on_device(device)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{device!r} is not a backend, a float type or a device of {backend.name} ({error}). "
            f"Choose from {', '.join(LIBRARIES)}, float32, float64 or {backend.devices()}; a "
            'library and a device go together, as in to("torch", "cuda").'
        ) from None


class BackendInfo(NamedTuple):
    """Whether a backend can run here, on which devices and kernels, and if not, why."""

    usable: bool
    """Whether it imports and finds a device."""
    version: str | None
    """Of the library, if it is installed."""
    devices: tuple[str, ...]
    """Their names."""
    problem: str | None
    """Why it is not usable, and what to install."""
    kernels: str | None
    """The compiled kernels that run on its default device, or "standard" for none."""


def backends() -> dict[str, BackendInfo]:
    """Report on every backend, importing those that are installed.

    Returns
    -------
    dict
        A `BackendInfo` for each name.

    Examples
    --------
    >>> backends()["numpy"].usable
    True
    """
    report = {}
    for name in LIBRARIES:
        try:
            backend = backend_named(name)
            devices = tuple(backend.devices())
            problem = None
            kernels = backend.kernels
        except ValueError as error:
            devices = ()
            problem = str(error)
            kernels = None
        version = getattr(sys.modules.get(name), "__version__", None)
        report[name] = BackendInfo(problem is None, version, devices, problem, kernels)
    return report


def share_devices() -> None:
    """For a program that uses several libraries on one GPU, before any has started."""
    # JAX would otherwise reserve most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def to_numpy(array: Any) -> np.ndarray:
    """An array of any library, or a plain number, on the host."""
    is_array = type(array) is not np.ndarray and array_api_compat.is_array_api_obj(array)
    return backend_of(array).to_numpy(array) if is_array else np.asarray(array)


def imported(data: Any) -> Array | None:
    """An object that is no array but lends its memory, as an array. Otherwise `None`."""
    if hasattr(data, "__cuda_array_interface__"):
        return backend_named("cupy").xp.asarray(data)
    try:
        is_on_gpu = data.__dlpack_device__()[0] in CUDA_MEMORY
    except (AttributeError, TypeError):
        # Arrow has the method, but refuses it for text or missing values.
        return None
    if is_on_gpu:
        return backend_named("cupy").xp.from_dlpack(data)
    return None if hasattr(data, "__array__") else HOST.xp.from_dlpack(data)


def _in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"


def check_fits(backend: Backend, size: float, what: str, alternative: str) -> None:
    """Refuse at once what would only fail, or swap, after a long wait."""
    if (size > ALWAYS_FITS or backend.relays) and size > (room := backend.free_memory()):
        raise ValueError(
            f"{what} needs about {_in_words(size)}, and this device has {_in_words(room)}. "
            f"{alternative}"
        )


def roomiest(backend: Backend) -> Backend:
    """Of it and the host, for work that `or_on_host` can move."""
    return HOST if backend.accelerator and HOST.memory() > backend.free_memory() else backend


def is_tracked(tree: Any) -> bool:
    """Whether a gradient is being recorded for an array, or for any in a tuple."""
    for leaf in tree if isinstance(tree, tuple) else (tree,):
        if isinstance(leaf, tuple):
            if is_tracked(leaf):
                return True
        elif hasattr(type(leaf), "requires_grad") and backend_of(leaf).tracks(leaf):
            return True
    return False


def refuse_tracked(array: Any, name: str, what: str) -> None:
    if is_tracked(array):
        raise ValueError(
            f"{name} requires grad, and eigenfit has no gradient for {what}. Detach it, or work "
            "under torch.no_grad()."
        )
    for leaf in leaves(array) if "jax" in sys.modules else ():
        message = f"{name} is being differentiated, and eigenfit has no gradient for {what}"
        kind: type = type(leaf)
        _backend_class(kind).refuse_derivative(leaf, message)


def move(array: Array, target: Backend, dtype: DType = None) -> Array:
    """`array` in the `target` library. One that is there already keeps its device."""
    origin = backend_of(array)
    if origin.xp is not target.xp:
        if not (origin.accelerator and target.accelerator):
            return target.from_numpy(origin.to_numpy(array), dtype)
        # JAX refuses an array with gaps, and PyTorch aborts on one that runs backwards.
        with origin.scope():
            array = target.xp.from_dlpack(origin.compact(array))
    return array if dtype is None else target.cast(array, dtype)


def transfer(tree: T, target: Backend) -> T:
    """`tree` with all its arrays taken in one trip, from the host to a device or back."""

    at_home = np.ndarray if target is HOST else None

    def is_away(leaf: Any) -> bool:
        is_array = is_array_leaf(leaf) or isinstance(leaf, np.generic)
        return is_array and (backend_of(leaf) is HOST) != (target is HOST)

    away = [leaf for leaf in leaves(tree) if type(leaf) is not at_home and is_away(leaf)]
    if not away:
        return tree
    origin = backend_of(away[0])
    with (origin if target is HOST else target).scope():
        moved = download(origin, away) if target is HOST else upload(target, away)
    arrivals = iter(moved)
    return tree_map(lambda leaf: next(arrivals) if is_away(leaf) else leaf, tree)


def brought_to(tree: T, other: Array) -> T:
    """`tree` where `other` is."""
    return transfer(tree, backend_of(other))


def suits_the_host(batch: tuple[int, ...], values: float) -> bool:
    """For steps whose largest matrix holds this many `values`. A batch keeps a device busy."""
    return not batch and values <= MAX_RELAYED_VALUES


def for_small_matrices(backend: Backend, batch: tuple[int, ...], values: float = 0) -> Backend:
    """Where to do the steps between passes."""
    return HOST if backend.relays and suits_the_host(batch, values) else backend


def compiled(kernel: Callable[P, T]) -> Callable[P, T]:
    """Run a pure function on the backend of its first array, compiled where that helps."""

    @wraps(kernel)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        first: Any = args
        while isinstance(first, tuple):
            first = first[0]
        if type(first) is np.ndarray:
            return kernel(*args, **kwargs)
        return backend_of(first).run(kernel, *args, **kwargs)

    return run


def eager(function: Callable[P, T], visits: bool = False) -> Callable[P, T]:
    """Under `torch.compile`, one graph break around a function that decides by its values."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        call: Callable[..., T] = function
        if visits and ("jax" in sys.modules or "torch" in sys.modules or "backend" in kwargs):
            call = partial(_visit, function)
        if COMPILER not in sys.modules:
            return call(*args, **kwargs)
        from ._torch_compile import outside_graph

        result: T = outside_graph(call, *args, **kwargs)
        return result

    return run


def entry(function: Callable[P, T]) -> Callable[P, T]:
    """For what users call: `eager`, and with their arrays where it runs best. See `visits.py`."""
    return eager(function, True)


def _visit(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if VISITED.get() is not None:
        return function(*args, **kwargs)
    from .visits import visit

    return visit(function, args, kwargs)


def picking(getter: Callable[[Any], T]) -> Getter[T]:
    """A result's property that only indexes its arrays. JAX would compile even that."""

    @wraps(getter)
    def run(result: Any) -> Native:
        if not type(result.ok).__module__.startswith("jax"):
            return getter(result)
        from ._jax import picked

        return picked(partial(_visit, getter), result)

    return property(run)


def results_on(backend: Backend) -> Backend:
    """Where the results of work on `backend` will end up, which decides their float type."""
    return VISITED.get() or backend


def or_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """What a GPU has no room for, the host does. The result still goes to the GPU.

    It is for a function with a `backend`, or a result's method, that may need a copy of the rows.
    """

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            from .fallback import device_for, on_host

            device = device_for((*args, *kwargs.values()), kwargs.get("backend"))
            if device is None or not device.is_out_of_memory(error):
                raise
        result: T = on_host(function, args, kwargs, device)
        return result

    return run


def primitive(default: Callable[P, T]) -> Callable[P, T]:
    """Name an operation that sweeps the data, so that a backend can put its own in its place."""

    @wraps(default)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        faster = backend_of(leaves(args)[0]).replacement(default.__name__)
        result: T = NotImplemented if faster is None else faster(*args, **kwargs)
        return default(*args, **kwargs) if result is NotImplemented else result

    PRIMITIVES.add(run)
    return run


def register_result(kind: type) -> None:
    """Make a result class a JAX pytree, if the program has imported JAX."""
    if "jax" in sys.modules:
        _register_with_jax(kind)


@cache
def _register_with_jax(kind: type) -> None:
    _load("jax").register_result(kind)
