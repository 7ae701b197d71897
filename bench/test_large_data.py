"""Streams, files, Dask clusters and sparse matrices."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import eigenfit as ef

from . import peers
from .problems import (
    each_error,
    factor_data,
    installed,
    norm_error,
    peak_allocation,
    response,
    slopes,
    top_eigenvalues,
    top_variances,
)

K = 10

pytestmark = pytest.mark.lanes(backends=["numpy"], dtypes=["float64"])


@pytest.mark.parametrize("gigabytes", [0.8, 8])
@pytest.mark.parametrize("analysis", ["ols", "PCA"])
def test_file(race, tmp_path, analysis, gigabytes):
    # The file repeats one block, so the block alone gives the reference answer.
    block = factor_data(race.size(100_000, 500), 100)
    target = response(block)
    copies = round(gigabytes / 0.08)
    for name, part in (("x", block), ("y", target)):
        with (tmp_path / name).open("wb") as file:
            for _ in range(copies):
                part.tofile(file)
    rows = copies * len(block)
    x = np.memmap(tmp_path / "x", np.float64, "r", shape=(rows, 100))
    y = np.memmap(tmp_path / "y", np.float64, "r", shape=(rows,))
    if analysis == "ols":

        def fit():
            return ef.ols(x, y).coef

        error = norm_error(slopes(block, target))
    else:
        variances = top_variances(block, K) * (len(block) - 1) * copies / (rows - 1)

        def fit():
            return ef.pca(x, K).explained_variance

        error = each_error(variances)
    try:
        race.info["notes"]["allocated"] = f"{peak_allocation(fit) / 1e6:.0f} MB"
        race.run(
            f"{analysis} of a {x.nbytes / 1e9:.1f} GB memory-mapped file, in the page cache",
            fit,
            {},
            baselines={"x.T @ x": lambda: np.asarray(x.T @ x)},
            error=error,
            tolerance=race.lane.contract.coef_error,
        )
    finally:
        (tmp_path / "x").unlink()


def test_stream(race, lane):
    from sklearn.decomposition import IncrementalPCA

    x = factor_data(race.size(500_000, 20_000), 100)
    chunks = np.split(x, len(x) // 10_000)

    def incremental():
        model = IncrementalPCA(K)
        for chunk in chunks:
            model.partial_fit(chunk)
        return model.explained_variance_

    def by_hand():
        first = chunks[0].mean(axis=0)
        sums = 0
        products = 0
        for chunk in chunks:
            z = chunk - first
            sums = sums + z.sum(axis=0)
            products = products + z.T @ z
        return top_eigenvalues(products - np.outer(sums, sums) / len(x), K) / (len(x) - 1)

    race.target(["IncrementalPCA"], 8)
    race.run(
        f"streamed PCA, {len(x):,} × 100 in chunks of 10,000",
        lambda: sum(ef.moments(chunk) for chunk in chunks).pca(K).explained_variance,
        {"IncrementalPCA": incremental, peers.BY_HAND: by_hand},
        error=each_error(top_variances(x, K)),
        tolerance=lane.contract.variance_error,
    )


def _peak_megabytes():
    """Of this process, on Linux. `getrusage` would include the peak of the one that started it."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


# Stopping a peer and its workers is noisy.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sys.platform != "linux", reason="reads the workers' memory from /proc")
def test_dask(race, lane):
    import dask.array as da
    from distributed import Client, LocalCluster

    def lazy(rows):
        noise = da.random.default_rng(0).random((rows, 50), chunks=(race.size(100_000, 2000), 50))
        return noise / np.arange(1, 51) + 3

    def by_dask_ml():
        from dask_ml.decomposition import PCA

        return PCA(K, random_state=0).fit(x).explained_variance_

    def by_svd():
        return da.linalg.svd(x - x.mean(axis=0))[1][:K].compute() ** 2 / (rows - 1)

    rows = race.size(20_000_000, 20_000)
    x = lazy(rows)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        for part in (rows // 10, rows):
            ef.pca(lazy(part), K)
            peak = max(client.run(_peak_megabytes).values())
            race.info["notes"][f"peak worker memory at {part:,} rows"] = f"{peak:.0f} MB"
        shifted = x - 3
        products, mean = da.compute(shifted.T @ shifted, shifted.mean(axis=0))
        reference = top_eigenvalues(products - rows * np.outer(mean, mean), K) / (rows - 1)
        rivals = {"dask-ml": by_dask_ml} if installed("dask_ml") else {"dask svd": by_svd}
        race.target(list(rivals), 1)
        race.run(
            f"PCA on two Dask workers, {rows:,} × 50 generated lazily",
            lambda: ef.pca(x, K).explained_variance,
            rivals,
            error=each_error(reference),
            tolerance=lane.contract.variance_error,
        )


def test_sparse(race, lane):
    cells, genes, k = race.size((50_000, 5000, 50), (2000, 600, 10))
    generator = np.random.default_rng(0)
    rates = generator.lognormal(0, 1, genes) * generator.lognormal(0, 0.7, (60, genes))
    rates *= 0.06 / rates.mean()
    clusters = np.array_split(generator.integers(60, size=cells), 20)
    counts = (scipy.sparse.csr_array(generator.poisson(rates[part])) for part in clusters)
    x = scipy.sparse.vstack(list(counts)).astype(np.float64)
    products = sum(
        part.T @ part for part in (x[i : i + 5000].toarray() for i in range(0, cells, 5000))
    )
    mean = x.mean(axis=0)
    rivals = peers.sklearn_pca(x, k, ["arpack", "covariance_eigh"])
    race.target(list(rivals), 2.5)
    race.run(
        f"sparse PCA, k = {k}, {cells:,} × {genes:,} counts, {x.nnz / cells / genes:.1%} non-zero",
        lambda: ef.pca(x, k).explained_variance,
        rivals,
        error=each_error(top_eigenvalues(products - cells * np.outer(mean, mean), k) / (cells - 1)),
        tolerance=lane.contract.variance_error,
    )
