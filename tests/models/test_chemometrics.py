"""Principal component regression, outlier limits, choosing k, and gaps."""

import numpy as np
import pytest

import eigenfit as ef
from tests.examples import factors, lstsq, regression, svd_pca
from tests.libraries import assert_close, assert_digits, float_types, host, need


def test_gasoline_calibration(xp, gasoline):
    x, y = gasoline
    fit = ef.pcr(xp(x[:50]), xp(y[:50]), 4)
    assert xp.holds(fit.coef, fit.intercept)
    assert_digits(np.sqrt(np.mean((host(fit.predict(xp(x[50:]))) - y[50:]) ** 2)), "0.224142")
    assert_digits(fit.intercept, "98.950056")
    assert_close(x @ host(fit.coef) + float(fit.intercept), host(fit.predict(x)))


def test_all_components_give_least_squares(xp, rng):
    x, y = regression(rng)
    ys = np.c_[y, y**2]
    fit = ef.pcr(xp(x + 1e6), xp(ys), 4, scale=True)
    assert_close(fit.coef, lstsq(x + 1e6, ys)[0], 1e-10)
    assert_close(fit.r2, ef.ols(x + 1e6, ys).r2)


def grid_search(x, y, max_k, cv, *, scale=False, groups=None):
    steps = [
        need("sklearn.decomposition").PCA(svd_solver="full"),
        need("sklearn.linear_model").LinearRegression(),
    ]
    model = need("sklearn.pipeline").make_pipeline(
        *[need("sklearn.preprocessing").StandardScaler()] * scale, *steps
    )
    grid = {"pca__n_components": range(1, max_k + 1)}
    search = need("sklearn.model_selection").GridSearchCV(
        model, grid, cv=cv, scoring="neg_mean_squared_error"
    )
    results = search.fit(x, y, groups=groups).cv_results_
    return -results["mean_test_score"], results["std_test_score"] / np.sqrt(search.n_splits_ - 1)


@pytest.fixture(scope="module")
def meat_curve(meats):
    return grid_search(*meats, 20, 10)


def test_cross_validation_matches_a_grid_search(xp, meats, meat_curve):
    fit, (mse, stderr) = ef.pcr(*map(xp, meats), "cv", folds=10, max_k=20), meat_curve
    assert_close(fit.cv_mse, mse, 1e-8)
    assert_close(fit.cv_stderr, stderr, 1e-7)
    assert (
        fit.k == 1 + np.flatnonzero(mse <= mse.min() + stderr[mse.argmin()])[0] < 1 + mse.argmin()
    )
    assert_close(fit.coef, ef.pcr(*meats, fit.k).coef, 1e-6)


def test_group_folds_and_scaling_inside_them(gasoline, monkeypatch):
    monkeypatch.setattr("eigenfit._models.calibration.summaries.BATCH_VALUES", 50_000)
    groups = np.array(list("abcdefg"))[np.arange(60) % 7]
    splitter = need("sklearn.model_selection").LeaveOneGroupOut()
    fit = ef.pcr(*gasoline, "cv", folds=groups, max_k=6, scale=True)
    assert_close(
        fit.cv_mse, grid_search(*gasoline, 6, splitter, scale=True, groups=groups)[0], 1e-9
    )


@pytest.mark.not_on("jax-xla")
def test_sorted_rows_do_not_spoil_the_default_folds(xp, meats):
    x, y = meats
    for order in (np.arange(len(y)), np.argsort(y)):
        fit = host(ef.pcr(xp(x[order]), xp(y[order]), "cv"))
        assert fit.k >= 14
        assert np.sqrt(fit.cv_mse[fit.k - 1]) < 3


@pytest.mark.parametrize(("samples", "copies"), [(10, 3), (25, 2), (30, 4), (41, 5), (100, 7)])
def test_the_default_folds_keep_neighbouring_replicates_together(rng, samples, copies):
    x = np.repeat(rng.standard_normal((samples, 150)), copies, axis=0)
    y = np.repeat(rng.standard_normal(samples), copies)
    fit = ef.pcr(x + 0.05 * rng.standard_normal(x.shape), y, "cv")
    # y is noise, so only a replicate in the training set could predict it.
    assert fit.cv_mse.min() > 0.6 * y.var()


