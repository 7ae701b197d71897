"""What a file of today's format holds for each kind of result.

These names are the format, and the results' fields are not: `layouts.py` goes between them. Any
change here needs a new `FORMAT` and a migration.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eigenfit._data.formula.design import Design
from eigenfit._data.levels import Levels
from eigenfit._models.calibration import OutlierLimits, PCRResult, PLSResult, RidgeResult
from eigenfit._models.moments import Moments
from eigenfit._models.pca import PCAResult
from eigenfit._models.pca.covariates import Adjustment
from eigenfit._models.regression import Contrast, OLSResult, PerResponseResult
from eigenfit._models.regression.absorbed import Absorbed
from eigenfit._models.regression.means import Means
from eigenfit._models.result import Result

from . import layouts
from .layouts import Values

FORMAT = 3


class Schema(NamedTuple):
    kind: type[Result]
    arrays: str
    """Names separated by spaces. Each is an array, `None`, or another result."""
    static: str
    """The same for plain values, which go in the header."""
    values: Callable[[Any], Values] = layouts.own_values
    """Those of a result."""
    fields: Callable[[type[Result], Values], Values] = layouts.own_fields
    """And back."""


_HYPERPLANE = "ok coef intercept r2 x_mean x_mean_error y_mean y_mean_error n_samples"
_CALIBRATION = (
    f"{_HYPERPLANE} rmse cv_mse cv_stderr cv_rmse cv_criterion chance_rmse y_rms fold_codes "
    "splits limits"
)

_AS_CALIBRATION = (layouts.calibration_values, layouts.calibration_fields)

# What brings back each static value that JSON does not hold as it is.
RESTORERS: Mapping[str, Callable[[Any], Any]] = {
    "design": Design.from_state,
    "factors": lambda states: tuple(map(Levels.from_state, states)),
    "folds": lambda folds: tuple(folds) if isinstance(folds, list) else folds,
    "grouping": Levels.from_state,
    "keys": Levels.from_state,
    "names": tuple,
    **dict.fromkeys(("shown", "held"), lambda items: tuple((k, tuple(v)) for k, v in items)),
}

SCHEMAS = {
    "Absorbed": Schema(
        Absorbed,
        "ok table links r2 y_rms constraint_slopes constraint_effects constraint_slack",
        "factors n_parameters n_singletons is_bound",
    ),
    "Adjustment": Schema(Adjustment, "ok coef mean mean_error", "factors"),
    "Contrast": Schema(
        Contrast,
        "ok estimate stderr fvalue pvalue df_resid",
        "df_tested names is_grouped keys compared",
    ),
    "Means": Schema(
        Means,
        "ok estimate stderr fvalue pvalue df_resid fit",
        "df_tested names is_grouped keys shown n_by held",
        layouts.means_values,
        layouts.means_fields,
    ),
    "Moments": Schema(
        Moments,
        "ok factor mean mean_error weight log_weight n_samples n_dropped depth x_eps",
        "n_variables one_response is_weighted float_bits",
        layouts.moments_values,
        layouts.moments_fields,
    ),
    "OLSResult": Schema(
        OLSResult,
        f"{_HYPERPLANE} has_constant rank n_dropped n_clusters residual_rms y_rms "
        "x_spread whitener identified root_weight log_weight solver_code span x_size "
        "rank_threshold ridge robust_stderr wald score_factor shared_factor decided pivotal lags "
        "absorbed prior",
        "cov_type has_intercept is_weighted cluster_ways grouping n_unlabelled design omits",
        layouts.regression_values,
        layouts.regression_fields,
    ),
    "OutlierLimits": Schema(
        OutlierLimits, "ok t2 q training_outliers outlier_statistics mean scale", "k level"
    ),
    "PCAResult": Schema(
        PCAResult,
        "ok components explained_variance total_variance mean mean_error scale rank n_samples "
        "n_dropped solver_code adjustment limits",
        "variables imputes",
    ),
    "PCRResult": Schema(
        PCRResult, f"{_CALIBRATION} pca", "held_out folds k is_scaled is_chosen", *_AS_CALIBRATION
    ),
    "PerResponseResult": Schema(
        PerResponseResult, "fits", "", layouts.per_response_values, layouts.per_response_fields
    ),
    "PLSResult": Schema(
        PLSResult,
        f"{_CALIBRATION} scale all_weights all_rotations all_loadings all_y_loadings "
        "all_deviations all_importances all_r2 all_rmse",
        "held_out folds k is_scaled is_y_scaled is_chosen",
        *_AS_CALIBRATION,
    ),
    "RidgeResult": Schema(
        RidgeResult,
        f"{_CALIBRATION} ridge penalties effective_df pca",
        "held_out folds is_scaled has_intercept is_weighted",
        *_AS_CALIBRATION,
    ),
}
