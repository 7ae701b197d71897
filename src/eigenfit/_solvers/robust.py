"""Robust and clustered standard errors: one plain pass, and exact ones where that falls short."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

from .._backend import Array, DType, backend_of, compiled, namespace, spans, to_numpy, tree_map
from .._kernels import pivotal
from .._kernels.blocks import add_all
from .._kernels.exact_sandwich import (
    block_equations,
    block_exact_scores,
    exact_covariance,
    merge_row_scores,
    solve_equations,
)
from .._kernels.fit import Fit
from .._kernels.matrices import anywhere, count, root
from .._kernels.pairs import add
from .._kernels.pivotal import Directions
from .._kernels.plane import Plane, plane_of, term_rows
from .._kernels.sandwich import (
    HEAVY,
    Covariance,
    Kind,
    Scores,
    block_scores,
    meat_of,
    merge_scores,
    plain_covariance,
    term_variances,
    wald_statistic,
    whitened_coef,
)
from .._sources import Source

CovType = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster"]
COV_TYPES = get_args(CovType)
LEVERAGE_POWERS = {"hc2": 0.5, "hc3": 1.0}

# Responses are taken a group at a time, whose scores hold an eighth as many values as the input,
# within these limits: fewer would be all overhead, and more gain nothing.
MIN_GROUP_VALUES, MAX_GROUP_VALUES = 2**19, 2**23
# The responses' covariance matrices are kept unless they hold over this many times the input's
# values, and over `MAX_GROUP_VALUES`.
MAX_KEPT_RATIO = 2.5
# The plain formula gives the derivative of a standard error only if it gives its value this well.
PLAIN_AGREEMENT = 1e-3


class Robust(NamedTuple):
    stderr: Array
    """Of the coefficients and last the intercept, (..., p + 1, m)."""
    wald: Array
    factor: Array | None
    """Of each response's covariance in whitened coordinates, over `residual_rms`."""
    decided: Array
    """The terms that cannot be estimated once some one row or cluster is left out."""
    pivotal: Array | None
    """The directions of that kind, in whitened coordinates, among columns of zeros."""
    n_clusters: Array | None


def _slots(needed: Array, most: int) -> int:
    """Room for the member of a batch that needs most, or for `most` if that cannot be read."""
    return int(to_numpy(needed).max()) if backend_of(needed).is_concrete(needed) else most


def _settle(source: Source, plane: Plane, found: Any, marks: Array | None) -> Directions:
    eps = source.rounding

    def step(old: Directions) -> Directions:
        leak = source.reduce(pivotal.block_leak, add_all, plane, old, marks, eps)
        return pivotal.improve(old, leak, plane)

    light = source.reduce(pivotal.block_anchor, add_all, plane)
    return source.backend.loop(step, pivotal.start(found, light, plane))


def heavy_rows(source: Source, plane: Plane, how_many: Array) -> Directions:
    """The directions of the rows whose leverage is near one."""
    slots = _slots(how_many, math.ceil((plane.whitener.shape[-1] + 1) / HEAVY))
    heaviest = source.reduce(pivotal.block_heaviest, pivotal.merge_heaviest, plane, slots)
    return _settle(source, plane, pivotal.row_axes(heaviest), None)


def _heavy_clusters(source: Source, plane: Plane, leverage: Array) -> Directions:
    """The directions that lie almost wholly within one cluster."""
    marks, min_rows = pivotal.mark_clusters(leverage), source.gram_rows
    grams = source.reduce(pivotal.block_marked_gram, add_all, plane, marks, min_rows=min_rows)
    sorted_by_home = pivotal.marked_axes(grams, plane)
    overlaps = source.reduce(
        pivotal.block_overlaps, add_all, plane, marks, *sorted_by_home, min_rows=min_rows
    )
    found = pivotal.cluster_axes(*sorted_by_home, overlaps)
    slots = max(1, _slots(count(found[2]), overlaps.shape[-1]))
    return _settle(source, plane, tree_map(lambda a: a[..., :slots], found), marks)


