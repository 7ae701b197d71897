"""Gradients where a leverage or R² nears one, beside differences in many digits."""

from functools import cache

import mpmath
import numpy as np
import pytest

import eigenfit as ef
from tests.libraries import float_types, host

pytestmark = [
    pytest.mark.backends("torch", "jax-x32"),
    pytest.mark.not_on("jax-x32-xla"),
    pytest.mark.float32,
    pytest.mark.slow,
]
N, P = 15, 3
DIGITS, STEP = 100, 1e-30
# The cells of [x, y, weights] that make a row heavy, and what they hold.
CASES = {
    "outlier": (np.s_[2, 1], 1e3),
    "weight": (np.s_[3, -1], 1e3),
    "far outlier": (np.s_[2, 1], 1e6),
    "great weight": (np.s_[3, -1], 1e12),
    "two great weights": (np.s_[3:5, -1], 1e8),
}


def fit(table, **options):
    return ef.ols(table[:, :P], table[:, P], weights=table[:, -1], **options)


LOSSES = {
    "hc2": lambda t: fit(t, cov_type="hc2").stderr.prod(),
    "hc3": lambda t: fit(t, cov_type="hc3").stderr.prod(),
    "fvalue": lambda t: fit(t, cov_type="hc0").fvalue,
    "leverage": lambda t: (fit(t).leverage(t[:, :P], weights=t[:, -1]) ** 2).sum(),
    "coef": lambda t: fit(t).coef.sum(),
    "sigma": lambda t: fit(t).sigma,
}


def exact_losses(table):
    x = mpmath.matrix([[*row[:P], 1] for row in table.tolist()])
    weighted = x.T * mpmath.diag(table[:, P + 1])
    influence = (weighted * x) ** -1 * weighted
    coef = influence * table[:, P]
    leverages = [mpmath.fdot(x[i, :], influence[:, i]) for i in range(N)]

    def covariance(power):
        residuals = table[:, P] - x * coef
        squares = [e**2 / (1 - h) ** power for e, h in zip(residuals, leverages, strict=True)]
        return (influence * mpmath.diag(squares) * influence.T)[:P, :P]

    def errors(power):
        return mpmath.sqrt(mpmath.fprod(covariance(power)[j, j] for j in range(P)))

    wald = mpmath.fdot(coef[:P], mpmath.lu_solve(covariance(0), coef[:P]))
    squares = mpmath.fdot(table[:, P + 1], [e**2 for e in table[:, P] - x * coef])
    robust = [errors(1), errors(2), wald / P]
    plain = [mpmath.fdot(leverages, leverages), sum(coef[:P]), mpmath.sqrt(squares / (N - P - 1))]
    return mpmath.matrix(robust + plain)


@cache
@mpmath.workdps(DIGITS)
def table_and_gradients(case):
    table = np.c_[np.random.default_rng(0).standard_normal((N, P + 1)), np.ones(N)]
    if case == "nearly perfect":
        table[:, P] = table[:, :P] @ [1, 2, -0.5] + 3 + 1e-6 * table[:, P]
    elif case == "ill-conditioned":
        table[3:5, -1] = 1e12
    else:
        cells, value = CASES[case]
        table[cells] = value
    table = table.astype(np.float32).astype(float)
    start = exact_losses(mpmath.matrix(table))
    gradients = np.zeros((len(LOSSES), *table.shape))
    for i, j in np.ndindex(table.shape):
        moved = mpmath.matrix(table)
        moved[i, j] += STEP
        gradients[:, i, j] = [*map(float, (exact_losses(moved) - start) / STEP)]
    return table, dict(zip(LOSSES, gradients, strict=True))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_gradient_is_right_or_nan(xp, calculus, loss):
    gradient = calculus.grad(LOSSES[loss])
    for dtype, _ in float_types(xp):
        for case in CASES:
            table, gradients = table_and_gradients(case)
            error = abs(host(gradient(xp(table, dtype))) - gradients[loss]).max()
            is_mild = case in ("outlier", "weight")
            is_sure = is_mild or (dtype == np.float64 and loss != "fvalue")
            if is_sure or not np.isnan(error):
                assert error < 1e-4 * abs(gradients[loss]).max(), (case, dtype)


def test_an_ill_conditioned_fit_needs_float64_to_work_in(xp, calculus):
    table, gradients = table_and_gradients("ill-conditioned")
    found = host(calculus.grad(LOSSES["coef"])(xp(table, np.float32)))
    if xp.name == "jax-x32":
        assert np.isnan(found[:, :P]).all()
    else:
        assert abs(found - gradients["coef"]).max() < 1e-4 * abs(gradients["coef"]).max()


def test_a_zero_weight_in_a_nearly_perfect_fit(xp, calculus):
    table = table_and_gradients("nearly perfect")[0].copy()
    table[0, -1] = 0
    x = np.c_[table[:, :P], np.ones(N)]
    squares = (table[:, P] - x @ np.linalg.lstsq(x[1:], table[1:, P])[0]) ** 2
    expected = squares / (2 * np.sqrt(squares[1:].sum() * (N - P - 2)))
    found = host(calculus.grad(LOSSES["sigma"])(xp(table, np.float32)))[:, -1]
    assert abs(found - expected).max() < 1e-4 * expected.max()


def test_sigma_of_a_nearly_perfect_fit(xp, calculus):
    table, gradients = table_and_gradients("nearly perfect")
    errors = host(calculus.grad(LOSSES["sigma"])(xp(table, np.float32))) - gradients["sigma"]
    assert (abs(errors).max(axis=0) < 1e-4 * abs(gradients["sigma"]).max(axis=0)).all()


@pytest.mark.backends("torch")
def test_robust_errors_of_a_nearly_perfect_fit_lose_only_the_gradient_by_weights(xp, calculus):
    table, gradients = table_and_gradients("nearly perfect")
    found = host(calculus.grad(LOSSES["hc3"])(xp(table, np.float32)))
    assert np.isnan(found[:, -1]).all()
    assert abs(found - gradients["hc3"])[:, :-1].max() < 1e-4 * abs(gradients["hc3"]).max()


@pytest.mark.backends("torch")
def test_a_second_derivative_of_the_f_statistic_is_lost_sooner(xp, calculus):
    table = xp(table_and_gradients("far outlier")[0])

    def loss(table):
        return fit(table, cov_type="hc3").fvalue

    assert np.isnan(host(calculus.hessian(loss)(table))).all()
    assert np.isfinite(host(calculus.grad(loss)(table))).all()


@pytest.mark.backends("jax-x32")
def test_a_row_that_is_heavy_by_its_weight_still_counts(xp):
    import jax

    table = table_and_gradients("great weight")[0]
    with mpmath.workdps(DIGITS):
        expected = float(exact_losses(mpmath.matrix(table))[1])
    found = jax.jit(LOSSES["hc3"])(xp(table, np.float32))
    assert host(found) == pytest.approx(expected, 1e-4)
