"""Splitting long reductions that have too few rows to fill a machine."""

from collections.abc import Iterable
from functools import partial

from stepwell.dialects.core.index import Symbol, ceil_div, is_unit_stride, product
from stepwell.dialects.core.ir import Block, Builder, Value, Yield
from stepwell.dialects.core.remarks import Estimate, Unit, remark
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import (
    CHEAP_REDUCTION,
    CHEAP_TOTAL,
    column_axis,
    reusing_contractions,
    sharing_a_loop,
    stages_behind,
)
from stepwell.dialects.loop.costs import CLEAR_GAIN, LAUNCH_CYCLES, Bounds, Timing
from stepwell.dialects.loop.dead_code import remove_dead_stages, remove_dead_stores
from stepwell.dialects.loop.fusion.driver import fuse_columns
from stepwell.dialects.loop.ops import Access, Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.transforms.parts import PART_ALIGNMENT, Parts, outer_parts, split_in_parts
from stepwell.dialects.targets.gpu import CACHE_LINE_BYTES

ENOUGH_BLOCKS, FEWEST_PARTS = 512, 4
FEWEST_PARTS_OF_A_SPAN = 16
"""Only the few parts that a span reaches have any work."""
WORTH_SPLITTING, POINTS_IN_A_PART = 32768, 2048
ROWS_IN_A_BLOCK = 32
"""If rows are neighbours in memory, a block must take about this many to load whole sectors."""
BYTES_FOR_A_LINE = 16 << 20
ELEMENTS_IN_A_BLOCK = 4096
REPEATED_BYTES = 4 << 20
"""The L2 cache delivers about so many in the time of a launch."""
FEWEST_ROWS_IN_A_PART = 8
"""Each part of a column sum stores a row of float32, so shorter parts would add too much traffic."""
BLOCKS_ON_A_CPU = 64


def split_reductions(program: Program, timing: Timing | None = None) -> None:
    """Without a cost model, a reduction is split if it is long and has few rows."""
    for nest in program.body.find(Nest):
        stages = stages_of(nest.body)
        # A lone product of a matrix and a vector is short, and another launch would cost more than it gains.
        contractions = reusing_contractions(stages)
        if contractions and (any(c.is_product for c in contractions) or not any(s.maximum for s in stages)):
            continue
        for stage in stages:
            waiting = [s for s in stages_of(nest.body) if s.reduce == stage.reduce and not s.mask]
            if stage.reduce and stage in waiting and stage is (group := sharing_a_loop(stage, waiting))[0]:
                _split_if_narrow(nest, group, program, timing)
        remove_dead_stages(nest.body)


def _size(axes: Iterable[Symbol], program: Program) -> int:
    return max(program.hint(product(axis.size for axis in axes)), 1)


