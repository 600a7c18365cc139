"""One forward walk that turns a graph function into a host program with a nest for each stored value."""

from collections.abc import Iterable
from functools import partial

from stepwell.dialects.core.ancestry import lowering
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Symbol, calls_in
from stepwell.dialects.core.ir import Block, Builder, Op, Value
from stepwell.dialects.core.types import Shape, Tensor
from stepwell.dialects.graph.algebra import Convolution, Matmul
from stepwell.dialects.graph.control import Loop, RunsRegion
from stepwell.dialects.graph.movement import Concat, Reshape, Scatter, View
from stepwell.dialects.graph.ops import Func, Materialize, Pack, Unpack, Update
from stepwell.dialects.graph.similarities import computed_in_attention
from stepwell.dialects.host.ops import Alias, Alloc, Call, Program, is_fresh
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.ops import Nest, Store, stages_of
from stepwell.dialects.scalar.ops import Check
from stepwell.lowering.graph_to_loop.concatenation import Part, parts_of, with_epilogues
from stepwell.lowering.graph_to_loop.control import lower_control
from stepwell.lowering.graph_to_loop.elements import Body, NestBuilder
from stepwell.lowering.graph_to_loop.stages import build_stages
from stepwell.lowering.graph_to_loop.storage import (
    is_inlinable,
    reused_operands,
    scatters_in_place,
    values_to_store,
)

PARTS_IN_A_NEST = 16


def lower_function(func: Func, on_gpu: bool) -> Program:
    return _Lowering(func, on_gpu).run()


def _tiled_dims(op: Op) -> slice:
    """A block of a depthwise convolution stays in one channel, or has a thread for each."""
    is_depthwise = isinstance(op, Convolution) and op.groups == op.result.shape[1]
    return slice(2 if is_depthwise else -2, None)


