"""jit, vmap, grad and sharding."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import N, P, factors, regression, svd_pca
from tests.libraries import assert_close, host, need

# Traced calls are the same on both, and eager ones compile only here.
pytestmark = [pytest.mark.backends("jax-xla")]


@pytest.fixture
def jax(xp):
    return need("jax")


@pytest.mark.everywhere
def test_jit_and_vmap_meet_the_contract(xp, jax, rng):
    x, y = regression(rng, 6000, batch=(4,))
    x[1] = exact.with_spectrum(rng, 6000, np.geomspace(1, 1e-9, P)) + 1e-3
    x[2, :, 3] = 2 * x[2, :, 0]
    x[3, 5, 0] = np.nan
    y[1] = x[1].sum(axis=1)
    traced = jax.jit(jax.vmap(ef.ols))(xp(x), xp(y))
    assert isinstance(traced, ef.OLSResult)
    fit = host(traced)
    assert fit.ok.tolist() == [True, True, True, False]
    assert fit.rank[:3].tolist() == [4, 4, 3]
    assert np.isnan([*fit.coef[3], fit.r2[3], *fit.stderr[3]]).all()
    assert_close(fit.coef[2], exact.minimum_norm(x[2], y[2]), 1e-10)
    for member in (0, 1):
        expected = exact.least_squares(x[member], y[member])
        assert_close(fit.coef[member], expected.coef, 1e-10)
        assert_close(fit.sigma[member], expected.sigma, 1e-10, 1e-28)


def test_vmap_refines_only_what_a_batch_would(xp, jax, rng):
    x, y = (xp(rng.standard_normal(shape), np.float32) for shape in ((100, 50, P), (100, 50)))
    with jax.enable_x64(False):
        fit = jax.jit(ef.ols)
        mapped = jax.vmap(fit)(x, y)
        assert fit(x[0], y[0]).solver == "cholesky+refinement"
        assert mapped.solver == "cholesky"
        assert_close(mapped.coef, host(ef.ols(x, y).coef), 1e-4, 1e-5)


def test_the_leverage_of_a_mean(xp, rng):
    data = {"y": xp(rng.standard_normal(8))}
    assert_close(ef.lm("y ~ 1", data).leverage(data), np.full(8, 1 / 8))


def test_a_program_keeps_no_tracer(xp, jax, rng):
    """As `jax.checking_leaks` would find, with one collection of garbage instead of hundreds."""
    tracers = []

    def analyse(x, y):
        tracers.append(weakref.ref(x))
        fit = ef.ols(x, y, cov_type="hc3")
        return fit.fvalue, fit.leverage(x), ef.pca(x, 2).transform(x), ef.covariance(x)

    program = jax.make_jaxpr(analyse)(*map(xp, regression(rng, 20)))
    gc.collect()
    assert program.eqns
    assert tracers[0]() is None


def test_captured_constants_are_as_accurate(xp, jax, rng):
    x = exact.with_spectrum(rng, N, np.geomspace(1, 1e-8, P)) + 1
    y, constant = rng.standard_normal(N), xp(x)
    coef = jax.jit(lambda y: ef.ols(constant, y).coef)(xp(y))
    assert_close(coef, exact.least_squares(x, y).coef, 1e-13)


@pytest.mark.float32
@pytest.mark.backends("jax-x32-xla")
def test_jit_without_float64(xp, jax, rng):
    x = (exact.with_spectrum(rng, 6000, np.geomspace(80, 0.02, P)) + 2).astype(np.float32)
    y = x @ np.ones(P, np.float32)
    fit = host(jax.jit(ef.ols)(xp(x), xp(y)))
    assert (
        max(
            exact.contract_errors(fit, exact.least_squares(x, y))[k]
            for k in ("coef", "intercept", "sigma")
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    ("shape", "solver"), [((200, 12), "auto"), ((13, 300), "auto"), ((300, 280), "krylov")]
)
def test_pca_under_jit_and_vmap(xp, jax, rng, shape, solver):
    x = np.stack(
        [factors(rng, *shape), exact.with_spectrum(rng, shape[0], [1, 1e-3, 2e-6], shape[1])] * 2
    )
    x[3, 0, 0] = np.inf
    model = host(jax.jit(jax.vmap(lambda x: ef.pca(x, 3, solver=solver)))(xp(x)))
    assert model.ok.tolist() == [True, True, True, False]
    assert np.isnan(model.components[3]).all()
    for member in (0, 1):
        variances, components = svd_pca(x[member], 3)
        assert_close(model.explained_variance[member], variances, 1e-8)
        assert_close(model.components[member], components, 0, 1e-7)


def test_results_pass_through_jit(xp, jax, rng):
    x, y = regression(rng)
    for fit in (ef.ols(x, y), ef.ols(xp(x), xp(y))):
        predicted, stderr = jax.jit(lambda fit, x: (fit.predict(x), fit.stderr))(fit, xp(x))
        assert_close(predicted, ef.ols(x, y).predict(x), 0, 1e-13)
        assert_close(stderr, ef.ols(x, y).stderr)
    with pytest.raises(TypeError, match="outside"):
        jax.jit(lambda fit: fit.pvalue)(fit)
    with pytest.raises(TypeError, match="Pass k"):
        jax.jit(lambda x: ef.pca(x, variance=0.9))(xp(x))
    with pytest.raises(ValueError, match="rows"):
        jax.jit(ef.ols)(xp(x), xp(y[:5]))
    indefinite = jax.jit(ef.pca_from_covariance)(xp([[1, 2], [2, 1]]))
    assert not indefinite.ok
    assert repr(jax.eval_shape(lambda fit: fit, fit)) == "OLSResult(...)"
    assert np.isnan(indefinite.explained_variance_ratio).all()


def test_repeated_shapes_compile_nothing(xp, jax, rng, caplog):
    def analyse():
        x, y = map(xp, regression(rng))
        return ef.ols(x, y, ridge=rng.random()).predict(x), ef.pca(x, 2).transform(x)

    analyse()
    with jax.log_compiles():
        analyse()
        assert not caplog.records
        ef.covariance(xp(np.eye(7)))
        assert caplog.records


def assert_gradient(jax, xp, function, *arrays, rng, rtol=1e-6):
    """Against central differences, taken with NumPy, along a random direction."""
    directions = [rng.standard_normal(np.shape(array)) for array in arrays]
    gradients = jax.grad(function, tuple(range(len(arrays))))(*map(xp, arrays))
    ahead, behind = (
        function(*(a + step * d for a, d in zip(arrays, directions, strict=True)))
        for step in (1e-6, -1e-6)
    )
    slope = sum(np.sum(host(g) * d) for g, d in zip(gradients, directions, strict=True))
    assert_close(slope, (ahead - behind) / 2e-6, rtol)


def mixed(*arrays):
    """One number that depends on every entry."""
    return sum((a * np.cos(np.arange(a.size)).reshape(a.shape)).sum() for a in arrays)


@pytest.mark.everywhere
def test_ols_gradient(xp, jax, rng):
    def loss(x, y, weights):
        fit = ef.ols(x, y, weights=weights)
        return mixed(
            fit.coef, fit.intercept, fit.r2, fit.sigma, 50 * fit.stderr, fit.predict(x), fit.aic
        )

    assert_gradient(jax, xp, loss, *regression(rng), rng.uniform(1, 2, N), rng=rng)


@pytest.mark.filterwarnings("ignore::eigenfit.RankWarning")
def test_wide_and_ridge_gradients(xp, jax, rng):
    x, y = regression(rng, 12, 300)
    assert_gradient(jax, xp, lambda x, y: mixed(ef.ols(x, y).coef), x, y, rng=rng)
    assert_gradient(
        jax, xp, lambda x, y, a: mixed(ef.ols(x, y, ridge=a).coef), x, y, np.float64(900), rng=rng
    )


@pytest.mark.parametrize("shape", [(200, 12), (13, 300)], ids=["tall", "wide"])
def test_pca_gradient(xp, jax, rng, shape):
    def loss(x):
        model = ef.pca(x, 3, scale=shape[1] == 12)
        return mixed(model.components, model.explained_variance_ratio, model.transform(x))

    assert_gradient(jax, xp, loss, factors(rng, *shape), rng=rng)


def test_gradient_through_a_covariance_matrix(xp, jax, rng):
    def loss(x):
        return mixed(ef.pca_from_covariance(ef.covariance(x), 3).components)

    assert_gradient(jax, xp, loss, factors(rng, 200, 12), rng=rng)


def test_gradient_with_tied_discarded_eigenvalues(xp, jax):
    x = np.array([[2.0, 0, 0], [-2, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])
    gradient = host(jax.jit(jax.grad(lambda x: ef.pca(x, 1).components.sum()))(xp(x)))
    assert np.isfinite(gradient).all()
    assert_close(gradient[0], [0, 1 / 3, 1 / 3], 0, 1e-12)


def test_gradient_of_whitening_tied_components(xp, jax, rng):
    x, new = np.kron([[1.0], [-1]], np.diag([3, 2, 2, 1])), rng.standard_normal((2, 4))
    assert_gradient(jax, xp, lambda x: ef.pca(x, 3).t2(new).sum(), x, rng=rng)
    # What carries that gradient must not tell a traced result from an eager one.
    traced, eager = jax.jit(ef.pca)(xp(x)), ef.pca(xp(x))
    assert jax.tree.structure(traced) == jax.tree.structure(eager)


def test_gradient_beside_null_components(xp, jax, rng):
    def loss(x):
        doubled = x @ np.c_[np.eye(11), np.eye(11)[:, 0]]
        return mixed(ef.pca(doubled).t2(doubled))

    assert_gradient(jax, xp, loss, factors(rng, 200, 11), rng=rng)


def test_second_derivatives(xp, jax, rng):
    x, y = regression(rng)
    direction = rng.standard_normal(x.shape)

    def along(t):
        return mixed(ef.ols(x + t * direction, y).coef)

    difference = (along(1e-3) - 2 * along(0.0) + along(-1e-3)) / 1e-6
    assert_close(jax.grad(jax.grad(along))(xp(0.0)), difference, 1e-4)


def test_bad_values_still_raise_under_eager_grad(xp, jax, rng):
    x, y = regression(rng)
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match="column 1, the first in row 3"):
        jax.grad(lambda x: ef.ols(x, xp(y)).intercept)(xp(x))


@pytest.mark.float32
@pytest.mark.backends("jax-x32-xla")
def test_every_product_asks_for_full_precision_and_nothing_calls_the_host(xp, jax, rng):
    def loss(x, y):
        fit, model = ef.ols(x, y, cov_type="hc3"), ef.pca(x, 2, solver="krylov")
        given = ef.pca_from_covariance(ef.covariance(x), 2)
        rebuilt = model.inverse_transform(model.transform(x))
        return mixed(fit.predict(x), fit.stderr, fit.fvalue, rebuilt, model.q(x), given.components)

    x, y = (xp(a, np.float32) for a in regression(rng, 100, 40))
    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(jax.value_and_grad(loss)).lower(x, y).as_text()
        assert jax.config.jax_default_matmul_precision == "bfloat16"
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) > 50
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
    assert "callback" not in program


def test_sharded_rows(xp):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    # With every optimisation on, as users have it: they are what could break exact arithmetic.
    environment.pop("XLA_FLAGS", None)
    command = [sys.executable, "-m", "tests.sharded"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{"cov_type": "hc3"}, {"clusters": np.arange(N) % 3}])
def test_robust_gradients(xp, jax, rng, options):
    def loss(x, y):
        fit = ef.ols(x, y, **options)
        limits = fit.predict_interval(x[:5], kind="confidence")
        return mixed(50 * fit.stderr, limits, *[fit.fvalue / 100] * ("cov_type" in options))

    assert_gradient(jax, xp, loss, *regression(rng), rng=rng)


@pytest.mark.parametrize("name", ["stderr", "tvalue"])
def test_gradients_of_inference_without_an_intercept(xp, jax, rng, name):
    (x, y), step = regression(rng, 20, 3), 1e-6 * rng.standard_normal((20, 3))

    def value(x):
        return getattr(ef.ols(x, y, intercept=False), name).sum()

    change = np.sum(np.asarray(jax.grad(value)(xp(x))) * step)
    assert_close(change, (value(x + step) - value(x - step)) / 2, 1e-6)


def test_a_fit_by_groups_predicts_under_jit(jax, rng):
    x, groups = rng.standard_normal((40, 2)).astype(np.float32), np.arange(40) % 2
    fit = ef.ols(jax.numpy.asarray(x), x[:, 0] ** 2, by=groups)
    predicted = jax.jit(lambda fit, rows: fit.predict(rows, by=groups))(fit, x)
    own = x[groups == 1]
    assert_close(predicted[1::2], ef.ols(own, own[:, 0] ** 2).predict(own), 1e-4, 1e-5)
