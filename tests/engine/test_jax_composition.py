"""JAX as its users write it: eager calls, results as trees, running summaries and samples."""

import logging
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import backend_of
from tests.examples import factors, lstsq, regression, svd_pca
from tests.libraries import assert_close, host, need

pytestmark = [
    pytest.mark.float32,
    pytest.mark.backends("jax-x32"),
    pytest.mark.not_on("jax-x32-xla"),
]


@pytest.fixture
def jax(xp):
    return need("jax")


@pytest.fixture
def data(xp, rng):
    return [xp(array, np.float32) for array in regression(rng, 64, 4)]


@pytest.fixture
def programs(jax, caplog):
    """Gives the names of those that are compiled within it."""

    @contextmanager
    def watch():
        names = []
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            yield names
        names += [line for line in caplog.messages if line.startswith("Compiling")]

    return watch


def analyses(x, y):
    labels = np.arange(len(x)) % 5
    fit, model, pls = ef.ols(x, y, cov_type="hc1"), ef.pca(x, 2), ef.pls(x, y, "cv", max_k=2)
    summary = ef.moments(iter([(x, y), (x, y)])) + ef.moments(x, y)
    yield from (fit.coef, fit.intercept, fit.r2, fit.rank, fit.pvalue, fit.predict_interval(x))
    yield from (model.components, model.transform(x), model.explained_variance_ratio, model.q(x))
    yield from (pls.coef, pls.x_weights, pls.predict(x), summary.ols().coef, summary.covariance())
    yield from (ef.ols(x, y, absorb=labels).stderr, ef.ridge_cv(x, y).coef, ef.covariance(x))


@pytest.mark.everywhere
def test_eager_calls_compile_nothing(xp, rng, programs):
    x, y = (array.astype(np.float32) for array in regression(rng, 83, 3))
    there = xp(x), xp(y)
    with programs() as compiled:
        found = list(analyses(*there))
    assert not compiled
    assert xp.holds(*found)
    for ours, expected in zip(found, analyses(x, y), strict=True):
        assert_close(ours, expected, 1e-5, 1e-30)


@pytest.mark.parametrize("options", [{}, {"cov_type": "hc1"}])
def test_an_accelerator_compiles_only_its_passes(xp, rng, programs, monkeypatch, options):
    monkeypatch.setattr("eigenfit._engine.backend._jax.JaxBackend.accelerator", True)
    x, y = (array.astype(np.float32) for array in regression(rng, 20_011 + len(options), 7))
    there = xp(x), xp(y)
    with programs() as compiled:
        fit = ef.ols(*there, **options)
    assert 0 < len(compiled) <= 4
    with programs() as compiled:
        model = ef.pca(there[0], 2)
    assert 0 < len(compiled) <= 4
    assert xp.holds(fit.coef, model.components)
    assert fit.coef.dtype == model.components.dtype == fit.pvalue.dtype == np.float32
    assert_close(fit.stderr, ef.ols(x, y, **options).stderr, 1e-5)
    assert_close(model.explained_variance, svd_pca(x.astype(float), 2)[0], 1e-5)


