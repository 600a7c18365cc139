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
"""What one byte shuffle of AVX2 takes and gives."""


def tabulate_nibbles(kernel: Kernel) -> None:
    along = (a for a in kernel.layouts if kernel.schedule.lanes.get(a.name) == LOOKUP_LANES)
    if not (k := next(along, None)):
        return
    for dot in kernel.body.find(Dot):
        for x in (x for x in (dot.a, dot.b) if x.dtype.is_half and k in x.axes):
            ops: list[Op] = []
            if len(sources := _sources(x, k, ops)) == 1 and _is_nibble(code := sources.pop()):
                dot.replace_operand(x, _looked_up(kernel, ScalarBuilder.ahead_of(dot), ops, code))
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


def _looked_up(kernel: Kernel, b: ScalarBuilder, ops: list[Op], code: Value) -> Value:
    entry = new_axis(kernel, "entry", lanes(ENTRIES))
    values = {code: b.cast(b.emit(IndexValue(entry, Tile(DType.I32, (entry,)))), code.dtype)}
    table = [b.emit(op.clone(values)) for op in ops][-1]
    return b.emit(Lookup(table, entry, code))
