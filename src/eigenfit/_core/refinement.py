"""The one loop of refinement. A method gives its step and its measure, and this decides to stop."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from eigenfit._engine.backend import Array, T, backend_of
from eigenfit._engine.linalg.matrices import anywhere, at_most, nonzero

# The slowest useful step, at the threshold of rank, gains about one digit of a double word's 32.
MAX_STEPS = 30
# Two steps that together shrink the measure by less than this factor have met their own rounding.
LEAST_GAIN = 2


class Step(NamedTuple, Generic[T]):
    """An approximation and its measure, which is a row with an entry for each right-hand side."""

    value: T
    size: Array
    """Something that each step should shrink, such as its own length."""
    unfinished: Array
    """Where the method wants another step."""


class _Progress(NamedTuple):
    last: Step[Any]
    size_before: Array
    gains: Array
    steps: Array
    pending: Array


def refined(step: Callable[[Step[T]], Step[T]], start: Step[T]) -> Step[T]:
    """Take steps while any column is unfinished and still gains.

    What is unfinished at the end did not converge. Each member of a batch stops on its own.
    """
    backend = backend_of(start.size)

    def trip(old: _Progress) -> _Progress:
        new = step(old.last)
        steps = old.steps + 1
        # Rounding goes up and down, so a column that has once stalled is not asked again.
        gains = old.gains & ((LEAST_GAIN * new.size < old.size_before) | ~old.last.unfinished)
        pending = anywhere(new.unfinished & gains) & (steps < MAX_STEPS)
        return _Progress(new, old.last.size, gains, steps, pending)

    pending = anywhere(start.unfinished)
    unknown = backend.xp.full_like(start.size, backend.xp.inf)
    first = _Progress(start, unknown, unknown > 0, backend.full(pending.shape, 0), pending)
    return backend.loop(trip, first).last


def next_size(size: Array, before: Array) -> Array:
    """That of the next step, if it shrinks as the last did. It is the error that the last left."""
    return size * at_most(size / nonzero(before), 1.0)
