"""Linear regression: the fit, its result, and inference from it."""

from .compare import compare
from .contrasts import Contrast
from .deficiency import RankWarning
from .fit import ols
from .lm import lm
from .nested import anova
from .per_response import PerResponseResult
from .result import OLSResult

__all__ = [
    "Contrast",
    "OLSResult",
    "PerResponseResult",
    "RankWarning",
    "anova",
    "compare",
    "lm",
    "ols",
]
