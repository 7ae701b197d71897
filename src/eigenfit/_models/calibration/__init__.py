"""Models judged on held-out rows: PCR, PLS and ridge, and outlier limits."""

from .outliers import OutlierLimits, outlier_limits
from .pcr import PCRResult, pcr
from .pls import PLSResult, pls
from .ridge import RidgeResult, ridge_cv

__all__ = [
    "OutlierLimits",
    "PCRResult",
    "PLSResult",
    "RidgeResult",
    "outlier_limits",
    "pcr",
    "pls",
    "ridge_cv",
]