TRACEABLE = {
    "ols": ef.ols,
    "no intercept": partial(ef.ols, intercept=False),
    "ridge": partial(ef.ols, ridge=1.0),
    "hc1": partial(ef.ols, cov_type="hc1"),
    "two ways": lambda x, y: ef.ols(x, y, clusters={n: np.arange(len(x)) % n for n in (3, 4)}),
    "pca": lambda x, _: ef.pca(x, 2),
    "given": lambda x, _: ef.pca_from_covariance(ef.covariance(x), 2),
    "moments": ef.moments,
    "ridge of moments": lambda x, y: ef.moments(x, y).ols(ridge=1.0),
    "pca of moments": lambda x, _: ef.moments(x).pca(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
@pytest.mark.parametrize("shape", [(40, 3), (12, 80)], ids=["tall", "wide"])
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_tree_depends_only_on_options_and_shapes(xp, jax, rng, name, shape):
    def outline(result):
        leaves, structure = jax.tree.flatten(result)
        return structure, [(np.shape(leaf), jax.numpy.result_type(leaf)) for leaf in leaves]

    x, y = (array.astype(np.float32) for array in regression(rng, *shape))
    awkward = np.c_[np.arange(len(x)) == 0, x[:, 2], x[:, 2:]].astype(np.float32)
    traced = outline(jax.eval_shape(TRACEABLE[name], x, y))
    for design in (x, awkward):
        of_constants = partial(TRACEABLE[name], xp(design), xp(y))
        assert outline(of_constants()) == traced
        assert outline(jax.eval_shape(of_constants)) == traced


@pytest.mark.slow
def test_a_fit_is_a_carry_a_branch_and_a_checkpoint(jax, data, tmp_path):
    x, y = data
    first, doubled = ef.ols(x, y), ef.ols(x, 2 * y)

    def refit(old, factor):
        return jax.lax.cond(factor > 0, lambda: ef.ols(x, factor * y), lambda: old), old.coef

    last, before = jax.lax.scan(refit, first, np.float32([-1, 2, -1]))
    assert_close(before, np.outer([1, 1, 2], first.coef), 1e-4)
    stacked = jax.tree.map(lambda *parts: jax.numpy.stack(parts), first, last)
    assert_close(stacked.stderr, np.stack([first.stderr, doubled.stderr]), 1e-4)

    np.savez(tmp_path / "fit.npz", *jax.tree.leaves(doubled))
    restored = jax.tree.structure(last).unflatten(np.load(tmp_path / "fit.npz").values())
    assert_close(restored.predict_interval(x), host(doubled.predict_interval(x)), 1e-6)
    assert restored.summary() == doubled.summary()
    assert jax.eval_shape(ef.ols, x, y).coef.shape == (4,)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 50])
def test_a_running_summary(xp, jax, rng, rows, tmp_path):
    x = (factors(rng, 20 * rows, 6) + 100).astype(np.float32)
    y = (x[:, 0] + rng.standard_normal(len(x))).astype(np.float32)
    chunks = xp(x.reshape(20, rows, 6)), xp(y.reshape(20, rows))

    def add(total, chunk):
        total += ef.moments(*chunk)
        return total, total.pca(2).explained_variance

    total, variances = jax.lax.scan(add, ef.moments(xp(x[:0]), xp(y[:0])), chunks)
    x, y = x.astype(float), y.astype(float)
    assert_close(variances[9], svd_pca(x[: 10 * rows], 2)[0], 1e-3)
    assert int(total.n_samples) == len(x)
    for fit in (total.ols(), jax.jit(lambda total: total.ols())(total)):
        assert_close(fit.coef, lstsq(x, y)[0], 0, 1e-4)
        assert_close(fit.stderr, ef.ols(x, y).stderr, 1e-4)
    ef.save(tmp_path / "total.npz", total)
    assert_close(ef.load(tmp_path / "total.npz").ols().coef, lstsq(x, y)[0], 0, 1e-4)


@pytest.mark.slow
def test_a_long_run_of_small_chunks_does_not_drift(xp, jax, rng):
    x = rng.standard_normal((200_000, 4, 2)).astype(np.float32)
    start = ef.moments(xp(x[0, :0]))
    total = jax.lax.scan(lambda total, chunk: (ef.moments(chunk) + total, None), start, xp(x))[0]
    assert_close(total.covariance(), np.cov(x.reshape(-1, 2).T), 0, 1e-4)


def test_merging_in_float32_keeps_the_rank(xp, rng):
    z = rng.standard_normal((60, 8, 2)) * [1, 0.02]
    x, y = (z + 1e4).astype(np.float32), (z @ [1, 50]).astype(np.float32)
    total = sum(ef.moments(xp(a), xp(b)) for a, b in zip(x, y, strict=True))
    expected = lstsq(x.reshape(-1, 2).astype(float), y.ravel().astype(float))[0]
    assert_close(total.ols().coef, expected, 1e-4)


