"""How a block's registers are divided among its roles.

Every thread starts with the same number. Where the schedule names the consumers' `registers`, the other
warpgroups hand over what they do not need, with `setmaxnreg`.
"""

from typing import NamedTuple

from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.targets.gpu import GPUS, WARPGROUP, Feature, registers_per_thread
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.ops import Kernel

FEWEST, GRANULE = 24, 8
"""What `setmaxnreg` allows."""
TMA_PRODUCER = 40
"""Enough for the coordinates of any output tile."""
COPYING_PRODUCER = 56
"""The fewest with which each thread of a producer can keep its own addresses."""


class Registers(NamedTuple):
    """For each thread of a role."""

    consumer: int
    epilogue: int
    producer: int
    entry: int
    """What all start with. The assembler wants each single instruction to fit in so many."""


def registers_of(schedule: Schedule, producer_warps: int) -> Registers:
    warps = schedule.warps + schedule.finishing_warps + producer_warps
    equal = registers_per_thread(warps * schedule.occupancy)
    return _handed_over(schedule, producer_warps) or Registers(equal, equal, equal, equal)


def _handed_over(schedule: Schedule, producer_warps: int) -> Registers | None:
    if not (schedule.registers and producer_warps and GPUS[schedule.target].has(Feature.SET_REGISTERS)):
        return None
    if schedule.warps % WARPGROUP or schedule.finishing_warps % WARPGROUP:
        return None
    consumers, epilogues = schedule.warps // WARPGROUP, ceil_div(schedule.finishing_warps, WARPGROUP)
    groups = consumers + epilogues + 1
    entry = entry_registers(groups * WARPGROUP, schedule)
    left = groups * entry - consumers * schedule.registers
    producer = left // (epilogues + 1) // GRANULE * GRANULE
    if producer_warps == 1:
        producer = min(producer, TMA_PRODUCER)
    epilogue = (left - producer) // max(epilogues, 1) // GRANULE * GRANULE
    return (
        Registers(schedule.registers, epilogue, producer, entry)
        if producer >= (FEWEST if producer_warps == 1 else COPYING_PRODUCER)
        else None
    )


def entry_registers(warps: int, schedule: Schedule) -> int:
    return registers_per_thread(warps * schedule.occupancy) // GRANULE * GRANULE


def hand_over_registers(kernel: Kernel) -> None:
    if not kernel.schedule.registers:
        return
    with declining(kernel, "registers"):
        roles = sorted(kernel.body.find(gpu.Role), key=lambda role: role.first_warp)
        if len(roles) != (3 if kernel.schedule.finishing_warps else 2):
            raise Declined("the kernel lacks the roles that would give them")
        consumer, *epilogues, producer = roles
        if not (counts := _handed_over(kernel.schedule, producer.warps)):
            raise Declined("it takes setmaxnreg, whole warpgroups, and enough for the other roles")
        consumer.registers, producer.registers = counts.consumer, counts.producer
        for role in epilogues:
            role.registers = counts.epilogue
