"""Variational Bayesian PCA of a matrix with gaps (Bishop 1999; Ilin and Raiko 2010).

The model is x[i, j] = z[i] · w[j] + mean[j] + noise, with scores z ~ N(0, I) and loadings
w ~ N(0, prior). This is probabilistic PCA, but the loadings keep their uncertainty too, so a
component that the data cannot support shrinks to nothing instead of fitting noise. Each update is
exact given the others, so none raises the free energy.

The mean is held as one more loading, on a score that is always one.
"""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.factorisations import invert_factor
from eigenfit._engine.linalg.matrices import (
    above,
    at_least,
    at_most,
    beside,
    diagonal,
    ratio,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import precision_of


class GappedTable(NamedTuple):
    values: Array
    """Zero in the gaps."""
    observed: Array
    """One, or zero in the gaps."""
    least_noise: Array
    """The variance of the values' rounding, below which the noise is not followed."""


class Posterior(NamedTuple):
    loadings: Array
    """(p, k + 1)."""
    covariances: Array
    """Of each variable's loadings, (p, k + 1, k + 1)."""
    log_determinant: Array
    """Summed over those covariances."""
    noise: Array


class RowPosterior(NamedTuple):
    means: Array
    covariances: Array
    seen: Array
    """For each variable: the products of the scores, summed over the rows that have it."""
    fitted: Array
    noise: Array
    """The expected squared residual of an observed cell."""
    free_energy: Array
    """Twice the negative lower bound on the log evidence, per observed cell."""


def _outer(rows: Array) -> Array:
    return rows[:, :, None] * rows[:, None, :]


def _masked_sums(mask: Array, matrices: Array) -> Array:
    """For each row of `mask`, the sum of the matrices that it selects."""
    xp = namespace(mask)
    count, *shape = matrices.shape
    return xp.reshape(mask @ xp.reshape(matrices, (count, -1)), (-1, *shape))


def _with_constant(scores: Array) -> Array:
    return beside(scores, namespace(scores).ones_like(scores[:, :1]))


def _bordered(matrices: Array) -> Array:
    """With a last row and column of zeros, for the constant score."""
    return with_zero_rows(beside(matrices, 0 * matrices[..., :1]), matrices.shape[-1] + 1)


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """The inverses of positive definite matrices, and their summed log determinant."""
    backend = backend_of(matrices)
    # Without noise, a row with few values gives a matrix that its own rounding makes singular.
    lift = precision_of(matrices).gram_noise * backend.eye(matrices.shape[-1], matrices.dtype)
    lower = backend.cholesky(matrices * (1 + lift))
    root = invert_factor(lower.mT)
    return root @ root.mT, -2 * backend.xp.sum(backend.xp.log(diagonal(lower)))


def _prior(model: Posterior) -> Array:
    """The best covariance for the prior: the mean second moment of the loadings."""
    xp = namespace(model.noise)
    loadings = model.loadings[:, :-1]
    return loadings.mT @ loadings / loadings.shape[0] + xp.mean(model.covariances, axis=0)[:-1, :-1]


@compiled
def first_model(table: GappedTable, components: Array, variances: Array) -> Posterior:
    """From the principal components of the table with its means in the gaps."""
    backend = backend_of(components)
    n, p = table.values.shape
    xp = backend.xp
    order = components.shape[0] + 1
    residuals = (table.values - table.values @ components.mT @ components) * table.observed
    noise = xp.maximum(xp.sum(residuals**2) / xp.sum(table.observed), table.least_noise)
    loadings = (components * xp.sqrt(variances)).mT
    return Posterior(
        beside(loadings, 0 * loadings[:, :1]),
        xp.broadcast_to(backend.eye(order, noise.dtype) * noise / n, (p, order, order)),
        p * order * xp.log(noise / n),
        noise,
    )


@compiled
def infer_scores(table: GappedTable, model: Posterior) -> RowPosterior:
    """Each row's scores given its observed cells: a k × k solve for each row."""
    backend = backend_of(table.values)
    xp = backend.xp
    p, order = model.loadings.shape
    second = (_outer(model.loadings) + model.covariances) / model.noise
    moments = _masked_sums(table.observed, second[:, :-1, :-1])
    covariances, log_determinant = _inverse(moments + backend.eye(order - 1, moments.dtype))
    evidence = table.values @ (model.loadings / model.noise) - table.observed @ second[:, -1, :]
    means = (covariances @ evidence[:, :-1, None])[..., 0]

    scores = _with_constant(means)
    cells = xp.sum(table.observed)
    fitted = scores @ model.loadings.mT
    seen = _masked_sums(table.observed.mT, _outer(scores))
    squares = xp.sum((table.values - fitted * table.observed) ** 2)
    squares = squares + xp.sum(seen * model.covariances)
    energy = squares / model.noise + cells * xp.log(model.noise) + xp.sum(means * means)
    energy = energy - log_determinant - model.log_determinant - p * _inverse(_prior(model))[1]
    noise = (squares + model.noise * xp.sum(xp.vecdot(moments, covariances))) / cells
    noise = xp.maximum(noise, table.least_noise)
    return RowPosterior(means, covariances, seen, fitted, noise, energy / cells)


@compiled
def fit_loadings(table: GappedTable, model: Posterior, scores: RowPosterior) -> Posterior:
    """Each variable's loadings given the scores: a regression for each column."""
    backend = backend_of(table.values)
    xp = backend.xp
    n, order = (table.values.shape[0], model.loadings.shape[1])
    # Scores and loadings can trade any linear map. Taking the best one, which whitens the scores,
    # saves the hundreds of steps that the updates would spend on it (Luttinen and Ilin 2010).
    means = scores.means - (centre := xp.mean(scores.means, axis=0, keepdims=True))
    lower = backend.cholesky(means.mT @ means / n + xp.mean(scores.covariances, axis=0))
    whitener = invert_factor(lower.mT)
    design = _with_constant(means @ whitener)
    doubt = whitener.mT @ _masked_sums(table.observed.mT, scores.covariances) @ whitener
    to_design = above(_bordered(whitener)[:-1, :], _with_constant(-centre @ whitener))
    second = to_design.mT @ scores.seen @ to_design + _bordered(doubt)
    penalty = _bordered(scores.noise * _inverse(lower.mT @ _prior(model) @ lower)[0])

    inverses, log_determinant = _inverse(second + penalty)
    return Posterior(
        (inverses @ (table.values.mT @ design)[..., None])[..., 0],
        inverses * scores.noise,
        log_determinant + inverses.shape[0] * order * xp.log(scores.noise),
        scores.noise,
    )


@compiled
def predictions(table: GappedTable, model: Posterior, scores: RowPosterior) -> Array:
    """The fitted cells, shrunk for each variable as far as its own held-out cells call for.

    The model gives every variable the same noise, so it trusts the noisier ones too much. Each
    observed cell is predicted from the rest of its row, and the slope of the cells on those
    predictions, kept between zero and one, is the shrinkage. Zero leaves the column's mean.
    """
    xp = namespace(table.values)
    n, p = table.values.shape
    products = xp.reshape(_outer(model.loadings[:, :-1]), (p, -1))
    leverage = xp.reshape(scores.covariances, (n, -1)) @ products.mT / model.noise
    free = at_least(1 - leverage, precision_of(leverage).gram_noise)
    held_out = (table.values - (table.values - scores.fitted) / free) * table.observed
    # The loadings have seen each cell, which flatters the fit by their degrees of freedom.
    df = xp.sum(scores.seen * model.covariances, axis=(-2, -1)) / model.noise
    error = total((table.values - held_out) ** 2, -2) / total(table.observed, -2)
    slope = ratio(total(held_out * table.values, -2) - df * error, total(held_out * held_out, -2))
    return scores.fitted * at_most(at_least(slope, 0.0), 1.0)
