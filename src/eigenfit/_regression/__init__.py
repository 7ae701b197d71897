"""Linear regression: the fit, its result, and inference from it."""

from .fit import RankWarning, ols
from .result import OLSResult

__all__ = ["OLSResult", "RankWarning", "ols"]
