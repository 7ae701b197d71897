"""A formula means what it means in R, or is refused with the remedy."""

import datetime
import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from tests.libraries import assert_close, need


@pytest.fixture
def data(rng):
    numbers = {name: rng.uniform(1, 3, 120) for name in ("x", "z", "y")}
    factors = {"a": rng.choice(list("pqr"), 120), "b": rng.choice(list("uv"), 120)}
    return pd.DataFrame(numbers | factors | {"c": rng.choice(list("st"), 120)})


def test_logic_binds_as_in_r():
    post, treated = np.tile([0, 0, 1, 1], 2), np.tile([0, 1, 0, 1], 2)
    data = pd.DataFrame({"post": post, "treated": treated, "y": [1, 2, 3, 9, 2, 1, 4, 10]})
    assert_close(ef.lm("y ~ I(post == 1 & treated)", data).coef, [22 / 3])
    for text, flags in {
        "post == 0 | treated == 1 & post == 1": (post == 0) | (treated == 1),
        "!post == 1 & treated": (post == 0) & (treated == 1),
        "(post & treated) == 0": post * treated == 0,
        "post > 0 & treated != 1": post > treated,
        "~(post == 1) | (treated == 1)": post <= treated,
    }.items():
        assert_close(ef.lm(f"y ~ I({text})", data).coef, ef.ols(flags, data.y).coef)


@pytest.mark.parametrize(
    ("formula", "same"),
    [
        ("y ~ x %in% a", "y ~ x:a"), ("y ~ z * x %in% a", "y ~ z + x:a + z:x:a"),
        ("y ~ (x - 1)", "y ~ 0 + x"), ("y ~ 0 + x - 0", "y ~ x"), ("y ~ -1 + x + 1", "y ~ x"),
        ("y ~ (a + b) / x", "y ~ a + b + a:b:x"), ("y ~ (x + z + a)^9", "y ~ x * z * a"),
        ("y ~ x + z + -z", "y ~ x"), ("y ~ {x + z} + log (x)", "y ~ I(x + z) + log(x)"),
    ],
)  # fmt: skip
def test_operators(data, formula, same):
    assert_close(ef.lm(formula, data).predict(data), ef.lm(same, data).predict(data), 1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_columns_are_formulaics(data, seed):
    rng = np.random.default_rng(seed)
    terms = [":".join(rng.permutation(t)) for k in (1, 2, 3, 4) for t in combinations("abcx", k)]
    right = " + ".join([str(seed % 2), *rng.permutation(terms)[: rng.integers(1, 6)]])
    expected = (
        need("formulaic").model_matrix(right, data).drop(columns="Intercept", errors="ignore")
    )
    assert sorted(ef.lm(f"y ~ {right}", data).labels.variables) == sorted(expected.columns)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + (1 | a)", "must have the form"), ("y ~ (1 + x):a", "outside any product"),
        ("y ~ y + x", "both sides"), ("y ~ x z", "operator is missing"),
        ("y ~ x > 2", "within I"), ("y ~ " + "(" * 99 + "x" + ")" * 99, "nest over"),
        ("y ~ x | a:z", r"write C\(a\):z before the bar"), ("y ~ x | log(z)", "fractions"),
    ],
)  # fmt: skip
def test_refusals(data, formula, message):
    with pytest.raises(ValueError, match=message):
        ef.lm(formula, data)


def test_fractions_that_are_levels(data):
    data["rate"] = np.round(data.z * 2) / 2
    expected = ef.lm("y ~ x + C(rate)", data).coef[:1]
    assert_close(ef.lm("y ~ x | C(rate)", data).coef, expected, 1e-10)
    assert_close(ef.lm("y ~ x | rate", data.astype({"rate": "category"})).coef, expected, 1e-10)
    assert_close(ef.lm("y ~ x | rate", data.assign(rate=2 * data.rate)).coef, expected, 1e-10)


def test_dates_of_every_kind():
    days = pd.Series(pd.date_range("2020-01-01", periods=6, freq="MS").repeat(2))
    times = [datetime.time(day.month) for day in days]
    kinds = [
        days.dt.date,
        days.dt.to_period("M"),
        days.dt.tz_localize("UTC"),
        days - days[0],
        times,
    ]
    for when in (*kinds, days.astype(object)):
        data = pd.DataFrame({"when": when, "y": np.arange(12.0)})
        with pytest.raises(TypeError, match="holds dates"):
            ef.lm("y ~ when", data)
        assert ef.lm("y ~ C(when)", data).rank == 5


