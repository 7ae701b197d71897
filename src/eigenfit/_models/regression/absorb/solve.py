"""Regression on x and the indicators D of some factors, which are never built.

By the theorem of Frisch, Waugh and Lovell, the slopes, their residuals and their errors are those
of a regression among the columns once D's effects are taken out of them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.model import model_of
from eigenfit._core.lstsq.solve import least_squares
from eigenfit._core.summary.solve import Summary, summarise
from eigenfit._engine.backend import Array, backend_of, move, to_numpy, transfer
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word, narrow
from eigenfit._engine.linalg.exact_products import exact_product, slice_columns
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    diagonal_matrix,
    nonzero,
    norm,
    power_of_two,
    root,
)
from eigenfit._engine.linalg.precision import DOUBLE, precision_of, widened
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.residuals import standardise_exactly
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.nesting import is_nested
from eigenfit._models.regression.sandwich.exact import DEPTH
from eigenfit._models.regression.sandwich.solve import Robust, Sandwich, robust_errors

from .constraints import BROKEN, Constraints
from .effects import EffectEquations
from .graph import Graph, without_singletons
from .pivotal import with_decided_terms
from .redundancy import Parameters, count_parameters
from .within import demean, norms, norms_of, residual_rounding


class Absorption(NamedTuple):
    fit: Fit
    """With the means, the spread of y and the R² of the data as it was given."""
    robust: Robust | None
    within_r2: Array
    within_rms: Array
    effects: Array
    """For the stacked levels and each response, about the means. NaN for a level with no rows."""
    links: np.ndarray | None
    constraints: Constraints | None
    parameters: Parameters
    singletons: int


class _WithinFit(NamedTuple):
    fit: Fit
    rows: Source
    """The columns less the effects. Like the fit and the summary, they are for a relayed solver."""
    effects: np.ndarray
    summary: Summary
    """Of the columns before."""
    levelled: Source
    equations: EffectEquations
    """These two take effects out of other columns."""
    x_slack: np.ndarray
    """A row: how far each column may miss a constraint by its rounding alone."""

    def demeaned(self, columns: np.ndarray) -> np.ndarray:
        backend = self.levelled.backend
        x = backend.from_numpy(columns, backend.widest_float)
        rows = self.levelled.with_data(x=x, y=None)
        sizes = norms(rows)
        return to_numpy(demean(rows, self.equations, sizes, precision_of(x).eps * sizes)[0])


def absorb(
    source: Source,
    codes: Sequence[np.ndarray],
    sizes: Sequence[int],
    kind: Sandwich | None,
    aliasing: Aliasing | None,
) -> Absorption:
    """`codes` has each factor's level for each row, or -1, and `sizes` their numbers of levels."""
    source = source.in_memory().widened()
    p = source.columns

    # 1. Leave out the rows that are missing, and those that their own effects would fit exactly.
    weights, missing = source.host_weights(np.any([column < 0 for column in codes], axis=0))
    usable = ~missing if weights is None else weights != 0
    kept = without_singletons(codes, sizes, usable)
    singletons = int(np.count_nonzero(usable) - np.count_nonzero(kept))
    if singletons:
        # A bad value is an error even in a row that would be dropped.
        _weighted(source, weights)
    if singletons and not kept.any():
        raise ValueError(
            "Every row is alone in a level of an absorbed factor, or is once such rows are "
            "dropped, so the effects fit them all exactly. Absorb fewer or coarser factors."
        )
    if singletons:
        weights = kept * (1.0 if weights is None else weights)
    source = source.read_with(drop_missing=False)

    # 2. Take the effects out of every column, and regress what is left.
    within = _fit_within(source, codes, sizes, weights, aliasing)
    backend = within.rows.backend
    graph = within.equations.graph
    parameters = count_parameters(within.equations)

    # 3. Where the rounding of those columns would show, repeat that in a better basis.
    fit = within.fit
    residual_rows = within.rows
    residual_fit = within.fit
    if backend.known_any(_rounding_shows(fit, within.rows)):
        fit, residual_rows = _polished(within)
        residual_fit = _with_coef(fit, as_double_word(0 * fit.coef))

    # 4. Robust errors, and the terms that rest on one row or cluster once the effects are counted.
    robust = None
    if kind is not None:
        counted = parameters.number
        if kind.cov_type == "cluster" and np.count_nonzero(kept) > counted + int(fit.rank[0, 0]):
            counted = _counted(graph, source, kept, counted)
        robust = robust_errors(residual_rows, residual_fit, False, kind._replace(absorbed=counted))

        def refit(weights: np.ndarray) -> Fit:
            without = _fit_within(source, codes, sizes, weights, aliasing).fit
            if aliasing is None or not backend.known_any(without.rank < fit.rank):
                return without
            # Every kept term in the new dependence is lost, and not only the last of them.
            x = source.loaded_x()
            is_kept = move(fit.identified[:, :-1], source.backend, x.dtype)
            kept_columns = source.with_data(x=x * is_kept)
            return _fit_within(kept_columns, codes, sizes, weights, None).fit

        robust = with_decided_terms(robust, within.rows, fit, kind, within.demeaned, refit)

    # 5. The effects of the model are those of y, less those of x times the slopes.
    coef = to_numpy(model_of(fit, False).plane.coef)
    effects = within.effects[:, p:] - within.effects[:, :p] @ coef
    effects[np.concatenate(graph.totals) == 0] = np.nan
    whole = _about_the_means(fit, within.summary, int(np.count_nonzero(missing)))
    table = backend.from_numpy(effects, within.rows.dtype)

    # 6. Note what ties the columns and the levels together, beyond the connected sets.
    ties = []
    if parameters.redundancy is not None:
        ties.append(Constraints.of_redundancy(parameters.redundancy, p))
    if aliasing is not None and int(fit.rank[0, 0]) < p:
        ties.append(Constraints.of_omitted(fit, within.effects[:, :p], within.x_slack))
    return Absorption(
        fit=whole,
        robust=robust,
        within_r2=fit.r2,
        within_rms=fit.y_rms,
        effects=table,
        links=graph.links(),
        constraints=Constraints.joined(ties),
        parameters=parameters,
        singletons=singletons,
    )


