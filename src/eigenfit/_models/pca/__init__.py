"""Principal component analysis, and what is done before one."""

from .choose import choose_k
from .fit import covariance, pca, pca_from_covariance
from .gaps import impute
from .result import PCAResult

__all__ = ["PCAResult", "choose_k", "covariance", "impute", "pca", "pca_from_covariance"]
