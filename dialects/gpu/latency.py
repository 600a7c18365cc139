"""Keeping loads under way in a memory-bound kernel, whose reductions and stores would make them wait."""

from stepwell.dialects.core.ir import Builder, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.tile.ops import For, Kernel, Load, Prefetch, Reduce, Store

NARROWEST_PREFETCH = 8
"""In bytes for each thread. Narrower ones would cost as many instructions as the loads themselves."""


def load_before_reducing(kernel: Kernel) -> None:
    """Start the loads of whole tiles ahead of a reduction, as the assembler moves none past a barrier."""
    if kernel.schedule.rows:
        return
    for block in (kernel.body, *(loop.body for loop in kernel.body.find(For))):
        ops = list(block)
        if not (first := next((op for op in ops if isinstance(op, Reduce)), None)):
            continue
        later = ops[ops.index(first) :]
        declared = {symbol for op in later for symbol in op.declared}
        for op in later:
            if isinstance(op, For | Store):
                break
            if isinstance(op, Load) and set(op.axes) == set(first.x.axes) and not op.symbols & declared:
                block.insert(op, first)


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
