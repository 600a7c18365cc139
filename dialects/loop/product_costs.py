"""What a product on the tensor cores costs under each tiling, in clock cycles.

Both the scheduler and the pass that splits K ask it. Its rates are fitted to kernels timed on an H100.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from stepwell.dialects.core.index import Symbol, calls_in, ceil_div, is_unit_stride
from stepwell.dialects.host.ops import storage_of
from stepwell.dialects.loop.analysis import Contraction, cone
from stepwell.dialects.loop.ops import Kernel, Load, Stage, Store
from stepwell.dialects.scalar.ops import Bind, Check
from stepwell.dialects.targets.gpu import (
    CACHE_LINE_BYTES,
    CLUSTER,
    WARPGROUP,
    WGMMA,
    Feature,
    Gpu,
    registers_per_thread,
)

HEIGHTS = (WGMMA.m, 2 * WGMMA.m, 3 * WGMMA.m)
PARTS = (1, 2, 4, 8)
WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
SPARE_REGISTERS = 32
"""What a consumer thread needs beside its accumulators."""
COPYING_REGISTERS = 128
"""What the producers keep, where each of their threads computes addresses."""
ROUNDING_OPS = 10
"""The shortest epilogue, which adds a bias and rounds."""
LOADED_AHEAD = 96
"""The bytes that each thread of the epilogue warps has under way."""
STEP = 64
"""Of K, in 16-bit elements."""
SLOTS = 8
"""The most that a ring has."""
SUMMED_ROWS = 128
"""The height of a tile whose epilogue sums its columns."""


class Rates(NamedTuple):
    """What a multiprocessor does in a cycle, or the cycles that a thing takes, while the others work too."""

    multiply_adds: float = 2000
    shared_bytes: float = 135
    received_row: float = 1.9
    """Cycles to take in a row of a tile. A short one takes as long as a whole cache line."""
    requested_row: float = 2.2
    """The same for the L2 cache to send it, while every multiprocessor asks. A cluster asks once."""
    copied_row: float = 1.1
    """What a row counts for without TMA."""
    missing_row: float = 0.65
    """What a row beyond the matrix counts for in addition, as TMA is slow to fill it with zeros."""
    ahead: float = 0.5
    """The share of a weight's row that is saved by fetching it during the previous kernel."""
    power: float = 0.08
    """Traffic from the L2 cache takes power, and so slows the clock, by this share of its own cycles."""
    step: float = 215
    tile: float = 240
    start: float = 2200
    cluster_start: float = 500
    lockstep: float = 0.08
    """The share of its time that a pair loses in waiting for each other, if it has only one tile."""
    exchange: float = 1100
    exchanged_bytes: float = 10
    """Between the blocks of a cluster that divides K."""
    ops: float = 125
    vector_ops: float = 7.5
    swapped_ops: float = 3.3
    """For each byte of an element that is stored or loaded across the accumulator's rows."""
    handed_over_ops: float = 120
    stored_bytes: float = 21
    loaded_bytes: float = 25
    spilled_bytes: float = 18
    hand_over: float = 580
    load_latency: float = 1200
    column_sum: float = 850


RATES = Rates()


class Tiling(NamedTuple):
    height: int
    width: int
    epilogue_warps: int = 0
    """With these, one tile's epilogue overlaps the next tile's main loop."""
    paired: int | None = None
    """The side along which blocks form clusters: 0 for M, and 1 for N."""
    parts: int = 1
    """The blocks of a cluster that divide K."""
    is_swapped: bool = False
    """Whether the tile's rows lie along N. It has 64 at least, so that suits a short M."""


@dataclass(frozen=True)
class Side:
    """M or N, and how the factor that has it lies in memory."""

    length: int
    is_fixed: bool = True
    is_contiguous: bool = False
    """Whether neighbours in memory lie along this side, and not along K."""
    is_boxed: bool = True
    """Whether its tiles look like the strided boxes that TMA moves."""
    is_weight: bool = False
    """Whether it can be read before the previous kernel has ended."""

    @classmethod
    def of(cls, contraction: Contraction, axis: Symbol, length: int) -> "Side":
        factor = next(each for each in contraction.factors if axis in each.axes)
        loads = [op for op in cone(contraction.stage, [factor.value.op]) if isinstance(op, Load)]
        indices = (index for load in loads for index in (load.offset, *(bound.index for bound in load.mask)))
        is_divided = any(axis in call.symbols for index in indices for call in calls_in(index))
        return cls(
            length,
            isinstance(axis.size, int),
            factor.value.dtype.is_half and any(is_unit_stride(load.offset, axis) for load in loads),
            len(loads) == 1 and not is_divided,
            len(loads) == 1 and not is_divided and _is_settled(loads[0]),
        )

    def fetched_rows(self, extent: int, waves: int, rates: Rates) -> float:
        """For each position along K. A matrix in shared memory is cut into panels of equal width."""
        rows = 2 * extent / CACHE_LINE_BYTES
        if self.is_contiguous:
            rows = 2 * extent / math.gcd(2 * extent, CACHE_LINE_BYTES)
        if not self.is_boxed:
            return rows * min(self.length / extent, 1) * rates.copied_row
        missing = -self.length % extent / extent / min(waves, ceil_div(self.length, extent))
        return rows * (1 + missing * rates.missing_row)