def test_summaries_stack_and_unstack(jax, data):
    x, y = (array.reshape(2, 32, *array.shape[1:]) for array in data)
    expected = ef.ols(x, y).coef
    stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *map(ef.moments, x, y))
    assert_close((stacked + ef.moments(x, y)).ols().coef, expected, 1e-4)
    second = jax.tree.map(lambda leaf: leaf[1], ef.moments(x, y))
    assert_close(second.ols().coef, expected[1], 1e-4)


def test_times_in_seconds_are_not_rounded(xp, jax, rng):
    steps = 20 * np.arange(96)
    times = jax.numpy.asarray(1_700_000_000 + steps)
    y = (0.01 * steps + rng.standard_normal(96)).astype(np.float32)
    fit = ef.ols(times, xp(y))
    assert_close(fit.coef, np.polyfit(steps, y, 1)[:1], 1e-4)
    assert_close(fit.predict(times), np.polyval(np.polyfit(steps, y, 1), steps), 0, 1e-4)
    traced = jax.jit(ef.covariance)(jax.numpy.stack([times, times - times[0]], axis=1))
    assert np.isnan(traced[0, 0])


@pytest.mark.slow
def test_a_gradient_does_not_depend_on_units(jax, data):
    x, y = data
    slopes = jax.jit(jax.grad(lambda y, weights: ef.ols(x, y, weights=weights).r2, (0, 1)))
    weights = 1 + abs(x[:, 0])
    expected = slopes(y, weights)
    for unit in (1e-12, 1e8, 1e17):
        for found, own in zip(slopes(y * unit, weights * unit), expected, strict=True):
            assert_close(found * unit, own, 0, 1e-4)


def test_nor_on_those_of_x(jax, data):
    def loss(x, y):
        fit = ef.ols(x, y)
        return fit.coef.sum() + fit.stderr[0]

    x, y = data
    both = jax.jit(jax.value_and_grad(loss, (0, 1)))
    value, slopes = both(x, y)
    # In JAX 0.7 a standard error's gradient is NaN in smaller units.
    least = 1e-18 if jax.__version_info__ < (0, 8) else 1e-20
    for unit in (least, 1e-14, 1e20):
        found, own = both(x * unit, y * unit)
        assert_close(found, value, 1e-4)
        for a, b in zip(own, slopes, strict=True):
            assert_close(a * unit, b, 0, 1e-5)


@pytest.mark.parametrize("scale", [False, True])
def test_nor_does_that_of_a_pca(jax, data, scale):
    def loss(x):
        model = ef.pca(x, 2, scale=scale)
        return (model.components**3).sum() + model.t2(x[0])

    gradient = jax.jit(jax.grad(loss))
    for unit in (1e-15, 1e16, 1e18):
        assert_close(gradient(data[0] * unit) * unit, gradient(data[0]), 0, 1e-4)


def test_a_count_that_overflows_spoils_only_what_needs_it(xp, jax, data):
    x, y = data
    total = ef.moments(x, y)
    doubled = jax.jit(lambda total: jax.lax.fori_loop(0, 26, lambda _, a: a + a, total))(total)
    assert int(doubled.n_samples) == 2**31 - 1
    assert_close(doubled.covariance(), np.cov(host(x).T, bias=True), 1e-4, 1e-6)
    with pytest.raises(ValueError, match="counted"):
        doubled.ols()


def test_a_model_maps_over_samples(jax, data):
    x, y = data
    model, fit = ef.pca(x, 2), ef.ols(host(x).astype(float), host(y).astype(float))
    assert_close(jax.vmap(model.transform)(x), host(model.transform(x)), 0, 1e-5)
    assert_close(jax.vmap(fit.predict)(x), fit.predict(host(x)), 0, 1e-5)
    assert_close(jax.grad(fit.predict)(x[0]), fit.coef, 1e-6)


