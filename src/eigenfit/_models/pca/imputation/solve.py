"""Filling gaps: Bayesian PCA, iterated with safeguarded Anderson acceleration."""

import math
from collections import deque

from eigenfit._core.eigen.solve import Question, principal_axes
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.factorisations import descending_eigh
from eigenfit._engine.linalg.matrices import largest, nonzero, ratio, total
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._engine.operators.plan import Costs
from eigenfit._engine.sources import Source

from .bayesian_pca import GappedTable, first_model, fit_loadings, infer_scores, predictions

# Earlier steps that each extrapolation combines.
MEMORY = 5


def fill_gaps(
    values: Array, k: int, scale: bool, tolerance: float, max_steps: int
) -> tuple[Array | None, float]:
    """A prediction of every cell of x, or `None` if it did not converge, and the last move.

    A move is the root mean square change of the gaps, in standard deviations of the observed
    values. Those are fixed, so filled values that run away cannot make a move look small.
    """
    table, mean, unit, weights = _standardise(values, k, scale)
    start = Source.of(table.values)
    question = Question(k, Costs.of_rows(start).plan(k, "auto"))
    axes = principal_axes(start, question, center=True, scale=False)
    model = first_model(table, axes.components, axes.variances)
    scores = infer_scores(table, model)
    move = math.inf
    rounding = precision_of(unit).gram_noise
    tolerance = max(tolerance, rounding)

    history: deque[tuple[Array, Array]] = deque(maxlen=MEMORY + 1)
    for _ in range(max_steps):
        old = scores
        plain = fit_loadings(table, model, scores)
        history.append((plain.loadings, plain.loadings - model.loadings))
        # Only a plain step can show convergence: an extrapolation may be short by chance.
        leaps = len(history) > 1 and move > tolerance
        if leaps:
            model = plain._replace(loadings=_extrapolate(*zip(*history, strict=True)))
            scores = infer_scores(table, model)
            if not float(scores.free_energy) <= float(old.free_energy):
                history.clear()
                leaps = False
        if not leaps:
            model = plain
            scores = infer_scores(table, plain)
        move = float(_distance(scores.fitted, old.fitted, weights))
        if move <= tolerance and not leaps:
            return mean + unit * predictions(table, model, scores), move
    return None, move


@compiled
def _standardise(values: Array, k: int, scale: bool) -> tuple[GappedTable, Array, Array, Array]:
    """The table for the model, its mean and unit, and each gap's weight in the size of a move."""
    backend = backend_of(values)
    xp = backend.xp
    eps = precision_of(values).eps
    gaps = xp.isnan(values)
    observed = widened(~gaps)
    counts = total(observed, -2)
    values = widened(values)

    def deviations(mean: Array) -> Array:
        return xp.where(gaps, 0.0, values - mean)

    # Starting from an observed value makes a constant column cancel exactly.
    mean = largest(xp.where(gaps, -xp.inf, values), -2)
    mean = mean + total(deviations(mean) / counts, -2)
    size = nonzero(largest(xp.abs(deviations(mean)), -2))
    spread = size * xp.sqrt(total((deviations(mean) / size) ** 2, -2) / counts)

    unit = nonzero(spread)
    if not scale:
        # A column far louder than the noise has a component to itself, and making it louder still
        # would only let its rounding drown the other columns.
        loudest = precision_of(spread).eps ** (-1 / 3)
        ordered = xp.sort(xp.where(spread > 0, spread, -1.0), axis=-1, descending=True)
        quiet = xp.min(xp.where(ordered[:, : k + 1] > 0, ordered[:, : k + 1], xp.inf))
        unit = xp.maximum(spread / loudest, xp.where(xp.isfinite(quiet), quiet, 1.0))
    least_noise = backend.full((), max(eps**2, precision_of(unit).gram_noise), backend.widest_float)
    table = GappedTable(deviations(mean) / unit, observed, least_noise)
    return table, mean, unit, (1 - observed) * ratio(unit, spread) / xp.sqrt(total(1 - observed))


@compiled
def _extrapolate(images: tuple[Array, ...], moves: tuple[Array, ...]) -> Array:
    """The mix of recent iterates whose moves cancel best (Anderson 1965)."""
    xp = namespace(images[0])
    points, steps = (xp.reshape(xp.stack(a), (len(images), -1)) for a in (images, moves))
    changes = steps[:-1, :] - steps[-1:, :]
    values, vectors = descending_eigh(changes @ changes.mT)
    # Directions that keep under half their digits would make the mix wild.
    values = xp.where(values > math.sqrt(precision_of(values).eps) * values[:1, :], values, 0.0)
    mix = vectors.mT @ ratio(vectors @ (changes @ steps[-1:, :].mT), values)
    return images[-1] - xp.reshape(mix.mT @ (points[:-1, :] - points[-1:, :]), images[-1].shape)


@compiled
def _distance(a: Array, b: Array, weights: Array) -> Array:
    xp = namespace(a)
    return xp.sqrt(xp.sum(((a - b) * weights) ** 2))