def _with_coef(fit: Fit, coef: DoubleWord) -> Fit:
    return fit._replace(coef=coef.high, workings=fit.workings._replace(coef_error=coef.low))


def _weighted(source: Source, weights: np.ndarray | None) -> tuple[Source, Summary]:
    """The source with these weights, and its summary, which checks the values."""
    backend = source.backend
    column = None if weights is None else backend.from_numpy(weights[:, None], backend.widest_float)
    source = source.with_data(weights=column)
    return source, summarise(_near(source, source), center=True, gram=False, min_rows=2)


def _near(rows: Source, whole: Source) -> Source:
    """Some `rows` made from the `whole` problem's, for a solver that is where all of its are."""
    return rows.relayed(whole.columns * (whole.columns + whole.responses))


def _fit_within(
    source: Source,
    codes: Sequence[np.ndarray],
    sizes: Sequence[int],
    weights: np.ndarray | None,
    aliasing: Aliasing | None,
) -> _WithinFit:
    backend = source.backend
    p = source.columns
    source, summary = _weighted(source, weights)
    sums = summary.sums
    units = summary.units

    # The sweeps work in the summary's units, where squares neither overflow nor underflow.
    stacked = np.empty((int(source.rows), len(codes)), np.int32)
    for j, column in enumerate(codes):
        np.add(column, sum(sizes[:j]), out=stacked[:, j], casting="unsafe")
    levelled = source.with_columns(codes=stacked)
    if not units.are_plain:
        levelled = levelled.in_units(transfer(units, backend)).already_read()
        scaled = levelled.data.weights
        weights = None if scaled is None else to_numpy(scaled)[:, 0].astype(np.float64)
    equations = EffectEquations(Graph.of(codes, sizes, weights), precision_of(sums.weight))
    before = norms_of(sums)

    # A column that is left with only its rounding lies in the span of D, and counts as zero.
    eps = np.broadcast_to(to_numpy(source.rounding), (1, p))[0]
    if source.is_coarse:
        eps = np.where(to_numpy(source.exact_columns())[0], precision_of(sums.weight).eps, eps)
    null = before * np.r_[rank_threshold(eps, p), np.full(source.responses, source.precision.eps)]
    columns, effects, after = demean(levelled, equations, before, null)
    if np.any(is_null := after <= null):
        columns = backend.xp.where(backend.from_numpy(is_null), 0.0, columns)
    shrinkage = before[:p] / np.where(is_null, np.inf, after)[:p]
    effects[equations.first] -= to_numpy(sums.mean.high)
    effects[equations.first] -= to_numpy(sums.mean.low)
    if not units.are_plain:
        columns = columns / move(units.columns, backend)
        effects = effects / to_numpy(units.columns)

    rows = _near(source.with_data(x=columns[:, :p], y=columns[:, p:]), source)
    least = residual_rounding(columns)
    rows = replace(rows, x_eps=np.maximum(eps * shrinkage, least)[None, :])
    aliasing = aliasing and aliasing.scaled(shrinkage, least)
    fit = least_squares(rows, intercept=False, ridge=None, aliasing=aliasing)

    slack = SAFETY * null + BROKEN * to_numpy(root(sums.squares))
    x_slack = (slack / to_numpy(root(sums.weight) * units.columns))[:, :p]
    return _WithinFit(fit, rows, effects, summary, levelled, equations, x_slack)


