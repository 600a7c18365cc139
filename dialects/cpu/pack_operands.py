"""Packing: the vectors that a loop would load again and again are first copied into a panel."""

from stepwell.dialects.core.index import (
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Builder, Op, Value
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import new_scratch
from stepwell.dialects.cpu.prologues import inside_loops, new_axis, over_steps, prologue_of, reads_along
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.tile.layout import lanes, registers
from stepwell.dialects.tile.ops import Dot, For, Kernel, Load, Store

FEWEST_USES = 2
"""The panels that must share the broadcast factor, for packing that to pay."""


def pack_operands(kernel: Kernel) -> None:
    """Copy what a loop would load again and again into scratch, in the order that it loads it.

    An operand's prologue, such as the decoding of quantised weights, is then computed only once too.
    """
    widening = [dot for dot in kernel.body.find(Dot) if not dot.deferred]
    for x in dict.fromkeys(x for dot in widening for x in (dot.a, dot.b)):
        loops = [loop for loop in x.op.ancestors() if isinstance(loop, For)] if x.op else []
        if loops and all(isinstance(user, Dot) for user in x.users) and _gains(kernel, x, loops[0].counter):
            for level, repeating in enumerate(loops[1:], 1):
                is_reused = _lanes(kernel, x) > 1 or highest(repeating.counter.size) >= FEWEST_USES
                if is_reused and _pack(kernel, x, loops[:level][::-1], repeating):
                    break


def _lanes(kernel: Kernel, x: Value) -> int:
    return max((kernel.schedule.lanes.get(axis.name, 1) for axis in x.axes), default=1)


def _gains(kernel: Kernel, x: Value, k: Symbol) -> bool:
    """Not if it needs no widening, and already lies along K as it is used."""
    load = x.defined_by(Load) if not x.dtype.is_narrow else None
    if _lanes(kernel, x) > 1:
        return not (load and kernel.schedule.deferred)
    is_lone = len(x.axes) == 1 and len(kernel.body.find(Dot)) == 1 and not kernel.schedule.deferred
    return is_lone and not (load and stride_along(load.offset, k) == 1)


def _may_be_innermost(counter: Symbol, counters: list[Symbol], ops: list[Op]) -> bool:
    """Not if each step would divide, as where the rows are an image's pixels."""
    loads = [op for op in ops if isinstance(op, Load)]
    indices = [index for op in loads for index in (op.offset, *(bound.index for bound in op.mask))]
    is_even = all(stride_along(index, counter) is not None for index in indices)
    return is_even and not any(counter in symbols_of(each.size) for each in counters)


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
    *outer, last = counters
    is_along_k, is_broadcast = len(x.axes) == 1 and reads_along(ops, last), _lanes(kernel, x) == 1
    order = [*outer, *x.axes, last] if is_along_k and is_broadcast else [*counters]
    like = Tile(x.dtype.widened, () if is_along_k and is_broadcast else x.axes)
    if not ops or not (found := new_scratch(kernel, like, order)):
        return False
    (scratch, offset), b = found, ScalarBuilder.ahead_of(outermost)
    if is_along_k:
        # Vectors are loaded along K. Those of a panel are then transposed in registers.
        count = max(kernel.schedule.lanes.values(), default=1)
        within = new_axis(kernel, f"{last}_within", (lanes if is_broadcast else registers)(count))
        step = fresh_symbol(f"{last}_pack", ceil_div(last.size, count), kernel.names)
        moved, inside = {last: count * step + within}, needed([Bound(count * step + within, last.size)])
        b = inside_loops(b, [*outer, step])
        packed, packed_at = over_steps(b, ops, moved, within, inside), substitute(offset, moved)
    else:
        # A broadcast factor is read along its rows, which are then what is contiguous.
        swaps = is_broadcast and outer and _may_be_innermost(outer[0], counters, ops)
        b, packed_at, inside = inside_loops(b, [*counters[1:], outer[0]] if swaps else counters), offset, ()
        values: dict[Value, Value] = {}
        packed = [b.emit(op.clone(values)) for op in ops][-1]
    b.insert(Store(scratch, packed_at, b.widen(packed), mask=inside))
    assert x.op is not None
    x.op.replace_with(Builder.ahead_of(x.op).emit(Load(scratch, offset, Tile(scratch.dtype, x.axes))))
    remove_dead_code(kernel.body)
    return True
