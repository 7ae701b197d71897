"""PLS, ridge paths, and the cross-validation that they share with PCR."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import factors
from tests.libraries import assert_close, float_types, host, need


def nipals(x, y, k, scale=False):
    pls = need("sklearn.cross_decomposition").PLSRegression
    return pls(k, scale=scale, tol=1e-28, max_iter=5000).fit(x, y)


def refitted(fit, x, y, splits, weights=None):
    """Each split's mean squared error for each response."""
    w = np.ones(len(x)) if weights is None else weights
    residuals = ((fit(train).residuals(x[test], y[test]), w[test]) for train, test in splits)
    return np.array([np.average(r**2, axis=0, weights=w) for r, w in residuals])


def labelled(labels):
    return [(np.flatnonzero(labels != g), np.flatnonzero(labels == g)) for g in np.unique(labels)]


@pytest.mark.everywhere
@pytest.mark.float32
def test_gasoline_matches_r(xp, gasoline):
    rmse = [1.32816740133, 0.257894254377, 0.219137716228, 0.244055145677]
    for dtype, rtol in float_types(xp)[: 1 if xp.name == "jax" else 2]:
        fit = ef.pls(*(xp(a, dtype) for a in gasoline), 3, folds="loo", max_k=10)
        assert xp.holds(fit.coef, fit.vip, fit.cv_mse)
        assert_close(host(fit.cv_rmse)[[0, 2, 6, 9]], rmse, 10 * rtol)
        assert_close([host(fit.intercept), host(fit.coef)[0]], [102.359885869, 0.35387201979], rtol)


@pytest.mark.not_on("jax-xla")
def test_meats(xp, meats, data_folder):
    x, fat = meats
    responses = pd.read_csv(data_folder / "meats.csv").iloc[:, 100:].to_numpy()
    several = ef.pls(xp(x), xp(responses), 5, folds="loo")
    assert_close(host(several.cv_rmse)[-1], [2.76570136886, 3.17066022813, 1.26678408321], 1e-10)
    assert_close(host(ef.pls(xp(x + 1000), xp(fat), 20, folds="loo").cv_rmse)[-1], 2.42380912, 1e-8)
    full = ef.pls(xp(x), xp(fat), 100)
    assert_close(full.rmse, 0.888720911711, 1e-10)
    assert_close(full.coef, ef.ols(x, fat).coef, 0, 1e-8 * abs(host(full.coef)).max())


@pytest.mark.not_on("jax-xla")
@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("shape", [(90, 8, 1), (90, 8, 3), (20, 60, 2), (90, 5, 9)], ids=str)
def test_pls_matches_scikit_learn(xp, rng, shape, scale):
    n, p, m = shape
    x = factors(rng, n, p) * rng.uniform(1, 5, p)
    y = x[:, :4] @ rng.standard_normal((4, m)) + rng.standard_normal((n, m))
    fit, peer = ef.pls(xp(x), xp(y), 5, scale=scale).with_k(4), nipals(x, y, 4, scale)
    z, scores = (x - x.mean(axis=0)) / peer._x_std, peer.x_scores_
    for name in ("x_weights", "x_loadings", "x_rotations"):
        assert_close(getattr(fit, name), getattr(peer, f"{name}_"), 0, 1e-9)
    assert_close(fit.y_loadings, peer.y_loadings_ * peer._y_std[:, None], 0, 1e-9)
    assert_close(fit.predict(xp(x)), peer.predict(x), 0, 1e-9)
    assert_close(fit.rmse, np.sqrt(np.mean((peer.predict(x) - y) ** 2, axis=0)), 1e-9)
    assert_close(fit.r2, host(fit.score(xp(x), xp(y))), 1e-10)
    assert_close(fit.transform(xp(x)), scores, 0, 1e-8)
    assert_close(fit.t2(xp(x)), (scores**2 / scores.var(axis=0, ddof=1)).sum(axis=1), 1e-8)
    assert_close(fit.q(xp(x)), ((z - scores @ peer.x_loadings_.T) ** 2).sum(axis=1), 1e-7)
    explained = (scores**2).sum(axis=0) * (peer.y_loadings_**2).sum(axis=0)
    assert_close(fit.vip, np.sqrt(p * peer.x_weights_**2 @ explained / explained.sum()), 1e-8)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_pls_beyond_the_rank(rng, dtype):
    x = rng.standard_normal((50, 4)) + 100
    x = np.c_[x, x[:, 0] + x[:, 1], np.full(50, 0.1), x[:, 2]].astype(dtype)
    y = (x[:, 0] + rng.standard_normal(50)).astype(dtype)
    for data in (x, np.tile(x, 30), np.eye(50, 7, dtype=dtype)):
        fit = ef.pls(data, y, 7)
        assert fit.rank <= 4
        assert_close(fit.coef, ef.ols(data, y).coef, 0, 1e-10 if dtype is np.float64 else 1e-4)
        assert np.isfinite(fit.t2(data)).all()
    assert not ef.pls(x, np.ones(50, dtype), 2).coef.any()


