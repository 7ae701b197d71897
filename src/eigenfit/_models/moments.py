"""`moments`: a summary of rows that merges exactly, for data that arrives in pieces."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Self, TypedDict, Unpack, cast, overload

import numpy as np

from eigenfit._core.eigen.axes import Axes, with_rank_at_most
from eigenfit._core.eigen.covariance import solve_covariance
from eigenfit._core.eigen.solve import Question, solve_axes
from eigenfit._core.lstsq.solve import is_small, needs_gram, solve_least_squares
from eigenfit._core.summary.solve import Summary, rows_behind
from eigenfit._core.summary.triangle import (
    Triangle,
    merge_in_stages,
    merge_triangles,
    summary_of,
    triangle_of,
)
from eigenfit._data import Origin, Problem, open_problem
from eigenfit._data.chunks import chunks_of, gathered, is_stream, joined
from eigenfit._data.diagnosis import DROP_REMEDY, out_of_range
from eigenfit._data.frames import listing
from eigenfit._data.options import check_flag
from eigenfit._engine.backend import (
    HOST,
    Array,
    Backend,
    DType,
    Native,
    T,
    backend_of,
    check_fits,
    compiled,
    eager,
    entry,
    leaves,
    merge_in_order,
    move,
    namespace,
    refuse_tracked,
    to_numpy,
    tree_map,
)
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import at_least, ratio, safe_norm, with_zero_rows
from eigenfit._engine.linalg.precision import SINGLE, precision_for, precision_of, widened
from eigenfit._engine.operators.plan import Costs, Solver
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._models.hints import A, Count, HostData, Kept, NumPy, OnHost

from .pca import PCAResult
from .pca.fit import check_covariance_fits
from .pca.request import VARIANCE_NEEDS_VALUES, most_components, requested_axes
from .pca.result import pca_result
from .regression import OLSResult
from .regression.fit import check_regression_fits, read_ridge, result_of
from .regression.solution import About, Regression
from .result import Record, mean_plus, on_host, placed_like, scoped, static, unwrapped

# A column's sum is known to this many roundings of its size.
TOTAL_ROUNDINGS = 100


class MomentsOptions(TypedDict, total=False):
    weights: Any
    missing: Literal["raise", "drop"]
    progress: bool


@overload
def moments(
    x: HostData,
    y: HostData | None = ...,
    *,
    backend: OnHost = ...,
    **options: Unpack[MomentsOptions],
) -> "Moments[NumPy]": ...
@overload
def moments(
    x: HostData,
    y: Kept,
    *,
    backend: None = ...,
    **options: Unpack[MomentsOptions],
) -> "Moments[Kept]": ...
@overload
def moments(
    x: Kept, y: Any = ..., *, backend: None = ..., **options: Unpack[MomentsOptions]
) -> "Moments[Kept]": ...
@overload
def moments(
    x: Any, y: Any = ..., *, backend: str | None = ..., **options: Unpack[MomentsOptions]
) -> "Moments": ...
@eager
def moments(
    x: Any,
    y: Any = None,
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
    backend: str | None = None,
    progress: bool = False,
) -> "Moments":
    """Summarise rows, so that they can be thrown away.

    Parameters
    ----------
    x : array, frame, or an iterable of chunks
        A generator or a `DataLoader` may yield each chunk as x, (x, y) or (x, y, weights).
    y : array or frame, (..., n) or (..., n, m), optional
        Responses, for `ols`.
    weights : array, (..., n), optional
        Relative precision of each row. A row of zero weight is left out.
    missing : {"raise", "drop"}
        What to do with rows that hold NaN or nulls.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for the chunks, or for a pass over one large x.

    Returns
    -------
    Moments
        Add them with `+` or `sum`, and then ask for `ols`, `pca` or `covariance`.

    Notes
    -----
    A summary is a mean and a triangular factor of the centred rows. Two merge by a QR
    decomposition, so any chunking and any order is as accurate as a QR solve of all the rows.
    Robust errors need the rows, so its fits have classical ones.

    References
    ----------
    Chan, Golub and LeVeque (1979). Updating formulae and a pairwise algorithm for computing sample
    variances. Stanford report STAN-CS-79-773.

    Examples
    --------
    >>> summary = moments([0, 1], [1, 3]) + moments([2, 3], [5, 7])
    >>> print(summary.ols().coef.round(12))
    [2.]
    """
    if not is_stream(x):
        return _of_rows(x, y, weights, missing=missing, backend=backend, progress=progress)
    if y is not None or weights is not None:
        raise ValueError("x is a stream of chunks, so let it yield (x, y) or (x, y, weights).")
    options: dict[str, Any] = {"missing": missing, "backend": backend}
    chunks = chunks_of(x, progress)
    first = next(chunks)
    chunks = chain([first], chunks)
    if _opened(*first, **options).source.backend.compiles:
        # Joining chunks would compile, so each is summarised where that is soonest done.
        return merge_in_order(Moments.__add__, (_of_rows(*chunk, **options) for chunk in chunks))
    problems = (_opened(*chunk, **options) for chunk in chunks)
    return merge_in_order(Moments.__add__, map(_joint_summary, gathered(problems)))


def _opened(x: Any, y: Any, weights: Any, **options: Any) -> Problem:
    return open_problem(x, y, weights=weights, chunk=True, centred=True, **options)


@entry
def _of_rows(x: Any, y: Any, weights: Any, **options: Any) -> "Moments":
    return _summary(_opened(x, y, weights, **options))


def _joint_summary(chunks: list[Problem]) -> "Moments":
    if len(chunks) > 1:
        # An error should name the place in its own chunk.
        with suppress(ValueError):
            return _summary(joined(chunks))
    return merge_in_order(Moments.__add__, map(_summary, chunks))


def _summary(problem: Problem) -> "Moments":
    source = problem.without_gradient("moments").source
    p = source.columns
    columns = p + source.responses
    size = 8 * columns * min(p + 1, source.rows)
    check_fits(source.backend, size, f"A summary of {columns:,} columns", "Use pca(x, k) instead.")
    # On a device that compiles, each small step would be a program of its own.
    source = source.relayed(columns**2) if source.backend.compiles else source
    with problem.solving(0, DROP_REMEDY):
        triangle, summary = triangle_of(source)
        tally = _if_known(summary.sums.tally, np.int64)
        found = Moments(
            _triangle=triangle,
            _log_weight=unwrapped(summary.sums.log_weight[..., 0, 0]),
            n_samples=unwrapped(tally[..., 0, 1]),
            n_dropped=unwrapped(tally[..., 0, 2]),
            _depth=unwrapped(np.ones(source.batch, np.int64)),
            _x_eps=_column_rounding(source, summary) + np.zeros((*source.batch, 1), np.float32),
            ok=unwrapped(summary.ok),
            labels=problem.labels,
            _n_variables=p,
            _one_response=problem.one_response,
            _is_weighted=source.data.weights is not None,
            _float_bits=int(source.backend.xp.finfo(source.dtype).bits),
        )
    return found._translated(problem.origin)._on(source.device)


def _if_known(array: Any, dtype: DType) -> Any:
    """On the host, whose numbers are wide enough for any count, unless it is being traced."""
    is_known = backend_of(array).is_concrete(array)
    return unwrapped(to_numpy(array).astype(dtype, copy=False)) if is_known else array


def _beside(tallies: T, backend: Backend) -> T:
    """All on the host, or if any is being traced, all on the `backend`."""
    if all(backend_of(array) is HOST for array in leaves(tallies)):
        return tallies
    return tree_map(backend.xp.asarray, tallies)


def _counted(a: Array, b: Array) -> Any:
    """A sum of counts. One that a device's integers cannot hold stays at their greatest."""
    return namespace(a).minimum(a, _greatest(a) - b) + b


