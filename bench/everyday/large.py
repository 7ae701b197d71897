"""Chosen shapes, most of them large, each with the speed that it should reach beside its peer."""

import os
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from sklearn import linear_model

import eigenfit as ef
from bench.peers import normal_equations

from . import races
from . import references as right
from .races import Race
from .tables import Table, real_tables, simulated

LARGE = {}


def large(name, target=None):
    """Without a `target`, the race must only not be lost."""

    def register(function):
        LARGE[name] = function, target
        return function

    return register


def _small(rng, is_frame=False):
    return simulated(rng, 400, 5).in_form(float, is_frame)


@large("ols, small", 2)
def small(rng):
    table = _small(rng)
    race = races.ols(table)
    return table, race._replace(peers={"LinearRegression": race.peers["LinearRegression"]})


def _of_call(make_table, call):
    return lambda rng: (table := make_table(rng), races.CALLS[call](table))


def _real(name, copies=1):
    def make(_):
        table = next(table for table in real_tables(False) if table.name == name)
        return Table(name, np.tile(table.x, (copies, 1)), np.tile(table.y, copies))

    return make


large("ols, small, HC3")(_of_call(_small, "ols, HC3"))
large("ols, small, clusters")(_of_call(_small, "ols, clusters"))
large("ols, small, from a frame")(_of_call(partial(_small, is_frame=True), "ols"))
large("lm, small")(_of_call(partial(_small, is_frame=True), "lm"))
if os.environ.get("EIGENFIT_DATA"):
    large("ols, HC1 on spectra", 3)(_of_call(_real("meats", 500), "ols, HC1"))
    large("pls, ten folds of spectra", 2.5)(_of_call(_real("meats"), "pls, ten folds"))
    large("covariance of genes", 2.5)(_of_call(_real("Spellman"), "covariance"))


def _wide(rng):
    return simulated(rng, 1200, 2100)


@large("pls, ten folds", 2.5)
def wide_pls_curve(rng):
    table = _wide(rng)
    return table, races.pls_curve(table, 20)


@large("pls")
def wide_pls(rng):
    table = _wide(rng)
    return table, races.pls(table, 10)


@large("pls, with_limits", 1 / 3)
def wide_pls_limits(rng):
    table = _wide(rng)
    fit = ef.pls(*table.given, 10)
    folds = np.arange(1200) % 20

    def held_out_q(fold):
        model = ef.pls(table.x[folds != fold], table.y[folds != fold], 10)
        return model.q(table.x[folds == fold])

    limit = np.quantile([*map(held_out_q, range(20))], 0.95, method="weibull")

    def ten_folds(x, y):
        ef.pls(x, y, "cv", max_k=10)
        return limit

    peers = {"its own ten folds": ten_folds}
    return table, Race(lambda x, y: fit.with_limits(x, y).limits.q, peers, right.norm_error(limit))


@large("ridge_cv, one row out", 1)
def wide_ridge_cv(rng):
    table = _wide(rng)
    return table, races.leave_one_out(table)


def _sparse(rng, rows, columns, density):
    x = scipy.sparse.random_array((rows, columns), density=density, format="csr", rng=rng)
    return Table("sparse", x, x @ rng.standard_normal(columns) + rng.standard_normal(rows))


def _sparse_error(table, ridge):
    mean = table.x.mean(axis=0)
    centred = scipy.sparse.linalg.LinearOperator(
        table.shape, lambda b: table.x @ b - mean @ b, lambda r: table.x.T @ r - mean * r.sum()
    )
    y = table.y - table.y.mean()
    return right.norm_error(scipy.sparse.linalg.lsqr(centred, y, ridge**0.5, 1e-15, 1e-15)[0])


def sparse_ridge(rng, shape):
    table = _sparse(rng, *shape, 1e-3)

    def with_solver(solver):
        return lambda x, y: linear_model.Ridge(1.0, solver=solver, tol=1e-11).fit(x, y).coef_

    peers = {f"Ridge, {solver}": with_solver(solver) for solver in ("sparse_cg", "lsqr")}
    return table, Race(lambda x, y: ef.ols(x, y, ridge=1.0).coef, peers, _sparse_error(table, 1))


