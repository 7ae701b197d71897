"""The GPU path: what it asks of a device. Most of this needs no real one."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._bench.problems import Covariance, factor_data, response
from eigenfit._engine.backend import HOST, backend_of
from tests import cuda_on_cpu
from tests.examples import factors, lstsq, regression, svd_pca
from tests.libraries import assert_close, host, need, need_cupy, using

on_cupy = pytest.mark.backends("cupy")


def test_the_count_is_exact_and_the_devices_are_apart(gpu):
    x = gpu(np.ones((100, 10)))
    with pytest.raises(ValueError, match="different from the current device"):
        x + x
    with x.device:
        assert cuda_on_cpu.cost(lambda: (x + x).get())[:3] == (1, 1, 3 * x.nbytes)
        assert cuda_on_cpu.cost(lambda: x.T @ x)[:3] == (1, 0, x.nbytes + 800)
        assert need("cupy").searchsorted(gpu([0, 1]), gpu([1, 2, 3])).tolist() == [1, 2, 2]
        assert np.isfinite(host(backend_of(x).cholesky(gpu([[1, 2], [2, 1]])))).all()


class Work(NamedTuple):
    """With the most launches, waits and traffic that it may cost."""

    analysis: Callable
    limits: tuple
    make: Callable = lambda *shape: tall(*shape)
    widths: tuple = (10, 60, 120)


def tall(rows, columns, dtype=np.float64):
    """x, y, weights and labels."""
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (rows, columns))
    arrays = (x, x.mean(axis=1) + rng.standard_normal(rows), rng.uniform(0.5, 2, rows))
    return [*(array.astype(dtype) for array in arrays), rng.integers(0, 200, rows)]


def spectra(rows, columns):
    """Some channels of the meats, tiled."""
    table = np.loadtxt(Path(os.environ["EIGENFIT_DATA"]) / "meats.csv", delimiter=",", skiprows=1)
    table = np.resize(table, (rows, table.shape[1]))
    return [table[:, np.linspace(0, 99, columns).astype(int)], table[:, -2]]


def of_x(analysis, **options):
    return lambda x, *_: analysis(x, **options)


def with_labels(name, change=None):
    changed = {}

    def analyse(x, y, _, labels):
        if change and (key := (type(labels), labels.shape)) not in changed:
            with backend_of(labels).scope():
                changed[key] = change(labels)
        return ef.ols(x, y, **{name: changed[key] if change else labels})

    return analyse


def fitted(method):
    """It fits on its first call, which is not counted."""
    models = {}

    def apply(x, y, *_):
        key = (type(x), x.shape)
        if key not in models:
            models[key] = ef.ols(x, y) if method == "predict" else ef.pca(x, 3)
        return getattr(models[key], method)(x)

    return apply


EASY = (120, 4, 3.5)
SPECTRA = {"make": spectra, "widths": (10, 60, 100)}
TALL = {
    "`ols`": Work(lambda x, y, *_: ef.ols(x, y), EASY),
    "weighted `ols`": Work(lambda x, y, w, _: ef.ols(x, y, weights=w), EASY),
    "`ols` in float32": Work(lambda x, y, *_: ef.ols(x, y), EASY, partial(tall, dtype=np.float32)),
    "`pca`, k = 10": Work(of_x(ef.pca, k=10), EASY),
    "`ols` on tiled spectra": Work(ef.ols, (200, 8, 12), **SPECTRA),
    "`pca` on tiled spectra": Work(of_x(ef.pca), (150, 6, 6), **SPECTRA),
    "`ols` with HC1": Work(lambda x, y, *_: ef.ols(x, y, cov_type="hc1"), (150, 6, 6)),
    "`ols` with 200 clusters": Work(with_labels("clusters"), (150, 6, 6)),
    "`ols` with 9 clusters": Work(with_labels("clusters", lambda g: g % 9), (150, 6, 8)),
    "`ols` with one absorbed factor": Work(with_labels("absorb"), (400, 16, 20)),
    "`ols` by 200 groups, 16 columns": Work(with_labels("by"), (300, 8, 10), widths=(10, 16)),
    "`pls`, cross-validated": Work(lambda x, y, *_: ef.pls(x, y, "cv"), (600, 20, 8)),
    "`predict`": Work(fitted("predict"), (6, 0, 1.5)),
    "`transform` to 3 components": Work(fitted("transform"), (6, 0, 1.5)),
}
ONE_GRAM = (*list(TALL)[:4], "`ols` with HC1")
ROWS = 43_000


def full_rank():
    matrix = Covariance.of(factor_data(500, 4381), full_rank=True).matrix("float64")
    return lambda c: ef.pca_from_covariance(c, 10), [matrix]


def spellman_table():
    return lambda x: ef.pca(x, 10), [ef.datasets.load_spellman().expression]


OTHERS = {
    "`pca` of Spellman, k = 10": (spellman_table, (120, 4, np.inf)),
    "Top 10 of a full-rank 4381 × 4381 covariance matrix": (full_rank, (300, 14, 11)),
}


def counted(gpu, analysis, arrays):
    """The result, the cost, and the launches, waits and traffic as the docs give them.

    They are those of a second call, since the first also tries the kernels.
    """
    there, results = list(map(gpu, arrays)), []
    analysis(*there)
    cost = cuda_on_cpu.cost(lambda: results.append(analysis(*there)))
    return results[0], cost, (cost.launches, cost.waits, cost.traffic / arrays[0].nbytes)


def answer(result):
    names = ("stderr", "explained_variance", "cv_mse")
    return next((getattr(result, name) for name in names if hasattr(result, name)), result)


def within(counts, limits):
    return counts[0] > 0 and all(a <= b for a, b in zip(counts, limits, strict=True))


@pytest.mark.parametrize(
    ("name", "columns"),
    [(name, work.widths[end]) for name, work in TALL.items() for end in (0, -1)],
)
@pytest.mark.slow
def test_launches_waits_and_traffic(gpu, data_folder, name, columns):
    work = TALL[name]
    arrays = work.make(ROWS if columns < 20 else ROWS // 2, columns)
    result, cost, counts = counted(gpu, work.analysis, arrays)
    assert within(counts, work.limits), counts
    if name in ONE_GRAM:
        # Only a Gram matrix comes down, with a few rows more.
        assert cost.largest_download <= 8 * (columns + 1) * (columns + 6)
    # At most sums come down, a value for each row, or the sample that is searched for replicates.
    assert cost.largest_download <= max(arrays[1].nbytes, arrays[0].nbytes / 10)
    assert gpu.holds(answer(result))
    expected = answer(work.analysis(*arrays))
    tolerance = 1e-11 if name in ONE_GRAM else 1e-8 if "spectra" in name else 1e-10
    tolerance = 1e-6 if "float32" in name else tolerance
    assert_close(answer(result), expected, tolerance, tolerance * (expected.size >= len(arrays[0])))


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow
def test_the_counts_of_wide_problems(gpu, data_folder, name):
    problem, limits = OTHERS[name]
    analysis, arrays = problem()
    result, cost, counts = counted(gpu, analysis, arrays)
    assert within(counts, limits), counts
    assert cost.largest_download <= 8 * (arrays[0].shape[1] + 1) * 11
    assert_close(result.explained_variance, analysis(*arrays).explained_variance, 1e-11)


@pytest.mark.parametrize("name", list(TALL)[:4])
def test_ten_times_the_rows_add_no_launch(gpu, name, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cupy.CupyBackend.block_values", 2**14)
    work = TALL[name]
    few, many = (counted(gpu, work.analysis, work.make(n, 12))[2] for n in (10_000, 100_000))
    assert few[:2] == many[:2]


def test_a_group_too_small_to_fit_costs_little(gpu):
    x, y, _, labels = tall(ROWS // 4, 10)
    labels[:5] = 200
    fit, _, counts = counted(gpu, lambda x, y: ef.ols(x, y, by=labels), [x, y])
    assert within(counts[:2], (300, 8)), counts
    assert_close(fit.stderr, ef.ols(x, y, by=labels).stderr, 1e-10)


@on_cupy
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint16, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("end", ["min", "max", "both"])
def test_cluster_labels_at_the_ends_of_their_type(xp, rng, dtype, end):
    x, y = regression(rng, 4000, 3)
    limits, labels = np.iinfo(dtype), np.arange(4000) % 30
    ends = np.array(
        [*range(limits.min, limits.min + 30), *range(limits.max - 29, limits.max + 1)], dtype
    )
    given = {"min": ends[:30], "max": ends[30:], "both": ends[1::2]}[end][labels]
    fit = ef.ols(xp(x), xp(y), clusters=xp(given))
    assert int(fit.n_clusters) == 30
    assert_close(fit.stderr, ef.ols(x, y, clusters=labels).stderr, 1e-10)


@on_cupy
def test_a_formula_reads_columns_on_the_device(xp, rng):
    need("formulaic")
    x, y = regression(rng, 100, 2)
    fit = ef.lm("y ~ a + b", {"y": xp(y), "a": xp(x[:, 0]), "b": xp(x[:, 1])})
    assert xp.holds(fit.coef)
    assert_close(fit.coef, lstsq(x, y)[0], 1e-10)


def test_large_factorisations_stay_on_the_device(gpu, rng):
    x = factors(rng, 2000, 500)
    cost = counted(gpu, ef.pca, [x])[1]
    assert ("eigh", 500, 500) in cost.factorisations
    assert cost.largest_download < 100


def test_hard_fits_download_no_rows(gpu, rng):
    x, y = regression(rng, 20_000)
    x[:, 1] = x[:, 0]
    arrays = [x, y, np.arange(len(x)) % 50]
    with pytest.warns(ef.RankWarning):
        cost = counted(gpu, lambda x, y, g: ef.ols(x, y, clusters=g).summary(), arrays)[1]
    assert cost.largest_download < y.nbytes / 20


@pytest.mark.parametrize("shape", [(200_000, 4), (20, 30_000)], ids=["tall", "wide"])
def test_host_data_goes_up_in_blocks(gpu, rng, shape, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cupy.CupyBackend.block_values", 2**16)
    x = factors(rng, *shape)

    def analyse():
        model = ef.pca(x, 2, backend="cupy")
        assert type(model.transform(x)) is type(model.components) is type(gpu(x[0]))
        assert_close(model.explained_variance, svd_pca(x, 2)[0])
        if shape[1] == 4:
            y = x.sum(axis=1) + rng.standard_normal(len(x))
            assert_close(ef.ols(x, y, backend="cupy").coef, lstsq(x, y)[0], 1e-10)

    assert cuda_on_cpu.cost(analyse).largest_upload < x.nbytes / 3


def test_batches_stay_within_cusolvers_limits(gpu, rng, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend.base.MAX_BATCHED_EIGH", 5)
    for order, calls in ((4, [(5, 4, 4), (5, 4, 4), (2, 4, 4)]), (40, [(40, 40)] * 12)):
        x = rng.standard_normal((2, 6, 100, order))
        cost = cuda_on_cpu.cost(lambda x=x: ef.pca(gpu(x)))
        assert [call[1:] for call in cost.factorisations if call[0] == "eigh"] == calls


def test_a_batch_of_qr_decompositions_is_not_a_loop(gpu, rng):
    x, y = gpu(rng.standard_normal((3000, 30, 3))), gpu(rng.standard_normal((3000, 30)))
    assert cuda_on_cpu.cost(lambda: ef.ols(x, y, cov_type="hc1")).launches < 1000
    assert cuda_on_cpu.cost(lambda: ef.moments(x, y) + ef.moments(x, y)).launches < 1500


@pytest.mark.parametrize("size", [1, 1e200, 1e-200])
def test_gram_schmidt_is_as_accurate_as_householder(rng, size):
    x = np.linalg.qr(rng.standard_normal((40, 12, 5)))[0] * np.logspace(0, -12, 5)
    x = x @ np.linalg.qr(rng.standard_normal((40, 5, 5)))[0]
    x[0], x[1, :, 2], x[2, :, 3] = 0, 0, x[2, :, 1]
    factor = HOST.gram_schmidt_factor(x * size) / size
    assert (factor == np.triu(factor)).all()
    assert_close(np.linalg.svdvals(factor), np.linalg.svdvals(x), 0, 2e-15)
    assert_close(factor.mT @ factor, x.mT @ x, 0, 2e-15)


@on_cupy
def test_a_shift_that_misses_the_heavy_rows_is_replaced(xp, rng):
    x, y = regression(rng, 5000)
    weights = np.where(np.arange(len(x)) % 19 == 0, 1e-24, 1.0)
    x[weights == 1] += 1e7
    fit, expected = ef.ols(xp(x), xp(y), weights=xp(weights)), ef.ols(x, y, weights=weights)
    assert_close(fit.coef, expected.coef, 1e-10)
    assert_close(fit.stderr, expected.stderr, 1e-10)


@on_cupy
@pytest.mark.parametrize("sizes", [(5, 7, 3), (1, 9, 4), (4, 1, 6), (3, 8, 1), (1, 1, 1)])
def test_stacked_products_in_every_layout(xp, rng, sizes):
    (m, k, n), backend = sizes, backend_of(xp([1]))
    views = [lambda a: a, lambda a: a.mT.copy().mT, lambda a: a.repeat(2, axis=1)[:, ::2]]
    views += [lambda a: a.repeat(2, axis=2)[:, :, ::2], lambda a: a[::-1].copy()[::-1]]
    a, b = rng.standard_normal((6, m, k)), rng.standard_normal((6, k, n))
    with backend.scope():
        for left in views:
            for right in views:
                assert_close(backend.matmul(left(xp(a)), right(xp(b))), a @ b, 0, 1e-14)


@on_cupy
def test_float32_stays_float32_where_float64_is_slow(xp, rng, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cupy.MAX_FLOAT64_SLOWDOWN", 0)
    x, y = (array.astype(np.float32) for array in regression(rng, 30_000))
    assert_close(ef.ols(xp(x), xp(y)).coef, lstsq(x.astype(float), y.astype(float))[0], 1e-4)
    assert_close(ef.pca(xp(x)).explained_variance, svd_pca(x.astype(float), x.shape[1])[0], 1e-3)


@on_cupy
@pytest.mark.parametrize("size", [1e-39, 3e-38])
def test_float32_subnormals_are_read_or_refused(xp, rng, size):
    x, y = regression(rng, 200)
    tiny = (x * size).astype(np.float32)
    assert_close(ef.ols(xp(tiny), xp(y)).coef, ef.ols(tiny, y).coef, 1e-10)
    for analyse in (lambda x: ef.pca(x, scale=True), ef.pca, lambda x: ef.ols(x, x[:, 0])):
        with pytest.raises(ValueError, match="float32 column.*Rescale"):
            analyse(xp(tiny))


@on_cupy
def test_the_eigensolvers_size_limit(xp, rng, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cupy.CupyBackend.max_eigh_order", 450)
    x = factors(rng, 520, 500)
    for analyse in (ef.pca, lambda x: ef.pca_from_covariance(ef.covariance(x))):
        with pytest.raises(ValueError, match="reliable up to 450.*k="):
            analyse(xp(x))
    assert_close(ef.pca(xp(x), 3).explained_variance, svd_pca(x, 3)[0])
    assert int(ef.pca_from_covariance(ef.covariance(xp(x[:30]))).rank) == 29


def test_a_slow_float64_is_spent_on_one_more_pass(gpu, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cupy.MAX_FLOAT64_SLOWDOWN", 0)
    x = factor_data(20_000, 100).astype(np.float32)
    y = response(x)
    fit, _, (_, _, traffic) = counted(gpu, ef.ols, [x, y])
    assert fit.solver == "cholesky"
    assert traffic < 3
    assert_close(fit.coef, lstsq(x.astype(float), y.astype(float))[0], 1e-4)


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean", "any", "all"])
def test_tall_columns_are_reduced_by_many_blocks(gpu, rng, name):
    x = rng.standard_normal((2, 70_001, 5))
    x = {"any": x > 4.2, "all": x < 4.2}.get(name, x)
    there, found = gpu(x), []
    backend = backend_of(there)
    with backend.scope():
        reduce = getattr(backend.xp, name)
        cost = cuda_on_cpu.cost(lambda: found.append(reduce(there, axis=-2, keepdims=True)))
    assert_close(found[0], getattr(np, name)(x, axis=-2, keepdims=True), 1e-11)
    assert cost.most_for_a_block < x.nbytes / 50


@on_cupy
def test_dask_labels_in_chunks_on_the_device(xp, rng):
    da = need("dask.array")
    x, y = regression(rng, 600)
    labels = rng.integers(0, 9, 600) * 1000
    lazy = [da.from_array(xp(a), chunks=(200, -1)[: a.ndim], name=False) for a in (x, y, labels)]
    with backend_of(xp(y)).scope(), need("dask").config.set(scheduler="synchronous"):
        fit = ef.ols(*lazy[:2], clusters=lazy[2])
    assert_close(fit.stderr, ef.ols(x, y, clusters=labels).stderr, 1e-10)


class ByInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class ByDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    ("lend", "library"), [(ByInterface, "cupy"), (ByDLPack, "cupy"), (ByDLPack, "numpy")]
)
def test_any_object_that_lends_its_memory(rng, lend, library):
    put = need_cupy().asarray if library == "cupy" else np.asarray
    x, y = regression(rng, 300)
    labels = np.arange(300) % 7
    fit = ef.ols(lend(put(x)), lend(put(y)), clusters=lend(put(labels)))
    expected = ef.ols(x, y, clusters=labels)
    assert backend_of(fit.coef).name == library
    assert_close(fit.stderr, expected.stderr, 1e-10)
    assert_close(fit.predict(lend(put(x))), expected.predict(x), 1e-10)


@on_cupy
@pytest.mark.parametrize("dtype", [None, np.float64])
def test_a_large_upload_goes_in_pieces(xp, rng, dtype, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.backend._cuda.UPLOAD_VALUES", 500)
    x = rng.standard_normal((1001, 7)).astype(np.float32)
    for view in (x, np.asfortranarray(x)[3:], x[::-1, ::2], x[:, 0], x.astype(">f4")):
        there = backend_of(xp([1])).from_numpy(view, dtype)
        assert there.dtype == (dtype or np.float32)
        assert_close(there, view, 0)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries_keep_within_cusolvers_limits(rng, library, monkeypatch):
    x = rng.standard_normal((7, 30, 4))
    with using(library) as xp:
        kind, sizes = type(backend_of(xp(x))), []
        decompose = kind._eigh
        monkeypatch.setattr(kind, "accelerator", True)
        monkeypatch.setattr("eigenfit._engine.backend.base.MAX_BATCHED_EIGH", 3)
        monkeypatch.setattr(kind, "_eigh", lambda *a: sizes.append(len(a[1])) or decompose(*a))
        values, _ = backend_of(xp(x)).eigh(xp(x.mT @ x))
        assert sizes == [3, 3, 1]
        assert_close(values, np.linalg.eigvalsh(x.mT @ x))
        assert backend_of(values).max_eigh_order == {"torch": 25_000, "jax": 16_383}[library]


def test_cupy_without_a_driver_names_the_cause(gpu):
    script = "import eigenfit as ef; print(ef.backends()['cupy'].problem)"
    problem = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "no CUDA GPU with a working driver" in problem
    assert "nvidia-smi" in problem


def test_cupy_without_a_toolkit_names_the_remedy(gpu, monkeypatch):
    def zeros(size):
        raise RuntimeError("Failed to find CUDA headers")

    need("eigenfit._engine.backend._cupy")._check_compiler.cache_clear()
    monkeypatch.setattr("cupy.zeros", zeros)
    with pytest.raises(ValueError, match=r"CUDA headers.*cupy-cuda12x\[ctk\]"):
        ef.pca(np.eye(3), backend="cupy")


@pytest.mark.backends("torch")
def test_pytorch_on_an_accelerator_relays_its_small_matrices(xp, rng, monkeypatch):
    x, y = regression(rng, 3000)
    expected = ef.ols(x, y, cov_type="hc3"), ef.pca(x.T.astype(np.float32), 2)
    monkeypatch.setattr("eigenfit._engine.backend._torch.TorchBackend.accelerator", True)
    fit, model = ef.ols(xp(x), xp(y), cov_type="hc3"), ef.pca(xp(x.T, np.float32), 2)
    assert xp.holds(fit.coef, fit.n_samples, fit.ok, model.components)
    assert_close(fit.stderr, expected[0].stderr)
    assert_close(model.explained_variance, expected[1].explained_variance, 1e-5)
    assert host(model).components.dtype == np.float32


@pytest.mark.backends("torch")
@pytest.mark.parametrize("setting", ["overall", "per library"])
def test_pytorch_settings_neither_leak_in_nor_change(xp, rng, setting, monkeypatch):
    torch = need("torch")
    switches, seen = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "matmul" in function.__name__:
                seen.update(switch.fp32_precision for switch in switches)
            return function(*args, **kwargs or {})

    x = factors(rng, 500, 40).astype(np.float32)
    original = [switch.fp32_precision for switch in switches]
    try:
        if setting == "overall":
            torch.set_float32_matmul_precision("medium")
        else:
            switches[0].fp32_precision = "tf32"
        before = [switch.fp32_precision for switch in switches]
        with torch.autocast(xp(x).device.type), Spy():
            scores = ef.pca(xp(x), 3, solver="krylov").transform(xp(x))
            assert torch.is_autocast_enabled(scores.device.type)
        assert [switch.fp32_precision for switch in switches] == before
        assert setting != "overall" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        for switch, value in zip(switches, original, strict=True):
            switch.fp32_precision = value
    assert seen == {"ieee"}
    assert scores.dtype == torch.float32
    assert_close(scores, ef.pca(x.astype(float), 3).transform(x), 0, 1e-4)


if __name__ == "__main__":
    cuda_on_cpu.install()
    print("| Work, on 43,000 × 60 unless named | Launches | Waits | Traffic |\n|---|---|---|---|")
    problems = {name: (w.analysis, w.make(ROWS, w.widths[1])) for name, w in TALL.items()}
    problems |= {name: problem() for name, (problem, _) in OTHERS.items()}
    with using("cupy") as library:
        for name, problem in problems.items():
            print("| {} | {} | {} | {:.1f} |".format(name, *counted(library, *problem)[2]))
