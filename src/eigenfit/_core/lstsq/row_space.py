"""The span of a fit's rows. A minimum-norm solution lies in it, and so moves when the rows do."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from eigenfit._core.summary.linearised import Rows
from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.backend.derivatives import spoiling
from eigenfit._engine.linalg.matrices import (
    anywhere,
    at_least,
    at_most,
    beside,
    count,
    largest,
    least_positive,
    norm,
    ratio,
)
from eigenfit._engine.linalg.precision import Precision, precision_of

from .accuracy import SAFETY

# Past the contract's range the bound on a projection's error says nothing, but it still gains this.
SLOWEST_GAIN = 0.1
# A step on the residuals leaves a rounding of their rounding, and another leaves only its square.
RESIDUAL_STEPS = 2
# A second derivative cannot go through a loop, so it makes this many projections of each kind.
# Where the two kinds together are too few, it is NaN.
UNROLLED = 3


class Normal(NamedTuple):
    """The matrix of the normal equations, and its inverse W Wᵀ within the span of the rows."""

    rows: Rows
    ridge: Array
    whitener: Array

    def times(self, columns: Array) -> Array:
        return self.rows.gram_times(columns) + self.ridge * columns

    def inverse(self, columns: Array) -> Array:
        return self.whitener @ (self.whitener.mT @ columns)

    def less_rows(self, columns: Array) -> Array:
        """A projection that takes away a true combination of the rows, whatever W's errors."""
        return columns - self.times(self.inverse(columns))

    def less_fit(self, columns: Array) -> Array:
        """Its transpose, which leaves no fitted values, however loud a column is."""
        return columns - self.inverse(self.times(columns))


def mix_of_rows(normal: Normal, coef: Array, noise: Array) -> tuple[Array, Array]:
    """The a for which `coef` is the weighted mean of a times the rows, and the residuals.

    Under a penalty those are λ a. As y - X b each may be mostly rounding, or all if within `noise`.
    """
    rows, ridge, _ = normal
    xp = namespace(coef)
    inside = rows.times(normal.inverse(coef))
    residuals = rows.y - rows.times(coef)
    is_noise = (abs(residuals) < noise) & (rows.shares > 0)
    residuals = xp.where(is_noise, residuals - backend_of(coef).constant(residuals), residuals)
    for _ in range(RESIDUAL_STEPS):
        fitted = rows.times(normal.inverse(rows.transposed_times(rows.shares * residuals)))
        mean = rows.center * (rows.shares.mT @ residuals)
        residuals = ridge * inside + (residuals - mean - fitted)
    return xp.where(ridge > 0, ratio(residuals, ridge), inside), residuals


def projections_needed(spread: Array, whitener: Array, data: Precision) -> Array:
    """For each entry of a vector to be right in its own column's units, or NaN if none will do.

    A loud column's entry may start as many times too large as its spread is, and end as many times
    small. A projection leaves one rounding of it, times the condition of the scaled `whitener`.
    """
    xp = namespace(spread)
    condition = 1 + norm(whitener)
    excess = 2 * (xp.log(largest(spread)) - xp.log(least_positive(spread)) + xp.log(condition))
    gain = at_most(data.eps * condition, SLOWEST_GAIN)
    needed = xp.ceil((math.log(data.coef_error) - excess) / xp.log(gain))
    # Each kind leaves a rounding of a rounding outside the span, where no more of them can find it.
    lost = xp.exp(excess) * data.eps * precision_of(spread).eps ** 3
    return xp.where(lost < data.coef_error, at_least(needed, 1.0), xp.nan)


class _Repeating(NamedTuple):
    columns: Array
    left: Array
    pending: Array


def _repeated(project: Callable[[Array], Array], columns: Array, times: Array) -> Array:
    def trip(old: _Repeating) -> _Repeating:
        left = old.left - 1
        return _Repeating(project(old.columns), left, anywhere(left >= 1))

    return backend_of(columns).loop(trip, _Repeating(columns, times, anywhere(times >= 1))).columns


