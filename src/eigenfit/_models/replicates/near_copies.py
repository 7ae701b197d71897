"""Which points are near copies: sets that stand apart from the rest, further than chance allows.

If points are scattered in d dimensions, the chance that a point's j nearest neighbours all lie
within t times the distance of the next is t to the power j d. So a close pair means nothing among
many points on a line, and much among a few spectra.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Copies lie within this share of the squared distance to the next point: half the distance.
APART = 0.25
# At most this share of the sets that are found should be due to chance (Benjamini and Hochberg).
FALSE_SETS = 1e-3
# The dimension is read from how far one must go to meet this many times as many points.
REACH = 4
# Distances are taken within leaves of up to this many points, so the time is linear in the points.
LEAF = 256
# Two sets of this many points fit in the smallest leaf.
MOST_COPIES = LEAF // 4
# This many stand for a larger number that share a tag.
FROM_A_CROWD = 16
# A cut between leaves parts a set now and then, but hardly in each of this many random trees.
TREES = 6
# Squared distances from a matrix product are in doubt below this share of the points' spread.
ROUNDING = 1e-12


class Points(NamedTuple):
    coordinates: np.ndarray
    resolution: float
    """Points are not known to be closer than this squared distance."""
    most: np.ndarray
    """The most points that each one's set may have..."""
    tags: np.ndarray
    """...unless all of them have the same tag. NaN is like no other."""


