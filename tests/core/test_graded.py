"""Components far below the first: loud variables, and what counts as null."""

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import B_VARIANCES, B, factors
from tests.libraries import assert_close, float_types, host, need

LOUDNESS = {np.float64: (1e8, 1e17, 1e60), np.float32: (1e4, 1e6, 1e12)}
CONTRACT = {np.float64: 1e-8, np.float32: 1e-3}


@pytest.mark.float32
def test_a_loud_column_leaves_the_other(xp):
    for dtype, _ in float_types(xp):
        for loud in LOUDNESS[dtype]:
            model = ef.pca(xp(B * [loud, 1], dtype))
            assert_close(model.explained_variance, B_VARIANCES * [loud**2, 1], CONTRACT[dtype])
            given = ef.pca_from_covariance(xp(np.diag([10 * loud, 1]), dtype))
            assert_close(given.explained_variance, [10 * loud, 1], CONTRACT[dtype])


def with_loud_columns(rng, shape, loud, dtype):
    """Correlated columns at three levels of loudness, with a loud one given twice."""
    x = factors(rng, *shape, rank=3, noise=0.5)
    x[:, 2] *= loud
    x[:, 5] *= np.sqrt(loud)
    x[:, 7] = 4 * x[:, 2]
    return x.astype(dtype)


@pytest.mark.float32
@pytest.mark.not_on("jax-x32")
@pytest.mark.parametrize("shape", [(60, 9), (8, 14)], ids=["tall", "wide"])
def test_correlated_loud_columns(xp, rng, shape):
    for dtype, _ in float_types(xp)[: 1 if xp.name == "jax" else 2]:
        for loud in LOUDNESS[dtype]:
            x, rank = with_loud_columns(rng, shape, loud, dtype), min(shape[0], shape[1]) - 1
            model, rtol = host(ef.pca(xp(x))), CONTRACT[dtype]
            assert model.rank == rank
            assert_close(model.explained_variance[:rank], exact.variances(x)[:rank], rtol)
            scores = model.transform(x, whiten=True)[:, :rank]
            assert_close(np.cov(scores, rowvar=False), np.eye(rank), 0, 10 * rtol)


@pytest.mark.float32
@pytest.mark.not_on("jax-x32")
def test_a_loud_covariance_matrix(xp, rng):
    for dtype, _ in float_types(xp):
        for loud in LOUDNESS[dtype]:
            x = with_loud_columns(rng, (60, 9), loud, dtype)
            matrix = np.cov(x, rowvar=False).astype(dtype)
            model = host(ef.pca_from_covariance(xp(matrix), mean=xp(x.mean(axis=0))))
            assert_close(
                model.explained_variance, [*exact.eigenvalues(matrix)[:8], 0], CONTRACT[dtype]
            )
            scores = model.transform(x, whiten=True)[:, :8]
            assert_close(np.cov(scores, rowvar=False), np.eye(8), 0, 10 * CONTRACT[dtype])


def test_a_loud_column_does_not_hide_an_indefinite_block():
    with pytest.raises(ValueError, match="indefinite"):
        ef.pca_from_covariance([[1e20, 0, 0], [0, 1, 2], [0, 2, 1]])


