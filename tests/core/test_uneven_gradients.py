"""Gradients where columns differ in their units, beside differences in many digits.

Each column moves in its own units, so that an error in a loud one's small gradient shows.
"""

from functools import partial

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
    return lambda x: ef.ols(x, xp(y, dtype), ridge=ridge).coef @ xp(row, dtype)


def assert_along(gradient, direction, expected, allowed):
    assert np.sum(host(gradient).astype(float) * direction) == pytest.approx(expected, allowed, 0)


@pytest.mark.parametrize(("rows", "ridge"), [(5, 0), (5, 2.0**-10), (P, 2.0**-10)])
def test_a_wide_regression(xp, calculus, rng, rows, ridge):
    for dtype, allowed in float_types(xp):
        # The response and the new row follow x, so that one program serves every case.
        def loss(joined):
            x, y, row = joined[1:, 1:], joined[1:, 0], joined[0, 1:]
            return ef.ols(x, y, ridge=ridge).coef @ row

        gradient = calculus.grad(loss)
        for units in UNITS.values():
            x, direction, y, row = draws(rng, rows, units)
            expected = differences(exact_prediction(y, row, ridge), x, direction)[0]
            joined = np.block([[0, row], [y[:, None], x]])
            assert_along(gradient(xp(joined, dtype))[1:, 1:], direction, expected, allowed)


@pytest.mark.parametrize("ridge", [0, 2.0**-10])
def test_its_second_derivative(xp, calculus, rng, ridge):
    x, direction, y, row = draws(rng, 5, np.array([1e5, 1e5, *np.ones(P - 2)]))
    x[:, -1] = 3
    expected = differences(exact_prediction(y, row, ridge), x, direction)[1]
    for dtype, allowed in float_types(xp):
        hessian = calculus.hessian(prediction(xp, dtype, y, row, ridge))
        assert_along(
            np.tensordot(host(hessian(xp(x, dtype))), direction), direction, expected, allowed
        )
    x[:, 0] *= 1e10
    assert np.isnan(host(hessian(xp(x, np.float32)))).all()


@pytest.mark.parametrize("padding", ["weights", "gaps"])
def test_padding_leaves_too_few_rows(xp, calculus, rng, padding):
    x, direction, y, row = draws(rng, 12, np.linspace(3, 1, P))
    ridge = 2.0**-30
    is_kept = np.arange(12) < 5
    exact = partial(exact_prediction, y[:5], row)
    by_x = differences(exact(ridge), x[:5], direction[:5])[0]
    rows = mpmath.matrix(x[:5].tolist())
    by_ridge = differences(lambda r: exact(r[0])(rows), np.array([ridge]), np.ones(1))[0]

    for dtype, allowed in float_types(xp):

        def loss(joined, dtype=dtype):
            x, ridge = joined[1:], joined[0, 0]
            if padding == "weights":
                fit = ef.ols(x, xp(y, dtype), ridge=ridge, weights=xp(1.0 * is_kept, dtype))
            else:
                fit = ef.ols(
                    x, xp(np.where(is_kept, y, np.nan), dtype), ridge=ridge, missing="drop"
                )
            return fit.coef @ xp(row, dtype)

        gradient = host(calculus.grad(loss)(xp(np.r_[np.full((1, P), ridge), x], dtype)))
        assert_along(gradient[1:], direction, by_x, allowed)
        assert gradient[0, 0] == pytest.approx(by_ridge, allowed, 0)


def test_weights_far_apart(xp, calculus, rng):
    x, direction, y, row = draws(rng, 12, np.ones(P))
    weights = np.where(np.arange(12) < 5, 1, 2.0**-20)

    def exact(x):
        weighted = x.T * mpmath.diag(weights.tolist())
        coef = mpmath.lu_solve(weighted * x, weighted * mpmath.matrix(y.tolist()))
        return mpmath.fdot(row.tolist(), coef)

    def loss(x, dtype):
        fit = ef.ols(x, xp(y, dtype), weights=xp(weights, dtype), intercept=False)
        return fit.coef @ xp(row, dtype)

    expected = differences(exact, x, direction)[0]
    for dtype, allowed in float_types(xp):
        gradient = calculus.grad(partial(loss, dtype=dtype))
        assert_along(gradient(xp(x, dtype)), direction, expected, allowed)


@pytest.mark.backends("torch", "jax")
def test_a_row_that_is_nearly_a_mix_of_others(xp, calculus, rng):
    x, direction = rng.standard_normal((2, 5, P))
    x[1] = (x[0] + x[2]) / 2 + 1e-7 * rng.standard_normal(P)
    y, row = rng.standard_normal(5), rng.standard_normal(P)
    expected = differences(exact_prediction(y, row, 2.0**-10), x, direction)[0]
    gradient = calculus.grad(prediction(xp, np.float64, y, row, 2.0**-10))
    assert_along(gradient(xp(x, np.float64)), direction, expected, 1e-10)


@pytest.mark.parametrize("rows", [5, P])
def test_a_second_derivative_that_parts_repeated_rows(xp, calculus, rng, rows):
    x, direction, y, row = draws(rng, rows, np.ones(P))
    x[1] = x[0]
    expected = differences(exact_prediction(y, row, 0.25), x, direction)[1]
    for dtype, allowed in float_types(xp):
        hessian = calculus.hessian(prediction(xp, dtype, y, row, 0.25))
        assert_along(
            np.tensordot(host(hessian(xp(x, dtype))), direction), direction, expected, allowed
        )


