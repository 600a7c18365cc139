"""Tensor-core schedules for a chain of products, in which one's result is an operand of the next.

Small blocks share a multiprocessor, so one multiplies while another works between its products. A
large block is alone there, and overlaps the two by a lag and by turns.
"""

from collections.abc import Iterator
from typing import NamedTuple

from stepwell.dialects.core.index import round_up
from stepwell.dialects.loop.ops import Load, Stage
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.ops import Apply
from stepwell.dialects.targets.gpu import WARPGROUP, WGMMA, Feature
from stepwell.lowering.schedules.gpu.product_kernel import LONG_K, ProductKernel, has_aligned_rows
from stepwell.lowering.schedules.shape import Tiles

SELF_FED_K = 768
"""From this K on, a chain gains from the wide steps that it has registers for without producer warps."""
LAGGING_K = 512
"""Below this K, a chain has too few steps to repay the first and the last, which overlap nothing."""
LIGHT_LINK = 32
"""With more ops than this between its products, a chain has too few registers for wide steps."""
WIDE_LOADS = 8
"""So many bytes for each column do not fit in the registers beside a step of 128."""


class _Option(NamedTuple):
    warpgroups: int
    step: int
    """The tile along the last product's K."""
    stages: int
    occupancy: int
    self_fed: bool = False
    lag: bool = False
    registers: int | None = None
    persistent: bool = False


def chain_candidates(kernel: ProductKernel) -> Iterator[Schedule]:
    shape, gpu, tiles = kernel.shape, kernel.gpu, _common_tiles(kernel)
    options = (
        _wgmma_options(kernel, tiles) if kernel.instruction is WGMMA else _mma_sync_options(kernel, tiles)
    )
    for option in dict.fromkeys(options):
        warpgroups, step, stages, occupancy, *_ = option
        if warpgroups * occupancy > 2 and max(tiles.values()) > 64:
            continue
        own = tiles | {kernel.m: warpgroups * WGMMA.m, kernel.products[-1].k: step}
        # With dependent launch, blocks pile up on the first multiprocessors that come free. Taking all
        # of the shared memory gives each block its own. A scattered product already takes it.
        are_few = shape.tile_count(shape.free, own) <= gpu.multiprocessors
        if gpu.has(Feature.DEPENDENT_LAUNCH) and are_few and not kernel.scatters:
            stages, occupancy = 8, 1
        yield kernel.schedule(
            own,
            warps=warpgroups * WARPGROUP,
            stages=stages,
            occupancy=occupancy,
            self_fed=option.self_fed,
            lag=option.lag,
            take_turns=option.lag and warpgroups > 1,
            registers=option.registers,
            resident_blocks=occupancy * gpu.multiprocessors if option.persistent else None,
        )


def _padded(size: int) -> int:
    """TMA is slow on panels of 32 bytes, so padding a row to wider ones pays."""
    return round_up(size, 32 if size > 16 else 16)


def _common_tiles(kernel: ProductKernel) -> Tiles:
    """K is one tile where shared memory allows, so that the left operand is loaded only once."""
    shape, products, tiles = kernel.shape, kernel.products, Tiles()
    longest_k = 256 if kernel.gpu.shared_bytes >= 200 * 1024 else 160 if len(products) == 2 else 128
    for product in products:
        size = _padded(shape.size[product.k])
        tiles[product.k] = size if size <= longest_k and shape.is_fixed(product.k) else 64
    tiles |= {product.n: 64 for product in products}
    tiles[products[-1].n] = min(_padded(shape.size[products[-1].n]), 256)
    return tiles


def _has_waves(kernel: ProductKernel, tiles: Tiles, waves: float) -> bool:
    """Whether blocks of two warpgroups are at least so many for each multiprocessor, with rows for both."""
    count = kernel.shape.tile_count(kernel.shape.free, tiles | {kernel.m: 2 * WGMMA.m})
    return kernel.shape.size[kernel.m] > WGMMA.m and count >= waves * kernel.gpu.multiprocessors


def _mma_sync_options(kernel: ProductKernel, tiles: Tiles) -> list[_Option]:
    widest = max(tiles.values())
    options = [
        _Option(1, 64, 2, 2 if widest <= 64 and len(kernel.products) <= 3 else 1),
        _Option(2, 64, 2, 1),
    ]
    if widest <= 128 and _has_waves(kernel, tiles, 2):
        options.reverse()
        if len(kernel.products) > 2:
            # Beside producer warps, two results do not fit in the registers.
            options.insert(0, _Option(2, 64 if widest <= 64 else 32, 2, 1, self_fed=len(kernel.products) > 3))
        elif widest <= 64 and _has_light_links(kernel):
            # Without producer warps, two blocks fit in the registers.
            options.insert(0, _Option(2, 64, 2, 2, self_fed=True))
    return [*options, _Option(1, 64, 3, 1), _Option(1, 32, 3, 2)]


def _wgmma_options(kernel: ProductKernel, tiles: Tiles) -> list[_Option]:
    if kernel.scatters:  # The columns of the chain's results are the rows of what it scatters.
        fed = [_Option(2, 64, 2, 1, registers=240)] if _can_hand_over(kernel) else []
        return [*fed, _Option(2, 64, 2, 1, self_fed=True)]
    return [
        *(_forward_options(kernel, tiles) if len(kernel.products) == 2 else _wide_options(kernel, tiles)),
        _Option(1, 64, 2, 1),
        _Option(1, 64, 2, 1, lag=True),
        _Option(1, 128, 2, 2),
        _Option(2, 64, 3, 2),
        _Option(2, 128, 3, 1),
        _Option(4, 64, 3, 1),
        _Option(1, 64, 2, 3),
        _Option(1, 64, 4, 1),
    ]


