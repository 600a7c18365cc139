"""Comparing positions, where a scatter would put one element into each row of a constant.

That is the gradient of cross entropy. As a comparison it fuses into its reader, and needs no buffer.
"""

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import uniform_constant
from stepwell.dialects.graph.movement import Iota, Scatter
from stepwell.dialects.scalar.functions import Fault
from stepwell.dialects.scalar.ops import Check, IndexValue

compare_positions = Rules(GraphBuilder)


@compare_positions.rule(Scatter)
def scatter_one_in_each_row(op: Scatter, b: GraphBuilder) -> Value | None:
    (index, *others), dim, shape = op.indices, op.dims.index(None), op.x.shape
    in_order = op.dims == tuple(None if other == dim else other for other in range(len(shape)))
    one_in_each = in_order and op.domain == (*shape[:dim], 1, *shape[dim + 1 :])
    if others or not one_in_each or uniform_constant(op.x) is None:
        return None
    positions = b.along(b.emit(Iota(0, index.tensor.with_shape([shape[dim]]))), dim, len(shape))
    size = b.emit(IndexValue(shape[dim], index.tensor.with_shape(())))
    b.insert(Check(b.apply("and", b.apply("le", 0, index), b.apply("lt", index, size)), Fault.INDEX))
    updated = b.apply(op.combiner.value, op.x, op.updates) if op.combiner else op.updates
    return b.apply("select", b.apply("eq", positions, index), updated, op.x)
