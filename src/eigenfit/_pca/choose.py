"""`choose_k`: how many components stand out from noise."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from .._backend import to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY
from .._input.options import check_choice, check_count
from .._kernels.blocks import Block
from .fit import pca_of_problem
from .folds import whole_matrix
from .result import PCAResult

# A shuffled variance this close to the real one is the same number, as for a single variable.
TIE_ROUNDINGS = 100


def choose_k(
    x: Any,
    method: Literal["parallel", "broken_stick"] = "parallel",
    *,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    permutations: int = 99,
    seed: int = 0,
    backend: str | None = None,
) -> int:
    """How many leading principal components of `x` are larger than chance would make them.

    Parameters
    ----------
    method : {"parallel", "broken_stick"}
        "parallel" keeps components while their variance beats that of the same component in
        every one of `permutations` copies of `x` with each variable shuffled. Noise then gives a
        component once in `permutations + 1` times. "broken_stick" keeps them while their share
        beats the expected share of a stick broken at random into `min(n - 1, p)` pieces.
    seed : int
        Of the shuffles, which are the same on every backend.

    The other parameters are those of `pca`.
    """
    check_choice("method", method, ("parallel", "broken_stick"))
    problem = open_problem(x, variables=variables, backend=backend)
    if method == "parallel" or problem.source.batch:
        problem = whole_matrix(problem, "choose_k")
    model = pca_of_problem(problem, None, scale=scale, on_nan=FILL_REMEDY)
    if method == "parallel":
        permutations = check_count("permutations", permutations, 1, np.inf)
        return _parallel_analysis(problem, model, scale, permutations, seed)
    shares = to_numpy(model.explained_variance_ratio)
    pieces = np.arange(1, len(shares) + 1)
    return _leading_run(shares, np.cumsum(1 / pieces[::-1])[::-1] / len(pieces), problem)


def _leading_run(real: np.ndarray, chance: np.ndarray, problem: Problem) -> int:
    beats = real > chance * (1 + TIE_ROUNDINGS * problem.source.precision.eps)
    return int(np.cumprod(beats).sum())


def _parallel_analysis(
    problem: Problem, model: PCAResult, scale: bool, permutations: int, seed: int
) -> int:
    source, generator = problem.source, np.random.default_rng(seed)
    backend, (n, p) = source.backend, source.data.x.shape
    variances, k = to_numpy(model.explained_variance), int(model.rank)
    order = np.tile(np.arange(n), (p, 1))
    for _ in range(permutations):
        if k == 0:
            break
        with backend.scope():
            rows = backend.from_numpy(generator.permuted(order, axis=1))
            shuffled = backend.xp.take_along_axis(source.data.x.mT, rows, axis=1).mT
        null = replace(problem, source=replace(source, data=Block(shuffled)))
        # A copy can only lower the count, so later ones need fewer components.
        chance = to_numpy(pca_of_problem(null, k, scale=scale, solver="eigh").explained_variance)
        k = _leading_run(variances[:k], chance, problem)
    return k
