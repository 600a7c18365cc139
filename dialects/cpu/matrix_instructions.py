"""Giving a task's product to a matrix instruction, such as AMX's.

Both factors are packed into scratch, a stretch of K at a time, in the order that the instruction reads them.
The sums gather in scratch too. The tiler's loops stay for the epilogue, which loads its sums from there.
"""

import math
from collections.abc import Mapping, Sequence

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    ceil_div,
    fresh_symbol,
    highest,
    linear_offset,
    product,
    round_up,
    symbols_of,
    total,
)
from stepwell.dialects.core.ir import Op, Value, Yield, yielded
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import DType, Tile, row_major_strides
from stepwell.dialects.cpu.cache_blocking import flat_scratch, most_steps
from stepwell.dialects.cpu.chained_panels import multiply_chain
from stepwell.dialects.cpu.prologues import inside_loops, new_axis, over_steps, prologue_of, reads_along
from stepwell.dialects.scalar.ops import Elementwise, Masked, ScalarBuilder, applied, constant_of
from stepwell.dialects.targets.cpu import MATRIX_INSTRUCTIONS, MatrixInstruction
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.layout import lanes, registers
from stepwell.dialects.tile.ops import (
    Broadcast,
    Dot,
    For,
    Kernel,
    Load,
    MultiplyPanels,
    Store,
    width,
)
from stepwell.dialects.tile.whole_numbers import converted_exactly, is_exact_in

PANEL_BYTES = 1024
"""Of each row and column. A panel of 32 columns then stays in the L1 cache while the rows pass."""
LONGEST_INTEGER_SUM = (1 << 17) - 1
"""So many products of bytes fit in 32 bits."""
MOST_SUMS = 1 << 20


def use_matrix_instruction(kernel: Kernel) -> None:
    if kernel.schedule.instruction:
        with declining(kernel, "instruction"):
            instruction = MATRIX_INSTRUCTIONS[kernel.schedule.instruction]
            if kernel.schedule.rolled:
                multiply_chain(kernel, instruction)
            elif kernel.schedule.deferred:
                _pair_terms(kernel, instruction)
            else:
                _Product(kernel, instruction).rewrite()


def _pair_terms(kernel: Kernel, instruction: MatrixInstruction) -> None:
    """With vectors along K there are no panels. A dot that defers K lets each lane take two neighbours."""
    _require(instruction.name == "vdpbf16ps", "only vdpbf16ps takes vectors along K")
    dots, schedule = kernel.body.find(Dot), kernel.schedule
    along = [a for a in kernel.layouts if a.name in schedule.deferred and a.name in schedule.lanes]
    is_paired = len(along) == 1 and schedule.lanes[along[0].name] == instruction.k
    _require(is_paired, f"K must have vectors of {instruction.k}")
    factors = (x for dot in dots for x in (dot.a, dot.b))
    _require(
        all(is_exact_in(x, DType.BF16) and along[0] in x.axes for x in factors), "a factor is no bfloat16"
    )
    _require(not any(dot.over for dot in dots), "a tile has a second axis of K")
    for dot in dots:
        dot.update(deferred=tuple(along))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _sum_loops(dot: Dot) -> list[For]:
    """The loops that only add up the dot's products, in one sum or in parts. The outermost comes first."""
    loops: list[For] = []
    start, result = dot.accumulator, dot.result
    for loop in (loop for loop in dot.ancestors() if isinstance(loop, For)):
        if len(loop.initial) != 1:
            break
        (carried,), (following,) = loop.body.arguments, yielded(loop.body)
        adds_a_part = constant_of(start) == 0 and tuple(applied(following, "add")) == (carried, result)
        if not (adds_a_part or (start is carried and following is result)):
            break
        loops.insert(0, loop)
        start, result = loop.initial[0], loop.result
    _require(loops and constant_of(start) == 0, "the product is not a loop that sums from zero")
    plain = Elementwise | Broadcast | Load | For | Yield | Dot
    _require(all(isinstance(op, plain) for op in loops[0].body.walk()), "the loop over K gathers or checks")
    return loops


def _number(counters: Sequence[Symbol]) -> Index:
    """Of the current step of nested loops, as if each took its most steps."""
    return linear_offset(counters, row_major_strides([_most(counter) for counter in counters]))


def _most(counter: Symbol) -> int:
    steps = most_steps(counter)
    _require(isinstance(steps, int), "a block has no fixed size")
    return highest(steps or 0)


