"""Schedules for a CPU. A tile is what fits in vector registers, and a block is a task for one thread."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stepwell.dialects.core.index import Symbol, ceil_div, round_up, symbols_of
from stepwell.dialects.core.ir import Op, symbols_in
from stepwell.dialects.loop.analysis import axes_behind, reusing_contractions
from stepwell.dialects.loop.ops import Access, Stage, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.loop.transforms.axes import FEWEST_ROWS
from stepwell.dialects.loop.windows import as_window
from stepwell.dialects.scalar.functions import LONG_FUNCTIONS, Combiner
from stepwell.dialects.scalar.ops import Apply, Bind
from stepwell.dialects.targets.cpu import Cpu, MatrixInstruction
from stepwell.lowering.schedules.cpu.products import (
    WIDEST_WHOLE_AXIS,
    chain_instruction,
    chained_products,
    matrix_instruction,
    matrix_product,
    one_product,
)
from stepwell.lowering.schedules.cpu.thin import thin_product
from stepwell.lowering.schedules.cpu.vectors import group_axis, instructions, square_axis, vector_axes
from stepwell.lowering.schedules.cpu.windows import window_tiles
from stepwell.lowering.schedules.shape import (
    KernelShape,
    Product,
    Tiles,
    by_name,
    is_chain,
    names,
    power_of_two_at_least,
)

TASK_POINTS, TASK_INSTRUCTIONS = 1 << 15, 1 << 15
"""Either is enough work to be worth handing to another thread."""
SHORTEST_RUN, LONGEST_RUN = 16, 128
"""The steps that one accumulator of a sum takes."""
RECOMPUTED_RUN = 32
SYMBOLIC_SIDE = 32
"""A symbolic M or N counts as at most this long, since a later call may make it short."""
MOST_VECTORS = 64
"""Each vector of a tile has its own instructions, and LLVM's time grows faster than their number."""
FEWEST_ACCUMULATORS = 8
SHARING_ROWS, KEYS_AT_ONCE = 4, 8
ROWS_STREAMED, MOST_STREAMED_TILES = 8, 32
"""A matrix that a vector multiplies is read along this many rows at once, which prefetchers follow."""


class _Tiling(NamedTuple):
    vectors: list[Symbol]
    lanes: int
    tiles: Tiles
    blocks: Mapping[Symbol, int] | None = None
    """Unless they are only to be large enough for a task."""
    run: int = SHORTEST_RUN
    strips: Mapping[Symbol, int] = {}
    reusing_rows: Symbol | None = None
    """The M of a lone product."""
    looped: Sequence[Symbol] = ()
    instruction: MatrixInstruction | None = None


def cpu_candidates(shape: KernelShape, cpu: Cpu) -> Iterator[Schedule]:
    """The most promising first. Only products have more than one."""
    return (_completed(shape, tiling, cpu.cores) for tiling in _tilings(shape, cpu))


def _tilings(shape: KernelShape, cpu: Cpu) -> Iterator[_Tiling]:
    lanes, found = cpu.vector_bytes // shape.element_bytes, shape.products()
    if found and found[1][1:]:
        instruction = chain_instruction(shape, *found, cpu)
        is_chained = is_chain(found[1]) or found[1][0].n in shape.reduced
        # Products side by side are stored along N, so that is where their vectors lie.
        if chain := found if is_chained else instruction and shape.products(found[1][0].n):
            for tiles, strips in chained_products(shape, *chain, lanes, cpu, instruction):
                yield _Tiling([chain[0]], lanes, tiles, None, RECOMPUTED_RUN, strips, instruction=instruction)
            return
    is_recomputed = found and _is_recomputed(shape, found[1])
    is_lone = found and not is_recomputed and not found[1][0].contraction.stage.mask
    instruction = matrix_instruction(shape, found[1][0], cpu) if found and is_lone else None
    if not is_recomputed and (thin := thin_product(shape, lanes, cpu, instruction)):
        tiling = _Tiling([thin.k], thin.lanes, thin.tiles, thin.blocks, LONGEST_RUN)
        yield tiling._replace(reusing_rows=thin.rows, instruction=thin.instruction)
    elif found and (is_recomputed or min(shape.size[found[0]], shape.size[found[1][0].n]) >= FEWEST_ROWS):
        rows, (product, *_) = found
        for tiles, blocks in matrix_product(shape, rows, product, instruction, cpu) if instruction else ():
            yield _Tiling([product.n], lanes, tiles, blocks, reusing_rows=rows, instruction=instruction)
        for tiles, blocks in one_product(shape, rows, product, lanes, cpu):
            yield _Tiling([product.n], lanes, tiles, blocks, _run_length(shape, *found), reusing_rows=rows)
    elif (window := as_window(shape.stages, shape.hint)) and (tiled := window_tiles(shape, window, lanes)):
        yield _Tiling([window.across], lanes, tiled)
    else:
        looped = [a for a in shape.free if a not in shape.rows and not _is_combined_along(shape, a)]
        widening = _widening(shape)
        lanes *= widening
        vectors, tiles = _streaming(shape, lanes, looped, cpu.cores, widening)
        bands = _bands(shape, tiles, vectors[0], cpu.cores) if _walks_down_columns(shape, vectors) else None
        yield _Tiling(vectors, lanes, tiles, bands, looped=looped)