large("ols, ridge")(partial(sparse_ridge, shape=(6000, 50_000)))
large("ols, ridge, tall")(partial(sparse_ridge, shape=(50_000, 10_000)))


@large("ols")
def sparse_ols(rng):
    table = _sparse(rng, 200_000, 2000, 5e-3)
    peers = {
        "LinearRegression": lambda x, y: linear_model.LinearRegression(tol=1e-11).fit(x, y).coef_
    }
    return table, Race(lambda x, y: ef.ols(x, y).coef, peers, _sparse_error(table, 0))


@large("ols, many columns", 1)
def many_columns(rng):
    x = rng.standard_normal((7000, 4000))
    y = x @ rng.standard_normal(4000) + 10 * rng.standard_normal(7000)
    # The design is well conditioned, so the peer's answer is right to twelve digits.
    error = right.norm_error(normal_equations(x, y))
    race = Race(lambda x, y: ef.ols(x, y).coef, {"NumPy by hand": normal_equations}, error)
    return Table("normal", x, y), race


@large("moments, in chunks of 256", 1)
def stream(rng):
    table = simulated(rng, 256 * 40, 768).in_form(np.float32, False)

    def by_hand(x, _):
        products = sums = 0
        for chunk in np.split(x, 40):
            wide = chunk.astype(np.float64)
            products += wide.T @ wide
            sums += wide.sum(axis=0)
        return (products - np.outer(sums, sums) / len(x)) / (len(x) - 1)

    def own(x, _):
        return ef.moments(iter(np.split(x, 40))).covariance()

    error = right.norm_error(np.cov(table.exact[0], rowvar=False))
    return table, Race(own, {"NumPy by hand": by_hand}, error)


@large("ols, absorbed, HC1", 1 / 3)
def absorbed(rng):
    table = simulated(rng, 900, 245)
    groups = table.groups
    indicators = np.eye(groups.max() + 1)[groups, 1:]
    within = (right.within(values, groups) for values in table.exact)
    error = right.each_error(right.standard_errors(*within, "hc1", absorbed=groups.max()))
    peers = {
        "ols with indicators": lambda x, y: ef.ols(np.c_[x, indicators], y, cov_type="hc1").stderr
    }
    return table, Race(
        lambda x, y: ef.ols(x, y, absorb=groups, cov_type="hc1").stderr, peers, error
    )


def _leading(rng, order, k, name, peer):
    rows = rng.standard_normal((order + 100, order)) / np.arange(1, order + 1) ** 0.5
    rows = rows @ np.linalg.qr(rng.standard_normal((order, order)))[0]
    matrix = rows.T @ rows
    error = right.each_error(np.linalg.eigvalsh(matrix)[::-1])
    race = Race(lambda c, _: ef.pca_from_covariance(c, k).explained_variance, {name: peer}, error)
    return Table("covariance matrix", matrix, np.zeros(1)), race


@large("pca_from_covariance, top 200", 1.3)
def top_200(rng):
    def subset(matrix, _):
        return scipy.linalg.eigh(matrix, subset_by_index=(2800, 2999))[0][::-1]

    return _leading(rng, 3000, 200, "eigh, subset", subset)


@large("pca_from_covariance, top 10", 0.8)
def top_10(rng):
    def iterated(matrix, _):
        # NumPy's and SciPy's threads would otherwise spin against each other.
        product = scipy.sparse.linalg.LinearOperator(
            matrix.shape, lambda v: scipy.linalg.blas.dsymv(1.0, matrix.T, v)
        )
        return scipy.sparse.linalg.eigsh(product, 10, tol=1e-9)[0][::-1]

    return _leading(rng, 1095, 10, "tuned eigsh", iterated)
