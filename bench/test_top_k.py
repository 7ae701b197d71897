"""Data with thousands of variables: a few components of it, and ridge regression."""

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._bench import cases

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

on_numpy = pytest.mark.lanes(backends=["numpy"])


@on_numpy
@pytest.mark.parametrize("kind", ["factor", "pure-noise"])
def test_given_matrix(race, lane, kind):
    shape = race.size((5000, SPELLMAN_GENES), (900, 800))
    data = factor_data(*shape) if kind == "factor" else np.random.default_rng(0).normal(size=shape)
    matrix = lane.rounded(np.cov(data, rowvar=False))
    race.target(
        *((["eigsh", "tuned eigsh"], 2) if kind == "factor" else (["eigh"], 1 / 1.3)), lane.dtype
    )
    race.run(
        f"top 10 of the covariance matrix of {shape[0]:,} × {shape[1]:,} {kind} data",
        lambda: (ef.pca_from_covariance(matrix, K).explained_variance,),
        cases.matrix_peers(lane, matrix, K),
        error=cases.leading_error(top_eigenvalues(matrix, K)),
        tolerance=lane.contract.variance_error,
    )


def test_spellman(race, lane):
    shared = cases.spellman_table(lane)
    rivals = {}
    if lane.name == "numpy":
        x = lane.rounded(spellman()[0].expression)
        rivals = peers.sklearn_pca(x, K, ["auto", "full", "arpack", "randomized"])
        race.target(list(rivals), 6)
    rivals = {name: lambda fit=fit: (fit(),) for name, fit in rivals.items()}
    race.enter(shared._replace(peers=shared.peers | rivals))


@on_numpy
@pytest.mark.parametrize("shape", ["square", "wide"])
def test_data(race, lane, shape):
    if shape == "square":
        x = factor_data(*race.size((5000, SPELLMAN_GENES), (900, 800)))
        speedup = 1.4
    else:
        x = factor_data(*race.size((500, 50_000), (50, 5000)))
        speedup = 2.5
    x = lane.rounded(x)
    rivals = peers.host_pca(x, K)
    if shape == "square":
        rivals |= peers.sklearn_pca(x, K, ["covariance_eigh"])
    race.target(peers.of_sklearn(rivals), speedup)
    race.target(peers.of_sklearn(rivals), 1.5, "float32")
    race.run(
        f"PCA, k = 10, {x.shape[0]:,} × {x.shape[1]:,}",
        lambda: ef.pca(x, K).explained_variance,
        rivals,
        error=each_error(top_variances(x, K)),
        tolerance=lane.contract.variance_error,
    )


@on_numpy
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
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
        tolerance=lane.contract.coef_error,
    )
