"""Each variant of the compiled kernels against the standard defaults, primitive by primitive."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl

import eigenfit as ef
from eigenfit._engine import native
from eigenfit._engine.backend import HOST, leaves
from eigenfit._engine.backend.threads import using_cores
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.native import launch
from eigenfit._engine.primitives import labels, projection, residuals, scores, sparse, sums
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Reading,
    RowScaling,
    Standardisation,
)
from tests import exact
from tests.examples import factors, regression
from tests.libraries import assert_close, need, unavailable

# Either side of every vector, patch, tile and panel.
SHAPES = [
    (0, 3),
    (1, 1),
    (2, 9),
    (7, 2),
    (17, 7),
    (33, 8),
    (129, 25),
    (300, 49),
    (4500, 5),
    (70, 531),
]
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "gaps": lambda a: np.repeat(np.repeat(a, 2, axis=-1), 3, axis=-2)[..., ::3, ::2],
    "backwards": lambda a: a[..., ::-1, :].copy()[..., ::-1, :],
    "window": lambda a: np.concatenate([a, np.full_like(a, np.nan)], -1)[..., : a.shape[-1]],
}
# Both sides round sums of values near one, in different orders.
ROUNDING = 2e-14


@contextmanager
def kernels(name):
    before = HOST.kernels
    native.use_kernels(name)
    try:
        with HOST.scope():
            yield
    finally:
        native.use_kernels(before)


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def variant(request):
    if not launch.variants():
        unavailable("the kernels are not built")
    if request.param not in launch.variants():
        pytest.skip(f"this processor lacks {request.param}")
    with kernels(request.param):
        yield request.param


@pytest.fixture(params=itertools.product(LAYOUTS, ["float64", "float32"]), ids="-".join)
def stored(request):
    layout, dtype = request.param
    return lambda array: LAYOUTS[layout](array.astype(dtype))


def raw(x, y=None, weights=None, codes=None, row_scaling=None, **reading):
    return Block(x, y, weights, codes, row_scaling, reading=Reading(np.float64, **reading))


def check(primitive, *args, error=ROUNDING):
    """The kernel takes the case, and agrees with the default relative to each result's size."""
    result = HOST.replacement(primitive.__name__)(*args)
    assert result is not NotImplemented
    with kernels("standard"):
        expected = primitive(*args)
    if isinstance(result, sums.Sums):
        result, expected = (s._replace(mean=sum(s.mean)) for s in (result, expected))
    for ours, theirs in zip(leaves(result), leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_close(ours, theirs, 0, error * max(np.abs(theirs).max(initial=0), 10))


def weights_for(rng, *shape):
    return rng.uniform(0.1, 3, (*shape, 1)) * (rng.random((*shape, 1)) > 0.2)


@pytest.mark.parametrize("gram", [True, False])
def test_shifted_sums(variant, stored, rng, gram):
    for (n, p), m in itertools.product(SHAPES, [0, 1, 3, 20]):
        x, weights = stored(rng.normal(3, 1, (n, p))), stored(weights_for(rng, n))
        y = stored(rng.normal(-2, 1, (n, m))) if m else None
        check(sums.shifted_sums, raw(x, y), gram)
        check(sums.shifted_sums, raw(x, y, join_y=True), gram)
        x[weights[:, 0] == 0] = np.inf
        check(sums.shifted_sums, raw(x, y, weights), gram)


@pytest.mark.parametrize("slab_values", [2**10, 2**20])
def test_sums_of_projected_rows(variant, stored, rng, monkeypatch, slab_values):
    monkeypatch.setattr(native.sums, "PROJECTED_VALUES", slab_values)

    def onto(p, k, *batch):
        how = Standardisation(*rng.random((3, *batch, 1, p)))
        return (Projection(how, rng.normal(0, p**-0.5, (*batch, p, k))),)

    for (n, p), k in itertools.product(SHAPES[1:], [1, 9, 70]):
        x, y = (stored(rng.normal(3, 1, (n, width))) for width in (p, 2))
        weights = stored(weights_for(rng, n))
        check(sums.shifted_sums, raw(x, y, steps=onto(p, k)), True)
        check(sums.shifted_sums, raw(x, y, steps=onto(p + 2, k), join_y=True), False)
        x[weights[:, 0] == 0, -1] = np.nan
        check(sums.shifted_sums, raw(x, y, weights, steps=onto(p, k)), True)
        check(sums.shifted_sums, raw(x, y, steps=onto(p, k), drop_missing=True), True)
    check(sums.shifted_sums, raw(stored(rng.normal(3, 1, (4, 300, 5))), steps=onto(5, 3, 4)), True)


def test_dropped_rows(variant, stored, rng):
    for (n, p), weighted in itertools.product(SHAPES[:-1], [False, True]):
        arrays = [rng.normal(3, 1, (n, p)), rng.normal(0, 1, (n, 2)), weights_for(rng, n)]
        for array in arrays:
            array[rng.random(array.shape) < 0.1 / array.shape[1]] = np.nan
        block = raw(*map(stored, arrays[: 2 + weighted]), drop_missing=True)
        check(sums.shifted_sums, block, True)


@pytest.mark.parametrize("batch", [(3,), (2, 3), (700,)])
def test_batches(variant, stored, rng, batch):
    x, y = (stored(rng.normal(3, 1, (*batch, 37, p))) for p in (3, 1))
    weights = np.broadcast_to(weights_for(rng, 37), y.shape)
    check(sums.shifted_sums, raw(x, y, weights), True)

    def terms(rows, columns):
        """Laid out as the fit of a large batch leaves them."""
        return np.asfortranarray(rng.uniform(1, 2, (*batch, rows, columns)))

    onto = Projection(Standardisation(terms(1, 3), terms(1, 3)), terms(3, 6), terms(1, 6))
    check(projection.project, raw(x), onto)
    check(projection.project, raw(x[(0,) * len(batch)]), onto)
    check(projection.gram_times, raw(x), onto.how, terms(2, 3))
    scoring = scores.Scoring(onto.folded(), terms(1, 1), terms(1, 1), terms(1, 1))
    check(scores.score_sums, raw(x, y), scoring, 0, 50.0, 0.0, 0.0)


def standardisations(rng, n, p):
    """Blocks and how to read them: by column, and as the transpose of wide data, by row."""
    by_row = RowScaling(Standardisation(*rng.random((3, n, 1))))
    yield None, Standardisation()
    yield None, Standardisation(*rng.random((3, 1, p)))
    yield by_row, Standardisation()


def test_products(variant, stored, rng):
    for (n, p), k in itertools.product([*SHAPES, (40, 1100)], [1, 5, 16, 27]):
        x, vectors = stored(rng.normal(1, 1, (n, p))), rng.standard_normal((k, p))
        for by_row, how in standardisations(rng, n, p):
            onto = Projection(how, vectors.T, rng.random((1, k)))
            check(projection.project, raw(x, row_scaling=by_row), onto)
            block = raw(x, weights=None if by_row else weights_for(rng, n), row_scaling=by_row)
            check(projection.gram_times, block, how, vectors)
            if k == 1:
                check(sums.gram_matrix, block, how)


@pytest.mark.parametrize("p", [129, 145, 250, 531])
def test_products_in_float32(variant, rng, p):
    x = rng.normal(3, 1, (300, p)).astype(np.float32)
    for block in (Block(x), Block(np.asfortranarray(x), x[:, :1], abs(x[:, 1:2]))):
        check(sums.shifted_sums, block, True, error=2e-6)
    onto = Projection(Standardisation(x[:1]), x[:11].T)
    check(projection.project, Block(x), onto, error=2e-6)


def test_symmetric_times(variant, stored, rng):
    for order, k in itertools.product([1, 7, 32, 33, 130, 400, 610], [1, 8, 13]):
        half = rng.standard_normal((order, order))
        matrix, vectors = stored(half + half.T), rng.standard_normal((k, order))
        # The sums are in the matrix's own type.
        allowed = 40 * np.finfo(matrix.dtype).eps * order**0.5
        expected = vectors @ np.ascontiguousarray(matrix, float)
        assert_close(native.projection.symmetric_times(matrix, vectors), expected, 0, allowed)


def test_standardise(variant, stored, rng, monkeypatch):
    monkeypatch.setattr(native.projection, "MIN_STANDARDISED", 0)
    for n, p in SHAPES:
        shift, low, multiplier = rng.standard_normal((3, 1, p))
        block = raw(stored(rng.standard_normal((n, p))))
        for how in (Standardisation(), Standardisation(shift, low * 1e-9, multiplier)):
            check(projection.standardise, block, how)


def test_row_squares_and_labels(variant, stored, rng):
    for n, p in SHAPES[1:]:
        values = rng.standard_normal((2, n, p))
        check(projection.row_squares, LAYOUTS["window"](values))
        check(labels.sums_by_label, stored(values), rng.integers(6, size=(2, n, 1)), 7)
    with pytest.raises(ValueError, match="outside its array"):
        labels.sums_by_label(values, np.full((2, n, 1), 7), 7)


@pytest.mark.parametrize("clusters", [0, 9])
def test_score_sums(variant, stored, rng, clusters):
    for (n, p), weighted in itertools.product(SHAPES[1:-1], [False, True]):
        x, y, weights = rng.normal(3, 1, (n, p)), rng.normal(3, 1, (n, 1)), weights_for(rng, n)
        x[weighted * (weights[:, 0] == 0)] = np.nan
        codes = rng.integers(9, size=(n, 1))
        block = raw(stored(x), stored(y), weights if weighted else None, codes)
        how = Standardisation(np.full((1, p), 3.0))
        images = Projection(how, rng.standard_normal((p, p + 3)), rng.random((1, p + 3)))
        scoring = scores.Scoring(images, *np.reshape([3.0, 2.0, n**0.5], (3, 1, 1)))
        check(scores.score_sums, block, scoring, clusters, p * p / n, 0.0, 0.0)


def fractions(*words):
    return sum(np.vectorize(Fraction, otypes=[object])(word.astype(float)) for word in words)


def test_residuals_have_twice_the_digits(variant, stored, rng):
    for n, p, m in [(0, 2, 1), (1, 1, 1), (33, 9, 2), (70, 3, 11)]:
        x, coef, weights = stored(rng.normal(9, 1, (n, p))), rng.random((p, m)), weights_for(rng, n)
        y, shifts = stored(x @ coef), (rng.normal(9, 1, (1, p)), rng.normal(9, 1, (1, m)))
        hows = [Standardisation(s, None, np.full_like(s, 2.0)) for s in shifts]
        model = [DoubleWord(a, a * 1e-17) for a in (coef, shifts[0] @ coef * 2 - shifts[1] * 2)]
        found = residuals.residual_products(raw(x, y, weights), *hows, *model, 3)
        z, target = ((fractions(a) - fractions(s)) * 2 for a, s in zip((x, y), shifts, strict=True))
        left = target - z @ fractions(*model[0]) - fractions(*model[1])
        weighted = left * fractions(weights)
        for words, truth in ((found.gradient, z.T @ weighted), (found.total, weighted.sum(0))):
            assert np.abs(fractions(*words) - truth).max() < 1e-29 * (n + 1)
        assert_close(found.squares[0], (weighted * left).sum(0).astype(float), 1e-12)


def test_sparse_products(variant, rng):
    for (n, p), k, dtype in itertools.product(SHAPES[1:], [2, 8, 16, 27], "fd"):
        matrix = scipy.sparse.csr_array(rng.poisson(0.3, (n, p)).astype(dtype) / 3)
        start, right = rng.standard_normal((n, k)), rng.standard_normal((p, k))
        check(sparse.sparse_products, start, matrix, right, weights_for(rng, n), True)
        check(sparse.sparse_products, start, matrix, right, None, False)
        check(sparse.sparse_products, start, matrix, None, None, True)
    matrix.indices[-1] = p
    with pytest.raises(ValueError, match="outside its array"):
        sparse.sparse_products(start, matrix, right, None, True)


@pytest.mark.parametrize("kind", ["outlier", "periodic", "one heavy row", "sample dropped"])
def test_a_misleading_sample_costs_no_digits(variant, rng, kind):
    """Rows 16, 48, ... of 4096 are the ones sampled for the shift."""
    x, weights = np.c_[rng.standard_normal(4096), np.full(4096, 0.1)], np.ones(4096)
    if kind == "outlier":
        x[16, 0] = 1e12
    elif kind == "periodic":
        x[16::32, 0], weights[16::32] = 1e9, 1e-30
    elif kind == "one heavy row":
        x[:, 0], weights[5] = x[:, 0] + 1e8 * (np.arange(4096) != 5), 1e30
    else:
        x[:, 0], weights[16::32] = x[:, 0] + 1e12, 0
    variances = ef.covariance(x, weights=weights).diagonal()
    assert_close(variances[0], exact.variances(x[:, :1], weights=weights)[0], 1e-14)
    assert variances[1] == 0


def test_repeated_values_do_not_bias_long_sums(variant):
    x = np.tile([[0.1, 0.7], [0.3, 0.7], [0.3, 1 / 3]], (700_000, 1))
    expected = np.cov(x[:3].T, ddof=0) * len(x) / (len(x) - 1)
    assert_close(ef.covariance(x), expected, 4e-15)


def test_any_number_of_threads_gives_the_same_bits(variant, rng):
    x, y = regression(rng, 60_000, 30)
    wide, labels = factors(rng, 300, 9000), rng.integers(50, size=len(x))
    counts = scipy.sparse.csr_array(rng.poisson(0.3, (6000, 400)))

    def answers():
        fit = ef.ols(x, y, weights=abs(y), clusters=labels)
        yield from (fit.coef, fit.stderr, fit.predict(x), ef.ols(x, y, cov_type="hc1").stderr)
        yield ef.ols(x, x @ np.arange(30)).coef
        yield ef.ols(x[:, :1] + 1e-5 * x, y).stderr
        yield ef.covariance(wide.T.astype(np.float32))
        yield ef.pca_from_covariance(wide[:, :1500].T @ wide[:, :1500], 3).components
        for data, solver in ((wide, "eigh"), (wide, "krylov"), (counts, "krylov")):
            yield ef.pca(data, 3, solver=solver).components

    with threadpoolctl.threadpool_limits(1):
        expected = list(answers())
        for threads in (2, 7):
            with using_cores(threads):
                assert all(map(np.array_equal, answers(), expected))


def test_threads_follow_the_limit_for_blas(variant, rng, monkeypatch):
    x, run, seen = rng.random((100_000, 30)), launch.run, []
    monkeypatch.setattr(launch, "run", lambda *args: (seen.append(args[2]), run(*args)))
    for limit in (1, 2):
        with threadpoolctl.threadpool_limits(limit):
            ef.pca(x, 2).transform(x)
        assert max(seen) == limit


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_kernel(variant, threads):
    """The job would take hours, and the thread that interrupts it needs the interpreter lock."""
    endless = np.broadcast_to(np.ones(200), (10**10, 200))
    job = launch.Job((), {"x": endless})
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with using_cores(threads), pytest.raises(KeyboardInterrupt):
            timer.start()
            job.total("column_sums", launch.column_panels(200), 2, (2, 200), size=(1e12, 0))
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("case", ["plain", "weights", "drop", "columns", "float32", "hc1"])
def test_a_tall_fit_copies_nothing(variant, rng, case):
    x, y = regression(rng, 400_000, 20)
    options = {
        "weights": {"weights": abs(y)},
        "drop": {"missing": "drop"},
        "hc1": {"cov_type": "hc1"},
    }
    x = np.asfortranarray(x) if case == "columns" else x
    x, y = (a.astype(np.float32) if case == "float32" else a for a in (x, y))
    ef.ols(x, y)
    tracemalloc.start()
    ef.ols(x, y, **options.get(case, {}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * x.nbytes


def test_other_arrays_are_read_a_block_at_a_time(variant, rng):
    x = rng.integers(0, 100, (50_000, 6))
    y, unaligned = x @ rng.random(6) + rng.random(len(x)), np.zeros(8 * x.size + 1, np.uint8)
    unaligned = unaligned[1:].view(float).reshape(x.shape)
    unaligned[...] = x
    for same in (x, x.astype(">f8"), x.astype(np.float16), x.astype(np.longdouble), unaligned):
        assert_close(ef.ols(same, y).coef, ef.ols(x.astype(float), y).coef, 1e-10)


@pytest.mark.parametrize("library", ["torch", "dask.array"])
def test_tensors_and_chunks_use_the_kernels(variant, rng, monkeypatch, library):
    (x, y), run, seen = regression(rng, 5000), launch.run, set()
    expected = ef.ols(x, y).coef
    monkeypatch.setattr(launch, "run", lambda *args: (seen.add(args[0]), run(*args)))
    assert_close(ef.ols(need(library).asarray(x), y).coef, expected, 1e-11)
    assert seen == {variant}


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_libraries_on_a_cpu_report_the_kernels(variant, library):
    need(library)
    info = ef.backends()[library]
    assert (info.kernels == variant) == all(name.startswith("cpu") for name in info.devices)


def test_the_environment_selects_the_kernels():
    def selected(name):
        script = "import eigenfit as ef; print(ef._engine.backend.HOST.kernels)"
        env = os.environ | {"EIGENFIT_KERNELS": name}
        return subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )

    choices = [*launch.variants(), "standard"]
    assert [selected(name).stdout.strip() for name in ["", *choices]] == [choices[0], *choices]
    assert f"Choose from auto, {', '.join(choices)}" in selected("fastest").stderr
    with kernels("standard"):
        assert ef.backends()["numpy"].kernels == "standard"


@pytest.mark.parametrize("weighted", [False, True])
def test_levels_and_groups(variant, stored, rng, weighted):
    for n, p in SHAPES[1:]:
        x, y = stored(rng.standard_normal((n, p))), rng.standard_normal((n, 2))
        weights = rng.uniform(0.5, 2, (n, 1)) * (rng.random((n, 1)) > 0.2) if weighted else None
        block = Block(x, y, weights, rng.integers(6, size=(n, 2)), reading=Reading(np.float64))
        check(labels.level_sums, block, 7)
        check(
            labels.less_levels, block._replace(reading=None), rng.standard_normal((7, p + 2)), False
        )
        if p > 25:
            continue
        y[::5, 1] = np.nan
        block = block._replace(codes=block.codes[:, :1], reading=Reading(np.float64, True))
        ours, theirs = (f(block, 7) for f in (labels.group_sums, labels.group_sums.__wrapped__))
        for part in (ours, theirs):
            part.mean.high[...] += part.mean.low
            part.mean.low[...] = 0
        for a, b in zip(leaves(ours), leaves(theirs), strict=True):
            assert_close(a, b, 0, ROUNDING * n)
    for primitive, last in [
        (labels.level_sums, [2]),
        (labels.less_levels, [np.ones((2, 3)), False]),
        (labels.group_sums, [2]),
    ]:
        with pytest.raises(ValueError, match="outside its array"):
            primitive(Block(np.ones((3, 2)), np.ones((3, 1)), None, np.full((3, 1), 2)), *last)
