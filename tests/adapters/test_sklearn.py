import numpy as np
import pytest

import eigenfit as ef
from tests.examples import factors, regression
from tests.libraries import assert_close, need


@pytest.fixture
def ours():
    need("sklearn")
    return need("eigenfit.sklearn")


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LinearRegression", {}),
        ("PCA", {}),
        ("PCA", {"n_components": 2, "whiten": True}),
        ("PLSRegression", {}),
        ("Ridge", {}),
        ("RidgeCV", {}),
        ("PCR", {}),
        ("PCR", {"n_components": 1}),
    ],
)
def test_check_estimator(ours, monkeypatch, name, parameters):
    # scikit-learn 1.6 turns this library back to the standard of 2023, and we follow that of 2024.
    monkeypatch.setattr(need("array_api_strict"), "set_array_api_strict_flags", lambda **_: None)
    checks = need("sklearn.utils.estimator_checks")
    results = checks.check_estimator(getattr(ours, name)(**parameters), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("responses", [(), (1,), (3,)])
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_regression_is_a_drop_in(ours, rng, responses, intercept):
    x, y, weights = regression(rng)[0], rng.standard_normal((200, *responses)), rng.random(200)
    fit, peer = (
        module.LinearRegression(fit_intercept=intercept).fit(x, y, weights)
        for module in (ours, need("sklearn.linear_model"))
    )
    for name in ("coef_", "intercept_", "rank_", "singular_", "n_features_in_"):
        assert_close(getattr(fit, name), getattr(peer, name), 1e-9)
    assert_close(fit.predict(x), peer.predict(x), 1e-9)
    assert_close(fit.score(x, y, weights), peer.score(x, y, weights), 1e-9)


@pytest.mark.parametrize("n_components", [None, 3, 0.9])
@pytest.mark.parametrize("shape", [(100, 8), (8, 30)], ids=["tall", "wide"])
def test_pca_is_a_drop_in(ours, rng, n_components, shape):
    x = factors(rng, *shape)
    model, peer = (
        module.PCA(n_components).fit(x) for module in (ours, need("sklearn.decomposition"))
    )
    real = peer.explained_variance_ > 1e-12
    variances = ["explained_variance_", "explained_variance_ratio_", "noise_variance_"]
    for name in [*variances, "singular_values_", "mean_", "n_components_", "n_samples_"]:
        assert_close(getattr(model, name), getattr(peer, name), 1e-9, 1e-12)
    assert_close(model.components_, peer.components_ * real[:, None], 0, 1e-9)
    assert_close(model.transform(x), peer.transform(x), 0, 1e-9)
    assert_close(
        model.inverse_transform(peer.transform(x)), peer.inverse_transform(peer.transform(x)), 1e-9
    )
    if real.all():
        assert_close(model.score_samples(x), peer.score_samples(x), 1e-9)
        assert_close(model.get_precision(), peer.get_precision(), 1e-7, 1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("shape", "rank", "n_components"),
    [((5, 100), 5, None), ((5, 100), 5, 4), *(((60, 8), 3, k) for k in (None, 3, 5))],
)
def test_a_singular_model_has_no_precision(ours, rng, shape, rank, n_components, whiten, dtype):
    x = (rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))).astype(
        dtype
    )
    model = ours.PCA(n_components, whiten=whiten).fit(x)
    assert model.noise_variance_ == 0
    for shift in (0, 1):
        model.mean_ += shift
        with pytest.raises(ValueError, match=r"singular.*n_components below the rank"):
            model.get_precision()
        assert model.score(x) == model.score_samples(x).max() == -np.inf
    fewer = ours.PCA(2, whiten=whiten).fit(x)
    assert_close(fewer.get_precision() @ fewer.get_covariance(), np.eye(shape[1]), 0, 1e-3)


@pytest.mark.parametrize("n_components", [None, 25])
def test_the_precision_of_a_model_that_is_only_badly_scaled(ours, n_components):
    x = need("sklearn.datasets").load_breast_cancer().data.astype(np.float32)
    peer = need("sklearn.decomposition").PCA(n_components, svd_solver="full").fit(x.astype(float))
    expected = peer.get_precision()
    precision = ours.PCA(n_components).fit(x).get_precision()
    assert precision.dtype == np.float32
    assert_close(precision, expected, 0, 1e-5 * expected.max())


