"""The ops of the tile dialect. Arithmetic on tiles is the scalar dialect's.

An index that mentions a tile axis has one value for each position along it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from stepwell.dialects.core.function import SIGNATURE, Function
from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Block, Declared, Effect, Op, Value, op, yielded
from stepwell.dialects.core.masks import Mask
from stepwell.dialects.core.parser import TYPE_SYNTAX, Parser
from stepwell.dialects.core.types import DType, Tensor, Tile, Type
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.networks import fits_network
from stepwell.dialects.targets.cpu import MATRIX_INSTRUCTIONS
from stepwell.dialects.tile.layout import Layout, extent, thread_bits


@dataclass(frozen=True, slots=True)
class Shared(Type):
    """A matrix in shared memory, where every thread of the block can reach it. Columns are neighbours."""

    rows: Symbol
    columns: Symbol

    def __repr__(self) -> str:
        return f"shared<{self.dtype}, {self.rows}, {self.columns}>"


def _parse_shared(parser: Parser) -> Shared:
    parser.expect("<")
    dtype = parser.type().dtype
    parser.expect(",")
    rows = parser.lookup(Symbol)
    parser.expect(",")
    columns = parser.lookup(Symbol)
    parser.expect(">")
    return Shared(dtype, rows, columns)


TYPE_SYNTAX["shared"] = _parse_shared


def width(axis: Symbol) -> int:
    """The extent of a tile axis, which is always a number."""
    assert isinstance(axis.limit, int)
    return axis.limit


def volume(axes: Iterable[Symbol]) -> int:
    return math.prod(map(width, axes))


def axes_of(value: Value) -> tuple[Symbol, ...]:
    return (value.type.rows, value.type.columns) if isinstance(value.type, Shared) else value.axes


@op("tile.kernel", *SIGNATURE, "grid($grid)", effect=Effect.WRITE)
class Kernel(Function):
    """Runs its body once for each point of the grid, in any order."""

    grid: tuple[Declared, ...] = ()
    settled: tuple[int, ...] = ()
    """The read-only buffers, by position: no kernel writes them in the segments where this one runs."""
    schedule: Schedule = field(kw_only=True)

    def verify(self) -> None:
        layouts = self.layouts
        types = {result.type for inner in self.body.walk() for result in inner.results}
        for axes in (type.axes for type in types if isinstance(type, Tile)):
            self.require(set(axes) <= layouts.keys(), f"{list(axes)} are not all tile axes")
            used = 0
            for bits in (thread_bits([layouts[axis] or ()]) for axis in axes):
                self.require(
                    not used & bits, f"the axes {list(axes)} share a tile, so they cannot share threads"
                )
                used |= bits

    @property
    def layouts(self) -> dict[Symbol, Layout | None]:
        return {op.axis: op.layout for op in self.body if isinstance(op, Axis)}

    @property
    def names(self) -> set[str]:
        """The names that a new symbol must avoid."""
        return {symbol.name for op in (self, *self.body.walk()) for symbol in op.declared}


@op("tile.axis", "$axis", effect=Effect.WRITE)
class Axis(Op):
    """Declares an axis of tiles, and once a pass has chosen it, its layout."""

    axis: Declared
    layout: Layout | None = None

    def verify(self) -> None:
        self.require(isinstance(self.axis.limit, int), "its extent must be a number")
        self.require(
            self.layout is None or extent(self.layout) == self.axis.limit, "its layout has another extent"
        )
        self.require(isinstance(next(self.ancestors()), Kernel), "stands directly in a kernel")


@op("tile.let", "$symbol = $index", effect=Effect.WRITE)
class Let(Op):
    """Names an index, which is known to be in the symbol's range."""

    symbol: Declared
    index: Index


@op("tile.for", "$counter", "from($initial)", "carry($body)", effect=Effect.WRITE)
class For(Op):
    counter: Declared
    body: Block
    initial: tuple[Value, ...] = ()

    def infer(self) -> list[Type]:
        return [value.type for value in self.initial]

    def verify(self) -> None:
        self.require(self.counter.limit is not None, "its counter needs a limit")
        for values in (self.body.arguments, yielded(self.body)):
            self.require(
                [value.type for value in values] == self.infer(), "must carry and yield what it starts from"
            )