def _is_recomputed(shape: KernelShape, products: list[Product]) -> bool:
    """Products that share a kernel, or whose N is reduced later, are also computed by other kernels.

    Their roundings cancel in a gradient only if all those kernels sum in one order, however thin they are.
    """
    return len(products) > 1 or products[0].n in shape.reduced


def _shared_out(shape: KernelShape, tiles: Tiles) -> list[Symbol]:
    independent = (axis for axis in shape.free if axis not in shape.colliding)
    return [axis for axis in independent if axis in shape.rows or tiles.get(axis, 1) < shape.size[axis]]


def _completed(shape: KernelShape, tiling: _Tiling, cores: int) -> Schedule:
    """Adds the grid, the tasks and the partial sums."""
    tiles, vectors, rows = tiling.tiles, tiling.vectors, tiling.reusing_rows

    def reuses(axis: Symbol) -> bool:
        """A panel, or the result of a reduction."""
        return axis is rows if rows else bool(shape.reduced) and not _is_combined_along(shape, axis)

    def is_written_along(axis: Symbol) -> bool:
        """A transposition loses more by scattering its writes than its reads."""
        return not shape.combining and tiles.get(axis, 1) > 1 and shape.stored_contiguously(axis)

    grid = sorted(_shared_out(shape, tiles), key=lambda a: (reuses(a), is_written_along(a), a in vectors))
    if tiling.blocks is None:
        blocks = _tasks(shape, grid, tiling, cores)
    else:
        blocks = {a: block for a, block in tiling.blocks.items() if a in (*grid, rows, *shape.reduced)}
    # A matrix instruction keeps one sum for its panels, as the tensor cores do.
    has_panels = tiling.instruction and vectors[0] not in shape.reduced
    is_exact = not rows and not tiling.strips and not any(map(_rounds, shape.combining))
    summed = [] if has_panels or is_exact else [axis for axis in shape.reduced if axis not in blocks]
    for axis in summed:
        steps = (
            ceil_div(tiling.run * tiling.strips[axis], tiles[axis]) if axis in tiling.strips else tiling.run
        )
        if shape.tile_count([axis], tiles) > steps or not shape.is_fixed(axis):
            blocks[axis] = steps * tiles.get(axis, 1)
    for axis in tiling.looped:
        # No reduction varies along it, so a loop after the reductions does the work with far less code.
        blocks[axis], tiles[axis] = blocks.get(axis, tiles[axis]), tiling.lanes if axis in vectors else 1
    return Schedule(
        "cpu",
        names(grid),
        by_name(tiles),
        by_name(blocks) | (_sums_of_short_axes(shape, tiles, blocks, tiling.run) if summed else {}),
        names(axis for axis in vectors if axis in shape.reduced),
        by_name(dict.fromkeys(vectors, tiling.lanes)),
        rolled=by_name(tiling.strips),
        instruction=tiling.instruction.name if tiling.instruction else None,
    )


def _rounds(stage: Stage) -> bool:
    """Whether the order of its terms matters, so that partial sums make it more accurate."""
    return stage.result.dtype.is_float and stage.combiner not in (Combiner.MIN, Combiner.MAX)


def _run_length(shape: KernelShape, rows: Symbol, products: list[Product]) -> int:
    """Short partial sums err less. Adding them up costs time only in a product with a long M and N."""
    if _is_recomputed(shape, products):
        return RECOMPUTED_RUN
    if all(factor.value.dtype.is_half for factor in products[0].contraction.factors):
        return LONGEST_RUN
    sides = rows, products[0].n
    side = min(shape.size[a] if shape.is_fixed(a) else min(shape.size[a], SYMBOLIC_SIDE) for a in sides)
    return min(max(2 * side, SHORTEST_RUN), LONGEST_RUN)


