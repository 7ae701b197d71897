"""`pls`: partial least squares regression."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, Unpack, cast, overload

import numpy as np

from eigenfit._core.eigen.axes import with_fixed_signs
from eigenfit._data import Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.frames import make_frame
from eigenfit._data.options import check_choice, check_count, check_flag, required
from eigenfit._engine.backend import (
    Array,
    Native,
    backend_of,
    check_fits,
    compiled,
    entry,
    or_on_host,
    roomiest,
)
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.factorisations import svd
from eigenfit._engine.linalg.matrices import count, largest, nonzero, ratio, safe_norm, total
from eigenfit._engine.linalg.precision import precision_for, widened
from eigenfit._engine.primitives.blocks import Projection, Standardisation
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.base import SMALL_ORDER
from eigenfit._models.affine import affine, projected
from eigenfit._models.distances import (
    Space,
    Statistic,
    block_contributions,
    block_distances,
    block_t2,
)
from eigenfit._models.hints import A, Count, HostData, Kept, NumPy, OnHost, on_rows
from eigenfit._models.one_sample import per_sample
from eigenfit._models.result import scoped, scoped_property, static, unwrapped

from .components import ComponentCalibration, ComponentOptions, choose_components, is_validated
from .folds import Splits
from .held_out import HeldOut
from .nipals import Components, Scaled, pls_components
from .outliers import limits_of, sample_codes
from .paths import Path, finished, plane_fields
from .pls_fits import Validation, fitted, held_out_on_rows, refitted
from .training import Training
from .validate import WIDE_COPIES, one_problem, relayed

# The products with the rows are BLAS's own, so it keeps its threads as it would for large matrices.
ORDER_FOR_BLAS = SMALL_ORDER + 1


def _to_scores(
    mean: DoubleWord, scale: Array, rotations: Array, deviations: Array | None
) -> Projection:
    """With their `deviations`, to scores of unit variance."""
    how = Standardisation(*mean, 1 / scale[..., None, :])
    return Projection(how, rotations if deviations is None else ratio(rotations, deviations))


def _scores_in_graph(x: Native, whiten: bool, *parts: Any) -> Native:
    _, _, mean, error, _, _, scale, rotations, deviations, k = parts
    deviations = deviations[..., :k] if whiten else None
    return projected(x, _to_scores(DoubleWord(mean, error), scale, rotations[..., :k], deviations))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PLSResult(ComponentCalibration[A]):
    """A partial least squares regression. Weights and loadings are for the scaled variables."""

    scale: A
    """The divisor of each variable: one without scaling, and for a constant variable."""
    # The rest has a last axis for every component that was found, of which k are in use.
    _all_weights: Native
    _all_rotations: Native
    _all_loadings: Native
    _all_y_loadings: Native
    # Of the scores.
    _all_deviations: Native
    # The part of the scaled responses' variance that each explains, in any common unit.
    _all_importances: Native
    _all_r2: Native
    _all_rmse: Native
    is_y_scaled: bool = static()
    """Whether the components were found for responses of unit variance."""

    _title = "Partial least squares"

    def _choice_notes(self, mean: np.ndarray | None) -> list[str]:
        note = "The responses were scaled: in their own units, the large ones crowd out the rest"
        return super()._choice_notes(mean) + [note] * (self.is_y_scaled and not self.is_scaled)

    @scoped_property
    def x_weights(self) -> A:
        """(..., p, k), orthonormal. The first of each column's largest entries is positive."""
        return cast(A, self._all_weights[..., : self.k])

    @scoped_property
    def x_rotations(self) -> A:
        """(..., p, k): from centred and scaled rows to their scores."""
        return cast(A, self._all_rotations[..., : self.k])

    @scoped_property
    def x_loadings(self) -> A:
        """(..., p, k): the slope of each variable on each score."""
        return cast(A, self._all_loadings[..., : self.k])

    @scoped_property
    def y_loadings(self) -> A:
        """(..., m, k): the same for the responses, in their own units."""
        return cast(A, self._all_y_loadings[..., : self.k])

    @scoped_property
    def rank(self) -> Native:
        """How many of the k components are not null, as those are once the fit is least squares."""
        return unwrapped(count(self._all_deviations[..., : self.k] > 0)[..., 0, 0])

    @scoped_property
    def vip(self) -> A:
        """Each variable's importance in the projection. Their squares average one."""
        shares = self._all_importances[..., : self.k]
        squares = total(self.x_weights**2 * shares, -1) / total(shares)
        return cast(A, self._backend.xp.sqrt(squares * self._n_predictors)[..., 0])

    def loadings(self) -> Any:
        """A frame with a row for each variable, a column for each component, and one for VIP."""
        fit = self._single("loadings()")
        keys = {"variable": list(fit._variable_names)}
        columns = {f"LV{i + 1}": column for i, column in enumerate(fit.x_loadings.T)}
        return make_frame(keys, columns | {"VIP": fit.vip}, self.labels.library)

    @scoped
    def with_k(self, k: Count) -> Self:
        """The model with another number of components, up to all that were found, and no limits."""
        found = self._all_weights.shape[-1]
        one = self._one_response
        k = check_count("k", k, 1, found, f"this fit found {found} components")
        rotations, loadings, scale = widened(
            (self._all_rotations, self._all_y_loadings, self.scale)
        )
        coef = rotations[..., :k] / scale[..., None] @ loadings[..., :k].mT
        means = widened(self._plane[1:])
        r2 = self._all_r2[..., k - 1 : k].mT
        fields = plane_fields(coef, *means, r2, self.coef.dtype, one)
        fields["rmse"] = self._all_rmse[..., 0 if one else slice(None), k - 1]
        fields = {name: unwrapped(array) for name, array in fields.items()}
        return replace(self, **fields, k=k, is_chosen=False, limits=None)

    @property
    def _scaled(self) -> Scaled:
        return Scaled(self.is_scaled, self.is_y_scaled)

    def _path_for(self, training: Training) -> Path:
        return pls_components(training, self._scaled, self.k).path

    def _errors_of_refits(self, source: Source, splits: Splits) -> HeldOut:
        found = held_out_on_rows(source, splits, self.k, self._scaled)
        return found or super()._errors_of_refits(source, splits)

    def _scores(self, whiten: bool) -> Projection:
        deviations = self._all_deviations[..., : self.k] if whiten else None
        return _to_scores(self._plane.x_mean, self.scale, self.x_rotations, deviations)

    @property
    def _graph_parts(self) -> tuple[Any, ...]:
        coef, x_mean, y_mean = self._plane
        of_scores = (self.scale, self._all_rotations, self._all_deviations, self.k)
        return self._one_response, coef, *x_mean, *y_mean, *of_scores

    @on_rows
    @affine(_scores_in_graph)
    @per_sample
    def transform(self, x: Any, *, whiten: bool = False) -> Native:
        """Scores, (..., n, k); with `whiten`, of unit variance. Null components score zero."""
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return rows.project(fit._scores(whiten))

    def _space_for(self, statistic: Statistic) -> Space:
        if statistic == "q":
            return Space(self._scores(False).how, self.x_rotations, self.x_loadings.mT)
        # The nearest orthonormal axes to the whitening ones, which for a PCA are its components.
        how, whitening, _ = self._scores(True)
        left, _, right = svd(whitening)
        return Space(how, whitening, (left @ right).mT)

    def _distances(self, x: Any, statistic: Statistic) -> Native:
        fit, rows = self._rows(x)
        with rows.backend.scope():
            if statistic == "t2":
                return rows.map(1, block_t2, fit._scores(True))[..., 0]
            return rows.map(1, block_distances, fit._space_for("q"), "q")[..., 0]

    @on_rows
    @per_sample
    def t2(self, x: Any) -> Native:
        """Hotelling's T² of each sample: its squared distance within the model, in variances."""
        return self._distances(x, "t2")

    @on_rows
    @per_sample
    def q(self, x: Any) -> Native:
        """Each sample's squared distance from the model, after any scaling."""
        return self._distances(x, "q")

    @on_rows
    @per_sample
    def contributions(self, x: Any, statistic: Statistic = "q") -> Native:
        """Each variable's part in each sample's "q" or "t2"; the parts add up to it."""
        statistic = check_choice("statistic", statistic, ("q", "t2"))
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return rows.map(rows.columns, block_contributions, fit._space_for(statistic), statistic)

    @or_on_host
    def with_limits(self, x: Any, y: Any, *, level: float = 0.95, groups: Any = None) -> Self:
        """This calibration with limits from its training rows: see `outlier_limits`."""
        fit, problem = self._training_rows(x, required(y))

        scaled = Scaled(self.is_scaled, self.is_y_scaled)

        def refit(
            folds: np.ndarray, is_used: np.ndarray
        ) -> Iterator[tuple[np.ndarray, Any, Array]]:
            with problem.solving(2, FILL_REMEDY, ORDER_FOR_BLAS):
                for some, training, found in refitted(problem, self.k, scaled, folds, is_used):
                    models = _result(problem, training, found, self.k, scaled)
                    yield some, models, models.x_loadings

        codes = sample_codes(problem, groups, self.fold_codes)
        limits = limits_of(problem, fit, fit._plane.x_mean.high[0, :], refit, level, codes)
        return replace(fit, limits=limits)._translated(problem.origin)