def test_derivatives_by_next_to_no_weight(xp, calculus, rng):
    x, _, y, row = draws(rng, 5, np.ones(P))
    weights = np.array([1, 1, 1, 2.0**-110, 0])
    direction = rng.standard_normal(5)

    def exact(weights):
        rows = mpmath.matrix(x.tolist())
        weighted = rows.T * mpmath.diag(weights)
        right = weighted * mpmath.matrix(y.tolist())
        return mpmath.fdot(row.tolist(), mpmath.lu_solve(weighted * rows + mpmath.eye(P), right))

    def loss(weights, dtype):
        fit = ef.ols(xp(x, dtype), xp(y, dtype), weights=weights, ridge=1.0, intercept=False)
        return fit.coef @ xp(row, dtype)

    first, second = differences(exact, weights, direction)
    for dtype, allowed in float_types(xp):
        own, at = partial(loss, dtype=dtype), xp(weights, dtype)
        assert_along(calculus.grad(own)(at), direction, first, allowed)
        assert_along(host(calculus.hessian(own)(at)) @ direction, direction, second, allowed)


def test_a_second_derivative_by_a_zero_weight_needs_a_ridge_above_rounding(xp, calculus, rng):
    x, _, y, row = draws(rng, 5, np.ones(P))

    def loss(weights):
        fit = ef.ols(xp(x, np.float32), xp(y, np.float32), weights=weights, ridge=1e-32)
        return fit.coef @ xp(row, np.float32)

    hessian = calculus.hessian(loss)(xp(np.array([1, 1, 1, 1, 0]), np.float32))
    assert np.isnan(host(hessian)[-1, -1])


def test_a_light_row_beside_ones_that_are_fitted_exactly(xp, calculus, rng):
    x, direction, y, _ = draws(rng, 6, np.ones(P))
    weights = 2.0 ** np.array([26, 13, 0, 0, 0, -10])

    def exact_squares(x):
        kernel = x * x.T + mpmath.diag((0.125 / weights).tolist())
        mix = mpmath.lu_solve(kernel, mpmath.matrix(y.tolist()))
        return mpmath.fsum((0.125 * a) ** 2 / w for a, w in zip(mix, weights.tolist(), strict=True))

    def unexplained(x):
        options = {"weights": xp(weights, np.float32), "ridge": 0.125, "intercept": False}
        return -ef.ols(x, xp(y, np.float32), **options).r2

    total = weights @ (y - np.average(y, weights=weights)) ** 2
    expected = differences(exact_squares, x, direction)[0] / total
    assert_along(calculus.grad(unexplained)(xp(x, np.float32)), direction, expected, 1e-3)


def test_a_fit_that_all_but_interpolates(xp, calculus, rng):
    """Its residuals are far below their rounding, and a row's weight hardly matters."""
    x, _, y, row = draws(rng, 5, np.array([1e3, 1e3, *np.ones(P - 2)]))
    x[:, 1] = 2 * x[:, 0]
    ridge = 2.0**-30

    def exact_r2(ridges):
        rows, response = (centred(mpmath.matrix(array.tolist())) for array in (x, y))
        mix = mpmath.lu_solve(rows * rows.T + ridges[0] * mpmath.eye(len(x)), response)
        return 1 - (ridges[0] * mpmath.norm(mix) / mpmath.norm(response)) ** 2

    def fit(**options):
        return ef.ols(xp(x, np.float32), xp(y, np.float32), **options)

    by_ridge = calculus.grad(lambda ridge: fit(ridge=ridge).r2)(xp(np.array(ridge), np.float32))
    expected = differences(exact_r2, np.array([ridge]), np.ones(1))[0]
    np.testing.assert_allclose(host(by_ridge), expected, rtol=1e-4)
    by_weights = calculus.grad(lambda w: fit(ridge=ridge, weights=w).coef @ xp(row, np.float32))
    assert abs(host(by_weights(xp(np.ones(len(x)), np.float32)))).max() < 1e-6


@pytest.mark.backends("jax-x32")
@pytest.mark.parametrize(("quiet", "ridge"), [(1, 0), (1e-9, 1.0)])
def test_units_too_far_apart_for_float32_alone(xp, calculus, rng, quiet, ridge):
    x, _, y, row = draws(rng, 5, np.array([1e14, *np.full(P - 1, quiet)]))
    gradient = calculus.grad(prediction(xp, np.float32, y, row, ridge))(xp(x, np.float32))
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


@pytest.mark.backends("torch")
def test_a_second_derivative_of_every_component(xp, calculus, rng):
    units = np.logspace(6, -6, P)
    x, direction, _, row = draws(rng, 20, units)

    def exact(x):
        offset = mpmath.matrix(row.tolist()) - (mpmath.ones(1, x.rows) * x / x.rows).T
        matrix = centred(x).T * centred(x) / (x.rows - 1)
        return mpmath.fdot(offset, mpmath.lu_solve(matrix, offset))

    hessian = calculus.hessian(lambda x: ef.pca(x).t2(xp(row, np.float32)))(xp(x, np.float32))
    expected = differences(exact, x, direction)[1]
    assert_along(np.tensordot(host(hessian), direction), direction, expected, 1e-4)
