import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.operators import plan
from tests import exact
from tests.examples import factors, svd_pca
from tests.libraries import assert_close, host

ORDER, K = 600, 10


def with_eigenvalues(rng, values, order=ORDER):
    vectors = np.linalg.qr(rng.standard_normal((order, len(values))))[0]
    matrix = (vectors * values) @ vectors.T
    return (matrix + matrix.T) / 2


def assert_eigenpairs(model, matrix, expected):
    model = host(model)
    assert_close(model.explained_variance, expected, 1e-8, 1e-14 * expected[0])
    vectors, values = model.components[: model.rank], model.explained_variance[: model.rank, None]
    assert_close(vectors @ vectors.T, np.eye(model.rank), 0, 1e-13)
    assert_close(vectors @ matrix, values * vectors, 0, 1e-8 * expected[0])


SPECTRA = {
    "decaying": 1 / np.arange(1.0, ORDER + 1),
    "low rank": np.r_[5.0, 3, 1, np.zeros(20)],
    "graded": np.geomspace(1, 1e-13, 12),
    "identity": np.ones(ORDER),
    "flat": np.linspace(2, 1, ORDER),
    "nine copies": np.r_[np.ones(9), 0.5 ** np.arange(1, 40)],
    "huge": 1e300 / np.arange(1.0, 50) ** 2,
    "tiny": 1e-280 / np.arange(1.0, 50) ** 2,
}


@pytest.mark.parametrize("kind", SPECTRA)
def test_spectra(xp, rng, kind):
    matrix = with_eigenvalues(rng, SPECTRA[kind])
    model = ef.pca_from_covariance(xp(matrix), K, solver="krylov")
    assert model.solver == "krylov"
    assert_eigenpairs(model, matrix, SPECTRA[kind][:K])


def test_exactly_structured_matrices(xp):
    for diagonal in (np.zeros(ORDER), np.r_[3.0, 3, 2, np.zeros(ORDER - 3)]):
        model = ef.pca_from_covariance(xp(np.diag(diagonal)), K, solver="krylov")
        assert_close(model.explained_variance, diagonal[:K])


@pytest.mark.not_on("strict")
def test_every_copy_of_a_repeated_eigenvalue(xp, rng):
    values = np.r_[np.ones(25), 0.5 * 0.9 ** np.arange(375)]
    matrix = with_eigenvalues(rng, values, 2500)
    assert_eigenpairs(ef.pca_from_covariance(xp(matrix), 28), matrix, values[:28])


@pytest.mark.backends("numpy", "cupy")
def test_a_stalled_run_is_finished_by_a_full_decomposition(xp, rng, monkeypatch):
    monkeypatch.setattr(plan, "PATIENT_STEPS", 3)
    matrix = with_eigenvalues(rng, SPECTRA["flat"])
    model = ef.pca_from_covariance(xp(matrix), K, solver="krylov")
    assert model.solver == "eigh"
    assert_eigenpairs(model, matrix, SPECTRA["flat"][:K])
    monkeypatch.setattr(plan, "EIGH_COPIES", 10**12)
    with pytest.raises(RuntimeError, match="converge"):
        ef.pca_from_covariance(xp(matrix), K)


@pytest.mark.parametrize("shape", [(700, ORDER), (ORDER, 700)], ids=["tall", "wide"])
@pytest.mark.not_on("jax-xla")
def test_data_without_its_covariance_matrix(xp, rng, shape):
    x, weights = factors(rng, *shape, rank=15), rng.uniform(0, 2, shape[0])
    for data, options in ((x, {}), (x + 1e8, {}), (x, {"scale": True, "weights": weights})):
        model = ef.pca(xp(data), K, solver="krylov", **options)
        variances, components = svd_pca(data, K, **options)
        assert model.solver == "krylov"
        assert_close(model.explained_variance, variances, 1e-10)
        assert_close(model.components, components, 0, 1e-7)


@pytest.mark.everywhere
def test_small_variances_of_data(xp, rng):
    x = exact.with_spectrum(rng, 700, np.geomspace(1, 1.5e-6, 8), ORDER) + 1e-3
    model = ef.pca(xp(x), K, solver="krylov")
    assert (model.solver, int(model.rank)) == ("krylov", 8)
    assert_close(model.explained_variance[:8], svd_pca(x, 8)[0], 1e-8)


@pytest.mark.float32
@pytest.mark.not_on("jax-xla")
def test_float32(xp, rng):
    x = factors(rng, 700, ORDER, rank=15).astype(np.float32)
    for model in (
        ef.pca(xp(x), K, solver="krylov"),
        ef.pca_from_covariance(ef.covariance(xp(x)), K, solver="krylov"),
    ):
        assert model.solver == "krylov"
        assert_close(model.explained_variance, svd_pca(x, K)[0], 1e-4)


def test_auto_picks_by_cost_and_repeats_exactly(rng):
    x = factors(rng, 2500, 2400, rank=40)
    first, again = ef.pca(x, K), ef.pca(x, K)
    assert (first.solver, ef.pca(x[:, :100], K).solver) == ("krylov", "eigh")
    assert (first.components == again.components).all()
    shares = first.explained_variance_ratio.cumsum()
    by_share = ef.pca(x, variance=(shares[5] + shares[6]) / 2)
    assert (by_share.solver, len(by_share.components)) == ("krylov", 7)


def test_faults_in_a_large_matrix_are_found(rng):
    matrix = with_eigenvalues(rng, np.r_[np.arange(20.0, 0, -1), -0.5])
    with pytest.raises(ValueError, match="indefinite"):
        ef.pca_from_covariance(matrix + 0.01 * np.eye(ORDER), K, solver="krylov")
    matrix = with_eigenvalues(rng, SPECTRA["decaying"])
    matrix[17, 400] += 1e-8
    with pytest.raises(ValueError, match=r"not symmetric.*\[17, 400\]"):
        ef.pca_from_covariance(matrix, K, solver="krylov")


def test_a_flat_spectrum_gets_the_steps_that_a_decomposition_would_cost():
    from eigenfit._engine.backend import HOST
    from eigenfit._engine.operators.plan import Costs

    n, p = 5000, 4381
    assert Costs(HOST, (), p, n * p * p / 2, 2 * n * p).plan(10, "auto").max_steps > 50