def _rounding_shows(fit: Fit, source: Source) -> Array:
    """By the usual bound for least squares whose columns each have a small relative error."""
    model = model_of(fit, False)
    allowed = source.precision.coef_error / SAFETY
    noise = precision_of(model.whitener).gram_noise
    growth = norm(model.whitener)
    unit = nonzero(widened(fit.y_rms))
    size = 1 + norm(model.plane.coef * (model.spread.mT / unit), -2)
    rms = model.residual_rms / unit
    coef_error = noise * growth * (size + growth * rms)
    return (fit.y_rms > 0) & ((coef_error > allowed * size) | (noise * size > allowed * rms))


def _block_rotated(block: Block, matrix: Array) -> Array:
    """[x, y] @ matrix as double words, the high parts beside the low ones."""
    x, y = standardise_exactly(block, Standardisation(), Standardisation())
    rows = slice_columns((beside(x.high, y.high), None), DEPTH)
    return beside(*exact_product(rows, as_double_word(matrix)))


def _polished(within: _WithinFit) -> tuple[Fit, Source]:
    """The fit to full accuracy, and the rows with its residuals for y.

    The whitened columns and the residuals are formed exactly before the effects are taken out.
    Their regression is well conditioned, and gives the error of the coefficients.
    """
    fit = within.fit
    rows = within.rows
    levelled = within.levelled
    units = within.summary.units
    backend = rows.backend
    model = model_of(fit, False)
    m = rows.responses
    coef = model.plane.coef
    basis = model.whitener / model.spread.mT
    q = basis.shape[-1]
    y_unit = 1 / power_of_two(nonzero(widened(fit.y_rms)))
    responses = beside(backend.full((m, q), 0.0, coef.dtype), diagonal_matrix(y_unit))
    matrix = above(beside(basis, -coef * y_unit), responses)
    words = levelled.gather(_block_rotated, move((matrix.mT / units.columns).mT, levelled.backend))

    in_words = levelled.with_data(x=words, y=None)
    sizes = norms(in_words)
    words = demean(in_words, within.equations, sizes, precision_of(words).eps ** 2 * sizes)[0]
    columns = words[:, : q + m] + words[:, q + m :]
    rotated = replace(rows.with_data(x=columns[:, :q], y=columns[:, q:]), x_eps=0.0)
    rest = least_squares(rotated, intercept=False, ridge=None)
    step = model_of(rest, False).plane.coef
    fit = _with_coef(fit, narrow(as_double_word(coef + basis @ step / y_unit), rows.dtype))
    rms = backend.cast(rest.residual_rms / y_unit, rows.dtype)
    step, y_unit = transfer((step, y_unit), levelled.backend)
    residuals = (columns[:, q:] - columns[:, :q] @ step) / y_unit
    return fit._replace(residual_rms=rms), rows.with_data(y=residuals)


def _counted(graph: Graph, source: Source, kept: np.ndarray, parameters: int) -> int:
    """The parameters for the clustered correction, where a nested factor counts as one level."""
    labels = to_numpy(source.data.codes)
    labels = labels if kept.all() else labels[kept]
    variables = [labels[:, 2**bit - 1] for bit in range(labels.shape[1].bit_length())]
    crossing = [
        f
        for f in graph.order
        if not any(is_nested(graph.codes[f], graph.sizes[f], coarser) for coarser in variables)
    ]
    if crossing == graph.order:
        return parameters
    if len(crossing) < 3:
        return graph.most_parameters(crossing)
    own = Graph.of([graph.codes[f] for f in crossing], [graph.sizes[f] for f in crossing], None)
    return count_parameters(EffectEquations(own, DOUBLE)).number


def _about_the_means(fit: Fit, summary: Summary, dropped: int) -> Fit:
    backend = backend_of(fit.coef)
    p = fit.coef.shape[0]
    xp = backend.xp
    dtype = fit.coef.dtype
    mean = narrow(summary.given_mean, dtype)
    y_rms = summary.given_spread[:, p:]
    unexplained = (widened(fit.residual_rms) / xp.where(y_rms > 0, y_rms, xp.nan)) ** 2
    return fit._replace(
        x_mean=mean.columns(slice(p)),
        y_mean=mean.columns(slice(p, None)),
        y_rms=backend.cast(y_rms, dtype),
        r2=backend.cast(1 - unexplained, dtype),
        has_constant=xp.ones_like(fit.has_constant),
        n_dropped=xp.full_like(fit.n_dropped, dropped),
    )
