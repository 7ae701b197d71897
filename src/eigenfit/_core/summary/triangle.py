"""Summaries that outlive their rows: a triangular factor, which merges as in a tall-skinny QR.

Two factors merge by a QR decomposition of both, stacked with the weighted difference of their
means, so any order of merging is as accurate as one decomposition of all the rows.
"""

from functools import partial
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, two_sum
from eigenfit._engine.linalg.factorisations import invert_factor, is_sound
from eigenfit._engine.linalg.matrices import (
    above,
    all_finite,
    anywhere,
    beside,
    diagonal,
    diagonal_matrix,
    largest,
    nonzero,
    root,
    safe_norm,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.linalg.products import column_squares, cross
from eigenfit._engine.primitives.blocks import Block, Standardisation, Units
from eigenfit._engine.primitives.projection import weighted_rows
from eigenfit._engine.primitives.sums import Sums, merge_means
from eigenfit._engine.sources import Source

from .factor import equilibrated, gram_factor
from .solve import Summary, about_zero, is_doubtful, rows_behind, safe_units, summarise

# Up to this many rows per column, a QR decomposition of the rows is the cheaper way to a factor.
SHORT_ROWS_PER_COLUMN = 4
# So is one of up to this many multiplications, which cost less than the checks of any other way.
BRIEF_QR_WORK = 2e5
# Correlations whose eigenvalues are this many times the noise of their sums have a true factor.
CLEAR_OF_NOISE = 1e3
# From this many columns on, a Cholesky factor and its test take a fraction of QR's time.
CHOLESKY_COLUMNS = 128
# The share of a float32 triangle's weight that is worth its rounding. For a million chunks, each
# of the two stages then holds the roundings of about a thousand merges.
LEAST_MERGED = 2**-10


class Triangle(NamedTuple):
    """`factor.mT @ factor` holds the weighted sums of products of [x, y] about `mean`.

    Products between different responses are not kept, so it needs at most p + 1 rows.
    """

    factor: Array
    mean: DoubleWord
    weight: Array


def has_few_rows(rows: float, columns: int) -> bool:
    """Whether so many rows are best factored as they are, without their sums of products."""
    return rows <= max(SHORT_ROWS_PER_COLUMN * columns, BRIEF_QR_WORK / columns**2)


def triangle_of(source: Source) -> tuple[Triangle, Summary]:
    p = source.columns
    m = source.responses
    source = source.widened().read_with(join_y=True)
    short = has_few_rows(source.rows, p + min(m, 1))
    # A joint Gram matrix would grow with the square of the number of responses.
    summary = summarise(source, center=True, gram=m <= p and not short, min_rows=0)
    multiplier, gram = equilibrated(summary.sums)
    rows, how = rows_behind(summary, source, p)
    how = how._replace(multiplier=multiplier)
    if gram is not None:
        least = precision_of(gram).well_conditioned
        factor = gram_factor(rows, how, gram, None, center=True, least=least)
    elif short:
        factor = rows.gather(weighted_rows, how)
    else:
        factor = rows.in_blocks_of().reduce(_block_factor, _merge_factors, how, p)
    return _as_triangle(factor, summary, multiplier, gram is not None, p), summary


@compiled
def triangle_of_sums(sums: Sums, is_fitted: bool = True) -> tuple[Triangle, Array]:
    """From a Cholesky factor, and whether that is in doubt.

    It has the errors of the sums, which its user must hold against what it makes of them. Rows
    that are only predicted, and not fitted, may have columns of zeros or of next to nothing.
    """
    assert sums.xx is not None and sums.xy is not None
    backend = backend_of(sums.weight)
    precision = precision_of(sums.weight)
    p = sums.xx.shape[-1]
    x_sizes = root(sums.squares[..., :p])
    y_sizes = nonzero(root(sums.squares[..., p:]))
    is_constant = backend.cast(x_sizes == 0, x_sizes.dtype)
    unit = sums.xx / nonzero(x_sizes) / nonzero(x_sizes).mT + diagonal_matrix(is_constant)

    upper, effects = _factor_with(unit, sums.xy / nonzero(x_sizes).mT / y_sizes)
    effects = effects * y_sizes
    residuals = root(sums.squares[..., p:] - total(effects * effects, -2))
    last = beside(backend.xp.zeros_like(x_sizes), residuals)
    factor = above(beside(upper * x_sizes, effects), last)

    is_clear = is_sound(unit, CLEAR_OF_NOISE * precision.gram_noise)
    doubtful = ~is_clear | is_doubtful(sums, precision, True, True, 1) if is_fitted else ~is_clear
    return Triangle(factor, two_sum(*sums.mean), sums.weight), doubtful


def _factor_with(gram: Array, products: Array) -> tuple[Array, Array]:
    """R, where `gram` = RᵀR, and R⁻ᵀ `products`, whose columns must come out no longer than one."""
    backend = backend_of(gram)
    p, m = products.shape[-2:]
    if m > p:
        upper = backend.cholesky(gram).mT
        return upper, invert_factor(upper).mT @ products
    # A border is solved for as part of the factorisation, in a fraction of an inverse's time.
    # The corner only has to keep the whole matrix definite.
    corner = diagonal_matrix(backend.xp.full_like(products[..., :1, :], m + 1.0))
    upper = backend.cholesky(above(beside(gram, products), beside(products.mT, corner))).mT
    return upper[..., :p, :p], upper[..., :p, p:]


def compress(rows: Array, p: int) -> Array:
    """At most p + 1 rows with the same products as these, but for those between two responses.

    They are Qᵀ times the rows, for Q from the first p columns, and last the residuals' norms.
    """
    backend = backend_of(rows)
    length, width = rows.shape[-2:]
    if length <= min(width, p + 1):
        return rows
    if width <= p + 1:
        return _factor_keeping_rank(rows, p)
    q = backend.qr(rows[..., :p])[0]
    images = q.mT @ rows
    residuals = rows[..., p:] - q @ images[..., p:]
    last = beside(backend.xp.zeros_like(images[..., :1, :p]), safe_norm(residuals, -2))
    return above(images, last)


def _factor_keeping_rank(rows: Array, p: int) -> Array:
    """R, or if a column may depend on the others, Qᵀ times the rows.

    A product keeps a dependence exact to a rounding or two, whatever the library's QR leaves in R.
    """
    backend = backend_of(rows)
    if rows.shape[-1] >= CHOLESKY_COLUMNS and (upper := _if_well_conditioned(rows)) is not None:
        return upper
    upper = backend.qr_factor(rows)
    is_doubtful = abs(diagonal(upper)) < precision_of(rows).eps ** 0.5 * largest(abs(upper), -2)
    return backend.when(
        anywhere(is_doubtful[..., :p]), lambda: backend.qr(rows)[0].mT @ rows, upper
    )


def _if_well_conditioned(rows: Array) -> Array | None:
    """R from the Gram matrix, if that is almost as good as QR's."""
    backend = backend_of(rows)
    precision = precision_of(rows)
    gram = cross(rows, rows)
    sizes = root(diagonal(gram))
    is_zero = largest(abs(rows), -2) == 0 if backend.possibly_any(sizes == 0) else sizes == 0
    unit = gram / nonzero(sizes) / nonzero(sizes).mT
    unit = unit + diagonal_matrix(backend.cast(is_zero, unit.dtype))
    may_underflow = anywhere(~is_zero & (sizes < precision.tiny**0.25))
    if backend.possibly_any(may_underflow | ~is_sound(unit, precision.well_conditioned)):
        return None
    return backend.cholesky(unit).mT * sizes


def _block_factor(block: Block, how: Standardisation, p: int) -> Array:
    return compress(with_zero_rows(weighted_rows(block, how), p + 1), p)


def _merge_factors(a: Array, b: Array) -> Array:
    return compress(above(a, b), a.shape[-2] - 1)


@compiled
def _as_triangle(
    factor: Array, summary: Summary, multiplier: Array, per_weight: bool, p: int
) -> Triangle:
    xp = namespace(factor)
    sums = summary.sums
    factor = compress(xp.where(sums.squares > 0, factor, 0.0), p)
    factor = factor * xp.sqrt(sums.weight) if per_weight else factor
    units = summary.units
    factor = factor / units.weight**0.5 / (multiplier * units.columns)
    return Triangle(factor, summary.given_mean, sums.weight / units.weight)


@compiled
def merge_triangles(a: Triangle, b: Triangle, p: int) -> Triangle:
    mean, between = merge_means(a.mean, b.mean, a.weight, b.weight)
    factor = compress(above(a.factor, b.factor, between), p)
    return Triangle(factor, two_sum(*mean), a.weight + b.weight)


def summary_of(
    triangle: Triangle,
    count: Array,
    log_weight: Array,
    rounding: Array | float,
    coarse: bool,
    p: int,
    center: bool,
    gram: bool,
) -> Summary:
    """A triangle as the solvers want it: per unit of weight, with its columns in a safe range."""
    summary = _summary_of(triangle, count, log_weight, rounding, p, center, gram)
    # Compiling would make arrays of these two, and the solvers need their values.
    return summary._replace(coarse=coarse, noise=precision_of(count).gram_noise)


@compiled
def _summary_of(
    triangle: Triangle,
    count: Array,
    log_weight: Array,
    rounding: Array | float,
    p: int,
    center: bool,
    gram: bool,
) -> Summary:
    backend = backend_of(count)
    xp = backend.xp
    precision = precision_of(count)
    factor = triangle.factor / xp.sqrt(triangle.weight)
    units = safe_units(largest(abs(above(factor, triangle.mean.high)), -2), precision)
    factor = factor * units
    mean = triangle.mean.scaled(units)
    x = factor[..., :p]
    y = factor[..., p:]
    # The counts may not fit the device's integers, so the caller keeps them.
    tally = backend.full((*count.shape[:-1], 3), 0)
    sums = Sums(
        tally=tally,
        weight=xp.ones_like(count),
        log_weight=log_weight,
        mean=mean,
        squares=column_squares(factor),
        xx=cross(x, x) if gram else None,
        xy=cross(x, y) if y.shape[-1] else None,
    )
    sums, centred = (sums, None) if center else (about_zero(sums), sums._replace(xx=None))
    factor = factor if center else above(factor, mean.high)
    return Summary(
        sums=sums,
        about_mean=centred,
        n=count,
        units=Units(units, 1 / triangle.weight),
        factor=factor,
        noise=precision.gram_noise,
        rounding=rounding,
        coarse=False,
        ok=all_finite(factor),
    )


@compiled
def merge_in_stages(
    a: Triangle, b: Triangle, recent: tuple[Triangle, ...], p: int
) -> tuple[Triangle, Triangle, Array]:
    """The heavier of two, the rest of the rows, and whether those have been merged into it.

    In float32, a long run of light chunks would each round a heavy triangle the same way. So they
    gather in one of their own until it counts for something.
    """
    xp = namespace(a.weight)
    is_first = a.weight >= b.weight
    heavy = tree_map(partial(xp.where, is_first), a, b)
    light = tree_map(partial(xp.where, is_first), b, a)
    for part in recent:
        light = merge_triangles(light, part, p)
    is_due = light.weight >= LEAST_MERGED * heavy.weight
    heavy = tree_map(partial(xp.where, is_due), merge_triangles(heavy, light, p), heavy)
    return heavy, tree_map(lambda array: xp.where(is_due, 0.0, array), light), is_due
