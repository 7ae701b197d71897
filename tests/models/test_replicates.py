"""Replicates in the default folds and the limits, training outliers, and what summaries say."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._data import open_problem
from eigenfit._models.replicates import find_replicates
from tests.examples import factors
from tests.libraries import assert_close, host, need

METHODS = {
    "pcr": lambda x, y, **options: ef.pcr(x, y, "cv", **options),
    "pls": lambda x, y, **options: ef.pls(x, y, "cv", **options),
    "ridge": ef.ridge_cv,
}


def replicates(rng, samples=25, copies=4, p=300, noise=0.05):
    """x, a y that is unrelated to it, and each row's sample."""
    x, y = rng.standard_normal((samples, p)), rng.standard_normal(samples)
    labels = np.repeat(np.arange(samples), copies)
    return x[labels] + noise * rng.standard_normal((len(labels), p)), y[labels], labels


def shuffled(rng, *arrays):
    order = rng.permutation(len(arrays[0]))
    return [array[order] for array in arrays]


def finds(labels, x, y=None):
    source = open_problem(x, y).source
    with source.backend.scope():
        codes = find_replicates(source)
    return np.array_equal(codes, pd.factorize(labels)[0])


def rates(fit, limits, new):
    return np.mean(fit.t2(new) > limits.t2), np.mean(fit.q(new) > limits.q)


def test_replicates_do_not_leak_into_ridge(xp, rng):
    x, y, labels = replicates(rng, samples=36, p=120)
    fit = ef.ridge_cv(xp(x), xp(y), [1, 1000])
    residuals = np.empty((2, len(y)))
    for (i, ridge), own in itertools.product(
        enumerate([1, 1000]), np.eye(36, dtype=bool)[:, labels]
    ):
        residuals[i, own] = ef.ols(x[~own], y[~own], ridge=ridge).residuals(x[own], y[own])
    assert_close(fit.cv_rmse, np.sqrt(np.mean(residuals**2, axis=1)), 1e-9)
    assert "replicates together (144 near copies in x, in 36 sets)" in fit.summary()


