"""The GPU path: what it asks of a device, and its kernels. Most of this needs no real one."""

import ctypes
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._bench.problems import Covariance, factor_data
from eigenfit._engine.backend import HOST, backend_of, transfer
from tests import cuda_on_cpu
from tests.examples import factors, lstsq, regression, svd_pca
from tests.libraries import assert_close, host, need, need_cupy, using

on_cupy = pytest.mark.backends("cupy")


@pytest.fixture
def gpu():
    """CuPy on the host, where every call to the device is counted."""
    need_cupy()
    if not cuda_on_cpu.is_installed():
        pytest.skip("a real device keeps no counts")
    with using("cupy") as library:
        yield library


def test_the_count_is_exact_and_the_devices_are_apart(gpu):
    x = gpu(np.ones((100, 10)))
    with pytest.raises(ValueError, match="different from the current device"):
        x + x
    with x.device:
        assert cuda_on_cpu.cost(lambda: (x + x).get())[:3] == (1, 1, 3 * x.nbytes)
        assert cuda_on_cpu.cost(lambda: x.T @ x)[:3] == (1, 0, x.nbytes + 800)
        assert np.isfinite(host(backend_of(x).cholesky(gpu([[1, 2], [2, 1]])))).all()


def tall(analysis, dtype=np.float64):
    def problem(shape=(150_000, 60)):
        rng = np.random.default_rng(0)
        x = rng.normal(3, 1, shape)
        arrays = (x, x.mean(axis=1) + rng.standard_normal(len(x)), rng.uniform(0.5, 2, len(x)))
        return analysis, [array.astype(dtype) for array in arrays]

    return problem


def full_rank():
    matrix = Covariance.of(factor_data(500, 4381), full_rank=True).matrix("float64")
    return lambda c: ef.pca_from_covariance(c, 10), [matrix]


def spellman_table():
    return lambda x: ef.pca(x, 10), [ef.datasets.load_spellman().expression]


# Each with the most launches, waits and traffic that it may cost.
TALL = {
    "`ols`": (tall(lambda x, y, w: ef.ols(x, y)), 120, 4, 3.5),
    "weighted `ols`": (tall(lambda x, y, w: ef.ols(x, y, weights=w)), 120, 4, 3.5),
    "`ols` in float32": (tall(lambda x, y, w: ef.ols(x, y), np.float32), 120, 4, 5.5),
    "`ols` with HC1": (tall(lambda x, y, w: ef.ols(x, y, cov_type="hc1")), 200, 6, 12),
    "`pca`, k = 10": (tall(lambda x, y, w: ef.pca(x, 10)), 120, 4, 3.5),
}
OTHERS = {
    "`pca` of Spellman, k = 10": (spellman_table, 120, 4, np.inf),
    "Top 10 of a full-rank 4381 × 4381 covariance matrix": (full_rank, 300, 14, 11),
}


def counted(gpu, analysis, arrays):
    """The result, the cost, and the launches, waits and traffic as the docs give them."""
    there, results = list(map(gpu, arrays)), []
    cost = cuda_on_cpu.cost(lambda: results.append(analysis(*there)))
    return results[0], cost, (cost.launches, cost.waits, cost.traffic / arrays[0].nbytes)


@pytest.mark.parametrize(
    ("work", "shape"),
    [*product(TALL, [None, (100_000, 20), (20_000, 120)]), *product(OTHERS, [None])],
    ids=str,
)
@pytest.mark.slow
def test_launches_waits_and_traffic(gpu, data_folder, work, shape):
    problem, *limits = (TALL | OTHERS)[work]
    analysis, arrays = problem(shape) if shape else problem()
    result, cost, counts = counted(gpu, analysis, arrays)
    assert all(1 <= count <= limit for count, limit in zip(counts, limits, strict=True)), counts
    # Only a Gram matrix comes down, or the components, each with a few rows more.
    p = arrays[0].shape[1]
    assert cost.largest_download <= 8 * (p + 1) * (p + 6 if work in TALL else 11)
    name = "stderr" if "ols" in work else "explained_variance"
    assert gpu.holds(getattr(result, name))
    tolerance = 1e-6 if "float32" in work else 1e-11
    assert_close(getattr(result, name), getattr(analysis(*arrays), name), tolerance)


def test_large_factorisations_stay_on_the_device(gpu, rng):
    x = gpu(factors(rng, 2000, 500))
    cost = cuda_on_cpu.cost(lambda: ef.pca(x))
    assert ("eigh", 500, 500) in cost.factorisations
    assert cost.largest_download < 100


