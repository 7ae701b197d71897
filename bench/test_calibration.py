"""Cross-validated PLS and ridge, and a model for each gene."""

import numpy as np
import pytest

import eigenfit as ef

from .problems import each_error, factor_data, installed, read, response

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])

FOLDS = 10


def tall(race):
    x = factor_data(race.size(100_000, 2000), race.size(300, 30))
    return x, response(x)


def pls_errors(x, y, held, max_k):
    """One response's PLS is least squares in a Krylov space, here kept orthonormal."""
    a = np.delete(x, held, axis=0)
    b = np.delete(y, held)
    rows = x[held] - a.mean(axis=0)
    values = y[held] - b.mean()
    a = a - a.mean(axis=0)
    b = b - b.mean()
    gram = a.T @ a
    products = a.T @ b
    basis = np.empty((x.shape[1], 0))
    errors = []
    direction = products
    for _ in range(max_k):
        basis = np.linalg.qr(np.c_[basis, direction])[0]
        coef = basis @ np.linalg.solve(basis.T @ gram @ basis, basis.T @ products)
        errors.append(np.mean((values - rows @ coef) ** 2))
        direction = gram @ basis[:, -1]
    return errors


def test_pls(race):
    x, y = tall(race)
    max_k = race.size(20, 5)
    folds = np.arange(len(x)) * FOLDS // len(x)
    reference = np.mean([pls_errors(x, y, folds == i, max_k) for i in range(FOLDS)], axis=0)

    def ikpls(algorithm, jobs):
        from ikpls.fast_cross_validation.numpy import PLS

        def error(actual, predicted):
            return ((actual - predicted) ** 2).mean(axis=(1, 2))

        model = PLS(algorithm, scale_X=False, scale_Y=False, copy=False)
        errors = model.cross_validate(x, y, max_k, folds, error, n_jobs=jobs, verbose=0)
        return np.mean(list(errors.values()), axis=0)

    ways = {"algorithm 1": (1, 1), "algorithm 2": (2, 1), "algorithm 2, processes": (2, -1)}
    peers = {f"ikpls, {name}": lambda way=way: ikpls(*way) for name, way in ways.items()}
    peers = peers if installed("ikpls") else {}
    race.target(list(peers), 2)
    race.run(
        f"PLS, {len(x):,} × {x.shape[1]}, ten folds, k up to {max_k}",
        lambda: ef.pls(x, y, "cv", folds=FOLDS, max_k=max_k).cv_mse,
        peers,
        error=each_error(reference),
        tolerance=1e-10,
    )


def test_leave_one_out_ridge(race):
    from sklearn.linear_model import RidgeCV

    x, y = tall(race)
    penalties = np.geomspace(1e-2, 1e6, 30)
    left, values, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    shares = values[:, None] ** 2 / (values[:, None] ** 2 + penalties)
    residuals = (y - y.mean())[:, None] - left @ (shares * (left.T @ y)[:, None])
    reference = ((residuals / (1 - 1 / len(x) - left**2 @ shares)) ** 2).mean(axis=0)

    def scikit_learn(mode):
        fit = RidgeCV(penalties, gcv_mode=mode, store_cv_results=True).fit(x, y)
        return fit.cv_results_.mean(axis=0)

    peers = {f"RidgeCV, {mode}": lambda mode=mode: scikit_learn(mode) for mode in ("auto", "svd")}
    race.target(list(peers), 10)
    race.run(
        f"leave-one-out ridge, {len(x):,} × {x.shape[1]}, 30 penalties",
        lambda: ef.ridge_cv(x, y, penalties).cv_mse,
        peers,
        error=each_error(reference),
        tolerance=1e-10,
    )


def moderated_pvalues(x, genes):
    """Smyth (2004), a gene at a time."""
    from scipy import optimize, special, stats

    fits = []
    for gene in genes.T:
        design = np.c_[np.ones(len(x)), x][~np.isnan(gene)]
        y = gene[~np.isnan(gene)]
        coef, squares = np.linalg.lstsq(design, y)[:2]
        fits.append((coef[1], np.linalg.inv(design.T @ design)[1, 1], squares[0], len(y) - 2))
    slope, unscaled, squares, df = np.array(fits).T
    logs = np.log(squares / 2) - special.digamma(df / 2)
    excess = logs.var(ddof=1) - special.polygamma(1, df / 2).mean()
    half = optimize.brentq(lambda h: special.polygamma(1, h) - excess, 1e-3, 1e6, xtol=1e-14)
    variance = (squares + 2 * np.exp(logs.mean() + special.digamma(half))) / (df + 2 * half)
    return 2 * stats.t.sf(abs(slope) / np.sqrt(unscaled * variance), df + 2 * half)


@pytest.mark.parametrize("series", ["cdc15_", ""], ids=["cdc15", "all"])
def test_genes_with_gaps(race, series):
    table = read("spellman_with_gaps.csv", index_col=0).filter(regex=f"^{series}")
    genes = table.to_numpy().T[:, : race.size(None, 300)]
    x = np.arange(table.shape[1])
    gaps = np.isnan(genes)
    whole = np.where(gaps, np.random.default_rng(0).normal(0, 0.4, gaps.shape), genes)
    patterns = np.unique(gaps, axis=1).shape[1]
    has_residuals = (~gaps).sum(axis=0) > 2

    def analysis(y, **options):
        fit = ef.ols(x, y, **options).moderated()
        return fit.adjusted_pvalue, fit.pvalue[0, has_residuals]

    race.target(["without gaps"], 1 / 5)
    race.run(
        f"{genes.shape[1]} genes on {len(x)} arrays, {patterns} patterns of gaps, moderated",
        lambda: analysis(genes, missing="per_response")[1],
        {},
        baselines={"without gaps": lambda: analysis(whole)},
        error=each_error(moderated_pvalues(x, genes[:, has_residuals])),
        tolerance=1e-9,
    )
