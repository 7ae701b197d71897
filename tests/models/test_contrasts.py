"""Contrasts, analysis of variance and tables of models."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.outliers_influence import variance_inflation_factor

import eigenfit as ef
from tests.data.test_formula import birds, data  # noqa: F401
from tests.examples import regression
from tests.libraries import assert_close, float_types, host, need

# ruff: noqa: F811


@pytest.mark.float32
@pytest.mark.parametrize("kind", ["classical", "cluster"])
def test_covariance_and_tests(xp, rng, kind):
    x, y = rng.standard_normal((80, 3)) + 2, rng.standard_normal(80)
    labels, matrix, value = np.arange(80) % 12, rng.standard_normal((2, 4)), [0.5, -1]
    theirs = {"cov_type": kind, "cov_kwds": {"groups": labels}} if kind == "cluster" else {}
    expected = sm.OLS(y, sm.add_constant(x)).fit(use_t=True, **theirs)
    joint, each = expected.f_test((matrix, value)), expected.t_test((matrix, value))
    for dtype, rtol in float_types(xp):
        fit = ef.ols(xp(x, dtype), xp(y, dtype), clusters=labels if theirs else None)
        test = fit.test(matrix, value)
        assert xp.holds(fit.cov, test.estimate, test.fvalue, fit.vif())
        assert_close(fit.cov, expected.cov_params()[1:, 1:], 10 * rtol)
        assert_close(test.estimate, each.effect - value, rtol)
        assert_close(test.stderr, each.sd, rtol)
        assert_close(test.fvalue, joint.fvalue, rtol)
        assert_close(test.pvalue, joint.pvalue, 100 * rtol)
        assert (test.df[0], int(test.df[1])) == (2, joint.df_denom)
        inflation = [variance_inflation_factor(sm.add_constant(x), j) for j in (1, 2, 3)]
        assert_close(fit.vif(), inflation, rtol)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("kind", ["classical", "hc3"])
def test_batches_and_responses(xp, rng, kind):
    x, y = rng.standard_normal((2, 30, 3)), rng.standard_normal((2, 30, 4))
    fit, alone = ef.ols(xp(x), xp(y), cov_type=kind), ef.ols(x[1], y[1, :, 2], cov_type=kind)
    assert_close(host(fit.cov)[1, 2], alone.cov)
    for hypothesis in ("x0 = 1", "x0 = x1, x2 + intercept"):
        ours, expected = host(fit.test(hypothesis)), alone.test(hypothesis)
        for name in ("estimate", "stderr", "fvalue", "pvalue"):
            assert_close(getattr(ours, name)[1, ..., 2], getattr(expected, name), 1e-10)
    assert_close(fit.anova(1).loc[1, "y2"].to_numpy(), alone.anova(1).to_numpy(), 1e-10)


def test_by_name(birds, tmp_path):
    fit = ef.lm("vo2 ~ hr * group", birds)
    test = fit.test("hr:group[T.BM] = hr:group[T.MF]")
    assert_close([*test.estimate, *test.stderr], [0.1568878, 0.02321386], 1e-6)
    ef.save(tmp_path / "test", test)
    assert repr(ef.load(tmp_path / "test")) == repr(test)
    assert "F(1, 301)" in repr(test)
    for same in (
        "hr:group",
        "hr:group[T.BM], hr:group[T.MF] == 0",
        ["`hr:group[T.BM]` = hr:group[T.MF] = 0", "2*(hr:group[T.BM]+hr:group[T.MF])/1e1"],
        np.eye(5)[3:],
        pd.DataFrame({"hr:group[T.MF]": [1, 1], "hr:group[T.BM]": [0, -1]}),
    ):
        assert_close(fit.test(same).fvalue, 23.6859155735, 1e-10)
        assert fit.test(same).df == (2, 301)
    assert_close(fit.test("intercept + 150 * hr").estimate, fit.predict({"hr": 150, "group": "BF"}))
    for bad, message in [
        ("hr * hr", "not linear"),
        ("hrr = 0", "names no coefficient at 'hrr"),
        ("hr:bird", "names no coefficient"),
        ("hr = 0, hr = 1", "contradict"),
        ("group = 1", "several columns"),
        ("hr = hr", "at least one coefficient"),
        ("", "cannot be read"),
        ([1, 2], "rows of 5 values, or 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.test(bad)


def test_units_and_offsets(rng):
    x, y = np.round(1024 * rng.standard_normal((50, 2))) / 1024, rng.standard_normal(50)
    expected = ef.ols(x, y, cov_type="hc1").test([[1, 1, 1], [0, 1, -1]])
    for unit, offset in [(2.0**600, 0), (2.0**-600, 0), (1, 2.0**30)]:
        fit = ef.ols((x + offset) * unit, y, cov_type="hc1")
        test = fit.test([[1, (1 + offset) * unit, (1 + offset) * unit], [0, unit, -unit]])
        for name in ("estimate", "stderr", "fvalue"):
            assert_close(getattr(test, name), getattr(expected, name), 1e-10)


def test_what_cannot_be_tested(rng):
    group, y = np.arange(60) % 3, rng.standard_normal(60)
    with pytest.warns(ef.RankWarning):
        fit = ef.ols(np.eye(3)[group], y)
    plain = ef.ols(np.eye(3)[group][:, 1:], y)
    assert_close(fit.test("x1 = x0, x2 = x0").fvalue, plain.fvalue, 1e-10)
    assert_close(fit.test("intercept + x0").stderr, [plain.intercept_stderr], 1e-10)
    assert np.isnan([*fit.test("x0 + x1").estimate, fit.test("x0, x1 = x2").pvalue]).all()
    assert np.isinf(fit.vif()).all()
    x = np.c_[rng.standard_normal((60, 3)), np.arange(60) == 0]
    robust = ef.ols(x, y, cov_type="hc1")
    assert np.isnan(robust.test("x0 = x3, x0 = x1").stderr).tolist() == [True, False]
    assert np.isnan(robust.anova()["pvalue"]).tolist() == [False, False, False, True, True]
    assert np.isnan(ef.ols(x[:, :3], y, clusters=group).test(np.eye(3)).fvalue)
    with pytest.raises(ValueError, match="ridge"):
        ef.ols(x, y, ridge=1).anova()


def test_score(rng, xp):
    (x, y), weights = regression(rng, 60, 3), rng.uniform(size=30)
    for fit in (ef.ols(xp(x[:30]), xp(y[:30])), ef.pcr(xp(x[:30]), xp(y[:30]), 1)):
        predicted = host(fit.predict(xp(x[30:])))
        expected = need("sklearn.metrics").r2_score(y[30:], predicted, sample_weight=weights)
        assert_close(fit.score(xp(x[30:]), xp(y[30:]), weights=xp(weights)), expected, 1e-10)
        assert np.isnan(host(fit.score(xp(x[30:]), xp(np.full(30, 0.1)))))


def test_anova_matches_r(birds):
    fit = ef.lm("vo2 ~ hr * group", birds)
    rest = [2261.52197568, 1042.15395579, 6621.83270304]
    assert fit.anova(1)["df"].to_dict() == {"hr": 1, "group": 2, "hr:group": 2, "Residual": 301}
    assert_close(fit.anova(1)["sum_sq"], [9567.92581026, *rest], 1e-10)
    assert_close(fit.anova()["sum_sq"], [11823.0000593, *rest], 1e-10)
    with pytest.warns(ef.RankWarning):
        nested = ef.lm("vo2 ~ hr + group + bird", birds)
    assert nested.anova()["df"].tolist() == [1, 0, 21, 282]
    assert nested.anova(1)["df"].tolist() == [1, 2, 21, 282]
    assert_close(nested.anova()["sum_sq"], [15925.448235, 0, 4689.52382975, 2974.46282908], 1e-9)
    assert np.isnan(nested.anova().loc["group", "pvalue"])
    table = ef.lm("vo2 ~ hr * bird", birds).anova(type=3)
    assert_close(table["sum_sq"][:2], [13581.0503161, 260.635563883], 1e-9)


@pytest.mark.parametrize("robust", [None, "hc3"])
@pytest.mark.parametrize("formula", ["y ~ a * b * x + z", "y ~ a / b + x", "y ~ a + x:a + x:z"])
def test_anova_matches_statsmodels(data, formula, robust):
    fit = ef.lm(formula, data, cov_type=robust)
    summed = formula.replace("a", "C(a, Sum)").replace("b", "C(b, Sum)")
    expected = smf.ols(summed, data).fit()
    for kind in (2, 3):
        theirs = sm.stats.anova_lm(expected, typ=kind, robust=robust)
        theirs.index = theirs.index.str.replace(r"C\((.), Sum\)", r"\1", regex=True)
        ours = fit.anova(kind)
        assert_close(ours["df"], theirs.loc[ours.index, "df"])
        assert_close(ours["fvalue"], theirs.loc[ours.index, "F"], 1e-8)
        assert_close(ours["pvalue"], theirs.loc[ours.index, "PR(>F)"], 1e-8)


def test_anova_with_an_empty_cell_is_by_refitting(data):
    data = data[(data.a != "q") | (data.b != "v")].assign(x=lambda d: d.x + 1e6)
    with pytest.warns(ef.RankWarning):
        table = ef.lm("y ~ a * b + x", data, weights="w").anova()
    data = data.assign(x=data.x - 1e6, cell=data.a + data.b)

    def left(terms):
        return smf.wls(f"y ~ {terms}", data, weights=data.w).fit().ssr

    gains = [left("b + x") - left("a + b + x"), left("a + x") - left("a + b + x")]
    gains += [left("cell") - left("cell + x"), left("a + b + x") - left("cell + x")]
    assert table["df"].tolist()[:4] == [2, 1, 1, 1]
    assert_close(table["sum_sq"][:4], gains, 1e-7)


@pytest.mark.parametrize(
    "formulas",
    [
        ("1", "hr", "hr * group"),
        ("hr + group", "hr + bird"),
        ("hr", "poly(hr, 3)"),
        ("hr - 1", "hr"),
    ],
)
def test_nested_fits(birds, formulas):
    table = ef.anova(*(ef.lm(f"vo2 ~ {terms}", birds) for terms in formulas))
    texts = [terms.replace("poly(hr, 3)", "bs(hr, df=3)") for terms in formulas]
    expected = sm.stats.anova_lm(*(smf.ols(f"vo2 ~ {terms}", birds).fit() for terms in texts))
    assert_close(table.to_numpy()[1:, :5], expected.to_numpy()[1:, :5], 1e-9)
    p = need("scipy.stats").f.sf(expected.F, expected.df_diff, expected.df_resid.iloc[-1])
    assert_close(table["pvalue"], p, 1e-7)


def test_nested_fits_of_other_kinds(birds, rng):
    pooled, within = (ef.lm(f"vo2 ~ hr {bar} bird", birds) for bar in "-|")
    expected = ef.lm("vo2 ~ hr + bird", birds).test("bird").fvalue
    assert_close(ef.anova(within, pooled)["fvalue"].iloc[1], expected, 1e-10)
    small, big = (ef.lm(f"vo2 ~ hr {sign} group", birds, clusters="bird") for sign in "+*")
    assert_close(ef.anova(small, big)["pvalue"].iloc[1], big.test("hr:group").pvalue, 1e-10)
    # The difference of these sums of squares is lost in float32.
    x = rng.standard_normal((1_000_000, 2), np.float32)
    y = x[:, 0] + rng.standard_normal(len(x), np.float32)
    big = ef.ols(x, y)
    assert_close(ef.anova(ef.ols(x[:, 0], y), big)["fvalue"].iloc[1], big.tvalue[1] ** 2, 1e-4)


def test_fits_that_cannot_be_compared(data):
    big = ef.lm("y ~ x + z + a", data[1:])
    for small, message in [
        (ef.lm("y ~ x", data), "different rows .120 and 119."),
        (ef.lm("y ~ x", data[:-1]), "different rows"),
        (ef.lm("y ~ x - 1", data[:-1]), "different rows"),
        (ef.lm("log(y) ~ x", data[1:]), "responses"),
        (ef.lm("y ~ x", data[1:], weights="w"), "weights"),
        (ef.lm("y ~ x", data[1:].assign(x=data.w)), "other values"),
        (ef.lm("y ~ x + w + a", data[1:]), "not nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            ef.anova(small, big)
    with pytest.raises(ValueError, match="not nested"):
        ef.anova(ef.lm("y ~ w", data), ef.lm("y ~ x + z", data))


def test_compare(birds):
    name = r"<b>$a_1$ | 5% & \x*"
    data = birds.rename(columns={"hr": name})
    fits = {"pooled": ef.lm(f"vo2 ~ `{name}`", data), name: ef.lm(f"vo2 ~ `{name}` | bird", data)}
    table = ef.compare(fits)
    rows = {line.split("  ")[0]: line.split()[-2:] for line in table.splitlines()}
    assert (rows[name], rows["n"], rows["R²"]) == (
        ["0.1804", "0.3048"],
        ["307"] * 2,
        ["0.4908", "0.8474"],
    )
    assert "(0.01052)" in table
    assert table._repr_html_().count(r"&lt;b&gt;$a_1$ | 5% &amp; \x*") == 2
    assert table.to_markdown().count(r"&lt;b&gt;\$a\_1\$ \| 5% &amp; \\x\*") == 2
    latex = r"\textless{}b\textgreater{}\$a\_1\$ \textbar{} 5\% \& \textbackslash{}x{*}"
    assert table.to_latex().count(latex) == 2


@pytest.mark.parametrize(
    "terms", [("x:a", "x:b"), ("a:b", "a:C(k)"), ("a", "b", "0"), ("x:C(a, Sum)", "x:a:b")]
)
def test_terms_that_share_a_margin(data, terms):
    def left(*some):
        fit = smf.ols(f"y ~ {' + '.join((*some, *terms[2:]))}", data).fit()
        return np.array([fit.df_resid, fit.ssr])

    for first, second in (terms[:2], terms[1::-1]):
        with warnings.catch_warnings(action="ignore"):
            table = ef.lm(f"y ~ {' + '.join((first, second, *terms[2:]))}", data).anova()
            gain = left(terms[0]) - left(*terms[:2])
        assert_close(table.loc[terms[1], ["df", "sum_sq"]], gain, 1e-9)


def test_spellings_of_the_same_term(birds):
    expected = ef.lm("vo2 ~ hr * group", birds)
    for kind in (2, 3):
        table = ef.lm("vo2 ~ hr + group + hr:C(group)", birds).anova(kind)
        assert_close(table.to_numpy(), expected.anova(kind).to_numpy(), 1e-9)
    assert expected.test("group:hr").fvalue == expected.test("hr:group").fvalue
    assert expected.test({"hr": 2}).estimate == 2 * expected.coef[0]
    small, big = (
        ef.lm(f, birds, cov_type="hc1") for f in ("vo2 ~ group * hr", "vo2 ~ hr * group + I(hr^2)")
    )
    assert_close(ef.anova(small, big)["pvalue"].iloc[1], big.pvalue[3], 1e-9)
    assert ef.compare([small, big]).count(":") == 2


@pytest.mark.parametrize(
    ("small", "big"), [("z", "x + b"), ("a", "x + z + w + b"), ("log(w)", "w + x")]
)
def test_fits_that_are_plainly_not_nested(data, small, big):
    data["y"] += 9 * data.x
    with pytest.raises(ValueError, match="only the smaller has"):
        ef.anova(ef.lm(f"y ~ {small}", data), ef.lm(f"y ~ {big}", data))