def test_hard_fits_download_no_rows(gpu, rng):
    x, y = regression(rng, 20_000)
    x[:, 1] = x[:, 0]
    there = gpu(x), gpu(y), gpu(np.arange(len(x)) % 50)
    with pytest.warns(ef.RankWarning):
        cost = cuda_on_cpu.cost(lambda: ef.ols(*there[:2], clusters=there[2]).summary())
    assert cost.largest_download < y.nbytes / 20


@pytest.mark.parametrize("shape", [(200_000, 4), (20, 30_000)], ids=["tall", "wide"])
def test_host_data_goes_up_in_blocks(gpu, rng, shape, monkeypatch):
    monkeypatch.setattr("eigenfit._engine.sources.streamed.SLAB_VALUES", 1)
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
    monkeypatch.setattr("eigenfit._engine.backend._cupy.MAX_BATCHED_EIGH", 5)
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


LAYOUTS = {
    "rows": lambda a: a,
    "columns": lambda a: a.T.copy().T,
    "strided": lambda a: a.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
}


@on_cupy
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [(1, 1), (7, 2), (3000, 3), (1100, 13), (700, 126), (5000, 140)])
def test_the_fused_sums_in_every_layout(xp, rng, shape, dtype, layout):
    from eigenfit._engine.sources import Source

    x, y = (rng.normal(100, 1, (shape[0], columns)).astype(dtype) for columns in (shape[1], 1))
    weights = rng.uniform(0.5, 2, y.shape) * (np.arange(len(y)) % 5 != 3)[:, None]
    x[weights[:, 0] == 0] = np.nan
    backend = backend_of(xp(x))
    with backend.scope():
        rows = Source.of(LAYOUTS[layout](xp(x)), LAYOUTS[layout](xp(y)))
        sums = transfer(rows.with_data(weights=xp(weights)).widened().sums(gram=True), HOST)
    z = np.nan_to_num(np.c_[x, y].astype(float))
    mean = np.average(z, axis=0, weights=weights[:, 0])
    products = (z - mean).T @ (weights * (z - mean))
    assert_close(sum(sums.mean)[0], mean, 1e-14)
    assert_close(np.c_[sums.xx, sums.xy], products[:-1], 0, 1e-13 * len(x))
    assert sums.tally.tolist() == [[len(x), np.count_nonzero(weights), 0]]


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


def nvrtc_log(source, options):
    """Empty if NVRTC compiles the source for an H100."""
    root = Path(need("nvidia.cuda_nvrtc").__path__[0])
    ctypes.CDLL(next(root.glob("lib/libnvrtc-builtins.so.*")))
    nvrtc, program = ctypes.CDLL(next(root.glob("lib/libnvrtc.so.*"))), ctypes.c_void_p()
    own = Path(need("cupy").__file__).parent / "_core/include"
    folders = [Path(need("nvidia.cuda_runtime").__path__[0]) / "include", own]
    folders += own.glob("cupy/_cccl/*")
    options = [*options, "--gpu-architecture=sm_90", "-ftz=true", "-default-device"]
    options += [f"-I{folder}" for folder in folders]
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"k.cu", 0, None, None
    )
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if not nvrtc.nvrtcCompileProgram(program, len(options), encoded):
        return ""
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.value.decode()


def test_our_kernels_compile_for_an_h100(gpu, rng, monkeypatch):
    x, y = rng.standard_normal((300, 130)), rng.standard_normal(300)
    for slowdown in (0, 4):
        monkeypatch.setattr("eigenfit._engine.backend._cupy.MAX_FLOAT64_SLOWDOWN", slowdown)
        for dtype in (np.float64, np.float32):
            for columns in (3, 130):
                ef.ols(gpu(x[:, :columns], dtype), gpu(y, dtype), cov_type="hc1")
                ef.pca(gpu(x[:, :columns], dtype), 2, weights=gpu(y * y))
    names = ("joined_gram", "eigenfit_widen", "eigenfit_shift", "eigenfit_squares")
    names += ("eigenfit_positives", "eigenfit_logs")
    for name in names:
        kernels = [kernel for kernel in cuda_on_cpu.compiler.sources.items() if name in kernel[0]]
        assert kernels, name
        for source, options in kernels[:4]:
            assert not nvrtc_log(source, options)
    assert "error" in nvrtc_log("__global__ void broken() { nothing(); }", ())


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
    print("| Work, on 150,000 × 60 unless named | Launches | Waits | Traffic |\n|---|---|---|---|")
    with using("cupy") as library:
        for work, (problem, *_) in (TALL | OTHERS).items():
            print("| {} | {} | {} | {:.1f} |".format(work, *counted(library, *problem())[2]))
