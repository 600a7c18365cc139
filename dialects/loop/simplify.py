"""Rewrites that make a nest smaller."""

from itertools import permutations

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    calls_in,
    fresh_symbol,
    recombine,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Value, symbols_in
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import cone
from stepwell.dialects.loop.ops import Access, Nest, Stage, Store, stages_of
from stepwell.dialects.scalar.ops import Check


def remove_dead_stores(program: Program) -> None:
    """Drop stores that nothing loads, and the stages, nests and buffers that only they needed."""
    for op in reversed(list(program.body)):
        if isinstance(op, Nest):
            for store in op.body.find(Store):
                if store.buffer.defined_by(Alloc) and all(isinstance(u, Store) for u in store.buffer.users):
                    store.erase()
            remove_dead_stages(op.body)
            if op.body.first is None:
                op.erase()
        elif isinstance(op, Alloc) and not op.result.users:
            op.erase()


def remove_dead_stages(body: Block) -> None:
    for stage in reversed(stages_of(body)):
        if not stage.effects and not any(result.users for result in stage.results):
            stage.erase()
            continue
        live = set(cone(stage, [*stage.effects, stage.body.last if stage.results else None]))
        for op in reversed(list(stage.body)):
            if op not in live and not isinstance(op, Check):
                op.erase()


def merge_axes(nest: Nest) -> None:
    """Make one axis of two that always run together, unless an address would then need a division."""
    while True:
        stages = stages_of(nest.body)
        axes = list(dict.fromkeys(axis for stage in stages for axis in stage.declared))
        if not any(_try_merging(nest, stages, outer, inner) for outer, inner in permutations(axes, 2)):
            return


def _try_merging(nest: Nest, stages: list[Stage], outer: Symbol, inner: Symbol) -> bool:
    for stage in stages:
        if any((outer in axes) != (inner in axes) for axes in (stage.parallel, stage.reduce, (stage.scan,))):
            return False
    ops = list(nest.body.walk())
    offsets = [op.offset for op in ops if isinstance(op, Access)]
    elsewhere = {s for op in ops if isinstance(op, Access | Stage) for s in symbols_in(op.mask)}
    elsewhere |= {s for op in ops if not isinstance(op, Access | Stage) for s in op.symbols}
    if {outer, inner} & elsewhere:
        return False
    merged = fresh_symbol("m", outer.size * inner.size, {symbol.name for op in ops for symbol in op.declared})
    parts: dict[Symbol, Index] = {outer: merged // inner.size, inner: merged % inner.size}
    for offset in offsets:
        if any(merged in symbols_of(call) for call in calls_in(recombine(substitute(offset, parts)))):
            return False
    values: dict[Value, Value] = {}
    for stage in stages:
        stage.parallel, stage.reduce = (
            tuple(merged if axis is inner else axis for axis in axes if axis is not outer)
            for axes in (stage.parallel, stage.reduce)
        )
        nest.body.insert(stage.clone(values, parts))
    for stage in stages:
        stage.erase()
    return True
