"""Letting attention skip the tiles that its mask hides, by a summary of the mask that is made at run time.

For each block of rows, the summary has the first and the last block of keys that any of those rows sees. That
serves windows, documents, padding and a partly filled cache, whether the mask is an input or is computed.
Layers that share a mask share its summary, as equal ops are merged afterwards.
"""

import math

from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.graph.algebra import SPAN_BLOCK, Attention, AttentionGradient, Scored
from stepwell.dialects.graph.builder import GraphBuilder, with_rank
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Iota
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner

WORTH_SUMMARISING = 1024
"""On a GPU, a sum over no more keys or rows than this gains less than the summary's launches cost."""
MANY_SCORES, MANY_KEYS = 1 << 26, 1 << 22
"""Unless all such sums together have so many scores or elements of keys, and each has several blocks."""
HIDING_GAP = 2.0**126
"""A bias this far below its row's highest hides a key, as the lowest finite number does in many masks."""
STAND_IN_GAP = 60000.0
"""The same, where the bias is known to come from a mask."""


def skip_masked_tiles(func: Func, on_gpu: bool) -> None:
    for op in func.body.find(Scored):
        hiding = _hiding_operand(op, func)
        if hiding is None or op.stop or (isinstance(op, AttentionGradient) and op.of == "bias"):
            continue
        b, core = GraphBuilder.ahead_of(op), before_broadcast(hiding)
        shape = with_rank(core.shape, hiding.rank)
        is_large = not on_gpu or func.hint(hiding.tensor.numel) >= MANY_SCORES
        is_large |= func.hint(op.key.tensor.numel) >= MANY_KEYS
        if func.hint(shape[-2 if op.sums_rows else -1]) <= (
            2 * SPAN_BLOCK if is_large else WORTH_SUMMARISING
        ):
            continue
        if hiding is op.mask:
            seen = _highest_in_blocks(b, b.reshape(core, shape), [-2, -1])
        else:
            gap = STAND_IN_GAP if isinstance(op, Attention) and op.bias_from_mask else HIDING_GAP
            seen = _highest_in_blocks(b, _seen_by_each_row(b, b.reshape(core, shape), gap), [-2])
        start, stop = _span(b, b.swap(seen) if op.sums_rows else seen)
        op.update(start=b.broadcast(start, op.span_shape), stop=b.broadcast(stop, op.span_shape))


def _hiding_operand(op: Scored, func: Func) -> Value | None:
    """A bias that each head has for itself is seldom a mask, and reading it once more would be costly."""
    if op.mask or op.causal or not op.bias:
        return op.mask
    is_shared = func.hint(before_broadcast(op.bias).tensor.numel) < func.hint(op.bias.tensor.numel)
    return op.bias if is_shared else None


def _highest_in_blocks(b: GraphBuilder, x: Value, dims: list[int]) -> Value:
    """`dims` count from the end, and rise."""
    reduced: list[int] = []
    for dim in dims:
        if (size := x.shape[dim]) != 1:
            at, count = x.rank + dim, ceil_div(size, SPAN_BLOCK)
            x = b.pad(x, at, 0, count * SPAN_BLOCK, fill=Combiner.MAX.identity(x.dtype))
            x = b.reshape(x, (*x.shape[:at], count, SPAN_BLOCK, *x.shape[at + 1 :]))
            reduced.append(at + 1)
    return b.reduce(Combiner.MAX, x, reduced, keepdim=False)


def _seen_by_each_row(b: GraphBuilder, bias: Value, gap: float) -> Value:
    """A row whose keys all have one finite bias, however low, sees them all."""
    highest = _highest_in_blocks(b, bias, [-1])
    is_far_below = b.apply("lt", highest, b.apply("sub", b.reduce(Combiner.MAX, highest, -1), gap))
    return b.apply("and", b.apply("not", is_far_below), b.apply("ne", highest, -math.inf))


def _span(b: GraphBuilder, seen: Value) -> tuple[Value, Value]:
    """The first block that is seen in each row of them, and the one after the last. Both are 0 if none is."""
    block = b.emit(Iota(0, Tensor(DType.I64, seen.shape[-1:], on_host=seen.tensor.on_host)))
    afters = b.apply("select", seen, b.apply("add", block, 1), 0)
    firsts = b.apply("select", seen, block, Combiner.MIN.identity(DType.I64))
    stop = b.reduce(Combiner.MAX, afters, -1, keepdim=False)
    return b.apply("min", b.reduce(Combiner.MIN, firsts, -1, keepdim=False), stop), stop
