"""Which rows are replicates of one sample: those that are near copies in x."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import Array, backend_of, namespace, to_numpy
from eigenfit._engine.linalg.matrices import beside, largest, ratio, safe_norm
from eigenfit._engine.primitives.blocks import Block, Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source

from .near_copies import Points, near_copies

# Columns are added up with random signs into this many, which keeps distances to about 6%.
SKETCH_COLUMNS = 128
# With this many columns x may be spectra, whose replicates differ by a baseline, and whose empty
# channels would drown the peaks if each were scaled. So it is also looked at in its own units.
SPECTRUM_COLUMNS = 32
# That brings some other rows close too, so it is used only if it finds this many times the copies.
CLEARLY_MORE = 1.2
# Rows are first tried this many at a time, or this many times the root of their number. If they
# come in pairs, that catches about 32 pairs.
TRIAL_ROWS = 2048
TRIAL_ROWS_PER_ROOT = 8
# With this many rows for each column, a row has too little say in a fit to give away its copies.
HARMLESS_ROWS = 1000
# About this many values, in no fewer rows than these, show how coarsely x is recorded.
RESOLUTION_VALUES = 2**16
RESOLUTION_ROWS = 64
# Equal rows count as a step apart in this many columns. So they are copies only if the next row is
# several times as many steps away, as among genotypes but not in a factorial design.
TIED_COLUMNS = 4
# Steps within this factor of each other are of one kind, like those of common and rare indicators.
COARSER = 10


def classes_of(y: np.ndarray) -> np.ndarray | None:
    """Each row's class, if the responses are indicators of which at most one is on."""
    is_on = y != y.min(axis=0)
    if np.any(is_on & (y != y.max(axis=0))) or is_on.sum(axis=1).max() > 1:
        return None
    return np.asarray(is_on @ np.arange(1, y.shape[1] + 1))


def _class_codes(y: np.ndarray) -> np.ndarray | None:
    """The same, if the one response runs through consecutive whole numbers."""
    if y.shape[1] > 1 or np.any(y % 1 != 0):
        return None
    distinct, codes = np.unique(y[:, 0], return_inverse=True)
    return codes if np.ptp(distinct) == len(distinct) - 1 else None


def _set_sizes(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The `most` and the `tags` of `Points`, which tell replicates from classes and clusters."""
    rows = int(source.rows)
    # A set with more rows than there could be such sets is a cluster.
    most = np.full(rows, math.isqrt(rows))
    tags = np.full(rows, np.nan)
    if not source.responses:
        return most, tags
    y = source.host_responses()
    classes = classes_of(y)
    if classes is not None or (classes := _class_codes(y)) is not None:
        # Rows so alike that they make up most of their class are the class.
        return np.minimum(most, np.bincount(classes)[classes] // 2), tags
    # Rows that share a measured y are one sample.
    return most, y[:, 0]


class View(NamedTuple):
    """One way to measure the distance between rows."""

    how: Standardisation
    """Its multipliers carry the random signs."""
    baseline: Array | None
    """Orthonormal rows by which replicates may differ, after `how`'s multipliers."""
    resolution: float


def _sketch(block: Block, how: Standardisation, baseline: Array | None) -> Array:
    """With the weights as a last column."""
    z = standardise(block, how)
    xp = namespace(z)
    n, p = z.shape
    if baseline is not None:
        z = z - z @ baseline.mT @ baseline
    if p > SKETCH_COLUMNS:
        whole = p - p % SKETCH_COLUMNS
        folded = xp.sum(xp.reshape(z[:, :whole], (n, -1, SKETCH_COLUMNS)), axis=1)
        z = beside(folded[:, : p - whole] + z[:, whole:], folded[:, p - whole :])
    return beside(z, row_weights(block))


def _least_steps(x: Array) -> np.ndarray:
    """Between the values of each column: infinite for one that is constant."""
    columns = to_numpy(x).T.copy()
    columns.sort(axis=1)
    steps = np.diff(columns, axis=1)
    return np.asarray(np.where(steps > 0, steps, np.inf).min(axis=1, initial=np.inf))


def _resolution(steps: np.ndarray, columns: int) -> float:
    """The squared distance of one step in each of a few columns, where values come in steps.

    Rows of a design, of indicators or of rounded values coincide without being copies. But a few
    fine columns tell rows apart, however many coarse ones stand beside them.
    """
    known = np.sort(steps[np.isfinite(steps)])
    if not len(known):
        return 0.0
    step = min(np.median(known), COARSER * known[:TIED_COLUMNS][-1])
    return min(columns, TIED_COLUMNS) * float(step) ** 2


def _baselines(mean: Array) -> Array:
    """Scans of one sample differ by an offset, a slope, and a gain along the `mean` spectrum."""
    backend = backend_of(mean)
    p = mean.shape[1]
    lines = backend.from_numpy(np.vander(np.linspace(-1, 1, p), 2), mean.dtype)
    return backend.qr(beside(lines, ratio(mean, largest(abs(mean))).mT))[0].mT


@lru_cache(maxsize=4)
def _signs(columns: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], (1, columns))