class _Exchange(NamedTuple):
    """Two matrices, side by side, swap their parts within the span. So it is its own inverse."""

    normal: Normal
    projections: Array
    """How many of each kind."""
    is_sure: Array
    is_unrolled: bool = False

    def times(self, pair: Array) -> Array:
        width = pair.shape[-1] // 2
        first, second = pair[..., :width], pair[..., width:]
        outside = self._outside(first - second)
        return beside(second + outside, first - outside)

    def _outside(self, columns: Array) -> Array:
        kinds = self.normal.less_rows, self.normal.less_fit
        if not self.is_unrolled:
            for project in kinds:
                columns = _repeated(project, columns, self.projections)
            return columns
        for project in kinds:
            for _ in range(UNROLLED):
                columns = project(columns)
        xp = namespace(columns)
        is_enough = self.projections < len(kinds) * UNROLLED
        return columns * xp.where(self.is_sure & is_enough, 1.0, xp.nan)


class MovingSpan(NamedTuple):
    """A whitener's normal equations, before the rows move and after."""

    before: Normal
    after: Normal
    is_short: Array
    """Whether it spans less than all the columns."""
    is_sure: Array
    """Whether its second derivatives are. With a ridge, they are not if the rank can grow."""
    projections: Array | None = None
    """How many `outside` takes, unless the span is known to be whole."""
    is_free: Array | None = None
    """Whether the derivative follows a growing rank, if it was asked to be `free_to_grow`."""

    @classmethod
    def of(cls, before: Normal, rows: Rows, ridge: Array, spread: Array, data: Precision) -> Self:
        backend = backend_of(spread)
        xp = backend.xp
        p = spread.shape[-1]
        scaled = before.whitener * spread.mT
        rank = count(largest(abs(scaled), -2) > 0)
        is_short = rank < p
        after = Normal(rows, ridge, before.whitener)
        if not backend.possibly_any(is_short):
            return cls(before, after, is_short, ~is_short)
        # A tall fit is short only if its ridge is lost in the data's rounding.
        n = count(before.rows.shares > 0)
        can_grow = (before.ridge > 0) & (rank + int(rows.center) < n) & (n <= p)
        # A constant column has no spread of its own, unless a penalty gives it one.
        has_spread = (norm(scaled, -1).mT > 0) | (before.ridge > 0)
        needed = projections_needed(xp.where(has_spread, spread, 0.0), scaled, data)
        projections = backend.constant(xp.where(is_short, needed, 0.0))
        return cls(before, after, is_short, ~can_grow, projections)

    def free_to_grow(self, spread: Array, data: Precision) -> Self:
        """That divides by the ridge, and so is only done where the rounding allows."""
        if self.projections is None:
            return self
        # After refinement, what lies outside the span is a rounding of a rounding.
        noise = SAFETY * (precision_of(spread).eps * norm(spread)) ** 2
        is_free = noise < data.coef_error * self.before.ridge
        # Elsewhere a second derivative cannot follow a row that gains its first weight.
        rows = self.before.rows
        is_stuck = self.is_short & (self.before.ridge > 0) & ~is_free & (rows.shares == 0)
        rows = rows._replace(shares=spoiling(rows.shares, rows.shares, is_stuck))
        before = self.before._replace(rows=rows)
        return self._replace(before=before, is_sure=self.is_sure | is_free, is_free=is_free)

    def outside(self, columns: Array) -> Array:
        """What they have outside the span.

        A loop has no transpose. As the solution of a symmetric system, it serves a backward pass.
        """
        assert self.projections is not None
        backend = backend_of(columns)
        xp = backend.xp
        pair = beside(columns, xp.zeros_like(columns))
        exchange = _Exchange(self.before, self.projections, self.is_sure)
        solved = backend.linear_solve(exchange._replace(is_unrolled=True), exchange, pair)
        return solved[..., : columns.shape[-1]] * xp.sign(self.projections)

    def whitener(self) -> Array:
        """After the move."""
        rows, _, w = self.before
        moved = 1.5 * w - 0.5 * self.before.inverse(self.after.times(w))
        if self.projections is None:
            return moved
        backend = backend_of(w)
        scores = rows.times(w)
        identity = backend.eye(scores.shape[-1], scores.dtype)
        products = scores.mT @ (rows.shares * scores) + precision_of(scores).gram_noise * identity
        if self.is_free is not None:
            # The span need not follow a nearly dependent row, which would turn it wildly.
            products = backend.xp.where(self.is_free, identity, products)
        mix = scores @ backend.xp.linalg.solve(products, w.mT @ w)
        return moved + self.outside(self.after.rows.transposed_times(rows.shares * mix))
