"""Graph functions, and the ops that meet memory.

Inside a function a tensor is a value, with no strides and no aliases. Arithmetic is the scalar
dialect's. The other ops are in `movement.py` and `algebra.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.function import SIGNATURE
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.dialects.core.ir import Effect, Op, Value, op
from stepwell.dialects.core.types import Tensor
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
