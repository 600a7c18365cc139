"""Attention of a few rows over many keys, cut into parts so that it fills a GPU."""

import math

from stepwell.dialects.core.index import Index, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.graph.algebra import SPAN_BLOCK, Attention
from stepwell.dialects.graph.builder import GraphBuilder, with_rank
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Iota
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner

MOST_ROWS, LONGEST_UNCUT = 64, 2048
FEWEST_BLOCKS, ENOUGH_BLOCKS = 128, 256
LENGTHS = (512, 384, 640, 256)
"""Short parts share the work out evenly, even where a mask hides most of a cache."""


def part_length(blocks: int, keys: Index) -> int | None:
    """Parts must be equal, as padding the keys would copy them."""
    if not isinstance(keys, int) or keys <= LONGEST_UNCUT or blocks >= ENOUGH_BLOCKS:
        return None
    return next((n for n in LENGTHS if keys % n == 0 and blocks * keys // n >= FEWEST_BLOCKS), None)


def cut_keys(func: Func) -> None:
    """One row is no product, and its sums are split as any others are."""
    for op in func.body.find(Attention):
        *batch, rows, _ = op.query.shape
        has_few_rows = isinstance(rows, int) and 1 < rows <= MOST_ROWS
        if not has_few_rows or not op.query.dtype.is_half or op.causal or op.similarity:
            continue
        if length := part_length(func.hint(product(batch)), op.key.shape[-2]):
            b = GraphBuilder.ahead_of(op)
            results = _in_parts(op, length, b)
            op.replace_with(*(b.reshape(x, y.shape) for x, y in zip(results, op.results, strict=True)))


def _in_parts(op: Attention, length: int, b: GraphBuilder) -> list[Value]:
    """Attention over each part of the keys, and the mean of those, weighted by their masses."""
    batch, rows = op.key.shape[:-2], op.query.shape[-2]
    parts = op.key.shape[-2] // length

    def by_part(x: Value) -> Value:
        core = before_broadcast(x)
        *leading, _ = with_rank(core.shape, x.rank)
        cut = b.reshape(b.broadcast(core, (*leading, x.shape[-1])), (*leading, parts, length))
        return b.broadcast(b.swap(cut, -3, -2), (*batch, parts, rows, length))

    def within_part(end: Value) -> Value:
        blocks, core = length // SPAN_BLOCK, before_broadcast(end)
        first = b.apply("mul", b.emit(Iota(0, end.tensor.with_shape([parts]))), blocks)
        own = b.apply("min", b.apply("max", b.apply("sub", core, first), 0), blocks)
        return b.broadcast(b.unsqueeze(own, own.rank), (*batch, parts, 1))

    bias, mask, kept = (x and by_part(x) for x in (op.bias, op.mask, op.kept))
    query = b.broadcast(b.unsqueeze(op.query, len(batch)), (*batch, parts, *op.query.shape[-2:]))
    key, value = (b.reshape(x, (*batch, parts, length, x.shape[-1])) for x in (op.key, op.value))
    start, stop = (x and within_part(x) for x in (op.start, op.stop))
    each = Attention(
        query, key, value, op.scale, bias, mask, kept=kept, start=start, stop=stop, gives_peak=True
    )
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
