"""Joining a product to a kernel that combines several parts of it, as a gate or a rotation does.

Each part becomes a product of its own over the consumer's axes. They share one factor, and so one loop.
"""

from collections.abc import Iterator
from itertools import chain

from stepwell.dialects.core.index import Index, Symbol, calls_in, fresh_symbol, product
from stepwell.dialects.core.ir import Block, Builder, Value, symbols_in
from stepwell.dialects.core.masks import needed, never_holds
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.fusion.moves import MOST_PRODUCTS, Summary, digits_of
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, is_private, nests_by_segment, stages_of
from stepwell.dialects.scalar.ops import Masked


def fuse_gates(program: Program) -> None:
    for nests, _ in nests_by_segment(program):
        for first in list(nests):
            stores = first.body.find(Store)
            if len(stores) != 1 or not (second := _only_reader(stores[0], first, nests)):
                continue
            halves = _halves(second, stores[0].buffer) if Summary(first).multiplies_a_vector else ()
            for consumer in chain([second], halves):
                if parts := _parts(stores[0], first, consumer, program):
                    remark("fused", first, second)
                    if consumer is not second:
                        for stage in reversed(stages_of(second.body)):
                            stage.erase()
                        for stage in stages_of(consumer.body):
                            second.body.insert(stage)
                    _inline(Summary(first), Summary(second), parts)
                    nests.remove(first)
                    break
                if consumer is not second:
                    consumer.erase()


def _only_reader(store: Store, first: Nest, nests: list[Nest]) -> Nest | None:
    """The nest that loads the buffer several times, if `first` could as well run just ahead of it."""
    loads = [user for user in store.buffer.users if user is not store]
    readers = {nest for load in loads for nest in load.ancestors() if isinstance(nest, Nest)}
    if (
        len(loads) < 2
        or not is_private(store.buffer)
        or len(readers) > 1
        or (second := readers.pop()) not in nests
    ):
        return None
    between, producer = nests[nests.index(first) + 1 : nests.index(second)], Summary(first)
    is_free = not any(Summary(nest).writes & producer.reads for nest in between)
    return second if is_free and all(isinstance(load, Load) for load in loads) else None


def _halves(nest: Nest, buffer: Value) -> Iterator[Nest]:
    """Copies of a nest that work on two points at once, so that it may load the buffer at even steps.

    A rotary embedding pairs each element with its neighbour, or with one in the other half of its head.
    """
    summary = Summary(nest)
    loads = [load for load in summary.loads if load.buffer is buffer]
    uneven = set(symbols_in(tuple((load.mask, *calls_in(load.offset)) for load in loads)))
    taken = {symbol.name for op in nest.body.walk() for symbol in op.declared}
    for axis in summary.axes if summary.is_pointwise else ():
        if axis in uneven and isinstance(axis.size, int) and axis.size % 2 == 0 and axis.size > 2:
            half = fresh_symbol("h", axis.size // 2, taken)
            domain = tuple(half if each is axis else each for each in summary.axes)
            for points in ((half, half + half.size), (2 * half, 2 * half + 1)):
                copy = Nest(Block())
                for point in points:
                    bound = {s: fresh_symbol("t", s.limit, taken) for op in summary.ops for s in op.declared}
                    values: dict[Value, Value] = {}
                    for stage in summary.stages:
                        parallel, stage.parallel = stage.parallel, ()
                        copy.body.insert(stage.clone(values, {axis: point} | bound)).run_over(domain)
                        stage.parallel = parallel
                _settle_masks(copy)
                yield copy


def _settle_masks(nest: Nest) -> None:
    for op in list(nest.body.walk()):
        if isinstance(op, Masked) and never_holds(op.mask):
            op.replace_with(op.otherwise)
        elif isinstance(op, Masked | Load):
            op.mask = needed(op.mask)
    remove_dead_stages(nest.body)


def _parts(store: Store, first: Nest, second: Nest, program: Program) -> dict[Load, dict[Symbol, Index]]:
    """For each load of what `first` stores, the point of `first` that it reads. Empty if they cannot join."""
    producer, consumer = Summary(first), Summary(second)
    loads = [load for load in consumer.loads if load.buffer is store.buffer]
    combining = [stage for stage in producer.stages if stage.combiner]
    count, sink = len({load.offset for load in loads}), next(store.ancestors())
    assert isinstance(sink, Stage)
    digits = digits_of(store.offset, sink.parallel, store.buffer)
    points = product(axis.size for axis in consumer.axes)
    if not (
        len(combining) == len(reusing_contractions(combining)) == 1
        and [stage for stage in producer.stages if stage.effects] == [sink]
        and all(set(stage.parallel) == set(sink.parallel) for stage in producer.stages)
        and not (store.mask or store.combiner or digits is None)
        and consumer.is_pointwise
        and not consumer.writes & producer.reads
        and not any(load.mask for load in loads)
        and 2 <= count <= MOST_PRODUCTS
        and program.hint(points) * count <= program.hint(store.buffer.tensor.numel)
    ):
        return {}
    parts = {
        load: {axis: load.offset // stride % axis.size for axis, stride in digits.items()} for load in loads
    }
    axes = set(consumer.axes)
    is_affine = all(not any(calls_in(i)) for point in parts.values() for i in point.values()) and all(
        symbol in axes or symbol.limit is None for load in loads for symbol in load.symbols
    )
    return parts if is_affine else {}


def _inline(producer: Summary, consumer: Summary, parts: dict[Load, dict[Symbol, Index]]) -> None:
    (store,), ahead = producer.stores, Builder.ahead_of(consumer.stages[0])
    result = store.x.defined_by(Read)
    assert result is not None, "a whole buffer is always stored from a stage's result"
    taken = {symbol.name for op in (*consumer.stages, *consumer.ops) for symbol in op.declared}
    k_axes = {axis: fresh_symbol("k", axis.size, taken) for stage in producer.stages for axis in stage.reduce}
    for stage in producer.stages:
        stage.parallel = ()
    results: dict[Index, Value] = {}
    for load, point in parts.items():
        if load.offset not in results:
            bound = {s: fresh_symbol("t", s.limit, taken) for op in producer.ops for s in op.declared}
            values: dict[Value, Value] = {}
            for stage in producer.stages:
                if not stage.effects:
                    ahead.insert(stage.clone(values, point | k_axes | bound)).run_over(consumer.axes)
            results[load.offset] = values[result.source]
        load.replace_with(Builder.ahead_of(load).emit(Read(results[load.offset])))
    producer.nest.erase()
    assert store.buffer.op is not None
    store.buffer.op.erase()
    remove_dead_stages(consumer.nest.body)
