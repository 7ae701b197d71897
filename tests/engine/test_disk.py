import tracemalloc

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import CountingArray, factors, regression, svd_pca
from tests.libraries import assert_close, need


@pytest.fixture(params=["memmap", "hdf5", "zarr"])
def store(request, tmp_path, monkeypatch):
    """Writes an array to disk, and returns the stored array."""
    monkeypatch.setattr("eigenfit._engine.sources.streamed.SLAB_VALUES", 1)
    monkeypatch.setattr("eigenfit._engine.backend._numpy.BLOCK_VALUES", 4000)
    files = []

    def write(array):
        path, chunks = tmp_path / f"{len(files)}.npy", tuple(min(n, 700) for n in array.shape)
        if request.param == "memmap":
            np.save(path, array)
            files.append(None)
            return np.load(path, mmap_mode="r")
        if request.param == "zarr":
            files.append(None)
            return need("zarr").create_array(path, data=array, chunks=chunks)
        files.append(need("h5py").File(path, "w"))
        return files[-1].create_dataset("data", data=array, chunks=chunks)

    yield write
    for file in filter(None, files):
        file.close()


def test_the_full_contract(store, rng):
    x = exact.with_spectrum(rng, 5000, np.geomspace(1, 1e-9, 4)) + 1e-2
    y, weights = rng.standard_normal(5000), rng.random(5000)
    fit = ef.ols(store(x), store(y), weights=store(weights))
    assert_close(fit.coef, exact.least_squares(x, y, weights=weights).coef, 1e-10)
    assert_close(ef.pca(store(x), 2).explained_variance, exact.variances(x)[:2], 1e-8)
    assert_close(fit.predict(store(x)), fit.predict(x), 1e-6, 1e-8)


def test_wide_transposed_integer_and_one_dimensional(store, rng):
    x = np.round(100 * factors(rng, 15, 2000)).astype(np.int16)
    for model in (ef.pca(store(x)), ef.pca(store(x.T), variables="rows")):
        assert_close(model.components, svd_pca(x)[1], 0, 1e-11)
    assert_close(ef.covariance(store(x.T)), np.cov(x))
    assert_close(ef.ols(store(x[0]), x[1]).coef, np.polyfit(x[0], x[1], 1)[:1])
    assert_close(
        ef.covariance(store(x.reshape(3, 1000, 10)))[2], np.cov(x.reshape(3, 1000, 10)[2].T), 1e-10
    )


@pytest.mark.backends("jax", "torch", "cupy")
def test_to_another_backend(xp, rng, tmp_path):
    x = factors(rng, 200, 12)
    np.save(tmp_path / "x.npy", x)
    model = ef.pca(np.load(tmp_path / "x.npy", mmap_mode="r"), 5, backend=xp.name)
    assert type(model.components) is type(xp(x))
    assert_close(model.explained_variance, svd_pca(x, 5)[0])


def test_progress(store, rng, capsys):
    x, y = regression(rng, 5000)
    ef.ols(store(x), y)
    assert not capsys.readouterr().err
    for data in (store(x), x):
        ef.ols(data, y, progress=True)
        assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_easy_problem_is_read_once(rng, dtype):
    x, y = (array.astype(dtype) for array in regression(rng, 50_000))
    for analysis in (lambda x: ef.ols(x, y), ef.pca, ef.covariance, ef.moments):
        analysis(stored := CountingArray(x))
        assert stored.rows_read == len(x)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_tall_input_is_not_copied(rng, order):
    x = np.asarray(rng.standard_normal((250_000, 100)), order=order)
    y = x[:, 0] + rng.standard_normal(len(x))
    with need("threadpoolctl").threadpool_limits(2):
        for analysis in (lambda: ef.ols(x, y), lambda: ef.pca(x, 10)):
            tracemalloc.start()
            analysis()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 0.05 * x.nbytes
