"""Regressing covariates out of the variables before a PCA."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.lstsq.model import model_of
from eigenfit._core.lstsq.solve import least_squares
from eigenfit._core.summary.solve import summarise
from eigenfit._data import Labels, Problem, open_problem
from eigenfit._data.categories import coded_like
from eigenfit._data.coordinates import check_indexes
from eigenfit._data.levels import Levels
from eigenfit._data.problem import Fitted
from eigenfit._engine.backend import Array, Native, move, to_numpy
from eigenfit._engine.linalg.double_word import DoubleWord, narrow
from eigenfit._engine.linalg.factorisations import inverse_cholesky
from eigenfit._engine.linalg.matrices import diagonal_matrix, norm, ratio, root, total
from eigenfit._engine.linalg.precision import SINGLE, widened
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Projection, Standardisation
from eigenfit._engine.primitives.projection import weighted_rows
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.residual import Removed, less
from eigenfit._models.result import Record, mean_plus, static, unwrapped

# With less than this share of its variance left, a variable's residuals are measured directly.
NEARLY_EXPLAINED = 1e-2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Adjustment(Record):
    """The slopes of the variables on the covariates, whose names are `labels.variables`."""

    coef: Native
    """(c, p)."""
    mean: Native
    """Of the covariates."""
    _mean_error: Native
    _factors: tuple[Levels, ...] = static(())
    """Of the covariates that are categories, whose indicators come last."""

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        mean, error = change(DoubleWord(self.mean, self._mean_error))
        return replace(self, mean=mean, _mean_error=error)

    def _centred(self, covariates: Any, rows: Problem) -> Array:
        """New covariates less their fitted means, checked and placed beside their rows."""
        if covariates is None:
            raise ValueError(
                "This model regressed out covariates. Pass covariates= for these rows too."
            )
        count = self.coef.shape[0]
        source = rows.source.sized()
        labels = self.labels
        if self._factors:
            covariates = coded_like(covariates, labels.variables or (), self._factors)
        given = open_problem(
            covariates,
            model=Fitted(
                name="covariates",
                labels=labels,
                columns=count,
                batch=(),
                backend=self._backend,
                float_bits=64,
            ),
            centred=True,
        )
        check_indexes({"x": rows.index, "covariates": given.index})
        z = move(given.source.loaded_x(), source.backend, source.backend.widest_float)
        if source.batch or z.shape != (source.rows, count):
            raise ValueError(
                f"covariates has shape {tuple(z.shape)}. Pass {count} for each of the "
                f"{source.rows} rows of one matrix."
            )
        mean = DoubleWord(self.mean[None, :], self._mean_error[None, :])
        if given.origin is not None:
            mean = mean_plus(mean, -given.origin.x)
        return Standardisation(*widened(mean)).apply(z)

    def _repr(self) -> str:
        return f"Adjustment(covariates={self.coef.shape[0]})"


def regress_out(source: Source, names: Labels) -> tuple[Source, Adjustment, DoubleWord]:
    """For a source whose y holds the covariates: its residuals, the slopes, and the means of x."""
    source = source.sized().widened()
    backend = source.backend
    p = source.columns
    xp = backend.xp
    weights = source.host_weights(np.zeros(int(source.rows), bool))[0]
    given = source.host_responses()
    z = backend.from_numpy(given, backend.widest_float)
    column = None if weights is None else backend.from_numpy(weights[:, None], z.dtype)

    # 1. An orthonormal basis for the covariates, however dependent they are.
    eps = SINGLE.eps * (given.dtype == np.float32)
    of_z = replace(Source.of(z, xp.zeros_like(z[:, :1])).with_data(weights=column), x_eps=eps)
    model = model_of(least_squares(of_z, intercept=True, ridge=None), True)
    whiten = Projection(Standardisation(*model.plane.x_mean), model.whitener / model.spread.mT)
    basis = whiten.how.apply(z) @ whiten.matrix

    # 2. One pass gives every variable's products with it.
    summary = summarise(source.with_columns(y=basis), center=True, gram=False, min_rows=2)
    sums = summary.sums
    units = xp.ones_like(sums.squares) * summary.units.columns
    assert sums.xy is not None
    of_basis = of_z.with_data(x=basis, y=None)
    rows = of_basis.gather(weighted_rows, Standardisation()) / model.root_weight
    unused = backend.cast(total(abs(whiten.matrix), -2) == 0, basis.dtype)
    inverse = inverse_cholesky(cross(rows, rows) + diagonal_matrix(unused))
    effects = inverse.mT @ (sums.xy.mT / sums.weight / units[:, p:].mT)
    variance = (sums.squares / sums.weight)[:, :p]
    mean = summary.given_mean.columns(slice(p))
    loud = to_numpy(total(effects * effects, -2) > (1 - NEARLY_EXPLAINED) * variance)[0]
    spread = root(variance) / units[:, :p]
    coef = inverse @ effects / units[:, :p]
    left = root(variance - total(effects * effects, -2)) / units[:, :p]
    fitted = Removed(*mean, basis, coef, xp.ones_like(spread))
    source = source.with_data(y=None)

    # 3. A variable with only its rounding left is constant, and must not be scaled back up.
    rounding = source.rounding * xp.hypot(spread, mean.high)
    if loud.any():
        rest = summarise(less(source, fitted, loud), center=True, gram=False, min_rows=2)
        left = rest.given_spread
        arithmetic = summary.noise * norm(model.whitener) * spread
        kept = left > rank_threshold(rounding, z.shape[1]) + arithmetic
        fitted = fitted._replace(kept=backend.cast(kept, left.dtype))
        left = xp.where(kept, left, 0.0)
    residuals = replace(
        less(source, fitted, loud), x_eps=np.minimum(to_numpy(ratio(rounding, left)), 1)
    )

    high, low = narrow(model.plane.x_mean, source.dtype)
    slopes = backend.cast(whiten.matrix @ coef, source.dtype)
    labels = Labels(names.responses)
    adjustment = Adjustment(
        coef=slopes, mean=high[0, :], _mean_error=low[0, :], ok=unwrapped(summary.ok), labels=labels
    )
    return residuals, adjustment, narrow(mean, source.dtype)