def test_only_the_default_of_ridge_cv_looks_for_replicates(rng):
    x, y, _ = replicates(rng)
    assert_close(ef.ridge_cv(x, y).cv_rmse.min(), 0.805013, 1e-5)
    assert ef.ridge_cv(x, y, folds="loo").cv_rmse.min() < 0.02
    ours, theirs = (
        need(m).RidgeCV().fit(x, y) for m in ("eigenfit.sklearn", "sklearn.linear_model")
    )
    assert_close([ours.alpha_, ours.best_score_], [theirs.alpha_, theirs.best_score_], 1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("classes", [False, True])
def test_scattered_replicates_are_held_out_together(rng, method, classes):
    x, y, _ = shuffled(rng, *replicates(rng, 30, rng.integers(1, 7, 30)))
    y = 1.0 * (y > 0) if classes else y + 0.02 * rng.standard_normal(len(y))
    assert METHODS[method](x, y).cv_rmse.min() > 0.8 * y.std()


@pytest.mark.parametrize(
    ("samples", "copies", "p", "noise"),
    [
        (25, 4, 300, 0),
        (25, 4, 300, 0.4),
        (5, 2, 50, 0.05),
        (60, [2] + [1] * 59, 100, 0.05),
        (8, 40, 100, 0.05),
        (10, [70, 200] * 5, 100, 0.05),
        (200, 3, 6, 0.01),
        (3000, [2] * 300 + [1] * 2700, 20, 0.05),
    ],
    ids=lambda value: str(value)[:5],
)
def test_replicates_are_found(rng, samples, copies, p, noise):
    x, y, labels = shuffled(rng, *replicates(rng, samples, copies, p, noise))
    assert finds(labels, x, y)


@pytest.mark.float32
def test_replicates_in_any_units(xp, rng):
    x, _, labels = replicates(rng)
    assert finds(labels, xp((x + 100) * np.geomspace(1e-9, 1e9, 300), np.float32))


def test_replicates_of_spectra(rng, gasoline):
    x, _, labels = replicates(rng)
    empty_channels = 0.05 * rng.standard_normal((100, 280))
    baselines = 3 * rng.standard_normal((100, 1))
    for spectra in (x * 1e200, x * 1e-200, x + baselines, np.c_[x[:, :20], empty_channels]):
        assert finds(labels, spectra)
    labels = np.arange(180) % 60
    assert finds(labels, gasoline[0][labels] + 2e-4 * rng.standard_normal((180, 401)))


def test_scans_that_differ_in_slope_and_gain(rng, gasoline):
    labels = rng.permutation(np.arange(180) % 60)
    x, y = (array[labels] for array in gasoline)
    assert finds(labels, x + rng.normal(0, 0.01, (180, 1)) * np.linspace(-1, 1, 401), y)
    x = x * rng.normal(1, 0.03, (180, 1))
    assert_close(
        ef.ridge_cv(x, y).cv_rmse.min(), ef.ridge_cv(x, y, folds=labels).cv_rmse.min(), 0.05
    )


@pytest.mark.parametrize("p", [100, 150, 220])
@pytest.mark.parametrize("alleles", [1, 2])
def test_exact_copies_of_genotypes(rng, p, alleles):
    labels = rng.permutation(np.arange(180) % 60)
    assert finds(labels, rng.binomial(alleles, 0.3, (60, p))[labels])


@pytest.mark.parametrize("levels", [30, 1500])
def test_replicates_beside_many_indicators(rng, levels):
    samples = np.arange(60).repeat(3)
    measured = rng.standard_normal((60, 10))[samples] + 0.01 * rng.standard_normal((180, 10))
    x = np.c_[measured, np.eye(levels)[rng.integers(levels, size=60)][samples]]
    found = find_replicates(open_problem(x).source).reshape(60, 3)
    assert (found == found[:, :1]).all()
    # Two samples may pass for one, which only holds them out together.
    assert found.max() >= 50


def test_what_y_says_of_a_large_set(rng):
    x, _, labels = shuffled(rng, *replicates(rng, 8, 10))
    assert finds(labels, x, 10 * labels)
    assert finds(np.arange(80), x, labels)


def test_a_rare_type_is_no_closer_than_the_common_ones(rng):
    types = np.repeat([0, 1, 2], [300, 200, 12])
    for _ in range(5):
        x = rng.normal(0, 3, (3, 30))[types] + rng.standard_normal((512, 30))
        assert finds(np.arange(512), x, 5 * (types == 2) + rng.normal(0, 0.3, 512))


def test_one_large_group_is_left_out_by_formula_too(rng, monkeypatch):
    x, y = rng.standard_normal((200, 4)), rng.standard_normal(200)
    labels = np.maximum(np.arange(200) - 150, 0)
    with monkeypatch.context() as patch:
        patch.delattr("eigenfit._models.calibration.ridge.cross_validate")
        fit = ef.ridge_cv(x, y, [1, 100], folds=labels)
    monkeypatch.setattr("eigenfit._models.calibration.ridge.FEW_GROUPS", 50)
    assert_close(fit.cv_rmse, ef.ridge_cv(x, y, [1, 100], folds=labels).cv_rmse, 1e-9)


def test_real_data_has_only_its_true_copies(gasoline, meats):
    for name in ("iris", "wine", "diabetes", "breast_cancer", "digits"):
        x, y = getattr(need("sklearn.datasets"), f"load_{name}")(return_X_y=True)
        assert finds(np.arange(len(x)), x, y)
    assert np.array_equal(ef.ridge_cv(*gasoline).cv_mse, ef.ridge_cv(*gasoline, folds="loo").cv_mse)
    labels = np.unique(meats[0], axis=0, return_inverse=True)[1]
    assert finds(labels, meats[0])
    # These close pairs have the same fat, and the first the same water and protein too.
    labels[[70, 194]] = labels[[69, 151]]
    assert finds(labels, *meats)


def test_what_is_not_replicated(rng):
    levels, centres = np.repeat(np.eye(40), 4, axis=0), 30 * rng.standard_normal((12, 40))
    tables = [rng.standard_normal((n, p)) for n in (20, 200, 3000) for p in (1, 2, 4)]
    tables += [table.round(1) for table in tables]
    tables += [
        np.repeat([*itertools.product([0, 1, 2], [1, 5], [3, 4, 9.0])], 3, axis=0),
        np.repeat(need("scipy.linalg").hadamard(16, float)[:, 1:], 3, axis=0),
        levels,
        np.c_[levels, rng.standard_normal(160)],
        np.cumsum(rng.standard_normal((500, 50)), axis=0),
        centres[np.arange(100) % 5] + rng.standard_normal((100, 40)),
        centres[np.arange(600) % 12] + rng.standard_normal((600, 40)),
        np.ones((30, 40)),
    ]
    assert [i for i, x in enumerate(tables) if not finds(np.arange(len(x)), x)] == []
    x, _, classes = replicates(rng)
    assert finds(np.arange(100), x, np.eye(25)[classes])


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("p", "noise"), [(5, 1e-3), (34, 1e-5), (45, 0), (200, 1e-5)])
def test_leaving_groups_out_equals_refitting(xp, rng, monkeypatch, p, noise, intercept):
    x, _, labels = shuffled(rng, *replicates(rng, 36, rng.integers(1, 6, 36), p, noise))
    y = rng.standard_normal((36, 2))[labels] + 0.01 * rng.standard_normal((len(x), 2))
    weights = rng.uniform(0.2, 2, len(x)) * (np.arange(len(x)) > 2)
    x[0] = np.nan
    data, options = (xp(x + 3), xp(y)), {"weights": xp(weights), "intercept": intercept}
    monkeypatch.setattr("eigenfit._models.calibration.leave_groups_out.BATCH_VALUES", 5000)
    fit = ef.ridge_cv(*data, **options)
    monkeypatch.setattr("eigenfit._models.calibration.ridge.FEW_GROUPS", 36)
    refitted = ef.ridge_cv(x + 3, y, folds=labels, weights=weights, intercept=intercept)
    for name in ("cv_rmse", "cv_mse", "cv_stderr", "coef"):
        assert_close(getattr(fit, name), getattr(refitted, name), 1e-7)
    inherited, given = (refitted.with_limits(x[3:] + 3, groups=g) for g in (None, labels[3:]))
    assert_close(inherited.limits.t2, given.limits.t2, 1e-6)


