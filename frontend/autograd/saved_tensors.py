"""The intermediates that a forward graph saves: who owns them, and packing them into one tensor, the bundle.

Each tensor that autograd saves is allocated, wrapped, unwrapped and freed. For a model whose graph breaks
in every layer, that takes longer than its kernels.
"""

from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.index import round_up
from stepwell.frontend.values.memory import DTYPES, example_of, main_device, viewed
from stepwell.internals.operators import anchored_operands
from stepwell.internals.tensors import leaves, storage_id

FEWEST_PARTS = 3
MOST_BYTES = 256 << 20
"""With more, Python's time does not matter, and freeing the parts one by one may."""
MOST_CPU_BYTES = 16 << 20
"""malloc maps a much larger block afresh on every call, and each of its pages then faults."""
ALIGNMENT = 256

DONATED = "stepwell_donated"
"""The key in a placeholder's `meta` which says that only the backward graph holds the tensor."""


def _owner(node: fx.Node) -> fx.Node:
    """The first node whose result has this one's storage."""
    while base := viewed(node):
        node = base
    return node


def _is_plain(example: Any, device: torch.device) -> bool:
    """Whether it has fixed sizes, and starts where its storage does."""
    return (
        isinstance(example, torch.Tensor)
        and example.layout is torch.strided
        and (example.device, example.is_nested, example.is_neg()) == (device, False, False)
        and example.dtype in DTYPES
        and all(type(n) is int for n in (*example.shape, *example.stride(), example.storage_offset()))
        and example.storage_offset() == 0 < example.numel()
    )


def _intermediates(forward: fx.GraphModule, first_saved: int) -> dict[fx.Node, fx.Node]:
    """The saved tensors whose memory is neither an input's nor a result's, each with its owner."""
    results = leaves(forward.graph.output_node().args[0])
    shown = {_owner(node) for node in results[:first_saved] if isinstance(node, fx.Node)}
    owners = {n: _owner(n) for n in results[first_saved:] if isinstance(example_of(n), torch.Tensor)}
    return {
        node: owner for node, owner in owners.items() if owner.op == "call_function" and owner not in shown
    }


def donate_saved(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    names = {node.name for node in _intermediates(forward, first_saved)}
    for node in backward.graph.find_nodes(op="placeholder"):
        node.meta[DONATED] = node.name in names


def bundle_saved(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    graph, device = forward.graph, main_device(forward.graph.nodes)
    results = leaves(graph.output_node().args[0])
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    # A part lies at an offset in the bundle, so nothing may address it from the start of its storage.
    nodes = (*graph.nodes, *backward.graph.nodes)
    anchors = {storage_id(example_of(operand)) for node in nodes for operand in anchored_operands(node)}
    parts = {
        node: owner
        for node, owner in _intermediates(forward, first_saved).items()
        if node.name in arguments
        if _is_plain(example_of(node), device) and _is_plain(example_of(owner), device)
        if example_of(owner).untyped_storage().nbytes() == example_of(owner).nbytes
        if storage_id(example_of(owner)) not in anchors
        # A collective fills or frees its memory by itself, and the backward graph may update what was saved.
        if getattr(owner.target, "namespace", "aten") in ("aten", "prims", "stepwell")
        if not any(user.target is torch.ops.aten.copy_.default for user in arguments[node.name].users)
        if not node.meta.get("saved_tensor_with_no_vc_check")
    }
    offsets, size = dict[fx.Node, int](), 0
    for owner in dict.fromkeys(parts.values()):
        offsets[owner] = size
        size += round_up(example_of(owner).nbytes, ALIGNMENT)
    if len(offsets) < FEWEST_PARTS or size > (MOST_CPU_BYTES if device.type == "cpu" else MOST_BYTES):
        return

    first = next(iter(parts))
    example = example_of(first).new_empty(size, dtype=torch.uint8)
    with graph.inserting_before(graph.output_node()):
        bundle = graph.call_function(torch.ops.stepwell.pack.default, (list(offsets), list(offsets.values())))
    kept = [
        bundle if node is first else node
        for node in results[first_saved:]
        if node is first or node not in parts
    ]
    graph.output_node().args = ((*results[:first_saved], *kept),)

    with backward.graph.inserting_before(arguments[first.name]):
        received = backward.graph.placeholder(bundle.name)
    bundle.meta["val"] = received.meta["val"] = example
    received.meta[DONATED] = True
    with backward.graph.inserting_before(next(n for n in backward.graph.nodes if n.op != "placeholder")):
        for node, owner in parts.items():
            part = backward.graph.call_function(torch.ops.stepwell.unpack.default, (received, offsets[owner]))
            arguments[node.name].replace_all_uses_with(part, propagate_meta=True)
            backward.graph.erase_node(arguments[node.name])
    forward.recompile()
    backward.recompile()
