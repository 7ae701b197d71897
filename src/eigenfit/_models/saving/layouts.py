"""Between a result's fields and the values that are saved, which have the shapes that users see."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeAlias

from eigenfit._core.lstsq.fit import Fit, Span
from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._core.summary.triangle import Triangle
from eigenfit._engine.backend import Array, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._models.calibration.result import Calibration
from eigenfit._models.moments import Moments
from eigenfit._models.regression import OLSResult, PerResponseResult
from eigenfit._models.regression.means import Means
from eigenfit._models.regression.sandwich.solve import Robust
from eigenfit._models.regression.solution import About, Regression
from eigenfit._models.result import Result

Values: TypeAlias = dict[str, Any]

# The solvers hold every value as a matrix. Each of these takes one to its saved shape.
MATRIX = (...,)
ROW = (..., 0, slice(None))
COLUMN = (..., 0)
SCALAR = (..., 0, 0)
# The same for a matrix or a row whose columns are the responses, by whether there is only one.
BY_RESPONSE = {False: (MATRIX, ROW), True: (COLUMN, SCALAR)}

Shapes: TypeAlias = Mapping[str, tuple[Any, ...]]


def _saved(values: Values, shapes: Shapes) -> Values:
    return values | {
        name: None if values[name] is None else values[name][index]
        for name, index in shapes.items()
    }


def _as_matrices(values: Values, shapes: Shapes) -> Values:
    def restored(array: Array | None, index: tuple[Any, ...]) -> Array | None:
        axes = tuple(None if isinstance(part, int) else part for part in index)
        return tree_map(lambda value: value[axes], array)

    return values | {name: restored(values[name], index) for name, index in shapes.items()}


def own_values(result: Result) -> Values:
    """A private field is saved without its underscore."""
    return {field.name.lstrip("_"): getattr(result, field.name) for field in fields(result)}


def own_fields(kind: type[Result], values: Values) -> Values:
    """A field that is not among them takes its default."""
    names = (field.name for field in fields(kind))
    return {name: values[name.lstrip("_")] for name in names if name.lstrip("_") in values}


# Linear models


def _plane_shapes(one_response: bool) -> Shapes:
    matrix, row = BY_RESPONSE[one_response]
    return {"coef": matrix, "x_mean": ROW, "x_mean_error": ROW, "y_mean": row, "y_mean_error": row}


def _plane_values(plane: Hyperplane) -> Values:
    return dict(zip(_plane_shapes(False), (plane.coef, *plane.x_mean, *plane.y_mean), strict=True))


def _plane(values: Values) -> Hyperplane:
    means = (DoubleWord(values[name], values[f"{name}_error"]) for name in ("x_mean", "y_mean"))
    return Hyperplane(values["coef"], *means)


def _has_one_response(values: Values) -> bool:
    return bool(values["coef"].ndim == values["x_mean"].ndim)


def calibration_values(result: Calibration) -> Values:
    plane = _saved(_plane_values(result._plane), _plane_shapes(result._one_response))
    return own_values(result) | plane


def calibration_fields(kind: type[Result], values: Values) -> Values:
    one_response = _has_one_response(values)
    plane = _plane(_as_matrices(values, _plane_shapes(one_response)))
    return own_fields(kind, values | {"plane": plane, "one_response": one_response})


# Least squares

# The saved name of each part that has another.
FIT_NAMES = {"spread": "x_spread", "solver": "solver_code"}
SPAN_NAMES = ("span", "x_size", "rank_threshold")
ROBUST_NAMES = (
    *("robust_stderr", "wald", "score_factor", "shared_factor"),
    *("decided", "pivotal", "n_clusters", "lags"),
)
ABOUT_NAMES = {"intercept": "has_intercept"}


def _regression_shapes(one_response: bool) -> Shapes:
    row = BY_RESPONSE[one_response][1]
    numbers = ("has_constant", "rank", "root_weight", "log_weight", "rank_threshold")
    return {
        **_plane_shapes(one_response),
        **dict.fromkeys(("intercept", "r2", "residual_rms", "y_rms"), row),
        **dict.fromkeys(("x_spread", "x_size", "identified"), ROW),
        **dict.fromkeys((*numbers, "ridge", "n_clusters", "lags"), SCALAR),
        "decided": COLUMN,
    }


def regression_values(result: OLSResult) -> Values:
    solution = result._solution
    fit = solution.fit
    values = {FIT_NAMES.get(name, name): part for name, part in fit._asdict().items()}
    values |= _plane_values(solution._plane)
    values |= dict.fromkeys((*SPAN_NAMES, *ROBUST_NAMES))
    values |= zip(SPAN_NAMES, fit.span or (), strict=False)
    values |= zip(ROBUST_NAMES, solution.robust or (), strict=False)
    values |= {ABOUT_NAMES.get(name, name): part for name, part in solution.about._asdict().items()}
    values |= {"ridge": solution.wide_ridge, "prior": solution.prior, "absorbed": solution.absorbed}
    return _saved(values, _regression_shapes(solution.about.one_response))


def regression_fields(_: type[Result], values: Values) -> Values:
    one_response = _has_one_response(values)
    values = _as_matrices(values, _regression_shapes(one_response))
    span = None if values["span"] is None else Span(*(values[name] for name in SPAN_NAMES))
    robust = None
    if values["robust_stderr"] is not None:
        robust = Robust(*(values[name] for name in ROBUST_NAMES))
    values |= _plane(values)._asdict()
    values |= {"span": span, "workings": None, "one_response": one_response}
    solution = Regression(
        fit=Fit(*(values[FIT_NAMES.get(name, name)] for name in Fit._fields)),
        about=About(*(values[ABOUT_NAMES.get(name, name)] for name in About._fields)),
        robust=robust,
        absorbed=values["absorbed"],
        prior=values["prior"],
        wide_ridge=values["ridge"],
    )
    return {"_solution": solution}


def per_response_values(result: PerResponseResult) -> Values:
    return {"fits": result.fits}


def per_response_fields(_: type[Result], values: Values) -> Values:
    return {"_solution": values["fits"]._solution, "_responses": values["labels"].responses}


def means_values(result: Means) -> Values:
    return own_values(result) | {"fit": OLSResult(_solution=result._solution)}


def means_fields(kind: type[Result], values: Values) -> Values:
    return own_fields(kind, values | {"solution": values["fit"]._solution})


# Moments

TRIANGLE_SHAPES = {"mean": ROW, "mean_error": ROW, "weight": SCALAR}


def moments_values(summary: Moments) -> Values:
    factor, mean, weight = summary._whole
    parts = {"factor": factor, "mean": mean.high, "mean_error": mean.low, "weight": weight}
    return own_values(summary) | _saved(parts, TRIANGLE_SHAPES)


def moments_fields(kind: type[Result], values: Values) -> Values:
    parts = _as_matrices(values, TRIANGLE_SHAPES)
    mean = DoubleWord(parts["mean"], parts["mean_error"])
    return own_fields(kind, values | {"triangle": Triangle(parts["factor"], mean, parts["weight"])})
