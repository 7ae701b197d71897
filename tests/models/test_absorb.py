"""Absorbed effects, against R's fixest and against indicator columns."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import eigenfit as ef
from tests import exact
from tests.libraries import assert_close, float_types, host, need

COEF = [0.116681132097, 0.351435694157]


@pytest.fixture(scope="module")
def grunfeld():
    return sm.datasets.grunfeld.load_pandas().data


def panel(xp, data, dtype=None, **options):
    x, y = (xp(data[name].to_numpy(), dtype) for name in (["value", "capital"], "invest"))
    return ef.ols(x, y, absorb=data[["firm", "year"]], **options)


def indicators(*factors):
    return np.concatenate([pd.get_dummies(f).to_numpy(float) for f in factors], axis=1)


@pytest.mark.everywhere
@pytest.mark.float32
def test_grunfeld(xp, grunfeld):
    for dtype, rtol in float_types(xp):
        fit = panel(xp, grunfeld, dtype)
        assert xp.holds(fit.coef, fit.within_r2)
        assert host(fit.coef).dtype == dtype
        assert_close(fit.coef, COEF, rtol)
        assert_close(fit.stderr, [0.0129330337512, 0.0210486041438], rtol)
        assert_close([host(fit.r2), host(fit.within_r2)], [0.952697627186, 0.725266994189], rtol)
        assert int(fit.df_resid) == 220 - 32


@pytest.mark.parametrize(
    ("clusters", "stderr"),
    [
        (None, [0.0191007534213, 0.0528701098403]),
        ("firm", [0.0114754775165, 0.047883727557]),
        (["firm", "year"], [0.0113475806556, 0.0435371070144]),
    ],
)
def test_grunfeld_robust(xp, grunfeld, clusters, stderr):
    options = {"clusters": grunfeld[clusters]} if clusters else {"cov_type": "hc1"}
    assert_close(panel(xp, grunfeld, **options).stderr, stderr, 1e-10)


def test_unbalanced_singletons_and_two_sets(grunfeld):
    formula = "invest ~ value + capital | firm + year"
    fit = ef.lm(formula, grunfeld[np.arange(220) % 7 > 0], clusters="firm")
    assert_close(fit.coef, [0.121246772576, 0.366387761842], 1e-10)
    assert_close(fit.stderr, [0.0148498844623, 0.0507828922546], 1e-10)

    more = grunfeld[:3].assign(firm=["A", "A", "B"], year=[1954, 1955, 1940])
    fit = ef.lm(formula, both := pd.concat([grunfeld, more]), clusters="firm")
    assert (fit.n_samples, fit.n_singletons, fit.n_dropped, fit.n_clusters) == (220, 3, 0, 11)
    assert_close(fit.stderr, [0.0114754775165, 0.047883727557], 1e-10)
    assert np.isnan(fit.predict(both)).sum() == 3
    assert "3 singletons dropped" in fit.summary()

    is_early = grunfeld.firm.isin(grunfeld.firm.unique()[:5]) == (grunfeld.year < 1945)
    fit = ef.lm(formula, grunfeld[is_early])
    assert fit.df_resid == 110 - 31
    assert_close([fit.coef[0], fit.stderr[0]], [0.0693688988205, 0.0142879237562], 1e-10)
    assert np.array_equal(np.isfinite(fit.predict(grunfeld)), is_early)


def test_penguins(penguins):
    fit = ef.lm("vo2 ~ heart_rate | bird", penguins._asdict(), clusters="bird")
    assert_close([fit.coef[0], fit.stderr[0]], [0.304808269202, 0.010589170864], 1e-10)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_as_with_indicators(xp, rng, count):
    n, labels = 400, [rng.integers(size, size=400) for size in (7, 30, 4, 11)[:count]]
    x = rng.standard_normal((n, 3)) + sum(rng.standard_normal((30, 3))[f] for f in labels) + 1e3
    y = x @ rng.standard_normal((3, 2)) + labels[0][:, None] + rng.standard_normal((n, 2))
    weights = rng.uniform(0.1, 3, n) * (np.arange(n) > 3)
    y[5, 1] = np.nan
    used = (weights > 0) & ~np.isnan(y[:, 1])
    design = np.c_[x - 1e3, np.ones(n), np.concatenate([indicators(f)[:, 1:] for f in labels], 1)]
    options = {"absorb": labels, "weights": xp(weights), "missing": "drop"}
    for kind, theirs in [("classical", "nonrobust"), ("hc0", "HC0"), ("hc1", "HC1")]:
        expected = sm.WLS(y[used, 0], design[used], weights[used]).fit(cov_type=theirs, use_t=True)
        fit = ef.ols(xp(x), xp(y), cov_type=kind, **options)
        ours = host(fit)
        assert (ours.df_resid, ours.n_dropped) == (expected.df_resid, 1)
        assert_close(ours.coef[:, 0], expected.params[:3], 1e-10)
        assert_close(ours.cov[0], expected.cov_params()[:3, :3], 1e-9)
        assert_close(ours.fvalue[0], expected.f_test(np.eye(3, design.shape[1])).fvalue, 1e-9)
    for name, value in [("r2", expected.rsquared), ("adjusted_r2", expected.rsquared_adj)]:
        assert_close(getattr(ours, name)[0], value, 1e-10)
    assert_close([ours.aic[0], ours.sigma[0] ** 2], [expected.aic, expected.scale], 1e-10)
    predicted = host(fit.predict(xp(x), absorb=labels))
    assert_close(predicted[:, 0], design @ expected.params, 1e-10)
    effects = sum(e.loc[f].to_numpy() for e, f in zip(fit.effects().values(), labels, strict=True))
    assert_close(x @ ours.coef + effects, predicted, 1e-10)
    kept = {"absorb": [f[used] for f in labels], "weights": xp(weights[used])}
    assert_close(fit.score(xp(x[used]), xp(y[used]), **kept), ours.r2, 1e-10)


def chain(firms, stayers=3):
    """Each firm is linked to the next by one worker."""
    movers = np.repeat(np.arange(firms - 1), 2)
    worker = np.r_[movers, firms + np.repeat(np.arange(firms), stayers)]
    return worker, np.r_[movers + np.arange(len(movers)) % 2, np.repeat(np.arange(firms), stayers)]


@pytest.mark.not_on("jax-xla")
def test_a_chain_of_firms(xp, rng):
    worker, firm = chain(2000)
    x, noise = rng.standard_normal((2, len(firm)))
    absorbed = rng.standard_normal(4000)[worker] + np.cumsum(rng.standard_normal(2000))[firm]
    y = 2 * x + 3 * absorbed + noise
    with pytest.warns(ef.RankWarning, match="Columns 1 are .* absorbed effects"):
        fit = ef.ols(xp(np.c_[x, absorbed]), xp(y), absorb=[worker, firm])
    # The graph is a tree, so the movers' rows are fitted exactly and the rest are plain means.
    x_within, y_within = (v[3998:] - v[3998:].reshape(-1, 3).mean(1).repeat(3) for v in (x, y))
    slope = x_within @ y_within / (x_within @ x_within)
    residuals = fit.residuals(xp(np.c_[x, absorbed]), xp(y), absorb=[worker, firm])
    assert_close(fit.coef, [slope, 0], 1e-12)
    assert_close(residuals, np.r_[np.zeros(3998), y_within - slope * x_within], 0, 1e-10)
    assert np.isnan(host(fit.stderr)).tolist() == [False, True]


def test_a_long_chain_beside_a_dense_core(rng):
    worker, firm = chain(300)
    worker = np.r_[worker, 600 + np.arange(30_000) // 5]
    firm = np.r_[firm, 299 + rng.integers(3000, size=30_000)]
    x = rng.standard_normal((len(firm), 2))
    y = x[:, 0] + np.sqrt(firm) + rng.standard_normal(len(firm))
    fit = ef.ols(x, y, absorb=[worker, firm])
    residuals = np.nan_to_num(fit.residuals(x, y, absorb=[worker, firm]))
    assert_close(residuals[:598], 0, 0, 1e-10)
    for sums in (np.bincount(worker, residuals), np.bincount(firm, residuals), residuals @ x):
        assert_close(sums, 0, 0, 1e-8)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize(("gap", "noise"), [(1, 1e-9), (1e-5, 1), (1e-9, 1), (1e-9, 1e-7)])
def test_the_contract_holds(xp, rng, gap, noise):
    a, b = np.arange(60) % 5, rng.integers(4, size=60)
    x = rng.standard_normal((60, 1)) + gap * rng.standard_normal((60, 2)) + (a + b * b)[:, None]
    y = x @ [1, 2] + 100 * a - b + noise * rng.standard_normal(60)
    design = np.c_[x, indicators(a)[:, 1:], indicators(b)[:, 1:]]
    expected, fit = exact.least_squares(design, y), ef.ols(xp(x), xp(y), absorb=[a, b])
    assert_close(fit.coef, expected.coef[:2], 1e-10)
    assert_close(fit.sigma, expected.sigma, 1e-10)
    if gap >= 1e-5:
        robust = ef.ols(xp(x), xp(y), absorb=[a, b], cov_type="hc1")
        assert_close(robust.stderr, ef.ols(design, y, cov_type="hc1").stderr[:2], 1e-10)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_units_and_offsets(rng, unit):
    a, b = rng.integers(9, size=(2, 300))
    x, y = np.round(rng.standard_normal((2, 300)) * 1024) / 1024
    weights = rng.uniform(1, 2, 300)
    expected = ef.ols(x, y, absorb=[a, b], weights=weights, clusters=a)
    unit = 2.0 ** np.round(np.log2(unit))
    moved = (x + 2.0**36 * (1 + b)) * unit, (y + 2.0**36 * a) * unit
    fit = ef.ols(*moved, absorb=[a, b], weights=weights * unit, clusters=a)
    for name in ("coef", "stderr", "within_r2"):
        assert_close(getattr(fit, name), getattr(expected, name), 1e-10)


def test_dependent_only_given_the_effects(rng):
    n = 300_000
    year, share = np.arange(n) % 3, np.eye(3)[np.arange(n) * 3 // n] * 0.1
    x = np.c_[share, rng.standard_normal(n)]
    x[:, 0] += 0.3 * year
    with pytest.warns(ef.RankWarning, match="Columns 0, 1, 2 are"):
        fit = ef.ols(x, y := rng.standard_normal(n), absorb=year)
    assert_close(fit.stderr[3], ef.ols(x[:, 1:], y, absorb=year).stderr[2], 1e-10)


def test_degrees_of_freedom(rng):
    for _ in range(20):
        labels = [rng.integers(size, size=30).repeat(2) for size in rng.integers(2, 30, size=3)]
        x, y = rng.standard_normal((2, 60))
        for count in (2, 3):
            df = 60 - 1 - np.linalg.matrix_rank(indicators(*labels[:count]))
            found = ef.ols(x, y, absorb=labels[:count]).df_resid
            assert found == df if count == 2 else found <= df
    nested = [labels[0], labels[0] // 3, labels[1]]
    assert ef.ols(x, y, absorb=nested).df_resid == ef.ols(x, y, absorb=labels[:2]).df_resid


@pytest.mark.parametrize("treated", [1, 11])
def test_one_firm_decides_a_term(rng, treated):
    firm, year = np.divmod(np.arange(120), 10)
    x = np.c_[(firm < treated) & (year > 4), rng.standard_normal(120)]
    y = rng.standard_normal(120)
    fit = ef.ols(x, y, absorb=[firm, year], clusters=firm)
    assert np.isnan(fit.stderr).tolist() == [True, False]
    assert np.isnan([fit.fvalue, fit.test([1, 1]).pvalue]).all()
    x[:, 0] = np.arange(120) == 7
    fit = ef.ols(x, y, absorb=[firm, year], cov_type="hc1")
    assert np.isnan(fit.stderr).tolist() == [True, False]


def test_every_kind_of_source(rng, tmp_path):
    x, y, a = rng.standard_normal((90, 2)), rng.standard_normal(90), np.arange(90) % 7
    np.save(tmp_path / "x.npy", x)
    others = [need("dask.array").from_array(x, 20), need("scipy.sparse").csr_array(x)]
    for option in ("absorb", "by"):
        expected = ef.ols(x, y, **{option: a}, cov_type="hc1")
        for given in (*others, np.load(tmp_path / "x.npy", mmap_mode="r")):
            fit = ef.ols(given, y, **{option: a}, cov_type="hc1")
            assert_close(fit.stderr, expected.stderr)
            assert_close(ef.ols(given, y, **{option: a}).coef, expected.coef)
            predicted = np.asarray(fit.predict(given, **{option: a}))
            assert_close(predicted, expected.predict(x, **{option: a}), 1e-10)


@pytest.mark.backends("numpy", "torch")
def test_saved_and_moved(xp, grunfeld, tmp_path):
    data = grunfeld.assign(era=pd.to_datetime(grunfeld.year // 5, unit="D"))
    fit = ef.lm("invest ~ value | firm:era + year", data, clusters=["firm", "year"])
    ef.save(tmp_path / "fit", fit)
    for other in (ef.load(tmp_path / "fit"), fit.to(xp.name)):
        assert other.summary() == fit.summary()
        assert_close(other.predict(data), fit.predict(data))
        assert other.effects()["firm:era"].equals(fit.effects()["firm:era"])


def test_refusals(grunfeld):
    x, y, firm = grunfeld[["value"]], grunfeld.invest, grunfeld.firm
    fit = ef.ols(x, y, absorb=firm)
    assert_close(fit.predict(grunfeld), fit.predict(x, absorb=firm))
    for call, message in [
        (lambda: ef.ols(x, y, absorb=firm, cov_type="HC3"), "'hc3' does not combine"),
        (lambda: ef.ols(x, y, absorb=firm, ridge=1), "ridge does not combine"),
        (lambda: ef.ols(x, y, absorb=firm, by=grunfeld.year), "by does not combine"),
        (lambda: ef.ols(x, y, absorb=np.arange(220)), "Every row is alone"),
        (lambda: ef.ols(x, y, absorb=firm.to_numpy()[1:]), "absorb has 219"),
        (lambda: ef.ols(x, y, absorb=firm[::-1]), "indexes of x and absorb"),
        (lambda: ef.ols(x, y, absorb=firm.where(y > 5)), "missing labels"),
        (lambda: ef.ols(x.where(x > 40), y, absorb=firm), "in column 'value'"),
        (lambda: fit.predict(x), "Pass absorb="),
        (lambda: fit.predict(x, absorb=grunfeld.year), "the fit has 'firm'"),
        (lambda: fit.leverage(x), "leverage does not combine"),
        (lambda: fit.predict_interval(x), "predict_interval does not combine"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def graphs(rng):
    firms = np.arange(300)
    parents = (rng.random(300) * firms).astype(int)
    yield [firms.repeat(4), np.c_[firms, parents, firms, parents].ravel()]
    cell = rng.integers(400, size=3000)
    yield [cell, cell + rng.choice([0, 1, 20], 3000)]
    yield [*rng.integers(40, size=(2, 2000))]
    worker = np.arange(2000) // 4
    yield [worker, worker // 3 + (rng.random(2000) < 0.1) * rng.integers(9, size=2000)]


def test_trees_grids_and_three_dependent_factors(rng):
    for labels in graphs(rng):
        n, labels = len(labels[0]), [*labels, (labels[0] + labels[1]) // 2]
        x, y = rng.standard_normal((2, n)) + np.sqrt(labels[1])
        weights = 10 ** rng.uniform(-2, 2, n)
        for some in (labels[:2], labels):
            design, roots = np.c_[x, indicators(*some)], np.sqrt(weights)
            expected = np.linalg.lstsq(design * roots[:, None], y * roots)[0][0]
            assert_close(ef.ols(x, y, absorb=some, weights=weights).coef, [expected], 1e-10)


def test_failing_to_converge_is_an_error(rng, monkeypatch):
    monkeypatch.setattr(
        "eigenfit._models.regression.absorb.conjugate_gradients.STEPS_PER_UNKNOWN", 0
    )
    monkeypatch.setattr("eigenfit._models.regression.absorb.effects.MAX_ENTRIES", 1000)
    worker, firm = chain(3000)
    with pytest.raises(RuntimeError, match="did not converge"):
        ef.ols(*rng.standard_normal((2, len(firm))), absorb=[worker, firm])
