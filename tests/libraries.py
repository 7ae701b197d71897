"""The array libraries that the `xp` fixture runs each test on."""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import eigenfit as ef
from eigenfit._engine.backend import backend_of, to_numpy

# "jax" lends its eager calls to the host, and "-xla" keeps them in XLA.
CPU = ("numpy", "jax", "jax-xla", "torch", "strict", "cupy")
WITHOUT_FLOAT64 = ("jax-x32", "jax-x32-xla", "strict-no_float64")
# CuPy as it treats large problems: in many blocks, and with every step on the device.
LARGE = "cupy-large"
GPU = ("cupy", "jax", "torch")


def plain_name(name):
    """Without what says only how the library is run."""
    return name.removesuffix("-large").removesuffix("-xla")


def unavailable(reason):
    """Outsiders may lack a library or the data; CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(module):
    try:
        return __import__(module, fromlist=["_"])
    except ImportError:
        return unavailable(f"{module} is not installed")


def require_gpus(names):
    report = ef.backends()
    for name in names.split(",") if names else GPU:
        info = report[name]
        if not any(device.startswith(("cuda", "gpu")) for device in info.devices):
            reason = info.problem or f"its devices are {info.devices}"
            pytest.exit(f"--gpu found no GPU for {name}: {reason}", returncode=1)


@dataclass(frozen=True)
class Library:
    name: str
    convert: object

    def __call__(self, values, dtype=None):
        """`values` on this library's device. Lists become float64."""
        if values is None:
            return None
        dtype = dtype or (None if isinstance(values, np.ndarray) else np.float64)
        return self.convert(np.array(values, dtype=dtype))

    def holds(self, *arrays):
        """Whether the arrays are of this library and on its device."""
        sample = self(np.zeros(1, np.float32))
        home = backend_of(sample)
        return all(backend_of(a).xp is home.xp and a.device == sample.device for a in arrays)


@contextmanager
def jax_precision(x64):
    jax = need("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", x64)
    try:
        yield jax
    finally:
        jax.config.update("jax_enable_x64", before)


@cache
def _cupy_problem():
    return ef.backends()["cupy"].problem


def need_cupy():
    return unavailable(_cupy_problem()) if _cupy_problem() else need("cupy")


@contextmanager
def as_if_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eigenfit._engine.backend.MAX_RELAYED_VALUES", -1)
        patch.setattr("eigenfit._engine.backend._cupy.CupyBackend.block_values", 2**16)
        yield


@contextmanager
def with_jax(variant):
    with pytest.MonkeyPatch.context() as patch, jax_precision("x32" not in variant):
        if "xla" in variant:
            patch.setenv("EIGENFIT_KERNELS", "standard")
        yield


@contextmanager
def using(name, gpu=False):
    library, _, variant = name.partition("-")
    setting = nullcontext()
    if library == "numpy":
        convert = np.asarray
    elif library == "jax":
        convert, setting = need("jax.numpy").asarray, with_jax(variant)
    elif library == "torch":
        torch = need("torch")

        def convert(array):
            return torch.asarray(array, device="cuda" if gpu else "cpu")
    elif library == "strict":
        strict = need("array_api_strict")

        def convert(array):
            return strict.asarray(array, device=strict.Device(variant or "device1"))
    else:
        cupy = need_cupy()
        setting = as_if_large() if variant else setting

        def convert(array):
            # Where there are several devices, this is not the current one.
            with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
                return cupy.asarray(array)

    with setting:
        yield Library(plain_name(name), convert)


def host(value):
    return value.to("numpy") if hasattr(value, "labels") else to_numpy(value)


def assert_close(actual, expected, rtol=1e-12, atol=0.0):
    actual = host(actual)
    assert actual.shape == np.shape(expected) or np.ndim(expected) == 0
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def assert_digits(actual, printed):
    """Equal to every decimal that the string `printed` gives."""
    assert f"{float(actual):.{len(printed.partition('.')[2])}f}" == printed


def float_types(xp):
    """Those that the library has, each with the contract's tolerance for a regression."""
    single = [(np.float32, 1e-4)]
    return single if xp.name in WITHOUT_FLOAT64 else [(np.float64, 1e-10), *single]
