"""What cannot be estimated: omitted by `lm` as in R, and never shown as a number."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import eigenfit as ef
from tests.libraries import assert_close, host

pytestmark = pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")


@pytest.fixture
def data(rng):
    rows = np.arange(96)
    factors = {"a": np.array([*"pqr"])[rows % 3], "b": np.array([*"uv"])[rows // 3 % 2]}
    numbers = {name: rng.standard_normal(96) for name in ("x", "z", "y", "y2")}
    return pd.DataFrame(factors | numbers | {"g": rows // 24, "firm": rows // 8, "t": rows % 8})


def omitted(fit):
    return [name for name, b in zip(fit.labels.variables, fit.coef, strict=True) if np.isnan(b)]


def test_birds_within_groups_match_r(penguins, tmp_path):
    birds = pd.DataFrame(penguins._asdict()).rename(columns={"heart_rate": "hr"})
    with pytest.warns(ef.RankWarning, match="cal27.*cal28.*omitted"):
        fit = ef.lm("vo2 ~ hr + group + bird", birds)
    ef.save(tmp_path / "fit", fit)
    for model in (fit, ef.load(tmp_path / "fit")):
        assert omitted(model) == ["bird[T.cal27]", "bird[T.cal28]"]
        assert np.array_equal(np.isnan(model.stderr), np.isnan(model.coef))
        row, test = model.table().loc["group[T.BM]"], model.test("group[T.BM]")
        assert_close(row[["coef", "stderr"]], [-1.63344696439, 1.27395253638], 1e-10)
        assert_close([*test.estimate, *test.stderr], [-1.63344696439, 1.27395253638], 1e-10)
        assert_close(model.predict(birds), ef.lm("vo2 ~ hr + bird", birds).predict(birds), 1e-10)
        other = birds.group[birds.group != birds.group[0]].iloc[0]
        assert np.isnan(model.predict(birds[:1].assign(group=other))).all()


@pytest.mark.parametrize("errors", [{}, {"cov_type": "hc3"}, {"clusters": "firm"}, {"lags": 2}])
@pytest.mark.parametrize("bar", ["", " - 1", " + a"])
def test_the_rest_is_the_model_without_them(data, errors, bar):
    data = data.assign(s=1e6 * data.x - data.z / 3, zero=0.0)
    fit = ef.lm(f"y ~ x + s + zero + z + t{bar}", data, **errors)
    plain = ef.lm(f"y ~ x + s + t{bar}", data, **errors)
    assert omitted(fit) == ["zero", "z"]
    assert_close(fit.table().dropna(), plain.table(), 1e-7)
    assert_close(
        [fit.fvalue, fit.aic, fit.df_resid], [plain.fvalue, plain.aic, plain.df_resid], 1e-7
    )
    assert_close(fit.predict_interval(data), plain.predict_interval(data), 1e-7)
    assert np.isnan(fit.test("z").pvalue)


@pytest.mark.not_on("strict")
def test_an_empty_cell(xp, data):
    is_empty = (data.a == "q") & (data.b == "v")
    fit = ef.lm("y ~ a * b", data[~is_empty], backend=xp.name)
    assert omitted(host(fit)) == ["a[T.q]:b[T.v]"]
    means = data.groupby(["a", "b"]).y.transform("mean").mask(is_empty)
    assert_close(fit.predict(data), means, 1e-10)
    assert_close(fit.residuals(data), data.y - means, 1e-9)
    assert np.isnan(host(fit.score(data)))
    assert_close(fit.score(data[~is_empty]), host(fit.r2), 1e-10)


def test_a_constant_leaves_the_intercept(data):
    fit, plain = ef.lm("y ~ five + x", data.assign(five=5.0)), ef.lm("y ~ x", data)
    assert_close(fit.table().dropna(), plain.table(), 1e-10)
    assert np.isnan(fit.predict({"five": [5, 6], "x": [0, 0]})).tolist() == [False, True]


@pytest.mark.parametrize("p", [30, 90])
def test_more_columns_than_rows(rng, p):
    x = pd.DataFrame(rng.standard_normal((12, p))).add_prefix("x")
    y = rng.standard_normal(12)
    fit = ef.lm("y ~ .", x.assign(y=y))
    assert_close(fit.coef[:11], sm.OLS(y, sm.add_constant(x.iloc[:, :11])).fit().params[1:], 1e-9)
    assert np.isnan(fit.coef[11:]).all()
    assert_close(fit.predict(x), y, 1e-9)
    assert np.isnan(fit.predict(x + 1)).all()


@pytest.mark.parametrize("errors", [None, "hc1"])
def test_a_group_that_lacks_a_level(data, errors):
    lacks = ((data.g == 1) & (data.a == "r")) | ((data.g == 2) & (data.a == "p"))
    fit = ef.lm("y ~ a + x", data[~lacks], by="g", cov_type=errors)
    # Without its base level, group 2 has neither difference from it.
    assert np.isnan(fit.coef).tolist() == [[0, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert np.isnan(fit.intercept).tolist() == [0, 0, 1, 0]
    assert np.array_equal(np.isnan(fit.predict(data)), lacks)
    own = ef.lm("y ~ a + x", data[~lacks & (data.g == 2)], cov_type=errors)
    assert_close(fit.test("a[T.r] - a[T.q]").stderr[2], own.stderr[:1], 1e-10)
    assert_close(fit.test("a[T.r] - a[T.q]").estimate[2], own.coef[:1], 1e-10)


def test_a_fold_change_from_nothing(data):
    genes = data[["y", "y2"]].assign(y3=data.y + data.z)
    genes.loc[data.b == "v", "y2"] = np.nan
    genes.loc[data.b == "u", "y3"] = np.nan
    by_formula = ef.lm("y + y2 + y3 ~ b", genes.assign(b=data.b), missing="per_response")
    for fit in (ef.ols(data.b == "v", genes, missing="per_response"), by_formula):
        assert np.isnan(fit.coef).tolist() == [[False, True, True]]
        assert np.isnan(fit.intercept).tolist() == [False, False, True]
    assert np.array_equal(np.isnan(by_formula.predict(data)), genes.isna())


def test_no_table_shows_the_minimum_norm(data):
    fit = ef.ols(data[["x", "z"]].assign(twice=2 * data.x), data.y)
    assert_close(fit.coef[2], 2 * fit.coef[0])
    assert np.isfinite(fit.predict({"x": 1, "z": 0, "twice": 0})).all()
    assert fit.table()["coef"].isna().tolist() == [False, True, False, True]
    for text in (fit.summary(), ef.compare([fit], digits=6)):
        assert f"{fit.coef[0]:.4f}"[:-1] not in text


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_regressors_that_the_effects_absorb(data, dtype, tmp_path):
    data = data.assign(size=np.sqrt(data.firm), s=data.x + data.t / 7 + 100)
    data = data.astype(dict.fromkeys(["x", "y", "z", "size", "s"], dtype))
    ef.save(tmp_path / "fit", ef.lm("y ~ size + x + s + z | firm + t", data, clusters="g"))
    fit, plain = ef.load(tmp_path / "fit"), ef.lm("y ~ x + z | firm + t", data, clusters="g")
    assert omitted(fit) == ["size", "s"]
    assert_close(fit.table().dropna(), plain.table(), 1e-5)
    moved = data.assign(x=data.x + 2, s=data.s + 2, z=0)
    assert_close(fit.predict(moved), plain.predict(moved), 1e-4, 1e-5)
    for name in ("size", "x", "s"):
        assert np.isnan(fit.predict(data.assign(**{name: data[name] + 0.01}))).all()


@pytest.mark.parametrize("kind", [int, bool])
def test_an_event_study(kind):
    firms = sm.datasets.grunfeld.load_pandas().data.astype({"year": int}).query("year < 1939")
    large = ["General Motors", "US Steel", "General Electric", "Chrysler"]
    firms = firms.assign(big=firms.firm.isin(large).astype(kind))
    fit = ef.lm("invest ~ C(year, contr.treatment(1936)):big | firm + year", firms)
    assert_close(fit.coef, [-62.0860714286, 32.0278571429, -63.0997142857], 1e-10)
    assert_close(fit.stderr, np.full(3, 26.8942467671), 1e-10)
    for kind in (1, 2, 3):
        assert_close(fit.anova(kind).iloc[0][["df", "fvalue"]], [3, fit.fvalue], 1e-10)


def test_slopes_within_absorbed_levels_keep_every_column(data):
    assert ef.lm("y ~ x:a | firm + a", data).rank == 3
    assert ef.lm("y ~ a:b | a + b", data).labels.variables == ("a[T.q]:b[T.v]", "a[T.r]:b[T.v]")


def indicators(*factors):
    return np.hstack([pd.get_dummies(np.asarray(factor)).to_numpy(float) for factor in factors])


def test_three_factors_of_pairs(rng):
    i, j, t = np.indices((5, 5, 3)).reshape(3, -1)
    data = pd.DataFrame({"i": i, "j": j, "t": t, "x": rng.random(75), "y": rng.random(75)})
    fit = ef.lm("y ~ x | i:t + j:t + i:j", data)
    expected = ef.lm("y ~ x + (C(i) + C(j) + C(t))^2", data)
    assert fit.df_resid == expected.df_resid == 31
    assert_close(fit.stderr, expected.stderr[:1], 1e-10)
    assert_close(fit.predict(data), expected.predict(data), 1e-10)
    assert "bound" not in fit.summary()


@pytest.mark.parametrize("seed", range(30))
def test_the_count_of_any_factors(seed):
    rng = np.random.default_rng(seed)
    base = [rng.integers(rng.integers(3, 30), size=120) for _ in range(3)]
    derived = [base[0] + base[1], base[0] // 3, base[0] % 3 * 50 + base[2], base[1] - base[2]]
    factors = [(base + derived)[k] for k in rng.permutation(7)[: rng.integers(3, 6)]]
    # Every row twice, so that none is a singleton.
    factors = [np.tile(factor, 2) for factor in factors]
    fit = ef.ols(rng.random(240), rng.random(240), absorb=factors)
    assert fit.df_resid == 239 - np.linalg.matrix_rank(indicators(*factors))


@pytest.mark.parametrize("firms", [230, 231, 5000])
def test_a_long_chain_of_firms(rng, firms):
    """Workers change firm each year, so only a path around all firms fixes the years' trend."""
    rows = np.arange(10 * firms + 10)
    factors = [rows // 10, rows % firms, rows % 10]
    fit = ef.ols(rng.random(len(rows)), rng.random(len(rows)), absorb=factors)
    levels = firms + 1 + firms + 10
    # Where 10 divides their number, each firm has one year, and workers fall into separate sets.
    redundant = 2 if firms % 10 else 10 + firms // 10
    assert fit.df_resid == len(rows) - 1 - (levels - redundant)


def test_age_period_and_cohort(rng, tmp_path, monkeypatch):
    age, period = np.tile(np.indices((6, 5)).reshape(2, -1), 2)
    data = pd.DataFrame({"age": age, "period": period, "cohort": period - age})
    data = data.assign(x=rng.random(60), y=rng.random(60))
    ef.save(tmp_path / "fit", ef.lm("y ~ x | age + period + cohort", data))
    fit = ef.load(tmp_path / "fit")
    assert fit.df_resid == 60 - 1 - (6 + 5 + 10 - 3)
    impossible = {"age": 2, "period": 3, "cohort": [1, 0], "x": 0}
    assert np.isnan(fit.predict(impossible)).tolist() == [False, True]
    monkeypatch.setattr("eigenfit._models.regression.absorb.redundancy.MAX_COUNTED_ENTRIES", 3)
    bounded = ef.lm("y ~ x | age + period + cohort", data)
    assert bounded.df_resid == fit.df_resid - 1
    assert "upper bound" in bounded.summary()
