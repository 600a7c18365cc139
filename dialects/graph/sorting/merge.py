"""A merge sort. A network sorts each tile of a row, and then each pass merges the sorted runs in pairs.

A pass makes its result a tile at a time. A search along the merge path (Green, McColl and Bader, 2012) finds
the stretch of each run that belongs to a tile. One stretch and the reverse of the other make a bitonic row.
"""

from functools import reduce

from stepwell.dialects.core.index import highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.sorting.ops import Sort
from stepwell.dialects.graph.sorting.rows import in_chunks, iota, joined, picked
from stepwell.dialects.scalar.networks import network_length
from stepwell.dialects.tile.layout import WARP

MERGED_TILE = 2048
"""Longer tiles need a deeper network, and shorter ones more searches."""


def merge_sorted(b: GraphBuilder, x: Value, longest_tile: int) -> Value:
    """The rows in order, followed by padding. A row that is longer than a tile has a fixed length."""
    tile = min(network_length(highest(x.shape[-1])), longest_tile)
    x, run = joined(b, b.emit(Sort(in_chunks(b, x, tile)))), tile
    # Passes go through the tiles backwards and forwards in turn, to start with what is still in the cache.
    backwards = True
    while run < highest(x.shape[-1]):
        halves = _in_order(b, _bitonic_tiles(b, x, run, min(tile, MERGED_TILE)), backwards)
        x = joined(b, _in_order(b, b.emit(Sort(halves, bitonic=True)), backwards))
        run, backwards = 2 * run, not backwards
    return x


def _in_order(b: GraphBuilder, tiles: Value, backwards: bool) -> Value:
    return reduce(b.flip, range(tiles.rank - 1), tiles) if backwards else tiles


def _bitonic_tiles(b: GraphBuilder, x: Value, run: int, tile: int) -> Value:
    """The elements of each tile of the merged runs."""
    last, count = x.rank - 1, x.shape[-1] // tile
    taken = b.unsqueeze(_taken_from_left(b, x, run, tile), last + 1)
    before, after = b.slice(taken, last, 0, count), b.slice(taken, last, 1, count)
    start, step = b.unsqueeze(b.apply("mul", iota(b, count, x), tile), 1), iota(b, tile, x)
    # The earlier pairs hold this many elements in their left runs, and as many in their right ones.
    earlier = b.apply("shr", _pair_start(b, start, run), 1)
    left_first = b.apply("add", earlier, before)
    right_last = b.apply("sub", b.apply("add", earlier, b.apply("add", start, run + tile - 1)), before)
    is_left = b.apply("lt", step, b.apply("sub", after, before))
    source = b.apply("select", is_left, b.apply("add", left_first, step), b.apply("sub", right_last, step))
    return picked(b, x, source)


def _pair_start(b: GraphBuilder, position: Value, run: int) -> Value:
    return b.apply("and", position, -2 * run)


def _taken_from_left(b: GraphBuilder, x: Value, run: int, tile: int) -> Value:
    """For each boundary of a merged tile, how many of the row's elements ahead of it come from left runs.

    Each step of the search waits for memory, so it probes a warp's worth of places at once.
    """
    *rows, length = x.shape
    assert isinstance(length, int)
    boundary = b.unsqueeze(b.apply("mul", iota(b, length // tile + 1, x), tile), 1)
    pair = _pair_start(b, boundary, run)
    # The left run's element at `i` is ahead of the boundary unless the one at `mirror - i` is less.
    mirror = b.apply("add", b.apply("add", pair, boundary), run - 1)
    end = b.apply("min", boundary, b.apply("add", pair, run))
    # What the right run is too short to supply comes from the left.
    pair_last = b.apply("min", b.apply("add", pair, 2 * run - 1), length - 1)
    first = b.apply("max", pair, b.apply("sub", mirror, pair_last))
    found = b.broadcast(b.apply("min", first, end), (*rows, *pair.shape))
    stride = 1
    while stride * WARP <= run:
        stride *= WARP
    while stride:
        probe = b.apply("add", found, b.apply("add", b.apply("mul", iota(b, WARP, x), stride), stride - 1))
        left, right = (picked(b, x, _within(b, at, length)) for at in (probe, b.apply("sub", mirror, probe)))
        is_ahead = b.apply("and", b.apply("lt", probe, end), b.apply("le", left, right))
        steps = b.cast(b.sum(b.cast(is_ahead, DType.I32), [x.rank]), DType.I64)
        found, stride = b.apply("add", found, b.apply("mul", steps, stride)), stride // WARP
    return b.select(b.apply("sub", found, b.apply("shr", pair, 1)), x.rank, 0)


def _within(b: GraphBuilder, position: Value, length: int) -> Value:
    return b.apply("max", b.apply("min", position, length - 1), 0)