def test_every_k_is_searched(rng):
    x = rng.standard_normal((500, 40)) * np.linspace(3, 1, 40)
    y = x[:, 30] + 0.05 * rng.standard_normal(500)
    fit, capped = ef.pcr(x, y, "cv"), ef.pcr(x, x[:, 0] + x[:, 5], "cv", max_k=2)
    assert (len(fit.cv_mse), fit.r2 > 0.99) == (40, True)
    assert "best is the last tried, k = 2, so more" in capped.summary()
    assert "last tried" not in ef.pcr(x[:, :20], y, "cv").summary()
    x = rng.standard_normal((1500, 215)) * 0.9 ** np.arange(215)
    with pytest.warns(UserWarning, match="best of 200 components is the last.*up to 215"):
        ef.pcr(x, (x / x.std(axis=0)).sum(axis=1), "cv")


def test_pcr_refusals(rng):
    x, y = regression(rng, 12, 30)
    for options, message in [
        ({"k": "auto"}, "'cv'"),
        ({"k": "cv", "folds": 13}, "folds=13"),
        ({"k": "cv", "folds": np.zeros(12)}, "at least two groups"),
        ({"k": "cv", "max_k": 11}, "smallest training set has 10 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            ef.pcr(x, y, **options)
    y[4] = np.nan
    for k in (2, "cv"):
        with pytest.raises(ValueError, match="y has 1 missing .* row 4"):
            ef.pcr(x, y, k)


def test_t2_q_and_contributions(xp, rng):
    x, new = np.split(factors(rng, 400, 12), 2)
    model, (variances, components) = ef.pca(xp(x), 5, scale=True), svd_pca(x, 5, scale=True)
    z = (new - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    scores = z @ components.T
    t2, residuals = (scores**2 / variances).sum(axis=1), z - scores @ components
    assert_close(model.t2(xp(new)), t2, 1e-10)
    assert_close(model.q(xp(new)), (residuals**2).sum(axis=1), 1e-10)
    assert_close(model.contributions(xp(new)), residuals**2, 1e-8, 1e-14)
    assert_close(host(model.contributions(xp(new), "t2")).sum(axis=1), t2, 1e-10)
    assert not ef.pca(x).q(new).any()


def test_gasoline_limits(xp, gasoline):
    held_out = []
    for i, row in enumerate(gasoline[0][:50]):
        rest = np.delete(gasoline[0][:50], i, axis=0)
        variances, axes = svd_pca(rest, 4)
        held_out.append(np.sum((axes @ (row - rest.mean(axis=0))) ** 2 / variances))
    roots, reach = np.cbrt(held_out), need("scipy.stats").t.ppf(0.95, 49) * np.sqrt(1 + 1 / 50)
    x = xp(gasoline[0][:50])
    limits = ef.outlier_limits(x, 4)
    assert_close(limits.t2, (roots.mean() + reach * roots.std(ddof=1)) ** 3, 1e-8)
    assert np.sum(host(ef.pca(x, 4).q(x)) > float(limits.q)) <= 4


@pytest.mark.parametrize(
    ("n", "p", "level", "trials"),
    [(300, 20, 0.95, 30), (40, 20, 0.9, 60), (23, 4381, 0.95, 40), (60, 200, 0.99, 40)],
)
def test_limits_flag_the_stated_share_of_new_samples(rng, n, p, level, trials):
    flagged = []
    for _ in range(trials):
        x, new = np.split(factors(rng, n + 400, p, rank=3, noise=0.3), [n])
        model, limits = ef.pca(x, 3), ef.outlier_limits(x, 3, level)
        flagged.append([np.mean(model.t2(new) > limits.t2), np.mean(model.q(new) > limits.q)])
    t2, q = np.mean(flagged, axis=0) / (1 - level)
    assert 0.7 < t2 < 1.3
    assert 0.6 < q < 1.4


@pytest.mark.not_on("jax-xla")
def test_limits_ignore_the_units_of_a_variable_that_one_row_has(xp, rng):
    x = np.c_[factors(rng, 30, 6), np.arange(30) == 4]
    limits = [ef.outlier_limits(xp(x * [*[1] * 6, u]), 2, scale=True).q for u in (1, 1e3, 1e6)]
    assert_close(np.array([host(q) for q in limits]), host(limits[0]), 1e-9)


@pytest.mark.parametrize(("samples", "copies", "between"), [(10, 3, 1), (70, 2, 1), (5, 30, 0)])
def test_limits_with_replicates(rng, samples, copies, between):
    flagged, groups = [], np.arange(samples * copies) // copies
    for _ in range(60):
        x, new = np.split(factors(rng, len(groups) + 200, 40, rank=3, noise=0.3), [len(groups)])
        x = x[groups * copies] if between else x
        x, new = (a + 0.02 * rng.standard_normal(a.shape) for a in (x, new))
        model, limits = ef.pca(x, 3), ef.outlier_limits(x, 3, groups=groups.astype(str))
        flagged.append([np.mean(model.t2(new) > limits.t2), np.mean(model.q(new) > limits.q)])
    t2, q = np.mean(flagged, axis=0)
    assert 0.01 < t2 < 0.07
    assert 0.02 < q < 0.08


@pytest.mark.parametrize("loud", [[20], [1e9], [20, 21, 22], [300, 4]])
def test_factors_behind_loud_variables(loud):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 20))
        noise = rng.standard_normal((300, 20 + len(loud)))
        x = np.c_[x + 0.5 * noise[:, :20], noise[:, 20:] * loud]
        assert ef.choose_k(x, seed=seed) == 3 + len(loud)


@pytest.mark.parametrize("shape", [(200, 12), (13, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize("method", ["parallel", "broken_stick"])
def test_choose_k(xp, rng, shape, method):
    noise = rng.standard_normal(shape)
    scores, loadings = (np.linalg.qr(rng.standard_normal((n, 3)))[0] for n in shape)
    planted = scores @ loadings.T * np.sqrt(noise.size)
    assert ef.choose_k(xp(noise), method, scale=True) == 0
    assert ef.choose_k(xp(planted + 0.3 * noise), method) == 3


def test_parallel_analysis_rarely_finds_anything_in_noise(rng):
    units = np.geomspace(1, 100, 8)
    assert (
        sum(ef.choose_k(rng.standard_normal((50, 8)) * units, seed=s) > 0 for s in range(200)) <= 6
    )
    assert ef.choose_k(rng.standard_normal(30)) == 0


def with_gaps(rng, x, share=0.1):
    return np.where(rng.random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("shape", [(200, 12), (13, 300)], ids=["tall", "wide"])
def test_imputing_recovers_a_low_rank_matrix(xp, rng, shape):
    full = factors(rng, *shape, rank=2, noise=0)
    x = with_gaps(rng, full)
    filled = ef.impute(xp(x), 2)
    assert xp.holds(filled)
    assert_close(filled, full, 0, 1e-3)
    assert (host(filled) == x)[~np.isnan(x)].all()


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_imputing_noisy_float32_with_offsets(xp, rng):
    full = factors(rng, 200, 12, rank=2) + 100
    filled = host(ef.impute(xp(with_gaps(rng, full), np.float32), 2))
    assert filled.dtype == np.float32
    assert np.sqrt(np.mean((filled - full) ** 2) / 0.1) < 0.15


@pytest.mark.float32
@pytest.mark.parametrize(("k", "rmse"), [(4, 0.012), (8, 0.0017)])
def test_imputing_the_meat_spectra(xp, meats, k, rmse):
    full = meats[0]
    hidden = np.random.default_rng(0).random(full.shape) < 0.05
    for dtype, _ in float_types(xp)[: 1 if xp.name == "jax" else 2]:
        filled = host(ef.impute(xp(np.where(hidden, np.nan, full), dtype), k))
        assert np.sqrt(np.mean(((filled - full) / full.std(axis=0))[hidden] ** 2)) < rmse


@pytest.mark.parametrize("k", [3, 4, 7])
def test_imputing_with_more_components_than_there_are(k):
    errors = []
    for rng in map(np.random.default_rng, range(10)):
        full = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 8))
        full += 0.05 * rng.standard_normal(full.shape)
        x = with_gaps(rng, full)
        errors.append(np.sqrt(np.mean((ef.impute(x, k) - full)[np.isnan(x)] ** 2)))
    assert np.median(errors) < 0.08
    assert max(errors) < 0.25


def test_imputing_awkward_columns(rng):
    full = factors(rng, 80, 8, rank=2, noise=0.01)
    full = np.c_[full, np.full(80, 0.1), 1e17 * rng.standard_normal(80), np.zeros(80)]
    x = with_gaps(rng, full)
    x[1:, 7] = np.nan
    for unit in (1, 1e-200, 1e200):
        filled = ef.impute(x * unit, 3) / unit
        assert_close(filled[:, :7], full[:, :7], 0, 0.3)
        assert_close(filled[:, 7:9], np.tile([full[0, 7], 0.1], (80, 1)))
        assert not filled[:, 10].any()


def test_imputing_keeps_labels_and_ignores_units(rng):
    pd, pl = need("pandas"), need("polars")
    x = with_gaps(rng, factors(rng, 50, 6, rank=2))
    frame = pd.DataFrame(x, index=[f"s{i}" for i in range(50)], columns=list("abcdef"))
    filled, expected = ef.impute(frame, 2), ef.impute(x, 2)
    pd.testing.assert_frame_equal(filled, frame.fillna(filled), check_exact=True)
    assert_close(filled.to_numpy(), expected, 1e-5)
    assert_close(ef.impute(frame.T, 2, variables="rows").T.to_numpy(), expected, 1e-5)
    assert ef.impute(pl.from_pandas(frame), 2).columns == list("abcdef")
    units = np.geomspace(1e-9, 1e9, 6)
    assert_close(ef.impute(x * units, 2, scale=True) / units, ef.impute(x, 2, scale=True), 1e-5)
    assert np.isnan(x).any()


def test_imputing_refusals(rng):
    x = with_gaps(rng, factors(rng, 50, 6))
    with pytest.raises(RuntimeError, match="did not converge in 2 iterations"):
        ef.impute(x, 2, max_iterations=2)
    with pytest.raises(ValueError, match="k=6"):
        ef.impute(x, 6)
    for place, value, message in [
        (np.s_[7], np.nan, r"1 row \(7\)"),
        (np.s_[:, 3], np.nan, r"1 column \(3\)"),
        ((1, 1), np.inf, "infinite"),
    ]:
        damaged = x.copy()
        damaged[place] = value
        with pytest.raises(ValueError, match=message):
            ef.impute(damaged, 2)


@pytest.mark.filterwarnings("ignore:EM algorithm")
def test_imputing_spellman_beats_statsmodels(data_folder, rng):
    full = need("pandas").read_csv(data_folder / "spellman_with_gaps.csv", index_col=0).to_numpy()
    x = with_gaps(rng, full, 0.05)
    kept = np.isfinite(x).sum(axis=1) >= 10
    x, full = x[kept], full[kept]
    peer = need("statsmodels.multivariate.pca").PCA(x, ncomp=10, missing="fill-em")._adjusted_data
    assert np.nanmean((ef.impute(x, 10) - full) ** 2) < np.nanmean((peer - full) ** 2)


@pytest.mark.parametrize(("n", "k", "level"), [(20, 1, 0.9), (50, 3, 0.95), (300, 5, 0.99)])
def test_the_t2_limit_of_tall_factors_is_hotellings(rng, n, k, level):
    quantile = need("scipy.stats").f.ppf(level, k, n - k)
    limits = ef.outlier_limits(factors(rng, n, 8, rank=k, noise=0.01), k, level)
    assert_close(limits.t2, k * (n * n - 1) / (n * (n - k)) * quantile, 1e-10)


@pytest.mark.parametrize(("samples", "copies"), [(20, 10), (15, 5), (30, 3), (12, 8)])
@pytest.mark.parametrize("baseline", [0, 3])
def test_default_folds_keep_replicates_together(rng, samples, copies, baseline):
    """With y unrelated to x, only a leak between replicates can make the error small."""
    x, y = (np.repeat(rng.standard_normal(s), copies, axis=0) for s in ((samples, 200), samples))
    x += 0.01 * rng.standard_normal(x.shape) + baseline * rng.standard_normal((len(x), 1))
    assert ef.pcr(x, y, "cv", max_k=samples).cv_mse.min() > 0.4 * y.var()


def test_cross_validation_ignores_the_units_of_y(rng):
    x, y = regression(rng)
    plain = ef.pcr(x, y, "cv")
    for unit in (1e-140, 1e80, 1e140):
        fit = ef.pcr(x, y * unit, "cv")
        assert fit.k == plain.k > 1
        assert_close(fit.cv_mse / unit**2, plain.cv_mse, 1e-10)
        assert_close(fit.cv_stderr / unit**2, plain.cv_stderr, 1e-10)
    for unit in (1e-200, 1e200):
        with pytest.raises(ValueError, match="too large or too small"):
            ef.pcr(x, y * unit, "cv")
