"""The estimator checks that need Array API dispatch. `tests.sklearn_suite` turns it on."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import eigenfit.sklearn


@pytest.mark.parametrize("name", eigenfit.sklearn.__all__)
def test_check_estimator(name):
    results = check_estimator(getattr(eigenfit.sklearn, name)(), on_skip=None, on_fail=None)
    failed = [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    # Where there is no driver, scikit-learn's own look for a GPU raises.
    assert not [pair for pair in failed if "cudaErrorInsufficientDriver" not in str(pair[1])]
    assert any("array_api" in r["check_name"] and r["status"] == "passed" for r in results)
