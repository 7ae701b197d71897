import numpy as np
import pytest

import eigenfit as ef
from tests import exact, nist
from tests.examples import B_VARIANCES, B, factors, regression, svd_pca
from tests.libraries import assert_close, host, need


def in_chunks(xp, size, x, y=None, weights=None):
    def chunk(array, start):
        return None if array is None else xp(array[start : start + size])

    return [
        ef.moments(chunk(x, i), chunk(y, i), weights=chunk(weights, i))
        for i in range(0, len(x), size)
    ]


@pytest.mark.everywhere
def test_chunks_give_the_answer_for_all_rows(xp, rng):
    x, y = regression(rng)
    x += 1e7
    weights = rng.uniform(0, 2, len(x)) * (np.arange(len(x)) >= 50)
    summary = sum(in_chunks(xp, 50, x, y, weights))
    fit, whole = summary.ols(), ef.ols(x, y, weights=weights)
    assert xp.holds(fit.coef, fit.pvalue)
    for name in (
        "coef",
        "intercept",
        "stderr",
        "intercept_stderr",
        "r2",
        "aic",
        "n_samples",
        "df_resid",
    ):
        assert_close(getattr(host(fit), name), getattr(whole, name), 1e-10)
    assert_close(summary.covariance(), ef.covariance(x, weights=weights), 1e-11)
    model, whole = summary.pca(2, scale=True), ef.pca(x, 2, scale=True, weights=weights)
    assert_close(model.transform(xp(x)), whole.transform(x), 0, 1e-10)


def test_options(rng):
    x, y = regression(rng)
    summary = sum(in_chunks(np.asarray, 30, x, y))
    for options in ({"intercept": False}, {"ridge": 30.0}):
        assert_close(summary.ols(**options).predict(x), ef.ols(x, y, **options).predict(x), 1e-11)
    for options in ({"center": False}, {"variance": 0.8}):
        assert_close(
            summary.pca(**options).explained_variance, ef.pca(x, **options).explained_variance
        )


@pytest.mark.not_on("jax-xla")
def test_one_row_at_a_time(xp):
    assert_close(sum(in_chunks(xp, 1, B + 1e9)).pca().explained_variance, B_VARIANCES)


@pytest.mark.parametrize(("name", "digits"), [("Longley", 10), ("Filip", 6)])
@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.not_on("jax-xla")
def test_as_accurate_as_qr(xp, data_folder, rng, name, digits, size):
    problem = nist.load(data_folder, name)
    parts = in_chunks(xp, size, problem.x, problem.y)
    fit = host(sum(parts[i] for i in rng.permutation(len(parts))).ols())
    assert nist.digits(np.r_[fit.intercept, fit.coef], problem.terms) >= digits


def test_long_ill_conditioned_chunks(rng):
    x = exact.with_spectrum(rng, 4000, np.geomspace(1, 1e-6, 5))
    y = x @ np.ones(5)
    summary = sum(in_chunks(np.asarray, 1000, x * 1e200, y))
    assert_close(summary.ols().coef * 1e200, np.ones(5), 1e-9)
    assert_close(
        sum(in_chunks(np.asarray, 1000, x)).pca().explained_variance, exact.variances(x), 1e-8
    )


def test_rank_survives_thousands_of_merges(rng):
    t = rng.standard_normal(3000)
    summary = sum(in_chunks(np.asarray, 1, np.c_[t, 2 * t, np.full(3000, 0.1)], 5 * t))
    with pytest.warns(ef.RankWarning) as caught:
        assert_close(summary.ols().coef, [1, 2, 0], 1e-10)
    assert caught[0].filename == __file__


def test_wide_chunks(rng):
    x = factors(rng, 12, 3000)
    model = sum(in_chunks(np.asarray, 5, x)).pca()
    assert_close(model.components, svd_pca(x)[1], 0, 1e-11)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_counts_past_32_bits(xp):
    summary = ef.moments(xp(B[:, :1], np.float32), xp(B.sum(axis=1), np.float32))
    for _ in range(30):
        summary += summary
    fit, n = summary.ols(), 100 * 2**30
    assert (summary.n_samples, fit.n_samples, fit.df_resid) == (n, n, n - 2)
    assert host(fit.coef).dtype == np.float32
    assert_close(fit.stderr, [np.sqrt(0.5 / 2 / n)], 1e-4)
    assert_close(summary.pca().explained_variance, [2], 1e-5)


def test_adding_changes_neither_summary(rng):
    first = total = ef.moments(B)
    total += ef.moments(B + 1)
    total += ef.moments(B[:0])
    assert (first.n_samples, total.n_samples) == (100, 200)
    assert_close(first.pca().explained_variance, B_VARIANCES)


def test_refusals():
    pd = need("pandas")
    named = pd.DataFrame(B, columns=["a", "b"])
    for first, second in [
        (ef.moments(B), ef.moments(B[:, :1])),
        (ef.moments(B), ef.moments(B[:, :1], B[:, 1])),
        (ef.moments(named), ef.moments(named[["b", "a"]])),
        (ef.moments(named), ef.moments(B)),
    ]:
        with pytest.raises(ValueError, match="cannot merge"):
            first + second
    with pytest.raises(TypeError, match="different backends"):
        ef.moments(B) + ef.moments(need("array_api_strict").asarray(B))
    with pytest.raises(ValueError, match="no response"):
        ef.moments(B).ols()
    with pytest.raises(ValueError, match="too few samples"):
        ef.moments(B[:1]).pca()


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("size", [3, 30, 200])
def test_many_responses_take_room_in_proportion(xp, rng, size):
    x, y = regression(rng)
    x[:100, 1] = x[:100, 0]
    ys = np.c_[y, x[:, 2] * 1e200, rng.standard_normal((200, 498))]
    summary = sum(in_chunks(xp, size, x, ys))
    assert summary._triangle.factor.shape == (5, 504)
    fit, whole = host(summary.ols()), ef.ols(x, ys)
    y_rms = whole._solution.fit.y_rms[0]
    assert_close(fit.coef / y_rms, whole.coef / y_rms, 0, 1e-12)
    assert_close(fit.sigma / y_rms, whole.sigma / y_rms, 0, 1e-12)


@pytest.mark.backends("jax")
def test_a_stream_of_any_lengths_compiles_a_few_kernels(xp, rng, caplog):
    jax, (x, y) = need("jax"), regression(rng, 3000)
    lengths = rng.choice(np.arange(1, 3000), 200, replace=False)
    chunks = [(jax.device_put(x[:n]), jax.device_put(y[:n])) for n in lengths]
    with jax.log_compiles():
        summary = sum(ef.moments(*chunk) for chunk in chunks)
    assert sum(r.getMessage().startswith("Compiling") for r in caplog.records) <= 36
    whole = ef.ols(*(np.concatenate([a[:n] for n in lengths]) for a in (x, y)))
    assert (summary.n_samples, xp.holds(summary._triangle.factor)) == (lengths.sum(), True)
    for name in ("coef", "stderr", "aic"):
        assert_close(getattr(summary.ols(), name), getattr(whole, name), 1e-10)


def test_an_empty_chunk_of_a_batch(rng):
    x, y = rng.standard_normal((2, 30, 3)), rng.standard_normal((2, 30))
    summary = ef.moments(x[:, :0], y[:, :0]) + ef.moments(x, y)
    assert_close(summary.ols().coef, ef.ols(x, y).coef, 1e-10)