def test_units_offsets_and_batches(rng):
    x, y = np.round(1024 * factors(rng, 60, 6)) / 1024, rng.standard_normal(60)
    expected = ef.pls(x, y, 3, folds=5)
    for unit, offset in [(1, 2.0**40), (2.0**600, 0), (2.0**-600, 0)]:
        fit = ef.pls((x + offset) * unit, y, 3, folds=5)
        assert_close(fit.coef * unit, expected.coef, 1e-10)
        assert_close(fit.cv_mse, expected.cv_mse, 1e-10)
    units = np.geomspace(1e-6, 1e6, 6)
    assert_close(ef.pls(x * units, y, 6).coef * units, ef.ols(x, y).coef, 1e-9)
    assert_close(ef.pls([x**2, x], [y, y], 3).coef[1], expected.coef)


def test_ridge_matches_exact_arithmetic(xp, meats):
    fit = ef.ridge_cv(*map(xp, meats), [1e-9, 1e-5, 1], folds="loo")
    assert xp.holds(fit.coef, fit.ridge, fit.cv_mse)
    assert_close(fit.cv_mse, [7.34294338237, 5.27428140097, 16.0454833323], 1e-9)
    assert float(fit.ridge) == 1e-5
    assert_close(fit.predict(xp(meats[0])), ef.ols(*meats, ridge=1e-5).predict(meats[0]), 1e-9)


def test_the_default_penalties_follow_the_spectrum(meats):
    x, y = meats
    fit, scaled = ef.ridge_cv(x, y, folds="loo"), ef.ridge_cv(x * 1e6, y, folds="loo")
    assert fit.cv_mse.min() < 5.275
    assert fit.penalties[0] < fit.ridge < fit.penalties[-1]
    assert_close(scaled.penalties, fit.penalties * 1e12, 1e-6)
    assert_close(scaled.cv_mse, fit.cv_mse, 1e-6)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(40, 3), (14, 9), (12, 40), (41, 4)], ids=str)
