"""Prefetching: while one packed panel is multiplied, the next one's lines are on their way from memory.

Packing would otherwise stall on each cache miss. The prefetches are spread over the loop, because a core can
have only a dozen or so misses outstanding.
"""

import itertools
import math
from functools import partial
from operator import is_not
from typing import TypeGuard

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    linear_offset,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Op, Value
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import row_major_strides, unflatten
from stepwell.dialects.cpu.cache_blocking import most_steps
from stepwell.dialects.cpu.prologues import packs
from stepwell.dialects.cpu.vectorise import unclamped
from stepwell.dialects.loop.transforms.strides import CACHE_LINE_BYTES
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.tile.accesses import gathered_axes, repeats_along
from stepwell.dialects.tile.ops import (
    Access,
    Dot,
    For,
    Kernel,
    Let,
    Load,
    MultiplyPanels,
    Prefetch,
    Scratch,
    width,
)

STREAM_AHEAD = 8192
"""In bytes. The hardware's own prefetcher stops at the end of each page."""


def prefetch_panels(kernel: Kernel) -> None:
    if kernel.schedule.deferred:
        for dot in kernel.body.find(Dot):
            _prefetch_weights(kernel, dot)
        return
    for packing in kernel.body.find(For):
        loads = [op for op in packing.body.find(Load) if not op.buffer.defined_by(Scratch)]
        if packs(packing) and loads and _only_multiplies(packing.next) and not gathered_axes(kernel):
            _prefetch(kernel, max(loads, key=_size), packing, packing.next)


def _only_multiplies(op: Op | None) -> TypeGuard[For]:
    """Whether it is a loop that packs no panel of its own."""
    return isinstance(op, For) and not any(map(packs, op.body.find(For)))


def _size(load: Load) -> int:
    return highest(load.buffer.tensor.numel)


