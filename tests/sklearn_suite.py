"""A pytest plugin that runs scikit-learn's own tests on eigenfit's estimators.

python -m tests.sklearn_suite [pytest's arguments]
"""

import os
import sys

import pytest

MODULES = (
    "sklearn.decomposition.tests.test_pca",
    "sklearn.linear_model.tests.test_base",
    "tests.sklearn_dispatch",
)
ACCEPTED = "scikit-learn refuses this, and eigenfit can do it"
EXPECTED_FAILURES = {
    "test_sparse_pca_solver_error": ACCEPTED,
    "test_n_components_mle_error": ACCEPTED,
    "test_raises_value_error_if_positive_and_sparse": ACCEPTED,
    "test_array_api_error_and_warnings_on_unsupported_params": ACCEPTED,
    "test_pca_validation": "it expects the limits and the name of a solver that eigenfit lacks",
    "test_pca_svd_solver_auto": "it reads a private attribute",
    "test_inplace_data_preprocessing": "eigenfit never writes to X",
    "test_pca_score": "it expects whitening to lower the likelihood, though the model is the same",
}


def pytest_configure():
    import sklearn.decomposition
    import sklearn.linear_model

    import eigenfit.sklearn

    sklearn.decomposition.PCA = eigenfit.sklearn.PCA
    sklearn.linear_model.LinearRegression = eigenfit.sklearn.LinearRegression


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := EXPECTED_FAILURES.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=False))


if __name__ == "__main__":
    # scikit-learn skips its Array API tests unless this is set before SciPy is imported.
    os.environ["SCIPY_ARRAY_API"] = "1"
    os.environ["SKLEARN_RUN_FLOAT32_TESTS"] = "1"
    options = ["-p", "tests.sklearn_suite", "-c", os.devnull, "-p", "no:cacheprovider"]
    options += ["-p", "no:zarr", "-q", "--disable-warnings"]
    sys.exit(pytest.main([*options, "--pyargs", *MODULES, *sys.argv[1:]]))
