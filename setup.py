"""The compiled kernels. They are optional: if they cannot be built, the install goes on."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("src/eigenfit/_engine/native/c")
# One build serves every Python from 3.11 on, except the free-threaded ones, whose objects differ.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "eigenfit._engine.native._kernels",
    sources=sorted(path.as_posix() for path in FOLDER.glob("*.c")),
    depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    # These follow the user's CFLAGS. Double-word arithmetic needs every rounding as written.
    extra_compile_args=["-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"],
    extra_link_args=["-pthread", "-fno-fast-math"],
    libraries=["m"],
    py_limited_api=STABLE_ABI,
    optional=True,
)
wheel = {"py_limited_api": "cp311"} if STABLE_ABI else {}
setup(ext_modules=[kernels], options={"bdist_wheel": wheel})
