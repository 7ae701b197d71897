"""PyTorch: full-precision products, and a Cholesky factorisation that neither raises nor waits."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import array_api_compat.torch
import numpy as np
import torch

from . import _torch_autograd as autograd
from .base import Backend, Visit, without_bfloat16
from .forks import fork_safe_lock
from .kernels import HOST_KERNELS, STANDARD, chosen_kernels
from .threads import using_cores
from .trees import leaves, tree_map
from .types import DType, LinearMap, Native, T


class SharedSetting:
    """Holds a process-wide setting from the first thread that enters to the last that leaves."""

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        self._apply = apply
        self._lock = fork_safe_lock(self._forget_other_threads)
        self._holders: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._restore = self._apply()
            self._holders.append(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._leave(threading.get_ident())

    def _leave(self, thread: int) -> None:
        with self._lock:
            self._holders.remove(thread)
            if not self._holders:
                self._restore()

    def _forget_other_threads(self) -> None:
        for thread in [held for held in self._holders if held != threading.get_ident()]:
            self._leave(thread)


def _ask_for_full_precision() -> Callable[[], object]:
    """Turn off TF32 and bfloat16 products, and return the function that undoes it."""
    switches = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before = [switch.fp32_precision for switch in switches]
    if all(value in ("none", "ieee") for value in before):
        return lambda: None
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        # Raised when the caller set only the per-library switches.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value

    return restore


_full_precision = SharedSetting(_ask_for_full_precision)

NUMPY_FLOATS = {torch.float64: np.float64, torch.float32: np.float32}
LENT_TYPES = {*NUMPY_FLOATS, torch.int64, torch.int32, torch.bool}
# Up to this size PyTorch's dispatch is much of a call's time. Beyond, its own threads should work.
MAX_LENT_VALUES = 2**20


def _is_tracked(leaf: Any) -> bool:
    """Inside `torch.func`, a tensor says only whether the innermost transformation tracks it."""
    if not isinstance(leaf, torch.Tensor) or not torch.is_grad_enabled():
        return False
    wrapped = torch.func.debug_unwrap(leaf, recurse=False)
    return leaf.requires_grad or (wrapped is not leaf and _is_tracked(wrapped))


def _is_transformed(tensor: Native) -> bool:
    """Inside `torch.func`, even a view of an ordinary tensor has no memory of its own."""
    view = tensor.detach()
    return torch.func.debug_unwrap(view) is not view


def _is_mapped(tensor: Native) -> bool:
    """Under `vmap` it hides an axis, and its values cannot be read."""
    return bool(torch.func.debug_unwrap(tensor).ndim > tensor.ndim)


def _as_numpy(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.numpy(force=True)
    return NUMPY_FLOATS[leaf] if isinstance(leaf, torch.dtype) else leaf


def _is_any_transformed() -> bool:
    # One made at import might belong to a transformation that has ended since.
    return _is_transformed(torch.empty((), device="cpu"))


def _can_be_lent(tensor: Native) -> bool:
    # A subclass or a mode may expect to see every operation.
    is_plain = tensor.layout == torch.strided and not torch.overrides.has_torch_function((tensor,))
    is_plain = is_plain and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain and tensor.is_cpu and tensor.dtype in LENT_TYPES) or _is_tracked(tensor):
        return False
    has_tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return not has_tangent and torch.func.debug_unwrap(tensor, recurse=False) is tensor


def _lent(tensor: Native) -> Any:
    array = tensor.numpy(force=True)
    return array if array.ndim else array[()]


def _returned(array: Any) -> Native:
    is_shareable = array.flags.forc and array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_shareable and array.ndim else np.array(array))


def _through_numpy(primitive: Callable[..., Any], *args: Any) -> Any:
    """Run a host kernel on the tensors' own memory, with PyTorch's number of threads."""
    floats = [a for a in leaves(args) if isinstance(a, torch.Tensor) and a.is_floating_point()]
    if any(a.dtype not in NUMPY_FLOATS or _is_tracked(a) for a in floats):
        return NotImplemented
    # A tracer would not see the kernel.
    if torch.jit.is_tracing() or any(map(_is_transformed, floats)):
        return NotImplemented
    with using_cores(torch.get_num_threads()), np.errstate(all="ignore"):
        result = primitive(*tree_map(_as_numpy, args))
    return result if result is NotImplemented else tree_map(torch.from_numpy, result)


class TorchBackend(Backend):
    @classmethod
    def of(cls, array: Native) -> Self:
        return cls(array_api_compat.torch, array.device)

    @classmethod
    def default(cls) -> Self:
        return cls(array_api_compat.torch, torch.get_default_device())

    def devices(self) -> list[str]:
        gpus = range(torch.cuda.device_count())
        return ["cpu", *(f"cuda:{i} {torch.cuda.get_device_name(i)}" for i in gpus)]

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return str(torch.cuda.get_device_name(self.device))
        return str(self.device.type) if self.accelerator else super().device_name

    def on_fastest_device(self) -> Self:
        device = torch.accelerator.current_accelerator(check_available=True)
        return self if device is None else self.of(torch.zeros(1, device=device))

    @property
    def accelerator(self) -> bool:
        return bool(self.device.type != "cpu")

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        on_host = None if self.accelerator else HOST_KERNELS.primitives.get(primitive)
        return on_host and partial(_through_numpy, on_host)

    @property
    def kernels(self) -> str:
        return STANDARD if self.accelerator else HOST_KERNELS.name

    def memory(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return super().memory()

    def release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError | MemoryError)

    def accepted(self, array: Native, name: str) -> Native:
        if array.layout != torch.strided:
            raise TypeError(
                f"{name} is a sparse tensor. Pass a SciPy sparse array, or {name}.to_dense()."
            )
        if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError(
                f"{name} has a tangent, and eigenfit has no forward-mode derivatives in PyTorch. "
                "Use backward, or JAX."
            )
        return array.detach() if array.requires_grad and not self.tracks(array) else array

    @classmethod
    def visit(cls, arrays: list[Native], values: int) -> Visit | None:
        if values > MAX_LENT_VALUES or chosen_kernels() == STANDARD or torch.jit.is_tracing():
            return None
        home = cls.of(arrays[0]) if arrays else cls.default()
        if home.accelerator or _is_any_transformed() or not all(map(_can_be_lent, arrays)):
            return None
        return Visit(home, using_cores(torch.get_num_threads()), _lent, _returned, True)

    def constant(self, array: Native) -> Native:
        return array.detach()

    def tracks(self, array: Native) -> bool:
        return _is_tracked(array)

    def known_any(self, condition: Native) -> bool:
        if _is_mapped(condition):
            autograd.refuse_vmap()
        return super().known_any(condition)

    def possibly_any(self, condition: Native) -> bool:
        return _is_mapped(condition) or super().possibly_any(condition)

    def refusing_gradient(self, value: Native, origins: Any, what: str) -> Native:
        tracked = [*filter(_is_tracked, leaves(origins))]
        return autograd.Refusal.apply(what, value, *tracked) if tracked else value

    def concat(self, arrays: tuple[Native, ...], axis: int) -> Native:
        # A vectorised backward pass has no rule for `torch.concat`.
        return torch.cat(arrays, axis)

    def implicit(self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any) -> T:
        if not any(map(_is_tracked, leaves(data))):
            return solve(data)

        def placed(leaf: Any) -> Any:
            is_relayed = isinstance(leaf, np.ndarray | np.generic)
            return self.from_numpy(np.asarray(leaf)) if is_relayed else leaf

        def on_device(data: Any) -> T:
            return tree_map(placed, solve(data))

        return autograd.implicit(on_device, linearised, data, self.scope)

    def linear_solve(self, operator: LinearMap, inverse: LinearMap, right: Native) -> Native:
        return autograd.linear_solve(operator, inverse, right, self.scope)

    def reseeded(
        self, arrays: T, backward: Callable[[T], T], forward: Callable[[T], T] = lambda same: same
    ) -> T:
        return autograd.reseeded(arrays, backward, forward)

    def wide_product(self, rows: Native, matrix: Native) -> Native:
        step = min(map(super().block_rows, (rows, matrix)))
        if rows.dtype == torch.float64 or rows.shape[-2] <= step:
            return super().wide_product(rows, matrix)
        return autograd.WideProduct.apply(rows, matrix.double(), step)

    def change_product(self, new: Native, old: Native, factor: Native, is_left: bool) -> Native:
        return autograd.ChangeProduct.apply(new, old, factor, is_left)

    def subtract_row(self, values: Native, row: Native) -> Native:
        # A difference's gradient by the row would start with a negated copy as large as the values.
        return values + -row

    def refuse_if(self, condition: Native, message: str) -> None:
        try:
            holds = self.known_any(condition)
        except RuntimeError:
            # A vectorised Jacobian hides the values, and gets NaN instead.
            return
        if holds:
            raise RuntimeError(message)

    def block_rows(self, data: Any, min_rows: int = 0) -> int:
        # The gradient of each slice would be as large as the whole.
        arrays = leaves(data)
        whole = arrays[0].shape[-2] if any(map(_is_tracked, arrays)) else 0
        return max(whole, super().block_rows(data, min_rows))

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        if array.dtype == np.longdouble:
            array = array.astype(np.float64)
        # Tensors cannot be read-only, byte-swapped or run backwards.
        if not (array.flags.writeable and array.flags.forc and array.dtype.isnative):
            array = np.array(array, dtype=array.dtype.newbyteorder("="))
        return torch.asarray(without_bfloat16(array), dtype=dtype, device=self.device)

    def to_numpy(self, array: Native) -> np.ndarray:
        array = array.float() if array.dtype == torch.bfloat16 else array
        return np.asarray(
            autograd.Values.apply(array) if _is_transformed(array) else array.numpy(force=True)
        )

    def compact(self, array: Native) -> Native:
        return array.contiguous()

    def wait(self, array: Native) -> None:
        if self.accelerator:
            torch.accelerator.synchronize(self.device)

    def cholesky(self, matrix: Native) -> Native:
        return torch.linalg.cholesky_ex(matrix).L

    def invert_upper(self, upper: Native) -> Native:
        identity = self.xp.broadcast_to(self.eye(upper.shape[-1], upper.dtype), upper.shape)
        return torch.linalg.solve_triangular(upper, identity, upper=True)

    @property
    def _solver_device(self) -> Any:
        """Apple's GPUs have no `eigh`, `qr` or `svd` in most versions of PyTorch."""
        return "cpu" if self.device.type == "mps" else self.device

    def _factored(self, factorise: Callable[..., Any], matrix: Native, **options: Any) -> Any:
        parts = factorise(matrix.to(self._solver_device), **options)
        return tuple(part.to(self.device) for part in parts)

    def qr(self, matrix: Native) -> Any:
        return self._factored(torch.linalg.qr, matrix)

    def qr_factor(self, matrix: Native) -> Native:
        # The derivative needs Q.
        mode = "reduced" if _is_tracked(matrix) else "r"
        return self._factored(torch.linalg.qr, matrix, mode=mode)[1]

    def svd(self, matrix: Native) -> Any:
        # The default on CUDA is Jacobi's method, which PyTorch advises against where precision
        # matters. Only that takes a batch at once.
        driver = "gesvd" if self.device.type == "cuda" and matrix.ndim == 2 else None
        return self._factored(torch.linalg.svd, matrix, full_matrices=False, driver=driver)

    def _eigh(self, matrix: Native) -> Any:
        return self._factored(torch.linalg.eigh, matrix)

    @contextmanager
    def scope(self) -> Iterator[None]:
        kind = self.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        no_casting = torch.autocast(kind, enabled=False) if casting else nullcontext()
        with _full_precision, no_casting, super().scope():
            yield
