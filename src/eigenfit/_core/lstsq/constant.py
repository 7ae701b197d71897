"""Whether some combination of the columns is constant, by regressing a column of ones on them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from eigenfit._core.refinement import Step, refined
from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.matrices import anywhere, norm, root, total
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.linalg.products import column_sums
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation, add_all, times
from eigenfit._engine.primitives.projection import back_project, project
from eigenfit._engine.primitives.sums import Sums

from .accuracy import SAFETY, Tolerances
from .equilibrate import Equations, Rereader, equilibrate, with_exact_columns
from .precondition import Preconditioner, from_cholesky, precondition


class Misfit(NamedTuple):
    """The residuals of the column of ones, per unit of weight."""

    gradient: Array
    """Their products with x."""
    mean_square: Array


class FittedOnes(NamedTuple):
    coef: Array
    """Where the next step starts."""
    misfit: Misfit
    """Before the last step."""
    found: Array


def fit_ones(
    misfit_of: Callable[[Array], Misfit],
    solve: Callable[[Array], Array],
    coef: Array,
    possible: Array,
    equations: Equations,
) -> FittedOnes:
    """Refine `coef` until only rounding is left, or what is left is orthogonal to the columns.

    `solve` multiplies by an inverse of XᵀX. Only problems where a constant is `possible` are tried.
    """
    xp = namespace(coef)

    def step(old: Step[FittedOnes]) -> Step[FittedOnes]:
        misfit = misfit_of(old.value.coef)
        return _corrected(old.value.coef, misfit, solve(misfit.gradient), equations)

    ones = xp.ones_like(equations.weight)
    start = FittedOnes(coef, Misfit(xp.zeros_like(coef), ones), xp.zeros_like(possible))
    return refined(step, Step(start, ones, possible)).value


@compiled
def _corrected(coef: Array, misfit: Misfit, step: Array, equations: Equations) -> Step[FittedOnes]:
    found = misfit.mean_square**0.5 <= _combination_rounding(coef, equations)
    moved = root(total(step * misfit.gradient))
    is_orthogonal = moved <= precision_of(moved).gram_noise * misfit.mean_square**0.5
    return Step(FittedOnes(coef + step, misfit, found), moved, ~(found | is_orthogonal))


def _combination_rounding(coef: Array, equations: Equations) -> Array:
    """What the rounding of the columns leaves of an exact combination, by the rule for rank."""
    return equations.threshold * norm(coef * equations.size.mT)


def spans_constant(reread: Rereader, known: Preconditioner | None, tolerances: Tolerances) -> Array:
    """A flag for each problem, (..., 1, 1). `known` is the preconditioner without any ridge."""
    summary = reread.summary
    centred = summary.about_mean
    assert centred is not None
    backend = backend_of(summary.n)

    def search() -> Array:
        again = reread if known else replace(reread, equations=equilibrate(summary, None))
        equations = again.equations
        rows, how = again()
        w = (known or precondition(equations, again, tolerances)).matrix
        coef, possible = _from_summary(centred.mean.high, equations, w, tolerances.noise)
        if backend.possibly_any(possible):
            equations = with_exact_columns(equations, rows)

        def misfit_of(coef: Array) -> Misfit:
            if how.from_factor:
                # The last row of an uncentred factor is the mean, and stands for the ones.
                is_last = backend.arange(int(rows.rows))[:, None] == rows.rows - 1
                sums = _block_misfit(rows.data, how.x, coef, backend.cast(is_last, w.dtype))
            else:
                sums = rows.reduce(_block_misfit, add_all, how.x, coef, 1.0)
            return Misfit(*(part / equations.weight for part in sums))

        return fit_ones(misfit_of, lambda g: w @ (w.mT @ g), coef, possible, equations).found

    explicit = _has_constant_column(centred, reread.equations.xy.shape[-2])
    return backend.when(~explicit, search, explicit[..., None, None])


def constant_in_summary(summary: Summary, tolerances: Tolerances) -> tuple[Array, Array]:
    """The same without the rows, and which problems would need those to be sure."""
    centred = summary.about_mean
    assert centred is not None
    equations = equilibrate(summary, None)
    preconditioner, doubtful = from_cholesky(equations, tolerances, False)
    mean = centred.mean.high
    possible = _from_summary(mean, equations, preconditioner.matrix, tolerances.noise)[1]
    explicit = _has_constant_column(centred, equations.xy.shape[-2])
    return explicit[..., None, None], ~explicit & (doubtful | anywhere(possible))


@compiled
def _has_constant_column(centred: Sums, p: int) -> Array:
    return anywhere(((centred.squares == 0) & (centred.mean.high != 0))[..., :p])


@compiled
def _from_summary(mean: Array, equations: Equations, w: Array, noise: float) -> tuple[Array, Array]:
    """The first coefficients, and whether they might make a constant.

    The summary rules out most designs, but it cancels too much to confirm one.
    """
    effects = equations.x(mean * equations.multiplier) @ w
    coef = w @ effects.mT
    left = 1 - total(effects * effects)
    error = SAFETY * noise * (1 + equations.spread @ abs(coef)) ** 2
    return coef, (left <= error + _combination_rounding(coef, equations) ** 2) & (left < 0.5)


def _block_misfit(block: Block, how: Standardisation, coef: Array, ones: Array | float) -> Misfit:
    residuals = ones - project(block, Projection(how, coef))
    weighted = times(residuals, block.weights)
    return Misfit(back_project(block, how, weighted), column_sums(weighted * residuals))
