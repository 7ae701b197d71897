"""Which rows count as samples. Replicates share their noise, which would pass for factors."""

from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import HOST, move
from eigenfit._engine.sources import Source
from eigenfit._models.replicates import SKETCH_COLUMNS, find_replicates

from .reweighted import Reweighted

# With more samples than this to a column, replicates only raise the edge of the noise. With fewer,
# the regressions fit the noise that they share, and a single pair can make a component.
TALL = 3
# This many rows of tall data show how large its sets of replicates are.
FINGERPRINT_ROWS = 96
# Sets of like rows may be classes if their number is at most this many times their size.
FEW_SETS = 4


class Samples(NamedTuple):
    firsts: np.ndarray | None = None
    """The first row of each sample, if there are replicates to leave out."""
    may_be_classes: bool = False
    """Whether those sets are classes after all, should they have no factors among them."""
    rows_each: float = 1.0
    """How many rows count as one, if the replicates stay in."""


def find_samples(data: Reweighted) -> Samples:
    spectrum = data.standardised
    axis = spectrum.arbitrary_axis()
    scores = data.scores(spectrum, spectrum.gram @ axis if data.wide else axis)[:, 0]
    # Rounded, the scores of exact copies are equal.
    fingerprints = scores.astype(np.float32)
    if data.n > max(FINGERPRINT_ROWS, TALL * data.p):
        rows_each = _rows_each(data.source, fingerprints)
        if data.n > TALL * data.p * rows_each:
            return Samples(rows_each=rows_each)
    codes = _codes(_searchable(data), fingerprints)
    firsts = np.unique(codes, return_index=True)[1]
    sets = len(firsts)
    size = data.n / sets
    if size == 1 or sets <= size:
        # There are no sets, or so few and so large that they are classes.
        return Samples()
    # The members of a class differ, if only a little.
    vary = len(np.unique(fingerprints)) >= 2 * sets
    return Samples(firsts, may_be_classes=vary and sets <= FEW_SETS * size)


def _codes(source: Source, fingerprints: np.ndarray) -> np.ndarray:
    """With the `fingerprints` as a response, exact copies are one sample even in a large set."""
    return find_replicates(source.with_data(y=fingerprints[:, None].astype(np.float64)))


def _rows_each(source: Source, fingerprints: np.ndarray) -> float:
    """The size of a set of replicates, where large sets count most, as they do for the edge.

    Searching every row would take many times as long as a PCA. Unlike random rows, those that go
    furthest in one direction bring their replicates with them.
    """
    tried = np.sort(np.argpartition(fingerprints, -FINGERPRINT_ROWS)[-FINGERPRINT_ROWS:])
    rows = move(source.loaded_x(tried), HOST, np.float64)
    sizes = np.bincount(_codes(Source.of(rows), fingerprints[tried]))
    return float(np.sum(sizes**3) / np.sum(sizes**2))


def _searchable(data: Reweighted) -> Source:
    """The search holds its rows dense in memory, so other wide data gives it their coordinates."""
    if not data.wide or type(data.source) is Source:
        return data.source
    spectrum = data.standardised
    mixes = np.random.default_rng(0).standard_normal((data.n, SKETCH_COLUMNS))
    lengths = np.sqrt(np.maximum(spectrum.values, 0))
    return Source.of(spectrum.vectors @ (lengths[:, None] * mixes))
