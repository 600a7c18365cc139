"""Giving everything in shared memory its offset."""

import math

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.ir import Op
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.swizzle import slot_bytes
from stepwell.dialects.tile.layout import WARP, register_positions, thread_bits
from stepwell.dialects.tile.ops import Kernel, Reduce, Sort, volume

SORT_PADDING_PERIOD = 16
"""A sort leaves a gap after this many elements, so that its strided accesses fall into different banks."""


def _bytes_needed(op: Op, kernel: Kernel) -> int:
    match op:
        case gpu.Allocate(type, slots):
            return slots * slot_bytes(type)
        case gpu.MBarriers(count):
            return 8 * count
        case Reduce(_, x, over):
            layouts = kernel.layouts
            if (used := thread_bits(layouts[axis] or () for axis in over)) >= WARP:
                held = math.prod(len(register_positions(layouts[axis] or ())) for axis in op.result.axes)
                lanes = WARP >> (used % WARP).bit_count()
                return round_up(held * lanes * gpu.warps_running(op) * x.dtype.bytes, 8)
        case gpu.ReduceScatter():
            return op.received_bytes
        case Sort(x):
            return round_up(volume(x.axes) + volume(x.axes) // SORT_PADDING_PERIOD, 2) * x.dtype.bytes
    return 0


def _shared_limit(kernel: Kernel) -> int:
    return kernel.schedule.shared_bytes or gpu.target_of(kernel).shared_bytes


def shared_budget(kernel: Kernel) -> int:
    """The bytes that matrices may take. The driver keeps some for each block, and barriers need some."""
    exchanged = _column_sum_bytes(kernel) + sum(
        op.received_bytes for op in kernel.body.find(gpu.ReduceScatter)
    )
    return (_shared_limit(kernel) + 1024) // kernel.schedule.occupancy - 2048 - exchanged


def _column_sum_bytes(kernel: Kernel) -> int:
    """A product's rows lie in all its warps, so each warp hands over a row of each sum down the columns."""
    schedule = kernel.schedule
    rows = schedule.rows, f"{schedule.rows}_out"
    sums = (op.result for op in kernel.body.find(Reduce) if any(axis.name in rows for axis in op.over))
    row_bytes = sum(volume(x.axes) * x.dtype.bytes for x in sums)
    return row_bytes * max(schedule.warps, schedule.finishing_warps)


def shared_bytes(kernel: Kernel) -> int:
    return sum(_bytes_needed(op, kernel) for op in kernel.body.walk())


def allocate_shared(kernel: Kernel) -> None:
    """Matrices go first, since their sizes keep the alignment that they need."""
    used = 0
    kinds: tuple[type[Op], ...] = gpu.Allocate, gpu.ReduceScatter, gpu.MBarriers, Sort, Reduce
    for op in (op for kind in kinds for op in kernel.body.find(kind)):
        if size := _bytes_needed(op, kernel):
            op.update(**{"offset" if isinstance(op, gpu.Allocate | gpu.MBarriers) else "exchange": used})
            used += size
    limit = _shared_limit(kernel)
    kernel.require(
        used <= limit, f"needs {used} bytes of shared memory, and {kernel.schedule.target} has {limit}"
    )
