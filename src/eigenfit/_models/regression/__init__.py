"""Linear regression: the fit, its result, and inference from it."""

from .compare import compare
from .deficiency import RankWarning
from .fit import ols
from .lm import lm
from .nested import anova
from .per_response import PerResponseResult
from .result import OLSResult
from .tested import Contrast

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
