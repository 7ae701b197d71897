"""Covariance matrices from a quarter to four times Spellman's 4381 variables."""

import numpy as np
import pytest

import eigenfit as ef

from . import peers
from .lanes import host
from .problems import SPELLMAN_GENES, centred, each_error, factor_data, top_variances

SAMPLES, K = 500, 10
# A full decomposition is timed up to these multiples, and beyond where a target needs it.
AFFORDABLE, AFFORDABLE_ON_GPU = 1, 2
# A float32 matrix holds its eigenvalues only to about this share of the first.
FLOAT32_MATRIX_ERROR = 1e-5

pytestmark = pytest.mark.parametrize("multiple", [0.25, 0.5, 1, 2, 4])


def sized_data(race, multiple):
    variables = round(multiple * race.size(SPELLMAN_GENES, 200))
    return race.lane.rounded(factor_data(race.size(SAMPLES, 30), variables))


def is_affordable(race, multiple):
    on_gpu = race.lane.backend.accelerator
    return multiple <= (AFFORDABLE_ON_GPU if on_gpu else AFFORDABLE) or race.quick


def test_forming(race, lane, multiple):
    data = sized_data(race, multiple)
    x, z = race.put(data), centred(data)
    some = slice(None, None, max(1, data.shape[1] // 50))
    reference = z[:, some].T @ z / (len(z) - 1)

    def by_hand(x):
        z = x - lane.xp.mean(x, axis=0)
        return z.T @ z / (len(z) - 1)

    by_hand = lane.peer(by_hand)
    race.run(
        "forming the covariance matrix",
        lambda: ef.covariance(x),
        {"centre and multiply": lambda: by_hand(x)},
        error=lambda c: np.abs(host(c[some, :]) - reference).max() / reference.max(),
        tolerance=100 * np.finfo(lane.dtype).eps,
        variables=data.shape[1],
    )


def test_top_ten(race, lane, multiple):
    data = sized_data(race, multiple)
    matrix = ef.covariance(race.put(data))
    rivals = peers.eigsh(lane, matrix, K)
    if is_affordable(race, multiple) or lane.name == "cupy":
        rivals |= peers.eigh(lane, matrix, K)
    if lane.name == "cupy" and multiple in (1, 4):
        race.target(["eigh"], {1: 4, 4: 20}[multiple])
    race.run(
        "top 10 of the covariance matrix",
        lambda: ef.pca_from_covariance(matrix, K).explained_variance,
        rivals,
        error=each_error(top_variances(data, K)),
        tolerance=lane.variance_error,
        variables=data.shape[1],
    )


def test_full_decomposition(race, lane, multiple):
    if not is_affordable(race, multiple):
        pytest.skip("a full decomposition of this size takes too long")
    data = sized_data(race, multiple)
    matrix, k = ef.covariance(race.put(data)), min(len(data) - 1, data.shape[1])
    reference = top_variances(data, k)
    race.run(
        "full decomposition of the covariance matrix",
        lambda: ef.pca_from_covariance(matrix).explained_variance[:k],
        peers.eigh(lane, matrix, k),
        error=lambda values: np.abs(host(values) - reference).max() / reference[0],
        tolerance=1e-13 if lane.dtype == "float64" else FLOAT32_MATRIX_ERROR,
        variables=data.shape[1],
    )
