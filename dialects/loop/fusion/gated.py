"""Joining a product to a kernel that combines several parts of it, as a gated activation does.

Each part becomes a product of its own over the consumer's axes. They share one factor, and so one loop.
"""

from itertools import pairwise

from stepwell.dialects.core.index import Index, Symbol, calls_in, fresh_symbol, product
from stepwell.dialects.core.ir import Builder, Value
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.fusion.legality import MOST_PRODUCTS, Summary, digits_of
from stepwell.dialects.loop.ops import Load, Nest, Read, Stage, Store, is_private, nests_by_segment


def fuse_gates(program: Program) -> None:
    for nests, _ in nests_by_segment(program):
        for first, second in pairwise(nests):
            stores = first.body.find(Store)
            if len(stores) == 1 and (parts := _parts(stores[0], first, second, program)):
                remark("fused", first, second)
                _inline(Summary(first), Summary(second), parts)


def _parts(store: Store, first: Nest, second: Nest, program: Program) -> dict[Load, dict[Symbol, Index]]:
    """For each load of what `first` stores, the point of `first` that it reads. Empty if they cannot join."""
    loads = [user for user in store.buffer.users if isinstance(user, Load)]
    if len(loads) < 2 or not is_private(store.buffer) or len(store.buffer.users) > len(loads) + 1:
        return {}
    producer, consumer = Summary(first), Summary(second)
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
        and all(load in consumer.loads and not load.mask for load in loads)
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
