"""A fit for each group must be the fit of that group's rows alone."""

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from tests import exact
from tests.libraries import assert_close, float_types, host, need

SIZES = [40, 2, 9, 300, 41, 4, 1, 17]


def grouped(rng, p=3):
    labels = rng.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    x = rng.standard_normal((len(labels), p)) + 10 * labels[:, None]
    return x, x.sum(axis=1) * np.cos(labels) + rng.standard_normal(len(labels)), labels


@pytest.mark.everywhere
@pytest.mark.float32
def test_coefficients_and_predictions(xp, rng):
    x, y, labels = grouped(rng)
    for dtype, rtol in float_types(xp):
        x, y = x.astype(dtype), y.astype(dtype)
        fit = ef.ols(xp(x), xp(y), by=labels)
        assert xp.holds(fit.coef, fit.ok)
        assert host(fit.ok).tolist() == [size > 3 for size in SIZES]
        assert host(fit.n_samples).tolist() == SIZES
        predicted = host(fit.predict(xp(x), by=labels))
        for group, size in enumerate(SIZES):
            own = labels == group
            if size <= 3:
                assert np.isnan([*host(fit.coef)[group], *predicted[own]]).all()
                continue
            alone = ef.ols(x[own].astype(float), y[own].astype(float))
            assert_close(host(fit.coef)[group], alone.coef, rtol, rtol)
            assert_close(predicted[own], alone.predict(x[own]), rtol)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"ridge": 2.0},
        {"cov_type": "hc3"},
        {"cov_type": "hac"},
        {"clusters": 1},
        {"clusters": 2},
    ],
    ids=str,
)
def test_options(xp, rng, options):
    x, y, labels = grouped(rng)
    y, weights = np.c_[y, y * y], rng.uniform(0.5, 2, len(y)) * (rng.random(len(y)) > 0.03)
    x[rng.random(len(y)) < 0.03, 1] = np.nan
    clusters = rng.integers(7, size=(len(y), options.get("clusters", 0)))

    def fitted(convert, rows, **more):
        own = options | ({"clusters": clusters[rows]} if clusters.size else {})
        data = convert(x[rows]), convert(y[rows])
        return ef.ols(*data, weights=convert(weights[rows]), missing="drop", **own, **more)

    fit = host(fitted(xp, slice(None), by=labels))
    names = ["coef", "intercept", "r2", "n_samples", "n_dropped", "df_resid"]
    names += [] if "ridge" in options else ["stderr", "pvalue", "fvalue", "aic", "cov"]
    for group in np.flatnonzero(np.array(SIZES) > 8):
        alone = fitted(np.asarray, labels == group)
        for name in names:
            assert_close(getattr(fit, name)[group], getattr(alone, name), 1e-8)


@pytest.mark.not_on("jax-xla")
def test_methods_for_rows(xp, rng):
    x, y, labels = grouped(rng, 2)
    fit, own = ef.ols(xp(x), xp(y), by=labels), labels == 4
    alone = ef.ols(x[own], y[own])
    for name in ("predict_interval", "leverage"):
        assert_close(
            host(getattr(fit, name)(xp(x), by=labels))[own], getattr(alone, name)(x[own]), 1e-9
        )
    for name in ("residuals", "studentized_residuals", "cooks_distance"):
        values = host(getattr(fit, name)(xp(x), xp(y), by=labels))
        assert_close(values[own], getattr(alone, name)(x[own], y[own]), 1e-8)
    assert_close(fit.score(xp(x), xp(y), by=labels), host(fit.r2), 1e-9)
    assert_close(host(fit.test("x0 = x1").pvalue)[4], alone.test("x0 = x1").pvalue, 1e-9)
    assert_close(fit.anova().loc[4].to_numpy(), alone.anova().to_numpy(), 1e-9)


