"""Schedules for products whose weights are stored in fewer bits than they are multiplied in.

With few rows such a product is bound by reading the weights. They become the left operand, which the tensor
cores take from registers, so they are decoded there and never stored again.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from stepwell.dialects.core.index import ceil_div, round_up
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.compressed import DECODED_COLUMNS, DECODING_WARPGROUPS, STEP, compressed_axis
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import WARPGROUP, WGMMA, Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.gpu.product_kernel import ProductKernel
from stepwell.lowering.schedules.gpu.streaming import streaming_schedule
from stepwell.lowering.schedules.shape import KernelShape, by_name, is_chain, names

SHARED_ROWS, VECTOR_STEP = 4, 1024
"""A block of a matrix-vector product reads this many rows, in steps of this length."""


def mixed_input_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    m = compressed_axis(shape.stages, shape.hint)
    found = shape.products(m) if m else None
    if not found or is_chain(found[1]) or not (kernel := ProductKernel(shape, *found, gpu)).instruction:
        return
    first, count = kernel.products[0], len(shape.combining)
    precise = first.contraction.stage.precise
    widest = DECODED_COLUMNS // (2 * count if precise else count) // 16 * 16
    n = round_up(ceil_div(shape.size[first.n], ceil_div(shape.size[first.n], widest)), 16)
    # Two warpgroups in one block share the right operand, which matters once that is the larger.
    options = [(1, 128), (1, 64), (2, 128), (2, 64)] if n * count <= WGMMA.m else [(2, 64), (1, 64)]
    for warpgroups, step in [(2, STEP), (1, STEP)] if precise else options:
        k = min(round_up(shape.size[first.k], 64), max(step // len(kernel.products), 64))
        yield kernel.schedule(
            {product.k: k for product in kernel.products} | {kernel.m: warpgroups * WGMMA.m, first.n: n},
            block=by_name({first.k: k}) if precise else {},
            warps=warpgroups * WARPGROUP,
            stages=8,
            occupancy=DECODING_WARPGROUPS // warpgroups if kernel.instruction is WGMMA and not precise else 1,
            prologue_in_registers=True,
        )


def for_compressed_rows(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    """Decoding leaves a matrix-vector product few spare instructions, so rows share the vector."""
    rows = compressed_axis(shape.stages, shape.hint)
    if rows is None or rows not in shape.rows or len(shape.reduced) != 1:
        return
    (k,) = shape.reduced
    count = len(reusing_contractions(shape.stages))
    tiles = {rows: max(SHARED_ROWS // count, 2), k: math.gcd(shape.size[k], VECTOR_STEP)}
    is_wide = shape.tile_count(shape.rows, tiles) >= 2 * gpu.multiprocessors
    if is_wide and shape.is_fixed(k) and tiles[k] >= 8 * WARP and len(shape.combining) == count:
        yield replace(streaming_schedule(shape, gpu.name, tiles, tiles[k] // (8 * WARP)), deferred=names([k]))
