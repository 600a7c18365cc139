"""Decoding with grouped queries: the heads that share their keys become the rows of one product.

Each key and value is then loaded once for all of them, and by TMA for the tensor cores. A few groups with
many keys are cut into parts, so that they fill the machine.
"""

import math
from dataclasses import replace

from stepwell.dialects.core.index import Index, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.graph.algebra import Attention
from stepwell.dialects.graph.builder import GraphBuilder, with_rank
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Broadcast, Reshape
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner

FEWEST_GROUPS = 64
"""Each group is one block. With fewer, it is better to keep the heads apart and to split their keys."""
LONGEST_UNCUT, PARTS = 2048, (512, 384, 640, 448, 576, 320, 256)
"""In keys. Short parts share the work out evenly, even where a mask hides most of a cache."""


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
        if (length := _part_length(groups, key.shape[-2])) or groups >= FEWEST_GROUPS:
            stacked = _stacked(op, key, value, b)
            results = _in_parts(stacked, length, b) if length else b.insert(stacked).results
            op.replace_with(*(b.reshape(x, y.shape) for x, y in zip(results, op.results, strict=True)))


def _part_length(groups: int, keys: Index) -> int | None:
    """Parts must be equal, as padding the keys would copy them."""
    if not isinstance(keys, int) or keys <= LONGEST_UNCUT or groups >= 4 * FEWEST_GROUPS:
        return None
    return next((n for n in PARTS if keys % n == 0 and groups * keys // n >= 2 * FEWEST_GROUPS), None)


def _stacked(op: Attention, key: Value, value: Value, b: GraphBuilder) -> Attention:
    rows = (*key.shape[:-2], op.query.shape[-3] // key.shape[-3])

    def by_row(x: Value) -> Value:
        core = before_broadcast(x)
        if with_rank(core.shape, x.rank)[-3] == 1:
            return b.broadcast(core, (*rows, x.shape[-1]))
        return b.reshape(x, (*rows, x.shape[-1]))

    bias, mask, kept = (x and by_row(x) for x in (op.bias, op.mask, op.kept))
    return replace(op, query=by_row(op.query), key=key, value=value, bias=bias, mask=mask, kept=kept)


def _in_parts(op: Attention, length: int, b: GraphBuilder) -> list[Value]:
    """Attention over each part of the keys, and the mean of those, weighted by their masses."""
    batch, rows = op.key.shape[:-2], op.query.shape[-2]
    parts = op.key.shape[-2] // length

    def by_part(x: Value) -> Value:
        core = before_broadcast(x)
        *leading, _ = with_rank(core.shape, x.rank)
        cut = b.reshape(b.broadcast(core, (*leading, x.shape[-1])), (*leading, parts, length))
        return b.broadcast(b.swap(cut, -3, -2), (*batch, parts, rows, length))

    bias, mask, kept = (x and by_part(x) for x in (op.bias, op.mask, op.kept))
    query = b.broadcast(b.unsqueeze(op.query, len(batch)), (*batch, parts, *op.query.shape[-2:]))
    key, value = (b.reshape(x, (*batch, parts, length, x.shape[-1])) for x in (op.key, op.value))
    each = Attention(query, key, value, op.scale, bias, mask, kept=kept, gives_peak=True)
    outputs, *statistics = b.insert(each).results
    log_masses, peaks = (b.unsqueeze(x, x.rank) for x in statistics)
    peak = b.reduce(Combiner.MAX, peaks, -3)
    masses = b.apply("exp", b.apply("add", b.apply("sub", peaks, peak), log_masses))
    # A part that sees no key has NaN for a result.
    terms = b.apply("select", b.apply("eq", log_masses, -math.inf), 0, b.apply("mul", masses, outputs))
    mass = b.sum(masses, -3)
    if op.empty_rows_are_zero:
        is_empty = b.apply("eq", mass, 0)
        peak, mass = b.apply("select", is_empty, 0, peak), b.apply("select", is_empty, 1, mass)
    output, log_mass = b.apply("div", b.sum(terms, -3), mass), b.apply("log", mass)
    return [output, log_mass, peak] if op.gives_peak else [output, b.apply("add", log_mass, peak)]
