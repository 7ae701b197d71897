"""What the estimators share: scikit-learn's checks, and following edited attributes."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar, cast

import array_api_compat
import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from eigenfit._data import open_problem
from eigenfit._data.arrays import Argument
from eigenfit._data.frames import Names, plain_pandas
from eigenfit._engine.backend import HOST, Backend, backend_of, refuse_tracked, to_numpy
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.primitives.blocks import Projection, Standardisation

from ._parameters import Allowed, check_parameters

Fit = TypeVar("Fit", bound=Callable[..., Any])
FLOATS = (np.float64, np.float32)
ATTRIBUTES = "an estimator's attributes (use its functions)"


def on_device(array: Any) -> bool:
    return bool(array_api_compat.is_array_api_obj(array)) and backend_of(array) is not HOST


def home(array: Any) -> Backend:
    return backend_of(array) if on_device(array) else HOST


def following(array: Any, X: Any) -> Any:
    """Targets or weights where X is, and in its float type, as scikit-learn has them."""
    if array is None or not on_device(X):
        return array
    backend = backend_of(X)
    dtype = X.dtype if X.dtype in (backend.xp.float32, backend.xp.float64) else None
    if not on_device(array):
        array = check_array(array, ensure_2d=False, ensure_all_finite=False)
    with backend.scope():
        if home(array) != backend:
            return backend.from_numpy(to_numpy(array), dtype)
        return array if dtype is None else backend.cast(array, dtype)


def like(array: np.ndarray, other: Any) -> Any:
    """`array` in the library and on the device of `other`."""
    return backend_of(other).from_numpy(array) if on_device(other) else array


def affine(rows: Any, mean: Any, matrix: np.ndarray, offset: Any) -> Any:
    """`(rows - mean) @ matrix + offset` from attributes that the user has set, where `rows` are."""
    source = open_problem(rows).source
    if source.columns != len(matrix):
        raise ValueError(
            f"X has {source.columns} features, but the estimator's attributes have {len(matrix)}."
        )
    if not matrix.shape[1]:
        return like(np.empty((int(source.rows), 0), matrix.dtype), rows)
    parts = (np.zeros((1, len(matrix))) + mean, matrix, np.zeros((1, matrix.shape[1])) + offset)
    with source.backend.scope():
        shift, *linear = (source.backend.from_numpy(a, source.dtype) for a in parts)
        return source.project(Projection(Standardisation(shift), *linear))


def _plain_floats(data: Any) -> tuple[np.ndarray | None, Names | None]:
    """The values and any names, of a NumPy array of floats or a pandas table of numbers."""
    values, names = plain[:2] if (plain := plain_pandas(data)) else (data, None)
    is_plain = type(values) is np.ndarray and values.dtype in FLOATS and values.size > 0
    return (values if is_plain else None), names


def as_precise_as(given: Any, rows: Any) -> Any:
    """The checked `rows`, marked with the columns that were float32 before scikit-learn's check."""
    is_double = isinstance(rows, np.ndarray) and rows.dtype == np.float64
    if not (is_double and hasattr(type(given), "dtypes")):
        return rows
    types = list(given.dtypes)
    singles = {dtype for dtype in set(types) if str(dtype).lower() == "float32"}
    if not singles:
        return rows
    eps = np.array([dtype in singles for dtype in types]) * SINGLE.eps
    return Argument("x", rows, "memory", HOST, eps=eps)


