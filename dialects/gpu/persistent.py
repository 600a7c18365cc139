"""Which output tiles a block works on: the order of the grid, and persistent blocks that take many."""

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    is_multiple,
    maximum,
    minimum,
    product,
)
from stepwell.dialects.core.ir import Block
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.declining import decline
from stepwell.dialects.tile.ops import For, Kernel, Let

MOST_BLOCKS = 2**31 - 1


def output_tile_symbol(kernel: Kernel) -> Symbol:
    """Numbers the output tiles. A launch has under 2**31 blocks, and saying so keeps divisions in 32 bits."""
    return fresh_symbol(
        "output_tile", minimum(product(axis.size for axis in kernel.grid), MOST_BLOCKS), kernel.names
    )


def grid_position(kernel: Kernel, output_tile: Symbol) -> dict[Symbol, Index]:
    position: dict[Symbol, Index] = {}
    axes, rest, strip = list(kernel.grid), output_tile + 0, kernel.schedule.strip
    if strip and len(axes) > 1:
        *axes, down, across = axes
        height, columns = (minimum(axis.size, MOST_BLOCKS) for axis in (down, across))
        area = minimum(height * columns, MOST_BLOCKS)
        within, rest = rest % area if axes else rest, rest // area
        first = within // minimum(strip * height, MOST_BLOCKS) * strip
        within %= minimum(strip * height, MOST_BLOCKS)
        width = strip if is_multiple(columns, strip) else maximum(minimum(columns - first, strip), 1)
        position = {across: first + within % width, down: within // width}
    for axis in reversed(axes):
        size = minimum(axis.size, MOST_BLOCKS)
        position[axis], rest = rest if axis is axes[0] else rest % size, rest // size
    return position


def _round_robin(block: Symbol, blocks: int, tiles: Index, kernel: Kernel) -> tuple[Symbol, Index]:
    """The counter of a block's visits, and the output tile that it takes at each."""
    visit = fresh_symbol("visit", ceil_div(tiles - block, blocks), kernel.names)
    return visit, block + blocks * visit


def _back_and_forth(block: Symbol, blocks: int, tiles: Index, kernel: Kernel) -> tuple[Symbol, Index]:
    """Where tiles get shorter along the grid, the block with one round's longest gets the next's shortest."""
    mirrored = 2 * blocks - 1 - block
    count = sum((tiles - first + 2 * blocks - 1) // (2 * blocks) for first in (block, mirrored))
    visit = fresh_symbol("visit", count, kernel.names)
    return visit, 2 * blocks * (visit // 2) + block + visit % 2 * (mirrored - block)


def make_persistent(kernel: Kernel) -> None:
    """Let each block take many output tiles, so that it fetches for the next during the last's epilogue."""
    resident, output_tile = kernel.schedule.resident_blocks, output_tile_symbol(kernel)
    if kernel.schedule.strip and len(kernel.grid) < 2:
        decline(kernel, "strip", "the grid needs two axes")
    if resident is None:
        return
    resident = ceil_div(resident, gpu.cluster_size(kernel))
    if output_tile.high < resident:
        decline(kernel, "resident_blocks", "there are no more output tiles than blocks")
        return
    block = fresh_symbol("block", minimum(output_tile.size, resident), kernel.names)
    is_uneven = any(
        loop.symbols - {loop.counter, *kernel.sizes} for loop in kernel.body if isinstance(loop, For)
    )
    visit, number = (_back_and_forth if is_uneven else _round_robin)(
        block, resident, output_tile.size, kernel
    )
    body = Block()
    for symbol, index in {output_tile: number, **grid_position(kernel, output_tile)}.items():
        body.insert(Let(symbol, index))
    while work := gpu.first_op_of_work(kernel):
        body.insert(work)
    kernel.body.insert(For(visit, body))
    kernel.grid = (block,)
