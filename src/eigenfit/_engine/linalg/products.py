"""Sums over many rows, taken in short runs so that rounding cannot build up.

Adding the same value again and again rounds the same way each time. On counts, indicators or
repeated rows, the error of one long sum therefore grows with its length, not its square root.
"""

from collections.abc import Callable

from eigenfit._engine.backend import Array, backend_of, take_rows

from .precision import widened

# BLAS sums a thin product from end to end, so it gets runs this short.
SHORT_RUN = 256
# It cuts a large product into such runs itself, but a GPU library need not.
LONG_RUN = 2048
# A product with at most this many entries, or columns on one side, is thin.
THIN_ENTRIES = 1024
THIN_COLUMNS = 4
# Runs are added this many at a time.
FAN_IN = 16


def add_runs(parts: Array) -> Array:
    """Sum along the third axis from the end, as a tree."""
    xp = backend_of(parts).xp
    *batch, runs, rows, columns = parts.shape
    if runs <= FAN_IN:
        return xp.sum(parts, axis=-3)
    whole = runs - runs % FAN_IN
    groups = xp.reshape(parts[..., :whole, :, :], (*batch, whole // FAN_IN, FAN_IN, rows, columns))
    result = add_runs(xp.sum(groups, axis=-3))
    return result if whole == runs else result + xp.sum(parts[..., whole:, :, :], axis=-3)


def _in_runs(reduce: Callable[..., Array], run: int, *arrays: Array) -> Array:
    """`reduce(*arrays)`, a sum over rows, in the widest float."""
    backend = backend_of(arrays[0])
    rows = arrays[0].shape[-2]
    if rows < 2 * run:
        return widened(reduce(*arrays))
    whole = rows - rows % run
    shapes = ((*a.shape[:-2], whole // run, run, a.shape[-1]) for a in arrays)
    runs = map(backend.xp.reshape, take_rows(arrays, 0, whole), shapes)
    result = add_runs(widened(reduce(*runs)))
    if whole == rows:
        return result
    return result + _in_runs(reduce, run, *(a[..., whole:, :] for a in arrays))


def cross(a: Array, b: Array) -> Array:
    """`a.mT @ b`, in the widest float."""
    backend = backend_of(a)
    widths = (a.shape[-1], b.shape[-1])
    is_thin = widths[0] * widths[1] <= THIN_ENTRIES or min(widths) <= THIN_COLUMNS
    # The runs' results must not outgrow the rows they come from.
    run = SHORT_RUN if is_thin else max(LONG_RUN, 2 * min(widths))
    return _in_runs(lambda a, b: backend.matmul(a.mT, b), run, a, b)


def column_sums(values: Array) -> Array:
    return cross(backend_of(values).full((values.shape[-2], 1), 1.0, values.dtype), values)


def column_squares(values: Array) -> Array:
    return _in_runs(backend_of(values).column_squares, SHORT_RUN, values)
