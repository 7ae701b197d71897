"""Rolling and expanding windows, against a fit to each window's own rows."""

import warnings

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._data import open_problem
from eigenfit._data.levels import read_factors
from eigenfit._models import windows
from tests import exact
from tests.examples import regression, svd_pca
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla", "jax-x32-xla")


def rows_of(end, window):
    return slice(0 if window == "expanding" else max(0, end + 1 - window), end + 1)


@pytest.fixture
def reread(monkeypatch):
    """The windows that were solved from their rows."""
    ends, solve = [], windows._Solver._from_rows
    monkeypatch.setattr(
        windows._Solver, "_from_rows", lambda *args: ends.extend(args[1]) or solve(*args)
    )
    return ends


@pytest.mark.everywhere
@pytest.mark.parametrize("window", [7, 20, "expanding"])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": 2.0}])
def test_each_is_the_fit_to_its_rows(xp, rng, window, options):
    x, y = regression(rng, 53, 3)
    weights = rng.uniform(0.5, 2, 53) * (np.arange(53) % 11 != 4)
    x[[8, 30], 1] = np.nan
    fit = host(ef.ols(xp(x), xp(y), weights=xp(weights), window=window, missing="drop", **options))
    fewest = 2 if "ridge" in options else 3 + options.get("intercept", True)
    for end in range(53):
        own = rows_of(end, window)
        usable = np.sum(~np.isnan(x[own, 1]) & (weights[own] > 0))
        assert (fit.ok[end], fit.n_samples[end]) == (usable >= fewest, usable)
        if usable < fewest:
            assert np.isnan(fit.coef[end]).all()
            continue
        alone = ef.ols(x[own], y[own], weights=weights[own], missing="drop", **options)
        names = ["stderr", "aic", "fvalue"] * bool("ridge" not in options and usable > fewest)
        for name in ["coef", "intercept", "r2", "n_dropped", *names]:
            assert_close(getattr(fit[end], name), getattr(alone, name), 1e-9, 1e-11)


@pytest.mark.parametrize("spike", [1e9, 1e200])
@pytest.mark.parametrize("row", [49, 50, 51, 77])
def test_a_wild_value_leaves_no_trace(rng, row, spike, reread):
    x, y = regression(rng, 300, 2)
    calm = ef.ols(x, y, window=50), ef.covariance(x, window=50)
    x[row, 0] = y[row] = spike
    fit = ef.ols(x, y, window=50)
    assert_close(fit.coef[row + 50 :], calm[0].coef[row + 50 :], 1e-12)
    assert_close(fit.stderr[row + 50 :], calm[0].stderr[row + 50 :], 1e-12)
    assert max(reread) < row + 50
    if spike < 1e100:
        inside = rows_of(row + 20, 50)
        assert_close(fit.coef[row + 20], exact.least_squares(x[inside], y[inside]).coef, 1e-10)
        assert_close(ef.covariance(x, window=50)[row + 50 :], calm[1][row + 50 :], 1e-11)


@pytest.mark.parametrize("window", [600, 3001, "expanding"])
def test_easy_windows_of_any_length_are_not_read_again(rng, window, reread):
    x, y = regression(rng, 40_000, 3)
    x[:, 0] = 1.7e9 + np.arange(40_000)
    x[:, 1] += 1e6
    fit = ef.ols(x, y, window=window, min_rows=100)
    assert len(reread) < len(x) / 200
    assert not fit.ok[:99].any()
    for end in (99, 599, 600, 18_000, 39_999):
        own = rows_of(end, window)
        assert_close(fit.coef[end], ef.ols(x[own], y[own]).coef, 1e-9)


