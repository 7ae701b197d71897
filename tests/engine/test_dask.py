import os
import time

import numpy as np
import pytest

import eigenfit as ef
from tests import exact
from tests.examples import factors, lstsq, regression, svd_pca
from tests.libraries import assert_close, need


@pytest.fixture
def da():
    return need("dask.array")


@pytest.mark.parametrize("chunks", [(700, -1), (999, 3), ((1, 0, 2999), (2, 2))])
def test_any_chunking_meets_the_contract(da, rng, chunks):
    x = exact.with_spectrum(rng, 3000, [1, 1e-3, 1e-5, 1e-9]) + 1e-2
    y, weights = rng.standard_normal(3000), rng.random(3000)
    fit = ef.ols(da.from_array(x, chunks), da.from_array(y, 450), weights=weights)
    assert isinstance(fit.coef, np.ndarray)
    assert_close(fit.coef, exact.least_squares(x, y, weights=weights).coef, 1e-10)
    assert_close(
        ef.pca(da.from_array(x, chunks), 3).explained_variance, exact.variances(x)[:3], 1e-8
    )
    assert_close(ef.covariance(da.from_array(x, chunks)), np.cov(x, rowvar=False), 1e-10)


def test_wide_chunks(da, spellman):
    x = da.from_array(spellman.expression, (8, 500))
    for model in (ef.pca(x, 10), ef.pca(x.T, 10, variables="rows")):
        assert_close(model.explained_variance_ratio.sum(), 0.8611359654492433)
        assert_close(model.components, svd_pca(spellman.expression, 10)[1], 0, 1e-12)


def test_unknown_row_counts(da, rng):
    x, y = regression(rng, 3000)
    kept = (x[:, 0] > 3) & (np.arange(3000) >= 500)
    mask = da.from_array(kept, 500)
    lazy_x, lazy_y = da.from_array(x, (500, 2))[mask], da.from_array(y, 500)[mask]
    for response in (lazy_y, y[kept]):
        fit = ef.ols(lazy_x, response)
        assert fit.n_samples == kept.sum()
        assert_close(fit.coef, lstsq(x[kept], y[kept])[0], 1e-11)
    assert_close(fit.predict(lazy_x).compute(), fit.predict(x[kept]))
    assert_close(ef.pca(lazy_x).components, svd_pca(x[kept])[1], 0, 1e-11)
    assert np.isnan(lazy_x.shape[0])
    with pytest.raises(ValueError, match="same mask"):
        ef.ols(lazy_x, da.from_array(y, 500)[~mask])
    with pytest.raises(ValueError, match="no rows"):
        ef.pca(da.from_array(x, 500)[mask & ~mask])


@pytest.mark.parametrize("p", [30, 3000])
def test_unknown_row_counts_that_turn_out_wide(da, rng, p):
    x = factors(rng, 20, p)
    lazy = da.from_array(x, (6, 500))[da.from_array(np.arange(20) < 9, 6)]
    assert_close(ef.pca(lazy).explained_variance, svd_pca(x[:9])[0], 1e-10)
    with pytest.raises(ValueError, match="k=9"):
        ef.pca(lazy, 9)


def test_each_block_is_computed_once_and_methods_stay_lazy(da, rng):
    x, y = regression(rng, 6000)
    computed = []

    def watched(block):
        computed.append(len(block))
        return block

    table = da.from_array(np.c_[x, y], (1000, -1)).map_blocks(watched, meta=np.empty((0, 0)))
    fit = ef.ols(table[:, :-1], table[:, -1])
    assert len(computed) == 6
    model = ef.pca(table[:, :-1], 2)
    predicted, scores = fit.predict(table[:, :-1]), model.transform(table[:, :-1])
    rebuilt, limits = model.inverse_transform(scores), fit.predict_interval(table[:, :-1])
    assert len(computed) == 12
    assert_close(predicted.compute(), fit.predict(x))
    assert_close(limits.compute(), fit.predict_interval(x))
    assert_close(rebuilt.compute(), model.inverse_transform(model.transform(x)))


def test_clusters_gaps_and_progress(da, rng, capsys):
    x, y = regression(rng, 3000)
    x[1700, 2], labels = np.nan, rng.integers(40, size=3000).astype(str)
    lazy = da.ma.masked_invalid(da.from_array(x, 400))
    with pytest.raises(ValueError, match="column 2, the first in row 1700"):
        ef.ols(lazy, y)
    fit = ef.ols(lazy, y, clusters=da.from_array(labels, 900), missing="drop", progress=True)
    assert_close(fit.stderr, ef.ols(x, y, clusters=labels, missing="drop").stderr, 1e-10)
    assert "100%" in capsys.readouterr().err


@pytest.mark.backends("cupy")
def test_blocks_on_a_gpu(da, xp, rng):
    x = factors(rng, 600, 12)
    model = ef.pca(da.from_array(x, 100).map_blocks(xp, meta=xp(x[:0, :0])), 3)
    assert xp.holds(model.components)
    assert_close(model.explained_variance, svd_pca(x, 3)[0])


@pytest.mark.backends("jax", "torch")
def test_blocks_moved_to_a_backend(da, xp, rng):
    x = factors(rng, 600, 12)
    model = ef.pca(da.from_array(x, 200), 3, backend=xp.name)
    assert type(model.components) is type(xp(x))
    assert_close(model.explained_variance, svd_pca(x, 3)[0])


# Killing a worker leaves its sockets for the garbage collector.
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_a_cluster_survives_losing_a_worker(da, rng, tmp_path):
    distributed, marker = need("distributed"), tmp_path / "killed"
    x, y = regression(rng, 40_000)

    def fatal_once(block, block_id=None):
        time.sleep(0.01)
        if block_id[0] == 25 and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return block

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, local_directory=tmp_path, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        with distributed.get_task_stream(client) as stream:
            model = ef.pca(da.from_array(x, (1000, -1)), 2)
        merges = [task for task in stream.data if "merge_summaries" in str(task["key"])]
        assert len(merges) == 6
        assert max(task["nbytes"] for task in merges) < 10_000
        lazy = da.from_array(x, (1000, -1)).map_blocks(fatal_once, meta=np.empty((0, 0)))
        fit = ef.ols(lazy, da.from_array(y, 1000))
    assert int(marker.read_text()) != os.getpid()
    assert fit.n_samples == len(x)
    assert_close(fit.coef, lstsq(x, y)[0], 0, 1e-13)
    assert_close(model.explained_variance, svd_pca(x, 2)[0])


def test_a_torch_model_on_dask_rows(da, rng):
    torch, (x, y) = need("torch"), regression(rng)
    fit, lazy = ef.ols(torch.asarray(x), torch.asarray(y)), da.from_array(x, chunks=(50, -1))
    assert_close(fit.predict_interval(lazy).compute(), ef.ols(x, y).predict_interval(x), 1e-10)
