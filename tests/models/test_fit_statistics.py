"""R², F and intervals where totals swamp them or the design is special, and the rule for rank."""

import tracemalloc

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._core.lstsq import precondition
from tests import exact
from tests.examples import N, regression
from tests.libraries import assert_close, assert_digits, float_types, host, need

deficient = pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")


@pytest.mark.float32
def test_a_column_of_ones(xp, penguins):
    x = np.c_[np.ones(307), penguins.heart_rate]
    for dtype, _ in float_types(xp):
        fit = ef.ols(xp(x, dtype), xp(penguins.vo2, dtype), intercept=False)
        assert_digits(fit.r2, "0.490828")
        assert_digits(fit.fvalue, "294.012")
        assert "\nR² 0.4908" in fit.summary()
        assert "F(1, 305)" in fit.summary()
    assert "Uncentred R² 0.93" in ef.ols(x[:, 1], penguins.vo2, intercept=False).summary()


@deficient
@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
@pytest.mark.parametrize("cov_type", ["classical", "hc1"])
def test_an_implied_constant_is_as_good_as_an_intercept(xp, rng, cov_type):
    x, y = regression(rng)
    indicators, shares = np.eye(3)[np.arange(N) % 3], rng.dirichlet([1, 1, 1], N)
    weights = rng.uniform(0, 2, N) * (np.arange(N) > 3)
    for columns in (indicators, shares, np.c_[indicators, np.full(N, 0.3)], x[:, :1] ** 2 + [0, 7]):
        for dtype, rtol in float_types(xp):
            design = np.c_[x, columns].astype(dtype)
            options = {"weights": xp(weights, dtype), "cov_type": cov_type}
            fit, usual = (
                host(ef.ols(xp(design), xp(y, dtype), intercept=flag, **options))
                for flag in (False, True)
            )
            assert fit.has_constant
            for name in ("r2", "adjusted_r2", "fvalue", "aic", "df_resid"):
                assert_close(getattr(fit, name), getattr(usual, name), 10 * rtol)


def test_constants_as_statsmodels_sees_them(rng):
    x, y = regression(rng)
    indicators, sm = np.eye(3)[np.arange(N) % 3], need("statsmodels.api")
    for design in (np.c_[x, indicators], np.c_[x, indicators[:, 1:]], np.c_[x, x[:, 0] ** 2 + 1e6]):
        peer = sm.OLS(y, design).fit()
        summary = ef.moments(design[:90], y[:90]) + ef.moments(design[90:], y[90:])
        sparse = need("scipy.sparse").csr_array(design)
        for fit in (
            *(ef.ols(d, y, intercept=False) for d in (design, sparse)),
            summary.ols(intercept=False),
        ):
            assert fit.has_constant == peer.k_constant
            for ours, theirs in {
                "r2": "rsquared",
                "adjusted_r2": "rsquared_adj",
                "fvalue": "fvalue",
            }.items():
                assert_close(getattr(fit, ours), getattr(peer, theirs), 1e-9)
    ridge = ef.ols(np.c_[x, indicators], y, intercept=False, ridge=3.0)
    assert_close(ridge.r2, 1 - np.mean(ridge.residuals(np.c_[x, indicators], y) ** 2) / y.var())


@pytest.mark.float32
def test_a_tiny_r2_is_not_found_by_subtraction(xp, rng):
    x, noise = np.linalg.qr(np.c_[np.ones(20_000), rng.standard_normal((20_000, 2))])[0].T[1:]
    for dtype, _ in float_types(xp):
        slope = 3e-4 if dtype == np.float32 else 1e-9
        fit = host(ef.ols(xp(x, dtype), xp(noise + slope * x, dtype)))
        assert_close(fit.r2, slope**2, 1e-3)
        assert_close(fit.fvalue, fit.tvalue[0] ** 2, 1e-3)
        assert_close(fit.adjusted_r2, slope**2 - 1 / 19_998, 1e-5)


def test_f_of_ten_million_float32_rows(rng):
    fit = ef.ols(*rng.standard_normal((2, 10_000_000), np.float32))
    assert_close(fit.fvalue, fit.tvalue[0] ** 2, 1e-4)


