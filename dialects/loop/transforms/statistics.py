"""Filling a CPU's vectors where short groups share a statistic, as the channels of a group norm do.

Once a reduction has moved to a nest of its own, its readers only load its result. Their groups can then merge
into one axis. A vector along that would gather the result, so a copy repeats it for each member of a group.
"""

from stepwell.dialects.core.index import calls_in, product, stride_along, symbols_of
from stepwell.dialects.core.ir import Block, Builder
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program, storage_of
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.transforms.axes import merge_groups
from stepwell.dialects.loop.windows import largest_load

USES_WORTH_A_COPY = 64


def spread_statistics(program: Program) -> None:
    for nest in program.body.find(Nest):
        if reusing_contractions(stages_of(nest.body)):
            continue
        _load_in_readers(nest)
        merge_groups(nest, program)
        largest = largest_load(nest.body.find(Load), program.hint)
        for stage in stages_of(nest.body):
            for load in stage.body.find(Load):
                if largest and _is_repeated(load, largest, stage, program):
                    _spread(load, stage, nest)


def _load_in_readers(nest: Nest) -> None:
    """A stage that only loads has fewer axes than its readers, and would keep theirs apart."""
    written = {storage_of(store.buffer) for store in nest.body.find(Store)}
    for read in nest.body.find(Read):
        load = read.stage.value.defined_by(Load)
        is_alone = len(list(read.stage.body)) == 2 and not read.stage.combiner
        if load and is_alone and storage_of(load.buffer) not in written:
            read.replace_with(Builder.ahead_of(read).emit(load.clone({})))
    remove_dead_stages(nest.body)


def _is_repeated(load: Load, largest: Load, stage: Stage, program: Program) -> bool:
    """Whether it is small, and divides the axis along which the nest's data is contiguous."""
    own = [axis for axis in stage.declared if axis in load.symbols]
    is_known = all(symbol in own or symbol.limit is None for symbol in load.symbols)
    divided = {axis for call in calls_in(load.offset) for axis in symbols_of(call) if axis in own}
    points, elements = (program.hint(product(a.size for a in axes)) for axes in (stage.declared, own))
    is_along_data = any(stride_along(largest.offset, axis) == 1 for axis in divided)
    is_unmasked = not (load.mask or stage.mask)
    return is_known and is_unmasked and is_along_data and USES_WORTH_A_COPY * elements <= points


def _spread(load: Load, stage: Stage, nest: Nest) -> None:
    divided = {symbol for call in calls_in(load.offset) for symbol in symbols_of(call)}
    axes = tuple(sorted((axis for axis in stage.declared if axis in load.symbols), key=divided.__contains__))
    before, body = Builder.ahead_of(nest), Builder(Block())
    type = Tensor(load.buffer.dtype, tuple(axis.size for axis in axes), on_host=load.buffer.tensor.on_host)
    copy = before.emit(Alloc(type.contiguous()))
    body.insert(Store(copy, axes, body.emit(load.clone({}))))
    before.insert(Nest(Block())).body.insert(Stage(body.block, axes))
    load.update(buffer=copy, index=axes)
