"""Choosing the strides of saved tensors. Only the two graphs see them, so they need not be eager's.

What convolutions read and write is saved channels last, as they run. Otherwise both passes would transpose
every activation. On a GPU, a product's rows are padded to a multiple of 16 bytes: with unaligned rows, as a
vocabulary of 50,257 gives, neither TMA nor a wide access can move it.
"""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.types import row_major_strides
from stepwell.frontend.values.memory import DTYPES, example_of, viewed
from stepwell.internals.symbols import are_surely_equal, surely_holds
from stepwell.internals.tensors import leaves, storage_id

aten = torch.ops.aten

SHORTEST_ROW = 128
"""Padding then adds a sixteenth at most."""
FEWEST_CHANNELS = 8
"""Fewer do not fill a wide access."""

Dimension = tuple[fx.Node, int]


def restride_saved(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int, on_gpu: bool) -> None:
    graph, results = forward.graph, leaves(forward.graph.output_node().args[0])
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    # A copy of memory that is kept anyway would only add to it, and one that is updated must stay itself.
    kept = [*graph.find_nodes(op="placeholder"), *results[:first_saved]]
    kept += [n.args[0] for n in backward.graph.find_nodes(op="call_function", target=aten.copy_.default)]
    shared = {storage_id(example_of(node)) for node in kept if isinstance(node, fx.Node)}
    storages = [storage_id(example_of(node)) for node in results[first_saved:]]
    channels = _channel_dimensions(graph)
    for position, node in enumerate(results[first_saved:], first_saved):
        x = example_of(node)
        is_ours = storage_id(x) not in shared and storages.count(storage_id(x)) == 1
        if not (is_ours and node.name in arguments and _fills_storage(x)):
            continue
        strides = _padded(x) if on_gpu and _is_product(node) else _channels_last(x, channels.get(node))
        if strides:
            like = x.new_empty_strided(x.shape, strides)
            with graph.inserting_before(graph.output_node()):
                results[position] = _copy(node, like)
            _receive_as(arguments[node.name], like)
    graph.output_node().args = (tuple(results),)


def _copy(node: fx.Node, like: Tensor) -> fx.Node:
    copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = {**node.meta, "val": like}
    return copy


def _receive_as(argument: fx.Node, like: Tensor) -> None:
    """Its readers get a copy with the traced strides, which is only made if ATen is among them."""
    graph = argument.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        traced = _copy(argument, example_of(argument))
    argument.replace_all_uses_with(traced, lambda user: user is not traced)
    argument.meta["val"] = like


def _fills_storage(x: object) -> bool:
    """Nothing then reaches past the tensor, as `as_strided` might."""
    return (
        isinstance(x, Tensor)
        and x.layout is torch.strided
        and x.dtype in DTYPES
        and x.dim() > 1
        and surely_holds(x.untyped_storage().nbytes() == x.numel() * x.itemsize)
    )


def _is_product(node: fx.Node) -> bool:
    """A product's kernel can store it with any strides. A view of another value would take a copy."""
    return node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _padded(x: Tensor) -> Any:
    *outer, row = x.shape
    if not isinstance(row, int) or row < SHORTEST_ROW or row * x.itemsize % 16 == 0:
        return None
    return row_major_strides([*outer, round_up(row, 16 // x.itemsize)])


def _channels_last(x: Tensor, channel: int | None) -> Any:
    if channel is None or surely_holds(x.stride(channel) == 1):
        return None
    if surely_holds(x.shape[channel] < FEWEST_CHANNELS):
        return None
    order = [dim for dim in range(x.dim()) if dim != channel] + [channel]
    strides = row_major_strides([x.shape[dim] for dim in order])
    return [strides[order.index(dim)] for dim in range(x.dim())]


def _channel_dimensions(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each tensor that is computed from a convolution's image or into one, which dimension is the
    image's channels."""
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    if not convolutions:
        return {}
    images = [(x, 1) for node in convolutions for x in (node, node.all_input_nodes[0])]
    same: nx.Graph[Dimension] = nx.Graph()
    same.add_nodes_from(images)
    for node in graph.nodes:
        if node.target is not aten.convolution.default and isinstance(example_of(node), Tensor):
            same.add_edges_from(_carried_dimensions(node))
    # Where a tensor is reached along two dimensions, the nearer convolution decides.
    return dict(found for layer in reversed(list(nx.bfs_layers(same, images))) for found in layer)


def _carried_dimensions(node: fx.Node) -> Iterator[tuple[Dimension, Dimension]]:
    """Those that a view leaves as they are, and those of an operand with the same rank and batch."""
    y = example_of(node)
    if base := viewed(node):
        x = example_of(base)
        for own in range(y.dim()):
            for theirs in range(x.dim()):
                if are_surely_equal((y.shape[own], y.stride(own)), (x.shape[theirs], x.stride(theirs))):
                    yield (node, own), (base, theirs)
        return
    for operand in (node.all_input_nodes[0] if node.target is getitem else node).all_input_nodes:
        x = example_of(operand)
        if isinstance(x, Tensor) and x.dim() == y.dim() > 2 and are_surely_equal(x.shape[:1], y.shape[:1]):
            yield from (
                ((node, dim), (operand, dim))
                for dim in range(1, y.dim())
                if not surely_holds(x.shape[dim] == 1)
            )
