"""A radix sort, least significant digit first. Its number of passes does not depend on a row's length.

A network sorts each chunk of a row by one digit. Equal digits are then neighbours and move together, to a
place that follows from the chunks' histograms.
"""

from stepwell.dialects.core.index import maximum, round_up
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.sorting.ops import Sort
from stepwell.dialects.graph.sorting.rows import (
    POSITION_BITS,
    histogram,
    iota,
    joined,
    picked,
    placed,
    position_bits,
    positions_in,
    tagged,
)
from stepwell.dialects.scalar.functions import Combiner

_CHUNK_FOR_BYTES = 64
"""With shorter chunks, histograms of whole bytes would take far more memory than the keys."""


def radix_sorted(b: GraphBuilder, tags: Value, key_bits: int, chunk: int) -> Value:
    """The rows in order, followed by padding. Of each tag, only the position is left."""
    last, length = tags.rank - 1, round_up(maximum(tags.shape[-1], 1), chunk)
    digit_bits = 8 if chunk >= _CHUNK_FOR_BYTES else 4
    # With its sign bit flipped, a key has unsigned digits. Those of the padding are all ones.
    tags = b.pad(b.apply("xor", tags, 1 << (POSITION_BITS + key_bits - 1)), last, 0, length, fill=-1)
    for _ in range(0, key_bits, digit_bits):
        chunks = b.reshape(tags, (*tags.shape[:-1], length // chunk, chunk))
        digits = b.apply("and", b.apply("shr", chunks, POSITION_BITS), (1 << digit_bits) - 1)
        ordered = b.emit(Sort(tagged(b, b.cast(digits, DType.I16), DType.I32)))
        digits = b.cast(b.apply("shr", ordered, position_bits(DType.I32, DType.I16)), DType.I64)
        shifts = _shifts(b, histogram(b, digits, b.constant(1, DType.I32, digits), 1 << digit_bits))
        ranks = b.apply("add", b.cast(picked(b, shifts, digits), DType.I64), iota(b, chunk, tags))
        moved = _without_digit(b, picked(b, chunks, positions_in(b, ordered, DType.I16)), digit_bits)
        tags = placed(b, joined(b, moved), joined(b, ranks))
    return tags


def _shifts(b: GraphBuilder, counts: Value) -> Value:
    """For each chunk and digit, an element's rank in the row minus its rank in the chunk."""
    last = counts.rank - 1
    seen = b.emit(Scan(Combiner.ADD, counts, last - 1))
    totals = b.slice(seen, last - 1, counts.shape[-2] - 1, 1)
    smaller_elsewhere = b.apply(
        "sub", b.emit(Scan(Combiner.ADD, b.apply("sub", totals, counts), last)), totals
    )
    return b.apply("add", smaller_elsewhere, seen)


def _without_digit(b: GraphBuilder, tags: Value, digit_bits: int) -> Value:
    """The next digit takes its place, so that all passes share their kernels."""
    rest = b.apply("and", b.apply("shr", tags, digit_bits), -1 << POSITION_BITS)
    return b.apply("or", rest, b.apply("and", tags, (1 << POSITION_BITS) - 1))
