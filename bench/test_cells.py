"""PCA of a sparse table of cells, beside scanpy. It needs an environment of its own."""

import numpy as np
import pytest

from .problems import each_error

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float32"])

PROGRAMS = 60
DENSITY = 0.1
CHUNK = 5000


def cells(n, genes):
    """Logarithms of counts, from programs of falling strength and genes of unequal abundance."""
    import scipy.sparse

    rng = np.random.default_rng(0)
    parts = []
    programs = rng.standard_normal((PROGRAMS, genes)) / (2 + np.arange(PROGRAMS))[:, None]
    abundance = rng.standard_normal(genes)
    for start in range(0, n, CHUNK):
        logs = rng.standard_normal((min(CHUNK, n - start), PROGRAMS)) @ programs + abundance
        logs += rng.gumbel(size=logs.shape)
        logs -= np.quantile(logs[:500], 1 - DENSITY)
        parts.append(scipy.sparse.csr_matrix(np.log1p(np.ceil(logs.clip(0))), dtype=np.float32))
    return scipy.sparse.vstack(parts, format="csr")


def test_cells(race):
    sc = pytest.importorskip("scanpy")
    import eigenfit.scanpy

    x = cells(race.size(90_000, 1000), race.size(2000, 200))
    k = 50
    adata = sc.AnnData(x)
    n, p = x.shape
    mean = np.asarray(x.astype(float).mean(axis=0))
    gram = np.zeros((p, p))
    for start in range(0, n, CHUNK):
        rows = x[start : start + CHUNK].toarray() - mean
        gram += rows.T @ rows
    reference = np.linalg.eigvalsh(gram / (n - 1))[::-1][:k]

    def variances(pca, **options):
        pca(adata, k, **options)
        return adata.obsm["X_pca"].var(axis=0, ddof=1, dtype=float)

    peers = {
        f"scanpy, {solver}": lambda solver=solver: variances(sc.pp.pca, svd_solver=solver)
        for solver in ("arpack", "covariance_eigh")
    }
    race.target(list(peers), 2.5, "float32")
    race.run(
        f"{n:,} cells × {p} genes, {x.nnz / n / p:.0%} non-zero, {k} components with scores",
        lambda: variances(eigenfit.scanpy.pca),
        peers,
        error=each_error(reference),
        tolerance=1e-5,
    )
