"""Many rows and few columns, where one pass over the data is the whole cost."""

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._bench import cases
from tests import exact

from . import peers
from .problems import (
    each_error,
    factor_data,
    norm_error,
    response,
    slopes,
    top_variances,
)

K = 10
# How fast a fit should be beside the library's own x.T @ x.
PRODUCT_SPEEDS = {"numpy": 1.8, "jax": 1 / 1.5, "torch": 1 / 1.8}
GPU_PRODUCT_SPEED = 0.5


def common_targets(race, fit, data):
    lane = race.lane
    race.target(
        ["x.T @ x"], GPU_PRODUCT_SPEED if lane.backend.accelerator else PRODUCT_SPEEDS[lane.name]
    )
    race.target(["scikit-learn-intelex"], 1.3)
    race.target(["scikit-learn-intelex"], 1, "float32")
    race.one_pass(fit, data, data.size * data.shape[1])


@pytest.mark.parametrize("columns", [100, 10])
def test_ols(race, lane, columns):
    x, y, block = cases.tall_problem(lane, columns)
    shared = cases.tall_ols(lane, x, y, block)
    common_targets(race, shared.ours, block)
    if lane.backend.accelerator:
        race.target(["lstsq"], 5)
    others = peers.regression(lane, x, y)
    others.pop(peers.BY_HAND, None)
    race.enter(shared._replace(peers=shared.peers | others))


def test_pca(race, lane):
    x, y, block = cases.tall_problem(lane, 100)
    variances = top_variances(block, K) * (len(block) - 1) / len(block) * len(x) / (len(x) - 1)

    fit = lane.run(lambda x: ef.pca(x, K).explained_variance, x)
    common_targets(race, fit, block)
    race.run(
        f"PCA, k = 10, {len(x):,} × 100",
        fit,
        peers.tall_pca(lane, x, K),
        baselines=cases.tall_ols(lane, x, y, block).baselines,
        error=each_error(variances),
        tolerance=lane.contract.variance_error,
    )


@pytest.mark.lanes(backends=["numpy"])
def test_ten_times_the_rows(race, lane):
    rows = race.size(200_000, 2000)
    x = lane.rounded(factor_data(10 * rows, 100))
    y = response(x)
    race.target(["a tenth of the rows"], 1 / 12)
    race.run(
        f"ols, {len(x):,} × 100",
        lambda: ef.ols(x, y).coef,
        {},
        baselines={"a tenth of the rows": lambda: ef.ols(x[:rows], y[:rows]).coef},
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )


@pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])
def test_hard_regression(race, lane):
    rows, columns = race.size((200_000, 50), (2000, 8))
    generator = np.random.default_rng(0)
    # Repeating a block of rows leaves the solution as it is, and exact arithmetic affordable.
    block = exact.with_spectrum(generator, 1000, np.logspace(0, -8, columns)) * np.sqrt(1000)
    target = block @ generator.standard_normal(columns) + 1e-3 * generator.standard_normal(1000)
    order = generator.permutation(rows) % 1000
    x = block[order]
    y = target[order]
    design = np.column_stack([x, np.ones(rows)])
    race.target(["lstsq"], 2.5)
    race.run(
        f"ols, {rows:,} × {columns}, condition number 1e8",
        lambda: ef.ols(x, y).coef,
        {"lstsq": lambda: np.linalg.lstsq(design, y)[0][:-1]} | peers.regression(lane, x, y),
        error=norm_error(exact.least_squares(block, target).coef),
        tolerance=lane.contract.coef_error,
    )


def test_batch_of_small_regressions(race, lane):
    count = race.size(10_000, 200)
    data = lane.rounded(factor_data(count * 200, 5)).reshape(count, 200, 5)
    target = response(data)
    designs = np.concatenate([data, np.ones_like(data[..., :1])], axis=-1)
    x = lane.put(data)
    y = lane.put(target)

    def loop():
        return np.array(
            [np.linalg.lstsq(a, b)[0][:-1] for a, b in zip(designs, target, strict=True)]
        )

    def with_ones():
        joined = np.concatenate([data, np.ones_like(data[..., :1])], axis=-1)
        return np.linalg.solve(joined.mT @ joined, joined.mT @ target[..., None])[:, :-1, 0]

    vectorised = {
        "NumPy, centred": lambda: peers.normal_equations(data, target),
        "NumPy, with a column of ones": with_ones,
    }
    if lane.name == "numpy":
        race.target(list(vectorised), 3)
    race.run(
        f"{count:,} regressions of 200 × 5",
        lane.run(cases.slopes, x, y),
        {"loop of numpy lstsq": loop} | vectorised,
        error=norm_error(slopes(data, target)),
        tolerance=lane.contract.coef_error,
    )


@pytest.mark.lanes(backends=["numpy"], dtypes=["float32"])
def test_embeddings(race, lane):
    rows, columns, k = race.size((100_000, 768, 64), (3000, 200, 20))
    x = lane.rounded(factor_data(rows, columns))
    rivals = peers.host_pca(x, k)

    def fit():
        return ef.pca(x, k).explained_variance

    race.target(peers.of_sklearn(rivals), 0.8, "float32")
    race.one_pass(fit, x, x.size * columns)
    race.run(
        f"PCA, k = {k}, {rows:,} × {columns}",
        fit,
        rivals,
        error=each_error(top_variances(x, k)),
        tolerance=lane.contract.variance_error,
    )