@pytest.mark.not_on("jax-xla", "jax-x32-xla", "cupy-large")
@pytest.mark.parametrize("window", [700, "expanding"])
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"ridge": 1e-3}, {"missing": "drop", "weights": True}]
)
def test_nor_are_long_windows_of_trending_series(xp, rng, window, options, reread):
    n = 1501
    walk = 100 + np.cumsum(rng.standard_normal(n))
    x = np.c_[walk, walk + rng.standard_normal(n) / 20, np.arange(n) > 900]
    y = x @ [[1, 3], [2, -1], [0.5, 1]] + 40 + rng.standard_normal((n, 2)) / 10
    weights = rng.uniform(0.5, 2, n) if "weights" in options else None
    y[rng.integers(n, size=50 * ("missing" in options)), 0] = np.nan

    def fit(rows, to=np.asarray, **more):
        given = {"weights": None if weights is None else to(weights[rows])}
        return host(ef.ols(to(x[rows]), to(y[rows]), **options | given, **more))

    with warnings.catch_warnings(action="ignore", category=ef.RankWarning):
        found = fit(slice(None), xp, window=window)
        # Only its rows can show that a column so far from zero makes no constant.
        assert max(reread) < 600 or "intercept" in options
        for end in range(600, n, 60):
            own = fit(rows_of(end, window))
            assert found.rank[end] == own.rank
            names = ("coef", "intercept", "r2")
            for name in names + ("stderr", "aic") * ("ridge" not in options):
                pair = (np.nan_to_num(a) for a in (getattr(found, name)[end], getattr(own, name)))
                assert_close(*pair, 1e-10, 1e-10)


def test_nor_those_far_from_their_shift(xp, rng, reread):
    x = rng.standard_normal((3000, 3)) + 1e4 * (np.arange(3000) >= 1500)[:, None]
    x[900:1500] = np.nan
    matrices = host(ef.covariance(xp(x), window=1000, missing="drop"))
    model = host(ef.pca(xp(x), 2, window=1000, missing="drop", scale=True))
    assert max(reread, default=0) < 600
    for end in range(600, 3000, 70):
        rows = pd.DataFrame(x[rows_of(end, 1000)]).dropna().to_numpy()
        assert_close(matrices[end], np.cov(rows.T), 1e-9, 1e-10)
        assert_close(model.explained_variance[end], svd_pca(rows, 2, scale=True)[0], 1e-8)


def test_hard_windows_keep_the_contract(meats):
    x, y = meats[0][:, ::12], meats[1]
    fit = ef.ols(x, y, window=40)
    for end in (11, 39, 40, 214):
        expected = exact.least_squares(x[rows_of(end, 40)], y[rows_of(end, 40)])
        assert max(exact.contract_errors(fit[end], expected).values()) < 1e-10


@pytest.mark.float32
def test_float32(xp, rng):
    x, y = (array.astype(np.float32) + 100 for array in regression(rng, 90, 2))
    fit = ef.ols(xp(x), xp(y), window=30)
    assert host(fit.coef).dtype == np.float32
    assert_close(fit.coef[70, :], exact.least_squares(x[41:71], y[41:71]).coef, 1e-4)


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}])
@pytest.mark.parametrize(("p", "window"), [(4, 15), (4, "expanding"), (30, 8)])
def test_components_and_covariances(xp, rng, p, window, options):
    x = rng.standard_normal((40, p)) * np.geomspace(1, 1e4, p) + 50
    x[10:28, 1] = 3
    model = host(ef.pca(xp(x), 3, window=window, **options))
    matrices = host(ef.covariance(xp(x), window=window, min_rows=3))
    assert np.isnan([*matrices[:2].ravel(), *model.components[0].ravel()]).all()
    assert model.rank[:3].tolist() == ([0, 2, 3] if "center" in options else [0, 1, 2])
    for end in (3, 14, 26, 39):
        own = x[rows_of(end, window)]
        alone = ef.pca(own, 3, **options)
        assert_close(model[end].explained_variance, alone.explained_variance, 1e-8)
        assert_close(model[end].transform(own), alone.transform(own), 1e-6, 1e-6)
        assert_close(matrices[end], np.cov(own.T), 1e-10, 1e-10)
        assert model.n_samples[end] == len(own)
    if not options:
        assert_close(model.explained_variance[39], svd_pca(x[rows_of(39, window)], 3)[0], 1e-8)


@pytest.fixture
def panel(rng):
    sizes = {"a": 40, "b": 2, "c": 9, "d": 25}
    days = [pd.date_range("2020-03-20", periods=n, tz="Europe/Paris") for n in sizes.values()]
    frame = pd.DataFrame(
        {"firm": np.repeat([*sizes], [*sizes.values()]), "day": days[0].append(days[1:])}
    )
    frame["x"], frame["y"] = rng.standard_normal((2, len(frame)))
    return frame.sample(frac=1, random_state=0)


