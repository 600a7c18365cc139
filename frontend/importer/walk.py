"""From AOTAutograd's graph of ATen ops to a `graph.func`, in one forward walk."""

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Expr, Symbol
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.ops import Func, Update
from stepwell.dialects.graph.tangents import tangent_sources
from stepwell.dialects.host.ops import Call, Opaque
from stepwell.dialects.scalar.ops import Constant
from stepwell.frontend.aten import lowerings_of
from stepwell.frontend.aten.builder import GraphState, OpBuilder, Unsupported
from stepwell.frontend.aten.complex import Pair
from stepwell.frontend.aten.numbers import Symbolic
from stepwell.frontend.aten.table import DECLINED, DECOMPOSED, INLINED
from stepwell.frontend.autograd.saved_tensors import DONATED
from stepwell.frontend.calls.admission import ArgumentSpec
from stepwell.frontend.calls.convention import Convention
from stepwell.frontend.importer.complex import Pairs, is_complex_op
from stepwell.frontend.importer.fallback import CallArguments, Fallback
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.importer.in_place import updates_in_place
from stepwell.frontend.locations import importing, source_of
from stepwell.frontend.rewrites.collectives import is_collective
from stepwell.frontend.values.memory import DTYPES, Memory, example_of, main_device
from stepwell.frontend.values.sizes import Sizes
from stepwell.internals.operators import operator_name, wrapped_name
from stepwell.internals.symbols import SymbolicNumber, expression_of, is_ragged
from stepwell.internals.tensors import leaves, share_storage, storage_id
from stepwell.internals.tracing import fill_in_examples

aten = torch.ops.aten


def import_graph(graph: fx.GraphModule, kind: str, deterministic: bool | None = None) -> Imported:
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    fill_in_examples(graph.graph)
    return _Importer(graph, kind, deterministic).run()


def _is_used(node: fx.Node, result: int) -> bool:
    return any(user.target is not getitem or (user.args[1] == result and user.users) for user in node.users)


