"""Tensor-core schedules for one product, or for several side by side that share their left operand."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.ir import Yield
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.loop.analysis import axes_behind
from stepwell.dialects.loop.costs import LARGEST_HANDED_OVER, ProductSize
from stepwell.dialects.loop.ops import Load, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import WARPGROUP, WGMMA
from stepwell.lowering.schedules.gpu.product_kernel import LONG_K, ProductKernel, has_aligned_rows
from stepwell.lowering.schedules.shape import by_name

PRECISE_K = 128
"""The K of one partial sum of bf16x3 or float8. The tensor cores truncate as they add, so long sums drift."""
DEEP_K = 4096
"""From here on, the wider tile that fits without epilogue warps gains more than float32 stores cost it."""
REFILL_K = 96
"""Without producer warps, each output tile starts with empty slots. That costs about as much as this K."""
MMA_SYNC_TILES = (
    *((128, 192), (256, 96), (256, 128), (128, 160), (128, 128), (128, 96), (128, 64)),
    *((64, 128), (64, 64), (64, 48), (64, 32), (32, 64), (32, 32), (64, 16)),
)
"""M and N. Of two that cost the same, the earlier is preferred."""


def wgmma_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    shape, first, count = kernel.shape, kernel.products[0], len(kernel.products)
    precise, multiprocessors = first.contraction.stage.precise, kernel.gpu.multiprocessors
    has_two_sums = precise or kernel.sums_blocks
    dtype = first.contraction.factors[0].value.dtype
    longest_k = 128 // dtype.bytes
    k_unit = longest_k if precise else max(WGMMA.k(dtype), 16)
    k_tiles = {p.k: min(round_up(shape.size[p.k], k_unit), longest_k) for p in kernel.products}
    stores = [store for stage in shape.stages for store in stage.body.find(Store)]
    loads = [
        load
        for stage in shape.stages
        for load in stage.body.find(Load)
        if not stage.reduce and {kernel.m, first.n} <= axes_behind(stage, load)
    ]
    size = ProductSize(
        shape.size[kernel.m],
        shape.size[first.n],
        shape.tile_count(first.contraction.stage.reduce, k_tiles) * k_tiles[first.k] * 64 // longest_k,
        shape.volume(axis for axis in shape.free if axis not in (kernel.m, first.n)),
        count,
        has_two_sums,
        epilogue=sum(len(list(stage.body)) for stage in shape.stages if not stage.reduce),
        stored_bytes=sum(store.x.dtype.bytes for store in stores if not has_aligned_rows(store)),
        loaded_bytes=sum(buffer.dtype.bytes for buffer in {load.buffer for load in loads}),
        result_bytes=sum(store.x.dtype.bytes for store in stores),
    )
    stores_halves = all(store.x.dtype.is_half for store in stores)
    can_hand_over = not has_two_sums and _rounds_before_storing(kernel) and (stores_halves or size.k < DEEP_K)
    options: list[tuple[int, int, bool]] = []
    for m, n in itertools.product((WGMMA.m, 2 * WGMMA.m), size.widths):
        options.append((m, n, False))
        if can_hand_over and size.waves(m, n, multiprocessors) > 1 and m * n * count <= LARGEST_HANDED_OVER:
            options.append((m, n, True))
    ranked = cheapest_first(options, lambda option: size.cycles(*option, multiprocessors), Unit.CYCLES)
    for rank, (m, n, has_epilogue_warps) in enumerate(ranked):
        tiles = k_tiles | {kernel.m: m, first.n: n}
        schedule = kernel.schedule(
            tiles,
            block=by_name(dict.fromkeys(k_tiles, PRECISE_K)) if precise else {},
            tf32=kernel.uses_tf32,
            warps=m // WGMMA.m * WGMMA.warps,
            stages=8,
            resident_blocks=multiprocessors,
            finishing_warps=WARPGROUP if has_epilogue_warps else 0,
        )
        # Each step of the main loop has a fixed cost, which small tiles spread over twice the K.
        doubled = replace(schedule, tile=by_name(tiles | dict.fromkeys(k_tiles, 2 * longest_k)))
        may_double = not precise and all(shape.size[k] % (2 * longest_k) == 0 for k in k_tiles)
        if rank > 0 or not may_double or m + n * count > 192:
            yield schedule
        elif m + n * count <= 112:
            yield from (doubled, schedule)
        else:
            yield from (schedule, doubled)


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
