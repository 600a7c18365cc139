"""Strip-mining: a tile that is too wide for the registers is worked through in strips, by loops.

Neighbouring ops share a loop until one needs a sum over the whole tile. Between loops, tiles wait in scratch.
"""

import math
from collections.abc import Iterator, Mapping

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, stride_along
from stepwell.dialects.core.ir import Block, Builder, Op, Value, Yield, substituted, yielded
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import new_scratch
from stepwell.dialects.scalar.ops import Bind, Constant, ScalarBuilder
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import decline
from stepwell.dialects.tile.layout import layout_of, registers
from stepwell.dialects.tile.ops import Axis, Dot, For, Kernel, Load, Reduce, Scratch, Store, width
from stepwell.dialects.tile.passes import remove_unused_axes

_NAMING_AXES = ("type", "over")
"""The fields in which a tile axis stands for itself, and not for a position."""


def strip_mine(kernel: Kernel) -> None:
    axes = {axis.name: axis for axis in kernel.layouts if axis.name not in kernel.schedule.lanes}
    for name, most in kernel.schedule.rolled.items():
        if name in kernel.schedule.lanes:
            decline(kernel, "rolled", f"{name} lies along vectors")
        elif name in axes and width(axes[name]) > most:
            _StripMiner(kernel, axes[name], math.gcd(width(axes[name]), most)).run()
            remove_unused_axes(kernel)


def _tile_type(x: Value) -> Tile:
    return Tile(x.dtype, x.axes)


def _within(op: Op) -> Iterator[Op]:
    yield op
    yield from op.region.walk() if op.region else ()


def _values_in(loop: For) -> Iterator[Value]:
    for op in loop.body.walk():
        yield from (*op.results, *(op.region.arguments if op.region else ()))


def carried_in_scratch(loop: For, spills: Mapping[int, tuple[Value, Index]]) -> For:
    """The loop without some of what it carries, which lies at those places. It is loaded at each use."""
    for n, spill in spills.items():
        Builder.ahead_of(loop).insert(Store(*spill, loop.initial[n]))
        for x in (loop.body.arguments[n], loop.results[n]):
            for user in list(x.users):
                user.replace_operand(x, Builder.ahead_of(user).emit(Load(*spill, _tile_type(x))))
    following, kept = yielded(loop.body), [n for n in range(len(loop.initial)) if n not in spills]
    body, end = Block(), loop.body.last
    assert end is not None
    end.erase()
    moved = (Store(*spill, following[n]) for n, spill in spills.items() if not is_at(following[n], *spill))
    for op in (*loop.body, *moved):
        body.insert(op)
    body.arguments = [loop.body.arguments[n] for n in kept]
    if kept:
        body.insert(Yield(tuple(following[n] for n in kept)))
    smaller = Builder.ahead_of(loop).insert(For(loop.counter, body, tuple(loop.initial[n] for n in kept)))
    for n, result in zip(kept, smaller.results, strict=True):
        loop.results[n].replace_with(result)
    loop.erase()
    return smaller


def is_at(x: Value, buffer: Value, offset: Index) -> bool:
    return isinstance(x.op, Load) and (x.op.buffer, x.op.offset) == (buffer, offset)


