"""Robust and clustered standard errors: (XᵀX)⁻¹ (Σ s sᵀ) (XᵀX)⁻¹ over the scores s = Xᵀe.

A score belongs to a row (White 1980; MacKinnon and White 1985) or to a cluster (Liang and Zeger
1986), or to a run of rows (`serial.py`). One plain pass usually gives the sum, and exact passes
follow where that falls short.
"""

from typing import Any, Literal, NamedTuple, cast, get_args

from eigenfit._core.lstsq.fit import Fit, Workings, degrees_of_freedom
from eigenfit._core.lstsq.model import Model, block_cancellation, model_of, term_rows, term_spreads
from eigenfit._core.summary.linearised import nudges
from eigenfit._engine.backend import (
    Array,
    DType,
    backend_of,
    compiled,
    namespace,
    spans,
    to_numpy,
    tree_map,
)
from eigenfit._engine.backend.derivatives import spoiled
from eigenfit._engine.linalg.matrices import (
    all_finite,
    anywhere,
    beside,
    count,
    largest,
    nonzero,
    root,
)
from eigenfit._engine.linalg.precision import MAX_GRADIENT_ERROR, widened
from eigenfit._engine.primitives.blocks import Block, add_all, row_weights
from eigenfit._engine.primitives.labels import sums_by_label
from eigenfit._engine.primitives.scores import Scores, merge_scores, score_sums
from eigenfit._engine.primitives.sums import gram_rows
from eigenfit._engine.sources import Source

from . import plain
from .derivative import checked_wald, checked_weights, heavy_scores, moved_covariance
from .exact import exact_covariance
from .pivotal import decided_terms, heavy_clusters, heavy_rows, may_rest_on_a_cluster
from .plain import HEAVY, RobustCovariance, SandwichRule, plain_covariance
from .serial import join_stretches, lags_for, serial_meat, serial_sums
from .wald import tested_condition, wald_statistic

CovType = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster", "hac"]
COV_TYPES = get_args(CovType)
LEVERAGE_POWERS = {"hc2": 0.5, "hc3": 1.0}

# Responses are taken a group at a time, whose scores hold an eighth as many values as the input,
# within these limits: fewer would be all overhead, and more gain nothing.
MIN_GROUP_VALUES = 2**16
MAX_GROUP_VALUES = 2**23
# The responses' covariance factors are kept if they hold at most this many times the input's
# values, or too few to matter.
MAX_KEPT_RATIO = 2.5
ALWAYS_KEPT_VALUES = 2**19


class Robust(NamedTuple):
    stderr: Array
    """Of the coefficients and last the intercept, (..., p + 1, m)."""
    wald: Array
    factor: Array | None
    """Of each response's covariance in whitened coordinates, over `residual_rms`."""
    shared: Array | None
    """With several ways of clustering, the factor of what is taken from that covariance."""
    decided: Array
    """The terms that cannot be estimated once some one row or cluster is left out."""
    pivotal: Array | None
    """The directions of that kind, in whitened coordinates, among columns of zeros."""
    n_clusters: Array | None
    lags: Array | None
    leverage: Any = None
    """The largest of any row, or summed over any cluster. A result does not keep it."""


class Sandwich(NamedTuple):
    """Which robust errors are wanted."""

    cov_type: CovType
    clusters: tuple[int, ...] = ()
    """At least the number of clusters in each column of the source's codes, or zero if every row
    is a cluster of its own. For serial errors the codes are times, in order."""
    lags: int | None = 0
    """`None` is the default for the number of rows, or of times, that were fitted."""
    absorbed: int = 0
    """The parameters that the small-sample correction counts beside the fit's own."""


def robust_errors(source: Source, fit: Fit, intercept: bool, kind: Sandwich) -> Robust:
    if len(kind.clusters) > 1:
        return _multiway(source, fit, intercept, kind)
    power = LEVERAGE_POWERS.get(kind.cov_type, 0.0)
    clusters = sum(kind.clusters)
    lags = _lags(source, fit, clusters) if kind.lags is None else kind.lags
    options = (intercept, kind, SandwichRule(power, clusters, source.precision, lags))
    refill = source.refiller()

    def solve(data: Any) -> Robust:
        return _solve(refill(data[0]).widened(), data[1], *options)

    def linearised(robust: Robust, data: Any, moved: Any) -> Robust:
        return _linearised(robust, refill(moved[0]).widened(), moved[1], *options)

    return source.backend.implicit(solve, linearised, (source.data, fit))