def _prefetch_weights(kernel: Kernel, dot: Dot) -> None:
    """Without a panel, each step asks for the weights of a later one, or for those of the next tile."""
    loads = (op for op in backward_slice([dot.a.op, dot.b.op]) if isinstance(op, Load))
    given = {op for op in loads if op.parent is dot.parent and not op.buffer.defined_by(Scratch)}
    in_order = (op for op in dot.parent or () if op in given and isinstance(op, Load))
    load = max(in_order, key=_size, default=None)
    if not load or load.symbols & gathered_axes(kernel).keys():
        return
    rows = (axis for axis in load.axes if axis.name not in kernel.schedule.deferred)
    tile = (width(axis) * n for axis in rows if isinstance(n := stride_along(load.offset, axis), int))
    ahead = max(STREAM_AHEAD // load.buffer.dtype.bytes, *tile, 0)
    for start in _line_starts(kernel, load):
        Builder.ahead_of(load).insert(Prefetch(load.buffer, start + ahead))


def _line_starts(kernel: Kernel, access: Access) -> list[Index]:
    """An offset in each cache line of a tile, if its vectors are contiguous."""
    line = CACHE_LINE_BYTES // access.buffer.dtype.bytes
    steps = (range(0, width(a), line if a.name in kernel.schedule.lanes else 1) for a in access.axes)
    points = (dict(zip(access.axes, point, strict=True)) for point in itertools.product(*steps))
    return [substitute(access.offset, point) for point in points]


def prefetch_epilogue(kernel: Kernel) -> None:
    """While a tile is multiplied, the lines that its epilogue reads and writes are on their way.

    Not with AMX, whose tiles would wait for them.
    """
    if kernel.schedule.deferred or kernel.schedule.rolled or gathered_axes(kernel):
        return
    panels = [op for op in kernel.body.find(MultiplyPanels) if not op.has_tiles]
    for access in kernel.body.find(Access):
        loop = next(access.ancestors())
        if not isinstance(loop, For) or not _is_streamed(kernel, access):
            continue
        product = next((op for op in loop.body if isinstance(op, For) and op.body.find(Dot)), None)
        if product and not any(isinstance(op, Let | Bind) for op in loop.body):
            _insert(access, _line_starts(kernel, access), product)
        elif panels and any(isinstance(op, Load) and op.buffer is panels[0].sums for op in loop.body):
            (rows,) = (axis for axis in access.axes if axis.name not in kernel.schedule.lanes)
            strip = next(panels[0].ancestors())
            assert isinstance(strip, For)
            count = panels[0].shape[0] // width(rows)
            tiles = ({loop.counter: count * strip.counter + n} for n in range(count))
            starts = [substitute(start, tile) for tile in tiles for start in _line_starts(kernel, access)]
            _insert(access, starts, panels[0])


def _is_streamed(kernel: Kernel, access: Access) -> bool:
    along = [axis for axis in access.axes if axis.name in kernel.schedule.lanes]
    is_matrix = len(access.axes) == 2 and set(access.axes) <= symbols_of(access.offset)
    is_contiguous = len(along) == 1 and stride_along(access.offset, along[0]) == 1
    return is_matrix and is_contiguous and not access.buffer.defined_by(Scratch)


def _insert(access: Access, starts: list[Index], before: Op) -> None:
    """An access may depend on a loop or a position that comes only after the product."""
    known = set(access.axes)
    for owner in (before, *before.ancestors()):
        earlier = itertools.takewhile(partial(is_not, owner), owner.parent or ())
        known.update(symbol for op in earlier if not isinstance(op, For) for symbol in op.declared)
        known.update(() if owner is before else owner.declared)
    for start in starts:
        if symbols_of(start) <= known:
            Builder.ahead_of(before).insert(Prefetch(access.buffer, start))


def _prefetch(kernel: Kernel, load: Load, packing: For, using: For) -> None:
    """Each turn of the innermost loop that uses the panel asks for its share of the next."""
    nest = [loop.counter for loop in (packing, *packing.body.find(For)) if load in loop.body.find(Load)]
    steps = {counter: n for counter in nest if isinstance(n := most_steps(counter), int)}
    loops, following = [using], _following(packing)
    while inner := next((op for op in loops[-1].body if isinstance(op, For)), None):
        loops.append(inner)
    limits = [most_steps(loop.counter) for loop in loops]
    if len(steps) < len(nest) or not following or not all(isinstance(n, int) and n for n in limits):
        return
    offset = unclamped(load)
    axes = [axis for axis in load.axes if repeats_along(offset, axis) in (None, 1)]
    if any(stride_along(offset, axis) is None for axis in axes):
        return  # Working out each lane's address again would take longer than the product.
    lines = _lines(load.buffer, offset, steps | {axis: width(axis) for axis in axes})
    counts = [count for count, _ in lines.values()]
    counters = [loop.counter for loop in loops]
    sizes = [highest(limit or 0) for limit in limits]
    turns = math.prod(sizes)
    share = fresh_symbol("line", ceil_div(math.prod(counts), turns), kernel.names)
    counters.append(share)
    number = linear_offset(counters, row_major_strides([*sizes, share.size]))
    positions = unflatten(number % math.prod(counts), counts)
    within = {symbol: n * lines[symbol][1] for symbol, n in zip(lines, positions, strict=True)}
    offset = substitute(offset, dict.fromkeys(load.axes, 0) | within | following)
    if isinstance(product := loops[-1].body.last, MultiplyPanels) and product.has_tiles:
        product.update(line=share, ahead=load.buffer, ahead_at=offset)
    else:
        loop = Builder(loops[-1].body, loops[-1].body.first).insert(For(share, Block()))
        loop.body.insert(Prefetch(load.buffer, offset))


def _following(packing: For) -> dict[Symbol, Index]:
    """The counters of the loops around it, one turn later."""
    moved: dict[Symbol, Index] = {}
    carry: Index = 1
    for counter in (loop.counter for loop in packing.ancestors() if isinstance(loop, For)):
        moved[counter], carry = (counter + carry) % counter.size, (counter + carry) // counter.size
    return moved


def _lines(buffer: Value, offset: Index, extents: dict[Symbol, int]) -> dict[Symbol, tuple[int, int]]:
    """For each symbol, how many of its values reach new lines, and how far apart. The closest come last."""
    line = CACHE_LINE_BYTES // buffer.dtype.bytes
    strides = {symbol: stride_along(offset, symbol) for symbol in extents}
    near = {symbol: n if isinstance(n, int) and 0 < n <= line else line + 1 for symbol, n in strides.items()}
    gaps = {symbol: max(line // near[symbol], 1) for symbol in sorted(near, key=lambda s: -near[s])}
    return {symbol: (ceil_div(extents[symbol], gap), gap) for symbol, gap in gaps.items()}
