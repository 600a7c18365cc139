"""Graph functions, and the ops that meet memory.

Inside a function a tensor is a value, with no strides and no aliases. Arithmetic is the scalar
dialect's. The other ops are in `movement.py` and `algebra.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.function import SIGNATURE
from stepwell.dialects.core.index import Index, Symbol, evaluate, is_less
from stepwell.dialects.core.ir import Effect, Op, Value, op
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.ops import Entry, is_in_memory

Sizes = Mapping[Symbol, int]


def concrete(indices: Sequence[Index], sizes: Sizes) -> list[int]:
    return [evaluate(index, sizes) for index in indices]


class TensorOp(Op):
    """A function of whole tensors."""

    __slots__ = ()

    def evaluate(self, sizes: Sizes, *operands: Array) -> Any:
        """The reference result: an array, or a tuple of them."""
        raise NotImplementedError

    def require_dims(self, dims: Sequence[int], rank: int) -> None:
        self.require(
            len(set(dims)) == len(dims) and set(dims) <= set(range(rank)), f"bad dimensions {list(dims)}"
        )


@op("graph.func", *SIGNATURE, effect=Effect.WRITE)
class Func(Entry):
    pass


@op("graph.materialize", effect=Effect.READ)
class Materialize(Op):
    """A new buffer that holds `x`, and shares memory with no other."""

    x: Value
    type: Tensor

    def infer(self) -> Tensor:
        self.require(is_in_memory(self.type), "needs strides")
        self.require(
            self.type.with_shape(self.type.shape) == self.x.tensor.with_shape(self.x.shape), "keeps the type"
        )
        return self.type


@op("graph.update", effect=Effect.WRITE)
class Update(Op):
    """Overwrites an argument of the function. Every op reads the arguments as they were on entry."""

    argument: Value
    x: Value

    def infer(self) -> tuple[()]:
        self.require(self.argument.op is None, "writes only to an argument")
        self.require(
            (self.argument.dtype, self.argument.shape) == (self.x.dtype, self.x.shape), "the types differ"
        )
        return ()


@op("graph.pack", effect=Effect.READ)
class Pack(Op):
    """Bundles buffers into one byte buffer, each at its offset, so that Python handles one tensor for all."""

    buffers: tuple[Value, ...]
    offsets: tuple[int, ...]
    type: Tensor

    def infer(self) -> Tensor:
        self.require(len(self.buffers) == len(self.offsets), "needs an offset for each buffer")
        for buffer, offset in zip(self.buffers, self.offsets, strict=True):
            _require_part(self, self.type, buffer.tensor, offset)
        return self.type


@op("graph.unpack", "$packed", "at $offset", effect=Effect.READ)
class Unpack(Op):
    """The buffer that lies in a bundle from `offset` on."""

    packed: Value
    type: Tensor
    offset: int = 0

    def infer(self) -> Tensor:
        _require_part(self, self.packed.tensor, self.type, self.offset)
        return self.type


def _require_part(op: Op, packed: Tensor, part: Tensor, offset: int) -> None:
    op.require(packed.dtype is DType.U8 and packed.strides == (1,), "packed bytes are u8[n]{1}")
    op.require(
        is_in_memory(part) and offset >= 0 and offset % 16 == 0,
        "a part has strides, and starts at a multiple of 16",
    )
    op.require(
        is_less(offset + part.span * part.dtype.bytes, packed.numel + 1), "a part lies outside the bytes"
    )
