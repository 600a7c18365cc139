"""Prefetching: while one packed panel is multiplied, the next one's lines are on their way from memory.

Packing would otherwise stall on each cache miss. The prefetches are spread over the loop, because a core can
have only a dozen or so misses outstanding.
"""

import math

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    linear_offset,
    stride_along,
    substitute,
)
from stepwell.dialects.core.ir import Block, Builder
from stepwell.dialects.core.types import row_major_strides, unflatten
from stepwell.dialects.cpu.cache_blocking import most_steps
from stepwell.dialects.loop.transforms.strides import CACHE_LINE_BYTES
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.ops import For, Kernel, Load, Prefetch, Scratch, Store, width


def prefetch_panels(kernel: Kernel) -> None:
    if kernel.schedule.deferred:
        return  # Its rows are read from end to end, which the hardware follows.
    for packing in kernel.body.find(For):
        loads = [op for op in packing.body if isinstance(op, Load) and not op.buffer.defined_by(Scratch)]
        packs = any(isinstance(op, Store) and op.buffer.defined_by(Scratch) for op in packing.body)
        if packs and len(loads) == 1 and isinstance(packing.next, For) and not gathered_axes(kernel):
            _prefetch(kernel, loads[0], packing, packing.next)


def _prefetch(kernel: Kernel, load: Load, packing: For, using: For) -> None:
    """Each turn of the innermost loop that uses the panel asks for its share of the next."""
    steps, following = most_steps(packing.counter), _following(packing)
    loops = [using]
    while inner := next((op for op in loops[-1].body if isinstance(op, For)), None):
        loops.append(inner)
    limits = [most_steps(loop.counter) for loop in loops]
    if not isinstance(steps, int) or not following or not all(isinstance(n, int) and n for n in limits):
        return
    lines = _lines(load, {packing.counter: steps} | {axis: width(axis) for axis in load.axes})
    counts = [count for count, _ in lines.values()]
    counters = [loop.counter for loop in loops]
    sizes = [highest(limit or 0) for limit in limits]
    turns = math.prod(sizes)
    share = fresh_symbol("line", ceil_div(math.prod(counts), turns), kernel.names)
    counters.append(share)
    number = linear_offset(counters, row_major_strides([*sizes, share.size]))
    positions = unflatten(number % math.prod(counts), counts)
    within = {symbol: n * lines[symbol][1] for symbol, n in zip(lines, positions, strict=True)}
    loop = Builder(loops[-1].body, loops[-1].body.first).insert(For(share, Block()))
    loop.body.insert(Prefetch(load.buffer, substitute(load.offset, within | following)))


def _following(packing: For) -> dict[Symbol, Index]:
    """The counters of the loops around it, one turn later."""
    moved: dict[Symbol, Index] = {}
    carry: Index = 1
    for counter in (loop.counter for loop in packing.ancestors() if isinstance(loop, For)):
        moved[counter], carry = (counter + carry) % counter.size, (counter + carry) // counter.size
    return moved


def _lines(load: Load, extents: dict[Symbol, int]) -> dict[Symbol, tuple[int, int]]:
    """For each symbol, how many of its values reach new lines, and how far apart. The closest come last."""
    line = CACHE_LINE_BYTES // load.buffer.dtype.bytes
    strides = {symbol: stride_along(load.offset, symbol) for symbol in extents}
    near = {symbol: n if isinstance(n, int) and 0 < n <= line else line + 1 for symbol, n in strides.items()}
    gaps = {symbol: max(line // near[symbol], 1) for symbol in sorted(near, key=lambda s: -near[s])}
    return {symbol: (ceil_div(extents[symbol], gap), gap) for symbol, gap in gaps.items()}
