"""Data with thousands of variables: a few components of it, and ridge regression."""

import numpy as np
import pytest

import eigenfit as ef

from . import peers
from .problems import (
    SPELLMAN_GENES,
    centred,
    each_error,
    factor_data,
    norm_error,
    response,
    spellman,
    top_eigenvalues,
    top_variances,
)

K = 10

pytestmark = pytest.mark.lanes(backends=["numpy"])


@pytest.mark.parametrize("kind", ["Spellman", "full-rank", "pure-noise"])
def test_given_matrix(race, lane, kind):
    rows, columns = race.size((5000, SPELLMAN_GENES), (900, 800))
    if kind == "Spellman":
        table, name = spellman()
        data = table.expression[:, :columns]
    elif kind == "full-rank":
        data, name = factor_data(rows, columns), kind
    else:
        data, name = np.random.default_rng(0).standard_normal((rows, columns)), kind
    matrix = lane.rounded(np.cov(data, rowvar=False))
    if kind == "pure-noise":
        race.target(["eigh"], 1 / 1.3)
    else:
        race.target(["eigsh"], 2 if kind == "Spellman" else 1.1)
        race.target(["eigh"], 30)
    race.run(
        f"top 10 of a {name} covariance matrix, {columns} × {columns}",
        lambda: ef.pca_from_covariance(matrix, K).explained_variance,
        peers.eigsh(lane, matrix, K) | peers.eigh(lane, matrix, K),
        error=each_error(top_eigenvalues(matrix, K)),
        tolerance=lane.variance_error,
    )


@pytest.mark.parametrize("shape", ["Spellman", "square", "wide"])
def test_data(race, lane, shape):
    if shape == "Spellman":
        table, name = spellman()
        x, name, speedup = table.expression, f"{name}, ", 6
    elif shape == "square":
        x, name, speedup = factor_data(*race.size((5000, SPELLMAN_GENES), (900, 800))), "", 1.4
    else:
        x, name, speedup = factor_data(*race.size((500, 50_000), (50, 5000))), "", 2.5
    x = lane.rounded(x)
    rivals = peers.host_pca(x, K)
    if shape == "square":
        rivals |= peers.sklearn_pca(x, K, ["covariance_eigh"])
    race.target(peers.of_sklearn(rivals), speedup)
    race.target(peers.of_sklearn(rivals), 1.5, "float32")
    race.run(
        f"PCA, k = 10, {name}{x.shape[0]:,} × {x.shape[1]:,}",
        lambda: ef.pca(x, K).explained_variance,
        rivals,
        error=each_error(top_variances(x, K)),
        tolerance=lane.variance_error,
    )


def test_wide_ridge(race, lane):
    from sklearn.linear_model import Ridge

    x = lane.rounded(factor_data(*race.size((300, 20_000), (30, 2000))))
    y = response(x)
    left, values, right = np.linalg.svd(centred(x), full_matrices=False)
    race.target(["Ridge"], 1)
    race.run(
        f"ridge, {len(x)} × {x.shape[1]:,}",
        lambda: ef.ols(x, y, ridge=1.0).coef,
        {
            "Ridge": lambda: Ridge(1.0).fit(x, y).coef_,
            peers.BY_HAND: lambda: peers.normal_equations(x, y, 1.0),
        },
        error=norm_error(
            right.T @ (values / (values**2 + 1) * (left.T @ centred(y[:, None])[:, 0]))
        ),
        tolerance=lane.coef_error,
    )
