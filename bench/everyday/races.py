"""The calls. Each takes a table, and gives a race or `None` if it does not apply.

A contestant is a function of x and y. A peer that has several solvers enters with each.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import cross_decomposition, decomposition, linear_model, model_selection, preprocessing
from sklearn.covariance import empirical_covariance
from sklearn.feature_selection import r_regression
from statsmodels.regression.rolling import RollingOLS

import eigenfit as ef
import eigenfit.sklearn as ours
from bench.problems import installed

from . import references as right

CALLS = {}
FOLDS = 10
LAGS = 4
PENALTIES = np.geomspace(1e-3, 1e3, 13)
# The contract's range of variances, as a share of the first.
VARIANCE_RANGE = {"float64": 1e-12, "float32": 1e-6}
# A formula names every column.
MAX_FORMULA_COLUMNS = 40
# Windows are for a few regressors, with this many rows for each.
MAX_WINDOW_COLUMNS = 13
ROWS_PER_TERM = 10


class Race(NamedTuple):
    ours: Callable
    peers: Mapping[str, Callable]
    error: Callable | None
    """`None` where no other library has the same method, and the call is only timed."""


def call(name, is_unpenalised=False):
    def register(function):
        def if_covered(table):
            return None if table.is_beyond_float32 else function(table)

        CALLS[name] = if_covered if is_unpenalised else function
        return function

    return register


# Least squares


def _lstsq(driver):
    def fit(x, y):
        x, y = np.asarray(x), np.asarray(y)
        # Columns that differ only by rounding would otherwise count as independent.
        least = 100 * np.finfo(x.dtype).eps
        return scipy.linalg.lstsq(x - x.mean(axis=0), y - y.mean(), least, lapack_driver=driver)[0]

    return fit


def _linear_regression(weights=None):
    def with_options(**options):
        model = linear_model.LinearRegression
        return lambda x, y: model(**options).fit(x, y, sample_weight=weights).coef_

    return {"LinearRegression": with_options(), "LinearRegression, tol": with_options(tol=1e-13)}


def _slope_error(table, **options):
    return right.slope_error(right.slopes(*table.exact, **options), *table.exact)


def _statsmodels(x, y, **options):
    return sm.OLS(y, sm.add_constant(x, has_constant="add")).fit(**options)


@call("ols", is_unpenalised=True)
def ols(table):
    peers = _linear_regression() | {f"lstsq, {name}": _lstsq(name) for name in ("gelsd", "gelsy")}
    return Race(lambda x, y: ef.ols(x, y).coef, peers, _slope_error(table))


@call("ols, weights", is_unpenalised=True)
def weighted(table):
    weights = table.weights
    error = _slope_error(table, weights=weights)
    return Race(lambda x, y: ef.ols(x, y, weights=weights).coef, _linear_regression(weights), error)


def _ridges():
    def with_solver(solver):
        return lambda x, y: linear_model.Ridge(1.0, solver=solver).fit(x, y).coef_

    return {f"Ridge, {solver}": with_solver(solver) for solver in ("cholesky", "svd")}


@call("ols, ridge")
def ridge(table):
    return Race(lambda x, y: ef.ols(x, y, ridge=1.0).coef, _ridges(), _slope_error(table, ridge=1))


def _with_errors(table, kind, own, theirs):
    if not (table.is_tall and right.has_full_rank(table.exact[0])):
        return None
    reference = right.standard_errors(*table.exact, kind, table.groups, LAGS * (kind == "hac"))

    def with_method(method):
        return lambda x, y: np.asarray(_statsmodels(x, y, method=method, **theirs).bse)[1:]

    peers = {f"statsmodels, {method}": with_method(method) for method in ("pinv", "qr")}
    return Race(lambda x, y: ef.ols(x, y, **own).stderr, peers, right.each_error(reference))


@call("ols, standard errors", is_unpenalised=True)
def classical(table):
    return _with_errors(table, "classical", {}, {})


@call("ols, HC1", is_unpenalised=True)
def hc1(table):
    return _with_errors(table, "hc1", {"cov_type": "hc1"}, {"cov_type": "HC1"})


@call("ols, HC3", is_unpenalised=True)
def hc3(table):
    return _with_errors(table, "hc3", {"cov_type": "hc3"}, {"cov_type": "HC3"})


@call("ols, clusters", is_unpenalised=True)
def clustered(table):
    x = table.exact[0]
    without = (x[table.groups != g] for g in np.unique(table.groups)) if len(x) < 1000 else ()
    if not all(map(right.has_full_rank, without)):
        # A term that one cluster decides has no error, though statsmodels gives it one.
        return None
    theirs = {"cov_type": "cluster", "cov_kwds": {"groups": table.groups}}
    return _with_errors(table, "cluster", {"clusters": table.groups}, theirs)


@call("ols, Newey–West", is_unpenalised=True)
def serial(table):
    theirs = {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS, "use_correction": True}}
    return _with_errors(table, "hac", {"lags": LAGS}, theirs)


@call("ols, predict", is_unpenalised=True)
def predict(table):
    x, y = table.exact
    reference = right.centred(x) @ right.slopes(x, y) + y.mean()
    fit = ef.ols(*table.given)
    peer = linear_model.LinearRegression(tol=1e-13).fit(*table.given)
    wide = linear_model.LinearRegression(tol=1e-13).fit(*(a.astype(float) for a in table.given))
    peers = {"LinearRegression": lambda x, _: peer.predict(x)}
    peers["LinearRegression, fitted in float64"] = lambda x, _: wide.predict(x)
    return Race(lambda x, _: fit.predict(x), peers, right.norm_error(reference))


def _formula(table):
    is_suited = table.is_frame and table.is_tall and table.shape[1] <= MAX_FORMULA_COLUMNS
    if is_suited and right.has_full_rank(table.exact[0]):
        return "y ~ " + " + ".join(table.given[0].columns)
    return None


def _feols(formula, data):
    import pyfixest

    return pyfixest.feols(formula, data, vcov="iid", collin_tol=1e-14).se().to_numpy()


@call("lm", is_unpenalised=True)
def by_formula(table):
    if (formula := _formula(table)) is None:
        return None
    peers = {"statsmodels": lambda x, y: smf.ols(formula, x.assign(y=y)).fit().bse.to_numpy()[1:]}
    if installed("pyfixest"):
        peers["pyfixest"] = lambda x, y: _feols(formula, x.assign(y=y))[1:]
    error = right.each_error(right.standard_errors(*table.exact, "classical"))
    return Race(lambda x, y: ef.lm(formula, x.assign(y=y)).stderr, peers, error)


@call("lm, anova", is_unpenalised=True)
def anova(table):
    if (formula := _formula(table)) is None:
        return None
    t = right.slopes(*table.exact) / right.standard_errors(*table.exact, "classical")

    def theirs(x, y):
        return sm.stats.anova_lm(smf.ols(formula, x.assign(y=y)).fit(), typ=2)["F"].to_numpy()

    def own(x, y):
        return ef.lm(formula, x.assign(y=y)).anova()["fvalue"].to_numpy()

    return Race(own, {"statsmodels": theirs}, right.each_error(t**2, 1e-3))


@call("lm, absorbed", is_unpenalised=True)
def absorbed(table):
    groups = table.groups
    x, y = (right.within(values, groups) for values in table.exact)
    has_rows = len(x) > x.shape[1] + groups.max() + 5
    is_varied = has_rows and np.all(x.std(axis=0) > 1e-6 * table.exact[0].std(axis=0))
    if not (is_varied and (formula := _formula(table)) and right.has_full_rank(x)):
        return None

    def data(x, y):
        return x.assign(y=y, g=groups)

    def indicators(x, y):
        return smf.ols(f"{formula} + C(g)", data(x, y)).fit().bse.to_numpy()[-x.shape[1] :]

    peers = {"statsmodels": indicators} if len(x) < 10_000 or not installed("pyfixest") else {}
    if installed("pyfixest"):
        peers["pyfixest"] = lambda x, y: _feols(f"{formula} | g", data(x, y))
    error = right.each_error(right.standard_errors(x, y, "classical", absorbed=groups.max()))
    return Race(lambda x, y: ef.lm(f"{formula} | g", data(x, y)).stderr, peers, error)


@call("ols, by", is_unpenalised=True)
def by_groups(table):
    groups = np.arange(len(table.x)) % 7
    x, y = table.exact
    if not all(len(x) > 21 * x.shape[1] and right.has_full_rank(x[groups == g]) for g in range(7)):
        return None
    spreads = x.std(axis=0)
    reference = np.array([right.slopes(x[groups == g], y[groups == g]) for g in range(7)])

    def in_turn(fit):
        return lambda x, y: [fit(x[groups == g], y[groups == g]) for g in range(7)]

    peers = {"LinearRegression": in_turn(_linear_regression()["LinearRegression, tol"])}
    peers["lstsq, gelsy"] = in_turn(_lstsq("gelsy"))
    error = right.norm_error(reference * spreads)
    return Race(lambda x, y: ef.ols(x, y, by=groups).coef, peers, lambda b: error(b * spreads))


@call("ols, window", is_unpenalised=True)
def rolling(table):
    x, y = table.exact
    n, p = x.shape
    window = ROWS_PER_TERM * (p + 1)
    ends = range(window, n + 1, max(1, n // 20))
    pieces = [(x[end - window : end], y[end - window : end]) for end in ends]
    if p > MAX_WINDOW_COLUMNS or not pieces or not all(right.has_full_rank(x) for x, _ in pieces):
        return None
    spreads = x.std(axis=0)
    error = right.norm_error(np.array([right.slopes(*piece) for piece in pieces]) * spreads)

    def theirs(x, y):
        return np.asarray(RollingOLS(y, sm.add_constant(x), window).fit(params_only=True).params)

    def own(x, y):
        return ef.ols(x, y, window=window, min_rows=window).coef

    peers = {"RollingOLS": theirs} if n < 10_000 else {}
    return Race(own, peers, lambda b: error(b[np.array(ends) - 1, -p:] * spreads))


@call("lm, pairs of means", is_unpenalised=True)
def pairs_of_means(table):
    groups = np.arange(len(table.x)) % 3
    x = np.c_[table.exact[0], groups == 1, groups == 2]
    if not ((formula := _formula(table)) and len(x) > 2 * x.shape[1] and right.has_full_rank(x)):
        return None
    formula += " + C(g)"
    second, third = right.slopes(x, table.exact[1])[-2:]

    def theirs(x, y):
        fit = smf.ols(formula, x.assign(y=y, g=groups)).fit()
        return fit.t_test_pairwise("C(g)").result_frame["coef"].to_numpy()

    def own(x, y):
        pairs = ef.lm(formula, x.assign(y=y, g=groups)).means("g").pairwise()
        return -pairs.table()["estimate"].to_numpy()

    def error(found):
        """In y's deviation, since tiling can make the differences zero."""
        return np.max(abs(found - [second, third, third - second])) / table.exact[1].std()

    return Race(own, {"statsmodels": theirs}, error)


