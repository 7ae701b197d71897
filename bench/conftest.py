"""Runs each benchmark in every chosen lane, and records the machine."""

import importlib.metadata
import os
import subprocess

import pytest
import threadpoolctl

import eigenfit as ef
from eigenfit._backend import LIBRARIES

from .lanes import Lane
from .race import Race
from .report import describe

PACKAGES = [
    *("eigenfit", "numpy", "scipy", "jax", "torch", "cupy-cuda12x", "cupy-cuda13x", "dask"),
    *("scikit-learn", "scikit-learn-intelex", "statsmodels", "dask-ml", "cuml"),
]


def pytest_sessionstart(session):
    """Published results must belong to a commit."""
    if "results" in str(session.config.getoption("benchmark_json")):
        command = ["git", "status", "--porcelain", "--", ".", ":!bench/results"]
        changes = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if changes:
            pytest.exit(f"Commit these changes before writing results:\n{changes}", 4)


def pytest_generate_tests(metafunc):
    if "lane" not in metafunc.fixturenames:
        return
    option = metafunc.config.getoption
    names = (option("backend") or ("cupy,jax,torch" if option("gpu") else "numpy")).split(",")
    if unknown := set(names) - set(LIBRARIES):
        pytest.exit(
            f"There is no backend {unknown.pop()!r}. Choose from {', '.join(LIBRARIES)}.", 4
        )
    marker = metafunc.definition.get_closest_marker("lanes")
    only = {} if marker is None else marker.kwargs
    lanes = [
        Lane(name, dtype, option("gpu"))
        for name in names
        for dtype in option("dtype").split(",")
        if name in only.get("backends", name) and dtype in only.get("dtypes", dtype)
    ]
    metafunc.parametrize("lane", lanes, ids=str)


def pytest_collection_modifyitems(config, items):
    """Leave out the benchmarks that have no lane, which pytest would report as skipped."""

    def has_lane(item):
        lane = getattr(item, "callspec", None) and item.callspec.params.get("lane")
        return not lane or isinstance(lane, Lane)

    items[:] = filter(has_lane, items)


@pytest.fixture
def race(benchmark, lane, request, capsys):
    if problem := ef.backends()[lane.name].problem:
        pytest.skip(problem)
    race = Race(benchmark, lane, request.config.getoption("quick"))
    yield race
    lane.release()
    if "contestants" in race.info and not race.quick:
        with capsys.disabled():
            print("\n   ", describe(race.info))


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config, machine_info):
    installed = {
        d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()
    }
    machine_info.pop("node", None)
    machine_info["versions"] = {name: installed[name] for name in PACKAGES if name in installed}
    machine_info["devices"] = {name: info.devices for name, info in ef.backends().items()}
    machine_info["kernels"] = ef.backends()["numpy"].kernels
    machine_info["cores"] = os.cpu_count()
    machine_info["blas"] = [
        {key: pool.get(key) for key in ("internal_api", "version", "architecture", "num_threads")}
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    ]
