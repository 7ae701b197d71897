"""A vector as long as a model's variables is one sample."""

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from tests.examples import regression
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla")
DISTANCES = ["t2", "q", "contributions"]
MODELS = {
    "ols": (ef.ols, ["predict", "predict_interval", "leverage"]),
    "responses": (lambda x, _: ef.ols(x, host(x) ** 2), ["predict", "predict_interval"]),
    "apart": (lambda x, _: ef.ols(x, host(x) ** 2, missing="per_response"), ["predict"]),
    "pca": (lambda x, _: ef.pca(x, 2), ["transform", *DISTANCES]),
    "pls": (
        lambda x, y: ef.pls(x, y, 2).with_limits(x, y),
        ["predict", "transform", "outliers", *DISTANCES],
    ),
    "pcr": (lambda x, y: ef.pcr(x, y, 2), ["predict", *DISTANCES]),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_answered_without_an_axis_of_samples(xp, rng, name):
    x, y = regression(rng, 60, 4)
    make, methods = MODELS[name]
    model = make(xp(x), xp(y))
    for method in (getattr(model, method) for method in methods):
        for sample in (xp(x[7]), x[7].tolist(), pd.Series(x[7])):
            assert_close(method(sample), host(method(xp(x)))[7], 1e-12, 1e-14)


def test_what_comes_with_it(rng):
    x, y = regression(rng, 60, 4)
    labels = np.array([*"abc"])[np.arange(60) % 3]
    weighted, grouped = ef.ols(x, y, weights=1 + y**2), ef.ols(x, y, by=labels)
    assert_close(weighted.residuals(x[4], y[4]), weighted.residuals(x, y)[4])
    limits = weighted.predict_interval(x, 0.9, weights=np.full(60, 2))
    assert_close(weighted.predict_interval(x[4], 0.9, weights=2), limits[4])
    assert_close(grouped.predict(x=x[4], by="b"), grouped.predict(x, by=labels)[4])
    model = ef.pca(x, 2, covariates=y)
    assert_close(model.transform(x[4], covariates=y[4]), model.transform(x, covariates=y)[4])
    assert isinstance(weighted.predict(x[4]), float)


def test_other_layouts(rng):
    x = rng.standard_normal((3, 20, 5))
    batch, by_rows = ef.pca(x, 2), ef.pca(x[0].T, 2, variables="rows")
    assert_close(batch.transform(x[0, 1]), batch.transform(x[0])[:, 1])
    scores = by_rows.transform(x[0].T)
    assert_close(by_rows.transform(x[0, 1]), scores[1])
    assert_close(by_rows.contributions(x[0, 1]), by_rows.contributions(x[0].T)[:, 1])
    assert_close(by_rows.inverse_transform(scores[1]), by_rows.inverse_transform(scores)[:, 1])
    lazy = need("dask.array").from_array(x[0, 1])
    assert_close(ef.pca(x[0], 2).transform(lazy).compute(), scores[1], 1e-10)


def test_other_vectors(rng):
    x, y = regression(rng, 60, 4)
    assert ef.ols(x[:, 0], y).predict([1.0]).shape == (1,)
    with pytest.raises(ValueError, match="vector of 3 values.*4 variables"):
        ef.ols(x, y).predict(x[0, :3])
    with pytest.raises(ValueError, match="model's names"):
        ef.ols(pd.DataFrame(x, columns=[*"abcd"]), y).predict(pd.Series(x[0], [*"wxyz"]))
