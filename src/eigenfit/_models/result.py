"""What all results share: frozen fields that can be moved, pickled, saved and traced."""

import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, Self, TypeVar

import numpy as np
from array_api_compat import is_array_api_obj

from eigenfit._data import Labels, Origin, Problem, open_problem
from eigenfit._data.members import Members
from eigenfit._data.options import float_bits
from eigenfit._data.problem import Fitted, require_float64
from eigenfit._engine.backend import (
    HOST,
    LIBRARIES,
    Backend,
    backend_named,
    backend_of,
    backend_of_device,
    check_fits,
    eager,
    entry,
    is_tracked,
    leaves,
    move,
    register_result,
    suits_the_host,
    to_numpy,
    transfer,
    tree_map,
)
from eigenfit._engine.backend.types import Array, Getter, Native, P, T
from eigenfit._engine.linalg.double_word import DoubleWord, add, as_double_word, narrow
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.sources import Source
from eigenfit._models.hints import A, moving

from .help import OF_METHODS, complete

R = TypeVar("R", bound="Result")
KINDS: dict[str, type] = {}
"""Every class of result, by name."""


def static(default: Any = MISSING) -> Any:
    """Declare a field that holds no arrays to move or to trace."""
    return field(default=default, metadata={"static": True})


def on_host(default: Any = MISSING) -> Any:
    """Declare a field of counts that stay in NumPy, whose integers are wide enough for them."""
    return field(default=default, metadata={"host": True})


def transient() -> Any:
    """Declare an array that only gradients need, and that is not saved."""
    return field(default=None, metadata={"transient": True})


