"""What a pool saves: nothing of its input, and the positions of maxima in as few bytes as hold them."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from stepwell.frontend.values.memory import example_of
from stepwell.frontend.values.strides import memory_order
from stepwell.internals.tensors import leaves
from stepwell.internals.tracing import fill_in_examples

aten = torch.ops.aten

_RANKS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
    aten.adaptive_max_pool2d_backward.default: 2,
    aten.adaptive_max_pool3d_backward.default: 3,
}
_AVERAGES = (
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten._adaptive_avg_pool3d_backward.default,
)


def forget_pooled_inputs(joint: fx.Graph, whole: Collection[Any]) -> None:
    """A pool's gradient takes the input only for its sizes and strides, so an empty tensor will do."""
    for node in [n for n in joint.nodes if n.target in (*_RANKS, *_AVERAGES) and n.target not in whole]:
        grad, x = node.args[:2]
        with joint.inserting_before(node):
            sizes = [
                size if isinstance(size, int) else joint.call_function(aten.sym_size.int, (x, dim))
                for dim, size in enumerate(example_of(x).shape)
            ]
            order = memory_order(example_of(x))
            empty = joint.call_function(aten.new_empty.default, (grad, [sizes[dim] for dim in order]))
            inverse = [order.index(dim) for dim in range(len(order))]
            node.update_arg(1, joint.call_function(aten.permute.default, (empty, inverse)))
    fill_in_examples(joint)


def _narrow_dtype(argument: fx.Node) -> torch.dtype | None:
    """For an argument of the backward graph that holds such positions, and has no other use."""
    users = list(argument.users)
    if len(users) != 1 or users[0].target not in _RANKS or users[0].args[-1] is not argument:
        return None
    plane = example_of(users[0]).shape[-_RANKS[users[0].target] :]
    if not all(type(size) is int for size in plane):
        return None
    return next((d for d in (torch.int16, torch.int32) if math.prod(plane) <= torch.iinfo(d).max), None)


def narrow_saved_positions(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    output = forward.graph.output_node()
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    results = leaves(output.args[0])
    for n, saved in enumerate(results[first_saved:], first_saved):
        argument = arguments.get(saved.name)
        if argument is None or saved.op == "placeholder" or not (dtype := _narrow_dtype(argument)):
            continue
        # Saved tensors and arguments are matched by name, so it must be free in both graphs.
        name = f"{saved.name}_narrow"
        with forward.graph.inserting_before(output):
            results[n] = forward.graph.create_node(
                "call_function", aten._to_copy.default, (saved,), {"dtype": dtype}, name
            )
        output.args = (tuple(results),)
        fill_in_examples(forward.graph)
        (user,) = argument.users
        with backward.graph.inserting_before(argument):
            narrow = backward.graph.placeholder(name)
        with backward.graph.inserting_before(user):
            wide = backward.graph.call_function(aten._to_copy.default, (narrow,), {"dtype": torch.int64})
        narrow.meta["val"], wide.meta["val"] = example_of(results[n]), example_of(argument)
        user.replace_input_with(argument, wide)
        backward.graph.erase_node(argument)
        forward.recompile()
        backward.recompile()
