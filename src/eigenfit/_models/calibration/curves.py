"""The folds' errors as a curve over the candidates, and the rules that choose from it."""

from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._data import Problem
from eigenfit._data.diagnosis import out_of_range
from eigenfit._engine.backend import Array, namespace, to_numpy
from eigenfit._engine.linalg.matrices import beside, largest

from .folds import Folds, independent_rows

# An error under this share of a response's variance is that of an exact fit, but for rounding.
EXACT = 1e-12
# Sound models of like responses differ by some percent. One that neglects a response has this many
# times the error for it, or explains this much less of its variance.
WORSE_RMSE = 1.2
LOST_R2 = 0.05
# On n samples of noise, the best candidate's held-out R² seldom exceeds this over n.
CHANCE_R2 = 4


class FoldErrors(NamedTuple):
    """Weighted sums over the folds, with a row for each candidate. Each response is in its unit."""

    by_response: Array
    """Weighted by rows, where the next two count the folds equally."""
    averages: Array
    squares: Array
    """Two columns for the responses' average, in those units and in one unit for all. Then, if
    `each` was asked for, one for each response."""
    rows: Array
    weight: Array
    folds: Array

    @classmethod
    def of(
        cls, errors: Array, weights: Array, rows: Array, unit: Array, each: bool = False
    ) -> Self:
        """From mean squares, (folds, candidates, m), and the folds' two weights, (folds, 1, 1)."""
        xp = namespace(errors)
        folds, candidates, m = errors.shape
        errors = xp.where(weights > 0, errors, 0.0)
        averages = errors
        if m > 1:
            both = beside(xp.ones_like(unit).mT, (unit.mT / largest(unit)) ** 2) / m
            averages = xp.reshape(xp.reshape(errors, (-1, m)) @ both, (folds, candidates, 2))
            averages = beside(averages, errors) if each else averages

        def summed(values: Array, weights: Array) -> Array:
            sums = weights[:, :, 0].mT @ xp.reshape(values, (folds, -1))
            return xp.reshape(sums, (candidates, -1))

        moments = [summed(averages, weights), summed(averages * averages, weights)]
        moments = moments if m > 1 else [beside(column, column) for column in moments]
        counts = (rows, weights, xp.astype(weights > 0, weights.dtype))
        return cls(summed(errors, rows), *moments, *(xp.sum(part, axis=0) for part in counts))


class Curve(NamedTuple):
    """Mean squared errors on the host, with a row for each candidate."""

    by_response: np.ndarray
    """Over each response's variance."""
    mean: np.ndarray
    stderr: np.ndarray
    """Columns as in `FoldErrors`. The first decides, so that the responses' units do not."""
    unit: np.ndarray

    @classmethod
    def of(cls, errors: FoldErrors, unit: Array) -> Self:
        pooled, sums, squares, rows, weight, count = (to_numpy(a).astype(float) for a in errors)
        variance = np.maximum(squares / weight - (sums / weight) ** 2, 0)
        stderr = np.sqrt(variance / max(count.item() - 1, 1))
        return cls(pooled / rows, sums / weight, stderr, to_numpy(unit).astype(float)[0])

    def by_skill(self) -> Self:
        """With each response counting by its best R², so that noise cannot move the minimum."""
        each = self.mean[:, 2:]
        errors = self.stderr[:, 2:]
        if not (skills := np.maximum(1 - each.min(axis=0), 0)).any():
            return self
        mean = self.mean.copy()
        stderr = self.stderr.copy()
        mean[:, 0], stderr[:, 0] = (np.average(a, 1, skills) for a in (each, errors))
        return self._replace(mean=mean, stderr=stderr)

    def within_one_error(self) -> int:
        """The first candidate that is within one standard error of the best, for every response.

        On the average alone, the scatter of one response would excuse a poor fit of another.
        """
        limits = (self.mean + self.stderr)[self.mean[:, 0].argmin()]
        is_each = np.all(self.mean[:, 2:] <= limits[2:] + EXACT, axis=-1)
        return int(np.argmax((self.mean[:, 0] <= limits[0]) & is_each))

    def neglects_any(self, other: Self, candidate: int) -> bool:
        """Whether it predicts some response clearly worse there than `other` does."""
        own = self.by_response[candidate]
        others = other.by_response[candidate]
        return bool(np.any(own > np.minimum(WORSE_RMSE**2 * others + EXACT, others + LOST_R2)))

    def _chance_rmse(self, problem: Problem, folds: Folds, rows: float) -> np.ndarray:
        if folds.groups is not None and folds.groups.max() + 1 < len(folds.groups):
            y = np.nan_to_num(problem.source.host_responses() / self.unit)
            rows *= independent_rows(y, folds.groups) / len(y)
        return np.asarray(self.unit * np.sqrt(rows / (rows + CHANCE_R2)))

    def fields(
        self, problem: Problem, folds: Folds, rows: Array, judge: Self | None = None
    ) -> dict[str, Any]:
        """Those of a calibration. `judge` is the curve that decided, if it was another."""
        source = problem.source
        backend = source.backend
        unit = self.unit.max()
        precision = source.precision
        with np.errstate(all="ignore"):
            mse, stderr = (curve[:, 1] * unit * unit for curve in (self.mean, self.stderr))
        if self.mean.any() and not precision.tiny <= mse.max() <= precision.huge:
            raise out_of_range(backend.xp.finfo(source.dtype).bits)
        rmse = np.sqrt(self.by_response) * self.unit
        judge = judge or self
        arrays = {
            "cv_criterion": np.stack([judge.mean[:, 0], judge.stderr[:, 0]]),
            "_y_rms": self.unit,
            "cv_mse": mse,
            "cv_stderr": stderr,
            "cv_rmse": rmse[:, 0] if problem.one_response else rmse,
            "chance_rmse": self._chance_rmse(problem, folds, float(rows[0, 0])),
        }
        fields: dict[str, Any] = {
            name: backend.from_numpy(a, source.dtype) for name, a in arrays.items()
        }
        codes = folds.groups if folds.is_labelled else None
        fields["_folds"] = folds.rule or folds.splits.folds
        fields["_splits"] = None if folds.rule else folds.splits.labels.astype(np.int32)
        return fields | {"held_out": folds.description, "fold_codes": codes}