def test_pipelines_searches_and_frames(ours, rng):
    x, y = regression(rng)
    frame = need("pandas").DataFrame(x, columns=list("abcd"), index=np.arange(200) + 7)
    pipeline = need("sklearn.pipeline").make_pipeline(ours.PCA(), ours.LinearRegression())
    search = need("sklearn.model_selection").GridSearchCV(
        pipeline.set_output(transform="pandas"), {"pca__n_components": [1, 4]}
    )
    assert search.fit(frame, y).best_params_ == {"pca__n_components": 4}
    assert_close(search.predict(frame), ours.PCR(4).fit(frame, y).predict(frame), 1e-10)
    scores = search.best_estimator_[0].transform(frame)
    assert list(scores.columns) == ["pca0", "pca1", "pca2", "pca3"]
    assert scores.index.equals(frame.index)


@pytest.mark.backends("torch", "cupy")
def test_arrays_stay_on_their_device(ours, xp, rng):
    x, y = regression(rng)
    fit = ours.LinearRegression().fit(xp(x), xp(y))
    assert xp.holds(fit.predict(xp(x)), ours.PCA().fit_transform(xp(x[:3])))
    assert_close(fit.score(xp(x), xp(y)), ours.LinearRegression().fit(x, y).score(x, y))


@pytest.mark.backends("torch", "cupy")
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV"])
def test_targets_and_weights_follow_x(ours, xp, rng, name):
    x, y = regression(rng)
    counts, weights = np.round(y).astype(int), rng.random(len(y))
    peer = getattr(need("sklearn.linear_model"), name)().fit(x, counts, weights)
    for place in (list, np.asarray, lambda a: a.astype(object), xp):
        fit = getattr(ours, name)().fit(xp(x, np.float32), place(counts), place(weights))
        assert fit.coef_.dtype == np.float32
        assert_close(fit.coef_, peer.coef_, 1e-5)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(60, 8), (6, 20)])
@pytest.mark.parametrize("responses", [(), (3,)])
def test_positive_coefficients(ours, rng, intercept, shape, responses):
    x, y = rng.standard_normal(shape) + 1, rng.standard_normal((shape[0], *responses))
    weights, units = rng.uniform(0.5, 2, len(x)), np.geomspace(1e-12, 1e12, shape[1])
    options, theirs = {"positive": True, "fit_intercept": intercept}, need("sklearn.linear_model")
    fit = ours.LinearRegression(**options).fit(x * units, y, weights)
    assert fit.coef_.min() == 0
    peer = theirs.LinearRegression(**options).fit(x, y, weights)
    assert_close(fit.predict(x * units), peer.predict(x), 0, 1e-10)
    fit, peer = (m.Ridge(3, tol=1e-12, **options).fit(x, y, weights) for m in (ours, theirs))
    assert_close(fit.coef_, peer.coef_, 0, 1e-4)
    assert_close(fit.intercept_, peer.intercept_, 0, 1e-4)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_a_single_row(ours, name):
    x, y = np.array([[1.0, 2], [5, 3]]), np.array([7.0, 9])
    for given in ((x[:1], y[:1]), (x, y, [2, 0])):
        assert getattr(ours, name)().fit(*given).predict(x).tolist() == [7, 7]
    model = ours.PCA().fit(x[:1])
    assert model.inverse_transform(model.transform(x[:1])).tolist() == [[1, 2]]
    assert np.isnan(model.explained_variance_).all()


def test_no_components(ours, rng):
    x = factors(rng, 30, 4)
    model, peer = (m.PCA(0).fit(x) for m in (ours, need("sklearn.decomposition")))
    assert_close(model.score_samples(x), peer.score_samples(x))
    assert_close(model.inverse_transform(model.transform(x)), np.tile(x.mean(axis=0), (30, 1)))


@pytest.mark.parametrize("shape", [(12, 12), (30, 5), (40, 25), (400, 12), (20, 2), (20, 1)])
def test_the_most_evident_number_of_components(ours, rng, shape):
    for rank in range(8):
        x = rng.standard_normal(shape)
        x += rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
        expected = need("sklearn.decomposition").PCA("mle").fit(x).n_components_
        assert [ours.PCA("mle").fit(x * unit).n_components_ for unit in (1, 1e-30)] == [
            expected
        ] * 2


