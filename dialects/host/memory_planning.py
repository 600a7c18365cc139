"""Cutting a host program into segments, and planning the memory of each."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from stepwell.dialects.core.index import Index, maximum, round_up
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.control import Control
from stepwell.dialects.host.ops import Alloc, Arena, Launch, Program, owner_of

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


Lifetimes = dict[Value, range]
"""For each buffer, the launches from its first to its last, by their positions in the segment."""
Placement = tuple[dict[Value, Index], Index]
"""The offset of each buffer, and the size of the arena."""


def _bytes(buffer: Value) -> Index:
    return round_up(maximum(buffer.tensor.span, 0) * buffer.dtype.bytes, ALIGNMENT)


def _placed(lifetimes: Lifetimes, program: Program) -> Placement:
    is_fixed = all(isinstance(_bytes(buffer), int) for buffer in lifetimes)
    return (_packed if is_fixed and lifetimes else _in_slots)(lifetimes, program)


def plan_workspace(program: Program) -> Placement:
    """Puts all that the program allocates and does not return into one block, for a caller with no allocator.

    A segment holds its buffers throughout, and so does a region those that are defined outside it.
    """
    ops = list(program.body.walk())
    position = {op: n for n, op in enumerate(ops)}
    spans = {op: (n, n) for op, n in position.items()}
    for launches in segments(program):
        spans |= dict.fromkeys(launches, (position[launches[0]], position[launches[-1]]))
    for control in program.body.find(Control):
        spans[control] = position[control], position[control] + len(list(control.body.walk()))
    uses: dict[Value, list[int]] = defaultdict(list)
    returned = set(map(owner_of, ops[-1].operands))
    for op in (op for op in ops if isinstance(op, Launch | Control)):
        for owner in map(owner_of, op.operands):
            if owner.op and owner not in returned:
                uses[owner] += spans[
                    next(each for each in (op, *op.ancestors()) if each.parent is owner.op.parent)
                ]
    lifetimes = {buffer: range(min(at), max(at) + 1) for buffer, at in uses.items()}
    return _placed(dict(sorted(lifetimes.items(), key=lambda item: item[1].start)), program)


def plan_memory(program: Program) -> None:
    """Put the buffers that live only inside one segment into its arena, reusing the room of dead ones."""
    for launches in list(segments(program)):
        if lifetimes := _local_lifetimes(launches):
            offsets, size = _placed(lifetimes, program)
            type = Tensor(DType.U8, (size,), (1,), on_host(launches[0]))
            block = launches[0].parent
            assert block is not None
            arena = block.insert(Arena(type), launches[0]).result
            for buffer in lifetimes:
                assert buffer.op is not None
                block.insert(buffer.op, launches[0]).update(arena=arena, offset=offsets[buffer])


def _local_lifetimes(launches: list[Launch]) -> Lifetimes:
    position: dict[Op, int] = {launch: n for n, launch in enumerate(launches)}
    lifetimes: Lifetimes = {}
    for buffer in dict.fromkeys(buffer for launch in launches for buffer in launch.buffers):
        alloc = buffer.defined_by(Alloc)
        is_own = alloc and not alloc.arena and alloc.parent is launches[0].parent
        if alloc and is_own and all(user in position for user in buffer.users):
            uses = [position[user] for user in buffer.users]
            lifetimes[buffer] = range(min(uses), max(uses) + 1)
    return lifetimes


def _packed(lifetimes: Lifetimes, program: Program) -> Placement:
    """From the largest buffer down, each takes the lowest gap that is free all through its lifetime.

    Single numbers share no room, which would save little and make independent kernels wait for each other.
    """
    sizes = {buffer: program.hint(_bytes(buffer)) for buffer in lifetimes if buffer.rank}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets: dict[Value, Index] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        offset = 0
        for start, end in sorted({stretch for now in lifetimes[buffer] for stretch in taken[now]}):
            if offset + sizes[buffer] > start:
                offset = max(offset, end)
        offsets[buffer] = offset
        for now in lifetimes[buffer]:
            taken[now].append((offset, offset + sizes[buffer]))
    size = max((end for stretches in taken.values() for _, end in stretches), default=0)
    numbers = [buffer for buffer in lifetimes if buffer not in sizes]
    offsets |= {buffer: size + n * ALIGNMENT for n, buffer in enumerate(numbers)}
    return offsets, size + len(numbers) * ALIGNMENT


def _in_slots(lifetimes: Lifetimes, program: Program) -> Placement:
    """Gaps between symbolic sizes may close, so buffers take turns in slots that fit the largest of them."""
    slots: list[list[Value]] = []
    expected: list[int] = []
    for buffer, lifetime in lifetimes.items():
        wanted = program.hint(_bytes(buffer))
        free = [n for n, slot in enumerate(slots) if lifetimes[slot[-1]].stop <= lifetime.start]
        if free:
            best = min(free, key=lambda n: (expected[n] < wanted, abs(expected[n] - wanted)))
            slots[best].append(buffer)
            expected[best] = max(expected[best], wanted)
        else:
            slots.append([buffer])
            expected.append(wanted)
    offsets: dict[Value, Index] = {}
    size: Index = 0
    for slot in slots:
        offsets |= dict.fromkeys(slot, size)
        size += reduce(maximum, dict.fromkeys(map(_bytes, slot)))
    return offsets, size