def checks_gaps(fit: Fit) -> Fit:
    """eigenfit finds NaN in its one pass, but its remedies are options that estimators lack."""

    @wraps(fit)
    def run(self: Any, X: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            return fit(self, X, y, *args, **kwargs)
        except ValueError as error:
            fault, has_gaps, _ = str(error).partition(" missing (NaN) ")
            if not has_gaps:
                raise
            raise ValueError(
                f"Input contains NaN: {fault} in one column. Drop those rows, or put an imputer "
                "before this estimator."
            ) from None

    return cast(Fit, run)


class Estimator(BaseEstimator):
    _allowed: ClassVar[Mapping[str, Allowed]] = {}

    def _checked(self, X: Any, y: Any = "no_validation", *, reset: bool, **checks: Any) -> Any:
        """scikit-learn's checks and bookkeeping; eigenfit's own cover arrays on a device."""
        for name, array in (("X", X), ("y", y)) if reset else ():
            refuse_tracked(array, name, ATTRIBUTES)
        if on_device(X) and X.ndim != 2:
            raise ValueError(f"Expected a 2D array, and X has {X.ndim} axes. Reshape your data.")
        if reset and (plain := self._checked_plainly(X, y)) is not None:
            return plain
        checks |= {"accept_sparse": ("csr", "csc"), "dtype": FLOATS}
        return validate_data(self, X, y, reset=reset, skip_check_array=on_device(X), **checks)

    def _checked_plainly(self, X: Any, y: Any) -> Any:
        """The same for a fit to ordinary floats, which it would outlast; or else `None`."""
        rows, names = _plain_floats(X)
        if rows is None or rows.ndim != 2:
            return None
        has_y = not (isinstance(y, str) and y == "no_validation")
        y = _plain_floats(y)[0]
        if has_y and (y is None or y.shape != rows.shape[:1] or not np.isfinite(y).all()):
            return None
        if names is not None and X.columns.inferred_type != "string":
            return None
        self.n_features_in_ = rows.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)
        return (rows, y) if has_y else rows

    def _start_fit(self) -> None:
        """Check the parameters, and forget a result that the new fit may not replace."""
        check_parameters(self, self._allowed)
        self.__dict__.pop("result_", None)

    def _placed_beside(self, X: Any) -> Self:
        """With Array API dispatch on, fitted arrays go to the library and device of X."""
        if get_config()["array_api_dispatch"] and on_device(X):
            for name, value in list(vars(self).items()):
                stays = name in ("alpha_", "best_score_") and not np.ndim(value)
                if name.endswith("_") and not stays and getattr(value, "dtype", None) in FLOATS:
                    setattr(self, name, like(np.asarray(value), X))
        return self

    def _result_for(self, X: Any) -> Any:
        """With dispatch on, the result follows attributes that have been moved to meet X."""
        if not get_config()["array_api_dispatch"]:
            return self.result_
        return self.result_._on(home(X))

    def _refuse_elsewhere(self, X: Any, attribute: Any, method: str) -> None:
        """With dispatch on, scikit-learn's estimators never copy X from one device to another."""
        is_dispatched = get_config()["array_api_dispatch"] and get_tags(self).array_api_support
        if is_dispatched and home(X) != home(attribute):
            raise ValueError(
                f"Inputs passed to {type(self).__name__}.{method}() must use the same namespace "
                "and device as those passed to fit(). Convert X, or turn array_api_dispatch off."
            )

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._checked(X, reset=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Regressor(RegressorMixin, MultiOutputMixin, Estimator):
    def _training_rows(self, X: Any, y: Any) -> tuple[Any, Any]:
        self._start_fit()
        # A scan for NaN beforehand would add half as much again to the time.
        checks = {"multi_output": True, "y_numeric": True, "ensure_all_finite": False}
        rows, y = self._checked(X, y, reset=True, **checks)
        if isinstance(y, np.ndarray) and not on_device(X):
            # scikit-learn works in the float type of X.
            y = y.astype(rows.dtype, copy=False)
        return as_precise_as(X, rows), following(y, X)

    def _keep(self, result: Any) -> Self:
        self.result_ = result
        self.coef_, self.intercept_ = self._attributes()
        return self

    def _attributes(self) -> tuple[np.ndarray, Any]:
        coef, intercept = (to_numpy(a).copy() for a in (self.result_.coef, self.result_.intercept))
        return coef.T, intercept[()] if getattr(self, "fit_intercept", True) else 0.0

    def predict(self, X: Any) -> Any:
        """Fitted values for the rows of X."""
        rows = self._new_rows(X)
        own = map(to_numpy, (self.coef_, self.intercept_))
        self._refuse_elsewhere(X, self.coef_, "predict")
        if hasattr(self, "result_") and all(map(np.array_equal, own, self._attributes())):
            # The result also knows the data's mean, which keeps digits under large offsets.
            return self._result_for(X).predict(rows)
        return self._edited_prediction(rows)

    def _edited_prediction(self, rows: Any) -> Any:
        coef = to_numpy(self.coef_)
        values = affine(rows, 0.0, np.atleast_2d(coef).T, to_numpy(self.intercept_))
        return values[..., 0] if coef.ndim == 1 else values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on these rows, averaged over the targets."""
        from sklearn.metrics import r2_score

        y, predicted, weights = (
            to_numpy(a) if on_device(a) else a for a in (y, self.predict(X), sample_weight)
        )
        return float(r2_score(y, predicted, sample_weight=weights))
