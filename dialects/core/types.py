"""The types of values: scalars, whole tensors, and tiles with named axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self, TypeAlias

from stepwell.dialects.core.index import Index, Symbol, linear_offset, product

Shape: TypeAlias = tuple[Index, ...]


class DType(Enum):
    """A row has the name in text, the name in torch and NumPy, the bytes, and a float's exponent bits."""

    BOOL = "bool", "bool", 1
    U8 = "u8", "uint8", 1
    U16 = "u16", "uint16", 2
    U32 = "u32", "uint32", 4
    U64 = "u64", "uint64", 8
    I8 = "i8", "int8", 1
    I16 = "i16", "int16", 2
    I32 = "i32", "int32", 4
    I64 = "i64", "int64", 8
    F8E4M3 = "f8e4m3", "float8_e4m3fn", 1, 4
    F8E5M2 = "f8e5m2", "float8_e5m2", 1, 5
    F16 = "f16", "float16", 2, 5
    BF16 = "bf16", "bfloat16", 2, 8
    F32 = "f32", "float32", 4, 8
    F64 = "f64", "float64", 8, 11

    def __new__(cls, text: str, *_: object) -> DType:
        member = object.__new__(cls)
        member._value_ = text
        return member

    def __init__(self, text: str, long_name: str, size: int, exponent_bits: int = 0) -> None:
        self.long_name, self.bytes, self.exponent_bits = long_name, size, exponent_bits
        self.is_float = exponent_bits > 0
        self.is_signed = text.startswith("i")
        self.is_narrow = self.is_float and size < 4
        """Whether it is a float that is only for storage. Arithmetic widens it."""
        self.is_half = self.is_float and size == 2
        """Whether it is a 16-bit float, which the tensor cores multiply."""
        self.fraction_bits = 8 * size - 1 - exponent_bits if self.is_float else 0

    def __repr__(self) -> str:
        return str(self.value)

    __str__ = __repr__

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in."""
        return DType.F32 if self.is_narrow else self


SIGNED = {dtype.bytes: dtype for dtype in DType if dtype.is_signed}
"""The signed integer of each width in bytes."""

BYTES = DType.I8, DType.F8E4M3, DType.F8E5M2
"""The dtypes of 8 bits that products may take as they are."""

LARGEST_E4M3 = 448.0
"""That float has no infinity, so a cast to it saturates here."""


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
