"""`tile.sort` on a GPU.

Every exchange of the network happens in one thread's registers. When a step pairs positions that two threads
hold, the tile is first dealt out anew through shared memory, so that the next few steps need no other thread.
"""

import math
from collections.abc import Sequence

from stepwell.backends.cuda import ptx
from stepwell.backends.cuda.threads import ThreadEmitter
from stepwell.backends.llvm.code import I8, I64, Register, memory_type
from stepwell.dialects.core.index import Index, total
from stepwell.dialects.gpu.allocation import SORT_PADDING_PERIOD
from stepwell.dialects.scalar.networks import network_steps
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.layout import thread_bits


class Sorter:
    """Numbers the tile's elements row by row. A thread holds those at `base` plus each key of `held`."""

    def __init__(self, emitter: ThreadEmitter, op: tile.Sort) -> None:
        self.emitter, self.op, self.code = emitter, op, emitter.code
        axes = [*(axis for axis in op.x.axes if axis is not op.along), op.along]
        widths = [tile.width(axis) for axis in axes]
        self.volume = math.prod(widths)
        op.require(self.volume.bit_count() == 1, "needs a tile whose extents are powers of two")
        op.require(op.exchange is not None, "has no shared memory")
        weights = {axis: math.prod(widths[n + 1 :]) for n, axis in enumerate(axes)}
        self.own_base = total(emitter.own_position(axis) * weights[axis] for axis in axes)
        self.own_offsets = [sum(p[a] * weights[a] for a in axes) for p in emitter.points(op.x.axes)]
        self.base, self.held = (
            self.own_base,
            dict(zip(self.own_offsets, emitter.registers(op.x), strict=True)),
        )
        # A thread writes only where it last read, so no other can still be reading there, unless it holds a
        # copy or an earlier iteration.
        threads = emitter.thread_count
        has_copies = thread_bits(emitter.layouts[a] for a in axes) != threads - 1 or self.volume <= threads
        self.may_be_read = has_copies or any(isinstance(owner, tile.For) for owner in op.ancestors())

    def run(self) -> list[Register]:
        length = tile.width(self.op.along)
        for run, distance in network_steps(length, self.op.bitonic):
            if distance not in self.held:
                self.bring_into_registers(distance)
            self.step(run if run < length else 0, distance)
        self.deal(self.own_base, self.own_offsets)
        return list(self.held.values())

    def step(self, descending_bit: int, distance: int) -> None:
        # The bit is either one of the offsets' or one of the base's.
        descends = None
        if descending_bit and descending_bit not in self.held:
            descends = self.emitter.indices.is_less(0, self.base // descending_bit % 2)
        for low in [offset for offset in self.held if not offset & distance]:
            first, second = (low + distance, low) if low & descending_bit else (low, low + distance)
            self.held[first], self.held[second] = self.ordered(self.held[first], self.held[second], descends)

    def ordered(self, x: Register, y: Register, descends: Register | None) -> list[Register]:
        """In PTX, as LLVM would make a minimum and a maximum of it, which compare twice."""
        type = "s64" if x.type == I64 else "s32"
        test = f"setp.gt.xor.{type} swap, $2, $3, $4;" if descends else f"setp.gt.{type} swap, $2, $3;"
        text = f"{{ .reg .pred swap; {test} selp.{type} $0, $3, $2, swap; selp.{type} $1, $2, $3, swap; }}"
        operands = (x, y, descends) if descends else (x, y)
        return ptx.instruction(self.code, text, *operands, results=[x.type, x.type], pure=True)

    def bring_into_registers(self, distance: int) -> None:
        """Gives each thread positions that differ in this bit and the next lower ones."""
        count = max(self.volume // self.emitter.thread_count, 2)
        stride = max(2 * distance // count, 1)
        thread = self.emitter.thread % (self.volume // count)
        self.deal(thread // stride * stride * count + thread % stride, range(0, count * stride, stride))

    def deal(self, base: Index, offsets: Sequence[int]) -> None:
        if self.may_be_read:
            self.emitter.barrier()
        for offset, x in self.held.items():
            self.code.store(x, self.address(self.base, offset))
        self.emitter.barrier()
        type = memory_type(self.op.x.dtype)
        self.base = base
        self.held = {offset: self.code.load(self.address(base, offset), typ=type) for offset in offsets}

    def address(self, base: Index, offset: int) -> Register:
        """The base and the offset have no bit in common, so each can be padded by itself."""
        start = self.code.once(
            self.op, lambda: self.code.element_at(self.emitter.shared, self.op.exchange, I8)
        )
        padded = total(part + part // SORT_PADDING_PERIOD for part in (base, offset))
        return self.emitter.indices.address(start, padded, memory_type(self.op.x.dtype))