def _greatest(counts: Array) -> int:
    return int(np.iinfo(backend_of(counts).numpy_type(counts.dtype)).max)


def _may_hold_whole_numbers(source: Source, summary: Summary) -> bool:
    """Whole numbers have a whole sum. Most float32 data has none, which saves a pass."""
    sums = summary.sums
    p = source.columns
    n, mean, squares = (to_numpy(a)[..., :p] for a in (summary.n, sums.mean.high, sums.squares))
    totals = n * mean
    sizes = np.hypot(n * mean, np.sqrt(n * squares))
    doubt = TOTAL_ROUNDINGS * np.finfo(mean.dtype).eps * sizes
    is_whole = abs(totals - np.round(totals)) <= doubt
    return source.data.weights is not None or not summary.units.are_plain or bool(is_whole.any())


def _column_rounding(source: Source, summary: Summary) -> Any:
    """What float32 left in each column. Once the rows are gone, exact ones cannot be told."""
    eps: np.ndarray = np.broadcast_to(source.x_eps, (1, source.columns))[0].copy()
    if source.is_coarse and not source.is_concrete:
        xp = source.backend.xp
        is_exact: Any = xp.reshape(source.exact_columns(), (-1, source.columns))
        return xp.where(
            xp.all(is_exact, axis=0), 0.0, source.backend.from_numpy(eps, summary.n.dtype)
        )
    if source.is_coarse and _may_hold_whole_numbers(source, summary):
        is_exact = to_numpy(source.exact_columns()).reshape(-1, source.columns)
        eps[is_exact.all(axis=0)] = 0
    return eps


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Moments(Record[A]):
    """An immutable summary of rows. Add summaries with `+` or `sum`, in any order."""

    n_samples: Any = on_host()
    """The rows of positive weight so far."""
    n_dropped: Any = on_host()
    """The rows that `missing="drop"` has left out."""
    # Of x and y. Floats here are the backend's widest.
    _triangle: Triangle
    # Further rows, where a trace has only float32: see `merge_in_stages`.
    _recent: Triangle | None = None
    _log_weight: Native
    # The longest chain of factorisations behind the triangle, which sets its rounding error.
    _depth: Any = on_host()
    # For each column of x: the rounding left by rows that came as float32, in root mean square.
    _x_eps: Any = on_host()
    _n_variables: int = static()
    _one_response: bool = static()
    _is_weighted: bool = static()
    # Of the data, and so of the results.
    _float_bits: int = static()

    def _cast(self, bits: int) -> Self:
        """Only what is computed from it changes type; its own floats stay the widest."""
        return replace(self, _float_bits=bits)

    def _in_float32(self) -> Self:
        """Its own floats too, for a backend that has nothing wider."""
        if not self._has_doubles():
            return self
        return replace(Record._cast(self, 32), _float_bits=32)

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        whole = self._whole
        return replace(self, _triangle=whole._replace(mean=change(whole.mean)), _recent=None)

    @property
    def _whole(self) -> Triangle:
        """Of all the rows."""
        if self._recent is None:
            return self._triangle
        with self._backend.scope():
            return merge_triangles(*widened((self._triangle, self._recent)), self._n_variables)

    def _on(self, target: Backend) -> Self:
        is_narrowed = self._float_bits == 32 and not target.has_float64
        return Record._on(self._in_float32() if is_narrowed else self, target)

    def _with_every_part(self) -> Self:
        """With all the rows that its factor can come to have, so that adding keeps its shapes."""
        factor = self._triangle.factor
        rows = min(factor.shape[-1], self._n_variables + 1)
        triangle = self._triangle
        recent = self._recent
        if factor.shape[-2] < rows:
            with self._backend.scope():
                triangle = triangle._replace(factor=with_zero_rows(factor, rows))
        if recent is None and precision_of(factor) is SINGLE:
            recent = tree_map(lambda array: placed_like(np.zeros(array.shape), array), triangle)
        return replace(self, _triangle=triangle, _recent=recent)

    @property
    def _tallies(self) -> tuple[Any, Any, Any, Any]:
        """`n_samples`, `n_dropped`, `_depth` and `_x_eps`, wherever a trace has left them."""
        if not namespace(self.ok).isdtype(self.ok.dtype, "bool"):
            raise TypeError(
                "This summary's arrays have been added or averaged, as psum and pmean do, which "
                "does not merge its rows. Use all_gather, and add the summaries with +."
            )
        counts = (_if_known(a, np.int64) for a in (self.n_samples, self.n_dropped, self._depth))
        return (*counts, _if_known(self._x_eps, np.float64))

    def _member(self, index: tuple[Any, ...]) -> Self:
        n, dropped, depth, eps = _beside(self._tallies, self._backend)
        # Formats 1 and 2 saved one depth and one rounding for a whole batch.
        tallies = (
            n,
            dropped,
            depth + 0 * n,
            eps + namespace(eps).zeros_like(n, dtype=eps.dtype)[..., None],
        )
        names = ("n_samples", "n_dropped", "_depth", "_x_eps")
        own = {name: unwrapped(array[index]) for name, array in zip(names, tallies, strict=True)}
        return replace(Record._member(self, index), **own)

    def _with_origin(self, origin: Origin) -> Self:
        parts = (origin.x + np.zeros(self._n_variables), origin.y + np.zeros(self._n_responses))
        return self._with_means(partial(mean_plus, origin=np.concatenate(parts)))

    @property
    def _n_responses(self) -> int:
        return self._triangle.factor.shape[-1] - self._n_variables

    def _check_alike(self, other: "Moments") -> None:
        def columns(summary: Moments) -> str:
            names = summary.labels.variables
            x = f"{summary._n_variables} unnamed" if names is None else listing(names)
            responses = summary.labels.responses
            y = f"{summary._n_responses} unnamed" if responses is None else listing(responses)
            return f"columns {x}, responses {y} and batch axes {tuple(summary.ok.shape)}"

        def layout(summary: Moments) -> tuple[Any, ...]:
            names = summary.labels.variables, summary.labels.responses
            return *names, summary._n_variables, tuple(summary._triangle.mean.high.shape)

        if layout(self) != layout(other):
            raise ValueError(
                f"These summaries cannot merge: one has {columns(self)}; the other has "
                f"{columns(other)}. Summarise the same columns in the same order."
            )
        mine = self._backend
        theirs = other._backend
        devices = {mine.device, theirs.device} - {None}
        if mine.xp is not theirs.xp or len(devices) > 1:
            raise TypeError(
                f"These summaries are on different backends or devices ({mine.name} and "
                f'{theirs.name}). Bring them together first, for example with .to("numpy").'
            )

    def __add__(self, other: "Moments") -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        self._check_alike(other)
        return self._merged(other)

    @entry
    @scoped
    def _merged(self, other: "Moments") -> Self:
        (n, dropped, depth, eps), others = _beside((self._tallies, other._tallies), self._backend)
        xp = namespace(eps)
        counts = [xp.astype(count[..., None], eps.dtype) for count in (n, others[0])]
        share = counts[1] / at_least(counts[0] + counts[1], 1.0)
        triangle, recent, is_merged = self._merged_triangles(other)
        return replace(
            self,
            _triangle=triangle,
            _recent=recent,
            _log_weight=self._log_weight + other._log_weight,
            n_samples=_counted(n, others[0]),
            n_dropped=_counted(dropped, others[1]),
            _depth=_counted(xp.maximum(depth, others[2]), xp.ones_like(depth) * is_merged),
            _x_eps=xp.sqrt((1 - share) * eps**2 + share * others[3] ** 2),
            ok=unwrapped(self.ok & other.ok),
            _is_weighted=self._is_weighted or other._is_weighted,
            _float_bits=max(self._float_bits, other._float_bits),
        )

    def _merged_triangles(self, other: "Moments") -> tuple[Triangle, Triangle | None, Any]:
        p = self._n_variables
        recent = tuple(part for part in (self._recent, other._recent) if part is not None)
        if not recent or self._backend.is_concrete(self.ok):
            return merge_triangles(*widened((self._whole, other._whole)), p), None, 1
        a, b = (summary._with_every_part()._triangle for summary in (self, other))
        heavy, light, is_due = merge_in_stages(*widened((a, b, recent)), p)
        return heavy, light, is_due[..., 0, 0]

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from zero."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _summary(self, min_rows: int, center: bool, with_y: bool, gram: bool) -> Summary:
        backend = self._backend
        n, _, depth, x_eps = _beside(self._tallies, backend)
        if backend_of(n).known_any(n < min_rows):
            raise ValueError(
                f"The summary has too few samples: {np.min(n)}, and at least {min_rows} are "
                "needed. Add more rows."
            )
        if with_y and backend_of(n).known_any(n == np.iinfo(np.int32).max):
            raise ValueError(
                "The summary has more rows than JAX's integers have counted, so a regression has "
                "no degrees of freedom. Enable x64, or add summaries outside jit."
            )
        xp = namespace(x_eps)
        p = self._n_variables
        factor, mean, weight = widened(self._whole)
        widest = backend.widest_float
        columns = slice(None if with_y else p)
        triangle = Triangle(factor[..., columns], mean.columns(columns), weight)
        count = move(xp.astype(n[..., None, None], x_eps.dtype), backend, widest)
        log_weight = backend.cast(self._log_weight[..., None, None], widest)
        # Independent roundings add in quadrature: the data's own, and each factorisation's.
        # A regression is solved in the widest float, and so has no other rounding than that.
        kept = precision_of(self._triangle.factor).eps
        own = at_least(
            x_eps, kept if with_y else max(kept, precision_for(backend.xp, self._dtype).eps)
        )
        of_merges = kept * xp.sqrt(xp.astype(depth[..., None] - 1, x_eps.dtype))
        own, of_merges = (move(eps[..., None, :], backend, widest) for eps in (own, of_merges))
        rounding = _rounding(Triangle(factor, mean, weight), own, of_merges, p)
        is_coarse = (
            backend_of(x_eps).known_any(x_eps > 0) if xp is HOST.xp else self._float_bits == 32
        )
        summary = summary_of(triangle, count, log_weight, rounding, is_coarse, p, center, gram)
        # Degrees of freedom need the true count, which a device's integers may have lost.
        is_counted = (n >= min_rows) & ((n < _greatest(n)) | (not with_y))
        ok = summary.ok & self.ok & move(xp.asarray(is_counted), backend)
        return summary._replace(ok=ok)

    @property
    def _longest(self) -> float:
        """The most rows in any member. Under tracing, the most that its factor may stand for."""
        n = self._tallies[0]
        rows = self._triangle.factor.shape[-2]
        at_most = rows if rows < self._n_variables else math.inf
        return int(np.max(n)) if backend_of(n) is HOST else at_most

    @property
    def _dtype(self) -> DType:
        return self._backend.xp.float32 if self._float_bits == 32 else self._backend.widest_float

    @contextmanager
    def _solving(self) -> Iterator[None]:
        if self._backend.is_concrete(self.ok) and not to_numpy(self.ok).all():
            raise ValueError(
                "This summary is not ok: a traced chunk held NaN, an infinity or a negative "
                'weight. Summarise that chunk eagerly to see where, or pass missing="drop".'
            )
        try:
            with self._backend.scope():
                yield
        except UnusableDataError:
            raise out_of_range(self._float_bits) from None

    @property
    def _counts(self) -> dict[str, Any]:
        n, dropped, *_ = self._tallies
        return {"n_samples": _plain(n), "n_dropped": _plain(dropped)}

    def ols(self, *, intercept: bool = True, ridge: float = 0.0) -> OLSResult[A]:
        """The regression of y on x, as `eigenfit.ols` would fit it from all the rows."""
        if not self._n_responses:
            raise ValueError("This summary has no response. Make it with moments(x, y).")
        intercept = check_flag("intercept", intercept)
        backend = self._backend
        p = self._n_variables
        batch = tuple(self.ok.shape)
        rows, columns = self._triangle.factor.shape[-2:]
        check_regression_fits(backend, batch, rows, p)
        with self._solving():
            refuse_tracked(ridge, "ridge", "a fit from moments")
            penalty = read_ridge(ridge, backend, batch)
            small = is_small(batch, rows, columns)
            gram = needs_gram(min(rows, self._longest), p)
            summary = self._summary(1 + intercept, intercept, True, gram)
            fit = solve_least_squares(summary, None, penalty, self._dtype, small)
            if backend.known_any(~fit.ok):
                raise UnusableDataError
            about = About(
                self.labels, self._one_response, intercept, self._is_weighted, "classical"
            )
            fit = fit._replace(**self._counts)
            solution = Regression.of(fit, about, None, penalty, self._longest)
            return result_of(solution, self.labels)

    def pca(
        self,
        k: Count | None = None,
        *,
        variance: float | None = None,
        center: bool = True,
        scale: bool = False,
        solver: Solver = "auto",
    ) -> PCAResult[A]:
        """The principal components of x, as `eigenfit.pca` would find them from all the rows."""
        center = check_flag("center", center)
        scale = check_flag("scale", scale)
        with self._solving():
            summary = self._summary(2, center, False, False)
            if variance is not None and not self._backend.is_concrete(summary.n):
                raise TypeError(VARIANCE_NEEDS_VALUES)
            costs = Costs.of_rows(rows_behind(summary, None, self._n_variables)[0])

            def solve(question: Question) -> Axes:
                axes = solve_axes(summary, None, question, scale=scale, dtype=self._dtype)
                return with_rank_at_most(axes, summary.n - int(center))

            most = most_components(self._longest, self._n_variables, center)
            axes = requested_axes(solve, costs, most, k, variance, solver)
            return replace(pca_result(axes, self.labels, False), **self._counts)

    def covariance(self) -> A:
        """The covariance matrix of x."""
        check_covariance_fits(self._backend, tuple(self.ok.shape), self._n_variables)
        with self._solving():
            return cast(A, solve_covariance(self._summary(2, True, False, True), None, self._dtype))

    def _repr(self) -> str:
        shape = f"variables={self._n_variables}, responses={self._n_responses}"
        return self._described(shape, lambda: f"n_samples={self.n_samples}")


@compiled
def _rounding(triangle: Triangle, own: Array, of_merges: Array, p: int) -> Array:
    """As a share of each column's size. Merging rounds only its spread, however far its mean is."""
    xp = namespace(own)
    spread = safe_norm(triangle.factor[..., :p], -2) / xp.sqrt(triangle.weight)
    return xp.hypot(own, of_merges * ratio(spread, xp.hypot(spread, triangle.mean.high[..., :p])))


def _plain(counts: Any) -> Any:
    """Counts in a form that no backend narrows to 32 bits."""
    return int(counts) if isinstance(counts, np.generic) else counts
