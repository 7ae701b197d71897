"""Taking the factors' effects out of the columns, by iterative refinement.

Each sweep sums what is left of the columns by level, solves for the effects that explain those
sums, and subtracts them. So the verdict rests on the rows themselves, not on the solver's word.
"""

from typing import Any, NamedTuple

import numpy as np

from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._core.refinement import Step, refined
from eigenfit._engine.backend import Array, to_numpy
from eigenfit._engine.linalg.precision import precision_for, precision_of
from eigenfit._engine.primitives.blocks import add_all
from eigenfit._engine.primitives.labels import less_levels, level_sums
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .effects import EffectEquations

# A sweep that moves a column by this share of the contract has left it at its rounding.
SETTLED = 1 / 256


class Within(NamedTuple):
    columns: Any
    """[x, y] less the effects, in the widest float, and zero in each dropped row.

    It is `None` before the first sweep.
    """
    effects: np.ndarray
    """The levels of every factor, by the columns."""
    sizes: np.ndarray
    """The weighted norm of each column."""


def norms_of(sums: Sums) -> np.ndarray:
    """The weighted norm of each column, on the host."""
    mean = sums.mean.high + sums.mean.low
    return np.asarray(to_numpy(abs(sums.squares + sums.weight * mean * mean) ** 0.5)[0], float)


def norms(rows: Source) -> np.ndarray:
    return norms_of(rows.relayed(rows.columns).sums(gram=False))


def residual_rounding(columns: Array) -> float:
    """The relative error of columns that `demean` has returned."""
    precision = precision_of(columns)
    return max(SETTLED * precision.coef_error, precision.gram_noise) / SAFETY


def demean(rows: Source, equations: EffectEquations, sizes: np.ndarray, null: np.ndarray) -> Within:
    """For rows labelled by their levels, whose columns have these norms.

    A column is left alone once its norm is under `null`.
    """
    backend = rows.backend
    levels = sum(equations.graph.sizes)
    precision = precision_for(backend.xp, backend.widest_float)

    def sweep(old: Step[Within]) -> Step[Within]:
        is_copy = old.value.columns is not None
        left = rows.with_data(x=old.value.columns, y=None) if is_copy else rows
        sums = to_numpy(left.in_blocks_of(levels).reduce(level_sums, add_all, levels))
        step = equations.solve(np.asarray(sums, float), precision.gram_noise * old.value.sizes)
        as_taken = step.astype(backend.numpy_type(backend.widest_float), copy=False)
        table = backend.from_numpy(as_taken)
        columns, squares = less_levels(left.data, table, is_copy)
        sizes = norms(rows.with_data(x=columns, y=None))
        moved: Any = np.where(sizes <= null, 0.0, np.sqrt(to_numpy(squares)))
        new = Within(columns, old.value.effects + as_taken, sizes)
        is_settled: Any = moved <= SAFETY * residual_rounding(columns) * sizes
        return Step(new, moved, ~is_settled)

    whole: Any = sizes[None, :]
    start = Within(None, np.zeros((levels, len(sizes))), sizes)
    within, moved, _ = refined(sweep, Step(start, whole, whole >= 0))
    if not np.all(moved <= precision.coef_error / SAFETY * within.sizes):
        raise RuntimeError(
            "The absorbed effects did not converge: some levels are too weakly connected to the "
            "rest for this float type. Drop the rows of negligible weight that link them, or "
            "absorb fewer factors."
        )
    return within
