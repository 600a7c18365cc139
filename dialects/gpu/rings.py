"""The protocol by which warps hand each other slots of shared memory.

Each slot has a `full` and a `free` barrier. Whoever fills it waits until it is free, and whoever reads it
waits until it is full. Both go round the ring in order, and each counts its own turns.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol
from stepwell.dialects.core.ir import Block, Builder, Value
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import Kernel, width


class Turn(NamedTuple):
    slot: Index
    parity: Index
    """Of the round, and so of the phase in which the slot is filled."""


@dataclass(frozen=True)
class Ring:
    slots: int
    full: Value
    free: Value | None
    """Warps that fill a slot for themselves need none."""
    each_thread: bool
    rank: Symbol | None
    """The block's number in its cluster, if a slot is free only once every block has read its own."""

    @classmethod
    def declare(
        cls,
        kernel: Kernel,
        slots: int,
        writers: int,
        readers: int,
        *,
        has_tma: bool = False,
        each_thread: bool = False,
        rank: Symbol | None = None,
    ) -> Self:
        """`writers` and `readers` count warps. The thread that announces TMA's bytes arrives as well."""
        lanes, blocks = WARP if each_thread else 1, width(rank) if rank else 1
        full = gpu.declare(kernel, gpu.MBarriers(slots, lanes * writers + has_tma)).result
        free = gpu.declare(kernel, gpu.MBarriers(slots, lanes * readers * blocks)).result if readers else None
        return cls(slots, full, free, each_thread, rank)

    def next_turn(self, b: Builder, counter: Value, names: set[str]) -> Turn:
        turn = b.insert(gpu.Count(counter, fresh_symbol("turn", 2 * self.slots, names))).symbol
        return Turn(turn % self.slots, turn // self.slots)

    def until_free(self, turn: Turn) -> gpu.Wait:
        assert self.free is not None
        return gpu.Wait(self.free, turn.slot, 1 - turn.parity)  # Every slot starts out free.

    def publish(self, turn: Turn) -> gpu.Arrive:
        return gpu.Arrive(self.full, turn.slot, each_thread=self.each_thread)

    def until_full(self, turn: Turn) -> gpu.Wait:
        return gpu.Wait(self.full, turn.slot, turn.parity)

    def release(self, turn: Turn) -> gpu.Arrive:
        assert self.free is not None
        return gpu.Arrive(self.free, turn.slot, each_thread=self.each_thread, cluster=self.rank is not None)


def new_counter(kernel: Kernel, role: Block | None = None) -> Value:
    b = Builder(role, role.first) if role is not None else Builder(kernel.body, gpu.first_op_of_work(kernel))
    return b.emit(gpu.Counter())
