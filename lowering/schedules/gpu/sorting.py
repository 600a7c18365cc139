"""GPU schedules for a kernel that sorts. A tile holds whole rows."""

from collections.abc import Iterator

from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.shape import KernelShape, by_name, names

SMALLEST_TILE = 1024
"""Short rows share a tile up to this many points."""
ELEMENTS_IN_A_THREAD = (16, 8, 32)
"""With more, a tile passes through shared memory less often, and fewer warps hide each other's waits."""


def sorting_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    (along,) = shape.sorted
    tiles = {along: shape.size[along]}
    grid = sorted(shape.rows, key=lambda axis: shape.contiguous[axis])
    for axis in reversed(grid):
        while tiles.get(axis, 1) < shape.size[axis] and shape.tile_volume(tiles) < SMALLEST_TILE:
            tiles[axis] = 2 * tiles.get(axis, 1)
    counts = (min(max(shape.tile_volume(tiles) // (held * WARP), 1), 16) for held in ELEMENTS_IN_A_THREAD)
    for warps in dict.fromkeys(counts):
        lanes = {along.name: min(tiles[along], warps * WARP)}
        yield Schedule(gpu.name, names(grid), by_name(tiles), lanes=lanes, warps=warps)
