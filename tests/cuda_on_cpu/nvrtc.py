"""Compiling a kernel for a real device, with NVIDIA's own compiler."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.libraries import need


class Compiled(NamedTuple):
    log: str
    ptx: str
    """Empty if the source was refused."""

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.log)[1])

    @property
    def local_bytes(self):
        """What a thread keeps in memory for want of registers."""
        sizes = re.findall(r"(\d+) bytes (?:stack frame|spill)", self.log)
        assert sizes, self.log
        return sum(map(int, sizes))


@cache
def _compiler():
    root = Path(need("nvidia.cuda_nvrtc").__path__[0])
    ctypes.CDLL(next(root.glob("lib/libnvrtc-builtins.so.*")))
    own = Path(need("cupy").__file__).parent / "_core/include"
    folders = [Path(need("nvidia.cuda_runtime").__path__[0]) / "include", own]
    folders += own.glob("cupy/_cccl/*")
    return ctypes.CDLL(next(root.glob("lib/libnvrtc.so.*"))), [f"-I{path}" for path in folders]


def _text(nvrtc, program, what):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compiled(source, options, capability):
    """With the options that CuPy adds."""
    nvrtc, includes = _compiler()
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k", 0, None, None)
    options = [*options, *includes, f"--gpu-architecture=sm_{capability}", "-ftz=true"]
    options += ["--ptxas-options=-v", "--no-cache"]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    result = Compiled(
        _text(nvrtc, program, "ProgramLog"), "" if failed else _text(nvrtc, program, "PTX")
    )
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return result
