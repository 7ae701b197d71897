"""Compiling, compiled calls and gradients, beside the same written by hand in each library."""

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._bench import cases
from eigenfit._bench.lanes import host

from .peers import normal_equations
from .problems import factor_data, norm_error, response, slopes

K = 10
SMALL_SHAPE = (1000, 8)
on_jax = pytest.mark.lanes(backends=["jax"], dtypes=["float32"])
on_both = pytest.mark.lanes(backends=["jax", "torch"], dtypes=["float32"])


@pytest.fixture(autouse=True)
def as_users_have_jax(lane):
    """Without x64."""
    if lane.name != "jax":
        yield
        return
    import jax

    with jax.enable_x64(False):
        yield


def problem(lane, shape):
    x = lane.rounded(factor_data(*shape))
    return x, lane.rounded(response(x))


def lstsq(x, y):
    import jax.numpy as jnp

    return jnp.linalg.lstsq(x - x.mean(axis=0), y - y.mean())[0]


@on_jax
def test_compiling(race, lane):
    import jax

    x, y = problem(lane, SMALL_SHAPE)

    def afresh(function):
        def run():
            jax.clear_caches()
            return jax.jit(function)(x, y)

        return run

    race.target(["jnp.linalg.lstsq"], 1 / 8, "float32")
    race.run(
        "tracing and compiling ols",
        afresh(cases.slopes),
        {"jnp.linalg.lstsq": afresh(lstsq)},
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )


@on_jax
def test_compiled(race, lane):
    x, y = problem(lane, lane.size((8192, 512), (600, 20)))
    there = lane.put(x), lane.put(y)
    race.target(["jnp.linalg.lstsq"], 1, "float32")
    race.run(
        f"ols, {len(x):,} × {x.shape[1]}",
        lane.run(cases.slopes, *there),
        {"jnp.linalg.lstsq": lane.run(lstsq, *there)},
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )


@on_jax
@pytest.mark.parametrize("is_mapped", [False, True], ids=["batch", "vmap"])
def test_compiled_batch(race, lane, is_mapped):
    import jax

    count = lane.size(10_000, 200)
    x = lane.rounded(factor_data(count * 200, 5)).reshape(count, 200, 5)
    y = lane.rounded(response(x))
    narrow = x.astype(np.float32), y.astype(np.float32)
    race.target(["NumPy by hand"], 0.7, "float32")
    race.run(
        f"{'vmap over' if is_mapped else 'a batch of'} {count:,} regressions of 200 × 5",
        lane.run(jax.vmap(cases.slopes) if is_mapped else cases.slopes, lane.put(x), lane.put(y)),
        {"NumPy by hand": lambda: normal_equations(*narrow)},
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )


def ridge_by_hand(xp, centred, y):
    gram = centred.T @ centred + xp.eye(centred.shape[1], dtype=centred.dtype)
    return xp.linalg.solve(gram, centred.T @ (y - y.mean()))


def predictions_by_hand(xp, x, y):
    centred = x - x.mean(0)
    return centred @ ridge_by_hand(xp, centred, y) + y.mean()


def pca_by_hand(xp, centred):
    return xp.linalg.eigh(centred.T @ centred)[1][:, -K:]


def scores_by_hand(xp, x, _):
    centred = x - x.mean(0)
    return centred @ pca_by_hand(xp, centred)


LOSSES = {
    "ridge": (
        lambda x, y: (ef.ols(x, y, ridge=1.0).coef ** 2).sum(),
        lambda xp, x, y: (ridge_by_hand(xp, x - x.mean(0), y) ** 2).sum(),
    ),
    "ridge and predict,": (
        lambda x, y: (ef.ols(x, y, ridge=1.0).predict(x) ** 4).sum(),
        lambda *given: (predictions_by_hand(*given) ** 4).sum(),
    ),
    "PCA, k = 10,": (
        lambda x, _: (ef.pca(x, K).components ** 4).sum(),
        lambda xp, x, _: (pca_by_hand(xp, x - x.mean(0)) ** 4).sum(),
    ),
    "PCA and transform,": (
        lambda x, _: (ef.pca(x, K).transform(x) ** 4).sum(),
        lambda *given: (scores_by_hand(*given) ** 4).sum(),
    ),
}


def gradient(lane, loss, x, y):
    if lane.name == "jax":
        import jax

        return lane.run(jax.grad(loss), lane.put(x), lane.put(y))
    import torch

    x, y = lane.put(x).requires_grad_(), lane.put(y)
    return lambda: torch.autograd.grad(loss(x, y), x)[0]


@on_both
@pytest.mark.parametrize("name", LOSSES)
def test_gradients(race, lane, name):
    import torch

    x, y = problem(lane, lane.size((8192, 512), (600, 20)))
    ours, by_hand = LOSSES[name]
    wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(by_hand(torch, wide, torch.tensor(y).double()), wide)[0]
    error = norm_error(np.ravel(host(expected)))
    race.target(["autograd by hand"], 0.7, "float32")
    race.run(
        f"{name} with its gradient, {len(x):,} × {x.shape[1]}",
        gradient(lane, ours, x, y),
        {"autograd by hand": gradient(lane, lambda *a: by_hand(lane.backend.xp, *a), x, y)},
        error=lambda found: error(np.ravel(host(found))),
        tolerance=lane.contract.variance_error,
    )


@pytest.mark.lanes(backends=["torch"], dtypes=["float64"])
def test_a_small_fit(race, lane):
    x, y = problem(lane, SMALL_SHAPE)
    there = lane.put(x), lane.put(y)
    race.target(["eigenfit on NumPy"], 1 / 1.5)
    race.run(
        f"ols, {len(x):,} × {x.shape[1]}",
        lambda: cases.slopes(*there),
        {"eigenfit on NumPy": lambda: cases.slopes(x, y)},
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )
