"""From AOTAutograd's graph of ATen ops to a `graph.func`, in one forward walk."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Expr
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.ops import Func, Update
from stepwell.dialects.graph.tangents import tangent_sources
from stepwell.frontend.autograd.saved_tensors import DONATED
from stepwell.frontend.calls.admission import ArgumentSpec
from stepwell.frontend.calls.convention import Convention
from stepwell.frontend.importer.complex import Pairs
from stepwell.frontend.importer.control import ControlWalk
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.importer.in_place import updates_in_place
from stepwell.frontend.values.memory import DTYPES, example_of, main_device
from stepwell.frontend.values.sizes import Sizes
from stepwell.internals.symbols import expression_of
from stepwell.internals.tensors import leaves, share_storage, storage_id
from stepwell.internals.tracing import fill_in_examples

aten = torch.ops.aten


def import_graph(graph: fx.GraphModule, kind: str, deterministic: bool | None = None) -> Imported:
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    fill_in_examples(graph.graph)
    return _Importer(graph, kind, deterministic).run()


class _Importer(ControlWalk):
    def __init__(self, graph: fx.GraphModule, kind: str, deterministic: bool) -> None:
        self.graph, self.kind = graph, kind
        self.placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
        examples = leaves([example_of(node) for node in graph.graph.nodes])
        sizes = Sizes([example_of(node) for node in self.placeholders], examples)
        super().__init__(sizes, main_device(graph.graph.nodes), deterministic, regions=[])
        self.pairs = Pairs(self.state, graph.graph, self._call_view)
        self.in_place = updates_in_place(graph.graph, may_be_returned=kind == "inference")
        self.inputs: list[int] = []
        self.constants: list[Any] = []

    def run(self) -> Imported:
        for position, node in enumerate(self.placeholders):
            if node.users:
                self._placeholder(node, position)
        self._walk(self.graph)
        convention = self._return(self.graph.graph.output_node())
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
        module = Module(*self.regions, func)
        return Imported(module, self.kind, device, fallbacks, convention, tangents, returned)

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

    def _pass_object(self, constant: Any) -> Value:
        self.inputs.append(len(self.placeholders) + len(self.constants))
        self.constants.append(constant)
        return self.body.add_argument(self.memory.type_of(constant))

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
