"""Options shared by the tests and the benchmarks."""

import os

# Three libraries share one GPU here, and JAX would otherwise reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    group = parser.getgroup("eigenfit")
    group.addoption("--backend", help="comma-separated backends to test or time")
    group.addoption("--dtype", default="float64,float32", help="float types to time")
    group.addoption("--quick", action="store_true", help="benchmarks: small, for correctness only")
    group.addoption("--gpu", action="store_true", help="run on CUDA, and fail if there is none")


def pytest_sessionstart(session):
    if session.config.getoption("gpu"):
        from tests.libraries import require_gpus

        require_gpus(session.config.getoption("backend"))
