"""The types of values: scalars, whole tensors, and tiles with named axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self, TypeAlias

from stepwell.dialects.core.index import Index, Symbol, linear_offset, product

Shape: TypeAlias = tuple[Index, ...]


class DType(Enum):
    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    def __init__(self, text: str) -> None:
        self.bytes = 1 if text == "bool" else int(text.lstrip("uibf")) // 8
        self.is_float = "f" in text
        self.is_signed = text.startswith("i")
        self.is_half = self.is_float and self.bytes == 2

    def __repr__(self) -> str:
        return str(self.value)

    __str__ = __repr__

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in: 16-bit floats are only for storage."""
        return DType.F32 if self.is_half else self


@dataclass(frozen=True, slots=True)
class Type:
    dtype: DType

    def with_dtype(self, dtype: DType) -> Self:
        return replace(self, dtype=dtype)


@dataclass(frozen=True, slots=True)
class Tensor(Type):
    """A whole tensor. With `strides` it lies in memory, and is called a buffer.

    `on_host` marks a CPU tensor in a program whose other tensors are on a GPU.
    """

    shape: Shape
    strides: Shape | None = None
    on_host: bool = False

    def __repr__(self) -> str:
        strides = "" if self.strides is None else f"{{{_listed(self.strides)}}}"
        return f"{self.dtype}[{_listed(self.shape)}]{strides}{' host' if self.on_host else ''}"

    @property
    def numel(self) -> Index:
        return product(self.shape)

    @property
    def span(self) -> Index:
        """The elements from a buffer's first to its last, if it has any."""
        return self.offset([size - 1 for size in self.shape]) + 1

    def offset(self, index: Sequence[Index]) -> Index:
        assert self.strides is not None, f"{self} is not in memory"
        return linear_offset(index, self.strides)

    def with_shape(self, shape: Sequence[Index]) -> Tensor:
        return Tensor(self.dtype, tuple(shape), None, self.on_host)

    def with_strides(self, strides: Sequence[Index]) -> Tensor:
        return Tensor(self.dtype, self.shape, tuple(strides), self.on_host)

    def contiguous(self) -> Tensor:
        return self.with_strides(row_major_strides(self.shape))


@dataclass(frozen=True, slots=True)
class Tile(Type):
    """A value for each point of some named axes, which broadcast by name. A scalar has none."""

    axes: tuple[Symbol, ...] = ()

    def __post_init__(self) -> None:
        if self.axes != ():
            object.__setattr__(self, "axes", tuple(sorted(set(self.axes), key=lambda axis: axis.name)))

    def __repr__(self) -> str:
        return f"{self.dtype}<{_listed(self.axes)}>" if self.axes else str(self.dtype)


def row_major_strides(shape: Sequence[Index]) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def index_over(shape: Sequence[Index], stem: str) -> Shape:
    """An axis for each dimension, apart from those of size 1."""
    return tuple(0 if size == 1 else Symbol(f"{stem}{dim}", size) for dim, size in enumerate(shape))


def unflatten(offset: Index, shape: Sequence[Index]) -> Shape:
    """The index of the element at a row-major `offset`."""
    index: list[Index] = []
    outermost = next((dim for dim, size in enumerate(shape) if size != 1), 0)
    for dim, (size, stride) in enumerate(zip(shape, row_major_strides(shape), strict=True)):
        index.append(0 if size == 1 else offset // stride if dim == outermost else offset // stride % size)
    return tuple(index)


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
