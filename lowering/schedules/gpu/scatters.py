"""A GPU schedule for scatters that combine whole rows into a table too large for the L2 cache.

An atomic that misses the cache reads memory and writes it back. So the grid passes over all rows once for
each slice of columns, and a slice is so narrow that its part of the table stays in the cache.
"""

from collections.abc import Iterator

from stepwell.dialects.loop.ops import Access, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.targets.gpu import CACHE_LINE_BYTES, Gpu
from stepwell.lowering.schedules.gpu.streaming import SMALL_TILE
from stepwell.lowering.schedules.shape import KernelShape, by_name, names

CACHE_SHARE = 3
"""A slice should take a third of the cache, as the rows that stream past need room too."""


def scatter_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    picked = {bind.symbol for stage in shape.stages for bind in stage.body.find(Bind)}
    accesses = [op for stage in shape.stages for op in stage.body.find(Access) if op.symbols & picked]
    table = next((op.buffer for op in accesses if isinstance(op, Store) and op.combiner), None)
    if table is None or shape.combining or len(shape.axes) < 2:
        return
    column = next((a for a in shape.streamed() if all(a in op.symbols for op in accesses)), None)
    is_revisited = shape.volume(shape.axes) >= shape.hint(table.tensor.numel)
    if column is None or not is_revisited:
        return
    tables = {op.buffer for op in accesses}
    column_bytes = sum(shape.hint(t.tensor.numel) * t.dtype.bytes for t in tables) / shape.size[column]
    if shape.size[column] * column_bytes <= gpu.cache_bytes:
        return
    width = CACHE_LINE_BYTES // table.dtype.bytes
    while 2 * width <= SMALL_TILE and 2 * width * column_bytes <= gpu.cache_bytes / CACHE_SHARE:
        width *= 2
    # Even a slice that only half fits saves some misses.
    if width * column_bytes <= 2 * gpu.cache_bytes and width < shape.size[column]:
        rows = [axis for axis in shape.axes if axis is not column]
        tiles = {column: width, max(rows, key=shape.size.__getitem__): SMALL_TILE // width}
        yield Schedule(gpu.name, names([column, *rows]), by_name(tiles), warps=4)