@pytest.mark.not_on("jax-xla")
def test_hard_groups_among_easy_ones(xp, rng):
    labels = np.arange(240) % 8
    x, y = rng.standard_normal((240, 2)), rng.standard_normal(240)
    x[labels == 1, 1] = x[labels == 1, 0] + 1e-9 * x[labels == 1, 1]
    y[labels == 2] = x[labels == 2] @ [1, 2] + 1e-10 * y[labels == 2]
    x[labels == 3] *= 1e-200
    x[labels == 4] += 1e10
    x[5] = 1e8
    weights = np.where(np.arange(240) == 5, 1e-20, 1.0)
    x[labels == 7, 1] = 0.1
    with pytest.warns(ef.RankWarning, match="in group 7, one of 1"):
        fit = host(ef.ols(xp(x), xp(y), weights=xp(weights), by=labels))
    assert fit.rank.tolist() == [2] * 7 + [1]
    for group in range(7):
        own = labels == group
        expected = exact.least_squares(x[own], y[own], weights=weights[own])
        assert_close(fit.coef[group], expected.coef, 1e-10)
        assert_close(fit.sigma[group], expected.sigma, 1e-10)


def test_one_pass_over_stored_rows(rng):
    x, _, labels = grouped(rng)
    kept, reads = np.isin(labels, [0, 3]), []

    class Stored:
        shape, dtype, chunks = x[kept].shape, x.dtype, None

        def __getitem__(self, key):
            reads.append(len(x[kept][key]))
            return x[kept][key]

    for options in ({}, {"cov_type": "hc3"}):
        reads.clear()
        ef.ols(Stored(), rng.standard_normal(340), by=labels[kept], **options)
        assert sum(reads) == 340


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_frames_tables_and_files(penguins, library, tmp_path):
    data = need("narwhals").from_dict(penguins._asdict(), backend=library).to_native()
    fit = ef.lm("vo2 ~ heart_rate", data, by=["group", "bird"])
    frame = pd.DataFrame(penguins._asdict())
    slopes = frame.groupby(["group", "bird"]).apply(lambda d: np.polyfit(d.heart_rate, d.vo2, 1)[0])
    assert fit.groups.tolist() == slopes.index.tolist()
    table = fit.table().reset_index() if library == "pandas" else fit.table().to_pandas()
    assert table.columns[:4].tolist() == ["group", "bird", "term", "coef"]
    assert_close(table.coef[table.term == "heart_rate"], slopes, 1e-10)
    assert "24 groups; 307 rows" in fit.summary()
    ef.save(tmp_path / "fit", fit)
    assert_close(ef.load(tmp_path / "fit").predict(frame[::-1]), fit.predict(data)[::-1])