def _views(trial: Source) -> list[View]:
    backend = trial.backend
    p = trial.columns
    x = trial.gather(standardise, Standardisation())
    shift = backend.xp.mean(x, axis=0, keepdims=True)
    x = x - shift
    spread = safe_norm(x, -2)
    signs = backend.from_numpy(_signs(p).copy(), x.dtype)
    ways: list[tuple[Array, Array | None]] = [(spread, None)]
    if p >= SPECTRUM_COLUMNS:
        ways.append((largest(spread), _baselines(shift) * signs))
    stride = math.ceil(x.shape[0] / max(RESOLUTION_VALUES // p, RESOLUTION_ROWS))
    steps = _least_steps(x[::stride, :])
    return [
        View(
            Standardisation(shift, None, ratio(signs, unit)),
            baseline,
            _resolution(steps / to_numpy(unit)[0], p),
        )
        for unit, baseline in ways
    ]


def _samples(source: Source, view: View, most: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """For each row, the first row of its sample. Rows with no weight or with gaps stay alone."""
    sketch = to_numpy(source.gather(_sketch, view.how, view.baseline)).astype(float, copy=False)
    used = np.flatnonzero((sketch[:, -1] > 0) & np.isfinite(sketch).all(axis=1))
    firsts = np.arange(len(sketch))
    if len(used):
        codes = near_copies(Points(sketch[used, :-1], view.resolution, most[used], tags[used]))
        firsts[used] = used[np.unique(codes, return_index=True)[1][codes]]
    return firsts


def _copies(firsts: np.ndarray) -> int:
    return int(np.sum(firsts != np.arange(len(firsts))))


@np.errstate(all="ignore")
def find_replicates(source: Source) -> np.ndarray:
    """A code for each row's sample, counting from zero in the order in which they first come."""
    rows = int(source.rows)
    alone = np.arange(rows)
    if rows > HARMLESS_ROWS * source.columns:
        return alone
    most, tags = _set_sizes(source)
    source = source.with_data(y=None).widened()
    size = max(TRIAL_ROWS, TRIAL_ROWS_PER_ROOT * math.isqrt(rows))
    tried = alone
    if size < rows:
        tried = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
    trial = source.in_memory(tried if size < rows else None)
    if trial.weighted:
        has_weight = np.flatnonzero(to_numpy(trial.gather(row_weights)) > 0)
        if len(has_weight) < 2:
            return alone
        tried = tried[has_weight]
        trial = trial.in_memory(has_weight)

    views = _views(trial)
    found = [_samples(trial, view, most[tried], tags[tried]) for view in views]
    best = len(found) - 1 if _copies(found[-1]) > CLEARLY_MORE * _copies(found[0]) else 0
    firsts = found[best]
    view = views[best]
    if not _copies(firsts):
        return alone
    if len(tried) < rows:
        firsts = _samples(source, view, most, tags)
    return np.asarray(np.unique(firsts, return_inverse=True)[1])
