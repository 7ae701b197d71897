import numpy as np
import pytest

import eigenfit as ef
from tests import nist
from tests.examples import CountingArray, svd_pca
from tests.libraries import assert_close, assert_digits, host, need

SPELLMAN_TEN = 0.8611359654492433


@pytest.mark.everywhere
def test_penguin_line(xp, penguins):
    fit = ef.ols(xp(penguins.heart_rate), xp(penguins.vo2))
    assert xp.holds(fit.coef, fit.intercept, fit.r2, fit.rank, fit.ok)
    line = need("scipy.stats").linregress(penguins.heart_rate, penguins.vo2)
    assert_close(fit.coef, [0.180353853353803])
    assert_close(fit.intercept, -2.8688217734097)
    assert_close(fit.r2, 0.490828121507964)
    assert_close(fit.coef, [line.slope])
    assert_close(fit.stderr, [line.stderr])
    assert_close(fit.intercept_stderr, line.intercept_stderr)
    assert_close(fit.pvalue, [line.pvalue], 1e-10)


def test_penguin_inference(xp, penguins):
    x, y = xp(penguins.heart_rate), xp(penguins.vo2)
    fit, clustered = ef.ols(x, y), ef.ols(x, y, clusters=penguins.bird)
    assert_digits(fit.stderr[0], "0.010518")
    assert_digits(ef.ols(x, y, cov_type="hc3").stderr[0], "0.009779")
    assert_digits(clustered.stderr[0], "0.026240")
    assert_close(clustered.conf_int(), [[0.126073, 0.234635]], 0, 5e-7)
    assert_digits(fit.sigma, "5.704617")
    assert_digits(host(fit.leverage(x)).max(), "0.027141")
    distance = host(fit.cooks_distance(x, y))
    assert distance.argmax() == 256
    assert_digits(distance.max(), "0.039245")
    assert_digits(fit.predict([150])[0], "24.184256")
    assert_close(fit.predict_interval([150]), [[12.934825, 35.433688]], 0, 5e-7)


@pytest.mark.not_on("jax-xla")
def test_penguin_variants(xp, penguins):
    rate, vo2, bird, _ = penguins
    within = ef.ols(xp(np.c_[rate, bird[:, None] == np.unique(bird)[1:]]), xp(vo2))
    assert_digits(within.coef[0], "0.3048082692")
    assert_digits(within.stderr[0], "0.0078444")
    assert_close(ef.ols(xp(rate), xp(np.c_[vo2, 2 * vo2])).stderr, [[0.010518, 0.021036]], 0, 5e-7)
    gapped = np.r_[np.nan, rate[1:]]
    dropped = ef.ols(xp(gapped), xp(vo2), clusters=bird, missing="drop")
    rest = ef.ols(rate[1:], vo2[1:], clusters=bird[1:])
    assert (int(dropped.n_samples), int(dropped.n_dropped)) == (306, 1)
    assert_close(dropped.conf_int(), rest.conf_int())


@pytest.mark.everywhere
def test_spellman_from_the_data(xp, spellman):
    model = host(ef.pca(xp(spellman.expression)))
    assert model.components.shape == (22, 4381)
    assert model.rank == 21
    assert_close(model.explained_variance[:3], [235.501722, 123.198526, 113.860927], 0, 5e-7)
    assert_digits(model.total_variance, "819.848616")
    assert_close(model.explained_variance_ratio[:10].sum(), SPELLMAN_TEN)
    assert spellman.genes[model.components[0].argmax()] == "YBR092C"
    assert_digits(model.components[0].max(), "0.0660")
    peer = need("sklearn.decomposition").PCA(10, svd_solver="full").fit(spellman.expression)
    assert_close(model.components[:10], peer.components_, 0, 1e-12)


@pytest.mark.everywhere
@pytest.mark.parametrize(("solver", "used"), [("auto", "low-rank"), ("krylov", "krylov")])
def test_spellman_from_its_covariance_matrix(xp, spellman, solver, used):
    model = ef.pca_from_covariance(ef.covariance(xp(spellman.expression)), 10, solver=solver)
    assert model.solver == used
    assert_close(host(model.explained_variance_ratio).sum(), SPELLMAN_TEN)
    assert_close(model.components, svd_pca(spellman.expression, 10)[1], 0, 1e-10)