@overload
def pls(
    x: HostData,
    y: HostData,
    k: Count | Literal["cv"],
    *,
    backend: OnHost = ...,
    **options: Unpack[ComponentOptions],
) -> PLSResult[NumPy]: ...
@overload
def pls(
    x: HostData,
    y: Kept,
    k: Count | Literal["cv"],
    *,
    backend: None = ...,
    **options: Unpack[ComponentOptions],
) -> PLSResult[Kept]: ...
@overload
def pls(
    x: Kept,
    y: Any,
    k: Count | Literal["cv"],
    *,
    backend: None = ...,
    **options: Unpack[ComponentOptions],
) -> PLSResult[Kept]: ...
@overload
def pls(
    x: Any,
    y: Any,
    k: Count | Literal["cv"],
    *,
    backend: str | None = ...,
    **options: Unpack[ComponentOptions],
) -> PLSResult: ...
@entry
@or_on_host
def pls(
    x: Any,
    y: Any,
    k: Count | Literal["cv"],
    *,
    scale: bool = False,
    folds: Any = None,
    max_k: Count | None = None,
    backend: str | None = None,
) -> PLSResult:
    """Regress `y` on the `k` directions of `x` that covary most with it.

    Parameters
    ----------
    x : array or frame, (n, p)
        A row for each sample.
    y : array or frame, (n,) or (n, m)
        One response, or m of them.
    k : int or "cv"
        With "cv", cross-validate every number of components up to `max_k`, and take the smallest
        whose error is within one standard error of the best.
    scale : bool
        Whether to divide each variable and each response by its standard deviation, within each
        fold.
    folds : int, labels, "loo" or a scikit-learn splitter, optional
        A number of consecutive runs of rows; a label for each row, where rows with the same label
        are held out together; one row at a time; or a splitter or its splits. By default short
        runs of rows are dealt to ten folds in turn, and rows that are near copies in x stay
        together. With a whole k, the folds only report its error.
    max_k : int, optional
        By default 200, or as many as the smallest training set allows.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    PLSResult
        With `coef` in the original variables. Its `with_k` gives any smaller model.

    Notes
    -----
    Several responses share their components, as in NIPALS. It keeps both the weights and the scores
    orthogonal, so that at full k it is least squares.

    The components follow the responses with the largest numbers. So "cv" chooses k for responses
    of unit variance, and keeps them so if in their own units any is predicted clearly worse.

    References
    ----------
    Wegelin (2000). A survey of partial least squares (PLS) methods, with emphasis on the two-block
    case. University of Washington, technical report 371.

    Examples
    --------
    >>> fit = pls([[0, 1], [1, 0], [2, 2], [3, 1]], [1, 2, 6, 7], k=2)
    >>> print(fit.coef.round(9), fit.with_k(1).coef.round(2))
    [2. 1.] [2.08 0.76]
    """
    problem = open_problem(x, required(y), backend=backend, centred=True)
    scale = check_flag("scale", scale)
    problem.without_gradient("pls")
    ways = [Scaled(scale, scale)]
    if not is_validated(k, folds):
        return _of_fixed_k(problem, k, ways[0])._translated(problem.origin)
    if isinstance(k, str) and not scale and problem.source.responses > 1:
        # The responses' units shape the usual components, and so must not be left to choose k.
        ways.append(Scaled(x=False, y=True))
    problem = one_problem(problem, "Cross-validation")
    with problem.solving(3, FILL_REMEDY, ORDER_FOR_BLAS):
        near = relayed(problem)
        validation = Validation(near.source, ways)
        k, most, taken, validated, fields = choose_components(near, k, folds, max_k, validation)
        whole, found = validation.final(validated, taken, k, most)
        fit = replace(_result(problem, whole, found, k, ways[taken]), **fields)
    return fit._on(problem.source.backend)._translated(problem.origin)


