"""No decision on rank hangs on how one LAPACK rounds."""

import warnings

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._engine.backend import HOST
from tests.exact import minimum_norm, wide_ridge
from tests.examples import lstsq
from tests.libraries import assert_close, float_types, host

pytestmark = pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")

ROUNDINGS = 100


@pytest.fixture(params=[0, 1])
def coarse_lapack(request, monkeypatch):
    """Each factorisation is that of a matrix a hundred roundings away, and so are its vectors."""
    rng, kind = np.random.default_rng(request.param), type(HOST)

    def noise(matrix, size, symmetric=False):
        values = rng.standard_normal(matrix.shape)
        values = values + values.mT if symmetric else values
        values /= np.sqrt(matrix.shape[-2]) + np.sqrt(matrix.shape[-1])
        return (ROUNDINGS * np.finfo(matrix.dtype).eps * size * values).astype(matrix.dtype)

    def moved(matrix, symmetric=False):
        size = np.linalg.norm(matrix, 2, axis=(-2, -1), keepdims=True) if matrix.size else 0
        return matrix + noise(matrix, size, symmetric)

    def by_columns(matrix):
        return matrix + noise(matrix, np.linalg.norm(matrix, axis=-2, keepdims=True))

    def svd(_, matrix):
        left, values, right = np.linalg.svd(moved(matrix), full_matrices=False)
        return left + noise(left, 1), values, right + noise(right, 1)

    def eigh(_, matrix):
        values, vectors = np.linalg.eigh(moved(matrix, True))
        return values, vectors + noise(vectors, 1)

    def qr(_, matrix):
        q, r = np.linalg.qr(by_columns(matrix))
        return q + noise(q, 1), r

    def cholesky(backend, matrix, plain=kind.cholesky):
        sizes = np.sqrt(abs(np.linalg.diagonal(matrix)))[..., None]
        return plain(backend, matrix + noise(matrix, sizes * sizes.mT, True))

    monkeypatch.setattr(kind, "svd", svd)
    monkeypatch.setattr(kind, "eigh", eigh)
    monkeypatch.setattr(kind, "qr", qr)
    monkeypatch.setattr(kind, "qr_factor", lambda b, matrix: qr(b, matrix)[1])
    monkeypatch.setattr(kind, "cholesky", cholesky)
    monkeypatch.setattr(kind, "inverse_cholesky", lambda b, m: b.invert_factor(b.cholesky(m).mT))


def of_rank(rng, n, p, rank):
    basis = rng.standard_normal((n, rank))
    x = basis @ rng.standard_normal((rank, p))
    return x, basis @ rng.standard_normal(rank) + rng.standard_normal(n)


SHAPES = [(200, 300, 20), (400, 260, 65), (30, 3, 2), (50, 12, 1), (20, 40, 5), (12, 90, 1)]


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize(("n", "p", "rank"), SHAPES[:2])
def test_the_rank_of_a_product(xp, rng, n, p, rank):
    x, y = of_rank(rng, n, p, rank)
    for dtype, rtol in float_types(xp):
        fit = host(ef.ols(xp(x, dtype), xp(y, dtype)))
        assert fit.rank == rank
        assert_close(fit.coef, lstsq(x, y)[0], rtol, rtol)