# Principal components


def _sklearn_pca(table, k, prepare=lambda x: x):
    solvers = ["full", *["covariance_eigh"] * (table.shape[1] <= 2 * table.shape[0])]
    if isinstance(k, int) and 10 * k < min(table.shape):
        solvers += ["randomized", "arpack"]

    def with_solver(solver):
        model = decomposition.PCA(k, svd_solver=solver, random_state=0)
        return lambda x, _: model.fit(prepare(x)).explained_variance_

    return {f"PCA, {solver}": with_solver(solver) for solver in solvers}


def _variance_error(table, reference):
    return right.each_error(reference, VARIANCE_RANGE[table.x.dtype.name])


def _few(table):
    return max(1, min(5, table.shape[1] // 2))


@call("pca")
def every_component(table):
    error = _variance_error(table, right.variances(table.exact[0]))
    return Race(lambda x, _: ef.pca(x).explained_variance, _sklearn_pca(table, None), error)


@call("pca, a few")
def few_components(table):
    k = _few(table)
    error = _variance_error(table, right.variances(table.exact[0]))
    return Race(lambda x, _: ef.pca(x, k).explained_variance, _sklearn_pca(table, k), error)


@call("pca, scaled")
def scaled(table):
    k = _few(table)
    n = len(table.x)
    error = _variance_error(table, right.variances(table.exact[0], scale=True))
    theirs = _sklearn_pca(table, k, lambda x: preprocessing.StandardScaler().fit_transform(x))
    # Its scaler divides by n, and its PCA by n - 1.
    peers = {name: lambda x, y, fit=fit: fit(x, y) * (n - 1) / n for name, fit in theirs.items()}
    return Race(lambda x, _: ef.pca(x, k, scale=True).explained_variance, peers, error)


@call("pca, by variance")
def by_variance(table):
    error = _variance_error(table, right.variances(table.exact[0]))
    peers = _sklearn_pca(table, 0.95)
    return Race(lambda x, _: ef.pca(x, variance=0.95).explained_variance, peers, error)


@call("pca, transform")
def transform(table):
    k = _few(table)
    model = ef.pca(table.given[0], k)
    peer = decomposition.PCA(k, svd_solver="full").fit(table.given[0])
    left, values, _ = np.linalg.svd(right.centred(table.exact[0]), full_matrices=False)
    error = right.norm_error(abs(left[:, :k] * values[:k]))
    peers = {"PCA": lambda x, _: peer.transform(x)}
    return Race(lambda x, _: model.transform(x), peers, lambda scores: error(abs(scores)))


@call("pca, correlations")
def correlations(table):
    k = _few(table)
    z = right.centred(table.exact[0])
    if not np.ptp(table.exact[0], axis=0).all():
        return None
    scores = np.linalg.svd(z, full_matrices=False)[0][:, :k]
    error = right.norm_error(abs(z.T @ scores) / np.linalg.norm(z, axis=0)[:, None])
    model = ef.pca(table.given[0], k)
    peer = decomposition.PCA(k, svd_solver="full").fit(table.given[0])

    def theirs(x, _):
        return np.stack([r_regression(x, column) for column in peer.transform(x).T], axis=1)

    return Race(
        lambda x, _: model.correlations(x), {"r_regression": theirs}, lambda r: error(abs(r))
    )


@call("covariance")
def covariance(table):
    z = right.centred(table.exact[0])
    n = len(z)
    peers = {"empirical_covariance": lambda x, _: empirical_covariance(x) * (n / (n - 1))}
    peers["np.cov"] = lambda x, _: np.cov(x, rowvar=False)
    return Race(lambda x, _: ef.covariance(x), peers, right.norm_error(z.T @ z / (n - 1)))


@call("pca_from_covariance")
def from_covariance(table):
    if table.is_frame or len(table.x) > 10_000:
        return None
    k = _few(table)
    p = table.shape[1]
    z = right.centred(table.exact[0])
    matrix = (z.T @ z / (len(z) - 1)).astype(table.x.dtype)
    error = _variance_error(table, right.variances(z))

    def subset(*_):
        return scipy.linalg.eigh(matrix, subset_by_index=(p - k, p - 1))[0][::-1]

    def iterated(*_):
        return scipy.sparse.linalg.eigsh(matrix, k)[0][::-1]

    peers = {"eigh, subset": subset} if p < 1000 else {}
    peers |= {"eigsh": iterated} if p > 20 * k else {}
    return Race(lambda *_: ef.pca_from_covariance(matrix, k).explained_variance, peers, error)


@call("moments, in ten chunks")
def streamed(table):
    n, p = table.shape
    if table.is_frame or n < 10 * max(p, 2):
        return None

    def own(x, _):
        return ef.moments(iter(np.array_split(x, 10))).pca().explained_variance

    def theirs(x, _):
        model = decomposition.IncrementalPCA()
        for chunk in np.array_split(x, 10):
            model.partial_fit(chunk)
        return model.explained_variance_

    error = _variance_error(table, right.variances(table.exact[0]))
    return Race(own, {"IncrementalPCA": theirs}, error)


# Calibration


@call("pcr")
def pcr(table):
    k = _few(table)

    def with_solver(solver):
        def fit(x, y):
            model = decomposition.PCA(k, svd_solver=solver)
            scores = model.fit_transform(x)
            return model.components_.T @ linear_model.LinearRegression().fit(scores, y).coef_

        return fit

    solvers = ["full", *["covariance_eigh"] * table.is_tall]
    peers = {f"PCA, {solver}": with_solver(solver) for solver in solvers}
    error = right.slope_error(right.pcr_slopes(*table.exact, k), *table.exact)
    return Race(lambda x, y: ef.pcr(x, y, k).coef, peers, error)


def _algorithms(table):
    """Of ikpls. The second forms the Gram matrix."""
    return (1, 2)[: 1 + (table.shape[1] <= 2 * table.shape[0])] if installed("ikpls") else ()


def _ikpls_options(x):
    return {"scale_X": False, "scale_Y": False, "dtype": np.asarray(x).dtype.type}


def ikpls_fit(algorithm, k):
    def fit(x, y):
        from ikpls.numpy import PLS

        model = PLS(algorithm, **_ikpls_options(x))
        model.fit(np.asarray(x), np.asarray(y), k)
        return model.B[-1]

    return fit


def ikpls_curve(algorithm, k, folds):
    def errors(actual, predicted):
        return ((actual - predicted) ** 2).mean(axis=(1, 2))

    def curve(x, y):
        from ikpls.fast_cross_validation.numpy import PLS

        model = PLS(algorithm, **_ikpls_options(x))
        with contextlib.redirect_stdout(None):
            found = model.cross_validate(
                np.asarray(x), np.asarray(y), k, folds, errors, n_jobs=1, verbose=0
            )
        return np.mean(list(found.values()), axis=0)

    return curve


def _sklearn_pls(module, k):
    return lambda x, y: module.PLSRegression(k, scale=False).fit(x, y).coef_


def _pls_error(table, k):
    return right.slope_error(right.pls_path(*table.exact, k)[:, -1], *table.exact)


@call("pls")
def pls(table, k=None):
    k = k or _few(table)
    peers = {f"ikpls {number}": ikpls_fit(number, k) for number in _algorithms(table)}
    peers["PLSRegression"] = _sklearn_pls(cross_decomposition, k)
    return Race(lambda x, y: ef.pls(x, y, k).coef, peers, _pls_error(table, k))


@call("pls, ten folds")
def pls_curve(table, k=None):
    n, p = table.shape
    k = k or max(1, min(15, p // 2, n // 3))
    folds = np.arange(n) * FOLDS // n
    peers = {f"ikpls {number}": ikpls_curve(number, k, folds) for number in _algorithms(table)}
    error = right.each_error(right.pls_curve(*table.exact, k, folds))
    return Race(lambda x, y: ef.pls(x, y, "cv", folds=folds, max_k=k).cv_mse, peers, error)


@call("pls, held-out predictions")
def held_out(table):
    k = _few(table)
    x, y = table.exact
    folds = np.arange(len(x)) * FOLDS // len(x)
    reference = np.empty(len(x))
    for fold in range(FOLDS):
        train = folds != fold
        slopes = right.pls_path(x[train], y[train], k)[:, -1]
        reference[~train] = y[train].mean() + (x[~train] - x[train].mean(axis=0)) @ slopes
    fit = ef.pls(*table.given, k)

    def theirs(x, y):
        model = cross_decomposition.PLSRegression(k, scale=False)
        return model_selection.cross_val_predict(
            model, x, y, cv=model_selection.PredefinedSplit(folds)
        )

    def own(x, y):
        return fit.cross_predict(x, y, folds=folds)

    return Race(own, {"cross_val_predict": theirs}, right.norm_error(reference))


def _chosen_ridge_error(table):
    """Of the slopes, for whichever penalty was chosen."""
    errors = {}

    def error(answer):
        penalty, slopes = answer
        if (penalty := float(penalty)) not in errors:
            errors[penalty] = _slope_error(table, ridge=penalty)
        return errors[penalty](slopes)

    return error


def _ridge_cv_of(module, **options):
    def fit(x, y):
        model = module.RidgeCV(PENALTIES, **options).fit(x, y)
        return model.alpha_, model.coef_

    return fit


def _ridge_cv_peers(table):
    peers = {"RidgeCV": _ridge_cv_of(linear_model)}
    if max(table.shape) < 1000:
        peers["RidgeCV, svd"] = _ridge_cv_of(linear_model, gcv_mode="svd")
    return peers


@call("ridge_cv")
def ridge_cv(table, folds=None):
    def own(x, y):
        fit = ef.ridge_cv(x, y, PENALTIES, folds=folds)
        return fit.ridge, fit.coef

    peers = _ridge_cv_peers(table)
    if folds is None and "replicates" in ef.ridge_cv(*table.given, PENALTIES).held_out:
        # Leaving out one row would then keep its copies in the fit, and choose too small a penalty.
        # The peer is given the groups, and holds out ten folds of them.
        groups = np.unique(table.x, axis=0, return_inverse=True)[1].ravel()
        splits = list(model_selection.GroupKFold(FOLDS).split(table.x, groups=groups))
        peers = {"RidgeCV, by groups": _ridge_cv_of(linear_model, cv=splits)}
    return Race(own, peers, _chosen_ridge_error(table))


@call("ridge_cv, one row out")
def leave_one_out(table):
    return ridge_cv(table, "loo")


# The estimators


@call("LinearRegression", is_unpenalised=True)
def linear_estimator(table):
    def own(x, y):
        return ours.LinearRegression().fit(x, y).coef_

    return Race(own, _linear_regression(), _slope_error(table))


@call("Ridge")
def ridge_estimator(table):
    return Race(
        lambda x, y: ours.Ridge(1.0).fit(x, y).coef_, _ridges(), _slope_error(table, ridge=1)
    )


@call("RidgeCV")
def ridge_cv_estimator(table):
    return Race(_ridge_cv_of(ours), _ridge_cv_peers(table), _chosen_ridge_error(table))


@call("PCA")
def pca_estimator(table):
    k = _few(table)
    error = _variance_error(table, right.variances(table.exact[0]))
    return Race(lambda x, _: ours.PCA(k).fit(x).explained_variance_, _sklearn_pca(table, k), error)


@call("PCR")
def pcr_estimator(table):
    return pcr(table)._replace(ours=lambda x, y: ours.PCR(_few(table)).fit(x, y).coef_)


@call("PLSRegression")
def pls_estimator(table):
    k = _few(table)
    peers = {"PLSRegression": _sklearn_pls(cross_decomposition, k)}
    return Race(_sklearn_pls(ours, k), peers, _pls_error(table, k))


# Methods that no peer has


def _alone(table, own):
    is_suited = not table.is_frame and table.shape[1] > 3 and len(table.x) < 1000
    return Race(own, {}, None) if is_suited else None


@call("choose_k")
def choose_k(table):
    return _alone(table, lambda x, _: ef.choose_k(x))


@call("outlier_limits")
def outlier_limits(table):
    return _alone(table, lambda x, _: ef.outlier_limits(x, 2))


@call("pca, imputing")
def imputing(table):
    is_gap = np.random.default_rng(0).random(table.shape) < 0.02

    def own(x, _):
        x = np.where(is_gap, np.nan, x)
        return ef.pca(x, 2, scale=True, missing="impute").transform(x)

    return _alone(table, own)


@call("impute")
def impute(table):
    is_gap = np.random.default_rng(0).random(table.shape) < 0.02
    return _alone(table, lambda x, _: ef.impute(np.where(is_gap, np.nan, x), 2, scale=True))
