"""Robust and clustered errors where the usual formulas cancel, against exact arithmetic."""

import tracemalloc

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import regression
from tests.libraries import WITHOUT_FLOAT64, assert_close, assert_digits, float_types, host, need

each_kind = pytest.mark.parametrize("kind", ["hc0", "hc1", "hc2", "hc3", "cluster"])


def fitted(xp, x, y, kind, clusters, weights=None, **options):
    options |= {"clusters": clusters} if kind == "cluster" else {"cov_type": kind}
    return ef.ols(xp(x), xp(y), weights=xp(weights), **options)


def all_errors(fit):
    fit = host(fit)
    return np.r_[fit.stderr, fit.intercept_stderr]


def assert_exact(xp, x, y, kind, clusters, rtol, weights=None, undecided=slice(None)):
    """Exact errors for the `undecided` terms, and NaN for the others."""
    fit = fitted(xp, x, y, kind, clusters, weights)
    labels = clusters if kind == "cluster" else None
    errors = exact.robust_errors(x, y, kind, weights=weights, clusters=labels)
    expected = np.full_like(errors, np.nan)
    expected[undecided] = errors[undecided]
    assert_close(all_errors(fit), expected, rtol)
    return fit


def with_outlier(size, dtype):
    x, y = np.random.default_rng(0).standard_normal((2, 100)).astype(dtype)
    x[0], y[0] = size, 5
    return x[:, None], y


@pytest.mark.float32
def test_a_typing_slip_has_high_leverage_but_not_one(xp):
    x, y = map(xp, with_outlier(999, np.float32))
    fit = ef.ols(x, y, cov_type="hc3")
    assert_digits(host(fit.stderr)[0], "0.049748")
    assert_digits(host(fit.cooks_distance(x, y))[0], "1330")


@pytest.mark.float32
@each_kind
def test_any_leverage(xp, kind):
    for dtype, rtol in float_types(xp):
        for size in (30, 999, 99_999_999, 1e15, *[1e37] * (xp.name == "numpy")):
            assert_exact(xp, *with_outlier(size, dtype), kind, np.arange(100) % 9, rtol)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
@each_kind
def test_several_outliers_among_weights_offsets_and_a_singleton(xp, rng, kind):
    x, y = regression(rng, 60)
    x[:, 1] += 1000
    x[:, 3] = np.arange(60) == 7
    x[0, 0], x[1, 1], x[2, 2], x[3, 2] = 1e6, -1e9, 1e5, 2e5
    y[1] = 1e6
    weights = rng.uniform(0.2, 3, 60) * (np.arange(60) != 9)
    for dtype, rtol in float_types(xp):
        data = (x.astype(dtype), y.astype(dtype))
        assert_exact(xp, *data, kind, np.arange(60) % 7, rtol, weights.astype(dtype), [0, 1, 2, 4])


@pytest.mark.float32
@each_kind
def test_unequal_noise(xp, rng, kind):
    group, noise = np.arange(300) // 100, rng.standard_normal(300)
    x, clusters = (group[:, None] == [1, 2]) * 1.0, np.arange(300) // 10
    for dtype, rtol in float_types(xp):
        for ratio in (1e2, 1e5, 1e8) if dtype == np.float32 else (1e5, 1e9, 1e16):
            y = (noise * np.where(group == 2, ratio, 1)).astype(dtype)
            fit = assert_exact(xp, x.astype(dtype), y, kind, clusters, rtol)
            if kind == "hc0":
                by_hand = np.sqrt((y[:100].var(dtype=float) + y[100:200].var(dtype=float)) / 100)
                assert_close(host(fit.stderr)[0], by_hand, rtol)


def test_intervals_and_the_wald_test_keep_the_quiet_groups(rng):
    group = np.arange(300) // 100
    y = rng.standard_normal(300) * np.where(group == 0, 1e9, 1)
    fit = ef.ols(group[:, None] == [1, 2], y, cov_type="hc0")
    means, variances = y.reshape(3, 100).mean(axis=1), y.reshape(3, 100).var(axis=1) / 100
    width = np.ptp(fit.predict_interval([[1, 0]], kind="confidence"))
    assert_close(width, 2 * need("scipy.stats").t.ppf(0.975, 297) * np.sqrt(variances[1]), 1e-5)
    pooled = np.average(means, weights=1 / variances)
    assert_close(fit.fvalue, np.sum((means - pooled) ** 2 / variances) / 2, 1e-5)


