"""Splitting a long scan that has few rows. A GPU walks along each row with one warp at most."""

from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Iota
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.tile.layout import WARP

STEPS_IN_A_PART, FEWEST_PARTS = 32, 4
ENOUGH_THREADS = 1 << 16


def split_scans(func: Func) -> None:
    for op in func.body.find(Scan):
        # One part of a product may overflow, where the running product never does.
        if op.combiner is not Combiner.MUL and not op.x.tensor.on_host and _part_length(op.x, op.dim, func):
            op.replace_with(_scan(GraphBuilder.ahead_of(op), op.combiner, op.x, op.dim, func))


def _part_length(x: Value, dim: int, func: Func) -> int | None:
    threads = WARP if all(size == 1 for size in x.shape[dim + 1 :]) else 1
    length, whole = threads * STEPS_IN_A_PART, func.hint(x.shape[dim])
    is_long = whole >= FEWEST_PARTS * length
    return length if is_long and func.hint(x.tensor.numel) // whole * threads < ENOUGH_THREADS else None


def _scan(b: GraphBuilder, combiner: Combiner, x: Value, dim: int, func: Func) -> Value:
    """Each part is scanned by itself, with the total of those before it joined to its first element."""
    if not (length := _part_length(x, dim, func)):
        return b.emit(Scan(combiner, x, dim))
    before, (size, *after), neutral = x.shape[:dim], x.shape[dim:], combiner.identity(x.dtype)
    count = ceil_div(size, length)
    parts = b.reshape(b.pad(x, dim, 0, count * length, fill=neutral), (*before, count, length, *after))
    wide = b.cast(parts, DType.F64 if x.dtype.is_float else x.dtype)
    running = _scan(b, combiner, b.reduce(combiner, wide, [dim + 1]), dim, func)
    joined = b.cast(b.apply(combiner.value, b.pad(running, dim, 1, count, fill=neutral), wide), x.dtype)
    positions = b.along(
        b.emit(Iota(0, x.tensor.with_dtype(DType.I64).with_shape([length]))), dim + 1, parts.rank
    )
    scanned = b.emit(Scan(combiner, b.apply("select", b.apply("eq", positions, 0), joined, parts), dim + 1))
    return b.slice(b.reshape(scanned, (*before, count * length, *after)), dim, 0, size)
