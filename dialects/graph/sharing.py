"""Sharing one buffer between a value and the view of it that leaves the function.

A product reads the value behind a view, so materializing the view would store the same elements twice.
"""

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Reshape, Transpose
from stepwell.dialects.graph.ops import Materialize, Pack
from stepwell.dialects.host.ops import Alias
from stepwell.dialects.scalar.ops import Elementwise

share_buffers = Rules(GraphBuilder)


def _behind(x: Value, type: Tensor) -> tuple[Value, Tensor, bool]:
    """What `x` views, the type that lays it out alike, and whether anything else reads one on the way."""
    is_shared = len(x.users) > 1
    view, strides = x.op, type.strides or ()
    if isinstance(view, Transpose):
        inner = view.x.tensor.with_strides([strides[view.perm.index(dim)] for dim in range(x.rank)])
    elif isinstance(view, Reshape) and type == type.contiguous():
        inner = view.x.tensor.contiguous()
    else:
        return x, type, is_shared
    source, type, is_shared_behind = _behind(view.x, inner)
    return source, type, is_shared or is_shared_behind


@share_buffers.rule(Materialize)
def materialize_what_is_viewed(op: Materialize, b: GraphBuilder) -> Value | None:
    source, type, is_shared = _behind(op.x, op.type)
    if source is op.x or not (is_shared and source.defined_by(Elementwise)):
        return None
    packs = [user for user in op.result.users if isinstance(user, Pack)]
    if packs and len(op.result.users) > 1:
        return None
    buffer = b.emit(Materialize(source, type))
    return buffer if packs else b.emit(Alias(buffer, op.type))