def test_small_pvalues_of_a_float32_fit(xp, penguins):
    fit = ef.ols(xp(penguins.heart_rate, np.float32), xp(penguins.vo2, np.float32))
    assert_close(fit.pvalue, [1.28628e-46], 1e-4)
    assert_close(fit.f_pvalue, 1.28628e-46, 1e-4)
    assert "p = 1.29e-46" in fit.summary()


@deficient
@pytest.mark.float32
def test_no_interval_where_the_fit_has_seen_nothing(xp):
    for dtype, rtol in float_types(xp):
        y = xp([1, 2.1, 2.9, 4], dtype)
        fit = ef.ols(xp([[1, 0], [2, 0], [3, 0], [4, 0]], dtype), y)
        limits = host(fit.predict_interval(xp([[2, 1e6], [2, 1e-20], [2, 0]], dtype)))
        assert np.isnan(limits[:2]).all()
        assert_close(limits[2:], ef.ols([1, 2, 3, 4], host(y)).predict_interval([2]), rtol)


@deficient
@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
@pytest.mark.parametrize("options", [{}, {"cov_type": "hc1"}, {"intercept": False}])
def test_intervals_inside_and_outside_the_span(xp, rng, options):
    base, y = regression(rng, N + 50)
    for make in (
        lambda b: np.c_[b, 0.3 * b[:, 0] - b[:, 1]] * [1e-6, 1, 1e6, 1, 1e3],
        lambda b: np.c_[b + 100, np.eye(3)[np.arange(len(b)) % 3], b[:, 0] + 100],
        lambda b: b @ np.random.default_rng(1).standard_normal((4, 300)),
    ):
        for dtype, rtol in float_types(xp):
            x, far = make(base).astype(dtype), make(30 * base).astype(dtype)
            fit = ef.ols(xp(x[:N]), xp(y[:N], dtype), **options)
            assert np.isfinite(host(fit.predict_interval(xp(np.r_[x, far])))).all()
            x[:, -1] += 1000 * rtol * x[:, -1].std()
            assert np.isnan(host(fit.predict_interval(xp(x), kind="confidence"))).all()
            assert "constant or a combination of other columns" in fit.summary()


@deficient
@pytest.mark.not_on("jax-xla")
def test_rank_is_judged_at_the_precision_of_x(xp, rng):
    x, y = regression(rng, p=3)
    x = x.astype(np.float32)
    x[:, 2] = x[:, 0] + x[:, 1]
    summary, empty = (
        ef.moments(xp(x), xp(y, np.float32)),
        ef.moments(xp(y[:0, None] * x[:0]), xp(y[:0])),
    )
    expected = np.linalg.lstsq(x - x.mean(axis=0, dtype=float), y - y.mean(), rcond=1e-5)[0]
    for fit in (ef.ols(xp(x), xp(y)), (summary + empty).ols(), (empty + summary).ols()):
        assert int(fit.rank) == 2
        assert_close(fit.coef, expected, 0, 1e-5)
    assert int(ef.pcr(xp(x), xp(y), 3).rank) == int((summary + empty).pca().rank) == 2


@deficient
def test_each_column_of_a_frame_keeps_its_own_precision(rng):
    a, b, c, d, y = rng.standard_normal((5, N))
    a, b = a.astype(np.float32), b.astype(np.float32)
    for library in (need("pandas"), need("polars")):
        fit = ef.ols(
            library.DataFrame({"a": a, "b": b, "a+b": a + b, "c": c, "d": c + 1e-9 * d}), y
        )
        assert fit.rank == 4
        assert np.isnan(fit.stderr).tolist() == [True, True, True, False, False]


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
@pytest.mark.parametrize("ridge", [1e-4, 1e-2, 30])
def test_wide_ridge(xp, meats, ridge):
    for dtype, rtol in float_types(xp):
        x, y = (a[:40].astype(dtype) for a in meats)
        fit, z = host(ef.ols(xp(x), xp(y), ridge=ridge)), x - x.mean(axis=0, dtype=float)
        left, values, right = np.linalg.svd(z, full_matrices=False)
        coef = right.T @ (values / (values**2 + ridge) * (left.T @ (y - y.mean(dtype=float))))
        assert np.linalg.norm(fit.coef - coef) < rtol * np.linalg.norm(coef)
        assert np.isnan(fit.condition)
        hat = left**2 @ (values**2 / (values**2 + ridge)) + 1 / len(x)
        assert_close(fit.leverage(x), hat, 100 * rtol)