def test_one_component_maps_there_and_back(jax, data):
    x = data[0]
    model = ef.pca(x, 1)
    points = jax.vmap(lambda row: model.inverse_transform(model.transform(row)))(x)
    assert points.shape == x.shape
    assert_close(points, host(model.inverse_transform(model.transform(x))), 0, 1e-5)


def test_fits_along_a_path_of_ridges_stack(xp, jax, data):
    fits = [ef.ols(*data, ridge=ridge) for ridge in xp(np.array([0.0, 1.0]), np.float32)]
    path = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *fits)
    assert_close(path.coef[0], host(ef.ols(*data).coef), 1e-4)


def test_an_impossible_traced_ridge_is_not_ok(jax, data):
    fit = jax.jit(lambda ridge: ef.ols(*data, ridge=ridge))
    assert fit(1.0).ok
    for ridge in (-1e-6, np.nan, np.inf):
        assert not fit(ridge).ok
        assert np.isnan(fit(ridge).coef).all()


def test_vmap_over_a_numpy_constant(jax, rng):
    x = rng.standard_normal((3, 20, 2), np.float32)

    def both(x):
        return ef.covariance(x), ef.moments(x).covariance()

    for found in jax.jit(lambda: jax.vmap(both)(x))():
        assert_close(found, np.stack([np.cov(own.T) for own in x]), 1e-4)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_other_data_follows_a_traced_ridge(jax, data, library):
    def slope(*arrays):
        x, y = (need(library).asarray(array.copy()) for array in arrays)
        return jax.jit(jax.grad(lambda ridge: ef.ols(x, y, ridge=ridge).coef[0]))(np.float32(2))

    x, y = (host(array) for array in data)
    centred = x - x.mean(axis=0, dtype=float)
    matrix = centred.T @ centred + 2 * np.eye(x.shape[1])
    expected = -np.linalg.solve(matrix, np.linalg.solve(matrix, centred.T @ y))[0]
    assert_close(slope(x, y), expected, 1e-4)


def test_a_fit_can_be_donated(jax, data):
    expected = host(ef.ols(*data).coef)
    assert_close(jax.jit(lambda fit: fit, donate_argnums=0)(ef.ols(*data)).coef, expected, 0)


def test_a_summary_of_a_traced_gap_names_it(jax, data):
    summary = jax.jit(ef.moments)(data[0].at[3, 1].set(np.nan))
    with pytest.raises(ValueError, match="traced chunk held NaN"):
        summary.pca(2)


def test_merging_in_a_trace_invents_no_component(xp, jax):
    x = xp(need("sklearn.datasets").load_breast_cancer().data[:480, :20], np.float32)
    ranks = jax.lax.map(
        lambda x: (ef.moments(x[:3]) + ef.moments(x[3:])).pca().rank, x.reshape(60, 8, 20)
    )
    assert (host(ranks) == 7).all()


def test_a_traced_summary_of_wide_rows(xp, jax, rng):
    x = (rng.standard_normal((20, 80)) + 1e3).astype(np.float32)
    y = rng.standard_normal(20).astype(np.float32)
    centred = x - x.mean(axis=0, dtype=float)
    expected = np.linalg.pinv(centred, rcond=1e-10) @ y
    with pytest.warns(ef.RankWarning):
        fit = jax.jit(ef.moments)(xp(x, np.float32), xp(y, np.float32)).ols()
    assert_close(fit.coef, expected, 0, 1e-4 * abs(expected).max())


