"""Control flow and derivatives that also work when values are traced, and so cannot be read."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from .devices import Devices
from .trees import leaves, tree_map
from .types import Array, P, T


class LoopState(Protocol):
    """A tuple of arrays that says which members of its batch need another trip."""

    @property
    def pending(self) -> Array: ...


State = TypeVar("State", bound=LoopState)


class _Once(NamedTuple):
    value: Any
    pending: Array


class ControlFlow(Devices):
    compiles: ClassVar[bool] = False
    """Whether each new shape costs a compilation."""

    def run(self, kernel: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `kernel`, compiled if the library compiles. Non-arrays are constants."""
        return kernel(*args, **kwargs)

    def barrier(self, tree: T) -> T:
        """Hide values from a compiler that would simplify away their rounding."""
        return tree

    def constant(self, array: Array) -> Array:
        """`array`, with no derivative."""
        return array

    def tracks(self, array: Array) -> bool:
        """Whether a gradient is being recorded for `array`, and a trip to the host would lose it.

        A library that traces hides the values instead: see `is_concrete`.
        """
        return False

    def refusing_gradient(self, value: Array, origins: Any, what: str) -> Array:
        """`value`, which came from `origins` by way of the host and so has no derivative."""
        return value

    def is_concrete(self, array: Array) -> bool:
        """Whether the values can be read now, as they cannot under tracing."""
        return True

    def is_differentiable(self, tree: Any) -> bool:
        """Whether a gradient may be asked of what is computed from these arrays now."""
        return any(self.tracks(array) or not self.is_concrete(array) for array in leaves(tree))

    def known_any(self, condition: Array) -> bool:
        """Whether `condition` is known to hold somewhere. Waits for the device."""
        return self.is_concrete(condition) and bool(self.xp.any(condition))

    def possibly_any(self, condition: Array) -> bool:
        """Whether `condition` holds somewhere or cannot be read. Waits for the device."""
        return not self.is_concrete(condition) or bool(self.xp.any(condition))

    def _advance(self, trip: Callable[[State], State], state: State) -> State:
        """One trip, whose result is taken only for the members that are pending."""
        chosen = state.pending

        def pick(a: Array, b: Array) -> Array:
            return self.xp.where(chosen[(..., *[None] * (a.ndim - chosen.ndim))], a, b)

        return tree_map(pick, trip(state), state) if chosen.ndim else trip(state)

    def without_padding(self, matrix: Array, rows: int) -> Array:
        """Its first `rows`, if the rest are zeros. A compiler gets them all, for fewer shapes."""
        return matrix if self.compiles else matrix[:rows, :]

    def loop(self, trip: Callable[[State], State], state: State) -> State:
        """Repeat `trip` while any member is pending; the others keep their state."""
        while self.known_any(state.pending):
            state = self._advance(trip, state)
        return state

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        """A loop of zero or one trips: unlike a branch, it is skipped under vmap too."""

        def trip(state: _Once) -> _Once:
            return _Once(compute(), self.xp.zeros_like(needed))

        value: T = self.loop(trip, _Once(otherwise, needed)).value
        return value

    def implicit(self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any) -> T:
        """`solve(data)`, with the derivative of `linearised(solution, data, moved_data)`."""
        return solve(data)

    def reseeded(self, array: Array, reseed: Callable[[Array], Array]) -> Array:
        """`array`. A backward pass replaces its gradient by `reseed(gradient)`."""
        return array

    def refuse_if(self, condition: Array, message: str) -> None:
        """In a backward pass, raise if `condition` is known to hold somewhere."""
        if self.known_any(condition):
            raise RuntimeError(message)

    @classmethod
    def register_result(cls, kind: type) -> None:
        """Teach the library's transformations to look inside a result class."""
