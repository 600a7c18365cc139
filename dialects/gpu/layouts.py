"""Spreading tiles over threads so that memory accesses coalesce, and then widening the accesses."""

import math
from collections import Counter
from itertools import permutations

import networkx as nx

from stepwell.dialects.core.index import Symbol, stride_along
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.accesses import (
    aligned_window,
    gathered_axes,
    is_aligned_run,
    is_consecutive,
    longest_run,
)
from stepwell.dialects.tile.layout import (
    WARP,
    Digit,
    Layout,
    layout_of,
    registers,
    run_length,
    thread_bits,
    threads,
)
from stepwell.dialects.tile.ops import Access, Axis, Dot, Kernel, Load, Scan, Sort, Store, volume, width

LONGEST_RUN = 8
SMALL_TABLE = 2048
"""So few elements stay in the L1 cache, where single loads cost little."""
SECTOR_THREADS = 8
"""How many threads a contiguous axis takes before another contiguous axis of the same tile has its turn."""


def assign_layouts(kernel: Kernel) -> None:
    """Axes of one tile need different bits of the thread number, so this is a graph colouring."""
    declarations = {declaration.axis: declaration for declaration in kernel.body.find(Axis)}
    conflicts: nx.Graph[Symbol] = nx.Graph()
    conflicts.add_nodes_from(declarations)
    thread_count = dict.fromkeys(declarations, 1)
    largest = dict.fromkeys(declarations, 1)
    for op in kernel.body.walk():
        tiles = [result.type.axes for result in op.results if isinstance(result.type, Tile)]
        for axes in [(*op.result.axes, *op.over)] if isinstance(op, Dot) else tiles:
            conflicts.add_edges_from((a, b) for a in axes for b in axes if a is not b)
            for axis in axes:
                # Digits are powers of two, so of three warpgroups two hold copies.
                thread_count[axis] = WARP * math.gcd(gpu.warps_running(op), WARP)
                largest[axis] = max(largest[axis], volume(axes))
    traffic, runs = _contiguity(kernel)
    for scan in kernel.body.find(Scan):
        length = width(scan.along)
        kernel.require(length.bit_count() == 1, "a scan's tile must be a power of two")
        # It stays within one warp, whose lanes each hold a run.
        share = max(largest[scan.along] // thread_count[scan.along], 1)
        run = max(length // WARP, math.gcd(runs.get(scan.along, 1), length, share))
        declarations[scan.along].layout = layout_of(threads(length // run, 1), registers(run))

    busiest_first, taken = sorted(declarations, key=lambda axis: (-traffic[axis], axis.name)), 1
    for axis in busiest_first:
        if count := kernel.schedule.lanes.get(axis.name):
            fits = width(axis) % count == thread_count[axis] % (taken * count) == 0
            kernel.require(fits, f"{count} lanes must divide both the tile of {axis} and the block")
            spread, held = threads(count, taken), registers(width(axis) // count)
            # A merge gathers its keys, which coalesces only if neighbours lie in neighbouring threads.
            is_sorted = any(sort.along is axis for sort in kernel.body.find(Sort))
            declarations[axis].layout = layout_of(held, spread) if is_sorted else layout_of(spread, held)
            taken *= count
    for axis in busiest_first:
        if declarations[axis].layout is not None:
            continue
        assigned: list[Layout] = [
            layout for a in conflicts[axis] if (layout := declarations[a].layout) is not None
        ]
        waiting = [a for a in conflicts[axis] if declarations[a].layout is None]
        free = (thread_count[axis] - 1) & ~thread_bits(assigned)
        share = max(largest[axis] // thread_count[axis], 1) // math.prod(map(run_length, assigned))
        run = math.gcd(runs.get(axis, 1), width(axis), max(share, 1))
        most = width(axis) // run
        if any(4 * traffic[other] >= traffic[axis] > 0 for other in waiting):
            # It leaves only the threads that the others can use. The rest would all hold the same elements.
            usable = math.prod(width(a) // math.gcd(runs.get(a, 1), max(share // run, 1)) for a in waiting)
            most = math.gcd(most, max(SECTOR_THREADS, (1 << free.bit_count()) // (usable & -usable)))
        digits = _thread_digits(free, most)
        covered = run * math.prod(digit.size for digit in digits)
        declarations[axis].layout = layout_of(registers(width(axis) // covered), *digits, registers(run))


def _contiguity(kernel: Kernel) -> tuple[Counter[Symbol], dict[Symbol, int]]:
    """For each axis: the bytes that a tile moves with unit stride along it, and the longest run."""
    traffic: Counter[Symbol] = Counter()
    runs: dict[Symbol, int] = {}
    atomic_runs: dict[Symbol, int] = {}
    gathered = gathered_axes(kernel)
    for access in kernel.body.find(Access):
        for axis in access.axes:
            if is_consecutive(access, axis, 2, gathered):
                traffic[axis] += volume(access.axes) * access.buffer.dtype.bytes
                run = longest_run(access, axis, _widest_run(kernel, access, LONGEST_RUN), gathered)
                runs[axis] = max(runs.get(axis, 1), run)
                if isinstance(access, Store) and access.combiner:
                    atomic_runs[axis] = min(atomic_runs.get(axis, run), run)
    # The L1 cache joins the pieces of a sector that loads ask for, but atomics go past it.
    return traffic, runs | atomic_runs


def _widest_run(kernel: Kernel, access: Access, held: int) -> int:
    """How many of the `held` neighbours one instruction could take."""
    if not isinstance(access, Store) or not access.combiner:
        return held
    adds_floats = access.combiner is Combiner.ADD and access.x.dtype is DType.F32
    return held if adds_floats and gpu.target_of(kernel).has(Feature.VECTOR_ATOMICS) else 1


def _thread_digits(free: int, extent: int) -> list[Digit]:
    """Digits made of the lowest free bits of the thread number, as many as divide `extent`. Major first."""
    digits: list[Digit] = []
    while free and extent % 2 == 0:
        bit = free & -free
        if digits and digits[0].size * digits[0].stride == bit:
            digits[0] = threads(2 * digits[0].size, digits[0].stride)
        else:
            digits.insert(0, threads(2, bit))
        free, extent = free - bit, extent // 2
    return digits


def vectorise(kernel: Kernel) -> None:
    """Move the neighbours that a thread holds with one instruction."""
    held = {axis: run_length(layout or ()) for axis, layout in kernel.layouts.items()}
    gathered = gathered_axes(kernel)
    for op in kernel.body.walk():
        if isinstance(op, Access):
            runs = {a: longest_run(op, a, _widest_run(kernel, op, held[a]), gathered) for a in op.axes}
        elif isinstance(op, gpu.SharedAccess):
            most = {
                axis: math.gcd(held[axis], 16 // op.matrix.dtype.bytes) for axis in held.keys() & op.symbols
            }
            runs = {
                axis: run for axis, run in most.items() if run > 1 and is_aligned_run(op.column, axis, run)
            }
        else:
            continue
        for axis, run in runs.items():
            if run > op.run:
                op.along, op.run = axis, run
        is_large = isinstance(op, Load) and kernel.hint(op.buffer.tensor.numel) > SMALL_TABLE
        if isinstance(op, Load) and is_large and op.run == 1 and not op.symbols & gathered.keys():
            _load_windows(op, held)


def _load_windows(load: Load, held: dict[Symbol, int]) -> None:
    """Packed weights repeat each element, and the parts of complex numbers skip every other."""
    for axis in load.axes:
        for run in (run for run in (8, 4, 2) if held[axis] % run == 0 and run > load.run):
            if window := aligned_window(load, axis, run):
                load.along, load.run, load.window = axis, run, window


def share_windows(kernel: Kernel) -> None:
    """Where two axes step through the same addresses, guard a load by its address, so points can share it."""
    for load in kernel.body.find(Load):
        steps = [(stride, width(a)) for a in load.axes if (stride := stride_along(load.offset, a))]
        overlaps = any(
            far == n * near for (near, count), (far, _) in permutations(steps, 2) for n in range(count)
        )
        if load.edges and kernel.schedule.lanes and overlaps:
            load.edges = needed([Bound(load.offset, load.buffer.tensor.span)])
