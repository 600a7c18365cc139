"""Choosing the instructions for each dot of shared matrices, which also fixes the accumulator's layout."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from stepwell.dialects.core.index import Symbol, fresh_symbol
from stepwell.dialects.core.ir import Block, Builder, Effect, Op, Value, Yield
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.targets.gpu import MMA_SYNC, WGMMA
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.layout import WARP, Digit, layout_of, registers, threads
from stepwell.dialects.tile.ops import Axis, Copy, Dot, For, Kernel, Load, Shared, axes_of, volume, width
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
    select: Callable[[Kernel, Dot], Value] = _as_multiply_adds
    if dots:
        with declining(kernel, "tensor cores"):
            select = _selection(kernel, dots)
    for dot in dots:
        dot.replace_with(select(kernel, dot))
    simplify(kernel)


def _selection(kernel: Kernel, dots: list[Dot]) -> Callable[[Kernel, Dot], Value]:
    target, warps = gpu.target_of(kernel), kernel.schedule.warps
    dtypes = {x.dtype for dot in dots for x in (dot.a, dot.b)}
    instruction = target.matrix_instruction(dtypes, kernel.schedule.tf32)
    if instruction is WGMMA:
        m = WGMMA.m * warps // WGMMA.warps
        if any(width(_sides(dot)[0]) != m for dot in dots):
            raise Declined(f"wgmma with {warps} warps needs a tile of {m} along M")
        return _as_wgmma
    if instruction is MMA_SYNC:
        return partial(
            _as_mma, warps_across=_warps_across(dots, warps, kernel.schedule.prologue_in_registers)
        )
    if kernel.schedule.tf32 or any(dtype.is_half for dtype in dtypes):
        raise Declined(f"{target.name} has no instruction for {' with '.join(sorted(map(str, dtypes)))}")
    return _as_multiply_adds


def _sides(dot: Dot) -> list[Symbol]:
    """The axes M and N."""
    return [next(axis for axis in axes_of(x) if axis in dot.accumulator.axes) for x in (dot.a, dot.b)]


def _fix_layout(kernel: Kernel, axis: Symbol, *minor_digits: Digit) -> None:
    covered = math.prod(digit.size for digit in minor_digits)
    kernel.require(width(axis) % covered == 0, f"the tile of {axis} must be a multiple of {covered}")
    for declaration in kernel.body.find(Axis):
        if declaration.axis is axis and declaration.layout is None:
            declaration.layout = layout_of(registers(width(axis) // covered), *minor_digits)


def _as_wgmma(kernel: Kernel, dot: Dot) -> Value:
    m, n = _sides(dot)
    _fix_layout(kernel, m, threads(kernel.schedule.warps, WARP), registers(2), threads(8, 4))
    _fix_layout(kernel, n, threads(4, 1), registers(2))
    b = Builder.ahead_of(dot)
    product = b.insert(gpu.Wgmma(_left_factor(kernel, dot), dot.b, b.emit(gpu.Accumulator(dot.accumulator))))
    return b.emit(gpu.WgmmaResult(product.result))


def _left_factor(kernel: Kernel, dot: Dot) -> Value:
    """An accumulator already has the layout of a left operand, so in a chain it stays in registers."""
    copy, (k,) = dot.a.defined_by(Copy), dot.over
    if not copy or {copy.rows, copy.columns} != set(axes_of(dot.a)):
        return dot.a
    if kernel.schedule.prologue_in_registers and copy.x.dtype.is_half:
        _fix_layout(kernel, k, threads(4, 1), registers(2))
    return copy.x if kernel.layouts[k] else dot.a


def _warps_across(dots: list[Dot], warps: int, has_prologue: bool) -> int:
    """How many warps divide N. Square warp tiles load the least, but a chain needs whole rows in a warp,
    and warps that share rows would each compute their prologue."""
    sides = [(width(m), width(n)) for m, n in dict.fromkeys(tuple(_sides(dot)) for dot in dots)]
    options = [
        across
        for across in ((1, 2, 4, 8) if len(sides) == 1 and not has_prologue else (1,))
        if warps % across == 0
        and all(m * across % (MMA_SYNC.m * warps) == n % (MMA_SYNC.n * across) == 0 for m, n in sides)
    ]
    if not options:
        raise Declined(f"the tile cannot be divided among {warps} warps in the shapes of mma.sync")
    m, n = sides[0]
    return min(options, key=lambda across: m * across / warps + n / across)


def _fence_reads(dot: Dot) -> None:
    """Threads read through the generic proxy, so no mbarrier alone keeps TMA's next write behind them."""
    if any(x.defined_by(gpu.Fetch) for x in (dot.a, dot.b)):
        Builder.ahead_of(dot).insert(gpu.Fence())


