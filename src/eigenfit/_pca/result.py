"""The result of a principal component analysis."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from .._backend import Array, compiled, namespace
from .._input import Labels, Problem
from .._input.arrays import is_dask
from .._input.frames import make_frame
from .._input.options import check_choice, check_count
from .._kernels.axes import Axes
from .._kernels.blocks import Block
from .._kernels.matrices import ratio, root, total
from .._kernels.standardise import remainder_of
from .._report import Report
from .._result import Result, scoped, solver_name, static, unwrapped, variable_names
from .._solvers.eigenpairs import SOLVER_NAMES

Statistic = Literal["t2", "q"]


class _Subspace(NamedTuple):
    mean: Array
    mean_error: Array
    scale: Array
    components: Array
    variances: Array


def _contributions(block: Block, space: _Subspace, statistic: Statistic) -> Array:
    rows = (block.x - space.mean - space.mean_error) / space.scale
    if statistic == "t2":
        scores = rows @ space.components.mT
        return (ratio(scores, root(space.variances)) @ space.components) ** 2
    # With as many real components as variables, what is left is only rounding.
    spans_all = total(space.components**2) > rows.shape[-1] - 0.5
    return remainder_of(rows, space.components) ** 2 * namespace(rows).astype(
        ~spans_all, rows.dtype
    )


def _statistic(block: Block, space: _Subspace, statistic: Statistic) -> Array:
    return total(_contributions(block, space, statistic), -1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCAResult(Result):
    """Principal components. The result is frozen and holds no training rows."""

    components: Array
    """(..., k, p). The first `rank` rows are orthonormal, and any others are zero."""
    explained_variance: Array
    total_variance: Array
    mean: Array | None
    """Zero without centring, and `None` for a covariance matrix given without one."""
    mean_error: Array | None
    """What rounding took from `mean`; it keeps scores right under large offsets."""
    scale: Array
    """The divisor of each variable: one without scaling, and for a constant variable."""
    rank: Array
    """How many of the k components are not null."""
    n_samples: Array | None
    n_dropped: Array | None
    solver_code: Array
    variables: Literal["columns", "rows"] = static()

    @property
    @scoped
    def explained_variance_ratio(self) -> Array:
        """Each component's share of the total variance, kept or not."""
        return ratio(self.explained_variance, self.total_variance[..., None])

    @property
    def solver(self) -> str:
        """Either "eigh" or "krylov"; in a batch, "eigh" if any member needed it."""
        return solver_name(self.solver_code, SOLVER_NAMES, np.min)

    @property
    def _subspace(self) -> _Subspace:
        if self.mean is None or self.mean_error is None:
            raise ValueError(
                "This model came from a covariance matrix, so it does not know where the data is "
                "centred. Pass mean= to pca_from_covariance."
            )
        rows = (self.mean, self.mean_error, self.scale, self.explained_variance)
        mean, error, scale, variances = (row[..., None, :] for row in rows)
        return _Subspace(mean, error, scale, self.components, variances)

    def _rows(self, x: Any) -> tuple[Self, Problem]:
        return self._open(self.components, self.components.shape[-1], x, variables=self.variables)

    def _as_given(self, rows: Array) -> Array:
        if self.variables == "columns":
            return rows
        return rows.swapaxes(-1, -2) if is_dask(rows) else rows.mT

    def transform(self, x: Any, *, whiten: bool = False) -> Array:
        """Scores, (..., n, k); with `whiten`, of unit variance. Null components score zero."""
        model, problem = self._rows(x)
        with model._backend.scope():
            space = model._subspace
            axes = (space.components / space.scale).mT
            if whiten:
                axes = ratio(axes, root(space.variances))
            return problem.source.project(space.mean, axes, -space.mean_error @ axes)

    def inverse_transform(self, scores: Any, *, whiten: bool = False) -> Array:
        """The points that have these scores, in the original variables."""
        k = self.components.shape[-2]
        model, problem = self._open(self.components, k, scores, name="scores")
        with model._backend.scope():
            xp, space = model._backend.xp, model._subspace
            axes = space.components * space.scale
            if whiten:
                axes = axes * root(space.variances).mT
            origin = xp.zeros_like(space.variances)
            return model._as_given(problem.source.project(origin, axes, space.mean))

    def _per_sample(self, x: Any, statistic: Statistic) -> Array:
        model, problem = self._rows(x)
        with model._backend.scope():
            return problem.source.map(_statistic, model._subspace, statistic, width=1)[..., 0]

    def t2(self, x: Any) -> Array:
        """Hotelling's T² of each sample: its squared distance within the model, in variances."""
        return self._per_sample(x, "t2")

    def q(self, x: Any) -> Array:
        """Each sample's squared distance from the model, after any scaling."""
        return self._per_sample(x, "q")

    def contributions(self, x: Any, statistic: Statistic = "q") -> Array:
        """Each variable's part in each sample's "q" or "t2"; the parts add up to it."""
        check_choice("statistic", statistic, ("q", "t2"))
        model, problem = self._rows(x)
        with model._backend.scope():
            source = problem.source
            parts = source.map(_contributions, model._subspace, statistic, width=source.columns)
            return model._as_given(parts)

    def loadings(self) -> Any:
        """A frame with a row for each variable and a column for each component."""
        components = self._single("loadings()").components
        keys = {"variable": list(variable_names(self.labels, components.shape[1]))}
        columns = {f"PC{i + 1}": row for i, row in enumerate(components)}
        return make_frame(keys, columns, self.labels.library)

    def top_variables(self, component: int = 0, n: int = 10) -> Any:
        """A frame of the `n` largest loadings, by magnitude, of `components[component]`."""
        components = self._single("top_variables()").components
        why = f"components count from 0, and there are {len(components)}"
        loadings = components[check_count("component", component, 0, len(components) - 1, why)]
        top = np.argsort(-np.abs(loadings), kind="stable")[: check_count("n", n, 1, np.inf)]
        names = variable_names(self.labels, len(loadings))
        keys = {"variable": [names[j] for j in top]}
        return make_frame(keys, {"loading": loadings[top]}, self.labels.library)

    def summary(self) -> Report:
        """The variance of each component, as text that a notebook shows as HTML."""
        model = self._single("summary()")
        shares, (k, p) = model.explained_variance_ratio, model.components.shape
        names = variable_names(self.labels, p)
        tops = [str(names[abs(row).argmax()]) if row.any() else "" for row in model.components]
        samples = "" if model.n_samples is None else f"{model.n_samples} samples, "
        return Report.of(
            "Principal components",
            [
                f"{samples}{p} variables; total variance {model.total_variance:.6g}",
                f"Solver: {model.solver}",
            ],
            ["component", "variance", "share", "cumulative", "largest loading"],
            [
                [f"PC{i + 1}" for i in range(k)],
                model.explained_variance,
                shares,
                shares.cumsum(),
                tops,
            ],
        )

    def _repr_html_(self) -> str | None:
        return None if self.ok.ndim else self.summary()._repr_html_()

    def _repr(self) -> str:
        k, p = self.components.shape[-2:]

        def details() -> str:
            explained = float(self._backend.xp.sum(self.explained_variance_ratio))
            return f"rank={int(self.rank)}, explained={explained:.4g}"

        return self._described(f"k={k}, variables={p}", details)


@compiled
def _in_user_shapes(axes: Axes) -> dict[str, Array]:
    mean, tally = axes.mean, axes.tally
    return {
        "components": axes.components,
        "explained_variance": axes.variances[..., 0],
        "total_variance": axes.total_variance[..., 0, 0],
        "mean": None if mean is None else mean.high[..., 0, :],
        "mean_error": None if mean is None else mean.low[..., 0, :],
        "scale": axes.scale[..., 0, :],
        "rank": axes.rank[..., 0, 0],
        "n_samples": None if tally is None else tally[..., 0, 1],
        "n_dropped": None if tally is None else tally[..., 0, 2],
        "solver_code": axes.solver,
        "ok": axes.ok,
    }


def as_result(axes: Axes, labels: Labels, by_rows: bool) -> PCAResult:
    arrays = {name: unwrapped(array) for name, array in _in_user_shapes(axes).items()}
    return PCAResult(**arrays, labels=labels, variables="rows" if by_rows else "columns")
