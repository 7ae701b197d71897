"""Principal component analysis, and what is done before and after one."""

from .choose import choose_k
from .fit import covariance, pca, pca_from_covariance
from .gaps import impute
from .outliers import OutlierLimits, outlier_limits
from .result import PCAResult

__all__ = [
    "OutlierLimits",
    "PCAResult",
    "choose_k",
    "covariance",
    "impute",
    "outlier_limits",
    "pca",
    "pca_from_covariance",
]
