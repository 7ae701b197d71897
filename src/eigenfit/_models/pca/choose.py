"""`choose_k`: how many components stand out from noise."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from eigenfit._data import Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.options import check_choice, check_count, check_flag
from eigenfit._engine.backend import check_fits, entry, or_on_host, to_numpy
from eigenfit._engine.sources import Source

from .fit import pca_of_problem
from .noise_edge import find_factors
from .result import PCAResult

# A shuffled variance this close to the real one is the same number, as for a single variable.
TIE_ROUNDINGS = 100
# A variable is loud above this many times the median variance. Sampling seldom gets that far.
UNUSUAL_VARIANCE = 3
# Components hold a variable or a factor once they have this share of it.
MOSTLY = 0.5
PERMUTATIONS = 99
# Matrices of the Gram matrix's size that exist at once: two spectra, and the next decomposition.
GRAM_COPIES = 10
# This many more components than factors are found first, then this many times more if need be.
SPARE_COMPONENTS = 16
TRIAL_GROWTH = 4


@entry
@or_on_host
def choose_k(
    x: Any,
    method: Literal["noise_edge", "parallel", "broken_stick"] | None = None,
    *,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    permutations: int | None = None,
    seed: int = 0,
    backend: str | None = None,
) -> int:
    """How many leading principal components of `x` it takes to hold all that is more than noise.

    Parameters
    ----------
    x : array or frame, (n, p)
        One matrix. For parallel analysis it must be dense and in memory.
    method : {"noise_edge", "parallel", "broken_stick"}, optional
        By default "noise_edge", or parallel analysis if `permutations` is given.
    scale : bool
        Whether the components are those of the variables divided by their standard deviations.
    variables : {"columns", "rows"}
        With "rows", x is (p, n).
    permutations : int, optional
        How many shuffled copies parallel analysis makes, by default 99. Noise gives a component
        once in `permutations + 1` times.
    seed : int
        Of the shuffles, which are the same on every backend. The other methods are not random.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is. "noise_edge" needs float64, and works on the
        host if the backend has none.

    Returns
    -------
    int
        It is zero if no component stands out.

    Notes
    -----
    "noise_edge" scales each variable by its noise, which is what the others cannot predict of it,
    and gives loud rows less weight. The factors are the components that then pass the largest
    variance that noise could give, so weak ones are seen behind strong ones. The count is of the
    leading components of x that hold them: a loud variable of pure noise ahead of them adds one.
    Replicates of a sample count as one row, but a few tight sets of rows count as classes.

    Parallel analysis keeps components while their variance beats that of the same component in
    every copy of x with each variable shuffled. A variable with far more spread than the rest ties
    with its shuffled self and would end the count, so such data is also tested scaled, and the
    count covers the factors found that way. That at most doubles the false alarms.

    The broken stick keeps components while their share beats the expected share of a stick broken
    at random into `min(n - 1, p)` pieces. It and parallel analysis miss a weak component beside
    much stronger ones.

    References
    ----------
    Horn (1965). A rationale and test for the number of factors in factor analysis. Psychometrika
    30, 179–185.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> signal = (rng.standard_normal((100, 2)) * [100, 1]) @ rng.standard_normal((2, 12))
    >>> choose_k(signal + 0.3 * rng.standard_normal((100, 12)))
    2
    """
    if method is None:
        method = "noise_edge" if permutations is None else "parallel"
    method = check_choice("method", method, ("noise_edge", "parallel", "broken_stick"))
    problem = open_problem(x, variables=variables, backend=backend, centred=True)
    if method == "noise_edge":
        chosen = problem.one_matrix("choose_k").source.backend
        if chosen.widest_float != chosen.xp.float64:
            # A Gram matrix in float32 loses the weak factors behind the strong ones.
            problem = open_problem(x, variables=variables, backend="numpy", centred=True)
        return _noise_edge(problem, check_flag("scale", scale))
    if method == "parallel" or problem.source.batch:
        problem = problem.whole_matrix("choose_k")
    model = pca_of_problem(problem, None, scale=scale, on_nan=FILL_REMEDY)
    if method == "broken_stick":
        shares = to_numpy(model.explained_variance_ratio)
        pieces = np.arange(1, len(shares) + 1)
        chance = np.cumsum(1 / pieces[::-1])[::-1] / len(pieces)
        return _leading_run(shares, chance, problem)
    permutations = PERMUTATIONS if permutations is None else permutations
    shuffles = (check_count("permutations", permutations, 1, np.inf), seed)
    k = _parallel_analysis(problem, model, scale, *shuffles)
    if scale or not (k == 0 or _has_loud_variable(model)):
        return k
    scaled = pca_of_problem(problem, None, scale=True)
    factors = _parallel_analysis(problem, scaled, True, *shuffles)
    return max(k, _components_holding(problem, model, scaled, factors)) if factors else k


def _noise_edge(problem: Problem, scale: bool) -> int:
    problem = replace(problem, source=problem.source.sized())
    _check_decomposable(problem.source)
    with problem.solving(2, FILL_REMEDY):
        data, spectrum, axes = find_factors(problem.source)
    if (factors := axes.shape[1]) == 0:
        return 0
    most = min(data.n - 1, data.p)
    k = min(factors + SPARE_COMPONENTS, most)
    while True:
        model = pca_of_problem(problem, k, scale=scale).to("numpy")
        rank = int(model.rank)
        directions = (model.components[:rank].astype(np.float64) / model.scale).T
        with problem.source.backend.scope():
            count = _holding(data.correlations(directions, spectrum, axes))
        if count <= rank or rank < k or k == most:
            return min(count, rank)
        k = min(TRIAL_GROWTH * k, most)


def _check_decomposable(source: Source) -> None:
    backend = source.backend
    order = int(min(source.rows, source.columns))
    what = f"choose_k's full decomposition of order {order:,}"
    remedy = "Pass fewer variables, or a random sample of the rows."
    check_fits(backend, GRAM_COPIES * 8 * order**2, what, remedy)
    if order > backend.max_eigh_order:
        raise ValueError(f"{what} is beyond {backend.name}'s eigensolver. {remedy}")


def _holding(correlations: np.ndarray) -> int:
    """How many components, the rows, explain most of each factor; one too many if all do not."""

    def holds(k: int) -> bool:
        # Any mix of the factors is a factor too, so the least well explained mix decides.
        return bool(np.linalg.eigvalsh(correlations[:k].T @ correlations[:k])[0] >= MOSTLY)

    return bisect_left(range(len(correlations) + 1), True, key=holds)


def _leading_run(real: np.ndarray, chance: np.ndarray, problem: Problem) -> int:
    beats = real > chance * (1 + TIE_ROUNDINGS * problem.source.precision.eps)
    return int(np.cumprod(beats).sum())


def _has_loud_variable(model: PCAResult) -> bool:
    """Whether a variable of unusual variance has a component to itself, ahead of ordinary ones."""
    squares = to_numpy(model.components) ** 2
    values = to_numpy(model.explained_variance)
    variances = values @ squares
    if not variances.any():
        return False
    leading = values > UNUSUAL_VARIANCE * np.median(variances[variances > 0])
    return bool(np.any(squares[leading].sum(axis=0) > MOSTLY))


def _components_holding(problem: Problem, model: PCAResult, scaled: PCAResult, factors: int) -> int:
    """How many of the model's components it takes to explain most of each scaled factor."""
    x = problem.source.loaded_x()
    models = (replace(m, variables="columns") for m in (model, scaled))
    own, wanted = (m.transform(x, whiten=True) for m in models)
    with problem.source.backend.scope():
        correlations = to_numpy(own.mT @ wanted[:, :factors]) / (x.shape[0] - 1)
    return min(_holding(correlations), int(model.rank))


def _parallel_analysis(
    problem: Problem, model: PCAResult, scale: bool, permutations: int, seed: int
) -> int:
    source = problem.source
    generator = np.random.default_rng(seed)
    backend = source.backend
    x = source.loaded_x()
    n, p = x.shape
    variances = to_numpy(model.explained_variance)
    k = int(model.rank)
    order = np.tile(np.arange(n), (p, 1))
    for _ in range(permutations):
        if k == 0:
            break
        with backend.scope():
            rows = backend.from_numpy(generator.permuted(order, axis=1))
            shuffled = backend.xp.take_along_axis(x.mT, rows, axis=1).mT
        null = replace(problem, source=source.with_data(x=shuffled))
        # A copy can only lower the count, so later ones need fewer components.
        chance = to_numpy(pca_of_problem(null, k, scale=scale, solver="eigh").explained_variance)
        k = _leading_run(variances[:k], chance, problem)
    return k