def test_thousands_of_groups_in_any_source(rng, monkeypatch):
    x, y, labels = shuffled(rng, *replicates(rng, 1100, 2, 12, 0.01))
    monkeypatch.setattr("eigenfit._models.calibration.validate.SMALL_DATA", 0)
    stored = [need("dask.array").from_array(x, (500, -1)), need("scipy.sparse").csr_array(x)]
    with monkeypatch.context() as patch:
        patch.delattr("eigenfit._models.calibration.ridge.cross_validate")
        expected = ef.ridge_cv(x, y, [1, 100], folds=labels)
        for source in (x, *stored):
            assert_close(ef.ridge_cv(source, y, [1, 100]).cv_mse, expected.cv_mse, 1e-9)
    monkeypatch.setattr("eigenfit._models.calibration.ridge.LOADED_VALUES", 0)
    dealt = ef.ridge_cv(stored[0], y, [1, 100])
    assert re.match("10 folds.* in 1100 sets", dealt.held_out)
    assert_close(dealt.cv_mse, expected.cv_mse, 0.01)


@pytest.mark.parametrize("method", METHODS)
def test_limits_inherit_labels_or_find_replicates(rng, method, tmp_path):
    x, y, labels = shuffled(rng, *replicates(rng, 15, 3, 60))

    def limits(fit, groups=None):
        found = fit.with_limits(x, y, groups=groups).limits
        return [found.t2, found.q]

    ef.save(tmp_path / "fit", METHODS[method](x, y, folds=(labels // 2).astype(str)))
    labelled, plain = ef.load(tmp_path / "fit"), METHODS[method](x, y, folds=5)
    assert_close(limits(labelled), limits(labelled, labels // 2), 1e-9)
    assert limits(labelled, labels)[1] != limits(labelled)[1]
    assert_close(limits(plain), limits(plain, labels), 1e-9)
    assert limits(plain, np.arange(45))[1] < limits(plain)[1]
    assert_close(ef.outlier_limits(x, 2).q, ef.outlier_limits(x, 2, groups=labels).q, 1e-9)


def test_limits_pass_new_samples_of_replicated_data(rng):
    x, y, labels = replicates(rng)
    fit = ef.pls(x, y, 3, folds=labels).with_limits(x, y)
    assert all(0.02 < rate < 0.1 for rate in rates(fit, fit.limits, replicates(rng, 3000, 1)[0]))


@pytest.mark.parametrize(
    ("n", "p", "loading", "k", "method", "scale"),
    [
        (30, 200, 0.2, 5, "pcr", False),
        (30, 200, 0.2, 5, "pls", True),
        (30, 100, 0.3, None, "ridge", False),
        (50, 25, 1, 12, "pcr", True),
        pytest.param(40, 3000, 0.1, 5, "pcr", False, marks=pytest.mark.slow),
    ],
)
def test_limits_of_weak_components_flag_the_stated_share(rng, n, p, loading, k, method, scale):
    flagged = []
    for _ in range(20):
        scores = rng.standard_normal((n + 300, 5))
        rows = scores @ rng.normal(0, loading, (5, p)) + rng.standard_normal((n + 300, p))
        x, y = rows[:n], scores[:n].sum(axis=1)
        fit = ef.ridge_cv(x, y) if k is None else getattr(ef, method)(x, y, k, scale=scale)
        fit = fit.with_limits(x, y)
        flagged.append(rates(fit, fit.limits, rows[n:]))
    assert_close(np.mean(flagged, axis=0), 0.055, 0.5)


@pytest.mark.parametrize(
    "draw", [lambda rng, s: rng.laplace(size=s) ** 3, np.random.Generator.random]
)
def test_the_t2_limit_follows_the_tails_of_tall_data(rng, draw):
    rows = draw(rng, (6000, 3)) @ rng.standard_normal((3, 8)) + rng.normal(0, 0.01, (6000, 8))
    x, new = np.split(rows, [2000])
    assert_close(rates(ef.pca(x, 3), ef.outlier_limits(x, 3), new), 0.055, 0.5)


@pytest.mark.parametrize(("method", "row"), [("pcr", 0), ("pls", 20), ("ridge", 30)])
def test_a_bad_training_sample_is_named(gasoline, tmp_path, method, row):
    x, y = gasoline[0].copy(), gasoline[1]
    x[row] = 0
    ef.save(tmp_path / "fit", METHODS[method](x, y).with_limits(x, y))
    fit = ef.load(tmp_path / "fit")
    assert row in fit.limits.training_outliers
    assert len(fit.limits.training_outliers) <= 3
    assert re.search(rf"Training outliers.*\b{row}\b", fit.summary())
    for model in (fit, fit.to("float32")):
        flags = model.outliers(x)
        assert flags[row] and flags.sum() <= 8


@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("shape", [(40, 100), (200, 10)], ids=str)
def test_outliers_do_not_hide_each_other(xp, rng, shape):
    x = factors(rng, *shape, rank=2)
    clean = ef.outlier_limits(x, 4)
    x[[3, 8, 9]] += [[1000], [30], [0.5]] * rng.standard_normal((3, shape[1]))
    limits = ef.outlier_limits(xp(x), 4)
    assert (list(clean.training_outliers), list(limits.training_outliers)) == ([], [3, 8, 9])
    assert host(limits.q) < 1.5 * clean.q


@pytest.mark.parametrize("method", METHODS)
def test_the_summary_says_when_there_is_no_skill(rng, method):
    x = factors(rng, 60, 100)
    y = pd.DataFrame({"real": x[:, 0], "noise": rng.standard_normal(60), "flat": 1.0})
    assert "no skill for 'noise':" in METHODS[method](x, y).summary()
    assert "no skill" not in METHODS[method](x, y.real).summary()
    summary = METHODS[method](x, y.noise).summary()
    assert "training R²" in summary
    assert "Cross-validation finds no skill:" in summary
    assert "no skill" in METHODS[method](*replicates(rng)[:2]).summary()


def test_the_summary_says_how_rows_were_held_out(rng):
    x, y = rng.standard_normal((40, 5)), rng.standard_normal(40)
    for folds, words in [
        (4, "4 folds of consecutive rows"),
        ("loo", "one row at a time"),
        (np.arange(40) % 3, "the rows of one label at a time (3 labels)"),
        (need("sklearn.model_selection").KFold(5), "the test rows of each split given (5)"),
    ]:
        for method in METHODS.values():
            assert f"Held out: {words}\n" in method(x, y, folds=folds).summary()
    assert ef.ridge_cv(x, y).held_out == "one row at a time"
    assert ef.pcr(x, y, "cv").held_out == "10 folds of short runs of rows"
    assert ef.pls(x, 1.0 * (y > 0), "cv").held_out == "10 folds that share out each class"
    assert "Held out" not in ef.pls(x, y, 2).summary()
