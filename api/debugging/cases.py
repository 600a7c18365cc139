"""Any set of a graph's ops, as a graph of its own. What the others would compute becomes its inputs."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.dialects.core.arrays import span_of
from stepwell.frontend.importer.control import REGION_OPERATORS
from stepwell.frontend.values.memory import example_of
from stepwell.internals.operators import is_functional, named_arguments, operator_name
from stepwell.internals.symbols import SymbolicNumber, traced_value
from stepwell.internals.tensors import leaves
from stepwell.internals.tracing import fill_in_examples

UPDATE = torch.ops.aten.copy_.default


def is_random(node: fx.Node) -> bool:
    """Attention is tagged as random, and is so only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(named_arguments(node.target, node.args, node.kwargs).get("dropout_p", True))


def is_our_own(node: fx.Node) -> bool:
    """Whether eager has no kernel for it."""
    return (operator_name(node.target) or "").startswith("stepwell.")


def _can_be_checked(node: fx.Node) -> bool:
    if node.op != "call_function" or not (is_functional(node.target) or node.target is UPDATE):
        return False
    gives_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(example_of(node)))
    is_arbitrary = is_random(node) or "empty" in str(node.target)
    return gives_tensors and not (is_arbitrary or is_our_own(node) or node.meta.get("unbacked_bindings"))


def duplicate(value: Any, device: str | None = None) -> Any:
    """A copy with the same strides."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return value
    return (
        value.detach()
        .as_strided([span_of(value)], [1])
        .to(device, copy=True)
        .as_strided(value.shape, value.stride())
    )


def _as_traced(value: Any, example: Any) -> Any:
    """For a few ops, tracing predicts other strides than eager gives."""
    if isinstance(value, Tensor) and value.layout is torch.strided:
        strides: Any = tuple(traced_value(n) if isinstance(n, torch.SymInt) else n for n in example.stride())
        if strides != value.stride() and all(strides):
            return value.new_empty_strided(value.shape, strides).copy_(value)
    return value


class Eager(fx.Interpreter):
    """Runs a graph and keeps every value. `run_ours` computes a node that has no kernel in torch."""

    def __init__(self, graph: fx.GraphModule, run_ours: "Callable[[Case], Sequence[Any]]") -> None:
        fill_in_examples(graph.graph)
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback, self.run_ours = False, run_ours
        self.ops = [node for node in self.graph.nodes if _can_be_checked(node)]
        self.regions: dict[fx.GraphModule, Eager] = {}
        """The first run of each region of its control flow."""

    def _run_region(self, graph: fx.GraphModule, *operands: Any) -> Any:
        self.regions.setdefault(graph, eager := Eager(graph, self.run_ours))
        return eager.run(*operands)

    def with_regions(self) -> list["Eager"]:
        return [self, *(each for region in self.regions.values() for each in region.with_regions())]

    def run_node(self, n: fx.Node) -> Any:
        if n.target is UPDATE and n.all_input_nodes[0].op == "placeholder":
            target, source = self.fetch_args_kwargs_from_env(n)[0][:2]
            return duplicate(target).copy_(source)
        if operator_name(n.target) in REGION_OPERATORS:
            args, kwargs = self.fetch_args_kwargs_from_env(n)
            args = tuple(partial(self._run_region, x) if isinstance(x, fx.GraphModule) else x for x in args)
            return self.call_function(n.target, args, kwargs)
        if not is_our_own(n):
            value = super().run_node(n)
            return value.detach() if isinstance(value, Tensor) else value
        case = Case(self, [n], used_only=True)
        results = dict(zip(case.outputs, self.run_ours(case), strict=True))
        return results[n] if n in results else {user.args[1]: results.get(user) for user in n.users}

    def update_inputs(self) -> None:
        """What `run` has left undone, so that each value stays as its users saw it."""
        for node in self.graph.find_nodes(op="call_function", target=UPDATE):
            self.env[node.all_input_nodes[0]].data.copy_(self.env[node])


class Case:
    def __init__(self, eager: Eager, ops: Collection[fx.Node], used_only: bool = False) -> None:
        chosen = set(ops)
        chosen |= {user for op in ops for user in op.users if user.target is getitem}
        nodes = [node for node in eager.graph.nodes if node in chosen]
        needed = {source for node in nodes for source in node.all_input_nodes} - chosen
        is_dynamic = any(_has_symbols(node) for node in (*nodes, *needed))
        self.ops = [node for node in nodes if node.target is not getitem]
        self.inputs = [
            node
            for node in eager.graph.nodes
            if node in needed
            or (is_dynamic and node.op == "placeholder" and isinstance(example_of(node), torch.SymInt))
        ]
        checked = set(eager.ops)
        self.updates = [node for node in nodes if node.target is UPDATE]
        self.outputs = [
            node
            for node in nodes
            if isinstance(example_of(node), Tensor)
            and node.target is not UPDATE
            and (node.users or node.target is not getitem)
            and (used_only or not node.users.keys() & chosen or not node.users.keys() <= checked)
        ]
        self._values = [_as_traced(eager.env[node], example_of(node)) for node in self.inputs]
        self.graph = self._graph(nodes)

    def _graph(self, nodes: list[fx.Node]) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node, value in zip(self.inputs, self._values, strict=True):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta.get("val", value)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs])
        return fx.GraphModule(torch.nn.Module(), graph)

    def arguments(self) -> list[Any]:
        written = {update.args[0] for update in self.updates}
        return [
            duplicate(x) if node in written else x for node, x in zip(self.inputs, self._values, strict=True)
        ]

    def observe(self, call: Callable[[list[Any]], Sequence[Any]], arguments: list[Any]) -> dict[fx.Node, Any]:
        """What each output is after a call, and each input that an update stands for."""
        given = dict(zip(self.inputs, arguments, strict=True))
        results = dict(zip(self.outputs, call(list(arguments)), strict=True))
        return results | {update: given[update.all_input_nodes[0]] for update in self.updates}


def _has_symbols(node: fx.Node) -> bool:
    parts = (x.shape if isinstance(x, Tensor) else [x] for x in leaves(example_of(node)))
    return any(isinstance(number, SymbolicNumber) for part in parts for number in part)
