"""Split-K: splitting products that have too few output tiles to fill a GPU."""

import math
from dataclasses import replace
from functools import partial, reduce

from stepwell.dialects.core.index import Symbol, ceil_div, product
from stepwell.dialects.core.remarks import Estimate, Unit, remark
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.analysis import (
    Contraction,
    as_contraction,
    sharing_a_loop,
)
from stepwell.dialects.loop.compressed import DECODED_COLUMNS, DECODING_WARPGROUPS, STEP, compressed_axis
from stepwell.dialects.loop.costs import LAUNCH_CYCLES
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.fusion.driver import fuse_with_readers
from stepwell.dialects.loop.ops import Load, Nest, Stage, Store, stages_of
from stepwell.dialects.loop.product_costs import STEP as PRODUCT_STEP
from stepwell.dialects.loop.product_costs import ProductSize, Side, is_plain, least_cycles
from stepwell.dialects.loop.transforms.parts import PART_ALIGNMENT, Parts, split_in_parts
from stepwell.dialects.loop.windows import as_window
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.targets.gpu import WGMMA, Gpu

PRODUCT_TILE = 128
SHORTEST_K, LONG_PART = 256, 1024
"""The least K in a part, and the least if there are more than `MOST_PARTS`."""
MOST_PARTS = 16
"""So many can be added up by the kernel that reads the result. More get a reduction of their own."""
SHORTEST_DECODED = 512
"""The least K in a part of a product with a compressed factor."""


def split_products(program: Program, gpu: Gpu) -> None:
    """A product of few output tiles can use more multiprocessors if each takes a part of K.

    Adding up the parts is pointwise, so it can join the next kernel, which is often a norm.
    """
    sums, multiprocessors = set(), gpu.multiprocessors
    for nest in program.body.find(Nest):
        group = [stage for stage in stages_of(nest.body) if stage.combiner]
        first = as_contraction(group[0]) if group else None
        if not first or not first.is_product or group[0].mask or sharing_a_loop(group[0], group) != group:
            continue
        if as_window(stages_of(nest.body), program.hint) or any(s.over for s in nest.body.find(Store)):
            continue
        stage = first.stage
        axis, parts = _finest_split(first, program, multiprocessors)
        if (rows := compressed_axis(group, program.hint)) and stage.reduce == (axis,):
            parts = _parts_to_decode(first, rows, len(group), program, multiprocessors)
        else:
            number = _best_parts(first, len(group), parts.number, program, gpu)
            parts = parts._replace(number=number)
        if parts.number > 1:
            split_in_parts(nest, group, axis, [], parts, program)
            remove_dead_stages(nest.body)
            if axis not in stage.reduce and parts.number <= MOST_PARTS:
                for each in group:
                    _unroll_sum(each)
                sums.add(nest)
    if sums:
        fuse_with_readers(program, sums)


