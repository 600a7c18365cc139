"""Keeping loads under way in a memory-bound kernel, whose reductions and stores would make them wait."""

import math

from stepwell.dialects.core.ir import Builder, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.tile.layout import register_positions
from stepwell.dialects.tile.ops import For, Kernel, Load, Prefetch, Reduce, Store, volume

SPARE_REGISTERS = 6
NARROWEST_PREFETCH = 8
"""In bytes for each thread. Narrower ones would cost as many instructions as the loads themselves."""


def load_before_reducing(kernel: Kernel) -> None:
    """Start loads ahead of a reduction, as the assembler moves none past a barrier.

    Those are tiles as large as the reduced one, and the few numbers of an epilogue, such as a residual.
    """
    if kernel.schedule.rows:
        return
    held = {axis: len(register_positions(layout or ())) for axis, layout in kernel.layouts.items()}
    for block in (kernel.body, *(loop.body for loop in kernel.body.find(For))):
        ops = list(block)
        if not (first := next((op for op in ops if isinstance(op, Reduce)), None)):
            continue
        earlier, later = ops[: ops.index(first)], ops[ops.index(first) :]
        last_load = next((op for op in reversed(earlier) if isinstance(op, Load) or op.declared), None)
        ahead = Builder.after(last_load) if last_load else Builder.ahead_of(first)
        declared = {symbol for op in later for symbol in op.declared}
        points: int | None = volume(first.x.axes)
        spare = SPARE_REGISTERS
        for op in later:
            if isinstance(op, For | Store):
                points = None
            if not isinstance(op, Load) or op.symbols & declared:
                continue
            if volume(op.axes) == points:
                ahead.insert(op)
            elif (registers := math.prod(held[axis] for axis in op.axes)) <= spare:
                ahead.insert(op)
                spare -= registers


def prefetch_steps(kernel: Kernel) -> None:
    """Ask the L2 cache for what a later step of each innermost loop loads, which takes no registers."""
    distance = kernel.schedule.prefetch
    for loop in kernel.body.find(For) if distance else ():
        if loop.body.find(For):
            continue
        declared = {symbol for op in loop.body for symbol in op.declared}
        ahead, b = loop.counter + distance, Builder(loop.body, loop.body.first)
        for load in loop.body.find(Load):
            is_wide = load.run * load.buffer.dtype.bytes >= NARROWEST_PREFETCH
            if is_wide and loop.counter in load.symbols and not load.symbols & declared:
                offset, bounds = substituted((load.offset, load.bounds), {loop.counter: ahead})
                mask = needed([*bounds, Bound(ahead, loop.counter.size)])
                b.insert(Prefetch(load.buffer, offset, mask, load.axes, load.along, load.run))
