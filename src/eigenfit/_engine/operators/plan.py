"""Choosing between block Lanczos and a full decomposition, by their costs."""

import math
from typing import Literal, NamedTuple, Self

from eigenfit._engine.backend import HOST, Array, Backend, backend_of
from eigenfit._engine.linalg.lanczos import decomposing_work
from eigenfit._engine.sources import Source

Solver = Literal["auto", "eigh", "krylov"]
EIGEN_SOLVER_NAMES = ("eigh", "krylov", "low-rank")

# Costs in multiplications of a large matrix product, measured with OpenBLAS; only their ratios
# matter.
# A thin product is bound by memory, and costs per stored value as if it had this many more rows:
THIN_PRODUCT_ROWS = 24
# The compiled kernels read the data once for two products.
THIN_KERNEL_ROWS = 8
# The Python and the small decompositions in one step, and the same where they are NumPy's:
STEP_WORK = 6e7
HOST_STEP_WORK = 2e7
# The decompositions of a basis that grows cost as much as this many of its usual size.
VERDICTS = 6
# Krylov is tried if it should take under this share of the full decomposition's time...
WORTH_TRYING = 0.6
# ...and abandoned after this share, or much sooner if it plainly cannot finish within it.
WORTH_WASTING = 0.5
# The steps allowed when Krylov is demanded, or is the only solver that fits.
PATIENT_STEPS = 2000
# The Python in a step of conjugate gradients, which seldom converge in fewer than so many steps.
GRADIENT_STEP_WORK = 5e6
FEWEST_GRADIENT_STEPS = 100
# Lanczos seldom needs a basis of more rows than this for each component, if this many values allow.
ROWS_PER_COMPONENT = 5
MAX_GROWING_VALUES = 2**24
# A full decomposition holds about this many copies of the matrix.
EIGH_COPIES = 4
# From this order on, a look at a given matrix's rank costs little beside the other solvers.
MIN_LOW_RANK_ORDER = 400
# Its factor beats a full decomposition up to this share of the order...
MAX_RANK_SHARE = 1 / 3
# ...and beats Lanczos while it has about this many rows, and this many more for each component.
KRYLOV_RANK = 44
RANK_PER_COMPONENT = 2


class TooLargeError(Exception):
    """Only a full decomposition would serve, and it does not fit the device."""


class Plan(NamedTuple):
    """The block widths to try in turn, and whether a full decomposition may follow."""

    widths: tuple[int, ...]
    max_steps: int
    can_decompose: bool
    once_formed: "Plan | None" = None
    """For a Gram matrix that is cheaper to form than to multiply by, but not to decompose."""
    max_rank: int = 0
    """A given matrix of up to this rank is factored instead."""
    product_work: float = math.inf
    """The cost of a product with the first block."""


def basis_rows(k: int, width: int) -> int:
    """Rows of the basis: a dozen steps between restarts, or what a restart must keep, twice."""
    return width * max(12, 2 * math.ceil(k / width) + 8)


def growing_rows(k: int, width: int, order: int) -> int:
    """The same for a basis that takes memory only as it grows, and so may never need a restart."""
    rows = min(ROWS_PER_COMPONENT * k + 24 * width, order // 2, MAX_GROWING_VALUES // order)
    return max(basis_rows(k, width), rows - rows % width)


def _expected_steps(k: int, width: int) -> float:
    return 10 + 3 * k / width


class Costs(NamedTuple):
    """The size of an eigenproblem."""

    backend: Backend
    batch: tuple[int, ...]
    order: int
    forming: float
    product: float
    """Multiplications to form the matrix, and to apply it to one vector."""

    @classmethod
    def of_rows(cls, rows: Source) -> Self:
        order = int(min(rows.rows, rows.columns))
        forming = rows.rows * rows.columns * order / 2
        return cls(
            rows.backend,
            rows.batch,
            order,
            forming,
            2 * rows.stored_values * (1 + rows.reading_cost),
        )

    @classmethod
    def of_matrix(cls, matrix: Array) -> Self:
        order = matrix.shape[-1]
        return cls(backend_of(matrix), tuple(matrix.shape[:-2]), order, 0.0, order**2)

    @property
    def eigh_bytes(self) -> int:
        size = 8 if self.backend.widest_float == self.backend.xp.float64 else 4
        return EIGH_COPIES * math.prod(self.batch) * self.order**2 * size

    @property
    def fits(self) -> bool:
        """Whether the matrix can be formed and decomposed."""
        backend = self.backend
        return self.order <= backend.max_eigh_order and self.eigh_bytes <= backend.memory()

    def steps_before_factoring(self, width: int) -> int:
        """How many steps of conjugate gradients to allow, on so many vectors at once."""
        if not self.fits:
            return max(PATIENT_STEPS, self.order)
        step = self._product(width) + GRADIENT_STEP_WORK
        steps = WORTH_WASTING * (self.forming + self.order**3 / 2) / step
        return int(min(steps, self.order)) if steps >= FEWEST_GRADIENT_STEPS else 0

    @property
    def _decomposing(self) -> float:
        return decomposing_work(self.order)

    def _product(self, width: int) -> float:
        reading = THIN_KERNEL_ROWS if self.backend.has_kernels else THIN_PRODUCT_ROWS
        return self.product * (width + reading)

    def _step(self, k: int, width: int) -> float:
        basis = basis_rows(k, width)
        # A basis that grows is decomposed a few times in all, and one of fixed shape at every step.
        is_fixed = self.backend.compiles or self.batch
        verdicts = 1 if is_fixed else min(1, VERDICTS / _expected_steps(k, width))
        on_basis = 20 * basis * (self.order * width + verdicts * basis**2)
        python = HOST_STEP_WORK if self.backend is HOST else STEP_WORK
        return self._product(width) + python + on_basis

    def plan(self, k: int, solver: Solver) -> Plan:
        plan = self._full_rank_plan(k, solver)
        if solver != "auto" or self.forming or self.batch or self.order < MIN_LOW_RANK_ORDER:
            return plan
        most = KRYLOV_RANK + RANK_PER_COMPONENT * k if plan.widths else math.inf
        return plan._replace(max_rank=int(min(MAX_RANK_SHARE * self.order, most)))

    def _full_rank_plan(self, k: int, solver: Solver) -> Plan:
        backend = self.backend
        order = self.order
        full = self.forming + self._decomposing
        if solver != "krylov" and full < STEP_WORK and not self.batch:
            return Plan((), 0, True)
        fits = self.fits
        # On a GPU a step costs its latency, so few wide steps beat many narrow ones.
        width = 32 if backend.accelerator else 8 if k <= 24 else 16
        if solver == "krylov" and basis_rows(k, width) + width > order:
            width = 2
        widths = tuple(w for w in sorted({width, max(width, k)}) if basis_rows(k, w) + w <= order)
        if solver == "eigh" or not widths:
            return Plan((), 0, fits)
        if solver == "krylov" or not fits:
            return Plan(widths, PATIENT_STEPS, fits)

        step = self._step(k, width)
        expected = _expected_steps(k, width)
        formed = None
        rival = WORTH_TRYING * full
        # Where every step is compiled or launched, a second solver costs more than it saves.
        if self.forming and backend.tiles and not self.batch:
            matrix = self._replace(forming=0.0, product=order**2)
            if (plan := matrix._full_rank_plan(k, solver)).widths:
                formed = plan
                rival = self.forming + expected * matrix._step(k, width)
        if not expected * step < rival:
            return Plan((), 0, fits, formed)
        steps = int(max(WORTH_WASTING * full / step, 1.5 * expected))
        return Plan(widths, steps, fits, product_work=self._product(width))
