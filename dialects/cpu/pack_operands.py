"""Packing: the vectors that a loop would load again and again are first copied into a panel."""

from itertools import takewhile

from stepwell.dialects.core.index import ceil_div, fresh_symbol, stride_along, substitute, symbols_of
from stepwell.dialects.core.ir import Block, Builder, Op, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import new_scratch
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.tile.layout import layout_of, registers
from stepwell.dialects.tile.ops import Axis, Dot, For, Kernel, Load, Scratch, Store


def pack_operands(kernel: Kernel) -> None:
    """Copy vectors that a loop would load again and again into scratch, in the order that it loads them."""
    for load in kernel.body.find(Load):
        in_vectors = any(axis.name in kernel.schedule.lanes for axis in load.axes)
        if (
            in_vectors
            and not load.buffer.defined_by(Scratch)
            and all(isinstance(user, Dot) for user in load.result.users)
        ):
            loops = [loop for loop in load.ancestors() if isinstance(loop, For)]
            for level, repeating in enumerate(loops[1:], 1):
                if _pack(kernel, load, loops[:level][::-1], repeating):
                    break


def _pack(kernel: Kernel, load: Load, loops: list[For], repeating: Op) -> bool:
    counters = [loop.counter for loop in loops]
    needs = load.symbols.union(*(symbols_of(counter.size) for counter in counters)) - set(counters)

    def is_repeating(loop: Op) -> bool:
        return isinstance(loop, For) and not any(needs & {*op.declared} for op in (loop, *loop.body.walk()))

    if not is_repeating(repeating):
        return False
    *_, repeating = takewhile(is_repeating, (repeating, *repeating.ancestors()))
    if not (found := new_scratch(kernel, Tile(load.type.dtype.widened, load.axes), counters)):
        return False
    scratch, offset = found
    b = ScalarBuilder.ahead_of(repeating)
    for counter in counters[:-1]:
        b = ScalarBuilder(b.insert(For(counter, Block())).body)
    last, count = counters[-1], max(kernel.schedule.lanes.get(axis.name, 1) for axis in load.axes)
    if stride_along(load.offset, last) == 1:
        # Squares are loaded along the loop, and transposed in registers.
        names = kernel.names
        step, within = (fresh_symbol(f"{last}_pack", n, names) for n in (ceil_div(last.size, count), count))
        kernel.body.insert(Axis(within, layout_of(registers(count))), kernel.body.first)
        moved, inside = {last: count * step + within}, needed([Bound(count * step + within, last.size)])
        mask, edges = substituted(load.mask, moved), substituted(load.edges, moved) + inside
        square = Load(
            load.buffer,
            substitute(load.offset, moved),
            Tile(load.type.dtype, (*load.axes, within)),
            edges,
            mask=mask,
        )
        b = ScalarBuilder(b.insert(For(step, Block())).body)
        b.insert(Store(scratch, substitute(offset, moved), b.widen(b.emit(square)), mask=inside))
    else:
        b = ScalarBuilder(b.insert(For(last, Block())).body)
        b.insert(Store(scratch, offset, b.widen(b.emit(load.clone({})))))
    load.replace_with(Builder.ahead_of(load).emit(Load(scratch, offset, Tile(scratch.dtype, load.axes))))
    return True
