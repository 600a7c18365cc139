"""Splitting long reductions that have too few rows to fill a machine."""

from stepwell.dialects.core.index import Bound, Symbol, ceil_div, fresh_symbol, needed, product
from stepwell.dialects.core.ir import Block, Builder, Value, Yield
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import reusing_contractions, stages_behind
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.simplify import remove_dead_stages
from stepwell.dialects.scalar.ops import Bind

ENOUGH_ROWS = 512
SHORTEST_PART = 8192


def split_reductions(program: Program) -> None:
    for nest in program.body.find(Nest):
        if reusing_contractions(stages_of(nest.body)):
            continue
        for stage in stages_of(nest.body):
            if stage.reduce and not stage.mask:
                axis = max(stage.reduce, key=lambda axis: program.hint(axis.size))
                rows, length = (
                    program.hint(product(a.size for a in axes)) for axes in (stage.parallel, stage.reduce)
                )
                parts = min(ENOUGH_ROWS // max(rows, 1), length // SHORTEST_PART, program.hint(axis.size))
                if parts >= 4:
                    _split(nest, stage, axis, parts)
        remove_dead_stages(nest.body)


def _split(nest: Nest, stage: Stage, axis: Symbol, parts: int) -> None:
    """A new nest reduces each part of `axis`, and `stage` then combines the parts in a fixed order."""
    taken = {symbol.name for op in nest.body.walk() for symbol in op.declared}
    length = ceil_div(axis.size, 64 * parts) * 64  # so that every part starts at an aligned address
    part, step, each_part = (fresh_symbol("p", size, taken) for size in (parts, length, parts))
    inside = needed([Bound(part * length + step, axis.size)])
    sources = stages_behind(stage.body)
    if any(axis in source.reduce for source in sources):
        return
    shape = (*(row.size for row in stage.parallel), parts)
    on_host = any(store.buffer.tensor.on_host for store in nest.body.find(Store))
    before = Builder.ahead_of(nest)
    partials = before.emit(Alloc(Tensor(stage.result.dtype, shape, on_host=on_host).contiguous()))

    first = before.insert(Nest(Block()))
    values: dict[Value, Value] = {}
    for source in (*sources, stage):
        original = source.parallel, source.reduce
        if axis in source.declared:
            source.parallel = (*(step if a is axis else a for a in source.parallel), part)
            source.reduce = tuple(step if a is axis else a for a in source.reduce)
        copy = first.body.insert(source.clone(values, {axis: part * length + step}))
        source.parallel, source.reduce = original
        for op in copy.body:
            if isinstance(op, Load | Bind) and axis in source.declared:
                op.mask += inside
    copy.mask = inside
    sink = Builder(Block())
    sink.insert(Store(partials, copy.parallel, sink.emit(Read(copy.result))))
    first.body.insert(Stage(sink.block, copy.parallel))

    for op in reversed(list(stage.body)):
        op.erase()
    combining = Builder(stage.body)
    combining.insert(Yield((combining.emit(Load(partials, (*stage.parallel, each_part))),)))
    stage.reduce = (each_part,)
