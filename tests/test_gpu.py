"""What can be known about the GPU path without a GPU."""

import ast
import inspect
import types
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import eigenfit as ef

from . import simulated_gpu as gpu
from .examples import factors, lstsq, regression, svd_pca
from .libraries import assert_close, need

SOURCE = Path(ef.__file__).parent
simulated = pytest.mark.backends("simulated")
MAX_WAITS = 10


@simulated
def test_the_simulation_is_strict(xp):
    x = xp([[1, 2], [2, 1]])
    with pytest.raises(TypeError, match="conversion"):
        np.asarray(x)
    with pytest.raises(RuntimeError, match="not the current one"):
        x + x
    with gpu.SimulatedBackend.default().scope():
        assert np.isfinite(gpu.namespace.linalg.cholesky(x).values).all()


@simulated
@pytest.mark.parametrize(
    "analysis", [ef.ols, lambda x, y: ef.pca(x, 2), lambda x, y: ef.covariance(x)]
)
def test_an_easy_fit_waits_a_fixed_few_times_and_downloads_nothing(xp, rng, analysis):
    waits = []
    for rows in (5000, 300_000):
        x, y = map(xp, regression(rng, rows))
        gpu.reset()
        analysis(x, y)
        assert gpu.sizes == {"upload": [], "download": []}
        waits.append(gpu.events["wait"])
    assert waits[0] == waits[1] <= MAX_WAITS


@simulated
def test_hard_fits_download_no_rows(xp, rng):
    x, y = regression(rng, 20_000)
    x[:, 1] = x[:, 0]
    gpu.reset()
    with pytest.warns(ef.RankWarning):
        fit = ef.ols(xp(x), xp(y), clusters=xp(np.arange(len(x)) % 50))
    fit.summary()
    assert max(gpu.sizes["download"]) < 100


@simulated
@pytest.mark.parametrize("shape", [(200_000, 4), (20, 30_000)], ids=["tall", "wide"])
def test_host_data_goes_up_in_blocks(xp, rng, shape, monkeypatch):
    monkeypatch.setattr("eigenfit._sources.streamed.SLAB_VALUES", 1)
    x = factors(rng, *shape)
    gpu.reset()
    model = ef.pca(x, 2, backend="simulated")
    scores = model.transform(x)
    assert xp.holds(model.components, scores)
    assert_close(model.explained_variance, svd_pca(x, 2)[0])
    if shape[1] == 4:
        y = x.sum(axis=1) + rng.standard_normal(len(x))
        assert_close(ef.ols(x, y, backend="simulated").coef, lstsq(x, y)[0], 1e-10)
    assert max(gpu.sizes["upload"]) <= gpu.SimulatedBackend.block_values


@simulated
def test_the_eigensolvers_size_limit(xp, rng, monkeypatch):
    monkeypatch.setattr(gpu.SimulatedBackend, "max_eigh_order", 450)
    x = factors(rng, 520, 500)
    with pytest.raises(ValueError, match="reliable up to 450.*k="):
        ef.pca(xp(x))
    assert_close(ef.pca(xp(x), 3).explained_variance, svd_pca(x, 3)[0])


def uses(roots, paths):
    """Each dotted name under one of `roots` in the source, with the keywords it is called with."""
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        keywords = {
            id(node.func): [keyword.arg for keyword in node.keywords]
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
        }
        for node in ast.walk(tree):
            names, base = [], node
            while isinstance(base, ast.Attribute) and base.attr not in roots:
                names, base = [base.attr, *names], base.value
            called = getattr(getattr(base, "func", None), "id", None)
            root = (
                "xp" if called == "namespace" else getattr(base, "attr", getattr(base, "id", None))
            )
            if names and root in roots:
                yield root, tuple(names), tuple(keywords.get(id(node), ()))


def test_everything_we_call_exists_in_cupy():
    roots = {"xp": need("array_api_compat.cupy"), "cupy": need("cupy"), "cupyx": need("cupyx")}
    found = set(uses(roots, SOURCE.rglob("*.py")))
    assert len(found) > 80
    for root, names, keywords in found:
        member = reduce(getattr, names, roots[root])
        if keywords:
            parameters = inspect.signature(member).parameters
            # array-api-compat passes unknown keywords on to CuPy's function of the same name.
            if root == "xp" and not set(keywords) <= set(parameters):
                parameters = inspect.signature(reduce(getattr, names, roots["cupy"])).parameters
            assert set(keywords) <= set(parameters), (names, keywords)
    assert all(hasattr(roots["cupy"].ndarray, name) for name in ("mT", "device", "__dlpack__"))


def test_cupy_without_a_driver_names_the_cause():
    need("cupy")
    if (report := ef.backends()["cupy"]).usable:
        assert report.devices[0].startswith("cuda:0")
        return
    with pytest.raises(ValueError, match="no CUDA GPU with a working driver.*nvidia-smi"):
        ef.pca(np.eye(3), backend="cupy")


@pytest.mark.parametrize("order", [4, 40])
def test_cupy_batches_stay_within_cusolvers_limits(rng, monkeypatch, order):
    need("cupy")
    module, shapes = need("eigenfit._backend._cupy"), []

    def eigh(matrix):
        shapes.append(matrix.shape)
        return np.linalg.eigh(matrix)

    fake = types.SimpleNamespace(
        concatenate=np.concatenate, linalg=types.SimpleNamespace(eigh=eigh)
    )
    monkeypatch.setattr(module, "cupy", fake)
    monkeypatch.setattr(module, "MAX_BATCHED_EIGH_VALUES", 80)
    x = rng.standard_normal((2, 6, order, order))
    values, vectors = module.CupyBackend(np).eigh(x + x.mT)
    assert_close(vectors * values[..., None, :] @ vectors.mT, x + x.mT, 0, 1e-12)
    assert shapes == ([(5, 4, 4), (5, 4, 4), (2, 4, 4)] if order == 4 else [(40, 40)] * 12)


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