@pytest.mark.parametrize("p", [9, 12, 64, 65, 300])
@pytest.mark.parametrize("ridge", [1e-9, 0.5])
def test_a_wide_ridge_fit_has_one_rule_at_every_size(xp, rng, p, ridge):
    x = rng.normal(3, 1, (2, 9, p)) * np.geomspace(1, 1e4, p)
    y = rng.standard_normal((2, 9))
    hats = [dual_ridge(own, own[:, :1], ridge, np.ones(9), True)[2] for own in x]
    alone = ef.ols(xp(x[0]), xp(y[0]), ridge=ridge)
    batch = ef.ols(xp(x), xp(y), ridge=ridge)
    summed = ef.moments(xp(x[0]), xp(y[0])).ols(ridge=ridge)
    for fit, rows, hat in ((alone, x[0], hats[0]), (batch, x, hats), (summed, x[0], hats[0])):
        assert_close(fit.leverage(xp(rows)), hat, 1e-8)
        assert np.all(np.isnan(host(fit.condition)) == (p > 9))
        if p > 9:
            with pytest.raises(ValueError, match="all the rows"):
                fit.leverage(xp(rows[..., :5, :]))
        else:
            stacked = np.r_[x[0] - x[0].mean(axis=0), np.sqrt(ridge) * np.eye(p)]
            expected = np.linalg.cond(stacked / np.linalg.norm(stacked, axis=0))
            assert_close(np.ravel(host(fit.condition))[0], expected, 1e-3)


@pytest.mark.parametrize("intercept", [True, False])
def test_wide_ridge_leverage_knows_its_own_rows(xp, meats, intercept):
    own, other = (scale(meats[0][rows]) for rows in (slice(30), slice(30, 60)))
    weights = 1.0 + np.arange(30) % 3
    y = xp(meats[1][:30])
    weighted = ef.ols(xp(own), y, ridge=0.1, weights=weights, intercept=intercept)
    wrong = [(weighted, own, 2 * weights), (weighted, other, weights)]
    wrong += [(ef.ols(xp(own), y, ridge=0.1), other, None)]
    for fit, rows, given in wrong:
        with pytest.raises(ValueError, match="all the rows"):
            fit.leverage(xp(rows), weights=given)
    own[4, 7] = np.nan
    fit = ef.ols(xp(own), y, ridge=0.1, intercept=intercept, missing="drop")
    kept = np.delete(own, 4, axis=0)
    hat = dual_ridge(kept, kept[:, :1], 0.1, np.ones(29), intercept)[2]
    assert_close(fit.leverage(xp(own)), np.insert(hat, 4, np.nan), 1e-8)


