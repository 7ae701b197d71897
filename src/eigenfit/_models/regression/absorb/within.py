"""Taking the factors' effects out of the columns, by iterative refinement.

Each sweep sums what is left of the columns by level, solves for the effects that explain those
sums, and subtracts them. So the verdict rests on the rows themselves, not on the solver's word.
"""

from typing import NamedTuple

import numpy as np

from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._engine.backend import Array, to_numpy
from eigenfit._engine.linalg.precision import precision_for, precision_of
from eigenfit._engine.primitives.blocks import add_all
from eigenfit._engine.primitives.labels import less_levels, level_sums
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .effects import EffectEquations

# A sweep that moves a column by this share of the contract has left it at its rounding.
SETTLED = 1 / 256
# A sweep gains about twelve digits. Where it gains under one, the design has no usable answer.
MAX_SWEEPS = 12


class Within(NamedTuple):
    columns: Array
    """[x, y] less the effects, in the widest float, and zero in each dropped row."""
    effects: np.ndarray
    """The levels of every factor, by the columns."""
    sizes: np.ndarray
    """The weighted norm of each column."""


def norms_of(sums: Sums) -> np.ndarray:
    """The weighted norm of each column, on the host."""
    mean = sums.mean.high + sums.mean.low
    return np.asarray(to_numpy(abs(sums.squares + sums.weight * mean * mean) ** 0.5)[0], float)


def norms(columns: Array, weights: Array | None) -> np.ndarray:
    return norms_of(_source(columns, weights).sums(gram=False))


def _source(columns: Array, weights: Array | None, codes: Array | None = None) -> Source:
    return Source.of(columns).with_data(weights=weights, codes=codes)


def residual_rounding(columns: Array) -> float:
    """The relative error of columns that `demean` has returned."""
    precision = precision_of(columns)
    return max(SETTLED * precision.coef_error, precision.gram_noise) / SAFETY


def demean(rows: Source, equations: EffectEquations, sizes: np.ndarray, null: np.ndarray) -> Within:
    """For rows labelled by their levels, whose columns have these norms.

    A column is left alone once its norm is under `null`.
    """
    backend, levels = rows.backend, sum(equations.graph.sizes)
    precision = precision_for(backend.xp, backend.widest_float)
    effects = np.zeros((levels, len(sizes)))
    weights, codes = rows.data.weights, rows.data.codes
    for sweep in range(MAX_SWEEPS):
        sums = to_numpy(rows.in_blocks_of(levels).reduce(level_sums, add_all, levels))
        step = equations.solve(np.asarray(sums, float), precision.gram_noise * sizes)
        table = backend.from_numpy(step, backend.widest_float)
        columns, squares = less_levels(rows.data, table, sweep > 0)
        effects += to_numpy(table)
        rows, sizes = _source(columns, weights, codes), norms(columns, weights)
        moved = np.where(sizes <= null, 0.0, np.sqrt(to_numpy(squares)[0]))
        if np.all(moved <= SAFETY * residual_rounding(columns) * sizes):
            break
    if not np.all(moved <= precision.coef_error / SAFETY * sizes):
        raise RuntimeError(
            "The absorbed effects did not converge: some levels are too weakly connected to the "
            "rest for this float type. Drop the rows of negligible weight that link them, or "
            "absorb fewer factors."
        )
    return Within(columns, effects, sizes)
