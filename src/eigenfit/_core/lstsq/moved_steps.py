"""Steps from a fit to that of slightly different rows. Only their derivatives are ever used."""

from dataclasses import replace
from typing import NamedTuple, Self

from eigenfit._core.summary.linearised import nudges, read_nudged
from eigenfit._engine.backend import Array, backend_of, tree_map
from eigenfit._engine.linalg.matrices import largest, nonzero, safe_quotient
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source

from .model import Hyperplane, exact_residuals
from .row_space import MovingSpan, mix_of_rows

# With weights far apart, or in dividing by a small ridge, a step errs by a rounding times the
# squared condition. Each before it gains a rounding times the condition: two cover the contract.
STIFF_STEPS = 2


class Iterate(NamedTuple):
    """Coefficients, and their residuals in the moved rows."""

    span: MovingSpan
    coef: Array
    residuals: Array

    def step(self) -> Array:
        rows, ridge, _ = self.span.after
        gradient = rows.transposed_times(rows.shares * self.residuals) - ridge * self.coef
        return self.span.before.inverse(gradient)

    def after(self, step: Array) -> Self:
        residuals = self.residuals - self.span.before.rows.times(step)
        return self._replace(coef=self.coef + step, residuals=residuals)

    def with_exact_residuals(self, source: Source, plane: Hyperplane, needed: Array) -> Self:
        """Those of the fit's own `plane`, where they are `needed`, with the same derivatives."""
        backend = source.backend
        rows = self.span.before.rows
        block, plane, shares, plain = tree_map(
            backend.constant, (source.data, plane, rows.shares, self.residuals)
        )

        def exactly() -> Array:
            # A row of no weight has a residual too, on which the derivative by its weight rests.
            read = read_nudged(replace(source, data=block), nudges(block))
            high, low = exact_residuals(read, plane)
            centred = (high - rows.center * (shares.mT @ high)) + low
            return backend.xp.where(row_weights(read) > 0, centred, plain)

        change = self.residuals - plain
        return self._replace(residuals=backend.when(needed, exactly, plain) + change)

    def with_span(self, noise: Array) -> Self:
        """Moved with the span of the rows, and with residuals that are more than their `noise`."""
        rows, ridge, _ = self.span.before
        moved_rows = self.span.after.rows
        backend = backend_of(noise)
        xp = backend.xp
        mix, finer = mix_of_rows(self.span.before, self.coef, noise)
        change = self.residuals - backend.constant(self.residuals)
        residuals = xp.where(self.span.is_short, backend.constant(finer) + change, self.residuals)
        # Under a penalty, a row that gains its first weight brings in its own direction.
        is_light = rows.shares < precision_of(mix).eps * largest(rows.shares)
        shares = xp.where(is_light & (ridge > 0), moved_rows.shares, rows.shares)
        outward = self.span.outside(moved_rows.transposed_times(shares * mix) - self.coef)
        moved = self._replace(residuals=residuals)
        # That changes no fitted value unless the rank can grow.
        if self.span.is_free is None:
            return moved._replace(coef=self.coef + outward)
        return moved.after(outward)

    def step_outside(self) -> Array | float:
        """Towards b = Xᵀ r / λ. Only a second derivative sees it, and then if the rank can grow."""
        if self.span.is_free is None:
            return 0.0
        rows, ridge, _ = self.span.after
        is_free = backend_of(ridge).cast(self.span.is_free, ridge.dtype)
        mix = safe_quotient(is_free * self.residuals, nonzero(ridge))
        return self.span.outside(rows.transposed_times(rows.shares * mix) - is_free * self.coef)