def test_ridge_against_refitting(xp, rng, shape, intercept):
    n, p = shape
    x, weights = rng.standard_normal(shape) * np.geomspace(1e-3, 1e3, p) + 1, rng.uniform(0.2, 2, n)
    if n == 41:
        x[:, 2] = np.arange(n) == 5
    y, weights[3] = rng.standard_normal((n, 2)) + x[:, :1], 0
    penalties = [1e-7 if n == 41 else 1e-13, 1e-3, 50]
    used, options = np.flatnonzero(weights), {"intercept": intercept}

    def by_hand(splits):
        def fit(ridge):
            return lambda t: ef.ols(x[t], y[t], weights=weights[t], ridge=ridge, **options)

        errors = [refitted(fit(ridge), x, y, splits, weights) for ridge in penalties]
        return np.average(errors, axis=1, weights=[weights[test].sum() for _, test in splits])

    for folds, labels in [("loo", used), (np.arange(n) % 4, used % 4)]:
        splits = [(used[train], used[test]) for train, test in labelled(labels)]
        given = {"weights": xp(weights), "folds": folds, "per_response": True}
        fit, expected = ef.ridge_cv(xp(x), xp(y), penalties, **given, **options), by_hand(splits)
        assert_close(fit.cv_mse, expected, 1e-8)
        for j, best in enumerate(expected.argmin(axis=0)):
            alone = ef.ols(x, y[:, j], weights=weights, ridge=float(host(fit.ridge)[j]), **options)
            assert_close(host(fit.cv_mse)[:, j].min(), expected[best, j], 1e-8)
            assert_close(host(fit.predict(xp(x)))[:, j], alone.predict(x), 0, 1e-9)
            if alone.has_constant == intercept:
                assert_close(host(fit.r2)[j], alone.r2, 1e-8)


def methods(k=3, scale=False):
    """Each as a cross-validation and as the fit of its last candidate."""
    for method in (ef.pcr, ef.pls):
        yield (
            lambda x, y, folds, m=method: m(x, y, "cv", folds=folds, max_k=k, scale=scale),
            lambda x, y, m=method: m(x, y, k, scale=scale),
        )
    yield (
        lambda x, y, folds: ef.ridge_cv(x, y, [9, 1e-12], folds=folds),
        lambda x, y: ef.ols(x, y, ridge=1e-12),
    )


@pytest.mark.parametrize(
    "splitter",
    [
        "KFold(4, shuffle=True, random_state=0)",
        "RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)",
        "TimeSeriesSplit(3)",
        "ShuffleSplit(3, test_size=9, train_size=30, random_state=0)",
        "LeaveOneOut()",
    ],
)
@pytest.mark.parametrize("p", [5, 200])
def test_splitters(rng, splitter, p):
    x, y = factors(rng, 48, p), rng.standard_normal((48, 2))
    splitter = eval(splitter, vars(need("sklearn.model_selection")))
    for validate, fit in methods(scale=p == 5):
        errors = refitted(lambda t, fit=fit: fit(x[t], y[t]), x, y, splitter.split(x))
        for folds in (splitter, splitter.split(x)):
            found = validate(x, y, folds)
            assert_close(found.cv_rmse[-1] ** 2, errors.mean(axis=0), 1e-8)
            assert_close(found.cv_stderr[-1], need("scipy.stats").sem(errors.mean(axis=1)), 1e-7)


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize(("least", "noise"), [(0.1, 1), (1e-4, 1), (1e-7, 1), (0.1, 1e-7)])
def test_tall_data_of_any_condition(xp, rng, least, noise):
    x = exact.with_spectrum(rng, 600, np.geomspace(1, least, 4)) + 5
    y, labels = x @ [1, 2, 3, 4] + noise * rng.standard_normal(600), rng.integers(5, size=600)
    for validate, fit in methods(k=4):
        errors = refitted(lambda t, fit=fit: fit(x[t], y[t]), x, y, labelled(labels))
        assert_close(host(validate(xp(x), xp(y), labels).cv_mse)[-1], errors.mean(), 1e-7)
    for method in (ef.pcr, ef.pls):
        coef = method(xp(x), xp(y), 4, folds=labels).coef
        assert_close(coef, ef.ols(x, y).coef, max(1e-10, 1e-14 / least))


