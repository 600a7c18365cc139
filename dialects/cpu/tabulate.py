"""Decoding 4-bit weights by table: the 16 values of a group are computed once, and each weight picks one.

Scaling and rounding every weight would take several times as long as multiplying it.
"""

from stepwell.dialects.core.index import Symbol
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.cpu.prologues import new_axis
from stepwell.dialects.scalar.ops import Apply, Cast, IndexValue, Masked, ScalarBuilder, constant_of
from stepwell.dialects.tile.layout import lanes
from stepwell.dialects.tile.ops import Dot, Kernel, Lookup

ENTRIES, LOOKUP_LANES = 16, 32
"""What one byte shuffle of AVX2 takes and gives. A vector of 16 words is itself a table of them."""


def tabulate_nibbles(kernel: Kernel) -> None:
    counts = {
        a: kernel.schedule.lanes.get(a.name) for a in kernel.layouts if a.name in kernel.schedule.deferred
    }
    if not (k := next((a for a, count in counts.items() if count in (ENTRIES, LOOKUP_LANES)), None)):
        return
    word = DType.I32 if counts[k] == ENTRIES else DType.I16 if kernel.schedule.instruction else None
    for dot in kernel.body.find(Dot):
        for x in (x for x in (dot.a, dot.b) if k in x.axes):
            if not (x.dtype.is_half or (word is DType.I32 and x.dtype is DType.F32)):
                continue
            ops: list[Op] = []
            if len(sources := _sources(x, k, ops)) == 1 and _is_nibble(code := sources.pop()):
                dot.replace_operand(x, _looked_up(kernel, ScalarBuilder.ahead_of(dot), ops, code, word))
    remove_dead_code(kernel.body)


def _is_nibble(x: Value) -> bool:
    match x.op:
        case Apply((_, bits), "and") if x.dtype.bytes == 1:
            return constant_of(bits) in range(ENTRIES)
        case Apply((_, count), "shr") if x.dtype is DType.U8:
            return (constant_of(count) or 0) >= 4
        case Masked(first, second) | Apply((_, first, second), "select"):
            return _is_nibble(first) and _is_nibble(second)
    return False


def _sources(x: Value, k: Symbol, ops: list[Op]) -> set[Value]:
    """The values through which `x` varies along K. `ops` gains the arithmetic from them to `x`, in order."""
    if k not in x.axes or x.op in ops:
        return set()
    if _is_nibble(x) or not isinstance(x.op, Apply | Cast):
        return {x}
    found = set[Value]().union(*(_sources(operand, k, ops) for operand in x.op.operands))
    ops.append(x.op)
    return found


def _looked_up(kernel: Kernel, b: ScalarBuilder, ops: list[Op], code: Value, word: DType | None) -> Value:
    entry = new_axis(kernel, "entry", lanes(ENTRIES))
    values = {code: b.cast(b.emit(IndexValue(entry, Tile(DType.I32, (entry,)))), code.dtype)}
    table = [b.emit(op.clone(values)) for op in ops][-1]
    entries = b.widen(table) if word is DType.I32 else table
    return b.emit(Lookup(entries, entry, _as_word(b, code, word) if word else code))


def _as_word(b: ScalarBuilder, code: Value, word: DType) -> Value:
    """Where lanes take turns at the halves of their bytes, each shifts by its own count."""
    match code.op:
        case Masked(first, second, type, mask):
            (byte, one), (same, other) = _half_of(first), _half_of(second)
            if byte is same:
                inside, outside = (b.constant(n, word) for n in (one, other))
                count = b.emit(Masked(inside, outside, type.with_dtype(word), mask))
                return b.apply("and", b.apply("shr", b.cast(byte, word), count), ENTRIES - 1)
    return b.cast(code, word)


def _half_of(code: Value) -> tuple[Value, int]:
    """A byte, and the shift that brings the nibble to its lower half."""
    match code.op:
        case Apply((byte, bits), "and") if constant_of(bits) == ENTRIES - 1:
            upper = byte.defined_by(Apply)
            is_shifted = upper and upper.function == "shr" and constant_of(upper.inputs[1]) == 4
            return (upper.inputs[0], 4) if upper and is_shifted else (byte, 0)
        case Apply((byte, count), "shr") if constant_of(count) == 4:
            return byte, 4
    return code, 0
