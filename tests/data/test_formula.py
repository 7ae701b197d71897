"""`lm`, against R's answers and against statsmodels, which codes with patsy."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import eigenfit as ef
from tests.libraries import assert_close, host, jax_precision, need


@pytest.fixture(scope="module")
def birds(penguins):
    return pd.DataFrame(penguins._asdict()).rename(columns={"heart_rate": "hr"})


@pytest.fixture
def data(rng):
    columns = {name: rng.uniform(1, 3, 120) for name in ("x", "z", "y", "w")}
    factors = {"a": rng.choice(list("pqr"), 120), "b": rng.choice(list("uv"), 120)}
    return pd.DataFrame(columns | factors | {"k": rng.integers(3, size=120)})


def converted(frame, library):
    return {
        "pandas": pd.DataFrame,
        "polars": need("polars").from_pandas,
        "pyarrow": need("pyarrow").table,
    }[library](frame)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_penguins_match_r(birds, library):
    data = converted(birds, library)
    fit = ef.lm("vo2 ~ hr * group", data)
    names = ("hr", "group[T.BM]", "group[T.MF]", "hr:group[T.BM]", "hr:group[T.MF]")
    assert fit.labels.variables == names
    assert type(fit.table()) is type(data)
    assert_close(
        [fit.intercept, *fit.coef[[0, 4]]], [-10.7298980129, 0.245135719607, -0.101598248475], 1e-10
    )
    assert_close(fit.stderr[[0, 4]], [0.0179147088219, 0.02396800183], 1e-10)
    new = converted(pd.DataFrame({"bird": ["cal04"], "hr": [150]}), library)
    limits = ef.lm("vo2 ~ hr * bird", data).predict_interval(new)
    assert_close(limits, [[19.6390753037, 33.2471173205]], 1e-10)


@pytest.mark.backends("jax", "torch", "cupy")
def test_other_backends(xp, data):
    fit = ef.lm("y ~ x * a", data, backend=xp.name, cov_type="hc1")
    expected = smf.ols("y ~ x * a", data).fit(cov_type="HC1")
    assert repr(xp.name) in repr(fit)
    assert_close(fit.residuals(data), expected.resid, 1e-9)
    assert_close(
        fit.anova()["fvalue"], ef.lm("y ~ x * a", data, cov_type="hc1").anova()["fvalue"], 1e-9
    )
    mean = ef.lm("y ~ 1", data, backend=xp.name)
    assert_close(mean.predict_interval(data), ef.lm("y ~ 1", data).predict_interval(data))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((same, same) for same in [
            "y ~ 1", "y ~ a", "y ~ 0 + a + b", "y ~ a:b", "y ~ a / b", "y ~ x:a + z", "y ~ x - 1",
            "y ~ (x + a + b) ** 2 - x:b", "y ~ x * a * b", "y ~ 0 + x:a:b", "y ~ C(k) * x",
            "np.log(y) ~ np.sqrt(x) + I(x * z)", "y ~ C(a, Sum) * C(b, Helmert)",
            "y ~ C(a, Treatment(reference='q')) + C(k, Poly)", "y ~ bs(x, df=5):a",
            "y ~ bs(x, knots=[1.5, 2], degree=2)", "y ~ cr(x, df=4) - 1", "y ~ I(x > 2) * z",
            "y ~ cc(x, df=4, constraints='center')", "y ~ center(x):z",
            "y ~ I((a == 'p') & (x < 2))",
        ]),
        ("y ~ poly(x, 3) * b", "y ~ (x + I(x**2) + I(x**3)) * b"),
        ("y ~ poly(x, 2, raw=TRUE) + I(z^2 + 1)", "y ~ x + I(x**2) + I(z**2)"),
        ("y ~ I(x - mean(x)):z + scale(w):z", "y ~ center(x):z + center(w):z"),
        ("y ~ ns(x, 4)", "y ~ cr(x, df=5) - 1"),
        ("y ~ . - k - w", "y ~ x + z + a + b"),
        ("y ~ factor(floor(2 * x)) + sin(pi * z)", "y ~ C(np.floor(2 * x)) + np.sin(np.pi * z)"),
    ],
)  # fmt: skip
def test_the_same_model_as_statsmodels(data, ours, theirs, tmp_path):
    fit, expected = ef.lm(ours, data, weights="w"), smf.wls(theirs, data, weights=data.w).fit()
    ef.save(tmp_path / "fit", fit)
    assert fit.df_resid == expected.df_resid
    assert_close([fit.r2 + 1, fit.aic], [expected.rsquared + 1, expected.aic], 1e-10)
    # Few rows have other means and knots, and lack some levels.
    new = data[5:8]
    limits = expected.get_prediction(weights=data.w.to_numpy()).conf_int(obs=True)[5:8]
    for model in (fit, ef.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert_close(model.predict_interval(new), limits, 1e-9)
    assert fit._solution.about == ef.load(tmp_path / "fit")._solution.about
    assert ours in fit.summary()


def test_diagnostics_and_several_responses(data):
    fit, expected = ef.lm("y + z ~ x + a", data), smf.ols("z ~ x + a", data).fit().get_influence()
    assert fit.labels.responses == ("y", "z")
    assert_close(fit.leverage(data), expected.hat_matrix_diag, 1e-10)
    assert_close(fit.cooks_distance(data)[:, 1], expected.cooks_distance[0], 1e-9)
    assert_close(fit.residuals(data, data[["y", "z"]]), fit.residuals(data))
    assert_close(fit.score(data), fit.r2)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_levels_and_gaps(data, library):
    data["a"] = pd.Categorical(data.a, ["unused", "r", "q", "p", "lost"], ordered=True)
    data.loc[3, "a"], data.loc[4, "x"], data.loc[4, "a"], data.loc[5, "b"] = (
        None,
        np.nan,
        "lost",
        None,
    )
    given, formula = converted(data, library), "y ~ a + b + scale(x)"
    if library == "polars":
        given = given.cast({"a": need("polars").Enum(data.a.cat.categories)})
    with pytest.raises(ValueError, match="Column 'a' has 1 missing .* row 3"):
        ef.lm(formula, given)
    fit, complete = ef.lm(formula, given, missing="drop"), ef.lm(formula, data.dropna())
    assert fit.labels.variables == ("a[T.q]", "a[T.p]", "b[T.v]", "scale(x)")
    assert fit.n_dropped == 3
    assert_close(fit.coef, complete.coef)
    assert np.flatnonzero(np.isnan(fit.predict(given))).tolist() == [3, 4, 5]
    for level in ("unused", "new"):
        with pytest.raises(ValueError, match=f"a has the level '{level}'"):
            fit.predict(converted(data[:1].assign(a=level), library))


def test_what_a_function_makes_missing(data):
    with pytest.raises(ValueError, match="log.x - 1.5. has .* missing .* negative"):
        ef.lm("y ~ log(x - 1.5)", data)
    fit = ef.lm("y ~ log(x - 1.5) + scale(z)", data, missing="drop")
    assert_close(fit.coef, ef.lm("y ~ log(x - 1.5) + scale(z)", data[data.x > 1.5]).coef)
    with pytest.raises(ValueError, match="log.k. has .* infinite"):
        ef.lm("y ~ log(k):a", data, missing="drop")
    assert np.isnan(ef.lm("y ~ I(x > 2)", data).predict({"x": [np.nan, 3]})).tolist() == [
        True,
        False,
    ]


def test_text_that_is_mostly_numbers(data):
    data["dose"] = data.k.astype(str).where(data.index > 0, "n.d.")
    for column in (data.dose, data.k.astype(object).where(data.index > 0, "n.d.")):
        for term in ("dose", "log(dose)"):
            with pytest.raises(TypeError, match="mostly numbers, but is text because of 'n.d.'"):
                ef.lm(f"y ~ {term}", data.assign(dose=column))
    with pytest.raises(TypeError, match="decimal comma"):
        ef.lm("y ~ dose", data.assign(dose=data.x.astype(str).str.replace(".", ",")))
    with pytest.raises(TypeError, match="dates"):
        ef.lm("y ~ day", data.assign(day=pd.to_datetime(data.k, unit="D")))
    assert len(ef.lm("y ~ C(dose)", data).coef) == 3
    assert len(ef.lm("y ~ C(id)", data.assign(id=data.k + 10**18)).coef) == 2
    with pytest.raises(TypeError, match="eigenfit.lm"):
        ef.ols(data[["x", "a"]], data.y)


def test_awkward_names(data):
    names = {
        "x": "heart rate",
        "z": "heart rate 2",
        "w": "Sepal.Length",
        "a": "a^b|c",
        "y": "class",
    }
    formula = (
        "`class` ~ exp(`heart rate` - `heart rate 2`) + log(Sepal.Length) + `a^b|c` + exp(`k`)"
    )
    fit = ef.lm(formula, data.rename(columns=names))
    assert_close(fit.coef, ef.lm("y ~ exp(x - z) + log(w) + a + exp(k)", data).coef)
    assert fit.labels.variables[2] == "a^b|c[T.q]"
    everything = ef.lm("`class` ~ .", data.rename(columns=names), weights="Sepal.Length")
    assert_close(everything.coef, ef.lm("y ~ x + z + a + b + k", data, weights=data.w).coef)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())", "I(__import__('os').getpid())", "I(x.__class__)", "I([v for v in x])",
        "I((lambda: x)())", "I(x[0])", "np.load('f')", "poly(x, _state=1)", "log(x, out=x)",
        "{open('f')}", "I(f'{x}')", "I(np)", "Q(x)", "poly(*x)", "I('a' * 9**9)", "I(9**9**9)",
    ],
)  # fmt: skip
def test_a_formula_is_not_a_program(data, term):
    with pytest.raises(
        (ValueError, TypeError), match="not allowed|cannot be read|no column|argument|not a number"
    ):
        ef.lm(f"y ~ {term}", data)


@pytest.mark.parametrize("field", ["formula", "expression"])
def test_a_file_is_checked_again(data, tmp_path, field):
    ef.save(path := tmp_path / "fit.npz", ef.lm("y ~ log(x)", data))
    arrays = dict(np.load(path))
    header = json.loads(str(arrays["eigenfit"]))
    design = header["result"]["static"]["design"]
    owner = design if field == "formula" else design["variables"][0]
    owner[field] = owner[field].replace("log(x)", "print(x)")
    np.savez(path, **arrays | {"eigenfit": json.dumps(header)})
    with pytest.raises(ValueError, match="print.x. is not allowed"):
        ef.load(path)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", "I.x.2."), ("y ~ z + log(x)**2", "poly"), ("y ~ x | a^b", "a:b"),
        ("x + z", "must have the form"), ("y ~ x | a | b", "must have the form"),
        ("y - z ~ x", "arithmetic on its left"),
        ("y ~ x +", "cannot be read"), ("y ~ log(x", "cannot be read"), ("y ~ 0", "nothing to fit"),
        ("y ~ X", "no column 'X'; it has 'x'"), ("y ~ 2:x", "by a number"),
        ("y ~ poly(k, 3)", "from 1 to 2"), ("y ~ I(x > 0)", "True in every row"),
        ("y ~ C(a, Treatment('s'))", "not among the provided levels"),
        ("y ~ C(a, levels=['q', 'p'])", "does not list 'r'"), ("a ~ x", "needs numbers"),
    ],
)  # fmt: skip
def test_bad_formulas(data, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ef.lm(formula, data)


def test_new_rows_of_the_wrong_kind(data):
    fit = ef.lm("y ~ bs(x, df=4) + a", data)
    with pytest.raises(ValueError, match="outside the range"):
        fit.predict({"x": 9, "a": "p"})
    with pytest.raises(TypeError, match="needs numbers"):
        fit.predict({"x": "p", "a": "p"})
    with pytest.raises(TypeError, match="named columns"):
        fit.predict(np.ones((2, 6)))
    assert fit.predict(data[:0]).shape == (0,)


def test_float_types(data):
    single = data.astype(dict.fromkeys("xyzw", np.float32))
    assert ef.lm("y ~ x * a", single).predict(data).dtype == np.float32
    with jax_precision(False):
        assert host(ef.lm("y ~ x * a", single, backend="jax").coef).dtype == np.float32
    with pytest.warns(ef.RankWarning):
        fit = ef.lm("y ~ x + z + s", single.assign(s=single.x + single.z, y=data.y))
    assert (fit.rank, fit.coef.dtype) == (2, np.float64)


def test_a_large_design_is_made_in_slabs(data, monkeypatch):
    expected = ef.lm("y ~ x * a", data, cov_type="hc3")
    monkeypatch.setattr("eigenfit._data.formula.coding.MAX_HELD_VALUES", 0)
    monkeypatch.setattr(
        "eigenfit._engine.sources.streamed.StreamedSource._slab_rows", lambda *_: 50
    )
    fit = ef.lm("y ~ x * a", data, cov_type="hc3")
    assert_close(fit.stderr, expected.stderr)
    assert_close(fit.predict(data), expected.predict(data))


def test_a_formula_fit_is_a_pytree(data):
    with jax_precision(True) as jax:
        fit = ef.lm("y ~ x + b | a", data, backend="jax")
        assert_close(jax.jit(lambda model: model)(fit).predict(data), host(fit.predict(data)))


def test_plots_take_frames(data):
    plt = need("matplotlib.pyplot")
    fit = ef.lm("y ~ poly(x, 2) * a", data, weights="w")
    ax = ef.plot.fit(fit, data)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "y")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list("pqr")
    for line, level in zip(ax.lines, "pqr", strict=True):
        assert_close(line.get_ydata(), fit.predict({"x": line.get_xdata(), "a": level}))
    assert len(ef.plot.fit(ef.lm("y ~ x | a + k", data), data).lines) == 9
    assert ef.plot.residuals(ef.lm("y ~ poly(x, 2)", data), data).get_xlabel() == "x"
    for plot in (ef.plot.residuals, ef.plot.predicted, ef.plot.qq, ef.plot.influence):
        assert len(plot(fit, data).collections[0].get_offsets()) == 120
    plt.close("all")


@pytest.mark.parametrize("term", ["center(s)", "scale(s)", "poly(s, 1)", "I(s - 1990)"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_transform_keeps_its_columns_rounding(data, term, dtype):
    data["j"] = data.index % 7
    for model, source in [
        ("x + z + {}", data.x + data.z),
        ("x + {} | k + j", data.k / 12 + data.j / 7),
    ]:
        with pytest.warns(ef.RankWarning):
            ef.lm(f"y ~ {model.format(term)}", data.assign(s=(source + 1990).astype(dtype)))
    assert ef.lm("y ~ floor(k) + ceil(j) + I(j % 2) + exp(x)", data).rank == 4


def test_numbered_columns_keywords_and_large_integers(data):
    numbered = data[["y", "x", "z", "w"]].set_axis(["y", 0, 1, 2], axis=1)
    assert_close(ef.lm("y ~ 0 + .", numbered).coef, ef.lm("y ~ 0 + x + z + w", data).coef)
    odd = data.rename(columns={"x": "lambda", "z": "\N{MICRO SIGN}"})
    fit = ef.lm("y ~ log(lambda) + log(\N{MICRO SIGN})", odd)
    assert_close(fit.coef, ef.lm("y ~ log(x) + log(z)", data).coef)
    arrow = need("pyarrow").table({"y": [1.0, 2, 3, 5], "k": [2**60, 2**60 + 1] * 2})
    assert_close(ef.lm("y ~ C(k)", arrow).coef, [1.5])
    named = data.rename(columns={"a": "effect", "x": "intercept"})
    assert len(ef.lm("y ~ z | effect", named).effects()["effect"]["effect"]) == 3
    assert ef.lm("y ~ intercept", named).table().index.is_unique


def test_columns_of_another_array_library():
    strict = need("array_api_strict")
    x = np.arange(5.0)
    fit = ef.lm("y ~ x", {"y": strict.asarray(1 + 2 * x), "x": strict.asarray(x)})
    assert_close([fit.intercept, *fit.coef], [1, 2], 1e-12)
