"""Keeping the tensor cores busy during an epilogue, by leaving it to warps of its own.

The consumer warps put their product in shared memory as soon as it has been rounded to 16 bits, and go
on to their next output tile. The epilogue warps (`finishing_warps`) do the rest, a few rows at a time.
"""

import math

from stepwell.dialects.core.index import Symbol, fresh_symbol, minimum, stride_along
from stepwell.dialects.core.ir import Block, Builder, Value, Yield, yielded
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_budget
from stepwell.dialects.gpu.pipeline import operand_bytes
from stepwell.dialects.gpu.registers import registers_of
from stepwell.dialects.gpu.rings import Ring, new_counter
from stepwell.dialects.gpu.swizzle import slot_bytes
from stepwell.dialects.loop.product_costs import LOADED_AHEAD, SPARE_REGISTERS
from stepwell.dialects.scalar.ops import Bind, Cast, Constant, Elementwise
from stepwell.dialects.targets.gpu import WARPGROUP
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import (
    Accumulate,
    Axis,
    Broadcast,
    Copy,
    For,
    Kernel,
    Let,
    Load,
    Reduce,
    Shared,
    Store,
    width,
)
from stepwell.dialects.tile.passes import hoist_invariants, on_part, simplify

FEWEST_ROWS = 16


def _rounded_products(kernel: Kernel) -> list[Value]:
    """The first 16-bit value on each path from an accumulator. None at all if some path has no such value."""
    wide, rounded = set[Value](), []
    for op in kernel.body:
        if isinstance(op, gpu.WgmmaResult) or (isinstance(op, For) and op.body.find(gpu.Wgmma)):
            wide.update(op.results)
        elif wide.intersection(op.operands):
            if not isinstance(op, Elementwise):
                return []
            if isinstance(op, Cast) and op.dtype.is_half:
                rounded.append(op.result)
            else:
                wide.add(op.result)
    return rounded


def separate_epilogue(kernel: Kernel) -> None:
    """Turn what follows the rounding into a loop over rows of shared memory, which any warps can run."""
    if kernel.schedule.finishing_warps or (kernel.body.find(gpu.Wgmma) and _column_sums(kernel)):
        with declining(kernel, "finishing_warps"):
            _separate(kernel)


def _column_sums(kernel: Kernel) -> dict[Store, Reduce]:
    """The stores of sums down a tile's columns, which cost little once a thread holds many of its rows."""
    sums = ((store, store.x.defined_by(Reduce)) for store in kernel.body if isinstance(store, Store))
    return {store: x for store, x in sums if x and [axis.name for axis in x.over] == [kernel.schedule.rows]}