@pytest.mark.not_on("jax-xla")
@each_kind
def test_ill_conditioned_and_nearly_perfect_fits(xp, rng, kind):
    x = exact.with_spectrum(rng, 80, np.geomspace(1, 2e-5, 3)) + 2
    for noise in (1, 1e-9):
        y = x @ [1, 2, 3] + noise * rng.standard_normal(80)
        assert_exact(xp, x, y, kind, np.arange(80) % 11, 1e-10)


@pytest.mark.float32
def test_one_row_decides_a_term(xp, penguins):
    x = np.c_[penguins.heart_rate, np.arange(307) == 0]
    for dtype, rtol in float_types(xp):
        fit = ef.ols(xp(x, dtype), xp(penguins.vo2, dtype), cov_type="hc3")
        assert_close(fit.stderr, [0.00979451811683, np.nan], rtol)
        assert np.isnan(host(fit.fvalue))
        limits = host(fit.predict_interval(xp(x[:2], dtype)))
        assert np.isnan(limits).tolist() == [[True, True], [False, False]]
        assert "for 'x1': cannot be estimated once a single row is left out" in fit.summary()


@pytest.mark.float32
def test_one_cluster_decides_a_term(xp, penguins):
    rate, vo2, bird, _ = penguins
    x = np.c_[rate, bird[:, None] == np.unique(bird)[1:]]
    for dtype, rtol in float_types(xp):
        fit = ef.ols(xp(x, dtype), xp(vo2, dtype), clusters=bird)
        assert_close(all_errors(fit), [0.01101254, *[np.nan] * 24], max(rtol, 5e-7))
        assert "and 16 more: cannot be estimated once a single cluster" in fit.summary()


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
def test_which_terms_a_cluster_decides(xp, rng):
    cluster, year = np.divmod(np.arange(150), 5)
    x, y = rng.standard_normal((2, 150))
    outlying = np.r_[1e3 if xp.name in WITHOUT_FLOAT64 else 1e9, x[1:]]
    for columns, undecided in [
        ([x, cluster == 4], [0, 2]),
        ([x, (cluster == 4) & (year > 2)], [0, 2]),
        ([x, cluster < 2], [0, 1, 2]),
        ([x, cluster != 4], [0]),
        ([x, x * (cluster == 4), cluster == 4, year == 1], [0, 3, 4]),
        ([outlying, cluster == 0], [0, 2]),
        ([x, *(cluster == c for c in range(1, 30)), year == 2], [0, 30]),
    ]:
        for dtype, rtol in float_types(xp):
            design = np.array(columns, dtype).T
            assert_exact(xp, design, y.astype(dtype), "cluster", cluster, rtol, None, undecided)


@pytest.mark.parametrize("kind", ["hc3", "cluster"])
def test_every_source_and_a_batch_agree(rng, tmp_path, kind):
    x, y = regression(rng, 90_000)
    x[:, 3], x[80_000, 0], clusters = np.arange(90_000) == 50_000, 1e12, np.arange(90_000) % 40
    ys = np.c_[y, y * np.where(x[:, 1] > 3, 1e9, 1)]
    options = {"clusters": clusters} if kind == "cluster" else {"cov_type": kind}
    expected = ef.ols(x, ys, **options).stderr
    assert np.isnan(expected).all(axis=1).tolist() == [False, False, False, True]
    with need("h5py").File(tmp_path / "data.h5", "w") as file:
        file["x"], file["y"] = x, ys
        for given in (
            (file["x"], file["y"]),
            (need("scipy.sparse").csr_array(x), ys),
            (need("dask.array").from_array(x, chunks=(20_000, 2)), ys),
        ):
            assert_close(ef.ols(*given, **options).stderr, expected, 1e-10)
    easy = regression(rng, 90_000, batch=(2,))[0]
    batch = ef.ols(np.r_[easy, x[None]], np.stack([ys] * 3), **options).stderr
    assert_close(batch, [*(ef.ols(e, ys, **options).stderr for e in easy), expected], 1e-10)


@pytest.mark.backends("jax")
@pytest.mark.parametrize("kind", ["hc3", "cluster"])
def test_under_jit(xp, kind):
    (x, y), clusters = with_outlier(1e9, np.float64), np.arange(100) % 9
    x = np.c_[x, np.arange(100) == 5]
    options = {"clusters": clusters} if kind == "cluster" else {"cov_type": kind}
    fit = need("jax").jit(lambda x, y: ef.ols(x, y, **options))(xp(x), xp(y))
    expected = exact.robust_errors(x, y, kind, clusters=options.get("clusters"))
    assert_close(all_errors(fit), expected * [1, np.nan, 1], 1e-10)


