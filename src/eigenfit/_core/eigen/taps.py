"""How a result's methods tell a backward pass what the loss has read. `ties.py` judges it."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from eigenfit._engine.backend import Array, T, backend_of, take_rows
from eigenfit._engine.backend.derivatives import if_differentiated
from eigenfit._engine.backend.trees import is_array_leaf
from eigenfit._engine.linalg.matrices import at_least, count, norm
from eigenfit._engine.linalg.precision import SINGLE, precision_of

from .axes import Axes, Taps
from .gaps import close_gap, greatest_blur, tolerance

# float16 has this many bits. bfloat16 has fewer, and rounds by this much.
HALF_BITS = 11
BFLOAT16_ERROR = 2.0**-8


def with_taps(solve: Callable[[T], Axes], is_differentiable: bool) -> Callable[[T], Axes]:
    def solve_tapped(inputs: T) -> Axes:
        axes = solve(inputs)
        variances = axes.variances
        backend = backend_of(variances)
        zeros = backend.xp.zeros_like(variances)
        # Twice the tolerance is sure to include every pair that the derivative takes for close.
        precision = precision_of(variances)
        upper, lower = variances[..., :-1, :], variances[..., 1:, :]
        widest = tolerance(greatest_blur(variances, precision)[..., 1:, :], precision)
        is_close = upper - lower < 2 * at_least(widest, close_gap(precision)) * upper
        reads = [zeros + 0 if backend.possibly_any(is_close) else None for _ in Taps._fields[1:]]
        return axes._replace(taps=Taps(zeros * zeros.mT, *reads))

    return solve_tapped if is_differentiable else solve


def is_live(tap: Any) -> bool:
    """Whether a derivative may yet be taken through it. A placeholder has none."""
    return is_array_leaf(tap) and backend_of(tap).is_differentiable(tap)


def _product_error(gradient: Array) -> Array:
    """Of the products that gave it. Those in half precision leave it with few bits."""
    backend = backend_of(gradient)
    precision = precision_of(gradient)
    shifted = backend.barrier(gradient * 2.0 ** (precision.bits - HALF_BITS) + gradient)
    is_fine = count(shifted - (shifted - gradient) != gradient) > 0
    usual = backend.float32_product_error * (precision is SINGLE)
    return backend.xp.where(is_fine, usual + 0 * gradient[..., :1], BFLOAT16_ERROR)


def noted(array: Array, tap: Array | None, rounding: Array | None = None) -> Array:
    """`array`, with a row for each axis. A backward pass that reaches it adds one to `tap`.

    It also leaves the `rounding` of each row's gradient, if that tap is given.
    """
    if tap is None or not is_live(tap):
        return array
    backend = backend_of(tap)

    def mark(seeds: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array | None]:
        gradient, flags, errors = seeds
        if errors is not None:
            errors = _product_error(gradient) * norm(gradient, -1)
        return gradient, backend.xp.ones_like(flags), errors

    def moved(array: Array, rounding: Array | None, tap: Array) -> Array:
        # Going forward, the tap's NaN reaches the array through this zero.
        return backend.reseeded((array + 0 * tap, tap, rounding), mark)[0]

    taps = take_rows((rounding, tap), 0, array.shape[-2])
    return if_differentiated(moved, itemgetter(0), array, *taps)


def sized(points: Array, mean: Array, scale: Array, tap: Array | None) -> Array:
    """Reconstructed `points`. A backward pass leaves in `tap` the rounding of its products.

    Their gradient times their scores cancels to nothing else where PCA is at its optimum.
    """
    if tap is None or not is_live(tap):
        return points
    backend = backend_of(tap)

    def moved(points: Array, mean: Array, scale: Array, tap: Array) -> Array:
        length = norm((points - mean) / scale)
        # Under shard_map, all that `measure` reads must vary over the devices as the points do.
        length, scale = map(backend.constant, (length, scale + 0 * length))

        def measure(seeds: tuple[Array, Array]) -> tuple[Array, Array]:
            size = precision_of(points).eps * length * norm(seeds[0] * scale)
            for _ in range(size.ndim - tap.ndim):
                size = backend.xp.sum(size, axis=0)
            return seeds[0], size + 0 * seeds[1]

        return backend.reseeded((points, tap), measure)[0]

    return if_differentiated(moved, itemgetter(0), points, mean, scale, tap)


def coupled(
    components: Array, variances: Array, taps: Taps | None, power: float
) -> tuple[Array, Array]:
    """To whiten: the components times a power of their scores' correlation, and the variances."""
    if taps is None or not is_live(taps.coupling):
        return components, variances
    k = variances.shape[-1]

    def moved(axes: Array, values: Array, coupling: Array) -> tuple[Array, Array]:
        return axes + power * (coupling @ axes), values

    coupling = taps.coupling[..., :k, :k]
    return if_differentiated(moved, itemgetter(0, 1), components, variances, coupling)
