"""From a model to its answer: contrast tables, predicted means, members, and exported tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import eigenfit as ef
from eigenfit._models.regression.tukey import tukey_multipliers, tukey_pvalues
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla", "jax-x32-xla")
COLUMNS = ["estimate", "stderr", "tvalue", "pvalue", "ci_low", "ci_high"]


@pytest.fixture
def data(rng):
    n = 90
    frame = pd.DataFrame(
        {
            "g": rng.choice(["a", "b", "c"], n, p=[0.5, 0.3, 0.2]),
            "h": rng.choice(["u", "v"], n, p=[0.7, 0.3]),
            "x": rng.uniform(1, 9, n),
            "k": rng.choice([4, 6, 8], n),
            "firm": np.arange(n) % 15,
        }
    )
    noise = rng.standard_normal((2, n))
    return frame.assign(y=frame.x + (frame.g == "b") + noise[0], z=noise[1] - (frame.h == "v"))


@pytest.fixture
def genes(rng, data):
    values = rng.standard_normal((len(data), 70)) * rng.uniform(0.5, 2, 70)
    values[:, :9] += 2 * (data.g == "c").to_numpy()[:, None]
    return pd.DataFrame(values, columns=[f"gene{j}" for j in range(70)])


def statsmodels(formula, data, **errors):
    return need("statsmodels.formula.api").ols(formula, data).fit(use_t=True, **errors)


# Contrasts


def test_a_contrast_table_is_statsmodels(data):
    text = "g[T.b] - g[T.c] = 0, x = 1"
    expected = statsmodels("y ~ g + x", data, cov_type="HC3").t_test(text).summary_frame(alpha=0.1)
    table = ef.lm("y ~ g + x", data, cov_type="hc3").test(text).table(0.9)
    assert [*table] == COLUMNS and table.index.name == "hypothesis"
    assert_close(table.to_numpy(), expected.to_numpy() - np.outer([0, 1], [1, 0, 0, 0, 1, 1]), 1e-9)


@pytest.mark.everywhere
def test_genes_are_fitted_moderated_contrasted_and_ranked(xp, data, genes):
    fit = ef.lm("~ g + h", data, y=xp(genes.to_numpy())).moderated()
    table = fit.test("g[T.c] - g[T.b]").table()
    rebased = ef.lm("~ C(g, contr.treatment('b')) + h", data, y=genes.to_numpy()).moderated()
    expected = rebased.table(term='C(g, contr.treatment("b"))[T.c]')
    assert [*table.index] == [*expected.index] and table.index.name == "response"
    assert_close(table.to_numpy(), expected.rename(columns={"coef": "estimate"})[[*table]], 1e-9)
    assert_close(table.adjusted_pvalue, stats.false_discovery_control(table.pvalue), 1e-12)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("missing", ["drop", "per_response"])
def test_responses_beside_a_formula_may_have_gaps(data, genes, missing):
    genes = genes.iloc[:, :3].copy()
    genes.iloc[[3, 8], 0] = genes.loc[data.g == "a", "gene2"] = np.nan
    beside = ef.lm("~ g + scale(x)", data, y=genes, missing=missing)
    within = ef.lm("gene0 + gene1 + gene2 ~ g + scale(x)", data.join(genes), missing=missing)
    pd.testing.assert_frame_equal(beside.table(), within.table(), rtol=1e-9)


def test_responses_are_given_once_and_in_line_with_the_rows(data, genes):
    for formula, y in (("y ~ g", genes), ("~ g", None)):
        with pytest.raises(ValueError, match="in one place"):
            ef.lm(formula, data, y=y)
    with pytest.raises(ValueError, match="indexes of x and y differ"):
        ef.lm("~ g", data, y=genes[::-1])
    with pytest.raises(ValueError, match="ranspos"):
        ef.lm("~ g", data, y=genes.to_numpy().T, missing="drop")
    fit = ef.lm("~ g", data, y=genes)
    assert_close(fit.residuals(data, genes), genes - genes.groupby(data.g).transform("mean"), 1e-10)


def test_a_contrast_of_groups_is_labelled_by_them(data):
    test = ef.lm("y ~ x", data, by="g").test("x = 1")
    alone = ef.lm("y ~ x", data[data.g == "b"]).test("x = 1").table()
    assert_close(test.table().loc["b", COLUMNS], alone.iloc[0], 1e-9)
    pd.testing.assert_frame_equal(test["b"].table(), alone, rtol=1e-9)


def test_a_term_is_tested_by_the_name_that_was_written(data):
    data = data.rename(columns={"k": "my k"})
    fit = ef.lm('y ~ x + I(x^2) + C(g,contr.treatment("b")) + `my k`:h + {x*z}', data)
    expected = fit.anova(3).pvalue
    names = {
        "I(x^2)": "I(x ** 2)",
        'C(g,contr.treatment("b"))': "C(g, contr.treatment('b'))",
        "`my k`:h": "my k:h",
        "{x*z}": "x * z",
    }
    for written, shown in names.items():
        assert fit.test(written).pvalue == pytest.approx(expected[shown], rel=1e-9)
    assert fit.test({"I(x^2)": 1}).pvalue == pytest.approx(expected["I(x ** 2)"], rel=1e-9)


# Means


def test_penguins_means_and_their_pairs(penguins):
    birds = pd.DataFrame(penguins._asdict()).rename(columns={"heart_rate": "hr"})
    means = ef.lm("vo2 ~ hr * group", birds).means("group")
    assert_close(means.estimate, [21.7710500744, 24.6972465926, 17.8891383696], 1e-10)
    assert_close(means.stderr, [0.437161334157, 0.488079619167, 0.656778553530], 1e-10)
    pairs = means.pairwise().table()
    first, second, third = means.table().index
    assert [*pairs.index] == [f"{first} - {second}", f"{first} - {third}", f"{second} - {third}"]
    found = pairs.iloc[0][["estimate", "stderr", "adjusted_pvalue"]]
    np.testing.assert_allclose(found, [-2.9261965, 0.6552341, 3.35486e-5], rtol=2e-6)


@pytest.mark.everywhere
def test_pairs_are_tukeys(xp, data):
    expected = stats.tukey_hsd(*(rows.y for _, rows in data.groupby("g")))
    pairs = ef.lm("~ g", data, y=xp(data.y.to_numpy())).means("g").pairwise()
    table = pairs.table(0.9)
    upper = np.triu_indices(3, 1)
    limits = expected.confidence_interval(0.9)
    assert_close(host(pairs.adjusted_pvalue), expected.pvalue[upper], 1e-8)
    assert_close(table[["ci_low", "ci_high"]].T, [limits.low[upper], limits.high[upper]], 1e-7)
    anova = stats.f_oneway(*(rows.y for _, rows in data.groupby("g")))
    assert_close(host(pairs.fvalue), anova.statistic, 1e-9)


@pytest.mark.parametrize("df", [1, 3.5, 20, 1e3, 1e7])
def test_tukeys_tail_keeps_its_digits(df):
    t = np.array([0, 0.1, 1, 2.5, 4, 9, 30])
    np.testing.assert_allclose(tukey_pvalues(t, 2, df), 2 * special.stdtr(df, -t), rtol=1e-7)
    assert tukey_multipliers(0.95, 2, np.array([df])) == pytest.approx(stats.t.ppf(0.975, df))
    for means in (3, 12, 1000) if df < 1e5 else ():
        expected = stats.studentized_range.sf(t[:6] * 2**0.5, means, df)
        np.testing.assert_allclose(tukey_pvalues(t[:6], means, df), expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ g * h + np.log(x) * g + C(k)",
        "y ~ 0 + g + C(h, Sum) * x + I(x ** 2) + g:C(k)",
        "y ~ g + h + C(k) + I((h == 'u') * x) + x:I(g == 'a')",
    ],
)
def test_means_average_predictions_over_a_grid(data, formula):
    patsy = need("patsy")
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": data.firm}}
    peer = statsmodels(formula, data, **clusters)
    fit = ef.lm(formula, data, clusters="firm")

    def expected(keys, **values):
        values = {"g": [*"abc"], "h": [*"uv"], "k": [4, 6, 8], "x": [data.x.mean()]} | values
        grid = pd.MultiIndex.from_product(values.values(), names=values).to_frame(index=False)
        info = patsy.dmatrices(formula, data)[1].design_info
        rows = patsy.dmatrix(info, grid, return_type="dataframe")
        return peer.t_test(rows.groupby([grid[key] for key in keys]).mean()).summary_frame()

    assert_close(fit.means("g").table(), expected(["g"]), 1e-8)
    assert_close(fit.means("C(k)", by="h").table(), expected(["h", "k"]), 1e-8)
    at = {"x": [2, 5], "k": [4, 8]}
    assert_close(fit.means(["g", "x"], at).table(), expected(["g", "x"], **at), 1e-8)


def test_a_mean_that_needs_an_empty_cell_is_nan(data):
    data = data[(data.g != "c") | (data.h != "v")]
    with pytest.warns(ef.RankWarning):
        means = ef.lm("y ~ g * h", data).means("g")
    cells = data.groupby(["g", "h"]).y.mean().unstack()
    np.testing.assert_allclose(means.estimate, cells.mean(axis=1, skipna=False))
    assert means.pairwise().table().adjusted_pvalue.isna().tolist() == [False, True, True]


def test_means_of_many_fits_are_those_of_each(data):
    data.loc[:5, "z"] = np.nan
    alone = ef.lm("z ~ g + h", data, missing="drop").means("g")
    for missing in ("drop", "per_response"):
        means = ef.lm("y + z ~ g + h", data, missing=missing).means("g")
        assert_close(means.table().loc["z"], alone.table(), 1e-9)
        pairs = means.pairwise().table().loc["z"].sort_index()
        assert_close(pairs[COLUMNS], alone.pairwise().table()[COLUMNS], 1e-9)
        assert np.all(pairs.adjusted_pvalue >= alone.pairwise().adjusted_pvalue * (1 - 1e-9))
    pairs = ef.lm("y ~ g", data, by="h").means("g").pairwise().table().loc["v"]
    assert_close(pairs, ef.lm("y ~ g", data[data.h == "v"]).means("g").pairwise().table(), 1e-9)


@pytest.mark.parametrize("options", [{}, {"by": "h"}, {"missing": "per_response"}])
def test_means_and_pairs_can_be_saved(data, tmp_path, options):
    fit = pickle.loads(pickle.dumps(ef.lm("y + z ~ g + cut(x, 3) + k", data, **options)))
    means = fit.means("x", at={"k": np.array([4, 6])}, by="g")
    for result, last in ((means, lambda m: m.pairwise()), (means.pairwise(), lambda m: m)):
        ef.save(tmp_path / "means.npz", result)
        loaded = ef.load(tmp_path / "means.npz")
        pd.testing.assert_frame_equal(last(loaded).table(), means.pairwise().table())
    assert len(means.names) == 9


def test_means_say_what_is_wrong(data):
    fit = ef.lm("y ~ g + log(x)", data)
    for call, message in (
        (lambda: fit.means("h"), "no predictor"),
        (lambda: fit.means("g", at={"x": -1}), "no value"),
        (lambda: fit.means("g", at={"g": "d"}), "has not seen"),
        (lambda: fit.means("g", by="g"), "twice"),
        (lambda: fit.means("x").pairwise(), "one mean"),
        (lambda: ef.lm("y ~ g | firm", data).means("g"), "absorbed"),
        (lambda: ef.ols(data.x, data.y).means("x"), "needs a formula"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


# Members


def test_a_member_is_the_fit_to_its_rows(data, genes):
    fits = ef.lm("y ~ x + h", data, by="g", cov_type="hc1")
    alone = ef.lm("y ~ x + h", data[data.g == "c"], cov_type="hc1")
    pd.testing.assert_frame_equal(fits["c"].table(), alone.table(), rtol=1e-9)
    assert_close(fits["c"].predict(data), alone.predict(data), 1e-10)
    peer = statsmodels("y ~ x + h", data[data.g == "c"], cov_type="HC1")
    expected = [peer.nobs, peer.rsquared, peer.scale**0.5, peer.fvalue, peer.aic]
    assert_close(fits.statistics().loc["c", ["n", "r2", "sigma", "fvalue", "aic"]], expected, 1e-9)
    one = ef.lm("~ g", data, y=genes)["gene4"]
    assert_close(one.table(), ef.lm("gene4 ~ g", data.join(genes)).table(), 1e-9)


# Tables


def test_exports_are_whole(data, genes):
    report = ef.lm("~ g", data, y=genes).summary()
    assert "gene69" not in report and "gene69" not in report._repr_html_()
    for text in (report.to_markdown(), report.to_latex(), report.to_html()):
        assert text.count("gene69") == 3 and "are shown" not in text


def test_no_summary_prints_a_p_value_of_zero(rng):
    x = rng.standard_normal(5000)
    fit = ef.ols(x, x + 0.01 * rng.standard_normal(5000))
    for report in (fit.summary(), fit.test("x0").summary()):
        assert "p < 1e-300" in report and " <1e-300" in report


def test_compare_keeps_drops_and_renames(data):
    fits = [ef.lm("y ~ x + g", data), ef.lm("y ~ g + x + I(x^2)", data)]

    def terms(**options):
        names = [name for name in ef.compare(fits, **options)._columns[0] if name]
        return names[: names.index("response")]

    assert terms(keep=["I(x^2)", "g"]) == ["I(x ** 2)", "g[T.b]", "g[T.c]"]
    assert terms(drop=["g", "intercept"], rename={"I(x^2)": "Square"}) == ["x", "Square"]
    with pytest.raises(ValueError, match="no fit has"):
        terms(keep="w")


def test_an_unseen_absorbed_level_gives_nan(data):
    fit = ef.lm("y ~ x | firm", data[data.firm > 0])
    with pytest.warns(UserWarning, match="6 of 90 rows.*firm: 0"):
        predicted = fit.predict(data)
    assert np.array_equal(np.isnan(predicted), data.firm == 0)
    known = data[data.firm > 0]
    assert_close(predicted[data.firm > 0], ef.lm("y ~ x + C(firm)", known).predict(known), 1e-9)


# Formulas


def test_ifelse_cut_and_in_are_the_columns_made_by_hand(data):
    data = data.assign(w=data.z.where(data.h == "u"))
    edges = np.linspace(data.x.min(), data.x.max(), 4) + np.array([-1, 0, 0, 1])
    cases = {
        "ifelse(x > 5, x - 5, 0)": np.maximum(data.x - 5, 0),
        "ifelse(h == 'u', w, 0)": data.w.fillna(0),
        "ifelse(g == 'a', 'first', h)": data.h.where(data.g != "a", "first"),
        "cut(x, c(-Inf, 3, 6.5, Inf))": pd.cut(data.x, [-np.inf, 3, 6.5, np.inf]),
        "cut(x, 3)": pd.cut(data.x, edges),
        "cut(k, [4, 6, 8], include_lowest=True)": data.k > 6,
        "cut(k, [4, 6, 8], ['low', 'high'], right=False, include_lowest=TRUE)": data.k >= 6,
        "I(g in ['a', 'c'])": data.g.isin(["a", "c"]),
        "I(k not in [4, 8])": data.k == 6,
        "I(x * k %in% c(4, 8))": data.x * (data.k != 6),
        "I(!g %in% c('a'))": data.g != "a",
    }
    for term, column in cases.items():
        fit = pickle.loads(pickle.dumps(ef.lm(f"y ~ {term}", data)))
        expected = ef.lm("y ~ made", data.assign(made=column))
        assert_close(fit.coef, expected.coef, 1e-10)
        assert_close(fit.predict(data[:4]), expected.predict(data.assign(made=column)[:4]), 1e-10)
    assert ef.lm("y ~ cut(x, [0, 2.5, 10])", data).labels.variables[0].endswith("[T.(2.5,10]]")
    with pytest.raises(ValueError, match="outside the breaks"):
        ef.lm("y ~ cut(x, [2, 5, 7])", data)


@pytest.mark.parametrize(
    ("name", "nearest"), [("sqr", "sqrt"), ("as.factor", "factor"), ("ln", "log"), ("Log", "log")]
)
def test_an_unknown_function_gets_the_nearest(data, name, nearest):
    with pytest.raises(ValueError, match=f"the nearest is {nearest}\\.") as error:
        ef.lm(f"y ~ {name}(x)", data)
    assert "arctan" not in str(error.value)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("order", ["abc", "cba", "bac"])
def test_means_do_not_depend_on_which_columns_are_omitted(data, order):
    data = data.assign(g=pd.Categorical(data.g, [*order]), unit=data.g + data.h)
    gapped = data[(data.g != "a") | (data.h != "v")]
    cells = ef.lm("y ~ g * h", gapped).means("g", by="h").table()
    expected = gapped.groupby(["h", "g"], observed=True).y.mean().to_dict()
    np.testing.assert_allclose(cells.estimate, [expected.get(key, np.nan) for key in cells.index])
    assert cells.stderr.isna().sum() == 1
    assert ef.lm("y ~ g + unit", data).means("g").pairwise().table().isna().all(axis=None)


def test_one_response_of_a_fit_with_absorbed_effects(data):
    one, alone = (ef.lm(f"{left} ~ x | firm + h", data, clusters="firm") for left in ("y + z", "z"))
    assert one["z"].summary().split()[10:] == alone.summary().split()[8:]
    assert_close(one["z"].predict(data), alone.predict(data), 1e-9)


def test_terms_that_are_renamed_alike_share_a_row(data):
    table = ef.compare([ef.lm("y ~ x", data), ef.lm("y ~ z", data)], rename={"x": "s", "z": "s"})
    assert table._columns[0].count("s") == 1
    with pytest.raises(ValueError, match="same name"):
        ef.compare([ef.lm("y ~ x + z", data)], rename={"x": "z"})
