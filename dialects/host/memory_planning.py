"""Cutting a host program into segments, and planning the memory of each."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from stepwell.dialects.core.index import Index, maximum, round_up
from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.control import Control
from stepwell.dialects.host.ops import Alloc, Arena, Launch, Program

ALIGNMENT = 256


def on_host(launch: Launch) -> bool:
    return any(buffer.tensor.on_host for buffer in launch.buffers)


def segments(program: Program | Control) -> Iterator[list[Launch]]:
    """The runs of launches on one device that need nothing from Python but buffers."""
    launches: list[Launch] = []
    for op in program.body:
        continues = isinstance(op, Launch) and launches and on_host(op) == on_host(launches[0])
        if launches and not continues and not isinstance(op, Alloc):
            yield launches
            launches = []
        if isinstance(op, Launch):
            launches.append(op)
        elif isinstance(op, Control):
            yield from segments(op)


Lifetimes = dict[Alloc, range]
"""For each buffer, the launches from its first to its last, by their positions in the segment."""
Placement = tuple[dict[Alloc, Index], Index]
"""The offset of each buffer, and the size of the arena."""


def _bytes(alloc: Alloc) -> Index:
    return round_up(maximum(alloc.type.span, 0) * alloc.type.dtype.bytes, ALIGNMENT)


def plan_memory(program: Program) -> None:
    """Put the buffers that live only inside one segment into its arena, reusing the room of dead ones."""
    for launches in list(segments(program)):
        if lifetimes := _local_lifetimes(launches):
            is_fixed = all(isinstance(_bytes(alloc), int) for alloc in lifetimes)
            offsets, size = (_packed if is_fixed else _in_slots)(lifetimes, program)
            type = Tensor(DType.U8, (size,), (1,), on_host(launches[0]))
            block = launches[0].parent
            assert block is not None
            arena = block.insert(Arena(type), launches[0]).result
            for alloc in lifetimes:
                block.insert(alloc, launches[0]).update(arena=arena, offset=offsets[alloc])


def _local_lifetimes(launches: list[Launch]) -> Lifetimes:
    position: dict[Op, int] = {launch: n for n, launch in enumerate(launches)}
    lifetimes: Lifetimes = {}
    for buffer in dict.fromkeys(buffer for launch in launches for buffer in launch.buffers):
        alloc = buffer.defined_by(Alloc)
        is_own = alloc and not alloc.arena and alloc.parent is launches[0].parent
        if alloc and is_own and all(user in position for user in buffer.users):
            uses = [position[user] for user in buffer.users]
            lifetimes[alloc] = range(min(uses), max(uses) + 1)
    return lifetimes


def _packed(lifetimes: Lifetimes, program: Program) -> Placement:
    """From the largest buffer down, each takes the lowest gap that is free all through its lifetime."""
    sizes = {alloc: program.hint(_bytes(alloc)) for alloc in lifetimes}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets: dict[Alloc, Index] = {}
    for alloc in sorted(lifetimes, key=lambda alloc: -sizes[alloc]):
        offset = 0
        for start, end in sorted({stretch for now in lifetimes[alloc] for stretch in taken[now]}):
            if offset + sizes[alloc] > start:
                offset = max(offset, end)
        offsets[alloc] = offset
        for now in lifetimes[alloc]:
            taken[now].append((offset, offset + sizes[alloc]))
    return offsets, max(end for stretches in taken.values() for _, end in stretches)


def _in_slots(lifetimes: Lifetimes, program: Program) -> Placement:
    """Gaps between symbolic sizes may close, so buffers take turns in slots that fit the largest of them."""
    slots: list[list[Alloc]] = []
    expected: list[int] = []
    for alloc, lifetime in lifetimes.items():
        wanted = program.hint(_bytes(alloc))
        free = [n for n, slot in enumerate(slots) if lifetimes[slot[-1]].stop <= lifetime.start]
        if free:
            best = min(free, key=lambda n: (expected[n] < wanted, abs(expected[n] - wanted)))
            slots[best].append(alloc)
            expected[best] = max(expected[best], wanted)
        else:
            slots.append([alloc])
            expected.append(wanted)
    offsets: dict[Alloc, Index] = {}
    size: Index = 0
    for slot in slots:
        offsets |= dict.fromkeys(slot, size)
        size += reduce(maximum, dict.fromkeys(map(_bytes, slot)))
    return offsets, size
