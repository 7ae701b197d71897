"""A model for each gene, moderated tests, and PCA with covariates."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import eigenfit as ef
from tests.examples import factors, svd_pca
from tests.libraries import assert_close, float_types, host, need


def gapped(rng, n=14, m=40):
    x = rng.standard_normal((n, 2))
    y = x[:, :1] + rng.standard_normal((n, m)) * rng.gamma(2, size=m)
    y[:, 20:][rng.random((n, m - 20)) < 0.15] = np.nan
    y[:, 0], y[1:, 1], y[3:, 2] = np.nan, np.nan, np.nan
    return x, y


@pytest.mark.everywhere
@pytest.mark.float32
def test_each_response_has_its_own_rows(xp, rng):
    x, y = gapped(rng)
    for dtype, rtol in float_types(xp)[: 1 if xp.name == "jax" else 2]:
        x, y = x.astype(dtype), y.astype(dtype)
        fit = ef.ols(xp(x), xp(y), missing="per_response")
        assert xp.holds(fit.coef, fit.df_resid)
        assert host(fit.ok).tolist() == [False, False] + [True] * 38
        assert host(fit.n_samples).tolist() == np.isfinite(y).sum(axis=0).tolist()
        assert np.isnan(host(fit.coef)[:, :2]).all()
        residuals = host(fit.residuals(xp(x), xp(y)))
        for j in range(2, 40):
            alone = ef.ols(x.astype(float), y[:, j].astype(float), missing="drop")
            assert_close(host(fit.coef)[:, j], alone.coef, rtol, rtol)
            assert_close(host(fit.stderr)[:, j], alone.stderr, rtol)
            assert_close(residuals[:, j], alone.residuals(x, y[:, j]), 0, 10 * rtol)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"cov_type": "hc3"},
        {"cov_type": "hac"},
        {"clusters": np.arange(30) % 8},
        {"ridge": 1.0},
    ],
    ids=lambda options: str(list(options)),
)
def test_options_and_contrasts(xp, rng, options):
    (x, y), weights = gapped(rng, 30), rng.uniform(0.5, 2, 30)
    x[5, 0], weights[6] = np.nan, 0
    fit = ef.ols(xp(x), xp(y[:, 3:]), weights=xp(weights), missing="per_response", **options)
    for j in (0, 20, 36):
        alone = ef.ols(x, y[:, 3 + j], weights=weights, missing="drop", **options)
        names = ["coef", "intercept", "r2", "n_dropped", "df_resid"]
        for name in names + ["pvalue", "fvalue", "aic"] * ("ridge" not in options):
            assert_close(host(getattr(fit, name))[..., j], getattr(alone, name), 1e-8)
        if "ridge" not in options:
            test, expected = host(fit.test("x0 = x1")), alone.test("x0 = x1")
            assert_close(
                [test.stderr[0, j], test.pvalue[j]], [*expected.stderr, expected.pvalue], 1e-8
            )
            limits = host(fit.predict_interval(xp(x[:2]), kind="confidence"))[:, j]
            assert_close(limits, alone.predict_interval(x[:2], kind="confidence"), 1e-8)
            assert_close(host(fit.conf_int())[:, j], alone.conf_int(), 1e-8)


def test_a_gene_that_lacks_a_group(rng):
    data = pd.DataFrame(rng.standard_normal((12, 2)), columns=["a", "b"]).assign(g=list("pqr") * 4)
    data.loc[data.g == "r", "b"] = np.nan
    with pytest.raises(ValueError, match="per_response"):
        ef.lm("a + b ~ g", data)
    with pytest.warns(ef.RankWarning, match="in response 'b'"):
        fit = ef.lm("a + b ~ g", data, missing="per_response")
    assert np.isnan(fit.stderr).tolist() == [[False, False], [False, True]]
    assert_close(fit.stderr[0, 1], ef.lm("b ~ g", data, missing="drop").stderr[0])
    assert fit.anova().loc["b", "df"].tolist() == [1, 6]
    assert fit.predict(data).shape == (12, 2)


def test_the_error_for_gaps_recommends_it(rng):
    x, y = gapped(rng)
    with pytest.raises(ValueError, match="per_response") as error:
        ef.ols(x, y)
    assert "drop" not in str(error.value)
    with pytest.raises(ValueError, match='missing="drop"'):
        ef.ols(x, y[:, 2])
    y[2, 1] = np.inf
    with pytest.raises(ValueError, match="y has 1 infinite value in column 1"):
        ef.ols(x, y, missing="per_response")


def test_spellman_matches_limma(xp, spellman):
    fit = ef.ols(xp(spellman.time), xp(spellman.expression)).moderated()
    gene, rates = list(spellman.genes).index("YNL007C"), host(fit.adjusted_pvalue)[0]
    assert xp.holds(fit.prior_df, fit.adjusted_pvalue)
    assert_close(
        [host(fit.prior_df), host(fit.prior_variance)], [5.34824685178, 0.105945429147], 1e-10
    )
    assert_close([host(fit.tvalue)[0, gene], rates[gene]], [15.1341378245, 7.1658080582e-11], 1e-9)
    assert np.sum(rates < 0.05) == 471
    assert_close(fit.fvalue, host(fit.tvalue)[0] ** 2, 1e-7, 1e-12)
    assert_close(fit.test([1]).adjusted_pvalue, rates, 1e-9)


def test_spellman_with_gaps(data_folder, tmp_path):
    genes = pd.read_csv(data_folder / "spellman_with_gaps.csv", index_col=0).filter(like="cdc15_").T
    time = pd.Series([float(name[6:]) for name in genes.index], genes.index, name="time")
    plain = ef.ols(time, genes, missing="per_response")
    assert (np.sum(plain.n_samples == 0), np.sum(plain.df_resid == 0)) == (183, 305)
    ef.save(tmp_path / "fit", plain.moderated())
    fit = ef.load(tmp_path / "fit")
    assert_close([fit.prior_df, fit.prior_variance], [4.80404617496, 0.123396985388], 1e-10)
    table = fit.table(term="time")
    tested = table.dropna()
    assert len(table) == 6178
    assert len(tested) == np.sum(plain.n_samples > 1)
    assert tested["pvalue"].is_monotonic_increasing
    assert_close(tested["adjusted_pvalue"], scipy.stats.false_discovery_control(tested["pvalue"]))
    assert_close(table.loc[genes.columns, "adjusted_pvalue"], fit.adjusted_pvalue[0])
    assert "Moderated towards" in fit.summary()


def test_moderated_contrasts_by_the_formulas(rng):
    x, y = gapped(rng, m=300)
    plain = ef.ols(x, y, missing="per_response")
    fit, df = plain.moderated(), plain.df_resid[3:]
    variance = (fit.prior_df * fit.prior_variance + df * plain.sigma[3:] ** 2) / (fit.prior_df + df)
    f = plain.test("x0, x1").fvalue[3:] * plain.sigma[3:] ** 2 / variance
    assert_close(fit.sigma[3:] ** 2, variance)
    for values in (fit.fvalue, fit.test("x0, x1").fvalue):
        assert_close(values[3:], f, 1e-9)
    assert_close(fit.f_pvalue[3:], scipy.stats.f.sf(f, 2, df + fit.prior_df), 1e-8)
    assert_close(fit.sigma[2] ** 2, fit.prior_variance)
    assert_close(fit.aic, plain.aic)
    assert_close(fit.moderated().tvalue, fit.tvalue)


def test_moderation_at_its_limits(rng):
    x, noise = rng.standard_normal((2, 10))
    same = ef.ols(x, noise[:, None] + np.outer(x, np.arange(5))).moderated()
    assert same.prior_df == np.inf
    assert np.isfinite(same.conf_int()).all()
    y = rng.standard_normal((10, 200)) * rng.gamma(2, size=200)
    with_constants = ef.ols(x, np.c_[y, np.full((10, 50), 0.1)]).moderated()
    assert_close(with_constants.prior_df, ef.ols(x, y).moderated().prior_df)
    batch = ef.ols(np.stack([x, x])[..., None], [2 * y, y]).moderated()
    assert_close(batch.prior_variance[1], with_constants.prior_variance)
    for fit, message in [
        (ef.ols(x, noise), "many responses"),
        (ef.ols(x, y, cov_type="hc1"), "classical"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.moderated()


def residualised(x, z, weights=None):
    design = np.c_[np.ones(len(x)), z - z.mean(axis=0)]
    roots = np.sqrt(np.ones(len(x)) if weights is None else weights)[:, None]
    return x - design @ np.linalg.lstsq(design * roots, x * roots)[0]


@pytest.mark.float32
@pytest.mark.parametrize("shape", [(80, 9), (20, 70)], ids=["tall", "wide"])
def test_covariates(xp, rng, shape):
    z = rng.standard_normal((shape[0], 2)) + 50
    x = factors(rng, *shape) + z @ rng.standard_normal((2, shape[1]))
    for dtype, rtol in float_types(xp)[: 1 if xp.name == "jax" else 2]:
        x, z = x.astype(dtype), z.astype(dtype)
        rest = residualised(x.astype(float), z.astype(float))
        variances, components = svd_pca(rest, 3, scale=True)
        model = ef.pca(xp(x), 3, covariates=xp(z), scale=True)
        scores, standard = model.transform(xp(x), covariates=xp(z)), rest / rest.std(axis=0, ddof=1)
        assert host(scores).dtype == dtype
        assert_close(model.explained_variance, variances, 10 * rtol)
        assert_close(scores, standard @ components.T, 0, 100 * rtol)
        left = standard - standard @ components.T @ components
        assert_close(model.q(xp(x), covariates=xp(z)), (left**2).sum(axis=1), 100 * rtol)
        restored = model.inverse_transform(scores, covariates=xp(z))
        assert_close(restored, x - left * rest.std(axis=0, ddof=1), 0, 100 * rtol)


@pytest.mark.parametrize("solver", ["eigh", "krylov"])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("shape", [(600, 150), (150, 600)], ids=["tall", "wide"])
def test_covariates_of_every_source(rng, tmp_path, shape, scale, solver):
    n, batch = shape[0], np.arange(shape[0]) % 3
    z, weights = np.c_[np.eye(3)[batch], rng.gamma(9, size=n) * 1e4], rng.uniform(0.5, 2, n)
    x = rng.poisson(0.03, shape) * (1.0 + np.arange(shape[1]) % 7)
    x[:, 0], x[:, 1], x[:, 2] = 0.3 * (batch == 1), 1e6 * (batch == 2) + x[:, 1], 1e9 + x[:, 2]
    weights[5] = 0
    rest = residualised(x - x[0] - 1e6 * np.outer(batch == 2, np.arange(shape[1]) == 1), z, weights)
    rest[:, 0] = 0
    expected = ef.pca(rest, 5, scale=scale, weights=weights)
    np.save(tmp_path / "x.npy", x)
    sparse, da = scipy.sparse.csr_array(x), need("dask.array")
    stored, lazy = np.load(tmp_path / "x.npy", mmap_mode="r"), da.from_array(sparse, 110)
    for source in (x, sparse, stored, *[lazy] * (solver == "eigh")):
        model = ef.pca(source, 5, covariates=z, scale=scale, weights=weights, solver=solver)
        assert_close(model.explained_variance, expected.explained_variance, 1e-8)
        assert_close(
            np.asarray(model.transform(source, covariates=z)), expected.transform(rest), 0, 1e-6
        )
    ef.save(tmp_path / "model", model)
    assert_close(
        ef.load(tmp_path / "model").t2(sparse, covariates=z), expected.t2(rest), 1e-5, 1e-6
    )


def test_sparse_data_stays_sparse(rng):
    x = scipy.sparse.random_array((20_000, 3000), density=0.002, format="csr", rng=rng)
    x = x @ scipy.sparse.diags_array(1 / np.arange(1.0, 3001))
    tracemalloc.start()
    model = ef.pca(x, 3, covariates=(z := rng.standard_normal((20_000, 2))))
    model.transform(x, covariates=z)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 8 * 20_000 * 3000


def test_covariates_by_name_and_refusals(rng):
    x, z = factors(rng, 30, 5), pd.DataFrame(rng.standard_normal((30, 2)), columns=["a", "b"])
    model = ef.pca(x, 2, covariates=z)
    assert_close(model.transform(x, covariates=z[["b", "a"]]), model.transform(x, covariates=z))
    dropped = ef.pca(x, 2, covariates=z.mask(z.a > 1), missing="drop")
    assert_close(
        dropped.components, ef.pca(x[z.a <= 1], 2, covariates=z[z.a <= 1]).components, 1e-9
    )
    for call, message in [
        (lambda: model.transform(x), "Pass covariates="),
        (lambda: model.transform(x, covariates=z[1:]), "each of the 30 rows"),
        (lambda: ef.pca(x).transform(x, covariates=z), "without covariates"),
        (lambda: ef.pca(x, covariates=z[1:]), "covariates has 29"),
        (lambda: ef.pca(x, covariates=z.mask(z.a > 1)), "covariates has .* missing"),
        (lambda: ef.pca(x, covariates=z, center=False), "also centres"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("weighted", [False, True])
def test_diagnostics_of_each_response(xp, rng, weighted):
    x, y = rng.standard_normal((15, 2)), rng.standard_normal((15, 3))
    y[[0, 3, 4], [0, 2, 2]] = np.nan
    w = rng.uniform(0.5, 2, 15) if weighted else None
    fit = ef.ols(xp(x), xp(y), weights=xp(w), missing="per_response")
    for j, rows in enumerate(~np.isnan(y.T)):
        given, weights = (x[rows], y[rows, j]), {"weights": w[rows]} if weighted else {}
        own = ef.ols(*given, **weights)
        assert_close(host(fit.score(x, y, weights=w))[j], own.r2, 1e-10)
        for name in ("leverage", "cooks_distance", "studentized_residuals"):
            found = host(getattr(fit, name)(x, y, weights=w))[:, j]
            expected = getattr(own, name)(*given[: 1 + (name != "leverage")], **weights)
            assert_close(found[rows], expected, 1e-9)
            assert np.isnan(found[~rows]).all()


def test_a_formula_supplies_the_responses(rng):
    data = pd.DataFrame(rng.standard_normal((12, 3)), columns=["a", "b", "x"])
    data.loc[2, "b"] = np.nan
    fit = ef.lm("a + b ~ x", data, missing="per_response")
    own = ef.lm("b ~ x", data, missing="drop")
    assert_close(fit.residuals(data)[:, 1], own.residuals(data), 1e-10)
    assert_close(
        np.delete(fit.cooks_distance(data)[:, 1], 2), own.cooks_distance(data.dropna()), 1e-9
    )


def test_what_p_values_are_adjusted_across(rng):
    data = pd.DataFrame(rng.standard_normal((60, 3)), columns=[*"xyz"]).assign(g=np.arange(60) % 6)
    control = scipy.stats.false_discovery_control
    alone = ef.lm("y ~ x + z", data)
    for name, owner in (("pvalue", alone), ("f_pvalue", alone), ("pvalue", alone.test("x"))):
        with pytest.raises(ValueError, match="nothing to adjust for"):
            getattr(owner, f"adjusted_{name}")
    assert "adjusted_pvalue" not in alone.table(term="x")
    groups = ef.lm("y ~ x + z", data, by="g")
    assert_close(groups.adjusted_pvalue, control(groups.pvalue, axis=0))
    assert_close(groups.adjusted_f_pvalue, control(groups.f_pvalue))
    assert_close(groups.test("z").adjusted_pvalue, groups.adjusted_pvalue[:, 1], 1e-9)
    both = ef.lm("y + z ~ x", data, by="g")
    assert_close(both.adjusted_pvalue, control(both.pvalue, axis=-1))
    for fit in (groups, both):
        rates = fit.table(term="x").sort_index()["adjusted_pvalue"]
        assert_close(rates, fit.adjusted_pvalue[:, 0].ravel())