def _of_fixed_k(problem: Problem, k: Any, scaled: Scaled) -> PLSResult:
    source = problem.source
    p = problem.source.columns
    if not source.is_concrete:
        raise TypeError("pls decides by the values, so it cannot be traced. Call it eagerly.")
    size = 8.0 * WIDE_COPIES * math.prod(source.batch) * p * min(p, source.rows)
    check_fits(roomiest(source.backend), size, f"PLS on {p:,} columns", "Select fewer, or use pcr.")
    with problem.solving(2, FILL_REMEDY, ORDER_FOR_BLAS):
        training, found = fitted(relayed(problem).source, k, scaled)
        fit = _result(problem, training, found, found.weights.shape[-2], scaled)
    return fit._on(source.backend)


@compiled
def _arrays(training: Training, found: Components) -> dict[str, Array]:
    """The fields that describe the components."""
    backend = backend_of(training.y)
    xp = backend.xp
    path = found.path
    n = training.n
    weights = with_fixed_signs(found.weights, precision_for(xp, training.dtype).sign_tie)
    # Each is negative where its component has been turned round.
    lengths = found.lengths * xp.sign(total(weights * found.weights, -1))
    inverses = ratio(xp.ones_like(lengths), lengths)
    loadings = xp.where(found.varies, training.covariances(found.scores) / found.x_scale, 0.0)
    explained = path.effects / found.y_scale
    spread = safe_norm(training.y, -2)
    unit = nonzero(spread)
    shares = (path.effects / xp.where(spread > 0, spread, xp.nan)) ** 2
    arrays = {
        "scale": found.x_scale[..., 0, :],
        "_all_weights": weights.mT,
        "_all_rotations": path.directions * found.x_scale.mT * lengths.mT,
        "_all_loadings": (loadings * inverses).mT,
        "_all_y_loadings": (path.effects * inverses).mT,
        "_all_deviations": found.lengths.mT * xp.sqrt(n / (n - 1)),
        "_all_importances": total((explained / nonzero(largest(abs(explained)))) ** 2, -1).mT,
        "_all_r2": xp.cumulative_sum(shares, axis=-2).mT,
        "_all_rmse": (xp.sqrt(path.mean_squares(found.scores.mT, training.y, unit)) * unit).mT,
    }
    return {name: backend.cast(array, training.dtype) for name, array in arrays.items()}


def _result(
    problem: Problem, training: Training, found: Components, k: int, scaled: Scaled
) -> PLSResult:
    fields = _arrays(training, found)
    one = problem.one_response
    p = found.weights.shape[-1]
    coef = found.path.directions[..., :k] @ found.path.effects[..., :k, :]
    means = training.mean.columns(slice(p)), training.mean.columns(slice(p, None))
    fields |= plane_fields(coef, *means, fields["_all_r2"][..., k - 1 : k].mT, training.dtype, one)
    fields["rmse"] = fields["_all_rmse"][..., 0 if one else slice(None), k - 1]
    options: dict[str, Any] = {"is_scaled": scaled.x, "is_y_scaled": scaled.y, "is_chosen": False}
    return PLSResult(
        **finished(fields, training),
        **options,
        k=k,
        fold_codes=None,
        _one_response=one,
        labels=problem.labels,
    )
