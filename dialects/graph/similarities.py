"""The pointwise steps between the product of queries and keys and the attention that takes their result.

They are ordinary ops on whole tensors. Where nothing else needs them, attention's kernels compute them one
tile at a time, the product included, so that no tensor of scores is ever stored.
"""

import math

from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Matmul, Scored
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import View
from stepwell.dialects.scalar.activations import short_tanh
from stepwell.dialects.scalar.ops import Cast, Elementwise, applied, constant_of


def computed_in_attention(block: Block) -> dict[Value, Scored]:
    """In order, each with one of the ops that compute it."""
    private: dict[Value, Scored] = {}

    def owner(x: Value, user: object) -> Scored | None:
        if isinstance(user, Scored):
            return user if user.operands.count(x) == user.pointwise_operands.count(x) else None
        return private.get(user.result) if isinstance(user, Elementwise | View) else None

    if not any(op.similarity for op in block.find(Scored)):
        return {}
    for op in reversed(list(block)):
        if isinstance(op, Elementwise | View | Matmul):
            owners = [owner(op.result, user) for user in op.result.users]
            if owners and owners[0] and all(owners):
                private[op.result] = owners[0]
    found: dict[Value, Scored] = {}
    for x, scored in reversed(private.items()):
        assert x.op is not None
        if isinstance(x.op, Matmul):
            pairs = scored.scores_type()
            if (x.tensor.numel, x.shape[-2:], x.op.a.dtype) == (
                pairs.numel,
                pairs.shape[-2:],
                scored.query.dtype,
            ):
                found[x] = scored
        elif any(operand in found for operand in x.op.operands):
            found[x] = scored
    return found


def relax_similarities(block: Block) -> None:
    """Attention on 16-bit floats keeps its scores in float32, where an error of a few ulps does not show."""
    for x, scored in computed_in_attention(block).items():
        assert x.op is not None
        if scored.query.dtype.is_half and x.dtype is DType.F32:
            b = GraphBuilder.ahead_of(x.op)
            if relaxed := _relaxed(x, scored.query.dtype, b):
                x.op.replace_with(relaxed)


def _relaxed(x: Value, half: DType, b: GraphBuilder) -> Value | None:
    if (widening := x.defined_by(Cast)) and widening.x.dtype is half:
        return _before_rounding(widening.x, b)
    if operands := applied(x, "tanh"):
        return short_tanh(b, operands[0])
    if (operands := applied(x, "div")) and abs(math.log2(abs(constant_of(operands[1]) or math.inf))) < 100:
        return b.apply("mul", operands[0], b.apply("div", 1, operands[1]))
    return None


def _before_rounding(x: Value, b: GraphBuilder) -> Value | None:
    if view := x.defined_by(View):
        wide = _before_rounding(view.x, b)
        return wide and b.emit(view.clone({view.x: wide}))
    rounding = x.defined_by(Cast)
    return rounding.x if rounding and rounding.x.dtype is DType.F32 else None
