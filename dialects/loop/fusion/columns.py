"""Summing a product's columns in its epilogue, as for the statistics of a batch norm or a bias's gradient.

Each output tile leaves one row of partial sums, so the old nest adds those up and reads no large tensor.
"""

from collections.abc import Collection, Iterator, Sequence

from stepwell.dialects.core.index import Index, Symbol, ceil_div, fresh_symbol, product, symbols_of
from stepwell.dialects.core.ir import Block, Builder, Op, Value, Yield
from stepwell.dialects.core.remarks import Estimate, Unit, remark
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Alloc, Program, storage_of
from stepwell.dialects.loop.analysis import reusing_contractions, stages_behind
from stepwell.dialects.loop.costs import Timing
from stepwell.dialects.loop.dead_code import remove_dead_stages, remove_dead_stores
from stepwell.dialects.loop.fusion.legality import MOST_BUFFERS, MOST_OPS
from stepwell.dialects.loop.fusion.moves import Refusal, Summary, digits_of
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, nests_by_segment
from stepwell.dialects.loop.product_costs import SUMMED_ROWS
from stepwell.dialects.loop.windows import as_window
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Bind, Check
from stepwell.dialects.targets.gpu import Gpu


def sum_columns_in_epilogues(program: Program, gpu: Gpu, timing: Timing) -> None:
    for nests, _ in list(nests_by_segment(program)):
        writers: dict[Value, int] = {}
        for position, nest in enumerate(nests):
            reader = Summary(nest)
            if sums := _column_sums(reader):
                stages = [*stages_behind(op for stage in sums for op in stage.body), *sums]
                loaded = {storage_of(load.buffer) for stage in stages for load in stage.body.find(Load)}
                # Whatever else the sums read is ready when the last of their producers starts.
                last = max((writers[buffer] for buffer in loaded if buffer in writers), default=None)
                if last is not None and (producer := Summary(nests[last])).contracts:
                    try:
                        _join(producer, reader, sums, stages, program, gpu, timing)
                    except Refusal as refusal:
                        remark("refused", producer.nest, nest, reason=refusal)
            writers |= dict.fromkeys(reader.writes, position)
    remove_dead_stores(program)


def _column_sums(nest: Summary) -> list[Stage]:
    """The nest's reductions, if they are plain sums of columns, and nothing else passes over the rows."""
    sums = [stage for stage in nest.stages if stage.combiner]
    if not sums or len({(stage.parallel, stage.points_taken) for stage in sums}) > 1:
        return []
    first, behind = sums[0], stages_behind(op for stage in sums for op in stage.body)
    is_plain = all(s.combiner is Combiner.ADD and s.initial is None and not s.maximum for s in sums)
    others = (stage for stage in nest.stages if stage not in (*sums, *behind))
    is_alone = not any(set(first.reduce) & set(stage.declared) for stage in others)
    is_whole = len(first.parallel) == 1 and first.reduce and not (first.mask or first.stop)
    return sums if is_plain and is_alone and is_whole and not any(s.combiner for s in behind) else []


def _join(
    producer: Summary,
    reader: Summary,
    sums: list[Stage],
    stages: list[Stage],
    program: Program,
    gpu: Gpu,
    timing: Timing,
) -> None:
    loads = [load for stage in stages for load in stage.body.find(Load)]
    link = _link(producer, reader, loads, program)
    rows, axes = _lined_up(producer, link, sums[0], loads, program)
    trial = Builder.ahead_of(producer.nest).insert(producer.nest.clone({}))
    try:
        partials = _add_sums(trial, link, sums, stages, rows, axes)
        partial_bytes = sum(program.hint(each.tensor.numel) * each.dtype.bytes for each in partials)
        apart = timing(producer.nest).cycles + timing(reader.nest).cycles_if_spread
        together = timing(trial).cycles + 2 * partial_bytes / gpu.memory_bytes
        estimates = {"apart": Estimate(apart, Unit.CYCLES), "together": Estimate(together, Unit.CYCLES)}
        remark("weighed", reader.nest, reason="its sums could join a product's epilogue", estimates=estimates)
        if together >= apart:
            raise Refusal("the sums would slow the product down by more than they take alone")
    finally:
        trial.erase()
    for stage, partial in zip(sums, _add_sums(producer.nest, link, sums, stages, rows, axes), strict=True):
        _add_up(stage, partial, {axis.name for axis in reader.axes})
    remove_dead_stages(reader.nest.body)
    remark("split", producer.nest, reader.nest, reason="the product sums each tile, and the second adds up")


