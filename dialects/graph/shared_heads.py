"""Decoding with grouped queries: the heads that share their keys become the rows of one product.

Each key and value is then loaded once for all of them, and by TMA for the tensor cores.
"""

from dataclasses import replace

from stepwell.dialects.core.index import product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.graph.algebra import Attention
from stepwell.dialects.graph.builder import GraphBuilder, with_rank
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.key_parts import part_length
from stepwell.dialects.graph.movement import Broadcast, Reshape
from stepwell.dialects.graph.ops import Func

FEWEST_GROUPS = 64
"""Each group is one block. With fewer, the heads stay apart, unless their keys are cut into parts."""


def _groups(x: Value, b: GraphBuilder) -> Value | None:
    """`x` without the repetition of each head for its group."""
    if x.shape[-3] != 1 and with_rank(before_broadcast(x).shape, x.rank)[-3] == 1:
        return b.broadcast(before_broadcast(x), (*x.shape[:-3], 1, *x.shape[-2:]))
    reshape = x.defined_by(Reshape)
    repeated = reshape and reshape.x.defined_by(Broadcast)
    if not reshape or not repeated or reshape.x.rank != x.rank + 1:
        return None
    *batch, groups, members, keys, width = reshape.x.shape
    if (*batch, groups * members, keys, width) != x.shape or with_rank(repeated.x.shape, x.rank + 1)[-3] != 1:
        return None
    return b.reshape(b.broadcast(repeated.x, (*batch, groups, 1, keys, width)), (*batch, groups, keys, width))


def stack_shared_heads(func: Func) -> None:
    for op in func.body.find(Attention):
        if op.query.rank < 3 or op.query.shape[-2] != 1 or not op.query.dtype.is_half:
            continue
        if op.causal or op.similarity:
            continue
        b = GraphBuilder.ahead_of(op)
        key, value = _groups(op.key, b), _groups(op.value, b)
        if not key or not value or key.shape[:-2] != value.shape[:-2]:
            continue
        groups = func.hint(product(key.shape[:-2]))
        if groups >= FEWEST_GROUPS or part_length(groups, key.shape[-2]):
            results = b.insert(_stacked(op, key, value, b)).results
            op.replace_with(*(b.reshape(x, y.shape) for x, y in zip(results, op.results, strict=True)))


def _stacked(op: Attention, key: Value, value: Value, b: GraphBuilder) -> Attention:
    rows = (*key.shape[:-2], op.query.shape[-3] // key.shape[-3])

    def by_row(x: Value) -> Value:
        core = before_broadcast(x)
        if with_rank(core.shape, x.rank)[-3] == 1:
            return b.broadcast(core, (*rows, x.shape[-1]))
        return b.reshape(x, (*rows, x.shape[-1]))

    bias, mask, kept = (x and by_row(x) for x in (op.bias, op.mask, op.kept))
    return replace(op, query=by_row(op.query), key=key, value=value, bias=bias, mask=mask, kept=kept)