def _finest_split(contraction: Contraction, program: Program, multiprocessors: int) -> tuple[Symbol, Parts]:
    """A sum may run over several axes, all of them short. An axis other than K needs no alignment."""
    sizes = {axis: program.hint(axis.size) for axis in contraction.stage.reduce}
    most = min(math.prod(sizes.values()) // PART_ALIGNMENT, multiprocessors)
    longest, tiled = max(sizes, key=sizes.__getitem__), contraction.k_axis(program.hint)
    splits = [(longest, Parts(min(sizes[longest] // PART_ALIGNMENT, most), PART_ALIGNMENT))]
    splits += [(axis, Parts(min(size, most), 1)) for axis, size in sizes.items() if axis is not tiled]
    return max(splits, key=lambda split: split[1].number)


def _parts_to_decode(
    contraction: Contraction, rows: Symbol, count: int, program: Program, multiprocessors: int
) -> Parts:
    """Decoding is work for every multiprocessor. Equal parts are best, as they need no mask."""
    stage, side = contraction.stage, 1 if rows in contraction.own_axes(0) else 0
    columns, points, k = (
        max(program.hint(product(axis.size for axis in axes)), 1)
        for axes in (contraction.own_axes(side), stage.parallel, stage.reduce)
    )
    accumulators = 2 * count if stage.precise else count
    warpgroups = ceil_div(points, columns * WGMMA.m) * ceil_div(accumulators * columns, DECODED_COLUMNS)
    most = min(DECODING_WARPGROUPS * multiprocessors // warpgroups, k // SHORTEST_DECODED, MOST_PARTS)
    step, fewest = (STEP, 0) if stage.precise else (SHORTEST_K, most // 2)
    even = (n for n in range(most, fewest, -1) if k % (n * step) == 0)
    return Parts(next(even, most), step)


def _best_parts(contraction: Contraction, count: int, most: int, program: Program, gpu: Gpu) -> int:
    stage, own = contraction.stage, (contraction.own_axes(0), contraction.own_axes(1))
    shared = [axis for axis in stage.parallel if axis not in own[0] + own[1]]
    m, n, k, batch = (
        max(program.hint(product(axis.size for axis in axes)), 1) for axes in (*own, stage.reduce, shared)
    )
    nest, multiprocessors = next(stage.ancestors()), gpu.multiprocessors
    assert isinstance(nest, Nest)
    element_bytes = contraction.factors[0].value.dtype.bytes
    if element_bytes > 2 and not stage.tf32:
        tiles = count * batch * ceil_div(m, PRODUCT_TILE) * ceil_div(n, PRODUCT_TILE)
        remark("weighed", nest, reason=f"{tiles} output tiles are to fill {multiprocessors} multiprocessors")
        return min(multiprocessors // tiles, most, max(MOST_PARTS, k // LONG_PART))

    longest = (max(axes, key=lambda axis: program.hint(axis.size)) for axes in own)
    rows, columns = (Side.of(contraction, axis, n) for axis, n in zip(longest, (m, n), strict=True))

    operands = {load.buffer for each in stages_of(nest.body) if each.reduce for load in each.body.find(Load)}
    operand_bytes = sum(program.hint(buffer.tensor.numel) * buffer.dtype.bytes for buffer in operands)
    tiled_bytes = program.hint(contraction.k_axis(program.hint).size) * element_bytes

    whole = ProductSize(
        rows,
        columns,
        k * element_bytes // 2,
        batch,
        count,
        gpu,
        stage.precise,
        bytes=operand_bytes,
        steps=max(ceil_div(tiled_bytes, 2 * PRODUCT_STEP), 1),
        is_plain=is_plain(stages_of(nest.body)),
    )

    def adding_up(parts: int) -> float:
        launches = 1 if parts <= MOST_PARTS else 2
        return parts * m * n * batch * count * 4 / gpu.memory_bytes / 2 + launches * LAUNCH_CYCLES

    def cycles(parts: int) -> float:
        steps = ceil_div(whole.steps, parts)
        split = replace(whole, k=whole.k // parts, batch=batch * parts, stored_bytes=4 * count, steps=steps)
        return least_cycles(whole) if parts == 1 else least_cycles(split) + adding_up(parts)

    few = range(1, max(min(most, k // SHORTEST_K, MOST_PARTS), 1) + 1)
    # Beyond those, only as many as give each of a few tiles its share of the machine.
    many = {
        min(multiprocessors // tiles, most, k // LONG_PART)
        for tiles in range(1, multiprocessors // MOST_PARTS)
    }
    costs = {1: cycles(1)}
    for parts in (*few[1:], *sorted(n for n in many if n > MOST_PARTS)):
        if parts == 2 or whole.multiplying_cycles + adding_up(parts) < min(costs.values()):
            costs[parts] = cycles(parts)
    best = min(costs, key=costs.__getitem__)
    estimates = {_described(parts): Estimate(cost, Unit.CYCLES) for parts, cost in costs.items()}
    remark("weighed", nest, reason=f"a K of {k} is cheapest {_described(best)}", estimates=estimates)
    return best


def _described(parts: int) -> str:
    return "whole" if parts == 1 else f"in {parts} parts"


def _unroll_sum(stage: Stage) -> None:
    (part,), (load, end) = stage.reduce, stage.body
    assert isinstance(part.size, int)
    b = ScalarBuilder.ahead_of(load)
    terms = [b.emit(load.clone({}, {part: n})) for n in range(part.size)]
    end.update(values=(reduce(partial(b.apply, "add"), terms),))
    load.erase()
    stage.update(reduce=(), combiner=None)
