"""Filling the gaps of new rows with their expected values under probabilistic PCA."""

from typing import NamedTuple, Self

from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.factorisations import inverse_cholesky
from eigenfit._engine.linalg.matrices import largest, nonzero, ratio, root, total
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.projection import standardise


class FactorModel(NamedTuple):
    """A standardised row is normal scores times the `loadings`, (k, p), plus `noise`."""

    loadings: Array
    noise: Array

    @classmethod
    def of(cls, components: Array, variances: Array, total_variance: Array) -> Self:
        """`variances` is a column. The noise is the mean variance of the other directions."""
        xp = namespace(components)
        k, p = components.shape
        unit = nonzero(largest(variances))
        noise = (total_variance - total(variances)) / max(p - k, 1) / unit
        # Without noise, a row with few values would give a singular matrix.
        noise = xp.maximum(noise, xp.full_like(noise, k * precision_of(noise).gram_noise))
        return cls(components * root(variances / unit - noise), noise)


def block_filled(block: Block, how: Standardisation, factors: FactorModel) -> Array:
    """A row with no value at all stays NaN."""
    loadings, noise = factors
    backend = backend_of(loadings)
    xp = backend.xp
    k, p = loadings.shape
    rows = standardise(block, how)
    gaps = xp.isnan(rows)
    observed = backend.cast(~gaps, rows.dtype)
    products = xp.reshape(loadings.mT[:, :, None] * loadings.mT[:, None, :], (p, k * k))
    moments = xp.reshape(observed @ products, (*rows.shape[:-1], k, k))
    evidence = xp.where(gaps, 0.0, rows) @ loadings.mT
    whitener = inverse_cholesky(moments + noise * backend.eye(k, rows.dtype))
    scores = whitener @ (whitener.mT @ evidence[..., None])
    assert how.shift is not None and how.multiplier is not None
    expected = how.shift + ratio(scores[..., 0] @ loadings, how.multiplier)
    is_filled = gaps & ~xp.all(gaps, axis=-1, keepdims=True)
    return xp.where(is_filled, expected, standardise(block, Standardisation()))
