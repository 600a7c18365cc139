"""A few rows that are added into a large table of 16-bit zeros are summed among themselves.

That is an embedding's gradient. Summing in place would take a second table, in float32, and a pass to round
it. Here each row of the table picks one of its updates, whose place in a small buffer gets their sum.
"""

from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Gather, Iota, Scatter
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Cast, Constant, constant_of

SPARSENESS = 4
"""The table must have so many rows for each update."""

sum_sparse_rows = Rules(GraphBuilder)


@sum_sparse_rows.rule(Cast)
def sum_before_scattering(op: Cast, b: GraphBuilder) -> Value | None:
    scatter = op.x.defined_by(Scatter)
    if not scatter or not op.dtype.is_half or len(op.x.users) > 1 or scatter.combiner is not Combiner.ADD:
        return None
    *leading, width = scatter.domain or (None,)
    if scatter.dims != (None, len(leading)) or repr(constant_of(before_broadcast(scatter.x))) != "0.0":
        return None
    index, (rows, columns) = before_broadcast(scatter.indices[0]), op.x.shape
    func = next(each for each in op.ancestors() if isinstance(each, Func))
    count = index.tensor.numel
    if index.shape != (*leading, 1) or width != columns or SPARSENESS * func.hint(count) > func.hint(rows):
        return None

    def zeros(dtype: DType, *shape: Index) -> Value:
        return b.broadcast(b.emit(Constant(0, Tensor(dtype, (), on_host=op.x.tensor.on_host))), shape)

    def for_each_column(positions: Value) -> tuple[Value]:
        return (b.broadcast(b.unsqueeze(positions, 1), (count, columns)),)

    index, updates = b.reshape(index, [count]), b.reshape(scatter.updates, [count, columns])
    numbers = b.emit(Iota(0, index.tensor.with_shape([count])))
    picked = b.emit(Scatter(zeros(DType.I64, rows), (index,), (None,), numbers))
    places = for_each_column(b.emit(Gather(picked, (index,), (None,))))
    sums = b.emit(Scatter(zeros(op.x.dtype, count, columns), places, (None, 1), updates, Combiner.ADD))
    rounded = b.cast(b.emit(Gather(sums, places, (None, 1))), op.dtype)
    return b.emit(Scatter(zeros(op.dtype, rows, columns), for_each_column(index), (None, 1), rounded))
