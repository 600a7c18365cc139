"""What the GPU schedulers of products share: facts about the kernel, and the order of its grid."""

from dataclasses import dataclass
from typing import Any

from stepwell.dialects.core.index import Symbol, ceil_div, is_multiple
from stepwell.dialects.loop.analysis import scattered_product
from stepwell.dialects.loop.ops import Access, Load, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import CLUSTER, GPUS, Gpu, MatrixInstruction
from stepwell.lowering.schedules.shape import KernelShape, Product, Tiles, by_name, is_chain, names

CACHED_BYTES = 32 << 20
"""What stays in the L2 cache, in whatever order blocks read it."""
NARROWEST_STRIP = 4
LONG_K = 2048
"""From this K on, the main loop outweighs the prologue and the epilogue."""
THIN_SIDE = 32
"""A product whose M, N or K is this short gains nothing from TF32."""


def has_aligned_rows(access: Access) -> bool:
    """Whether the buffer holds 16-bit floats in rows that TMA and `cp.async` can copy."""
    strides = access.buffer.tensor.strides or ()
    return access.buffer.dtype.is_half and all(stride == 1 or is_multiple(stride, 8) for stride in strides)


@dataclass(frozen=True)
class ProductKernel:
    shape: KernelShape
    m: Symbol
    products: list[Product]
    gpu: Gpu

    @property
    def instruction(self) -> MatrixInstruction | None:
        dtypes = (factor.value.dtype for product in self.products for factor in product.contraction.factors)
        return self.gpu.matrix_instruction(dtypes, self.uses_tf32)

    @property
    def sums_blocks(self) -> bool:
        """Whether a product's results are summed again, in a second accumulator."""
        return any(
            s.reduce not in [p.contraction.stage.reduce for p in self.products] for s in self.shape.combining
        )

    @property
    def scatters(self) -> list[Store]:
        """The stores that add further products to memory, at each step of a chain."""
        return list(filter(None, map(scattered_product, self.shape.stages)))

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
    def step_flops(self) -> float:
        """The FLOPs of the whole GPU, if each multiprocessor does one multiply-add at each step along K."""
        sides = self.shape.volume([self.m, self.products[-1].n])
        steps = sum(self.shape.volume({self.m, p.n, *p.contraction.stage.reduce}) for p in self.products)
        return 2 * self.gpu.multiprocessors * steps / sides

    @property
    def is_causal(self) -> bool:
        """Whether a mask makes the last product's K longer for some rows than for others."""
        last = self.products[-1]
        return any({self.m, last.k} <= bound.symbols for bound in last.contraction.stage.mask)

    def _longest_first(self, batch: list[Symbol], tiles: Tiles) -> tuple[list[Symbol], int | None]:
        """The grid's order and its strip, such that long blocks start first and short ones fill the tail.

        The matrices of the batch are then under way together, as many as the L2 cache holds, but enough for
        their short blocks to fill the gaps between their long ones.
        """
        shape, last = self.shape, self.products[-1]
        loads = (load for each in self.products for load in each.contraction.stage.body.find(Load))
        revisited = {access.buffer for access in (*loads, *self.scatters) if last.k in access.symbols}
        total = sum(shape.hint(buffer.tensor.numel) * buffer.dtype.bytes for buffer in revisited)
        fitting = CACHED_BYTES * shape.volume(batch) // max(total, 1)
        fitting = max(fitting, ceil_div(2 * self.gpu.multiprocessors, shape.tile_count([self.m], tiles)))
        outer = next(n for n in range(len(batch) + 1) if shape.volume(batch[n:]) <= max(fitting, 1))
        strip = None
        if batch and outer == len(batch) and shape.is_fixed(batch[-1]):
            strip = next((n for n in range(fitting, 1, -1) if shape.size[batch[-1]] % n == 0), None)
        if strip:
            outer -= 1
        return [*batch[:outer], self.m, *batch[outer:]], strip

    def schedule(self, tiles: Tiles, cluster: Symbol | None = None, **more: Any) -> Schedule:
        """Neighbouring blocks walk along the shorter side, so the longer operand is read from memory once."""
        shape, m = self.shape, self.m
        sides = {m, self.products[-1].n} & set(shape.free)
        batch = [axis for axis in shape.free if axis not in sides]
        grid = batch + sorted(sides, key=lambda axis: (-shape.size[axis], axis is not m))
        if self.is_causal:
            grid, more["strip"] = self._longest_first(batch, tiles)
            grid += sides - {m}
        elif len(sides) == 2 and not is_chain(self.products):
            more["strip"] = self.strip(grid[-1], tiles[grid[-1]] * (CLUSTER if cluster is grid[-1] else 1))
        if self.gpu.shared_bytes != GPUS[self.gpu.name].shared_bytes:
            more["shared_bytes"] = self.gpu.shared_bytes
        return Schedule(
            self.gpu.name,
            names(grid),
            by_name(tiles),
            rows=m.name,
            cluster=cluster.name if cluster else None,
            **more,
        )

    def strip(self, side: Symbol, tile: int) -> int | None:
        """As many tiles of the shorter operand as stay in the L2 cache, if not all of them do."""
        shape, contraction = self.shape, self.products[0].contraction
        tile_bytes = tile * shape.volume(contraction.stage.reduce) * contraction.factors[0].value.dtype.bytes
        count, fitting = shape.tile_count([side], {side: tile}), CACHED_BYTES // 2 // tile_bytes
        if count <= fitting:
            return None
        return ceil_div(count, ceil_div(count, max(fitting, NARROWEST_STRIP)))
