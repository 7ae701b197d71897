"""Least squares straight from a triangular factor, with an estimate of its error."""

from eigenfit._engine.backend import Array, backend_of, compiled
from eigenfit._engine.linalg.factorisations import invert_factor
from eigenfit._engine.linalg.matrices import above, anywhere, beside, diagonal_matrix, norm, total
from eigenfit._engine.linalg.precision import precision_of

from .accuracy import SAFETY, Estimates, Solution, Tolerances, misses_contract
from .equilibrate import Equations
from .precondition import CHOLESKY_QR, RANK_MARGIN, Preconditioner


@compiled
def from_triangle(
    factor: Array, equations: Equations, first: Preconditioner, tolerances: Tolerances
) -> tuple[Preconditioner, Solution, Array]:
    """For a `factor` of the mean products of [x, y]. Also whether its rank is in doubt.

    The errors are those of a QR solve (Wedin 1973). `first` is from the Gram matrix.
    """
    backend = backend_of(factor)
    xp = backend.xp
    x = equations.x(factor * equations.multiplier)
    y = equations.y(factor * equations.multiplier)
    # A constant column is set aside as if it were penalised.
    is_used = equations.spread > 0
    added = backend.cast(~is_used, x.dtype)
    added = added if equations.penalty is None else added + xp.sqrt(equations.penalty.mT)
    q, upper = backend.qr(above(x, diagonal_matrix(added)))
    w = xp.where(is_used, invert_factor(upper), 0.0)

    effects = xp.where(is_used.mT, q[..., : x.shape[-2], :].mT @ y, 0.0)
    coef = w @ effects
    mean_square = total((y - x @ coef) ** 2, -2)
    x_mean = equations.x(equations.mean.high)
    y_mean = equations.y(equations.mean.high)
    values = Estimates(coef, y_mean - x_mean @ coef, mean_square)

    growth = norm(w)
    rms = xp.sqrt(mean_square)
    rounding = tolerances.noise * (xp.sqrt(equations.y(equations.variance)) + norm(coef, -2))
    fitted_error = rounding + tolerances.noise * growth * rms
    cancelling = precision_of(w).eps * (abs(y_mean) + abs(x_mean) @ abs(coef))
    errors = Estimates(
        coef=growth * fitted_error,
        intercept=(1 + norm(x_mean @ w)) * fitted_error + cancelling,
        mean_square=(2 * rms + rounding) * rounding,
    )
    misses = misses_contract(values, errors, equations, tolerances, tolerances.data.coef_error)
    solution = Solution(*values, effects, backend.full(misses.shape[:-2], False), anywhere(misses))

    is_fine = SAFETY * tolerances.noise * growth < tolerances.whitener_error
    is_clear = RANK_MARGIN * equations.threshold * norm(w * equations.size.mT) < 1
    # An exact zero on the diagonal has no inverse to show it.
    is_singular = backend.diagonal(upper)[..., None, :] == 0
    doubtful = anywhere(beside(~(is_fine & is_clear), is_singular))
    method = xp.full_like(first.method, CHOLESKY_QR)
    return first._replace(matrix=w, growth=growth, method=method), solution, doubtful