@pytest.mark.parametrize("window", [12, "expanding"])
def test_windows_stay_within_groups_and_follow_time(panel, window, tmp_path):
    need("formulaic")
    fit = ef.lm("y ~ x", panel, by="firm", time="day", window=window)
    ef.save(tmp_path / "fit.npz", fit)
    table = ef.load(tmp_path / "fit.npz").statistics()
    assert table.index.equals(pd.MultiIndex.from_frame(panel[["firm", "day"]]))
    for (firm, day), row in table.iterrows():
        own = panel[(panel.firm == firm) & (panel.day <= day)].sort_values("day")
        own = own if window == "expanding" else own.tail(window)
        assert row.n == len(own)
        if len(own) > 2:
            assert_close(fit[firm, day].coef, np.polyfit(own.x, own.y, 1)[:1], 1e-10)
            assert_close(row.r2, own.x.corr(own.y) ** 2, 1e-9)
    same = ef.ols(panel.x, panel.y, by=panel.firm, time=panel.day, window=window)
    assert_close(same.stderr, fit.stderr)
    with pytest.raises(ValueError, match="time is the same in rows.*by="):
        ef.lm("y ~ x", panel, time="day", window=window)


@pytest.mark.parametrize(
    "index",
    [pd.date_range("2020", periods=30), pd.period_range("2020", periods=30, freq="D")],
    ids=["dates", "periods"],
)
def test_members_are_labelled_by_the_index(rng, index):
    frame = pd.DataFrame(rng.standard_normal((30, 3)), index, [*"aby"])
    fit, model = ef.ols(frame[["a", "b"]], frame.y, window=10), ef.pca(frame, 1, window=10)
    assert fit.table().xs("a", level="term").index.equals(index)
    assert model.table().droplevel("component").index.equals(index)
    assert_close(fit["2020-01-20"].coef, fit.coef[19])
    assert "10 samples" in model[index[19]].summary()
    with pytest.raises(KeyError, match="No member has the label 3"):
        fit[3]


def test_a_window_that_lacks_the_base_level(rng):
    need("formulaic")
    frame = pd.DataFrame({"g": [*"abc"] * 4 + [*"bc"] * 6, "y": rng.standard_normal(24)})
    with pytest.warns(ef.RankWarning, match="window that ends at"):
        fit = ef.lm("y ~ g", frame, window=6)
    assert np.isfinite(fit.coef[11]).all()
    assert np.isnan(fit.coef[23]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "hc1"}, 'combine with cov_type="hc1"'),
        ({"clusters": np.arange(20) % 4}, "combine with clusters"),
        ({"absorb": np.arange(20) % 4}, "combine with absorb"),
        ({"missing": "per_response"}, "combine with missing"),
        ({"window": 2}, "at least 4 rows"),
        ({"window": "growing"}, "expanding"),
        ({"min_rows": 11}, "min_rows"),
        ({"window": None, "min_rows": 5}, "min_rows is for windows"),
        ({"time": [np.nan, *range(19)]}, "time has"),
    ],
)
def test_refusals(rng, options, message):
    with pytest.raises(ValueError, match=message):
        ef.ols(*regression(rng, 20, 3), **{"window": 10} | options)


def test_bad_values_and_large_results(rng):
    x, y = regression(rng, 20, 3)
    x[0, 1] = np.nan
    with pytest.raises(ValueError, match="column 1, the first in row 0"):
        ef.ols(x, y, window=10, min_rows=10)
    with pytest.raises(ValueError, match="each of 1,000,000 windows needs about"):
        ef.covariance(np.broadcast_to(1.0, (10**6, 3000)), window=10)


@pytest.mark.parametrize(("dtype", "spike"), [(np.float32, 9.97e36), (np.float64, 1e300)])
@pytest.mark.parametrize("window", [3, 10])
def test_a_window_that_overflows_fails_alone(xp, rng, dtype, spike, window):
    x = rng.standard_normal((60, 4)).astype(dtype)
    x[25, 1] = spike
    matrices = host(ef.covariance(xp(x, dtype), window=window))
    model = host(ef.pca(xp(x, dtype), 2, window=window))
    for end in range(2, 60):
        if 25 <= end < 25 + window:
            assert np.isnan(matrices[end]).all()
            assert not model.ok[end]
        else:
            expected = np.cov(x[rows_of(end, window)].T)
            assert_close(matrices[end], expected, 0, 1e-5)
            assert_close(model.explained_variance[end], np.linalg.eigvalsh(expected)[:1:-1], 1e-3)
    with pytest.raises(ValueError, match="float"):
        ef.covariance(xp(x[25:35], dtype), window=10)