def _forward_options(kernel: ProductKernel, tiles: Tiles) -> Iterator[_Option]:
    """Those that beat one small warpgroup, for a chain of two products."""
    last, widest = kernel.products[-1], max(tiles.values())
    k, is_light = kernel.shape.size[last.k], _has_light_links(kernel)
    step = 64 if _link_bytes(kernel) >= WIDE_LOADS else 128
    if not _has_waves(kernel, tiles, 0.5) and widest <= 64 and k >= 2 * step:
        yield _Option(1, step, 8, 1, lag=is_light)  # Alone on its multiprocessor, it has registers to spare.
    elif widest <= 64:
        is_long = k >= (SELF_FED_K if is_light and not kernel.is_causal else LONG_K)
        if is_long and kernel.is_causal:
            yield _Option(1, 64, 2, 1, lag=True)
        elif is_long and _has_waves(kernel, tiles, 2):
            # Over a long K it pays for more rows to share each fetched tile, if they fit in the registers.
            yield _Option(2, 128, 3, 2, self_fed=True) if is_light else _Option(2, 64, 3, 2)
        elif not (is_long and _has_span(kernel)) and not kernel.is_causal and _has_waves(kernel, tiles, 8):
            yield _Option(1, 64, 2, 3 if _link_bytes(kernel) else 4, persistent=True)
    elif k >= LAGGING_K and _has_waves(kernel, tiles, 0.9):
        if _can_hand_over(kernel) and widest > 128:
            yield _Option(2, 80 if is_light else 64, 2, 1, lag=True, registers=240)
        elif _can_hand_over(kernel):
            yield _Option(2, step, 2, 1, lag=True, registers=232, persistent=not _has_span(kernel))
        if widest <= 128 and k >= 1024:
            yield _Option(2, step, 3, 1)
    elif widest > 128 and k < LAGGING_K and not _has_span(kernel):
        # It is alone on its multiprocessor, so only its next tile can hide its start.
        yield _Option(1, 64, 2, 1, persistent=True)


def _wide_options(kernel: ProductKernel, tiles: Tiles) -> Iterator[_Option]:
    """For more products. Narrow ones run best in small blocks, which hide each other's start and end.

    Otherwise two warpgroups share each fetched tile, or the L2 cache could not keep up. Their accumulators
    fit only if the producer hands over its registers, or if there is no producer.
    """
    widest, has_two_results = max(tiles.values()), len(kernel.products) > 3
    is_even = not kernel.is_causal and not _has_span(kernel)
    is_lean = _can_hand_over(kernel) and not _has_heavy_links(kernel)
    if widest <= 64 and is_lean and _has_waves(kernel, tiles, 2):
        if is_even:
            yield _Option(1, 64, 2, 2 if has_two_results else 3, persistent=True)
        yield _Option(1, 64, 2, 3, self_fed=True) if has_two_results else _Option(1, 64, 2, 2)
    if widest <= 128 and _has_waves(kernel, tiles, 0.9):
        if _can_hand_over(kernel) and has_two_results:
            yield _Option(2, 64, 2 if is_even else 3, 1, registers=240, persistent=is_even)
        elif _can_hand_over(kernel) and widest > 64:
            yield _Option(2, 64, 4, 1, lag=True, registers=240)
        yield _Option(2, 64, 3, 1, self_fed=True)


def _can_hand_over(kernel: ProductKernel) -> bool:
    """Only a producer that leaves all copies to TMA can spare its registers."""
    stages = [product.contraction.stage for product in kernel.products]
    loads = [load for stage in stages for load in stage.body.find(Load)]
    return kernel.gpu.has(Feature.SET_REGISTERS) and all(map(has_aligned_rows, loads))


def _has_span(kernel: ProductKernel) -> bool:
    """Persistent blocks take their tiles in a fixed order, so they need to know how long each takes."""
    return kernel.products[-1].contraction.stage.stop is not None


def _link(kernel: ProductKernel) -> list[Stage]:
    """The stages that work on the first product's result."""
    axes = {kernel.m, kernel.products[-1].k}
    return [stage for stage in kernel.shape.stages if axes <= set(stage.declared)]


def _link_bytes(kernel: ProductKernel) -> int:
    """What a thread loads between the products for each column of a step. It holds two rows."""
    loads = (load for stage in _link(kernel) if not stage.reduce for load in stage.body.find(Load))
    moving = (load for load in loads if kernel.products[-1].k in load.symbols)
    return sum(load.buffer.dtype.bytes * (2 if kernel.m in load.symbols else 1) for load in moving)


def _has_heavy_links(kernel: ProductKernel) -> bool:
    """Whether the work between the products needs whole tiles of its own, loaded or drawn at random."""
    ops = [op for stage in _link(kernel) for op in stage.body]
    is_drawn = any(isinstance(op, Apply) and op.function == "philox" for op in ops)
    is_loaded = any(isinstance(op, Load) and {kernel.m, kernel.products[-1].k} <= op.symbols for op in ops)
    return is_drawn or is_loaded or _link_bytes(kernel) > WIDE_LOADS


def _has_light_links(kernel: ProductKernel) -> bool:
    """Whether the work between the products needs few registers, and loads only aligned 16-bit rows."""
    ops = [op for stage in _link(kernel) for op in stage.body]
    return len(ops) <= LIGHT_LINK and all(has_aligned_rows(op) for op in ops if isinstance(op, Load))
