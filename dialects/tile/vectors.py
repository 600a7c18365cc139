"""The passes that fit a tile kernel to a CPU's vectors and caches."""

from itertools import takewhile

from stepwell.dialects.core.index import ceil_div, fresh_symbol, minimum, stride_along, substitute, symbols_of
from stepwell.dialects.core.ir import Block, Builder, Op, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.passes import Pass, PassManager
from stepwell.dialects.core.text import Module
from stepwell.dialects.core.types import Tile
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.tile.blocking import block_depth, new_scratch
from stepwell.dialects.tile.layout import lanes, layout_of, registers
from stepwell.dialects.tile.ops import Axis, Dot, For, Kernel, Load, Scratch, Store, width
from stepwell.dialects.tile.passes import hoist_invariants, on_kernels, simplify, split_spread_dots
from stepwell.dialects.tile.prefetching import prefetch_panels
from stepwell.dialects.tile.rolling import roll_tiles
from stepwell.dialects.tile.unrolling import unroll_products


def assign_lanes(kernel: Kernel) -> None:
    for declaration in kernel.body.find(Axis):
        count = kernel.schedule.lanes.get(declaration.axis.name, 1)
        kernel.require(width(declaration.axis) % count == 0, "a tile must be a whole number of vectors")
        declaration.layout = layout_of(registers(width(declaration.axis) // count), lanes(count))
    for op in kernel.body.walk():
        for result in op.results:
            along = [a for a in getattr(result.type, "axes", ()) if a.name in kernel.schedule.lanes]
            kernel.require(len(along) <= 1, f"a tile cannot have vectors along all of {along}")


def clamp_edges(kernel: Kernel) -> None:
    """Past an edge, load the last row again: that needs no test, unlike leaving the row out."""
    for load in kernel.body.find(Load):
        for edge in load.edges:
            (axis,) = symbols_of(edge.index) & set(load.axes)
            if axis.name not in kernel.schedule.lanes and stride_along(edge.index, axis) == 1:
                clamped = {axis: minimum(axis, edge.limit - 1 - (edge.index - axis))}
                load.offset, load.mask = substituted((load.offset, load.mask), clamped)
                load.edges = tuple(other for other in load.edges if other != edge)


def pack_operands(kernel: Kernel) -> None:
    """Copy vectors that a loop would load again and again into scratch, in the order that it loads them."""
    for load in kernel.body.find(Load):
        in_vectors = any(axis.name in kernel.schedule.lanes for axis in load.axes)
        if (
            in_vectors
            and not load.buffer.defined_by(Scratch)
            and all(isinstance(user, Dot) for user in load.result.users)
        ):
            loops = [loop for loop in load.ancestors() if isinstance(loop, For)]
            for depth, repeating in enumerate(loops[1:], 1):
                if _pack(kernel, load, loops[:depth][::-1], repeating):
                    break


def _pack(kernel: Kernel, load: Load, loops: list[For], repeating: Op) -> bool:
    counters = [loop.counter for loop in loops]
    needs = load.symbols.union(*(symbols_of(counter.size) for counter in counters)) - set(counters)

    def is_repeating(loop: Op) -> bool:
        return isinstance(loop, For) and not any(needs & {*op.declared} for op in (loop, *loop.body.walk()))

    if not is_repeating(repeating):
        return False
    *_, repeating = takewhile(is_repeating, (repeating, *repeating.ancestors()))
    if not (found := new_scratch(kernel, Tile(load.type.dtype.widened, load.axes), counters)):
        return False
    scratch, offset = found
    b = ScalarBuilder.ahead_of(repeating)
    for counter in counters[:-1]:
        b = ScalarBuilder(b.insert(For(counter, Block())).body)
    last, count = counters[-1], max(kernel.schedule.lanes.get(axis.name, 1) for axis in load.axes)
    if stride_along(load.offset, last) == 1:
        # Squares are loaded along the loop, and transposed in registers.
        names = kernel.names
        step, place = (fresh_symbol(f"{last}_pack", n, names) for n in (ceil_div(last.size, count), count))
        kernel.body.insert(Axis(place, layout_of(registers(count))), kernel.body.first)
        moved, inside = {last: count * step + place}, needed([Bound(count * step + place, last.size)])
        mask, edges = substituted(load.mask, moved), substituted(load.edges, moved) + inside
        square = Load(
            load.buffer,
            substitute(load.offset, moved),
            Tile(load.type.dtype, (*load.axes, place)),
            edges,
            mask=mask,
        )
        b = ScalarBuilder(b.insert(For(step, Block())).body)
        b.insert(Store(scratch, substitute(offset, moved), b.widen(b.emit(square)), mask=inside))
    else:
        b = ScalarBuilder(b.insert(For(last, Block())).body)
        b.insert(Store(scratch, offset, b.widen(b.emit(load.clone({})))))
    load.replace_with(Builder.ahead_of(load).emit(Load(scratch, offset, Tile(scratch.dtype, load.axes))))
    return True


PASSES = PassManager[Module](
    "cpu",
    [
        Pass("simplify-tiles", on_kernels(simplify, on_cpu=True)),
        Pass("hoist-invariants", on_kernels(hoist_invariants, on_cpu=True), after=("simplify-tiles",)),
        Pass("assign-lanes", on_kernels(assign_lanes, on_cpu=True), required=True),
        Pass(
            "split-spread-dots",
            on_kernels(split_spread_dots, on_cpu=True),
            after=("assign-lanes",),
            required=True,
        ),
        Pass("clamp-edges", on_kernels(clamp_edges, on_cpu=True), after=("simplify-tiles",)),
        Pass(
            "roll-tiles",
            on_kernels(roll_tiles, on_cpu=True),
            after=("hoist-invariants", "split-spread-dots", "clamp-edges"),
        ),
        Pass("block-depth", on_kernels(block_depth, on_cpu=True), after=("roll-tiles",)),
        Pass("pack-operands", on_kernels(pack_operands, on_cpu=True), after=("block-depth",)),
        Pass("unroll-products", on_kernels(unroll_products, on_cpu=True), after=("pack-operands",)),
        Pass("prefetch-panels", on_kernels(prefetch_panels, on_cpu=True), after=("unroll-products",)),
    ],
)
