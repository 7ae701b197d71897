"""The data and the reference answers of `python -m eigenfit bench`, and what else these need."""

import importlib.util
import os
import tracemalloc
from pathlib import Path

import pytest

from eigenfit._bench.problems import (  # noqa: F401
    SPELLMAN_GENES,
    centred,
    each_error,
    factor_data,
    norm_error,
    response,
    slopes,
    spellman,
    top_eigenvalues,
    top_variances,
)


def installed(module):
    return importlib.util.find_spec(module) is not None


def read(name, **options):
    import pandas as pd

    path = Path(os.environ.get("EIGENFIT_DATA", "")) / name
    if not path.is_file():
        pytest.skip(f"{name} is not in EIGENFIT_DATA")
    return pd.read_csv(path, **options)


def peak_allocation(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
