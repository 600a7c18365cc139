"""The ops that compute a product's factor, and copies of them that take several steps of a loop at once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    calls_in,
    fresh_symbol,
    recombine,
    stride_along,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Op, Value, substituted, symbols_in
from stepwell.dialects.core.masks import Bound, Mask
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import Tile
from stepwell.dialects.scalar.ops import Elementwise, ScalarBuilder
from stepwell.dialects.tile.layout import Digit, extent, layout_of
from stepwell.dialects.tile.ops import Axis, Broadcast, For, Kernel, Load, Scratch, Store


def prologue_of(x: Value, loop: For | Kernel) -> list[Op] | None:
    """The ops in `loop` that compute `x`, if they only load from the kernel's arguments and compute."""
    needed = backward_slice([x.op])
    ops = [op for op in loop.body.walk() if op in needed]
    carried = {
        value
        for each in (loop, *loop.body.find(For))
        if isinstance(each, For)
        for value in each.body.arguments
    }
    is_pure = all(
        isinstance(op, Elementwise | Broadcast)
        or (isinstance(op, Load) and not op.buffer.defined_by(Scratch))
        for op in ops
    )
    return ops if is_pure and not any(carried.intersection(op.operands) for op in ops) else None


def packs(loop: For) -> bool:
    """Whether it fills a panel. A reduction's loop may write scratch too."""
    return not loop.initial and any(store.buffer.defined_by(Scratch) for store in loop.body.find(Store))


def reads_along(ops: Iterable[Op], counter: Symbol) -> bool:
    """Whether they load neighbouring elements as the counter goes, perhaps each several times."""

    def is_unpacked(load: Load) -> bool:
        divides = any(counter in call.symbols and call.function == "//" for call in calls_in(load.offset))
        return divides and load.buffer.dtype.bytes == 1

    loads = (op for op in ops if isinstance(op, Load))
    return any(stride_along(load.offset, counter) == 1 or is_unpacked(load) for load in loads)


def inside_loops(b: ScalarBuilder, counters: Sequence[Symbol]) -> ScalarBuilder:
    for counter in counters:
        b = ScalarBuilder(b.insert(For(counter, Block())).body)
    return b


def new_axis(kernel: Kernel, stem: str, digit: Digit) -> Symbol:
    axis = fresh_symbol(stem, extent((digit,)), kernel.names)
    kernel.body.insert(Axis(axis, layout_of(digit)), kernel.body.first)
    return axis


def _undivided(bound: Bound, axes: set[Symbol]) -> Bound:
    """The same condition. Without a division of its axes, a tile's corners show whether it holds in all."""
    for call in calls_in(bound.index):
        rest, divided = bound.index - call, axes & symbols_of(call.left)
        if (
            call.function == "//"
            and isinstance(call.right, int)
            and divided
            and not divided & symbols_of(rest)
        ):
            return Bound(call.right * rest + call.left, call.right * bound.limit)
    return bound


def over_steps(
    b: Builder,
    ops: list[Op],
    moved: Mapping[Symbol, Index],
    within: Symbol,
    inside: Mask,
    renamed: Mapping[Symbol, Symbol] = {},
) -> Value:
    """What the last op gives for several steps, along the axis `within`. Beyond `inside` any value will do.

    `moved` gives the loop's counter in terms of that axis, and old axes in terms of those `renamed`.
    """
    values, tiled = dict[Value, Value](), {within, *renamed.values()}
    for op in ops:
        fields = {
            name: substituted(getattr(op, name), renamed if name == "type" else moved)
            for name in op.indexing_fields
        }
        operands = {name: values.get(x := getattr(op, name), x) for name in op.operand_fields}
        if "type" not in fields:
            values[op.result] = b.emit(op.clone(values))
            continue
        if "mask" in fields:
            fields["mask"] = tuple(_undivided(bound, tiled) for bound in fields["mask"])
        if isinstance(op, Load):
            used = set(symbols_in(tuple(fields.values())))
            edges = (Bound(recombine(edge.index), edge.limit) for edge in fields["edges"])
            fields["edges"] = (*edges, *(edge for edge in inside if edge.symbols & tiled & used))
            fields["offset"] = recombine(fields["offset"])
        is_varying = within in symbols_in(tuple(fields.values())) or any(
            within in getattr(x.type, "axes", ()) for x in operands.values()
        )
        axes = tuple(renamed.get(axis, axis) for axis in op.result.axes)
        fields["type"] = Tile(op.result.dtype, (*axes, within) if is_varying else axes)
        values[op.result] = b.emit(replace(cast(Any, op), **fields, **operands))
    return values[ops[-1].result]


def over_strips(
    b: Builder, ops: list[Op], strips: Mapping[Symbol, Symbol], positions: Mapping[Symbol, Index]
) -> Value:
    """What the last op gives for a part of its tile. Each axis has a narrower one, and a position in that."""
    values: dict[Value, Value] = {}
    for op in ops:
        fields = {
            name: substituted(getattr(op, name), strips if name == "type" else positions)
            for name in op.indexing_fields
        }
        operands = {name: values.get(x := getattr(op, name), x) for name in op.operand_fields}
        copy = replace(cast(Any, op), **fields, **operands) if "type" in fields else op.clone(values)
        values[op.result] = b.emit(copy)
    return values[ops[-1].result]
