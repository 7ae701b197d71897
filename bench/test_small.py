"""Problems so small that the time is all in the Python around them."""

import pytest

import eigenfit as ef

from . import peers
from .problems import each_error, factor_data, norm_error, response, slopes, top_variances

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])


@pytest.mark.parametrize(("rows", "columns"), [(307, 1), (1000, 8)])
def test_ols(race, lane, rows, columns):
    x = factor_data(rows, columns)
    y = response(x)
    race.target(["LinearRegression"], 1)
    race.run(
        f"ols, {rows} × {columns}",
        lambda: ef.ols(x, y).coef,
        peers.regression(lane, x, y),
        error=norm_error(slopes(x, y)),
        tolerance=lane.contract.coef_error,
    )


def test_pca(race, lane):
    x = factor_data(150, 4)
    rivals = peers.host_pca(x, 2)
    race.target(peers.of_sklearn(rivals), 1)
    race.run(
        "PCA, k = 2, 150 × 4",
        lambda: ef.pca(x, 2).explained_variance,
        rivals,
        error=each_error(top_variances(x, 2)),
        tolerance=lane.contract.variance_error,
    )
