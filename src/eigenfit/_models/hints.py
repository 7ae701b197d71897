"""What a type checker is told of the arrays in a result. None of it acts at run time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Protocol, TypeAlias, cast, overload

import numpy as np

from eigenfit._engine.backend import P

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from .calibration import PCRResult, PLSResult, RidgeResult
    from .moments import Moments
    from .pca import PCAResult
    from .regression import Contrast, OLSResult, PerResponseResult
    from .regression.means import Means

    # A result's arrays. Python's own TypeVar takes a default only from 3.13 on.
    A = TypeVar("A", bound=Any, default=Any)
else:
    from typing import TypeVar

    A = TypeVar("A")


class HasValues(Protocol):
    """A frame, a series or an xarray."""

    def to_numpy(self) -> Any: ...


class SparseArray(Protocol):
    def tocsr(self) -> Any: ...


class DeviceArray(Protocol):
    """Such as PyTorch's or JAX's, and unlike Dask's."""

    @property
    def mT(self) -> Any: ...
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


NumPy: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Numbers: TypeAlias = Sequence["float | NumPy | Numbers"]
HostData: TypeAlias = NumPy | Numbers | HasValues | SparseArray
Count: TypeAlias = int | np.integer[Any]
OnHost: TypeAlias = Literal["numpy"] | None
Kept = TypeVar("Kept", bound=DeviceArray)
Own = TypeVar("Own", covariant=True)
Moved = TypeVar("Moved", covariant=True)
Model = TypeVar("Model")


class OnRows(Protocol[Own, P]):
    """A method that answers where its rows are, or for the host's rows where the model is."""

    @overload
    def __call__(self, x: HostData, /, *args: P.args, **kwargs: P.kwargs) -> Own: ...
    @overload
    def __call__(self, x: Kept, /, *args: P.args, **kwargs: P.kwargs) -> Kept: ...
    @overload
    def __call__(self, x: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    @overload
    def __call__(self, *, x: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *, scores: Any, **kwargs: Any) -> Any: ...


class Holder(Protocol[Own]):
    @property
    def _array_type(self) -> Own: ...


class RowsMethod(Protocol[P]):
    @overload
    def __get__(self, model: None, owner: Any, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, model: Holder[A], owner: Any, /) -> OnRows[A, P]: ...


def on_rows(method: Callable[Concatenate[Any, Any, P], Any]) -> RowsMethod[P]:
    return cast(RowsMethod[P], method)


class To(Protocol[Own, Moved]):
    """`result.to`. The name of any library but NumPy does not give a checker its array."""

    @overload
    def __call__(self, backend: Literal["numpy"], *where: Any, dtype: Any = ...) -> Own: ...
    @overload
    def __call__(
        self, *where: Any, backend: Any = ..., device: Any = ..., dtype: Any = ...
    ) -> Moved: ...


class ToMethod(Protocol):
    @overload
    def __get__(self, own: "OLSResult", _: Any, /) -> "To[OLSResult[NumPy], OLSResult]": ...
    @overload
    def __get__(
        self, own: "PerResponseResult", _: Any, /
    ) -> "To[PerResponseResult[NumPy], PerResponseResult]": ...
    @overload
    def __get__(self, own: "PCAResult", _: Any, /) -> "To[PCAResult[NumPy], PCAResult]": ...
    @overload
    def __get__(self, own: "PCRResult", _: Any, /) -> "To[PCRResult[NumPy], PCRResult]": ...
    @overload
    def __get__(self, own: "PLSResult", _: Any, /) -> "To[PLSResult[NumPy], PLSResult]": ...
    @overload
    def __get__(self, own: "RidgeResult", _: Any, /) -> "To[RidgeResult[NumPy], RidgeResult]": ...
    @overload
    def __get__(self, own: "Moments", _: Any, /) -> "To[Moments[NumPy], Moments]": ...
    @overload
    def __get__(self, own: "Means", _: Any, /) -> "To[Means[NumPy], Means]": ...
    @overload
    def __get__(self, own: "Contrast", _: Any, /) -> "To[Contrast[NumPy], Contrast]": ...
    @overload
    def __get__(self, own: Model, _: Any, /) -> To[Model, Model]: ...


def moving(method: Callable[..., Any]) -> ToMethod:
    return cast(ToMethod, method)