@op("")
class Access(Op):
    """Touches `buffer` at a flat offset. Each thread moves `run` neighbours `along` an axis at once."""

    buffer: Value
    offset: Index
    mask: Mask = field(default=(), kw_only=True)
    along: Symbol | None = field(default=None, kw_only=True)
    run: int = field(default=1, kw_only=True)

    @property
    def bounds(self) -> Mask:
        return self.mask

    @property
    def axes(self) -> tuple[Symbol, ...]:
        return self.operands[-1].axes


@op("tile.load", "$buffer[$offset]", "if $mask", "within $edges")
class Load(Access):
    """Gives zero where the mask fails. Beyond its `edges`, where the tile overhangs, any value will do.

    No load of an argument follows a store that could change it.
    """

    type: Tile
    edges: Mask = ()
    window: int | None = field(default=None, kw_only=True)
    """If set, a run's positions are not neighbours, but all lie among this many aligned elements."""

    @property
    def bounds(self) -> Mask:
        return self.mask + self.edges

    @property
    def axes(self) -> tuple[Symbol, ...]:
        return self.type.axes

    def infer(self) -> Tile:
        self.require(self.type.dtype is self.buffer.dtype, "gives the buffer's dtype")
        return self.type


@op("tile.store", "$buffer[$offset], $x", "with $combiner", "if $mask", effect=Effect.WRITE)
class Store(Access):
    """Stores once for each position of `x`."""

    x: Value
    combiner: Combiner | None = None

    def infer(self) -> tuple[()]:
        self.require(self.x.dtype is self.buffer.dtype, f"cannot store {self.x.dtype} in {self.buffer.type}")
        return ()


@op("tile.prefetch", "$buffer[$offset]", "if $mask", effect=Effect.WRITE)
class Prefetch(Op):
    """Asks for an element to be brought into the cache. It changes nothing, so any offset will do.

    A GPU asks once for each `run` of a tile with these `axes`, where the mask holds.
    """

    buffer: Value
    offset: Index
    mask: Mask = ()
    axes: tuple[Symbol, ...] = ()
    along: Symbol | None = None
    run: int = 1


@op("tile.scratch", effect=Effect.READ)
class Scratch(Op):
    """A buffer that only this block sees."""

    type: Tensor


@op("tile.broadcast")
class Broadcast(Op):
    x: Value
    type: Tile

    def infer(self) -> Tile:
        self.require(
            self.x.dtype is self.type.dtype and set(self.x.axes) <= set(self.type.axes), "only adds axes"
        )
        return self.type


@op("tile.reduce", "$combiner $x over $over")
class Reduce(Op):
    """If the positions lie in several warps, they meet in shared memory at byte `exchange`."""

    combiner: Combiner
    x: Value
    over: tuple[Symbol, ...]
    exchange: int | None = None

    def infer(self) -> Tile:
        self.require(set(self.over) <= set(self.x.axes), "its operand lacks an axis to reduce")
        return Tile(self.x.dtype, tuple(axis for axis in self.x.axes if axis not in self.over))


@op("tile.accumulate", "$combiner $total, $x over $over")
class Accumulate(Op):
    """Combines `x` into a running `total`, of which only the reduction `over` these axes counts.

    So a thread needs one register for all its positions along them. The others hold the identity, and must
    do so in `total` too.
    """

    combiner: Combiner
    total: Value
    x: Value
    over: tuple[Symbol, ...]

    def infer(self) -> Type:
        self.require(set(self.over) <= set(self.x.axes) <= set(self.total.axes), "the axes differ")
        return self.total.type


@op("tile.scan", "$combiner $x along $along")
class Scan(Op):
    combiner: Combiner
    x: Value
    along: Symbol

    def infer(self) -> Type:
        self.require(self.along in self.x.axes, "its operand lacks the axis to scan")
        return self.x.type


@op("tile.sort", "$x along $along")
class Sort(Op):
    """In ascending order. `bitonic` promises that the values rise and then fall.

    On a GPU they pass between threads through shared memory at byte `exchange`.
    """

    x: Value
    along: Symbol
    bitonic: bool = False
    exchange: int | None = None

    def infer(self) -> Type:
        self.require(self.along in self.x.axes, "its operand lacks the axis to sort")
        self.require(fits_network(self.x.dtype, self.along.size), "sorts a power of two of i32 or i64")
        return self.x.type


