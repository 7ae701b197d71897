"""Linear combinations of a fit's coefficients: their covariance, and Wald tests of them."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import Array, Native, namespace
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    count,
    diagonal,
    largest,
    nonzero,
    norm,
    ratio,
    total,
)
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._models.result import unwrapped

from . import inference
from .diagnostics import is_in_span, is_off_pivots, standard_errors
from .hypothesis import Hypothesis, independent_rows
from .sandwich.solve import Robust
from .sandwich.wald import decorrelated
from .solution import Regression
from .tested import Contrast


class Combinations(NamedTuple):
    """Each divided by its `unit`, which keeps their squares in range."""

    coordinates: Array
    """Whitened, (..., r, q + 1)."""
    unit: Array
    known: Array
    """Whether the fit gives it a standard error."""
    estimable: Array


def combinations_of(
    solution: Regression, matrix: Array, of_predictions: bool = False
) -> Combinations:
    """`matrix` has a column for each slope and last the intercept, in the widest float.

    Those `of_predictions` must not depend on which columns were omitted.
    """
    xp = namespace(matrix)
    fit = solution.fit
    model = solution.model.widened()
    mean = model.plane.x_mean
    ones = matrix[..., -1:]
    rows = (matrix[..., :-1] - ones * mean.high) - ones * mean.low
    ones = ones + xp.zeros_like(model.root_weight)
    size = model.spread if fit.span is None else nonzero(widened(fit.span.size))
    unit = nonzero(largest(abs(beside(rows / size, ones)), -1))
    rows = rows / unit
    coordinates = beside(rows / model.spread @ model.whitener, ones / unit)

    cast = partial(solution._backend.cast, dtype=fit.coef.dtype)
    estimable = known = xp.ones_like(unit > 0)
    if fit.span is not None:
        # Terms that have an estimate each are those of the model without its omitted columns.
        of_estimates = ~xp.any((matrix != 0) & ~fit.identified, axis=-1, keepdims=True)
        in_span = is_in_span(cast(rows), cast(coordinates), fit.span, solution.n)
        estimable = known = in_span if of_predictions else of_estimates | in_span
    if solution.robust is not None and solution.robust.pivotal is not None:
        known = known & is_off_pivots(cast(coordinates), solution.robust.pivotal)
    return Combinations(coordinates, unit, known, estimable)


def _errors_of(solution: Regression, combinations: Combinations) -> Array:
    """In the widest float, and NaN where they are not known."""
    coordinates, unit, known, _ = combinations
    robust, df = widened((solution.robust, inference.freedom(solution).residual))
    errors = standard_errors(coordinates, robust, df) * unit * inference.residual_rms(solution)
    return namespace(errors).where(known, errors, math.nan)


def with_terms_judged(solution: Regression, terms: np.ndarray, members: np.ndarray) -> Regression:
    """With these `terms` of these `members` identified only if they lie in the span of the rows.

    `terms` has a flag for each slope and last the intercept, and `members` has the batch's shape.
    """
    backend = solution._backend
    identified = solution.fit.identified
    doubted = backend.from_numpy(terms & members[..., None, None])
    unsure = solution.with_fit(identified=identified & ~doubted)
    estimable = combinations_of(unsure, backend.eye(len(terms), backend.widest_float)).estimable
    return solution.with_fit(identified=identified & estimable.mT)


def with_intercept_measured(solution: Regression) -> Regression:
    """For a fit whose rows were moved: whether its new intercept has an error, and which."""
    if solution.about.cov_type is None or not solution.about.intercept:
        return solution
    backend = solution._backend
    p = solution._n_predictors
    is_intercept = np.arange(p + 1) == p
    if solution.about.design is None:
        identified = solution.fit.identified | backend.from_numpy(is_intercept)
        solution = solution.with_fit(identified=identified)
        solution = with_terms_judged(solution, is_intercept, np.array(True))
    if (robust := solution.robust) is None:
        return solution

    error = backend.xp.full_like(robust.stderr[..., -1:, :], math.nan)
    decided = robust.decided[..., -1:, :]
    if robust.factor is not None:
        row = backend.from_numpy(is_intercept[None, :], backend.widest_float)
        intercept = combinations_of(solution, row)
        error = backend.cast(_errors_of(solution, intercept), error.dtype)
        decided = ~intercept.known
    robust = robust._replace(
        stderr=above(robust.stderr[..., :-1, :], error),
        decided=above(robust.decided[..., :-1, :], decided),
    )
    return replace(solution, robust=robust)


def standard_scores(
    solution: Regression, coordinates: Array, estimates: Array, robust: Robust | None
) -> Array:
    """The estimates as uncorrelated ones of unit variance, (..., r, m): see `decorrelated`.

    They are in units of the residuals' root mean square. Unless `robust`, so is the answer, whose
    squares are then shares of the residual sum of squares.
    """
    noise = precision_of(solution.fit.coef).gram_noise * norm(coordinates, -1).mT
    if robust is None:
        return decorrelated(estimates, coordinates.mT, None, 0 * noise)
    factor, shared = widened((robust.factor, robust.shared))
    assert factor is not None
    columns = coordinates.mT[..., None, :, :]
    noise = noise[..., None, :, :] * norm(factor)
    images = factor @ columns, None if shared is None else shared @ columns
    return decorrelated(estimates.mT[..., None], *images, noise)[..., 0].mT


def f_statistic(solution: Regression, coordinates: Array, estimates: Array, tested: int) -> Array:
    """For the last `tested` of some independent combinations, allowing for the others."""
    xp = namespace(estimates)
    robust = solution.robust
    df, rms = widened((inference.freedom(solution), inference.residual_rms(solution)))
    order = coordinates.shape[-2]
    scores = standard_scores(solution, coordinates, estimates / nonzero(rms), robust)
    f = total(scores[..., order - tested :, :] ** 2, -2) / tested
    f = f * df.residual if robust is None else f
    f = f * xp.where(rms == 0, xp.inf, xp.ones_like(rms))
    # The scores of G clusters span G - 1 directions at most.
    clusters = xp.inf if robust is None or robust.n_clusters is None else robust.n_clusters
    return xp.where((df.test > 0) & (clusters > order), f, xp.nan)


def _estimates(solution: Regression, matrix: Array) -> Array:
    """From the intercept or from the means, whichever cancels less."""
    coef, x_mean, y_mean = widened(solution._plane)
    terms = widened(solution.terms)
    ones = matrix[..., -1:]
    rows = (matrix[..., :-1] - ones * x_mean.high) - ones * x_mean.low
    from_means = rows @ coef + ones * y_mean.low + ones * y_mean.high
    is_better = abs(rows) @ abs(coef) + abs(ones * y_mean.high) < abs(matrix) @ abs(terms)
    return namespace(matrix).where(is_better, from_means, matrix @ terms)


def _test_df(solution: Regression) -> Native:
    """A whole number, unless the fit is moderated."""
    if solution.prior is not None:
        return unwrapped(inference.freedom(solution).test[..., 0, 0])
    if solution.robust is None or solution.robust.n_clusters is None:
        return solution.df_resid
    backend = solution._backend
    df = solution.robust.n_clusters[..., 0, 0] - 1
    if solution.about.cov_type == "hac":
        df = backend.xp.minimum(df, backend.cast(solution.df_resid, df.dtype))
    return unwrapped(df)


def test_contrast(
    solution: Regression, hypothesis: Hypothesis, of_predictions: bool = False
) -> Contrast:
    inference.require_covariance(solution)
    backend = solution._backend
    xp = backend.xp
    matrix = backend.from_numpy(hypothesis.matrix, backend.widest_float)
    values = backend.from_numpy(hypothesis.values[:, None], backend.widest_float)
    combinations = combinations_of(solution, matrix, of_predictions)
    estimates = _estimates(solution, matrix) - values

    # A single term has its standard error already, and to more digits if the noise is very unequal.
    of_terms = inference.stderr(solution)
    own = xp.take(of_terms, xp.argmax(abs(matrix), axis=-1), axis=of_terms.ndim - 2)
    own = own * largest(abs(matrix), -1)
    is_own = (count(matrix != 0, -1) == 1) & combinations.estimable
    stderr = xp.where(is_own, own, _errors_of(solution, combinations))

    chosen = backend.from_numpy(independent_rows(hypothesis), backend.arange(0).dtype)
    tested = chosen.shape[0]
    if tested == 1:
        f = xp.take(estimates / stderr, chosen, axis=estimates.ndim - 2) ** 2
    else:
        parts = (combinations.coordinates, estimates / combinations.unit)
        coordinates, scaled = (xp.take(part, chosen, axis=part.ndim - 2) for part in parts)
        f = f_statistic(solution, coordinates, scaled, tested)
        f = xp.where(count(~combinations.known) > 0, xp.nan, f)
    p = inference.tail("fdtrc", xp.full_like(f, tested), inference.freedom(solution).test, f)

    def shown(array: Array) -> Native:
        return solution._squeezed(backend.cast(array, solution.fit.coef.dtype))

    return Contrast(
        estimate=shown(xp.where(combinations.estimable, estimates, xp.nan)),
        stderr=shown(stderr),
        fvalue=shown(f[..., 0, :]),
        pvalue=solution._squeezed(p[..., 0, :]),
        df_resid=_test_df(solution),
        df_tested=tested,
        names=hypothesis.names,
        _is_grouped=solution.about.grouping is not None,
        ok=solution.ok,
        labels=replace(solution.labels, members=solution._member_labels),
    )


def covariance_matrix(solution: Regression) -> Array:
    """(..., m, p, p). Its diagonal is the square of `stderr` exactly."""
    inference.require_covariance(solution)
    backend = solution._backend
    xp = backend.xp
    robust = solution.robust
    stderr = inference.stderr(solution)[..., :-1, :].mT[..., None]
    whitener = widened(solution.fit.whitener)[..., None, :, :]

    def products(factor: Array | None) -> Array:
        images = whitener if factor is None else whitener @ widened(factor[..., :-1]).mT
        return images @ images.mT

    matrix = products(None if robust is None else robust.factor)
    if robust is not None and robust.shared is not None:
        matrix = matrix - products(robust.shared)
    sizes = abs(diagonal(matrix)) ** 0.5
    is_diagonal = backend.eye(matrix.shape[-1], matrix.dtype) > 0
    correlations = xp.where(is_diagonal, 1.0, ratio(matrix, sizes * sizes.mT))
    correlations = backend.cast((correlations + correlations.mT) / 2, stderr.dtype)
    return correlations * (stderr * stderr.mT)