@pytest.mark.backends("jax-x32")
@pytest.mark.not_on()
def test_what_has_no_float64(xp, jax, data):
    x, y = data
    wide = host(x).astype(float), host(y).astype(float)
    expected = ef.ols(*wide)
    for fit in (
        ef.ols(x, wide[1].tolist()),
        ef.ols(*(array.tolist() for array in wide), backend="jax"),
        ef.moments(*wide).to("jax", "float32").ols(),
        ef.lm("y ~ a + b + c + d", dict(zip("abcdy", [*x.T, y], strict=True))),
    ):
        assert xp.holds(fit.coef)
        assert_close(fit.coef, expected.coef, 1e-4)
    assert xp.holds(expected.predict(x))
    assert_close(expected.predict(x), expected.predict(wide[0]), 0, 1e-5)
    with pytest.raises(ValueError, match="y is float64.*jax_enable_x64"):
        ef.ols(x, wide[1])


@pytest.mark.slow
def test_strict_promotion(jax, data):
    def loss(x, y):
        fit, model = ef.ols(x, y, cov_type="hc1"), ef.pca(x, 2, scale=True)
        return fit.stderr.sum() + fit.predict(x[0]) + model.t2(x).sum() + ef.covariance(x).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(jax.value_and_grad(loss), *data)
    assert shapes[1].shape == data[0].shape


LABELS = np.arange(64) % 4
UNTRACEABLE = {
    "lm": lambda x, y: ef.lm("y ~ a", {"y": y, "a": x[:, 0]}).coef,
    "pls": lambda x, y: ef.pls(x, y, 2).coef,
    "validated": lambda x, y: ef.pcr(x, y, "cv").coef,
    "ridge_cv": lambda x, y: ef.ridge_cv(x, y).coef,
    "absorb": lambda x, y: ef.ols(x, y, absorb=LABELS).coef,
    "by": lambda x, y: ef.ols(x, y, by=LABELS).coef,
    "per_response": lambda x, _: ef.ols(x[:, :2], x[:, 2:], missing="per_response").coef,
    "covariates": lambda x, y: ef.pca(x, 2, covariates=y).components,
    "impute": lambda x, _: ef.impute(x, 1),
    "choose_k": lambda x, _: 1.0 * ef.choose_k(x) * x,
    "limits": lambda x, _: ef.outlier_limits(x, 1).q,
}
UNDIFFERENTIABLE = {
    "pcr": lambda x, y: ef.pcr(x, y, 2).coef,
    "moments": lambda x, y: ef.moments(x, y).ols().coef,
}


@pytest.mark.parametrize("name", UNTRACEABLE | UNDIFFERENTIABLE)
def test_what_cannot_be_traced_says_so(jax, data, name):
    function = (UNTRACEABLE | UNDIFFERENTIABLE)[name]
    ways = [jax.grad(lambda *arrays: function(*arrays).sum())]
    for way in ways + [jax.jit(function)] * (name in UNTRACEABLE):
        with pytest.raises((TypeError, ValueError), match="be traced|no gradient") as caught:
            way(*data)
        assert caught.type in (TypeError, ValueError)


@pytest.mark.parametrize(("name", "ways"), [("time", ()), ("clusters", (2,))])
def test_labels_that_cannot_be_traced_are_named(jax, data, rng, name, ways):
    labels = rng.integers(8, size=(64, *ways))
    with pytest.raises(TypeError, match=f"{name} is sorted"):
        jax.eval_shape(lambda labels: ef.ols(*data, **{name: labels}), labels)


@pytest.mark.parametrize("name", ["psum", "pmean"])
def test_summaries_cannot_be_summed_leaf_by_leaf(jax, data, name):
    def merged(x):
        return getattr(jax.lax, name)(ef.moments(x), "parts").covariance()

    with pytest.raises(TypeError, match="all_gather"):
        jax.eval_shape(jax.vmap(merged, axis_name="parts"), data[0].reshape(2, 32, 4))


