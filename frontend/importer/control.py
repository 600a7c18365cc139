"""From torch's operators that hold graphs to regions: `cond`, `while_loop`, `scan`, `map` and nested regions.

An int that a region carries or returns travels as a tensor on the CPU, and is read back as a size. What
cannot be a region, such as branches whose results differ in shape, is left to torch.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Index, Symbol, is_multiple
from stepwell.dialects.core.ir import Value, symbols_in
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.graph.control import If, Invoke, Repeat, While
from stepwell.dialects.graph.movement import Gather, Scatter
from stepwell.dialects.graph.ops import Func, Materialize, Update
from stepwell.dialects.host.ops import offset_in_storage
from stepwell.frontend.aten.builder import OpBuilder, Unsupported
from stepwell.frontend.aten.complex import Pair
from stepwell.frontend.aten.numbers import Symbolic
from stepwell.frontend.aten.table import DECLINED
from stepwell.frontend.importer.nodes import NodeWalk
from stepwell.frontend.rewrites.regions import graphs_in
from stepwell.frontend.values.memory import example_of
from stepwell.frontend.values.sizes import Sizes
from stepwell.frontend.values.strides import is_dense
from stepwell.internals.control import updating_call
from stepwell.internals.operators import operator_name
from stepwell.internals.symbols import SymbolicNumber, expression_of
from stepwell.internals.tensors import leaves
from stepwell.internals.tracing import fill_in_examples


class ControlWalk(NodeWalk):
    def __init__(self, sizes: Sizes, device: torch.device, deterministic: bool, regions: list[Func]) -> None:
        super().__init__(sizes, device, deterministic)
        self.regions = regions
        """Of the whole module, each behind those that it runs."""
        self.nested: dict[Hashable, tuple[Func, list[int | Value]]] = {}
        """Each nested region so far, with its inputs: the position of an operand, or a constant."""

    def _lower(self, node: fx.Node, new_sizes: tuple[Symbol, ...]) -> Any:
        name, args, updated = updating_call(node) or (operator_name(node.target) or "", node.args, [])
        if name not in REGION_OPERATORS or DECLINED in node.meta:
            return super()._lower(node, new_sizes)
        if not updated and any(node.kwargs.values()):
            raise Unsupported("it updates its inputs")
        regions, fallbacks = len(self.regions), len(self.fallbacks)
        try:
            results = REGION_OPERATORS[name](_Operator(self, node, new_sizes, updated), *args)
        except (Unsupported, StepwellError) as reason:
            del self.regions[regions:], self.fallbacks[fallbacks:]
            raise Unsupported(str(reason)) from None
        self.called.add(node)
        return results

    def builder(self, node: fx.Node, on_host: bool) -> OpBuilder:
        b = OpBuilder(self.state, node, ())
        b.on_host = on_host
        return b

    def as_tensor(self, node: fx.Node, x: Any, type: Tensor) -> Value:
        """A tensor or a number, with the dtype, shape and device of `type`."""
        if not isinstance(x, Value):
            return self.builder(node, type.on_host).operand(x, type.dtype)
        if not isinstance(x.type, Tensor) or (x.dtype, x.shape) != (type.dtype, type.shape):
            raise Unsupported(f"it has a {x.type} where it was traced with a {type}")
        return self.memory.moved(x, type.on_host)

    def aligned(self, node: fx.Node) -> Value:
        """Its buffer, or a copy of a view that starts where a GPU's wide loads cannot."""
        buffer = self.memory.buffer(node)
        if is_multiple(offset_in_storage(buffer) * buffer.dtype.bytes, 16):
            return buffer
        return self.body.insert(Materialize(self.values[node], buffer.tensor.contiguous())).result

    def seen(self, operand: Any) -> Any:
        return self.values[operand] if isinstance(operand, fx.Node) else operand


