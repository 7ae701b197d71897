"""Directions of the fit that rest almost wholly on one row or cluster, their home.

For such a direction v, the leak is the weighted sum of squares of X v outside its home. If the
leak is only rounding, v cannot be estimated without the home: it is pivotal. Otherwise the leak
gives one minus the leverage as a sum of squares, with no subtraction from one.

Directions are unit columns. `axes` holds them in whitened coordinates, and `terms` as slopes times
spreads with the value at an anchor last. The anchor lies among the ordinary rows, so that their
distances from it keep their digits however far away an outlier has pulled the mean.
"""

import math
from typing import Any, NamedTuple

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.lstsq.model import (
    Model,
    block_coordinates,
    block_leverage,
    coordinate_map,
    shares,
    term_rows,
    unused_axes,
    with_constant,
)
from eigenfit._core.refinement import Step, refined
from eigenfit._engine.backend import Array, backend_of, compiled, namespace, to_numpy, tree_map
from eigenfit._engine.linalg.factorisations import descending_eigh, inverse_cholesky, is_sound
from eigenfit._engine.linalg.matrices import (
    above,
    anywhere,
    at_most,
    beside,
    count,
    diagonal_matrix,
    nonzero,
    norm,
    ratio,
    root,
    take_sorted,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import Precision, precision_of
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, Standardisation, add_all, times
from eigenfit._engine.primitives.projection import back_project, standardise
from eigenfit._engine.primitives.sums import Sums, merge_sums, shifted_sums
from eigenfit._engine.sources import Source

from .plain import HEAVY


class Directions(NamedTuple):
    axes: Array
    terms: Array
    anchor: Array
    homes: Array | None
    """The mark of each direction's cluster. A row is known by the direction's size there."""
    active: Array
    """False for the columns that only fill the shape."""
    is_pivotal: Array
    leak: Array
    """Relative to the sum of squares at home: (1 - h) / h for a row of leverage h."""


class Leak(NamedTuple):
    inside: Array
    outside: Array
    overlaps: Array | None
    """For clusters: the products of the directions with each other, outside their homes."""
    gradient: Array
    cleaned: Array
    """The leak once entries at the level of noise are set to zero..."""
    rounding: Array
    """...and how much of that rounding could explain."""


def _slots(needed: Array, most: int) -> int:
    """Room for the member of a batch that needs most, or for `most` if that cannot be read."""
    return int(to_numpy(needed).max()) if backend_of(needed).is_concrete(needed) else most


def most_heavy(coordinates: int) -> int:
    """The leverages add up to the number of coordinates, so only this many can be heavy."""
    return math.ceil(coordinates / HEAVY)


def _settle(source: Source, model: Model, found: Any, marks: Array | None) -> Directions:
    eps = source.rounding

    def step(old: Step[Directions]) -> Step[Directions]:
        leak = source.reduce(_block_leak, add_all, model, old.value, marks, eps)
        return _improve(old.value, leak, model)

    light = source.reduce(_block_anchor, add_all, model)
    start = _start(found, light, model)
    return refined(step, Step(start, start.leak, start.active)).value


def heaviest_rows(source: Source, model: Model, how_many: Array) -> Array:
    """The weighted coordinates of at least that many rows, those of highest leverage."""
    slots = _slots(how_many, most_heavy(model.whitener.shape[-1] + 1))
    return source.reduce(_block_heaviest, _merge_heaviest, model, slots)


def heavy_rows(source: Source, model: Model, how_many: Array) -> Directions:
    """The directions of the rows whose leverage is near one."""
    return _settle(source, model, _row_axes(heaviest_rows(source, model, how_many)), None)


def may_rest_on_a_cluster(source: Source, model: Model) -> bool:
    """A test in one pass, which clears most designs that have few clusters for their columns.

    A direction that lies almost wholly in one cluster does so in the odd ones, or in the even ones.
    """
    if not source.is_concrete:
        return True
    odd = source.in_blocks_of().reduce(_block_odd_sums, merge_sums)
    return source.backend.possibly_any(~_is_shared(odd, model))


def _block_odd_sums(block: Block) -> Sums:
    is_odd = backend_of(block.codes).cast(block.codes % 2, block.dtype)
    return shifted_sums(block._replace(y=None, weights=times(is_odd, block.weights)), True)


@compiled
def _is_shared(part: Sums, model: Model) -> Array:
    """Whether both these rows and the others have clearly more than a leak of every direction."""
    assert part.xx is not None
    backend = backend_of(part.xx)
    precision = precision_of(part.xx)
    to_coordinates = coordinate_map(model)
    axes = to_coordinates.folded().matrix
    mean = to_coordinates.apply(part.mean.high) + part.mean.low @ axes
    gram = (axes.mT @ part.xx @ axes + part.weight * mean.mT * mean) / model.root_weight**2
    gram = gram + diagonal_matrix(unused_axes(model)) / 2
    least = 2 * (1 - HEAVY) + precision.gram_noise * norm(model.whitener) ** 2 * gram.shape[-1]
    others = backend.eye(gram.shape[-1], gram.dtype) - gram
    may_underflow = anywhere((model.spread * model.root_weight) ** 2 < precision.tiny**0.5)
    return is_sound(gram, least) & is_sound(others, least) & ~may_underflow


def heavy_clusters(source: Source, model: Model, leverage: Array) -> Directions:
    """The directions that lie almost wholly within one cluster."""
    marks = _mark_clusters(leverage)
    source = source.in_blocks_of()
    grams = source.reduce(_block_marked_gram, add_all, model, marks)
    sorted_by_home = _marked_axes(grams, model)
    overlaps = source.reduce(_block_overlaps, add_all, model, marks, *sorted_by_home)
    found = _cluster_axes(*sorted_by_home, overlaps)
    slots = max(1, _slots(count(found[2]), overlaps.shape[-1]))
    return _settle(source, model, tree_map(lambda a: a[..., :slots], found), marks)


def _block_anchor(block: Block, model: Model) -> tuple[Array, Array]:
    """The weighted sum of the rows that are not heavy, and their weight."""
    is_heavy = block_leverage(block, model) > HEAVY
    light = namespace(is_heavy).where(is_heavy, 0.0, shares(block, model))
    return back_project(block, Standardisation(), light).mT, total(light)


def _longest(rows: Array, slots: int) -> Array:
    rows = with_zero_rows(rows, slots)
    order = namespace(rows).argsort(-total(rows * rows, -1), axis=-2)
    return take_sorted(rows, order[..., :slots, :], -2)


def _block_heaviest(block: Block, model: Model, slots: int) -> Array:
    return _longest(block_coordinates(block, model) * root(shares(block, model)), slots)


def _merge_heaviest(a: Array, b: Array) -> Array:
    return _longest(above(a, b), a.shape[-2])


@compiled
def _row_axes(heaviest: Array) -> tuple[Array, None, Array]:
    lengths = norm(heaviest, -1).mT
    return ratio(heaviest.mT, lengths), None, lengths**2 > HEAVY


@compiled
def _mark_clusters(leverage: Array) -> Array:
    """1, 2, ... for the clusters whose leverages sum to about one or more, and 0 for the rest."""
    backend = backend_of(leverage)
    heavy = backend.cast(leverage > HEAVY, leverage.dtype)
    return heavy * backend.xp.cumulative_sum(heavy, axis=-2)


def _marks_of(block: Block, marks: Array) -> Array:
    backend = backend_of(marks)
    codes = block.codes
    codes = backend.cast(backend.xp.where(codes < 0, 0, codes), backend.arange(0).dtype)
    return backend.xp.take_along_axis(marks, codes, axis=-2)


def _block_marked_gram(block: Block, model: Model, marks: Array) -> tuple[Array, Array]:
    rows = block_coordinates(block, model) * shares(block, model) ** 0.5
    return cross(rows, rows), cross(rows, rows * _marks_of(block, marks))


@compiled
def _marked_axes(grams: tuple[Array, Array], model: Model) -> tuple[Array, Array]:
    """Sort the directions by home with one decomposition, instead of one for each cluster.

    With every row weighted by its cluster's mark, a direction that lives in one cluster is an
    eigenvector of the Gram matrix, and the mark is its eigenvalue.
    """
    whitener = inverse_cholesky(grams[0] + diagonal_matrix(unused_axes(model)))
    values, vectors = descending_eigh(whitener.mT @ grams[1] @ whitener)
    return whitener @ vectors.mT, namespace(values).round(values.mT)


def _block_overlaps(block: Block, model: Model, marks: Array, axes: Array, homes: Array) -> Array:
    values = block_coordinates(block, model) @ axes * shares(block, model) ** 0.5
    outside = namespace(values).where(_marks_of(block, marks) == homes, 0.0, values)
    return cross(outside, outside)


@compiled
def _cluster_axes(axes: Array, homes: Array, overlaps: Array) -> tuple[Array, Array, Array]:
    """Among the directions of each home, those that leak least. The heavy ones come first."""
    xp = namespace(axes)
    # Leaks lie between zero and one, so adding twice the mark keeps different homes from mixing.
    blocks = xp.where(homes == homes.mT, overlaps, 0.0) + diagonal_matrix(2 * homes)
    values, vectors = descending_eigh(blocks)
    homes = xp.round((values.mT - 0.5) / 2)
    active = (values.mT - 2 * homes < 1 - HEAVY) & (homes > 0)
    order = xp.argsort(xp.astype(~active, xp.int8), axis=-1)
    return tree_map(lambda a: take_sorted(a, order, -1), (axes @ vectors.mT, homes, active))


@compiled
def _start(
    found: tuple[Array, Array | None, Array], light: tuple[Array, Array], model: Model
) -> Directions:
    axes, homes, active = found
    backend = backend_of(model.whitener)
    xp = backend.xp
    anchor = ratio(*light) * float(model.has_intercept)
    axes = xp.where(active, axes, 0.0)
    return Directions(
        axes=axes,
        terms=term_rows(model, anchor) @ axes,
        anchor=anchor,
        homes=homes,
        active=active,
        is_pivotal=xp.zeros_like(active),
        leak=xp.full_like(axes[..., :1, :], xp.inf),
    )


def _noise(model: Model) -> Array:
    """The relative error of a direction found by the steps above."""
    precision = precision_of(model.whitener)
    estimate = precision.gram_noise * (model.whitener.shape[-1] + 1) * (1 + norm(model.whitener))
    return at_most(estimate, 4 * precision.eps**0.5)


def _significant(directions: Directions, model: Model, level: Array | float) -> Array:
    """The terms of each direction, with zeros for those below `level` of their standard error."""
    floor = level * norm(term_rows(model, directions.anchor), -1)
    terms = directions.terms
    return namespace(terms).where(abs(terms) > floor, terms, 0.0)


def block_values(block: Block, model: Model, directions: Directions) -> tuple[Array, Array]:
    """The weighted rows about the anchor, and the value of each direction at each of them."""
    how = Standardisation(directions.anchor, None, 1 / model.spread)
    rows = with_constant(standardise(block, how), model) * shares(block, model) ** 0.5
    return rows, rows @ directions.terms


def at_home(values: Array) -> Array:
    """For directions that belong to rows, from their values."""
    return values * values > 0.5


def _block_leak(
    block: Block, model: Model, directions: Directions, marks: Array | None, eps: Array | float
) -> Leak:
    xp = namespace(model.spread)
    rows, values = block_values(block, model, directions)
    home = at_home(values) if marks is None else _marks_of(block, marks) == directions.homes

    def away(array: Array) -> Array:
        return xp.where(home, 0.0, array)

    outside = away(values)
    noise = _noise(model)
    cleaned = _significant(directions, model, noise)
    # The rule for rank, with the columns measured outside the home alone.
    given = abs(standardise(block, Standardisation(multiplier=1 / model.spread)))
    given = given * (shares(block, model) ** 0.5 * rank_threshold(eps, given.shape[-1]))
    errors = noise * abs(rows) + beside(given, xp.zeros_like(given[..., :1]))
    return Leak(
        inside=total((values - outside) ** 2, -2),
        outside=total(outside * outside, -2),
        overlaps=None if marks is None else cross(outside, outside),
        gradient=cross(rows, outside),
        cleaned=total(away(rows @ cleaned) ** 2, -2),
        rounding=total(away(errors**2 @ cleaned**2), -2),
    )


@compiled
def _improve(old: Directions, sums: Leak, model: Model) -> Step[Directions]:
    """A step of the power method on the home's Gram matrix, written through the rows outside it.

    Those rows' values are small and have full relative accuracy, which the step passes on.
    """
    backend = backend_of(old.axes)
    xp = backend.xp
    basis = term_rows(model, old.anchor)
    # A row that is heavy by its weight alone may leave no term above the noise, and decides none.
    has_terms = xp.any(_significant(old, model, _noise(model)) != 0, axis=-2, keepdims=True)
    is_pivotal = old.is_pivotal | (old.active & has_terms & (sums.cleaned <= sums.rounding))
    moving = old.active & ~is_pivotal
    leak = ratio(sums.outside, sums.inside)
    step = xp.where(moving, basis.mT @ sums.gradient, 0.0)
    # The step shortens a direction by its leak, and this puts its size at home back to one.
    scale = xp.where(moving, 1 + leak, 1.0) / nonzero(xp.sqrt(sums.inside))
    axes = (old.axes - step) * scale
    terms = (old.terms - basis @ step) * scale
    if sums.overlaps is not None and old.homes is not None:
        # A pivotal direction can be mixed with a leakier one of the same home. Take that out.
        index = backend.arange(leak.shape[-1])
        leakier = (leak.mT > leak) | ((leak.mT == leak) & (index[:, None] < index))
        pairs = leakier & (old.homes == old.homes.mT) & moving & moving.mT
        mixing = xp.where(pairs, ratio(sums.overlaps, sums.outside.mT) * scale / scale.mT, 0.0)
        axes = axes - axes @ mixing
        terms = terms - terms @ mixing
    new = old._replace(axes=axes, terms=terms, is_pivotal=is_pivotal, leak=leak)
    # A leak that no longer halves is the direction's own.
    return Step(new, leak, moving & (2 * leak < old.leak))


def at_zero(terms: Array, anchor: Array, model: Model) -> Array:
    """Terms with the intercept last, in place of the value at the anchor."""
    slopes = terms[..., :-1, :]
    intercept = terms[..., -1:, :] - (anchor / model.spread) @ slopes
    return above(slopes, intercept)


@compiled
def decided_terms(directions: Directions, model: Model, data: Precision) -> tuple[Array, Array]:
    """Which terms depend on a pivotal direction, as a column, and those directions."""
    xp = namespace(directions.axes)
    # Below this, the part of a term's variance that is missed is less than its rounding.
    level = data.eps**0.5
    terms = xp.where(directions.is_pivotal, _significant(directions, model, level), 0.0)
    cancelling = at_zero(xp.abs(terms), -xp.abs(directions.anchor), model)
    decided = xp.abs(at_zero(terms, directions.anchor, model)) > level * cancelling
    pivotal = xp.where(directions.is_pivotal, directions.axes, 0.0)
    return xp.any(decided, axis=-1, keepdims=True), pivotal
