"""Covariance matrices from a quarter to four times Spellman's size, its table, and tall data."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.linalg
from threadpoolctl import ThreadpoolController

from eigenfit import covariance, ols, pca, pca_from_covariance
from eigenfit._engine.backend import HOST, Native

from . import peers as by_hand
from . import problems
from .lanes import Lane, host
from .peers import K, cuml_axes, cuml_slopes
from .problems import SPELLMAN_GENES, Covariance, each_error, factor_data
from .timing import Race, Runner

SAMPLES = 500
QUICK_SAMPLES = 40
ORDERS = tuple(round(multiple * SPELLMAN_GENES) for multiple in (0.25, 0.5, 1, 2, 4))
QUICK_ORDERS = (420, 600)
# Above these orders, a full decomposition of a matrix of full rank takes minutes.
MAX_EIGH_ORDER = ORDERS[2]
MAX_GPU_EIGH_ORDER = ORDERS[3]
# The matrices that a race holds at once, counted in float64, with and without `eigh`.
PEER_COPIES = 6
COPIES = 3
# A tall problem repeats one block of rows, so that the host need never hold the whole.
TALL_VALUES = 5 * 10**7
GPU_TALL_VALUES = 10**9
QUICK_TALL_VALUES = 10**6
# Fitting by hand copies x twice.
TALL_COPIES = 4
# A collinear problem is this many times shorter, since its peer is a QR decomposition.
COLLINEAR_SHORTENING = 5
# The sparse matrix of counts, which a GPU gets several times over.
SPARSE_SHAPE = (20_000, 2000)
QUICK_SPARSE_SHAPE = (1500, 200)
GPU_SPARSE_COPIES = 5
# An entry of a covariance matrix may be off by this many roundings of the largest.
ALLOWED_ROUNDINGS = 100

SPELLMAN_LIKE = "Spellman-like"
SOME_RANK = "{} samples"
FULL_RANK = "full rank"


class Case(NamedTuple):
    name: str
    order: int | None
    bytes: float
    """The memory that it needs."""
    build: Callable[[], Race]


def cases(lane: Lane, max_order: float = math.inf) -> Iterator[Case]:
    yield Case("Spellman's table", None, 0, partial(spellman_table, lane))
    yield Case("tall ols", None, 0, lambda: tall_ols(lane, *tall_problem(lane, 100)))
    yield Case("collinear ols", None, 0, partial(collinear_ols, lane))
    if lane.name in ("numpy", "cupy"):
        yield Case("sparse PCA", None, 0, partial(sparse_pca, lane))
    orders = [order for order in lane.size(ORDERS, QUICK_ORDERS) if order <= max_order]
    for order in orders or [int(max_order)]:
        size = 8 * order**2 * (PEER_COPIES if affords_eigh(lane, order) else COPIES)
        yield Case("forming", order, size, partial(forming, lane, order))
        for kind in (SPELLMAN_LIKE, FULL_RANK):
            yield Case(f"top 10, {kind}", order, size, partial(top_ten, lane, kind, order))
        # A compiled call cannot look at the rank, and so always decomposes in full.
        cheap = () if lane.backend.compiles else (SPELLMAN_LIKE, SOME_RANK)
        for kind in (SPELLMAN_LIKE, SOME_RANK, FULL_RANK) if affords_eigh(lane, order) else cheap:
            yield Case(
                f"all, {_called(lane, kind)}",
                order,
                size,
                partial(every_component, lane, kind, order),
            )


def affords_eigh(lane: Lane, order: int) -> bool:
    return order <= (MAX_GPU_EIGH_ORDER if lane.backend.accelerator else MAX_EIGH_ORDER)


def _called(lane: Lane, kind: str) -> str:
    return kind.format(lane.size(SAMPLES, QUICK_SAMPLES))


def _samples(lane: Lane, order: int) -> np.ndarray:
    return factor_data(lane.size(SAMPLES, QUICK_SAMPLES), order)


def _covariance(lane: Lane, kind: str, order: int) -> Covariance:
    if kind == SPELLMAN_LIKE:
        return Covariance.of(problems.spellman(order)[0].expression)
    return Covariance.of(_samples(lane, order), kind == FULL_RANK)


def slopes(x: Native, y: Native) -> Native:
    return ols(x, y).coef


def _axes(model: Any) -> tuple[Native, Native]:
    return model.explained_variance, model.components


def matrix_peers(lane: Lane, matrix: Native, k: int | None) -> dict[str, Runner]:
    """Each answers with its eigenvalues, largest first, and then its eigenvectors."""
    peers: dict[str, Runner] = {}
    if k and lane.backend is HOST:
        start = lane.rounded(np.random.default_rng(0).standard_normal(len(matrix)))

        def eigsh() -> tuple[Native, Native]:
            values, vectors = scipy.sparse.linalg.eigsh(matrix, k, which="LA", v0=start)
            return values[::-1], vectors

        # Where SciPy has a BLAS of its own, its idle threads spin against those of NumPy's.
        pools = ThreadpoolController()
        own = [p["filepath"] for p in pools.info() if "scipy.libs" in p["filepath"]]
        peers |= {"eigsh": eigsh, "tuned eigsh": pools.select(filepath=own).wrap(limits=1)(eigsh)}
    if affords_eigh(lane, len(matrix)):
        peers["eigh"] = lane.run(by_hand.eigh, matrix)
    return peers


def leading_error(reference: np.ndarray) -> problems.Error:
    return lambda answer: each_error(reference)(host(answer[0])[: len(reference)])


# The races


def forming(lane: Lane, order: int) -> Race:
    data = lane.rounded(_samples(lane, order))
    x = lane.put(data)
    z = problems.centred(data)
    some = slice(None, None, max(1, order // 50))
    reference = z[:, some].T @ z / (len(z) - 1)
    return Race(
        f"forming the covariance matrix of {len(data)} samples",
        lane.run(covariance, x),
        {"centre and multiply": lane.run(by_hand.centre_and_multiply, x)},
        lambda c: np.abs(host(c[some, :]) - reference).max() / reference.max(),
        ALLOWED_ROUNDINGS * lane.contract.eps,
        variables=order,
    )


def top_ten(lane: Lane, kind: str, order: int) -> Race:
    known = _covariance(lane, kind, order)
    matrix = lane.put(known.matrix(lane.dtype))
    return Race(
        f"top 10, {kind}",
        lane.run(lambda c: _axes(pca_from_covariance(c, K)), matrix),
        matrix_peers(lane, matrix, K),
        leading_error(known.top_eigenvalues(K)),
        lane.contract.variance_error,
        variables=order,
    )


def every_component(lane: Lane, kind: str, order: int) -> Race:
    """Where not all the eigenvalues are known, their sum and that of their squares are."""
    known = _covariance(lane, kind, order)
    matrix = lane.put(known.matrix(lane.dtype))
    sums = known.power_sums()
    leading = known.top_eigenvalues(K if kind == FULL_RANK else order)
    leading = leading[leading > lane.contract.variance_range * leading[0]]

    def error(answer: tuple[Native, Native]) -> float:
        values = host(answer[0])
        wholes = each_error(sums)(np.array([values.sum(), values @ values]))
        return float(np.maximum(leading_error(leading)(answer), wholes))

    return Race(
        f"all components, {_called(lane, kind)}",
        lane.run(lambda c: _axes(pca_from_covariance(c)), matrix),
        matrix_peers(lane, matrix, None),
        error,
        lane.contract.variance_error,
        variables=order,
    )


def spellman_table(lane: Lane) -> Race:
    table, name = problems.spellman()
    data = lane.rounded(table.expression)
    x = lane.put(data)
    return Race(
        f"PCA, k = 10, {name}, {len(data)} × {data.shape[1]:,}",
        lane.run(lambda x: _axes(pca(x, K)), x),
        {"svd": lane.run(by_hand.svd, x), "by hand": lane.run(by_hand.wide_pca, x)}
        | cuml_axes(lane, x),
        leading_error(problems.top_variances(data, K)),
        lane.contract.variance_error,
    )


def _repeated(lane: Lane, block: np.ndarray, y: np.ndarray, gpu_values: int) -> list[Native]:
    """Both on the device. A GPU gets that many values of x, or as many as it has room for."""
    backend = lane.backend
    wanted = gpu_values if backend.accelerator and not lane.quick else block.size
    copies = max(min(wanted, backend.memory() // (TALL_COPIES * block.itemsize)) // block.size, 1)
    parts = [lane.put(block), lane.put(y)]
    with backend.scope():
        return [backend.xp.concat([part] * copies) if copies > 1 else part for part in parts]


def tall_problem(lane: Lane, columns: int) -> tuple[Native, Native, np.ndarray]:
    """x and y on the device, and the block that x repeats."""
    block = lane.rounded(factor_data(lane.size(TALL_VALUES, QUICK_TALL_VALUES) // columns, columns))
    x, y = _repeated(lane, block, problems.response(block), GPU_TALL_VALUES)
    return x, y, block


def tall_ols(lane: Lane, x: Native, y: Native, block: np.ndarray) -> Race:
    return Race(
        f"ols, {len(x):,} × {x.shape[1]}",
        lane.run(slopes, x, y),
        {"by hand": lane.run(by_hand.normal_equations, x, y)} | cuml_slopes(lane, x, y),
        problems.norm_error(problems.slopes(block, problems.response(block))),
        lane.contract.coef_error,
        {"x.T @ x": lane.run(by_hand.gram, x)},
    )


def collinear_ols(lane: Lane, columns: int = 100) -> Race:
    rows = lane.size(TALL_VALUES, QUICK_TALL_VALUES) // COLLINEAR_SHORTENING // columns
    block, response, coef = problems.collinear(rows, columns, lane.dtype)
    x, y = _repeated(lane, block, response, GPU_TALL_VALUES // COLLINEAR_SHORTENING)
    peers = {
        "by hand": lane.run(by_hand.normal_equations, x, y),
        "QR": lane.run(by_hand.by_qr, x, y),
    }
    return Race(
        f"collinear ols, {len(x):,} × {columns}",
        lane.run(slopes, x, y),
        peers | cuml_slopes(lane, x, y),
        problems.norm_error(coef),
        lane.contract.coef_error,
    )


def sparse_pca(lane: Lane) -> Race:
    block = lane.rounded(problems.log_counts(*lane.size(SPARSE_SHAPE, QUICK_SPARSE_SHAPE)))
    copies = GPU_SPARSE_COPIES if lane.backend.accelerator and not lane.quick else 1
    n = copies * len(block)
    x = lane.backend.from_scipy(scipy.sparse.vstack([scipy.sparse.csr_matrix(block)] * copies))
    dense = _repeated(lane, block, block[:, 0], copies * block.size)[0]
    peers = {"dense, by hand": lane.run(by_hand.tall_pca, dense)} if len(dense) == n else {}
    if lane.backend is HOST:
        peers["eigsh"] = partial(by_hand.implicitly_centred, x)
    variances = problems.top_variances(block, K) * (n - copies) / (n - 1)
    return Race(
        f"sparse PCA, k = 10, {n:,} × {block.shape[1]:,}",
        lambda: _axes(pca(x, K)),
        peers | cuml_axes(lane, x),
        leading_error(variances),
        lane.contract.variance_error,
    )
