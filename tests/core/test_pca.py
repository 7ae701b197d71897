import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import B_VARIANCES, B, factors, svd_pca
from tests.libraries import assert_close, host

SHAPES = pytest.mark.parametrize("shape", [(200, 12), (13, 300)], ids=["tall", "wide"])


@SHAPES
@pytest.mark.parametrize(
    ("center", "scale", "weighted"),
    [(True, False, False), (False, True, False), (True, True, True)],
)
def test_against_an_svd(xp, rng, shape, center, scale, weighted):
    x = factors(rng, *shape)
    weights = rng.uniform(0.1, 5, len(x)) * (np.arange(len(x)) != 2) if weighted else None
    model = ef.pca(xp(x), 5, center=center, scale=scale, weights=xp(weights))
    variances, components = svd_pca(x, center=center, scale=scale, weights=weights)
    assert xp.holds(model.components, model.explained_variance_ratio, model.mean, model.scale)
    assert_close(model.explained_variance, variances[:5], 1e-10)
    assert_close(model.explained_variance_ratio, variances[:5] / variances.sum(), 1e-10)
    assert_close(model.components, components[:5], 0, 1e-9)
    assert_close(model.mean, np.average(x, axis=0, weights=weights) * center)


@SHAPES
def test_round_trip_and_whitening(xp, rng, shape):
    x = factors(rng, *shape)
    model = ef.pca(xp(x), scale=True)
    for whiten in (False, True):
        scores = model.transform(xp(x), whiten=whiten)
        assert xp.holds(scores)
        expected = np.eye(12) if whiten else np.diag(host(model.explained_variance))
        assert_close(np.cov(host(scores), rowvar=False), expected, 1e-10, 1e-11)
        assert_close(model.inverse_transform(scores, whiten=whiten), x, 0, 1e-12)


@pytest.mark.not_on("jax-xla")
def test_variables_as_rows(xp, rng):
    x = factors(rng, 13, 300)
    model, plain = ef.pca(xp(x.T), variables="rows"), ef.pca(x)
    scores = model.transform(xp(x.T))
    assert_close(scores, plain.transform(x), 0, 1e-11)
    assert_close(model.inverse_transform(scores), x.T)


@SHAPES
@pytest.mark.parametrize("offset", [0, 1e5])
def test_small_variances(xp, rng, shape, offset):
    x = exact.with_spectrum(rng, shape[0], np.geomspace(1, 1.2e-6, 12), shape[1]) + offset
    model = host(ef.pca(xp(x)))
    expected = exact.variances(x) if shape[1] == 12 else svd_pca(x)[0]
    assert_close(model.explained_variance, expected, 1e-8)
    assert_close(model.components @ model.components.T, np.eye(12), 0, 1e-14)


@SHAPES
@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_small_variances_in_float32(xp, rng, shape):
    x = (exact.with_spectrum(rng, shape[0], np.geomspace(1, 1.2e-3, 12), shape[1]) + 5).astype("f")
    model = host(ef.pca(xp(x)))
    assert model.components.dtype == model.explained_variance.dtype == np.float32
    assert_close(model.explained_variance, svd_pca(x)[0], 1e-3)
    assert_close(model.components @ model.components.T, np.eye(12), 0, 2e-6)


@SHAPES
def test_null_components_are_zero(xp, rng, shape):
    x = exact.with_spectrum(rng, shape[0], [1, 1e-3, 1e-7, 1e-8], shape[1])
    model = host(ef.pca(xp(x)))
    assert model.rank == 3
    assert not model.components[3:].any()
    assert not model.explained_variance[3:].any()
    assert not model.transform(rng.standard_normal(shape), whiten=True)[:, 3:].any()


def test_large_means(xp):
    model = ef.pca(xp(B + 1e9))
    assert_close(model.explained_variance, B_VARIANCES)
    assert_close(model.transform(xp(B + 1e9)), B, 0, 1e-12)


@pytest.mark.float32
def test_large_means_in_float32(xp):
    assert_close(ef.pca(xp(B + 1000, np.float32)).explained_variance, B_VARIANCES, 1e-6)


def test_tied_loadings_keep_one_sign(xp, rng):
    t = rng.standard_normal(100)
    for _ in range(20):
        model = ef.pca(xp(rng.permutation(np.c_[t, -t])))
        assert_close(model.components[0, :], [0.5**0.5, -(0.5**0.5)])


def test_constant_columns(xp):
    model = host(ef.pca(xp(np.c_[B, np.full(100, 0.1)]), scale=True))
    assert_close(model.explained_variance, [1, 1, 0])
    assert not model.components[:, 2].any()
    flat = host(ef.pca(xp(np.full((100, 3), 0.1)), scale=True))
    assert flat.rank == 0
    assert not flat.explained_variance_ratio.any()


@pytest.mark.parametrize("multiple", [1, 7, 1e-250, 1e250])
def test_weights_are_relative(xp, multiple):
    weights = xp(np.array([1, 1, 9, 9.0]) * multiple)
    model = ef.pca(xp(B[:4]), weights=weights)
    assert_close(model.explained_variance, [6 / 5, 8 / 15])
    assert_close(model.components, [[0, 1], [1, 0]], 0, 1e-15)
    assert_close(ef.covariance(xp(B[:4]), weights=weights), np.diag([8 / 15, 6 / 5]), 1e-12, 1e-16)


def test_very_wide(xp):
    x = np.zeros((4, 60_000))
    x[:, [7, 50_000]] = B[:4]
    assert_close(ef.pca(xp(x)).explained_variance, [8 / 3, 2 / 3, 0])


