"""The operators that hold graphs, and that are better traced through than kept as regions.

An associative scan becomes a few steps on whole tensors, where a loop would take one for each element.

A `nested_compile_region` stays a region only in inference, and if it is called more than once. Training is
better off when the partitioner sees the whole graph, and `freeze` has to see where weights are used.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.frontend.values.memory import DTYPES
from stepwell.internals.control import scan_as_eager_does
from stepwell.internals.operators import operator_name
from stepwell.internals.symbols import depends_on_data
from stepwell.internals.tensors import dynamo_example_of, leaves, storage_id, was_updated


def graphs_in(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """Itself, and those that its operators hold."""
    return [module for module in graph.modules() if isinstance(module, fx.GraphModule)]


def _inlined(region: fx.GraphModule, name: str | None, *operands: Any) -> Any:
    """The interpreter keeps each op's source line."""
    return fx.Interpreter(region).run(*operands)


def _doubling(combine: Callable[..., Any], xs: Sequence[Tensor], more: Sequence[Any]) -> Any:
    """Hillis and Steele's scan, whose steps are the same for all lengths up to a power of two."""
    reach = 1
    while reach < xs[0].shape[0]:
        combined = combine(*(x[:-reach] for x in xs), *(x[reach:] for x in xs), *more)
        xs = [torch.cat([x[:reach], later]) for x, later in zip(xs, leaves(combined), strict=True)]
        reach *= 2
    return xs


def _scanned(combine: fx.GraphModule, xs: Sequence[Tensor], additional_inputs: Sequence[Any] = ()) -> Any:
    scan = scan_as_eager_does if isinstance(xs[0].shape[0], int) else _doubling
    scanned = scan(lambda *operands: _inlined(combine, None, *operands), xs, additional_inputs)
    return [torch.empty_like(x).copy_(result) for x, result in zip(xs, scanned, strict=True)]


def _suits_a_region(node: fx.Node) -> bool:
    """Whether it is a function from tensors to new ones, whose sizes its caller knows."""
    operands = [x for x in leaves(list(map(dynamo_example_of, node.args[2:]))) if isinstance(x, Tensor)]
    results = leaves(dynamo_example_of(node))
    if not all(type(x) is type(results[0]) and storage_id(x) and x.dtype in DTYPES for x in results):
        return False
    storages = set(map(storage_id, results))
    are_new = len(storages) == len(results) and storages.isdisjoint(map(storage_id, operands))
    return are_new and not any(map(was_updated, operands)) and not depends_on_data(results)


def rewrite_regions(graph: fx.GraphModule, freeze: bool) -> None:
    nodes = [node for each in graphs_in(graph) for node in each.graph.nodes]
    calls = [node for node in nodes if operator_name(node.target) == "higher_order.invoke_subgraph"]
    counts = Counter(node.args[1] for node in calls)
    examples = leaves([dynamo_example_of(node) for node in nodes if calls and node.op == "call_function"])
    trains = any(isinstance(x, Tensor) and x.grad_fn is not None for x in examples)
    for node in calls:
        if trains or freeze or counts[node.args[1]] == 1 or not _suits_a_region(node):
            node.target = _inlined
    for node in nodes:
        if operator_name(node.target) == "higher_order.associative_scan":
            node.target = _scanned
