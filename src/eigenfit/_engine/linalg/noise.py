"""Starting vectors and probes."""

from functools import lru_cache

import numpy as np

from eigenfit._engine.backend import Array, Backend

# Not a seed that users pick, or their simulated factors would be our starting vectors.
NOISE_SEED = 0x45494745_4E464954
# Drawing takes as long as a few steps on a GPU, so the latest draws are kept unless they are large.
MAX_KEPT_NOISE = 2**20


def fixed_noise(
    backend: Backend, batch: tuple[int, ...], rows: int, order: int, orthonormal: bool = False
) -> Array:
    """Standard normal rows that are the same on every call and every backend."""
    draw = _kept_noise if rows * order <= MAX_KEPT_NOISE else _noise
    noise = backend.from_numpy(draw(rows, order, orthonormal), backend.widest_float)
    return backend.xp.broadcast_to(noise, (*batch, rows, order))


def _noise(rows: int, order: int, orthonormal: bool) -> np.ndarray:
    noise = np.random.default_rng(NOISE_SEED).standard_normal((rows, order))
    return np.ascontiguousarray(np.linalg.qr(noise.T)[0].T) if orthonormal else noise


_kept_noise = lru_cache(maxsize=6)(_noise)
