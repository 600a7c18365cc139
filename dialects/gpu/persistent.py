"""Passes about how blocks are launched."""

from stepwell.dialects.core.index import Index, Symbol, ceil_div, fresh_symbol, is_multiple, minimum, product
from stepwell.dialects.core.ir import Block
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.ops import For, Kernel, Let

MOST_BLOCKS = 2**31 - 1


def place_symbol(kernel: Kernel) -> Symbol:
    """Counts through the grid. Saying that it fits 32 bits, as it must, keeps its divisions short."""
    return fresh_symbol(
        "place", minimum(product(axis.size for axis in kernel.grid), MOST_BLOCKS), kernel.names
    )


def grid_position(kernel: Kernel, place: Symbol) -> dict[Symbol, Index]:
    digits: list[tuple[Symbol, Index, int]] = [(axis, axis.size, 1) for axis in kernel.grid]
    strip = kernel.schedule.strip
    if strip and len(digits) > 1 and is_multiple((last := kernel.grid[-1]).size, strip):
        digits[-2:] = (last, last.size // strip, strip), digits[-2], (last, strip, 1)
    position: dict[Symbol, Index] = dict.fromkeys(reversed(kernel.grid), 0)
    rest = place + 0
    for n, (axis, count, step) in reversed(list(enumerate(digits))):
        size = minimum(count, MOST_BLOCKS)
        position[axis] += step * (rest % size if n else rest)
        rest //= size
    return position


def make_persistent(kernel: Kernel) -> None:
    """Let each block take many places of the grid, so that it fetches for the next while it ends the last."""
    resident, place = kernel.schedule.resident_blocks, place_symbol(kernel)
    if resident is None or place.high < resident:
        return
    block = fresh_symbol("block", minimum(place.size, resident), kernel.names)
    visit = fresh_symbol("visit", ceil_div(place.size - block, resident), kernel.names)
    body = Block()
    for symbol, index in {place: block + resident * visit, **grid_position(kernel, place)}.items():
        body.insert(Let(symbol, index))
    while work := gpu.first_op_of_work(kernel):
        body.insert(work)
    kernel.body.insert(For(visit, body))
    kernel.grid = (block,)
