"""Options shared by the tests and the benchmarks."""

import gc
import importlib.metadata
import importlib.util
import os
from pathlib import Path

import threadpoolctl

from eigenfit._engine.backend import share_devices

share_devices()


def pytest_addoption(parser):
    group = parser.getgroup("eigenfit")
    group.addoption("--backend", help="comma-separated backends to test or time")
    group.addoption("--rest", action="store_true", help="the tests that plain pytest leaves out")
    group.addoption("--passed", type=Path, help="leave out what passed in this log of pytest -rp")
    group.addoption("--dtype", default="float64,float32", help="float types to time")
    group.addoption("--quick", action="store_true", help="benchmarks: small, for correctness only")
    group.addoption("--gpu", action="store_true", help="run on CUDA, and fail if there is none")


def pytest_configure(config):
    if config.getoption("gpu"):
        # scikit-learn's Array API PCA, a peer, needs this before SciPy is imported.
        os.environ.setdefault("SCIPY_ARRAY_API", "1")
    if hasattr(config, "workerinput"):
        _share_the_machine()
    # Timings on the host must never pass for a GPU's.
    timing = any("bench" in Path(name).parts for name in config.args) and not config.getoption(
        "quick"
    )
    if not (timing or config.getoption("gpu")):
        from tests import cuda_on_cpu

        if cuda_on_cpu.is_possible():
            cuda_on_cpu.install()


def _share_the_machine():
    """Parallel runs check answers and time nothing: one thread each, and quick compilation."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1)
    # Tracing makes millions of objects, and looking among them for cycles is slow.
    gc.set_threshold(100_000)
    flags = "--xla_backend_optimization_level=0"
    # XLA aborts on a flag it does not know, and this one may not outlive its release.
    if importlib.util.find_spec("jaxlib") and importlib.metadata.version("jaxlib").startswith(
        "0.10."
    ):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)


def pytest_collection_modifyitems(config, items):
    if log := config.getoption("passed"):
        lines = set(log.read_text(encoding="utf-8").splitlines())
        items[:] = [item for item in items if f"PASSED {item.nodeid}" not in lines]


def pytest_sessionstart(session):
    if session.config.getoption("gpu"):
        from tests.libraries import require_gpus

        require_gpus(session.config.getoption("backend"))
