"""What the sorts are built with: ops along the last dimension, and keys that carry their positions."""

from stepwell.dialects.core.index import Index, ceil_div, highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Gather, Iota, Scatter
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.scalar.ops import Check, Constant, IndexValue

POSITION_BITS = 32
LONGEST_ROW = 2**31 - 2**16
"""Ranks are counted in 32 bits, with room for padding."""


def iota(b: GraphBuilder, size: Index, like: Value) -> Value:
    return b.emit(Iota(0, like.tensor.with_shape([size]).with_dtype(DType.I64)))


def picked(b: GraphBuilder, x: Value, positions: Value) -> Value:
    """Elements of each row of `x`. `positions` starts with the dimensions that count the rows."""
    return b.emit(Gather(x, (positions,), (*range(x.rank - 1), None)))


def placed(b: GraphBuilder, x: Value, ranks: Value) -> Value:
    """Each element of `x` at its rank in its row."""
    blank = b.emit(Constant(0, x.tensor.with_shape(x.shape)))
    return b.emit(Scatter(blank, (ranks,), (*range(x.rank - 1), None), x))


def in_chunks(b: GraphBuilder, x: Value, chunk: int) -> Value:
    """Each row cut into chunks. The last is filled up with the largest integer, which sorts last."""
    count = ceil_div(x.shape[-1], chunk)
    padded = b.pad(x, x.rank - 1, 0, count * chunk, fill=Combiner.MIN.identity(x.dtype))
    return b.reshape(padded, (*x.shape[:-1], count, chunk))


def joined(b: GraphBuilder, chunks: Value) -> Value:
    *rows, count, chunk = chunks.shape
    return b.reshape(chunks, (*rows, count * chunk))


def histogram(b: GraphBuilder, digits: Value, weights: Value, bins: int) -> Value:
    """For each row, the sum of the weights of each digit."""
    zeros = b.emit(Constant(0, weights.tensor.with_shape((*digits.shape[:-1], bins))))
    dims = (*range(digits.rank - 1), None)
    return b.emit(Scatter(zeros, (digits,), dims, b.broadcast(weights, digits.shape), Combiner.ADD))


def tagged(b: GraphBuilder, keys: Value, dtype: DType = DType.I64) -> Value:
    """Each key with its position in the bits below it. These are distinct, so any sort of them is stable."""
    length, bits = keys.shape[-1], position_bits(dtype, keys.dtype)
    if highest(length) > LONGEST_ROW:
        size = b.emit(IndexValue(length, keys.tensor.with_shape(()).with_dtype(DType.I64)))
        b.insert(Check(b.apply("le", size, LONGEST_ROW), Fault.ASSERTION))
    return b.apply("or", b.apply("shl", b.cast(keys, dtype), bits), b.cast(iota(b, length, keys), dtype))


def position_bits(tags: DType, keys: DType) -> int:
    return POSITION_BITS if tags is DType.I64 else 8 * (tags.bytes - keys.bytes)


def positions_in(b: GraphBuilder, tags: Value, keys: DType) -> Value:
    return b.cast(b.apply("and", tags, (1 << position_bits(tags.dtype, keys)) - 1), DType.I64)
