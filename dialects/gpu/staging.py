"""Fetching what a product's warps load for themselves, such as a bias or a residual, as they do operands.

In an accumulator's layout a thread loads many short pieces, and has no registers to keep them all under way.
So it would wait for memory many times over. TMA brings them to shared memory ahead of time instead.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import is_not

from stepwell.dialects.core.index import (
    Index,
    fresh_symbol,
    highest,
    is_multiple,
    lowest,
    stride_along,
    substitute,
)
from stepwell.dialects.core.ir import Block, Builder, Op
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_budget
from stepwell.dialects.gpu.pipeline import end_of_use, operand_bytes, twins_among, users_in_block
from stepwell.dialects.gpu.tma import FEWEST_STAGES, LONGEST_BOX, LONGEST_DIMENSION, declare_map
from stepwell.dialects.scalar.ops import Elementwise
from stepwell.dialects.targets.gpu import WARPGROUP
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined
from stepwell.dialects.tile.ops import Axis, Broadcast, Copy, For, Kernel, Load, Shared, width
from stepwell.dialects.tile.passes import simplify

EPILOGUE_SLOTS = 2
"""One output tile is finished while the next one's loads arrive."""
MOST_LOADS = 8
"""Each takes a tensor map among the kernel's parameters, whose size is limited."""
LONG_LOOP = 16
"""Over more steps than this, one more slot of operands is worth more than a short epilogue."""


def stage_loads(kernel: Kernel) -> None:
    schedule, accumulators = kernel.schedule, {product.axes[:2] for product in kernel.body.find(gpu.Wgmma)}
    shapes = {frozenset(axes[1:]) for axes in accumulators}
    # Small blocks share a multiprocessor, which hides their waits, and whole tiles would crowd them out.
    if schedule.occupancy == 1 and schedule.warps > WARPGROUP:
        shapes |= set(map(frozenset, accumulators))
    gathered = gathered_axes(kernel).keys()
    for loop in kernel.body.find(For):
        loads = [op for op in loop.body if isinstance(op, Load) and frozenset(op.axes) in shapes]
        loads = [load for load in loads if not load.symbols & gathered]
        loads.sort(key=lambda load: len(load.axes))  # Vectors gain most for their room.
        fetches = loop.body.find(gpu.Fetch)
        if loads and fetches and schedule.stages > 1:
            (_stage_in_step if loop.initial else _stage_in_epilogue)(kernel, loop.body, loads[:MOST_LOADS])
    simplify(kernel)


def _stage_in_step(kernel: Kernel, block: Block, loads: list[Load]) -> None:
    """No mbarrier alone keeps TMA's next write behind a thread's read, so a fence ends the use of a slot.
    What is read while an operand is in use ends with it, and so joins its ring."""
    operands = twins_among([op for op in block if isinstance(op, gpu.Fetch)])
    if any(isinstance(op, For) and op.body.find(gpu.Fetch) for op in block):
        return
    reads = [read for load in loads if (read := _through_shared(kernel, load, [None], FEWEST_STAGES))]
    ops, uses = list(block), [(users_in_block(twins)[0], end_of_use(twins)) for twins in operands]
    spans = [range(ops.index(start), ops.index(end)) for start, end in uses]
    places = map(ops.index, reads)
    for end in sorted({max((span.stop for span in spans if n in span), default=n) for n in places}):
        Builder.after(ops[end]).insert(gpu.Fence())


def _stage_in_epilogue(kernel: Kernel, block: Block, loads: list[Load]) -> None:
    """The producer fetches these after the last operands, so they may be read only after those."""
    main_loops = [op for op in block if isinstance(op, For) and op.body.find(gpu.Fetch)]
    is_long = any(highest(loop.counter.size) > LONG_LOOP for loop in main_loops)
    reads, slots = [], range(EPILOGUE_SLOTS, 0, -1)
    for load in loads:
        early = _ahead_of(main_loops[-1], load) if main_loops else []
        stages = FEWEST_STAGES + (is_long and len(load.axes) == 2)
        if early is not None and (read := _through_shared(kernel, load, slots, stages)):
            reads.append(read)
            assert read.matrix.op is not None
            for op in reversed([read.matrix.op, read, *early[1:]] if early else []):
                Builder.after(main_loops[-1]).insert(op)
    if reads:
        ops = list(block)
        rest = ops[max(map(ops.index, reads)) :]
        Builder(block, next((op for op in rest if isinstance(op, Copy | For)), None)).insert(gpu.Fence())


def _ahead_of(loop: For, load: Load) -> list[Op] | None:
    """The load and what follows from it, as far as they precede the loop. None if they have to."""
    found: list[Op] = []
    for op in takewhile(partial(is_not, loop), loop.parent or ()):
        if op is load or any(x.op in found for x in op.operands):
            found.append(op)
    users = (user for op in found for x in op.results for user in x.users)
    inner = {loop, *loop.body.walk()}
    is_free = all(isinstance(op, Elementwise | Broadcast) for op in found[1:]) and inner.isdisjoint(users)
    return found if is_free else None


def _through_shared(kernel: Kernel, load: Load, slots: Iterable[int | None], stages: int) -> gpu.Read | None:
    """Replaces the load by a read of shared memory, if a count of `slots` fits beside the `stages`."""
    with suppress(Declined):
        fetch, row, column = (_vector if len(load.axes) == 1 else _matrix)(kernel, load)
        b = Builder.ahead_of(load)
        b.insert(fetch)
        for fetch.slots in slots:
            if operand_bytes(kernel, min(kernel.schedule.stages, stages)) <= shared_budget(kernel):
                read = b.insert(gpu.Read(fetch.result, row, column, load.type))
                load.replace_with(read.result)
                return read
        fetch.erase()
    return None


def _matrix(kernel: Kernel, load: Load) -> tuple[gpu.Fetch, Index, Index]:
    rows, columns = sorted(load.axes, key=lambda axis: stride_along(load.offset, axis) == 1)
    matrix = Shared(load.type.dtype, rows, columns)
    if width(columns) * matrix.dtype.bytes % 32:
        raise Declined("its rows are too short")
    return gpu.Fetch(*declare_map(kernel, load, rows, columns, matrix), matrix), rows, columns


def _vector(kernel: Kernel, load: Load) -> tuple[gpu.Fetch, Index, Index]:
    """TMA starts at a multiple of 16 bytes, so it may bring a few elements more."""
    (axis,), span, chunk = load.axes, load.buffer.tensor.span, 16 // load.type.dtype.bytes
    first = substitute(load.offset, {axis: 0})
    skipped = 0 if is_multiple(first, chunk) else first % chunk
    length = width(axis) + (0 if skipped == 0 else chunk)
    fits = length % chunk == 0 and length <= LONGEST_BOX and lowest(span) <= LONGEST_DIMENSION
    if load.mask or stride_along(load.offset, axis) != 1 or not fits:
        raise Declined("it is no plain run of elements")
    names = kernel.names
    row, column = (
        gpu.declare(kernel, Axis(fresh_symbol(f"{axis}_{name}", size, names))).axis
        for name, size in (("row", 1), ("shared", length))
    )
    described = gpu.TensorMap(load.buffer, (span, 1), (1, (span // chunk + 1) * chunk), (length, 1))
    matrix = Shared(load.type.dtype, row, column)
    return gpu.Fetch(gpu.declare(kernel, described).result, (first - skipped, 0), matrix), 0, skipped + axis