def _heavy(source: Source, plane: Plane, units: Array, kind: Kind) -> Directions | None:
    """From the count and the leverage of each cluster, or of the heavy rows."""
    backend, is_heavy = source.backend, anywhere(units[..., 1:] > HEAVY)
    if not backend.maybe(is_heavy):
        return None
    if kind.clusters:
        return _heavy_clusters(source, plane, units[..., 1:])
    return heavy_rows(source, plane, units[..., :1])


def _plain_scores(source: Source, plane: Plane, kind: Kind) -> Scores:
    # Every block returns a row for each cluster, so it should be at least that long.
    min_rows = kind.clusters or source.gram_rows
    return source.reduce(block_scores, merge_scores, plane, kind, min_rows=min_rows)


def _exact(source: Source, plane: Plane, kind: Kind, heavy: Directions | None) -> Covariance:
    equations = source.reduce(block_equations, add, plane, min_rows=source.gram_rows)
    merge = add_all if kind.clusters else merge_row_scores
    model = (plane, solve_equations(equations, plane), kind, heavy)
    min_rows = kind.clusters or source.gram_rows
    scores = source.reduce(block_exact_scores, merge, *model, min_rows=min_rows)
    return exact_covariance(scores, plane, kind, heavy)


@compiled
def _correction(fit: Fit, clusters: Array | None, intercept: bool, cov_type: str) -> Array:
    """The small-sample factor on a standard error."""
    backend = backend_of(fit.coef)
    xp, n = backend.xp, backend.cast(fit.tally[..., 1:2], backend.wide)
    df = n - backend.cast(fit.rank, n.dtype) - int(intercept)
    factor = n / df if cov_type == "hc1" else xp.ones_like(n)
    if clusters is not None:
        clusters = backend.cast(clusters, n.dtype)
        factor = xp.where(clusters > 1, clusters / (clusters - 1) * (n - 1) / df, xp.nan)
    return xp.sqrt(xp.where(df > 0, factor, xp.nan))


@compiled
def _in_user_units(
    covariance: Covariance,
    plane: Plane,
    effects: Array,
    axis: Array,
    correction: Array,
    dtype: DType,
) -> tuple[Array, Array, Array]:
    backend = backend_of(effects)
    xp = backend.xp
    spread = xp.concat([plane.spread, xp.ones_like(plane.root_weight)], axis=-1).mT
    stderr = root(covariance.variances) * correction * plane.residual_rms / spread
    wald = wald_statistic(covariance.factor, effects, axis, plane) / correction**2
    factor = covariance.factor * correction[..., None]
    return tree_map(lambda array: backend.cast(array, dtype), (stderr, wald, factor))


def _response_groups(
    source: Source, order: int, clusters: int
) -> tuple[list[tuple[int, int]], bool]:
    """The responses to take together, and whether to keep their covariance matrices."""
    m = source.data.y.shape[-1]
    if m == 1 or not source.is_concrete:
        # Under tracing every group would be compiled apart.
        return [(0, m)], True
    values = source.rows * (source.columns + m)
    budget = min(max(values / 8, MIN_GROUP_VALUES), MAX_GROUP_VALUES)
    block = source.backend.block_rows(source.responses(0, 1).data, clusters or source.gram_rows)
    step = max(1, int(budget / (order * max(min(block, source.rows), order))))
    return spans(m, step), m * order**2 <= max(MAX_KEPT_RATIO * values, MAX_GROUP_VALUES)


