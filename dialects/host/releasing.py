"""Cutting long segments, so that memory is freed as the program goes.

A segment holds all of its buffers from its first launch to its last. Uncut, a backward graph would hold every
saved tensor, every gradient and its scratch at once.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from stepwell.dialects.core.ir import Builder, Op, Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.control import Control, captured_by
from stepwell.dialects.host.memory_planning import segments
from stepwell.dialects.host.ops import Alloc, Call, Launch, Program, Release, owner_of

LEAST_SAVING = 32 << 20
"""A GPU writes and reads this many bytes in about the time that the host takes to start a segment."""


@dataclass
class _Lifetime:
    bytes: int
    first: int
    last: int
    is_scratch: bool
    """Whether only launches use the buffer, so that it may lie in an arena."""


def _lifetimes(program: Program, steps: list[Op]) -> dict[Value, _Lifetime]:
    """Of the memory that the program allocates or may free."""
    donated = {program.body.arguments[n] for n in program.donated}
    found: dict[Value, _Lifetime] = {}
    for now, step in enumerate(steps):
        for buffer in map(
            owner_of, captured_by(step) if isinstance(step, Control) else (*step.operands, *step.results)
        ):
            if buffer in found:
                found[buffer].last = now
            elif (buffer.op or buffer in donated) and isinstance(buffer.type, Tensor):
                size = max(program.hint(buffer.tensor.span), 0) * buffer.dtype.bytes
                is_scratch = bool(buffer.defined_by(Alloc)) and all(
                    isinstance(u, Launch) for u in buffer.users
                )
                found[buffer] = _Lifetime(size, now if buffer.op else 0, now, is_scratch)
    return found


def _live_bytes(lifetimes: list[_Lifetime], first: int, last: int) -> list[int]:
    """At each of the steps from `first` to `last`, between which all these lifetimes lie."""
    changes = [0] * (last - first + 2)
    for each in lifetimes:
        changes[each.first - first] += each.bytes
        changes[each.last - first + 1] -= each.bytes
    return list(accumulate(changes))


def _held_bytes(lifetimes: list[_Lifetime], first: int, last: int) -> int:
    """If the steps from `first` to `last` are one segment."""
    local, held = [], 0
    for each in lifetimes:
        if each.is_scratch and first <= each.first and each.last <= last:
            local.append(each)
        elif each.first <= last and first <= each.last:
            held += each.bytes
    return held + max(_live_bytes(local, first, last))


def release_early(program: Program) -> None:
    """Make each segment as long as it can be, without holding much more than the busiest launch needs."""
    steps = [op for op in program.body if isinstance(op, Launch | Call | Control) or op is program.body.last]
    lifetimes = list(_lifetimes(program, steps).values())
    limit = max(_live_bytes(lifetimes, 0, len(steps) - 1)) + LEAST_SAVING
    position = {step: now for now, step in enumerate(steps)}
    for launches in [each for each in segments(program) if each[0] in position]:
        first, last = position[launches[0]], position[launches[-1]]
        while _held_bytes(lifetimes, first, last) > limit:
            first = _longest(lifetimes, first, last, limit) + 1
            Builder.ahead_of(steps[first]).insert(Release())


def _longest(lifetimes: list[_Lifetime], first: int, last: int, limit: int) -> int:
    ends = range(first, last)
    return ends[bisect_right(ends, limit, key=partial(_held_bytes, lifetimes, first)) - 1]
