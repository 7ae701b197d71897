"""What all results share: frozen fields that can be moved, pickled, saved and traced."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial, wraps
from typing import Any, Concatenate, Self, TypeVar

import numpy as np
from array_api_compat import is_array_api_obj

from ._backend import (
    HOST,
    Backend,
    backend_named,
    backend_of,
    move,
    register_result,
    to_numpy,
    transfer,
)
from ._backend.types import Array, Native, P, T
from ._input import Labels, Problem, open_problem
from ._input.placement import require_float64
from ._input.problem import Fitted

R = TypeVar("R", bound="Result")


def static(default: Any = MISSING) -> Any:
    """Declare a field that holds no arrays to move or to trace."""
    return field(default=default, metadata={"static": True})


def on_host() -> Any:
    """Declare a field of counts that stay in NumPy, whose integers are wide enough for them."""
    return field(metadata={"host": True})


def scoped(method: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
    """Run a method on the result's device, at full precision."""

    @wraps(method)
    def run(result: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with result._backend.scope():
            return method(result, *args, **kwargs)

    return run


def scoped_property(method: Callable[[R], Native]) -> Native:
    return property(scoped(method))


def unwrapped(array: Any) -> Any:
    """NumPy's arrays with no axes as scalars, which print and format like numbers."""
    return array[()] if type(array) is np.ndarray and not array.ndim else array


def _moved(array: Any, target: Backend) -> Any:
    if isinstance(array, Result):
        return array._on(target)
    if array is None or isinstance(array, int):
        return array
    origin = backend_of(array)
    if origin.xp is target.xp:
        return array
    if origin.xp.isdtype(array.dtype, "real floating") and origin.xp.finfo(array.dtype).bits == 64:
        require_float64(target, "The result")
    if origin.xp.isdtype(array.dtype, "integral") and target.widest_float != target.xp.float64:
        counts = to_numpy(array)
        if counts.max() > np.iinfo(np.int32).max:
            # Such a device has no 64-bit integers either.
            return counts if counts.ndim else int(counts)
    return unwrapped(move(array, target))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    ok: Native
    """False for a problem whose input was bad under `jit` or `vmap`; its numbers are NaN."""
    labels: Labels = static()

    def __post_init__(self) -> None:
        register_result(type(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that a process that only unpickles has the pytree too.
        return partial(type(self), **{f.name: getattr(self, f.name) for f in fields(self)}), ()

    @property
    def _backend(self) -> Backend:
        return backend_of(self.ok)

    def to(self, backend: str) -> Self:
        """The same result with its arrays in another library."""
        return self._on(backend_named(backend))

    def _on(self, target: Backend) -> Self:
        if self._backend.xp is target.xp:
            return self
        names = [f.name for f in fields(self) if not f.metadata]
        values, origin = tuple(getattr(self, name) for name in names), self._backend
        if HOST in (origin, target) and (origin.relays or target.relays):
            values = tuple(map(unwrapped, transfer(values, target)))
        with target.scope():
            moved = {name: _moved(value, target) for name, value in zip(names, values, strict=True)}
        return replace(self, **moved)

    def _members(self, pick: Callable[[Native], Native]) -> Self:
        """The result for part of the batch, which `pick` takes from each array."""
        arrays = ((f.name, getattr(self, f.name)) for f in fields(self) if not f.metadata)
        return replace(self, **{name: pick(a) for name, a in arrays if hasattr(a, "shape")})

    def _open(
        self, sample: Array, columns: int, x: Any, y: Any = None, name: str = "x", **more: Any
    ) -> tuple[Self, Problem]:
        """New rows as a source, and this result beside them. `sample` is one of its floats."""
        backend = self._backend
        bits, labels = backend.xp.finfo(sample.dtype).bits, self.labels if name == "x" else Labels()
        fitted = Fitted(name, labels, columns, tuple(self.ok.shape), backend, bits)
        problem = open_problem(x, y, model=fitted, **more)
        return self._on(problem.source.backend), problem

    def _single(self, what: str) -> Any:
        """This result with NumPy arrays, for output that describes one problem."""
        if self.ok.ndim:
            raise ValueError(
                f"{what} describes one problem, and this is a batch of shape "
                f"{tuple(self.ok.shape)}. Read the arrays, or fit the member alone."
            )
        return self.to("numpy")

    def _repr_html_(self) -> str | None:
        summary = getattr(self, "summary", None)
        return None if summary is None or self.ok.ndim else str(summary()._repr_html_())

    def _repr(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        # Transformations also build results around placeholders, such as shapes or axis numbers.
        return self._repr() if is_array_api_obj(self.ok) else f"{type(self).__name__}(...)"

    @scoped
    def _described(self, shape: str, details: Callable[[], str]) -> str:
        """A short repr, with `details` only where there is one problem with values."""
        backend = self._backend
        if self.ok.ndim:
            shape += f", batch={tuple(self.ok.shape)}"
        elif backend.is_concrete(self.ok):
            shape += f", {details()}"
        return f"{type(self).__name__}({shape}, backend={backend.name!r})"


def variable_names(labels: Labels, count: int) -> Sequence[Any]:
    return labels.variables or [f"x{i}" for i in range(count)]
