"""A path: every candidate model of one method, as weights on the same few directions."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._engine.backend import Array, backend_of, compiled, namespace, spans
from eigenfit._engine.linalg.double_word import DoubleWord, narrow
from eigenfit._engine.linalg.factorisations import invert_factor
from eigenfit._engine.linalg.matrices import (
    above,
    diagonal,
    diagonal_matrix,
    largest,
    nonzero,
    norm,
    ratio,
    safe_norm,
    total,
)
from eigenfit._engine.linalg.precision import precision_for
from eigenfit._engine.sources import UnusableDataError
from eigenfit._models.result import unwrapped

from .summaries import BATCH_VALUES
from .training import Training

# A total that should be constant, such as that of fractions, varies by up to this many roundings.
CONSTANT_ROUNDINGS = 2


class Path(NamedTuple):
    """Candidate j has the coefficients `directions @ (filters[:, j] * effects)`."""

    directions: Array
    """(..., p, k). Their scores on the training rows are uncorrelated."""
    lengths: Array
    """(..., k, 1): the root mean square of each score."""
    filters: Array
    """(..., k, candidates)."""
    effects: Array
    """(..., k, m): y along each score."""

    @classmethod
    def nested(cls, directions: Array, lengths: Array, effects: Array) -> "Path":
        """Candidate j takes the first j directions, whose `lengths` are one or zero."""
        backend = backend_of(lengths)
        index = backend.arange(lengths.shape[-2])
        filters = backend.xp.where(index[:, None] <= index, lengths, 0.0)
        return cls(directions, lengths, filters, effects)

    def fitted(self, scores: Array) -> Iterator[Array]:
        """For rows with these scores, a few candidates at a time: (..., rows, candidates, m)."""
        xp = namespace(scores)
        k, m = self.effects.shape[-2:]
        values = m * max(math.prod(scores.shape[:-1]), math.prod(self.effects.shape[:-1]))
        for start, stop in spans(self.filters.shape[-1], max(1, BATCH_VALUES // values)):
            coef = self.filters[..., start:stop, None] * self.effects[..., None, :]
            flat = scores @ xp.reshape(coef, (*coef.shape[:-3], k, (stop - start) * m))
            yield xp.reshape(flat, (*flat.shape[:-1], stop - start, m))

    def mean_squares(self, scores: Array, y: Array, unit: Array) -> Array:
        """(..., candidates, m), of the residuals over `unit`, for a factor of some rows."""
        xp = namespace(scores)
        fits = self.fitted(scores)
        errors = (((y[..., None, :] - fit) / unit[..., None, :]) ** 2 for fit in fits)
        return xp.concat([xp.sum(squares, axis=-3) for squares in errors], axis=-2)

    def growth(self, training: Training, unit: Array, mean_squares: Array) -> Array:
        """How much the rounding of sums of products grows, in the model or in `mean_squares`."""
        sizes = total((training.x_spread.mT * self.directions) ** 2, -2).mT
        in_model = largest(sizes * ratio(self.filters, self.lengths), -2).mT
        cancelling = (self.filters**2 * sizes).mT @ (self.effects / unit) ** 2
        cancelling = cancelling + total((training.y / unit) ** 2, -2)
        in_squares = namespace(sizes).where(cancelling > 0, cancelling / mean_squares, 0.0)
        return in_model + in_squares

    def own_growth(self, training: Training) -> Array:
        """The same for the training rows."""
        unit = response_units(training)
        errors = self.mean_squares(training.scores(self.directions), training.y, unit)
        return self.growth(training, unit, errors)


@compiled
def nested_path(directions: Array, training: Training) -> Path:
    """Least squares on the first one, two, ... of some directions, of which any may be zero."""
    backend = backend_of(directions)
    scores = training.x @ directions
    k = directions.shape[-1]
    dtype = directions.dtype
    is_null = backend.cast(norm(scores, -2) == 0, dtype)
    q, r = backend.qr(above(scores, diagonal_matrix(is_null)))
    signs = (1 - is_null) * (1 - 2 * backend.cast(diagonal(r) < 0, dtype))
    q = q[..., :-k, :] * signs
    return Path.nested(directions @ invert_factor(r) * signs, 1 - is_null.mT, q.mT @ training.y)


def response_units(training: Training) -> Array:
    """Each response's spread; or if that is only rounding its size, beside which it is nothing."""
    xp = namespace(training.y)
    spread = safe_norm(training.y, -2)
    size = abs(training.mean.high[..., training.x.shape[-1] :])
    rounding = CONSTANT_ROUNDINGS * precision_for(xp, training.dtype).eps * size
    return nonzero(xp.where((spread > 0) & (spread <= rounding), size, spread))


@compiled
def fitted_fields(
    path: Path, filters: Array, coef: Array, training: Training, one_response: bool
) -> dict[str, Any]:
    """Those of a calibration, whose `coef` are from `filters` for all the responses or for each."""
    backend = backend_of(filters)
    dtype = training.dtype
    p = training.x.shape[-1]
    xp = backend.xp
    spread = safe_norm(training.y, -2)
    shrinkage = filters * path.lengths
    shares = (path.effects / xp.where(spread > 0, spread, xp.nan)) ** 2
    r2 = total(shares * shrinkage * (2 - shrinkage), -2)
    rmse = safe_norm(training.y - training.scores(coef), -2)
    x_mean = training.mean.columns(slice(p))
    y_mean = training.mean.columns(slice(p, None))
    fields = plane_fields(coef, x_mean, y_mean, r2, dtype, one_response)
    return fields | {"rmse": backend.cast(rmse, dtype)[..., 0, 0 if one_response else slice(None)]}


def plane_fields(
    coef: Array, x_mean: DoubleWord, y_mean: DoubleWord, r2: Array, dtype: Any, one_response: bool
) -> dict[str, Any]:
    """Those of a calibration in `dtype`, from the widest float."""
    cast = backend_of(coef).cast
    intercept = (y_mean.high - x_mean.high @ coef) + (y_mean.low - x_mean.low @ coef)
    plane = Hyperplane(cast(coef, dtype), narrow(x_mean, dtype), narrow(y_mean, dtype))
    responses = 0 if one_response else slice(None)
    return {
        "_plane": plane,
        "intercept": cast(intercept, dtype)[..., 0, responses],
        "r2": cast(r2, dtype)[..., 0, responses],
    }


def finished(fields: dict[str, Any], training: Training) -> dict[str, Any]:
    """With the count of rows and `ok`, once the answer is known to be within the float's range."""
    backend = backend_of(training.x)
    n = training.n[..., 0, 0]
    xp = backend.xp
    answers = (fields["_plane"].coef, fields["intercept"], fields["rmse"])
    if not all(bool(xp.all(xp.isfinite(answer))) for answer in answers):
        raise UnusableDataError
    fields = fields | {"n_samples": backend.cast(n, backend.arange(0).dtype), "ok": n > 0}
    return {name: unwrapped(array) for name, array in fields.items()}
