"""The tile dialect's ops on a GPU: each thread's share of loads, stores, reductions and scans."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from llvmlite import ir

from stepwell.backends.cuda import ptx
from stepwell.backends.cuda.arithmetic import CallFreeArithmetic, GpuArithmetic
from stepwell.backends.llvm.code import I8, I32, Code, Register, memory_type
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.llvm.tiles import Point, TileEmitter
from stepwell.dialects.core.index import Index, Symbol, constant_part, highest
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.masks import Mask
from stepwell.dialects.core.types import DType
from stepwell.dialects.gpu.ops import Wgmma, target_of
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.scalar.ops import Cast, Elementwise
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.accesses import descends, window_of
from stepwell.dialects.tile.layout import WARP, bits_below, run_length, thread_bits, thread_position

WORTH_A_BARRIER = 24
"""The loads from shared memory that a second barrier in a reduction must save each thread."""


class ThreadEmitter(TileEmitter):
    def __init__(self, kernel: tile.Kernel, code: Code) -> None:
        self.target = target_of(kernel)
        has_wgmma = bool(kernel.body.find(Wgmma))
        self.gpu_arithmetic = (CallFreeArithmetic if has_wgmma else GpuArithmetic)(code, self.target)
        indices = ptx.CallFreeIndices if has_wgmma else Indices
        super().__init__(kernel, code, indices(code, narrow=True), self.gpu_arithmetic)
        self.shared = ir.GlobalVariable(code.module, ir.ArrayType(I8, 0), "shared", addrspace=3)
        self.shared.linkage, self.shared.align, self.shared.type = "external", 1024, ptx.SHARED

    def enter_group(self, thread: Register, warp: Register, warps: int, barrier: int) -> None:
        """What follows is run by these warps, which meet at this hardware barrier."""
        self.thread_count, self.barrier_number = warps * WARP, barrier
        self.thread = Symbol(f"thread of group {barrier}", self.thread_count)
        self.thread_number, self.warp_number = thread, warp
        self.indices.bind(self.thread, thread)

    def own_position(self, axis: Symbol) -> Index:
        return thread_position(self.layouts[axis], self.thread)

    def barrier(self) -> None:
        ptx.instruction(self.code, f"bar.sync {self.barrier_number}, {self.thread_count};")

    def has_no_bits(self, bits: int) -> Register | None:
        """Whether these bits of the thread's number are zero."""
        if not bits:
            return None
        return self.code.icmp_unsigned("==", self.code.and_(self.thread_number, I32(bits)), I32(0))

    def is_first_holder(self, axes: Sequence[Symbol]) -> Register | None:
        """Of the threads that hold copies of an element, one stores it."""
        return self.has_no_bits(bits_below(self.thread_count) & ~thread_bits(self.layouts[a] for a in axes))

    def fail(self, fault: Fault) -> None:
        self.code.external("llvm.trap", ir.VoidType())
        self.code.unreachable()

    def op(self, op: Op) -> None:
        if isinstance(op, tile.Scan):
            runs = self.runs(op.x.axes, op.along, run_length(self.layouts[op.along]))
            scanned = ((run, self.scan(op, [self.register(op.x, point) for point in run])) for run in runs)
            self.define(op.results, self.in_order(op.x.axes, scanned))
        elif isinstance(op, tile.Prefetch):
            for first, *_ in self.runs(op.axes, op.along, op.run):
                inside = self.indices.holds(self.at(op.mask, first))
                ptx.instruction(self.code, "prefetch.global.L2 [$0];", self.address(op, first), when=inside)
        elif isinstance(op, Cast) and (along := self.paired_axis(op)):
            rounded = []
            for pair in self.runs(op.x.axes, along, 2):
                low, high = (self.register(op.x, point) for point in pair)
                rounded.append((pair, self.gpu_arithmetic.round_pair(low, high, op.dtype)))
            self.define(op.results, self.in_order(op.x.axes, rounded))
        else:
            super().op(op)

    def paired_axis(self, op: Cast) -> Symbol | None:
        """The axis along which the cast can round two neighbours at once."""
        if op.x.dtype is not DType.F32 or not self.gpu_arithmetic.rounds_pairs_to(op.dtype):
            return None
        runs = {axis: run for axis in op.x.axes if (run := run_length(self.layouts[axis])) % 2 == 0}
        return max(reversed(runs), key=runs.__getitem__, default=None)

    def runs(self, axes: Sequence[Symbol], along: Symbol | None, run: int) -> Iterator[list[Point]]:
        """The thread's registers, in the groups that move together."""
        for point in self.points(axes):
            if along is None:
                yield [point]
            elif point[along] % run == 0:
                yield [point | {along: point[along] + step} for step in range(run)]

    def moved_runs(self, op: tile.Access) -> Iterator[list[Point]]:
        """Each in the order of its addresses."""
        step = -1 if descends(op, op.along) else 1
        return (run[::step] for run in self.runs(op.axes, op.along, op.run))

    def in_order(
        self, axes: Sequence[Symbol], runs: Iterable[tuple[list[Point], Iterable[Register]]]
    ) -> list[Register]:
        """A tile's registers, from those of each run."""
        held = {tuple(point.values()): x for run, xs in runs for point, x in zip(run, xs, strict=True)}
        return [held[tuple(point.values())] for point in self.points(axes)]

    def packed(self, x: Value, run: list[Point]) -> Register:
        stored = DType.U8 if x.dtype is DType.BOOL else x.dtype
        return self.code.from_lanes(
            [self.arithmetic.cast(self.register(x, point), x.dtype, stored) for point in run]
        )

    def unpacked(self, result: Value, runs: list[tuple[list[Point], Register]]) -> list[Register]:
        stored = DType.U8 if result.dtype is DType.BOOL else result.dtype
        elements = (
            (run, [self.arithmetic.cast(x, stored, result.dtype) for x in self.code.lanes_of(packed)])
            for run, packed in runs
        )
        return self.in_order(result.axes, elements)

    def run_type(self, dtype: DType, run: int) -> Any:
        return ir.VectorType(memory_type(dtype), run) if run > 1 else memory_type(dtype)

    def address(self, op: tile.Access | tile.Prefetch, point: Point) -> Register:
        return self.indices.address(
            self.handles[op.buffer], self.at(op.offset, point), memory_type(op.buffer.dtype)
        )

    def load(self, op: tile.Load) -> Sequence[Register]:
        code, count = self.code, op.window or op.run
        size, type = count * op.buffer.dtype.bytes, self.run_type(op.buffer.dtype, count)
        zeros = ptx.to_words(code, ir.IntType(8 * size)(0), size)

        @cache  # the points of a sliding window overlap
        def load_run(offset: Index, bounds: Mask) -> Register:
            address = self.indices.address(self.handles[op.buffer], offset, memory_type(op.buffer.dtype))
            if (inside := self.indices.holds(bounds)) is None:
                return code.load(address, typ=type, align=size)
            text = f"ld.global{_width(size)} {ptx.listed(0, len(zeros))}, [${len(zeros)}];"
            return ptx.from_words(
                code, ptx.instruction(code, text, address, updates=zeros, when=inside), type, size
            )

        def loaded(run: list[Point]) -> Register:
            offset, bounds = self.at((op.offset, op.bounds), run[0])
            if not op.window:
                return load_run(offset, bounds)
            assert op.along is not None
            start, gaps = window_of(op.offset, op.along, op.run) or (0, [])
            lead = constant_part(start) % op.window
            return code.picked(load_run(offset - gaps[0] - lead, bounds), [lead + gap for gap in gaps])

        return self.unpacked(op.result, [(run, loaded(run)) for run in self.moved_runs(op)])

    def store(self, op: tile.Store) -> None:
        code, size, holder = self.code, op.run * op.buffer.dtype.bytes, self.is_first_holder(op.axes)
        for run in self.moved_runs(op):
            address, packed = self.address(op, run[0]), self.packed(op.x, run)
            active = code.all_of([holder, self.indices.holds(self.at(op.bounds, run[0]))])
            if op.combiner is Combiner.ADD and op.x.dtype.bytes >= 4:
                # LLVM's atomic would wait for the old value.
                type = f"{'f' if op.x.dtype.is_float else 'u'}{8 * op.x.dtype.bytes}"
                vector, terms = (f".v{op.run}", ptx.listed(1, op.run)) if op.run > 1 else ("", "$1")
                text = f"red.relaxed.gpu.global.add{vector}.{type} [$0], {terms};"
                ptx.instruction(code, text, address, *code.lanes_of(packed), when=active)
            elif op.combiner:
                with code.when(active):
                    self.combine_atomically(op.combiner, op.x.dtype, address, packed)
            else:
                words = ptx.to_words(code, packed, size)
                ptx.instruction(
                    code,
                    f"st.global{_width(size)} [$0], {ptx.listed(1, len(words))};",
                    address,
                    *words,
                    when=active,
                )

    def combine_atomically(self, combiner: Combiner, dtype: DType, address: Register, x: Register) -> None:
        code, bits = self.code, ir.IntType(8 * dtype.bytes)
        before, attempt, done = code.block, code.append_basic_block(), code.append_basic_block()
        first = code.load(address, typ=bits)
        code.branch(attempt)
        code.position_at_end(attempt)
        old = code.phi(bits)
        new = self.combined(
            combiner, DType.U8 if dtype is DType.BOOL else dtype, [code.bitcast(old, x.type), x]
        )
        new = code.intrinsic("umin", new, bits(1)) if dtype is DType.BOOL else code.bitcast(new, bits)
        outcome = code.cmpxchg(address, old, new, "monotonic")
        old.add_incoming(first, before)
        old.add_incoming(code.extract_value(outcome, 0), code.block)
        code.cbranch(code.extract_value(outcome, 1), done, attempt)
        code.position_at_end(done)

    def across(self, op: tile.Reduce, partial: list[Register]) -> list[Register]:
        """Every thread that held a term and needs the result ends up with the same bits."""
        used = thread_bits(self.layouts[axis] for axis in op.over)
        bits = [1 << n for n in range(used.bit_length()) if used >> n & 1]
        for bit in (bit for bit in bits if bit < WARP):
            pairs = ([x, ptx.shuffle(self.code, "bfly", x, op.x.dtype, I32(bit))] for x in partial)
            partial = [self.combined(op.combiner, op.x.dtype, pair) for pair in pairs]
        return self.across_warps(op, partial, bits) if used >= WARP else partial

    def across_warps(self, op: tile.Reduce, partial: list[Register], used: list[int]) -> list[Register]:
        """The lanes of a warp that the shuffles have made equal share a place in the exchange."""
        code, dtype, place = self.code, op.x.dtype, self.thread_number
        lanes, warps = [bit for bit in used if bit < WARP], [bit for bit in used if bit >= WARP]
        for bit in reversed(lanes):
            place = code.or_(code.and_(code.lshr(place, I32(1)), I32(-bit)), code.and_(place, I32(bit - 1)))
        places, bits = self.thread_count >> len(lanes), [bit >> len(lanes) for bit in warps]
        op.require(op.exchange is not None, "spans warps, and has no shared memory")
        stored = DType.U8 if dtype is DType.BOOL else dtype
        type, exchange = memory_type(dtype), code.element_at(self.shared, op.exchange, I8)
        if any(isinstance(owner, tile.For) and highest(owner.counter.size) > 1 for owner in op.ancestors()):
            self.barrier()  # the last iteration may still be reading
        own = code.element_at(exchange, place, type)
        with code.when(self.has_no_bits(sum(lanes))):
            for n, x in enumerate(partial):
                code.store(self.arithmetic.cast(x, dtype, stored), code.element_at(own, n * places, type))
        self.barrier()
        first = code.element_at(exchange, code.and_(place, I32(~sum(bits))), type)
        partners = sorted(map(sum, itertools.product(*((0, bit) for bit in bits))))

        def total(start: Register, n: int) -> Register:
            parts = (code.load(code.element_at(start, n * places + p, type), typ=type) for p in partners)
            return self.combined(op.combiner, dtype, [self.arithmetic.cast(x, stored, dtype) for x in parts])

        def totals() -> list[Register]:
            return [total(first, n) for n in range(len(partial))]

        sharers = math.gcd(len(partial), len(partners))
        if (sharers - 1) * len(partial) >= WORTH_A_BARRIER and partners[-1] == (len(partners) - 1) * bits[0]:
            # Each warp finishes some of the totals for all, and leaves them in the first one's place.
            number = code.udiv(code.and_(place, I32(sum(bits))), I32(bits[0]))
            share = code.element_at(first, code.mul(number, I32(places)), type)
            is_sharer = code.icmp_unsigned("<", number, I32(sharers))
            with code.when(code.all_of([is_sharer, self.has_no_bits(sum(lanes))])):
                for n in range(0, len(partial), sharers):
                    finished = self.arithmetic.cast(total(share, n), dtype, stored)
                    code.store(finished, code.element_at(share, n * places, type))
            self.barrier()
            partners = [0]
        if len(partial) > 1 and _is_only_stored(op.result):
            return code.either(self.has_no_bits(sum(warps)), totals, lambda: partial)
        return totals()

    def scan(self, op: tile.Scan, run: list[Register]) -> list[Register]:
        """The axis lies along the low lanes of a warp. Each scans its own run, and then joins the total of
        the lanes before it, whose reach doubles with each step."""
        code, dtype, lanes = self.code, op.x.dtype, tile.width(op.along) // len(run)
        op.require(thread_bits([self.layouts[op.along]]) == lanes - 1 < WARP, "needs its axis along lanes")
        position = code.and_(self.thread_number, I32(lanes - 1))

        def joined(totals: Register, distance: int, xs: list[Register]) -> list[Register]:
            earlier = ptx.shuffle(code, "idx", totals, dtype, code.sub(self.thread_number, I32(distance)))
            exists = code.icmp_unsigned(">=", position, I32(distance))
            return [code.select(exists, self.combined(op.combiner, dtype, [earlier, x]), x) for x in xs]

        *own, total = itertools.accumulate(run, lambda a, b: self.combined(op.combiner, dtype, [a, b]))
        for distance in (1 << n for n in range(lanes.bit_length() - 1)):
            (total,) = joined(total, distance, [total])
        return [*(joined(total, 1, own) if own and lanes > 1 else own), total]


def _is_only_stored(x: Value) -> bool:
    """If so, only the first of the threads that hold each element needs it."""
    seen, waiting = set[Op](), list(x.users)
    while waiting:
        if (user := waiting.pop()) in seen:
            continue
        seen.add(user)
        if isinstance(user, Elementwise) and user.result.axes == x.axes:
            waiting += user.result.users
        elif not isinstance(user, tile.Store) or user.axes != x.axes:
            return False
    return True


def _width(size: int) -> str:
    return {1: ".b8", 2: ".b16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}[size]