def _require_room(kernel: Kernel, matrices: list[Shared]) -> None:
    producers = WARPGROUP if kernel.body.find(Copy) else 1
    registers = registers_of(kernel.schedule, producers)
    accumulators = [width(product.axes[1]) // 2 for product in kernel.body.find(gpu.Wgmma)]
    for needed, held in ((sum(accumulators), registers.consumer), (max(accumulators), registers.entry)):
        if needed + SPARE_REGISTERS > held:
            raise Declined(f"more warps would leave {held} registers, too few for the accumulators")
    if sum(map(slot_bytes, matrices)) + operand_bytes(kernel, 2) > shared_budget(kernel):
        raise Declined("shared memory cannot hold the output tile beside two slots of operands")


def _step_height(kernel: Kernel, rows: Symbol, columns: Symbol, loaded_bytes: int) -> int:
    """Enough rows to give every thread eight neighbouring elements, and to keep many loads under way."""
    threads = WARP * (kernel.schedule.finishing_warps or kernel.schedule.warps)
    height = math.gcd(max(threads // math.gcd(width(columns) // 8, WARP), FEWEST_ROWS), width(rows))
    most_elements = LOADED_AHEAD * threads // max(loaded_bytes, 2) if loaded_bytes else 0
    while width(rows) % (2 * height) == 0 and 2 * height * width(columns) <= most_elements:
        height *= 2
    return height


def _separate(kernel: Kernel) -> None:
    rounded, stores = _rounded_products(kernel), kernel.body.find(Store)
    if not rounded or not stores:
        raise Declined("the kernel stores no result of wgmma that is first rounded to 16 bits")
    epilogue, axes = backward_slice(stores, short_of=set(rounded)), rounded[0].axes
    bound = {bind.symbol for bind in kernel.body.find(Bind)}
    if gathered_axes(kernel) or any(op.symbols & bound for op in epilogue):
        raise Declined("the kernel gathers or scatters")
    sums = _column_sums(kernel)
    epilogue -= {*sums, *sums.values()}
    stored = [sums[store].x if store in sums else store.x for store in stores]
    if len(axes) != 2 or any(x.axes != axes for x in (*rounded, *stored)):
        raise Declined("not every stored tile has the shape of the product")
    if not all(
        isinstance(op, Elementwise | Broadcast | Load | Store) and op.parent is kernel.body for op in epilogue
    ):
        raise Declined("the epilogue is not elementwise")
    rows, columns = sorted(axes, key=lambda axis: stride_along(stores[0].offset, axis) == 1)
    if width(rows) % FEWEST_ROWS or width(columns) % 16:
        raise Declined("the sides of the output tile are not multiples of 16")
    matrices = [Shared(x.dtype, rows, columns) for x in rounded]
    _require_room(kernel, matrices)
    loaded_bytes = sum(op.type.dtype.bytes for op in epilogue if isinstance(op, Load) and op.axes == axes)
    height, names = _step_height(kernel, rows, columns, loaded_bytes), kernel.names
    row, column = (fresh_symbol(f"{a}_out", n, names) for a, n in ((rows, height), (columns, width(columns))))
    for axis in (row, column):
        gpu.declare(kernel, Axis(axis))
    step, end = fresh_symbol(f"{rows}_step", width(rows) // height, names), Builder(kernel.body)
    totals = [Tile(total.x.dtype, (row, column)) for total in sums.values()]
    b, values = Builder(Block(totals)), dict[Value, Value]()
    for x, matrix in zip(rounded, matrices, strict=True):
        in_shared = end.emit(Copy(x, rows, columns, matrix))
        values[x] = b.emit(gpu.Read(in_shared, height * step + row, column, Tile(x.dtype, (row, column))))
    for op in kernel.body:
        if op in epilogue:
            b.insert(on_part(op, values, {rows: (row, height * step), columns: (column, 0)}))
    # Each thread sums its own rows in the loop, and the threads meet once after it.
    zeros, running = [], []
    for total, type, held in zip(sums.values(), totals, b.block.arguments, strict=True):
        zeros.append(end.emit(Constant(total.combiner.identity(type.dtype), type)))
        running.append(b.emit(Accumulate(total.combiner, held, values[total.x], (row,))))
    if running:
        b.insert(Yield(tuple(running)))
    loop = end.insert(For(step, b.block, tuple(zeros)))
    for (store, total), held in zip(sums.items(), loop.results, strict=True):
        end.insert(store.clone({store.x: end.emit(Reduce(total.combiner, held, (row,)))}, {columns: column}))
    for store in stores:
        store.erase()
    hoist_invariants(kernel)
    simplify(kernel)


def _loading_ahead(loop: For) -> For:
    """A loop in this one's place that loads for each step during the step before. So few warps could not
    hide the wait otherwise."""
    loads, step, b = loop.body.find(Load), loop.counter, Builder.ahead_of(loop)
    body = Block(x.type for x in (*(load.result for load in loads), *loop.initial))
    following = [body.insert(load.clone({}, {step: minimum(step + 1, step.size - 1)})) for load in loads]
    first = tuple(b.emit(load.clone({}, {step: 0})) for load in loads)
    values = dict(zip((*(load.result for load in loads), *loop.body.arguments), body.arguments, strict=True))
    for op in loop.body:
        if not isinstance(op, Load | Yield):
            body.insert(op.clone(values))
    if carried := (*(load.result for load in following), *(values[x] for x in yielded(loop.body))):
        body.insert(Yield(carried))
    replacement = b.insert(For(step, body, first + loop.initial))
    loop.replace_with(*replacement.results[len(loads) :])
    return replacement


def hand_over_epilogue(kernel: Kernel) -> None:
    """Move the loop that `separate_epilogue` made to a role of its own."""
    if kernel.schedule.finishing_warps:
        with declining(kernel, "finishing_warps"):
            _hand_over(kernel)


def _hand_over(kernel: Kernel) -> None:
    roles = kernel.body.find(gpu.Role)
    if not roles:
        raise Declined("the kernel has no producer and consumer warps")
    visits = roles[-1].body.last
    ops = list(visits.body) if isinstance(visits, For) else []
    epilogue = next((op for op in reversed(ops) if isinstance(op, For)), None)
    if not isinstance(visits, For) or not epilogue or not epilogue.body.find(Store):
        raise Declined("no loop over output tiles ends in a separate epilogue")
    sums = ops[ops.index(epilogue) + 1 :]
    if not epilogue.body.find(gpu.Read) or not all(isinstance(op, Reduce | Store) for op in sums):
        raise Declined("no loop over output tiles ends in a separate epilogue")
    (producer, consumer), warps, names = roles, kernel.schedule.finishing_warps, kernel.names
    ring = Ring.declare(kernel, 1, consumer.warps, warps, each_thread=True)
    matrices = {read.matrix for read in epilogue.body.find(gpu.Read)}
    writes = [write for write in visits.body.find(gpu.Write) if write.matrix in matrices]

    top = Block()
    b = Builder(top.insert(For(visits.counter, Block())).body)
    turn = ring.next_turn(b, new_counter(kernel, top), names)
    needed = backward_slice([*epilogue.body, *(x.op for x in epilogue.initial)], short_of=matrices)
    values: dict[Value, Value] = {}
    for op in (*consumer.body, *visits.body):
        if isinstance(op, Let) or op in needed:
            b.insert(op.clone(values))
    steps = b.insert(epilogue.clone(values))
    b.insert(ring.release(turn))
    for op in sums:
        b.insert(op.clone(values))
    Builder.ahead_of(_loading_ahead(steps)).insert(ring.until_full(turn))
    kernel.body.insert(gpu.Role(top, consumer.warps, warps), consumer)
    producer.first_warp += warps

    b = Builder.ahead_of(writes[0])
    turn = ring.next_turn(b, new_counter(kernel, consumer.body), names)
    b.insert(ring.until_free(turn))
    Builder.ahead_of(epilogue).insert(ring.publish(turn))
    for op in reversed([epilogue, *sums]):
        op.erase()
    for access in (*writes, *top.find(gpu.Read)):  # `place_barriers` leaves slots to their mbarriers
        access.update(matrix=Builder.ahead_of(access).emit(gpu.Slot(access.matrix, 0)))
    simplify(kernel)
