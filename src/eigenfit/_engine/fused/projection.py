"""The products of `_engine/primitives/projection.py`."""

from typing import Any

from eigenfit._engine.backend import Array, backend_of, leaves
from eigenfit._engine.linalg.matrices import above
from eigenfit._engine.primitives import projection as standard
from eigenfit._engine.primitives.blocks import Block, Projection

from .launch import (
    MAX_TILE_COLUMNS,
    PATCH_ORDER,
    Tiling,
    fusing,
    in_type,
    is_of_width,
    is_plain,
    joined_columns,
    joins_y,
    may_copy,
    uses_tensor_cores,
    variables,
)
from .trials import Form, Trial, example_standardisation, replaces, whole_numbers

# Without tensor cores, cuBLAS makes more images than this faster, though it needs a copy.
MAX_PLAIN_IMAGES = 16


def _in_tiles(block: Block, images: int) -> bool:
    most = MAX_TILE_COLUMNS if uses_tensor_cores(block) else MAX_PLAIN_IMAGES
    return bool(variables(block) <= MAX_TILE_COLUMNS and images <= most)


def _suits(block: Block, projection: Projection) -> bool:
    batch = block.x.shape[:-2]
    is_alike = len(batch) < 2 and all(a.shape[:-2] in ((), batch) for a in leaves(projection))
    how, matrix, offset = projection
    columns, images = matrix.shape[-2:]
    is_whole = is_of_width(how, columns) and is_of_width(offset, images)
    if not (images and is_alike and is_whole and is_plain(block)):
        return False
    if _in_tiles(block, images):
        return True
    only_casts = not block.reading or (block.weights is None and not joins_y(block))
    return only_casts and how.shift is not None and not batch and may_copy(block)


def example_projection(columns: int, images: int) -> Projection:
    matrix = whole_numbers(columns + 1, images)
    return Projection(example_standardisation(columns), matrix[1:], matrix[:1])


def _example(block: Any, images: int, is_joined: bool) -> tuple[Any, ...]:
    block = block._replace(weights=None, reading=block.reading._replace(join_y=is_joined))
    return block, example_projection(variables(block), images)


def _others(block: Block, projection: Projection) -> tuple[int, bool]:
    """Any number of images up to a whole patch takes the same steps."""
    patches = -(-projection.matrix.shape[-1] // PATCH_ORDER)
    images = min(patches * PATCH_ORDER, MAX_TILE_COLUMNS + PATCH_ORDER) - 1
    return images, variables(block) > block.x.shape[-1]


@replaces(standard.project, _suits, Trial(_example, _others, Form(others=(2, False))))
def _project(block: Block, projection: Projection) -> Array:
    backend = backend_of(block.x)
    images = projection.matrix.shape[-1]
    projection = in_type(projection, block.dtype)
    if not _in_tiles(block, images):
        how, matrix, offset = projection.folded()
        shifted = fusing(block.x).joined_rows(block.x, None, how.shift, None, block.dtype)
        last = backend.xp.zeros_like(matrix[:1, :])
        return shifted @ above(matrix, last if offset is None else last + offset)
    out = backend.empty((*block.x.shape[:-1], images), block.dtype)
    # Weights matter only to a raw block, in which they drop rows.
    block = block._replace(weights=block.weights if block.reading else None)
    block = block if joins_y(block) else block._replace(y=None)
    Tiling.of(block, joined_columns(block)).launch("project", *projection.how, *projection[1:], out)
    return out