@pytest.mark.parametrize(
    "pair", [("BM", "BM "), ("caf\u00e9", "cafe\u0301"), ("a b", "a\u00a0b"), ("\ufeffBM", "BM")]
)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_one_label_in_two_spellings(data, pair, library):
    data["g"] = [*pair, "other"] * 40
    convert = pd.DataFrame if library == "pandas" else need("polars").from_pandas
    calls = [
        lambda d: ef.lm("y ~ g", d),
        lambda d: ef.lm("y ~ x + I(g == 'other')", d),
        lambda d: ef.lm("y ~ x | g", d),
        lambda d: ef.lm("y ~ x", d, by="g"),
        lambda d: ef.lm("y ~ x", d, clusters="g"),
        lambda d: ef.ols(d["x"], d["y"], clusters=d["g"]),
        lambda d: ef.ols(d["x"], d["y"], absorb=d[["a", "g"]]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="has both") as caught:
            call(convert(data))
        assert all(ascii(label) in str(caught.value) for label in pair)
        assert call(convert(data.astype({"g": "category"}))).n_samples.sum() == 120
    for labels in (data.g.tolist(), data.g.to_numpy(str)):
        for option in ("clusters", "by"):
            with pytest.raises(ValueError, match="has both"):
                ef.ols(data.x, data.y, **{option: labels})
    fit = ef.lm("y ~ g", data.astype({"g": "category"}))
    assert len(np.unique(fit.predict(data))) == 3


def test_genotypes_differ_by_case(data):
    with pytest.warns(UserWarning, match="'AA' and 'Aa', which differ only in case"):
        assert ef.lm("y ~ g", data.assign(g=["AA", "Aa", "aa"] * 40)).rank == 2


TIED = {"x": [1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 6], "y": [1, 2, 7, 8, 7, 9, 8, 7, 3, 4, 2]}
AT_THE_ENDS = {"x": [0] * 5 + [*range(1, 8)] + [9] * 5, "y": np.sin(np.arange(1, 18))}


@pytest.mark.parametrize(
    ("data", "term", "rank", "sigma", "predictions"),
    [
        (TIED, "ns(x, df=1)", 1, 3.0504098085, {0: 5.78, 3.5: 5.2375, 8: 4.54}),
        (TIED, "ns(x, df=3)", 3, 1.8624469391, {0: -5.934538639, 8: -2.0448846597}),
        (TIED, "ns(x, df=4)", 4, 1.16443748, {0: 0.38700277674, 3.5: 6.80161950861}),
        (AT_THE_ENDS, "ns(x, df=5)", 5, 0.707554664796, {0.1: -0.085874992298}),
        (AT_THE_ENDS, "bs(x, df=7)", 7, 0.78162937658, {8.9: 2.04601294001}),
    ],
)
def test_tied_knots_match_r(data, term, rank, sigma, predictions, tmp_path):
    ef.save(tmp_path / "fit", ef.lm(f"y ~ {term}", data))
    fit = ef.load(tmp_path / "fit")
    assert len(fit.coef) == fit.rank == rank
    assert_close(fit.sigma, sigma, 1e-9)
    assert_close(fit.predict({"x": [*predictions]}), [*predictions.values()], 1e-9)


def test_every_knot_at_an_end():
    data = {"x": [*range(1, 7)] + [9] * 11, "y": AT_THE_ENDS["y"]}
    with pytest.warns(ef.RankWarning):
        assert_close(ef.lm("y ~ bs(x, df=4)", data).sigma, 0.70141266334, 1e-9)
    with pytest.raises(ValueError, match="knot lies at an end"):
        ef.lm("y ~ ns(x, df=2)", data)


def test_a_name_is_resolved_at_the_fit(data, tmp_path):
    with_column = data.rename(columns={"z": "pi"})
    ef.save(tmp_path / "column", ef.lm("y ~ I(x - pi)", with_column))
    with pytest.raises(ValueError, match="no column 'pi'"):
        ef.load(tmp_path / "column").predict(data)
    constant = ef.lm("y ~ I(x - pi)", data)
    assert_close(constant.predict(with_column), constant.predict(data))
    trial = data.rename(columns={"b": "Treatment"})
    fit = ef.lm("y ~ Treatment + C(a, Treatment) + C(c, contrasts=Treatment)", trial)
    assert_close(fit.coef, ef.lm("y ~ b + a + c", data).coef)


def test_named_weights_are_scored():
    data = pd.DataFrame({"x": range(5), "y": [0, 1, 2, 3, 9], "w": [9, 9, 9, 9, 1]})
    fit = ef.lm("y ~ x", data, weights="w")
    assert_close([fit.score(data), fit.r2], np.full(2, 0.7851335656), 1e-10)
    assert_close(fit.score(data[["x", "y"]]), fit.score(data, weights=np.ones(5)))
    each = ef.lm("y + I(2 * y) ~ x", data, weights="w", missing="per_response")
    assert_close(each.score(data), np.full(2, 0.7851335656), 1e-10)


def test_standardize_is_patsys_and_scale_is_rs():
    data = {"x": [1, 2, 4, 7], "y": [2, 3, 7, 12]}
    assert_close(ef.lm("y ~ standardize(x)", data).coef, [3.927922024], 1e-9)
    assert_close(ef.lm("y ~ scale(x)", data).coef, [3.927922024 * (4 / 3) ** 0.5], 1e-9)


def test_a_thousand_names(rng):
    x = pd.DataFrame(rng.standard_normal((3000, 1000))).add_prefix("x")
    data = x.assign(y=rng.standard_normal(3000), g=np.arange(3000) % 2 == 0)
    fit = ef.lm("y ~ " + " + ".join([*x, "g"]), data)
    assert_close(fit.coef, ef.ols(data.drop(columns="y"), data.y).coef, 1e-8)


UNDER_A_CAP = """
import resource, numpy as np, pandas as pd, eigenfit as ef
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
rng = np.random.default_rng(0)
wide = pd.DataFrame(rng.random((100, 30))).add_prefix("x").assign(y=rng.random(100))
long = pd.DataFrame({"x": rng.random(60_000), "y": rng.random(60_000)})
named = long[:15_000].assign(id=[f"id{i}" for i in range(15_000)])
calls = [
    lambda: ef.lm("y ~ (.)^6", wide),
    lambda: ef.lm("y ~ " + " * ".join(wide.columns[:24]), wide),
    lambda: ef.lm("y ~ " + ":".join(wide.columns[:24]), (wide > 0.5).assign(y=wide.y)),
    lambda: ef.lm("y ~ bs(x, df=50000)", long),
    lambda: ef.lm("y ~ poly(x, 9000)", long),
    lambda: ef.lm("y ~ .", named),
    lambda: ef.lm("y ~ .", named[:9000]),
    lambda: ef.ols(long.x, long.y, clusters=rng.integers(5, size=(60_000, 20))),
]
for call in calls:
    try:
        call()
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_what_is_too_large_is_refused_before_the_work():
    lines = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP], text=True).splitlines()
    expected = ["10,000 terms", "10,000 terms", "limit is 10,000", "from 1 to 10000", "GB"]
    expected += ["id has 15,000 levels", "GB", "limit is 8"]
    assert len(lines) == len(expected)
    for line, words in zip(lines, expected, strict=True):
        assert words in line


TWELVE = {"x": [*range(1, 12), 13], "y": [2, 3, 7, 8, 7, 9, 8, 7, 3, 4, 2, 5], "g": [*"ab"] * 6}


def test_natural_splines_without_their_margins_are_rs():
    assert_close(ef.lm("y ~ 0 + ns(x, 3)", TWELVE).sigma, 1.4078506913, 1e-10)
    fit = ef.lm("y ~ ns(x, 3):g", TWELVE)
    assert_close([fit.sigma, fit.intercept], [1.2832126136, 1.4090232354], 1e-10)
    fit = ef.lm("y ~ ns(x, 2) * g", TWELVE)
    assert_close([fit.intercept, fit.coef[2]], [2.86817984769, 0.31659096688], 1e-10)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_a_column_as_both_numbers_and_a_factor():
    data = pd.DataFrame(TWELVE).assign(k=lambda frame: frame.x // 3)
    table = ef.lm("y ~ k + C(k)", data).anova(1)
    assert table["df"].tolist() == [1, 3, 7]
    assert_close(table["sum_sq"], [0.2657233, 65.4842767, 5.1666667], 0, 1e-7)
    table = ef.lm("y ~ g + C(k) + g:k", data).anova(1)
    assert table["df"].tolist() == [1, 4, 1, 5]
    assert_close(table["sum_sq"], [4.0833333, 63.5444444, 0.0136364, 3.2752525], 0, 1e-7)


def test_operators_in_percent_signs_get_a_remedy():
    for term in ("I(x %% 2)", "I(x %/% 2)"):
        with pytest.raises(ValueError, match="Write R's %% as %"):
            ef.lm(f"y ~ {term}", TWELVE)


def test_effects_alone_predict_their_means():
    data = pd.DataFrame(TWELVE)
    assert_close(ef.lm("y ~ 1 | g", data).predict(data), data.groupby("g").y.transform("mean"))


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("effects", ["", "| a"])
def test_new_rows_in_float32_are_as_estimable_as_before(data, effects):
    data = data.assign(total=data.x / 3 + data.z / 7 + 1000)
    fit = ef.lm(f"y ~ x + z + total {effects}", data)
    stored = data.astype(dict.fromkeys(["x", "z", "total"], "float32"))
    assert_close(fit.predict(stored), fit.predict(data), 1e-6)
    assert np.isnan(fit.predict(stored.assign(total=stored.total + 0.1))).all()


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_deletion_beside_a_group_with_no_rows(data):
    data = data.assign(y=data.y.where(data.b == "u"))
    data.loc[data.b.eq("u").idxmax(), "z"] = 1e7
    distances = ef.lm("y ~ z", data, by="b", missing="drop").cooks_distance(data)
    own = data[data.b == "u"]
    assert_close(distances[data.b == "u"], ef.lm("y ~ z", own).cooks_distance(own), 1e-8)
    assert np.isnan(distances[data.b == "v"]).all()
