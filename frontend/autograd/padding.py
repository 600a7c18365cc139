"""Padding the rows of large saved tensors to a multiple of 16 bytes.

Only the two graphs see such a tensor, so its strides are ours to choose. With unaligned rows, as a vocabulary
of 50,257 gives, neither TMA nor a wide access can move it.
"""

from typing import Any

import torch
from torch import Tensor, fx

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.types import row_major_strides
from stepwell.frontend.values.memory import DTYPES, example_of
from stepwell.internals.operators import strided_operands
from stepwell.internals.symbols import surely_holds
from stepwell.internals.tensors import leaves, storage_id

aten = torch.ops.aten

SHORTEST_ROW = 128
"""Padding then adds a sixteenth at most."""


def _padded(x: object) -> Tensor | None:
    if not (isinstance(x, Tensor) and storage_id(x) and x.is_cuda and x.dtype in DTYPES and x.dim() > 1):
        return None
    *outer, row = x.shape
    if not isinstance(row, int) or row < SHORTEST_ROW or row * x.itemsize % 16 == 0:
        return None
    dense = [*outer, row]
    if not all(surely_holds(a == b) for a, b in zip(x.stride(), row_major_strides(dense), strict=True)):
        return None
    strides: Any = row_major_strides([*outer, round_up(row, 16 // x.itemsize)])
    return x.new_empty_strided(x.shape, strides)


def _restrided(graph: fx.Graph, node: fx.Node, like: Tensor) -> fx.Node:
    copy = graph.call_function(aten.clone.default, (node,))
    copy.meta = {**node.meta, "val": like}
    return copy


def pad_saved(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    graph, results = forward.graph, leaves(forward.graph.output_node().args[0])
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    # The memory that something else sees, or addresses by its strides.
    fixed = [*graph.find_nodes(op="placeholder"), *results[:first_saved]]
    fixed += [x for node in (*graph.nodes, *backward.graph.nodes) for x in strided_operands(node)]
    fixed += [
        n.all_input_nodes[0] for n in backward.graph.find_nodes(op="call_function", target=aten.copy_.default)
    ]
    shared = {storage_id(example_of(node)) for node in fixed if isinstance(node, fx.Node)}
    storages = [storage_id(example_of(node)) for node in results[first_saved:]]
    for position, node in enumerate(results[first_saved:], first_saved):
        storage = storage_id(example_of(node))
        is_ours = storage not in shared and storages.count(storage) == 1 and node.name in arguments
        if is_ours and _is_product(node) and (like := _padded(example_of(node))) is not None:
            with graph.inserting_before(graph.output_node()):
                results[position] = _restrided(graph, node, like)
            arguments[node.name].meta["val"] = like
    graph.output_node().args = (tuple(results),)


def _is_product(node: fx.Node) -> bool:
    """A product's kernel can store it with any strides. A view of another value would take a copy."""
    return node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default)
