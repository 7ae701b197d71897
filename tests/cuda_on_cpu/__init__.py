"""Real CuPy without a GPU, and a count of what a call asks of the device.

CuPy's calls to the CUDA runtime go to `runtime.cpp`, the kernels that it generates are compiled
for the host by `compiler.py`, and LAPACK stands in for cuBLAS and cuSOLVER in `libraries.py`.
There are two devices. Nothing here shows time, streams, CUB or cuSOLVER's own rounding.
"""

import ctypes
import importlib.util
import os
import platform
import shutil
import sys
from typing import NamedTuple

from . import compiler, libraries, runtime


def is_possible():
    """Whether CuPy is installed, on a machine that can run this and has no driver of its own."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("g++"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return importlib.util.find_spec("cupy") is not None
    return False


def install():
    """For the whole process. It must come before CuPy is imported."""
    assert "cupy" not in sys.modules
    os.environ["CUPY_ACCELERATORS"] = ""
    runtime.install()
    libraries.install()
    compiler.install()


def is_installed():
    return runtime.counters is not None


class Cost(NamedTuple):
    launches: int
    """Kernels, library calls, and copies other than those down to the host."""
    waits: int
    """Copies down to the host."""
    traffic: int
    """The bytes of every operand, ignoring caches. One that a product repeats counts once."""
    largest_upload: int
    largest_download: int
    most_for_a_block: int
    """In bytes. The last is of the kernels whose threads work together, as in a reduction."""
    factorisations: list
    """The name and sizes of each."""


def cost(call):
    counters = runtime.counters
    ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
    libraries.factorisations.clear()
    call()
    counts = (getattr(counters, name) for name in Cost._fields[:-1])
    return Cost(*counts, list(libraries.factorisations))
