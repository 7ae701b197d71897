"""T² and Q of training samples, each under a model that was fitted without it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from eigenfit._data import Problem
from eigenfit._engine.backend import Array, namespace, spans, to_numpy, tree_map
from eigenfit._engine.primitives.blocks import Block

from .summaries import BATCH_VALUES

# From each row's fold, and whether it may be fitted, to a few folds at a time: the folds, a batch
# of models that were fitted without them, and those models' loadings as columns.
Refit: TypeAlias = Callable[[np.ndarray, np.ndarray], Iterator[tuple[np.ndarray, Any, Array]]]


def _repeated(copies: int, array: Array) -> Array:
    return namespace(array).broadcast_to(array, (copies, *array.shape))


def weighted_out(
    problem: Problem, folds: np.ndarray, is_used: np.ndarray
) -> Iterator[tuple[np.ndarray, Problem]]:
    """A few folds at a time, and a batch of problems in which each of them has no weight."""
    source = problem.source
    backend = source.backend
    whole = source.loaded_x(), source.data.y
    step = max(1, BATCH_VALUES // math.prod(whole[0].shape))
    for start, stop in spans(int(folds.max()) + 1, step):
        some = np.arange(start, stop)
        x, y = tree_map(partial(_repeated, len(some)), whole)
        weights = (is_used & (folds != some[:, None]))[..., None].astype(float)
        data = Block(x, y, backend.from_numpy(weights, backend.widest_float))
        yield some, replace(problem, source=replace(source, data=data), by_rows=False)


def held_out_distances(
    problem: Problem, scale: Array, refit: Refit, folds: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    """Each row's T² and Q, (n, 2), under a model of the used rows in the other folds."""
    source = problem.source
    xp = source.backend.xp
    statistics = np.empty((len(folds), 2))
    with source.backend.scope():
        for some, models, loadings in refit(folds, is_used):
            # A variable that is constant without this fold has no scale there, so it borrows one.
            constant = xp.all(loadings == 0, axis=-1) & (models.scale == 1)
            models = replace(models, scale=xp.where(constant, scale, models.scale))
            # Each model gets its own fold's rows, padded to one length with others.
            is_held = folds == some[:, None]
            places = np.argsort(~is_held, axis=1, kind="stable")
            step = max(1, BATCH_VALUES // (len(some) * source.columns))
            for span in spans(int(is_held.sum(axis=1).max()), step):
                rows = places[:, slice(*span)]
                is_own = folds[rows] == some[:, None]
                x = source.loaded_x(rows)
                both = np.stack([to_numpy(models.t2(x)), to_numpy(models.q(x))], axis=-1)
                statistics[rows[is_own]] = both[is_own]
    return statistics
