"""Sums by label."""

from .._backend import Array, backend_of, primitive


@primitive
def sums_by_label(values: Array, codes: Array, labels: int) -> Array:
    """Sums of the rows that share each code, from 0 to `labels` - 1.

    The standard has no scatter, so this sorts the rows and takes differences of running sums.
    """
    backend = backend_of(values)
    xp, (*batch, rows, width) = backend.xp, values.shape
    members = xp.reshape(codes, (-1, rows)).shape[0]
    offsets = backend.arange(members)[:, None] * labels
    codes = xp.reshape(xp.where(codes < 0, 0, codes), (members, rows))
    codes = xp.reshape(backend.cast(codes, offsets.dtype) + offsets, (-1,))
    order = xp.argsort(codes)
    ordered = xp.take(xp.reshape(values, (-1, width)), order, axis=0)
    running = xp.cumulative_sum(
        backend.cast(ordered, backend.widest_float), axis=0, include_initial=True
    )
    edges = xp.searchsorted(xp.take(codes, order), backend.arange(members * labels + 1))
    totals = xp.take(running, edges, axis=0)
    return xp.reshape(totals[1:, :] - totals[:-1, :], (*batch, labels, width))