def _sums_of_short_axes(shape: KernelShape, tiles: Tiles, blocks: Tiles, run: int) -> dict[str, int]:
    """Several reduce axes may be long only together. Then an outer one starts the partial sums."""
    inner = 1
    for axis in reversed(shape.combining[0].reduce if len(shape.combining) == 1 else ()):
        if axis in blocks and inner == 1:
            break
        if inner * (steps := shape.tile_count([axis], tiles)) > run:
            return {axis.name: max(run // inner, 1) * tiles.get(axis, 1)}
        inner *= steps
    return {}


def _is_combined_along(shape: KernelShape, axis: Symbol) -> bool:
    return any(axis in stage.parallel for stage in shape.combining)


def _bands(shape: KernelShape, tiles: Tiles, columns: Symbol, cores: int) -> Tiles:
    """Each task takes many tiles of columns, and each core gets the same number of tasks."""
    grid, rows = _shared_out(shape, tiles), {shape.reduced[0]: ROWS_STREAMED}
    if columns not in grid:
        return rows
    count, others = shape.tile_count([columns], tiles), shape.tile_count(set(grid) - {columns}, tiles)
    tasks = round_up(ceil_div(count, MOST_STREAMED_TILES), cores // math.gcd(others, cores))
    return rows | {columns: ceil_div(count, tasks) * tiles[columns]}


def _walks_down_columns(shape: KernelShape, vectors: list[Symbol]) -> bool:
    has_matrix = len(shape.combining) == len(reusing_contractions(shape.stages)) == len(shape.reduced) == 1
    is_large = has_matrix and shape.volume(shape.axes) >= 8 * TASK_POINTS
    return is_large and len(vectors) == 1 and vectors[0] in shape.free


def _streaming(
    shape: KernelShape, lanes: int, looped: list[Symbol], cores: int, widening: int
) -> tuple[list[Symbol], Tiles]:
    vectors = vector_axes(shape, lanes)
    tiles: Tiles = {axis: shape.size[axis] for axis in shape.sorted}
    for axis in vectors:
        # Several accumulators hide the latency of an addition. And a task that walks down all the rows
        # should use whole cache lines of each.
        unroll = 4 if axis in shape.reduced else 8 if shape.reduced or shape.colliding else _overlapped(shape)
        if axis in shape.scanned or _scatters_along(shape, axis):
            unroll = 1
        tiles[axis] = min(
            lanes * max(unroll // widening, 1), max(power_of_two_at_least(shape.size[axis]), lanes)
        )
        if along := square_axis(shape, axis):
            tiles[along] = min(shape.size[along], lanes)
            tiles[axis] = lanes if shape.reduced else tiles[axis]
        elif along := group_axis(shape, axis):
            tiles[along] = shape.size[along]
    tiles |= _more_accumulators(shape, vectors, tiles, lanes) or _sharing_rows(shape, vectors, tiles)
    for axis in shape.free:
        if axis not in shape.rows:
            tiles[axis] = round_up(min(shape.size[axis], WIDEST_WHOLE_AXIS), lanes if axis in vectors else 1)
    tiles |= _several_keys(shape, vectors, tiles, lanes)
    for axis in (axis for axis in vectors if axis in shape.rows or axis in shape.reduced):
        while axis in shape.rows and tiles[axis] > 2 * lanes and _leaves_cores_idle(shape, tiles, cores):
            tiles[axis] //= 2
        while (
            tiles[axis] > lanes and shape.tile_volume(tiles | dict.fromkeys(looped, 1)) > MOST_VECTORS * lanes
        ):
            tiles[axis] //= 2
        if axis in shape.rows and shape.reduced and shape.is_fixed(axis):
            # The last tile takes as long as the others, however far it overhangs.
            tiles[axis] = round_up(ceil_div(shape.size[axis], shape.tile_count([axis], tiles)), lanes)
    return vectors, tiles


def _several_keys(shape: KernelShape, vectors: list[Symbol], tiles: Tiles, lanes: int) -> Tiles:
    """An online softmax rescales its sums once for each tile, and the keys' exponentials overlap."""
    online = next((stage for stage in shape.combining if stage.maximum), None)
    if (
        not online
        or len(online.reduce) != 1
        or online.reduce[0] in vectors
        or not reusing_contractions(shape.stages)
    ):
        return {}
    (keys,) = online.reduce
    widest = max((tiles[axis] for axis in vectors if axis in shape.free), default=lanes)
    count = min(KEYS_AT_ONCE, MOST_VECTORS * lanes // widest)
    return {keys: count} | {axis: lanes for axis in vectors if axis in shape.reduced}


def _scatters_along(shape: KernelShape, axis: Symbol) -> bool:
    """Then lanes are stored one by one, and the addresses of several vectors would spill."""
    stores = ((stage, op) for stage in shape.stages for op in stage.body.find(Store))
    return any(axis in axes_behind(stage, op) - symbols_of(op.offset) for stage, op in stores)


def _widening(shape: KernelShape) -> int:
    """2 if 64-bit results come from narrower data. They then take two registers, and the data one."""
    accesses = (access for stage in shape.stages for access in stage.body.find(Access))
    largest = max(accesses, key=lambda access: shape.hint(access.buffer.tensor.numel), default=None)
    is_narrow = largest and largest.buffer.dtype.bytes <= 4 and not shape.sorted
    return shape.element_bytes // 4 if is_narrow else 1


def _leaves_cores_idle(shape: KernelShape, tiles: Tiles, cores: int) -> bool:
    tasks = shape.tile_count(_shared_out(shape, tiles), tiles)
    return tasks < cores and shape.volume(shape.axes) > 4 * TASK_POINTS * tasks


def _overlapped(shape: KernelShape) -> int:
    """The vectors in a map's tile. A long function is a chain of dependent steps, so several overlap."""
    functions = [op.function for stage in shape.stages for op in stage.body.find(Apply)]
    count = sum(function in LONG_FUNCTIONS for function in functions)
    return {1: 4, 2: 2, 3: 2}.get(count, 1) if shape.volume(shape.axes) >= TASK_POINTS else 1


def _sharing_rows(shape: KernelShape, vectors: list[Symbol], tiles: Tiles) -> Tiles:
    """Several rows of a map share what is costly and the same for each: checking the positions that it
    gathers from, or a norm's root for each channel."""
    ops = ((stage, op) for stage in shape.stages for op in stage.body)
    costly = [axes_behind(stage, op) for stage, op in ops if isinstance(op, Bind) or _is_root(op)]
    behind = set[Symbol]().union(*costly)
    if shape.combining or shape.colliding or not behind & set(vectors):
        return {}
    rows = [a for a in shape.free if a not in behind and a not in tiles and shape.size[a] > 2]
    return {a: ceil_div(shape.size[a], shape.tile_count([a], {a: SHARING_ROWS})) for a in rows[-1:]}


def _is_root(op: Op) -> bool:
    return isinstance(op, Apply) and op.function in ("sqrt", "rsqrt")


def _more_accumulators(shape: KernelShape, vectors: list[Symbol], tiles: Tiles, lanes: int) -> Tiles:
    """Where a row is too short to keep the adders busy, several are summed at once, and share their masks."""
    if len(shape.combining) != 1 or len(vectors) != 1 or vectors[0] not in shape.rows or not shape.reduced:
        return {}
    masked = set(symbols_in(tuple(access.mask for access in shape.combining[0].body.find(Access))))
    count = FEWEST_ACCUMULATORS * lanes // tiles[vectors[0]]
    others = [a for a in shape.rows if a not in (*vectors, *masked) and shape.size[a] >= 4 * count]
    return {others[-1]: count} if others and count > 1 else {}


def _tasks(shape: KernelShape, grid: list[Symbol], tiling: _Tiling, cores: int) -> Tiles:
    """Widen blocks, innermost axis first, until each is a task. The cores get equally many if they can."""
    tiles, blocks = tiling.tiles, Tiles()
    points = max(shape.volume(stage.declared) for stage in shape.stages)
    tasks = max(points / TASK_POINTS, instructions(shape, tiling.vectors, tiling.lanes) / TASK_INSTRUCTIONS)
    wanted = shape.tile_count(grid, tiles) / tasks
    for n, axis in reversed(list(enumerate(grid))):
        count, outer = shape.tile_count([axis], tiles), shape.tile_count(grid[:n], tiles)
        if wanted < count:
            parts = round(count / wanted)
            parts = round_up(parts, cores // math.gcd(outer, cores)) if outer * parts > cores else parts
            block = ceil_div(count, parts)
        else:
            block = count if shape.is_fixed(axis) or n else math.ceil(wanted)
        if block > 1:
            blocks[axis] = block * tiles.get(axis, 1)
        wanted /= count
        if block != count or wanted <= 1:
            break
    return blocks
