"""Programmatic dependent launch: a kernel starts while the previous one still runs, and waits for its end
before it touches memory.

Only read-only buffers, which no kernel of the segment writes, may be read ahead of that wait.
"""

from stepwell.dialects.core.index import Index, Symbol, ceil_div, fresh_symbol, highest
from stepwell.dialects.core.ir import Block, Builder, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.ops import For, Kernel, Load, width

MOST_PREFETCHES = 96
MOST_READERS = 2
"""If more blocks read each weight, the L2 cache's bandwidth is the limit, and prefetches only use more."""


def allow_dependent_launch(kernel: Kernel) -> None:
    if not gpu.target_of(kernel).has(Feature.DEPENDENT_LAUNCH):
        return
    start = Builder(kernel.body, gpu.first_op_of_work(kernel))
    start.insert(gpu.StartNext())
    if kernel.schedule.starts_late:
        return
    for b in [Builder(role.body, role.body.first) for role in kernel.body.find(gpu.Role)] or [start]:
        b.insert(gpu.AwaitPrevious())


def load_ahead(kernel: Kernel) -> None:
    """Start on the weights before the wait: into registers, or for a pipeline into the L2 cache."""
    read_only = {kernel.body.arguments[n] for n in kernel.settled}
    # Accumulators leave no registers to hold loads across the main loop.
    has_spare_registers = not kernel.body.find(gpu.TensorProduct)
    known = {*kernel.sizes, *kernel.grid, *kernel.layouts, gpu.rank_of(kernel)}
    for wait in kernel.body.find(gpu.AwaitPrevious):
        ahead = Builder.ahead_of(wait)
        for op in ahead.block:
            if (
                isinstance(op, Load)
                and op.buffer in read_only
                and op.symbols <= known
                and has_spare_registers
            ):
                ahead.insert(op)
            elif (
                isinstance(op, For)
                # Loops whose lengths differ between blocks overlap, and all would fetch the same tiles.
                and op.symbols <= {*kernel.sizes, op.counter}
                and highest(op.counter.size) <= MOST_PREFETCHES
            ):
                for load in op.body:
                    if (
                        isinstance(load, gpu.TmaLoad)
                        and width(gpu.shared_type(load.matrix).rows) > 1
                        and gpu.mapped_buffer(load.map) in read_only
                        and load.start_symbols <= {*known, op.counter}
                    ):
                        _prefetch(load, op.counter, kernel, ahead)


def _prefetch(load: gpu.TmaLoad, step: Symbol, kernel: Kernel, b: Builder) -> None:
    """Blocks that load the same tiles divide the prefetches among them."""
    count: Index = 1
    reader: Index = 0
    for axis in (
        axis for axis in (*kernel.grid, gpu.rank_of(kernel)) if axis and axis not in load.start_symbols
    ):
        count, reader = count * axis.size, reader * axis.size + axis
    if highest(count) <= MOST_READERS:
        turn = fresh_symbol("ahead", ceil_div(step.size, count), kernel.names)
        own, columns = count * turn + reader, width(gpu.shared_type(load.matrix).columns)
        start, inside = substituted(load.start, {step: own}), needed([Bound(own, step.size)])
        b.insert(For(turn, Block())).body.insert(gpu.TmaPrefetch(load.map, start, columns, inside))
