"""Radix selection: finding the key of a given rank in each row, without sorting the row."""

from stepwell.dialects.core.index import Index, highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.graph.movement import Scatter
from stepwell.dialects.graph.sorting.rows import histogram, in_chunks
from stepwell.dialects.scalar.functions import Combiner
from stepwell.frontend.aten.builder import OpBuilder

DIGIT_BITS = 8
BINS = 1 << DIGIT_BITS
_CHUNK = 1024
"""Each chunk has its own histogram, so that few threads add to one count."""


def _position_among_equals(b: OpBuilder, keys: Value, found: Value, rest: Value) -> Value:
    """Of the key that equals `found`, and follows `rest` others that do."""
    last = keys.rank - 1
    equals = b.emit(Scan(Combiner.ADD, b.cast(b.equal(keys, found), rest.dtype), last))
    return b.cast(b.sum(b.cast(b.apply("le", equals, rest), rest.dtype), [last]), DType.I64)


def _key_by_bits(b: OpBuilder, keys: Value, rank: Index) -> tuple[Value, Value]:
    """The key at `rank`, and its rank among equals. Counting needs no histogram, so it runs in vectors."""
    sign = Combiner.MAX.identity(keys.dtype)

    def below(limit: Value) -> Value:
        return b.sum(b.cast(b.less(keys, limit), DType.I32), [keys.rank - 1])

    found = b.full(sign, keys.dtype, (*keys.shape[:-1], 1))
    for bit in (sign, *(1 << n for n in reversed(range(8 * keys.dtype.bytes - 1)))):
        tried = b.apply("xor", found, bit)
        # Stored, or each pass would repeat the choices of all those before it.
        found = b.memory.stored(b.where(b.apply("le", below(tried), rank), tried, found))
    return found, b.sub(b.operand(rank, DType.I32), below(found))


def position_by_bits(b: OpBuilder, keys: Value, rank: Index) -> Value:
    """As `position_of_rank`, with digits of one bit."""
    return _position_among_equals(b, keys, *_key_by_bits(b, keys, rank))


def least_by_bits(b: OpBuilder, keys: Value, count: Index) -> Value:
    """The positions of each row's `count` least keys, in the row's order."""
    keys = b.memory.stored(keys)  # Or each pass would gather them again.
    *rows, length = keys.shape
    last, (found, rest) = len(rows), _key_by_bits(b, keys, count - 1)

    def so_far(flags: Value) -> Value:
        return b.sub(b.emit(Scan(Combiner.ADD, b.cast(flags, DType.I32), last)), 1)

    is_equal = b.equal(keys, found)
    is_taken = b.where(is_equal, b.apply("le", so_far(is_equal), rest), b.less(keys, found))
    places = b.cast(b.where(is_taken, so_far(is_taken), count), DType.I64)  # The others share a spare place.
    blank, positions = b.full(0, DType.I64, (*rows, count + 1)), b.broadcast(b.iota(length), keys.shape)
    return b.slice(b.emit(Scatter(blank, (places,), (*range(last), None), positions)), last, 0, count)


def position_of_rank(b: OpBuilder, keys: Value, rank: Index) -> Value:
    """Where the key lies that a stable sort would put at `rank`. The last dimension stays, with size 1."""
    *rows, length = keys.shape
    last, width, sign = len(rows), 8 * keys.dtype.bytes, Combiner.MAX.identity(keys.dtype)
    counts = DType.I32 if highest(length) + _CHUNK < 1 << 31 else DType.I64
    chunks = in_chunks(b, keys, _CHUNK)
    # The digits found so far, and the wanted key's rank among those that start with them.
    found, rest = b.full(sign, keys.dtype, (*rows, 1)), b.operand(rank, counts)
    for shift in reversed(range(0, width, DIGIT_BITS)):
        digits = b.cast(b.cast(b.apply("shr", b.apply("xor", chunks, sign), shift), DType.U8), DType.I64)
        weights = b.full(1, counts)
        if shift + DIGIT_BITS < width:
            differing = b.apply("shr", b.apply("xor", chunks, b.unsqueeze(found, last)), shift + DIGIT_BITS)
            weights = b.cast(b.equal(differing, 0), counts)
        totals = b.reshape(b.sum(histogram(b, digits, weights, BINS), [last]), (*rows, BINS))
        is_below = b.apply("le", b.emit(Scan(Combiner.ADD, totals, last)), rest)
        digit = b.cast(b.sum(b.cast(is_below, counts), [last]), keys.dtype)
        found = b.apply("xor", found, b.apply("shl", digit, shift))
        rest = b.sub(rest, b.sum(b.where(is_below, totals, 0), [last]))
    return _position_among_equals(b, keys, found, rest)
