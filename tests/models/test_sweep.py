"""Every statistical function on every real table, against plain references.

The references use an SVD or a QR decomposition in float64, so a result is compared only as far as
they can be trusted.
"""

import numpy as np
import pytest

import eigenfit as ef
from tests import nist
from tests.examples import svd_pca
from tests.libraries import assert_close, need

EMBEDDED = ["breast_cancer", "diabetes", "digits", "iris", "linnerud", "wine"]
TABLES = ["gasoline", "meats", "penguins", "spellman", "spellman_with_gaps", "Longley", *EMBEDDED]
pytestmark = [
    pytest.mark.filterwarnings("ignore::eigenfit.RankWarning"),
    pytest.mark.parametrize("dtype", [np.float64, np.float32]),
    pytest.mark.parametrize("name", TABLES),
]


@pytest.fixture
def table(name, dtype, request):
    """Predictors and a response."""
    if name in EMBEDDED:
        options = {"scaled": False} if name == "diabetes" else {}
        x, y = getattr(need("sklearn.datasets"), f"load_{name}")(return_X_y=True, **options)
        y = y.reshape(len(x), -1)[:, 0]
    elif name == "Longley":
        problem = nist.load(request.getfixturevalue("data_folder"), name)
        x, y = problem.x, problem.y
    elif name == "spellman_with_gaps":
        path = request.getfixturevalue("data_folder") / f"{name}.csv"
        genes = need("pandas").read_csv(path, index_col=0).to_numpy()
        genes = genes[np.isfinite(genes[:, 4:]).all(axis=1), 4:][:700]
        x, y = genes[:, 1:], genes[:, 0]
    else:
        data = request.getfixturevalue(name)
        x, y = (
            (np.c_[data.heart_rate, data.vo2], data.vo2 / data.heart_rate)
            if name == "penguins"
            else data[:2]
        )
    return x.astype(dtype), y.astype(dtype)


def tolerance(dtype):
    return 1e-7 if dtype == np.float64 else 1e-3


def some_ks(most):
    return sorted({k for k in (1, 2, 5, 10) if k <= most} | {min(most, 20)})


def varying(x):
    return x[:, np.ptp(x, axis=0) > 0]


@pytest.mark.parametrize("scale", [False, True])
def test_pca(table, dtype, scale):
    x, rtol = varying(table[0]), tolerance(dtype)
    variances, components = svd_pca(x, scale=scale)
    z = x - x.mean(axis=0, dtype=float)
    z /= z.std(axis=0, ddof=1) if scale else 1
    whole, real = (
        ef.pca(x, scale=scale),
        variances > (1e-14 if dtype == np.float64 else 1e-12) * variances[0],
    )
    assert_close(whole.explained_variance[real], variances[real], rtol)
    assert_close(ef.moments(x).pca(scale=scale).explained_variance[real], variances[real], rtol)
    assert_close(
        ef.covariance(x[:, :50]), np.cov(x[:, :50], rowvar=False), rtol, rtol * x.var(0).min()
    )
    for k in some_ks(real.sum() - 1):
        model, scores = ef.pca(x, k, scale=scale), z @ components[:k].T
        assert_close(model.t2(x), (scores**2 / variances[:k]).sum(axis=1), 10 * rtol, rtol)
        q = ((z - scores @ components[:k]) ** 2).sum(axis=1)
        assert_close(model.q(x), q, 10 * rtol, rtol * q.mean())
        if not scale:
            noise = variances[k:].sum() / (min(x.shape) - k)
            assert_close(need("eigenfit.sklearn").PCA(k).fit(x).noise_variance_, noise, 10 * rtol)
    for share in (0.5, 0.9, 0.999):
        k = 1 + np.searchsorted(variances.cumsum() / variances.sum(), share)
        assert len(ef.pca(x, variance=share, scale=scale).components) == k


def test_pca_from_covariance(table, dtype):
    matrix = np.cov(table[0][:, :400], rowvar=False).astype(dtype)
    expected = np.linalg.eigvalsh(matrix.astype(float))[::-1]
    floor = (1e-14 if dtype == np.float64 else 1e-6) * expected[0]
    for k in (*some_ks(len(matrix)), None):
        for solver in ("eigh", "krylov"):
            model = ef.pca_from_covariance(matrix, k, solver=solver)
            assert_close(model.explained_variance, expected[:k], tolerance(dtype), floor)


