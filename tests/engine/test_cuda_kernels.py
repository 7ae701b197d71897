"""The CUDA kernels: their answers, their trials on a device, and what NVIDIA's compiler makes."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache
from importlib.resources import files
from itertools import product

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._engine import fused
from eigenfit._engine.backend import HOST, backend_of, kernels, transfer
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.precision import DOUBLE
from eigenfit._engine.primitives import labels, projection, residuals, scores, sums
from eigenfit._engine.primitives.blocks import Block, Projection, Reading, Standardisation
from tests import cuda_on_cpu
from tests.cuda_on_cpu.nvrtc import compiled
from tests.examples import lstsq, regression
from tests.libraries import assert_close, host, need, need_cupy

pytestmark = [pytest.mark.backends("cupy"), pytest.mark.not_on("cupy-large")]

LAYOUTS = {
    "rows": lambda a: a,
    "columns": lambda a: a.T.copy().T,
    "strided": lambda a: a.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
}
# With y and the constant they fill each number of strips, to its edge or just beyond the last.
RAGGED = [(1, 1), (7, 2), (9001, 14), (1100, 15), (333, 40), (257, 62), (100, 63), (50, 90)]
RAGGED += [(2001, 100), (700, 125)]
SOME = [(7, 2), (9001, 14), (333, 40), (301, 125)]


@pytest.fixture(params=["tensor cores", "plain"])
def device(request, xp, monkeypatch):
    """Runs a replacement on host arrays. On the host, each kind takes its threads in one order."""
    is_plain = request.param == "plain"
    if is_plain:
        monkeypatch.setattr("eigenfit._engine.backend._cupy.TENSOR_CAPABILITY", np.inf)
    backend = backend_of(xp([1]))

    def run(primitive, block, *args, layout="rows"):
        with backend.scope():
            block, args = transfer((block, args), backend)
            arrays = [None if a is None else LAYOUTS[layout](a) for a in block[:3]]
            block = Block(*arrays, *block[3:])
            found = []
            for is_backwards in (False, True)[: 1 + (block.x.size < 20_000)]:
                if cuda_on_cpu.is_installed():
                    cuda_on_cpu.runtime.backwards.value = is_backwards
                found.append(transfer(backend.replacement(primitive.__name__)(block, *args), HOST))
            np.testing.assert_equal(found[0], found[-1])
            assert found[0] is not NotImplemented
            return found[0]

    yield run
    if cuda_on_cpu.is_installed():
        cuda_on_cpu.runtime.backwards.value = False


def rows(rng, shape, dtype=np.float64, y_dtype=None):
    """A raw block, in which each row with no weight holds NaN."""
    x = rng.normal(100, 1, shape).astype(dtype)
    y = rng.normal(100, 1, (shape[0], 1)).astype(y_dtype or dtype)
    weights = rng.uniform(0.5, 2, y.shape) * (np.arange(len(y)) % 5 != 3)[:, None]
    x[weights[:, 0] == 0] = np.nan
    return Block(x, y, weights, rng.integers(0, 7, y.shape), reading=Reading(np.dtype(float)))


def joined(block):
    return np.nan_to_num(np.c_[block.x, block.y].astype(float))


def assert_sums(found, block):
    z, weights = joined(block), block.weights
    mean = np.average(z, axis=0, weights=weights[:, 0])
    products = (z - mean).T @ (weights * (z - mean))
    assert_close(sum(found.mean)[0], mean, 1e-14)
    assert_close(np.c_[found.xx, found.xy], products[:-1], 0, 1e-13 * len(z))
    assert found.tally.tolist() == [[len(z), np.count_nonzero(weights), 0]]


@pytest.mark.parametrize("shape", [*RAGGED, (5000, 140), (4500, 520)], ids=str)
def test_sums_of_every_width(device, rng, shape):
    block = rows(rng, shape)
    assert_sums(device(sums.shifted_sums, block, True), block)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("types", [("f8", "f8"), ("f4", "f4"), ("f4", "f8"), ("f8", "f4")], ids=str)
@pytest.mark.parametrize("shape", [(700, 13), (300, 140)], ids=str)
def test_sums_in_every_layout(device, rng, shape, types, layout):
    block = rows(rng, shape, *types)
    assert_sums(device(sums.shifted_sums, block, True, layout=layout), block)


def test_wide_sums_are_of_one_triangle(gpu, rng):
    x = gpu(rng.standard_normal((4500, 520)))
    ef.covariance(x)
    calls = cuda_on_cpu.cost(lambda: ef.covariance(x)).factorisations
    assert calls == [("syrk", 521, 2048), ("syrk", 521, 2048), ("syrk", 521, 404)]


@pytest.mark.parametrize("shape", [(300_000, 2), (60_000, 20), (9000, 100)], ids=str)
def test_repeated_values_round_no_more_than_the_solvers_allow(xp, rng, shape):
    period = rng.uniform(size=(3, shape[1]))
    exact = np.cov(period.astype(np.longdouble).T, ddof=0) * shape[0] / (shape[0] - 1)
    sizes = np.sqrt(np.diag(exact))
    errors = (host(ef.covariance(xp(np.resize(period, shape)))) - exact) / sizes / sizes[:, None]
    assert abs(errors).max() < SAFETY * DOUBLE.gram_noise


def some_projection(rng, columns, images):
    shift, low, multiplier = rng.normal([[[100]], [[0]], [[1]]], 0.1, (3, 1, columns))
    matrix = rng.standard_normal((columns + 1, images)) / columns**0.5
    return Projection(Standardisation(shift, low, multiplier), matrix[1:], matrix[:1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "images"), [*zip(SOME, (1, 16, 3, 9), strict=True)], ids=str)
def test_projections(device, rng, shape, images, layout):
    block, how = rows(rng, shape), some_projection(rng, shape[1], images)
    z = (joined(block)[:, :-1] - how.how.shift - how.how.low) * how.how.multiplier
    found = device(projection.project, block, how, layout=layout)
    assert_close(found, z @ how.matrix + how.offset, 0, 1e-12)


@pytest.mark.parametrize("layout", ["rows", "columns", "reversed"])
@pytest.mark.parametrize("shape", [(7, 2), (401, 14), (35, 125)], ids=str)
def test_residuals_are_exact_to_two_words(device, rng, shape, layout):
    block = rows(rng, shape)
    p = shape[1]
    x, y = (Standardisation(np.full((1, k), 100.1), None, np.full((1, k), 0.5)) for k in (p, 1))
    words = rng.standard_normal((2, p + 1, 1)) * [[[1]], [[1e-17]]]
    model = DoubleWord(*words[:, :p]), DoubleWord(*words[:, p:])
    found = device(residuals.residual_products, block, x, y, *model, 2, layout=layout)

    exactly = np.vectorize(Fraction)
    z = (exactly(joined(block)) - Fraction(100.1)) / 2
    design = np.c_[z[:, :p], np.ones(len(z), int)]
    left = exactly(block.weights) * (z[:, p:] - design @ exactly(words).sum(axis=0))
    ours = np.r_[exactly(found.gradient).sum(axis=0), exactly(found.total).sum(axis=0)]
    assert abs(ours - design.T @ left).max() < 1e-30 * (abs(design.T) @ abs(left)).max() * p


@pytest.mark.parametrize(("clusters", "power"), [(0, 0.0), (0, 0.5), (0, 1.0), (7, 0.0)])
@pytest.mark.parametrize(("shape", "layout"), [*zip(SOME, LAYOUTS, strict=True)], ids=str)
def test_scores(device, rng, shape, layout, clusters, power):
    block = rows(rng, shape)
    scales = (np.full((1, 1), value) for value in (100.0, 3.0, 2 * shape[1] ** 0.5))
    scoring = scores.Scoring(some_projection(rng, shape[1], shape[1] + 3), *scales)
    arguments = (block, scoring, clusters, 0.4, power, 0.3)
    found = device(scores.score_sums, *arguments, layout=layout)
    for ours, right in zip(found, scores.score_sums.__wrapped__(*arguments), strict=True):
        assert_close(ours, right, 0, 1e-12 * abs(right).max())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_sums_by_label(device, rng, dtype, layout):
    block = rows(rng, (3001, 5), dtype)
    # One label is long, one is absent, and some rows have none.
    codes = np.minimum(rng.geometric(0.3, 3001) - 2, 7)
    codes[codes == 3] = 0
    block = block._replace(codes=codes[:, None])
    segments = labels.Segments.by_label(codes, 9)
    shifts = rng.normal(100, 1, (9, 6))
    weights = (codes == np.arange(9)[:, None]) * block.weights.T
    z = joined(block) - shifts[codes]
    products = np.einsum("gn,ni,nj->gij", weights, np.c_[z, np.ones(len(z))], z)
    found = device(labels.segment_sums, block, segments, layout=layout)
    assert_close(found, weights @ joined(block), 1e-14)
    found = device(labels.segment_products, block, segments, shifts, layout=layout)
    assert_close(found, products, 0, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_taking_out_levels(device, rng, layout):
    block = rows(rng, (1001, 5), np.float32, np.float64)
    block = block._replace(codes=rng.integers(0, 9, (1001, 2), np.int32), reading=None)
    table = rng.normal(50, 1, (9, 6))
    rest, squares = device(labels.less_levels, block, table, False, layout=layout)
    taken = table[block.codes].sum(axis=1, dtype=np.longdouble)
    assert_close(rest, ((joined(block) - taken) * (block.weights > 0)).astype(float), 1e-15, 1e-16)
    assert_close(squares[0], (block.weights * taken**2).sum(axis=0).astype(float))


@pytest.fixture
def untried(monkeypatch):
    """The device's kernels as they are before any call."""
    need_cupy()
    afresh = cache(kernels.trust_in.__wrapped__)
    monkeypatch.setattr("eigenfit._engine.backend._cupy.trust_in", afresh)


