"""Second and third derivatives of a PCA, where the discarded variances are all but rounding."""

import mpmath
import numpy as np
import pytest

import eigenfit as ef
from tests.libraries import float_types, host

pytestmark = [
    pytest.mark.backends("torch", "jax", "jax-x32"),
    pytest.mark.not_on("jax-xla", "jax-x32-xla"),
    pytest.mark.slow,
]
K = 2
SPREADS = {
    "graded": [3, 2, 1e-2, 1e-4, 1e-6],
    "quiet": [3, 2, 1e-3, 1e-3, 1e-3],
    "deficient": [3, 2, 1, 0, 0],
}
MIXING = np.random.default_rng(1).standard_normal((5, 5)).astype(np.float32)
# The references are differences in this many digits, over a step that leaves about twenty.
DIGITS, STEP = 60, 1e-12


def exact_loss(x, scale):
    rows, columns = x.rows, x.cols
    x = x - mpmath.ones(rows) * x / rows
    matrix = x.T * x / (rows - 1)
    if scale:
        inverses = mpmath.diag([matrix[i, i] ** -0.5 for i in range(columns)])
        matrix = inverses * matrix * inverses
    values, vectors = mpmath.eigsy(matrix)
    forms = vectors.T * mpmath.matrix(MIXING.tolist()) * vectors
    return sum(values[i] * forms[i, i] for i in range(columns - K, columns))


def exact_derivatives(x, direction, scale):
    with mpmath.workdps(DIGITS):
        x, direction = (mpmath.matrix(array.tolist()) for array in (x, direction))
        h = mpmath.mpf(STEP)
        a, b, c, d, e = (exact_loss(x + i * h * direction, scale) for i in range(-2, 3))
        found = (d - b) / (2 * h), (d - 2 * c + b) / h**2, (e - 2 * d + 2 * b - a) / (2 * h**3)
        return np.array(found, dtype=float)


def derivatives(xp, loss, x, direction):
    if xp.name.startswith("jax"):
        import jax

        def along(x):
            return jax.jvp(lambda x: (jax.grad(loss)(x) * direction).sum(), (x,), (direction,))

        return [host(value) for value in jax.jit(along)(x)]
    import torch

    found = [loss(x.requires_grad_())]
    for _ in range(3):
        found.append((torch.autograd.grad(found[-1], x, create_graph=True)[0] * direction).sum())
    return [value.item() for value in found[1:]]


@pytest.mark.float32
@pytest.mark.parametrize(
    ("form", "spreads"),
    [("tall", "graded"), ("wide", "deficient"), ("scaled", "quiet"), ("given", "graded")],
)
def test_along_a_direction(xp, rng, form, spreads):
    turn = np.linalg.qr(MIXING)[0]
    shape = (4 if form == "wide" else 20, 5)
    x = (rng.standard_normal(shape) * SPREADS[spreads] @ turn).astype(np.float32)
    direction = rng.standard_normal(shape).astype(np.float32)
    expected = exact_derivatives(x, direction, form == "scaled")
    for dtype, allowed in float_types(xp):

        def loss(x, dtype=dtype):
            if form == "given":
                model = ef.pca_from_covariance(ef.covariance(x), K)
            else:
                model = ef.pca(x, K, scale=form == "scaled")
            axes = model.components
            return (model.explained_variance * (axes @ xp(MIXING, dtype) * axes).sum(1)).sum()

        found = derivatives(xp, loss, xp(x, dtype), xp(direction, dtype))
        np.testing.assert_allclose(found, expected[: len(found)], rtol=allowed)
