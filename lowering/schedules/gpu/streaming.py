"""GPU schedules for memory-bound kernels: elementwise work, reductions, scans and matrix-vector products."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from stepwell.dialects.core.index import Symbol, round_up
from stepwell.dialects.core.remarks import Estimate, Unit, cheapest_first, remark
from stepwell.dialects.gpu.layouts import LONGEST_RUN
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.costs import CLEAR_GAIN, LAUNCH_CYCLES, Bounds
from stepwell.dialects.loop.ops import Load
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.targets.gpu import CACHE_LINE_BYTES, Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.gpu.streaming_cost import MOST_WARPS, REGISTERS, Counts, registers
from stepwell.lowering.schedules.gpu.streaming_cost import bounds as bounds_of
from stepwell.lowering.schedules.gpu.streaming_work import Work
from stepwell.lowering.schedules.shape import (
    KernelShape,
    Tiles,
    by_name,
    names,
    power_of_two_at_least,
)

SMALL_TILE = 1024
"""The points of a tile that gives each of 128 threads one 16-byte access of 16-bit elements."""
LOOPED_TILE = 8192
"""The most points in a tile that a block loops over."""
LARGEST_TILE = 24576
"""The most points that a block holds in registers, so as to read a whole row only once."""
SYMBOLIC_RUN = 128
"""The steps of one partial sum along an axis of symbolic size."""
MANY_STREAMS = 8
MOST_POINTS = 96
"""Of a tile, for each thread."""
NEAR_ITS_BOUND = 1.05
SAFE_REGISTERS = 128
"""A thread that is estimated to need no more will not spill."""
LINE_CYCLES = 3
"""What a multiprocessor takes for each cache line that it asks for, however little of it."""
BLOCK_BYTES, FEW_WAVES = 8192, 8
"""Blocks start about 1.2 ns apart, in which the L2 cache moves nearly so many bytes. That holds back a kernel
with more than so many smaller blocks for each multiprocessor."""
LONG_ARITHMETIC, MANY_ACCESSES = 24, 96
"""The instructions for each element, and the accesses of a thread in one step."""
MANY_WAVES = 32
"""With so many blocks for each multiprocessor, larger ones cost little at the end of the launch."""


def streaming_candidates(shape: KernelShape, gpu: Gpu) -> Iterator[Schedule]:
    """The best, and then for tuning its neighbours."""
    work = Work(shape)
    best, bounds = _best(work, gpu)
    remark("estimated", estimates={"": Estimate(bounds.cycles, Unit.CYCLES)})
    others = cheapest_first(_neighbours(shape, best), lambda s: work.bounds(s, gpu).cycles, Unit.CYCLES)
    prefetching = [replace(best, prefetch=1)] if best.deferred else []
    for schedule in chain([best], prefetching, others):
        yield replace(schedule, starts_late=_would_crowd(work, schedule, gpu))


def _would_crowd(work: Work, schedule: Schedule, gpu: Gpu) -> bool:
    """Blocks that start early all go to the first multiprocessors that have room, and then share those.

    That matters if they are few and long. A product of a vector gains more by loading its weights early.
    """
    counts = work.counts(schedule)
    is_one_wave = counts.blocks * schedule.warps < MOST_WARPS * gpu.multiprocessors
    is_long = min(counts.lines * LINE_CYCLES, counts.memory / gpu.memory_bytes / 2) > LAUNCH_CYCLES
    return is_one_wave and is_long and not work.reads_weights


def streaming_bounds(shape: KernelShape, gpu: Gpu) -> Bounds:
    return _best(Work(shape), gpu)[1]


def _best(work: Work, gpu: Gpu) -> tuple[Schedule, Bounds]:
    """Walks downhill from the usual schedule. As the model is coarse, only a clear gain counts."""
    usual = _with_lighter_threads(work, _coalesced(work, gpu), gpu)
    first = work.bounds(usual, gpu)
    if work.reads_weights:  # Their loads start early and may have spans, which the model does not know.
        return usual, first
    if (shorter := _two_at_once(work, usual, gpu)) and work.bounds(shorter, gpu).cycles < first.cycles:
        usual, first = shorter, work.bounds(shorter, gpu)
    schedule, bounds = usual, first
    is_known = _like_those_timed(work, usual)
    while _is_clear_gain(first.cycles, bounds.memory) and bounds.cycles > NEAR_ITS_BOUND * bounds.memory:
        nearby = ((each, work.counts(each)) for each in _neighbours(work.shape, schedule))
        options = ((each, bounds_of(n, gpu)) for each, n in nearby if is_known(each, n))
        best = min(options, key=lambda option: option[1].cycles, default=None)
        if best is None or NEAR_ITS_BOUND * best[1].cycles > bounds.cycles:
            break
        schedule, bounds = best
    return (schedule, bounds) if _is_clear_gain(first.cycles, bounds.cycles) else (usual, first)


def _like_those_timed(work: Work, usual: Schedule) -> Callable[[Schedule, Counts], bool]:
    """Few of the timed kernels spill, have narrow tiles or short accesses. The model cannot judge those."""
    counts, contiguous = work.counts(usual), [axis.name for axis in work.shape.streamed()]
    narrowest = 2 * WARP if contiguous[1:] else WARP  # Both sides of a transposition need whole cache lines.
    most_registers, fewest_points = max(registers(counts), SAFE_REGISTERS), min(counts.widest, LONGEST_RUN)

    def is_known(schedule: Schedule, n: Counts) -> bool:
        is_wide = all(schedule.extent(axis) >= min(usual.extent(axis), narrowest) for axis in contiguous)
        return is_wide and n.widest >= fewest_points and registers(n) <= most_registers

    return is_known


def _with_lighter_threads(work: Work, schedule: Schedule, gpu: Gpu) -> Schedule:
    """A thread that moves many elements one by one, or computes long on each, has too few registers to keep
    its loads under way. The model misses that."""
    n = work.counts(schedule)
    is_unaligned = any(work.runs[axis] <= 1 for axis in work.shape.streamed())
    is_slow = is_unaligned or n.arithmetic / n.steps > LONG_ARITHMETIC * n.widest
    gathers_much = n.accesses / n.steps >= MANY_ACCESSES and n.widest > LONGEST_RUN
    is_heavy = gathers_much or (is_slow and n.widest >= 4 * LONGEST_RUN)
    # More warps would each have to gather more partial results.
    may_grow = n.blocks > FEW_WAVES * gpu.multiprocessors and n.gathered <= WARP and not work.reads_weights
    return replace(schedule, warps=2 * schedule.warps) if is_heavy and may_grow else schedule


def _two_at_once(work: Work, schedule: Schedule, gpu: Gpu) -> Schedule | None:
    """A block that has a multiprocessor to itself leaves memory idle while it computes. This gives its loop
    shorter steps, so that the registers of two blocks fit."""
    shape, room = work.shape, REGISTERS // (2 * WARP * schedule.warps)
    looped = [axis for axis in shape.reduced if axis.name in schedule.deferred]
    counts = work.counts(schedule)
    if not looped or counts.blocks <= gpu.multiprocessors or CLEAR_GAIN * registers(counts) <= room:
        return None
    tiles, contiguous = {axis: schedule.extent(axis.name) for axis in shape.axes}, shape.streamed()[:1]
    while shape.tile_volume(tiles) >= 2 * LONGEST_RUN * WARP * schedule.warps:
        others = [axis for axis in shape.reduced if axis not in (*looped, *contiguous)]
        if not (axis := next((a for a in (*looped, *others) if tiles[a] % 2 == 0), None)):
            break
        tiles[axis] //= 2
        shorter = streaming_schedule(shape, schedule.target, tiles, schedule.warps)
        if registers(work.counts(shorter)) <= room:
            return replace(shorter, occupancy=2)
    return None


def _is_clear_gain(before: float, after: float) -> bool:
    return before > CLEAR_GAIN * after + LAUNCH_CYCLES


def _neighbours(shape: KernelShape, schedule: Schedule) -> Iterator[Schedule]:
    """Those with one side of the tile doubled or halved or both, or with twice or half the threads."""
    tiles = {axis: schedule.extent(axis.name) for axis in shape.axes}
    # A row that fits one tile is read only once.
    free = [a for a in shape.axes if a in shape.rows or (tiles[a] < shape.size[a] and a not in shape.scanned)]
    longer: list[Tiles] = [{a: 2 * tiles[a]} for a in free if tiles[a] < shape.size[a]]
    longer += [{a: power_of_two_at_least(n)} for a, n in tiles.items() if n.bit_count() > 1]
    shorter: list[Tiles] = [{a: tiles[a] // 2} for a in free if tiles[a] % 2 == 0]
    changes = [(more | less, 1.0) for more in longer for less in shorter if more.keys() != less.keys()]
    changes += [(more, threads) for more in longer for threads in (1, 2)]
    changes += [(less, threads) for less in shorter for threads in (1, 0.5)]
    largest = LARGEST_TILE * 4 // shape.element_bytes
    for change, threads in (*changes, (Tiles(), 2), (Tiles(), 0.5)):
        warps, volume = int(schedule.warps * threads), shape.tile_volume(tiles | change)
        if 1 <= warps <= 16 and WARP * warps <= volume <= min(MOST_POINTS * WARP * warps, largest):
            yield streaming_schedule(shape, schedule.target, tiles | change, warps)


def _coalesced(work: Work, gpu: Gpu) -> Schedule:
    """Aims for wide coalesced accesses, whole rows in registers, and enough blocks to fill the GPU."""
    shape, streamed = work.shape, work.shape.streamed()
    inner = sorted(
        (a for a in shape.axes if a not in shape.rows), key=lambda a: (a not in streamed, shape.size[a])
    )
    scale = shape.element_bytes // 4
    # Keep a block's part of a matrix within one tile: with programmatic dependent launch, it can then
    # be loaded while the previous kernel still runs.
    held = shape.volume(inner) if len(reusing_contractions(shape.stages)) == 1 else 1
    widest = max(min(LARGEST_TILE // scale // held, SMALL_TILE), 8)
    loaded = {load.buffer for stage in shape.stages for load in stage.body.find(Load)}
    points = max(shape.volume(stage.declared) for stage in shape.stages)
    streams = {buffer for buffer in loaded if 2 * shape.hint(buffer.tensor.numel) > points}
    line = CACHE_LINE_BYTES // min((buffer.dtype.bytes for buffer in streams), default=4)
    largest = LARGEST_TILE // scale // (max(len(streams), 1) if inner[1:] else 1)
    tiles: Tiles = {axis: _scanned_at_once(work, axis) for axis in shape.scanned}

    def widen(axis: Symbol, most: int, fewest_blocks: int) -> bool:
        """Doubles the axis's tile, unless that passes `most` points, pads much or leaves too few blocks."""
        wider = tiles | {axis: 2 * tiles.get(axis, 1)}
        padded = shape.tile_count([axis], wider) * wider[axis]
        useful = tiles.get(axis, 1) < shape.size[axis] and (
            padded <= 1.2 * shape.size[axis] or wider[axis] <= WARP
        )
        if (
            fits := useful
            and shape.tile_volume(wider) <= most
            and shape.tile_count(shape.rows, wider) >= fewest_blocks
        ):
            tiles.update(wider)
        return fits

    # Whole sectors first, as a tile that is too narrow wastes most of what it fetches.
    for axis in (a for a in streamed if a in shape.rows):
        widths = [(8, 0), (16, gpu.multiprocessors // 3), (32, gpu.multiprocessors // 2)]
        if inner and not reusing_contractions(shape.stages):
            widths.append((2 * line, 3 * gpu.multiprocessors))
        for most, fewest_blocks in widths:
            while tiles.get(axis, 1) < most and widen(axis, widest, fewest_blocks):
                pass
    for axis in (a for a in inner if a not in shape.scanned):
        whole = round_up(shape.size[axis], max(power_of_two_at_least(shape.size[axis]) // 4, 1))
        if shape.is_fixed(axis) and shape.tile_volume(tiles | {axis: whole}) <= largest:
            tiles[axis] = whole
        else:
            room = max(LOOPED_TILE // scale // shape.tile_volume(tiles | {axis: 1}), 1)
            tiles[axis] = min(1 << room.bit_length() - 1, max(power_of_two_at_least(shape.size[axis]), WARP))
    limits = [(4 * WARP, 0), (SMALL_TILE * (4 if inner else 1), 2 * gpu.multiprocessors)]
    busy = power_of_two_at_least(BLOCK_BYTES * points // max(shape.bytes, 1))
    limits.append((min(busy, LOOPED_TILE if inner else 4 * SMALL_TILE), FEW_WAVES * gpu.multiprocessors))
    if len(shape.rows) > 1 and not inner:
        # A transposition then moves whole cache lines, and a thread uses what is broadcast several times.
        limits.append((4 * SMALL_TILE // scale, MANY_WAVES * gpu.multiprocessors))
    for most, fewest_blocks in limits:
        # The contiguous axes grow in turn, so that a transposition gets a square tile.
        growing = sorted((axis for axis in streamed if axis in shape.rows), key=lambda a: tiles.get(a, 1))
        while growing:
            growing = [axis for axis in growing if widen(axis, most, fewest_blocks)]
        while any(widen(axis, most, fewest_blocks) for axis in reversed(shape.rows)):
            pass

    # Threads cannot share the odd part of a window, so counting it would only shorten their accesses.
    volume = shape.tile_volume(tiles | {a: tiles[a] & -tiles[a] for a in inner if a not in streamed})
    warps = min(
        power_of_two_at_least(volume // (8 * WARP)),
        4 if volume <= 4 * SMALL_TILE else 8,
    )
    # With many operands, one 16-byte access to each is all that leaves registers for enough warps.
    are_wide = not any(buffer.dtype.is_narrow for buffer in streams)
    if not inner and warps == 4 and len(streams) > MANY_STREAMS and are_wide:
        warps = 8
    return streaming_schedule(shape, gpu.name, tiles, warps)


def _scanned_at_once(work: Work, axis: Symbol) -> int:
    """Along memory, each lane of a warp takes one access. A transposition needs a squarer tile."""
    streamed = work.shape.streamed()
    run = 2 if streamed[1:] else max(work.runs[axis], 1)
    return min(WARP * run, max(power_of_two_at_least(work.shape.size[axis]), 2)) if axis in streamed else 1


def streaming_schedule(shape: KernelShape, target: str, tiles: Tiles, warps: int) -> Schedule:
    deferred = [axis for axis in shape.reduced if tiles[axis] < shape.size[axis] or not shape.is_fixed(axis)]
    grid = sorted(shape.rows, key=lambda axis: shape.contiguous[axis])
    runs = {axis: SYMBOLIC_RUN * tiles.get(axis, 1) for axis in _unbounded_sums(shape)}
    return Schedule(target, names(grid), by_name(tiles), by_name(runs), names(deferred), warps=warps)


def _unbounded_sums(shape: KernelShape) -> list[Symbol]:
    """The axes of symbolic size that need partial sums, as a later call may make them arbitrarily long.

    Sums of 16-bit data need none: the error of a float32 accumulator is far below their rounding.
    """
    if any(load.buffer.dtype.is_half for stage in shape.stages for load in stage.body.find(Load)):
        return []
    sums = [s for s in shape.combining if s.combiner is Combiner.ADD and s.result.dtype.is_float]
    return [a for a in shape.reduced if not shape.is_fixed(a) and any(a in stage.reduce for stage in sums)]