def _split_if_narrow(nest: Nest, group: list[Stage], program: Program, timing: Timing | None) -> None:
    size, stage = partial(_size, program=program), group[0]
    axis = max(stage.reduce, key=lambda axis: size([axis]))
    loads = [load for source in (*stages_behind(stage.body), stage) for load in source.body.find(Load)]
    largest = max(loads, key=lambda load: program.hint(load.buffer.tensor.numel), default=None)
    contiguous = [a for a in stage.declared if largest and is_unit_stride(largest.offset, a)]
    # A short contiguous axis is better reduced last, as it can then join the rows that it lies between.
    kept = [a for a in contiguous if a in stage.reduce and a is not axis and size([a]) < 4 * ROWS_IN_A_BLOCK]
    rows = size([*stage.parallel, *kept])
    blocks, width = rows, ROWS_IN_A_BLOCK
    if largest and set(contiguous) & {*stage.parallel, *kept}:
        if timing and not reusing_contractions(group):
            width = _columns_in_a_block(largest.buffer, program)
        blocks = ceil_div(rows, width)
    points = max(size(member.declared) for member in group) // blocks
    fewest = FEWEST_PARTS_OF_A_SPAN if stage.stop else FEWEST_PARTS
    wanted = min(max(ENOUGH_BLOCKS // blocks, fewest), points // POINTS_IN_A_PART)
    parts = Parts(min(wanted, size([axis]) // PART_ALIGNMENT), PART_ALIGNMENT)
    outer = [a for a in stage.reduce if a not in contiguous]
    if 2 * parts.number < min(wanted, size(outer)):
        axis, more, parts = outer_parts(outer, wanted, program)
        kept = [*more, *(other for other in kept if other is not axis)]
    if parts.number < 2 or blocks > ENOUGH_BLOCKS:
        return
    estimates = _estimates(timing(nest), nest, stage) if timing else {}
    if estimates:
        is_worth_it = CLEAR_GAIN * estimates["in parts"].amount < estimates["whole"].amount
    else:
        is_worth_it = blocks * FEWEST_PARTS <= ENOUGH_BLOCKS and points >= WORTH_SPLITTING
    verdict = "is split" if is_worth_it else "stays whole"
    reason = f"a reduction of about {blocks} blocks with {points} points each {verdict}"
    remark("weighed", nest, reason=reason, estimates=estimates)
    if is_worth_it:
        split_in_parts(nest, group, axis, kept, parts, program)
        remove_dead_stages(nest.body)
        _finish_apart(nest, axis, program)


def _columns_in_a_block(buffer: Value, program: Program) -> int:
    """A GPU reads whole cache lines much faster than parts of them. That needs more parts, whose adding up
    only a large input repays."""
    size = program.hint(buffer.tensor.numel) * buffer.dtype.bytes
    lines = min(size // BYTES_FOR_A_LINE, 2)
    return max(lines * CACHE_LINE_BYTES // buffer.dtype.bytes, ROWS_IN_A_BLOCK)


def _estimates(bounds: Bounds, nest: Nest, reduction: Stage) -> dict[str, Estimate]:
    """What waits for the result must pass over the input again, which is about half as much again."""
    waiting = (stage for stage in stages_of(nest.body) if reduction in stages_behind(stage.body))
    passes = 2 if any(set(reduction.reduce) <= set(stage.declared) for stage in waiting) else 1
    in_parts = (1 + passes) / 2 * bounds.cycles_if_spread + passes * LAUNCH_CYCLES
    return {"whole": Estimate(bounds.cycles, Unit.CYCLES), "in parts": Estimate(in_parts, Unit.CYCLES)}


def _finish_apart(nest: Nest, axis: Symbol, program: Program) -> None:
    """Combine the parts in a nest of their own, where each block along `axis` would otherwise do so again."""
    stages = stages_of(nest.body)
    late = [s for s in stages if any(axis in each.declared for each in (s, *stages_behind(s.body)))]
    early = [stage for stage in stages if stage not in late]
    needed = {read.stage for stage in late for read in stage.body.find(Read)}
    results = [s for s in early if s in needed and any(each.reduce for each in (s, *stages_behind(s.body)))]
    if not results or not _is_dear_to_repeat(early, late, program):
        return
    before, first, copies = Builder.ahead_of(nest), Nest(Block()), dict[Value, Value]()
    for stage in early:
        first.body.insert(stage.clone(copies))
    on_host = any(load.buffer.tensor.on_host for load in first.body.find(Load))
    for stage in results:
        type = Tensor(stage.result.dtype, tuple(a.size for a in stage.parallel), on_host=on_host)
        buffer, sink = before.emit(Alloc(type.contiguous())), Builder(Block())
        sink.insert(Store(buffer, stage.parallel, sink.emit(Read(copies[stage.result]))))
        first.body.insert(Stage(sink.block, stage.parallel))
        for op in reversed(list(stage.body)):
            op.erase()
        body = Builder(stage.body)
        body.insert(Yield((body.emit(Load(buffer, stage.parallel)),)))
        stage.update(reduce=(), combiner=None, initial=None)
    for stage in early:
        if stage.effects:
            stage.erase()
    remove_dead_stages(before.insert(first).body)
    remark("split", first, nest, reason="the first combines partial results, so that not every block does")
    remove_dead_stages(nest.body)


def _is_dear_to_repeat(early: list[Stage], late: list[Stage], program: Program) -> bool:
    size = partial(_size, program=program)
    combining = [stage for stage in early if stage.reduce]
    rows, accesses = combining[0].parallel, [access for s in late for access in s.body.find(Access)]
    largest = max(accesses, key=lambda access: program.hint(access.buffer.tensor.numel))
    rows_in_a_block = ROWS_IN_A_BLOCK if any(is_unit_stride(largest.offset, row) for row in rows) else 1
    blocks = max(size(stage.declared) for stage in late) // ELEMENTS_IN_A_BLOCK
    row_bytes = sum(size(stage.reduce) * stage.result.dtype.bytes for stage in combining)
    is_long = any(size(s.reduce) > (CHEAP_REDUCTION if s.parallel else CHEAP_TOTAL) for s in combining)
    return is_long or blocks * rows_in_a_block * row_bytes > REPEATED_BYTES


def sum_columns_beside_rows(program: Program, blocks: int = BLOCKS_ON_A_CPU) -> None:
    """Each block then takes some whole rows, and adds up its share of each column on the way."""
    fuse_columns(program)
    for nest in program.body.find(Nest):
        stages = stages_of(nest.body)
        reduced = list(dict.fromkeys(stage.reduce for stage in stages if stage.reduce))
        axes = {axis for stage in stages for axis in stage.declared}
        if (
            len(axes) == 2
            and set(reduced) == {(axis,) for axis in axes}
            and (column := column_axis(stages, axes))
        ):
            (row,) = axes - {column}
            sums = [stage for stage in stages if (stage.parallel, stage.reduce) == ((column,), (row,))]
            count = min(blocks, program.hint(row.size) // FEWEST_ROWS_IN_A_PART)
            if count > 1 and sums and not any(stage.mask or stage.maximum for stage in stages):
                split_in_parts(nest, sums, row, [], Parts(count, FEWEST_ROWS_IN_A_PART // 2), program)
                remove_dead_stages(nest.body)
    remove_dead_stores(program)