def _block_time_weights(block: Block, times: int) -> Array:
    return sums_by_label(row_weights(block), block.codes, times)


def _lags(source: Source, fit: Fit, times: int) -> int:
    length = fit.n_samples
    if times:
        weights = source.widened().in_blocks_of(times).reduce(_block_time_weights, add_all, times)
        length = count(weights > 0)
    is_known = source.backend.is_concrete(length)
    lags = lags_for(None, to_numpy(length if is_known else times or source.rows))
    if lags.min() < lags.max():
        raise ValueError(
            f"The members of this batch keep different numbers of {'times' if times else 'rows'}, "
            f"which call for from {lags.min()} to {lags.max()} lags. Pass lags= to choose one "
            "number for all."
        )
    return int(lags.max())


def _multiway(source: Source, fit: Fit, intercept: bool, kind: Sandwich) -> Robust:
    """By inclusion and exclusion (Cameron, Gelbach and Miller 2011): V(a) + V(b) - V(both).

    One correction serves all, for the variable with the fewest clusters. A variance that comes
    out negative is NaN.
    """
    xp = source.backend.xp
    parts = {}
    for bits, size in enumerate(kind.clusters, start=1):
        rows = source.with_data(codes=source.data.codes[..., bits - 1 : bits])
        parts[bits] = robust_errors(rows, fit, intercept, Sandwich("hc0", (size,)))
    ways = [part for bits, part in parts.items() if bits.bit_count() == 1]
    added, taken = ([p for b, p in parts.items() if b.bit_count() % 2 == odd] for odd in (1, 0))
    clusters = xp.min(xp.stack([way.n_clusters for way in ways]), axis=0)
    correction, testable = _correction(fit, clusters, intercept, kind)
    correction = source.backend.cast(correction, source.dtype)

    unit = nonzero(xp.max(xp.stack([part.stderr for part in added]), axis=0))
    plus, minus = (sum((part.stderr / unit) ** 2 for part in side) for side in (added, taken))
    variance: Any = plus - minus
    stderr = xp.where(variance >= 0, root(variance) * unit * correction, xp.nan)
    decided = xp.any(xp.stack([way.decided for way in ways]), axis=0)
    factor = None
    shared = None
    wald = xp.full_like(ways[0].wald, xp.nan)
    if all(part.factor is not None for part in parts.values()):
        factor, shared = (
            xp.concat([part.factor for part in side], axis=-2) * correction[..., None]
            for side in (added, taken)
        )
        wide = widened((factor, shared))
        model = model_of(fit, intercept)
        statistic = wald_statistic(*wide, fit.workings, model)
        statistic = source.backend.cast(statistic, wald.dtype)
        wald = xp.where(testable & ~xp.any(decided, axis=-2, keepdims=True), statistic, wald)
    directions = [way.pivotal for way in ways if way.pivotal is not None]
    leverage = xp.max(xp.stack([way.leverage for way in ways]), axis=0)
    pivotal = beside(*directions) if directions else None
    return Robust(stderr, wald, factor, shared, decided, pivotal, clusters, None, leverage)


