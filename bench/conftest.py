"""Runs each benchmark in every chosen lane, and records the machine."""

import subprocess

import pytest

import eigenfit as ef
from eigenfit._bench import results
from eigenfit._bench.lanes import Lane
from eigenfit._engine.backend import LIBRARIES, backend_named

from .race import Referee
from .report import describe

PEERS = ("dask", "scikit-learn", "scikit-learn-intelex", "statsmodels", "dask-ml", "cuml")
PEERS += ("formulaic", "polars-ds", "pyfixest", "ikpls", "scanpy")

used_backends = set()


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
        f"{name}-{dtype}"
        for name in names
        for dtype in option("dtype").split(",")
        if name in only.get("backends", name) and dtype in only.get("dtypes", dtype)
    ]
    metafunc.parametrize("lane", lanes, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leave out the benchmarks that have no lane, which pytest would report as skipped."""

    def has_lane(item):
        lane = getattr(item, "callspec", None) and item.callspec.params.get("lane")
        return not lane or isinstance(lane, str)

    items[:] = filter(has_lane, items)


@pytest.fixture
def lane(request):
    name, dtype = request.param.split("-")
    if problem := ef.backends()[name].problem:
        pytest.skip(problem)
    backend = backend_named(name)
    backend = backend.on_fastest_device() if request.config.getoption("gpu") else backend
    backend.enable_float64()
    used_backends.add(backend)
    yield Lane(backend, dtype, request.config.getoption("quick"))
    backend.release_memory()


@pytest.fixture
def race(benchmark, lane, capsys):
    race = Referee(benchmark, lane)
    yield race
    if "contestants" in race.info and not race.quick:
        with capsys.disabled():
            print("\n   ", describe(race.info))


@pytest.hookimpl(optionalhook=True, trylast=True)
def pytest_benchmark_update_json(output_json):
    output_json["machine_info"] = results.machine(used_backends, (*results.PACKAGES, *PEERS))