class _Region(ControlWalk):
    """Its first arguments are its `own`. The rest are what it has `captured` of the function around it."""

    def __init__(self, outer: ControlWalk, node: fx.Node, types: Sequence[Tensor]) -> None:
        super().__init__(outer.sizes, outer.memory.device, outer.state.deterministic, outer.regions)
        self.outer, self.node, self.fallbacks = outer, node, outer.fallbacks
        self.own = [self.body.add_argument(type) for type in types]
        self.memory.overwritten.update(self.own)
        self.captured: dict[Value, Value] = {}

    def capture(self, buffer: Value) -> Value:
        return self.captured.setdefault(buffer, Value(buffer.type))

    def _pass_object(self, constant: Any) -> Value:
        return self.capture(self.outer._pass_object(constant))

    def taken(self, operand: Any) -> Any:
        """What stands here for a node of the graph around the region. Anything else is the region's own."""
        if not isinstance(operand, fx.Node):
            return operand
        if isinstance(x := self.outer.values[operand], Value | Pair):
            return self.capture(self.outer.aligned(operand))
        floats = self.outer.state.floats
        for symbol in floats.keys() & x.expression.free_symbols if isinstance(x, Symbolic) else ():
            self.state.floats[symbol] = self.capture(self.outer.memory.stored(floats[symbol]))
        return x

    def inline(
        self, graph: fx.GraphModule, operands: Sequence[Any], updated: Sequence[int] = ()
    ) -> list[Any]:
        """Builds the graph's ops. It gives its results, and then what those operands have become."""
        fill_in_examples(graph.graph)
        for placeholder, operand in zip(graph.graph.find_nodes(op="placeholder"), operands, strict=True):
            if placeholder.users:
                self._bind(placeholder, self.taken(operand))
        self._walk(graph)
        news = [self.updates.pop(x, x) for x in (self.taken(operands[n]) for n in updated)]
        if self.updates or self.late_copies:
            raise Unsupported("it updates its inputs")
        return [*map(self.seen, leaves(graph.graph.output_node().args[0])), *news]

    def _bind(self, placeholder: fx.Node, x: Any) -> None:
        example = example_of(placeholder)
        if isinstance(example, torch.SymInt) and isinstance(x, Value):
            if len(new := self.sizes.declare_new([example])) != 1 or not expression_of(example).is_Symbol:
                raise Unsupported("it carries an int that was traced as a constant")
            self.memory.to_python(x, new)
            (x,) = new
        if not self.sizes.knows_all_of(example):
            raise Unsupported("a size of its operands is known only inside it")
        self.values[placeholder] = x
        if not isinstance(x, Value):
            if isinstance(example, SymbolicNumber | int) and self._number(example) != x:
                raise Unsupported(f"it is given {x}, and was traced with {example}")
        elif (type := self.memory.type_of(example)) == x.type:
            self.memory.buffers[placeholder] = x
        elif isinstance(type, Tensor):
            self.values[placeholder] = self.as_tensor(self.node, x, type)
        else:
            raise Unsupported(f"it has a {x.type} where it was traced with a {example}")

    def give(self, results: Sequence[Any]) -> None:
        """One for each of its first arguments."""
        values = [self.as_tensor(self.node, x, own.tensor) for x, own in zip(results, self.own, strict=False)]
        for own, x in zip(self.own, values, strict=False):
            self.body.insert(Update(own, x))
        self.body.insert(Return())

    def row(self, stack: Value, turn: Value) -> Value:
        b = self.builder(self.node, stack.tensor.on_host)
        return b.emit(Gather(stack, *self._rows(b, stack, turn)))

    def with_row(self, stack: Value, turn: Value, row: Any) -> Value:
        b = self.builder(self.node, stack.tensor.on_host)
        row = self.as_tensor(self.node, row, stack.tensor.with_shape(stack.shape[1:]))
        return b.emit(Scatter(stack, *self._rows(b, stack, turn), row))

    def _rows(self, b: OpBuilder, stack: Value, turn: Value) -> tuple[tuple[Value], tuple[int | None, ...]]:
        index = b.broadcast(self.memory.moved(turn, b.on_host), stack.shape[1:])
        return (index,), (None, *range(stack.rank - 1))

    def next_turn(self, turn: Value) -> Value:
        return self.builder(self.node, turn.tensor.on_host).add(turn, 1)

    def function(self, role: str, inputs: Sequence[Value]) -> Func:
        self.body.arguments += map(self.capture, inputs)
        ops = list(self.body.walk())
        used = {*symbols_in(tuple(x.type for x in self.body.arguments))}.union(*(op.symbols for op in ops))
        sizes = sorted(used.difference(*(op.declared for op in ops)), key=str)
        hints = {size.name: self.sizes.hints[size.name] for size in sizes if size.name in self.sizes.hints}
        label = f"{role}_{len(self.regions)}"
        self.regions.append(Func(label, self.body, tuple(sizes), hints, is_region=True))
        return self.regions[-1]


