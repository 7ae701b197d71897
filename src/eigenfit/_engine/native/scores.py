"""The sums of `_engine/primitives/scores.py`, for one response."""

from typing import Any

import numpy as np

from eigenfit._engine.primitives.scores import Scores

from .launch import added, column_panels, labels_of, padded_zeros, rows_of

# Beyond this many columns the projection outweighs the sweeps around it, and BLAS does it as well.
MAX_SCORED_COLUMNS = 200


def score_sums(
    block: Any, scoring: Any, clusters: int, heavy: float, power: float, least: float
) -> Any:
    (how, matrix, offset), y_shift, y_scale, root_weight = scoring
    p = matrix.shape[-2]
    q = matrix.shape[-1] - 2
    if power or block.y.shape[-1] > 1 or p > MAX_SCORED_COLUMNS or block.dtype != np.float64:
        return NotImplemented
    if (job := rows_of(block, matrix, with_y=True)) is None:
        return NotImplemented

    # One product with [x, y, 1] gives the coordinates, the probe's image and the residual.
    operand = padded_zeros(*job.batch, p + 2, q + 2)
    operand[..., :p, : q + 2] = matrix
    operand[..., p + 1 :, : q + 2] = offset
    operand[..., p, q + 1] = -1
    operand[..., q + 1 : q + 2] /= -y_scale
    job = job.given(
        shift=np.concatenate([how.shift, y_shift], axis=-1),
        operand=operand,
        constants=np.concatenate([1 / root_weight, np.full_like(root_weight, heavy)], axis=-1),
        indices=labels_of(block.codes) if clusters else None,
    )
    shape = (2 + (clusters or q), q + 2)
    panels = column_panels(p + 2)
    parts, tallies = job.sums_of_parts("image_sums", panels, 2 * q, shape, pad=True, tally=True)
    sums = added(parts)
    image = sums[..., :1, :q].mT
    gradient = sums[..., 1:2, :q].mT
    products = sums[..., 2:, :q]
    if clusters:
        units = sums[..., 2:, q:]
    else:
        units = added(tallies[..., :2])
        products = np.tril(products) + np.tril(products, -1).mT
    return Scores(products[..., None, :, :], units, gradient, image, tallies[..., 2:].max(axis=-3))
