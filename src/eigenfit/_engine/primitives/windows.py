"""Sums over every window of consecutive rows, with nothing subtracted.

The rows are cut into stretches of one window's length. A window is then the end of one stretch and
the start of the next, and two running sums give them all (van Herk 1992). A row reaches only the
sums of the windows that hold it.
"""

from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.matrices import beside, nonzero
from eigenfit._engine.linalg.products import SHORT_RUN

from .blocks import Block, times
from .sums import Sums, centred_sums


def _with_zeros(terms: Array, length: int) -> Array:
    shape = (*terms.shape[:-1], length - terms.shape[-1])
    return beside(terms, backend_of(terms).full(shape, 0.0, terms.dtype)) if shape[-1] else terms


def _running(terms: Array) -> Array:
    """Along the last axis, in short runs, so that rounding does not build up."""
    xp = namespace(terms)
    *others, length = terms.shape
    if length < 2 * SHORT_RUN:
        return xp.cumulative_sum(terms, axis=-1)
    runs = -(-length // SHORT_RUN)
    within = _running(xp.reshape(_with_zeros(terms, runs * SHORT_RUN), (*others, runs, SHORT_RUN)))
    before = beside(xp.zeros_like(within[..., :1, 0]), _running(within[..., :-1, -1]))
    return xp.reshape(within + before[..., None], (*others, -1))[..., :length]


def _in_windows(terms: Array, length: int) -> Array:
    """For the windows that end in the last `length` terms, as (windows, rows, columns).

    The windows stay the fast axis, so that the solver's loops are long.
    """
    xp = namespace(terms)
    sums = _running(terms[..., -length:])
    if terms.shape[-1] > length:
        earlier = _running(xp.flip(terms[..., :-length], axis=-1))
        sums = sums + _with_zeros(xp.flip(earlier, axis=-1), length)
    return xp.moveaxis(xp.reshape(sums, (*sums.shape[:2], -1)), -1, 0)


def middle_of_three(block: Block) -> Array:
    """For a batch of three rows each: the median of every column, which no one wild row moves."""
    values = beside(*block.values)
    return namespace(values).sort(values, axis=-2)[..., 1:2, :]


def window_sums(block: Block, shift: Array, tally: Array, length: int) -> Sums:
    """The block is a batch of stretches, each after none or `length - 1` of the rows before it.

    Each has a `shift` that is near its windows' means.
    """
    backend = backend_of(shift)
    xp = backend.xp
    p = block.x.shape[-1]
    z = backend.compact(xp.moveaxis(beside(*block.values) - shift, -1, 0))
    weights = None if block.weights is None else block.weights[None, :, :, 0]
    weighted = times(z, weights)

    if weights is None:
        weight = backend.cast(tally[..., 1:2], z.dtype)
        log_weight = 0 * weight
    else:
        both = _in_windows(xp.stack([weights, xp.log(nonzero(weights))], axis=1), length)
        weight, log_weight = both[..., :1], both[..., 1:]
    products = _in_windows(z[:, None, ...] * weighted[None, :p, ...], length)
    squares = backend.diagonal(products[:, :p, :])[:, None, :]
    has_y = z.shape[0] > p
    if has_y:
        squares = beside(squares, _in_windows((z[p:, ...] * weighted[p:, ...])[None, ...], length))
    shifts = xp.broadcast_to(xp.moveaxis(shift, -1, 0), (*z.shape[:2], length))
    return centred_sums(
        tally=tally,
        weight=weight,
        log_weight=log_weight,
        shift=xp.reshape(shifts, (z.shape[0], -1)).mT[:, None, :],
        sums=_in_windows(weighted[None, ...], length),
        squares=xp.moveaxis(backend.compact(xp.moveaxis(squares, 0, -1)), -1, 0),
        xx=products[:, :p, :],
        yx=products[:, p:, :] if has_y else None,
    )