def scale(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def test_wide_ridge_leverage_by_group_and_response(rng):
    x = rng.standard_normal((14, 80))
    y = rng.standard_normal((14, 3))
    groups = np.arange(14) // 8
    found = ef.ols(x, y[:, 0], ridge=2.0, by=groups).leverage(x, by=groups)
    for own in (groups == 0, groups == 1):
        assert_close(found[own], dual_ridge(x[own], y[own], 2.0, np.ones(own.sum()), True)[2], 1e-9)
    assert np.isnan(ef.ols(x[:, :7], y[:, 0], ridge=2.0, by=groups).condition).tolist() == [0, 1]
    y[:3, 0] = y[1:, 2] = np.nan
    found = ef.ols(x, y, ridge=2.0, missing="per_response").leverage(x, y)
    assert_close(found[3:, 0], dual_ridge(x[3:], y[3:, :1], 2.0, np.ones(11), True)[2], 1e-9)
    assert np.isnan(found[:, 2]).all()


@pytest.mark.parametrize("damage", [0.3, 2.0], ids=["crawls", "diverges"])
def test_refinement_that_does_not_converge_is_an_error(rng, monkeypatch, damage):
    whiten = precondition.from_cholesky

    def spoiled(*args):
        whitening, doubtful = whiten(*args)
        return whitening._replace(matrix=damage * whitening.matrix), doubtful

    monkeypatch.setattr(precondition, "from_cholesky", spoiled)
    x = exact.with_spectrum(rng, 200, [1, 0.1, 0.01])
    with pytest.raises(RuntimeError, match="did not converge"):
        ef.ols(x, x.sum(axis=1) + 0.01 * rng.standard_normal(200))


@deficient
def test_refinement_converges_right_up_to_the_threshold_of_rank(rng):
    for condition in np.geomspace(1e10, 1e17, 30):
        for rows in (50, 4000):
            x = exact.with_spectrum(rng, rows, np.geomspace(1, 1 / condition, 5))
            for y in (x.sum(axis=1), rng.standard_normal(rows)):
                fit = ef.ols(x, y)
                assert np.linalg.norm(fit.residuals(x, y)) <= 1.01 * np.linalg.norm(y - y.mean())


@deficient
def test_empty_columns_need_no_second_pass(rng):
    x, y = regression(rng, 3000, 40)
    x[:, ::2] = np.arange(20) % 2 * 0.7
    fit, alone = ef.ols(x, y), ef.ols(x[:, 1::2], y)
    assert (fit.solver, fit.rank) == ("cholesky", 20)
    assert_close(fit.coef, np.c_[np.zeros(20), alone.coef].ravel(), 1e-10)
    assert_close(fit.stderr, np.c_[np.full(20, np.nan), alone.stderr].ravel(), 1e-10)


@deficient
def test_a_hard_member_of_a_batch_is_solved_alone(xp, rng, monkeypatch):
    x, y = regression(rng, batch=(4, 10))
    x[2, 3, :, 1], y[1, 1] = x[2, 3, :, 0], x[1, 1, :, 0]
    root, batches = precondition.gram_factor, []

    def spy(source, *args, **options):
        batches.append(source.batch)
        return root(source, *args, **options)

    monkeypatch.setattr(precondition, "gram_factor", spy)
    fit = host(ef.ols(xp(x), xp(y)))
    assert batches == [(1,)]
    solvers = fit._solution.fit.solver
    assert np.argwhere(solvers > 0).tolist() == [[1, 1], [2, 3]][: np.count_nonzero(solvers)]
    assert_close(fit.coef[2, 3], exact.minimum_norm(x[2, 3], y[2, 3]), 1e-10)
    assert_close(fit.coef[1, 1], [1, 0, 0, 0], 0, 1e-15)
    assert_close(fit.coef[3, 9], exact.least_squares(x[3, 9], y[3, 9]).coef, 1e-10)


@deficient
def test_estimators_know_which_columns_were_float32(rng):
    estimators, (a, b, y) = need("eigenfit.sklearn"), rng.standard_normal((3, 200))
    frame = need("pandas").DataFrame({"a": a, "b": b, "sum": np.float32(a + b)})
    assert estimators.LinearRegression().fit(frame, y).rank_ == 2
    assert estimators.PCA().fit(frame).result_.rank == 2


@deficient
def test_float32_intervals_stop_at_the_span_of_few_rows(meats):
    x, y = (np.float32(a) for a in meats)
    seen = (x[:, None] == x[:30]).all(axis=2).any(axis=1)
    assert (np.isfinite(ef.ols(x[:30], y[:30]).predict_interval(x)[:, 0]) == seen).all()


@deficient
def test_rows_dropped_for_their_y_stay_out_of_later_passes(rng):
    x = exact.with_spectrum(rng, 300, [1, 1e-3, 1e-7])
    y = x.sum(axis=1) + rng.standard_normal(300)
    x[:20], y[:20] = rng.standard_normal((20, 3)), np.nan
    errors = exact.contract_errors(
        ef.ols(x, y, missing="drop"), exact.least_squares(x[20:], y[20:])
    )
    assert max(errors.values()) < 1e-10, errors


@pytest.mark.parametrize(("size", "ridge"), [(1e16, 1.0), (1e15, 1.0), (1e6, 1e-14), (1, 1e-40)])
@pytest.mark.parametrize("repeats", [0, 2])
def test_wide_ridge_with_a_negligible_penalty(rng, size, ridge, repeats):
    x = rng.standard_normal((6, 70)) * size
    x, y = np.r_[x, x[:repeats]], rng.standard_normal(6 + repeats)
    expected = np.linalg.pinv(x - x.mean(axis=0), rcond=1e-10) @ (y - y.mean())
    assert_close(ef.ols(x, y, ridge=ridge).coef * size, expected * size, 0, 1e-10)


def dual_ridge(x, y, ridge, weights, intercept):
    """Slopes, intercepts and leverages, from an SVD."""
    shares = weights / weights.sum()
    x_mean, y_mean = (shares @ a * intercept for a in (x, y))
    roots = np.sqrt(weights)[:, None]
    left, values, right = np.linalg.svd((x - x_mean) * roots, full_matrices=False)
    coef = right.T * (values / (values**2 + ridge)) @ (left.T @ ((y - y_mean) * roots))
    return (
        coef,
        y_mean - x_mean @ coef,
        left**2 @ (values**2 / (values**2 + ridge)) + shares * intercept,
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["small", "large", "sparse", "dask"])
def test_wide_ridge_in_the_dual(rng, kind, intercept):
    x = rng.poisson(0.03, (60, 900 if kind == "small" else 20_000)).astype(float)
    x[:, 0], x[7] = rng.normal(20, 1, 60), x[8]
    y, weights = rng.normal(5, 1, (60, 2)), rng.integers(0, 4, 60) * 1.0
    given = x
    if kind == "sparse":
        given = need("scipy.sparse").csr_array(x)
    elif kind == "dask":
        given = need("dask.array").from_array(x, chunks=(25, 7000))
    for ridge, w in [(0.1, None), (30.0, weights), (1e9, weights)]:
        fit = ef.ols(given, y, ridge=ridge, weights=w, intercept=intercept)
        every = np.ones(60) if w is None else w
        coef, level, leverage = dual_ridge(x, y, ridge, every, intercept)
        assert (fit.solver, fit.rank, fit.has_constant) == ("dual", x.shape[1], True)
        assert_close(fit.coef, coef, 0, 1e-10 * np.abs(coef).max())
        assert_close(fit.intercept, level, 1e-10)
        assert_close(fit.leverage(given, weights=w), leverage, 1e-8, 1e-12)
        squares = every @ (y - x @ coef - level) ** 2
        assert_close(fit.r2, 1 - squares / (every @ (y - every @ y / every.sum()) ** 2), 1e-8)
        assert np.isnan(fit.condition)
    with pytest.raises(ValueError, match="all the rows"):
        fit.leverage(x[:30], weights=weights[:30])


def test_wide_ridge_knows_when_its_columns_make_no_constant(rng):
    x, y = rng.standard_normal((30, 200)), rng.standard_normal(30)
    for design in (x - x.mean(axis=0), np.r_[x[1:], 0 * x[:1]]):
        fit = ef.ols(design, y, ridge=1.0, intercept=False)
        assert (fit.solver, fit.has_constant) == ("dual", False)


@pytest.mark.parametrize("loudness", [1, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("ridge", [1e-6, 1, 1e6])
def test_wide_ridge_meets_the_contract_whatever_the_units(rng, loudness, ridge):
    x, y = rng.normal(3, 1, (9, 66)), rng.standard_normal(9)
    x[:, :2], x[3] = x[:, :2] * loudness, x[4]
    coef, truth = ef.ols(x, y, ridge=ridge).coef, exact.wide_ridge(x, y, ridge)
    scaled = np.linalg.norm((coef - truth) * x.std(axis=0))
    assert scaled < 1e-10 * max(np.linalg.norm(truth * x.std(axis=0)), y.std())


def test_wide_sparse_ridge_makes_no_dense_copy(rng, tmp_path):
    x = need("scipy.sparse").random_array((300, 100_000), density=0.002, format="csr", rng=rng)
    y = rng.standard_normal(300)
    tracemalloc.start()
    fit = ef.ols(x, y, ridge=0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 300 * 100_000 / 3
    ef.save(tmp_path / "fit.npz", fit)
    loaded = ef.load(tmp_path / "fit.npz")
    assert np.array_equal(loaded.leverage(x), fit.leverage(x))
    assert_close(x.T @ loaded.residuals(x, y), 0.5 * fit.coef, 0, 1e-12)


@pytest.mark.parametrize("ridge", [1e-3, 1e3])
def test_a_constant_that_rests_on_a_tiny_direction(spellman, ridge):
    x, y = spellman.expression, spellman.time
    fit = ef.ols(x, y, ridge=ridge, intercept=False)
    assert np.abs(x @ np.linalg.lstsq(x, np.ones(len(x)))[0] - 1).max() < 1e-10
    assert fit.has_constant
    assert_close(fit.r2, 1 - np.mean((y - x @ fit.coef) ** 2) / y.var(), 1e-9)