@pytest.mark.parametrize("shape", [(400, 300), (300, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize("loud", [1e7, 1e20])
def test_every_solver_and_source(rng, shape, loud):
    x = factors(rng, *shape) * (rng.random(shape) < 0.3)
    # As a column grows louder, the other variances tend to those of the residuals from it.
    basis = np.linalg.qr(np.c_[np.ones(len(x)), x[:, 0]])[0]
    rest = np.linalg.svd(x - basis @ (basis.T @ x), compute_uv=False)[:4] ** 2 / (len(x) - 1)
    x[:, 0] *= loud
    for model in (
        ef.pca(x, 5, solver="krylov"),
        ef.pca(need("scipy.sparse").csr_array(x), 5, solver="krylov"),
        ef.pca(need("dask.array").from_array(x, chunks=200), 5),
        (ef.moments(x[:100]) + ef.moments(x[100:])).pca(5),
        ef.pca_from_covariance(ef.covariance(x), 5, solver="krylov"),
    ):
        assert_close(model.explained_variance, [x[:, 0].var(ddof=1), *rest], 1e-8)
    batch = ef.pca(np.stack([*factors(rng, 2 * shape[0], shape[1]).reshape(2, *shape), x]), 5)
    assert_close(batch.explained_variance[2, 1:], rest, 1e-8)


@pytest.mark.backends("jax")
def test_under_jit(xp, rng):
    x, jit = with_loud_columns(rng, (60, 9), 1e12, np.float64), need("jax").jit
    for model in (jit(ef.pca)(xp(x)), jit(ef.pca_from_covariance)(xp(np.cov(x, rowvar=False)))):
        assert_close(model.explained_variance, [*exact.variances(x)[:8], 0], 1e-8)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
def test_rounding_is_still_null(xp, rng):
    for dtype, _ in float_types(xp):
        values = rng.random((300, 40)).astype(dtype)
        product = rng.standard_normal((200, 30)).astype(dtype) @ values[:30]
        for x, rank in [
            (values / values.sum(axis=1, keepdims=True), 39),
            (np.c_[values, values.sum(axis=1)], 40),
            (np.c_[values, values[:, 0] * 1.8 + 32], 40),
            (np.c_[values, values[:, :2] * dtype(1e9), values[:, 0] * dtype(3.7e9)], 40),
            (product, 30),
            (product.T, 30),
            (np.eye(7, dtype=dtype)[rng.integers(7, size=300)], 6),
        ]:
            assert int(ef.pca(xp(x)).rank) == int(ef.moments(xp(x)).pca().rank) == rank
            assert int(ef.pca_from_covariance(ef.covariance(xp(x))).rank) == rank


@pytest.mark.float32
def test_a_float32_covariance_matrix_meets_the_contract(xp, rng):
    vectors = np.linalg.qr(rng.standard_normal((100, 100)))[0]
    matrix = ((vectors * np.geomspace(1, 3e-6, 100)) @ vectors.T).astype(np.float32)
    matrix = np.maximum(matrix, matrix.T)
    expected = np.linalg.eigvalsh(matrix.astype(float))[::-1]
    assert_close(ef.pca_from_covariance(xp(matrix)).explained_variance, expected, 1e-3)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
def test_a_steep_float32_matrix_by_krylov(xp, rng):
    vectors = np.linalg.qr(rng.standard_normal((300, 8)))[0]
    matrix = ((vectors * np.geomspace(1, 2e-6, 8)) @ vectors.T).astype(np.float32)
    matrix = np.maximum(matrix, matrix.T)
    expected = np.linalg.eigvalsh(matrix.astype(float))[:-9:-1]
    model = ef.pca_from_covariance(xp(matrix), 10, solver="krylov")
    assert_close(model.explained_variance, [*expected, 0, 0], 1e-3)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
def test_regression_and_residuals_beside_a_loud_column(xp, rng):
    for dtype, rtol in float_types(xp):
        x = (rng.standard_normal((80, 3)) * [LOUDNESS[dtype][1], 2, 1]).astype(dtype)
        y = (x[:, 1] - x[:, 2] + rng.standard_normal(80)).astype(dtype)
        assert_close(ef.pcr(xp(x), xp(y), 3).coef, exact.least_squares(x, y).coef, 100 * rtol)
        left = host(ef.pca(xp(x), 2).q(xp(x))).sum() / 79
        assert_close(left, exact.variances(x)[2], CONTRACT[dtype])


@pytest.mark.parametrize("solver", ["eigh", "krylov"])
def test_a_singular_covariance_matrix_gains_no_components(xp, solver):
    datasets = need("sklearn.datasets")
    digits, wine = datasets.load_digits().data, datasets.load_wine().data
    cases = [(digits, 61), (datasets.load_breast_cancer().data[:20], 19)]
    cases += [(np.c_[wine, np.full(len(wine), value)], 13) for value in (0, 0.1)]
    for x, rank in cases:
        c, mean = np.cov(x, rowvar=False), x.mean(axis=0)
        assert host(ef.pca_from_covariance(xp(c), solver=solver).rank) == rank
        model = ef.pca_from_covariance(xp(c), mean=xp(mean), solver=solver)
        assert_close(host(model.t2(xp(x))).sum() / (len(x) - 1), rank, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [0, 0.1])
def test_a_constant_variable_is_never_a_component(rng, dtype, value):
    for _ in range(60):
        x = rng.standard_normal((100, 7)).astype(dtype)
        x[:, 3] = value
        assert ef.pca(x).rank == ef.pca(x, scale=True).rank == 6


def test_a_constant_variable_in_a_float32_covariance_matrix():
    x = np.float32(np.c_[need("sklearn.datasets").load_wine().data, np.full(178, 0.1)])
    assert ef.pca_from_covariance(np.cov(x.T, dtype=np.float32), mean=x.mean(axis=0)).rank == 13
