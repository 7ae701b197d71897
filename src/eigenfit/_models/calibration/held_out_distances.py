"""T² and Q of training samples, each under a model that was fitted without it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from eigenfit._data import Problem
from eigenfit._engine.backend import Array, namespace, spans, to_numpy, tree_map
from eigenfit._engine.primitives.blocks import Block

from .summaries import BATCH_VALUES

# From a batch of training sets to their models, and those models' loadings as columns.
Refit: TypeAlias = Callable[[Problem], tuple[Any, Array]]


def _repeated(copies: int, array: Array) -> Array:
    return namespace(array).broadcast_to(array, (copies, *array.shape))


def held_out_distances(
    problem: Problem, scale: Array, refit: Refit, folds: np.ndarray, is_used: np.ndarray
) -> np.ndarray:
    """Each row's T² and Q, (n, 2), under a model of the used rows in the other folds."""
    source = problem.source
    backend = problem.source.backend
    statistics = np.empty((len(folds), 2))
    xp = backend.xp
    whole = source.loaded_x(), source.data.y
    step = max(1, BATCH_VALUES // math.prod(whole[0].shape))
    with backend.scope():
        for start, stop in spans(int(folds.max()) + 1, step):
            held_out = folds == np.arange(start, stop)[:, None]
            x, y = tree_map(partial(_repeated, stop - start), whole)
            weights = (is_used & ~held_out)[..., None].astype(float)
            data = Block(x, y, backend.from_numpy(weights, backend.widest_float))
            models, loadings = refit(
                replace(problem, source=replace(source, data=data), by_rows=False)
            )
            # A variable that is constant without this fold has no scale there, so it borrows one.
            constant = xp.all(loadings == 0, axis=-1) & (models.scale == 1)
            models = replace(models, scale=xp.where(constant, scale, models.scale))
            fold, row = np.nonzero(held_out)
            statistics[row, 0] = to_numpy(models.t2(x))[fold, row]
            statistics[row, 1] = to_numpy(models.q(x))[fold, row]
    return statistics