@pytest.mark.parametrize(("n", "p", "rank"), SHAPES)
@pytest.mark.parametrize("intercept", [True, False])
def test_regression(coarse_lapack, rng, n, p, rank, intercept):
    x, y = of_rank(rng, n, p, rank)
    expected = lstsq(x, y)[0] if intercept else np.linalg.lstsq(x, y, rcond=1e-11)[0]
    halves = [ef.moments(x[part], y[part]) for part in (slice(n // 2), slice(n // 2, n))]
    fits = [ef.ols(x, y, intercept=intercept), sum(halves).ols(intercept=intercept)]
    for fit in fits:
        assert fit.rank == rank
        assert_close(fit.coef, expected, 1e-9, 1e-11)
        assert np.isfinite(fit.predict_interval(x)).all()
        assert np.isnan(fit.predict_interval(rng.standard_normal((3, p)))).all()
    assert ef.ols([x, x], [y, y], intercept=intercept).rank.tolist() == [rank, rank]


@pytest.mark.parametrize(("n", "p", "rank"), SHAPES)
def test_components(coarse_lapack, rng, n, p, rank):
    x, y = of_rank(rng, n, p, rank)
    assert ef.pca(x).rank == ef.pca(x, scale=True).rank == ef.moments(x).pca().rank == rank
    assert ef.pca_from_covariance(np.cov(x.T)).rank == rank
    assert ef.pcr(x, y, rank + 1).rank == rank
    assert ef.pls(x, y, rank + 1).rank <= rank


@pytest.mark.parametrize(("n", "p", "rank"), SHAPES)
def test_the_default_penalties(coarse_lapack, rng, n, p, rank):
    x, y = of_rank(rng, n, p, rank)
    least = np.linalg.svdvals(x - x.mean(axis=0))[rank - 1]
    assert_close(ef.ridge_cv(x, y, folds="loo").penalties[0], least**2 / 1000, 1e-8)


@pytest.mark.parametrize("p", [4, 30, 100])
@pytest.mark.parametrize("size", [1e-6, 1e-11])
def test_a_small_direction_stays_beside_a_null_one(coarse_lapack, rng, p, size):
    x, y = of_rank(rng, 60, p, 2)
    x = x + size * np.outer(rng.standard_normal(60), rng.standard_normal(p))
    assert ef.ols(x, y).rank == 3


def test_which_terms_are_identified(coarse_lapack, rng):
    x, y = rng.standard_normal((40, 3)), rng.standard_normal(40)
    expected = ef.ols(x, y, cov_type="hc1")
    fit = ef.ols(np.c_[x, x[:, 0] - 2 * x[:, 1]], y, cov_type="hc1")
    assert np.isnan(fit.stderr).tolist() == [True, True, False, True]
    assert_close(fit.stderr[2], expected.stderr[2], 1e-10)
    assert_close(fit.intercept_stderr, expected.intercept_stderr, 1e-10)
    assert_close(fit.test("x0 + x3").stderr, expected.stderr[:1], 1e-10)
    assert fit.anova()["df"].tolist() == [0, 0, 1, 0, 36]


@pytest.mark.float32
@pytest.mark.parametrize("rows", [9, 60])
def test_indicators_beside_a_float32_column_that_they_explain(xp, rng, rows):
    x = 100 + rng.standard_normal((rows, 12))
    x[:, :3] = np.eye(3)[np.arange(rows) % 3]
    x[:, 3] = x[:, :3] @ x[:3, 3]
    x, y = x.astype(np.float32), rng.standard_normal(rows).astype(np.float32)
    assert_close(ef.ols(xp(x, np.float32), xp(y, np.float32)).coef, minimum_norm(x, y), 1e-4)


@pytest.mark.float32
@pytest.mark.parametrize("columns", [12, 64, 65])
def test_too_few_rows_far_from_zero(xp, rng, columns):
    x = (3e3 + rng.standard_normal((12, columns))).astype(np.float32)
    y = rng.standard_normal(12).astype(np.float32)
    expected = wide_ridge(x, y, 1e-60)
    coef = host(ef.ols(xp(x, np.float32), xp(y, np.float32)).coef)
    assert np.linalg.norm(coef - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("step", [2, 4])
def test_too_few_spectra_with_one_repeated(meats, step):
    x, y = (values[[*range(11), 3]].astype(np.float32) for values in meats)
    expected = wide_ridge(x[:11, ::step], y[:11], 1e-60)
    coef = ef.ols(x[:, ::step], y).coef
    assert np.linalg.norm(coef - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.float32
@pytest.mark.backends("jax-x32-xla")
def test_too_few_spectra_without_float64(xp, meats):
    x, y = meats[0][:12, ::2].astype(np.float32), meats[1][:12].astype(np.float32)
    expected = wide_ridge(x, y, 1e-60)
    coef = host(ef.ols(xp(x, np.float32), xp(y, np.float32)).coef)
    # One rounding times the condition number, as from an SVD.
    assert np.linalg.norm(coef - expected) < 2.0**-23 * 1e4 * np.linalg.norm(expected)


@pytest.mark.parametrize("copies", [1, 5])
def test_a_rounded_copy_with_one_row_to_spare(rng, copies):
    """By chance, the other columns may take up nearly all its rounding."""
    for _ in range(100):
        x = rng.standard_normal((6, 4)) + np.array([5, 0, 0, 0])
        x[:, 2] = x[:, 1] + x[:, 2] / 1000
        x = np.tile(np.c_[x, 2.54 * x[:, 0]], (copies, 1)).astype(np.float32)
        fit = ef.ols(x, rng.standard_normal(len(x)).astype(np.float32))
        assert np.isnan(fit.stderr).tolist() == [True, False, False, False, True]


def test_nested_factors(coarse_lapack, rng):
    rows = np.arange(72)
    data = pd.DataFrame({"pen": rows // 24, "bird": rows // 6, "x": rng.standard_normal(72)})
    data["y"] = rng.standard_normal(72)
    with warnings.catch_warnings(record=True):
        fit = ef.lm("y ~ x + C(pen) + C(bird)", data)
    assert fit.df_resid == 72 - 13
    assert fit.anova(1)["df"].tolist() == [1, 2, 9, 59]
    assert np.isfinite(fit.predict(data)).all()
    assert_close(fit.stderr[0], ef.lm("y ~ x | pen + bird", data).stderr[0], 1e-10)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("noise", [0, 1e-5])
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
def test_all_components_of_many_columns_with_a_dependence(xp, rng, noise, options):
    x = rng.standard_normal((900, 190))
    x[:, 0] = x[:, 1:40].sum(axis=1) / 6 + noise * rng.standard_normal(900)
    x[:, 50] = x[:, 51]
    model = host(ef.pca(xp(x), **options))
    z = (x - model.mean) / model.scale
    assert model.rank == 188 + bool(noise)
    kept = slice(model.rank)
    assert_close(model.explained_variance[kept], np.linalg.svdvals(z)[kept] ** 2 / 899, 1e-9)
    scores = model.transform(x, whiten=True)[:, kept]
    assert_close(scores.T @ scores / 899, np.eye(model.rank), 0, 1e-8)


@pytest.mark.float32
@pytest.mark.parametrize(("origin", "step"), [(2459000.5, 1), (1.7e9, 3600), (20200102, 2)])
def test_indicators_beside_the_float32_dates_that_they_stand_for(xp, rng, origin, step):
    day = np.arange(90) % 9
    x = np.c_[rng.standard_normal((90, 2)), np.eye(9)[day], origin + step * day].astype(np.float32)
    y = (day + rng.standard_normal(90)).astype(np.float32)
    expected = minimum_norm(x, y)
    # In norm, as the contract is: some of the indicators' coefficients are near zero.
    error = host(ef.ols(xp(x, np.float32), xp(y, np.float32)).coef) - expected
    assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(expected)


def test_a_date_that_is_mostly_rounding_hides_no_other_term(rng):
    x = np.c_[20240101 + rng.integers(0, 31, 400), rng.random(400), np.eye(3)[np.arange(400) % 3]]
    x, y = x.astype(np.float32), rng.random(400, np.float32)
    fit = ef.ols(x, y)
    assert np.isfinite(fit.stderr).tolist() == [False, True, False, False, False]
    assert_close(fit.coef[1:], minimum_norm(x[:, 1:], y), 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rounding_of_a_copy_hides_no_indicator(rng, dtype):
    """With three levels, that rounding is exactly a multiple of the indicator."""
    level = np.arange(60) % 3
    year = 2000 + 1.1 * level
    fit = ef.ols(np.c_[level == 1, year, 0.3 * year].astype(dtype), rng.random(60, dtype))
    assert np.isnan(fit.stderr).tolist() == [False, True, True]
