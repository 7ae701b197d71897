"""Gram matrices that are symmetric to the last bit, in any library."""

from eigenfit._engine.backend import Array, backend_of, spans

from .matrices import above, beside

# Panels save arithmetic but must be copied together. That pays with this many rows, and while the
# matrix is small enough for the copies to need no fresh pages of memory.
PANELS = 4
MIN_PANEL_ROWS = 128
MAX_PANELLED = 2500


def exactly_symmetric(gram: Array) -> Array:
    """For one that the backend has summed."""
    backend = backend_of(gram)
    if backend.symmetric_gram:
        return gram
    return backend.xp.tril(gram) + backend.xp.tril(gram, k=-1).mT


def symmetric_product(rows: Array) -> Array:
    """`rows.mT @ rows`."""
    backend = backend_of(rows)
    n, p = rows.shape[-2:]
    if backend.symmetric_gram or backend.accelerator or not MIN_PANEL_ROWS <= n < p <= MAX_PANELLED:
        return backend.own_product(rows)
    # A library with no symmetric product is given only the panels of one triangle to multiply.
    panels = [rows[..., start:stop] for start, stop in spans(p, -(-p // PANELS))]
    lower = [[a.mT @ b for b in panels[: i + 1]] for i, a in enumerate(panels)]
    strips = (
        beside(*row, *(later[i].mT for later in lower[i + 1 :])) for i, row in enumerate(lower)
    )
    return above(*strips)
