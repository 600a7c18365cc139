"""What a memory-bound kernel does, and what one of its blocks does under a schedule."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stepwell.dialects.core.index import Symbol, is_multiple, round_up, stride_along, substitute, symbols_of
from stepwell.dialects.core.ir import Op, Value, Yield
from stepwell.dialects.core.types import DType
from stepwell.dialects.gpu.latency import NARROWEST_PREFETCH
from stepwell.dialects.gpu.layouts import LONGEST_RUN, SECTOR_THREADS
from stepwell.dialects.gpu.transposition import SHORTEST_SIDE
from stepwell.dialects.loop.analysis import reusing_contractions, sharing_a_loop, stages_behind, symbols_used
from stepwell.dialects.loop.costs import Bounds
from stepwell.dialects.loop.ops import Access, Load, Read, Stage, Store
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.ops import Apply, Bind, Cast, Constant
from stepwell.dialects.targets.gpu import CACHE_LINE_BYTES, Gpu
from stepwell.dialects.tile.layout import WARP
from stepwell.lowering.schedules.gpu.streaming_cost import Counts, bounds
from stepwell.lowering.schedules.shape import KernelShape

SECTOR_BYTES, VECTOR_BYTES, L1_BYTES = 32, 16, 64 << 10
MOST_PIECES = 8
ATOMIC = 4
"""In plain accesses."""
INSTRUCTIONS = {"div": 10, "sqrt": 10, "rem": 20, "exp": 12, "philox": 50, "pow": 60, "lgamma": 60}
INSTRUCTIONS |= dict.fromkeys(("rsqrt", "exp2", "exp2_flush", "recip_flush"), 4)
INSTRUCTIONS |= dict.fromkeys(("erf", "erfc", "tanh", "log", "log1p", "expm1", "sin", "cos"), 20)
WIDE_ARITHMETIC, WIDE_CAST = 2, 8
"""How many times as long an instruction takes in float64."""

Axes = frozenset[Symbol]


@dataclass(frozen=True)
class _Touch:
    """A load or a store. Two that are equal are one."""

    buffer: Value
    offset: object
    is_store: bool
    axes: Axes
    strides: tuple[tuple[Symbol, float], ...]
    """In bytes, the shortest first. One that depends on data is infinite."""
    run: int
    """How many elements along its contiguous axis are aligned, and inside the same bounds."""
    share: float
    """Of its points, those at which it touches memory."""
    weight: int


@dataclass
class _Loop:
    """The stages that share a loop, and the ops that it runs for them."""

    stages: tuple[Stage, ...]
    needs: list[Stage]
    """The reductions whose results they read."""
    touches: dict[_Touch, None] = field(default_factory=dict)
    arithmetic: Counter[tuple[Axes, bool]] = field(default_factory=Counter)
    """Instructions for each element, by their axes and by whether an earlier loop has them too."""


class Work:
    """What a kernel does, whatever its schedule."""

    def __init__(self, shape: KernelShape) -> None:
        self.shape = shape
        self._axes: dict[Op, Axes] = {}
        """Along which each op varies."""
        self._touches: dict[Op, _Touch] = {}
        self._same: dict[Op, Op] = {}
        """The first op that computes the same, which is the one that LLVM keeps."""
        firsts: dict[object, Op] = {}
        for stage in shape.stages:
            self._analyse(stage)
            for op in stage.body:
                operands = tuple(self._same.get(x.op, x) if x.op else x for x in op.operands)
                key = op if isinstance(op, Yield) else (type(op), op.attributes, operands)
                self._same[op] = firsts.setdefault(key, op)
        sinks = [stage for stage in shape.stages if stage.effects]
        groups = [tuple(sharing_a_loop(s, shape.combining)) for s in shape.combining]
        groups += [tuple(s for s in sinks if set(s.parallel) == set(sink.parallel)) for sink in sinks]
        seen = set[Op]()
        self.loops = [self._loop(group, seen) for group in dict.fromkeys(groups)]
        self.awaited = {
            s for loop in self.loops for s in loop.needs if set(s.reduce) <= set(loop.stages[0].declared)
        }
        """The reductions after which a stage passes over their axes again."""
        self.bytes = {t.buffer: round_up(self._bytes(t.buffer), SECTOR_BYTES) for t in self._touches.values()}
        self.is_large = max(self.bytes.values(), default=0) > L1_BYTES
        most = max((shape.volume(stage.declared) for stage in shape.combining), default=0)
        largest = [stage for stage in shape.combining if shape.volume(stage.declared) == most]
        self.reads_weights = 0 < len(reusing_contractions(largest)) == len(largest)
        """Whether it is a product of a matrix and a vector, or several."""
        self.runs = Counter[Symbol]()
        """For each contiguous axis, the most neighbours that one access takes."""
        for touch in self._touches.values():
            for axis, stride in touch.strides[:1]:
                self.runs[axis] = max(self.runs[axis], touch.run if stride == touch.buffer.dtype.bytes else 0)

    def counts(self, schedule: Schedule) -> Counts:
        return _Block(self, schedule).counts

    def bounds(self, schedule: Schedule, gpu: Gpu) -> Bounds:
        return bounds(self.counts(schedule), gpu)

    def _bytes(self, buffer: Value) -> int:
        return self.shape.hint(buffer.tensor.numel) * buffer.dtype.bytes

    def _analyse(self, stage: Stage) -> None:
        own, binds, from_data = frozenset(stage.declared), dict[Symbol, Bind](), set[Op]()
        for op in stage.body:
            used = symbols_used(op)
            sources = [
                *(x.op for x in op.operands if x.op in self._axes),
                *map(binds.get, used & binds.keys()),
            ]
            inherited = (self._axes[source] for source in sources if source)
            self._axes[op] = own if isinstance(op, Yield) else (own & used).union(*inherited)
            if isinstance(op, Load | Read) or from_data.intersection(sources):
                from_data.add(op)
            if isinstance(op, Bind):
                binds[op.symbol] = op
            elif isinstance(op, Access):
                strides = {axis: self._stride(op, axis) for axis in stage.declared if axis in used}
                # A position that is computed, as in resampling, moves in small steps.
                for bind in (binds[symbol] for symbol in sorted(used & binds.keys(), key=str)):
                    step = math.inf if bind in from_data else self._stride(op, bind.symbol)
                    strides |= {axis: step for axis in stage.declared if axis in self._axes[bind]}
                self._touches[op] = self._touch(op, strides)

    def _stride(self, access: Access, axis: Symbol) -> float:
        """The first step, or one element where several points share each."""
        origin = {symbol: 0 for symbol in symbols_of(access.offset) if symbol.limit is not None}
        step = substitute(access.offset, origin | {axis: 1}) - substitute(access.offset, origin)
        return max(abs(self.shape.hint(step)), 1) * access.buffer.dtype.bytes

    def _touch(self, op: Access, strides: dict[Symbol, float]) -> _Touch:
        shape, element = self.shape, op.buffer.dtype.bytes
        ordered = tuple(sorted(strides.items(), key=lambda pair: pair[1]))
        run = 1
        if ordered and ordered[0][1] == element:
            axis, run = ordered[0][0], min(VECTOR_BYTES // element, LONGEST_RUN)
            start = substitute(op.offset, {axis: axis.size - 1 if stride_along(op.offset, axis) == -1 else 0})
            while not (is_multiple(start, run) and is_multiple(axis.size, run)):
                run //= 2
        # A part of a concatenation, or what lies inside a padding, is read at only some of the points.
        points, elements = shape.volume(self._axes[op]), shape.hint(op.buffer.tensor.numel)
        share = elements / points if op.mask and elements < points < MOST_PIECES * elements else 1
        weight = ATOMIC if isinstance(op, Store) and op.combiner else 1
        return _Touch(
            op.buffer, op.offset, isinstance(op, Store), self._axes[op], ordered, run, share, weight
        )

    def _loop(self, group: tuple[Stage, ...], seen: set[Op]) -> _Loop:
        behind = stages_behind(op for stage in group for op in stage.body)
        loop = _Loop(group, [stage for stage in behind if stage.reduce and stage not in group])
        for op in dict.fromkeys(self._same[each] for each in _ops_in(group)):
            if op in self._touches:
                loop.touches[self._touches[op]] = None
            else:
                loop.arithmetic[self._axes[op], op in seen] += _instructions(op)
            seen.add(op)
        return loop


def _instructions(op: Op) -> int:
    if isinstance(op, Constant | Read):
        return 0
    if isinstance(op, Yield):
        stage = next(op.ancestors())
        return int(isinstance(stage, Stage) and bool(stage.combiner))
    is_wide = any(x.dtype is DType.F64 for x in (*op.operands, *op.results))
    if isinstance(op, Apply):
        return INSTRUCTIONS.get(op.function, 1) * (WIDE_ARITHMETIC if is_wide else 1)
    return WIDE_CAST if is_wide and isinstance(op, Cast) else 1


def _ops_in(group: Iterable[Stage]) -> list[Op]:
    """A stage that combines has a loop of its own. Any other is computed wherever it is read."""
    stages, seen = list(group), set[Stage]()
    for stage in stages:
        sources = [read.stage for read in stage.body.find(Read) if not read.stage.combiner]
        stages += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    return [op for stage in stages for op in stage.body]


def _pieces(touch: _Touch, tiles: dict[Symbol, int], size: int) -> float:
    """How many aligned pieces of memory of this size a tile touches, on average."""
    span, count, alignment = touch.buffer.dtype.bytes, 1, size
    for axis, stride in touch.strides:
        if stride <= max(span, SECTOR_BYTES):
            span += (tiles[axis] - 1) * int(stride)
        else:
            count *= tiles[axis]
            alignment = math.gcd(alignment, int(stride)) if stride < math.inf else alignment
    return touch.share * count * (span + size - math.gcd(span, alignment)) / size


class _Block:
    """Counts what the tiler and `assign-layouts` would make of a schedule, without building it."""

    def __init__(self, work: Work, schedule: Schedule) -> None:
        shape, self.work, self.schedule = work.shape, work, schedule
        self.padded = {axis: schedule.extent(axis.name) for axis in shape.axes}
        self.tiles = {axis: min(tile, shape.size[axis]) for axis, tile in self.padded.items()}
        grid = {axis for axis in shape.axes if axis.name in schedule.grid}
        self.looped = {a for a in shape.axes if a not in grid and self.tiles[a] < shape.size[a]}
        self.counts = counts = Counts(shape.tile_count(grid, self.tiles), schedule.warps, schedule.occupancy)
        self.runs, self.threads, self.lanes = dict[Symbol, int](), dict[Symbol, int](), dict[Symbol, int]()
        self._lay_out()
        self.moved = defaultdict[tuple[Value, bool], float](float)
        """Bytes, by buffer and by whether they are stored."""
        self.done = set[tuple[_Touch, object]]()
        self.loaded = defaultdict[object, float](float)
        """For each pass over the data, the words that a thread loads in one step."""
        for loop in work.loops:
            self._count_loop(loop)
        counts.loaded_words = max(self.loaded.values(), default=0)
        for (buffer, is_store), moved in self.moved.items():
            unique = min(counts.blocks * moved, work.bytes[buffer])
            counts.memory += unique
            counts.stored += unique * is_store
        counts.reads_weights = work.reads_weights
        counts.widest = max(self._share(frozenset(stage.declared)) for stage in shape.stages)

    def _lay_out(self) -> None:
        shape, total = self.work.shape, WARP * self.schedule.warps
        busy = shape.contiguous
        order = sorted((a for a in shape.axes if self.padded[a] > 1), key=lambda a: (-busy[a], a.name))
        sides = [] if self.work.reads_weights else [a for a in order if self.padded[a] >= SHORTEST_SIDE]
        self.grain = order[0] if order and order[0] in sides else None
        self.turned = {axis for axis in sides[1:] if self.grain}
        """What is contiguous along these passes through shared memory."""
        share, free = max(shape.tile_volume(self.padded) // total, 1), total
        for n, axis in enumerate(order):
            width, waiting = self.padded[axis], order[n + 1 :]
            run = 1 if axis in self.turned else math.gcd(self.work.runs[axis] or 1, width, max(share, 1))
            most, share = width // run, share // run
            if any(4 * busy[other] >= busy[axis] > 0 for other in waiting if other not in self.turned):
                held = (math.gcd(self.work.runs[a] or 1, max(share, 1)) for a in waiting)
                usable = math.prod(self.padded[a] for a in waiting) // math.prod(held) or 1
                most = math.gcd(most, max(SECTOR_THREADS, free // (usable & -usable)))
            self.runs[axis], self.threads[axis] = run, math.gcd(most, free)
            self.lanes[axis] = min(self.threads[axis], max(WARP * free // total, 1))
            free //= self.threads[axis]

    def _share(self, axes: Iterable[Symbol]) -> int:
        """The elements of a tile that one thread has."""
        return math.prod(self.padded[axis] // self.threads.get(axis, 1) for axis in axes)

    def _count_loop(self, loop: _Loop) -> None:
        """Stages share a pass over the data, unless one needs the result of another's loop."""
        looped = frozenset(self.looped.intersection(loop.stages[0].declared))
        counts, steps = self.counts, self.work.shape.tile_count(looped, self.tiles)
        this = looped, frozenset(stage for stage in loop.needs if looped.intersection(stage.reduce))
        is_new = this not in self.loaded
        for (axes, is_repeated), instructions in loop.arithmetic.items():
            is_inside = bool(axes & looped)
            if not is_repeated or (is_inside and is_new):
                counts.arithmetic += instructions * self._share(axes) * (steps if is_inside else 1)
        loaded, is_wide = 0.0, False
        is_read_again = loop.stages[0] in self.work.awaited and not looped.intersection(loop.stages[0].reduce)
        for touch in loop.touches:
            is_inside = bool(touch.axes & looped)
            if (key := (touch, is_inside and this)) in self.done:
                continue
            self.done.add(key)
            run = math.gcd(touch.run, self.runs.get(touch.strides[0][0], 1)) if touch.strides else 1
            run = touch.run if self._is_turned(touch) else run
            self._count_touch(touch, steps if is_inside else 1, run)
            if not touch.is_store:
                words = self._share(touch.axes) * max(touch.buffer.dtype.bytes, 4 / run) / 4
                is_stream = self.work.bytes[touch.buffer] > L1_BYTES or not self.work.is_large
                loaded += words * is_stream
                counts.kept += self._share(touch.axes) * is_stream * is_read_again
                counts.small_words += words * (not is_stream)
                is_wide |= is_inside and run * touch.buffer.dtype.bytes >= NARROWEST_PREFETCH
        if loaded and not self.loaded[this]:
            counts.waits += steps
            counts.prefetched += (steps - 1) * (is_wide and self.schedule.prefetch > 0)
        self.loaded[this] += loaded
        counts.steps = max(counts.steps, steps)
        for stage in loop.stages:
            if stage.combiner:
                self._count_reduction(stage, looped, steps)

    def _is_turned(self, touch: _Touch) -> bool:
        return self.grain in touch.axes and any(axis in self.turned for axis, _ in touch.strides[:1])

    def _count_touch(self, touch: _Touch, times: int, run: int) -> None:
        counts, sectors = self.counts, times * _pieces(touch, self.tiles, SECTOR_BYTES)
        counts.accesses += times * touch.weight * self._share(touch.axes) / run
        self.moved[touch.buffer, touch.is_store] += sectors * SECTOR_BYTES
        if touch.is_store:
            counts.stored_sectors += touch.weight * sectors
        elif self.work.bytes[touch.buffer] > L1_BYTES:
            counts.loaded_sectors += sectors
        else:
            return
        counts.lines += times * _pieces(touch, self.tiles, CACHE_LINE_BYTES)
        # What a warp asks for at once may be scattered, even if the whole tile is not.
        at_once = {a: self.lanes.get(a, 1) for a in self.tiles}
        if self._is_turned(touch):
            axis = touch.strides[0][0]
            along = min(self.tiles[axis], WARP * run)
            at_once = {a: WARP * run // along if a is self.grain else 1 for a in self.tiles} | {axis: along}
            counts.exchanges += 2 * times * self._share(touch.axes)
        elif touch.strides:
            axis = touch.strides[0][0]
            at_once[axis] = run if at_once[axis] == 1 else at_once[axis] * self.runs[axis]
        requests = times * self._share(touch.axes) / run * self.schedule.warps
        counts.requests += requests * min(_pieces(touch, at_once, CACHE_LINE_BYTES), WARP)

    def _count_reduction(self, stage: Stage, looped: Axes, steps: int) -> None:
        counts, over = self.counts, [stage.scan] if stage.scan else stage.reduce
        words = self._share(stage.parallel) * max(stage.result.dtype.bytes // 4, 1)
        lanes = math.prod(self.lanes.get(axis, 1) for axis in over)
        warps = math.prod(self.threads.get(axis, 1) for axis in over) // lanes
        is_online = any(other.maximum is stage.result for other in self.work.shape.combining)
        times = (
            steps if is_online or stage.scan else self.work.shape.tile_count(looped - set(over), self.tiles)
        )
        counts.accumulators += words * bool(looped.intersection(over))
        counts.exchanges += (
            times * words * (math.log2(lanes) + (warps > 1) * (1 + (warps if words == 1 or times > 1 else 1)))
        )
        counts.serial_exchanges += times * (math.log2(lanes) + (warps > 1) * words * warps / LONGEST_RUN)
        counts.gathered = max(counts.gathered, words * warps * (warps > 1))
        counts.barriers += times * (warps > 1)
        counts.shared += 4 * words * WARP / lanes * self.schedule.warps * (warps > 1)
