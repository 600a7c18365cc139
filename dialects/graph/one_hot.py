"""Comparing positions, where a scatter would put one element into each row of a constant.

That is the gradient of cross entropy. As a comparison it fuses into its reader, and needs no buffer,
and the sum of a row needs no pass over it.
"""

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.graph.algebra import Reduce
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import uniform_constant
from stepwell.dialects.graph.movement import Iota, Scatter
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.scalar.ops import Cast, Check, IndexValue

compare_positions = Rules(GraphBuilder)


def _dim_of_rows(op: Scatter) -> int | None:
    """The dimension along which the op puts one element into each row of a constant, if it does."""
    dim, shape = op.dims.index(None), op.x.shape
    in_order = op.dims == tuple(None if other == dim else other for other in range(len(shape)))
    one_in_each = in_order and op.domain == (*shape[:dim], 1, *shape[dim + 1 :])
    return dim if one_in_each and len(op.indices) == 1 and uniform_constant(op.x) is not None else None


@compare_positions.rule(Scatter)
def scatter_one_in_each_row(op: Scatter, b: GraphBuilder) -> Value | None:
    if (dim := _dim_of_rows(op)) is None:
        return None
    (index,), shape = op.indices, op.x.shape
    if op.combiner is None and uniform_constant(op.x) == 0:
        _skip_row_sums(op.result, op.updates, dim)
    positions = b.along(b.emit(Iota(0, index.tensor.with_shape([shape[dim]]))), dim, len(shape))
    size = b.emit(IndexValue(shape[dim], index.tensor.with_shape(())))
    b.insert(Check(b.apply("and", b.apply("le", 0, index), b.apply("lt", index, size)), Fault.INDEX))
    updated = b.apply(op.combiner.value, op.x, op.updates) if op.combiner else op.updates
    return b.apply("select", b.apply("eq", positions, index), updated, op.x)


def _skip_row_sums(rows: Value, elements: Value, dim: int) -> None:
    """Where each row has one element beside zeros, that is its sum."""
    for user in list(rows.users):
        b = GraphBuilder.ahead_of(user)
        if isinstance(user, Cast):
            _skip_row_sums(user.result, b.cast(elements, user.dtype), dim)
        elif isinstance(user, Reduce) and (user.combiner, user.dims) == (Combiner.ADD, (dim,)):
            user.replace_with(b.combined_alone(Combiner.ADD, elements))