@pytest.mark.parametrize("shape", [(1024,), (1000,), (64, 16)])
def test_a_gradient_through_held_out_rows(jax, data, rng, shape):
    def loss(x, rows):
        return (ef.pca(x, 2).t2(rows) ** 2).mean()

    x, rows = host(data[0]).astype(float), rng.poisson(0.3, (*shape, 4)).astype(np.float32)
    step = 1e-6 * rng.standard_normal(x.shape)
    expected = (loss(x + step, rows.astype(float)) - loss(x - step, rows.astype(float))) / 2
    found = host(jax.jit(jax.grad(loss))(data[0], rows))
    assert_close((found * step).sum(), expected, 1e-3)


def test_a_second_derivative_through_a_batch_of_rows(jax, xp, rng):
    x, y, rows = (rng.normal(1, size=size) for size in [(150, 8), (150, 2), (64, 32, 8)])
    fit, rows = ef.ols(xp(x, np.float32), xp(y, np.float32)), xp(rows, np.float32)
    mean = xp(x.mean(0), np.float32)
    is_coef = jax.tree.map(lambda leaf: np.array_equal(leaf, fit.coef), fit)

    def ours(coef, rows):
        model = jax.tree.map(lambda leaf, is_own: coef if is_own else leaf, fit, is_coef)
        return model.predict(rows)

    def by_hand(coef, rows):
        return (rows - mean) @ coef + xp(y.mean(0), np.float32)

    def twice(predict):
        once = jax.grad(
            lambda coef, shift, x: (predict(coef, x + shift).mean(0) ** 2).sum(), (0, 1)
        )
        return jax.grad(lambda *arrays: sum(part.sum() for part in once(*arrays)), (0, 1))

    arrays = fit.coef, 0 * mean, rows
    for found, expected in zip(jax.jit(twice(ours))(*arrays), twice(by_hand)(*arrays), strict=True):
        assert_close(found, host(expected), 1e-4, 1e-4)


@pytest.mark.slow
def test_a_p_value_has_no_gradient(jax, data):
    x, y = data
    assert np.isnan(jax.grad(lambda y: ef.ols(x, y).pvalue[0])(y)).all()


