import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import eigenfit as ef
from tests import exact
from tests.examples import svd_pca
from tests.libraries import assert_close

FORMATS = [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array]


def counts(rng, n, p, rate=0.1):
    """Clustered counts, with an empty column, a constant one and one far from zero."""
    rates = rate * rng.lognormal(0, 1, (6, p))
    x = rng.poisson(rates[rng.integers(6, size=n)]).astype(float)
    x[:, 0], x[:, 1] = 0, 0.1
    x[:, 2] += 1e9
    return x


@pytest.mark.parametrize("make", FORMATS)
@pytest.mark.parametrize("shape", [(400, 300), (300, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize("solver", ["eigh", "krylov"])
def test_pca_matches_dense(rng, make, shape, solver):
    x = counts(rng, *shape, rate=0.01 if make is FORMATS[0] else 0.1)
    weights = rng.random(len(x)) * (rng.random(len(x)) < 0.9)
    for options in ({}, {"scale": True, "weights": weights}):
        model, dense = ef.pca(make(x), 4, solver=solver, **options), ef.pca(x, 4, **options)
        assert model.solver == solver
        assert_close(model.explained_variance_ratio, dense.explained_variance_ratio, 1e-10)
        assert_close(model.components, dense.components, 0, 1e-7)
        assert_close(model.transform(make(x)), model.transform(x), 0, 1e-11)
    assert_close(ef.pca(make(x), 4, solver=solver).explained_variance, svd_pca(x, 4)[0], 1e-10)


@pytest.mark.parametrize("rate", [0.003, 0.3])
def test_ols_and_covariance_match_dense(rng, rate):
    x = counts(rng, 3000, 120, rate)
    sparse, weights = scipy.sparse.csr_array(x), rng.random(3000)
    y = x[:, 3:] @ rng.standard_normal((117, 2)) + rng.standard_normal((3000, 2))
    assert_close(
        ef.covariance(sparse, weights=weights), ef.covariance(x, weights=weights), 0, 1e-13
    )
    assert_close(ef.moments(sparse, y).covariance(), ef.covariance(x), 0, 1e-13)
    for options in ({}, {"weights": weights, "cov_type": "hc1"}, {"intercept": False}):
        fit, dense = ef.ols(sparse[:, 2:], y, **options), ef.ols(x[:, 2:], y, **options)
        assert_close(fit.coef, dense.coef, 1e-9, 1e-11)
        assert_close(fit.stderr, dense.stderr, 1e-9)
        assert_close(fit.predict(sparse[:, 2:]), dense.predict(x[:, 2:]), 0, 1e-10)


@pytest.mark.parametrize("rate", [0.01, 0.3])
@pytest.mark.parametrize("intercept", [True, False])
def test_ols_against_exact_arithmetic(rng, rate, intercept):
    x = counts(rng, 3000, 14, rate)[:, 2:]
    y = x[:, 1:] @ rng.standard_normal(11) + rng.standard_normal(3000)
    for weights in (None, rng.random(3000)):
        options = {"intercept": intercept, "weights": weights}
        fit = ef.ols(scipy.sparse.csr_array(x), y, **options)
        errors = exact.contract_errors(fit, exact.least_squares(x, y, **options))
        assert max(errors.values()) < 1e-10, errors


def test_long_columns_of_repeated_values(rng):
    present = rng.random((400_000, 3)) < 0.03
    matrix = ef.covariance(scipy.sparse.csr_array(present * np.log(2)))
    shares = present.mean(axis=0)
    assert_close(np.diag(matrix), np.log(2) ** 2 * shares * (1 - shares) * 400_000 / 399_999, 2e-14)


def test_types_duplicates_and_gaps(rng):
    x = rng.poisson(0.2, (300, 8))
    assert ef.pca(scipy.sparse.csr_array(x.astype(np.float32))).components.dtype == np.float32
    assert_close(ef.covariance(scipy.sparse.csr_array(x > 0)), np.cov(x > 0, rowvar=False), 1e-10)
    assert_close(
        ef.pca(scipy.sparse.csr_array(x * 1e200), scale=True).components,
        svd_pca(x, scale=True)[1],
        0,
        1e-11,
    )
    assert_close(
        ef.pca(scipy.sparse.csc_array(x.T), variables="rows").components, svd_pca(x)[1], 0, 1e-11
    )
    twice = scipy.sparse.csr_array(([1.0, 1, 5], [0, 0, 0], [0, 2, 2, 3]), shape=(3, 1))
    assert_close(ef.covariance(twice), [[np.var([2, 0, 5], ddof=1)]])
    assert twice.nnz == 3
    gapped = scipy.sparse.csr_array(np.r_[x, np.full((1, 8), np.nan)])
    with pytest.raises(ValueError, match="row 300"):
        ef.pca(gapped)
    assert_close(ef.pca(gapped, missing="drop").explained_variance, svd_pca(x)[0])


@pytest.mark.backends("torch", "cupy")
def test_on_another_backend(xp, rng):
    x = counts(rng, 600, 500)
    model = ef.pca(scipy.sparse.csr_array(x), 4, solver="krylov", backend=xp.name)
    assert_close(model.explained_variance, svd_pca(x, 4)[0], 1e-10)
    assert type(model.transform(scipy.sparse.csr_array(x))) is type(xp(x))


def test_the_whole_is_never_dense(rng):
    x = scipy.sparse.random_array((60_000, 20_000), density=2e-4, rng=rng, format="csr")
    x = x * np.r_[30.0, 20, 10, np.ones(19_997)]
    tracemalloc.start()
    model = ef.pca(x, 3)
    scores = model.transform(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.02 * 8 * 60_000 * 20_000
    assert_close(scores.var(axis=0, ddof=1), model.explained_variance, 1e-10)


@pytest.mark.parametrize(
    "options", [{}, {"ridge": 2.0}, {"cov_type": "hc1"}, {"clusters": [None, *"abcde"] * 500}]
)
def test_rows_with_gaps_beside_x_are_dropped(rng, options):
    x = counts(rng, 3000, 120, 0.01)[:, 2:]
    y, weights = rng.standard_normal((3000, 2)), rng.random(3000) * (rng.random(3000) < 0.9)
    y[::7, 1] = weights[::11] = np.nan
    for given in ({}, {"weights": weights}):
        forms = (scipy.sparse.csr_array(x), x)
        fit, dense = (ef.ols(form, y, missing="drop", **given, **options) for form in forms)
        assert (fit.n_samples, fit.n_dropped) == (dense.n_samples, dense.n_dropped)
        assert_close(fit.coef, dense.coef, 1e-9, 1e-11)
        assert "ridge" in options or np.allclose(fit.stderr, dense.stderr, 1e-9, 0, True)
    model, dense = (ef.pca(form[:100], 3, weights=weights[:100], missing="drop") for form in forms)
    assert_close(model.explained_variance, dense.explained_variance, 1e-10)
