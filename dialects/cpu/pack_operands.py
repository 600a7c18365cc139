"""Packing: the vectors that a loop would load again and again are first copied into a panel."""

from stepwell.dialects.core.index import (
    ceil_div,
    fresh_symbol,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Op, Value
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import new_scratch
from stepwell.dialects.cpu.prologues import new_axis, over_steps, prologue_of, reads_along
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.tile.layout import registers
from stepwell.dialects.tile.ops import Dot, For, Kernel, Load, Store


def pack_operands(kernel: Kernel) -> None:
    """Copy vectors that a loop would load again and again into scratch, in the order that it loads them.

    An operand's prologue, such as the decoding of quantised weights, is then computed only once too.
    """
    for x in dict.fromkeys(x for dot in kernel.body.find(Dot) for x in (dot.a, dot.b)):
        in_vectors = any(axis.name in kernel.schedule.lanes for axis in x.axes)
        if x.op and in_vectors and all(isinstance(user, Dot) for user in x.users):
            loops = [loop for loop in x.op.ancestors() if isinstance(loop, For)]
            for level, repeating in enumerate(loops[1:], 1):
                if _pack(kernel, x, loops[:level][::-1], repeating):
                    break


def _pack(kernel: Kernel, x: Value, loops: list[For], repeating: For) -> bool:
    counters, outermost = [loop.counter for loop in loops], repeating
    ops: list[Op] = []
    for loop in (repeating, *repeating.ancestors()):
        if not isinstance(loop, For) or not (wider := prologue_of(x, loop)):
            break
        needs = {s for op in wider for s in op.symbols}.union(*(symbols_of(each.size) for each in counters))
        if any((needs - set(counters)) & {*op.declared} for op in (loop, *loop.body.walk())):
            break
        ops, outermost = wider, loop
    if not ops or not (found := new_scratch(kernel, Tile(x.dtype.widened, x.axes), counters)):
        return False
    scratch, offset = found
    b = ScalarBuilder.ahead_of(outermost)
    for counter in counters[:-1]:
        b = ScalarBuilder(b.insert(For(counter, Block())).body)
    last, count = counters[-1], max(kernel.schedule.lanes.get(axis.name, 1) for axis in x.axes)
    if reads_along(ops, last):
        # Squares are loaded along the loop, and transposed in registers.
        within = new_axis(kernel, f"{last}_within", registers(count))
        step = fresh_symbol(f"{last}_pack", ceil_div(last.size, count), kernel.names)
        moved, inside = {last: count * step + within}, needed([Bound(count * step + within, last.size)])
        b = ScalarBuilder(b.insert(For(step, Block())).body)
        packed, packed_at = over_steps(b, ops, moved, within, inside), substitute(offset, moved)
    else:
        b, packed_at, inside = ScalarBuilder(b.insert(For(last, Block())).body), offset, ()
        values: dict[Value, Value] = {}
        packed = [b.emit(op.clone(values)) for op in ops][-1]
    b.insert(Store(scratch, packed_at, b.widen(packed), mask=inside))
    assert x.op is not None
    x.op.replace_with(Builder.ahead_of(x.op).emit(Load(scratch, offset, Tile(scratch.dtype, x.axes))))
    remove_dead_code(kernel.body)
    return True
