"""Reducing in parts. A new nest reduces each part, and the old one then combines them in a fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

from stepwell.dialects.core.index import Index, Symbol, ceil_div, fresh_symbol, is_unit_stride, stride_along
from stepwell.dialects.core.ir import Block, Builder, Value, Yield, substituted
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import MIN_CONTIGUOUS, stages_behind
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.transforms.axes import merge_axes_of
from stepwell.dialects.scalar.ops import Bind, Check, ScalarBuilder

PART_ALIGNMENT = 64


class Parts(NamedTuple):
    number: int
    alignment: int
    """The length of each is a multiple of this."""


def outer_parts(axes: Sequence[Symbol], wanted: int, program: Program) -> tuple[Symbol, list[Symbol], Parts]:
    """About so many parts of a sum over several short axes, which are given outermost first.

    Gives the axis to split, and those before it, of which each position is a part of its own.
    """
    kept: list[Symbol] = []
    for axis in axes:
        size = max(program.hint(axis.size), 1)
        if wanted < 2 * size or axis is axes[-1]:
            break
        kept, wanted = [*kept, axis], wanted // size
    return axis, kept, Parts(evenly(min(wanted, size), size), 1)


def evenly(number: int, size: int) -> int:
    """Up to that number of parts, and if possible of equal length, so that they need no mask."""
    return next((n for n in range(number, number // 2, -1) if size % n == 0), number)


def split_in_parts(
    nest: Nest, group: list[Stage], axis: Symbol, kept: list[Symbol], parts: Parts, program: Program
) -> None:
    """The first nest leaves a partial result for each part of `axis` and each position of the `kept` axes.

    It also takes over the stores along `axis` that need no such result.
    """

    def sources_of(stages: list[Stage]) -> list[Stage]:
        return [s for s in stages_behind(op for stage in stages for op in stage.body) if s not in stages]

    def waits(stages: list[Stage]) -> bool:
        return any({axis, *kept} & set(source.reduce) for source in sources_of(stages))

    if waits(group):
        return
    sinks = [s for s in stages_of(nest.body) if s.effects and axis in s.parallel and not s.body.find(Check)]
    sinks = [sink for sink in sinks if not waits([sink])]
    moved = {*group, *group[0].span_stages, *sinks, *sources_of([*group, *sinks])}
    taken = {symbol.name for op in nest.body.walk() for symbol in op.declared}
    length = ceil_div(axis.size, parts.alignment * parts.number) * parts.alignment
    count = ceil_div(axis.size, length) if isinstance(length, int) else parts.number
    part, step, each_part = (fresh_symbol("p", size, taken) for size in (count, length, count))
    each_kept = [fresh_symbol("p", other.size, taken) for other in kept]
    before = Builder.ahead_of(nest)
    first = Nest(Block())
    copies = _reduce_parts(first, [s for s in stages_of(nest.body) if s in moved], axis, kept, part, step)
    stores = nest.body.find(Store)
    on_host = any(store.buffer.tensor.on_host for store in stores) or any(
        load.buffer.tensor.on_host for load in first.body.find(Load)
    )
    loads: dict[Stage, tuple[Value, tuple[Index, ...]]] = {}
    outer = [a for a in kept if not any(is_unit_stride(load.offset, a) for load in first.body.find(Load))]
    for stage in group:
        # The results lie as they will be stored, unless that would leave their rows too short.
        long = [row for row in stage.parallel if program.hint(row.size) >= MIN_CONTIGUOUS]
        last = [row for row in long if any(stride_along(store.offset, row) == 1 for store in stores)]
        rows = sorted(stage.parallel, key=last.__contains__)
        index = (part, *outer, *rows, *(other for other in kept if other not in outer))
        type = Tensor(stage.result.dtype, tuple(a.size for a in index), on_host=on_host)
        partials, sink = before.emit(Alloc(type.contiguous())), Builder(Block())
        sink.insert(Store(partials, index, sink.emit(Read(copies[stage.result]))))
        first.body.insert(Stage(sink.block, index))
        loads[stage] = (
            partials,
            substituted(index, {part: each_part, **dict(zip(kept, each_kept, strict=True))}),
        )
    for taken_over in sinks:
        taken_over.erase()
    merge_axes_of(before.insert(first), program)
    remark("split", first, nest, reason=f"the first reduces in {count} parts, and the second combines them")
    for stage in group:
        _combine_parts(stage, group[0], loads)
        stage.update(reduce=(each_part, *each_kept), maximum=None, rate=1.0, tf32=False, precise=False)
        stage.update(start=None, stop=None, position=0, granule=1, of_bytes=False)


def _reduce_parts(
    nest: Nest, stages: list[Stage], axis: Symbol, kept: list[Symbol], part: Symbol, step: Symbol
) -> dict[Value, Value]:
    position = part * step.size + step
    inside = needed([Bound(position, axis.size)])
    copies: dict[Value, Value] = {}
    for stage in stages:
        parallel, reduce = stage.parallel, stage.reduce
        if axis in stage.declared:
            stage.parallel = (
                part,
                *(step if a is axis else a for a in parallel),
                *(a for a in kept if a in reduce),
            )
            stage.reduce = tuple(step if a is axis else a for a in reduce if a not in kept)
        copy = nest.body.insert(stage.clone(copies, {axis: position}))
        stage.parallel, stage.reduce = parallel, reduce
        if axis in reduce:
            copy.mask += inside
        for op in copy.body if axis in stage.declared else ():
            if isinstance(op, Bind | Store) or (isinstance(op, Load) and step in op.symbols):
                op.mask += inside
    return copies


def _combine_parts(stage: Stage, first: Stage, loads: dict[Stage, tuple[Value, tuple[Index, ...]]]) -> None:
    for op in reversed(list(stage.body)):
        op.erase()
    b = ScalarBuilder(stage.body)
    term = b.emit(Load(*loads[stage]))
    if stage.maximum is first.result:
        # Each part was summed against its own maximum.
        gap = b.apply("sub", b.emit(Load(*loads[first])), b.emit(Read(first.result)))
        term = b.apply("mul", term, b.apply("exp2_flush", b.apply("mul", gap, stage.rate)))
    b.insert(Yield((term,)))
