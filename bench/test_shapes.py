"""A sweep over shapes, tall, square and wide, against the best peer for each."""

import numpy as np
import pytest

import eigenfit as ef

from . import peers
from .problems import centred, each_error, factor_data, norm_error, response, slopes, top_variances

MAX_VALUES = 10**8
QUICK_VALUES = 10**4
SHAPES = [
    (rows, columns)
    for rows in (100, 1000, 10_000, 100_000, 1_000_000)
    for columns in (2, 10, 100, 1000, 10_000)
    if rows * columns <= MAX_VALUES
]
# A regression needs room for its intercept, and one that only just has it is ill-conditioned.
SQUARE_SHARE = 0.8

pytestmark = [
    pytest.mark.lanes(backends=["numpy"]),
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "{}x{}".format(*shape)),
]


def data(race, rows, columns):
    if race.quick and rows * columns > QUICK_VALUES:
        pytest.skip("too large for a quick run")
    race.info["cell"] = [rows, columns]
    race.budget = 0.25
    return race.lane.rounded(
        factor_data(rows, int(columns * SQUARE_SHARE) if rows == columns else columns)
    )


def test_ols(race, lane, shape):
    if min(shape) > 1000:
        pytest.skip("minutes for each contestant")
    x = data(race, *shape)
    y = response(x)
    z = centred(x)
    reference = (
        slopes(x, y)
        if len(x) > x.shape[1]
        else np.linalg.lstsq(z, y - y.mean(dtype=float), 1e-9)[0]
    )
    del z
    race.run(
        "ols",
        lambda: ef.ols(x, y).coef,
        peers.regression(lane, x, y),
        error=norm_error(reference),
        tolerance=lane.contract.coef_error,
    )


def test_pca(race, lane, shape):
    x = data(race, *shape)
    k = min(10, x.shape[1] // 2)
    race.run(
        "PCA",
        lambda: ef.pca(x, k).explained_variance,
        peers.host_pca(x, k),
        error=each_error(top_variances(x, k)),
        tolerance=lane.contract.variance_error,
    )
