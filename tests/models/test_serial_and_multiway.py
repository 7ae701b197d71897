"""Newey-West errors, and clustering in several ways."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import eigenfit as ef
from tests.libraries import assert_close, float_types, host, need


def errors(fit):
    fit = host(fit)
    return np.concatenate([np.asarray(fit.intercept_stderr)[None], fit.stderr])


def series(rng, n, p=2):
    shocks = rng.standard_normal((n + 2, p + 1))
    both = shocks[2:] + shocks[1:-1] + shocks[:-2]
    return both[:, :p], both[:, :p].sum(axis=1) + both[:, p]


def newey_west(x, y, lags, weights=1.0):
    options = {"maxlags": lags, "use_correction": True}
    return sm.WLS(y, sm.add_constant(x), weights).fit(cov_type="HAC", cov_kwds=options, use_t=True)


@pytest.mark.float32
def test_investment_matches_r(xp):
    data = sm.datasets.macrodata.load_pandas().data
    growth = 400 * np.diff(np.log(data[["realinv", "realgdp"]].to_numpy()), axis=0)
    x = np.c_[growth[:, 1], data["realint"][:-1]]
    for dtype, rtol in float_types(xp):
        fit = ef.ols(xp(x, dtype), xp(growth[:, 0], dtype), cov_type="HAC")
        assert int(fit.lags) == 4
        assert_close(errors(fit), [1.18593380877, 0.331256448843, 0.295823475932], rtol)
    assert "hac (4 lags)" in fit.summary()


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("lags", [0, 1, 2, 7, 8, 59])
def test_any_lags_with_weights_and_gaps(xp, rng, lags):
    (x, y), weights = series(rng, 64), rng.uniform(0.5, 2, 64)
    x[[0, 30], 1], weights[[31, 63]] = np.nan, 0
    used = ~np.isnan(x[:, 1]) & (weights > 0)
    expected = newey_west(x[used], y[used], lags, weights[used])
    fit = ef.ols(xp(x), xp(np.c_[y, -2 * y]), weights=xp(weights), lags=lags, missing="drop")
    assert_close(errors(fit), np.outer(expected.bse, [1, 2]), 1e-10)
    assert_close(fit.fvalue, expected.fvalue, 1e-9)
    assert_close(host(fit.cov)[0], expected.cov_params()[1:, 1:], 1e-9)


@pytest.mark.parametrize("chunks", [1, 3, 11, (2, 0, 40, 1, 17)])
def test_chunks_shorter_than_the_lags(rng, chunks):
    (x, y), da = series(rng, 60), need("dask.array")
    y[[4, 5, 6, 42]] = np.nan
    lazy = da.from_array(x, (chunks, -1)), da.from_array(y, (chunks,))
    expected = newey_west(x[~np.isnan(y)], y[~np.isnan(y)], 9)
    assert_close(errors(ef.ols(*lazy, lags=9, missing="drop")), expected.bse, 1e-10)


def test_many_blocks(xp, rng):
    x, y = series(rng, 300_000)
    fit = ef.ols(xp(x), xp(y), cov_type="hac")
    assert_close(errors(fit), newey_west(x, y, 23).bse, 1e-10)


@pytest.mark.not_on("jax-xla")
def test_a_loud_group_does_not_round_a_quiet_contrast(xp, rng):
    group, y = np.repeat([0, 1, 2], 100), rng.standard_normal(300)
    x = np.eye(3)[group][:, 1:]
    expected = newey_west(x[:200, :1], y[:200], 5).bse[1] * np.sqrt(198 / 200 * 300 / 297)
    fit = ef.ols(xp(x), xp(np.where(group == 2, 1e12 * y, y)), lags=5)
    assert_close(host(fit.stderr)[0], expected, 1e-10)
    alone = ef.ols(xp(np.c_[x, np.arange(300) == 7]), xp(y), lags=5)
    assert np.isnan(host(alone.stderr)).tolist() == [False, False, True]


@pytest.mark.backends("jax")
def test_traced_and_differentiated(xp, rng):
    (x, y), jax, a, b = series(rng, 50), need("jax"), np.arange(50) % 25, np.arange(50) // 3
    for options in ({"cov_type": "hac"}, {"clusters": {"a": a, "b": b}}):

        def error(y, options=options):
            return ef.ols(x, y, **options).stderr[0]

        value, gradient = jax.jit(jax.value_and_grad(error))(xp(y))
        step = 1e-6 * rng.standard_normal(50)
        assert_close(value, error(y), 1e-10)
        assert_close(gradient @ step, (error(y + step) - error(y - step)) / 2, 1e-6)


def by_inclusion(x, y, labels):
    design = sm.add_constant(x)
    scores = np.linalg.pinv(design).T * sm.OLS(y, design).fit().resid[:, None]
    total, (n, k), groups = 0, design.shape, labels.nunique().min()
    for bits in range(1, 2 ** labels.shape[1]):
        keys = [labels[name] for i, name in enumerate(labels) if bits >> i & 1]
        sums = pd.DataFrame(scores).groupby(keys).sum().to_numpy()
        total = total - (-1) ** len(keys) * sums.T @ sums
    return total * groups / (groups - 1) * (n - 1) / (n - k), groups


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("ways", [2, 3])
def test_several_ways(xp, rng, ways):
    labels = pd.DataFrame({name: rng.integers(20 + i, size=900) for i, name in enumerate("abc")})
    labels = labels.iloc[:, :ways]
    shocks = sum(rng.standard_normal((30, 3))[labels[name]] for name in labels)
    x, y = shocks[:, :2] + rng.standard_normal((900, 2)), shocks[:, 2] + rng.standard_normal(900)
    cov, groups = by_inclusion(x, y, labels)
    for given in (labels, labels.astype(str), labels.to_numpy(), [labels[c] for c in labels]):
        fit = ef.ols(xp(x), xp(y), clusters=given)
        assert_close(errors(fit), np.sqrt(np.diag(cov)), 1e-10)
    coef, row = host(fit.coef), np.array([1, 0.5, 2])
    assert int(fit.n_clusters) == groups
    assert_close(fit.cov, cov[1:, 1:], 1e-10)
    assert_close(fit.fvalue, coef @ np.linalg.solve(cov[1:, 1:], coef) / 2, 1e-10)
    assert_close(fit.test(np.eye(2)).fvalue, host(fit.fvalue), 1e-10)
    width = np.ptp(host(fit.predict_interval(xp(row[None, 1:]), kind="confidence")))
    t = need("scipy.stats").t.ppf(0.975, groups - 1)
    assert_close(width, 2 * t * np.sqrt(row @ cov @ row), 1e-10)


def test_a_negative_two_way_variance_is_nan():
    a, b = np.divmod(np.arange(16), 4)
    x, y = (-1.0) ** a, (-1.0) ** b * (a % 3 - 0.75)
    fit = ef.ols(x * (-1.0) ** (b // 2), y, clusters={"a": a, "b": b})
    cov = by_inclusion(x * (-1.0) ** (b // 2), y, pd.DataFrame({"a": a, "b": b}))[0]
    assert cov[1, 1] < 0
    assert np.isnan([fit.stderr[0], fit.fvalue]).all()
    assert "variance is negative" in fit.summary()


def test_a_row_that_lacks_either_label_is_missing(rng):
    (x, y), a, b = series(rng, 200), rng.integers(9, size=200), rng.integers(8, size=200) / 2
    b[:5] = np.nan
    fit = ef.ols(x, y, clusters={"a": a, "b": b}, missing="drop")
    assert fit.n_dropped == 5
    assert_close(fit.stderr, ef.ols(x[5:], y[5:], clusters=[a[5:], b[5:]]).stderr)
    with pytest.raises(ValueError, match="clusters has 5 missing"):
        ef.ols(x, y, clusters=[a, b])


def test_options(rng):
    x, y = series(rng, 30)
    assert ef.ols(x, y, cov_type="HC3", missing="Drop", backend="NumPy").cov_type == "hc3"
    assert ef.pca(x, solver="EIGH").solver == "eigh"
    for options, message in [
        ({"lags": 30}, "x has 30 rows"),
        ({"lags": -1}, "at least 0"),
        ({"lags": 2, "cov_type": "hc1"}, "lags is for"),
        ({"cov_type": "hac", "clusters": np.arange(30) % 3}, "do not go together"),
    ]:
        with pytest.raises(ValueError, match=message):
            ef.ols(x, y, **options)
    with pytest.raises(ValueError, match="from 2 to 3 lags"):
        ef.ols([x, x], [y, y], weights=[np.ones(30), np.arange(30) < 9], cov_type="hac")


@pytest.fixture(scope="module")
def grunfeld():
    return sm.datasets.grunfeld.load_pandas().data.astype({"year": int})


@pytest.mark.parametrize("order", ["firm", "year", "invest"])
def test_driscoll_kraay_in_any_order(grunfeld, order):
    firms, formula = grunfeld.sort_values(order), "invest ~ value + capital | firm"
    fit = ef.lm(formula, firms, lags=2, time="year")
    assert_close(fit.stderr, [0.0182313824850, 0.0358910280301], 1e-10)
    assert_close(fit.pvalue, 2 * need("scipy.stats").t.sf(abs(fit.tvalue), 19), 1e-10)
    assert fit.test("value").df == (1, 19)
    assert "Driscoll–Kraay, 2 lags, 20 times" in fit.summary()
    assert ef.lm(formula, firms, time="year").lags == 2
    with pytest.raises(ValueError, match="need time="):
        ef.lm(formula, firms, lags=2)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("loud", [1, 1e7])
def test_shared_times_match_statsmodels(xp, rng, loud):
    (x, y), time = series(rng, 300), rng.integers(40, size=300)
    y = y + loud * x[:, 0]
    y[time == 17] = np.nan
    used, closed_up = time != 17, time - (time > 17)
    options = {"time": closed_up[used], "maxlags": 3, "use_correction": "hac"}
    plain = (y - loud * x[:, 0])[used]
    expected = sm.OLS(plain, sm.add_constant(x[used])).fit(
        cov_type="hac-groupsum", cov_kwds=options
    )
    fit = ef.ols(xp(x), xp(y), time=time * 2.5, missing="drop")
    assert (int(fit.lags), int(fit.n_clusters)) == (3, 39)
    assert_close(errors(fit), expected.bse, 1e-9 * loud**0.5)
    assert_close(fit.cov, expected.cov_params()[1:, 1:], 1e-9 * loud**0.5)


def test_distinct_times_only_order_the_rows(rng):
    (x, y), order = series(rng, 120), rng.permutation(120)
    expected, days = ef.ols(x, y, cov_type="hac"), pd.date_range("2001-09-01", periods=120)[order]
    names = pd.Categorical(days.strftime("%d %b"), days.sort_values().strftime("%d %b"), True)
    zoned, unordered = days.tz_localize("UTC"), pd.Categorical(order, order)
    for time in (order, days, days.date, days.to_period("D"), names, zoned, unordered):
        fit = ef.ols(x[order], y[order], time=pd.Series(time))
        assert_close(fit.table(), expected.table(), 1e-9)
        assert_close([fit.f_pvalue, fit.test([1, 1]).df_resid], [expected.f_pvalue, 117], 1e-9)
    for options, message in [
        ({"time": order.astype(str)}, "time holds text"),
        ({"time": pd.Series(order.astype(str), dtype="category")}, "time holds text"),
        ({"time": order, "cov_type": "hc1"}, "time is for"),
        ({"time": order % 4, "lags": 4}, "4 distinct times"),
        ({"time": 0 * order}, "only one value"),
        ({"time": np.where(order == 3, np.nan, order)}, "time has 1 missing"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ef.ols(x, y, **options)


def test_a_groups_two_way_errors_are_its_own(rng):
    a, b = np.r_[np.indices((8, 8)).reshape(2, -1).T, np.indices((4, 4, 4))[:2].reshape(2, -1).T].T
    x, y = rng.standard_normal((2, 128)) + np.sin(a * b + 1)
    fit = ef.ols(x, y, clusters=[a, b], by=np.arange(128) // 64)
    assert_close(fit.stderr[1], ef.ols(x[64:], y[64:], clusters=[a[64:], b[64:]]).stderr, 1e-10)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("options", [{"cov_type": "hc1"}, {"lags": 3}])
def test_dropped_rows_stay_out_of_every_responses_errors(xp, rng, options):
    x, y = rng.standard_normal((10_000, 3)), rng.standard_normal((10_000, 2))
    y[is_gap := rng.random(10_000) < 0.3, 0] = np.nan
    fit = ef.ols(xp(x), xp(y), missing="drop", **options)
    assert_close(fit.stderr, ef.ols(x[~is_gap], y[~is_gap], **options).stderr, 1e-10)
