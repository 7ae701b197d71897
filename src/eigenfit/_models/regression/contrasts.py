"""Linear combinations of a fit's coefficients: their covariance, and Wald tests of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from eigenfit._engine.backend import Array, Native, backend_of, namespace, tree_map
from eigenfit._engine.linalg.entries import count, largest, nonzero, norm, ratio, total
from eigenfit._engine.linalg.matrices import above, beside, diagonal
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._models.report import MAX_ROWS, Report
from eigenfit._models.result import Result, static, unwrapped

from .diagnostics import is_known, standard_errors
from .fields import LeastSquares
from .hypothesis import independent_rows, read_hypothesis
from .inference import tail
from .moderation import adjusted_in_family
from .sandwich.wald import decorrelated

F = TypeVar("F", bound=LeastSquares)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contrast(Result):
    """A test of r linear combinations. With m responses, each array has a last axis for them.

    A combination that the data cannot estimate is NaN, and so is the joint test.
    """

    estimate: Native
    """(..., r): each combination, less the value that it is tested against."""
    stderr: Native
    """Of each `estimate`."""
    fvalue: Native
    """Of the joint test."""
    pvalue: Native
    """Of the joint test."""
    df_resid: Native
    df_tested: int = static()
    """The combinations that are independent."""
    names: tuple[str, ...] = static()
    is_grouped: bool = static(False)
    """Whether its batch is the groups of `by`."""

    @property
    def df(self) -> tuple[int, Native]:
        """Of the F distribution."""
        return self.df_tested, self.df_resid

    @property
    def adjusted_pvalue(self) -> Native:
        """The false discovery rate at each p-value, among all the responses or else groups."""
        has_responses = self.pvalue.ndim > self.ok.ndim
        pvalues = self.pvalue if has_responses else self.pvalue[..., None]
        rates = adjusted_in_family(pvalues, self.is_grouped)
        return rates if has_responses else rates[..., 0]

    def _cast(self, bits: int) -> Self:
        """P-values stay in the widest float."""
        others = Result._cast(replace(self, pvalue=None), bits)
        return replace(others, pvalue=self.pvalue)

    def summary(self) -> Report:
        """The estimates and the test, as text that a notebook shows as HTML."""
        test = self._single("summary()")
        responses = test.labels.responses or [f"y{i}" for i in range(np.size(test.fvalue))]
        prefixes = [f"{name}: " for name in responses] if np.ndim(test.fvalue) else [""]
        numbers = map(np.ravel, np.broadcast_arrays(test.df_resid, test.fvalue, test.pvalue))
        notes = [
            f"{prefix}F({test.df_tested}, {df:.10g}) = {f:.6g}, p = {p:.3g}"
            for prefix, df, f, p in zip(prefixes, *numbers, strict=True)
        ]
        names = [prefix + name for prefix in prefixes for name in test.names]
        columns = [names, test.estimate.T.ravel(), test.stderr.T.ravel()]
        notes = notes[:MAX_ROWS]
        if np.isnan(test.fvalue).any():
            notes.append("NaN: the data cannot estimate a combination, or its standard error")
        return Report.of("Wald test", notes, ["hypothesis", "estimate", "stderr"], columns)

    def _repr(self) -> str:
        is_plain = not self.ok.ndim and self._backend.is_concrete(self.ok)
        return self.summary() if is_plain else self._described(f"df={self.df_tested}", str)


class Combinations(NamedTuple):
    """Each divided by its `unit`, which keeps their squares in range."""

    coordinates: Array
    """Whitened, (..., r, q + 1)."""
    unit: Array
    known: Array
    """Whether the fit gives it a standard error."""
    estimable: Array


def combinations_of(fit: LeastSquares, matrix: Array) -> Combinations:
    """`matrix` has a column for each slope and last the intercept, in the widest float."""
    model, errors = fit._model.widened(), fit._errors
    xp, mean, ones = namespace(matrix), model.plane.x_mean, matrix[..., -1:]
    rows = (matrix[..., :-1] - ones * mean.high) - ones * mean.low
    ones = ones + xp.zeros_like(model.root_weight)
    size = model.spread if errors.span is None else nonzero(widened(errors.span.size))
    unit = nonzero(largest(abs(beside(rows / size, ones)), -1))
    rows, ones = rows / unit, ones / unit
    coordinates = beside(rows / model.spread @ model.whitener, ones)
    given = tree_map(lambda array: fit._backend.cast(array, fit.coef.dtype), (rows, coordinates))
    # Terms that have an estimate each are those of the model without its omitted columns.
    of_estimates = ~xp.any((matrix != 0) & ~fit.identified[..., None, :], axis=-1, keepdims=True)
    estimable = of_estimates | is_known(*given, errors._replace(pivotal=None))
    known = estimable & is_known(*given, errors._replace(span=None))
    return Combinations(coordinates, unit, known, estimable)


def with_terms_judged(fit: F, terms: np.ndarray, members: np.ndarray) -> F:
    """The fit, with these `terms` of these `members` identified only if they lie in its span.

    `terms` has a flag for each slope and last the intercept, and `members` has the batch's shape.
    """
    backend = fit._backend
    doubted = backend.from_numpy(terms & members[..., None])
    unit = backend.eye(len(terms), backend.widest_float)
    unsure = replace(fit, identified=fit.identified & ~doubted)
    return replace(fit, identified=combinations_of(unsure, unit).estimable[..., 0] & fit.identified)


def with_intercept_measured(fit: F) -> F:
    """For a fit whose rows were moved: whether its new intercept has an error, and which."""
    backend, xp, p = fit._backend, fit._backend.xp, fit.x_mean.shape[-1]
    if fit.cov_type is None or not fit.has_intercept:
        return fit
    is_intercept = np.arange(p + 1) == p
    if fit.design is None:
        fit = replace(fit, identified=fit.identified | backend.from_numpy(is_intercept))
        fit = with_terms_judged(fit, is_intercept, np.array(True))
    if fit.robust_stderr is None or fit.decided is None:
        return fit
    error = xp.full_like(fit.robust_stderr[..., -1:, :], xp.nan)
    decided = fit.decided[..., -1:]
    if fit.score_factor is not None:
        row = backend.from_numpy(is_intercept[None, :], backend.widest_float)
        coordinates, unit, known, _ = combinations_of(fit, row)
        error = standard_errors(coordinates, widened(fit._errors)) * unit * fit._model.residual_rms
        error = backend.cast(xp.where(known, error, xp.nan), fit.coef.dtype)
        decided = ~known[..., 0]
    return replace(
        fit,
        robust_stderr=above(fit.robust_stderr[..., :-1, :], error),
        decided=beside(fit.decided[..., :-1], decided),
    )


def standard_scores(fit: LeastSquares, coordinates: Array, estimates: Array, robust: bool) -> Array:
    """The estimates as uncorrelated ones of unit variance, (..., r, m): see `decorrelated`.

    They are in units of the residuals' root mean square. Unless `robust`, so is the answer, whose
    squares are then shares of the residual sum of squares.
    """
    columns, noise = coordinates.mT, precision_of(fit.coef).gram_noise * norm(coordinates, -1).mT
    if not robust:
        return decorrelated(estimates, columns, None, 0 * noise)
    factor, shared = widened((fit.score_factor, fit.shared_factor))
    assert factor is not None
    columns, noise = columns[..., None, :, :], noise[..., None, :, :] * norm(factor)
    images = factor @ columns, None if shared is None else shared @ columns
    return decorrelated(estimates.mT[..., None], *images, noise)[..., 0].mT


def f_statistic(fit: LeastSquares, coordinates: Array, estimates: Array, tested: int) -> Array:
    """For the last `tested` of some independent combinations, allowing for the others."""
    xp, df = namespace(estimates), widened(fit._inference.df[1:])
    residual, test, order = df[0], df[-1], coordinates.shape[-2]
    is_robust, rms = fit.score_factor is not None, widened(fit._inference.model.residual_rms)
    scores = standard_scores(fit, coordinates, estimates / nonzero(rms), is_robust)
    f = total(scores[..., order - tested :, :] ** 2, -2) / tested * (1 if is_robust else residual)
    f = f * xp.where(rms == 0, xp.inf, xp.ones_like(rms))
    # The scores of G clusters span G - 1 directions at most.
    clusters = xp.inf if fit.n_clusters is None else fit.n_clusters[..., None, None]
    return xp.where((test > 0) & (clusters > order), f, xp.nan)


def _estimates(fit: LeastSquares, matrix: Array) -> Array:
    """From the intercept or from the means, whichever cancels less."""
    xp, (coef, x_mean, y_mean) = namespace(matrix), fit._model.widened().plane
    terms, ones = widened(fit._terms), matrix[..., -1:]
    rows = (matrix[..., :-1] - ones * x_mean.high) - ones * x_mean.low
    from_means = rows @ coef + ones * y_mean.low + ones * y_mean.high
    is_better = abs(rows) @ abs(coef) + abs(ones * y_mean.high) < abs(matrix) @ abs(terms)
    return xp.where(is_better, from_means, matrix @ terms)


def test_contrast(fit: LeastSquares, given: Any, value: Any) -> Contrast:
    backend, inference, dtype = fit._backend, fit._inference, fit.coef.dtype
    hypothesis, xp = read_hypothesis(fit, given, value), backend.xp
    matrix, values = (backend.from_numpy(part, backend.widest_float) for part in hypothesis[:2])
    coordinates, unit, known, estimable = combinations_of(fit, matrix)
    estimates = _estimates(fit, matrix) - values[:, None]
    stderr = (
        standard_errors(coordinates, widened(fit._errors)) * unit * inference.model.residual_rms
    )
    # A single term has its standard error already, and to more digits if the noise is very unequal.
    is_single = count(matrix != 0, -1) == 1
    own = xp.take(inference.stderr, xp.argmax(abs(matrix), axis=-1), axis=inference.stderr.ndim - 2)
    stderr = xp.where(is_single, own * largest(abs(matrix), -1), xp.where(known, stderr, xp.nan))

    chosen = backend.from_numpy(independent_rows(hypothesis), backend.arange(0).dtype)
    some = tree_map(lambda a: xp.take(a, chosen, axis=a.ndim - 2), (coordinates, estimates / unit))
    if (tested := chosen.shape[0]) == 1:
        f = (estimates / stderr)[..., :1, :] ** 2
    else:
        f = xp.where(count(~known) > 0, xp.nan, f_statistic(fit, *some, tested))
    df = fit.df_resid if fit.n_clusters is None else fit.n_clusters - 1
    if fit.cov_type == "hac" and fit.n_clusters is not None:
        df = xp.minimum(df, backend.cast(fit.df_resid, df.dtype))
    df = df if fit.prior is None else unwrapped(inference.df.test[..., 0, 0])
    return Contrast(
        estimate=fit._squeezed(backend.cast(xp.where(estimable, estimates, xp.nan), dtype)),
        stderr=fit._squeezed(backend.cast(stderr, dtype)),
        fvalue=fit._last(backend.cast(f, dtype)),
        pvalue=fit._last(tail("fdtrc", xp.full_like(f, tested), inference.df.test, f)),
        df_resid=df,
        df_tested=tested,
        names=hypothesis.names,
        is_grouped=fit.grouping is not None,
        ok=fit.ok,
        labels=fit.labels,
    )


def covariance_matrix(fit: LeastSquares) -> Array:
    """(..., m, p, p). Its diagonal is the square of `stderr` exactly."""
    errors, stderr = fit._errors, fit._inference.stderr[..., :-1, :].mT[..., None]
    whitener: Array = widened(fit.whitener)[..., None, :, :]

    def products(factor: Array | None) -> Array:
        images = whitener if factor is None else whitener @ widened(factor[..., :-1]).mT
        return images @ images.mT

    matrix = products(errors.factor)
    matrix = matrix if errors.shared is None else matrix - products(errors.shared)
    xp, sizes = namespace(matrix), abs(diagonal(matrix)) ** 0.5
    is_diagonal = backend_of(matrix).eye(matrix.shape[-1], matrix.dtype) > 0
    correlations = xp.where(is_diagonal, 1.0, ratio(matrix, sizes * sizes.mT))
    return fit._backend.cast((correlations + correlations.mT) / 2, stderr.dtype) * (
        stderr * stderr.mT
    )
