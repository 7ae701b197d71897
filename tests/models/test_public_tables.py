"""Every analysis on the real tables that come with scikit-learn and statsmodels, against those.

These need no folder of data, so they run for anyone.
"""

from functools import cache

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import lstsq, svd_pca
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla")
OF_SKLEARN = ("iris", "wine", "diabetes", "breast_cancer", "digits")
OF_STATSMODELS = ("longley", "stackloss", "star98", "fair", "macrodata", "scotland")
TABLES = (*OF_SKLEARN, *OF_STATSMODELS)
FULL_RANK = [name for name in TABLES if name != "digits"]


def frame(name):
    return getattr(need("statsmodels.api").datasets, name).load_pandas().data


@cache
def table(name):
    if name in OF_SKLEARN:
        x, y = getattr(need("sklearn.datasets"), f"load_{name}")(return_X_y=True)
        return x, y.astype(float)
    data = frame(name)
    response = {"longley": "TOTEMP", "fair": "affairs", "macrodata": "unemp"}.get(
        name, data.columns[0]
    )
    return data.drop(columns=response).to_numpy(float), data[response].to_numpy(float)


def standardised(x):
    """In which the peers keep their digits. Also the deviations."""
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
    return (x - x.mean(axis=0)) / spread, spread


@pytest.mark.everywhere
def test_longley_has_the_certified_digits(xp):
    """NIST's values. Its table has the deflator to one decimal, as statsmodels' does."""
    fit = host(ef.ols(*map(xp, table("longley"))))
    assert_close(fit.intercept, -3482258.63459582, 1e-12)
    assert_close(fit.coef[[0, 5]], [15.0618722713733, 1829.15146461355], 1e-12)
    assert_close(fit.sigma, 304.854073561965, 1e-12)


@pytest.mark.parametrize("name", TABLES)
def test_slopes(xp, name):
    x, y = table(name)
    z, spread = standardised(x)
    halves = [ef.moments(xp(x[part]), xp(y[part])) for part in (slice(9), slice(9, None))]
    with pytest.warns(ef.RankWarning) if name == "digits" else np.errstate():
        fits = ef.ols(xp(x), xp(y)), sum(halves).ols()
    for fit in fits:
        assert_close(host(fit.coef) * spread, lstsq(z, y)[0], 1e-9, 1e-10 * y.std())


@pytest.mark.parametrize("name", FULL_RANK)
@pytest.mark.parametrize("kind", ["nonrobust", "HC1", "HC3", "HAC"])
def test_standard_errors_with_weights(xp, name, kind):
    sm = need("statsmodels.api")
    x, y = table(name)
    z, spread = standardised(x)
    weights = 1.0 + np.arange(len(y)) % 3
    serial = {"cov_kwds": {"maxlags": 2, "use_correction": True}} if kind == "HAC" else {}
    peer = sm.WLS(y, sm.add_constant(z), weights).fit(cov_type=kind, **serial)
    options = {"nonrobust": {}, "HAC": {"lags": 2}}.get(kind, {"cov_type": kind})
    fit = host(ef.ols(xp(x), xp(y), weights=xp(weights), **options))
    assert_close(fit.stderr * spread, peer.bse[1:], 1e-8)
    assert_close([fit.r2, fit.aic], [peer.rsquared, peer.aic], 1e-9)


@pytest.mark.parametrize("name", ["diabetes", "stackloss", "scotland"])
def test_diagnostics(xp, name):
    sm = need("statsmodels.api")
    x, y = table(name)
    peer = sm.OLS(y, sm.add_constant(standardised(x)[0])).fit()
    influence = peer.get_influence()
    fit = ef.ols(xp(x), xp(y))
    assert_close(fit.leverage(xp(x)), influence.hat_matrix_diag, 1e-9)
    assert_close(fit.cooks_distance(xp(x), xp(y)), influence.cooks_distance[0], 1e-8)
    assert_close(fit.predict_interval(xp(x)), peer.get_prediction().conf_int(obs=True), 1e-9)


def test_a_panel_by_formula(tmp_path):
    smf = need("statsmodels.formula.api")
    data = frame("grunfeld")
    terms = "invest ~ value + capital"
    peer = smf.ols(f"{terms} + C(firm) + C(year)", data).fit()
    ef.save(tmp_path / "fit", ef.lm(f"{terms} | firm + year", data))
    fit = ef.load(tmp_path / "fit")
    assert_close(fit.stderr, peer.bse[-2:], 1e-9)
    assert_close(fit.predict(data), peer.fittedvalues, 0, 1e-8)

    firms = data.firm.factorize()[0]
    pooled = smf.ols(terms, data).fit(cov_type="cluster", cov_kwds={"groups": firms})
    assert_close(ef.lm(terms, data, clusters="firm").stderr, pooled.bse[1:], 1e-9)
    each = ef.lm(terms, data, by="firm")
    for firm, rows in data.groupby("firm"):
        assert_close(each[firm].coef, smf.ols(terms, rows).fit().params[1:], 1e-8)


