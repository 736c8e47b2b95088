from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

import numpy as np
import numpy.typing as npt

class _HasDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

_Operand: TypeAlias = Array | npt.ArrayLike | _HasDLPack
_Precision: TypeAlias = Literal["default", "high", "highest"] | None
_Type: TypeAlias = npt.DTypeLike | None
_Axes: TypeAlias = int | Sequence[int]
_AxisPair: TypeAlias = tuple[Sequence[int], Sequence[int]]
_Out = TypeVar("_Out", bound=npt.NDArray[Any] | _HasDLPack)

__version__: str

class Device:
    @property
    def id(self) -> int: ...
    @property
    def platform(self) -> str: ...
    @property
    def device_kind(self) -> str: ...

class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> Device: ...
    @property
    def T(self) -> Array: ...
    def transpose(self, *axes: _Axes | None) -> Array: ...
    def reshape(self, *shape: _Axes) -> Array: ...
    def astype(self, dtype: npt.DTypeLike) -> Array: ...
    def block_until_ready(self) -> Array: ...
    def item(self) -> Any: ...
    def tolist(self) -> Any: ...
    def __matmul__(self, other: _Operand, /) -> Array: ...
    def __rmatmul__(self, other: _Operand, /) -> Array: ...
    def __getitem__(self, index: Any, /) -> Array: ...
    def __iter__(self) -> Iterator[Array]: ...
    def __len__(self) -> int: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __complex__(self) -> complex: ...
    def __array__(self, dtype: _Type = None, copy: bool | None = None) -> npt.NDArray[Any]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def devices(platform: str | None = None) -> list[Device]: ...
def device_put(x: _Operand, target: Device | None = None) -> Array: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int) -> None: ...
@overload
def matmul(
    a: _Operand,
    b: _Operand,
    *,
    out: None = None,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
    blocksize_m: int | None = None,
    blocksize_k: int | None = None,
    blocksize_n: int | None = None,
) -> Array: ...
@overload
def matmul(
    a: _Operand,
    b: _Operand,
    *,
    out: _Out,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
    blocksize_m: int | None = None,
    blocksize_k: int | None = None,
    blocksize_n: int | None = None,
) -> _Out: ...
@overload
def dot(
    a: _Operand,
    b: _Operand,
    *,
    out: None = None,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> Array: ...
@overload
def dot(
    a: _Operand,
    b: _Operand,
    *,
    out: _Out,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> _Out: ...
@overload
def tensordot(
    a: _Operand,
    b: _Operand,
    axes: int | Sequence[_Axes] = 2,
    *,
    out: None = None,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> Array: ...
@overload
def tensordot(
    a: _Operand,
    b: _Operand,
    axes: int | Sequence[_Axes] = 2,
    *,
    out: _Out,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> _Out: ...
@overload
def einsum(
    spec: str,
    *operands: _Operand,
    out: None = None,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> Array: ...
@overload
def einsum(
    spec: str,
    *operands: _Operand,
    out: _Out,
    precision: _Precision = None,
    preferred_element_type: _Type = None,
) -> _Out: ...
def dot_general(
    lhs: _Operand,
    rhs: _Operand,
    dimension_numbers: tuple[_AxisPair, _AxisPair],
    precision: _Precision = None,
    preferred_element_type: _Type = None,
    *,
    blocksize_m: int | None = None,
    blocksize_k: int | None = None,
    blocksize_n: int | None = None,
) -> Array: ...
