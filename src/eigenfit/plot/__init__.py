"""Plots of results from any backend. Each takes `ax=` and returns the axes it drew on.

Beyond 10,000 points, one is drawn for each small cell and shaded by its count, so that outliers
stay visible.
"""

from ._fit import fit
from ._pca import biplot, correlations, loadings, outliers, principal_axes, scores, scree
from ._regression import coefficients, cv_curve, influence, predicted, qq, residuals

__all__ = [
    "biplot",
    "coefficients",
    "correlations",
    "cv_curve",
    "fit",
    "influence",
    "loadings",
    "outliers",
    "predicted",
    "principal_axes",
    "qq",
    "residuals",
    "scores",
    "scree",
]