class _Lowering:
    def __init__(self, func: Func, on_gpu: bool) -> None:
        self.func, self.on_gpu = func, on_gpu
        self.host = Builder(Block(argument.type for argument in func.body.arguments))
        self.buffers = dict(zip(func.body.arguments, self.host.block.arguments, strict=True))
        self.size_names = {symbol.name for op in (func, *func.body) for symbol in op.declared}
        self.updates: list[tuple[Value, Value]] = []

    def run(self) -> Program:
        in_attention = computed_in_attention(self.func.body)
        stored = values_to_store(self.func, self.on_gpu, in_attention)
        for op in self.func.body:
            if isinstance(op, Matmul) and op.result in in_attention:
                self.make_operands_strided(op)
            elif not is_inlinable(op) or op.result in stored:
                with lowering(op):
                    self.lower(op)
        func = self.func
        return Program(
            func.label,
            self.host.block,
            func.sizes,
            func.size_hints,
            func.frozen,
            func.donated,
            func.is_region,
        )

    def lower(self, op: Op) -> None:
        match op:
            case Materialize(x, type):
                if op.result not in self.buffers:
                    parts = self.epilogues(x, type) or [Part(x, tuple)]
                    self.buffers[op.result] = self.store_parts(parts, self.host.emit(Alloc(type)))
            case Update(argument, x):
                if self.buffers.get(x) is not self.buffers[argument]:
                    # Every new value is computed before any argument is overwritten.
                    snapshot = self.copy(x, self.host.emit(Alloc(x.tensor.contiguous())))
                    self.updates.append((self.buffers[argument], snapshot))
            case Return():
                for buffer, snapshot in self.updates:
                    self.buffers[snapshot] = snapshot
                    self.copy(snapshot, buffer)
                self.host.insert(op.clone(self.buffers))
            case Call() | Alias():
                self.host.insert(op.clone(self.buffers))
            case RunsRegion():
                for result in op.results:
                    self.buffers[result] = self.host.emit(Alloc(result.tensor))
                for x, result in zip(op.initial if isinstance(op, Loop) else (), op.results, strict=False):
                    self.copy(x, self.buffers[result])
                lower_control(op, self.buffers, self.host)
            case Pack():
                self.pack(op)
            case Unpack(bundle, type, offset):
                self.buffers[op.result] = self.host.emit(Alloc(type, self.buffers[bundle], offset))
            case Check():
                self.check(op)
            case Scatter():
                self.scatter(op)
            case Concat() if (
                found := self.epilogues(op.result, op.result.tensor.contiguous())
            ) or not is_inlinable(op):
                self.buffers[op.result] = self.store_parts(found or parts_of(op), self.allocate(op.result))
            case _:
                self.make_operands_strided(op)
                nest = self.nest()
                results = zip(op.results, build_stages(op, nest), strict=True)
                for result, (index, computed) in list(results):
                    self.buffers[result] = self.allocate(result)
                    nest.store(self.buffers[result], index, computed)
                self.finish(nest)

    def nest(self) -> NestBuilder:
        return NestBuilder(self.buffers, self.size_names, self.func.hint, self.on_gpu)

    def finish(self, nest: NestBuilder) -> None:
        """A stage that stores no element is dropped, as its empty axis would leave the kernel no blocks."""
        built = self.host.insert(Nest(nest.body))
        empty = [s for s in stages_of(nest.body) if any(axis.size == 0 for axis in s.parallel) and s.effects]
        for stage in empty:
            stage.erase()
        if empty:
            remove_dead_stages(nest.body)
        if nest.body.first is None:
            built.erase()

    def allocate(self, value: Value) -> Value:
        """A buffer for `value`. If it is to be materialized, that buffer serves both."""
        for user in value.users:
            if isinstance(user, Materialize):
                self.buffers[user.result] = self.host.emit(Alloc(user.type))
                return self.buffers[user.result]
        return self.host.emit(Alloc(value.tensor.contiguous()))

    def copy(self, value: Value, buffer: Value) -> Value:
        return self.store_parts([Part(value, tuple)], buffer)

    def pack(self, op: Pack) -> None:
        """A part that this function computes is stored straight into the bundle, without a copy."""
        body = self.host.block
        bundle = self.buffers[op.result] = body.insert(Alloc(op.type), body.first).result
        for part, offset in zip(op.buffers, op.offsets, strict=True):
            buffer = self.buffers[part]
            if is_fresh(buffer) and buffer.op and not any(isinstance(user, Return) for user in part.users):
                buffer.op.update(arena=bundle, offset=offset)
            else:
                self.copy(part, self.host.emit(Alloc(part.tensor, bundle, offset)))

    def check(self, op: Check) -> None:
        nest = self.nest()
        index = nest.axes(op.condition.shape)

        def test(b: Body) -> None:
            b.insert(Check(b.element(op.condition, index), op.fault))

        nest.stage(index, test)
        self.finish(nest)

    def scatter(self, op: Scatter) -> None:
        target = self.buffers[op.x] if scatters_in_place(op) else self.copy(op.x, self.allocate(op.result))
        nest = self.nest()
        index = nest.axes(op.domain)

        def write(b: Body) -> None:
            b.insert(Store(target, b.picked(op, index), b.element(op.updates, index), op.combiner))

        nest.stage(index, write)
        self.finish(nest)
        self.buffers[op.result] = target

    def store_parts(self, parts: Iterable[Part], buffer: Value) -> Value:
        """Parts of one shape share a nest, unless a product is to take one as its epilogue."""
        alike: dict[object, list[Part]] = {}
        for part in parts:
            alike.setdefault(part if part.is_epilogue else part.value.shape, []).append(part)
        for placed in alike.values():
            for first in range(0, len(placed), PARTS_IN_A_NEST):
                nest = self.nest()
                index = nest.axes(placed[0].value.shape)
                for part in placed[first : first + PARTS_IN_A_NEST]:
                    element = nest.map(index, partial(Body.element, value=part.value, index=index))
                    nest.store(buffer, part.place(index), element)
                self.finish(nest)
        return buffer

    def epilogues(self, value: Value, type: Tensor) -> list[Part] | None:
        return with_epilogues(value, type, self.buffers, self.on_gpu)

    def make_operands_strided(self, op: Op) -> None:
        for operand in reused_operands(op):
            self.make_strided(operand, _tiled_dims(op))

    def make_strided(self, operand: Value, dims: slice) -> None:
        """Copy what a reshape views, if a contraction would otherwise need divisions to address it."""
        index: Shape = tuple(Symbol(f"d{dim}", size) for dim, size in enumerate(operand.shape))
        tiled = set(index[dims])
        value, reshaped = operand, None
        while value not in self.buffers and (view := value.defined_by(View)):
            index, value = view.source_index(index), view.x
            if isinstance(view, Reshape) and any(tiled & call.symbols for i in index for call in calls_in(i)):
                reshaped = reshaped or value
        if reshaped and reshaped not in self.buffers and value in self.buffers:
            type: Tensor = self.buffers[value].tensor
            if any(tiled & call.symbols for call in calls_in(type.offset(index))):
                self.buffers[reshaped] = self.copy(
                    reshaped, self.host.emit(Alloc(reshaped.tensor.contiguous()))
                )
