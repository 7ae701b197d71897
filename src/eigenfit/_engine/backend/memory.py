"""How much of the host's memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

if os.name == "posix":
    import resource

# Stands in for the host's memory where the system does not report it.
AMPLE_MEMORY = 2**40
PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")
# The file that holds a control group's limit, by controller. Version 2 names no controller.
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _lines(path: Path) -> list[str]:
    """There are none where the system has no such file."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


@cache
def _container_limits() -> list[int]:
    """Those of the process's control groups, and of every group above them."""
    limits: list[int] = []
    for line in _lines(PROCESS / "cgroup"):
        _, controller, path = line.split(":", 2)
        if controller in LIMIT_FILES:
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                found = _lines(CGROUPS / controller / folder / LIMIT_FILES[controller])
                limits += [int(limit) for limit in found if limit.isdecimal()]
    return limits


def _mapped(field: str) -> int:
    sizes = (line.split()[1] for line in _lines(PROCESS / "status") if line.startswith(field))
    return 1024 * int(next(sizes, 0))


def _address_space_left() -> Iterator[int]:
    """Libraries and threads map gigabytes that they never touch, and these limits count them."""
    for kind, field in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield max(limit - _mapped(field), 0)


def host_memory() -> int:
    """The least of the machine's memory, its container's, and what `ulimit` leaves, in bytes."""
    if os.name != "posix":
        return AMPLE_MEMORY
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_container_limits(), *_address_space_left()])
