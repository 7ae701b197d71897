"""Whether some combination of the columns is constant, by regressing a column of ones on them."""

from dataclasses import replace
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled
from eigenfit._engine.linalg.entries import anywhere, norm, total
from eigenfit._engine.linalg.products import column_sums
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation, add_all, times
from eigenfit._engine.primitives.projection import back_project, project
from eigenfit._engine.primitives.sums import Sums

from .accuracy import SAFETY, Tolerances
from .equilibrate import Equations, Rereader, equilibrate, with_exact_columns
from .precondition import Preconditioner, precondition
from .refine import MAX_STEPS


class _Search(NamedTuple):
    coef: Array
    found: Array
    steps: Array
    pending: Array


def spans_constant(reread: Rereader, known: Preconditioner | None, tolerances: Tolerances) -> Array:
    """A flag for each problem, (..., 1, 1). `known` is the preconditioner without any ridge."""
    summary, backend = reread.summary, backend_of(reread.summary.n)
    assert summary.centred is not None
    centred, p = summary.centred, reread.equations.xy.shape[-2]

    def search() -> Array:
        again = reread if known else replace(reread, equations=equilibrate(summary, None))
        equations, (rows, how) = again.equations, again()
        w = (known or precondition(equations, again, tolerances)).matrix
        start = _start(centred.mean.high, equations, w, tolerances.noise)

        if backend.possibly_any(start.pending):
            equations = with_exact_columns(equations, rows)

        def step(old: _Search) -> _Search:
            if how.from_factor:
                # The last row of an uncentred factor is the mean, and stands for the ones.
                is_last = backend.arange(int(rows.rows))[:, None] == rows.rows - 1
                misfit = _misfit(rows.data, how.x, old.coef, backend.cast(is_last, w.dtype))
            else:
                misfit = rows.reduce(_misfit, add_all, how.x, old.coef, 1.0)
            return _step(old, misfit, equations, w)

        return backend.loop(step, start).found

    explicit = _has_constant_column(centred, p)
    return backend.when(~explicit, search, explicit)[..., None, None]


@compiled
def _has_constant_column(centred: Sums, p: int) -> Array:
    return anywhere(((centred.squares == 0) & (centred.mean.high != 0))[..., :p])


def combination_rounding(coef: Array, equations: Equations) -> Array:
    """What the rounding of the columns leaves of an exact combination, by the rule for rank."""
    return equations.threshold * norm(coef * equations.size.mT)


@compiled
def _start(mean: Array, equations: Equations, w: Array, noise: float) -> _Search:
    """The summary rules out most designs, but it cancels too much to confirm one."""
    backend, effects = backend_of(w), equations.x(mean * equations.multiplier) @ w
    coef, squares = w @ effects.mT, 1 - total(effects * effects)
    error = SAFETY * noise * (1 + equations.spread @ abs(coef)) ** 2
    possible = anywhere(
        (squares <= error + combination_rounding(coef, equations) ** 2) & (squares < 0.5)
    )
    return _Search(coef, backend.xp.zeros_like(possible), backend.full(possible.shape, 0), possible)


def _misfit(
    block: Block, how: Standardisation, coef: Array, ones: Array | float
) -> tuple[Array, Array]:
    """The residuals of the column of ones: their products with x, and their sum of squares."""
    residuals = ones - project(block, Projection(how, coef))
    weighted = times(residuals, block.weights)
    return back_project(block, how, weighted), column_sums(weighted * residuals)


@compiled
def _step(old: _Search, misfit: tuple[Array, Array], equations: Equations, w: Array) -> _Search:
    gradient, squares = (part / equations.weight for part in misfit)
    step = w.mT @ gradient
    found = anywhere(squares**0.5 <= combination_rounding(old.coef, equations))
    improving = anywhere(2 * total(step * step) > squares) & (old.steps < MAX_STEPS)
    return _Search(old.coef + w @ step, found, old.steps + 1, improving & ~found)
