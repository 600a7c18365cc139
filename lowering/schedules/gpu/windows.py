"""GPU schedules for sums over sliding windows, such as depthwise filters and their gradients.

A warp lies along what is contiguous in the image. Each thread takes several neighbouring windows, which
share their loads. The best tile has the fewest instructions, and leaves enough warps to hide their latency.
"""

import itertools
import math
from collections.abc import Iterator

from stepwell.dialects.core.index import Symbol, ceil_div
from stepwell.dialects.core.remarks import Unit, cheapest_first
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.loop.windows import MOST_FILTERS, Window
from stepwell.dialects.targets.gpu import CACHE_LINE_BYTES, WARPGROUP, Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.shape import KernelShape, Tiles, by_name, names, power_of_two_at_least

LONGEST_TILE, LONGEST_WINDOW = 16, 64
"""The most positions, and the most taps, that a thread takes at once along one axis."""
MOST_MULTIPLY_ADDS = 1600
"""In one step of a thread. Longer code is slow to compile, and outgrows the instruction cache."""
MOST_REGISTERS, SPARE_REGISTERS = 255, 24
LANE_REGISTERS, MOST_RESIDENT = 512, 8
"""What one warp scheduler has for each lane, and the most blocks that it holds."""

# In clock cycles of one warp scheduler, fitted on an H100. Arithmetic takes one.
LOAD, CACHE_LINE, STEP, START, LATENCY = 2.5, 1, 4, 500, 400
BLOCK_START = 1
"""The whole GPU starts one block in this many cycles."""


def window_candidates(shape: KernelShape, window: Window, gpu: Gpu) -> Iterator[Schedule]:
    lanes = _lanes(shape, window)
    options = [_extents(shape, window, axis, lanes) for axis in shape.axes]
    tilings = [
        _Tiling(shape, window, lanes, dict(zip(shape.axes, extents, strict=True)))
        for extents in itertools.product(*options)
        if math.prod(extents) <= MOST_MULTIPLY_ADDS
    ]
    fitting = [tiling for tiling in tilings if tiling.registers() <= MOST_REGISTERS]
    for tiling in cheapest_first(fitting, lambda tiling: tiling.cycles(gpu), Unit.CYCLES):
        yield tiling.schedule(gpu)


