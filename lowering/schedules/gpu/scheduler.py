"""Schedules for a GPU. A tile is what one block holds in registers.

Each kind of kernel has a generator of candidates, the most promising first. Tuning measures the others.
"""

import math
from collections.abc import Iterator
from itertools import chain

from stepwell.dialects.loop.analysis import scattered_product
from stepwell.dialects.loop.costs import Bounds
from stepwell.dialects.loop.ops import Nest, Store
from stepwell.dialects.loop.product_costs import least_cycles
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.loop.windows import as_window
from stepwell.dialects.targets.gpu import WGMMA, Gpu
from stepwell.lowering.schedules.gpu.chain import chain_candidates
from stepwell.lowering.schedules.gpu.mixed_input import for_compressed_rows, mixed_input_candidates
from stepwell.lowering.schedules.gpu.product import mma_sync_candidates, product_size, wgmma_candidates
from stepwell.lowering.schedules.gpu.product_kernel import ProductKernel
from stepwell.lowering.schedules.gpu.scatters import scatter_candidates
from stepwell.lowering.schedules.gpu.simt import simt_candidates
from stepwell.lowering.schedules.gpu.sorting import sorting_candidates
from stepwell.lowering.schedules.gpu.streaming import streaming_bounds, streaming_candidates
from stepwell.lowering.schedules.gpu.windows import window_candidates
from stepwell.lowering.schedules.shape import KernelShape, Product, is_chain


def gpu_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    if shape.sorted:
        return sorting_candidates(shape, gpu)
    if window := as_window(shape.stages, shape.hint):
        return window_candidates(shape, window, gpu)
    found = shape.products()
    if not found or not _tiles_are_matrices(shape, found[1]):
        return chain(
            scatter_candidates(shape, gpu), for_compressed_rows(shape, gpu), streaming_candidates(shape, gpu)
        )
    kernel = ProductKernel(shape, *found, gpu)
    if kernel.instruction is None:
        return simt_candidates(kernel)
    if is_chain(kernel.products):
        return chain_candidates(kernel)
    usual = wgmma_candidates(kernel) if kernel.instruction is WGMMA else mma_sync_candidates(kernel)
    return chain(mixed_input_candidates(shape, gpu), usual)


def nest_bounds(nest: Nest, gpu: Gpu) -> Bounds:
    """For a memory-bound nest or a product of `wgmma`. Any other has no model in cycles, and is infinite."""
    shape = KernelShape(nest)
    if not (found := shape.products()):
        return streaming_bounds(shape, gpu)
    kernel, cycles = ProductKernel(shape, *found, gpu), math.inf
    is_plain = not is_chain(kernel.products) and not next(mixed_input_candidates(shape, gpu), None)
    is_summable = all(store.over in (None, kernel.m) for store in nest.body.find(Store))
    if kernel.instruction is WGMMA and is_plain and is_summable and _tiles_are_matrices(shape, found[1]):
        size = product_size(kernel)
        cycles = least_cycles(size) if next(size.tilings(), None) else cycles
    return Bounds(cycles, cycles, shape.bytes / gpu.memory_bytes)


def _tiles_are_matrices(shape: KernelShape, products: list[Product]) -> bool:
    """Whether every stage but the products themselves works on M by N or M by K."""
    tiled = {axis for product in products for axis in (product.n, product.k)}
    contractions = {product.contraction.stage for product in products}
    contractions.update(filter(scattered_product, shape.stages))
    return not shape.scanned and all(
        len(tiled.intersection(stage.declared)) <= (2 if stage in contractions else 1)
        for stage in shape.stages
    )
