"""Split-K inside a kernel: the blocks of a cluster share one output tile, and each sums a part of K.

They then exchange their partial sums through shared memory, in a fixed order, and each finishes some of the
tile's columns. So a product with few output tiles can have large ones, and still fill the GPU.
"""

from stepwell.dialects.core.index import Symbol, fresh_symbol
from stepwell.dialects.core.ir import Builder, Op, Value, yielded
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.clusters import is_on_grid
from stepwell.dialects.scalar.ops import Apply, Elementwise, constant_of
from stepwell.dialects.targets.gpu import WGMMA, Feature
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.layout import layout_of, registers
from stepwell.dialects.tile.ops import Axis, Broadcast, For, Kernel, Let, Load, Store, width
from stepwell.dialects.tile.passes import on_part, simplify


def split_k_in_clusters(kernel: Kernel) -> None:
    if (name := kernel.schedule.cluster) and not is_on_grid(kernel, name):
        with declining(kernel, "cluster"):
            _split(kernel, name)


def _split(kernel: Kernel, name: str) -> None:
    schedule, products = kernel.schedule, kernel.body.find(gpu.Wgmma)
    if not gpu.target_of(kernel).has(Feature.CLUSTERS) or not products:
        raise Declined("it takes clusters, and a product of wgmma")
    if schedule.resident_blocks or schedule.finishing_warps:
        raise Declined("a block that shares its sums takes only one output tile")
    loops = (loop for loop in kernel.body.find(For) if loop.counter.name in (f"{name}_part", f"{name}_tile"))
    if not (divided := next(loops, None)):
        raise Declined(f"{name} takes no loop")
    nest = [divided, *(op for op in divided.ancestors() if isinstance(op, For))]
    outermost, columns, stores = nest[-1], products[0].axes[1], kernel.body.find(Store)
    is_product = all(set(x.axes) == set(products[0].axes[:2]) for x in outermost.results)
    is_sum = _only_adds(divided) and all(map(_only_repeats, nest[1:], nest))
    if not is_product or not is_sum or {constant_of(x) for x in outermost.initial} != {0}:
        raise Declined(f"the loop over {name} does more than sum products")
    if width(columns) % (schedule.cluster_size * WGMMA.n):
        raise Declined(f"the tile's columns do not give each block a multiple of {WGMMA.n}")
    epilogue = backward_slice(stores, short_of=set(outermost.results))
    is_elementwise = all(
        isinstance(op, Elementwise | Broadcast | Load | Store) and op.parent is kernel.body for op in epilogue
    )
    readers = {user for op in (outermost, *epilogue) for x in op.results if x.axes for user in x.users}
    if not is_elementwise or gathered_axes(kernel) or any(columns not in store.axes for store in stores):
        raise Declined("the epilogue is not elementwise")
    if not readers <= {*epilogue, outermost}:
        raise Declined("something other than the epilogue needs the whole tile")

    rank = gpu.declare(kernel, gpu.Cluster(fresh_symbol("rank", schedule.cluster_size, kernel.names))).rank
    _take_own_steps(divided, rank, kernel)
    _finish_own_columns(outermost, epilogue, columns, rank, kernel)
    simplify(kernel)


def _only_adds(loop: For) -> bool:
    """Whether each step adds something to what the loop carries, and does nothing else with that."""

    def reaches(x: Value, total: Value) -> bool:
        user, *others = x.users or [None]
        if others or x is total:
            return not others
        if isinstance(user, For):
            return _only_adds(user) and reaches(user.results[user.initial.index(x)], total)
        is_sum = isinstance(user, Apply) and user.function == "add" and user.inputs.count(x) == 1
        is_product = isinstance(user, gpu.Accumulator | gpu.Wgmma | gpu.WgmmaResult)
        return user is not None and (is_sum or is_product) and reaches(user.result, total)

    return all(map(reaches, loop.body.arguments, yielded(loop.body)))


def _only_repeats(outer: For, inner: For) -> bool:
    return list(inner.initial) == outer.body.arguments and tuple(inner.results) == yielded(outer.body)


def _take_own_steps(loop: For, rank: Symbol, kernel: Kernel) -> None:
    steps, blocks = loop.counter.size, rank.size
    first, end = (n * steps // blocks for n in (rank, rank + 1))
    own = fresh_symbol(f"{loop.counter}_own", end - first, kernel.names)
    loop.body.insert(Let(loop.counter, first + own), loop.body.first)
    loop.update(counter=own)


def _finish_own_columns(loop: For, epilogue: set[Op], columns: Symbol, rank: Symbol, kernel: Kernel) -> None:
    part = fresh_symbol(f"{columns}_own", width(columns) // width(rank), kernel.names)
    within_eight = (kernel.layouts[columns] or ())[1:]
    gpu.declare(kernel, Axis(part, layout_of(registers(width(part) // WGMMA.n), *within_eight)))
    after, values = Builder.after(loop), dict[Value, Value]()
    for x in loop.results:
        barrier = gpu.declare(kernel, gpu.MBarriers(1, 1)).result
        values[x] = after.emit(gpu.ReduceScatter(x, columns, part, barrier))
    for op in kernel.body:
        if op in epilogue:
            Builder.ahead_of(op).insert(on_part(op, values, {columns: (part, width(part) * rank)}))
            if isinstance(op, Store):
                op.erase()