def test_extreme_units(xp):
    for unit in (1e153, 1e-150):
        assert_close(ef.pca(xp(B * unit)).explained_variance, B_VARIANCES * unit**2)
        assert_close(
            ef.covariance(xp(B * unit)), np.diag(B_VARIANCES) * unit**2, 1e-12, 1e-15 * unit**2
        )
    model = ef.pca(xp(B * [1e200, 1e-200]), scale=True)
    assert_close(model.explained_variance, [1, 1])
    assert_close(model.scale, np.sqrt(B_VARIANCES) * [1e200, 1e-200])
    for function in (ef.pca, ef.covariance):
        for unit in (1e200, 1e-200):
            with pytest.raises(ValueError, match="too large or too small for float64"):
                function(xp(B * unit))


def test_variance_keeps_the_fewest_that_reach_it(xp):
    assert [ef.pca(xp(B), variance=v).components.shape[0] for v in (0.5, 0.8, 0.81)] == [1, 1, 2]


@SHAPES
@pytest.mark.not_on("jax-xla")
def test_dropping_missing_samples(xp, rng, shape):
    x = factors(rng, *shape)
    x[[1, 5], [0, 3]] = np.nan
    model = ef.pca(xp(x), 4, missing="drop")
    assert (int(model.n_dropped), int(model.n_samples)) == (2, len(x) - 2)
    assert_close(model.components, svd_pca(np.delete(x, [1, 5], axis=0), 4)[1], 0, 1e-11)


@pytest.mark.everywhere
def test_covariance_and_its_components(xp, rng):
    x = factors(rng, 200, 12) + 1e6
    matrix = ef.covariance(xp(x))
    assert_close(matrix, np.cov(x - 1e6, rowvar=False), 1e-12, 1e-15)
    assert (host(matrix) == host(matrix).T).all()
    model = ef.pca_from_covariance(matrix, 5, mean=xp(x.mean(axis=0)))
    assert_close(model.transform(xp(x)), ef.pca(x, 5).transform(x), 0, 1e-8)
    with pytest.raises(ValueError, match="mean="):
        ef.pca_from_covariance(matrix, 5).transform(xp(x))


@pytest.mark.not_on("jax-xla")
def test_covariance_of_wide_data(xp, rng):
    x, weights = np.round(factors(rng, 13, 300) * 1024), rng.random(13) * (np.arange(13) > 0)
    expected = np.cov(x, rowvar=False, aweights=weights, ddof=0) * 12 / 11
    for unit in (1, 2.0**-480):
        matrix = ef.covariance(xp((x + 1e9) * unit), weights=xp(weights))
        assert_close(matrix, expected * unit**2, 0, 1e-14 * expected.max() * unit**2)


@pytest.mark.everywhere
@pytest.mark.float32
def test_products_keep_full_precision(xp):
    rows = np.r_[np.eye(64), -np.eye(64)] * (1 + 2.0**-12)
    x = np.tile(rows, (100, 1))
    expected = np.cov(x, rowvar=False)
    assert_close(ef.covariance(xp(x, np.float32)), expected, 0, 1e-6 * expected.max())


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 2], [2, 1]], "indefinite"),
        ([[1, 0], [0, -1e-3]], "indefinite"),
        ([[1, 0.5], [0.5001, 1]], r"not symmetric: it has 0.5 at \[0, 1\]"),
        ([[1, np.nan], [np.nan, 1]], "NaN"),
        ([[1, 0, 0], [0, 1, 0]], "not square"),
    ],
)
def test_impossible_covariance_matrices(xp, matrix, message):
    with pytest.raises(ValueError, match=message):
        ef.pca_from_covariance(xp(matrix), 1)


def test_rounding_in_a_covariance_matrix_is_accepted(xp):
    model = ef.pca_from_covariance(xp([[1, 1 + 1e-13], [1, 1]]))
    assert_close(model.explained_variance, [2, 0])


@pytest.mark.backends("numpy", "torch")
@pytest.mark.parametrize("noise", [0.3, 0.03, 0.002])
@pytest.mark.parametrize("repeated", [False, True])
def test_small_variances_of_a_large_float32_gram_matrix(xp, rng, noise, repeated):
    x = factors(rng, 200 if repeated else 6000, 160, noise=noise).astype(np.float32)
    x = x.repeat(30, axis=0) if repeated else x
    assert_close(ef.pca(xp(x), 20, solver="eigh").explained_variance, svd_pca(x, 20)[0], 1e-3)


def test_a_float32_gram_matrix_that_rounds_a_variance_away(rng):
    """The second component is the difference of two near copies, which their products lose."""
    x = 1e-4 * rng.standard_normal((3000, 160))
    x[:, :2] += rng.standard_normal((3000, 1))
    x[:, 0] += 3e-3 * rng.standard_normal(3000)
    for rows in np.split(x.astype(np.float32), 3):
        assert_close(ef.pca(rows, 2, solver="eigh").explained_variance, svd_pca(rows, 2)[0], 1e-3)


@pytest.mark.parametrize("shape", [(130, 131), (128, 402), (2, 150, 300)])
def test_the_covariance_of_wide_data_in_panels(xp, rng, shape):
    x = rng.normal(1e6, 1, shape)
    z, matrix = x - x.mean(axis=-2, keepdims=True), host(ef.covariance(xp(x)))
    assert_close(matrix, z.mT @ z / (shape[-2] - 1), 0, 1e-13)
