"""The covariance matrix itself."""

from eigenfit._core.summary.solve import Summary, rows_behind, summarise
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace, spans
from eigenfit._engine.linalg.matrices import above, beside
from eigenfit._engine.primitives.blocks import times
from eigenfit._engine.primitives.projection import standardise, weighted_rows
from eigenfit._engine.sources import Source, UnusableDataError

from .derivative import linearised_covariance
from .operators import scaled_gram
from .standardise import representable, variance_factor

# Panels save arithmetic but must be copied together. That pays with this many rows, and while the
# matrix is small enough for the copies to need no fresh pages of memory.
PANELS, MIN_PANEL_ROWS, MAX_PANELLED = 4, 128, 2500


def covariance_matrix(source: Source) -> Array:
    def from_rows(rows: Source) -> Array:
        summary = summarise(rows, center=True, gram=rows.columns <= rows.rows, min_rows=2)
        return solve_covariance(summary, rows, rows.dtype)

    return source.differentiably(from_rows, linearised_covariance)


def solve_covariance(summary: Summary, rows: Source | None, dtype: DType) -> Array:
    factor, multiplier, ok = _factors(summary, dtype)
    if backend_of(ok).known_any(~ok):
        raise UnusableDataError
    if summary.sums.xx is not None:
        return _from_sums(summary.sums.xx, factor, summary.units, dtype)
    # Wide rows are smaller than their product, so all the scaling is done on them.
    rows, how = rows_behind(summary, rows, summary.sums.squares.shape[-1])
    rows = rows if summary.units is None else rows.widened()
    how = how._replace(multiplier=multiplier).in_dtype(rows.reading.dtype)
    scaled = rows.gather(weighted_rows, how) if rows.weighted else rows.gather(standardise, how)
    return _from_rows(scaled, dtype)


@compiled
def _factors(summary: Summary, dtype: DType) -> tuple[Array, Array, Array]:
    """What to multiply the sums by, or else the rows, and whether `dtype` can hold the matrix."""
    xp, squares, factor = namespace(summary.n), summary.sums.squares, variance_factor(summary)
    back = None if summary.units is None else 1 / summary.units
    ok = summary.ok & representable(times(times(squares * factor, back), back), squares > 0, dtype)
    factor = xp.where(ok[..., None, None], factor, xp.nan)
    return factor, times(xp.sqrt(factor), back), ok


@compiled
def _from_sums(xx: Array, factor: Array, units: Array | None, dtype: DType) -> Array:
    backend = backend_of(xx)
    matrix = scaled_gram(xx * factor, None if units is None else 1 / units)
    if not backend.symmetric_gram:
        matrix = backend.xp.tril(matrix) + backend.xp.tril(matrix, k=-1).mT
    return backend.cast(matrix, dtype)


@compiled
def _from_rows(scaled: Array, dtype: DType) -> Array:
    backend, (n, p) = backend_of(scaled), scaled.shape[-2:]
    rows = backend.cast(scaled, dtype)
    if backend.symmetric_gram or backend.accelerator or not MIN_PANEL_ROWS <= n < p <= MAX_PANELLED:
        return rows.mT @ rows
    # A library with no symmetric product is given only the panels of one triangle to multiply.
    panels = [rows[..., start:stop] for start, stop in spans(p, -(-p // PANELS))]
    lower = [[a.mT @ b for b in panels[: i + 1]] for i, a in enumerate(panels)]
    strips = (
        beside(*row, *(later[i].mT for later in lower[i + 1 :])) for i, row in enumerate(lower)
    )
    return above(*strips)