@pytest.mark.parametrize("weighted", [False, True])
def test_regression(table, dtype, weighted, rng):
    x, y = table
    x = varying(x[:, :: -(-x.shape[1] // min(60, len(x) // 3)) if x.shape[1] > 64 else 1])
    (n, p), rtol = x.shape, tolerance(dtype)
    weights = rng.uniform(0.5, 2, n).astype(dtype) if weighted else None
    roots, clusters = (
        np.sqrt(np.ones(n) if weights is None else weights, dtype=float),
        np.arange(n) % 13,
    )
    design = np.c_[x - x.mean(axis=0, dtype=float), np.ones(n)] * roots[:, None]
    q, r = np.linalg.qr(design)
    influence, residuals = np.linalg.solve(r, q.T)[:p], y * roots - q @ (q.T @ (y * roots))
    coef, free, df = influence @ (y * roots), 1 - (q * q).sum(axis=1), n - p - 1
    sigma, alone = np.sqrt(residuals @ residuals / df), free < 1e-9
    free[alone] = np.nan

    def lost_without(rows):
        values, vectors = np.linalg.eigh(q[rows].T @ q[rows])
        directions = np.linalg.solve(r, vectors[:, values > 1 - 1e-9])[:p]
        return np.linalg.norm(directions, axis=1) > 1e-6 * np.linalg.norm(influence, axis=1)

    scores = influence * residuals
    by_cluster = np.stack([scores[:, clusters == g].sum(axis=1) for g in range(13)], axis=1)
    by_row = np.where(lost_without(alone), np.nan, 1)
    cluster_factor = np.where(
        np.any([lost_without(clusters == g) for g in range(13)], axis=0), np.nan, 1
    )
    variances = {
        "classical": (influence**2).sum(axis=1) * sigma**2,
        "hc0": (scores**2).sum(axis=1) * by_row,
        "hc1": (scores**2).sum(axis=1) * by_row * n / df,
        "hc2": np.nansum(scores**2 / free, axis=1) * by_row,
        "hc3": np.nansum(scores**2 / free**2, axis=1) * by_row,
        "cluster": (by_cluster**2).sum(axis=1) * cluster_factor * 13 / 12 * (n - 1) / df,
    }
    for kind, expected in variances.items():
        labels = clusters if kind == "cluster" else None
        fit = ef.ols(x, y, weights=weights, cov_type=kind, clusters=labels)
        assert_close(fit.coef, coef, rtol, rtol * np.sqrt(variances["classical"]).min())
        assert_close(fit.stderr, np.sqrt(expected), rtol)

    fit, total = ef.ols(x, y, weights=weights), np.cov(y, aweights=roots**2, ddof=0) * roots @ roots
    assert_close(fit.r2, 1 - df * sigma**2 / total, rtol)
    assert_close(fit.fvalue, (total / sigma**2 - df) / p, rtol)
    internal = residuals / sigma / np.sqrt(free)
    # Methods compute in the model's type, so float32 loses digits to the condition number.
    loose = max(rtol, 10 * np.finfo(dtype).eps * fit.condition)
    external = internal * np.sqrt((df - 1) / (df - internal**2))
    assert_close(fit.studentized_residuals(x, y, weights=weights), external, 10 * loose, 10 * loose)
    cook = internal**2 * (1 - free) / free / (p + 1)
    assert_close(
        fit.cooks_distance(x, y, weights=weights), cook, 10 * loose, loose * np.nanmax(cook)
    )
    width = np.ptp(fit.predict_interval(x, kind="confidence"), axis=1) * roots
    t = need("scipy.stats").t.ppf(0.975, df)
    assert_close(width, 2 * t * sigma * np.linalg.norm(q, axis=1), 10 * loose)


@pytest.mark.parametrize("ridge", [1e-3, 1, 1e3])
def test_ridge(table, dtype, ridge):
    x, y = table
    left, values, right = np.linalg.svd(x - x.mean(axis=0, dtype=float), full_matrices=False)
    effects = left.T @ (y - y.mean(dtype=float))
    coef, fit = right.T @ (values / (values**2 + ridge) * effects), ef.ols(x, y, ridge=ridge)
    assert np.linalg.norm(fit.coef - coef) < tolerance(dtype) / 10 * np.linalg.norm(coef)
    explained = effects**2 @ (values**2 * (values**2 + 2 * ridge) / (values**2 + ridge) ** 2)
    assert_close(fit.r2, explained / y.var(dtype=float) / len(y), tolerance(dtype))


def held_out_scores(x, train, scale):
    """The scores of every row and the standardised rows, from the training rows alone."""
    z = x - x[train].mean(axis=0, dtype=float)
    if scale:
        deviations = z[train].std(axis=0, ddof=1)
        z /= np.where(np.ptp(x[train], axis=0) > 0, deviations, z.std(axis=0, ddof=1))
    return z @ np.linalg.svd(z[train], full_matrices=False)[2].T, z


@pytest.mark.parametrize("scale", [False, True])
def test_calibration_and_limits(table, dtype, scale):
    x, y = varying(table[0]), table[1].astype(float)
    folds, rtol = np.arange(len(x)) % 5, 10 * tolerance(dtype)
    most = min(x.shape[1], 10)
    errors, residuals = np.zeros((5, most)), np.zeros((len(x), most))
    t2 = np.zeros((len(x), most))
    for fold in range(5):
        train = folds != fold
        scores, z = held_out_scores(x, train, scale)
        whitened = scores[:, :most] / scores[train, :most].std(axis=0, ddof=1)
        t2[~train] = np.cumsum(whitened[~train] ** 2, axis=1)
        for k in range(1, most + 1):
            coef = np.linalg.lstsq(scores[train, :k], y[train] - y[train].mean())[0]
            errors[fold, k - 1] = np.mean((y - y[train].mean() - scores[:, :k] @ coef)[~train] ** 2)
            residuals[~train, k - 1] = ((z**2).sum(axis=1) - (scores[:, :k] ** 2).sum(axis=1))[
                ~train
            ]
    fit = ef.pcr(x, table[1], "cv", scale=scale, folds=folds, max_k=most)
    assert_close(fit.cv_mse, errors.mean(axis=0), rtol)
    scores = held_out_scores(x, slice(None), scale)[0][:, : fit.k]
    fitted = y.mean() + scores @ np.linalg.lstsq(scores, y - y.mean())[0]
    assert_close(fit.predict(x), fitted, 0, rtol * y.std())
    for k in some_ks(most - 1):
        limits = ef.outlier_limits(x, k, 0.9, scale=scale, groups=folds)
        assert 0 <= np.mean(residuals[:, k - 1] > limits.q) < 0.2
        assert np.quantile(residuals[:, k - 1], 0.8) < limits.q < 10 * residuals[:, k - 1].max()
        assert np.quantile(t2[:, k - 1], 0.8) < limits.t2 < 10 * t2[:, k - 1].max()


def test_choose_k(table, rng):
    x = table[0][:600, :300]
    assert ef.choose_k(x, permutations=19) >= 1
    assert ef.choose_k(x, scale=True, permutations=19) >= 1
    assert ef.choose_k(rng.permuted(x, axis=0)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("scale", [False, True])
def test_impute(table, dtype, scale, rng):
    x = varying(table[0])[:600, :500]
    # A small table is hidden several times, so that a few unlucky cells cannot decide.
    masks = rng.random((-(-1500 // x.size), *x.shape)) < 0.07
    masks[masks.all(axis=-1)] = False
    deviations = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    ks = range(1, min(len(x) - 1, x.shape[1], 11))
    for k in ks if dtype == np.float64 else ks[::4]:
        ours = means = 0
        for hidden in masks[: None if k < 4 else 5]:
            gapped = np.where(hidden, np.nan, x)
            ours += np.sum(((ef.impute(gapped, k, scale=scale) - x) / deviations) ** 2)
            means += np.sum(((np.nanmean(gapped, axis=0) - x) / deviations)[hidden] ** 2)
        assert ours < means, k