def test_estimators_follow_their_attributes(ours, rng):
    x, y = regression(rng)
    theirs = need("sklearn.linear_model").LinearRegression
    for target in (y, np.c_[y, -y]):
        fits = [
            kind().fit(x, target) for kind in (ours.LinearRegression, theirs, lambda: ours.PCR(4))
        ]
        for fit in fits:
            fit.intercept_ += 100
            fit.coef_[..., 0] = 0
        for fit in fits[::2]:
            assert_close(fit.predict(x), fits[1].predict(x), 1e-9)
            assert_close(fit.result_.predict(x), theirs().fit(x, target).predict(x), 1e-9)
    unfitted = ours.LinearRegression()
    unfitted.coef_, unfitted.intercept_ = np.arange(4.0), 2
    assert_close(unfitted.predict(x), x @ np.arange(4.0) + 2)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("name", ["components_", "mean_", "explained_variance_"])
def test_pca_follows_its_attributes(ours, rng, name, whiten):
    x = factors(rng, 100, 8)
    model, peer = (m.PCA(3, whiten=whiten).fit(x) for m in (ours, need("sklearn.decomposition")))
    for fitted in (model, peer):
        getattr(fitted, name)[0] *= 2 if name == "explained_variance_" else -1
    assert_close(model.transform(x), peer.transform(x), 0, 1e-9)
    assert_close(model.inverse_transform(x[:, :3]), peer.inverse_transform(x[:, :3]), 0, 1e-9)
    if not whiten:
        assert_close(model.score_samples(x), peer.score_samples(x), 1e-9)


def test_noise_variance_is_not_lost_in_the_total(ours):
    x = need("sklearn.datasets").load_breast_cancer().data.astype(np.float32)
    assert_close(ours.PCA(20).fit(x).noise_variance_, 2.369e-5, 1e-3)


@pytest.mark.parametrize("responses", [(), (1,), (3,)])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Ridge", {"alpha": 30}),
        ("Ridge", {"alpha": "each", "fit_intercept": False}),
        ("RidgeCV", {}),
        ("RidgeCV", {"alpha_per_target": True, "fit_intercept": False}),
        ("RidgeCV", {"store_cv_results": True}),
        ("RidgeCV", {"scoring": "r2", "store_cv_results": True, "alpha_per_target": True}),
        ("RidgeCV", {"cv": 4}),
    ],
    ids=str,
)
def test_ridge_is_a_drop_in(ours, rng, responses, name, parameters):
    x, weights = rng.standard_normal((60, 8)) + 1, rng.uniform(0.5, 2, 60)
    y = rng.standard_normal((60, *responses)) + x @ rng.standard_normal((8, *responses)) ** 3 / 4
    if responses == () and parameters.get("scoring"):
        # scikit-learn fails on this pair of options with a vector y.
        parameters = parameters | {"alpha_per_target": False}
    if parameters.get("alpha") == "each":
        parameters = parameters | {"alpha": np.array([5.0, 1, 5])[: np.prod(responses, dtype=int)]}
    parameters = parameters | ({"alphas": np.geomspace(0.1, 300, 9)} if name == "RidgeCV" else {})
    fit, peer = (
        getattr(module, name)(**parameters).fit(x, y, sample_weight=weights)
        for module in (ours, need("sklearn.linear_model"))
    )
    for attribute in {"coef_", "intercept_", "alpha_", "cv_results_"} & vars(peer).keys():
        assert_close(getattr(fit, attribute), getattr(peer, attribute), 1e-8)
    if name == "RidgeCV":
        assert_close(fit.best_score_, np.squeeze(peer.best_score_), 1e-8)
    assert_close(fit.predict(x), peer.predict(x), 1e-9)


