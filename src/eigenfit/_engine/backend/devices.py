"""A library's devices, and making arrays on them."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import array_api_compat
import numpy as np

from .memory import host_memory
from .types import Array, DType, Namespace, Native

FLOAT32_BITS = 24


@cache
def _has_float64(xp: Namespace, device: Any) -> bool:
    return "float64" in xp.__array_namespace_info__().dtypes(device=device)


def is_bfloat16(dtype: np.dtype) -> bool:
    """NumPy has it only as a type that JAX and others add."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def without_bfloat16(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array


@dataclass(frozen=True)
class Devices:
    xp: Namespace
    device: Any = None

    float64_remedy: ClassVar[str] = "use a device that has float64"
    flushes_subnormals: ClassVar[bool] = False
    """Whether float32 arithmetic takes subnormal values for zero, though `cast` keeps them."""

    @classmethod
    def of(cls, array: Array) -> Self:
        """The backend that holds `array`."""
        return cls(array_api_compat.array_namespace(array), array.device)

    @classmethod
    def default(cls) -> Self:
        """The backend on its library's default device; raises if it cannot run."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return str(self.xp.__name__).removeprefix("array_api_compat.").partition(".")[0]

    def devices(self) -> list[str]:
        return [str(device) for device in self.xp.__array_namespace_info__().devices()]

    @property
    def device_name(self) -> str:
        return "the host"

    def on_fastest_device(self) -> Self:
        """For programs such as the benchmark, in a library whose default device may be the CPU."""
        return self

    @property
    def accelerator(self) -> bool:
        """Whether the device is apart from the host, with its own memory."""
        return False

    @property
    def widest_float(self) -> DType:
        """The widest float that the device has."""
        return self.xp.float64 if _has_float64(self.xp, self.device) else self.xp.float32

    def float_of(self, significand_bits: int) -> DType:
        return self.xp.float32 if significand_bits == FLOAT32_BITS else self.xp.float64

    def enable_float64(self) -> None:
        """For programs such as the demo. The library itself never changes this setting."""

    def memory(self) -> int:
        """The most that this process may use on the device, in bytes."""
        return host_memory()

    def release_memory(self) -> None:
        """Hand back what the library has cached on the device, for another library to use."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def accepted(self, array: Array, name: str) -> Array:
        """The user's array, unless this library can hold it but eigenfit cannot use it."""
        return array

    def on_device(self, device: Any) -> Self:
        """The same library on another of its devices."""
        return self.of(self.xp.zeros(1, device=device))

    def put(self, array: Array) -> Native:
        """An array of this library, on this backend's device."""
        return array_api_compat.to_device(array, self.device)

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Array:
        return self.xp.asarray(without_bfloat16(array), dtype=dtype, device=self.device)

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.from_dlpack(array)

    def compact(self, array: Array) -> Array:
        """`array` in row-major order without gaps, the one layout that every library imports."""
        return self.xp.reshape(self.xp.reshape(array, (-1,), copy=True), array.shape)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    @property
    def _new_on(self) -> Any:
        return self.device

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self._new_on)

    def eye(self, order: int, dtype: DType) -> Array:
        return self.xp.eye(order, dtype=dtype, device=self._new_on)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self._new_on)

    def wait(self, array: Array) -> None:
        """Return once `array` has been computed."""

    def scope(self) -> AbstractContextManager[object]:
        """Select the device and full precision, and put everything back afterwards."""
        # Bad values are found by inspecting results, so NumPy's warnings would only be noise.
        return np.errstate(all="ignore")
