"""Schedules for a GPU. A tile is what one block holds in registers.

Each kind of kernel has a generator of candidates, the most promising first. Tuning measures the others.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stepwell.dialects.core.index import Symbol, is_multiple, round_up
from stepwell.dialects.loop.analysis import is_triangular
from stepwell.dialects.loop.costs import LARGEST_HANDED_OVER, ProductSize
from stepwell.dialects.loop.ops import Access, Load, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import GPUS, WARPGROUP, WGMMA_ROWS, Gpu
from stepwell.lowering.schedules.gpu.streaming import streaming_candidates
from stepwell.lowering.schedules.shape import KernelShape, Product, Tiles, by_name, is_chain, names

CACHED_BYTES = 32 << 20
"""What stays in the L2 cache, in whatever order blocks read it."""
LONG_DEPTH, NARROWEST_STRIP = 2048, 4
REFILL_DEPTH = 96
"""Warps that feed themselves start each tile with empty slots, which costs about as much as this depth."""
SELF_FED_DEPTH, LIGHT_LINK = 768, 32
"""A chain gains from wide steps over this depth, if no more ops than these lie between its products."""
PRECISE_DEPTH = 128
"""The tensor cores cut sums off towards zero. Over this depth, that errs less than rounding a long sum."""
LONGEST_RUN, RUN_PER_SIDE = 192, 3
"""A float32 sum this short needs no second accumulator, unless its result is thin: eager splits those."""
SHORTEST_PARTIAL_SUM, SYMBOLIC_PARTIAL_SUM = 32, 64
THIN_SIDE = 32


def gpu_candidates(shape: KernelShape, target: str, gpu: Gpu) -> Iterator[Schedule]:
    found = shape.products()
    if not found or not _fit_together(shape, *found):
        return streaming_candidates(shape, gpu)
    products = _Products(shape, *found, target, gpu)
    dtypes = {factor.value.dtype for product in found[1] for factor in product.contraction.factors}
    if gpu.is_turing or len(dtypes) > 1 or not (dtypes.pop().is_half or products.uses_tf32):
        return products.on_cuda_cores()
    if is_chain(found[1]):
        return products.chained()
    return products.for_warpgroups() if gpu.is_hopper else products.for_warps()


def _fit_together(shape: KernelShape, rows: Symbol, products: list[Product]) -> bool:
    """Whether every stage's tile is a matrix: rows by the columns of a product, or by its depth."""
    tiled = {axis for product in products for axis in (product.n, product.k)}
    contractions = {product.contraction.stage for product in products}
    return not shape.scanned and all(
        len(tiled.intersection(stage.declared)) <= (2 if stage in contractions else 1)
        for stage in shape.stages
    )


def _has_aligned_rows(access: Access) -> bool:
    strides = access.buffer.tensor.strides or ()
    return access.buffer.dtype.is_half and all(stride == 1 or is_multiple(stride, 8) for stride in strides)


def _wide_rows(size: int) -> int:
    """TMA is slow on panels of 32 bytes, so padding a row to wider ones pays."""
    return round_up(size, 32 if size > 16 else 16)


class _Chain(NamedTuple):
    warpgroups: int
    step: int
    """Along the last product's depth."""
    stages: int
    occupancy: int
    self_fed: bool = False