@pytest.mark.not_on("jax-xla")
def test_spellman_number_of_components(xp, spellman):
    x = xp(spellman.expression)
    assert ef.choose_k(x, "broken_stick") == 3
    assert [ef.pca(x, variance=v).components.shape[0] for v in (0.8, 0.9, 0.95, 1)] == [
        8,
        12,
        16,
        21,
    ]


def test_whitening_a_new_row_ignores_null_components(xp, spellman):
    model = ef.pca(xp(spellman.expression[:22]))
    scores = host(model.transform(xp(spellman.expression[22:]), whiten=True))
    assert 0 < np.abs(scores).max() < 3
    assert scores[0, -1] == 0


def test_crickets(xp):
    chirps, temperature = ef.datasets.load_crickets()
    model, fit = ef.pca(xp(np.c_[chirps, temperature])), ef.ols(xp(chirps), xp(temperature))
    assert_close(model.explained_variance, [47.04716331, 0.83807479], 0, 5e-9)
    axis = host(model.components)[0]
    assert_close(axis, [0.21108218, 0.97746832], 0, 5e-9)
    assert_digits(axis[1] / axis[0], "4.630748")
    assert_digits(fit.coef[0], "3.291094")
    assert_digits(fit.intercept, "25.232313")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.everywhere] * (n == "Filip")) for n in nist.NAMES]
)
def test_nist(xp, data_folder, name):
    problem = nist.load(data_folder, name)
    fit = host(ef.ols(xp(problem.x), xp(problem.y), intercept=problem.intercept))
    assert fit.rank == problem.x.shape[1]
    terms = nist.with_intercept(problem, fit.intercept, fit.coef)
    assert nist.digits(terms, problem.terms) >= min(13, nist.ceiling(problem) - 0.3)
    errors = np.r_[nist.with_intercept(problem, fit.intercept_stderr, fit.stderr), fit.sigma]
    assert nist.digits(errors, np.r_[problem.errors, problem.sigma]) >= (
        6.5 if name == "Filip" else 10
    )


@pytest.mark.everywhere
def test_every_variance_of_the_meat_spectra(xp, meats):
    model = host(ef.pca(xp(meats[0])))
    assert_close(model.explained_variance, svd_pca(meats[0])[0], 1e-8)
    assert_close(model.components @ model.components.T, np.eye(100), 0, 1e-14)


@pytest.mark.float32
def test_float32_keeps_the_real_components_of_spectra(xp, gasoline):
    x = gasoline[0][:50].astype(np.float32)
    model = host(ef.pca(xp(x)))
    assert model.rank == 49
    assert_close(model.explained_variance, svd_pca(x)[0], 1e-3)
    assert_close(model.components @ model.components.T, np.eye(49), 0, 3e-6)


def tall_table(name, request):
    if name in ("meats", "gasoline"):
        return request.getfixturevalue(name)[0]
    if name == "spellman":
        return request.getfixturevalue(name).expression.T
    return getattr(need("sklearn.datasets"), f"load_{name}")().data


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "name", ["digits", "breast_cancer", "wine", "diabetes", "meats", "gasoline", "spellman"]
)
def test_a_tall_pca_reads_its_rows_at_most_twice(rng, request, name, dtype):
    table = tall_table(name, request)
    p = table.shape[1]
    tiled = np.tile(table, (1 + 5 * p // len(table), 1))
    with_constants = np.c_[
        np.full(len(tiled), 7.0), tiled * 10 ** rng.uniform(-3, 3, p), 0 * tiled[:, 0]
    ]
    error, share = (1e-8, 1e-12) if dtype == np.float64 else (1e-3, 1e-6)
    for x, scale in [(tiled, False), (with_constants, False), (with_constants, True)]:
        stored = CountingArray(x := x.astype(dtype))
        model = ef.pca(stored, scale=scale)
        # To scale a column of zeros takes a scan, which tells it from one whose squares underflow.
        assert stored.rows_read <= (2 + scale) * len(x)
        z = x - x.mean(axis=0, dtype=float)
        z = z[:, np.ptp(x, axis=0) > 0]
        expected = np.linalg.svdvals(z / z.std(axis=0, ddof=1) if scale else z) ** 2 / (len(x) - 1)
        expected = expected[expected > share * expected[0]]
        assert_close(model.explained_variance[: len(expected)], expected, error)
        assert model.rank <= min(len(table) - 1, z.shape[1]) or dtype == np.float32
