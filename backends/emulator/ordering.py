"""Who is known to have finished what: vector clocks for shared memory and mbarriers.

An asynchronous access counts as under way from its start until someone has waited for its end. So one
run covers every moment at which a machine could make it, the earliest and the latest included.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.points import KernelMisbehaved


@dataclass
class Event:
    """The `number`th thing that an agent did. Agents finish their events in order."""

    agent: Hashable
    number: int
    what: str
    fence: float = 0
    """For an access by threads, the number of their next fence, or infinity until there is one.
    TMA and `wgmma` may overtake the access unless they are known to follow that fence."""


class Clock(dict[Hashable, int]):
    """How many events of each agent are known to be over."""

    def learn(self, other: "Clock") -> None:
        for agent, number in other.items():
            self[agent] = max(self.get(agent, 0), number)

    def require_after(self, earlier: Event, later: str, asynchronous: bool = False) -> None:
        if self.get(earlier.agent, 0) < earlier.number:
            raise KernelMisbehaved(f"race in shared memory: nothing makes {later} wait for {earlier.what}")
        if asynchronous and self.get(earlier.agent, 0) < earlier.fence:
            raise KernelMisbehaved(f"race in shared memory: {later} needs a gpu.fence after {earlier.what}")


@dataclass
class Matrix:
    """One slot of shared memory."""

    contents: Array | None = None
    written_by: Event | None = None
    read_by: dict[Hashable, Event] = field(default_factory=dict)

    def read(self, event: Event, known: Clock, asynchronous: bool) -> Array:
        if self.written_by is None or self.contents is None:
            raise KernelMisbehaved(f"race in shared memory: {event.what} reads what nothing has written yet")
        known.require_after(self.written_by, event.what, asynchronous)
        self.read_by[event.agent] = event
        return self.contents

    def write(self, event: Event, known: Clock, contents: Array, asynchronous: bool = False) -> None:
        for earlier in filter(None, (self.written_by, *self.read_by.values())):
            known.require_after(earlier, event.what, asynchronous)
        self.contents, self.written_by, self.read_by = contents, event, {}


@dataclass(eq=False)
class MBarrier:
    arrivals: int
    set_up_by: Event | None
    phase: int = 0
    arrived: int = 0
    bytes_due: int = 0
    gathered: Clock = field(default_factory=Clock)
    published: Clock = field(default_factory=Clock)
    """What a warp knows once it has seen the last phase end."""

    def signal(self, known: Clock, arrivals: int = 0, bytes_due: int = 0) -> None:
        self.gathered.learn(known)
        self.arrived += arrivals
        self.bytes_due += bytes_due
        if self.arrived > self.arrivals:
            raise KernelMisbehaved(
                f"race on an mbarrier: {self.arrived} arrivals in a phase that takes {self.arrivals}"
            )
        if self.arrived == self.arrivals and self.bytes_due == 0:
            self.phase, self.arrived, self.published = self.phase + 1, 0, Clock(self.gathered)
