"""How many components to find, given `k` or `variance`, and whether that can be done."""

from collections.abc import Callable
from typing import NamedTuple, get_args

from .._backend import Backend, take_rows, to_numpy
from .._input.options import check_choice, check_count, check_fits, check_share
from .._kernels.axes import Axes
from .._kernels.matrices import at_most
from .._solvers.eigenpairs import Plan, Solver, eigh_bytes

# With `variance=`, Krylov tries this many components first, then this many times more.
FIRST_GUESS, GUESS_GROWTH = 16, 4
VARIANCE_NEEDS_VALUES = (
    "variance= makes the number of components depend on the values, which a batch or a traced "
    "function cannot allow. Pass k instead."
)


def leading(axes: Axes, k: int) -> Axes:
    if k >= axes.variances.shape[-2]:
        return axes
    components, variances = take_rows((axes.components, axes.variances), 0, k)
    return axes._replace(components=components, variances=variances, rank=at_most(axes.rank, k))


class Request(NamedTuple):
    backend: Backend
    batch: tuple[int, ...]
    order: int
    limit: int
    why_limit: str

    def run(
        self,
        k: int | None,
        variance: float | None,
        solver: Solver,
        solve: Callable[[int, float | None], Axes],
        plan: Callable[[int], Plan],
    ) -> Axes:
        check_choice("solver", solver, get_args(Solver))

        def checked(k: int, share: float | None = None) -> Axes:
            self._check_feasible(plan(k))
            axes = solve(k, share)
            if self.backend.surely(~axes.ok):
                raise RuntimeError(
                    f"The leading {k} eigenvalues are too close to the next to converge, and a "
                    "full decomposition does not fit on this device. Ask for fewer components."
                )
            return axes

        if variance is None:
            return checked(
                self.limit if k is None else check_count("k", k, 1, self.limit, self.why_limit)
            )
        if k is not None:
            raise ValueError("k and variance both say how many components to keep. Pass only one.")
        if self.batch:
            raise TypeError(VARIANCE_NEEDS_VALUES)
        share, guess = check_share("variance", variance, may_be_one=True), FIRST_GUESS
        while share < 1 and guess < self.limit and plan(guess).widths:
            axes = checked(guess, share)
            if axes.variances.shape[-2] < guess:
                return axes
            guess *= GUESS_GROWTH
        axes = checked(self.limit, share)
        return leading(axes, max(1, int(to_numpy(axes.rank)[0, 0])))

    def _check_feasible(self, plan: Plan) -> None:
        if plan.widths or plan.can_decompose:
            return
        what = f"A full decomposition of order {self.order:,}"
        alternative = 'Ask for a few leading components with k=, and leave solver="auto".'
        check_fits(
            self.backend, eigh_bytes(self.backend, self.batch, self.order), what, alternative
        )
        raise ValueError(
            f"{what} is beyond {self.backend.name}'s eigensolver, which is reliable up to "
            f"{self.backend.max_eigh_order:,}. {alternative}"
        )
