"""Pointing CuPy's wrappers of the CUDA runtime and driver at `runtime.cpp`."""

import ctypes
import sys
import sysconfig

from .building import CACHE, HERE, build, digest

VERSION = 12090
PROPERTIES = {"name": b"CuPy on the host", "warpSize": 32}

# For each function of runtime.cpp, those of CuPy that it replaces.
RUNTIME = {
    "do_nothing": [
        *("_ensure_context", "deviceSynchronize", "eventDestroy", "eventSynchronize"),
        *("eventRecord", "streamSynchronize", "streamWaitEvent", "streamDestroy"),
    ],
    "zero": ["streamIsCapturing", "pointerGetMemoryType", "deviceCanAccessPeer"],
    "one": ["eventCreate", "eventCreateWithFlags"],
    "finished": ["eventQuery", "streamQuery"],
    "version": ["driverGetVersion", "runtimeGetVersion"],
    "major_version": ["_getCUDAMajorVersion"],
    "device_count": ["getDeviceCount"],
    "get_device": ["getDevice"],
    "set_device": ["setDevice"],
    "attribute": ["deviceGetAttribute"],
    "properties": ["getDeviceProperties"],
    "ordinary_memory": ["pointerGetAttributes"],
    "memory_info": ["memGetInfo"],
    "allocate": ["malloc", "hostAlloc"],
    "release": ["free", "freeHost"],
    "set_memory": ["memset", "memsetAsync"],
    "copy_memory": ["memcpy", "memcpyAsync"],
}
DRIVER = {
    "load_module": ["moduleLoad"],
    "find_kernel": ["moduleGetFunction"],
    "launch": ["launchKernel"],
    "do_nothing": ["moduleUnload"],
}


class Counters(ctypes.Structure):
    names = "launches waits traffic largest_upload largest_download most_for_a_block"
    _fields_ = [(name, ctypes.c_long) for name in names.split()]


counters = backwards = None


def install():
    global counters, backwards
    source = (HERE / "runtime.cpp").read_text(encoding="utf-8")
    options = ("-shared", f"-I{sysconfig.get_paths()['include']}", "-xc++", "-")
    path = build(CACHE / f"runtime-{digest(source, sys.version)}.so", source, *options)
    library = ctypes.PyDLL(path, mode=ctypes.RTLD_GLOBAL)
    library.set_device.restype = ctypes.py_object
    counters = Counters.in_dll(library, "counters")
    backwards = ctypes.c_bool.in_dll(library, "backwards")

    from cupy_backends.cuda.api import driver, runtime

    # CuPy's compiled modules call these through capsules, which they read as they are imported.
    for module, table in ((runtime, RUNTIME), (driver, DRIVER)):
        for ours, names in table.items():
            address = ctypes.cast(getattr(library, ours), ctypes.c_void_p)
            # Each version of CuPy has only some of them.
            for name in module.__pyx_capi__.keys() & names:
                capsule = ctypes.py_object(module.__pyx_capi__[name])
                ctypes.pythonapi.PyCapsule_SetPointer(capsule, address)

    # Its Python modules call them by name.
    runtime.getDevice, runtime.setDevice = library.get_device, library.set_device
    runtime.getDeviceCount = library.device_count
    runtime.getDeviceProperties = lambda device: PROPERTIES
    runtime.runtimeGetVersion = runtime.driverGetVersion = lambda: VERSION
    runtime.deviceSynchronize = lambda: None