def _trees(coordinates: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The leaves of each: the points, halved along random directions until few enough are left."""
    whole = [np.arange(len(coordinates))]
    if len(coordinates) <= LEAF:
        yield whole
        return
    rng = np.random.default_rng(0)
    for _ in range(TREES):
        leaves = whole
        while len(leaves[0]) > LEAF:
            along = coordinates @ rng.standard_normal(coordinates.shape[1])
            ordered = (leaf[np.argsort(along[leaf], kind="stable")] for leaf in leaves)
            leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
        yield leaves


def _distances(points: Points, leaf: np.ndarray) -> tuple[np.ndarray, float]:
    """The squared distances within a leaf, and the least that any can be known to be."""
    centred = points.coordinates[leaf]
    centred -= centred.mean(axis=0)
    squares = np.vecdot(centred, centred)
    ones = np.ones(len(leaf))
    # One product gives ‖a‖² + ‖b‖² - 2 a·b, with no further sweep over the square matrix.
    left = np.column_stack([centred, squares, ones])
    right = np.column_stack([-2 * centred, ones, squares])
    return left @ right.T, points.resolution + ROUNDING * squares.mean()


def _links(points: Points, leaf: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Each pair in a leaf of which the second lies within the first's radius."""
    distances, floor = _distances(points, leaf)
    is_within = distances <= np.where(radii[leaf] >= floor, radii[leaf], np.nan)[:, None]
    return np.asarray(leaf[np.stack(np.divmod(np.flatnonzero(is_within), len(leaf)), axis=1)])


class _Neighbours(NamedTuple):
    """What a tree shows of each point. Cuts only lengthen these, so trees merge by the minimum."""

    nearest: np.ndarray
    """The squared distances to its nearest points in order, starting with itself."""
    unlike: np.ndarray
    """That to the nearest with another tag, as a column."""

    @classmethod
    def of(cls, points: Points, leaves: list[np.ndarray]) -> "_Neighbours":
        n = len(points.coordinates)
        width = min(len(points.coordinates), 2 * MOST_COPIES)
        nearest = np.empty((n, width))
        unlike = np.empty((n, 1))
        for leaf in leaves:
            distances, floor = _distances(points, leaf)
            ordered = np.sort(distances, axis=1)
            nearest[leaf] = np.maximum(ordered[:, :width], floor)
            np.putmask(distances, points.tags[leaf] == points.tags[leaf, None], np.inf)
            unlike[leaf, 0] = np.maximum(distances.min(axis=1), floor)
        return cls(nearest, unlike)

    def sets_apart(self, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point and size for which that many of its nearest stand apart, in that order."""
        largest = min(MOST_COPIES, len(most) // REACH)
        inner = self.nearest[:, 1:largest]
        outer = self.nearest[:, 2 : max(largest, 1) + 1]
        point, column = np.divmod(np.flatnonzero(inner < APART * outer), max(largest - 1, 1))
        size = column + 2
        is_allowed = (size <= most[point]) | (inner[point, column] < self.unlike[point, 0])
        return point[is_allowed], size[is_allowed]

    def spacing(self, point: np.ndarray, size: np.ndarray) -> float:
        """The usual squared distance from a point to the nearest outside its set.

        A small cluster stands apart too, but its points are no closer than that.
        """
        own = np.ones(len(self.nearest), np.intp)
        np.maximum.at(own, point, size)
        return float(np.median(self.nearest[np.arange(len(own)), np.minimum(own, len(own) - 1)]))

    def dimension(self, size: np.ndarray) -> np.ndarray:
        """That in which the points are scattered, just beyond sets of each size."""
        sizes, place = np.unique(size, return_inverse=True)
        further = np.minimum(REACH * sizes, self.nearest.shape[1] - 1)
        growth = np.median(np.log(self.nearest[:, further] / self.nearest[:, sizes]), axis=0)
        return np.asarray(2 * np.log(further / sizes) / growth)[place]


def _radii(points: Points, neighbours: _Neighbours) -> np.ndarray:
    """The squared distance within which each point's copies lie, or NaN if it has none."""
    n, columns = points.coordinates.shape
    radii = np.full(n, np.nan)
    point, size = neighbours.sets_apart(points.most)
    if not len(point):
        return radii
    is_tight = neighbours.nearest[point, size - 1] < APART * neighbours.spacing(point, size)
    point = point[is_tight]
    size = size[is_tight]
    if not len(point):
        return radii
    inner = neighbours.nearest[point, size - 1]
    outer = neighbours.nearest[point, size]
    # Two sets that happen to be close are one coincidence, however many points each has.
    within = np.where(point == np.r_[-1, point[:-1]], np.r_[1, size[:-1]], 1)
    coincidences = np.maximum(size / within - 1, 1)
    dimension = np.minimum(neighbours.dimension(size), columns)
    chance = (inner / outer) ** (coincidences * dimension / 2)

    ordered = np.sort(chance)
    clear = ordered[ordered <= FALSE_SETS * np.arange(1, len(ordered) + 1) / n]
    if len(clear):
        is_clear = chance <= clear[-1]
        # Copies are made alike, so a set as tight as the clear ones counts in a crowded place too.
        is_taken = is_clear | (APART * inner <= np.median(inner[is_clear]))
        np.fmax.at(radii, point[is_taken], inner[is_taken] / APART**0.5)
        # Once there are copies, points of one tag are too, if well short of any of another.
        reach = np.minimum(neighbours.unlike[:, 0], np.median(outer[is_clear])) * APART**0.5
        radii = np.fmax(radii, np.where(np.isnan(points.tags), np.nan, reach))
    return radii


def near_copies(points: Points) -> np.ndarray:
    """A code from zero for each point, which it shares with its copies."""
    codes = _small_sets(points)
    if np.count_nonzero(~np.isnan(points.tags)) <= MOST_COPIES:
        return codes
    _, tag, counts = np.unique(
        points.tags, return_inverse=True, return_counts=True, equal_nan=False
    )
    crowds = [np.flatnonzero(tag == own) for own in np.flatnonzero(counts > MOST_COPIES)]
    if not crowds:
        return codes
    # More points of one tag than a set may have are one set if a few of them are.
    rng = np.random.default_rng(0)
    is_kept = np.ones(len(codes), bool)
    for crowd in crowds:
        is_kept[rng.permutation(crowd)[FROM_A_CROWD:]] = False
    coordinates, resolution, most, tags = points
    few = _small_sets(Points(coordinates[is_kept], resolution, most[is_kept], tags[is_kept]))
    for crowd in crowds:
        if np.ptp(few[tag[is_kept] == tag[crowd[0]]]) == 0:
            codes[crowd] = codes[crowd[0]]
    return np.asarray(np.unique(codes, return_inverse=True)[1])


def _small_sets(points: Points) -> np.ndarray:
    places = np.arange(len(points.coordinates))
    others = _trees(points.coordinates)
    trees = [next(others)]
    neighbours = _Neighbours.of(points, trees[0])
    if np.isnan(radii := _radii(points, neighbours)).all():
        return places
    if len(places) > LEAF:
        for leaves in others:
            trees.append(leaves)
            neighbours = _Neighbours(*map(np.minimum, neighbours, _Neighbours.of(points, leaves)))
        if np.isnan(radii := _radii(points, neighbours)).all():
            return places
    links = [_links(points, leaf, radii) for leaves in trees for leaf in leaves]

    import scipy.sparse.csgraph

    pairs = np.concatenate(links).T
    graph = scipy.sparse.coo_array((np.ones(pairs.shape[1], bool), pairs), (len(places),) * 2)
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])
