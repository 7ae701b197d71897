"""What a file of today's format holds for each kind of result.

These names are the format, and the results' fields are not. A field that is renamed keeps its name
here through `Schema.fields`, and a new field with a default need not be listed. Any other change
needs a new `FORMAT` and a migration.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .._calibration import OutlierLimits, PCRResult
from .._moments import Moments
from .._pca import PCAResult
from .._regression import OLSResult
from .._result import Result

FORMAT = 2


class Schema(NamedTuple):
    kind: type[Result]
    arrays: str
    """Names separated by spaces. Each is an array, `None`, or another result."""
    static: str
    """The same for plain values, which go in the header."""
    fields: Mapping[str, str] = {}
    """The field that holds a saved value, where its name differs."""

    def field(self, name: str) -> str:
        return self.fields.get(name, name)


_HYPERPLANE = "ok coef intercept r2 x_mean x_mean_error y_mean y_mean_error n_samples"

SCHEMAS = {
    "Moments": Schema(
        Moments,
        "ok factor mean mean_error weight log_weight n_samples n_dropped depth x_eps",
        "n_variables one_response is_weighted float_bits",
    ),
    "OLSResult": Schema(
        OLSResult,
        f"{_HYPERPLANE} has_constant rank n_dropped df_resid n_clusters residual_rms y_rms "
        "x_spread whitener identified root_weight log_weight solver_code span x_size "
        "rank_threshold ridge robust_stderr wald score_factor decided pivotal",
        "cov_type has_intercept is_weighted",
    ),
    "OutlierLimits": Schema(OutlierLimits, "ok t2 q mean scale", "k level"),
    "PCAResult": Schema(
        PCAResult,
        "ok components explained_variance total_variance mean mean_error scale rank n_samples "
        "n_dropped solver_code",
        "variables",
    ),
    "PCRResult": Schema(PCRResult, f"{_HYPERPLANE} pca cv_mse cv_stderr", "k"),
}
