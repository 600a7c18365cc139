"""Joining independent nests of unequal sizes, to save launches."""

import math
from collections import defaultdict
from collections.abc import Iterable

from stepwell.dialects.core.function import Function
from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, stride_along
from stepwell.dialects.core.ir import Value
from stepwell.dialects.loop.analysis import axes_behind, reusing_contractions
from stepwell.dialects.loop.fusion.legality import SMALL_KERNEL, check_independent
from stepwell.dialects.loop.fusion.moves import (
    Move,
    Refusal,
    Summary,
    digits_in,
    flat_position,
    volume,
    within,
)
from stepwell.dialects.loop.ops import Nest
from stepwell.dialects.scalar.ops import Check

MOST_WEIGHTS = 48 << 10
"""The elements of its matrices that one block can hold in registers."""
MOST_PROJECTIONS = 6


def _axes_of(nest: Summary) -> tuple[tuple[Symbol, ...], tuple[Symbol, ...]]:
    """Those of its rows, and those that it reduces."""
    inner = tuple(axis for axis in nest.axes if any(axis in stage.reduce for stage in nest.stages))
    return tuple(axis for axis in nest.axes if axis not in inner), inner


def _fixed(axes: Iterable[Symbol]) -> int:
    """Their points, or 0 if that number is symbolic."""
    return points if isinstance(points := volume(axes), int) else 0


def is_small(nest: Summary) -> bool:
    return 0 < _fixed(nest.axes) <= 2 * SMALL_KERNEL and not nest.contracts


def plan_side_by_side(first: Summary, second: Summary, program: Function) -> Move:
    """The nest with fewer rows runs in the other's first ones."""
    mover, host = sorted((second, first), key=lambda nest: _fixed(_axes_of(nest)[0]))
    (rows, inner), (domain, theirs) = _axes_of(mover), _axes_of(host)
    is_regular = all(
        set(_axes_of(nest)[0]) <= set(stage.parallel) and stage.reduce in ((), _axes_of(nest)[1])
        for nest in (first, second)
        for stage in nest.stages
    )
    if not is_regular or [axis.size for axis in inner] != [axis.size for axis in theirs]:
        raise Refusal("their iteration spaces differ")
    if mover.nest.body.find(Check) or any(stage.mask or stage.stop for stage in first.stages + second.stages):
        raise Refusal("a stage cannot be left out at some points")
    if first.reads & second.writes:
        raise Refusal("one overwrites what the other still reads")
    spread = within(mover, rows, flat_position(domain), domain)
    move = Move(mover, {**spread.axes, **dict(zip(inner, theirs, strict=True))}, domain, inner, spread.mask)
    check_independent(first, second, move)
    return move


def _vector_of(nest: Summary) -> Value | None:
    """The vector by which all its reductions multiply matrices of fixed sizes, if there is one."""
    (rows, inner), found = _axes_of(nest), reusing_contractions(nest.stages)
    if len(inner) != 1 or not _fixed(nest.axes) or len(found) != sum(bool(s.combiner) for s in nest.stages):
        return None
    loads = [(each.stage, load) for each in found for load in nest.loads if load.parent is each.stage.body]
    vectors = {load.buffer for stage, load in loads if axes_behind(stage, load) == set(inner)}
    is_plain = not any(stage.mask or stage.stop or rows[0] not in stage.parallel for stage in nest.stages)
    return vectors.pop() if is_plain and len(vectors) == 1 and nest.multiplies_a_vector else None


def fold_projections(nests: list[Nest]) -> bool:
    """Give the products of one vector a common first axis. A wider one keeps the rest as a second axis.

    Says whether any vector has several.
    """
    groups = defaultdict[Value, list[Summary]](list)
    for nest in map(Summary, nests):
        if vector := _vector_of(nest):
            groups[vector].append(nest)
    for group in (group for group in groups.values() if len(group) > 1):
        common = math.gcd(*(_fixed(_axes_of(nest)[0]) for nest in group))
        if _fit_in_blocks(group, common):
            taken = {symbol.name for nest in group for op in nest.nest.body.walk() for symbol in op.declared}
            for nest in group:
                _fold(nest, common, taken)
    return any(len(group) > 1 for group in groups.values())


def _fit_in_blocks(nests: list[Summary], blocks: int) -> bool:
    """Unless rows are contiguous, a block takes many more, for whole sectors. Packed ones have no stride."""
    points = sum(_fixed(stage.declared) for nest in nests for stage in nest.stages if stage.reduce)
    strides = {stride_along(x.offset, k) for nest in nests for x in nest.loads for k in _axes_of(nest)[1]}
    return points <= MOST_WEIGHTS * blocks and strides <= {0, 1, None}


def _fold(nest: Summary, common: int, taken: set[str]) -> None:
    rows, _ = _axes_of(nest)
    shared, own = (fresh_symbol("f", size, taken) for size in (common, _fixed(rows) // common))
    domain = (shared,) if own.size == 1 else (shared, own)
    digits, values = digits_in(flat_position(domain[::-1]), rows), dict[Value, Value]()
    for stage in nest.stages:
        kept, stage.parallel = tuple(axis for axis in stage.parallel if axis not in rows), ()
        nest.nest.body.insert(stage.clone(values, digits)).run_over(domain + kept)
    for stage in reversed(nest.stages):
        stage.erase()


def plan_projections(first: Summary, second: Summary, program: Function) -> Move:
    if not (vector := _vector_of(first)) or vector is not _vector_of(second):
        raise Refusal("they share no factor")
    if len(reusing_contractions(first.stages + second.stages)) > MOST_PROJECTIONS:
        raise Refusal("the accumulators would not fit in registers")
    ours, theirs = ((rows[0], *inner) for rows, inner in map(_axes_of, (first, second)))
    if [axis.size for axis in ours] != [axis.size for axis in theirs]:
        raise Refusal("their iteration spaces differ")
    if (first.axes[2:] or second.axes[2:]) and not _fit_in_blocks([first, second], _fixed(ours[:1])):
        raise Refusal("the operands would not fit in registers")
    axes: dict[Symbol, Index] = dict(zip(theirs, ours, strict=True))
    taken = {symbol.name for op in (*first.stages, *first.ops) for symbol in op.declared}
    move = Move(second, {axis: fresh_symbol("f", axis.size, taken) for axis in second.axes} | axes)
    check_independent(first, second, move)
    return move
