"""The time of a memory-bound kernel on a GPU, from its bytes, its instructions and the blocks that it has.

The model is coarse. It is meant to tell a kernel that is near the memory's speed from one that starves the
machine of blocks, wastes most of each sector, or repeats its work.
"""

import math
from collections import Counter
from collections.abc import Iterable

from stepwell.dialects.core.index import Symbol, ceil_div, round_up, substitute, symbols_of
from stepwell.dialects.core.ir import Op, Value, Yield
from stepwell.dialects.loop.analysis import sharing_a_loop, symbols_used
from stepwell.dialects.loop.costs import Bounds
from stepwell.dialects.loop.ops import Access, Load, Read, Stage, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.ops import Apply, Bind, Constant
from stepwell.dialects.targets.gpu import WARPGROUP, Gpu, registers_per_thread
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.shape import KernelShape

SECTOR_BYTES, VECTOR_BYTES, L1_BYTES = 32, 16, 64 << 10
LATENCY, BLOCK_START = 800, 200
"""The cycles of a load from memory, and of starting a block."""
ALONE_BYTES, TOGETHER_BYTES = 48, 24
"""What a multiprocessor gets from the L2 cache in a cycle: by itself, and while all the others ask too."""
MOST_WARPS, MOST_BLOCKS, REGISTERS = 64, 32, 1 << 16
"""What one multiprocessor holds."""
SPARE_REGISTERS = 24
MOST_PIECES = 8
ACCESS, ATOMIC, LIBRARY_CALL = 4, 16, 20
"""In instructions."""
INSTRUCTIONS = {"div": 10, "sqrt": 10, "rem": 20, "exp": 8, "philox": 50, "pow": 60, "lgamma": 60}
INSTRUCTIONS |= dict.fromkeys(("rsqrt", "exp2", "exp2_flush", "recip_flush"), 4)
INSTRUCTIONS |= dict.fromkeys(("erf", "erfc", "tanh", "log", "log1p", "expm1", "sin", "cos"), LIBRARY_CALL)


class Work:
    """What a kernel does, whatever its schedule."""

    def __init__(self, shape: KernelShape) -> None:
        self.shape = shape
        self.axes: dict[Op, frozenset[Symbol]] = {}
        """Along which each op varies."""
        self.strides: dict[Access, dict[Symbol, float]] = {}
        """In bytes. One that depends on data is infinite."""
        for stage in shape.stages:
            self._analyse(stage)
        sinks = [stage for stage in shape.stages if stage.effects]
        groups = [tuple(sharing_a_loop(s, shape.combining)) for s in shape.combining]
        groups += [tuple(s for s in sinks if set(s.parallel) == set(sink.parallel)) for sink in sinks]
        self.loops = {group: _ops_in(group) for group in groups}
        """The stages that share a loop, and the ops that it runs for them."""

    def _analyse(self, stage: Stage) -> None:
        own, binds, from_data = frozenset(stage.declared), dict[Symbol, Bind](), set[Op]()
        for op in stage.body:
            used = symbols_used(op)
            sources = [
                *(x.op for x in op.operands if x.op in self.axes),
                *map(binds.get, used & binds.keys()),
            ]
            inherited = (self.axes[source] for source in sources if source)
            self.axes[op] = own if isinstance(op, Yield) else (own & used).union(*inherited)
            if isinstance(op, Load | Read) or from_data.intersection(sources):
                from_data.add(op)
            if isinstance(op, Bind):
                binds[op.symbol] = op
            elif isinstance(op, Access):
                self.strides[op] = {axis: self._stride(op, axis) for axis in own & used}
                # A position that is computed, as in resampling, moves in small steps.
                for bind in (binds[symbol] for symbol in sorted(used & binds.keys(), key=str)):
                    step = math.inf if bind in from_data else self._stride(op, bind.symbol)
                    self.strides[op] |= dict.fromkeys(self.axes[bind], step)

    def _stride(self, access: Access, axis: Symbol) -> float:
        """The first step, or one element where several points share each."""
        origin = {symbol: 0 for symbol in symbols_of(access.offset) if symbol.limit is not None}
        step = substitute(access.offset, origin | {axis: 1}) - substitute(access.offset, origin)
        return max(abs(self.shape.hint(step)), 1) * access.buffer.dtype.bytes

    def bytes_moved(self, access: Access, tiles: dict[Symbol, int]) -> int:
        """Those of all the sectors that a tile touches, on average."""
        span, count = float(access.buffer.dtype.bytes), 1
        for axis, stride in sorted(self.strides[access].items(), key=lambda pair: pair[1]):
            if stride <= max(span, SECTOR_BYTES):
                span += (tiles[axis] - 1) * stride
            else:
                count *= tiles[axis]
        # A part of a concatenation, or what lies inside a padding, is read at only some of the points.
        points, elements = self.shape.volume(self.axes[access]), self.shape.hint(access.buffer.tensor.numel)
        share = elements / points if access.mask and elements < points < MOST_PIECES * elements else 1
        # A run whose length is no multiple of a sector's may start anywhere in one.
        return int(share * count * (span + SECTOR_BYTES - math.gcd(int(span), SECTOR_BYTES)))

    def buffer_bytes(self, buffer: Value) -> int:
        return self.shape.hint(buffer.tensor.numel) * buffer.dtype.bytes

    def bounds(self, schedule: Schedule, gpu: Gpu) -> Bounds:
        return _Block(self, schedule).bounds(gpu)


