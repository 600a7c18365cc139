"""Translating a tile kernel to LLVM, one op at a time.

The code is that of one thread. A tile becomes a register for each combination of the positions that the
thread holds along its axes, and on the CPU each of those may be a vector.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import Code, Register, number_like, register_type, shaped_like
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.llvm.lines import locate
from stepwell.dialects.core.arrays import convert
from stepwell.dialects.core.index import Index, Symbol, lowest, stride_along, substitute
from stepwell.dialects.core.ir import Block, Op, Value, Yield, substituted, yielded
from stepwell.dialects.core.masks import Bound, Mask, never_holds
from stepwell.dialects.core.types import DType, Tile, Type
from stepwell.dialects.scalar import ops as scalar
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.layout import Layout, lane_count, register_positions

Point: TypeAlias = dict[Symbol, int]
"""One of the thread's registers of a tile: the position that thread 0 has there, along each axis."""

SUMS_IN_REGISTERS = 8
WORTH_A_BRANCH = 8
"""For a tile of this many elements or more, it pays to test once whether its mask is needed at all."""


class TileEmitter(ABC):
    def __init__(self, kernel: tile.Kernel, code: Code, indices: Indices, arithmetic: Arithmetic) -> None:
        self.kernel, self.code, self.indices, self.arithmetic = kernel, code, indices, arithmetic
        self.layouts: dict[Symbol, Layout] = {}
        for axis, layout in kernel.layouts.items():
            kernel.require(layout is not None, f"the axis {axis} has no layout")
            self.layouts[axis] = layout or ()
        self.positions = {axis: register_positions(layout) for axis, layout in self.layouts.items()}
        self.gathered = gathered_axes(kernel)
        self.tiles: dict[Value, dict[tuple[int, ...], Register]] = {}
        self.handles: dict[Value, Register] = {}
        """What stands for each value that is no tile, such as a buffer's address."""

    @abstractmethod
    def own_position(self, axis: Symbol) -> Index:
        """What the thread, or the lane, adds to the positions of thread 0."""

    @abstractmethod
    def load(self, op: tile.Load) -> Sequence[Register]: ...

    @abstractmethod
    def store(self, op: tile.Store) -> None: ...

    @abstractmethod
    def across(self, op: tile.Reduce, partial: list[Register]) -> list[Register]:
        """Finish a reduction over the threads or lanes, given each one's own results."""

    @abstractmethod
    def fail(self, fault: Fault) -> None:
        """End the kernel."""

    def axes_of(self, type: Type) -> tuple[Symbol, ...]:
        assert isinstance(type, Tile)
        return type.axes

    def points(self, axes: Sequence[Symbol]) -> list[Point]:
        return [
            dict(zip(axes, key, strict=True)) for key in itertools.product(*(self.positions[a] for a in axes))
        ]

    def lanes(self, axes: Iterable[Symbol]) -> int:
        return max((lane_count(self.layouts[axis]) for axis in axes), default=1)

    def register(self, value: Value, point: Point) -> Register:
        return self.tiles[value][tuple(point[axis] for axis in self.axes_of(value.type))]

    def registers(self, *values: Value) -> list[Register]:
        return [register for value in values for register in self.tiles[value].values()]

    def define(self, values: Sequence[Value], registers: Iterable[Register]) -> None:
        """Deal the registers out to the values, in the order of `points`."""
        remaining = iter(registers)
        for value in values:
            axes = self.axes_of(value.type)
            keys = itertools.product(*(self.positions[axis] for axis in axes))
            self.tiles[value] = {key: self.code.splat(next(remaining), self.lanes(axes)) for key in keys}

    def at(self, attribute: Any, point: Point, lane: Mapping[Symbol, Index] | None = None) -> Any:
        """An index or a mask, at one register. `lane` picks one lane of it."""
        symbols: dict[Symbol, Index] = {
            a: n + (lane[a] if lane and a in lane else self.own_position(a)) for a, n in point.items()
        }
        for symbol, axes in self.gathered.items():
            if set(axes) <= point.keys():
                symbols[symbol] = self._bound_at(symbol, point)
        return substituted(attribute, symbols)

    def _bound_at(self, symbol: Symbol, point: Point) -> Symbol:
        return Symbol(f"{symbol} at {[point[axis] for axis in self.gathered[symbol]]}", symbol.limit)

    def holds_throughout(self, mask: Mask) -> Register | None:
        """Whether the mask holds in the whole tile, or None if the tile's corners cannot tell."""
        corners = []
        for bound in mask:
            axes = bound.symbols & self.layouts.keys()
            strides = [stride_along(index, axis) for axis in axes for index in (bound.index, bound.limit)]
            if bound.symbols & self.gathered.keys() or not all(isinstance(stride, int) for stride in strides):
                return None
            for corner in itertools.product(
                *([(axis, 0), (axis, tile.width(axis) - 1)] for axis in sorted(axes, key=str))
            ):
                corners.append(
                    Bound(substitute(bound.index, dict(corner)), substitute(bound.limit, dict(corner)))
                )
        return self.indices.holds(tuple(corners))

    def region(self, block: Block) -> None:
        for op in block:
            locate(self.code, op)
            self.op(op)

    def op(self, op: Op) -> None:
        code = self.code
        match op:
            case scalar.Masked():
                self.define(op.results, self.masked(op))
            case scalar.Elementwise() | tile.Broadcast():
                self.define(op.results, [self.element(op, point) for point in self.points(op.result.axes)])
            case scalar.Bind():
                self.bind(op)
            case scalar.Check(condition, fault):
                self.require(self.registers(condition), fault)
            case tile.Let(symbol, index):
                self.indices.bind(symbol, self.indices.value(index))
            case tile.For(counter, body, initial):

                def step(n: Register, held: list[Register]) -> list[Register]:
                    self.indices.bind(counter, n)
                    self.define(body.arguments, held)
                    self.region(body)
                    return self.registers(*yielded(body))

                count = self.indices.value(counter.size, self.indices.type_for(counter.size))
                if lowest(counter.size) > 0 and not isinstance(counter.size, int):
                    count = code.intrinsic("smax", count, count.type(1))  # LLVM then adds no path around it.
                self.define(op.results, code.repeat(count, self.registers(*initial), step))
            case tile.Load():
                self.define(op.results, self.load(op))
            case tile.Store():
                self.store(op)
            case tile.Reduce(combiner, x, over):
                rows = [
                    [self.register(x, row | step) for step in self.points(over)]
                    for row in self.points(op.result.axes)
                ]
                self.define(
                    op.results, self.across(op, [self.combined(combiner, x.dtype, row) for row in rows])
                )
            case tile.Accumulate(combiner, total, x, over):

                def terms(points: list[Point]) -> Register:
                    return self.combined(combiner, x.dtype, [self.register(x, point) for point in points])

                self.define(op.results, self.accumulated(combiner, total, over, terms))
            case tile.Dot():
                self.dot(op)
            case tile.Axis() | Yield():
                pass
            case _:
                op.require(False, f"cannot be emitted for {self.kernel.schedule.target}")

    def element(self, op: Op, point: Point) -> Register:
        operands = [self.register(operand, point) for operand in op.operands]
        dtype = op.result.dtype
        match op:
            case scalar.Constant(number) if dtype.is_narrow and dtype is not DType.F16:
                return register_type(dtype)(convert(number, dtype).view(f"i{dtype.bytes}").item())
            case scalar.Constant(number):
                return register_type(dtype)(number)
            case scalar.IndexValue(index):
                return self.indices.value(self.at(index, point), register_type(dtype))
            case scalar.Apply(inputs, function):
                # Neighbours may have the very same operands, as when they share a random number.
                return self.code.once(
                    (op, *map(id, operands)),
                    lambda: self.arithmetic.apply(function, inputs[-1].dtype, *operands),
                )
            case scalar.Cast(x):
                return self.arithmetic.cast(operands[0], x.dtype, dtype)
            case scalar.Bitcast():
                return self.code.bitcast(operands[0], shaped_like(operands[0], register_type(dtype)))
        return operands[0]

    def masked(self, op: scalar.Masked) -> list[Register]:
        points, lanes = self.points(op.type.axes), self.lanes(op.type.axes)

        def choose(point: Point) -> Register:
            x, otherwise = (self.code.splat(self.register(value, point), lanes) for value in op.operands)
            mask = self.at(op.mask, point)
            if never_holds(mask):
                return otherwise
            inside = self.indices.holds(mask)
            return x if inside is None else self.code.select(inside, x, otherwise)

        return self.unless_inside(
            op.mask if len(points) * lanes >= WORTH_A_BRANCH else (),
            lambda: [self.code.splat(self.register(op.x, point), lanes) for point in points],
            lambda: [choose(point) for point in points],
        )

    def unless_inside(
        self, mask: Mask, unmasked: Callable[[], list[Register]], masked: Callable[[], list[Register]]
    ) -> list[Register]:
        """Most tiles lie wholly inside a mask, and can take the unmasked path."""
        inside = self.holds_throughout(mask)
        return masked() if inside is None else self.code.either(inside, unmasked, masked)

    def bind(self, op: scalar.Bind) -> None:
        code, valid = self.code, []
        for point in self.points(op.x.axes):
            x = self.register(op.x, point)
            limit = self.indices.value(op.symbol.size)
            in_range = code.icmp_unsigned("<", *code.matched(x, limit))
            if (active := self.indices.holds(self.at(op.mask, point))) is not None:
                x = code.select(active, x, number_like(x, 0))
                in_range = code.or_(*code.matched(in_range, code.not_(active)))
            valid.append(in_range)
            self.indices.bind(self._bound_at(op.symbol, point) if op.x.axes else op.symbol, x)
        self.require(valid, Fault.INDEX)

    def require(self, conditions: list[Register], fault: Fault) -> None:
        holds = self.code.in_all_lanes(self.code.all_of(conditions))
        with self.code.when(self.code.not_(holds), likely=False):
            self.fail(fault)

    def combined(self, combiner: Combiner, dtype: DType, values: Sequence[Register]) -> Register:
        """In a tree, which rounds less and waits less than a chain."""
        if len(values) == 1:
            return values[0]
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        return self.arithmetic.apply(
            combiner.value, dtype, *(self.combined(combiner, dtype, half) for half in halves)
        )

    def accumulated(
        self,
        combiner: Combiner,
        total: Value,
        over: Sequence[Symbol],
        terms: Callable[[list[Point]], Register],
    ) -> list[Register]:
        """The first position along `over` takes the terms of all. The others become constants."""
        dtype, steps = total.dtype, self.points(over)
        identity = register_type(dtype)(combiner.identity(dtype))

        def at(point: Point) -> Register:
            if point | steps[0] != point:
                return identity
            pair = self.register(total, point), terms([point | step for step in steps])
            return self.combined(combiner, dtype, pair)

        return [at(point) for point in self.points(total.axes)]

    def dot(self, op: tile.Dot) -> None:
        dtype, lanes = op.result.dtype, self.lanes((*op.a.axes, *op.b.axes))

        def widened(x: Value, point: Point) -> Register:
            held = self.register(x, point)
            return self.code.once(
                (id(held), "widened", lanes),
                lambda: self.code.splat(self.arithmetic.cast(held, x.dtype, dtype), lanes),
            )

        def plus_product(total: Register, point: Point) -> Register:
            factors = (widened(x, point) for x in (op.a, op.b))
            if dtype.is_float:
                return self.arithmetic.apply("fma", dtype, *factors, total)
            return self.code.add(self.code.mul(*factors), total)

        def sum_of_products(points: list[Point]) -> Register:
            terms = (point | step for point in points for step in self.points(op.over))
            return reduce(plus_product, terms, register_type(dtype)(0))

        op.require(all(len(self.positions[a]) == tile.width(a) for a in op.over), "sums only within a thread")
        if len(self.points(op.deferred)) > 1:
            self.define(
                op.results, self.accumulated(Combiner.ADD, op.accumulator, op.deferred, sum_of_products)
            )
            return
        # Vectors vary fastest, so that a broadcast number needs its register only briefly.
        points = self.points(sorted(op.result.axes, key=lambda axis: self.lanes([axis])))
        sums = {frozenset(point.items()): self.register(op.accumulator, point) for point in points}
        # A few sums at a time stay in registers for all the steps.
        group = SUMS_IN_REGISTERS if lanes > 1 and op.over else len(points)
        for first, step in itertools.product(range(0, len(points), group), self.points(op.over)):
            for point in points[first : first + group]:
                key = frozenset(point.items())
                sums[key] = plus_product(sums[key], point | step)
        self.define(op.results, [sums[frozenset(point.items())] for point in self.points(op.result.axes)])
