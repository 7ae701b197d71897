import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import N, P, factors, regression, svd_pca
from tests.libraries import assert_close, host


def mixed_batch(rng):
    x, y = regression(rng, batch=(2, 3))
    x[0, 1, :, 3] = x[0, 1, :, 0] + 2
    x[1, 0] = exact.with_spectrum(rng, N, np.geomspace(1, 1e-8, P)) + 1
    x[1, 2] *= [1e200, 1, 1e-200, 1]
    return x, y


@pytest.mark.everywhere
def test_hard_members_get_their_answer_and_leave_the_others_alone(xp, rng):
    x, y = mixed_batch(rng)
    with pytest.warns(ef.RankWarning, match=r"batch member \(0, 1\)"):
        fit = host(ef.ols(xp(x), xp(y)))
    assert fit.rank.tolist() == [[4, 3, 4], [4, 4, 4]]
    assert_close(fit.coef[0, 1], np.linalg.pinv(x[0, 1] - x[0, 1].mean(0), 1e-12) @ y[0, 1], 1e-10)
    for member in [(0, 0), (0, 2), (1, 0), (1, 1), (1, 2)]:
        alone = exact.least_squares(x[member], y[member])
        assert_close(fit.coef[member], alone.coef, 1e-10)
        assert_close(fit.intercept[member], alone.intercept, 1e-10)
        assert_close(fit.sigma[member], alone.sigma, 1e-10)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("options", [{}, {"cov_type": "hc3"}, {"clusters": np.arange(N) % 11}])
def test_inference_and_methods(xp, rng, options):
    x, y = regression(rng, batch=(3,))
    ys, weights = np.stack([y, y**2], axis=-1), rng.uniform(1, 2, N)
    fit = ef.ols(xp(x), xp(ys), weights=xp(weights), **options)
    alone = ef.ols(x[2], ys[2, :, 1], weights=weights, **options)
    for name in ("coef", "pvalue", "intercept_stderr", "fvalue", "aic", "adjusted_r2"):
        assert_close(host(getattr(fit, name))[2, ..., 1], getattr(alone, name), 1e-9)
    limits = host(fit.predict_interval(xp(x), kind="confidence"))
    assert_close(limits[2, :, 1], alone.predict_interval(x[2], kind="confidence"), 1e-9)
    assert_close(host(fit.predict(xp(x[0])))[2, :, 1], alone.predict(x[0]), 1e-9)


def test_a_batch_large_enough_to_be_split(rng):
    x, y = regression(rng, batch=(7000,))
    x[6999, :, 1] = x[6999, :, 0] + 1e-7 * x[6999, :, 1]
    fit = ef.ols(x, y)
    for member in (0, 3500, 6999):
        assert_close(fit.coef[member], exact.least_squares(x[member], y[member]).coef, 1e-10)
    x[5000, 7, 2] = np.nan
    with pytest.raises(ValueError, match=r"member \(5000,\) .* column 2, the first in row 7"):
        ef.ols(x, y)


@pytest.mark.parametrize(
    ("shape", "solver"), [((60, 8), "auto"), ((9, 70), "auto"), ((520, 500), "krylov")]
)
def test_pca(xp, rng, shape, solver):
    graded = exact.with_spectrum(rng, shape[0], [1, 1e-3, 1e-5], shape[1])
    x = np.stack([factors(rng, *shape), graded])
    model = host(ef.pca(xp(x), 4, solver=solver))
    assert model.rank.tolist() == [4, 3]
    for member, rank in enumerate(model.rank):
        variances, components = svd_pca(x[member], rank)
        assert_close(model.explained_variance[member, :rank], variances, 1e-8)
        assert_close(model.components[member, :rank], components, 0, 1e-7)
    assert model.transform(x).shape == (2, shape[0], 4)


@pytest.mark.not_on("jax-xla")
def test_covariance_and_moments(xp, rng):
    x = regression(rng, batch=(3,))[0]
    expected = np.stack([np.cov(member, rowvar=False) for member in x])
    assert_close(ef.covariance(xp(x)), expected, 1e-11)
    summary = ef.moments(xp(x[:, :5])) + ef.moments(xp(x[:, 5:]))
    assert_close(summary.covariance(), expected, 1e-11)
    model = ef.pca_from_covariance(xp(expected))
    assert_close(model.explained_variance, np.linalg.eigvalsh(expected)[:, ::-1])
    with pytest.raises(TypeError, match="Pass k"):
        ef.pca(xp(x), variance=0.9)


def test_a_large_batch_of_small_members(rng):
    x, y = rng.normal(3, 1, (1500, 30, 3)), rng.standard_normal((1500, 30, 2))
    fit, model = ef.ols(x, y, cov_type="hc1"), ef.pca(x, 2)
    for i in (0, 700, 1499):
        alone = ef.ols(x[i], y[i], cov_type="hc1")
        assert_close(fit.stderr[i], alone.stderr, 1e-10)
        assert_close(fit.predict(x)[i], alone.predict(x[i]), 0, 1e-12)
        assert_close(fit.leverage(x)[i], alone.leverage(x[i]), 1e-10)
        assert_close(model.transform(x)[i], ef.pca(x[i], 2).transform(x[i]), 0, 1e-10)
