"""Cutting a host program into segments, and planning the memory of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

from stepwell.dialects.core.index import Index, maximum, round_up, total
from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.ops import Alloc, Arena, Launch, Program

ALIGNMENT = 256


def on_host(launch: Launch) -> bool:
    return any(buffer.tensor.on_host for buffer in launch.buffers)


def segments(program: Program) -> Iterator[list[Launch]]:
    """The runs of launches on one device that need nothing from Python but buffers."""
    launches: list[Launch] = []
    for op in program.body:
        continues = isinstance(op, Launch) and launches and on_host(op) == on_host(launches[0])
        if launches and not continues and not isinstance(op, Alloc):
            yield launches
            launches = []
        if isinstance(op, Launch):
            launches.append(op)


@dataclass
class _Slot:
    """A stretch of the arena, and the buffers that take turns in it."""

    expected_bytes: int = 0
    buffers: list[Alloc] = field(default_factory=list)


def _bytes(alloc: Alloc) -> Index:
    return round_up(maximum(alloc.type.span, 0) * alloc.type.dtype.bytes, ALIGNMENT)


def plan_memory(program: Program) -> None:
    """Put the buffers that live only inside one segment into its arena, reusing the room of dead ones."""
    for launches in list(segments(program)):
        slots = _share_slots(program, launches)
        sizes = [reduce(maximum, dict.fromkeys(map(_bytes, slot.buffers))) for slot in slots]
        if slots:
            type = Tensor(DType.U8, (total(sizes),), (1,), on_host(launches[0]))
            arena = program.body.insert(Arena(type), launches[0]).result
            offset: Index = 0
            for slot, size in zip(slots, sizes, strict=True):
                for alloc in slot.buffers:
                    program.body.insert(alloc, launches[0]).update(arena=arena, offset=offset)
                offset += size


def _share_slots(program: Program, launches: list[Launch]) -> list[_Slot]:
    """Lifetimes are intervals, so one sweep colours their interference graph."""
    position: dict[Op, int] = {launch: n for n, launch in enumerate(launches)}
    slots: list[_Slot] = []
    free: list[_Slot] = []
    holding: dict[Alloc, _Slot] = {}
    for now, launch in enumerate(launches):
        allocs = [
            alloc for buffer in launch.buffers if (alloc := buffer.defined_by(Alloc)) and not alloc.arena
        ]
        local = [alloc for alloc in allocs if all(user in position for user in alloc.result.users)]
        for alloc in (alloc for alloc in local if alloc not in holding):
            wanted = program.hint(_bytes(alloc))
            if not free:
                slots.append(_Slot())
                free.append(slots[-1])
            best = min(
                free, key=lambda slot: (slot.expected_bytes < wanted, abs(slot.expected_bytes - wanted))
            )
            free = [slot for slot in free if slot is not best]
            best.expected_bytes = max(best.expected_bytes, wanted)
            best.buffers.append(alloc)
            holding[alloc] = best
        free += [
            holding[alloc] for alloc in local if max(map(position.__getitem__, alloc.result.users)) == now
        ]
    return slots
