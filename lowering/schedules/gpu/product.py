"""Tensor-core schedules for one product, or for several side by side that share their left operand."""

import math
from collections.abc import Iterator

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.ir import Yield
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.loop.analysis import axes_behind
from stepwell.dialects.loop.ops import Load, Store
from stepwell.dialects.loop.product_costs import SLOTS, STEP, ProductSize, Side, Tiling, is_plain
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import CLUSTER, WGMMA
from stepwell.lowering.schedules.gpu.product_kernel import LONG_K, ProductKernel, has_aligned_rows
from stepwell.lowering.schedules.shape import Tiles, by_name

PRECISE_K = 128
"""The K of one partial sum of bf16x3 or float8. The tensor cores truncate as they add, so long sums drift."""
REFILL_K = 96
"""Without producer warps, each output tile starts with empty slots. That costs about as much as this K."""
MMA_SYNC_TILES = (
    *((128, 192), (256, 96), (256, 128), (128, 160), (128, 128), (128, 96), (128, 64)),
    *((64, 128), (64, 64), (64, 48), (64, 32), (32, 64), (32, 32), (64, 16)),
)
"""M and N. Of two that cost the same, the earlier is preferred."""


def _k_tiles(kernel: ProductKernel) -> Tiles:
    contraction = kernel.products[0].contraction
    dtype = contraction.factors[0].value.dtype
    longest = 2 * STEP // dtype.bytes
    unit = longest if contraction.stage.precise else max(WGMMA.k(dtype), 16)
    return {p.k: min(round_up(kernel.shape.size[p.k], unit), longest) for p in kernel.products}


def product_size(kernel: ProductKernel) -> ProductSize:
    shape, first, k_tiles = kernel.shape, kernel.products[0], _k_tiles(kernel)
    contraction, sides = first.contraction, (kernel.m, first.n)
    has_two_sums = contraction.stage.precise or kernel.sums_blocks
    epilogue = [stage for stage in shape.stages if not stage.reduce]
    every_store = [store for stage in shape.stages for store in stage.body.find(Store)]
    stores = [store for store in every_store if not store.over]
    loads = {load.buffer: axes_behind(stage, load) for stage in epilogue for load in stage.body.find(Load)}
    k = shape.tile_count(contraction.stage.reduce, k_tiles) * k_tiles[first.k]
    k = k * contraction.factors[0].value.dtype.bytes // 2
    m, n = (Side.of(contraction, axis, shape.size[axis]) for axis in sides)
    left_buffers = [
        {load.buffer for load in each.contraction.stage.body.find(Load) if kernel.m in load.symbols}
        for each in kernel.products
    ]
    return ProductSize(
        m,
        n,
        k,
        shape.volume(axis for axis in shape.free if axis not in sides),
        len(kernel.products),
        kernel.gpu,
        has_two_sums,
        epilogue=sum(len(list(stage.body)) for stage in epilogue),
        stored_bytes=sum(store.x.dtype.bytes for store in stores if not has_aligned_rows(store)),
        loaded_bytes=sum(buffer.dtype.bytes for buffer, axes in loads.items() if axes.issuperset(sides)),
        result_bytes=sum(store.x.dtype.bytes for store in stores),
        vectors=sum(first.n in axes and kernel.m not in axes for axes in loads.values()),
        bytes=shape.bytes,
        shares_right=len(set.union(*left_buffers)) > len(left_buffers[0]),
        can_hand_over=not has_two_sums and stores == every_store and _rounds_before_storing(kernel),
        column_sums=len(every_store) - len(stores),
        steps=shape.tile_count([first.k], k_tiles),
        is_plain=is_plain(shape.stages) and _swapped(kernel) is not None,
    )


def _swapped(kernel: ProductKernel) -> ProductKernel | None:
    found = kernel.shape.products(kernel.products[0].n)
    return found and ProductKernel(kernel.shape, *found, kernel.gpu)


def wgmma_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    size = product_size(kernel)
    for tiling in cheapest_first(size.tilings(), size.cycles, Unit.CYCLES):
        yield wgmma_schedule((tiling.is_swapped and _swapped(kernel)) or kernel, size.facing(tiling), tiling)


