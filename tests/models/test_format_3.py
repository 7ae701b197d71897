"""The files in format_3 must keep opening.

`python -m tests.models.test_format_3` writes any missing one of `FILES`, and rewrites none.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from eigenfit._models.saving.schema import SCHEMAS
from tests.libraries import assert_close

from . import test_format_2
from .test_format_2 import DATA, ROW, X, Y, calibration, inference, kinds_in, saved_and_new_answers

FOLDER = Path(__file__).parents[1] / "format_3"
DATED = DATA.set_index(pd.date_range("2020-01-01", periods=len(DATA)))
WITH_GAPS = X.mask(ROW[:, None] % 13 == np.arange(4))


def numbers(contrast):
    return [contrast.table().select_dtypes("number")]


FILES = test_format_2.FILES | {
    "aliased": (
        lambda: ef.lm("y ~ a + I(2 * a) + cut(b, 3) + ifelse(c > 3, c, 0)", DATA),
        lambda fit: (fit.predict(DATA), fit.coef, fit.stderr),
    ),
    "panel": (lambda: ef.lm("y ~ a + c | firm", DATA, time=ROW % 6, lags=1), inference),
    "windows": (
        lambda: ef.lm("y ~ a + c", DATED, window=10),
        lambda fit: (fit.coef, fit.stderr, fit["2020-02-01"].predict(DATA)),
    ),
    "pca_windows": (lambda: ef.pca(X, 2, window=10), lambda m: (m.components, m.n_samples)),
    "means": (
        lambda: ef.lm("y ~ a + g", DATA).means("g"),
        lambda means: (*numbers(means), *numbers(means.pairwise())),
    ),
    "pairs": (lambda: ef.lm("y + z ~ a + g", DATA).means("g").pairwise(), numbers),
    "limits": (
        lambda: ef.pca(X, 2).with_limits(X),
        lambda model: (model.limits.t2, model.limits.q, 1.0 * model.outliers(X * 1.2)),
    ),
    "imputing": (
        lambda: ef.pca(WITH_GAPS, 2, missing="impute"),
        lambda m: [m.transform(WITH_GAPS)],
    ),
    "categories": (
        lambda: ef.pca(X, 2, covariates=DATA[["g", "y"]]),
        lambda model: [model.transform(X, covariates=DATA[["g", "y"]])],
    ),
    "labelled_folds": (
        lambda: ef.ridge_cv(X, Y, [1, 300], folds=DATA.firm, scale=True).with_limits(X),
        lambda fit: (*calibration(fit), fit.cross_predict(X, Y), fit.cv_r2),
    ),
    "wide_ridge": (
        lambda: ef.ols(np.sin(np.outer(ROW + 1, np.arange(80)) ** 1.5), Y.y, ridge=2.0),
        lambda fit: (fit.coef, fit.intercept, fit.r2),
    ),
    "float32": (
        lambda: ef.ols(X, Y.y).to("float32"),
        lambda fit: (fit.coef.round(4), fit.stderr.round(4)),
    ),
}


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("name", FILES)
def test_a_file_answers_as_a_new_fit_does(name):
    for found, expected in saved_and_new_answers(FOLDER / f"{name}.npz", *FILES[name]):
        found, expected = (np.asarray(values, float) for values in (found, expected))
        assert np.array_equal(np.isnan(found), np.isnan(expected))
        assert_close(np.nan_to_num(found), np.nan_to_num(expected), 1e-8, 1e-11)


def test_every_kind_of_result_has_a_file():
    assert kinds_in(FOLDER) == SCHEMAS.keys()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (make, _) in FILES.items():
        if not (path := FOLDER / f"{name}.npz").exists():
            ef.save(path, make())