def _solve(source: Source, fit: Fit, intercept: bool, cov_type: CovType, kind: Kind) -> Robust:
    backend, whole = source.backend, plane_of(fit, intercept)
    xp, effects = backend.xp, backend.run(whitened_coef, whole)
    groups, keep = _response_groups(source, effects.shape[-2], kind.clusters)
    first = _plain_scores(source.responses(*groups[0]), whole.responses(*groups[0]), kind)

    clusters = count(first.units[..., :1] > 0) if kind.clusters else None
    if clusters is not None and backend.surely(clusters < 2):
        raise ValueError(
            "clusters has only one label among the rows used. Clustered standard errors need "
            "at least two clusters, and many more to be reliable."
        )
    heavy = _heavy(replace(source, data=source.data._replace(y=None)), whole, first.units, kind)
    decided, directions, outlying = xp.zeros_like(fit.identified.mT), None, xp.zeros_like(fit.ok)
    if heavy is not None:
        decided, directions = pivotal.decided_terms(heavy, whole, kind.data)
        outlying = anywhere(heavy.active & ~heavy.is_pivotal)
    correction = _correction(fit, clusters, intercept, cov_type)
    n, unwanted = backend.cast(fit.tally[..., 1:2], backend.wide), decided | ~fit.identified.mT

    def of_group(start: int, stop: int) -> tuple[Array, Array, Array | None]:
        rows, plane = source.responses(start, stop), whole.responses(start, stop)
        scores = _plain_scores(rows, plane, kind) if start else first
        covariance, doubtful = plain_covariance(scores, plane, kind, unwanted, directions, n)
        needed = (doubtful | outlying) & fit.ok & anywhere(xp.isfinite(correction))
        covariance = rows.when(
            needed, _exact, covariance, plane, kind, None if kind.clusters else heavy
        )
        stderr, wald, factor = _in_user_units(
            covariance, plane, effects[..., start:stop], fit.constant_axis, correction, source.dtype
        )
        return stderr, wald, factor if keep else None

    stderr, wald, factors = zip(*(of_group(*group) for group in groups), strict=True)
    testable = ~xp.any(decided, axis=-2, keepdims=True)
    if clusters is not None:
        slopes = fit.rank - backend.cast(fit.has_constant, fit.rank.dtype) + int(intercept)
        testable = testable & (backend.cast(clusters, slopes.dtype) > slopes)
    return Robust(
        stderr=xp.where(decided, xp.nan, xp.concat(stderr, axis=-1)),
        wald=xp.where(testable, xp.concat(wald, axis=-1), xp.nan),
        factor=xp.concat(factors, axis=-3) if keep else None,
        decided=decided,
        pivotal=None if directions is None else backend.cast(directions, source.dtype),
        n_clusters=clusters,
    )


def _nearby(
    robust: Robust, source: Source, fit: Fit, intercept: bool, cov_type: CovType, kind: Kind
) -> Robust:
    """The plain formulas at slightly different data, which only their derivatives are read from."""
    xp, plane = namespace(fit.coef), plane_of(fit, intercept)
    correction = _correction(fit, robust.n_clusters, intercept, cov_type)
    meat = meat_of(_plain_scores(source, plane, kind), kind)
    if robust.factor is None:
        raise ValueError(
            "Robust errors of this many responses have no gradient. Fit fewer at once."
        )
    # With P the projector on the rows of F, the change F⁺ᵀ dM (I - P/2) changes FᵀF by dM.
    old = xp.astype(robust.factor, meat.dtype) / correction[..., None]
    inverse = xp.linalg.pinv(old, rtol=kind.data.gram_noise)
    change = inverse.mT @ (meat - old.mT @ old)
    factor = old + change - change @ inverse @ old / 2
    covariance = Covariance(term_variances(term_rows(plane), meat), factor)
    stderr, wald, factor = _in_user_units(
        covariance, plane, whitened_coef(plane), fit.constant_axis, correction, source.dtype
    )
    differs = xp.abs(stderr - robust.stderr) > PLAIN_AGREEMENT * robust.stderr
    return robust._replace(
        stderr=stderr * xp.where(differs, xp.nan, xp.ones_like(stderr)), wald=wald, factor=factor
    )


def robust_errors(
    source: Source, fit: Fit, intercept: bool, cov_type: CovType, clusters: int
) -> Robust:
    """`clusters` is at least the number of cluster labels."""
    options = (
        intercept,
        cov_type,
        Kind(LEVERAGE_POWERS.get(cov_type, 0.0), clusters, source.precision),
    )

    def solve(data: Any) -> Robust:
        return _solve(replace(source, data=data[0]).widened(), data[1], *options)

    def nearby(robust: Robust, data: Any, moved: Any) -> Robust:
        return _nearby(robust, replace(source, data=moved[0]).widened(), moved[1], *options)

    return source.backend.implicit(solve, nearby, (source.data, fit))
