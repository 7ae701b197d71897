"""Whether some combination of the columns is constant, by regressing a column of ones on them."""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .blocks import Block, View, weighted
from .matrices import anywhere, norm, total
from .normal_equations import Equations
from .products import column_sums, cross
from .refinement import MAX_STEPS, SAFETY
from .scaling import Summary
from .whitening import Whitening


class Search(NamedTuple):
    coef: Array
    found: Array
    steps: Array
    pending: Array


@compiled
def has_constant_column(summary: Summary) -> Array:
    assert summary.centred is not None
    x = summary.centred.x
    return anywhere((x.squares == 0) & (x.mean.high != 0))


def _rounding(coef: Array, equations: Equations) -> Array:
    """What the rounding of the columns leaves of an exact combination, by the rule for rank."""
    return equations.design.threshold * norm(coef * equations.design.size.mT)


@compiled
def start_search(
    summary: Summary, equations: Equations, whitening: Whitening, noise: float
) -> Search:
    """The first pass's sums rule out most designs, but they cancel too much to confirm one."""
    assert summary.centred is not None
    backend = backend_of(equations.xy)
    effects = (
        summary.centred.x.mean.high * (equations.units.x / summary.units.x)
    ) @ whitening.matrix
    coef, left = whitening.matrix @ effects.mT, 1 - total(effects * effects)
    blur = SAFETY * noise * (1 + equations.design.spread @ backend.xp.abs(coef)) ** 2
    possible = anywhere((left <= blur + _rounding(coef, equations) ** 2) & (left < 0.5))
    return Search(coef, backend.xp.zeros_like(possible), backend.full(possible.shape, 0), possible)


def block_misfit(block: Block, view: View, coef: Array) -> tuple[Array, Array]:
    """The residuals of the column of ones: their products with x, and their sum of squares."""
    residuals = 1 - block.x @ (coef * view.units.mT)
    pull = weighted(residuals, block.weights)
    return cross(block.x, pull) * view.units.mT, column_sums(pull * residuals)


@compiled
def continue_search(
    search: Search, misfit: tuple[Array, Array], equations: Equations, whitening: Whitening
) -> Search:
    gradient, squares = (part / equations.weight for part in misfit)
    step = whitening.matrix.mT @ gradient
    found = anywhere(namespace(step).sqrt(squares) <= _rounding(search.coef, equations))
    improving = anywhere(2 * total(step * step) > squares) & (search.steps < MAX_STEPS)
    return Search(
        search.coef + whitening.matrix @ step, found, search.steps + 1, improving & ~found
    )
