"""The shorter ways through everyday data: that each is taken, and that it is right."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse

import eigenfit as ef
from eigenfit._core.lstsq import ridge_solves
from eigenfit._engine.linalg import lanczos
from eigenfit._engine.operators import DataGram, plan
from eigenfit._engine.sources.sparse import SparseSource
from eigenfit._models import moments
from eigenfit._models.regression.absorb import solve as absorbing
from eigenfit._models.regression.sandwich import solve as sandwich
from tests import exact
from tests.libraries import need


def calls_of(monkeypatch, owner, name):
    """A list that gains an item at each call."""
    calls = []
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def with_condition(rng, n, p, condition):
    left = rng.standard_normal((n, p))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    right = np.linalg.qr(rng.standard_normal((p, p)))[0]
    return left * np.geomspace(1, 1 / condition, p) @ right


def robust_errors_by_qr(x, y):
    q, r = np.linalg.qr(np.c_[np.ones(len(x)), x])
    scores = q * (y - q @ (q.T @ y))[:, None]
    return np.linalg.norm(np.linalg.solve(r, scores.T), axis=1)[1:]


@pytest.mark.parametrize(
    ("condition", "solver"), [(10, "cholesky"), (1e4, "cholesky-qr"), (1e9, "svd")]
)
def test_each_factor_gives_the_errors_of_qr(rng, condition, solver):
    x = with_condition(rng, 3000, 12, condition)
    y = x @ rng.standard_normal(12) + rng.standard_normal(3000)
    with pytest.warns(ef.RankWarning):
        fit = ef.ols(np.c_[x, np.full(3000, 2.0)], y)
    q, r = np.linalg.qr(np.c_[np.ones(3000), x])
    sigma = np.linalg.norm(y - q @ (q.T @ y)) / np.sqrt(3000 - 13)
    stderr = sigma * np.linalg.norm(np.linalg.inv(r), axis=1)[1:]
    assert fit.solver.removesuffix("+refinement") == solver
    np.testing.assert_allclose(fit.stderr[:12], stderr, max(1e-10, 1e-14 * condition))


@pytest.mark.parametrize(("condition", "rtol"), [(3e2, 1e-10), (3e6, 1e-8)])
def test_robust_errors_of_collinear_columns_need_no_exact_pass(rng, monkeypatch, condition, rtol):
    redone = calls_of(monkeypatch, sandwich, "exact_covariance")
    x = with_condition(rng, 4000, 30, condition)
    y = x @ rng.standard_normal(30) + rng.standard_normal(4000)
    fit = ef.ols(x, y, cov_type="hc0")
    np.testing.assert_allclose(fit.stderr, robust_errors_by_qr(x, y), rtol)
    assert not redone


@pytest.mark.parametrize("responses", [1, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_nor_do_those_of_a_few_large_clusters(rng, monkeypatch, responses, weighted):
    redone = calls_of(monkeypatch, sandwich, "exact_covariance")
    stepped = calls_of(monkeypatch, sandwich.plain, "corrected")
    table = np.tile(need("sklearn.datasets").load_breast_cancer().data, (16, 1))
    x, y = table[:, [2, 3, 4, 5, 6, 20, 22, 23]], table[:, [1, 0][-responses:]]
    options = {"clusters": rng.choice(5, len(x), p=[0.5, 0.2, 0.1, 0.1, 0.1])}
    options["weights"] = rng.uniform(0.5, 2, len(x)) if weighted else None
    fit = ef.ols(x, y, **options)
    expected = exact.robust_errors(x, y[:, -1], "cluster", **options)
    np.testing.assert_allclose(fit.stderr[:, -1], expected[:-1], 1e-10)
    assert stepped and not redone


@pytest.mark.parametrize("clusters", [3, 20])
@pytest.mark.parametrize("condition", [3e5, 3e7])
def test_nor_do_large_clusters_of_collinear_columns(rng, monkeypatch, clusters, condition):
    redone = calls_of(monkeypatch, sandwich, "exact_covariance")
    x = with_condition(rng, 4000, 8, condition)
    y = x @ rng.standard_normal(8) + rng.standard_normal(4000)
    labels = rng.integers(clusters, size=4000)
    fit = ef.ols(x, y, clusters=labels)
    expected = exact.robust_errors(x, y, "cluster", clusters=labels)
    np.testing.assert_allclose(fit.stderr, expected[:-1], 1e-15 * condition)
    assert not redone


def test_a_rank_warning_names_float32(rng):
    x = with_condition(rng, 200, 4, 1e8)
    with pytest.warns(ef.RankWarning, match="float64 may tell them apart"):
        ef.ols(np.float32(x), np.float32(x[:, 0]))


@pytest.mark.parametrize("clustered", [False, True])
def test_absorbing_refits_only_without_a_unit_that_decides_a_term(rng, monkeypatch, clustered):
    fits = calls_of(monkeypatch, absorbing, "_fit_within")
    x, y = rng.standard_normal((240, 70)), rng.standard_normal(240)
    x[:, 0] = np.arange(240) == 17
    factors = pd.DataFrame({"a": np.arange(240) % 8, "b": np.arange(240) // 40})
    errors = {"clusters": np.arange(240) // 3} if clustered else {"cov_type": "hc0"}
    fit = ef.ols(x, y, absorb=factors, weights=rng.uniform(0.5, 2, 240), **errors)
    assert np.isnan(fit.stderr).tolist() == [True] + [False] * 69
    assert len(fits) == 2


def sparse_problem(rng):
    x = scipy.sparse.csr_array(scipy.sparse.random(700, 9000, 0.003, random_state=1))
    y = rng.standard_normal((700, 2)) + 5
    z = x.toarray() - x.mean(axis=0)
    return x, y, z.T @ np.linalg.solve(z @ z.T + 0.5 * np.eye(700), y - y.mean(axis=0))


def test_a_sparse_ridge_forms_no_matrix(rng, monkeypatch):
    formed = calls_of(monkeypatch, DataGram, "matrix")
    x, y, coef = sparse_problem(rng)
    fit = ef.ols(x, y, ridge=0.5)
    np.testing.assert_allclose(fit.coef, coef, 0, 1e-11 * abs(coef).max())
    left = y - y.mean(axis=0) - (x @ coef - x.mean(axis=0) @ coef)
    np.testing.assert_allclose(fit.r2, 1 - np.mean(left**2, axis=0) / y.var(axis=0), 1e-10)
    assert not formed


@pytest.mark.parametrize("steps", [0, 3, 500])
@pytest.mark.parametrize("ridge", [1e-4, 2.0])
def test_a_tall_sparse_ridge_iterates_or_gives_way(rng, monkeypatch, tmp_path, steps, ridge):
    monkeypatch.setattr(plan.Costs, "steps_before_factoring", lambda *_: steps)
    dense = rng.uniform(1, 2, (900, 120)) * (rng.random((900, 120)) < 0.03)
    dense[:, 0], dense[:, 1] = 0, rng.normal(1e3, 1, 900)
    x, y = scipy.sparse.csr_array(dense), dense[:, 2:4] + rng.normal(5, 1, (900, 2))
    weights = rng.uniform(0.5, 2, 900) * (rng.random(900) < 0.8)
    z, left = (weights[:, None] ** 0.5 * (a - np.average(a, 0, weights)) for a in (dense, y))
    hat = np.linalg.solve(z.T @ z + ridge * np.eye(120), z.T)
    ef.save(tmp_path / "fit.npz", ef.ols(x, y, weights=weights, ridge=ridge))
    fit = ef.load(tmp_path / "fit.npz")
    assert (fit.solver == "dual") == (steps == 500) == np.isnan(fit.condition)
    np.testing.assert_allclose(fit.coef, hat @ left, 0, 1e-10)
    r2 = 1 - np.sum((left - z @ hat @ left) ** 2, axis=0) / np.sum(left**2, axis=0)
    np.testing.assert_allclose(fit.r2, r2, 1e-10)
    leverage = np.diag(z @ hat) + weights / weights.sum()
    np.testing.assert_allclose(fit.leverage(x, weights=weights), leverage, 0, 1e-10)


def test_empty_columns_and_zero_weights_leave_a_matrix_sparse(rng, monkeypatch):
    made_dense = calls_of(monkeypatch, SparseSource, "_read")
    x, y, _ = sparse_problem(rng)
    weights = 1.0 * (np.arange(700) >= 100)
    fit = ef.ols(x, y, weights=weights, ridge=0.5)
    dropped = ef.ols(x, np.where(weights[:, None], y, np.nan), ridge=0.5, missing="drop")
    assert not made_dense
    np.testing.assert_allclose(dropped.coef, fit.coef, 0, 1e-11)
    np.testing.assert_allclose(fit.coef, ef.ols(x[100:], y[100:], ridge=0.5).coef, 0, 1e-11)


def test_slow_conjugate_gradients_give_way_or_say_so(rng, monkeypatch):
    tried = calls_of(monkeypatch, ridge_solves, "_conjugate_gradients")
    monkeypatch.setattr(plan.Costs, "steps_before_factoring", lambda *_: 3)
    x, y, coef = sparse_problem(rng)
    np.testing.assert_allclose(ef.ols(x, y, ridge=0.5).coef, coef, 0, 1e-11 * abs(coef).max())
    assert len(tried) == 1
    monkeypatch.setattr(plan.Costs, "fits", False)
    with pytest.raises(RuntimeError, match="raise ridge"):
        ef.ols(x, y, ridge=0.5)


def test_short_chunks_are_joined_though_the_stream_refills_one_array(rng, monkeypatch):
    summaries = calls_of(monkeypatch, moments, "triangle_of")
    x = rng.standard_normal((2000, 130)) + 50

    def refilled():
        chunk = np.empty((100, 130))
        for part in np.split(x, 20):
            chunk[:] = part
            yield chunk

    total = ef.moments(refilled()) + ef.moments(x)
    np.testing.assert_allclose(total.covariance(), np.cov(np.r_[x, x], rowvar=False), 0, 1e-13)
    assert len(summaries) == 2


def test_a_gap_is_found_within_its_own_chunk(rng):
    chunks = rng.standard_normal((5, 10, 3))
    chunks[3, 4, 1] = np.nan
    with pytest.raises(ValueError, match="missing") as alone:
        ef.moments(chunks[3])
    with pytest.raises(ValueError, match="missing") as streamed:
        ef.moments(iter(chunks))
    assert str(streamed.value) == str(alone.value)


def test_many_components_take_few_decompositions(rng, monkeypatch):
    decompositions = calls_of(monkeypatch, lanczos, "descending_eigh")
    steps = calls_of(monkeypatch, lanczos, "_expand")
    axes = np.linalg.qr(rng.standard_normal((1500, 1500)))[0]
    variances = 1 / np.arange(1, 1501)
    matrix = axes * variances @ axes.T
    model = ef.pca_from_covariance((matrix + matrix.T) / 2, 80)
    np.testing.assert_allclose(model.explained_variance, variances[:80], 1e-10)
    assert model.solver == "krylov"
    assert 2 * len(decompositions) < len(steps)


@pytest.mark.parametrize("types", ["f8 f8", "f4 f4", "f4 f8", "i8 f8", "i4 bool"])
def test_a_plain_frame_is_read_as_any_other(rng, types):
    values = rng.integers(0, 2, (30, 2)) * [7, 1]
    frame = pd.DataFrame(values, columns=["a", "b"]).astype(
        dict(zip("ab", types.split(), strict=True))
    )
    y = pd.Series(rng.standard_normal(30), name="y", dtype="f4")
    polars = need("polars")
    other = polars.DataFrame({name: frame[name].to_numpy() for name in frame})
    fit, expected = ef.ols(frame, y), ef.ols(other, y.to_numpy())
    assert fit.coef.dtype == expected.coef.dtype
    assert fit.labels.variables == ("a", "b")
    np.testing.assert_allclose(fit.coef, expected.coef, 1e-6)
    np.testing.assert_array_equal(fit.predict(frame[["b", "a"]]), fit.predict(frame))


@pytest.mark.parametrize("copies", [1, 2])
def test_a_sparse_ridge_keeps_its_route_beside_columns_of_ages(rng, copies):
    x, y, _ = sparse_problem(rng)
    ages = rng.integers(18, 80, (700, 1)) + rng.integers(0, 3, (700, copies))
    x = scipy.sparse.hstack([x[:, :1500], scipy.sparse.csr_array(ages * 1.0)], format="csr")
    z = x.toarray() - x.mean(axis=0)
    q, r = np.linalg.qr(np.r_[z, np.eye(z.shape[1])])
    coef = np.linalg.solve(r, q[:700].T @ (y - y.mean(axis=0)))
    fit = ef.ols(x, y, ridge=1.0)
    spreads = z.std(axis=0)[:, None]
    assert np.linalg.norm((fit.coef - coef) * spreads) < 1e-10 * np.linalg.norm(coef * spreads)
    assert fit.solver == "dual"


@pytest.mark.parametrize("intercept", [False, True])
def test_a_wide_ridge_path_survives_loud_columns_that_start_at_zero(rng, intercept):
    x, y = rng.standard_normal((20, 50)), rng.standard_normal(20)
    x[:, 1] = 1e12 * np.r_[0, 0, [1, -1] * 9]
    x[:, 2] = 1e9 * np.r_[0, 0, 0, 0, [1, 1, -1, -1] * 4]
    z, target = (x - x.mean(axis=0), y - y.mean()) if intercept else (x, y)
    q, r = np.linalg.qr(np.r_[z, 0.1 * np.eye(50)])
    coef = scipy.linalg.solve_triangular(r, q[:20].T @ target)
    fit = ef.ridge_cv(x, y, [0.01], folds="loo", intercept=intercept)
    np.testing.assert_allclose(fit.coef * z.std(axis=0), coef * z.std(axis=0), 0, 1e-11)


def test_a_gap_in_y_is_found_without_making_a_sparse_x_dense(rng, monkeypatch):
    x, y, _ = sparse_problem(rng)
    y[5, 1] = np.nan
    slabs = calls_of(monkeypatch, SparseSource, "_read")
    with pytest.raises(ValueError, match=r"y has 1 missing .* column 1, the first in row 5"):
        ef.ols(x, y, ridge=0.5)
    assert not slabs
