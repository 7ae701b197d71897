"""`outlier_limits`: how large T² and Q may be for an ordinary new sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from eigenfit._core.summary.solve import summarise
from eigenfit._data import Problem, open_problem
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.options import check_count, check_share
from eigenfit._data.problem import Origin
from eigenfit._engine.backend import Array, Native, entry, or_on_host, to_numpy
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._models.hints import Count
from eigenfit._models.pca import PCAResult
from eigenfit._models.pca.fit import pca_of_problem
from eigenfit._models.replicates import find_replicates
from eigenfit._models.result import Record, on_host, static, unwrapped

from .folds import group_codes, independent_rows
from .held_out_distances import Refit, held_out_distances, weighted_out
from .training_outliers import find_training_outliers

# Up to this many samples or groups each is held out alone; beyond, a twentieth is hardly missed.
LEAVE_ONE_OUT_ROWS = 64
FOLDS = 20
# With this many held-out values beyond it, their own quantile is steady enough to be the limit.
ENOUGH_IN_TAIL = 5
# Tall data keeps the F limit while its mean held-out T² is within this share of what F expects,
# and so many or so few held-out samples would be beyond the limit with at least this chance.
F_TOLERANCE = 0.1
F_CHANCE = 0.02
# A sample is a known training outlier if both its statistics agree to this share of the limits,
# which allows for a model that has since been cast to float32.
SAME_SAMPLE = 1e-4
# The training rows have the model's mean to within this share of their spread, even in float32.
SAME_MEAN = 1e-3
# A note lists this many names.
MOST_LISTED = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutlierLimits(Record):
    """An ordinary new sample exceeds each limit with probability about `1 - level`."""

    t2: Native
    """The limit on Hotelling's T²."""
    q: Native
    """The limit on the squared distance from the model."""
    training_outliers: np.ndarray | None = on_host()
    """The positions of the training samples that lie far beyond the others when held out.

    They have no part in the limits. It is `None` in limits saved without it.
    """
    # Their T² and Q in the model of all the samples, (outliers, 2), by which they are recognised.
    _outlier_statistics: Native | None
    # Those of the model that the limits are for; `None` in limits saved without them.
    _mean: Native | None
    _scale: Native | None
    k: int = static()
    """The number of components that they are for."""
    level: float = static()
    """The share of ordinary samples within each."""

    def _with_origin(self, origin: Origin) -> Self:
        if self._mean is None:
            return self
        return replace(
            self, _mean=self._mean + self._backend.from_numpy(origin.x, self._mean.dtype)
        )

    def _recognises(self, t2: Native, q: Native, only_hidden: bool = False) -> Native:
        """Whether each sample is one of the training outliers."""
        is_known = t2 < 0
        t2_limit = float(self.t2)
        q_limit = float(self.q)
        known = (
            () if self._outlier_statistics is None else to_numpy(self._outlier_statistics).tolist()
        )
        for own_t2, own_q in known:
            if not only_hidden or (own_t2 <= t2_limit and own_q <= q_limit):
                same_t2 = abs(t2 - own_t2) <= SAME_SAMPLE * max(t2_limit, own_t2)
                same_q = abs(q - own_q) <= SAME_SAMPLE * max(q_limit, own_q)
                is_known = is_known | (same_t2 & same_q)
        return is_known

    def _flags(self, t2: Native, q: Native) -> Native:
        # A model bends towards an outlier in its training set, which may then be within the limits.
        is_within = (t2 <= float(self.t2)) & (q <= float(self.q))
        return ~is_within | self._recognises(t2, q, only_hidden=True)

    def _notes(self) -> list[str]:
        notes = [f"{100 * self.level:g}% limits: T² {self.t2:.6g}, Q {self.q:.6g}"]
        if self.training_outliers is not None and len(rows := self.training_outliers):
            which = f"row{'s' * (len(rows) > 1)} {listed([*map(str, rows)])}"
            notes.append(f"Training outliers, far from the rest when held out: {which}")
        return notes

    def _repr(self) -> str:
        shape = f"k={self.k}, level={self.level}"
        return self._described(shape, lambda: f"t2={float(self.t2):.6g}, q={float(self.q):.6g}")


