"""Graph ops that sort along the last dimension."""

import numpy as np

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.ir import Value, op
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.graph.ops import Sizes, TensorOp
from stepwell.dialects.scalar.networks import fits_network, sorted_along


@op("graph.argsort", "$keys")
class ArgSort(TensorOp):
    """The positions of each row's keys, least key first. Equal keys keep their order.

    The pass `expand-sorts` replaces it with other ops.
    """

    keys: Value

    def infer(self) -> Tensor:
        is_integer = self.keys.dtype in (DType.I8, DType.I16, DType.I32, DType.I64)
        self.require(self.keys.rank > 0 and is_integer, "takes rows of signed integers")
        return self.keys.tensor.with_shape(self.keys.shape).with_dtype(DType.I64)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return np.argsort(operands[0], kind="stable")


@op("graph.sort", "$x")
class Sort(TensorOp):
    """Each row in ascending order. One tile must hold a row, whose length is a power of two.

    `bitonic` promises that each row rises and then falls, which leaves far less to do.
    """

    x: Value
    bitonic: bool = False

    def infer(self) -> Tensor:
        fits = self.x.rank > 0 and fits_network(self.x.dtype, self.x.shape[-1])
        self.require(fits, "takes rows of i32 or i64 whose length is a power of two")
        return self.x.tensor.with_shape(self.x.shape)

    def evaluate(self, sizes: Sizes, *operands: Array) -> Array:
        return sorted_along(operands[0], -1, self.bitonic)