def _ops_in(group: Iterable[Stage]) -> list[Op]:
    """A stage that combines has a loop of its own. Any other is computed wherever it is read."""
    stages, seen = list(group), set[Stage]()
    for stage in stages:
        sources = [read.stage for read in stage.body.find(Read) if not read.stage.combiner]
        stages += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    return [op for stage in stages for op in stage.body]


class _Block:
    """What one block does under a schedule."""

    def __init__(self, work: Work, schedule: Schedule) -> None:
        shape, self.work, self.warps = work.shape, work, schedule.warps
        self.tiles = {axis: min(schedule.extent(axis.name), shape.size[axis]) for axis in shape.axes}
        self.padded = {axis: schedule.extent(axis.name) for axis in shape.axes}
        grid = {axis for axis in shape.axes if axis.name in schedule.grid}
        self.count = shape.tile_count(grid, self.tiles)
        self.steps = 0
        """Those that wait for memory, one after another."""
        self.instructions, self.registers = 0.0, 0.0
        self.moved = Counter[tuple[Value, bool]]()
        """Bytes, by buffer and by whether they are stored."""
        done = set[Op]()
        for group, ops in work.loops.items():
            looped = {axis for axis in set(group[0].declared) - grid if self.tiles[axis] < shape.size[axis]}
            steps = shape.tile_count(looped, self.tiles)
            # What does not vary along a loop stays in registers.
            fresh = [op for op in ops if op not in done or work.axes[op] & looped]
            done.update(ops)
            for op in fresh:
                self._count(op, steps if work.axes[op] & looped else 1)
            loads = [op for op in fresh if isinstance(op, Load)]
            sums = [stage.body.last for stage in group if stage.combiner and looped and stage.body.last]
            held = sum(self._share(op) * op.buffer.dtype.bytes / 4 for op in loads)
            self.registers = max(self.registers, held + sum(map(self._share, sums)))
            if loads:
                self.steps += steps

    def _share(self, op: Op) -> float:
        """The elements of the op's tile that one thread has."""
        return max(math.prod(self.padded[axis] for axis in self.work.axes[op]) / (WARP * self.warps), 1)

    def _count(self, op: Op, times: int) -> None:
        if isinstance(op, Access):
            self.moved[op.buffer, isinstance(op, Store)] += times * self.work.bytes_moved(op, self.tiles)
        self.instructions += times * self._share(op) * self._instructions(op)

    def _instructions(self, op: Op) -> float:
        """For each element."""
        if isinstance(op, Access):
            element, shape = op.buffer.dtype.bytes, self.work.shape
            along = (axis for axis, stride in self.work.strides[op].items() if stride == element)
            run = max(
                (math.gcd(self.padded[a], shape.size[a], VECTOR_BYTES // element) for a in along), default=1
            )
            return (ATOMIC if isinstance(op, Store) and op.combiner else ACCESS) / run
        if isinstance(op, Apply):
            return INSTRUCTIONS.get(op.function, 1)
        return 0 if isinstance(op, Constant | Read) else 1

    def bounds(self, gpu: Gpu) -> Bounds:
        work, turns = self.work, ceil_div(self.count, gpu.multiprocessors)
        from_memory = fetched = 0.0
        for (buffer, is_store), moved in self.moved.items():
            whole = round_up(work.buffer_bytes(buffer), SECTOR_BYTES)
            from_memory += min(self.count * moved, whole)
            fetched += moved if is_store or whole > L1_BYTES else min(moved, whole / turns)
        registers = SPARE_REGISTERS + self.registers
        most = registers_per_thread(self.warps)
        # A spilled register is stored and loaded again at each step.
        instructions = self.instructions + 2 * ACCESS * self.steps * max(registers - most, 0)
        fitting = REGISTERS // (min(registers, most) * WARP * self.warps)
        resident = max(min(fitting, MOST_WARPS // self.warps, MOST_BLOCKS), 1)
        alone = BLOCK_START + self.steps * LATENCY + instructions * max(self.warps / WARPGROUP, 2)
        return Bounds(
            memory=from_memory / gpu.memory_bytes,
            cache=fetched * max(turns / ALONE_BYTES, self.count / gpu.multiprocessors / TOGETHER_BYTES),
            issue=turns * instructions * self.warps / WARPGROUP,
            latency=max(turns / resident, 1) * alone,
            busy=min(self.count / gpu.multiprocessors / turns, 1),
        )
