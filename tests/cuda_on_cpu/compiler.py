"""Compiling CuPy's kernels, and ours, for the host."""

import re
from functools import cache
from pathlib import Path

from .building import CACHE, HERE, build, digest, write

THRUST_NAMESPACE = """
#define THRUST_NAMESPACE_BEGIN namespace thrust {
#define THRUST_NAMESPACE_END }
"""
LINKING = ("-shared", "-Wl,-Bsymbolic", "-nostdlib", "-xc++", "-", "-lm", "-lc", "-lgcc_s", "-lgcc")

sources = {}
"""Each kernel's source as CuPy gave it, with its options for NVRTC."""


@cache
def _environment():
    """The folder for this version's kernels, and the options that give them `device.h`."""
    import cupy

    header = (HERE / "device.h").read_text(encoding="utf-8")
    folder = CACHE / digest(header, Path(__file__).read_bytes(), cupy.__version__)
    write(folder / "thrust/detail/config/namespace.h", THRUST_NAMESPACE)
    write(folder / "device.h", header)
    include = Path(cupy.__file__).parent / "_core/include"
    options = ("-w", "-fpermissive", "-fno-strict-aliasing", f"-I{include}", f"-I{folder}")
    # With the header compiled once, a kernel takes a tenth of a second.
    build(folder / "device.h.gch", None, *options, "-xc++-header", folder / "device.h")
    return folder, (*options, "-include", "device.h")


def _for_the_host(source):
    source = re.sub(r'#include [<"]cupy/.*', "", source)
    shared = r"\1 *\2 = (\1 *)dynamic_shared_memory;"
    source = re.sub(r"extern __shared__ (.+?) (\w+)\[\];", shared, source)
    threads = "LOOPING" if "CUPY_FOR" in source and "return;" not in source else "INDEPENDENT"
    threads = "SYNCHRONISED" if re.search(r"__sync|__shfl", source) else threads
    has_floats = int("CArray<float," in source or "typedef float" in source)
    for name in re.findall(r"__global__\s+void\s+(\w+)", source):
        fields = f"Unpacked<{name}>::call, Unpacked<{name}>::bytes, {threads}, {has_floats}"
        source += f'\nextern "C" {{ Kernel kernel_{name} = {{{fields}}}; }}'
    return source


def _compile(source, options=(), *_, **__):
    import cupy

    sources[source] = options
    folder, flags = _environment()
    module = cupy.cuda.function.Module()
    target = folder / f"{digest(source)}.so"
    module.load_file(str(build(target, _for_the_host(source), *flags, *LINKING)))
    return module


def install():
    import cupy

    cupy.cuda.compiler._compile_module_with_cache = _compile
