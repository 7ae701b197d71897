"""Linear regression and PCA for any array library, on the device where the data already is."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._engine.backend import BackendInfo, backends
from ._models.calibration import (
    OutlierLimits,
    PCRResult,
    PLSResult,
    RidgeResult,
    outlier_limits,
    pcr,
    pls,
    ridge_cv,
)
from ._models.moments import Moments, moments
from ._models.pca import PCAResult, choose_k, covariance, impute, pca, pca_from_covariance
from ._models.regression import (
    Contrast,
    OLSResult,
    PerResponseResult,
    RankWarning,
    anova,
    compare,
    lm,
    ols,
)
from ._models.saving import load, save
from ._models.saving.pickles import _unpickled  # noqa: F401

__version__ = "0.2.0"

__all__ = [
    "BackendInfo",
    "Contrast",
    "Moments",
    "OLSResult",
    "OutlierLimits",
    "PCAResult",
    "PCRResult",
    "PLSResult",
    "PerResponseResult",
    "RankWarning",
    "RidgeResult",
    "anova",
    "backends",
    "choose_k",
    "compare",
    "covariance",
    "impute",
    "lm",
    "load",
    "moments",
    "ols",
    "outlier_limits",
    "pca",
    "pca_from_covariance",
    "pcr",
    "pls",
    "ridge_cv",
    "save",
]


if TYPE_CHECKING:
    from . import datasets as datasets
    from . import plot as plot
    from . import scanpy as scanpy
    from . import sklearn as sklearn
else:

    def __getattr__(name: str) -> ModuleType:
        """Import the modules that need optional libraries when they are first used."""
        if name in ("datasets", "plot", "scanpy", "sklearn"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
