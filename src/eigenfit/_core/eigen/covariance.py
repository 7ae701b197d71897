"""The covariance matrix itself."""

from eigenfit._core.summary.solve import Summary, rows_behind, summarise
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace
from eigenfit._engine.linalg.symmetric import exactly_symmetric, symmetric_product
from eigenfit._engine.operators import scaled_gram
from eigenfit._engine.primitives.blocks import Units
from eigenfit._engine.primitives.projection import standardise, weighted_rows
from eigenfit._engine.sources import Source, UnusableDataError

from .derivative import linearised_covariance
from .standardise import representable, variance_factor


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
    rows = rows if summary.units.are_plain else rows.widened()
    how = how._replace(multiplier=multiplier).in_dtype(rows.reading.dtype)
    scaled = rows.gather(weighted_rows, how) if rows.weighted else rows.gather(standardise, how)
    return _from_rows(scaled, dtype)


def has_covariance(summary: Summary, dtype: DType) -> Array:
    """One that `dtype` can hold."""
    return _factors(summary, dtype)[2]


@compiled
def _factors(summary: Summary, dtype: DType) -> tuple[Array, Array, Array]:
    """What to multiply the sums by, or else the rows, and whether `dtype` can hold the matrix."""
    xp = namespace(summary.n)
    squares = summary.sums.squares
    factor = variance_factor(summary)
    units = summary.units.columns
    ok = summary.ok & representable(squares * factor / units / units, squares > 0, dtype)
    factor = xp.where(ok[..., None, None], factor, xp.nan)
    return factor, xp.sqrt(factor) / units, ok


@compiled
def _from_sums(xx: Array, factor: Array, units: Units, dtype: DType) -> Array:
    backend = backend_of(xx)
    matrix = scaled_gram(xx * factor, None if units.are_plain else 1 / units.columns)
    return backend.cast(exactly_symmetric(matrix), dtype)


@compiled
def _from_rows(scaled: Array, dtype: DType) -> Array:
    return symmetric_product(backend_of(scaled).cast(scaled, dtype))