def _solve(
    rows: Source, fit: Fit, intercept: bool, kind: Sandwich, estimator: SandwichRule
) -> Robust:
    backend = rows.backend
    whole = model_of(fit, intercept)
    xp = backend.xp
    groups, keep = _response_groups(rows, fit.whitener.shape[-1] + 1, estimator)
    if len(groups) > 1:
        rows = rows.with_rows_settled()

    # 1. Sum the scores of the first responses, and the leverages, which are the same for all.
    start = groups[0]
    first = _plain_scores(rows.some_responses(start), whole.some_responses(start), estimator)
    clusters = count(first.units[..., :1] > 0) if estimator.clusters else None

    # 2. Where a leverage nears one, find the terms that the one row or cluster decides.
    heavy = None
    pivotal = None
    outlying = xp.zeros_like(fit.ok)
    decided = xp.zeros_like(fit.identified.mT)
    is_suspect = backend.possibly_any(first.units[..., 1:] > HEAVY)
    if is_suspect and (not estimator.clusters or may_rest_on_a_cluster(rows.x_alone(), whole)):
        x = rows.x_alone()
        if estimator.clusters:
            found = heavy_clusters(x, whole, first.units[..., 1:])
        else:
            found = heavy = heavy_rows(x, whole, first.units[..., :1])
        decided, pivotal = decided_terms(found, whole, estimator.data)
        outlying = anywhere(found.active & ~found.is_pivotal)

    # 3. For each group of responses, form the covariance, exactly if the plain one is in doubt.
    correction, testable = _correction(fit, clusters, intercept, kind)
    n = widened(fit.n_samples[..., None, None])
    unwanted = decided | ~fit.identified.mT

    def of_group(which: slice) -> tuple[Array, Array, Array | None]:
        own = rows.some_responses(which)
        model = whole.some_responses(which)
        scores = _plain_scores(own, model, estimator) if which.start else first
        known = (unwanted, pivotal, outlying, n)
        covariance, doubtful = plain_covariance(scores, model, estimator, *known)
        is_wanted = fit.ok & all_finite(correction)
        if estimator.clusters and backend.known_any(doubtful & is_wanted):
            # The rows of a large cluster add up the error of the coefficients, which is now known.
            scores = _plain_scores(own, model, estimator, scores.gradient)
            covariance, doubtful = plain_covariance(scores, model, estimator, *known)
        needed = doubtful & is_wanted
        covariance = own.when(needed, exact_covariance, covariance, model, estimator, heavy)
        workings = fit.workings._replace(effects=fit.workings.effects[..., which])
        stderr, wald, factor = _in_user_units(covariance, model, workings, correction, rows.dtype)
        return stderr, wald, factor if keep else None

    stderr, wald, factors = zip(*map(of_group, groups), strict=True)
    return Robust(
        stderr=xp.where(decided, xp.nan, beside(*stderr)),
        wald=xp.where(testable & ~xp.any(decided, axis=-2, keepdims=True), beside(*wald), xp.nan),
        factor=xp.concat(factors, axis=-3) if keep else None,
        shared=None,
        decided=decided,
        pivotal=None if pivotal is None else backend.cast(pivotal, rows.dtype),
        n_clusters=clusters,
        lags=xp.full_like(fit.rank, estimator.lags) if kind.cov_type == "hac" else None,
        leverage=xp.maximum(largest(first.units[..., 1:]), first.leverage),
    )


def _response_groups(rows: Source, order: int, estimator: SandwichRule) -> tuple[list[slice], bool]:
    """The responses to take together, and whether to keep their covariance factors."""
    m = rows.responses
    if m == 1 or not rows.is_concrete:
        # Under tracing every group would be compiled apart.
        return [slice(0, m)], True
    values = rows.rows * (rows.columns + m)
    budget = min(max(values / 8, MIN_GROUP_VALUES), MAX_GROUP_VALUES)
    block = rows.block_rows(estimator.clusters or gram_rows(rows.columns))
    step = max(1, int(budget / (order * max(min(block, rows.rows), order))))
    keep = m * order**2 <= max(MAX_KEPT_RATIO * values, ALWAYS_KEPT_VALUES)
    return [slice(*span) for span in spans(m, step)], keep


def _plain_scores(
    rows: Source,
    model: Model,
    estimator: SandwichRule,
    gradient: Array | None = None,
    light_only: bool = False,
) -> Scores:
    # Rows whose leverage is closer to one than this either fit themselves or are scored apart.
    least = 1 - HEAVY if light_only else estimator.data.eps**0.5
    options = (estimator.clusters, HEAVY, estimator.leverage_power, least)
    # Every block returns a row for each cluster, so it should be at least that long.
    rows = rows.in_blocks_of(estimator.clusters)
    scoring = plain.scoring_of(model)
    scoring = scoring if gradient is None else plain.corrected(scoring, gradient)
    scores = rows.reduce(score_sums, merge_scores, scoring, *options)
    if not estimator.lags:
        return scores
    if estimator.clusters:
        is_present = scores.units[..., :1] > 0
        return scores._replace(products=serial_sums(scores.products, is_present, estimator.lags))
    whole = rows.reduce(plain.block_stretch, join_stretches, scoring, estimator.lags)
    return scores._replace(products=serial_meat(whole))


