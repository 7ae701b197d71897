import os
import sys
from pathlib import Path

import numpy as np
import pytest

import eigenfit as ef

from . import cuda_on_cpu, libraries

os.environ.setdefault("MPLBACKEND", "Agg")
# Linux allows 65,530 by default.
MAX_MAPPINGS = 45_000


def pytest_generate_tests(metafunc):
    if "xp" not in metafunc.fixturenames:
        return
    option, marked = metafunc.config.getoption, metafunc.definition.get_closest_marker
    plain = libraries.plain_name
    names = [*(libraries.GPU if option("gpu") else libraries.CPU), libraries.LARGE]
    if marked("float32"):
        names += [name for name in libraries.WITHOUT_FLOAT64 if name.partition("-")[0] in names]
    if only := marked("backends"):
        names = [name for name in names if {name, plain(name)} & {*only.args}]
    if skipped := marked("not_on"):
        names = [name for name in names if not {name, plain(name)} & {*skipped.args}]
    if option("backend"):
        names = [name for name in names if name.partition("-")[0] in option("backend").split(",")]
    metafunc.parametrize("xp", names, indirect=True)


def pytest_runtest_teardown(item):
    """Each program that JAX compiles stays mapped, and a process crashes at Linux's limit."""
    maps = Path("/proc/self/maps")
    uses_jax = "jax" in item.nodeid and "jax" in sys.modules
    if uses_jax and maps.exists() and maps.read_bytes().count(b"\n") > MAX_MAPPINGS:
        sys.modules["jax"].clear_caches()


def pytest_collection_modifyitems(config, items):
    """Drop tests with no backend to run on, and with --gpu those that would not use one.

    Unless backends are named, libraries other than NumPy run those marked `everywhere`, and
    --rest the others.
    """

    def is_usual(item):
        name = getattr(item, "callspec", None) and item.callspec.params.get("xp")
        is_wanted = name in (None, "numpy") or bool(item.get_closest_marker("everywhere"))
        return is_wanted and not item.get_closest_marker("slow")

    def runs(item):
        if not item.path.is_relative_to(Path(__file__).parent) or item.path.parent.name == "scanpy":
            return True
        if "xp" not in getattr(item, "fixturenames", ()):
            return not config.getoption("gpu")
        name = item.callspec.params["xp"]
        # Compiling for each shape would take JAX past the time allowed on a GPU.
        too_slow = config.getoption("gpu") and "jax" in str(name)
        return isinstance(name, str) and (not too_slow or item.get_closest_marker("everywhere"))

    items[:] = filter(runs, items)
    if not (config.getoption("backend") or config.getoption("gpu")):
        items[:] = [item for item in items if is_usual(item) != config.getoption("rest")]


@pytest.fixture
def xp(request):
    """Converts NumPy data to one array library; each test runs once for each library."""
    with libraries.using(request.param, request.config.getoption("gpu")) as library:
        yield library


@pytest.fixture
def gpu():
    """CuPy on the host, where every call to the device is counted."""
    libraries.need_cupy()
    if not cuda_on_cpu.is_installed():
        pytest.skip("a real device keeps no counts")
    with libraries.using("cupy") as library:
        yield library


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("EIGENFIT_DATA", ""))
    if not (folder / "Spellman.csv").is_file():
        libraries.unavailable("EIGENFIT_DATA does not point to the reference data")
    return folder


@pytest.fixture(scope="session")
def penguins(data_folder):
    return ef.datasets.load_penguins()


@pytest.fixture(scope="session")
def spellman(data_folder):
    return ef.datasets.load_spellman()


@pytest.fixture(scope="session")
def gasoline(data_folder):
    table = np.loadtxt(data_folder / "gasoline.csv", delimiter=",", skiprows=1)
    return table[:, 1:], table[:, 0]


@pytest.fixture(scope="session")
def meats(data_folder):
    table = np.loadtxt(data_folder / "meats.csv", delimiter=",", skiprows=1)
    return table[:, :100], table[:, 101]
