"""Running attention on its 16-bit operands, where the graph widens them just for that op.

Eager's unfused attention casts to float32, scales the query and the key, and casts its result back.
"""

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Attention
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import View
from stepwell.dialects.scalar.ops import Cast, applied, before_widening

narrow_attention = Rules(GraphBuilder)


def _narrow(x: Value, factors: list[Value], views: list[View]) -> Value:
    """What `x` was made from by widening, views and scalar factors. It collects those, last first."""
    while True:
        if view := x.defined_by(View):
            views.append(view)
            x = view.x
        elif (product := applied(x, "mul")) and product[1].rank == 0:
            x = product[0]
            factors.append(product[1])
        else:
            return before_widening(x)


def _is_only_rounded_to(x: Value, dtype: DType) -> bool:
    return all(
        _is_only_rounded_to(user.result, dtype)
        if isinstance(user, View)
        else isinstance(user, Cast) and user.dtype is dtype
        for user in x.users
    )


@narrow_attention.rule(Attention)
def use_narrow_operands(op: Attention, b: GraphBuilder) -> tuple[Value, ...] | None:
    scales: list[Value] = []
    value_factors: list[Value] = []
    views: list[list[View]] = [[], [], []]
    sources = list(map(_narrow, (op.query, op.key, op.value), (scales, scales, value_factors), views))
    dtype = sources[0].dtype
    if op.query.dtype.is_half or not dtype.is_half or any(source.dtype is not dtype for source in sources):
        return None
    if value_factors or op.gives_peak or op.similarity or not _is_only_rounded_to(op.results[0], dtype):
        return None
    narrowed = {op.scale: op.scale}
    for factor in scales:
        narrowed[op.scale] = b.apply("mul", narrowed[op.scale], factor)
    for operand, x, passed in zip((op.query, op.key, op.value), sources, views, strict=True):
        for view in reversed(passed):
            x = b.emit(view.clone({view.x: x}))
        narrowed[operand] = x
    return b.insert(op.clone(narrowed)).results
