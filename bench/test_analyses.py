"""Whole analyses of real data."""

import numpy as np
import pytest

import eigenfit as ef

from . import peers
from .problems import each_error, read, spellman

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])


def test_many_responses(race):
    import scipy.special
    import scipy.stats
    import statsmodels.api as sm

    table, name = spellman()
    genes = table.expression[:, : race.size(None, 100)]
    design = sm.add_constant(table.time)
    reference = np.array([scipy.stats.linregress(table.time, gene).pvalue for gene in genes.T])

    def vectorised():
        t = table.time - table.time.mean()
        z = genes - genes.mean(axis=0)
        slope = t @ z / (t @ t)
        df = len(t) - 2
        squares = ((z - t[:, None] * slope) ** 2).sum(axis=0)
        return 2 * scipy.special.stdtr(df, -abs(slope) / np.sqrt(squares / df / (t @ t)))

    race.target(["statsmodels loop"], 100)
    race.run(
        f"p-values of {genes.shape[1]} {name} genes on time",
        lambda: ef.ols(table.time, genes).pvalue[0],
        {
            "statsmodels loop": lambda: np.array(
                [sm.OLS(g, design).fit().pvalues[1] for g in genes.T]
            ),
            peers.BY_HAND: vectorised,
        },
        error=each_error(reference),
        tolerance=1e-10,
    )


def test_cross_validated_pcr(race):
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    meats = read("meats.csv")
    max_k = race.size(20, 3)
    x = meats.filter(like="x_").to_numpy()
    y = meats["fat"].to_numpy()

    def search():
        grid = {"pca__n_components": range(1, max_k + 1)}
        model = make_pipeline(PCA(svd_solver="full"), LinearRegression())
        found = GridSearchCV(model, grid, cv=10, scoring="neg_mean_squared_error").fit(x, y)
        return -found.cv_results_["mean_test_score"]

    def by_hand():
        errors = []
        for held in np.array_split(np.arange(len(x)), 10):
            a = np.delete(x, held, axis=0)
            b = np.delete(y, held)
            left, values, right = np.linalg.svd(a - a.mean(axis=0), full_matrices=False)
            terms = (x[held] - a.mean(axis=0)) @ right[:max_k].T * (b @ left / values)[:max_k]
            errors.append(((terms.cumsum(axis=1) + b.mean() - y[held, None]) ** 2).mean(axis=0))
        return np.mean(errors, axis=0)

    race.target(["GridSearchCV"], 40)
    race.run(
        f"cross-validated PCR of the meat spectra, 10 folds, k up to {max_k}",
        lambda: ef.pcr(x, y, "cv", folds=10, max_k=max_k).cv_mse,
        {"GridSearchCV": search, peers.BY_HAND: by_hand},
        error=each_error(search()),
        tolerance=1e-8,
    )


def test_number_of_components(race):
    n, p = race.size((1200, 2100), (120, 210))
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((n, 4)) * [100, 10, 3, 1]
    x = scores @ rng.standard_normal((4, p)) + 0.5 * rng.standard_normal((n, p))

    race.target(["eigenfit.pca, every component"], 0.1)
    race.run(
        f"the number of components of {n} × {p}, with four factors",
        lambda: ef.choose_k(x),
        {},
        error=lambda k: abs(k - 4),
        tolerance=0.5,
        baselines={"eigenfit.pca, every component": lambda: ef.pca(x).components},
    )


def test_gaps(race):
    from statsmodels.multivariate.pca import PCA

    full = read("spellman_with_gaps.csv", index_col=0).to_numpy()[: race.size(None, 1000)]
    hidden = (np.random.default_rng(0).random(full.shape) < 0.05) & ~np.isnan(full)
    kept = (~np.isnan(full) & ~hidden).sum(axis=1) >= 10
    full = full[kept]
    hidden = hidden[kept]
    x = np.where(hidden, np.nan, full)

    def fill_em():
        return PCA(x, ncomp=10, missing="fill-em")._adjusted_data

    def error(filled):
        return np.sqrt(np.mean((filled - full)[hidden] ** 2))

    race.target(["statsmodels fill-em"], 2)
    race.run(
        f"imputing Spellman, {len(x)} × 77, k = 10 (error: RMSE of hidden cells)",
        lambda: ef.impute(x, 10),
        {"statsmodels fill-em": fill_em},
        error=error,
        tolerance=error(fill_em()),
    )