def listed(names: list[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + f" and {more} more" * (more > 0)


@entry
@or_on_host
def outlier_limits(
    x: Any,
    k: Count,
    level: float = 0.95,
    *,
    scale: bool = False,
    groups: Any = None,
    variables: Literal["columns", "rows"] = "columns",
    backend: str | None = None,
) -> OutlierLimits:
    """Limits on `t2` and `q` for new samples, under the model `pca(x, k, scale=scale)`.

    Parameters
    ----------
    x : array or frame, (n, p)
        The training samples: one dense matrix in memory.
    k : int
        How many components.
    level : float
        The share of ordinary new samples that each limit should pass.
    scale : bool
        Whether to divide each variable by its standard deviation first.
    groups : labels, (n,), optional
        Samples with the same label, such as replicates, are held out together, and the limits are
        for a sample from a new group. By default those are the samples that are near copies.
    variables : {"columns", "rows"}
        With "rows", x is (p, n).
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    OutlierLimits
        With `t2`, `q` and `training_outliers`.

    Notes
    -----
    The limits are from samples held out of the fit, since a model lies closer to its own samples
    than to new ones, above all for wide data. If too few lie beyond the level, a limit is from a
    normal fit to their cube roots. For tall data the T² limit is from the F distribution, unless
    the held-out samples contradict it. Training samples that are grossly far from a model of the
    others are named in `training_outliers`, and have no part in the limits.

    References
    ----------
    Wilson and Hilferty (1931). The distribution of chi-square. Proceedings of the National Academy
    of Sciences 17, 684–688.

    Examples
    --------
    >>> limits = outlier_limits(np.random.default_rng(0).standard_normal((200, 5)), 2)
    >>> print(limits.t2.round(1))
    6.1
    """
    problem = open_problem(x, variables=variables, backend=backend, centred=True)
    problem = problem.whole_matrix("outlier_limits")
    with problem.solving(3, FILL_REMEDY):
        codes = sample_codes(problem, groups)
        k = _checked(k, problem, codes)
    model = pca_of_problem(problem, k, scale=scale, on_nan=FILL_REMEDY)
    limits = limits_of_pca(problem, replace(model, variables="columns"), scale, level, codes)
    return limits._translated(problem.origin)


def limits_of_model(model: PCAResult, problem: Problem, level: float, groups: Any) -> OutlierLimits:
    """For a PCA that is beside its training rows."""
    problem = problem.whole_matrix("with_limits")
    source = problem.source
    own = model._changed(variables="columns", limits=None)
    if model.adjustment is not None:
        raise ValueError(
            "with_limits does not combine with covariates. Fit a PCA of the residuals."
        )
    with problem.solving(3, FILL_REMEDY):
        summary = summarise(source.widened(), center=True, gram=False, min_rows=3)
        gaps = abs(to_numpy(summary.given_mean.high)[0] - to_numpy(model.mean))
        slack = SAME_MEAN * to_numpy(summary.given_spread)[0] + SINGLE.eps * abs(
            to_numpy(model.mean)
        )
        if (
            model.n_samples is None
            or source.rows != int(model.n_samples)
            or (np.any(gaps > slack) and not model._imputes)
        ):
            raise ValueError(
                "x is not the rows that this model was centred on. Limits need the training rows "
                "of a centred PCA without weights, less any that it dropped."
            )
        codes = sample_codes(problem, groups)
    return limits_of_pca(problem, own, bool(np.any(to_numpy(model.scale) != 1)), level, codes)


def sample_codes(
    problem: Problem, groups: Any = None, inherited: np.ndarray | None = None
) -> np.ndarray:
    """Which rows are held out together: by `groups`, the folds' labels, or else as replicates."""
    if groups is not None:
        return group_codes(groups, "groups", problem)
    with problem.source.backend.scope():
        return find_replicates(problem.source) if inherited is None else to_numpy(inherited)


def _folds(codes: np.ndarray) -> np.ndarray:
    return codes if codes.max() < LEAVE_ONE_OUT_ROWS else codes % FOLDS


def _fewest_training_rows(codes: np.ndarray) -> int:
    return len(codes) - int(np.bincount(_folds(codes)).max())


def most_held_out_components(problem: Problem, codes: np.ndarray) -> int:
    return min(_fewest_training_rows(codes) - 1, problem.source.columns)


def most_distinct_components(codes: np.ndarray) -> int:
    """The same if each group were one row."""
    return _fewest_training_rows(np.unique(codes)) - 1


def _checked(k: Count, problem: Problem, codes: np.ndarray) -> int:
    n = problem.source.rows
    p = problem.source.columns
    why = f"x has {n} samples of {p} variables, and some samples are held out"
    return check_count("k", k, 1, most_held_out_components(problem, codes), why)


def limits_of_pca(
    problem: Problem, model: PCAResult, scale: bool, level: float, codes: np.ndarray
) -> OutlierLimits:
    problem = replace(problem, source=problem.source.with_data(y=None))

    def refit(folds: np.ndarray, is_used: np.ndarray) -> Iterator[tuple[np.ndarray, Any, Array]]:
        for some, training in weighted_out(problem, folds, is_used):
            models = pca_of_problem(training, model.components.shape[0], scale=scale)
            yield some, models, models.components.mT

    # Given too few rows for k components, PCA makes the rest null.
    return limits_of(problem, model, model.mean, refit, level, codes, fewest_rows=2)


def limits_of(
    problem: Problem,
    model: Any,
    mean: Native,
    refit: Refit,
    level: float,
    codes: np.ndarray,
    fewest_rows: int | None = None,
) -> OutlierLimits:
    """For a model with `transform`, `t2`, `q`, `rank` and `scale`, and rows in these groups.

    `refit` needs `fewest_rows`, by default one more than there are components.
    """
    level = check_share("level", level)
    source = problem.source
    x = source.loaded_x()
    scores = to_numpy(model.transform(x, whiten=True))
    k = _checked(scores.shape[1], problem, codes)
    own = np.c_[to_numpy(model.t2(x)), to_numpy(model.q(x))]
    distances = partial(held_out_distances, problem, model.scale, refit)
    # The limits are for the model as it is, so these fits keep the outliers.
    held_out = distances(_folds(codes), np.ones(len(codes), bool))

    def judged(folds: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        sizes = np.bincount(folds, is_used)
        can_refit = sizes.sum() - sizes.max() >= (fewest_rows or k + 1)
        return distances(folds, is_used) if can_refit else held_out

    is_outlier = find_training_outliers(to_numpy(x), scores, own[:, 1], codes, judged)
    sound = held_out[~is_outlier]
    t2, q = (_upper_limit(values, codes[~is_outlier], level) for values in sound.T)
    if source.rows > source.columns:
        # Null components add nothing to T², so only the real ones count.
        real = scores[:, : max(1, int(model.rank))]
        t2 = _f_limit(real, codes, sound[:, 0], level) or t2

    with source.backend.scope():
        arrays = {
            name: unwrapped(source.backend.from_numpy(np.asarray(values), source.dtype))
            for name, values in (("t2", t2), ("q", q), ("_outlier_statistics", own[is_outlier]))
        }
    arrays |= {
        "_mean": mean,
        "_scale": model.scale,
        "training_outliers": np.flatnonzero(is_outlier),
    }
    return OutlierLimits(**arrays, k=k, level=level, ok=model.ok, labels=problem.labels)


def _f_limit(
    scores: np.ndarray, codes: np.ndarray, held_out: np.ndarray, level: float
) -> float | None:
    """Hotelling's limit, unless the `held_out` values of T² contradict it.

    It is for normal scores on given axes. On axes that were fitted to noise, new samples score low.
    """
    import scipy.special

    n, rank = scores.shape
    count = independent_rows(scores, codes)
    training = count * _fewest_training_rows(codes) / n
    if training <= rank + 2:
        return None
    df = count - rank
    limit = rank * (count + 1) / df * (n - 1) / n * scipy.special.fdtri(rank, df, level)
    expected = rank * (training + 1) / (training - rank - 2) * (n - 1) / n
    beyond = np.count_nonzero(held_out > limit)
    trials = len(held_out)
    as_few = scipy.special.bdtr(beyond, trials, 1 - level)
    as_many = scipy.special.bdtr(trials - beyond, trials, level)
    holds = abs(held_out.mean() / expected - 1) <= F_TOLERANCE and min(as_few, as_many) >= F_CHANCE
    return float(limit) if holds else None


def _upper_limit(values: np.ndarray, codes: np.ndarray, level: float) -> float:
    """What a value from one more group stays under with probability `level`."""
    import scipy.special

    roots = np.cbrt(values)
    n = independent_rows(roots[:, None], codes)
    if n * (1 - level) >= ENOUGH_IN_TAIL:
        return float(np.quantile(values, level, method="weibull"))
    # Each is nearly a multiple of a chi-squared variable, whose cube root is nearly normal
    # (Wilson and Hilferty), so the normal prediction limit applies to the cube roots.
    reach = scipy.special.stdtrit(n - 1, level) * np.sqrt(1 + 1 / n)
    return float(max(roots.mean() + reach * roots.std(ddof=1), 0.0) ** 3)