def _draws_or_has_effects(*graphs: fx.GraphModule) -> bool:
    targets = (node.target for graph in graphs for each in graphs_in(graph) for node in each.graph.nodes)
    return any(
        torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        or operator_name(target) == "higher_order.with_effects"
        for target in targets
    )


class _Operator:
    """One node that holds graphs. Each of torch's operators is a method, which takes the node's arguments."""

    def __init__(
        self, outer: ControlWalk, node: fx.Node, new_sizes: tuple[Symbol, ...], updated: list[int]
    ) -> None:
        self.outer, self.node, self.new_sizes, self.memory = outer, node, new_sizes, outer.memory
        self.updated = updated
        """The operands that it updates in place, by position."""
        self.examples = leaves(example_of(node))
        self.b = outer.builder(node, on_host=False)
        self.counter = Tensor(DType.I64, (), ())

    def type_for(self, example: Any) -> Tensor:
        """Of the buffer in which a region gives a result."""
        if isinstance(example, torch.SymInt | int):
            return replace(self.counter, on_host=self.memory.has_gpu)
        self.b.require_representable(example)
        type = self.memory.type_of(example)
        assert isinstance(type, Tensor)
        return type if is_dense(example) else type.contiguous()

    def result_types(self) -> list[Tensor]:
        types = [self.type_for(example) for example in self.examples if example is not None]
        numbers = [self.outer.sizes.index(x) for x in self.examples if isinstance(x, torch.SymInt)]
        if not set(self.new_sizes) <= set(numbers) or set(self.new_sizes) & set(symbols_in(tuple(types))):
            raise Unsupported("the shape of a result depends on the path that it takes")
        return types

    def present(self, results: Sequence[Any], first: int = 0) -> list[Any]:
        """Without those that were None when traced, as a missing gradient is."""
        return [x for x, example in zip(results, self.examples[first:], strict=True) if example is not None]

    def results(self, buffers: Sequence[Value]) -> list[Any]:
        remaining = iter(buffers)
        return [
            None if example is None else self._result(next(remaining), example) for example in self.examples
        ]

    def _result(self, buffer: Value, example: Any) -> Any:
        if isinstance(type := self.memory.type_of(example), Tensor):
            return buffer if type == buffer.type else self.b.emit(Materialize(buffer, type))
        if (number := self.outer.sizes.index(example)) in self.new_sizes:
            assert isinstance(number, Symbol)
            self.memory.to_python(buffer, (number,))
        return number

    @contextmanager
    def region(self, types: Sequence[Tensor]) -> Iterator[_Region]:
        with self.outer.sizes.scope():
            yield _Region(self.outer, self.node, types)

    def functions(self, **regions: _Region) -> tuple[list[str], tuple[Value, ...], tuple[Symbol, ...]]:
        """Their labels, and the inputs and sizes that they all take."""
        inputs = tuple(dict.fromkeys(x for region in regions.values() for x in region.captured))
        made = [region.function(role, inputs) for role, region in regions.items()]
        sizes = sorted({size for func in made for size in func.sizes}, key=str)
        return [func.label for func in made], inputs, tuple(sizes)

    def initial(self, operands: Sequence[Any], types: Sequence[Tensor]) -> tuple[Value, ...]:
        pairs = zip(map(self.outer.seen, operands), types, strict=True)
        return tuple(self.outer.as_tensor(self.node, x, type) for x, type in pairs)

    def flag_type(self, example: Any) -> Tensor:
        """A condition on sizes is decided on the CPU, so that the host need not wait for a GPU."""
        type = self.memory.type_of(example)
        return Tensor(DType.BOOL, (), (), type.on_host if isinstance(type, Tensor) else self.memory.has_gpu)

    def cond(self, condition: Any, then: fx.Node, otherwise: fx.Node, operands: Sequence[Any]) -> list[Any]:
        types, branches = self.result_types(), {}
        for role, graph in (("then", then), ("otherwise", otherwise)):
            with self.region(types) as branches[role]:
                results = branches[role].inline(self.outer.seen(graph), operands, self.updated)
                branches[role].give(self.present(results))
        (first, second), inputs, sizes = self.functions(**branches)
        type = self.flag_type(example_of(condition) if isinstance(condition, fx.Node) else condition)
        flag = self.outer.builder(self.node, type.on_host).operand(self.outer.seen(condition), DType.BOOL)
        flag = self.memory.stored(self.b.reshape(flag, ()))
        return self.results(self.b.insert(If(first, inputs, tuple(types), flag, second, sizes=sizes)).results)

    def invoke_subgraph(self, graph: fx.Node, name: str | None, *operands: Any) -> list[Any]:
        outer, types = self.outer, self.result_types()
        given = [
            outer.aligned(x) if isinstance(outer.seen(x), Value | Pair) else outer.seen(x) for x in operands
        ]
        kinds = [(x.type, given.index(x)) if isinstance(x, Value) else repr(x) for x in given]
        key = outer.seen(graph), *types, *kinds
        if key not in outer.nested or outer.nested[key][0] not in outer.regions:
            with self.region(types) as region:
                region.give(self.present(region.inline(outer.seen(graph), operands)))
            _, inputs, _ = self.functions(region=region)
            outer.nested[key] = outer.regions[-1], [given.index(x) if x in given else x for x in inputs]
        func, sources = outer.nested[key]
        inputs = tuple(given[source] if isinstance(source, int) else source for source in sources)
        return self.results(self.b.insert(Invoke(func.label, inputs, tuple(types), sizes=func.sizes)).results)

    def while_loop(
        self, test: fx.Node, body: fx.Node, carried: Sequence[Any], more: Sequence[Any]
    ) -> list[Any]:
        if not all(is_dense(x) for x in self.examples if isinstance(x, torch.Tensor)):
            raise Unsupported("the strides of a result depend on the number of turns")
        return self.results(self._while(test, body, carried, more, self.result_types()))

    def _while(
        self, test: fx.Node, body: fx.Node, carried: Sequence[Any], more: Sequence[Any], types: list[Tensor]
    ) -> Sequence[Value]:
        """The state is what is `carried`, what is updated, and perhaps a count of the turns."""
        graph, first_updated = self.outer.seen(test), len(carried)
        count = first_updated + len(self.updated)

        def operands(own: Sequence[Value]) -> list[Any]:
            updated = dict(zip(self.updated, own[first_updated:count], strict=True))
            return [*own[:first_updated], *(updated.get(n, x) for n, x in enumerate(more))]

        (flag,) = leaves(graph.graph.output_node().args[0])
        flag_type = self.flag_type(example_of(flag) if isinstance(flag, fx.Node) else flag)
        with self.region([flag_type, *types]) as tester:
            tester.give(tester.inline(graph, operands(tester.own[1:])))
        with self.region(types) as step:
            state = step.inline(
                self.outer.seen(body), operands(step.own), [first_updated + n for n in self.updated]
            )
            step.give([*state, *map(step.next_turn, step.own[count:])])
        (first, second), inputs, sizes = self.functions(test=tester, body=step)
        initial = self.initial(
            [*carried, *(more[n] for n in self.updated), *[0] * (len(types) - count)], types
        )
        loop = While(second, inputs, tuple(types), initial, first, flag_type.on_host, sizes=sizes)
        return self.b.insert(loop).results

    def while_loop_stack_output(
        self, test: fx.Node, body: fx.Node, carried: Sequence[fx.Node], more: Sequence[Any]
    ) -> list[Any]:
        """Training keeps the state after each turn, or the first state if there is no turn. The loop runs
        twice, since the first run tells how much there is to keep."""
        if _draws_or_has_effects(self.outer.seen(test), self.outer.seen(body)):
            raise Unsupported("it is differentiated, and draws random numbers or has effects")
        stacks = list(map(self.type_for, self.examples))
        if self.new_sizes != stacks[0].shape[:1]:
            raise Unsupported("its number of turns is no size of its own")
        types = [stack.with_shape(stack.shape[1:]).contiguous() for stack in stacks]
        *_, turns = self._while(test, body, carried, more, [*types, self.counter])
        self.memory.to_python(self.b.apply("max", turns, 1), self.new_sizes)
        self.memory.to_python(turns, (count := Symbol(f"{self.new_sizes[0]}_turns"),))
        state = self.initial(carried, types)

        def step(region: _Region, state: Sequence[Value], turn: Value) -> list[Any]:
            return region.inline(self.outer.seen(body), [*state, *more]) * 2

        filled = [self.b.broadcast(x, stack.shape) for x, stack in zip(state, stacks, strict=True)]
        return self.results(self._stacking(count, step, [*state, *filled], types, stacks)[len(types) :])

    def scan(
        self, graph: fx.Node, first: Sequence[Any], xs: Sequence[fx.Node], more: Sequence[Any]
    ) -> list[Any]:
        def step(region: _Region, state: Sequence[Value], turn: Value) -> list[Any]:
            rows = [region.row(region.taken(x), turn) for x in xs]
            return self.present(region.inline(self.outer.seen(graph), [*state, *rows, *more]))

        for x in xs:
            self.b.require_representable(example_of(x))
        every = self.result_types()
        types, stacks = every[: len(first)], every[len(first) :]
        zeros = [
            self.outer.builder(self.node, each.on_host).full(0, each.dtype, each.shape) for each in stacks
        ]
        initial, count = [*self.initial(first, types), *zeros], self.outer.values[xs[0]].shape[0]
        return self.results(self._stacking(count, step, initial, types, stacks))

    def map_impl(self, graph: fx.Node, xs: Sequence[fx.Node], more: Sequence[Any]) -> list[Any]:
        return self.scan(graph, (), xs, more)

    def _stacking(
        self,
        count: Index,
        step: Callable[[_Region, Sequence[Value], Value], list[Any]],
        initial: Sequence[Value],
        types: Sequence[Tensor],
        stacks: Sequence[Tensor],
    ) -> Sequence[Value]:
        """`step` gives the next state, and a row for each stack. The turn is counted on the device, so that
        every turn makes the same launches."""
        every, carried = (*types, *stacks, self.counter), len(types)
        with self.region(every) as region:
            *own, turn = region.own
            results = step(region, own[:carried], turn)
            rows = zip(own[carried:], results[carried:], strict=True)
            stacked = [region.with_row(stack, turn, row) for stack, row in rows]
            region.give([*results[:carried], *stacked, region.next_turn(turn)])
        (label,), inputs, sizes = self.functions(body=region)
        loop = Repeat(label, inputs, every, (*initial, self.b.full(0, DType.I64)), count, sizes=sizes)
        return self.b.insert(loop).results[:-1]


REGION_OPERATORS: dict[str, Callable[..., list[Any]]] = {
    f"higher_order.{name}": getattr(_Operator, name)
    for name in ("cond", "invoke_subgraph", "while_loop", "while_loop_stack_output", "scan", "map_impl")
}