@pytest.mark.slow
def test_nor_do_summaries_formulas_and_inference(xp, rng, programs, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._jax.JaxBackend.accelerator", True)
    x, y = (array.astype(np.float32) for array in regression(rng, 140_003, 2))
    there = xp(x), xp(y)
    columns = {"a": xp(x[:, 0]), "b": xp(x[:, 1]), "y": there[1]}
    expected = ef.ols(x, y)
    for call in (lambda: ef.moments(*there).ols(), lambda: ef.lm("y ~ a + b", columns)):
        with programs() as compiled:
            fit = call()
            found = fit.stderr, fit.conf_int()
        assert 0 < len(compiled) <= 4
        assert xp.holds(*found)
        assert_close(found[0], expected.stderr, 1e-5)


@pytest.mark.slow
def test_small_variances_of_many_variables(jax, xp, rng):
    """Two near copies grow louder, until their products lose the variance of their difference."""
    loudness = np.array([3, 15, 30, 80, 150, 1000])[:, None, None]
    x = rng.standard_normal((len(loudness), 2000, 130)) * np.r_[2, 2, np.ones(128)]
    x[..., :2] += loudness * rng.standard_normal((2000, 1))
    x = x.astype(np.float32)
    found = jax.jit(lambda x: ef.pca(x, 2, solver="eigh").explained_variance)(xp(x, np.float32))
    assert_close(found, np.stack([svd_pca(member, 2)[0] for member in x]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("first", [8, 18, 40, 300])
def test_the_gradient_of_a_small_component_of_many_variables(jax, xp, rng, first):
    turn = np.linalg.qr(rng.standard_normal((130, 130)))[0]
    x = rng.standard_normal((1000, 130)) * np.r_[first, 1, np.full(128, 0.5)] @ turn
    x = x.astype(np.float32)
    gradient = jax.jit(jax.grad(lambda x: (ef.pca(x, 2).components[1] ** 4).sum()))
    found = host(gradient(xp(x, np.float32)))
    step = 1e-4 * found / np.linalg.norm(found)
    above, below = ((svd_pca(x.astype(float) + s, 2)[1][1] ** 4).sum() for s in (step, -step))
    assert_close(np.linalg.norm(found), (above - below) / 2e-4, 1e-3)


@pytest.mark.slow
def test_vmap_gives_lapack_no_batch_on_few_threads(jax, xp, rng, monkeypatch):
    """Each would hold one of XLA's threads while it waited for the others."""
    monkeypatch.setattr("eigenfit._engine.backend._jax_linalg.allowed_threads", lambda: 2)
    jax.clear_caches()
    x = np.stack([factors(rng, 70, 6) for _ in range(3)]).astype(np.float32)
    mapped = jax.jit(jax.vmap(lambda x: ef.pca(x, 2).explained_variance))
    program = mapped.lower(xp(x, np.float32))
    calls = [line for line in program.as_text().splitlines() if "custom_call @lapack" in line]
    assert calls
    assert not [line for line in calls if "tensor<3x" in line]
    assert_close(program.compile()(x), np.stack([svd_pca(member, 2)[0] for member in x]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("order", [31, 32, 33, 100, 1024, 1025])
def test_factors_on_both_sides_of_the_blocked_orders(xp, rng, order):
    turn = np.linalg.qr(rng.standard_normal((order, order)))[0]
    gram = (turn * np.logspace(0, -5, order) @ turn.T).astype(np.float32)
    matrices = xp(np.stack([gram, gram - np.float32(1e-3) * np.eye(order)]), np.float32)
    backend = backend_of(matrices)
    lower = backend.cholesky(matrices)
    factor, failed = host(lower).astype(float)
    inverse = host(backend.invert_upper(lower.mT))[0].astype(float)
    assert np.isnan(failed[-1, -1])
    assert not np.triu(factor, 1).any()
    assert not np.tril(inverse, -1).any()
    # The bounds of substitution, entry by entry (Higham 2002, theorems 10.3 and 8.5).
    roundings = order * np.finfo(np.float32).eps
    assert (abs(factor @ factor.T - gram) <= roundings * abs(factor) @ abs(factor.T)).all()
    assert (
        abs(factor.T @ inverse - np.eye(order)) <= roundings * abs(factor.T) @ abs(inverse)
    ).all()


def test_the_length_of_the_programs(jax, data):
    def lines(function):
        return len(jax.jit(function).lower(*data).as_text().splitlines())

    assert lines(lambda x, y: ef.ols(x, y).coef) <= 4700
    assert lines(lambda x, _: ef.pca(x, 2).components) <= 2700


@pytest.mark.slow
@pytest.mark.parametrize("is_mapped", [False, True], ids=["batch", "vmap"])
def test_a_large_batch_with_a_hard_member_returns(xp, jax, rng, is_mapped):
    """jaxlib waits for ever if each of its threads starts a batch of factorisations.

    The number of members is prime, so the last slice of them overlaps its neighbour.
    """
    x, y = (array.astype(np.float32) for array in regression(rng, 30, 5, batch=(10_007,)))
    x[7, :, 1] = x[7, :, 0]
    fit = jax.jit(jax.vmap(ef.ols) if is_mapped else ef.ols)(xp(x), xp(y))
    assert np.flatnonzero(fit.rank < 5).tolist() == [7]
    x = x - x.mean(axis=1, keepdims=True, dtype=float)
    assert_close(fit.coef, (np.linalg.pinv(x, rcond=1e-9) @ y[..., None])[..., 0], 0, 1e-4)


@pytest.mark.slow
def test_a_large_batch_needs_less_memory_than_its_data(xp, jax):
    x = jax.ShapeDtypeStruct((10_000, 200, 5), np.float32)
    program = jax.jit(lambda x: ef.pca(x, 2).components).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * x.size
