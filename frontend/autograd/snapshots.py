"""Saving a copy of an input that the forward graph overwrites.

torch's min-cut takes every input to be free to save. The backward graph would then compute again from
values that have changed meanwhile, and give wrong gradients with no error.
"""

from functools import cache

import torch
from torch import fx

from stepwell.frontend.values.memory import example_of
from stepwell.internals.tensors import leaves, share_storage
from stepwell.internals.tracing import fill_in_examples

aten = torch.ops.aten


def _overwritten(graph: fx.Graph) -> set[str]:
    """The names of inputs. A graph updates some itself, and returns others' new values for torch to store."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    roles = graph.output_node().meta.get("desc", ())
    returned = [role.mutated_input for role in roles if hasattr(role, "mutated_input")]
    stored = [node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in returned]
    return {node.name for node in (*stored, *(update.all_input_nodes[0] for update in updates))}


def save_snapshots(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    """An input that the backward graph updates too has to reach it as itself."""
    graph, output = forward.graph, forward.graph.output_node()
    overwritten = _overwritten(graph) - _overwritten(backward.graph)
    if not overwritten:
        return
    doomed = [example_of(node) for node in graph.find_nodes(op="placeholder") if node.name in overwritten]

    @cache
    def snapshot(node: fx.Node) -> fx.Node:
        """A view becomes the same view of the copy."""
        example = example_of(node)
        if not any(share_storage(part, input) for part in leaves(example) for input in doomed):
            return node
        if callable(node.target):
            return graph.call_function(node.target, *fx.map_arg((node.args, node.kwargs), snapshot))
        copy = graph.call_function(aten.clone.default, (node,))
        copy.meta["val"] = example.new_empty_strided(example.shape, example.stride())
        return copy

    results = leaves(output.args[0])
    with graph.inserting_before(output):
        output.args = ((*results[:first_saved], *map(snapshot, results[first_saved:])),)
    fill_in_examples(graph)
    forward.recompile()
