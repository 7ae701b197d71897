"""Sparse matrices on a GPU."""

import numpy as np
import pytest
import scipy.sparse

import eigenfit as ef
from eigenfit._engine.backend import backend_of
from tests import cuda_on_cpu
from tests.examples import lstsq, svd_pca
from tests.libraries import assert_close, need

pytestmark = [pytest.mark.backends("cupy"), pytest.mark.not_on("cupy-large")]


def counts(rng, rows, columns, dtype=np.float64):
    """With empty rows, an empty column, and a nearly full one that is far from zero."""
    rates = np.exp(rng.standard_normal((rows, 3)) @ rng.standard_normal((3, columns)) / 2) / 30
    x = rng.poisson(rates).astype(dtype)
    x[:, 2] = rng.integers(1000, 1003, rows)
    x[-2:], x[:, 7] = 0, 0
    return x


@pytest.fixture(params=["scipy", "csr", "csc", "coo", "duplicates"])
def sparse(request, xp):
    """Makes a matrix of each kind, and the options that put its work on the device."""

    def make(dense):
        if request.param == "scipy":
            return scipy.sparse.csr_array(dense), {"backend": "cupy"}
        name = f"{request.param.replace('duplicates', 'csr')}_matrix"
        matrix = getattr(scipy.sparse, name)(dense)
        if request.param == "duplicates":
            parts = (np.repeat(matrix.data / 2, 2), np.repeat(matrix.indices, 2), 2 * matrix.indptr)
            matrix = scipy.sparse.csr_matrix(parts, dense.shape)
        with backend_of(xp([1])).scope():
            kind = getattr(need("cupyx.scipy.sparse"), name)
            if request.param == "coo":
                return kind(matrix), {}
            parts = map(xp, (matrix.data, matrix.indices, matrix.indptr))
            return kind(tuple(parts), shape=dense.shape), {}

    return make


@pytest.mark.parametrize(("shape", "solver"), [((900, 150), "auto"), ((150, 900), "krylov")])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_pca(sparse, rng, shape, solver, dtype, tolerance):
    dense = counts(rng, *shape, dtype)
    x, where = sparse(dense)
    model = ef.pca(x, 3, solver=solver, **where)
    variances, components = svd_pca(dense.astype(float), 3)
    assert backend_of(model.components).name == "cupy"
    assert_close(model.explained_variance, variances, tolerance)
    scores = (dense - dense.mean(axis=0, dtype=float)) @ components.T
    assert_close(model.transform(x), scores, 0, 100 * tolerance)


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_covariates(sparse, rng, missing):
    dense = counts(rng, 900, 150)
    # The second explains one variable almost wholly.
    z = np.c_[rng.standard_normal(900), dense[:, 9] + 1e-5 * rng.standard_normal(900)]
    design = np.c_[z, np.ones(900)]
    left = dense - design @ np.linalg.lstsq(design, dense)[0]
    x, where = sparse(dense)
    model = ef.pca(x, 3, covariates=z, solver="krylov", missing=missing, **where)
    assert_close(model.explained_variance, svd_pca(left, 3)[0], 1e-8)


def test_regression(sparse, rng):
    dense = np.delete(counts(rng, 1500, 40), 7, axis=1)
    y = dense @ rng.standard_normal(39) + rng.standard_normal(1500)
    x, where = sparse(dense)
    fit = ef.ols(x, y, cov_type="hc1", **where)
    assert_close(fit.coef, lstsq(dense, y)[0], 1e-9)
    assert_close(fit.stderr, ef.ols(dense, y, cov_type="hc1").stderr, 1e-9)
    assert_close(fit.predict(x), ef.ols(dense, y).predict(dense), 1e-10)

    wide = counts(rng, 60, 700)
    z = wide - wide.mean(axis=0)
    expected = z.T @ np.linalg.solve(z @ z.T + np.eye(60), y[:60] - y[:60].mean())
    x, where = sparse(wide)
    assert_close(ef.ols(x, y[:60], ridge=1.0, **where).coef, expected, 0, 1e-9)


def test_a_gap_is_named(sparse, rng):
    dense = counts(rng, 200, 20)
    dense[17, 4] = np.nan
    x, where = sparse(dense)
    with pytest.raises(ValueError, match="column 4, the first in row 17"):
        ef.pca(x, 2, **where)


@pytest.mark.parametrize("sparse", ["scipy", "csr"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"scale": True, "zero_center": False}], ids=str)
def test_scanpy(sparse, rng, options):
    pca = need("eigenfit.scanpy").pca
    dense = counts(rng, 400, 60)
    x, where = sparse(dense)
    assert_close(pca(x, 3, **options, **where), pca(dense, 3, **options), 0, 1e-3)


def test_it_goes_up_once_and_is_never_dense(gpu, rng):
    x = scipy.sparse.random_array((20_000, 3000), density=2e-3, format="csr", rng=rng)
    x = (x @ scipy.sparse.diags_array(1 / np.arange(1, 3001))).tocsr()
    cupy = need("cupy")
    pool = cupy.get_default_memory_pool()
    ef.pca(x[:500], 2, solver="krylov", backend="cupy")
    pool.free_all_blocks()
    before, models = pool.total_bytes(), []
    cost = cuda_on_cpu.cost(lambda: models.append(ef.pca(x, 2, solver="krylov", backend="cupy")))
    assert pool.total_bytes() - before < 8 * np.prod(x.shape) / 5
    assert cost.largest_upload <= x.data.nbytes
    assert cost.largest_download < 200_000
    assert_close(models[0].explained_variance, ef.pca(x, 2).explained_variance, 1e-8)


def test_scanpy_picks_genes_and_keeps_within_memory(xp, rng, monkeypatch):
    scanpy = need("eigenfit.scanpy")
    dense, mask = counts(rng, 400, 60), np.arange(60) % 3 > 0
    stored = scipy.sparse.csr_matrix(dense)
    with backend_of(xp([1])).scope():
        parts = tuple(map(xp, (stored.data, stored.indices, stored.indptr)))
        sparse = need("cupyx.scipy.sparse").csr_matrix(parts, shape=dense.shape)
    expected = scanpy.pca(dense[:, mask], 3)
    assert_close(scanpy.pca(sparse, 3, mask_var=xp(mask)), expected, 0, 1e-3)
    monkeypatch.setattr(scanpy, "BYTES_FOR_COPIES", np.inf)
    assert_close(scanpy.pca(xp(dense), 3, mask_var=mask), expected, 0, 1e-3)


def test_the_host_takes_over_from_a_full_device(sparse, rng, monkeypatch):
    dense, labels = counts(rng, 300, 8)[:-2, :7], np.arange(298) % 7
    y = rng.standard_normal(298)
    x, where = sparse(dense)
    expected = ef.ols(dense, y, absorb=labels)

    def full(*_):
        raise MemoryError

    monkeypatch.setattr("eigenfit._engine.backend._cupy.CupyBackend.launch", full)
    fit = ef.ols(x, y, absorb=labels, **where)
    assert backend_of(fit.coef).name == "cupy"
    assert_close(fit.coef, expected.coef, 1e-10)


def test_large_scores_are_made_in_slabs(sparse, rng, monkeypatch):
    dense = counts(rng, 900, 40)
    x, where = sparse(dense)
    model = ef.pca(x, 20, **where)
    expected = model.to("numpy").transform(dense)
    monkeypatch.setattr("eigenfit._engine.backend._cupy.CupyBackend.block_values", 2000)
    assert_close(model.transform(x), expected, 0, 1e-9)
