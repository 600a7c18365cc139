"""From each node of an ATen graph to graph ops, or else to a call of ATen."""

from abc import ABC, abstractmethod
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import Symbol
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.ops import Call, Opaque
from stepwell.dialects.scalar.ops import Constant
from stepwell.frontend.aten import lowerings_of
from stepwell.frontend.aten.builder import GraphState, OpBuilder, Unsupported
from stepwell.frontend.aten.complex import Pair
from stepwell.frontend.aten.numbers import Symbolic
from stepwell.frontend.aten.table import DECLINED, DECOMPOSED, INLINED
from stepwell.frontend.importer.complex import Pairs, is_complex_op
from stepwell.frontend.importer.fallback import CallArguments, Fallback
from stepwell.frontend.importer.in_place import InPlace
from stepwell.frontend.locations import importing, source_of
from stepwell.frontend.rewrites.collectives import is_collective
from stepwell.frontend.values.memory import Memory, example_of
from stepwell.frontend.values.sizes import Sizes
from stepwell.internals.control import updating_call
from stepwell.internals.operators import operator_name, wrapped_name
from stepwell.internals.symbols import SymbolicNumber, expression_of, is_ragged
from stepwell.internals.tensors import leaves

aten = torch.ops.aten


def _is_used(node: fx.Node, result: int) -> bool:
    return any(user.target is not getitem or (user.args[1] == result and user.users) for user in node.users)


class NodeWalk(ABC):
    """Builds the body of one function."""

    def __init__(self, sizes: Sizes, device: torch.device, deterministic: bool) -> None:
        self.body, self.sizes = Block(), sizes
        self.memory = Memory(self.body, sizes, device)
        self.state = GraphState(self.body, self.memory, deterministic)
        self.values = self.memory.values
        self.pairs = Pairs(self.state, fx.Graph(), self._call_view)
        self.in_place = InPlace({}, set())
        self.updates: dict[Value, Value] = {}
        self.late_copies: list[fx.Node] = []
        """The updates that ATen makes. They wait until all that follows from the old contents is stored."""
        self.fallbacks: list[Fallback] = []
        self.called: set[fx.Node] = set()
        """The nodes whose several results lie in memory, as those of ATen do."""

    @abstractmethod
    def _pass_object(self, constant: Any) -> Value:
        """An argument through which each call hands the function that object."""

    def _walk(self, graph: fx.GraphModule) -> None:
        """Its placeholders must have their values."""
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                self._attribute(node)
            elif node.op not in ("placeholder", "output"):
                with importing(node):
                    self._operation(node)

    def _attribute(self, node: fx.Node) -> None:
        held: Any = reduce(getattr, str(node.target).split("."), node.graph.owning_module)
        type = self.memory.type_of(held)
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if isinstance(held, fx.GraphModule) or (
            any(map(updating_call, node.users)) and not torch.is_tensor(held)
        ):
            self.values[node] = held  # It is passed only if torch has to run its user.
        elif isinstance(type, Tensor) and type.numel in (0, 1) and is_literal:
            constant = Constant(held.item() if type.numel else 0, type.with_shape(type.shape))
            self.values[node] = self.body.insert(constant).result
        else:
            self._define_in_memory(node, self._pass_object(held))
        node.meta.setdefault("val", held)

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