class _Importer:
    def __init__(self, graph: fx.GraphModule, kind: str, deterministic: bool) -> None:
        self.graph, self.kind = graph, kind
        self.placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self.body = Block()
        examples = leaves([example_of(node) for node in graph.graph.nodes])
        self.sizes = Sizes([example_of(node) for node in self.placeholders], examples)
        self.memory = Memory(self.body, self.sizes, main_device(graph.graph.nodes))
        self.state = GraphState(self.body, self.memory, deterministic)
        self.values = self.memory.values
        self.pairs = Pairs(self.state, graph.graph, self._call_view)
        self.inputs: list[int] = []
        self.constants: list[Any] = []
        self.updates: dict[Value, Value] = {}
        self.late_copies: list[fx.Node] = []
        """The updates that ATen makes. They wait until all that follows from the old contents is stored."""
        self.fallbacks: list[Fallback] = []
        self.called: set[fx.Node] = set()
        """The nodes whose several results ATen computes."""
        self.in_place = updates_in_place(graph.graph, may_be_returned=kind == "inference")

    def run(self) -> Imported:
        for position, node in enumerate(self.placeholders):
            if node.users:
                self._placeholder(node, position)
        *nodes, output = self.graph.graph.nodes
        for node in nodes:
            if node.op == "get_attr":
                self._attribute(node)
            elif node.op != "placeholder":
                with importing(node):
                    self._operation(node)
        convention = self._return(output)
        arguments = [self.placeholders[n] if n < len(self.placeholders) else None for n in self.inputs]
        donated = tuple(n for n, node in enumerate(arguments) if node and node.meta.get(DONATED))
        func = Func(self.kind, self.body, tuple(self.sizes.parameters), self.sizes.hints, donated=donated)
        tangents = tuple(
            n
            for n, (node, value) in enumerate(zip(arguments, self.body.arguments, strict=True))
            if node and self._is_tangent(node) and isinstance(value.type, Tensor)
        )
        sources = tangent_sources(func, tangents) if tangents else {}
        returned = tuple(sources.get(x, frozenset()) for x in self.body.find(Return)[0].values)
        device, fallbacks = self.memory.device, tuple(self.fallbacks)
        return Imported(Module(func), self.kind, device, fallbacks, convention, tangents, returned)

    def _is_tangent(self, placeholder: fx.Node) -> bool:
        return self.kind == "backward" and placeholder.name.startswith("tangents")

    def _placeholder(self, node: fx.Node, position: int) -> None:
        example = example_of(node)
        if isinstance(example, int) or self._is_known_number(example):
            self.values[node] = self._number(example)
            return
        self.inputs.append(position)
        argument = self.body.add_argument(self.memory.type_of(example))
        self._define_in_memory(node, self._received(example, argument))
        if any(_is_copy_into(user, node) for user in node.users):
            self.memory.overwritten.add(argument)

    def _attribute(self, node: fx.Node) -> None:
        held: Any = reduce(getattr, str(node.target).split("."), node.graph.owning_module)
        if isinstance(held, fx.GraphModule) and all(INLINED in user.meta for user in node.users):
            return
        type = self.memory.type_of(held)
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if isinstance(type, Tensor) and type.numel in (0, 1) and is_literal:
            constant = Constant(held.item() if type.numel else 0, type.with_shape(type.shape))
            self.values[node] = self.body.insert(constant).result
        else:
            self._define_in_memory(node, self._pass_object(held))
        node.meta.setdefault("val", held)

    def _pass_object(self, constant: Any) -> Value:
        self.inputs.append(len(self.placeholders) + len(self.constants))
        self.constants.append(constant)
        return self.body.add_argument(self.memory.type_of(constant))

    def _define_in_memory(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, Value):
            self.memory.buffers[node] = value
        elif isinstance(value, list):
            self.called.add(node)

    def _is_known_number(self, example: Any) -> bool:
        if not isinstance(example, SymbolicNumber) or is_ragged(example):
            return False
        return self.sizes.has(example) or all(
            s in self.state.floats or self.sizes.knows(s) for s in expression_of(example).free_symbols
        )

    def _is_arithmetic_on_numbers(self, node: fx.Node) -> bool:
        """Tracing has worked out what such a node gives. An `item()` must still be read, or checked."""
        example = example_of(node)
        if operator_name(node.target) is None and isinstance(example, int | float):
            return True
        return node.target is not aten._local_scalar_dense.default and self._is_known_number(example)

    def _number(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self.sizes.index(example)
        return Symbolic.of(example) if isinstance(example, SymbolicNumber) else example

    def _received(self, example: Any, value: Value) -> Any:
        """What stands for a value that Python or ATen hands to the function."""
        if isinstance(example, torch.SymFloat) and expression_of(example).is_Symbol:
            self.state.floats[expression_of(example)] = self.memory.from_python(value)
        is_number = isinstance(example, SymbolicNumber | int | float | None) and not is_ragged(example)
        return self._number(example) if is_number else value

    def _is_update(self, node: fx.Node) -> bool:
        if node.target is not aten.copy_.default:
            return False
        target = node.all_input_nodes[0]
        return target.op == "placeholder" and isinstance(self.memory.type_of(example_of(target)), Tensor)

    def _operation(self, node: fx.Node) -> None:
        example, name = example_of(node), operator_name(node.target)
        if node.target is getitem:
            source = node.all_input_nodes[0]
            self.values[node] = self.values[source][node.args[1]]
            if source in self.called:
                self._define_in_memory(node, self.values[node])
            elif source in self.pairs.split:
                self.pairs.pick(node, source)
        elif self._is_arithmetic_on_numbers(node):
            # Python's ints have no limit, so only the end of a computation has to fit 64 bits.
            if not all(map(self._is_arithmetic_on_numbers, node.users)):
                self.values[node] = self._number(example)
            if any(operator_name(user.target) for user in node.users if node in self.values):
                self.sizes.require_64_bits(self.values[node])
        elif name is None:
            raise StepwellError(
                f"Stepwell cannot compile {node.target} at {source_of(node)}: it is no operator"
            )
        elif INLINED in node.meta:
            self.values[node] = self._inline(node.meta[INLINED], node)
        elif node in self.in_place.done:
            self.values[node] = self.values[node.all_input_nodes[-1]]
        elif self._is_update(node):
            self._update(node)
        elif node.target is aten.copy_.default and node.all_input_nodes[0].op == "placeholder":
            self.fallbacks.append(Fallback(name, source_of(node), "no kernel can store into its input"))
            self._define_in_memory(node, self.values[node.all_input_nodes[0]])
            self.late_copies.append(node)
        else:
            new_sizes = self.sizes.declare_new(leaves(example))
            try:
                self.values[node] = self._lower(node, new_sizes)
            except Unsupported as reason:
                if not is_collective(name):
                    self.fallbacks.append(Fallback(wrapped_name(node) or name, source_of(node), str(reason)))
                self._define_in_memory(node, self._call(node, name, new_sizes))

    def _update(self, node: fx.Node) -> None:
        b = OpBuilder(self.state, node, ())
        argument, source = b.argument(node.args[:2])
        self.values[node] = self.updates[argument] = b.conform(source, b.type)

    def _lower(self, node: fx.Node, new_sizes: tuple[Symbol, ...]) -> Any:
        """Raises `Unsupported` if any result that is used cannot be built."""
        lowerings, example = lowerings_of(node.target), example_of(node)
        if is_complex_op(node) and DECLINED not in node.meta:
            return self.pairs.lower(node, new_sizes)
        if not lowerings or DECLINED in node.meta:
            raise Unsupported(node.meta.get(DECLINED, "it has no lowering"))
        b = OpBuilder(self.state, node, new_sizes)
        is_list = isinstance(example, list | tuple)
        examples = example if is_list else [example]
        wanted = [
            isinstance(e, torch.Tensor) and (not is_list or _is_used(node, i)) for i, e in enumerate(examples)
        ]
        for result, is_wanted in zip(examples, wanted, strict=True):
            if is_wanted:
                b.require_representable(result)
        is_empty = not is_list and wanted[0] and b.type.numel == 0
        if is_empty and not new_sizes and self.sizes.knows(example.storage_offset()):
            return b.full(0, b.dtype, b.shape)
        attempts = (lowering(b, node) for lowering in lowerings)
        returned = next((made for made in attempts if made is not NotImplemented), NotImplemented)
        if returned is NotImplemented:
            returned = self._decompose(node)
        if b.unread_sizes:
            raise Unsupported("the size of its result depends on data")
        made = list(returned) if is_list else [returned]
        results = []
        for position, (result, type) in enumerate(zip(examples, b.types, strict=True)):
            if not wanted[position]:
                results.append(None if isinstance(result, torch.Tensor) else self._number(result))
            elif position >= len(made):
                raise Unsupported(f"its result {position} has no lowering")
            else:
                results.append(b.conform(made[position], type))
        return results if is_list else results[0]

    def _decompose(self, node: fx.Node) -> Any:
        if DECOMPOSED not in node.meta:
            raise Unsupported("an extension's lowering declined it")
        return self._inline(node.meta[DECOMPOSED], node)

    def _inline(self, graph: fx.GraphModule, node: fx.Node) -> Any:
        *nodes, output = graph.graph.nodes
        operands = iter(node.all_input_nodes)
        for each in nodes:
            if each.op == "placeholder":
                self.values[each] = self.values.get(next(operands))
            elif each.op == "get_attr":
                self._attribute(each)
            else:
                self._operation(each)
        return fx.map_arg(output.args[0], self.values.__getitem__)

    def _call(self, node: fx.Node, name: str, new_sizes: tuple[Symbol, ...], computes: bool = True) -> Any:
        arguments = CallArguments(self._in_python, self._pass_object)
        text, example = arguments.spell(node, self.in_place.keywords.get(node, {})), example_of(node)
        types = () if example is None else tuple(map(self.memory.type_of, leaves(example)))
        if isinstance(example, tuple) and len(example) == len(types):
            # Tracing is careless about the empty stand-ins for results that were not asked for.
            types = tuple(
                Opaque() if isinstance(type, Tensor) and type.numel == 0 and not _is_used(node, n) else type
                for n, type in enumerate(types)
            )
        inputs, sizes = tuple(arguments.inputs), tuple(arguments.sizes)
        call = Call(name, inputs, types, text, sizes, new_sizes, source=source_of(node), computes=computes)
        results = iter(self.body.insert(call).results)

        def regroup(part: Any) -> Any:
            if isinstance(part, list | tuple):
                return [regroup(item) for item in part]
            return self._received(part, next(results))

        return None if example is None else regroup(example)

    def _call_view(self, node: fx.Node) -> Any:
        return self._call(node, str(node.target), (), computes=False)

    def _in_python(self, node: fx.Node) -> Any:
        """What stands for the node where it leaves the function: a buffer, an index or a constant."""
        value = self.values[node]
        if isinstance(value, Symbolic):
            b = OpBuilder(self.state, node, ())
            return self.memory.to_python(b.operand(value, value.dtype))
        return self.memory.buffer(node) if isinstance(value, Value | Pair) else value

    def _return(self, output: fx.Node) -> Convention:
        nodes = leaves(output.args[0])
        results = [self._in_python(node) if isinstance(node, fx.Node) else node for node in nodes]
        buffers = list(dict.fromkeys(result for result in results if isinstance(result, Value)))
        ints = list(dict.fromkeys(result for result in results if isinstance(result, Expr)))
        positions: dict[object, int] = {result: position for position, result in enumerate([*buffers, *ints])}
        literals = [result for result in results if not isinstance(result, Value | Expr)]
        later = iter(range(len(positions), len(positions) + len(literals)))
        outputs = [
            positions[result] if isinstance(result, Value | Expr) else next(later) for result in results
        ]
        for argument, value in self.updates.items():
            self.body.insert(Update(argument, value))
        for copy in self.late_copies:
            self._call(copy, str(copy.target), ())
        self.body.insert(Return(tuple(buffers), tuple(ints)))
        specs = tuple(self._specs())
        return Convention(
            self.sizes.reader(),
            self.sizes.computed(),
            specs,
            self.kind != "backward",
            self.constants,
            self.inputs,
            literals,
            outputs,
            tuple(_twins(self.placeholders, nodes)),
        )

    def _specs(self) -> Iterator[ArgumentSpec]:
        examples = {
            position: example_of(node) for position, node in enumerate(self.placeholders) if node.users
        }
        tensors = {n: x for n, x in examples.items() if storage_id(x) is not None and x.device.type != "meta"}
        for position, x in tensors.items():
            if x.is_conj() or x.is_neg():
                continue  # Only ATen reads these.
            node, apart = self.placeholders[position], None
            if any(_is_copy_into(user, node) for user in node.users):
                apart = tuple(n for n, other in tensors.items() if not share_storage(x, other))
            shape, strides = self.sizes.shape(x.shape), self.sizes.shape(x.stride())
            is_bundle = any(user.target is torch.ops.stepwell.unpack.default for user in node.users)
            if_missing = "refuse" if not self._is_tangent(node) else "keep" if x.dtype in DTYPES else "zeros"
            yield ArgumentSpec(position, x.dtype, x.device, shape, strides, apart, is_bundle, if_missing)


def _is_copy_into(node: fx.Node, target: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0] is target


def _twins(placeholders: Sequence[fx.Node], results: Sequence[Any]) -> Iterator[int]:
    """The results that are views of all of an earlier one, or of an argument, as `detach()` gives."""
    first: dict[Hashable, fx.Node] = {}
    for position, node in enumerate([*placeholders, *results], -len(placeholders)):
        if isinstance(node, fx.Node) and (storage := storage_id(x := example_of(node))) is not None:
            where = storage, x.dtype, *map(expression_of, (*x.shape, *x.stride(), x.storage_offset()))
            if (
                first.setdefault(where, node) is not node
                and position >= 0
                and not _is_copy_into(node, first[where])
            ):
                yield position
