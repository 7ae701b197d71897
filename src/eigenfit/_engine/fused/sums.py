"""The sums of `_engine/primitives/sums.py`."""

import math
from typing import Any, cast

from eigenfit._engine.backend import Array, backend_of, merge_in_order, spans, tree_map
from eigenfit._engine.backend.kernels import FUSED_PRIMITIVES
from eigenfit._engine.linalg.double_word import as_double_word
from eigenfit._engine.linalg.matrices import diagonal
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.linalg.products import LONG_RUN, cross
from eigenfit._engine.primitives import sums as standard
from eigenfit._engine.primitives.blocks import Block, Projection, Reading, Standardisation, add_all
from eigenfit._engine.primitives.projection import project
from eigenfit._engine.primitives.sums import MAX_SHIFTS, Sums, centred_sums, far_from_shift

from .launch import (
    MAX_TILE_COLUMNS,
    Tiling,
    added_parts,
    fusing,
    in_type,
    is_of_width,
    is_plain,
    is_thin_matrix,
    joined_columns,
    may_copy,
    variables,
)
from .trials import Trial, example_standardisation, replaces

# The shift is the mean of about this many rows, and is checked afterwards.
SHIFT_ROWS = 256
# Below this order, the one triangle of a run of rows is too little work to occupy a device. All the
# runs are then multiplied at once, in full.
MIN_TRIANGLE_ORDER = 512


def _tiled_products(block: Block, how: Standardisation, order: int) -> Array:
    backend = backend_of(block.x)
    batch = block.x.shape[:-2]
    members = math.prod(batch)
    tiling = Tiling.of(block, order)
    parts = backend.full((members * tiling.parts * tiling.groups, order, order), 0.0)
    tiling.launch("gram", *in_type(how, block.dtype), parts)
    half = backend.xp.reshape(added_parts(parts, members), (*batch, order, order))
    return half + half.mT


def _wide_products(block: Block, shift: Any) -> Array:
    """By cuBLAS, from a copy."""
    xp = backend_of(block.x).xp
    device = fusing(block.x)
    roots = None if block.weights is None else in_type(xp.sqrt(block.weights), block.dtype)
    rows = device.joined_rows(block.x, block.y, shift, roots, block.dtype)
    length, order = rows.shape
    if order < MIN_TRIANGLE_ORDER:
        return cross(rows, rows)
    runs = (rows[start:stop, :] for start, stop in spans(length, max(LONG_RUN, 2 * order)))
    lower = merge_in_order(add_all, (widened(device.lower_product(run)) for run in runs))
    return lower + xp.tril(lower, k=-1).mT


def _suits_sums(block: Block, gram: bool) -> bool:
    if not is_plain(block) or block.x.ndim > 3:
        return False
    if joined_columns(block) < MAX_TILE_COLUMNS:
        # Products that were not asked for come free on tensor cores.
        return gram or fusing(block.x).has_tensor_cores
    # Otherwise most of the products would be between responses.
    is_mostly_x = joined_columns(block) <= 2 * variables(block) + 1
    return gram and is_mostly_x and block.x.ndim == 2 and may_copy(block)


def _with_one_mean(sums: Sums) -> Sums:
    """The shift is a matter of choice."""
    return sums._replace(mean=as_double_word(sums.mean.high + sums.mean.low))


SUMS_TRIAL = Trial(lambda block: (block, True), comparable=_with_one_mean)


@replaces(standard.shifted_sums, _suits_sums, SUMS_TRIAL)
def _sums_in_place(block: Block, gram: bool) -> Sums:
    backend = backend_of(block.x)
    p = variables(block)
    q = joined_columns(block)
    stride = max(block.x.shape[-2] // SHIFT_ROWS, 1)
    some = tree_map(lambda array: array[..., ::stride, :], block[:3])
    sample = Block(*some, reading=block.reading).read()
    shift = standard.shift_of(sample.values, sample.weights)
    tally, log_weight = standard.tally_of(block)

    for _ in range(MAX_SHIFTS):
        if q < MAX_TILE_COLUMNS:
            products = _tiled_products(block, Standardisation(shift), q + 1)
        else:
            products = _wide_products(block, shift)
        sums = centred_sums(
            tally=tally,
            weight=products[..., q:, q:],
            log_weight=log_weight,
            shift=widened(shift),
            sums=products[..., q:, :q],
            squares=diagonal(products)[..., :q],
            xx=products[..., :p, :p] if gram else None,
            yx=products[..., p:q, :p] if q > p else None,
        )
        if not backend.known_any(far_from_shift(sums)):
            break
        shift = backend.cast(sums.mean.high + sums.mean.low, block.dtype)
    return sums


def _shifted_sums(block: Block, gram: bool) -> Any:
    """Also of rows that reading projects, for which one kernel writes what the other reads."""
    reading = block.reading
    if reading and [*map(type, reading.steps)] == [Projection] and may_copy(block):
        plain = block._replace(reading=reading._replace(steps=()))
        if is_plain(plain):
            images = project(plain, cast(Projection, reading.steps[0]))
            y = None if reading.join_y else block.y
            block = Block(images, y, block.weights, reading=Reading(reading.dtype))
    return _sums_in_place(block, gram)


FUSED_PRIMITIVES["shifted_sums"] = _shifted_sums


def _suits_gram(block: Block, how: Standardisation) -> bool:
    return is_thin_matrix(block, how) and is_of_width(how, block.x.shape[-1])


GRAM_TRIAL = Trial(lambda block: (block, example_standardisation(block.x.shape[-1])))


@replaces(standard.gram_matrix, _suits_gram, GRAM_TRIAL)
def _gram_matrix(block: Block, how: Standardisation) -> Array:
    return _tiled_products(block._replace(y=None), how, block.x.shape[-1])