def _as_mma(kernel: Kernel, dot: Dot, warps_across: int) -> Value:
    m, n = _sides(dot)
    down = threads(kernel.schedule.warps // warps_across, WARP * warps_across)
    _fix_layout(kernel, m, down, registers(2), threads(8, 4))
    _fix_layout(kernel, n, threads(warps_across, WARP), registers(2), threads(4, 1), registers(2))
    total = Builder.ahead_of(dot).emit(gpu.Mma(_left_factor(kernel, dot), dot.b, dot.accumulator))
    _fence_reads(dot)
    return total


def _as_multiply_adds(kernel: Kernel, dot: Dot) -> Value:
    """A loop that reads 16 bytes along K from each operand and multiplies them in registers."""
    run = 16 // max(dot.a.dtype.widened.bytes, 4)
    row_threads = kernel.schedule.warps * WARP // COLUMN_THREADS
    digits = threads(row_threads, COLUMN_THREADS), threads(COLUMN_THREADS, 1)
    for axis, x, digit in zip(_sides(dot), (dot.a, dot.b), digits, strict=True):
        neighbours = math.gcd(run, width(axis) // digit.size) if gpu.shared_type(x).columns is axis else 1
        _fix_layout(kernel, axis, digit, registers(neighbours))
    (k,) = dot.over
    names = kernel.names
    step, inner = (
        fresh_symbol(f"{k}_step", width(k) // run, names),
        fresh_symbol(f"{k}_run", run, names),
    )
    gpu.declare(kernel, Axis(inner, layout_of(registers(run))))
    b = Builder(Block([dot.accumulator.type]))

    def read(x: Value) -> Value:
        row, column = (run * step + inner if axis is k else axis for axis in axes_of(x))
        return b.emit(
            gpu.Read(x, row, column, Tile(x.dtype, tuple(inner if a is k else a for a in axes_of(x))))
        )

    b.insert(Yield((b.emit(Dot(read(dot.a), read(dot.b), b.block.arguments[0])),)))
    total = Builder.ahead_of(dot).emit(For(step, b.block, (dot.accumulator,)))
    _fence_reads(dot)
    return total


def group_products(kernel: Kernel) -> None:
    """Start a product with the one before it, if it needs nothing that lies between. One wait serves both."""
    for block in dict.fromkeys(product.parent for product in kernel.body.find(gpu.Wgmma)):
        assert block is not None
        products = [op for op in block if isinstance(op, gpu.Wgmma)]
        for earlier, later in pairwise(products):
            ops = list(block)
            between = ops[ops.index(earlier) + 1 : ops.index(later)]
            ahead = backward_slice(x.op for x in later.operands).intersection(between)
            moved = [op for op in between if op in ahead]
            others = (op for op in between if not isinstance(op, gpu.WgmmaResult) or op in ahead)
            if all(op.effect is Effect.NONE and not op.declared for op in others):
                # What computes its operands goes ahead of both, as registers may not change under a product.
                for op in moved:
                    block.insert(op, _first_in_flight(earlier))
                block.insert(later, earlier.next)


def _first_in_flight(product: Op) -> Op:
    while isinstance(product.previous, gpu.Wgmma):
        product = product.previous
    return product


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
                registers_held = volume(op.axes) // (WARP * kernel.schedule.warps)
                if registers_held <= MOST_REGISTERS_LOADED_AHEAD:
                    result.parent.insert(op, result)
