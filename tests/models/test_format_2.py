"""The files in format_2 were saved by the release of that format, and must keep opening."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._models.saving.schema import SCHEMAS
from tests.libraries import assert_close

FOLDER = Path(__file__).parents[1] / "format_2"

# No random numbers, whose streams may change.
ROW = np.arange(48)
X = pd.DataFrame(
    np.sin(np.outer(ROW + 1.0, [1, 2, 3, 5]) ** 1.5) * [8, 4, 2, 1] + 3, columns=[*"abcd"]
)
Y = pd.DataFrame({"y": X.a - X.c + np.cos(ROW**2), "z": X.b / 2 + 3 * np.sin(ROW**3)})
GAPPED = Y.assign(w=np.cos(ROW) / 5).mask(ROW[:, None] % 11 == np.arange(3))
DATA = pd.concat([X, Y], axis=1).assign(g=np.array(["u", "v", "w"])[ROW % 3], firm=ROW // 6)


def inference(fit):
    return fit.predict(DATA), fit.conf_int(), fit.cov, fit.r2, fit.f_pvalue


def calibration(fit):
    return fit.predict(X), fit.cv_rmse, fit.cv_mse, fit.t2(X), fit.q(X), fit.limits.t2, fit.limits.q


FILES = {
    "formula": (lambda: ef.lm("y ~ poly(a, 2) * g + ns(b, df=2)", DATA, cov_type="hc3"), inference),
    "absorbed": (lambda: ef.lm("y ~ a + c | g + firm", DATA, clusters="firm"), inference),
    "groups": (lambda: ef.lm("y ~ a + c", DATA, by="g"), inference),
    "serial": (lambda: ef.ols(X, Y, lags=2), inference),
    "two_way": (lambda: ef.ols(X, Y.y, clusters=DATA[["g", "firm"]]), inference),
    "per_response": (lambda: ef.ols(X, GAPPED, missing="per_response").moderated(), inference),
    "contrast": (lambda: ef.ols(X, Y.y).test("a = b, d"), lambda t: (t.estimate, t.pvalue)),
    "covariates": (
        lambda: ef.pca(X, 2, covariates=Y, scale=True),
        lambda model: (model.transform(X, covariates=Y), model.explained_variance_ratio),
    ),
    "moments": (lambda: ef.moments(X, Y), lambda m: (m.covariance(), m.ols().stderr)),
    "pcr": (lambda: ef.pcr(X, Y, 2, folds=4).with_limits(X), calibration),
    "pls": (lambda: ef.pls(X, Y, 2, folds=4, scale=True).with_limits(X, Y), calibration),
    "ridge": (lambda: ef.ridge_cv(X, Y.y, [1, 300]).with_limits(X), calibration),
}


def saved_and_new_answers(path, make, answers):
    saved, new = ef.load(path), make()
    assert (type(saved), saved.labels) == (type(new), new.labels)
    return zip(answers(saved), answers(new), strict=True)


def kinds_in(folder):
    """The kinds of result that its files hold, with those inside others."""

    def kinds(result):
        schema = SCHEMAS[type(result).__name__]
        values = map(schema.values(result).get, schema.arrays.split())
        inner = (value for value in values if hasattr(value, "labels"))
        return {type(result).__name__}.union(*map(kinds, inner))

    return set().union(*(kinds(ef.load(path)) for path in folder.iterdir()))


@pytest.mark.parametrize("name", FILES)
def test_a_file_answers_as_a_new_fit_does(name):
    for found, expected in saved_and_new_answers(FOLDER / f"{name}.npz", *FILES[name]):
        assert_close(found, expected, 1e-8, 1e-11)


def test_every_kind_of_result_has_a_file():
    assert kinds_in(FOLDER) == SCHEMAS.keys() - {"Means"}


@pytest.mark.parametrize("name", ["pcr", "pls", "ridge"])
def test_a_calibration_summarises_and_flags_as_it_did(name, tmp_path):
    saved, new = ef.load(FOLDER / f"{name}.npz"), X * 1.2
    limits = saved.limits
    assert (saved.held_out, saved.fold_codes, limits.training_outliers) == (None, None, None)
    assert saved.summary().endswith(f"95% limits: T² {limits.t2:.6g}, Q {limits.q:.6g}")
    assert "Held out" not in saved.summary()
    beyond = (saved.t2(new) > limits.t2) | (saved.q(new) > limits.q)
    assert 0 < beyond.sum() < len(new)
    ef.save(tmp_path / "again", saved)
    for fit in (saved, ef.load(tmp_path / "again")):
        assert np.array_equal(fit.outliers(new), beyond)
    assert_close(saved.with_limits(X, Y if name == "pls" else None).limits.q, limits.q, 1e-8, 1e-11)


# Formulas that now give another fit or another answer, with what that release predicted from them.
OLD_MEANINGS = {
    "aliased": [0.185076314, 0.20389135, 0.181861796, 0.106349587],
    "literal": [0.156281136, 0.220327435, 0.134147889, 0.105770772],
    "logic": [0.137089086, 0.185660678, 0.185660678, 0.137089086],
    "standardize": [0.189724151, 0.192074225, 0.165458156, 0.134346637],
    "knots": [0.613487906, 0.118805114, 0.078525728, 0.471251549],
    "margins": [0.20177922, 0.003737402, -0.048237865, -0.215494659],
    "levels": [0.104880209, 0.266441148, 0.104880209, 0.152842997],
}


@pytest.mark.parametrize("name", OLD_MEANINGS)
def test_a_formula_keeps_the_meaning_it_was_fitted_with(name, tmp_path):
    new = {"a": np.sin(ROW[1:5]), "dose": np.float32([0.2, 0.1, 0.2, 0.3]), "tied": [2, 4, 5, 7]}
    new |= {"post": [0, 1, 0, 1], "treated": [0, 0, 1, 1], "g": [*"uvwu"], "h": [*"qpqp"]}
    saved = ef.load(FOLDER / f"meaning_{name}.npz")
    ef.save(tmp_path / "again", saved)
    for fit in (saved, ef.load(tmp_path / "again")):
        assert_close(fit.predict(pd.DataFrame(new).assign(firm=0)), OLD_MEANINGS[name], 0, 1e-9)
