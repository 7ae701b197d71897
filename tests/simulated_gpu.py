"""An array library on NumPy that behaves like CuPy on a GPU that is not the current one.

It counts host waits and transfers, refuses conversion to NumPy, refuses to compute unless its
device has been selected, and returns finite garbage from a factorisation that fails.
"""

import operator
import threading
from collections import Counter
from contextlib import contextmanager

import array_api_compat.numpy as host
import numpy as np

from eigenfit._backend import Backend
from eigenfit._backend import Library as Registration

REGISTRATION = Registration(__name__, "SimulatedBackend", "nothing")
# Functions that make a real GPU report a size to the host, or that touch no device.
WAITING = {"nonzero", "unique_values", "unique_inverse"}
ON_HOST = {"finfo", "isdtype", "result_type", "broadcast_to"}

events = Counter()
sizes = {"upload": [], "download": []}
_state = threading.local()


def reset():
    events.clear()
    for transfers in sizes.values():
        transfers.clear()


def _unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    return value.values if isinstance(value, DeviceArray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return DeviceArray(value) if isinstance(value, np.ndarray | np.generic) else value


def _launch(function, *args, **options):
    if not getattr(_state, "selected", 0):
        raise RuntimeError("computed on a device that is not the current one")
    with np.errstate(all="ignore"):
        return _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in options.items()}))


class DeviceArray:
    __module__ = "simulated"
    __array_ufunc__ = None
    device = "gpu:1"

    def __init__(self, values):
        self.values = np.asarray(values)

    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    dtype = property(lambda self: self.values.dtype)
    mT = property(lambda self: DeviceArray(self.values.mT))

    def __array_namespace__(self, api_version=None):
        return namespace

    def __array__(self, *args, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return DeviceArray(self.values[_unwrap(key)])

    def __reduce__(self):
        return _wrap, (self.values,)

    def _read(self, kind):
        events["wait"] += 1
        return kind(self.values)

    def __bool__(self):
        return self._read(bool)

    def __int__(self):
        return self._read(int)

    def __float__(self):
        return self._read(float)


def _method(function, reflected=False):
    return lambda *args: _launch(function, *(args[::-1] if reflected else args))


OPERATORS = "add sub mul truediv floordiv pow mod matmul and or lt le gt ge eq ne neg abs invert"
for _name in OPERATORS.split():
    _function = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", _method(_function))
    setattr(DeviceArray, f"__r{_name}__", _method(_function, reflected=True))


def _silently(function):
    def factorise(matrices, **options):
        try:
            result = function(matrices, **options)
        except np.linalg.LinAlgError:
            if matrices.ndim > 2:
                return np.stack([factorise(matrix, **options) for matrix in matrices])
            result = np.full_like(matrices, np.nan)
        garbage = np.eye(matrices.shape[-1], dtype=matrices.dtype) * 0.9 + 0.01
        return np.where(np.isfinite(result).all(axis=(-2, -1), keepdims=True), result, garbage)

    return factorise


class _Namespace:
    def __init__(self, module):
        self.__name__, self._module = "simulated", module

    def __getattr__(self, name):
        if name.startswith("__") and name != "__array_namespace_info__":
            raise AttributeError(name)
        member = getattr(self._module, name)
        if name == "linalg":
            return _Namespace(member)
        if name in ("finfo", "isdtype") or isinstance(member, type) or not callable(member):
            return member
        function = _silently(member) if name in ("cholesky", "inv") else member

        def call(*args, **options):
            options.pop("device", None)
            events["wait"] += name in WAITING
            if name in ON_HOST:
                return _wrap(function(*_unwrap(args), **options))
            return _launch(function, *args, **options)

        return call


namespace = _Namespace(host)


class SimulatedBackend(Backend):
    max_eigh_order = 25_000
    accelerator = True
    widest_float = np.float64
    block_values = 2**16

    @classmethod
    def of(cls, array):
        return cls.default()

    @classmethod
    def default(cls):
        return cls(namespace, DeviceArray.device)

    def devices(self):
        return [self.device]

    def from_numpy(self, array, dtype=None):
        sizes["upload"].append(array.size)
        return DeviceArray(np.array(array, dtype=dtype or array.dtype.newbyteorder("=")))

    def to_numpy(self, array):
        events["wait"] += 1
        sizes["download"].append(array.values.size)
        return array.values.copy()

    @contextmanager
    def scope(self):
        _state.selected = getattr(_state, "selected", 0) + 1
        try:
            yield
        finally:
            _state.selected -= 1
