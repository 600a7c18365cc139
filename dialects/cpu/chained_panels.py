"""Giving the products of a chain to a matrix instruction.

Each product there is one dot of whole tiles. Its factors are packed where they are computed, so one that
no loop changes is packed once. What lies between the products still sees tiles, which it loads from scratch.
"""

from collections.abc import Callable

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol
from stepwell.dialects.core.ir import Value, yielded
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import Tile
from stepwell.dialects.cpu.cache_blocking import flat_scratch
from stepwell.dialects.cpu.prologues import inside_loops, new_axis, over_strips, prologue_of, reads_along
from stepwell.dialects.cpu.strip_mine import carried_in_scratch, is_at
from stepwell.dialects.scalar.ops import Cast, ScalarBuilder, constant_of
from stepwell.dialects.targets.cpu import MatrixInstruction
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined
from stepwell.dialects.tile.layout import Digit, lanes, registers
from stepwell.dialects.tile.ops import Dot, For, Kernel, Load, MultiplyPanels, Store, width
from stepwell.dialects.tile.passes import remove_unused_axes
from stepwell.dialects.tile.whole_numbers import converted_exactly, is_exact_in

ROWS_COPIED = 8
"""In one step, where they need no transposing."""


def multiply_chain(kernel: Kernel, instruction: MatrixInstruction) -> None:
    for link in [_Link(kernel, dot, instruction) for dot in kernel.body.find(Dot)]:
        link.rewrite()
    remove_dead_code(kernel.body)
    remove_unused_axes(kernel)


class _Link:
    """Its constructor checks everything, and changes nothing."""

    def __init__(self, kernel: Kernel, dot: Dot, instruction: MatrixInstruction) -> None:
        self.kernel, self.dot, self.instruction = kernel, dot, instruction
        if len(dot.over) != 1 or any(len(x.axes) != 2 for x in (dot.a, dot.b, dot.result)):
            raise Declined("a chain's products must be of whole tiles with two axes")
        (self.k,), vectors = dot.over, kernel.schedule.lanes
        self.m, self.n = sorted(dot.result.axes, key=lambda axis: axis.name in vectors)
        if vectors.get(self.n.name) != instruction.lanes or dot.result.dtype is not instruction.sums:
            raise Declined(f"the sums must be vectors of {instruction.lanes} {instruction.sums}")
        if width(self.k) % instruction.k or width(self.m) % instruction.k:
            raise Declined(f"a chain's other tiles must be multiples of {instruction.k}")
        if not all(is_exact_in(x, instruction.factors) for x in (dot.a, dot.b)):
            raise Declined(f"{instruction.factors} would round the factors")

    def rewrite(self) -> None:
        kernel, instruction, dot = self.kernel, self.instruction, self.dot
        rows, columns = (dot.a, dot.b) if self.m in dot.a.axes else (dot.b, dot.a)
        height, length, across, group = width(self.m), width(self.k), width(self.n), instruction.group
        pitch = instruction.pitch(length)
        rows = self._packed(rows, self.m, height * pitch, lambda m, k: m * pitch + k)
        columns = self._packed(
            columns, self.n, length * across, lambda n, k: (k // group * across + n) * group + k % group
        )
        sums, place = flat_scratch(kernel, instruction.sums, height * across), self.m * across + self.n
        is_first, loop = constant_of(dot.accumulator) == 0, next(dot.ancestors())
        total = ScalarBuilder.after(dot).emit(Load(sums, place, Tile(instruction.sums, dot.result.axes)))
        dot.result.replace_with(total)
        if isinstance(loop, For) and total in yielded(loop.body):
            n = yielded(loop.body).index(total)
            if all(user in (dot, dot.accumulator.op) for user in loop.body.arguments[n].users):
                carried_in_scratch(loop, {n: (sums, place)})
        b, tall = ScalarBuilder.ahead_of(dot), instruction.height(across)
        if not is_first and not is_at(start := dot.accumulator, sums, place):
            is_near = start.op and start.op.parent is dot.parent
            (ScalarBuilder.after(start.op) if start.op and is_near else b).insert(Store(sums, place, start))
        strip = fresh_symbol(f"{self.m}_panel", height // tall, kernel.names)
        inside_loops(b, [strip]).insert(
            MultiplyPanels(
                instruction.name,
                sums,
                rows,
                columns,
                pitch,
                length // instruction.k,
                (Bound(0, 0),) if is_first else (),
                sums_at=strip * tall * across,
                rows_at=strip * tall * pitch,
                width=across,
            )
        )
        dot.erase()

    def _packed(self, x: Value, own: Symbol, size: int, place: Callable[[Index, Index], Index]) -> Value:
        """A factor that only comes from memory is loaded again, with vectors that suit the copy."""
        kernel, k, dtype = self.kernel, self.k, self.instruction.operands
        assert x.op is not None
        source = x.op.x.op if isinstance(x.op, Cast) else None
        if source and source.parent is x.op.parent and source.next is not x.op:
            ScalarBuilder.after(source).insert(x.op)  # Then it is rounded while it is in registers.
        scratch, b, ops = flat_scratch(kernel, dtype, size), ScalarBuilder.after(x.op), prologue_of(x, kernel)
        positions: dict[Symbol, Index] = {own: own, k: k}
        if ops and not any(op.symbols & gathered_axes(kernel).keys() for op in ops):
            strips = {}
            for axis, digit in zip((own, k), self._copied_at_once(own, reads_along(ops, k)), strict=True):
                strips[axis] = new_axis(kernel, f"{axis}_pack", digit)
                step = fresh_symbol(f"{axis}_step", width(axis) // digit.size, kernel.names)
                b, positions[axis] = inside_loops(b, [step]), digit.size * step + strips[axis]
            x = over_strips(b, ops, strips, positions)
        b.insert(Store(scratch, place(positions[own], positions[k]), converted_exactly(b, x, dtype)))
        return scratch

    def _copied_at_once(self, own: Symbol, is_along_k: bool) -> tuple[Digit, Digit]:
        """Of the factor's own axis, and of K."""
        instruction = self.instruction
        if own is self.m:
            return registers(ROWS_COPIED if is_along_k else instruction.k), lanes(instruction.k)
        if is_along_k:
            return registers(instruction.lanes), lanes(instruction.k)
        return lanes(instruction.lanes), registers(instruction.group)