def wgmma_schedule(kernel: ProductKernel, size: ProductSize, tiling: Tiling) -> Schedule:
    first, k_tiles = kernel.products[0], _k_tiles(kernel)
    cluster = None if tiling.paired is None else (kernel.m, first.n)[tiling.paired]
    return kernel.schedule(
        {k: tile * size.step(tiling) // STEP for k, tile in k_tiles.items()}
        | {kernel.m: tiling.height, first.n: tiling.width},
        cluster=first.k if tiling.parts > 1 else cluster,
        cluster_size=max(tiling.parts, CLUSTER),
        block=by_name(dict.fromkeys(k_tiles, PRECISE_K)) if first.contraction.stage.precise else {},
        tf32=kernel.uses_tf32,
        warps=tiling.height // WGMMA.m * WGMMA.warps,
        stages=SLOTS,
        resident_blocks=kernel.gpu.multiprocessors if tiling.parts == 1 else None,
        finishing_warps=tiling.epilogue_warps,
        registers=size.registers(tiling),
    )


def _rounds_before_storing(kernel: ProductKernel) -> bool:
    """Whether every path from a product to a store passes through 16 bits, in which a tile is handed over."""
    wide = {product.contraction.stage.result for product in kernel.products}
    for stage in kernel.shape.stages:
        for op in stage.body:
            if not wide.intersection(op.operands):
                continue
            if isinstance(op, Store):
                return False
            results = stage.results if isinstance(op, Yield) else op.results
            wide.update(result for result in results if not result.dtype.is_half)
    return True


def mma_sync_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    """Every operand passes through registers, so large warp tiles read the least from shared memory."""
    shape, gpu, first, count = kernel.shape, kernel.gpu, kernel.products[0], len(kernel.products)
    element_bytes = 4 if kernel.uses_tf32 else 2
    k = shape.volume(first.contraction.stage.reduce)

    def is_self_fed(m: int, n: int) -> bool:
        return m * n * count == 256 * 128 and _only_copies(kernel)

    def multiply_adds(m: int, n: int) -> float:
        """The time of one step along K, counted in the multiply-adds of one multiprocessor."""
        blocks = shape.tile_count(shape.free, {kernel.m: m, first.n: n})
        # Beside producer warps, a larger accumulator leaves too few registers to load fragments ahead.
        penalty = 1.3 if m * n * count > 128 * 128 else 1
        if is_self_fed(m, n):
            penalty = 1 + REFILL_K / k
        return math.ceil(blocks / gpu.multiprocessors) * (penalty * (m * n + 48 * (m + n) + 1024))

    fitting = [
        (m, n) for m, n in MMA_SYNC_TILES if m * n * count <= (128 * 96 if kernel.sums_blocks else 256 * 128)
    ]
    for m, n in cheapest_first(fitting, lambda tile: multiply_adds(*tile), Unit.FLOPS, kernel.step_flops):
        # Warps stall whenever they move to the next slot, so a slot has a long K if enough slots still fit.
        room = gpu.shared_bytes // (m + n * count)
        is_long = shape.size[first.k] * element_bytes >= 2 * LONG_K
        row_bytes = 256 if is_long and room >= 3 * 256 else 128 if room >= 4 * 128 else 64
        k_tiles = {
            p.k: min(round_up(shape.size[p.k], 16), row_bytes // element_bytes) for p in kernel.products
        }
        for warps in _warp_counts(m, n * count, k):
            yield kernel.schedule(
                k_tiles | {kernel.m: m, first.n: n},
                warps=warps,
                tf32=kernel.uses_tf32,
                stages=6,
                resident_blocks=gpu.multiprocessors,
                self_fed=is_self_fed(m, n),
            )


def _warp_counts(m: int, n: int, k: int) -> tuple[int, ...]:
    """Fewer warps read less from shared memory, and more get through the epilogue sooner."""
    if m < 128 or m * n < 128 * 96:
        return (4,)
    if m * n > 128 * 160:
        return (8,)
    return (8, 4) if k < LONG_K else (4, 8)


def _only_copies(kernel: ProductKernel) -> bool:
    """Whether one loop loads all operands, with no prologue, so that every copy can be asynchronous."""
    k_axes = {axis for product in kernel.products for axis in product.contraction.stage.reduce}
    loads = [f.value.defined_by(Load) for product in kernel.products for f in product.contraction.factors]
    return len(k_axes) == 1 and all(load and has_aligned_rows(load) for load in loads)
