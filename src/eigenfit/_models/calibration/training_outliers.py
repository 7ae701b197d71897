"""Which training samples are gross outliers, even if there are several alike.

Holding out one sample does not expose it while others like it stay in the fit. So the most outlying
samples are all set aside first, and those that a model of the rest explains are then let back in.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

# At least this share of the samples is taken to be sound. A spread is read up to this quantile,
# which follows a long tail but not outliers, and the samples beyond it are the first suspects.
SOUND_SHARE = 0.85
# An outlier's T² or Q is this many spreads above the median, or about ten standard deviations for
# normal scores. Sound samples with skewed concentrations go far beyond what chi-squared allows.
GROSS_SPREADS = 50
# Q over many variables can be nearly constant, so an outlier is also this many times the median.
LEAST_RATIO = 10
# A gross outlier shows under a rougher model than the limits need.
SCREENING_FOLDS = 10
# The verdict settles in two or three rounds, unless a borderline sample goes in and out.
MOST_ROUNDS = 6

# From each row's fold, and whether it may be fitted, to its held-out T² and Q, (n, 2).
Distances: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]


def find_training_outliers(
    x: np.ndarray, scores: np.ndarray, q: np.ndarray, codes: np.ndarray, distances: Distances
) -> np.ndarray:
    """Whether each row is one. `scores` and `q` are from the model of all the rows."""
    folds = codes % SCREENING_FOLDS
    levels = _rare_levels(x)
    is_aside = _suspects(x, scores, q)
    for _ in range(MOST_ROUNDS):
        # A rare category is no fault, but would look like one to a model that had seen none of it.
        unseen = levels[:, ~levels[~is_aside].any(axis=0)]
        t2, q = distances(folds, ~is_aside | unseen.any(axis=1)).T
        is_far = _is_far(t2) | _is_far(q)
        if not is_far.any() or np.array_equal(is_far, is_aside):
            break
        # An outlier that was in the fit may have vouched for suspects, so they stay out for now.
        is_aside = is_aside | is_far if np.any(is_far & ~is_aside) else is_far
    return np.asarray(is_far)


def _rare_levels(x: np.ndarray) -> np.ndarray:
    """For each variable with only two values, whether each row has the rarer."""
    is_high = x == x.max(axis=0)
    is_high = is_high[:, np.all(is_high | (x == x.min(axis=0)), axis=0)]
    return np.asarray(is_high ^ (is_high.mean(axis=0) > 0.5))


def _suspects(x: np.ndarray, scores: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The rows that stand out most: in a variable, on a component, or off the model."""
    outlyingness = np.max(
        [_outlyingness(part) for part in (x, scores, np.sqrt(q)[:, None])], axis=0
    )
    return np.asarray(outlyingness > np.quantile(outlyingness, SOUND_SHARE))


def _outlyingness(columns: np.ndarray) -> np.ndarray:
    """Each row's largest robust z-score, on a scale that does not grow with their number."""
    # Sorting along rows in memory takes a fraction of the time of a median down columns.
    variables = np.ascontiguousarray(columns.T)
    ordered = np.sort(variables)
    n = len(columns)
    medians = (ordered[:, (n - 1) // 2] + ordered[:, n // 2])[:, None] / 2
    return _in_spreads(_in_spreads(np.abs(variables - medians)).max(axis=0))


def _in_spreads(sizes: np.ndarray) -> np.ndarray:
    place = int(SOUND_SHARE * (sizes.shape[-1] - 1))
    spread = np.partition(sizes, place)[..., place, None]
    return np.asarray(sizes / np.where(spread > 0, spread, np.inf))


def _is_far(values: np.ndarray) -> np.ndarray:
    median, upper = np.quantile(values, [0.5, SOUND_SHARE], method="lower")
    return np.asarray(values > max(median + GROSS_SPREADS * (upper - median), LEAST_RATIO * median))
