"""Schedules for products on the CUDA cores, where each thread holds a small block of the result."""

import math
from collections.abc import Iterator

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.loop.schedule import Schedule
from stepwell.lowering.schedules.gpu.product_kernel import ProductKernel
from stepwell.lowering.schedules.shape import Tiles, is_chain

LONGEST_RUN = 192
"""A float32 sum of at most this many terms is accurate enough without partial sums."""
RUN_PER_SIDE = 3
"""For a thin result the limit is this times its shorter side, as eager uses split-K there and errs less."""
SHORTEST_PARTIAL_SUM, SYMBOLIC_PARTIAL_SUM = 32, 64
CHAIN_RESULT_BYTES = 80 << 10
"""What all of a chain's accumulators may take of the registers."""
CHAIN_STEP = 100_000
"""The barriers and the reductions between a chain's products take as long as so many multiply-adds."""


def simt_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    return _chain_candidates(kernel) if is_chain(kernel.products) else _product_candidates(kernel)


def _multiply_adds(height: int, width: int) -> int:
    """The time of one position along K, with that of reading its operands from shared memory."""
    return height * width + 24 * (height + width)


def _longest_k(kernel: ProductKernel) -> int:
    return 32 if kernel.shape.element_bytes <= 4 else 16


def _chain_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    shape, products, m, last = kernel.shape, kernel.products, kernel.m, kernel.products[-1]
    common = {product.k: min(round_up(shape.size[product.k], 16), _longest_k(kernel)) for product in products}
    common |= {product.n: 32 for product in products} | {last.n: min(round_up(shape.size[last.n], 16), 128)}

    def fits(tiles: Tiles) -> bool:
        """In the registers, and in the shared memory of any GPU."""
        results = sum(tiles[m] * tiles[product.n] for product in products)
        operands = (
            sum(tiles[p.k] * (tiles[m] + 2 * tiles[p.n]) for p in products) + tiles[m] * tiles[products[0].k]
        )
        room = kernel.gpu.shared_bytes * 3 // 4
        return results * shape.element_bytes <= CHAIN_RESULT_BYTES and operands * shape.element_bytes <= room

    def multiply_adds(tiles: Tiles) -> float:
        waves = math.ceil(shape.tile_count(shape.free, tiles) / kernel.gpu.multiprocessors)
        depths = (tiles[p.k] if p.k is last.k else shape.size[p.k] for p in products)
        step = sum(k * _multiply_adds(tiles[m], tiles[p.n]) for p, k in zip(products, depths, strict=True))
        return (
            waves * math.ceil(shape.size[last.k] / tiles[last.k]) * (step + CHAIN_STEP) / shape.size[last.k]
        )

    larger = (common | {m: height, last.k: step} for height in (16, 32, 64, 128) for step in (64, 128))
    options = [common | {m: 32}, *filter(fits, larger)]
    for tiles in cheapest_first(options, multiply_adds, Unit.FLOPS, kernel.step_flops):
        for warps in (8, 4):
            yield kernel.schedule(tiles, warps=warps, stages=2)


def _product_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    shape, products, m, n = kernel.shape, kernel.products, kernel.m, kernel.products[-1].n
    tiles = {product.k: min(round_up(shape.size[product.k], 16), _longest_k(kernel)) for product in products}
    tiles |= {product.n: 32 for product in products}
    sides = [(32, 32), (64, 32), (64, 64)]
    if shape.element_bytes * len(products) <= 4:
        sides += [(128, 64), (128, 128)]

    def multiply_adds(tiles: Tiles) -> float:
        """The time of one step along K, counted in the multiply-adds of one multiprocessor."""
        waves = math.ceil(shape.tile_count(shape.free, tiles) / kernel.gpu.multiprocessors)
        return waves * _multiply_adds(tiles[m], tiles[n])

    options = (tiles | {m: height, n: width} for height, width in sides)
    for own in cheapest_first(options, multiply_adds, Unit.FLOPS, kernel.step_flops):
        # A thread with few results spends its time reading shared memory.
        for warps in (4, 8) if own[m] * own[n] <= 64 * 32 else (8, 4):
            yield kernel.schedule(own, block=_partial_sums(kernel, own), warps=warps, stages=3)


def _partial_sums(kernel: ProductKernel, tiles: Tiles) -> dict[str, int]:
    """Runs of about the square root of K err least. Short sums, such as the parts of split-K, skip the
    second accumulator: it costs a large tile its registers."""
    shape, first = kernel.shape, kernel.products[0]
    m, n, k = kernel.fixed_sizes
    one_run = min(LONGEST_RUN, RUN_PER_SIDE * min(m or 1, n or 1))
    if k and k <= one_run:
        return {}
    run = max(SHORTEST_PARTIAL_SUM, math.isqrt(k)) if k else SYMBOLIC_PARTIAL_SUM
    steps, inner = run // tiles[first.k], 1
    for axis in reversed(first.contraction.stage.reduce):
        count = shape.tile_count([axis], tiles)
        if inner * count > steps or not shape.is_fixed(axis):
            return {axis.name: steps // inner * tiles.get(axis, 1)}
        inner *= count
    return {}