@dataclass(frozen=True)
class _Products:
    shape: KernelShape
    rows: Symbol
    products: list[Product]
    target: str
    gpu: Gpu

    @property
    def uses_tf32(self) -> bool:
        """Small products stay exact, as they gain nothing and eager mostly leaves them so.

        Only fixed sizes count, or the first call's size would decide the precision of every later one.
        """
        shape, first = self.shape, self.products[0]
        if is_chain(self.products) or not all(product.contraction.stage.tf32 for product in self.products):
            return False
        axes = first.contraction.stage.declared
        if all(map(shape.is_fixed, axes)):
            return shape.volume(axes) >= 1 << 24 and shape.size[first.k] >= THIN_SIDE
        return all(size is None or size > THIN_SIDE for size in self.fixed_sizes)

    @property
    def fixed_sizes(self) -> list[int | None]:
        """The first product's M, N and K, each over all its axes, or None where one is symbolic."""
        shape, contraction = self.shape, self.products[0].contraction
        groups = contraction.own_axes(0), contraction.own_axes(1), contraction.stage.reduce
        return [shape.volume(axes) if all(map(shape.is_fixed, axes)) else None for axes in groups]

    @property
    def only_copies(self) -> bool:
        """Whether one loop brings in all factors as they are stored, so that no warp need wait for them."""
        depths = {axis for product in self.products for axis in product.contraction.stage.reduce}
        loads = [f.value.defined_by(Load) for product in self.products for f in product.contraction.factors]
        return len(depths) == 1 and all(load and _has_aligned_rows(load) for load in loads)

    def schedule(self, tiles: Tiles, **more: Any) -> Schedule:
        """Neighbouring blocks walk along the shorter side, so the longer operand is read from memory once."""
        shape, rows = self.shape, self.rows
        sides = {rows, self.products[-1].n} & set(shape.free)
        grid = [axis for axis in shape.free if axis not in sides]
        grid += sorted(sides, key=lambda axis: (-shape.size[axis], axis is not rows))
        # Where later rows have more to do they go first, so that short blocks fill the last gaps.
        if is_triangular(self.products[-1].contraction.stage, rows) and shape.bytes <= CACHED_BYTES:
            grid.sort(key=lambda axis: axis is not rows)
        elif len(sides) == 2 and not is_chain(self.products):
            more["strip"] = self.strip(grid[-1], tiles[grid[-1]])
        more.setdefault("warps", WARPGROUP * tiles[rows] // WGMMA_ROWS)
        if self.gpu.shared_bytes != GPUS[self.target].shared_bytes:
            more["shared_bytes"] = self.gpu.shared_bytes
        return Schedule(self.target, names(grid), by_name(tiles), rows=rows.name, **more)

    def strip(self, side: Symbol, tile: int) -> int | None:
        """As many tiles of the shorter operand as stay in the cache, if not all of them do."""
        shape, contraction = self.shape, self.products[0].contraction
        tile_bytes = tile * shape.volume(contraction.stage.reduce) * contraction.factors[0].value.dtype.bytes
        count, fitting = shape.tile_count([side], {side: tile}), CACHED_BYTES // 2 // tile_bytes
        if count <= fitting or not shape.is_fixed(side):
            return None
        return next((n for n in range(fitting, NARROWEST_STRIP - 1, -1) if count % n == 0), None)

    def chained(self) -> Iterator[Schedule]:
        """Small blocks share a multiprocessor, so one multiplies while another works between its products."""
        shape, last, tiles = self.shape, self.products[-1], Tiles()
        deepest = 256 if self.gpu.shared_bytes >= 200 * 1024 else 160 if len(self.products) == 2 else 128
        for product in self.products:
            size = _wide_rows(shape.size[product.k])
            tiles[product.k] = size if size <= deepest and shape.is_fixed(product.k) else 64
        tiles |= {product.n: 64 for product in self.products}
        tiles[last.n] = min(_wide_rows(shape.size[last.n]), 256)
        options = [
            _Chain(1, 64, 2, 1),
            _Chain(1, 128, 2, 2),
            _Chain(2, 64, 3, 2),
            _Chain(2, 128, 3, 1),
            _Chain(4, 64, 3, 1),
            _Chain(1, 64, 2, 3),
            _Chain(1, 64, 4, 1),
        ]
        widest, depth = max(tiles.values()), shape.size[last.k]

        def fills_the_machine(warpgroups: int, blocks: float) -> bool:
            count = shape.tile_count(shape.free, tiles | {self.rows: warpgroups * WGMMA_ROWS})
            return count >= blocks * self.gpu.multiprocessors

        # Over a long depth, more rows share what is fetched, if they still fit in registers.
        if not self.gpu.is_hopper:
            options = [_Chain(1, 64, 2, 2 if widest <= 64 else 1), _Chain(2, 64, 2, 1)]
            options = options[::-1] if widest <= 128 and fills_the_machine(2, 2) else options
            options += [_Chain(1, 64, 3, 1), _Chain(1, 32, 3, 2)]
        elif len(self.products) == 2 and widest <= 64:
            best, least_depth = _Chain(2, 64, 3, 2), LONG_DEPTH
            if self.has_light_links:
                best = _Chain(2, 128, 3, 2, self_fed=True)
                options += [best, _Chain(1, 128, 2, 2, self_fed=True)]
                if not is_triangular(last.contraction.stage, self.rows):
                    least_depth = SELF_FED_DEPTH
            if depth >= least_depth and fills_the_machine(2, 2):
                options.insert(0, best)
        elif len(self.products) == 2 and widest <= 128 and depth >= 1024 and fills_the_machine(2, 0.9):
            options.insert(0, _Chain(2, 128, 3, 1))
        for warpgroups, step, stages, occupancy, self_fed in dict.fromkeys(options):
            if warpgroups * occupancy > 2 and widest > 64:
                continue
            own = tiles | {self.rows: warpgroups * WGMMA_ROWS, last.k: step}
            # Blocks that start early pile up on the first free multiprocessors, unless each needs its own.
            if self.gpu.is_hopper and shape.tile_count(shape.free, own) <= self.gpu.multiprocessors:
                stages, occupancy = 8, 1
            yield self.schedule(own, stages=stages, occupancy=occupancy, self_fed=self_fed)

    @property
    def has_light_links(self) -> bool:
        """Whether what lies between a chain's products needs few registers, and only plain copies."""
        link = {self.rows, self.products[-1].k}
        ops = [op for stage in self.shape.stages if link <= set(stage.declared) for op in stage.body]
        return len(ops) <= LIGHT_LINK and all(_has_aligned_rows(op) for op in ops if isinstance(op, Load))

    def for_warpgroups(self) -> Iterator[Schedule]:
        shape, first, count = self.shape, self.products[0], len(self.products)
        deepest = 32 if self.uses_tf32 else 64
        shallowest = deepest if first.contraction.stage.precise else 16
        depths = {p.k: min(round_up(shape.size[p.k], shallowest), deepest) for p in self.products}
        stores = [store for stage in shape.stages for store in stage.body.find(Store)]
        size = ProductSize(
            shape.size[self.rows],
            shape.size[first.n],
            shape.tile_count(first.contraction.stage.reduce, depths) * depths[first.k] * 64 // deepest,
            shape.volume(axis for axis in shape.free if axis not in (self.rows, first.n)),
            count,
            first.contraction.stage.precise,
            epilogue=sum(len(list(stage.body)) for stage in shape.stages if not stage.reduce),
            stored_bytes=sum(store.x.dtype.bytes for store in stores if not _has_aligned_rows(store)),
        )
        can_hand_over = not size.precise and all(store.x.dtype.is_half for store in stores)
        options = itertools.product(
            (WGMMA_ROWS, 2 * WGMMA_ROWS),
            size.widths,
            (False, True)[: 1 + can_hand_over],
        )
        machine = self.gpu.multiprocessors
        useful = [
            (height, width, hands_over)
            for height, width, hands_over in options
            if not hands_over
            or (size.waves(height, width, machine) > 1 and height * width * count <= LARGEST_HANDED_OVER)
        ]
        for rank, (height, width, hands_over) in enumerate(
            sorted(useful, key=lambda o: size.cycles(o[0], o[1], o[2], machine))
        ):
            tiles = depths | {self.rows: height, first.n: width}
            schedule = self.schedule(
                tiles,
                block=by_name(dict.fromkeys(depths, PRECISE_DEPTH * size.precise)),
                tf32=self.uses_tf32,
                stages=8,
                resident_blocks=machine,
                finishing_warps=WARPGROUP * hands_over,
            )
            # A step has a least cost, which the smallest tiles spread over twice the depth.
            deeper = replace(schedule, tile=by_name(tiles | {axis: 2 * deepest for axis in depths}))
            may_deepen = not size.precise and all(shape.size[axis] % (2 * deepest) == 0 for axis in depths)
            if rank or not may_deepen or height + width * count > 192:
                yield schedule
            else:
                yield from (deeper, schedule) if height + width * count <= 112 else (schedule, deeper)

    def for_warps(self) -> Iterator[Schedule]:
        """With `mma.sync` every operand passes through registers, so a warp wants a large part."""
        shape, first, count = self.shape, self.products[0], len(self.products)
        element_bytes = 4 if self.uses_tf32 else 2
        sides = [
            (128, 192),
            (256, 96),
            (256, 128),
            (128, 160),
            (128, 128),
            (128, 96),
            (128, 64),
            (64, 128),
            (64, 64),
        ]
        sides += [(64, 48), (64, 32), (32, 64), (32, 32), (64, 16)]

        depth = shape.volume(first.contraction.stage.reduce)

        def is_self_fed(height: int, width: int) -> bool:
            return height * width * count == 256 * 128 and self.only_copies

        def cycles(side: tuple[int, int]) -> float:
            height, width = side
            blocks = shape.tile_count(shape.free, {self.rows: height, first.n: width})
            # Beside producers, a larger accumulator leaves too few registers to load operands ahead.
            crowding = 1.3 if height * width * count > 128 * 128 else 1
            if is_self_fed(height, width):
                crowding = 1 + REFILL_DEPTH / depth
            each = crowding * (height * width + 48 * (height + width) + 1024)
            return math.ceil(blocks / self.gpu.multiprocessors) * each

        for height, width in sorted((s for s in sides if s[0] * s[1] * count <= 256 * 128), key=cycles):
            # Warps stall as they move to the next slot, so slots are deep if enough of them still fit.
            room = self.gpu.shared_bytes // (height + width * count)
            is_long = shape.size[first.k] * element_bytes >= 2 * LONG_DEPTH
            row_bytes = 256 if is_long and room >= 3 * 256 else 128 if room >= 4 * 128 else 64
            depths = {
                p.k: min(round_up(shape.size[p.k], 16), row_bytes // element_bytes) for p in self.products
            }
            is_large = height * width * count >= 128 * 96 and height >= 128
            teams = (8, 4)[: 1 + (height * width * count <= 128 * 160)] if is_large else (4,)
            # Fewer warps read less of shared memory, and more are quicker over the epilogue.
            for warps in sorted(teams, reverse=depth < LONG_DEPTH):
                yield self.schedule(
                    depths | {self.rows: height, first.n: width},
                    warps=warps,
                    tf32=self.uses_tf32,
                    stages=6,
                    resident_blocks=self.gpu.multiprocessors,
                    self_fed=is_self_fed(height, width),
                )

    def on_cuda_cores(self) -> Iterator[Schedule]:
        """16 by 16 threads, each with a small block of the result."""
        shape, products, last = self.shape, self.products, self.products[-1].n
        depth = 32 if shape.element_bytes <= 4 else 16
        tiles = {product.k: min(round_up(shape.size[product.k], 16), depth) for product in products}
        tiles |= {product.n: 32 for product in products}
        sides = [(32, 32), (64, 32), (64, 64), (128, 64), (128, 128)]
        sides = sides[: 5 if shape.element_bytes * len(products) <= 4 else 3]
        if is_chain(products):
            sides = [(32, min(round_up(shape.size[last], 16), 128))]

        def cycles(tiles: Tiles) -> float:
            waves = math.ceil(shape.tile_count(shape.free, tiles) / self.gpu.multiprocessors)
            return waves * (tiles[self.rows] * tiles[last] + 24 * (tiles[self.rows] + tiles[last]))

        for own in sorted((tiles | {self.rows: height, last: width} for height, width in sides), key=cycles):
            # A thread with few results spends its time reading shared memory.
            is_small = not is_chain(products) and own[self.rows] * own[last] <= 64 * 32
            for warps in (4, 8) if is_small else (8, 4):
                yield self.schedule(
                    own, block=self.partial_sums(own), warps=warps, stages=2 if is_chain(products) else 3
                )

    def partial_sums(self, tiles: Tiles) -> dict[str, int]:
        """Runs of about the root of K err least. Short sums, such as the parts of split-K, skip the second
        accumulator: it costs a large tile its registers."""
        shape, first = self.shape, self.products[0]
        axes, inner = first.contraction.stage.reduce, 1
        rows, columns, depth = self.fixed_sizes
        one_run = min(LONGEST_RUN, RUN_PER_SIDE * min(rows or 1, columns or 1))
        if is_chain(self.products) or (depth and depth <= one_run):
            return {}
        run = max(SHORTEST_PARTIAL_SUM, math.isqrt(depth)) if depth else SYMBOLIC_PARTIAL_SUM
        steps = run // tiles[first.k]
        for axis in reversed(axes):
            count = shape.tile_count([axis], tiles)
            if inner * count > steps or not shape.is_fixed(axis):
                return {axis.name: steps // inner * tiles.get(axis, 1)}
            inner *= count
        return {}
