"""A PCA's labelled scores, correlations and limits, and its gaps and categorical covariates."""

import pickle

import numpy as np
import pandas as pd
import pytest

import eigenfit as ef
from tests.libraries import assert_close, host, need

pytestmark = pytest.mark.not_on("jax-xla", "jax-x32-xla")


@pytest.fixture
def frame(rng):
    values = rng.standard_normal((80, 2)) @ rng.normal(0, 3, (2, 12)) + rng.normal(
        50, 0.3, (80, 12)
    )
    return pd.DataFrame(values, [f"s{i}" for i in range(80)]).add_prefix("v")


def reopened(result):
    return pickle.loads(pickle.dumps(result))


def test_scores_are_labelled(frame):
    model = ef.pca(frame, 2)
    expected = pd.DataFrame(model.transform(frame), frame.index, ["PC1", "PC2"])
    pd.testing.assert_frame_equal(model.scores(frame), expected)
    pd.testing.assert_frame_equal(ef.pca(frame.T, 2, variables="rows").scores(frame.T), expected)
    assert model.scores(need("polars").from_dict(frame.to_dict("list"))).shape == (80, 3)


@pytest.mark.everywhere
def test_correlations(xp, rng, frame):
    x = frame.to_numpy()
    others = np.c_[x[:, 0] ** 2, rng.standard_normal(80), np.ones(80)]
    model = ef.pca(xp(x), 3, scale=True)
    scores = host(model.transform(xp(x)))
    assert_close(model.correlations(xp(x)), np.corrcoef(x.T, scores.T)[:12, 12:], 0, 1e-10)
    found = model.correlations(xp(x), xp(others)).to_numpy()
    assert_close(found[:2], np.corrcoef(others.T[:2], scores.T)[:2, 2:], 0, 1e-10)
    assert np.isnan(found[2]).all()


def test_correlations_leave_out_dropped_samples_and_check_indexes(frame):
    frame.iloc[3, 4] = np.nan
    model = ef.pca(frame, 2, missing="drop")
    pd.testing.assert_frame_equal(model.correlations(frame), model.correlations(frame.dropna()))
    with pytest.raises(ValueError, match="indexes"):
        model.correlations(frame, frame.v0[::-1])


@pytest.mark.parametrize("scale", [False, True])
def test_limits_go_with_the_model(xp, frame, scale):
    x = frame.to_numpy().copy()
    x[5, 3] += 30
    model = reopened(ef.pca(xp(x), 2, scale=scale).with_limits(xp(x)).to("numpy"))
    limits = ef.outlier_limits(x, 2, scale=scale)
    assert_close([model.limits.t2, model.limits.q], [limits.t2, limits.q], 1e-8)
    beyond = (model.t2(x) > limits.t2) | (model.q(x) > limits.q)
    assert np.array_equal(model.outliers(x), beyond) and beyond[5]
    assert "Training outliers" in model.summary()
    for wrong in (ef.pca(x, 2, center=False), ef.pca(x[:50], 2)):
        with pytest.raises(ValueError, match="training rows"):
            wrong.with_limits(x)


@pytest.mark.everywhere
@pytest.mark.parametrize("scale", [False, True])
def test_a_model_of_data_with_gaps_takes_rows_with_gaps(xp, rng, frame, scale):
    whole = frame.to_numpy()
    x = np.where(rng.random(whole.shape) < 0.2, np.nan, whole)
    model = ef.pca(xp(x[:60]), 2, scale=scale, missing="impute")
    filled = ef.pca(ef.impute(x[:60], 2, scale=scale), 2, scale=scale)
    assert_close(model.components, filled.components, 0, 1e-5)

    own = reopened(model.to("numpy"))
    noise = (own.total_variance - own.explained_variance.sum()) / 10
    cov = own.components.T * (own.explained_variance - noise) @ own.components + noise * np.eye(12)
    expected = (x[60:] - own.mean) / own.scale
    for row in expected:
        gaps = np.isnan(row)
        row[gaps] = cov[gaps][:, ~gaps] @ np.linalg.solve(cov[~gaps][:, ~gaps], row[~gaps])
    for scores in (model.transform(xp(x[60:])), own.transform(x[60:])):
        assert_close(scores, expected @ own.components.T, 0, 1e-8)
    by_means = np.where(np.isnan(x), own.mean, x)
    errors = [
        np.std(own.transform(rows[60:]) - own.transform(whole[60:])) for rows in (x, by_means)
    ]
    assert errors[0] < errors[1] / 4
    assert np.isnan(own.transform(np.full(12, np.nan))).all()
    assert own.with_limits(x[:60]).outliers(x[60:]).mean() < 0.4


def test_the_error_for_gaps_recommends_imputing_if_few_rows_are_whole(rng, frame):
    with pytest.raises(ValueError, match=r'Only \d+ of 80 .* missing="impute"'):
        ef.pca(frame.mask(rng.random(frame.shape) < 0.2), 2)
    frame.iloc[0, 0] = np.nan
    with pytest.raises(ValueError, match='missing="drop"'):
        ef.pca(frame, 2)
    with pytest.raises(ValueError, match="does not combine with weights"):
        ef.pca(frame, 2, missing="impute", weights=np.ones(80))


def test_covariates_may_be_categories(xp, rng, frame):
    x = frame.to_numpy()
    batch = rng.choice(["a", "b", "c"], 80)
    table = pd.DataFrame({"batch": batch, "age": rng.random(80), "run": np.arange(80) % 4})
    table["run"] = table.run.astype("category")
    for covariates in (table, batch, [*batch], pd.Series(batch), table.run, {"batch": batch}):
        design = np.c_[np.ones(80), pd.get_dummies(pd.DataFrame(covariates), dtype=float)]
        expected = ef.pca(x - design @ np.linalg.lstsq(design, x)[0], 2)
        model = reopened(ef.pca(xp(x), 2, covariates=covariates).to("numpy"))
        assert_close(model.components, expected.components, 0, 1e-8)
        variances = model.transform(x, covariates=covariates).var(axis=0, ddof=1)
        assert_close(variances, expected.explained_variance, 1e-8)
    model = ef.pca(x, 2, covariates=table)
    scores = model.transform(x, covariates=table)
    assert_close(model.transform(x[:2], covariates=table[:2]), scores[:2], 1e-10)
    with pytest.raises(ValueError, match="has not seen"):
        model.transform(x, covariates=table.assign(batch="d"))


def test_correlations_are_of_the_residuals_and_of_what_others_have(rng, frame):
    batch = pd.Series(rng.choice(["a", "b"], 80), frame.index)
    shifted = frame.add(9.0 * (batch == "a"), axis=0)
    residuals = frame - frame.groupby(batch).transform("mean")
    found = ef.pca(shifted, 2, covariates=batch).correlations(shifted, covariates=batch)
    model = ef.pca(residuals, 2)
    assert_close(found, model.correlations(residuals), 0, 1e-9)
    others = frame.mask(rng.random(frame.shape) < 0.1)
    expected = others.corrwith(model.scores(residuals).PC2)
    assert_close(model.correlations(residuals, others).PC2, expected, 0, 1e-10)
