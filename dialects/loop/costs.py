"""A rough time for a product on Hopper's tensor cores, which both splitting and scheduling go by."""

import math
from dataclasses import dataclass

TILE_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
WIDEST_TILE = 256
LARGEST_HANDED_OVER = 128 * 192
"""A larger accumulator leaves no registers for finishing warps."""

# What one multiprocessor does in a clock cycle, while the others work too.
MULTIPLY_ADDS, SHARED_BYTES, FETCHED_BYTES, STORED_BYTES, EPILOGUE_OPS = 2048, 128, 44, 24, 200
ROUNDING_OPS = 10
"""The shortest epilogue, which adds a bias and rounds."""
STEP_CYCLES, TILE_CYCLES = 190, 600
"""The least that 64 of depth take, and what starting and ending a tile take."""


@dataclass(frozen=True)
class ProductSize:
    rows: int
    columns: int
    depth: int
    """In 16-bit elements."""
    batch: int
    count: int
    """How many products share the factor with the rows."""
    precise: bool = False
    """Whether each accumulator has a second, for partial sums."""
    epilogue: int = ROUNDING_OPS
    """Scalar ops for each element."""
    stored_bytes: int = 0
    """For each element, apart from what TMA stores in the background."""

    @property
    def widths(self) -> list[int]:
        return [width for width in TILE_WIDTHS if width * self.count * (1 + self.precise) <= WIDEST_TILE]

    def waves(self, height: int, width: int, multiprocessors: int) -> int:
        tiles = self.batch * math.ceil(self.rows / height) * math.ceil(self.columns / width)
        return math.ceil(tiles / multiprocessors)

    def cycles(self, height: int, width: int, hands_over: bool, multiprocessors: int) -> float:
        """`hands_over` says that other warps run the epilogue meanwhile."""
        all_columns = width * self.count
        multiply = height * all_columns / MULTIPLY_ADDS
        fetched = (min(height, self.rows) + all_columns) * 2
        read_shared = ((64 * self.count + all_columns) * 2 * (height // 64) + fetched / 2) / SHARED_BYTES
        fetch = fetched / FETCHED_BYTES
        loop = TILE_CYCLES + self.depth * max(multiply, read_shared, fetch, STEP_CYCLES / 64)
        epilogue = height * width * (self.epilogue / EPILOGUE_OPS + self.stored_bytes / STORED_BYTES)
        waves = self.waves(height, width, multiprocessors)
        if hands_over:
            rounding = height * all_columns * ROUNDING_OPS / EPILOGUE_OPS
            return loop + (waves - 1) * max(loop, epilogue) + epilogue + waves * rounding
        return waves * (loop + epilogue)

    def least_cycles(self, multiprocessors: int) -> float:
        return min(
            self.cycles(height, width, False, multiprocessors)
            for height in (64, 128)
            for width in self.widths
        )
