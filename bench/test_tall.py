"""Many rows and few columns, where one pass over the data is the whole cost."""

import numpy as np
import pytest

import eigenfit as ef
from tests import exact

from . import peers
from .problems import (
    each_error,
    factor_data,
    norm_error,
    peak_allocation,
    response,
    slopes,
    top_variances,
)

K = 10
# How much slower than the library's own x.T @ x a fit may be.
PRODUCT_TIMES = {"numpy": 1.15, "jax": 1.5, "torch": 1.8}
GPU_PRODUCT_TIMES = 2


def tall_data(race):
    rows = race.size(10_000_000 if race.lane.backend.accelerator else 500_000, 20_000)
    return race.lane.rounded(factor_data(rows, 100))


def common_targets(race, fit, data):
    lane = race.lane
    race.target(
        ["x.T @ x"],
        1 / (GPU_PRODUCT_TIMES if lane.backend.accelerator else PRODUCT_TIMES[lane.name]),
    )
    if lane.name == "numpy":
        race.target(["scikit-learn-intelex"], 1)
        race.info["notes"]["extra memory"] = (
            f"{peak_allocation(fit) / data.nbytes:.1%} of the input"
        )


@pytest.fixture(scope="module")
def references():
    """Shared between backends, since the largest take longer than the races."""
    return {}


def test_ols(race, lane, references):
    data = tall_data(race)
    target = response(data)
    if (key := ("ols", data.shape, lane.dtype)) not in references:
        references[key] = slopes(data, target)
    x, y = race.put(data, target)

    def fit():
        return ef.ols(x, y).coef

    common_targets(race, fit, data)
    race.target(["LinearRegression"], 20)
    if lane.backend.accelerator:
        race.target(["lstsq"], 5)
    race.run(
        f"ols, {len(data):,} × 100",
        fit,
        peers.regression(lane, x, y),
        baselines=peers.bare_product(lane, x),
        error=norm_error(references[key]),
        tolerance=lane.coef_error,
    )


def test_pca(race, lane, references):
    data = tall_data(race)
    if (key := ("pca", data.shape, lane.dtype)) not in references:
        references[key] = top_variances(data, K)
    x = race.put(data)

    def fit():
        return ef.pca(x, K).explained_variance

    if lane.name == "numpy" or lane.backend.accelerator:
        common_targets(race, fit, data)
    race.run(
        f"PCA, k = 10, {len(data):,} × 100",
        fit,
        peers.tall_pca(lane, x, K),
        baselines=peers.bare_product(lane, x),
        error=each_error(references[key]),
        tolerance=lane.variance_error,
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
        tolerance=lane.coef_error,
    )


@pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])
def test_hard_regression(race, lane):
    rows, columns = race.size((200_000, 50), (2000, 8))
    generator = np.random.default_rng(0)
    # Repeating a block of rows leaves the solution as it is, and exact arithmetic affordable.
    block = exact.with_spectrum(generator, 1000, np.logspace(0, -8, columns)) * np.sqrt(1000)
    target = block @ generator.standard_normal(columns) + 1e-3 * generator.standard_normal(1000)
    order = generator.permutation(rows) % 1000
    x, y = block[order], target[order]
    design = np.column_stack([x, np.ones(rows)])
    race.target(["lstsq"], 1)
    race.run(
        f"ols, {rows:,} × {columns}, condition number 1e8",
        lambda: ef.ols(x, y).coef,
        {"lstsq": lambda: np.linalg.lstsq(design, y)[0][:-1]},
        error=norm_error(exact.least_squares(block, target).coef),
        tolerance=lane.coef_error,
    )


def test_batch_of_small_regressions(race, lane):
    count = race.size(10_000, 200)
    data = lane.rounded(factor_data(count * 200, 5)).reshape(count, 200, 5)
    target = response(data)
    designs = np.concatenate([data, np.ones_like(data[..., :1])], axis=-1)
    x, y = race.put(data, target)

    def loop():
        return np.array(
            [np.linalg.lstsq(a, b)[0][:-1] for a, b in zip(designs, target, strict=True)]
        )

    if lane.name == "numpy":
        race.target(["loop of numpy lstsq"], 5)
    race.run(
        f"{count:,} regressions of 200 × 5",
        lambda: ef.ols(x, y).coef,
        {"loop of numpy lstsq": loop},
        error=norm_error(slopes(data, target)),
        tolerance=lane.coef_error,
    )
