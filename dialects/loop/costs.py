"""Costs on a GPU, in clock cycles, which both the passes and the schedulers use."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.dialects.loop.ops import Nest

LAUNCH_CYCLES = 3200
"""What one more kernel adds to a chain: its launch, and the way of its input through the L2 cache."""


@dataclass(frozen=True)
class Bounds:
    """The cycles that a memory-bound kernel would take if only one thing held it back."""

    memory: float
    cache: float
    issue: float
    latency: float
    busy: float
    """The share of the multiprocessors that have a block, on average."""

    @property
    def cycles(self) -> float:
        return _together(self.memory, self.cache, self.issue, self.latency)

    @property
    def cycles_if_spread(self) -> float:
        """If the same work were divided among enough blocks, whose tiles waste nothing."""
        return _together(self.memory, self.issue * self.busy)


def _together(*bounds: float) -> float:
    """Two bounds that are close hinder each other a little."""
    return float(sum(bound**4 for bound in bounds) ** 0.25)


Timing = Callable[[Nest], Bounds]
"""The bounds of a memory-bound nest, under the schedule that it would get."""

TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
WIDEST_TILE = 256
LARGEST_HANDED_OVER = 128 * 192
"""A larger accumulator leaves no registers for epilogue warps."""

# What one of Hopper's multiprocessors does in a clock cycle, while the others work too.
MULTIPLY_ADDS, SHARED_BYTES, FETCHED_BYTES, STORED_BYTES, EPILOGUE_OPS = 2048, 128, 44, 24, 200
SPILLED_BYTES = 16
EPILOGUE_BYTES = 64 << 10
"""The operands and results of an epilogue that fit in the registers beside its accumulator."""
ROUNDING_OPS = 10
"""The shortest epilogue, which adds a bias and rounds."""
STEP_CYCLES, TILE_CYCLES = 190, 600
"""The fewest cycles that a step of 64 along K takes, and the fixed cost of each output tile."""


@dataclass(frozen=True)
class ProductSize:
    m: int
    n: int
    k: int
    """In 16-bit elements."""
    batch: int
    count: int
    """How many products share the M x K factor, and so one loop."""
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

    @property
    def widths(self) -> list[int]:
        accumulators = 2 * self.count if self.precise else self.count
        return [width for width in TILE_WIDTHS if width * accumulators <= WIDEST_TILE]

    def waves(self, height: int, width: int, multiprocessors: int) -> int:
        tiles = self.batch * math.ceil(self.m / height) * math.ceil(self.n / width)
        return math.ceil(tiles / multiprocessors)

    def cycles(self, height: int, width: int, epilogue_warps: bool, multiprocessors: int) -> float:
        """With `epilogue_warps`, one tile's epilogue overlaps the next tile's main loop."""
        all_columns = width * self.count
        multiply = height * all_columns / MULTIPLY_ADDS
        fetched = (min(height, self.m) + all_columns) * 2
        read_shared = ((64 * self.count + all_columns) * 2 * (height // 64) + fetched / 2) / SHARED_BYTES
        fetch = fetched / FETCHED_BYTES
        loop = TILE_CYCLES + self.k * max(multiply, read_shared, fetch, STEP_CYCLES / 64)
        epilogue = height * width * (self.epilogue / EPILOGUE_OPS + self.stored_bytes / STORED_BYTES)
        waves = self.waves(height, width, multiprocessors)
        if epilogue_warps:
            rounding = height * all_columns * ROUNDING_OPS / EPILOGUE_OPS
            return loop + (waves - 1) * max(loop, epilogue) + epilogue + waves * rounding
        # Without warps of its own, an epilogue loads and computes a whole tile before it stores any of it.
        spilled = max(height * width * (self.loaded_bytes + self.result_bytes) - EPILOGUE_BYTES, 0)
        return waves * (loop + epilogue + spilled / SPILLED_BYTES)

    def least_cycles(self, multiprocessors: int) -> float:
        return min(
            self.cycles(height, width, False, multiprocessors)
            for height in (64, 128)
            for width in self.widths
        )