def scoped(method: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
    """Run a method on the result's device, at full precision."""

    @wraps(method)
    def run(result: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with result._backend.scope():
            return method(result, *args, **kwargs)

    return run


def scoped_property(method: Callable[[R], T]) -> Getter[T]:
    """A property that computes, and so stays out of compiled graphs as the methods do."""
    return property(entry(scoped(method)))


def placed_like(values: np.ndarray, like: Array) -> Array:
    """Beside an array, and in its type. They come from the host, so nothing is compiled."""
    backend = backend_of(like)
    with backend.scope():
        return backend.from_numpy(values, like.dtype)


def unwrapped(array: Any) -> Any:
    """NumPy's arrays with no axes as scalars, which print and format like numbers."""
    return array[()] if type(array) is np.ndarray and not array.ndim else array


@cache
def _field_names(kind: str, only_movable: bool) -> list[str]:
    return [
        field.name
        for field in fields(KINDS[kind])
        if not (only_movable and field.metadata) or "transient" in field.metadata
    ]


def _is_double(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(leaf.dtype == backend_of(leaf).xp.float64)


def _moved(array: Any, target: Backend) -> Any:
    if isinstance(array, Result):
        return array._on(target)
    if isinstance(array, int):
        return array
    origin = backend_of(array)
    if origin.xp is target.xp:
        return array
    if _is_double(array):
        require_float64(target, "The result")
    if origin.xp.isdtype(array.dtype, "integral") and target.widest_float != target.xp.float64:
        counts = to_numpy(array)
        if counts.max() > np.iinfo(np.int32).max:
            # Such a device has no 64-bit integers either.
            return counts if counts.ndim else int(counts)
    return unwrapped(move(array, target))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Generic[A]):
    """A field holds an array, another result, or a tuple of those, unless it is declared not to."""

    if TYPE_CHECKING:

        @property
        def ok(self) -> Native: ...
        @property
        def labels(self) -> Labels: ...

    def __init_subclass__(cls) -> None:
        """Its public methods get their parameters described, and stay out of compiled graphs."""
        super().__init_subclass__()
        KINDS[cls.__name__] = cls
        for name, member in [item for item in vars(cls).items() if not item[0].startswith("_")]:
            if isinstance(member, FunctionType):
                complete(member, OF_METHODS)
                setattr(cls, name, member if hasattr(member, "compiles") else entry(member))

    if TYPE_CHECKING:

        @property
        def _array_type(self) -> A: ...

    def __post_init__(self) -> None:
        register_result(type(self))

    def __copy__(self) -> Self:
        # By way of what is saved, a copy would lose what only gradients need.
        return self._changed()

    @property
    def _backend(self) -> Backend:
        return backend_of(self.ok)

    @property
    def _movable(self) -> dict[str, Any]:
        own = vars(self)
        return {name: own[name] for name in _field_names(type(self).__name__, True)}

    def _leaves(self) -> list[Any]:
        """Its arrays and inner results."""
        return leaves(tuple(self._movable.values()))

    def _changed(self, **changes: Any) -> Self:
        """As `replace`, without reading any field through its attribute."""
        own = vars(self)
        return type(self)(
            **{name: own[name] for name in _field_names(type(self).__name__, False)} | changes
        )

    @moving
    @eager
    def to(self, *where: Any, backend: Any = None, device: Any = None, dtype: Any = None) -> Self:
        """The same result in another library, on another device, or in another float type.

        Parameters
        ----------
        *where
            Any of the three below, as in `to("torch", "cuda")` or `to(torch.float32)`.
        backend : {"numpy", "cupy", "jax", "torch"}, optional
            Leaving PyTorch leaves any gradient behind.
        device : optional
            A library's device object, or the name of one such as `"cuda:1"`.
        dtype : optional
            float32 or float64, by name or as any library's type. Widening adds no digits.
        """
        for item in where:
            if isinstance(item, str) and item.lower() in LIBRARIES:
                backend = item
            elif float_bits(item) is not None:
                dtype = item
            else:
                device = item
        target = self._backend if backend is None else backend_named(backend)
        target = target if device is None else backend_of_device(device, target)
        if (bits := float_bits(dtype)) not in (32, 64) and dtype is not None:
            raise ValueError(f"A result cannot be {dtype}. Choose float32 or float64.")
        # Narrowing comes first, since the target may have no float64.
        result = (self._cast(32) if bits == 32 else self)._on(target)
        if device is not None and target.name != "numpy":
            result = result._mapped(target.put, lambda inner: inner.to(device=device))
        return result._cast(64) if bits == 64 else result

    def _with_leaves(self, change: Callable[[Any], Any]) -> Self:
        """With each array and each inner result changed."""
        changed = {name: tree_map(change, value) for name, value in self._movable.items()}
        return self._changed(**changed)

    def _with_arrays(self, change: Callable[[Any], Any]) -> Self:
        """With each array changed, those of inner results too."""
        return self._with_leaves(
            lambda leaf: leaf._with_arrays(change) if isinstance(leaf, Result) else change(leaf)
        )

    def _with_every_part(self) -> Self:
        """With blanks for the parts that its values made needless, as if it had been traced.

        JAX's trees must match, and so may depend only on options and shapes.
        """
        return self

    def _in_float32(self) -> Self:
        """For a backend that has nothing wider."""
        return self._cast(32) if self._has_doubles() else self

    def _has_doubles(self) -> bool:
        return any(
            leaf._has_doubles() if isinstance(leaf, Result) else _is_double(leaf)
            for leaf in self._leaves()
        )

    def _most_values(self) -> int:
        """In any one of its arrays."""
        return max(
            leaf._most_values() if isinstance(leaf, Result) else math.prod(np.shape(leaf))
            for leaf in self._leaves()
        )

    def _mapped(self, of_array: Callable[[Any], Any], of_result: Callable[[Any], Any]) -> Self:
        """With a function applied to each array in its library, and one to each inner result."""
        xp = self._backend.xp

        def change(leaf: Any) -> Any:
            if isinstance(leaf, Result):
                return of_result(leaf)
            is_own = is_array_api_obj(leaf) and backend_of(leaf).xp is xp
            return unwrapped(of_array(leaf)) if is_own else leaf

        return self._with_leaves(change)

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        """With each of its own means changed. Two floats keep their digits under large offsets."""
        return self

    def _cast(self, bits: int) -> Self:
        backend = self._backend
        xp = self._backend.xp
        if bits == 64:
            require_float64(backend, "The result asked for")
        if backend.compiles and backend.relays_passes and suits_the_host((), self._most_values()):
            return self._on(HOST)._cast(bits)._on(backend)
        dtype = xp.float32 if bits == 32 else xp.float64

        def cast(array: Any) -> Any:
            if not xp.isdtype(array.dtype, "real floating"):
                return array
            values = backend.cast(array, dtype)
            vanishes = xp.all(values == 0) & xp.any(array != 0)
            if backend.known_any((xp.isinf(values) & xp.isfinite(array)) | vanishes):
                raise ValueError("This result is too large or small for float32. Keep float64.")
            return values

        def with_narrow_error(mean: DoubleWord) -> DoubleWord:
            return mean._replace(low=narrow(mean, dtype).low)

        with backend.scope():
            result = self._with_means(with_narrow_error)
            return result._mapped(cast, lambda inner: inner._cast(bits))

    def _on(self, target: Backend) -> Self:
        origin = self._backend
        if origin.xp is target.xp:
            return self
        names = self._movable.keys()
        values = tuple(self._movable.values())
        if HOST in (origin, target) and (origin.relays or target.relays):
            values = tree_map(unwrapped, transfer(values, target))
        with target.scope():
            values = tree_map(lambda leaf: _moved(leaf, target), values)
        return self._changed(**dict(zip(names, values, strict=True)))

    @property
    def _member_labels(self) -> Members | None:
        members: Members | None = self.labels.members
        return members

    def _member_keys(self, repeats: int = 1) -> dict[str, Any]:
        """A table's labels, for so many rows for each member of the batch."""
        if (members := self._member_labels) is not None:
            return members.shown("member", repeats, self.labels.library)
        places = np.indices(self.ok.shape)
        titles = ["member" + str(i) * (len(places) > 1) for i in range(len(places))]
        return {
            title: axis.ravel().repeat(repeats) for title, axis in zip(titles, places, strict=True)
        }

    # Without this, a result could be iterated by way of its members' labels.
    __iter__: ClassVar[None] = None

    @entry
    def __getitem__(self, member: Any) -> Self:
        """One of a batch: by its label if the members have labels, and otherwise by its place."""
        batch = tuple(self.ok.shape)
        places = member if isinstance(member, tuple) else (member,)
        if (members := self._member_labels) is not None:
            places = (members.place_of(member),)
        elif not batch:
            raise TypeError("This is one result and not a batch, so it has no members.")
        is_place = [isinstance(place, int | np.integer) for place in places]
        if len(places) > len(batch) or not all(is_place):
            raise KeyError(
                f"The members have no labels. Pass Python integers within the shape {batch}."
            )
        if not all(-size <= place < size for place, size in zip(places, batch, strict=False)):
            raise IndexError(f"There is no member {member} in a batch of shape {batch}.")
        with self._backend.scope():
            return self._member((*map(int, places), ...))

    def _member(self, index: tuple[Any, ...]) -> Self:
        def pick(leaf: Any) -> Any:
            if isinstance(leaf, Result):
                return leaf._member(index)
            return unwrapped(leaf[index]) if hasattr(leaf, "shape") else leaf

        return self._with_leaves(pick)._unlabelled()

    def _unlabelled(self) -> Self:
        """With no labels for members."""
        return self

    def _members(self, pick: Callable[[Native], Native]) -> Self:
        """The result for part of the batch, which `pick` takes from each array."""
        return self._with_leaves(lambda leaf: pick(leaf) if hasattr(leaf, "shape") else leaf)

    def _open(
        self,
        sample: Array,
        columns: int,
        x: Any,
        y: Any = None,
        name: str = "x",
        labels: Labels | None = None,
        **more: Any,
    ) -> tuple[Self, Problem]:
        """New rows as a source, and this result beside them. `sample` is one of its floats."""
        backend = self._backend
        bits = backend.xp.finfo(sample.dtype).bits
        labels = labels or self.labels
        tracked = sample if is_tracked(sample) else None
        fitted = Fitted(name, labels, columns, tuple(self.ok.shape), backend, bits, tracked)
        problem = open_problem(x, y, model=fitted, **more)
        target = problem.source.backend
        self._check_answers_fit(problem.source)
        result = (self if target.has_float64 else self._in_float32())._on(target)
        return result._translated(problem.origin and problem.origin.negated()), problem

    def _check_answers_fit(self, rows: Source) -> None:
        """Each member of a batch answers for every row, unless it is one of some groups."""
        if not self.ok.ndim or rows.is_lazy or getattr(self, "_grouping", None) is not None:
            return
        members = math.prod(self.ok.shape)
        what = f"An answer from each of {members:,} members for each of {rows.rows:,} rows"
        remedy = "Pick one, as in result[member], or give each its own rows, as in x[:, None, :]."
        check_fits(rows.backend, rows.value_bytes * members * rows.rows, what, remedy)

    def _translated(self, origin: Origin | None) -> Self:
        """The result for the same rows with `origin` added."""
        if origin is None:
            return self
        with self._backend.scope():
            return self._with_origin(origin)

    def _with_origin(self, origin: Origin) -> Self:
        raise NotImplementedError

    def _single(self, what: str) -> Any:
        """This result with NumPy arrays, for output that describes one problem."""
        if self.ok.ndim:
            table = ", use table()" * hasattr(self, "table")
            raise ValueError(
                f"{what} describes one problem, and this is a batch of shape "
                f"{tuple(self.ok.shape)}. Read the arrays{table} or pick one, as in result[member]."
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record(Result[A]):
    """A result that holds its answers as its own fields."""

    ok: Native
    """False for a problem with no answer, whose numbers are NaN.

    That is a group or response with too few rows, or bad input under `jit` or `vmap`.
    """
    labels: Labels = static()
    """Its `variables` and `responses` are the names that came with the data, or `None`."""

    def _unlabelled(self) -> Self:
        return self._changed(labels=replace(self.labels, members=None))


def mean_plus(mean: DoubleWord, origin: np.ndarray) -> DoubleWord:
    """With nothing rounded."""
    backend = backend_of(mean.high)
    shift = backend.from_numpy(origin, backend.widest_float)
    return narrow(add(widened(mean), as_double_word(shift)), mean.high.dtype)


def variable_names(labels: Labels, count: int) -> Sequence[Any]:
    return labels.variables or [f"x{i}" for i in range(count)]
