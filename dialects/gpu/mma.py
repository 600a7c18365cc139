"""Choosing the instructions for each dot of shared matrices, which also fixes the accumulator's layout."""

import math
from collections.abc import Callable
from functools import partial

from stepwell.dialects.core.index import Symbol, fresh_symbol
from stepwell.dialects.core.ir import Block, Builder, Value, Yield
from stepwell.dialects.core.types import Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.targets.gpu import GPUS, MMA_SIDE, WARPGROUP, WGMMA_ROWS
from stepwell.dialects.tile.layout import WARP, Digit, layout_of, registers, threads
from stepwell.dialects.tile.ops import Axis, Copy, Dot, For, Kernel, Load, Shared, axes_of, width
from stepwell.dialects.tile.passes import simplify

COLUMN_THREADS = 16
MOST_REGISTERS_LOADED_AHEAD = 64


def select_dots(kernel: Kernel) -> None:
    dots = [
        dot
        for dot in kernel.body.find(Dot)
        if isinstance(dot.a.type, Shared) or isinstance(dot.b.type, Shared)
    ]
    for dot in dots:
        shared = all(isinstance(x.type, Shared) for x in (dot.a, dot.b)) and len(dot.accumulator.axes) == 2
        kernel.require(
            shared and len(dot.over) == 1, "with `rows`, a contraction's tile must be a matrix product"
        )
        if kernel.schedule.rows not in [axis.name for axis in axes_of(dot.a)]:
            dot.update(a=dot.b, b=dot.a)
    machine, warps = GPUS[kernel.schedule.target], kernel.schedule.warps
    are_narrow = not machine.is_turing and all(
        dot.a.dtype is dot.b.dtype and (dot.a.dtype.is_half or kernel.schedule.tf32) for dot in dots
    )
    select: Callable[[Kernel, Dot], Value] = _as_multiply_adds
    if are_narrow and machine.is_hopper:
        if all(width(_sides(dot)[0]) * WARPGROUP == WGMMA_ROWS * warps for dot in dots):
            select = _as_wgmma
    elif are_narrow and (across := _warps_across(dots, warps)):
        select = partial(_as_mma, warps_across=across)
    for dot in dots:
        dot.replace_with(select(kernel, dot))
    simplify(kernel)


def _sides(dot: Dot) -> list[Symbol]:
    """The axes of the rows and the columns."""
    return [next(axis for axis in axes_of(x) if axis in dot.accumulator.axes) for x in (dot.a, dot.b)]


def _fix_layout(kernel: Kernel, axis: Symbol, *minor_digits: Digit) -> None:
    covered = math.prod(digit.size for digit in minor_digits)
    kernel.require(width(axis) % covered == 0, f"the tile of {axis} must be a multiple of {covered}")
    for declaration in kernel.body.find(Axis):
        if declaration.axis is axis and declaration.layout is None:
            declaration.layout = layout_of(registers(width(axis) // covered), *minor_digits)


def _as_wgmma(kernel: Kernel, dot: Dot) -> Value:
    rows, columns = _sides(dot)
    _fix_layout(kernel, rows, threads(kernel.schedule.warps, WARP), registers(2), threads(8, 4))
    _fix_layout(kernel, columns, threads(4, 1), registers(2))
    b = Builder.ahead_of(dot)
    product = b.insert(gpu.Wgmma(_left_factor(kernel, dot), dot.b, b.emit(gpu.Accumulator(dot.accumulator))))
    return b.emit(gpu.WgmmaResult(product.result))


def _left_factor(kernel: Kernel, dot: Dot) -> Value:
    """What an earlier product left in registers is already laid out as the next one takes it."""
    copy = dot.a.defined_by(Copy)
    in_place = copy and {copy.rows, copy.columns} == set(axes_of(dot.a)) and kernel.layouts[dot.over[0]]
    return copy.x if copy and in_place else dot.a


def _warps_across(dots: list[Dot], warps: int) -> int | None:
    """How many warps share out the columns. Square parts load the least, but a chain needs whole rows."""
    sides = {tuple(_sides(dot)) for dot in dots}
    options = [
        (width(rows) * across / warps + width(columns) / across, across)
        for rows, columns in list(sides)[:1]
        for across in ((1, 2, 4, 8) if len(sides) == 1 else (1,))
        if warps % across == 0
        and all(
            width(r) * across % (MMA_SIDE * warps) == width(c) % (MMA_SIDE * across) == 0 for r, c in sides
        )
    ]
    return min(options)[1] if options else None


def _as_mma(kernel: Kernel, dot: Dot, warps_across: int) -> Value:
    rows, columns = _sides(dot)
    down = threads(kernel.schedule.warps // warps_across, WARP * warps_across)
    _fix_layout(kernel, rows, down, registers(2), threads(8, 4))
    _fix_layout(kernel, columns, threads(warps_across, WARP), registers(2), threads(4, 1), registers(2))
    return Builder.ahead_of(dot).emit(gpu.Mma(_left_factor(kernel, dot), dot.b, dot.accumulator))


def _as_multiply_adds(kernel: Kernel, dot: Dot) -> Value:
    """A loop that reads 16 bytes of depth from each operand and multiplies them in registers."""
    run = 16 // max(dot.a.dtype.widened.bytes, 4)
    row_threads = kernel.schedule.warps * WARP // COLUMN_THREADS
    digits = threads(row_threads, COLUMN_THREADS), threads(COLUMN_THREADS, 1)
    for axis, x, digit in zip(_sides(dot), (dot.a, dot.b), digits, strict=True):
        neighbours = math.gcd(run, width(axis) // digit.size) if gpu.shared_type(x).columns is axis else 1
        _fix_layout(kernel, axis, digit, registers(neighbours))
    (depth,) = dot.over
    names = kernel.names
    step, inner = (
        fresh_symbol(f"{depth}_step", width(depth) // run, names),
        fresh_symbol(f"{depth}_run", run, names),
    )
    gpu.declare(kernel, Axis(inner, layout_of(registers(run))))
    b = Builder(Block([dot.accumulator.type]))

    def read(x: Value) -> Value:
        row, column = (run * step + inner if axis is depth else axis for axis in axes_of(x))
        return b.emit(
            gpu.Read(x, row, column, Tile(x.dtype, tuple(inner if a is depth else a for a in axes_of(x))))
        )

    b.insert(Yield((b.emit(Dot(read(dot.a), read(dot.b), b.block.arguments[0])),)))
    total = Builder.ahead_of(dot).emit(For(step, b.block, (dot.accumulator,)))
    if any(x.defined_by(gpu.Fetch) for x in (dot.a, dot.b)):
        # No barrier keeps TMA from overtaking reads that threads have started.
        Builder.ahead_of(dot).insert(gpu.Fence())
    return total


def load_during_products(kernel: Kernel) -> None:
    """Start the loads that follow a product before waiting for it."""
    for result in kernel.body.find(gpu.WgmmaResult):
        assert result.parent is not None
        following, declared_since = list(result.parent), set[Symbol]()
        for op in following[following.index(result) :]:
            if isinstance(op, gpu.Wgmma | For):
                break
            declared_since.update(op.declared)
            if isinstance(op, Load) and not op.symbols & declared_since:
                registers_held = math.prod(map(width, op.axes)) // (WARP * kernel.schedule.warps)
                if registers_held <= MOST_REGISTERS_LOADED_AHEAD:
                    result.parent.insert(op, result)
