"""Passes about how blocks are launched."""

from stepwell.dialects.core.index import ceil_div, fresh_symbol, minimum, product
from stepwell.dialects.core.ir import Block, Builder
from stepwell.dialects.core.types import unflatten
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.machine import GPUS
from stepwell.dialects.tile.ops import For, Kernel, Let


def make_persistent(kernel: Kernel) -> None:
    """Let each block take many places of the grid, so that it fetches for the next while it ends the last."""
    resident, sizes = kernel.schedule.resident_blocks, [axis.size for axis in kernel.grid]
    if resident is None or minimum(places := product(sizes), resident) == places:
        return
    names = kernel.names
    block = fresh_symbol("block", minimum(places, resident), names)
    visit = fresh_symbol("visit", ceil_div(places - block, resident), names)
    body = Block()
    for axis, index in zip(kernel.grid, unflatten(block + resident * visit, sizes), strict=True):
        body.insert(Let(axis, index))
    while work := gpu.first_op_of_work(kernel):
        body.insert(work)
    kernel.body.insert(For(visit, body))
    kernel.grid = (block,)


def launch_early(kernel: Kernel) -> None:
    """Set up while the previous kernel still runs, and wait for it only before touching memory."""
    if GPUS[kernel.schedule.target].is_hopper:
        Builder(kernel.body, gpu.first_op_of_work(kernel)).insert(gpu.AwaitPrevious())