def deleted_row(x, y, row):
    """Cook's distance and the external residual, from exact fits with and without the row."""
    whole, others = exact.least_squares(x, y), np.arange(len(x)) != row
    rest = exact.least_squares(x[others] - x[row].astype(float), y[others])
    miss, odds = float(y[row]) - rest.intercept, (rest.intercept_stderr / rest.sigma) ** 2
    cook = (miss / whole.sigma) ** 2 * odds / (1 + odds) / (x.shape[1] + 1)
    return cook, miss / rest.sigma / np.sqrt(1 + odds)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla", "jax-x32")
def test_diagnostics_of_wild_rows(xp, rng):
    for dtype, rtol in float_types(xp):
        x, y = (np.round(a * 64).astype(dtype) for a in regression(rng, 50, 3))
        x[:, 2] = np.arange(50) == 7
        for column, size in ((x[:, 0], 2.0**22), (y, 2.0**40)):
            column[3], before = size, column[3]
            fit, (cook, external) = ef.ols(xp(x), xp(y)), deleted_row(x, y, 3)
            distances = host(fit.cooks_distance(xp(x), xp(y)))
            assert np.flatnonzero(np.isnan(distances)).tolist() == [7]
            assert_close(distances[3], cook, 10 * rtol)
            assert_close(host(fit.studentized_residuals(xp(x), xp(y)))[3], external, 10 * rtol)
            # Without the other rows there is nothing to refit.
            assert np.isnan(host(fit.studentized_residuals(xp(x[3:4]), xp(y[3:4])))) or size < 1e7
            column[3] = before


@pytest.mark.parametrize(
    ("p", "options"),
    [
        (50, {"cov_type": "hc3"}),
        (50, {"clusters": np.arange(2000) % 1000}),
        (90, {"cov_type": "hc1"}),
    ],
    ids=["hc3", "clusters", "too many to keep"],
)
@pytest.mark.slow
def test_many_responses_take_little_memory(rng, p, options):
    x, y = rng.standard_normal((2000, p)), rng.standard_normal((2000, 2000))
    tracemalloc.start()
    fit = ef.ols(x, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * (x.nbytes + y.nbytes)
    for j in (0, 1234, 1999):
        alone = ef.ols(x, y[:, j], **options)
        assert_close(fit.stderr[:, j], alone.stderr, 1e-10)
        assert_close(fit.fvalue[j], alone.fvalue, 1e-9)
    if p == 50:
        assert_close(fit.predict_interval(x[:3])[:, -1], alone.predict_interval(x[:3]), 1e-10)
    else:
        with pytest.raises(ValueError, match="Fit fewer responses"):
            fit.predict_interval(x[:3])


@pytest.mark.parametrize("kind", ["hc0", "hc3", "cluster"])
def test_rows_dropped_for_their_response_stay_dropped(rng, kind):
    x = np.c_[rng.standard_normal((50, 2)), np.isin(np.arange(50), [1, 6])]
    y, kept = x.sum(axis=1) + rng.standard_normal(50), (np.arange(50) < 5) | (np.arange(50) > 9)
    x[0, 0] *= 800
    y[~kept] = np.nan

    def errors(rows, **options):
        clusters = np.arange(50)[rows] // 2 if kind == "cluster" else None
        return ef.ols(x[rows], y[rows], cov_type=kind, clusters=clusters, **options).stderr

    assert np.isnan(errors(kept)).tolist() == [False, False, True]
    assert_close(errors(slice(None), missing="drop"), errors(kept), 1e-10)


@pytest.mark.not_on("jax-xla")
def test_cluster_labels_with_gaps_in_their_range(xp, rng):
    x, y = rng.standard_normal((5000, 2)), rng.standard_normal(5000)
    labels = rng.integers(1, 15, 5000) * 3
    fit, named = ef.ols(xp(x), xp(y), clusters=labels), ef.ols(x, y, clusters=labels.astype(str))
    assert int(fit.n_clusters) == 14
    assert_close(fit.stderr, named.stderr, 1e-10)


@pytest.mark.parametrize("rows", [1, 2, 7, 64, 1001])
def test_one_large_cluster_score_does_not_reach_the_others(xp, rng, rows):
    from eigenfit._engine.backend import backend_of
    from eigenfit._engine.primitives.labels import sums_by_label

    codes = rng.geometric(0.3, (2, rows, 1)) - 1
    values, labels = rng.standard_normal((2, rows, 3)) * np.where(codes, 1, 1e30), codes.max() + 2
    expected = (codes == np.arange(labels)).mT @ values
    backend = backend_of(xp(values))
    with backend.scope():
        sums = backend.run(sums_by_label.__wrapped__, xp(values), xp(codes), int(labels))
    assert_close(sums, expected, 1e-12, 1e-13)
