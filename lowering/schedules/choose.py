"""The pass that gives each kernel a schedule, and the check of one that a user wrote."""

from collections.abc import Iterator

from stepwell.dialects.core.module import Module
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.dialects.targets.gpu import GPUS, Gpu
from stepwell.lowering.schedules.cpu.scheduler import cpu_candidates
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates
from stepwell.lowering.schedules.shape import KernelShape, names


def schedule_kernels(module: Module, gpu: Gpu | None) -> None:
    """For the GPU, or without one for the CPU. A kernel that has a schedule keeps it."""
    for kernel in module:
        if isinstance(kernel, Kernel):
            if kernel.schedule:
                _check(kernel, kernel.schedule, KernelShape(kernel))
            else:
                kernel.schedule = next(candidates_for(kernel, gpu))


def candidates_for(kernel: Kernel, gpu: Gpu | None) -> Iterator[Schedule]:
    if gpu is None or any(buffer.tensor.on_host for buffer in kernel.body.arguments):
        return cpu_candidates(KernelShape(kernel), host_cpu())
    return gpu_candidates(KernelShape(kernel), gpu)


def _check(kernel: Kernel, schedule: Schedule, shape: KernelShape) -> None:
    kernel.require(schedule.target in ("cpu", *GPUS), f"a schedule's target is one of cpu, {', '.join(GPUS)}")
    named = {
        *schedule.tile,
        *schedule.block,
        *schedule.deferred,
        *schedule.lanes,
        *schedule.rolled,
        *schedule.grid,
        schedule.rows,
        schedule.cluster,
    }
    unknown = sorted(filter(None, named - set(names(shape.axes))))
    kernel.require(not unknown, f"its schedule names {', '.join(unknown)}, which it has no axis for")
    kernel.require(
        set(schedule.grid) <= set(names(shape.free)), "an axis that is combined cannot be on the grid"
    )
    kernel.require(
        min(
            *schedule.tile.values(),
            *schedule.lanes.values(),
            *schedule.rolled.values(),
            schedule.stages,
            schedule.occupancy,
            *(n for n in (schedule.resident_blocks, schedule.strip) if n is not None),
        )
        > 0,
        "a schedule's numbers must be positive",
    )
    whole_tiles = all(
        block > 0 and block % schedule.extent(axis) == 0 for axis, block in schedule.block.items()
    )
    kernel.require(whole_tiles, "a block must be a whole number of tiles")
    usable = [each.name for each in host_cpu().matrix_instructions]
    kernel.require(
        schedule.instruction in (None, *usable),
        f"this CPU's matrix instructions are: {', '.join(usable) or 'none'}",
    )
    kernel.require(schedule.warps in (1, 2, 4, 8, 12, 16), "warps must be 1, 2, 4, 8, 12 or 16")
    kernel.require(schedule.warps != 12 or schedule.rows, "only a product can have 12 warps")
    kernel.require(
        schedule.registers in (None, *range(24, 257, 8)), "registers must be a multiple of 8 from 24 to 256"
    )
    kernel.require(schedule.cluster_size in (2, 4, 8), "cluster_size must be 2, 4 or 8")
    kernel.require(schedule.finishing_warps in (0, 1, 2, 4, 8), "finishing_warps must be 0, 1, 2, 4 or 8")
