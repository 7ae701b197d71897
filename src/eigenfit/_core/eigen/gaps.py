"""How narrow a gap between two variances must be for a derivative to call them tied, or close."""

from eigenfit._engine.backend import Array, namespace
from eigenfit._engine.linalg.matrices import at_least, at_most, ratio, root
from eigenfit._engine.linalg.precision import SINGLE, Precision

# The tolerance for ties is at least this many times the blur, as it is in float32 with none loud.
BLURS_IN_A_TIE = 80
# Louder variables than this leave a variance beyond float32's contract, and would tie everything.
MAX_LOUDNESS = 1e3
# Errors in two variances can part them by twice the larger. With this many to a blur, a gap is
# resolved only if it is twice as wide again.
ERRORS_IN_A_BLUR = 2
# Variances within a factor of two are too alike for one's rounding to swamp the other.
NEAR = 0.5
# A gap above this share of the tolerance for ties is still several roundings wide, and so can be
# divided by, if that is done in float64. Among many float32 components such gaps come up by chance.
RESOLVED = 0.1
# The loss of a float64 fit may be in float32, whose rounding would swamp a gap under this size...
SWAMPED_GAP = RESOLVED * SINGLE.residual
# ...by more than this share of the gradient.
HARMLESS = 1e-4
# Under this gap, a float32 loss's own rounding along a rotation costs that share too.
NOISY_GAP = SINGLE.eps / HARMLESS


def gaps_between(own: Array, others: Array, tie: Array | float) -> Array:
    """From a column of variances to a row of them; zero within a relative distance of `tie`."""
    xp = namespace(own)
    gaps = own - others
    return xp.where((xp.abs(gaps) <= tie * xp.maximum(own, others)) | (own == 0), 0.0, gaps)


def blur_of(squared_loudness: Array, precision: Precision, is_given: bool) -> Array:
    """The relative rounding of an axis's scores.

    Its loudness is the spread of the variables that load on it, over that of the scores. A given
    matrix was rounded after those were squared.
    """
    loudness = squared_loudness if is_given else root(squared_loudness)
    return at_most(precision.eps * loudness, SINGLE.eps * MAX_LOUDNESS)


def greatest_blur(variances: Array, precision: Precision) -> Array:
    """That of a decomposition, which rounds every variance in proportion to the first."""
    return blur_of(ratio(variances[..., :1, :], variances), precision, is_given=True)


def solver_blur(variances: Array, measured: Array, k: int, precision: Precision) -> Array:
    """How far the solver's rounding may have parted each of k axes from its neighbours.

    That shows in the `variances` that it found, beside those `measured` along its axes. Both may
    go on to the first discarded axis, whose error counts against the kept ones that are near it.
    """
    xp = namespace(variances)
    errors = ratio(abs(measured - variances), variances) / ERRORS_IN_A_BLUR
    kept = variances[..., :k, :]
    beyond = xp.where(variances[..., -1:, :] > NEAR * kept, errors[..., -1:, :], 0.0)
    return xp.minimum(xp.maximum(errors[..., :k, :], beyond), greatest_blur(kept, precision))


def tolerance(blur: Array, precision: Precision) -> Array:
    """The relative gap within which variances are tied."""
    return at_least(BLURS_IN_A_TIE * blur, precision.residual)


def close_gap(precision: Precision) -> float:
    """The relative gap within which a backward pass examines the loss."""
    return NOISY_GAP if precision is SINGLE else SWAMPED_GAP