def _lanes(shape: KernelShape, window: Window) -> Tiles:
    """The threads of a warp along each axis. Groups take what the contiguous axis leaves."""
    rest = sorted([*window.groups, *window.taps], key=lambda a: (a in window.taps, window.strides[0][a]))
    lanes: Tiles = {}
    for axis in dict.fromkeys([window.across, *rest]):
        lanes[axis] = min(power_of_two_at_least(shape.size[axis]), WARP // math.prod(lanes.values()))
    return {axis: count for axis, count in lanes.items() if count > 1}


def _extents(shape: KernelShape, window: Window, axis: Symbol, lanes: Tiles) -> list[int]:
    """How much of an axis one thread might take."""
    size = shape.size[axis]
    if axis in lanes:
        is_contiguous = window.strides[0][axis] == 1
        return [run for run in (1, 2, 4) if run == 1 or (is_contiguous and run * lanes[axis] <= size)]
    if axis in window.taps:
        even = {ceil_div(size, ceil_div(size, most)) for most in (1, 2, 4, 5, 8, LONGEST_TILE)}
        return sorted(even | {n for n in range(1, LONGEST_TILE) if size % n == 0 and n > 4})
    if axis in window.groups:
        return [1]
    if axis in window.taps.values():
        return sorted({1, ceil_div(size, ceil_div(size, LONGEST_WINDOW))})
    if size <= MOST_FILTERS:
        return [n for n in range(1, size + 1) if size % n == 0]
    # Unless it has two axes to slide along, a thread needs several images to have enough work.
    return [1, 2, 4, 8] if len(window.taps.keys() - lanes.keys()) < 2 else [1]


class _Tiling:
    def __init__(self, shape: KernelShape, window: Window, lanes: Tiles, own: Tiles) -> None:
        """`own` is what one thread takes of each axis in one step."""
        self.shape, self.window, self.lanes, self.own = shape, window, lanes, own
        self.tiles = {axis: extent * lanes.get(axis, 1) for axis, extent in own.items()}
        self.sums = math.prod(own[axis] for axis in {*window.stage.parallel, *lanes})
        self.steps = shape.tile_count(window.stage.reduce, self.tiles)
        self.partial_sums = self._partial_sums()
        self.elements = self._image_elements(), math.prod(own[axis] for axis in window.strides[1])

    def _image_elements(self) -> int:
        strides, own = self.window.strides[0], self.own
        count = math.prod(own[axis] for axis in strides)
        for pair in self.window.taps.items():
            # The mask of a sum's last tile differs between windows, and so do their loads.
            reduced = next(axis for axis in pair if axis not in self.shape.free)
            if self.shape.is_fixed(reduced) and self.shape.size[reduced] % self.tiles[reduced] == 0:
                unit = math.gcd(*(strides[axis] for axis in pair))
                reach = sum((own[axis] - 1) * strides[axis] // unit for axis in pair) + 1
                points = own[pair[0]] * own[pair[1]]
                count = count // points * min(reach, points)
        return count

    def _partial_sums(self) -> Tiles:
        """Runs of about the square root of a sum's length err least. 16-bit data hide the difference."""
        stage, shape = self.window.stage, self.shape
        if all(load.buffer.dtype.is_half for load in self.window.loads):
            return {}
        terms, inner = math.prod(self.own[axis] for axis in stage.reduce), 1
        steps = max(max(math.isqrt(terms * self.steps), LONGEST_WINDOW) // terms, 1)
        for axis in reversed(stage.reduce):
            count = shape.tile_count([axis], self.tiles)
            if inner * count > steps or not shape.is_fixed(axis):
                return {axis: steps // inner * self.tiles[axis]}
            inner *= count
        return {}

    def registers(self) -> int:
        """The assembler starts all loads of a step before it uses any."""
        sums = 2 * self.sums if self.partial_sums else self.sums
        return SPARE_REGISTERS + (sums + sum(self.elements)) * self.shape.element_bytes // 4

    def _loading(self, side: int) -> float:
        strides, dtype = self.window.strides[side], self.window.loads[side].buffer.dtype
        sliding = {*self.window.taps, *self.window.taps.values()}
        runs = (self.own[axis] for axis, stride in strides.items() if stride == 1 and axis not in sliding)
        run = math.gcd(max(runs, default=1), 16 // dtype.bytes)
        lines = math.prod(
            min(ceil_div(self.tiles[axis] * strides[axis] * dtype.bytes, CACHE_LINE_BYTES), count)
            for axis, count in self.lanes.items()
            if axis in strides
        )
        widening = 1 if dtype.is_half else 0
        return self.elements[side] * (widening + (LOAD + CACHE_LINE * lines) / run)

    def cycles(self, gpu: Gpu) -> float:
        step = STEP + math.prod(self.own.values()) + self._loading(0) + self._loading(1)
        shuffles = sum(n.bit_length() - 1 for axis, n in self.lanes.items() if axis not in self.shape.free)
        issue = START + self.steps * step + self.sums * (LOAD + 2 * shuffles)
        blocks = self.shape.tile_count(self.shape.free, self.tiles)
        warps = blocks / (WARPGROUP * gpu.multiprocessors)
        # Each sum takes about one more register to store.
        resident = min(LANE_REGISTERS / (self.registers() + self.sums), MOST_RESIDENT)
        alone = issue + self.steps * LATENCY
        return math.hypot(warps * issue, max(warps / resident, 1) * alone, blocks * BLOCK_START)

    def schedule(self, gpu: Gpu) -> Schedule:
        strides = self.window.strides[0]
        grid = sorted(self.shape.free, key=lambda axis: -strides.get(axis, 0))
        return Schedule(
            gpu.name,
            names(grid),
            by_name(self.tiles),
            {axis.name: length for axis, length in self.partial_sums.items()},
            names(axis for axis in self.lanes if axis not in self.shape.free),
            by_name(self.lanes),
        )
