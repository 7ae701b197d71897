"""One tall table with the options that real data needs, and a fitted model applied to it."""

import numpy as np
import pytest

import eigenfit as ef

from . import peers
from .problems import centred, each_error, factor_data, norm_error, response, slopes

COLUMNS = 20
CLUSTERS = 5000
K = 5

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])


@pytest.fixture
def table(race):
    x = factor_data(race.size(1_000_000, 20_000), COLUMNS)
    return x, response(x), np.random.default_rng(2)


def weighted_slopes(x, y, weights):
    z = (x - weights @ x / weights.sum()) * np.sqrt(weights)[:, None]
    return np.linalg.solve(z.T @ z, z.T @ (y * np.sqrt(weights)))


@pytest.mark.parametrize("option", ["weighted", "dropping rows with gaps", "from a pandas frame"])
def test_ols(race, lane, table, option):
    import pandas as pd

    x, y, generator = table
    given = x
    options = {}
    weights = np.ones(len(x))
    if option == "weighted":
        weights = options["weights"] = generator.uniform(0.5, 2, len(x))
        by_hand = lambda: weighted_slopes(x, y, weights)  # noqa: E731
    elif option == "from a pandas frame":
        given = pd.DataFrame(x).add_prefix("x")
        by_hand = lambda: peers.normal_equations(given.to_numpy(), y)  # noqa: E731
    else:
        given = x.copy()
        options["missing"] = "drop"
        weights[generator.random(len(x)) < 0.01] = 0
        given[weights == 0, 3] = np.nan

        def by_hand():
            kept = ~np.isnan(given.sum(axis=1))
            return peers.normal_equations(given[kept], y[kept])

    def fit():
        return ef.ols(given, y, **options).coef

    race.target(["x.T @ x"], 1.3)
    race.one_pass(fit, x, x.size * COLUMNS)
    race.run(
        f"ols, {len(x):,} × {COLUMNS}, {option}",
        fit,
        {peers.BY_HAND: by_hand},
        baselines=peers.bare_product(x),
        error=norm_error(weighted_slopes(x, y, weights)),
        tolerance=lane.contract.coef_error,
    )


@pytest.mark.parametrize("errors", ["HC1", f"{CLUSTERS} clusters"])
def test_robust_errors(race, lane, table, errors):
    import statsmodels.api as sm

    x, y, generator = table
    n, p = x.shape
    labels = generator.integers(race.size(CLUSTERS, 50), size=len(x))
    ours = {"cov_type": "hc1"}
    theirs = {"cov_type": "HC1"}
    if errors != "HC1":
        ours = {"clusters": labels}
        theirs = {"cov_type": "cluster", "cov_kwds": {"groups": labels}}

    def by_hand():
        z = centred(x)
        bread = np.linalg.inv(z.T @ z)
        scores = z * (y - y.mean() - z @ (bread @ (z.T @ y)))[:, None]
        factor = n / (n - p - 1)
        if errors != "HC1":
            scores = np.column_stack([np.bincount(labels, column) for column in scores.T])
            factor = len(scores) / (len(scores) - 1) * (n - 1) / (n - p - 1)
        return np.sqrt(factor * np.diag(bread @ (scores.T @ scores) @ bread))

    def fit():
        return ef.ols(x, y, **ours).stderr

    race.target(["x.T @ x"], 0.5)
    race.one_pass(fit, x, x.size * COLUMNS)
    race.run(
        f"ols, {n:,} × {p}, standard errors for {errors}",
        fit,
        {
            peers.BY_HAND: by_hand,
            "statsmodels": lambda: sm.OLS(y, sm.add_constant(x)).fit(**theirs).bse[1:],
        },
        baselines=peers.bare_product(x),
        error=each_error(by_hand()),
        tolerance=lane.contract.coef_error,
    )


def test_predict(race, lane, table):
    x, y, _ = table
    fit = ef.ols(x, y)
    coef = slopes(x, y)
    race.target(["x @ coef"], 1)
    race.one_pass(None, x, 2 * x.size)
    race.run(
        f"predict, {len(x):,} × {COLUMNS}",
        lambda: fit.predict(x),
        {peers.BY_HAND: lambda: x @ fit.coef + fit.intercept},
        baselines={"x @ coef": lambda: x @ coef},
        error=norm_error(centred(x) @ coef + y.mean()),
        tolerance=lane.contract.coef_error,
    )


def test_transform(race, lane, table):
    from sklearn.decomposition import PCA

    x = table[0]
    ours = ef.pca(x, K)
    theirs = PCA(K).fit(x)
    axes = ours.components.T.copy()
    error = norm_error((centred(x) @ theirs.components_.T).ravel())

    def by_hand():
        scores = x @ axes
        scores -= ours.mean @ axes
        return scores

    race.target(["scikit-learn"], 2)
    race.one_pass(None, x, 2 * K * x.size)
    race.run(
        f"transform, k = {K}, {len(x):,} × {COLUMNS}",
        lambda: ours.transform(x),
        {"scikit-learn": lambda: theirs.transform(x), peers.BY_HAND: by_hand},
        error=lambda scores: error(scores.ravel()),
        tolerance=lane.contract.variance_error,
    )