class _StripMiner:
    """Values and ops that have the axis are called wide."""

    def __init__(self, kernel: Kernel, axis: Symbol, strip: int) -> None:
        self.kernel, self.axis, self.strip = kernel, axis, strip
        self.loops: list[For] = []
        self.spills: dict[Value, tuple[Value, Index]] = {}
        self.written = {store.buffer for store in kernel.body.find(Store)}

    def run(self) -> None:
        self.split(self.kernel.body)
        for loop in self.loops:
            self.bind_again(loop)
            self.fetch_operands(loop)
        remove_dead_code(self.kernel.body)
        for loop in self.loops:
            if loop.body.first:
                self.narrow(loop)
            else:
                loop.erase()

    def has_axis(self, x: Value) -> bool:
        return isinstance(x.type, Tile) and self.axis in x.axes

    def is_wide(self, op: Op) -> bool:
        return any(map(self.has_axis, (*op.operands, *op.results)))

    def is_sum(self, op: Op) -> bool:
        return isinstance(op, Dot | Reduce) and self.axis in op.over

    def fits_in_a_strip(self, op: Op) -> bool:
        """Whether a loop can run once for each strip, and repeat nothing but loads."""
        if isinstance(op, For):
            return self.is_wide(op) and all(map(self.fits_in_a_strip, op.body))
        if isinstance(op, Yield):
            return all(map(self.has_axis, op.operands))
        return isinstance(op, Load) or (self.is_wide(op) and not self.is_sum(op))

    def split(self, block: Block) -> None:
        for op in block:
            if isinstance(op, For) and not self.fits_in_a_strip(op):
                self.split(self.carrying_in_scratch(op).body)
        run: list[Op] = []
        for op in block:
            sums = [earlier for earlier in run if self.is_sum(earlier)]
            needed = {x.op for inner in _within(op) for x in inner.operands}
            # A product ends its loop, as its accumulators need all the registers.
            if not self.is_wide(op) or any(total in needed or isinstance(total, Dot) for total in sums):
                self.wrap(run)
                run = []
            if self.is_wide(op):
                run.append(op)
        self.wrap(run)

    def carrying_in_scratch(self, loop: For) -> For:
        spills = {n: self.new_spill(start) for n, start in enumerate(loop.initial) if self.has_axis(start)}
        return carried_in_scratch(loop, spills) if spills else loop

    def new_spill(self, x: Value) -> tuple[Value, Index]:
        spill = new_scratch(self.kernel, _tile_type(x), [])
        assert spill is not None
        self.written.add(spill[0])
        return spill

    def wrap(self, run: list[Op]) -> None:
        """Put the ops into a loop over strips, which carries their sums."""
        if not run:
            return
        sums = [op for op in run if self.is_sum(op)]
        is_product = sums and all(isinstance(op, Load) or (isinstance(op, Dot) and op in sums) for op in run)
        count = width(self.axis) // (1 if is_product else self.strip_for(run))
        outside, inside = ScalarBuilder.after(run[-1]), ScalarBuilder(Block(op.result.type for op in sums))
        users = [list(op.result.users) for op in sums]
        for op in run:
            inside.insert(op)
        starts, following = [], []
        for op, so_far in zip(sums, inside.block.arguments, strict=True):
            if isinstance(op, Reduce):
                zero = op.combiner.identity(op.x.dtype)
                starts.append(outside.emit(Constant(zero, op.infer())))
                following.append(inside.apply(op.combiner.value, so_far, op.result))
            elif isinstance(op, Dot):
                starts.append(op.accumulator)
                following.append(op.result)
                op.update(accumulator=so_far)
        if following:
            inside.insert(Yield(tuple(following)))
        counter = fresh_symbol(f"{self.axis}_strip", count, self.kernel.names)
        self.loops.append(outside.insert(For(counter, inside.block, tuple(starts))))
        for op, its_users, result in zip(sums, users, self.loops[-1].results, strict=True):
            for user in its_users:
                user.replace_operand(op.result, result)

    def strip_for(self, run: list[Op]) -> int:
        """A result that is stored across its vectors is transposed in whole squares."""
        results = (op for op in run if isinstance(op, Store) and not op.buffer.defined_by(Scratch))
        is_plain = not any(isinstance(op, Dot | For | Reduce) for op in run)
        if is_plain and any(stride_along(op.offset, self.axis) == 1 for op in results):
            lanes = max(self.kernel.schedule.lanes.values(), default=1)
            return max(math.gcd(width(self.axis), lanes), self.strip)
        return self.strip

    def bind_again(self, loop: For) -> None:
        """A gathered position lasts only as long as the loop that bound it."""
        for bind in reversed(self.kernel.body.find(Bind)):
            is_used = any(bind.symbol in op.symbols for op in loop.body.walk())
            if is_used and self.is_wide(bind) and loop not in bind.ancestors():
                again = fresh_symbol(bind.symbol.name, bind.symbol.limit, self.kernel.names)
                for op in loop.body.walk():
                    op.update(
                        **{f: substituted(getattr(op, f), {bind.symbol: again}) for f in op.indexing_fields}
                    )
                loop.body.insert(bind.clone({}), loop.body.first).symbol = again

    def fetch_operands(self, loop: For) -> None:
        own = set(_values_in(loop))
        fetched: dict[Value, Value] = {}
        for op in loop.body:
            for user in _within(op):
                for x in [x for x in user.operands if self.has_axis(x) and x not in own]:
                    if x not in fetched:
                        fetched[x] = Builder.ahead_of(op).emit(self.source_of(x))
                    user.replace_operand(x, fetched[x])

    def source_of(self, x: Value) -> Op:
        assert x.op is not None
        is_plain_load = isinstance(x.op, Load) and not gathered_axes(self.kernel)
        if isinstance(x.op, Constant) or (is_plain_load and x.op.operands[0] not in self.written):
            return x.op.clone({})
        if x not in self.spills:
            self.spills[x] = self.new_spill(x)
            Builder.after(x.op).insert(Store(*self.spills[x], x))
        return Load(*self.spills[x], _tile_type(x))

    def narrow(self, loop: For) -> None:
        count = width(self.axis) // width(loop.counter)
        part = fresh_symbol(self.axis.name, count, self.kernel.names)
        self.kernel.body.insert(Axis(part, layout_of(registers(count))), self.kernel.body.first)
        named, placed = {self.axis: part}, {self.axis: count * loop.counter + part}
        for op in loop.body.walk():
            for field in op.indexing_fields:
                setattr(
                    op, field, substituted(getattr(op, field), named if field in _NAMING_AXES else placed)
                )
        for x in _values_in(loop):
            x.type = substituted(x.type, named)