def _is_settled(load: Load) -> bool:
    """Before outlining has found out, any argument of the program counts."""
    kernel = next((op for op in load.ancestors() if isinstance(op, Kernel)), None)
    if kernel is None:
        return storage_of(load.buffer).op is None
    return kernel.body.arguments.index(load.buffer) in kernel.settled


def is_plain(stages: Sequence[Stage]) -> bool:
    """Whether products run over all of one K, and only elementwise work at fixed addresses follows them."""
    sums = [stage for stage in stages if stage.combiner]
    ops = [op for stage in stages for op in stage.body]
    return (
        all(stage.reduce == sums[0].reduce and not stage.mask and not stage.stop for stage in sums)
        and all(set(stage.parallel) == set(sums[0].parallel) for stage in stages if stage.effects)
        and not any(isinstance(op, Bind | Check) or (isinstance(op, Store) and op.combiner) for op in ops)
    )


@dataclass(frozen=True)
class ProductSize:
    m: Side
    n: Side
    k: int
    """In 16-bit elements."""
    batch: int
    count: int
    """How many products share a factor, and so one loop."""
    gpu: Gpu
    precise: bool = False
    """Whether each accumulator has a second, for partial sums."""
    epilogue: int = ROUNDING_OPS
    """Scalar ops for each element."""
    stored_bytes: int = 0
    """Bytes that the epilogue stores for each element, apart from what TMA stores in the background."""
    loaded_bytes: int = 0
    """Bytes that it loads for each element, apart from vectors such as a bias."""
    result_bytes: int = 2
    """Bytes of all its results for each element."""
    vectors: int = 0
    """How many values it loads for each column."""
    bytes: int = 0
    """What the kernel reads and writes in memory."""
    can_hand_over: bool = False
    """Whether its epilogue could have warps of its own."""
    column_sums: int = 0
    """How many sums down the columns of each tile its epilogue stores."""
    shares_right: bool = False
    """Whether the factor that they share is K x N, and not M x K."""
    steps: int = 1
    """Along the tiled axis of K."""
    is_plain: bool = False
    """Whether a cluster could divide those, and the tile's rows could lie along N."""

    @cached_property
    def _swapped(self) -> "ProductSize":
        return replace(self, m=self.n, n=self.m, shares_right=not self.shares_right)

    def facing(self, tiling: Tiling) -> "ProductSize":
        """The product whose M lies along the tile's rows."""
        return self._swapped if tiling.is_swapped else self

    @property
    def factors(self) -> tuple[int, int]:
        """How many left factors there are, and how many right ones."""
        return (self.count, 1) if self.shares_right else (1, self.count)

    def _fetched_rows(self, tiling: Tiling) -> int:
        return tiling.height * self.factors[0] + tiling.width * self.factors[1]

    def tilings(self) -> Iterator[Tiling]:
        yield from self._whole_tilings()
        if self.is_plain and WGMMA in self.gpu.matrix_instructions:
            yield from self._tilings_of_one_wave()

    def _tilings_of_one_wave(self) -> Iterator[Tiling]:
        """Those that swap the sides or divide K, which only pays if there are few output tiles."""
        counts = [n for n in PARTS if n <= self.steps]
        swaps = (False, True) if self.m.is_boxed and self.n.is_boxed else (False,)
        for parts, is_swapped in list(itertools.product(counts, swaps))[1:]:
            most = self.gpu.clustered_blocks(parts) // parts
            for height, width in itertools.product(HEIGHTS[:2], WIDTHS):
                size = self.facing(tiling := Tiling(height, width, parts=parts, is_swapped=is_swapped))
                if width % (parts * WGMMA.n) == 0 and size.tiles(tiling) <= most and size._fits(tiling):
                    yield tiling

    def _whole_tilings(self) -> Iterator[Tiling]:
        can_pair = self.gpu.has(Feature.CLUSTERS) and self.m.is_boxed and self.n.is_boxed
        for height in HEIGHTS:
            for width in WIDTHS:
                plain = Tiling(height, width)
                sides = ((self.m, height), (self.n, width))
                even = [
                    n
                    for n, (s, tile) in enumerate(sides)
                    if s.is_fixed and ceil_div(s.length, tile) % CLUSTER == 0
                ]
                hands_over = self.can_hand_over and self.waves(plain) > 1 and height <= 2 * WGMMA.m
                for warps in (0, WARPGROUP, 2 * WARPGROUP) if hands_over else (0,):
                    if self._fits(tiling := plain._replace(epilogue_warps=warps)):
                        yield from (
                            tiling._replace(paired=side) for side in (None, *(even if can_pair else ()))
                        )

    def accumulators(self, width: int) -> int:
        """In registers of each thread."""
        return width // 2 * self.count * (2 if self.precise else 1)

    def entry_registers(self, tiling: Tiling) -> int:
        return registers_per_thread((tiling.height // WGMMA.m + 1) * WARPGROUP + tiling.epilogue_warps)

    def most_registers(self, tiling: Tiling) -> int:
        """What each consumer can have, if the producer hands over all that it can spare."""
        entry, consumers = self.entry_registers(tiling), tiling.height // WGMMA.m
        if tiling.epilogue_warps or consumers == 1 or not self.gpu.has(Feature.SET_REGISTERS):
            return entry
        kept = SPARE_REGISTERS if self.m.is_boxed and self.n.is_boxed else COPYING_REGISTERS
        return entry + (entry - kept) // consumers // 8 * 8

    def registers(self, tiling: Tiling) -> int | None:
        """What each consumer is to have, if that is more than it starts with."""
        held = self.accumulators(tiling.width) + tiling.width // 2 * self.loaded_bytes // 4 + SPARE_REGISTERS
        most, entry = self.most_registers(tiling), self.entry_registers(tiling)
        return most if entry < min(held, most) else None

    def _fits(self, tiling: Tiling) -> bool:
        """One instruction must fit in the registers that a thread starts with."""
        one, every = tiling.width // 2 + SPARE_REGISTERS, self.accumulators(tiling.width) + SPARE_REGISTERS
        slot = 2 * STEP * self._fetched_rows(tiling)
        staged = 2 * tiling.height * tiling.width * self.count if tiling.epilogue_warps else 0
        staged += self._exchanged_bytes(tiling)
        if self.column_sums:
            if tiling.height != SUMMED_ROWS or tiling.width.bit_count() > 1:
                return False
            staged = (2 * tiling.height + 64 * self.column_sums) * tiling.width
        has_room = 3 * slot + staged < self.gpu.shared_bytes
        return has_room and one <= self.entry_registers(tiling) and every <= self.most_registers(tiling)

    def _exchanged_bytes(self, tiling: Tiling) -> int:
        return 4 * self.count * tiling.height * (tiling.width - tiling.width // tiling.parts)

    def own_k(self, tiling: Tiling) -> int:
        """What the busiest block of a cluster sums."""
        return self.k * ceil_div(self.steps, tiling.parts) // self.steps

    def step(self, tiling: Tiling) -> int:
        """Each step of the main loop has a fixed cost, which small tiles spread over twice the K."""
        is_small = not self.precise and self._fetched_rows(tiling) <= 112
        return 2 * STEP if is_small and self.steps % (2 * tiling.parts) == 0 else STEP

    def _ahead(self, tiling: Tiling) -> float:
        """The share of a block's steps whose weights fit in its ring at once."""
        room = self.gpu.shared_bytes - self._exchanged_bytes(tiling) - 2 * tiling.height * tiling.width
        held = min(room / (2 * self._fetched_rows(tiling)), SLOTS * self.step(tiling))
        return min(held / self.own_k(tiling), 1) / self.waves(tiling)

    def tiles(self, tiling: Tiling) -> int:
        return self.batch * ceil_div(self.m.length, tiling.height) * ceil_div(self.n.length, tiling.width)

    def waves(self, tiling: Tiling) -> int:
        return ceil_div(self.tiles(tiling), self.gpu.multiprocessors)

    def _main_loop(self, tiling: Tiling, rates: Rates) -> float:
        columns, warpgroups = tiling.width * self.count, tiling.height // WGMMA.m
        received = requested = 0.0
        for n, (side, extent) in enumerate(((self.m, tiling.height), (self.n, tiling.width))):
            rows = side.fetched_rows(extent, self.waves(tiling), rates) * self.factors[n]
            rows *= 1 - side.is_weight * rates.ahead * self._ahead(tiling)
            received += rows
            requested += rows / (CLUSTER if tiling.paired == 1 - n else 1)
        busy = min(self.tiles(tiling) * tiling.parts / self.gpu.multiprocessors, 1)
        cache = requested * busy * rates.requested_row
        shared_bytes = 2 * warpgroups * (WGMMA.m * self.count + columns) + self._fetched_rows(tiling)
        shared = shared_bytes / rates.shared_bytes
        multiplying = tiling.height * columns / rates.multiply_adds + rates.power * cache
        step = rates.step / self.step(tiling)
        slowest = _slowest(multiplying, shared, received * rates.received_row, cache, step)
        return rates.tile + self.own_k(tiling) * slowest

    def _memory_cycles(self) -> float:
        """Weights come from memory, and so does whatever outgrows half of the L2 cache."""
        rows = sum(
            side.is_weight * side.length * n for side, n in zip((self.m, self.n), self.factors, strict=True)
        )
        cold = max(self.bytes - self.gpu.cache_bytes // 2, min(2 * rows * self.k * self.batch, self.bytes))
        return cold / self.gpu.memory_bytes

    def _spilled_bytes(self, tiling: Tiling) -> int:
        """Without warps of its own, an epilogue computes a whole tile before it stores any of it."""
        threads = 2 * tiling.height
        room = (
            4
            * threads
            * (self.most_registers(tiling) - SPARE_REGISTERS - self.accumulators(tiling.width) // 2)
        )
        # A thread holds two rows, so each element has half of a vector's.
        return max(
            tiling.height * tiling.width * (self.loaded_bytes + self.result_bytes + self.vectors) - room, 0
        )

    def cycles(self, tiling: Tiling, rates: Rates = RATES) -> float:
        return self.facing(tiling)._cycles(tiling, rates)

    def _cycles(self, tiling: Tiling, rates: Rates) -> float:
        loop, waves = self._main_loop(tiling, rates), self.waves(tiling)
        area = tiling.height * tiling.width // tiling.parts
        if tiling.parts > 1:
            loop += rates.exchange + self._exchanged_bytes(tiling) / rates.exchanged_bytes
        stores = area * self.stored_bytes / rates.stored_bytes + self.column_sums * rates.column_sum
        if tiling.epilogue_warps:
            # A thread holds eight columns of each vector, or more where its warps cannot share a row evenly.
            held = self.vectors * 8 * (tiling.width // (tiling.width & -tiling.width))
            spilled = max(held - self.entry_registers(tiling) // 2, 0) / SPARE_REGISTERS
            waits = area * self.loaded_bytes / (LOADED_AHEAD * 32 * tiling.epilogue_warps) + min(
                self.vectors, 1
            )
            work = area * self.epilogue / rates.handed_over_ops * (1 + spilled)
            epilogue = work + stores + waits * rates.load_latency
            passing = rates.hand_over * tiling.width * self.count / WGMMA.m
            busy = loop + (waves - 1) * _slowest(loop, epilogue) + epilogue + waves * passing
        else:
            loads = (
                area * self.loaded_bytes / rates.loaded_bytes
                + self._spilled_bytes(tiling) / rates.spilled_bytes
            )
            ops = self.epilogue + self.vectors * rates.vector_ops
            ops += tiling.is_swapped * rates.swapped_ops * (self.result_bytes + self.loaded_bytes)
            busy = waves * (loop + area * ops / rates.ops + stores + loads)
        is_clustered = tiling.paired is not None or tiling.parts > 1
        cycles = rates.start + is_clustered * rates.cluster_start + _slowest(busy, self._memory_cycles())
        return cycles * (1 + (tiling.paired is not None and waves == 1) * rates.lockstep)

    @property
    def multiplying_cycles(self) -> float:
        """No tiling takes fewer."""
        terms = self.batch * self.count * self.m.length * self.n.length * self.k
        return RATES.start + terms / (RATES.multiply_adds * self.gpu.multiprocessors)


@lru_cache(1024)  # A model's layers ask the same questions.
def least_cycles(size: ProductSize) -> float:
    return min(map(size.cycles, size.tilings()))


def _slowest(*bounds: float) -> float:
    """Two bounds that are close hinder each other a little."""
    return float(sum(bound**8 for bound in bounds) ** (1 / 8))
