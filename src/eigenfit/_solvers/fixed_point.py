"""Fixed-point iteration on a vector, with Anderson acceleration."""

import math
from collections import deque
from collections.abc import Callable

from .._backend import Array, compiled, namespace
from .._kernels.matrices import descending_eigh, ratio
from .._kernels.precision import precision_of

# Earlier steps that each extrapolation combines.
MEMORY = 8
# An extrapolation that makes the next move this much larger than the best is forgotten.
SETBACK = 2


@compiled
def _extrapolate(images: Array, moves: Array) -> Array:
    """The mix of recent iterates whose moves cancel best."""
    changes = moves[:-1, :] - moves[-1:, :]
    values, vectors = descending_eigh(changes @ changes.mT)
    # Directions that keep under half their digits would make the mix wild.
    trusted = values > math.sqrt(precision_of(values).eps) * values[:1, :]
    values = namespace(values).where(trusted, values, 0.0)
    mix = vectors.mT @ ratio(vectors @ (changes @ moves[-1:, :].mT), values)
    return (images[-1:, :] - mix.mT @ (images[:-1, :] - images[-1:, :]))[0, :]


def fixed_point(
    step: Callable[[Array], tuple[Array, Array]], point: Array, tolerance: float, max_steps: int
) -> tuple[Array, float]:
    """Iterate `step`, which returns a point's image and the scaled move to it.

    Returns the last image and the root mean square of its move, which says if it converged.
    """
    xp, best = namespace(point), math.inf
    history: deque[tuple[Array, Array]] = deque(maxlen=MEMORY + 1)
    for _ in range(max_steps):
        image, move = step(point)
        size = float(xp.sqrt(xp.mean(move * move)))
        if size <= tolerance:
            break
        if size > SETBACK * best:
            history.clear()
        best = min(best, size) if history else size
        history.append((image, move))
        images, moves = map(xp.stack, zip(*history, strict=True))
        point = _extrapolate(images, moves) if len(history) > 1 else image
    return image, size