@pytest.mark.parametrize("least", [0.1, 1e-7])
def test_stored_data_is_read_at_most_twice_and_once_for_replicates(rng, monkeypatch, least):
    x = exact.with_spectrum(rng, 3000, np.geomspace(1, least, 6))
    y, reads = x[:, 0] + 0.01 * rng.standard_normal(3000), []
    monkeypatch.setattr("eigenfit._models.calibration.validate.SMALL_DATA", 0)
    monkeypatch.setattr(
        "eigenfit._engine.sources.streamed.StreamedSource._slab_rows", lambda *_: 700
    )

    def read(rows):
        reads.append(len(rows))
        return rows

    class Stored:
        shape, dtype, chunks = x.shape, x.dtype, None

        def __getitem__(self, key):
            return read(x[key])

    lazy = need("dask.array").from_array(x, (450, -1)).map_blocks(read, meta=x[:0])
    validations = [(validate, folds) for validate, _ in methods(6) for folds in (None, 3, 150)]
    for validate, folds in [*validations, (validations[-1][0], "loo")]:
        expected = validate(x, y, folds)
        for source in (Stored(), lazy, need("scipy.sparse").csr_array(x)):
            reads.clear()
            assert_close(validate(source, y, folds).cv_mse, expected.cv_mse, 1e-7)
            assert sum(reads) <= (2 + (folds is None)) * len(x)


def test_the_units_of_the_responses_decide_nothing(rng):
    x = rng.standard_normal((200, 12)) * np.linspace(3, 1, 12)
    y = x[:, [0, 9]] + [1, 0.1] * rng.standard_normal((200, 2))
    for units in ([1e6, 1], [1, 1e6]):
        assert ef.pcr(x, y * units, "cv").k == ef.pcr(x, y, "cv").k > 9
        assert ef.pls(x, y * units, "cv", scale=True).k == ef.pls(x, y, "cv", scale=True).k
        assert ef.ridge_cv(x, y * units).ridge == ef.ridge_cv(x, y).ridge


@pytest.mark.parametrize("shape", [(200, 12), (2000, 12), (40, 90)])
def test_a_loud_response_does_not_crowd_out_the_rest_in_pls(rng, shape, tmp_path):
    x = rng.standard_normal((shape[0], 12)) * np.linspace(3, 1, 12)
    y = x[:, [0, 9]] + [1, 0.1] * rng.standard_normal((len(x), 2))
    x, labels = x @ np.linalg.qr(rng.standard_normal((shape[1], 12)))[0].T, np.arange(len(x)) % 5
    plain = ef.pls(x, y, "cv", folds=labels, max_k=11)
    for units in ([1e6, 1], [1, 1e6], [1e-3, 7]):
        given = y * units
        fit = ef.pls(x, given, "cv", folds=labels, max_k=11)
        assert fit.k == plain.k
        assert_close(fit.cv_criterion, plain.cv_criterion, 1e-7)
        assert fit.is_y_scaled == ("crowd out" in fit.summary())
        assert fit.r2[1] > 0.95

        def by_peer(rows, new, given=given, fit=fit):
            unit = given[rows].std(0) if fit.is_y_scaled else 1
            return nipals(x[rows], given[rows] / unit, fit.k, False).predict(new) * unit

        assert_close(fit.predict(x) / units, by_peer(slice(None), x) / units, 1e-6, 1e-7)
        errors = [given[labels == i] - by_peer(labels != i, x[labels == i]) for i in range(5)]
        assert_close(fit.cv_rmse[fit.k - 1], np.sqrt(np.mean(np.vstack(errors) ** 2, 0)), 1e-6)
    loud = ef.pls(x, y * [1e6, 1], "cv", folds=labels, max_k=11)
    ef.save(tmp_path / "fit", loud)
    limits = ef.load(tmp_path / "fit").with_limits(x, y * [1e6, 1]).limits
    assert loud.is_y_scaled
    assert_close(limits.q, loud.with_limits(x, y * [3, 1e-4]).limits.q, 1e-6)


