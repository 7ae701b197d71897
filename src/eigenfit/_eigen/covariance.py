"""The covariance matrix itself."""

from .._backend import Array, DType, backend_of, compiled
from .._primitives.blocks import times
from .._primitives.projection import weighted_rows
from .._sources import Source
from .._summary.solve import Summary, UnusableDataError, rows_behind, summarise
from .derivative import linearised_covariance
from .operators import scaled_gram
from .standardise import representable, variance_factor


def covariance_matrix(source: Source) -> Array:
    def from_rows(rows: Source) -> Array:
        summary = summarise(rows, center=True, gram=rows.columns <= rows.rows, min_rows=2)
        return solve_covariance(summary, rows, rows.dtype)

    return source.differentiably(from_rows, linearised_covariance)


def solve_covariance(summary: Summary, rows: Source | None, dtype: DType) -> Array:
    centred = None
    if summary.sums.xx is None:
        rows, how = rows_behind(summary, rows, summary.sums.squares.shape[-1])
        centred = rows.widened().gather(weighted_rows, how)
    matrix, ok = _covariance(summary, centred, dtype)
    if backend_of(ok).known_any(~ok):
        raise UnusableDataError
    return matrix


@compiled
def _covariance(summary: Summary, centred: Array | None, dtype: DType) -> tuple[Array, Array]:
    """From the sums or the `centred` rows. Also whether `dtype` can hold it."""
    backend, squares, factor = backend_of(summary.n), summary.sums.squares, variance_factor(summary)
    xp, back = backend.xp, None if summary.units is None else 1 / summary.units
    ok = summary.ok & representable(times(times(squares * factor, back), back), squares > 0, dtype)
    factor = xp.where(ok[..., None, None], factor, xp.nan)
    if centred is not None:
        # Wide rows are smaller than their product, so all the scaling is done on them.
        rows = backend.cast(centred * times(xp.sqrt(factor), back), dtype)
        return rows.mT @ rows, ok
    assert summary.sums.xx is not None
    matrix = scaled_gram(summary.sums.xx * factor, back)
    if not backend.symmetric_gram:
        matrix = xp.tril(matrix) + xp.tril(matrix, k=-1).mT
    return backend.cast(matrix, dtype), ok
