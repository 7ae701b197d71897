"""Held-out predictions of calibrations, and scaled ridge, against scikit-learn."""

import pickle

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._models.calibration import pls_fits
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla", "jax-x32-xla")


def examples(rng, n, p):
    x = rng.standard_normal((n, p)) * rng.uniform(0.2, 5, p) + 30
    return x, x[:, :2] + rng.standard_normal((n, 2))


def test_gasoline(gasoline):
    x, y = gasoline
    fit = ef.pls(x, y, 3, folds="loo")
    assert_close(fit.cross_predict(x, y)[:2], [85.2255263355, 84.8172057805], 1e-11)
    assert fit.cv_r2 == pytest.approx(0.97110946321, abs=1e-10)
    assert "cross-validated R²" in fit.summary() and "0.971109" in fit.summary()
    assert ef.pls(x, y, 3).cv_r2 is None


@pytest.mark.everywhere
@pytest.mark.parametrize("shape", [(40, 5), (20, 60)])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("name", ["pcr", "pls", "ridge"])
def test_predictions_are_those_of_refits(xp, rng, shape, scale, name):
    need("sklearn")
    from sklearn import cross_decomposition, decomposition, linear_model, model_selection
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = examples(rng, *shape)
    y = y[:, 0]
    labels = rng.permutation(len(x)) % 4
    rows = x
    if name == "ridge":
        fit = ef.ridge_cv(xp(x), xp(y), [3.0], scale=scale, folds=labels)
        peer, rows = linear_model.Ridge(3.0), x / x.std(axis=0, ddof=1) ** scale
    elif name == "pls":
        fit = ef.pls(xp(x), xp(y), 3, scale=scale, folds=labels)
        peer = cross_decomposition.PLSRegression(3, scale=scale)
    else:
        fit = ef.pcr(xp(x), xp(y), 3, scale=scale, folds=labels)
        steps = decomposition.PCA(3, svd_solver="full"), linear_model.LinearRegression()
        peer = make_pipeline(StandardScaler(with_std=scale), *steps)
    cv = model_selection.PredefinedSplit(labels)
    expected = model_selection.cross_val_predict(peer, rows, y, cv=cv)
    assert_close(fit.cross_predict(xp(x), xp(y)), expected, 1e-9)
    assert_close(fit.cv_r2, 1 - np.mean((y - expected) ** 2) / y.var(), 1e-8)
    assert_close(fit.predict(xp(x)), peer.fit(rows, y).predict(rows), 1e-9)
    assert host(fit.cv_criterion).shape == (2, 1 if name == "ridge" else 3)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("folds", [2, 5, "loo"])
def test_pls_predicts_the_same_from_rows_as_from_summaries(rng, monkeypatch, scale, folds):
    x, y = examples(rng, 30, 40)
    x = x + 1e5
    fit = ef.pls(x, y * [1, 100], 4, scale=scale, folds=folds)
    predictions = []
    for on_rows in (True, False):
        monkeypatch.setattr(pls_fits, "_are_rows_cheaper", lambda *_, answer=on_rows: answer)
        predictions.append(fit.cross_predict(x, y * [1, 100]) / [1, 100])
    assert_close(*predictions, 0, 1e-10)


@pytest.mark.parametrize("folds", [None, "loo", 3, "labels", "splits"])
@pytest.mark.parametrize("name", ["pcr", "pls", "ridge", "plain ridge"])
def test_a_saved_fit_knows_its_folds(rng, name, folds):
    x, y = examples(rng, 15, 40)
    x, y = (np.repeat(a, 2, axis=0) + 0.01 * rng.standard_normal((30, a.shape[1])) for a in (x, y))
    order = rng.permutation(30)
    pairs = [(order[:12], order[12:]), (order[12:], order[:12])]
    folds = {"labels": order % 5, "splits": pairs}.get(folds, folds)
    weights = rng.uniform(0.5, 2, 30) * (np.arange(30) != 7) if name == "ridge" else None
    if "ridge" in name:
        options = {"weights": weights, "per_response": True, "intercept": name == "ridge"}
        fit = ef.ridge_cv(x, y, folds=folds, scale=True, **options)
    else:
        fit = getattr(ef, name)(x, y * [1, 100], "cv", folds=folds)
        y = y * [1, 100]
    predicted = pickle.loads(pickle.dumps(fit)).cross_predict(x, y, weights=weights)
    used = slice(None) if weights is None else weights > 0
    x, y, predicted = x[used], y[used], predicted[used]
    weights = None if weights is None else weights[used]
    centre = np.average(y, 0, weights) * (name != "plain ridge")
    left, whole = (np.average((y - part) ** 2, 0, weights) for part in (predicted, centre))
    assert_close(fit.cv_r2, 1 - left / whole, 1e-6, 1e-8)


def test_scaled_ridge_ignores_units_and_offsets(rng):
    x, y = examples(rng, 50, 6)
    x[:, 5] = 2
    units = 2.0 ** rng.integers(-20, 20, 6)
    fit, other = (ef.ridge_cv(rows, y, scale=True) for rows in (x, (x + 2**20) * units))
    assert_close(other.ridge, fit.ridge, 1e-8)
    assert_close(other.coef * units[:, None], fit.coef, 0, 1e-8)
    moved = (x + 2**20) * units
    assert_close(other.with_limits(moved).t2(moved), fit.with_limits(x).t2(x), 1e-6)


def test_only_the_training_rows_are_cross_predicted(rng):
    x, y = examples(rng, 30, 4)
    with pytest.raises(ValueError, match="training rows"):
        ef.pls(x, y, 2).cross_predict(x[:20], y[:20])
    with pytest.raises(ValueError, match="pass weights"):
        ef.ridge_cv(x, y, weights=x[:, 0]).cross_predict(x, y)


def test_the_estimator_is_one_of_scikit_learns():
    peer = need("sklearn.cross_decomposition").PLSRegression
    from eigenfit.sklearn import PLSRegression

    assert isinstance(PLSRegression(), peer)


def test_rows_in_another_order_cannot_leak_between_folds(rng):
    labels = np.repeat(np.arange(12), 4)
    x = rng.standard_normal((12, 60))[labels] + rng.normal(0, 0.05, (48, 60))
    y = rng.standard_normal(12)[labels]
    fit = ef.pls(x, y, 5, folds=labels)
    order = rng.permutation(48)
    with pytest.raises(ValueError, match="in their order"):
        fit.cross_predict(x[order], y[order])
    found = fit.cross_predict(x[order], y[order], folds=labels[order])
    assert_close(found, fit.cross_predict(x, y)[order], 1e-8)
