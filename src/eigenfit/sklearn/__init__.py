"""scikit-learn estimators over eigenfit's functions: change the import, keep the code.

Fitted attributes are NumPy arrays with scikit-learn's shapes, and `result_` is eigenfit's own
result. Array input from another library is fitted on its device.
"""

try:
    from sklearn import decomposition, linear_model
except ImportError as error:
    raise ImportError("eigenfit.sklearn needs scikit-learn: pip install scikit-learn.") from error

from ._calibration import PCR, PLSRegression
from ._decomposition import PCA
from ._linear import LinearRegression, Ridge, RidgeCV

__all__ = ["PCA", "PCR", "LinearRegression", "PLSRegression", "Ridge", "RidgeCV"]

# Pickles name a class by its module, and this one is its lasting home.
for _estimator in (PCA, PCR, LinearRegression, PLSRegression, Ridge, RidgeCV):
    _estimator.__module__ = __name__

# Some of scikit-learn's own code asks for a kind of estimator: RANSAC does for its defaults.
linear_model.LinearRegression.register(LinearRegression)
linear_model.Ridge.register(Ridge)
decomposition.PCA.register(PCA)