@pytest.mark.parametrize("method", [ef.pcr, ef.pls])
def test_an_unpredictable_response_does_not_spoil_the_rest(meats, data_folder, rng, method):
    x, y = meats[0], pd.read_csv(data_folder / "meats.csv").iloc[:, 100:].to_numpy()
    validate = partial(method, x, k="cv", max_k=25)
    alone, rare = validate(y), np.arange(len(y)) == 17
    for extra in (rng.standard_normal(len(y)), rng.standard_normal((len(y), 6)), rare, 1e4 * rare):
        fit = validate(np.c_[y, extra])
        assert np.all(fit.cv_rmse[fit.k - 1, :3] < 1.25 * alone.cv_rmse[alone.k - 1])
    whole = (y / y.sum(1, keepdims=True)).sum(1)
    assert np.ptp(whole) > 0
    assert {validate(np.c_[y, whole * unit]).k for unit in (0.01, 1, 1e6)} == {alone.k}


@pytest.mark.parametrize("order", [np.sort, np.asarray])
@pytest.mark.parametrize(("count", "size", "noise"), [(20, 6, 1), (10, 3, 1), (5, 30, 0.2)])
def test_every_class_is_in_every_training_set(rng, order, count, size, noise):
    classes = order(np.arange(count * size) % count)
    x = rng.standard_normal((count, 100))[classes]
    x += noise * rng.standard_normal(x.shape)
    fit = ef.pls(x, np.eye(count)[classes], "cv")
    assert np.mean(fit.predict(x).argmax(1) == classes) > 0.95


def test_replicates_of_a_class_stay_together(rng):
    x = np.repeat(rng.standard_normal((34, 200)), 4, axis=0)
    y = np.repeat(np.arange(34) < 15, 4).astype(float)
    # The class is unrelated to x, so only a replicate in the training set could predict it.
    assert ef.pls(x + 0.05 * rng.standard_normal(x.shape), y, "cv").cv_mse.min() > 0.6 * y.var()


def test_classes_in_order_are_not_replicates():
    x, classes = need("sklearn.datasets").load_wine(return_X_y=True)
    dealt, each = (ef.pls(x, np.eye(3)[classes], "cv", folds=f).cv_rmse[5] for f in (None, "loo"))
    assert_close(dealt, each, 0.1)


@pytest.mark.parametrize("max_k", [5, 20])
def test_pls_keeps_responses_of_like_units_as_they_are(meats, data_folder, max_k):
    x, y = meats[0], pd.read_csv(data_folder / "meats.csv").iloc[:, 100:].to_numpy()
    fit = ef.pls(x, y, "cv", folds="loo", max_k=max_k)
    assert_close(fit.cv_rmse[4], [2.76570136886, 3.17066022813, 1.26678408321], 1e-9)
    assert_close(fit.predict(x), ef.pls(x, y, fit.k).predict(x), 1e-9)


@pytest.mark.backends("numpy", "torch", "cupy")
@pytest.mark.parametrize("kind", ["pcr", "pls", "ridge_cv"])
def test_one_file_predicts_and_flags(xp, gasoline, tmp_path, kind):
    x, y = pd.DataFrame(gasoline[0]), pd.Series(gasoline[1], name="octane")
    fit = getattr(ef, kind)(x[:50], y[:50], *["cv"] * (kind != "ridge_cv"), backend=xp.name)
    with pytest.raises(ValueError, match="with_limits"):
        fit.outliers(x)
    with pytest.raises(ValueError, match="training rows"):
        fit.with_limits(x, y)
    ef.save(tmp_path / "fit", fit.with_limits(x[:50], y[:50]))
    loaded, rmse = (
        ef.load(tmp_path / "fit"),
        np.sqrt(np.mean(host(fit.residuals(x[:50], y[:50])) ** 2)),
    )
    assert_close(loaded.predict(x), host(fit.predict(x)))
    assert loaded.outliers(x[50:]).all()
    assert loaded.outliers(x[:50]).sum() <= 5
    row = next(line for line in loaded.summary().splitlines() if line.startswith("octane")).split()
    assert_close(np.array(row[1:3], float), [host(fit.r2), rmse], 1e-5)
    assert float(row[3]) > rmse
    for plot, data in [
        ("cv_curve", ()),
        ("coefficients", ()),
        ("predicted", (x, y)),
        ("outliers", (x,)),
    ]:
        assert getattr(ef.plot, plot)(loaded, *data).has_data()
    need("matplotlib.pyplot").close("all")


