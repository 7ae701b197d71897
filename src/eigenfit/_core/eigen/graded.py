"""Variances far below the first: so far that the rounding of loud variables would drown them.

Two things let such a variance through. The locked axes are corrected by the power method until
nothing of them leaks into what is left. And a variable is spent once all that is left of it is its
own rounding; it is then left out exactly, so that rounding cannot reach the quieter ones.
"""

from typing import NamedTuple

from eigenfit._core.refinement import Step, refined
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.matrices import (
    anywhere,
    at_least,
    count,
    least_positive,
    lower_quartile,
    ratio,
    total,
)
from eigenfit._engine.linalg.precision import Precision, precision_of
from eigenfit._engine.operators import RemainderGram
from eigenfit._engine.operators.iteration import Locked
from eigenfit._engine.operators.plan import Plan
from eigenfit._engine.primitives.blocks import Standardisation, times
from eigenfit._engine.sources import Source

from .axes import Totals
from .deflation import Deflation, fine_gram, locked_axes, next_deflation
from .eigenpairs import Eigenpairs, orthonormalise, places, top_eigenpairs

# Projecting the locked axes out of a row leaves up to this many roundings of it.
PROJECTION_ROUNDINGS = 8
# The typical relative error of a value that has been through float32.
RECORDED_ROUNDING = 3e-8
# A variable is loud if its spread is this many times the lower quartile of all the spreads.
LOUD = 100


class Graded(NamedTuple):
    deflation: Deflation
    spent_at: Array
    """For each variable: how many components had been locked when it was spent, or else k."""

    @property
    def pending(self) -> Array:
        return self.deflation.pending


class Remainder(NamedTuple):
    """The data with the locked `axes` projected out."""

    axes: Array
    live: Array
    squares: Array
    """Of each variable that is not spent."""


class Limits(NamedTuple):
    """Sums of squares that count as nothing."""

    spent: Array
    """The most that can be left of a spent variable."""
    rounding: Array
    """Of each variable. Nothing real remains once no variable has more left than this..."""
    null: Array
    """...and all together have no more than this."""
    least: Array
    """The smallest rounding, below which no solver need resolve anything."""


def graded_pairs(
    rows: Source, how: Standardisation, start: Graded, limits: Limits, plan: Plan, data: Precision
) -> Graded:
    """Deflate as usual, but down to each variable's own rounding."""
    backend = rows.backend
    whole = fine_gram(rows, how)
    k = start.deflation.pairs.values.shape[-2]
    xp = backend.xp
    data = data._replace(null_share=0.0)

    def measure(left: Remainder) -> Step[Remainder]:
        return _measured(left, RemainderGram(whole, left.axes, left.live).squares(), limits)

    def step(state: Graded) -> Graded:
        old, spent_at = state
        axes, wanted, _ = locked_axes(old, data)

        def correct(last: Step[Remainder]) -> Step[Remainder]:
            left = last.value
            leak = RemainderGram(whole, left.axes, left.live).leak()
            return measure(left._replace(axes=_corrected(left.axes, leak, old)))

        left = refined(correct, measure(_first_remainder(axes, spent_at))).value

        def decompose() -> Eigenpairs:
            operator = RemainderGram(whole, left.axes, left.live)
            locked = Locked(left.axes, wanted, limits.least)
            more = top_eigenpairs(operator, k, total(left.squares), plan, locked)
            return more._replace(vectors=times(more.vectors, operator.kept))

        nothing = old.pairs._replace(values=0 * old.pairs.values)
        more = backend.when(anywhere(left.live), decompose, nothing)
        new = next_deflation(old, left.axes, more, whole.precision, data)
        now = xp.minimum(spent_at, backend.cast(old.locked, spent_at.dtype))
        return Graded(new, xp.where(left.live, spent_at, now))

    return backend.loop(step, start)


@compiled
def is_graded(pairs: Eigenpairs, share: float) -> Array:
    return anywhere(pairs.values < share * pairs.values[..., :1, :])


@compiled
def with_recorded_rounding(totals: Totals, squares: Array) -> Totals:
    """Allow for data that was rounded to about seven digits before it became float64.

    Files are often written so, and an exact dependence then shows as a component near 1e-16 of the
    first. Loud variables get no more allowance than ordinary ones, so they cannot hide anything.
    """
    xp = namespace(squares)
    spreads = namespace(squares).sqrt(at_least(squares, 0.0))
    recorded = RECORDED_ROUNDING * xp.minimum(spreads, LOUD * lower_quartile(spreads))
    return totals._replace(rounding=xp.maximum(totals.rounding, recorded))


@compiled
def limits_of(
    squares: Array, totals: Totals, first: Array, null_share: float, data: Precision
) -> Limits:
    """From each variable's whole sum of `squares`, and the `first` eigenvalue."""
    xp = namespace(squares)
    rounding = totals.rounding**2
    # Leaving variables out must not move any variance that the contract covers.
    unnoticed = data.variance_error * data.variance_range * first / squares.shape[-1]
    arithmetic = (PROJECTION_ROUNDINGS * precision_of(squares).eps) ** 2 * squares
    # An ordinary variable's rounding hides nothing, and leaving it out would bias the last values.
    loud = xp.where(totals.rounding > LOUD * lower_quartile(totals.rounding), rounding, 0.0)
    least = least_positive(rounding)
    spent = xp.maximum(xp.minimum(loud, unnoticed), arithmetic)
    return Limits(spent, rounding, null_share * first, least)


@compiled
def _first_remainder(axes: Array, spent_at: Array) -> Remainder:
    backend = backend_of(axes)
    squares = backend.full(spent_at.shape, backend.xp.inf, axes.dtype)
    live = spent_at == axes.shape[-2]
    return Remainder(axes, live, squares)


@compiled
def _measured(old: Remainder, squares: Array, limits: Limits) -> Step[Remainder]:
    """Another correction is due while the last one still halved what is left of some variable."""
    xp = namespace(squares)
    live = old.live & (squares > limits.spent)
    squares = xp.where(live, squares, 0.0)
    live = live & ((count(squares > limits.rounding) > 0) | (total(squares) > limits.null))
    return Step(Remainder(old.axes, live, squares), squares, live & (2 * squares < old.squares))


@compiled
def _corrected(axes: Array, leak: Array, deflation: Deflation) -> Array:
    """A step of the power method, from the scores' products with the remainder."""
    values = deflation.pairs.values
    return orthonormalise(axes + ratio(leak, values), places(values) < deflation.locked)
