"""`impute`: regularised iterative PCA (Josse and Husson)."""

from dataclasses import replace
from typing import Any, Literal

import array_api_compat
import numpy as np

from .._backend import Array, compiled, namespace, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY
from .._input.frames import as_frame, as_names, listing, refill_frame
from .._input.options import check_count, check_flag, check_share
from .._kernels.axes import Axes
from .._kernels.blocks import Block, prepare
from .._kernels.matrices import at_least, ratio, total
from .._kernels.precision import precision_of
from .._solvers.fixed_point import fixed_point
from .._solvers.principal_axes import principal_axes
from .._solvers.summary import UnusableDataError
from .._sources import Source
from .folds import whole_matrix

# Rounding errors in one fitted cell.
ROUNDINGS = 8


def impute(
    x: Any,
    k: int,
    *,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    backend: str | None = None,
) -> Any:
    """`x` with its gaps (NaN, nulls or masked entries) filled from a rank-`k` fit to the rest.

    Each component is shrunk by the share of its variance that noise would explain, so sparse rows
    are pulled towards the mean instead of being overfitted. Observed cells are untouched, and a
    frame comes back as a frame with the same labels.

    Parameters
    ----------
    tolerance : float
        Stop when an iteration moves the filled cells by less than this, in root mean square,
        relative to the spread of the data.
    max_iterations : int
        Not converging within this many is an error.

    The other parameters are those of `pca`.
    """
    tolerance, scale = check_share("tolerance", tolerance), check_flag("scale", scale)
    max_iterations = check_count("max_iterations", max_iterations, 1, np.inf)
    problem = whole_matrix(open_problem(x, variables=variables, backend=backend), "impute")
    source = problem.source
    xp, n, p = source.backend.xp, int(source.rows), source.columns
    with source.backend.scope():
        values = prepare(source.data, source.reading).x
        gaps = to_numpy(xp.isnan(values))
        filled = xp.where(xp.isnan(values), 0.0, values)
    # With zeros in the gaps, an error can only be about the values that were given.
    source = replace(source, data=Block(filled))
    with replace(problem, source=source).solving(3, FILL_REMEDY):
        why = f"x has {n} samples of {p} variables, and a fit of full rank says nothing about gaps"
        k = check_count("k", k, 1, min(n - 1, p) - 1, why)
        _check_observed(gaps, problem)
        if source.backend.surely(xp.isinf(filled)):
            raise UnusableDataError
        if gaps.any():
            filled = _fill(source, gaps, k, scale, tolerance, max_iterations)
    filled = filled.mT if problem.by_rows else filled
    frame = None if array_api_compat.is_array_api_obj(x) else as_frame(x, "x")
    return filled if frame is None else refill_frame(frame, to_numpy(filled))


def _check_observed(gaps: np.ndarray, problem: Problem) -> None:
    sample, variable = ("column", "row") if problem.by_rows else ("row", "column")
    samples = None if problem.index is None else as_names(problem.index)
    for axis, word, names in ((0, variable, problem.labels.variables), (1, sample, samples)):
        if len(empty := np.flatnonzero(gaps.all(axis=axis))):
            which = listing([int(i) if names is None else names[i] for i in empty])
            raise ValueError(
                f"x has no observed value in {len(empty)} {word}{'s' * (len(empty) > 1)} "
                f"({which}), so there is nothing to fill them from. Drop them first."
            )


@compiled
def _with_cells(values: Array, gaps: Array, places: Array, cells: Array) -> Array:
    """`values` with `cells` in its gaps; `places` is the number of the cell for each gap."""
    xp = namespace(values)
    return xp.where(gaps, xp.reshape(xp.take(cells, places), values.shape), values)


@compiled
def _fitted_cells(filled: Array, axes: Axes, cells: Array) -> Array:
    """The shrunken rank-k fit, at the flat positions `cells`."""
    xp, (n, p), k = namespace(filled), filled.shape, axes.variances.shape[0]
    assert axes.mean is not None
    # The noise variance per cell, from the residual sum of squares and its degrees of freedom...
    noise = at_least(axes.total_variance - total(axes.variances), 0.0) * (n - 1)
    noise = noise / ((n - 1 - k) * (p - k))
    # ...and what it adds to each eigenvalue.
    shrinkage = at_least(
        ratio(axes.variances - noise * max(n - 1, p) / (n - 1), axes.variances), 0.0
    )
    scores = (filled - axes.mean.high) @ (axes.components / axes.scale).mT
    fitted = scores @ (shrinkage * axes.components * axes.scale) + axes.mean.high
    return xp.take(xp.reshape(fitted, (-1,)), cells)


@compiled
def _scaled_move(
    cells: Array, image: Array, axes: Axes, positions: Array, tolerance: float
) -> Array:
    """The move relative to the data's spread; one within a cell's own rounding is no move."""
    xp, p = namespace(cells), axes.scale.shape[1]
    unit = xp.sqrt(axes.total_variance[0, :] / p) * xp.take(axes.scale[0, :], positions % p)
    rounding = ROUNDINGS * precision_of(image).eps * (unit + xp.abs(image))
    return ratio(image - cells, unit + rounding / tolerance)


def _fill(
    source: Source, gaps: np.ndarray, k: int, scale: bool, tolerance: float, max_iterations: int
) -> Array:
    """Fill the gaps of a source that holds zeros in them."""
    backend, values = source.backend, source.data.x
    xp, is_gap = backend.xp, backend.from_numpy(gaps)
    positions = backend.from_numpy(np.flatnonzero(gaps))
    places = backend.from_numpy(np.maximum(np.cumsum(gaps) - 1, 0))

    def refit(cells: Array) -> tuple[Array, Array]:
        filled = _with_cells(values, is_gap, places, cells)
        completed = replace(source, data=Block(filled))
        axes = principal_axes(completed, k, center=True, scale=scale, solver="auto")
        image = _fitted_cells(filled, axes, positions)
        return image, _scaled_move(cells, image, axes, positions, tolerance)

    means = xp.sum(values / total(backend.cast(~is_gap, values.dtype), -2), axis=0)
    start = xp.take(means, positions % source.columns)
    cells, move = fixed_point(refit, start, tolerance, max_iterations)
    if not move <= tolerance:
        raise RuntimeError(
            f"impute did not converge in {max_iterations} iterations: the last moved the gaps by "
            f"{move:.2g} of the data's spread, against a tolerance of {tolerance:g}. Lower k, drop "
            "the rows and columns that are mostly gaps, or raise max_iterations."
        )
    return _with_cells(values, is_gap, places, cells)
