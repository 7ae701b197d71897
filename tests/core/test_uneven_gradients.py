"""Gradients where columns differ in their units, beside differences in many digits.

Each column moves in its own units, so that an error in a loud one's small gradient shows.
"""

import mpmath
import numpy as np
import pytest

import eigenfit as ef
from tests.libraries import float_types, host

pytestmark = [
    pytest.mark.backends("torch", "jax", "jax-x32"),
    pytest.mark.not_on("jax-xla", "jax-x32-xla"),
    pytest.mark.filterwarnings("ignore::eigenfit.RankWarning"),
    pytest.mark.float32,
    pytest.mark.slow,
]
P = 8
UNITS = {
    "even": np.ones(P),
    "one loud": np.array([1e9, *np.linspace(2, 1, P - 1)]),
    "graded": np.logspace(4, -4, P),
    "all large": np.full(P, 1e12),
}
DIGITS, STEP = 200, 1e-25
# So far below the data's squares that a ridge fit is the one of minimum norm, to 60 digits.
NO_RIDGE = 1e-80


def differences(loss, x, direction):
    """The first two derivatives along the direction."""
    with mpmath.workdps(DIGITS):
        x, direction = (mpmath.matrix(array.tolist()) for array in (x, direction))
        h = mpmath.mpf(STEP)
        a, b, c = (loss(x + i * h * direction) for i in (-1, 0, 1))
        return float((c - a) / (2 * h)), float((c - 2 * b + a) / h**2)


def centred(x):
    return x - mpmath.ones(x.rows) * x / x.rows


def draws(rng, rows, units):
    """x, a direction for it, a response, and a new row."""
    x, direction = (rng.standard_normal((2, rows, P)) * units).astype(np.float32)
    y, row = rng.standard_normal(rows), rng.standard_normal(P) * units
    return x, direction, y.astype(np.float32), row.astype(np.float32)


def exact_prediction(y, row, ridge):
    def prediction(x):
        x = centred(x)
        kernel = x * x.T + (ridge or NO_RIDGE) * mpmath.eye(x.rows)
        mix = mpmath.lu_solve(kernel, centred(mpmath.matrix(y.tolist())))
        return mpmath.fdot(row.tolist(), x.T * mix)

    return prediction


def prediction(xp, dtype, y, row, ridge):
    options = {"ridge": ridge} if ridge else {}
    return lambda x: ef.ols(x, xp(y, dtype), **options).coef @ xp(row, dtype)


def assert_along(gradient, direction, expected, allowed):
    assert np.sum(host(gradient).astype(float) * direction) == pytest.approx(expected, rel=allowed)


@pytest.mark.parametrize(("rows", "ridge"), [(5, 0), (5, 2.0**-10), (P, 2.0**-10)])
def test_a_wide_regression(xp, calculus, rng, rows, ridge):
    for dtype, allowed in float_types(xp):
        # The response and the new row follow x, so that one program serves every case.
        def loss(joined):
            options = {"ridge": ridge} if ridge else {}
            x, y, row = joined[1:, 1:], joined[1:, 0], joined[0, 1:]
            return ef.ols(x, y, **options).coef @ row

        gradient = calculus.grad(loss)
        for units in UNITS.values():
            x, direction, y, row = draws(rng, rows, units)
            expected = differences(exact_prediction(y, row, ridge), x, direction)[0]
            joined = np.block([[0, row], [y[:, None], x]])
            assert_along(gradient(xp(joined, dtype))[1:, 1:], direction, expected, allowed)


@pytest.mark.parametrize("ridge", [0, 2.0**-10])
def test_its_second_derivative(xp, calculus, rng, ridge):
    x, direction, y, row = draws(rng, 5, np.logspace(1, -1, P))
    expected = differences(exact_prediction(y, row, ridge), x, direction)[1]
    dtype, allowed = float_types(xp)[0]
    hessian = calculus.hessian(prediction(xp, dtype, y, row, ridge))(xp(x, dtype))
    assert_along(np.tensordot(host(hessian), direction), direction, expected, allowed)


@pytest.mark.backends("jax-x32")
def test_units_too_far_apart_for_float32_alone(xp, calculus, rng):
    x, _, y, row = draws(rng, 5, np.array([1e14, *np.ones(P - 1)]))
    gradient = calculus.grad(prediction(xp, np.float32, y, row, 0))(xp(x, np.float32))
    assert np.isnan(host(gradient)).all()


@pytest.mark.parametrize("k", [P - 3, P])
def test_a_quiet_component(xp, calculus, rng, k):
    mixing = rng.standard_normal(P).astype(np.float32)

    def exact(x):
        x = centred(x)
        vectors = mpmath.eigsy(x.T * x)[1]
        return mpmath.fdot(mixing.tolist(), vectors[:, P - k]) ** 2

    for dtype, allowed in float_types(xp):
        gradient = calculus.grad(
            lambda x, t=dtype: (ef.pca(x, k).components[-1] @ xp(mixing, t)) ** 2
        )
        for units in (UNITS["one loud"], np.logspace(6, -6, P)):
            x, direction, *_ = draws(rng, 30, units)
            expected = differences(exact, x, direction)[0]
            assert_along(gradient(xp(x, dtype)), direction, expected, allowed)