@op("tile.lookup", "$table along $along at $position")
class Lookup(Op):
    """The entry of `table` at each `position`, which must be in range.

    A CPU takes 16 entries: of 16 bits at positions that are bytes or i16, or of 32 bits at positions of i32.
    """

    table: Value
    along: Symbol
    position: Value

    def infer(self) -> Tile:
        self.require(self.along in self.table.axes, "its table lacks the axis")
        self.require(self.along not in self.position.axes, "its positions have the table's axis")
        is_narrow = self.position.dtype in (DType.U8, DType.I8, DType.I16, DType.I32)
        self.require(is_narrow, "its positions are bytes, i16 or i32")
        others = (axis for axis in self.table.axes if axis is not self.along)
        return Tile(self.table.dtype, (*others, *self.position.axes))


@op("tile.copy", "$x[$rows, $columns]")
class Copy(Op):
    """`x` in shared memory, with its axes `rows` and `columns` as those of the result."""

    x: Value
    rows: Symbol
    columns: Symbol
    type: Shared

    def infer(self) -> Shared:
        extents = (self.rows.limit, self.columns.limit) == (self.type.rows.limit, self.type.columns.limit)
        self.require(
            extents and self.x.type == Tile(self.type.dtype, (self.rows, self.columns)), "keeps the shape"
        )
        return self.type


@op("tile.dot")
class Dot(Op):
    """`accumulator + a*b`, summed over the axes that the accumulator lacks.

    Narrow floats are widened, and so is int8 for an accumulator of i32. Along the `deferred` axes, a thread
    keeps one sum, as for `tile.accumulate`.
    """

    a: Value
    b: Value
    accumulator: Value
    deferred: tuple[Symbol, ...] = ()

    def infer(self) -> Type:
        dtypes = self.a.dtype.widened, self.b.dtype.widened, self.accumulator.dtype
        self.require(len(set(dtypes)) == 1 or dtypes == (DType.I8, DType.I8, DType.I32), "the dtypes differ")
        return self.accumulator.type

    @property
    def over(self) -> tuple[Symbol, ...]:
        axes = dict.fromkeys((*axes_of(self.a), *axes_of(self.b)))
        return tuple(axis for axis in axes if axis not in self.accumulator.axes)


@op(
    "tile.multiply_panels",
    "$instruction $sums[$sums_at], $rows[$rows_at], $columns, $steps",
    "adding if $adds",
    "for $line prefetch $ahead[$ahead_at]",
    effect=Effect.WRITE,
)
class MultiplyPanels(Op):
    """Stores the M by N sums of a CPU's matrix instruction, over `steps` vectors of K. All lie in scratch.

    The `rows` lie `pitch` apart. In `columns`, the neighbours along K that fill 32 bits come together, then
    N, and then the rest of K. The earlier sums are added where `adds` holds. Subnormal floats count as zero.
    N is `width`, or else two vectors. M is as many rows as the instruction's registers hold at that width.
    With AMX, its steps share out the prefetches of an element of `ahead` for each `line`.
    """

    instruction: str
    sums: Value
    rows: Value
    columns: Value
    pitch: int
    steps: Index
    adds: Mask = ()
    sums_at: Index = 0
    rows_at: Index = 0
    width: int | None = None
    line: Declared | None = None
    ahead: Value | None = None
    ahead_at: Index = 0

    @property
    def has_tiles(self) -> bool:
        return MATRIX_INSTRUCTIONS[self.instruction].has_tiles

    @property
    def shape(self) -> tuple[int, int]:
        """M and N."""
        own = MATRIX_INSTRUCTIONS[self.instruction]
        return own.height(self.width or own.n), self.width or own.n

    def infer(self) -> tuple[()]:
        self.require(
            self.instruction in MATRIX_INSTRUCTIONS, f"takes one of {', '.join(MATRIX_INSTRUCTIONS)}"
        )
        own = MATRIX_INSTRUCTIONS[self.instruction]
        dtypes = [own.sums, own.operands, own.operands]
        self.require([x.dtype for x in self.operands[:3]] == dtypes, f"takes buffers of {dtypes}")
        self.require(self.pitch % own.group == 0, "its rows must be whole 32-bit words apart")
        self.require(not self.line or isinstance(self.line.limit, int), "prefetches a fixed number of lines")
        vectors, rest = divmod(own.n if self.width is None else self.width, own.lanes)
        self.require(1 <= vectors <= 8 and not rest, f"its width must be 1 to 8 vectors of {own.lanes}")
        return ()
