"""The accuracy contract and the rank rule, against exact arithmetic."""

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import N, P, lstsq, regression
from tests.libraries import assert_close, host, need

T = np.arange(10.0)


def assert_contract(xp, x, y, *, stderr=True, **options):
    fit = host(ef.ols(xp(x), xp(y), **options))
    assert fit.coef.dtype == x.dtype
    assert fit.rank == x.shape[1]
    errors = exact.contract_errors(fit, exact.least_squares(x, y, **options))
    if not stderr:
        errors = {name: error for name, error in errors.items() if "stderr" not in name}
    assert max(errors.values()) < (1e-10 if x.dtype == np.float64 else 1e-4), errors
    return fit


def hard(rng, rows, condition, offset, noise):
    x = exact.with_spectrum(rng, rows // 2, np.geomspace(1, 1 / condition, P)) * np.sqrt(rows)
    x = np.tile(x + offset, (2, 1))
    # Opposite residuals on equal rows leave the solution small, which is the worst case.
    residuals = noise * np.outer([1, -1], rng.standard_normal(rows // 2)).ravel()
    return x, x @ rng.standard_normal(P) + residuals


@pytest.mark.parametrize("rows", [N, pytest.param(6000, marks=pytest.mark.everywhere)])
@pytest.mark.parametrize("condition", [10, 9e4, 9e9])
def test_float64_contract(xp, rng, rows, condition):
    for offset in (0, 3, 1e13 / condition):
        for noise in (0, 1e-7, 1):
            x, y = hard(rng, rows, condition, offset, noise)
            assert_contract(xp, x, y, stderr=condition < 1e5)


def test_an_intercept_at_the_limit_of_a_double_word(rng):
    for _ in range(40):
        x, y = hard(rng, N, 9e9, 3000, 1)
        assert_contract(np.asarray, x, y, stderr=False)


@pytest.mark.float32
@pytest.mark.parametrize("condition", [3, 90, pytest.param(5e3, marks=pytest.mark.everywhere)])
def test_float32_contract(xp, rng, condition):
    for offset in (3, 1e5 / condition):
        for noise in (0, 1e-3, 1):
            x, y = (a.astype(np.float32) for a in hard(rng, 6000, condition, offset, noise))
            assert_contract(xp, x, y, stderr=condition < 1e2)


def test_sigma_of_a_response_that_is_only_rounded(rng):
    # Plain residuals repeat the arithmetic that made y, and so come out as exactly zero.
    x = rng.standard_normal((12_000, 1))
    assert assert_contract(np.asarray, x, x[:, 0] * 0.1).sigma > 0


def test_weights_on_a_hard_problem(xp, rng):
    x, y = hard(rng, N, 1e8, 100, 1)
    weights = 10 ** rng.uniform(-3, 3, N) * (rng.random(N) < 0.9)
    for size in (1, 1e-200, 1e200):
        assert_contract(xp, x, y, weights=weights * size, stderr=False)


@pytest.mark.not_on("jax-xla")
def test_without_an_intercept(xp, rng):
    x, y = hard(rng, N, 1e4, 2, 1)
    fit = assert_contract(xp, x, y, intercept=False)
    assert fit.intercept == 0
    assert np.isnan(fit.intercept_stderr)
    assert_close(fit.r2, 1 - np.sum((y - x @ fit.coef) ** 2) / np.sum(y**2))


def test_the_result_names_its_solver_and_condition(xp, rng):
    easy = ef.ols(*map(xp, regression(rng, 6000)))
    x, y = hard(rng, 6000, 1e7, 3, 1)
    fit, z = ef.ols(xp(x), xp(y)), x - x.mean(axis=0)
    assert (easy.solver, fit.solver) == ("cholesky", "cholesky-qr+refinement")
    assert_close(fit.condition, np.linalg.cond(z / np.linalg.norm(z, axis=0)), 1e-6)


@pytest.mark.parametrize("units", [[1e7, 1, 1, 1], [1e200, 1e-200, 1, 1e150], [1e-160] * 4])
def test_units_change_nothing(xp, rng, units):
    x, y = regression(rng)
    fit = assert_contract(xp, x * units, y)
    assert_close(fit.predict(x * units), ef.ols(x, y).predict(x), 1e-11)


@pytest.mark.not_on("jax-xla")
def test_mixed_units(xp, rng):
    a = rng.standard_normal((200, 2))
    fit = ef.ols(xp(a * [1e7, 1]), xp(a.sum(axis=1)))
    assert_close(fit.coef, [1e-7, 1])
    assert int(fit.rank) == 2


def test_extreme_responses(xp, rng):
    x, y = regression(rng)
    assert_contract(xp, x, y * 1e200)
    assert_contract(xp, x, y * 1e-200)
    with pytest.raises(ValueError, match="too large or too small for float64"):
        ef.ols(xp(x * 1e-200), xp(y * 1e200))


@pytest.mark.float32
@pytest.mark.not_on("strict", "cupy")
def test_long_float32_sums(xp, rng):
    x = rng.integers(1000, 10000, (1_000_000, 2)).astype(np.float32)
    fit = ef.ols(xp(x), xp(3 * x[:, 0] - 5 * x[:, 1] + 2))
    assert_close(fit.intercept, 2, 1e-4)
    assert_close(fit.coef, [3, -5], 1e-6)


@pytest.mark.backends("numpy", "torch")
@pytest.mark.parametrize("kind", ["sorted", "drifting", "wild first row", "indicators"])
def test_awkward_rows_across_many_blocks(xp, rng, kind):
    x, y = regression(rng, 150_000)
    if kind == "sorted":
        x = np.sort(x, axis=0) + 1e-2 * x
    elif kind == "drifting":
        x += np.arange(len(x))[:, None] * [1e3, 0, 1e-3, 0]
    elif kind == "wild first row":
        x[0] = [1e9, -1e4, 0, 0]
    else:
        x = (np.arange(len(x))[:, None] % [2, 17, 5, 3] == 0) * 0.1
    assert_contract(xp, x, y)


@pytest.mark.backends("numpy", "torch", "jax")
def test_repeated_rows_do_not_bias_the_one_pass_answer(xp, rng):
    x = rng.standard_normal((10, 1))
    for noise in (0.02, 0.03, 0.05):
        y = x[:, 0] + noise * rng.standard_normal(10)
        fit = host(ef.ols(xp(np.tile(x + 10, (40_000, 1))), xp(np.tile(y + 10, 40_000))))
        expected = exact.least_squares(x + 10, y + 10)
        assert fit.solver == "cholesky"
        assert_close(fit.sigma, expected.sigma * np.sqrt(8 * 40_000 / (400_000 - 2)), 1e-10)
        assert_close(fit.intercept, expected.intercept, 0, 1e-10 * expected.sigma)


def test_predictions_survive_large_offsets(xp, rng):
    x, y = (np.round(a * 1024) / 1024 for a in regression(rng))
    fit, near = ef.ols(xp(x + 2.0**40), xp(y)), ef.ols(x, y)
    assert_close(fit.predict(xp(x + 2.0**40)), near.predict(x), 0, 1e-12)
    assert_close(fit.residuals(xp(x + 2.0**40), xp(y)), y - near.predict(x), 0, 1e-12)


@pytest.mark.everywhere
def test_collinear_columns(xp):
    with pytest.warns(ef.RankWarning, match=r"rank 1 but 2 columns. Columns 0, 1"):
        shifted = host(ef.ols(xp(np.c_[T, T + 2]), xp(3 * T + 1)))
    with pytest.warns(ef.RankWarning):
        doubled = host(ef.ols(xp(np.c_[T, 2 * T]), xp(5 * T)))
    assert_close(shifted.coef, [1.5, 1.5])
    assert_close(shifted.intercept, -2)
    assert_close(doubled.coef, [1, 2])
    assert shifted.rank == doubled.rank == 1
    assert shifted.ok
    assert shifted.condition == np.inf
    assert np.isnan([*shifted.stderr, shifted.intercept_stderr]).all()
    assert np.isfinite(doubled.intercept_stderr)


DEPENDENT = {
    "duplicated": (lambda a, b, c: [a, b, c, a], [0, 3]),
    "rescaled": (lambda a, b, c: [a, b * 2.0**-40, c, a * 3 * 2.0**30], [0, 3]),
    "shifted": (lambda a, b, c: [a, b, c, b + 1e9], [1, 3]),
    "summed": (lambda a, b, c: [a, b, c * 2.0**-35, a + b], [0, 1, 3]),
    "indicators": (lambda a, b, c: [a % 3 == 0, a % 3 == 1, c, a % 3 == 2], [0, 1, 3]),
    "constant": (lambda a, b, c: [a, a * 0 + 0.1, c, a * 0], [1, 3]),
    "two pairs": (
        lambda a, b, c: [a * 2.0**35, b * 2.0**-35, a * 2.0**34, b * 2.0**-33],
        [0, 1, 2, 3],
    ),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_deficient_designs_get_the_minimum_norm(xp, rng, kind):
    make, unidentified = DEPENDENT[kind]
    base = rng.integers(-50, 50, (3, N)).astype(float)
    x, y = np.array(make(*base), float).T, base.sum(axis=0) + rng.standard_normal(N)
    with pytest.warns(ef.RankWarning, match=", ".join(map(str, unidentified))):
        fit = host(ef.ols(xp(x), xp(y)))
    assert fit.rank == (2 if kind in ("constant", "two pairs") else 3)
    assert fit.df_resid == N - fit.rank - 1
    assert_close(fit.coef, exact.minimum_norm(x, y), 1e-10, 1e-40)
    assert list(np.flatnonzero(np.isnan(fit.stderr))) == unidentified
    if kind == "duplicated":
        assert_close(fit.stderr[1:3], exact.least_squares(x[:, :3], y).stderr[1:], 1e-10)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_dependence_is_seen_through_rounding(xp, rng):
    for _ in range(10):
        x, y = regression(rng)
        x[:, 3] = 0.1 * x[:, 0] - 0.7 * x[:, 1] + 11
        with pytest.warns(ef.RankWarning):
            fit = ef.ols(xp(x, np.float32), xp(y, np.float32))
        assert_close(fit.coef, lstsq(x, y)[0], 0, 1e-4)


@pytest.mark.parametrize("p", [30, 20_000])
def test_more_columns_than_rows(xp, rng, p):
    x, y = rng.standard_normal((12, p)) + 2, rng.standard_normal(12)
    with pytest.warns(ef.RankWarning, match="rank 11"):
        fit = host(ef.ols(xp(x), xp(y)))
    assert_close(fit.coef, lstsq(x, y)[0], 0, 1e-13)
    assert_close(fit.predict(x), y, 0, 1e-12)
    assert np.isnan(fit.stderr).all()


@pytest.mark.parametrize("shape", [(N, P), (12, 300)])
def test_ridge_is_scikit_learns(xp, rng, shape):
    x, y = regression(rng, *shape)
    weights = rng.uniform(0.5, 2, len(x))
    fit = ef.ols(xp(x), xp(y), weights=xp(weights), ridge=7.0)
    peer = need("sklearn.linear_model").Ridge(7.0, solver="svd").fit(x, y, weights)
    assert_close(fit.coef, peer.coef_, 1e-9, 1e-13)
    assert_close(fit.intercept, peer.intercept_, 1e-10)
    assert_close(fit.r2, peer.score(x, y, weights))
    for name in ("stderr", "pvalue", "sigma", "aic", "fvalue"):
        with pytest.raises(ValueError, match="ridge fit is biased"):
            getattr(fit, name)


@pytest.mark.not_on("jax-xla")
def test_ridge_on_hard_and_collinear_designs(xp, rng):
    x, y = hard(rng, N, 1e9, 3, 1)
    assert_contract(xp, x, y, ridge=1e-14)
    assert_contract(xp, np.c_[x, x[:, 0]] * [1, 1e-200, 1, 1e200, 1], y, ridge=0.5)


def test_zero_weights_are_dropped_rows(xp):
    fit = ef.ols(xp(range(5)), xp([0, 1, 3, 2, 99]), weights=xp([1, 1, 1, 1, 0]))
    assert_close(fit.stderr, [0.424264], 0, 5e-7)
    assert_close(fit.intercept_stderr, 0.793725, 0, 5e-7)
    assert int(fit.n_samples) == 4
    hidden = ef.ols(xp([0, 1, 2, 3, np.inf]), xp([0, 1, 3, 2, np.nan]), weights=xp([1, 1, 1, 1, 0]))
    assert_close(hidden.stderr, host(fit.stderr))


def test_several_responses(xp, rng):
    x, y = regression(rng)
    ys = np.c_[y, x[:, 0] * 1e9, np.full(N, 0.1)]
    fit = ef.ols(xp(x), xp(ys))
    assert fit.predict(xp(x)).shape == (N, 3)
    assert_close(fit.coef, np.c_[lstsq(x, y)[0], [1e9, 0, 0, 0], np.zeros(P)], 1e-12, 1e-7)
    assert_close(fit.r2, [ef.ols(x, y).r2, 1, np.nan])
