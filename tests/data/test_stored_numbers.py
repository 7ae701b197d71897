"""How a number is stored changes a result only by that rounding."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._data.decimals import as_decimals
from tests.libraries import assert_close, host, need

YEARS = pd.DataFrame(
    {"year": range(2015, 2023), "x": [9, 5, 2, 1, 0, 3, 4, 8], "y": [21, 11, 5, 1, 2, 4, 12, 20]},
    dtype=np.float32,
)
SLOPE = -0.7710843373
START = 1_700_000_000_000_000_123


@pytest.mark.float32
def test_whole_numbers_in_float32_are_exact(xp):
    x = xp(YEARS[["x", "year"]].assign(square=YEARS.year**2).to_numpy())
    fit = host(ef.ols(x, xp(YEARS.y.to_numpy())))
    assert fit.rank == 3
    assert_close(fit.coef[0], SLOPE, 1e-4)


@pytest.mark.float32
@pytest.mark.backends("jax")
def test_in_a_formula_without_float64(xp):
    data = {"year": range(2015, 2023), "x": [9, 5, 2, 1, 0, 3, 4, 8]}
    data = pd.DataFrame(data | {"y": [21, 11, 5, 1, 2, 4, 12, 20]}).astype("float32")
    fit = ef.lm("y ~ x + year + I(year^2)", data, backend="jax")
    assert_close(fit.coef[0], -0.7710843373, 1e-4)


def test_through_every_way_in(tmp_path):
    x, y = YEARS[["x", "year"]].assign(square=YEARS.year**2), YEARS.y
    YEARS.to_stata(tmp_path / "years.dta", write_index=False)
    fits = [
        ef.lm("y ~ x + year + I(year^2)", pd.read_stata(tmp_path / "years.dta")),
        ef.ols(x.astype({"x": float}), y),
        ef.ols(x.assign(one=np.float32(1)), y, intercept=False),
        ef.ols(x, y, absorb=np.zeros(8, int)),
        ef.ols(need("dask.array").from_array(x.to_numpy(), (3, 3)), y),
        (ef.moments(x[:5], y[:5]) + ef.moments(x[5:], y[5:])).ols(),
    ]
    assert_close([fit.coef[0] for fit in fits], np.full(len(fits), SLOPE), 1e-6)
    assert not ef.ols(x, y, intercept=False).has_constant


def test_larger_whole_numbers_are_rounded(rng):
    a, b = rng.integers(2**28, 2**29, (2, 50))
    with pytest.warns(ef.RankWarning):
        assert ef.ols(np.c_[a, b, a + b].astype(np.float32), rng.random(50)).rank == 2


@pytest.mark.parametrize(
    "terms",
    ["t + I(t^2)", "poly(t, 3, raw=TRUE)", "(t + I(t^2)) * g", "log(t) + I(log(t)^2)",
     "t + I(t^2) | g"],
)  # fmt: skip
def test_powers_share_their_variables_rounding(rng, terms):
    data = pd.DataFrame({"t": 2015 + np.arange(96) / 12, "g": ["a", "b"] * 48})
    data["y"] = (data.t - 2018) ** 2 + rng.standard_normal(96)
    single = data.astype({"t": np.float32, "y": np.float32})
    fit, expected = ef.lm(f"y ~ {terms}", single), ef.lm(f"y ~ {terms}", data)
    assert fit.rank == expected.rank
    assert_close(fit.predict(single), expected.predict(data), 0, 2e-3)


def test_a_stored_square_does_not(rng):
    t = 2015 + np.arange(96) / 12
    data = pd.DataFrame({"t": t, "square": t * t, "y": rng.random(96)}, dtype=np.float32)
    with pytest.warns(ef.RankWarning, match="'square'"):
        assert ef.lm("y ~ I(t^2) + square", data).rank == 1


def test_two_values_in_two_units(rng):
    inches = rng.choice([0.1, 0.7], 40)
    data = pd.DataFrame({"inches": inches, "cm": inches * np.pi, "y": rng.random(40)})
    with pytest.warns(ef.RankWarning, match="'cm'"):
        assert ef.lm("y ~ inches + cm", data.astype(np.float32)).rank == 1


def test_float32_against_a_literal(tmp_path):
    data = pd.DataFrame({"dose": [0.1, 0.1, 0.2, 0.2, 0.3, 0.3], "y": [1, 2, 3, 4, 9, 11]})
    single = data.astype(np.float32)
    for term in ("I(dose > 0.2)", "I(dose >= 0.3)", "I(floor(dose / 0.3))", "I(dose == 0.3)"):
        assert_close(ef.lm(f"y ~ {term}", single).coef, [7.5], 1e-6)
    ef.save(tmp_path / "fit", ef.lm("y ~ C(dose, contr.treatment(0.2))", single))
    fit = ef.load(tmp_path / "fit")
    assert [name[-7:] for name in fit.labels.variables] == ["[T.0.1]", "[T.0.3]"]
    for rows in (data, single, single.astype(float)):
        assert_close(fit.predict(rows), np.repeat([1.5, 3.5, 10], 2), 1e-6)
    assert_close(ef.lm("y ~ 1", data, by="dose").predict(single), np.repeat([1.5, 3.5, 10], 2))
    assert_close(ef.lm("y ~ C(dose, levels=[0.3, 0.2, 0.1])", single).intercept, 10, 1e-6)


def test_decimals_come_back(rng):
    digits, exponents = rng.integers(-999_999, 999_999, 5000), rng.integers(-20, 1, 5000)
    typed = np.array([float(f"{d}e{e}") for d, e in zip(digits, exponents, strict=True)])
    assert np.array_equal(as_decimals(typed.astype(np.float32)), typed)
    values = np.float32(
        [*rng.standard_normal(5000) * 10.0 ** rng.integers(-38, 38, 5000), 0, np.inf]
    )
    assert np.array_equal(as_decimals(values).astype(np.float32), values)


@pytest.fixture
def clock(rng):
    ticks = np.sort(rng.integers(10**6, size=60))
    noise = rng.standard_normal(60)
    return pd.DataFrame({"t": START + ticks, "ticks": ticks, "z": noise, "y": ticks / 1024 + 3})


@pytest.mark.not_on("jax-xla")
def test_nanoseconds(xp, clock):
    t = xp(clock.t.to_numpy())
    fit = ef.ols(t, xp(clock.y.to_numpy()))
    assert host(fit.sigma) < 1e-12
    assert_close(fit.coef, [1 / 1024])
    assert_close(fit.intercept, 3 - START / 1024)
    assert_close(fit.predict(t), clock.y)
    drift = ef.ols(t, xp(clock.t.to_numpy() + clock.ticks.to_numpy()))
    assert_close(drift.coef, [2])
    assert host(drift.sigma) < 1e-8


def test_nanoseconds_from_any_source(clock, tmp_path):
    x, y = clock[["t", "z"]], clock.y + clock.z
    np.save(tmp_path / "t.npy", clock[["t"]].to_numpy())
    stored = np.load(tmp_path / "t.npy", mmap_mode="r")
    lazy = need("dask.array").from_array(clock.t.to_numpy(), 25)
    tables = [x, need("polars").from_pandas(x), need("pyarrow").table(x), dict(x.items())]
    for given in tables:
        assert_close(ef.ols(given, y).predict(given), y)
    for given in (stored, lazy, clock.t.astype("uint64"), clock.t.tolist()):
        assert_close(np.asarray(ef.ols(given, clock.y).predict(given)), clock.y)
    gapped = clock.t.astype("Int64").mask(clock.index % 9 == 0)
    assert ef.ols(gapped, clock.y, missing="drop").sigma < 1e-12
    halves = ef.moments(x[:30], y[:30]) + ef.moments(x[30:], y[30:])
    assert_close(halves.ols().coef, [1 / 1024, 1], 1e-10)
    small = clock[["ticks", "z"]]
    assert_close(ef.covariance(x), ef.covariance(small))
    assert_close(ef.pca(x).transform(x), ef.pca(small).transform(small), 1e-9)


@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "hc3"}, {"by": np.arange(60) % 2}, {"absorb": np.arange(60) % 4},
     {"ridge": 9}],
)  # fmt: skip
def test_nanoseconds_with_options(clock, options):
    y = clock.y + clock.z
    fit, small = ef.ols(clock.t, y, **options), ef.ols(clock.ticks, y, **options)
    labels = {name: value for name, value in options.items() if name in ("by", "absorb")}
    assert_close(
        fit.residuals(clock.t, y, **labels), small.residuals(clock.ticks, y, **labels), 1e-9
    )
    if "ridge" not in options:
        assert_close(fit.stderr, small.stderr, 1e-10)
    if not {"ridge", "absorb"} & options.keys():
        at_zero = small.test([1, -START])
        assert_close(fit.intercept, at_zero.estimate[..., 0], 1e-10)
        assert_close(fit.intercept_stderr, at_zero.stderr[..., 0], 1e-10)


@pytest.mark.parametrize(
    "calibrate",
    [partial(ef.pcr, k=1), partial(ef.pcr, k="cv"), partial(ef.pls, k=1, scale=True),
     partial(ef.pls, k="cv"), ef.ridge_cv],
)  # fmt: skip
def test_nanoseconds_in_a_calibration(clock, calibrate, rng):
    clock = clock.assign(u=rng.standard_normal(60), y=clock.y + clock.z + rng.standard_normal(60))
    answers = []
    for x in (clock[["t", "z", "u"]], clock[["ticks", "z", "u"]]):
        fit = calibrate(x, clock.y).with_limits(x, clock.y)
        limits = ef.outlier_limits(x, 1)
        answers.append([fit.coef, fit.predict(x), fit.t2(x), fit.limits.t2, limits.t2, limits.q])
        assert_close(fit.intercept, clock.y.mean() - x.mean() @ fit.coef, 1e-10)
        assert_close([fit.limits._mean, limits._mean], [x.mean()] * 2)
    for large, small in zip(*answers, strict=True):
        assert_close(large, small, 1e-8, 1e-12)


@pytest.mark.parametrize(
    "terms",
    ["t", "I(t / 1e9)", "center(t)", "scale(t)", "I(t - min(t))", f"I(t - {START})", "poly(t, 2)",
     "ns(t, df=3)", "center(t) * z", "t | z > 0"],
)  # fmt: skip
def test_nanoseconds_in_a_formula(clock, terms, tmp_path):
    ef.save(tmp_path / "fit", ef.lm(f"y ~ {terms}".replace("z > 0", "I(z > 0)"), clock))
    fit = ef.load(tmp_path / "fit")
    assert fit.sigma < 1e-10
    assert_close(fit.predict(clock[7:9]), clock.y[7:9], 1e-11)


def test_what_a_formula_would_round(clock):
    assert_close(ef.lm("t ~ ticks", clock).residuals(clock), 0, atol=1e-9)
    step = ef.lm(f"y ~ I(t > {clock.t[20]})", clock)
    assert_close(step.intercept, clock.y[:21].mean())
    for terms in ("t * z", "log(t)", "0 + I(z > 0) + t"):
        with pytest.raises(ValueError, match="would be rounded. Subtract a start"):
            ef.lm(f"y ~ {terms}", clock)
    with pytest.raises(ValueError, match="would be rounded. Subtract a start"):
        ef.ols(clock[["t"]].assign(one=1), clock.y, intercept=False)
    assert_close(ef.ols(clock.t, clock.y, intercept=False).coef, clock.y.mean() / START, 1e-10)


@pytest.mark.parametrize("p", [4, 80])
@pytest.mark.parametrize("whole", [False, True])
def test_a_dependence_between_fine_and_coarse_columns(rng, p, whole):
    x = pd.DataFrame(rng.standard_normal((40, 3)) @ rng.standard_normal((3, p)))
    x[0] = rng.integers(9, size=40) if whole else rng.standard_normal(40)
    x[1], x[2], y = x[0] / 3, rng.standard_normal(40), rng.standard_normal(40)
    with pytest.warns(ef.RankWarning):
        expected = ef.ols(x, y)
        fit = ef.ols(x.astype(np.float32 if whole else {1: np.float32}), y)
    assert_close(fit.coef, expected.coef, 1e-5, 1e-7)
    assert_close(fit.stderr, expected.stderr, 1e-5)
    assert np.isfinite(fit.predict_interval(x)).all()
    assert np.isnan(fit.predict_interval(x + (np.arange(p) == 1))).all()