SPOILT = {
    "gram": ("share * sum", "sum"),
    "project": ("= image", "= image + 1"),
    "scores": ("share * own[q]", "own[q]"),
    "residuals": ("sum.low * unit", "0"),
    "segments": ("place < stop;", "place + 1 < stop;"),
    "segment_products": ("left * right", "left * left"),
    "less_levels": ("j < codes.columns", "j < 1"),
    "tiles": ("const int WARP", "no such type WARP"),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_bad_kernel_is_found_said_once_and_not_used(xp, rng, untried, name, monkeypatch):
    source = fused.launch._source

    def spoilt(settings, *names):
        text = source(settings, *names)
        is_own = any(file.partition(".")[0] == name for file in names)
        assert not is_own or SPOILT[name][0] in text
        return text.replace(*SPOILT[name]) if is_own else text

    monkeypatch.setattr(fused.launch, "_source", spoilt)
    x, y = regression(rng, 3000, 3)
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    groups = np.arange(3000) % 5
    options = [{"clusters": groups}, {"by": groups}, {"absorb": groups}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fits = [ef.ols(xp(x), xp(y), **own) for own in options]
        predicted = fits[0].predict(xp(x))
    assert ["standard path" in str(warning.message) for warning in caught] == [True]
    assert ("could not run" if name == "tiles" else "wrong answer") in str(caught[0].message)
    assert backend_of(predicted).kernels == "standard"
    assert_close(fits[0].coef, lstsq(x, y)[0], 1e-8)
    for fit, own in zip(fits, options, strict=True):
        assert_close(fit.stderr, ef.ols(x, y, **own).stderr, 1e-9)
    assert_close(predicted, host(fits[0]).predict(x), 0, 1e-9)


@pytest.mark.parametrize("choice", ["auto", "standard"])
def test_backends_reports_what_runs(xp, untried, choice, monkeypatch):
    monkeypatch.setenv("EIGENFIT_KERNELS", choice)
    assert ef.backends()["cupy"].kernels.startswith("cuda" if choice == "auto" else choice)


def variants(capability):
    """Every kernel's source: those on tiles for each width, and all for each pair of types."""
    read = fused.launch._source
    widen = need("eigenfit._engine.backend._cuda").WIDEN
    pairs = [("double", "double"), ("float", "float"), ("float", "double")]
    for name, (x, y) in product(list(SPOILT)[:-1], pairs):
        types = f"typedef {x} X; typedef {y} Y; typedef int Pick; typedef {x} Factor;\n"
        if name not in ("gram", "project", "scores", "residuals"):
            yield (
                name,
                False,
                widen + read(f"{types}#define SHARE 64\n", "matrix.cuh", f"{name}.cu"),
            )
            continue
        in_floats = ["float"] * (y == "float" and name in ("gram", "project"))
        for strips, sums_type in product(range(1, 9), ["double", *in_floats]):
            tensor = capability >= 80 and sums_type == "double"
            sizes = fused.launch._defines(STRIPS=strips, GROUPS=8 // strips, TENSOR_CORES=tensor)
            settings = f"{types}typedef {sums_type} T;\n{sizes}"
            source = widen + read(settings, "matrix.cuh", "tiles.cuh", f"{name}.cu")
            yield name, tensor and name != "residuals", source


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_every_kernel_compiles_without_spilling(xp, capability):
    options = need("eigenfit._engine.backend._cuda").OPTIONS
    instruction = f"mma.sync.aligned.{'m16n8k4' if capability == 90 else 'm8n8k4'}.row.col.f64"
    all_variants = list(variants(capability))
    assert {name for name, *_ in all_variants} == {
        path.name.removesuffix(".cu")
        for path in (files(fused) / "cuda").iterdir()
        if path.name.endswith(".cu")
    }
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda v: compiled(v[2], options, capability), all_variants)
    for (name, has_tensor_cores, source), result in zip(all_variants, results, strict=True):
        assert result.ptx, result.log
        assert result.local_bytes == 0, (name, source.partition("/*")[0], result.log)
        assert (instruction in result.ptx) == has_tensor_cores, name
    assert "error" in compiled("__global__ void broken() { nothing(); }", (), capability).log


@pytest.mark.slow
def test_the_kernels_that_cupy_writes_for_us_compile(gpu, rng):
    x, y = rng.standard_normal((300, 130)), rng.standard_normal(300)
    ef.ols(gpu(x, np.float32), gpu(y), weights=gpu(y * y), cov_type="hc1")
    for name in ("widen", "shift", "squares", "positives", "logs"):
        found = [k for k in cuda_on_cpu.compiler.sources.items() if f"eigenfit_{name}" in k[0]]
        assert found, name
        for capability in (75, 80, 90):
            source, options = found[0]
            assert compiled(source, (*options, "-default-device"), capability).ptx