@compiled
def _correction(
    fit: Fit, clusters: Array | None, intercept: bool, kind: Sandwich
) -> tuple[Array, Array]:
    """The small-sample factor on a standard error, and whether there is enough for a Wald test."""
    counts = (fit.n_samples[..., None, None], fit.rank, fit.has_constant, clusters)
    n, rank, constant, groups = widened(counts)
    xp = namespace(n)
    df = degrees_of_freedom(n, rank, intercept, constant, groups, kind.absorbed)
    factor = n / df.residual if kind.cov_type in ("hc1", "hac") else xp.ones_like(n)
    if kind.cov_type == "cluster":
        factor = (df.test + 1) / df.test * (n - 1) / df.residual
    testable = df.residual > 0 if groups is None else df.test >= df.model
    return xp.sqrt(xp.where((df.residual > 0) & (df.test > 0), factor, xp.nan)), testable


@compiled
def _in_user_units(
    covariance: RobustCovariance,
    model: Model,
    workings: Workings,
    correction: Array,
    dtype: DType,
) -> tuple[Array, Array, Array]:
    stderr = root(covariance.variances) * correction * model.residual_rms / term_spreads(model)
    wald = wald_statistic(covariance.factor, None, workings, model) / correction**2
    answers = (stderr, wald, covariance.factor * correction[..., None])
    return tree_map(lambda array: backend_of(array).cast(array, dtype), answers)


def _linearised(
    robust: Robust, rows: Source, fit: Fit, intercept: bool, kind: Sandwich, estimator: SandwichRule
) -> Robust:
    """The plain formulas at slightly different data. Only their derivatives are used."""
    if robust.factor is None:
        raise ValueError("Robust errors of this many responses have no gradient. Fit fewer.")
    xp = namespace(fit.coef)
    model = model_of(fit, intercept)
    correction = _correction(fit, robust.n_clusters, intercept, kind)[0]
    if (weights := rows.data.weights) is not None:
        # Lags count only the rows that have weight, and so must go on skipping the others.
        weights = weights if estimator.lags else weights + nudges(rows.data)
        weights = checked_weights(weights, fit, estimator.data)
        rows = rows.with_data(weights=xp.where(weights == 0, 0.0, weights))
    # There are pivotal directions, if only of zeros, whenever a row may be heavy.
    pivotal = widened(robust.pivotal) if estimator.leverage_power else None
    scores = _plain_scores(rows, model, estimator, light_only=pivotal is not None)
    meat = plain.meat_of(scores, estimator)
    heavy = meat[..., :0, :]
    if pivotal is not None:
        heavy = heavy_scores(rows, model, estimator, scores.units[..., :1], pivotal)
    old = xp.astype(robust.factor, meat.dtype) / correction[..., None]
    covariance = moved_covariance(old, meat, heavy, term_rows(model), estimator.data)
    stderr, wald, factor = _in_user_units(covariance, model, fit.workings, correction, rows.dtype)
    differs = abs(stderr - robust.stderr) > MAX_GRADIENT_ERROR * robust.stderr
    any_differs = xp.any(differs, axis=-2, keepdims=True)

    def moved_wald() -> Array:
        condition = tested_condition(old, fit.workings, model) ** 2
        cancellation = largest(block_cancellation(rows.data, model))
        checked = checked_wald(wald, robust.wald, condition, cancellation, estimator.data)
        return spoiled(checked, any_differs)

    return robust._replace(
        stderr=spoiled(stderr, differs),
        wald=cast(Array, moved_wald),
        factor=spoiled(factor, any_differs.mT[..., None]),
    )