def _link(producer: Summary, reader: Summary, loads: Sequence[Load], program: Program) -> Store:
    """The product's store of a matrix that the sums read."""
    combining = [stage for stage in producer.stages if stage.combiner]
    products = [found for found in reusing_contractions(combining) if found.is_product]
    if len(combining) != 1 or not products or as_window(producer.stages, program.hint):
        raise Refusal("only a lone product sums its columns")
    if any(isinstance(op, Bind | Check) for op in (*producer.ops, *reader.ops)) or combining[0].stop:
        raise Refusal("what it reads depends on data")
    if (
        len(producer.ops) + len(reader.ops) > MOST_OPS
        or len(producer.reads | producer.writes | reader.reads) > MOST_BUFFERS
    ):
        raise Refusal("the kernel would be too long")
    later = set(_ops_after(producer.nest, reader.nest))
    if any(load.buffer.op in later for load in loads):
        raise Refusal("another kernel must run between them")
    read = {storage_of(load.buffer) for load in loads}
    stores = [store for store in producer.stores if storage_of(store.buffer) in read]
    if len(stores) > 1 or not (link := stores[0]).buffer.dtype.is_half:
        raise Refusal("the sums must read one result, of 16 bits")
    is_whole = digits_of(link.offset, combining[0].parallel, link.buffer) and not (link.mask or link.combiner)
    views = (load for load in loads if storage_of(load.buffer) is storage_of(link.buffer))
    if not is_whole or any(load.mask or load.buffer is not link.buffer for load in views):
        raise Refusal("the buffer between them is written or read in part")
    return link


def _ops_after(first: Op, last: Op) -> Iterator[Op]:
    op = first.next
    while op is not None and op is not last:
        yield op
        op = op.next


def _lined_up(
    producer: Summary, link: Store, first: Stage, loads: Sequence[Load], program: Program
) -> tuple[Symbol, dict[Symbol, Index]]:
    """The product's M axis, and the axes of the sums in terms of the product's."""
    (contraction,), (column,) = reusing_contractions(producer.stages), first.parallel
    offsets = {load.offset for load in loads if set(first.reduce) & symbols_of(load.offset)}
    digits = digits_of(offsets.pop(), first.declared, link.buffer) if len(offsets) == 1 else None
    is_whole = all(set(first.declared) <= symbols_of(x.offset) for x in loads if x.buffer is link.buffer)
    if digits is None or digits[column] != 1 or not is_whole:
        raise Refusal("they read no input in the same order")
    axes = {axis: link.offset // stride % axis.size for axis, stride in digits.items()}
    sides = [max(contraction.own_axes(side), key=lambda a: program.hint(a.size)) for side in (0, 1)]
    if axes[column] not in sides:
        raise Refusal("their iteration spaces differ")
    return next(side for side in sides if side is not axes[column]), axes


def _add_sums(
    nest: Nest, link: Store, sums: list[Stage], stages: list[Stage], rows: Symbol, axes: dict[Symbol, Index]
) -> list[Value]:
    """Gives the buffers of partial sums, whose last dimension is the columns."""
    result = next(store for store in nest.body.find(Store) if store.buffer is link.buffer).x.defined_by(Read)
    assert result is not None, "a whole buffer is always stored from a stage's result"
    domain, column, values = result.stage.parallel, axes[sums[0].parallel[0]], dict[Value, Value]()
    assert isinstance(column, Symbol)
    others = [axis for axis in domain if axis not in (rows, column)]
    for stage in stages:
        body = Builder(Block())
        for op in stage.body:
            if isinstance(op, Load) and op.buffer is link.buffer:
                values[op.result] = body.emit(Read(result.source))
            else:
                body.insert(op.clone(values, axes))
        copy = Stage(body.block, domain)
        copy.origin, values[stage.result] = stage.origin, nest.body.insert(copy).result
    buffers = []
    for stage in sums:
        shape = (*(axis.size for axis in others), ceil_div(rows.size, SUMMED_ROWS), column.size)
        buffers.append(Builder.ahead_of(nest).emit(Alloc(Tensor(stage.result.dtype, shape).contiguous())))
        index, sink = (*others, rows // SUMMED_ROWS, column), Builder(Block())
        term = sink.emit(Read(values[stage.result]))
        sink.insert(Store(buffers[-1], index, term, Combiner.ADD, over=rows))
        nest.body.insert(Stage(sink.block, domain))
    return buffers


def _add_up(stage: Stage, partials: Value, taken: Collection[str]) -> None:
    *counts, _ = partials.shape
    part = fresh_symbol("p", product(counts), set(taken))
    index = [part // product(counts[n + 1 :]) % count for n, count in enumerate(counts)]
    for op in reversed(list(stage.body)):
        op.erase()
    body = Builder(stage.body)
    body.insert(Yield((body.emit(Load(partials, (*index, *stage.parallel))),)))
    stage.update(reduce=(part,))
