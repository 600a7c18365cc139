"""On a CPU, attention's gradients share scores of a moderate size through memory.

Each fused gradient computes the scores again, so together they take ten products where five would do.
A CPU's products are slow beside its caches, so it gains by storing them, unless a mask skips half of them.
"""

import math

from stepwell.dialects.core.index import product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.graph.algebra import AttentionGradient, Softmax
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.targets.cpu import host_cpu

SHORTEST_SIDE, MOST_SCORES = 64, 1 << 24

store_scores = Rules(GraphBuilder)


def _is_worth_storing(op: AttentionGradient) -> bool:
    *batch, rows, keys = op.scores_type().shape
    count = product((*batch, rows, keys))
    if op.causal or op.stop or op.kept or op.pointwise_operands or not isinstance(count, int):
        return False
    return count <= MOST_SCORES and all(isinstance(n, int) and n >= SHORTEST_SIDE for n in (rows, keys))


def _weights(op: AttentionGradient, b: GraphBuilder) -> Value:
    """With a softmax of their own. The forward pass's statistics fit scores that were summed in its order."""
    scores = b.apply("mul", b.matmul(op.query, b.swap(op.key)), op.scale)
    scores = b.apply("add", scores, op.bias) if op.bias else scores
    scores = b.apply("select", op.mask, scores, -math.inf) if op.mask else scores
    return b.emit(Softmax(scores, scores.rank - 1, empty_rows_are_zero=True))


def _weighted(b: GraphBuilder, weights: Value, x: Value, transposes: bool) -> Value:
    """The weights are rounded where the fused gradients would round them."""
    rounds = host_cpu().multiplies(x.dtype, *x.shape[-2:])
    weights, x = (b.cast(weights, x.dtype), x) if rounds else (weights, b.widen(x))
    return b.matmul(b.swap(weights) if transposes else weights, x)


@store_scores.rule(AttentionGradient)
def write_out(op: AttentionGradient, b: GraphBuilder) -> Value | None:
    """Each gradient builds the same scores, which `cse` then merges."""
    if not _is_worth_storing(op):
        return None
    weights = _weights(op, b)
    if op.of == "value":
        return _weighted(b, weights, op.grad, transposes=True)
    of_weights = b.matmul(op.grad, b.swap(op.value))
    of_scores = b.apply("mul", weights, b.apply("sub", of_weights, b.unsqueeze(op.expected, -1)))
    if op.of in ("bias", "shift"):
        return b.sum(of_scores, -1, keepdim=False) if op.of == "shift" else of_scores
    total = _weighted(b, of_scores, op.key if op.of == "query" else op.query, transposes=op.of == "key")
    return b.apply("mul", total, op.scale)
