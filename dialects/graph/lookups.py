"""Multiplying by a small table once, where a model multiplies by many rows that it looks up in it.

Relative positions are the usual case: each pair of positions picks one of a few dozen embeddings.
"""

from stepwell.dialects.core.index import Symbol, highest, is_too_long_to_follow, lowest, symbols_of
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import Shape
from stepwell.dialects.graph.algebra import Matmul
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Gather, View
from stepwell.dialects.scalar.ops import Cast

multiply_tables = Rules(GraphBuilder)

LONGEST_TABLE = 512


def _through_views(x: Value, index: Shape) -> tuple[Value, Shape, list[View]]:
    """What `x` views, the index there, and the views in the order that they apply."""
    views: list[View] = []
    while (view := x.defined_by(View)) and not any(map(is_too_long_to_follow, index)):
        x, index = view.x, view.source_index(index)
        views.insert(0, view)
    return x, index, views


@multiply_tables.rule(Matmul)
def look_up_products(op: Matmul, b: GraphBuilder) -> Value | None:
    """`a @ table[rows]^T` is `(a @ table^T)[rows]`."""
    index = tuple(Symbol(f"d{dim}", size) for dim, size in enumerate(op.b.shape))
    source, source_index, views = _through_views(op.b, index)
    lookup, k_axis = source.defined_by(Gather), index[-2]
    if lookup is None or len(lookup.dims) != 2 or lookup.dims[0] is not None or lookup.dims[1] is None:
        return None
    table, (rows,), along = lookup.x, lookup.indices, lookup.dims[1]
    takes_whole_rows = (
        source_index[along] is k_axis and table.shape[1] == k_axis.size and lowest(k_axis.size) > 0
    )
    is_small = highest(table.shape[0]) <= min(LONGEST_TABLE, highest(op.b.shape[-1]) // 2)
    if (
        not takes_whole_rows
        or not is_small
        or any(k_axis in symbols_of(i) for i in _through_views(rows, source_index)[1])
    ):
        return None
    for view in views:
        rows = b.emit(view.clone({view.x: rows}))
    rank = op.result.rank
    products = b.emit(Matmul(op.a, b.broadcast(b.swap(table), (*op.b.shape[:-1], table.shape[0])), op.tf32))
    picked = b.broadcast(b.slice(rows, rank - 2, 0, 1), op.result.shape)
    return b.emit(Gather(products, (picked,), (*range(rank - 1), None)))


@multiply_tables.rule(Cast)
def round_before_looking_up(op: Cast, b: GraphBuilder) -> Value | None:
    lookup = op.x.defined_by(Gather)
    if lookup and lookup.x.defined_by(Matmul) and len(op.x.users) == 1 and op.dtype.is_half:
        return b.emit(lookup.clone({lookup.x: b.cast(lookup.x, op.dtype)}))
    return None