def test_covariances_drop_rows(xp, rng):
    x = rng.standard_normal((40, 3))
    x[[4, 17, 18], [0, 2, 1]] = np.nan
    frame = pd.DataFrame(x)
    assert_close(ef.covariance(xp(x), missing="drop"), frame.dropna().cov(), 0, 1e-5)
    found = host(ef.covariance(xp(x), window=8, missing="drop"))
    for end in range(1, 40):
        assert_close(found[end], frame[rows_of(end, 8)].dropna().cov(), 0, 1e-5)
    with pytest.raises(ValueError, match='missing="drop"'):
        ef.covariance(xp(x), window=8)


@pytest.mark.parametrize(("min_rows", "gaps"), [(None, 0), (250, 0), (None, 250)])
def test_parts_with_no_answer_are_blank(rng, monkeypatch, min_rows, gaps):
    x, y = regression(rng, 1000, 2)
    y[1000 - gaps :] = np.nan
    options = {"window": 20 if min_rows is None else 300, "min_rows": min_rows, "missing": "drop"}
    y[400:700] = np.nan
    whole = ef.ols(x, y, **options)
    monkeypatch.setattr(windows._Solver, "_per_chunk", lambda *_: 1)
    parts = ef.ols(x, y, **options)
    assert parts.ok.tolist() == whole.ok.tolist()
    assert 0 < parts.ok.sum() < 1000
    assert_close(parts.coef[whole.ok], whole.coef[whole.ok], 1e-9)
    assert np.isnan(parts.coef[~whole.ok]).all()


def test_each_row_can_be_predicted_by_its_own_window(rng):
    x, y = regression(rng, 300_000, 1)
    fit = ef.ols(x, y, window=20)
    with pytest.raises((ValueError, MemoryError), match="its own rows"):
        fit.predict(x)
    assert_close(
        fit.predict(x[:, None, :])[99], ef.ols(x[80:100], y[80:100]).predict(x[99:100]), 1e-9
    )


@pytest.mark.parametrize("length", [1, 2, 7, 8, "expanding"])
def test_the_largest_value_in_each(rng, length):
    groups, time = rng.integers(3, size=50), rng.permutation(50)
    values = np.where(rng.random(50) < 0.2, np.nan, rng.standard_normal(50))
    problem = open_problem(np.ones((50, 1)))
    members = windows.read_windows(problem, length, None, time, read_factors(groups, "by"))
    ordered = pd.Series(values).iloc[np.argsort(time)].groupby(pd.Series(groups))
    rolled = ordered.expanding() if length == "expanding" else ordered.rolling(length, 1)
    np.testing.assert_array_equal(members.largest(values), rolled.max().droplevel(0).sort_index())


@pytest.mark.parametrize(
    ("term", "wild", "is_lost"),
    [
        ("poly(x, 2)", 1e3, False),
        ("poly(x, 2)", 1e9, True),
        ("poly(x, 2, raw=True)", 1e6, False),
        ("scale(x)", 1e6, False),
        ("I(2 * center(x))", 1e13, True),
        ("scale(x)", 1e36, True),
        ("scale(x, center=False)", 1e13, False),
    ],
)
def test_a_wild_value_in_a_shared_basis_leaves_no_wrong_number(rng, term, wild, is_lost):
    x = rng.standard_normal(60)
    frame = pd.DataFrame({"x": np.r_[wild, x[1:]], "y": x + x * x + rng.normal(0, 0.1, 60)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = ef.lm(f"y ~ {term}", frame, window=20)
    assert any("40 of the 60 fits cover too little" in str(w.message) for w in caught) == is_lost
    line = np.polyval(np.polyfit(x[40:], frame.y[40:], 1 + ("poly" in term)), x[40:])
    expected = 1 - np.var(frame.y[40:] - line) / np.var(frame.y[40:])
    np.testing.assert_allclose(fit.r2[-1], np.nan if is_lost else expected, 1e-8)
    assert fit.ok[-1] != is_lost and fit.n_samples[-1] == 20