@pytest.mark.filterwarnings("ignore:Maximum number of iterations")
@pytest.mark.parametrize("responses", [(), (1,), (3,)])
@pytest.mark.parametrize("scale", [True, False])
def test_pls_is_a_drop_in(ours, rng, responses, scale):
    x = factors(rng, 50, 9) + 3
    y = x @ rng.standard_normal((9, *responses)) + rng.standard_normal((50, *responses))
    fit, peer = (
        module.PLSRegression(3, scale=scale, tol=1e-28, max_iter=5000).fit(x, y)
        for module in (ours, need("sklearn.cross_decomposition"))
    )
    for name in (name for name in vars(peer) if name[0] in "xyci" and name[-1] == "_"):
        assert_close(getattr(fit, name), getattr(peer, name), 0, 1e-8)
    assert_close(fit.predict(x), peer.predict(x), 1e-9)
    scores = peer.transform(x, y)
    theirs = (*scores, *peer.inverse_transform(*scores))
    for a, b in zip((*fit.transform(x, y), *fit.inverse_transform(*scores)), theirs, strict=True):
        assert_close(a, b, 0, 1e-8)
    fit.intercept_ += 100
    assert_close(fit.predict(x), peer.predict(x) + 100, 1e-9)


def test_the_scores_of_y_in_float32(ours):
    x, y = need("sklearn.datasets").load_diabetes(return_X_y=True)
    peer = need("sklearn.cross_decomposition").PLSRegression(3).fit(x, y)
    assert_close(
        abs(ours.PLSRegression(3).fit(x.astype("f"), y).y_rotations_), abs(peer.y_rotations_), 1e-4
    )


def test_within_scikit_learns_own_machinery(ours, rng):
    (x, y), theirs = regression(rng), need("sklearn.linear_model")
    folds, groups = need("sklearn.model_selection").GroupKFold(3), np.arange(200) % 7

    def fitted(module):
        with need("sklearn").config_context(enable_metadata_routing=True):
            chosen = module.RidgeCV([1, 1e3], cv=folds).fit(x, y, groups=groups)
        robust = theirs.RANSACRegressor(module.LinearRegression(), random_state=0).fit(x, y)
        return np.r_[chosen.best_score_, robust.predict(x)]

    assert_close(fitted(ours), fitted(theirs), 1e-8)
    x[3, 1] = np.nan
    for estimator in (ours.PCA(), ours.Ridge()):
        with pytest.raises(ValueError, match="contains NaN.*imputer"):
            estimator.fit(x, y)


def test_a_positive_fit_that_is_not_unique_takes_weights_as_repeats(rng):
    estimator = need("eigenfit.sklearn").LinearRegression(positive=True)
    for _ in range(10):
        x, y, weights = rng.random((15, 30)), rng.random(15), rng.integers(0, 5, 15)
        repeated = estimator.fit(x.repeat(weights, axis=0), y.repeat(weights)).coef_
        assert_close(estimator.fit(x[::-1], y[::-1], weights[::-1]).coef_, repeated, 1e-7, 1e-9)


@pytest.mark.parametrize("least", [0.1, 1e-14, 0])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_penalty_for_each_of_many_targets(ours, rng, meats, least, intercept):
    x = meats[0][:, ::8]
    y = x @ rng.standard_normal((13, 6)) + rng.standard_normal((215, 6))
    alphas, weights = np.r_[3, least, 1, 2, 5, 8], rng.uniform(1, 2, 215)
    model = ours.Ridge(alphas, fit_intercept=intercept).fit(x, y, weights)
    for j, alpha in enumerate(alphas):
        alone = ef.ols(x, y[:, j], ridge=alpha, weights=weights, intercept=intercept)
        assert_close(model.coef_[j], alone.coef, 0, 1e-10 * np.linalg.norm(alone.coef))
        assert_close(model.intercept_[j], alone.intercept, 1e-10)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV", "PCA"])
def test_parameters_are_refused_where_scikit_learn_refuses_them(ours, rng, name):
    x, y = rng.standard_normal((30, 3)), rng.standard_normal(30)
    theirs = getattr(
        need("sklearn.decomposition" if name == "PCA" else "sklearn.linear_model"), name
    )
    for parameter in getattr(ours, name)().get_params():
        # While that one was being renamed, scikit-learn had None for its default.
        none = [None] * (parameter != "store_cv_results")
        for value in (*none, "nonsense", -1, 0, 2, 0.5, np.inf, object()):
            try:
                theirs(**{parameter: value}).fit(x, y)
            except (ValueError, TypeError) as error:
                if "parameter of" in str(error):
                    with pytest.raises(ValueError, match=f"'{parameter}' parameter of {name}"):
                        getattr(ours, name)(**{parameter: value}).fit(x, y)
            else:
                getattr(ours, name)(**{parameter: value}).fit(x, y)