def test_analysis_of_variance_and_pairs():
    formula = "affairs ~ C(occupation) + age * yrs_married"
    data = frame("fair")
    peer = need("statsmodels.formula.api").ols(formula, data).fit()
    expected = need("statsmodels.api").stats.anova_lm(peer, typ=2)["F"][:-1]
    found = ef.lm(formula, data).anova()["fvalue"][: len(expected)]
    assert_close(sorted(found), sorted(expected), 1e-8)

    pairs = ef.lm("affairs ~ C(occupation)", data).means("occupation").pairwise().table()
    tukey = need("scipy.stats").tukey_hsd(*(y for _, y in data.affairs.groupby(data.occupation)))
    assert_close(pairs["adjusted_pvalue"], tukey.pvalue[np.triu_indices(6, 1)], 1e-6)


def test_rolling_regressions(xp):
    data = frame("macrodata")
    x, y = data[["realgdp", "realinv", "cpi"]].to_numpy(), data.realcons.to_numpy()
    found = host(ef.ols(xp(x), xp(y), window=24).coef)
    for end in range(24, len(y), 7):
        assert_close(found[end - 1], lstsq(x[end - 24 : end], y[end - 24 : end])[0], 1e-8)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_components(xp, name, dtype):
    x = table(name)[0].astype(dtype)
    variances, components = svd_pca(x)
    allowed, least = (1e-8, 1e-12) if dtype == np.float64 else (1e-3, 1e-6)
    covered = variances > least * variances[0]
    model = host(ef.pca(xp(x, dtype)))
    assert_close(model.explained_variance[covered], variances[covered], allowed)
    assert_close(model.components[:2], components[:2], 0, allowed)
    assert_close(ef.covariance(xp(x, dtype)), np.cov(x.T), allowed, allowed * least * variances[0])
    given = ef.pca_from_covariance(xp(np.cov(x.T), dtype), 2)
    assert_close(given.explained_variance, variances[:2], allowed)


@pytest.mark.parametrize("name", ["wine", "diabetes", "digits", "star98"])
def test_calibrations(xp, name):
    selection = need("sklearn.model_selection")
    x, y = table(name)
    folds = np.arange(len(y)) * 5 // len(y)
    steps = need("sklearn.decomposition").PCA(3, svd_solver="full")
    peers = {
        ef.pls: need("sklearn.cross_decomposition").PLSRegression(3, scale=False),
        ef.pcr: need("sklearn.pipeline").make_pipeline(
            steps, need("sklearn.linear_model").LinearRegression()
        ),
    }
    for method, peer in peers.items():
        fit = method(xp(x), xp(y), 3, folds=folds)
        held_out = selection.cross_val_predict(peer, x, y, cv=selection.PredefinedSplit(folds))
        errors = np.bincount(folds, (held_out - y) ** 2) / np.bincount(folds)
        assert_close(fit.predict(xp(x)), peer.fit(x, y).predict(x), 0, 1e-8 * y.std())
        assert_close(fit.cross_predict(xp(x), xp(y)), held_out, 0, 1e-8 * y.std())
        assert_close(host(fit.cv_mse)[2], errors.mean(), 1e-8)

    penalties = np.geomspace(1e-3, 1e3, 7)
    ridge = need("sklearn.linear_model").RidgeCV(penalties, gcv_mode="svd").fit(x, y)
    fit = ef.ridge_cv(xp(x), xp(y), penalties, folds="loo")
    assert_close(fit.ridge, ridge.alpha_)
    assert_close(fit.predict(xp(x)), ridge.predict(x), 0, 1e-7 * y.std())


def test_a_fold_in_which_a_column_and_the_response_are_zero(xp):
    x, y = table("fair")
    x = np.c_[x, np.arange(len(y)) % 2 * (np.arange(len(y)) < 2000)]
    folds = np.arange(len(y)) * 5 // len(y)
    peer = need("sklearn.cross_decomposition").PLSRegression(4, scale=False)
    errors = [
        np.mean(
            (peer.fit(x[folds != i], y[folds != i]).predict(x[folds == i]) - y[folds == i]) ** 2
        )
        for i in range(5)
    ]
    assert not y[folds == 4].any()
    assert_close(host(ef.pls(xp(x), xp(y), 4, folds=folds).cv_mse)[3], np.mean(errors), 1e-8)


@pytest.mark.parametrize("name", ["breast_cancer", "macrodata"])
def test_imputing_beats_the_means(rng, name):
    z = standardised(table(name)[0])[0]
    is_gap = rng.random(z.shape) < 0.05
    filled = ef.impute(np.where(is_gap, np.nan, z), 4)
    assert np.mean((filled - z)[is_gap] ** 2) < 0.5 * np.mean(z[is_gap] ** 2)
