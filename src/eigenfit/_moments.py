"""`moments`: a summary of rows that merges exactly, for data that arrives in pieces."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from ._backend import Array, backend_of, to_numpy, tree_map
from ._input import Problem, open_problem
from ._input.diagnosis import DROP_REMEDY
from ._input.frames import listing
from ._input.options import check_fits, check_flag
from ._kernels.blocks import Block, Reading
from ._kernels.pairs import Pair
from ._kernels.scaling import Origin
from ._kernels.triangles import Triangle, merge_triangles, stand_in_rows
from ._pca import PCAResult
from ._pca.fit import covariance_of_problem, pca_of_problem
from ._regression import OLSResult
from ._regression.fit import fit_problem
from ._result import Result, on_host, scoped, static, unwrapped
from ._solvers.eigenpairs import Solver
from ._solvers.root import triangle_of
from ._sources import Source


def moments(
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
    backend: str | None = None,
) -> "Moments":
    """Summarise rows, so that they can be thrown away. The parameters are those of `ols`.

    Examples
    --------
    >>> summary = moments([0, 1], [1, 3]) + moments([2, 3], [5, 7])
    >>> print(summary.ols().coef.round(12))
    [2.]
    """
    problem = open_problem(x, y, weights=weights, missing=missing, backend=backend, chunk=True)
    source = problem.source
    if not source.is_concrete:
        raise TypeError(
            "moments keeps its counts on the host, so it cannot be traced. Use ols or pca."
        )
    p = source.columns
    columns = p + (0 if y is None else source.data.y.shape[-1])
    size = 8 * columns * min(p + 1, source.rows)
    check_fits(source.backend, size, f"A summary of {columns:,} columns", "Use pca(x, k) instead.")
    with problem.solving(0, DROP_REMEDY):
        triangle, summary = triangle_of(source)
        tally = to_numpy(summary.sums.tally).astype(np.int64)
        return Moments(
            **_fields_of(triangle),
            log_weight=unwrapped(summary.log_weight[..., 0, 0]),
            n_samples=unwrapped(tally[..., 0, 1]),
            n_dropped=unwrapped(tally[..., 0, 2]),
            depth=np.int64(1),
            x_eps=np.broadcast_to(source.x_eps, (1, p))[0].copy(),
            ok=unwrapped(summary.ok),
            labels=problem.labels,
            n_variables=p,
            one_response=problem.one_response,
            is_weighted=weights is not None,
            float_bits=int(source.backend.xp.finfo(source.dtype).bits),
        )


def _fields_of(triangle: Triangle) -> dict[str, Array]:
    return {
        "factor": triangle.factor,
        "mean": triangle.mean.high[..., 0, :],
        "mean_error": triangle.mean.low[..., 0, :],
        "weight": unwrapped(triangle.weight[..., 0, 0]),
    }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Moments(Result):
    """An immutable summary of rows. Add summaries with `+` or `sum`, in any order."""

    factor: Array
    """R of the centred, weighted columns of x and y. Floats here are the backend's widest."""
    mean: Array
    mean_error: Array
    weight: Array
    log_weight: Array
    n_samples: Any = on_host()
    n_dropped: Any = on_host()
    depth: Any = on_host()
    """The longest chain of factorisations behind `factor`, which sets its rounding error."""
    x_eps: Any = on_host()
    """For each column of x: the rounding left by rows that came as float32, in root mean square."""
    n_variables: int = static()
    one_response: bool = static()
    is_weighted: bool = static()
    float_bits: int = static()
    """Of the data, and so of the results."""

    @property
    def _triangle(self) -> Triangle:
        mean = Pair(self.mean[..., None, :], self.mean_error[..., None, :])
        triangle = Triangle(self.factor, mean, self.weight[..., None, None])
        return tree_map(lambda array: self._backend.cast(array, self._backend.wide), triangle)

    @property
    def _n_responses(self) -> int:
        return int(self.mean.shape[-1]) - self.n_variables

    def _check_alike(self, other: "Moments") -> None:
        def columns(summary: Moments) -> str:
            names = summary.labels.variables
            x = f"{summary.n_variables} unnamed" if names is None else listing(names)
            responses = summary.labels.responses
            y = f"{summary._n_responses} unnamed" if responses is None else listing(responses)
            return f"columns {x}, responses {y} and batch axes {tuple(summary.ok.shape)}"

        def layout(summary: Moments) -> tuple[Any, ...]:
            names = summary.labels.variables, summary.labels.responses
            return *names, summary.n_variables, tuple(summary.mean.shape)

        if layout(self) != layout(other):
            raise ValueError(
                f"These summaries cannot merge: one has {columns(self)}; the other has "
                f"{columns(other)}. Summarise the same columns in the same order."
            )
        mine, theirs = self._backend, other._backend
        if mine.xp is not theirs.xp or mine.device != theirs.device:
            raise TypeError(
                f"These summaries are on different backends or devices ({mine.name} and "
                f'{theirs.name}). Bring them together first, for example with .to("numpy").'
            )

    @scoped
    def __add__(self, other: "Moments") -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        self._check_alike(other)
        counts = [float(np.sum(summary.n_samples)) for summary in (self, other)]
        share = counts[1] / max(sum(counts), 1)
        return replace(
            self,
            **_fields_of(merge_triangles(self._triangle, other._triangle, self.n_variables)),
            log_weight=self.log_weight + other.log_weight,
            n_samples=self.n_samples + other.n_samples,
            n_dropped=self.n_dropped + other.n_dropped,
            depth=max(self.depth, other.depth) + 1,
            x_eps=np.sqrt((1 - share) * self.x_eps**2 + share * other.x_eps**2),
            is_weighted=self.is_weighted or other.is_weighted,
            float_bits=max(self.float_bits, other.float_bits),
        )

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from zero."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _problem(self, min_rows: int, *, center: bool = True, with_y: bool = False) -> Problem:
        """A few rows with the same moments, which the usual solvers read in place of the data."""
        if (fewest := int(np.min(self.n_samples))) < min_rows:
            raise ValueError(
                f"The summary has too few samples: {fewest}, and at least {min_rows} are needed. "
                "Add more rows."
            )
        backend, p, triangle = backend_of(self.factor), self.n_variables, self._triangle

        def split(array: Array) -> tuple[Array, Array | None]:
            return array[..., :p], array[..., p:] if with_y else None

        def per_problem(value: Any) -> Array:
            floats = np.broadcast_to(np.asarray(value, np.float64), tuple(self.ok.shape))
            return backend.from_numpy(floats[..., None, None].copy(), backend.wide)

        rows, weights = stand_in_rows(triangle, center)
        highs, lows = (split(part * float(center)) for part in triangle.mean)
        origin = Origin(
            count=per_problem(self.n_samples),
            log_weight=backend.cast(self.log_weight[..., None, None], backend.wide),
            x_mean=Pair(highs[0], lows[0]),
            y_mean=Pair(highs[1], lows[1]) if with_y else None,
            roundings=per_problem(self.depth),
        )
        dtype = backend.xp.float32 if self.float_bits == 32 else backend.wide
        data, reading = Block(*split(rows), weights), Reading(backend.wide)
        source = Source(data, backend, dtype, reading, origin, self.x_eps[None, :])
        return Problem(source, self.labels, self.one_response)

    @property
    def _counts(self) -> dict[str, Any]:
        return {name: _plain(getattr(self, name)) for name in ("n_samples", "n_dropped")}

    @scoped
    def ols(self, *, intercept: bool = True, ridge: float = 0.0) -> OLSResult:
        """The regression of y on x, as `eigenfit.ols` would fit it from all the rows."""
        if not self._n_responses:
            raise ValueError("This summary has no response. Make it with moments(x, y).")
        intercept = check_flag("intercept", intercept)
        problem = self._problem(1 + intercept, center=intercept, with_y=True)
        fit = fit_problem(problem, intercept, ridge, "classical", stacklevel=4)
        df_resid = _plain(np.maximum(self.n_samples - to_numpy(fit.rank) - intercept, 0))
        return replace(fit, **self._counts, df_resid=df_resid, is_weighted=self.is_weighted)

    @scoped
    def pca(
        self,
        k: int | None = None,
        *,
        variance: float | None = None,
        center: bool = True,
        scale: bool = False,
        solver: Solver = "auto",
    ) -> PCAResult:
        """The principal components of x, as `eigenfit.pca` would find them from all the rows."""
        problem, samples = self._problem(2, center=center), int(np.max(self.n_samples))
        model = pca_of_problem(
            problem, k, variance, center=center, scale=scale, solver=solver, samples=samples
        )
        return replace(model, **self._counts)

    @scoped
    def covariance(self) -> Array:
        """The covariance matrix of x."""
        return covariance_of_problem(self._problem(2))

    def _repr(self) -> str:
        shape = f"variables={self.n_variables}, responses={self._n_responses}"
        return self._described(shape, lambda: f"n_samples={self.n_samples}")


def _plain(counts: Any) -> Any:
    """Counts in a form that no backend narrows to 32 bits."""
    return counts if np.ndim(counts) else int(counts)