def test_pls_limits_flag_the_stated_share(rng):
    flagged = []
    for _ in range(30):
        x, new = np.split(factors(rng, 500, 20, rank=3, noise=0.3), [100])
        y = x[:, :3].sum(axis=1) + rng.standard_normal(100)
        fit = ef.pls(x, y, 3).with_limits(x, y)
        flagged.append([np.mean(fit.t2(new) > fit.limits.t2), np.mean(fit.q(new) > fit.limits.q)])
    assert_close(np.mean(flagged, axis=0), 0.05, 0.35)


def test_refusals(rng):
    x, y = rng.standard_normal((20, 3)), rng.standard_normal(20)
    for call, message in [
        (lambda: ef.pls(x, y, 4), "k=4 is impossible"),
        (lambda: ef.pls(x, y, 2, folds=5, max_k=1), "max_k=1"),
        (lambda: ef.pls(x, y, "cv", folds="all"), "'loo'"),
        (lambda: ef.pls(x, y, 2).with_k(3), "found 2"),
        (lambda: ef.pls(x, y, "cv", folds=[([0, 1, 2], [2, 3])]), "no row twice"),
        (lambda: ef.ridge_cv(x, y, [0, 1]), "above zero"),
        (lambda: ef.ridge_cv([x, x], [y, y]), "one matrix"),
        (lambda: ef.ridge_cv(x, y, weights=-y), "negative"),
        (lambda: ef.ridge_cv(np.where(x > 1, np.nan, x), y), "missing"),
        (lambda: ef.ridge_cv(x, y, weights=np.arange(20) < 10, folds=2), "training set has 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_rmse_pools_the_rows_of_unequal_folds(rng):
    x, y = rng.standard_normal((40, 5)), rng.standard_normal(40)
    labels, residuals = np.repeat([0, 1, 2], [25, 1, 14]), np.empty(40)
    for held in labels == np.arange(3)[:, None]:
        residuals[held] = ef.pls(x[~held], y[~held], 2).residuals(x[held], y[held])
    fit = ef.pls(x, y, 2, folds=labels)
    assert_close(fit.cv_rmse[1], np.sqrt(np.mean(residuals**2)), 1e-10)
    assert_close(fit.cv_mse[1], np.mean(np.bincount(labels, residuals**2) / [25, 1, 14]), 1e-10)


@pytest.mark.parametrize("method", [ef.pcr, ef.pls])
def test_contributions_add_up_to_t2(rng, method):
    x = rng.standard_normal((40, 5)) * np.arange(1, 6)
    fit = method(x, rng.standard_normal(40), 3, scale=True)
    assert_close(fit.contributions(x, "t2").sum(axis=1), fit.t2(x), 1e-10)


@pytest.mark.parametrize("method", [ef.pcr, ef.pls])
def test_contributions_at_full_rank_are_the_whitened_variables(rng, method):
    x, y = rng.standard_normal((50, 4)) @ rng.standard_normal((4, 4)), rng.standard_normal(50)
    values, vectors = np.linalg.eigh(np.cov(x.T))
    whitened = (x - x.mean(axis=0)) @ (vectors / np.sqrt(values)) @ vectors.T
    assert_close(method(x, y, 4).contributions(x, "t2"), whitened**2, 1e-8, 1e-11)


@pytest.mark.parametrize("shape", [(60, 4), (12, 30)])
def test_penalties_taken_a_few_at_a_time(rng, shape, monkeypatch):
    x, y = rng.standard_normal(shape), rng.standard_normal((shape[0], 2))
    whole = ef.ridge_cv(x, y)
    monkeypatch.setattr("eigenfit._models.calibration.paths.BATCH_VALUES", 200)
    parts = ef.ridge_cv(x, y)
    for name in ("cv_rmse", "cv_mse", "cv_stderr"):
        assert_close(getattr(parts, name), getattr(whole, name), 1e-10)
