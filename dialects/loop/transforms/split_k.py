"""Split-K: splitting long reductions and products that have too few output tiles to fill a machine.

A new nest reduces each part, and the old one then combines the parts in a fixed order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from stepwell.dialects.core.index import Index, Symbol, ceil_div, fresh_symbol, product, stride_along
from stepwell.dialects.core.ir import Block, Builder, Value, Yield
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import (
    Contraction,
    as_contraction,
    reusing_contractions,
    sharing_a_loop,
    stages_behind,
)
from stepwell.dialects.loop.costs import STORED_BYTES, ProductSize
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.fusion.driver import fuse_with_readers
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.transforms.axes import merge_axes_of
from stepwell.dialects.scalar.ops import Bind, ScalarBuilder

ENOUGH_BLOCKS = 512
WORTH_SPLITTING, POINTS_IN_A_PART = 32768, 2048
ROWS_IN_A_BLOCK = 32
"""If rows are neighbours in memory, a block must take about this many to load whole sectors."""
PRODUCT_TILE = 128
SHORTEST_K, LAUNCH_CYCLES = 256, 3200
PART_ALIGNMENT, MOST_PARTS = 64, 16


class _Parts(NamedTuple):
    number: int
    alignment: int
    """The length of each is a multiple of this."""


def split_reductions(program: Program) -> None:
    for nest in program.body.find(Nest):
        stages = stages_of(nest.body)
        # A lone product of a matrix and a vector is short, and another launch would cost more than it gains.
        contractions = reusing_contractions(stages)
        if contractions and (any(c.is_product for c in contractions) or not any(s.maximum for s in stages)):
            continue
        for stage in stages:
            waiting = [other for other in stages if other.reduce == stage.reduce and not other.mask]
            if stage.reduce and stage in waiting and stage is (group := sharing_a_loop(stage, waiting))[0]:
                _split_if_narrow(nest, group, program)
        remove_dead_stages(nest.body)


def _split_if_narrow(nest: Nest, group: list[Stage], program: Program) -> None:
    def size(axes: Sequence[Symbol]) -> int:
        return max(program.hint(product(axis.size for axis in axes)), 1)

    stage = group[0]
    axis = max(stage.reduce, key=lambda axis: size([axis]))
    loads = [load for source in (*stages_behind(stage.body), stage) for load in source.body.find(Load)]
    largest = max(loads, key=lambda load: program.hint(load.buffer.tensor.numel), default=None)
    contiguous = [a for a in stage.declared if largest and stride_along(largest.offset, a) == 1]
    # A short contiguous axis is better reduced last, as it can then join the rows that it lies between.
    kept = [a for a in contiguous if a in stage.reduce and a is not axis and size([a]) < 4 * ROWS_IN_A_BLOCK]
    rows = size([*stage.parallel, *kept])
    blocks = ceil_div(rows, ROWS_IN_A_BLOCK) if set(contiguous) & {*stage.parallel, *kept} else rows
    points = max(size(member.declared) for member in group) // blocks
    parts = min(ENOUGH_BLOCKS // blocks, points // POINTS_IN_A_PART, size([axis]) // PART_ALIGNMENT)
    if parts >= 4 and points >= WORTH_SPLITTING:
        _split(nest, group, axis, kept, _Parts(parts, PART_ALIGNMENT), program)


def split_products(program: Program, multiprocessors: int) -> None:
    """A product of few output tiles can use more multiprocessors if each takes a part of K.

    Adding up the parts is pointwise, so it can join the next kernel, which is often a norm.
    """
    sums = set()
    for nest in program.body.find(Nest):
        group = [stage for stage in stages_of(nest.body) if stage.combiner]
        first = as_contraction(group[0]) if group else None
        if not first or not first.is_product or group[0].mask or sharing_a_loop(group[0], group) != group:
            continue
        stage = first.stage
        axis, finest = _finest_split(first, program)
        if (parts := _best_parts(first, len(group), finest.number, program, multiprocessors)) > 1:
            _split(nest, group, axis, [], finest._replace(number=parts), program)
            remove_dead_stages(nest.body)
            for each in group if axis not in stage.reduce else ():
                _unroll_sum(each)
            sums.add(nest)
    if sums:
        fuse_with_readers(program, sums)


def _finest_split(contraction: Contraction, program: Program) -> tuple[Symbol, _Parts]:
    """A sum may run over several axes, all of them short. An axis other than K needs no alignment."""
    sizes = {axis: program.hint(axis.size) for axis in contraction.stage.reduce}
    most = min(math.prod(sizes.values()) // PART_ALIGNMENT, MOST_PARTS)
    longest, tiled = max(sizes, key=sizes.__getitem__), contraction.k_axis(program.hint)
    splits = [(longest, _Parts(min(sizes[longest] // PART_ALIGNMENT, most), PART_ALIGNMENT))]
    splits += [(axis, _Parts(min(size, most), 1)) for axis, size in sizes.items() if axis is not tiled]
    return max(splits, key=lambda split: split[1].number)


def _best_parts(
    contraction: Contraction, count: int, most: int, program: Program, multiprocessors: int
) -> int:
    stage, own = contraction.stage, (contraction.own_axes(0), contraction.own_axes(1))
    shared = [axis for axis in stage.parallel if axis not in own[0] + own[1]]
    m, n, k, batch = (
        max(program.hint(product(axis.size for axis in axes)), 1) for axes in (*own, stage.reduce, shared)
    )
    if not contraction.factors[0].value.dtype.is_half and not stage.tf32:
        tiles = count * batch * ceil_div(m, PRODUCT_TILE) * ceil_div(n, PRODUCT_TILE)
        return min(multiprocessors // tiles, most)

    def cycles(parts: int) -> float:
        k_in_halves = 2 * k if stage.tf32 else k
        size = ProductSize(m, n, k_in_halves // parts, batch * parts, count, stage.precise)
        if parts == 1:
            return size.least_cycles(multiprocessors)
        read_back = parts * m * n * batch * count * 4 / (STORED_BYTES * multiprocessors)
        return replace(size, stored_bytes=4 * count).least_cycles(multiprocessors) + read_back + LAUNCH_CYCLES

    return min(range(1, max(min(most, k // SHORTEST_K), 1) + 1), key=cycles)


def _unroll_sum(stage: Stage) -> None:
    (part,), (load, end) = stage.reduce, stage.body
    assert isinstance(part.size, int)
    b = ScalarBuilder.ahead_of(load)
    terms = [b.emit(load.clone({}, {part: n})) for n in range(part.size)]
    end.update(values=(reduce(partial(b.apply, "add"), terms),))
    load.erase()
    stage.update(reduce=(), combiner=None)


def _split(
    nest: Nest, group: list[Stage], axis: Symbol, kept: list[Symbol], parts: _Parts, program: Program
) -> None:
    """The first nest leaves a partial result for each part of `axis` and each position of the `kept` axes."""
    sources = [s for s in stages_behind(op for stage in group for op in stage.body) if s not in group]
    if any({axis, *kept} & set(source.reduce) for source in sources):
        return
    taken = {symbol.name for op in nest.body.walk() for symbol in op.declared}
    length = ceil_div(axis.size, parts.alignment * parts.number) * parts.alignment
    count = ceil_div(axis.size, length) if isinstance(length, int) else parts.number
    part, step, each_part = (fresh_symbol("p", size, taken) for size in (count, length, count))
    each_kept = [fresh_symbol("p", other.size, taken) for other in kept]
    before = Builder.ahead_of(nest)
    first = Nest(Block())
    copies = _reduce_parts(
        first, [s for s in stages_of(nest.body) if s in sources or s in group], axis, kept, part, step
    )
    stores = nest.body.find(Store)
    on_host = any(store.buffer.tensor.on_host for store in stores) or any(
        load.buffer.tensor.on_host for load in first.body.find(Load)
    )
    loads: dict[Stage, tuple[Value, tuple[Index, ...]]] = {}
    for stage in group:
        rows = sorted(
            stage.parallel, key=lambda row: any(stride_along(store.offset, row) == 1 for store in stores)
        )
        index = (part, *rows, *kept)
        type = Tensor(stage.result.dtype, tuple(a.size for a in index), on_host=on_host)
        partials, sink = before.emit(Alloc(type.contiguous())), Builder(Block())
        sink.insert(Store(partials, index, sink.emit(Read(copies[stage.result]))))
        first.body.insert(Stage(sink.block, index))
        loads[stage] = partials, (each_part, *rows, *each_kept)
    merge_axes_of(before.insert(first), program)
    for stage in group:
        _combine_parts(stage, group[0], loads)
        stage.update(reduce=(each_part, *each_kept), maximum=None, rate=1.0, tf32=False, precise=False)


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
            if isinstance(op, Bind) or (isinstance(op, Load) and step in op.symbols):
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
