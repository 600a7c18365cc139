"""What a product on the tensor cores costs under each tiling, in clock cycles.

Both the scheduler and the pass that splits K ask it. Its rates are fitted to kernels timed on an H100.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from stepwell.dialects.core.index import Symbol, calls_in, ceil_div, is_unit_stride
from stepwell.dialects.loop.analysis import Contraction, cone
from stepwell.dialects.loop.ops import Load
from stepwell.dialects.targets.gpu import (
    CACHE_LINE_BYTES,
    CLUSTER,
    WARPGROUP,
    WGMMA,
    Feature,
    Gpu,
    registers_per_thread,
)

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
SUMMED_ROWS = 128
"""The height of a tile whose epilogue sums its columns."""


class Rates(NamedTuple):
    """What a multiprocessor does in a cycle, or the cycles that a thing takes, while the others work too."""

    multiply_adds: float = 1890
    shared_bytes: float = 133
    fetched_row: float = 2.3
    """Cycles to fetch a row of a tile from the L2 cache. A short one takes as long as a whole cache line."""
    copied_row: float = 2.5
    """The same without TMA."""
    multicast: float = 0.8
    """What is left of that for a tile that a cluster shares."""
    step: float = 200
    tile: float = 420
    start: float = 2600
    cluster_start: float = 660
    ops: float = 125
    vector_ops: float = 7.5
    handed_over_ops: float = 120
    stored_bytes: float = 15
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


@dataclass(frozen=True)
class Side:
    """M or N, and how the factor that has it lies in memory."""

    length: int
    is_fixed: bool = True
    is_contiguous: bool = False
    """Whether neighbours in memory lie along this side, and not along K."""
    is_boxed: bool = True
    """Whether its tiles look like the strided boxes that TMA moves."""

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
        )

    def fetch_cycles(self, extent: int, rates: Rates) -> float:
        """For each position along K. A matrix in shared memory is cut into panels of equal width."""
        rows = 2 * min(extent, self.length) / CACHE_LINE_BYTES
        if self.is_contiguous:
            rows = 2 * extent / math.gcd(2 * extent, CACHE_LINE_BYTES)
        return rows * (rates.fetched_row if self.is_boxed else rates.copied_row)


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

    @property
    def factors(self) -> tuple[int, int]:
        """How many left factors there are, and how many right ones."""
        return (self.count, 1) if self.shares_right else (1, self.count)

    def _fetched_rows(self, tiling: Tiling) -> int:
        return tiling.height * self.factors[0] + tiling.width * self.factors[1]

    def tilings(self) -> Iterator[Tiling]:
        can_pair = self.gpu.has(Feature.CLUSTERS) and self.m.is_boxed and self.n.is_boxed
        for height in (WGMMA.m, 2 * WGMMA.m, 3 * WGMMA.m):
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
        if self.column_sums:
            if tiling.height != SUMMED_ROWS or tiling.width.bit_count() > 1:
                return False
            staged = (2 * tiling.height + 64 * self.column_sums) * tiling.width
        has_room = 3 * slot + staged < self.gpu.shared_bytes
        return has_room and one <= self.entry_registers(tiling) and every <= self.most_registers(tiling)

    def tiles(self, tiling: Tiling) -> int:
        return self.batch * ceil_div(self.m.length, tiling.height) * ceil_div(self.n.length, tiling.width)

    def waves(self, tiling: Tiling) -> int:
        return ceil_div(self.tiles(tiling), self.gpu.multiprocessors)

    def _main_loop(self, tiling: Tiling, rates: Rates) -> float:
        columns, warpgroups = tiling.width * self.count, tiling.height // WGMMA.m
        fetches = [
            self.m.fetch_cycles(tiling.height, rates) * self.factors[0],
            self.n.fetch_cycles(tiling.width, rates) * self.factors[1],
        ]
        if tiling.paired is not None:
            fetches[1 - tiling.paired] *= rates.multicast
        return rates.tile + self.k * _slowest(
            tiling.height * columns / rates.multiply_adds,
            (2 * warpgroups * (WGMMA.m * self.count + columns) + self._fetched_rows(tiling))
            / rates.shared_bytes,
            sum(fetches),
            rates.step / STEP,
        )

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
        loop, waves, area = self._main_loop(tiling, rates), self.waves(tiling), tiling.height * tiling.width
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
            busy = waves * (
                loop + area * (self.epilogue + self.vectors * rates.vector_ops) / rates.ops + stores + loads
            )
        memory = max(self.bytes - self.gpu.cache_bytes // 2, 0) / self.gpu.memory_bytes
        return rates.start + (0 if tiling.paired is None else rates.cluster_start) + _slowest(busy, memory)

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
