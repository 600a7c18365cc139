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


def simt_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    shape, products, m, n = kernel.shape, kernel.products, kernel.m, kernel.products[-1].n
    longest_k = 32 if shape.element_bytes <= 4 else 16
    tiles = {product.k: min(round_up(shape.size[product.k], 16), longest_k) for product in products}
    tiles |= {product.n: 32 for product in products}
    sides = [(32, 32), (64, 32), (64, 64)]
    if is_chain(products):
        sides = [(32, min(round_up(shape.size[n], 16), 128))]
    elif shape.element_bytes * len(products) <= 4:
        sides += [(128, 64), (128, 128)]

    def multiply_adds(tiles: Tiles) -> float:
        """The time of one step along K, counted in the multiply-adds of one multiprocessor."""
        waves = math.ceil(shape.tile_count(shape.free, tiles) / kernel.gpu.multiprocessors)
        return waves * (tiles[m] * tiles[n] + 24 * (tiles[m] + tiles[n]))

    options = (tiles | {m: height, n: width} for height, width in sides)
    for own in cheapest_first(options, multiply_adds, Unit.FLOPS, kernel.step_flops):
        # A thread with few results spends its time reading shared memory.
        is_small = not is_chain(products) and own[m] * own[n] <= 64 * 32
        for warps in (4, 8) if is_small else (8, 4):
            yield kernel.schedule(
                own, block=_partial_sums(kernel, own), warps=warps, stages=2 if is_chain(products) else 3
            )


def _partial_sums(kernel: ProductKernel, tiles: Tiles) -> dict[str, int]:
    """Runs of about the square root of K err least. Short sums, such as the parts of split-K, skip the
    second accumulator: it costs a large tile its registers."""
    shape, first = kernel.shape, kernel.products[0]
    m, n, k = kernel.fixed_sizes
    one_run = min(LONGEST_RUN, RUN_PER_SIDE * min(m or 1, n or 1))
    if is_chain(kernel.products) or (k and k <= one_run):
        return {}
    run = max(SHORTEST_PARTIAL_SUM, math.isqrt(k)) if k else SYMBOLIC_PARTIAL_SUM
    steps, inner = run // tiles[first.k], 1
    for axis in reversed(first.contraction.stage.reduce):
        count = shape.tile_count([axis], tiles)
        if inner * count > steps or not shape.is_fixed(axis):
            return {axis.name: steps // inner * tiles.get(axis, 1)}
        inner *= count
    return {}
