"""Omitting each column that is a combination of those before it, as R's `lm` does."""

from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.linalg.matrices import above, beside, diagonal_matrix, norm, ratio
from eigenfit._engine.linalg.precision import precision_of

from .equilibrate import Equations, rank_threshold


def leading_whitener(factor: Array, equations: Equations, aliasing: Aliasing) -> Array:
    """W, with zeros in the row and the column of each column of x that is omitted.

    That is each of which the earlier ones leave no more than rounding could, by the rule for rank.
    """
    backend = backend_of(factor)
    rows, p = factor.shape[-2:]
    own, shared = (backend.from_numpy(part, factor.dtype) for part in aliasing)
    own = own * equations.magnitude + precision_of(factor).eps * equations.spread
    own = rank_threshold(own, p)
    shared = rank_threshold(shared, p) * equations.magnitude
    combined = _gram_schmidt(above(factor, diagonal_matrix(own), shared), rows)
    return ratio(combined[..., rows : rows + p, :], own.mT)


def _gram_schmidt(columns: Array, rows: int) -> Array:
    """Orthonormalise the first `rows` rows, half the columns at a time. The others follow along.

    Those hold each combination's rounding, and a column that is no longer than that becomes zero.
    """
    if columns.shape[-1] == 1:
        length = norm(columns[..., :rows, :])
        is_real = length > norm(columns[..., rows:, :])
        return namespace(columns).where(is_real, ratio(columns, length), 0.0)
    half = columns.shape[-1] // 2
    earlier = _gram_schmidt(columns[..., :half], rows)
    later = columns[..., half:]
    later = _without(_without(later, earlier, rows), earlier, rows)
    later = _gram_schmidt(later, rows)
    # Cancellation among the later columns has magnified what they kept of the earlier ones.
    return beside(earlier, _without(later, earlier, rows))


def _without(columns: Array, basis: Array, rows: int) -> Array:
    return columns - basis @ (basis[..., :rows, :].mT @ columns[..., :rows, :])
