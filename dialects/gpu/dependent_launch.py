"""Programmatic dependent launch: a kernel starts while the previous one still runs, and waits for its end
before it touches memory.

Only read-only buffers, which no kernel of the segment writes, may be read ahead of that wait.
"""

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    fresh_symbol,
    minimum,
    product,
    substitute,
    total,
)
from stepwell.dialects.core.ir import Block, Builder, Value, substituted, symbols_in
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.ops import For, Kernel, Let, Load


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
    """Start on the weights before the wait: into registers, or into the slots of a pipeline's ring."""
    read_only = {kernel.body.arguments[n] for n in kernel.settled}
    # Accumulators leave no registers to hold loads across the main loop.
    has_spare_registers = not kernel.body.find(gpu.TensorProduct)
    known = {*kernel.sizes, *kernel.grid, *kernel.layouts, gpu.rank_of(kernel)}
    # Later blocks have nothing to wait for, and would only fetch in a worse order.
    blocks = kernel.hint(product(axis.size for axis in kernel.grid))
    at_once = (
        kernel.schedule.resident_blocks or gpu.target_of(kernel).multiprocessors * kernel.schedule.occupancy
    )
    is_one_wave = blocks <= at_once
    for wait in kernel.body.find(gpu.AwaitPrevious):
        ahead = Builder.ahead_of(wait)
        for op in ahead.block if has_spare_registers else ():
            if isinstance(op, Load) and op.buffer in read_only and op.symbols <= known:
                ahead.insert(op)
        for load in ahead.block.find(gpu.TmaLoad) if is_one_wave and kernel.body.find(gpu.Role) else ():
            if gpu.mapped_buffer(load.map) in read_only:
                _fill_ring(load, known, kernel.names, ahead)


def _first_round(loops: list[For]) -> dict[Symbol, Index]:
    """What the symbols stand for while the innermost loop runs for the first time."""
    symbols: dict[Symbol, Index] = {loop.counter: 0 for loop in loops[1:]}
    for block in [*(loop.parent for loop in reversed(loops)), loops[0].body]:
        for op in block or ():
            if isinstance(op, Let):
                symbols[op.symbol] = substitute(op.index, symbols)
    return symbols


def _fill_ring(load: gpu.TmaLoad, known: set[Symbol | None], names: set[str], b: Builder) -> None:
    """Makes the load's first copies here, one for each slot of its ring.

    The loop still announces their bytes. A barrier's phase cannot end before that, so they may come first.
    """
    slot, loops = load.matrix.defined_by(gpu.Slot), [op for op in load.ancestors() if isinstance(op, For)]
    if not slot or not loops or not (ring := slot.ring.defined_by(gpu.Allocate)):
        return
    first, (inner, *outer) = _first_round(loops), loops
    start, steps, *rounds = substituted((load.start, *(loop.counter.size for loop in loops)), first)
    if not set(symbols_in((start, steps, *rounds))) <= {*known, inner.counter}:
        return
    step = fresh_symbol("ahead", minimum(steps, ring.slots), names)
    at_step = dict.fromkeys([inner.counter, *(op.symbol for op in inner.body.find(gpu.Count))], step)
    symbols = {symbol: substitute(index, at_step) for symbol, index in first.items()} | at_step
    body, values = b.insert(For(step, Block())).body, dict[Value, Value]()
    body.insert(slot.clone(values, symbols))
    body.insert(load.clone(values, symbols)).mask += needed(Bound(0, count) for count in rounds)
    passed = inner.counter + ring.slots * total(loop.counter for loop in outer)
    load.mask += (Bound(0, passed + 1 - ring.slots),)
