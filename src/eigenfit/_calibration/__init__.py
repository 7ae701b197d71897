"""Models judged on held-out rows: principal component regression, and outlier limits."""

from .outliers import OutlierLimits, outlier_limits
from .pcr import PCRResult, pcr

__all__ = ["OutlierLimits", "PCRResult", "outlier_limits", "pcr"]
