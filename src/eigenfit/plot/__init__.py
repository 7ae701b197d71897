"""Plots of results from any backend. Each takes `ax=` and returns the axes it drew on."""

from ._pca import biplot, loadings, outliers, principal_axes, scores, scree
from ._regression import coefficients, cv_curve, fit, influence, predicted, qq, residuals

__all__ = [
    "biplot",
    "coefficients",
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
