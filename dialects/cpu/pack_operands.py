"""Packing: the vectors that a loop would load again and again are first copied into a panel."""

from dataclasses import replace
from typing import Any, cast

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    calls_in,
    ceil_div,
    fresh_symbol,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Op, Value, substituted, symbols_in
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import new_scratch
from stepwell.dialects.scalar.ops import Elementwise, ScalarBuilder
from stepwell.dialects.tile.layout import layout_of, registers
from stepwell.dialects.tile.ops import Axis, Broadcast, Dot, For, Kernel, Load, Scratch, Store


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


def _prologue(x: Value, loop: For) -> list[Op] | None:
    """The ops in `loop` that compute `x`, if they only load from the kernel's arguments and compute."""
    needed = backward_slice([x.op])
    ops = [op for op in loop.body.walk() if op in needed]
    carried = {value for each in (loop, *loop.body.find(For)) for value in each.body.arguments}
    is_pure = all(
        isinstance(op, Elementwise | Broadcast)
        or (isinstance(op, Load) and not op.buffer.defined_by(Scratch))
        for op in ops
    )
    return ops if is_pure and not any(carried.intersection(op.operands) for op in ops) else None


def _pack(kernel: Kernel, x: Value, loops: list[For], repeating: For) -> bool:
    counters, outermost = [loop.counter for loop in loops], repeating
    ops: list[Op] = []
    for loop in (repeating, *repeating.ancestors()):
        if not isinstance(loop, For) or not (wider := _prologue(x, loop)):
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
    values: dict[Value, Value] = {}
    if any(isinstance(op, Load) and _moves_along(op, last) for op in ops):
        # Squares are loaded along the loop, and transposed in registers.
        names = kernel.names
        step, within = (fresh_symbol(f"{last}_pack", n, names) for n in (ceil_div(last.size, count), count))
        kernel.body.insert(Axis(within, layout_of(registers(count))), kernel.body.first)
        moved, inside = {last: count * step + within}, needed([Bound(count * step + within, last.size)])
        b = ScalarBuilder(b.insert(For(step, Block())).body)
        for op in ops:
            values[op.result] = b.emit(_over_square(op, values, moved, within, inside))
        packed_at = substitute(offset, moved)
    else:
        b, packed_at, inside = ScalarBuilder(b.insert(For(last, Block())).body), offset, ()
        for op in ops:
            b.insert(op.clone(values))
    b.insert(Store(scratch, packed_at, b.widen(values[x]), mask=inside))
    assert x.op is not None
    x.op.replace_with(Builder.ahead_of(x.op).emit(Load(scratch, offset, Tile(scratch.dtype, x.axes))))
    remove_dead_code(kernel.body)
    return True


def _moves_along(load: Load, counter: Symbol) -> bool:
    """Whether it reads neighbouring elements as the counter goes, perhaps each several times."""
    return stride_along(load.offset, counter) == 1 or (
        any(counter in call.symbols and call.function == "//" for call in calls_in(load.offset))
        and load.buffer.dtype.bytes == 1
    )


def _over_square(
    op: Op, values: dict[Value, Value], moved: dict[Symbol, Index], within: Symbol, inside: Mask
) -> Op:
    """A copy of `op` that does several steps of the loop at once, along the axis `within`."""
    fields = {name: substituted(getattr(op, name), moved) for name in op.indexing_fields}
    if "type" not in fields:
        return op.clone(values)
    operands = {name: values.get(x := getattr(op, name), x) for name in op.operand_fields}
    if isinstance(op, Load) and op.symbols & moved.keys():
        fields["edges"] += inside
    is_varying = within in symbols_in(tuple(fields.values())) or any(
        within in getattr(x.type, "axes", ()) for x in operands.values()
    )
    if is_varying:
        fields["type"] = Tile(op.result.dtype, (*op.result.axes, within))
    copy: Op = replace(cast(Any, op), **fields, **operands)
    return copy
