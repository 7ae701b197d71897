"""The memory that sizes are checked against: the machine's, a container's, and `ulimit`'s."""

import subprocess
import sys

import pytest

from eigenfit._engine.backend import HOST, memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

NO_LIMIT_V1 = 9223372036854771712
CONTAINERS = {
    "version 2, in its own namespace": ("0::/", {"memory.max": 10**8}),
    "version 2, limited from above": (
        "0::/job:7/step",
        {"job:7/memory.max": 10**8, "job:7/step/memory.max": "max", "other/memory.max": 1},
    ),
    "version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/job\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/job/memory.limit_in_bytes": 10**8,
            "memory/other/memory.limit_in_bytes": 1,
        },
    ),
    "version 1, mounted at its own group": (
        "4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 10**8},
    ),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_container_limits", memory._container_limits.__wrapped__)
    return tmp_path


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_limit_of_a_container(name, system):
    assert HOST.memory() > 10**8
    groups, limits = CONTAINERS[name]
    for path, content in {"cgroup": groups, **limits}.items():
        (system / path).parent.mkdir(parents=True, exist_ok=True)
        (system / path).write_text(f"{content}\n")
    assert HOST.memory() == 10**8


UNDER_A_LIMIT = """
import mmap, resource, sys
import numpy as np, pytest
import eigenfit as ef
from eigenfit._engine.backend import HOST, memory

def reserve(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

MB = 2**20
kind, field = getattr(resource, sys.argv[1]), sys.argv[2]
resource.setrlimit(kind, (memory._mapped(field) + 900 * MB, resource.getrlimit(kind)[1]))
taken = reserve(300 * MB)
left = HOST.memory()
assert abs(left - 600 * MB) < 10 * MB, left
reserve(left - 10 * MB).close()
with pytest.raises(OSError):
    reserve(left + 10 * MB)
with pytest.raises(ValueError, match="covariance matrix needs about"):
    ef.covariance(np.ones((3, 15_000)))
"""


@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize:"), ("RLIMIT_DATA", "VmData:")], ids=min)
def test_what_is_left_of_the_address_space(limit):
    command = [sys.executable, "-c", UNDER_A_LIMIT, *limit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