def test_missing_and_unseen_labels(rng):
    x, y, labels = grouped(rng)
    named = np.where(labels == 2, None, labels.astype(str))
    with pytest.raises(ValueError, match="by has 9 missing labels"):
        ef.ols(x, y, by=named)
    fit = ef.ols(x, y, by=named, missing="drop")
    assert fit.groups.tolist() == list("0134567")
    assert np.isnan(fit.predict(x[:2], by=[None, "3"])).tolist() == [True, False]
    assert np.isnan(fit.predict(x[:1], by=[None])).all()
    assert "Too few rows in '1', '6'" in fit.summary()
    assert "9 dropped" in fit.summary()
    with pytest.raises(ValueError, match="level '2', which the fit has not seen"):
        fit.predict(x[:1], by=["2"])
    with pytest.raises(ValueError, match="Each group needs at least 4 rows"):
        ef.ols(x, y, by=np.arange(len(y)) // 3)
    x[row := np.argmax(labels == 6), 2] = np.nan
    with pytest.raises(ValueError, match=f"in column 2, the first in row {row}"):
        ef.ols(x, y, by=labels)


def test_a_plain_batch_has_a_table(rng):
    fit = ef.ols(rng.standard_normal((2, 3, 9, 2)), rng.standard_normal((2, 3, 9)))
    assert fit.table().loc[1, 2, "x1"]["stderr"] == fit.stderr[1, 2, 1]


def test_a_short_group_that_lacks_most_levels(rng):
    data = pd.DataFrame({"y": rng.standard_normal(66), "g": np.arange(66) < 6})
    data["level"] = np.where(data.g, data.index % 2, data.index % 12).astype(str)
    with pytest.warns(ef.RankWarning, match="group True"):
        fit = ef.lm("y ~ C(level)", data, by="g")
    assert_close(fit.predict(data), data.groupby(["g", "level"]).y.transform("mean"), 1e-10)


def test_categories_outside_a_series(rng):
    pd = need("pandas")
    x, y = rng.standard_normal((2, 60))
    labels = 5 - np.arange(60) % 6
    assert ef.ols(x, y, by=pd.Categorical(labels)).groups.tolist() == [*range(6)]
    places = rng.permutation(60)
    names = rng.permutation(60).astype(str)
    time = pd.Categorical(names[places], names, ordered=True)
    expected = ef.ols(x, y, lags=3).stderr
    for given in (time, pd.CategoricalIndex(time), pd.Series(time)):
        assert_close(ef.ols(x[places], y[places], time=given, lags=3).stderr, expected, 1e-10)


def test_lazy_cluster_labels(rng):
    da = need("dask.array")
    x, y = rng.standard_normal((2, 60))
    labels = np.arange(60.0) % 6
    lazy = ef.ols(x, y, clusters=da.from_array(labels, 25))
    assert_close(lazy.stderr, ef.ols(x, y, clusters=labels).stderr, 1e-12)
    with pytest.raises(ValueError, match="has 10 missing labels"):
        ef.ols(x, y, clusters=da.from_array(np.where(labels, labels, np.nan), 25))


@pytest.mark.parametrize("cov_type", ["classical", "hc1"])
def test_a_group_that_a_shared_basis_cannot_resolve_is_nan(rng, cov_type):
    pd = need("pandas")
    x = np.r_[rng.uniform(0, 1, 30), rng.uniform(0, 1e5, 30), np.full(30, 7.0)]
    frame = pd.DataFrame({"x": x, "y": np.sin(6 * x), "g": np.repeat(["a", "b", "c"], 30)})
    with pytest.warns(ef.RankWarning), pytest.warns(UserWarning, match="1 of the 3 fits cover"):
        fit = ef.lm("y ~ poly(x, 4)", frame, by="g", cov_type=cov_type)
    assert host(fit.ok).tolist() == [False, True, True]
    assert np.isnan(host(fit.stderr)[0]).all() and np.isnan(host(fit.predict(frame[:30]))).all()
    assert "No accurate fit in 'a'" in fit.summary()
    assert "No fit: its 30 rows" in fit["a"].summary()
    own = frame[30:60]
    assert_close(fit.predict(own), np.polynomial.Polynomial.fit(own.x, own.y, 4)(own.x), 0, 1e-10)


def near_and_far(rng, far):
    u = np.linspace(-1, 1, 30)
    x = np.r_[21 + u, far * (2 + u)].round(2)
    y = np.r_[5 * u**3, u] + rng.normal(0, 0.1, 60)
    near = np.where(x < 23, y, np.nan)
    return need("pandas").DataFrame({"x": x, "y": y, "near": near, "g": np.repeat(["a", "b"], 30)})


@pytest.mark.parametrize("curve", ["poly(x, 3)", "scale(x) + I(scale(x)^2) + I(center(x)^3)"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_shared_curve_is_each_members_own_or_nan(rng, curve, dtype):
    def sigmas(frame):
        frame = frame.astype({"x": dtype})
        yield ef.lm(f"y ~ {curve}", frame, by="g").sigma[0]
        yield ef.lm(f"near + y ~ {curve}", frame, missing="per_response").sigma[0]

    frame = near_and_far(rng, 100)
    squares = np.polyfit(frame.x[:30] - 21, frame.y[:30], 3, full=True)[1]
    assert_close([*sigmas(frame)], np.repeat(np.sqrt(squares / 26), 2), 1e-6)
    with pytest.warns(UserWarning, match="1 of the 2 fits cover"):
        assert np.isnan([*sigmas(near_and_far(rng, 1e4))]).all()


def test_a_scaled_response_is_a_shared_basis_too(rng):
    frame = near_and_far(rng, 100)
    frame.loc[59, "y"] = 1e15
    with pytest.warns(UserWarning, match=r"scale\(y\) is made from all the rows"):
        assert ef.lm("scale(y) ~ x", frame, by="g").ok.tolist() == [False, True]
