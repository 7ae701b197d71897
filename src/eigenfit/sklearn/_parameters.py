"""What scikit-learn documents for each parameter. Its own tables of these are private."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer_names


class ParameterError(ValueError, TypeError):
    """Both, as scikit-learn's is."""


class Allowed(NamedTuple):
    words: str
    test: Callable[[Any], bool]

    def __or__(self, other: "Allowed") -> "Allowed":
        return Allowed(f"{self.words}, or {other.words}", lambda v: self.test(v) or other.test(v))


def _named(*names: str) -> Allowed:
    return Allowed(", ".join(map(repr, names)), lambda v: isinstance(v, str) and v in names)


def _whole(least: int) -> Allowed:
    return Allowed(
        f"a whole number from {least}", lambda v: isinstance(v, Integral) and int(v) >= least
    )


def _below(limit: float) -> Allowed:
    words = f"a number between 0 and {limit}"
    return Allowed(words, lambda v: isinstance(v, Real) and 0 < float(v) < limit)


def _is_array(value: Any) -> bool:
    return (hasattr(value, "__len__") or hasattr(value, "shape")) and not np.isscalar(value)


def _is_folds(value: Any) -> bool:
    return (hasattr(value, "split") or isinstance(value, Iterable)) and not isinstance(value, str)


NONE = Allowed("None", lambda v: v is None)
FLAG = Allowed("True or False", lambda v: isinstance(v, bool | np.bool_))
ARRAY = Allowed("an array", _is_array)
SIZE = Allowed("a finite number from 0", lambda v: isinstance(v, Real) and 0 <= float(v) < math.inf)
STATE = NONE | _whole(0) | Allowed("a RandomState", lambda v: isinstance(v, np.random.RandomState))
SCORER = Allowed("a scorer or its name", lambda v: callable(v) or v in get_scorer_names())

LINEAR_REGRESSION = {
    **dict.fromkeys(("fit_intercept", "copy_X", "positive"), FLAG),
    "n_jobs": NONE | Allowed("a whole number", lambda v: isinstance(v, Integral)),
    "tol": SIZE,
}
RIDGE = {
    **dict.fromkeys(("fit_intercept", "copy_X", "positive"), FLAG),
    "alpha": SIZE | ARRAY,
    "max_iter": NONE | _whole(1),
    "tol": SIZE,
    "solver": _named("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"),
    "random_state": STATE,
}
RIDGE_CV = {
    **dict.fromkeys(("fit_intercept", "store_cv_results", "alpha_per_target"), FLAG),
    "alphas": ARRAY | _below(math.inf),
    "scoring": NONE | SCORER,
    "cv": NONE | _whole(2) | Allowed("a splitter or its splits", _is_folds),
    "gcv_mode": NONE | _named("auto", "svd", "eigen"),
}
PRINCIPAL_COMPONENTS = {
    **dict.fromkeys(("copy", "whiten"), FLAG),
    "n_components": NONE | _whole(0) | _below(1) | _named("mle"),
    "svd_solver": _named("auto", "full", "covariance_eigh", "arpack", "randomized"),
    "tol": SIZE,
    "iterated_power": _named("auto") | _whole(0),
    "n_oversamples": _whole(1),
    "power_iteration_normalizer": _named("auto", "QR", "LU", "none"),
    "random_state": STATE,
}


def check_parameters(estimator: object, rules: Mapping[str, Allowed]) -> None:
    for name, allowed in rules.items():
        if not allowed.test(value := getattr(estimator, name)):
            raise ParameterError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {allowed.words}. "
                f"Got {value!r} instead."
            )
