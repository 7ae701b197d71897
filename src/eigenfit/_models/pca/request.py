"""How many components to find, given `k` or `variance`, and whether that can be done."""

from collections.abc import Callable
from typing import NoReturn, get_args

from eigenfit._core.eigen.axes import Axes
from eigenfit._core.eigen.solve import Question
from eigenfit._data.options import check_choice, check_count, check_share
from eigenfit._engine.backend import backend_of, check_fits, take_rows, to_numpy
from eigenfit._engine.linalg.matrices import at_most
from eigenfit._engine.operators.plan import Costs, Solver, TooLargeError
from eigenfit._models.hints import Count

# With `variance=`, Krylov tries this many components first, then this many times more.
FIRST_GUESS = 16
GUESS_GROWTH = 4
VARIANCE_NEEDS_VALUES = (
    "variance= makes the number of components depend on the values, which a batch or a traced "
    "function, even under JAX's grad alone, cannot allow. Pass k instead."
)


def leading(axes: Axes, k: int) -> Axes:
    if k >= axes.variances.shape[-2]:
        return axes
    components, variances = take_rows((axes.components, axes.variances), 0, k)
    if axes.taps is not None:
        taps = take_rows(axes.taps, 0, k)
        axes = axes._replace(taps=taps._replace(coupling=taps.coupling[..., :k]))
    return axes._replace(components=components, variances=variances, rank=at_most(axes.rank, k))


def most_components(n: float, p: int, center: bool) -> tuple[int, str]:
    """How many components n samples of p variables can have, and why."""
    centred = ", and centring takes one from the samples" if center else ""
    return int(min(n - center, p)), f"x has {n} samples of {p} variables{centred}"


def requested_axes(
    solve: Callable[[Question], Axes],
    costs: Costs,
    most: tuple[int, str],
    k: Count | None,
    variance: float | None,
    solver: Solver,
) -> Axes:
    solver = check_choice("solver", solver, get_args(Solver))
    limit, why = most

    def checked(k: int, share: float | None = None) -> Axes:
        plan = costs.plan(k, solver)
        if not (plan.widths or plan.can_decompose or plan.max_rank):
            _refuse_decomposition(costs)
        try:
            axes = solve(Question(k, plan, share))
        except TooLargeError:
            _refuse_decomposition(costs)
        if backend_of(axes.ok).known_any(~axes.ok):
            raise RuntimeError(
                f"The leading {k} eigenvalues are too close to the next to converge, and a "
                "full decomposition does not fit on this device. Ask for fewer components."
            )
        return axes

    if variance is None:
        return checked(limit if k is None else check_count("k", k, 1, limit, why))
    if k is not None:
        raise ValueError("k and variance both say how many components to keep. Pass only one.")
    if costs.batch:
        raise TypeError(VARIANCE_NEEDS_VALUES)
    share = check_share("variance", variance, may_be_one=True)
    guess = FIRST_GUESS
    while share < 1 and guess < limit and costs.plan(guess, solver).widths:
        axes = checked(guess, share)
        if axes.variances.shape[-2] < guess:
            break
        guess *= GUESS_GROWTH
    else:
        axes = checked(limit, share)
    return leading(axes, max(1, int(to_numpy(axes.rank)[0, 0])))


def _refuse_decomposition(costs: Costs) -> NoReturn:
    what = f"A full decomposition of order {costs.order:,}"
    backend = costs.backend
    alternative = 'Ask for a few leading components with k=, and leave solver="auto".'
    check_fits(backend, costs.eigh_bytes, what, alternative)
    raise ValueError(
        f"{what} is beyond {backend.name}'s eigensolver, which is reliable up to "
        f"{backend.max_eigh_order:,}. {alternative}"
    ) from None