class _Product:
    """Its constructor checks everything, and changes nothing."""

    def __init__(self, kernel: Kernel, instruction: MatrixInstruction) -> None:
        self.kernel, self.instruction, dots = kernel, instruction, kernel.body.find(Dot)
        _require(len(dots) == 1, "the kernel has no product, or several")
        (self.dot,), self.sums = dots, _sum_loops(dots[0])
        self.a, self.b = sorted(dots[0].operands[:2], key=self._is_in_vectors)
        self._check_factors()
        (self.m,), (self.n,) = self.a.axes, self.b.axes
        around = [loop for loop in self.sums[0].ancestors() if isinstance(loop, For)][::-1]
        used_by_a, used_by_b = (
            {symbol for op in backward_slice([x.op]) for symbol in op.symbols} for x in (self.a, self.b)
        )
        self.rows = [loop.counter for loop in around if loop.counter not in used_by_b][-1:]
        self.columns = [loop.counter for loop in around if loop.counter in used_by_b - used_by_a][-1:]
        first = next((n for n, loop in enumerate(around) if loop.counter in self.rows + self.columns), None)
        replaced = [] if first is None else around[first:]
        self.outermost = (*replaced, self.sums[0])[0]
        self.others = [loop.counter for loop in replaced if loop.counter not in self.rows + self.columns]
        self.k, self.taps, self.parts = self._split_k()
        self._check_loops(replaced)
        self.tall = instruction.height(width(self.n))
        self.height = round_up(width(self.m) * math.prod(map(_most, self.rows)), self.tall)
        self.panels = math.prod(map(_most, self.others + self.columns))
        _require(self.panels * self.height * width(self.n) <= MOST_SUMS, "a block has too many sums")

    def _is_in_vectors(self, x: Value) -> bool:
        return any(axis.name in self.kernel.schedule.lanes for axis in x.axes)

    def _check_factors(self) -> None:
        instruction, a, b = self.instruction, self.a, self.b
        is_outer_product = len(a.axes) == len(b.axes) == 1 and not self._is_in_vectors(a)
        _require(
            is_outer_product and len(self.dot.result.axes) == 2, "a tile must have only rows and columns"
        )
        has_vectors = self.kernel.schedule.lanes.get(b.axes[0].name) == instruction.lanes
        has_shape = has_vectors and width(b.axes[0]) <= instruction.n
        _require(has_shape, f"a tile's columns must be one or two vectors of {instruction.lanes}")
        _require(self.dot.result.dtype is DType.F32, "the sums are not float32")
        is_exact = all(is_exact_in(x, instruction.factors) for x in (a, b))
        _require(is_exact, f"{instruction.factors} would round the factors")

    def _split_k(self) -> tuple[Symbol, list[Symbol], list[Symbol]]:
        """The innermost loop's counter, those of the short loops that share its panels, and the others."""
        *parts, k = (loop.counter for loop in self.sums)
        taps, length = list[Symbol](), round_up(_most(k), self.instruction.group)
        while parts and all(isinstance(each.size, int) for each in (parts[-1], k)):
            if (length := length * _most(parts[-1])) * self.instruction.operands.bytes > 2 * PANEL_BYTES:
                break
            taps.insert(0, parts.pop())
        return k, taps, parts

    def _check_loops(self, replaced: list[For]) -> None:
        counters = {loop.counter for loop in (*replaced, *self.sums)}
        declared = {symbol for op in self.outermost.body.walk() for symbol in op.declared} - counters
        needs = set[Symbol]().union(*(symbols_of(counter.size) for counter in counters))
        _require(not needs & {*self.rows, *self.columns}, "the loops' lengths depend on the tile")
        for x in (self.a, self.b):
            _require(prologue_of(x, self.kernel), "a factor needs a sum")
            needs |= {symbol for op in self._prologue(x) for symbol in op.symbols}
        _require(not needs & {*declared, *gathered_axes(self.kernel)}, "a factor is gathered")
        if not self.instruction.sums.is_float:
            length = highest(product(loop.counter.size for loop in self.sums))
            _require(length <= LONGEST_INTEGER_SUM, "the sums could overflow")

    def _stretch(self) -> int:
        """How far apart the taps lie along K.

        Each is stored as whole vectors, whose trailing zeros the next overwrites. The last one's must reach
        the end of the last step.
        """
        k, group, taps = self.instruction.k, self.instruction.group, math.prod(map(_most, self.taps))
        stored = round_up(_most(self.k), k)
        shorter = range(round_up(_most(self.k), group), stored, group)
        return next((n for n in shorter if round_up(taps * n, k) <= (taps - 1) * n + stored), stored)

    def rewrite(self) -> None:
        kernel, instruction, n, stretch = self.kernel, self.instruction, width(self.n), self._stretch()
        length = round_up(stretch * math.prod(map(_most, self.taps)), instruction.k)
        start, room = stretch * _number(self.taps), length + instruction.k * bool(stretch % instruction.k)
        pitch = instruction.pitch(room)
        rows = flat_scratch(kernel, instruction.operands, round_up(self.height, instruction.k) * pitch)
        panel = flat_scratch(kernel, instruction.operands, room * n)
        sums = flat_scratch(kernel, instruction.sums, self.panels * self.height * n)
        row = width(self.m) * total(self.rows) + self.m
        first_sum = _number(self.others + self.columns) * self.height * n

        b = inside_loops(ScalarBuilder.ahead_of(self.outermost), self.others + self.parts)
        x, packed_row, k, inner = self._pack_rows(b)
        inner.insert(Store(rows, packed_row * pitch + start + k, x))

        b, group = inside_loops(b, self.columns), instruction.group
        along_k = reads_along(self._prologue(self.b), self.k)
        column = new_axis(kernel, f"{self.n}_pack", registers(n)) if along_k else self.n
        x, k, inner = self._pack(self.b, inside_loops(b, self.taps), along_k, column, {self.n: column})
        inner.insert(Store(panel, (start + k) // group * group * n + group * column + k % group, x))

        height = width(self.m) * product(counter.size for counter in self.rows)
        strip = fresh_symbol(f"{self.m}_strip", ceil_div(height, self.tall), kernel.names)
        steps = length // instruction.k if self.taps else ceil_div(self.k.size, instruction.k)
        is_later = Bound(total(self.parts) - 1, total(part.size for part in self.parts))
        at = first_sum + strip * self.tall * n, strip * self.tall * pitch
        narrow = None if n == instruction.n else n
        multiply = MultiplyPanels(instruction.name, sums, rows, panel, pitch, steps, (is_later,), *at, narrow)
        inside_loops(b, [strip]).insert(multiply)

        # With an empty K, nothing was stored. A part of a part is never empty.
        parts = product(part.size for part in self.parts if not symbols_of(part.size) & set(self.parts))
        b = ScalarBuilder.ahead_of(self.sums[0])
        type, any_parts = Tile(instruction.sums, (self.m, self.n)), needed([Bound(0, parts)])
        self.sums[0].replace_with(
            b.cast(b.emit(Load(sums, first_sum + row * n + self.n, type, mask=any_parts)), DType.F32)
        )
        remove_dead_code(kernel.body)

    def _prologue(self, x: Value) -> list[Op]:
        """With what was hoisted out of the loops, as it may have to lie along other axes."""
        return prologue_of(x, self.kernel) or []

    def _pack_rows(self, b: ScalarBuilder) -> tuple[Value, Index, Index, ScalarBuilder]:
        """As `_pack`, with the tile's rows too. Those that lie across K are transposed in whole squares."""
        kernel, side, tall = self.kernel, self.instruction.k, width(self.m)
        if len(self.rows) != 1 or side % tall or not reads_along(self._prologue(self.a), self.m):
            x, k, b = self._pack(self.a, inside_loops(b, self.rows + self.taps), True, self.m, {})
            return x, tall * total(self.rows) + self.m, k, b
        (tile,), own = self.rows, new_axis(kernel, f"{self.m}_pack", registers(side))
        square = fresh_symbol(f"{self.m}_square", ceil_div(tile.size, side // tall), kernel.names)
        moved, row = {tile: side // tall * square + own // tall, self.m: own % tall}, side * square + own
        edges = needed([Bound(row, tall * tile.size)])
        x, k, b = self._pack(self.a, inside_loops(b, [square, *self.taps]), True, own, moved, edges)
        return x, row, k, b

    def _pack(
        self,
        x: Value,
        b: ScalarBuilder,
        along_k: bool,
        own: Symbol,
        moved: Mapping[Symbol, Index],
        edges: Mask = (),
    ) -> tuple[Value, Index, ScalarBuilder]:
        """In a new loop over K: a tile of the factor with zeros past K's end, its position, and a builder.

        The tile's other axis is `own`, in terms of which `moved` gives the old one.
        """
        kernel, instruction = self.kernel, self.instruction
        digit = lanes(instruction.k) if along_k else registers(instruction.group)
        within = new_axis(kernel, f"{self.k}_within", digit)
        count = ceil_div(self.k.size, instruction.k) * (instruction.k // digit.size)
        step = fresh_symbol(f"{self.k}_pack", count, kernel.names)
        k, b = digit.size * step + within, inside_loops(b, [step])
        inside, type = needed([Bound(k, self.k.size)]), Tile(instruction.operands, (own, within))
        x = over_steps(b, self._prologue(x), {**moved, self.k: k}, within, inside + edges, {x.axes[0]: own})
        return (
            b.emit(Masked(converted_exactly(b, x, type.dtype), b.constant(0, type.dtype), type, inside)),
            k,
            b,
        )
