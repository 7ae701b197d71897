import mpmath
import numpy as np
import pytest

import eigenfit as ef
from tests.examples import N, regression
from tests.libraries import assert_close, host, need

CLUSTERS = np.arange(N) * 7 % 13


@pytest.mark.parametrize(
    "kind",
    [
        "classical",
        "hc0",
        "hc1",
        "hc2",
        "hc3",
        pytest.param("cluster", marks=pytest.mark.everywhere),
    ],
)
@pytest.mark.parametrize(("intercept", "weighted"), [(True, False), (False, True)])
def test_against_statsmodels(xp, rng, kind, intercept, weighted):
    x, y = regression(rng)
    weights = rng.uniform(0.2, 3, N) if weighted else np.ones(N)
    options = {"clusters": xp(CLUSTERS)} if kind == "cluster" else {"cov_type": kind}
    fit = ef.ols(
        xp(x), xp(y), intercept=intercept, weights=xp(weights) if weighted else None, **options
    )
    model = need("statsmodels.api").WLS(y, np.c_[x, np.ones(N)] if intercept else x, weights)
    robust = {"classical": {}, "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}}}
    peer = model.fit(use_t=True, **robust.get(kind, {"cov_type": kind.upper()}))
    p = x.shape[1]
    for ours, theirs in {"stderr": "bse", "tvalue": "tvalues", "pvalue": "pvalues"}.items():
        assert xp.holds(getattr(fit, ours))
        assert_close(getattr(fit, ours), getattr(peer, theirs)[:p], 1e-9)
        if intercept:
            assert_close(getattr(fit, f"intercept_{ours}"), getattr(peer, theirs)[p], 1e-9)
    assert_close(fit.conf_int(0.9), peer.conf_int(0.1)[:p], 1e-9)
    if intercept:
        assert_close(fit.intercept_conf_int(0.9), peer.conf_int(0.1)[p], 1e-9)
    names = {"r2": "rsquared", "adjusted_r2": "rsquared_adj", "log_likelihood": "llf"}
    for name in (*names, "fvalue", "f_pvalue", "aic", "bic", "df_resid"):
        assert_close(getattr(fit, name), getattr(peer, names.get(name, name)), 1e-8)


def test_intervals_and_diagnostics(xp, rng):
    x, y = regression(rng)
    weights, design = rng.uniform(0.2, 3, N), np.c_[x, np.ones(N)]
    fit, sm = ef.ols(xp(x), xp(y), weights=xp(weights)), need("statsmodels.api")
    forecast = (
        sm.WLS(y, design, weights).fit().get_prediction(design + np.eye(5)[0], weights=weights)
    )
    new = xp(x + np.eye(4)[0])
    assert_close(
        fit.predict_interval(new, 0.8, kind="confidence"), forecast.conf_int(alpha=0.2), 1e-9
    )
    assert_close(fit.predict_interval(new, weights=xp(weights)), forecast.conf_int(obs=True), 1e-9)
    peer = sm.OLS(y * weights**0.5, design * weights[:, None] ** 0.5).fit().get_influence()
    rows = {"x": xp(x), "y": xp(y), "weights": xp(weights)}
    assert_close(fit.leverage(xp(x), weights=xp(weights)), peer.hat_matrix_diag, 1e-10)
    assert_close(fit.cooks_distance(**rows), peer.cooks_distance[0], 1e-9)
    assert_close(fit.studentized_residuals(**rows), peer.resid_studentized_external, 1e-9)
    assert_close(
        fit.studentized_residuals(**rows, external=False), peer.resid_studentized_internal, 1e-9
    )
    with pytest.raises(ValueError, match="pass weights="):
        fit.leverage(xp(x))


def test_robust_errors_across_blocks_and_offsets(rng):
    x, y = regression(rng, 100_000)
    x, labels = np.round(x * 1024) / 1024, rng.integers(30_000, size=len(x))
    model = need("statsmodels.api").OLS(y, np.c_[x, np.ones(len(x))])
    assert_close(
        ef.ols(x + 1e9, y, cov_type="hc2").stderr, model.fit(cov_type="HC2").bse[:-1], 1e-10
    )
    peer = model.fit(cov_type="cluster", cov_kwds={"groups": labels})
    assert_close(ef.ols(x + 1e9, y, clusters=labels).stderr, peer.bse[:-1], 1e-10)


def test_cluster_labels_of_any_kind(rng):
    x, y = regression(rng)
    expected, pd = ef.ols(x, y, clusters=CLUSTERS).stderr, need("pandas")
    mixed = [str(c // 2) if c % 2 else c // 2 for c in CLUSTERS.tolist()]
    for labels in (
        mixed,
        [(c // 4, c % 4) for c in CLUSTERS],
        CLUSTERS * 0.5,
        CLUSTERS.astype("datetime64[D]"),
        pd.Series(CLUSTERS.astype(str), dtype="category"),
        need("polars").Series(CLUSTERS.astype(str)),
    ):
        assert_close(ef.ols(x, y, clusters=labels).stderr, expected)


@pytest.mark.not_on("jax-xla")
def test_dropped_rows_leave_the_clusters_too(xp, rng):
    x, y = regression(rng)
    weights, labels = np.where(CLUSTERS == 3, 0.0, 1.0), CLUSTERS * 1.0
    weights[1], labels[2], y[4] = np.nan, np.nan, np.nan
    fit = ef.ols(xp(x), xp(y), weights=xp(weights), clusters=xp(labels), missing="drop")
    kept = (weights > 0) & ~np.isnan(labels + y)
    assert (int(fit.n_clusters), int(fit.n_dropped)) == (12, 3)
    assert_close(fit.pvalue, ef.ols(x[kept], y[kept], clusters=CLUSTERS[kept]).pvalue, 1e-10)
    with pytest.raises(ValueError, match='clusters has 1 missing.*missing="drop"'):
        ef.ols(xp(x), xp(y), clusters=xp(labels))


def test_too_few_clusters(rng):
    x, y = regression(rng)
    with pytest.raises(ValueError, match="at least two clusters"):
        ef.ols(x, y, clusters=np.zeros(N))
    assert np.isnan(ef.ols(x, y, clusters=np.arange(N) % 3).fvalue)


@mpmath.workdps(50)
def t_tail(t, df):
    t, df = mpmath.mpf(float(t)), mpmath.mpf(int(df))

    def density(s):
        return (1 + s * s / df) ** (-(df + 1) / 2) / (mpmath.sqrt(df) * mpmath.beta(0.5, df / 2))

    scale = density(t)
    return float(
        2 * scale * mpmath.quad(lambda s: density(s) / scale, [t, t + 1, 2 * t, mpmath.inf])
    )


def test_tails_near_the_smallest_float(xp, rng):
    x = rng.standard_normal(N)
    fit = ef.ols(xp(x), xp(x + 0.0315 * rng.standard_normal(N)))
    expected = t_tail(fit.tvalue[0], fit.df_resid)
    assert 1e-305 < expected < 1e-285
    assert_close(fit.pvalue, [expected], 1e-9)
    assert_close(fit.f_pvalue, expected, 1e-9)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_tails_at_a_hundred_million_degrees_of_freedom(xp):
    x = np.array([-1, -1, 1, 1], np.float32)
    summary = ef.moments(xp(x), xp(np.array([1, -1, 1, -1], np.float32) + x * 2.0**-12))
    for _ in range(25):
        summary += summary
    fit = summary.ols()
    assert fit.df_resid == 2**27 - 2
    assert_close(fit.pvalue, [t_tail(host(fit.tvalue)[0], fit.df_resid)], 1e-5)
    assert_close(fit.tvalue, [2**1.5], 1e-2)


def test_every_gene_on_time(xp, spellman):
    fit = ef.ols(xp(spellman.time), xp(spellman.expression))
    some = range(0, 4381, 97)
    lines = [need("scipy.stats").linregress(spellman.time, spellman.expression[:, j]) for j in some]
    assert_close(host(fit.pvalue)[0, some], [line.pvalue for line in lines], 1e-10)
