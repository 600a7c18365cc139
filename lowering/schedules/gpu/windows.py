"""GPU schedules for sums over sliding windows, such as depthwise filters."""

from collections.abc import Iterator

from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.shape import KernelShape, by_name, names, power_of_two_at_least

LARGEST_WINDOW = 64
"""The most terms of a sliding window that one thread sums by itself."""


def window_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    """Each thread sums several neighbouring windows by itself, so that they share their loads."""
    found, streamed = reusing_contractions(shape.stages), shape.streamed()
    if len(found) != 1 or len(shape.combining) != 1 or not streamed:
        return
    across, window = streamed[0], shape.volume(shape.reduced)
    if across not in shape.free or shape.size[across] < WARP or window > LARGEST_WINDOW:
        return
    if all(map(shape.is_fixed, shape.reduced)):
        lanes = min(power_of_two_at_least(shape.size[across]), 4 * WARP)
        sliding = [axis for side in (0, 1) for axis in found[0].own_axes(side) if axis is not across][-1:]
        for length in (16, 8, 32):
            tiles = {axis: min(length, shape.size[axis]) for axis in sliding}
            tiles |= {axis: shape.size[axis] for axis in shape.reduced} | {across: lanes}
            grid = names(sorted(shape.free, key=lambda axis: axis is across))
            yield Schedule(gpu.name, grid, by_name(tiles), lanes={across.name: lanes}, warps=lanes // WARP)
