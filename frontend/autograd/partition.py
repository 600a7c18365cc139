"""Which values the forward graph saves, and which the backward graph computes again.

torch's min-cut decides, once dropout has become a function of a seed, so that no mask is left to save.
"""

from collections.abc import Collection, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from stepwell.frontend.autograd.losses import open_log_softmaxes
from stepwell.frontend.autograd.norms import open_norms
from stepwell.frontend.autograd.pooling import forget_pooled_inputs, narrow_saved_positions
from stepwell.frontend.autograd.recomputing import mark_recomputed
from stepwell.frontend.autograd.saved_tensors import donate_saved
from stepwell.frontend.autograd.snapshots import save_snapshots
from stepwell.frontend.operators import SEED_ARGUMENTS
from stepwell.frontend.values.memory import example_of
from stepwell.internals.tracing import stock_partition

aten = torch.ops.aten


def partition(
    whole: Collection[Any], joint: fx.GraphModule, joint_inputs: Sequence[Any], **more: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The `whole` operators must reach ATen or the user's lowering as they are."""
    seed_dropouts(joint.graph)
    if aten._log_softmax.default not in whole:
        open_log_softmaxes(joint.graph)
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            # Under checkpointing, saving a seed or a draw is simpler than replaying torch's generator.
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in joint.graph.nodes:
        if (
            isinstance(x := example_of(node), torch.Tensor)
            and (x.is_conj() or x.is_neg())
            and node.all_input_nodes
        ):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE  # No kernel reads such a lazy view.
    open_norms(joint.graph, whole)
    forget_pooled_inputs(joint.graph, whole)
    mark_recomputed(joint.graph, more["num_fwd_outputs"], whole)
    joint.recompile()
    forward, backward = stock_partition(joint, joint_inputs, **more)
    save_snapshots(forward, backward, more["num_fwd_outputs"])
    narrow_saved_positions(forward, backward, more["num_fwd_outputs"])
    donate_saved(forward, backward, more["num_fwd_outputs"])
    return forward, backward


def _results(node: fx.Node, position: int) -> list[fx.Node]:
    return [user for user in node.users if user.target is getitem and user.args[1] == position]


def seed_dropouts(graph: fx.Graph) -> None:
    """The gradient of dropout is dropout with the same seed.

    Inference gets the same seeds, as a reentrant checkpoint runs once without gradients and once with them.
    """
    seeds: dict[torch.device, fx.Node] = {}
    for stream, node in enumerate(graph.find_nodes(op="call_function", target=aten.native_dropout.default)):
        x, p, train = node.args
        outputs, masks = _results(node, 0), _results(node, 1)
        gradients = [user for mask in masks for user in mask.users]
        only_for_gradients = all(user.target is aten.native_dropout_backward.default for user in gradients)
        if train is False or not isinstance(p, float) or not only_for_gradients:
            continue
        example = example_of(node)[0]
        if example.device not in seeds:
            with graph.inserting_before(node):
                keywords = {"dtype": torch.int64, "device": example.device}
                seed = seeds[example.device] = graph.call_function(
                    aten.randint.default, SEED_ARGUMENTS, keywords
                )
            seed.meta = {**node.meta, "val": example.new_empty(SEED_ARGUMENTS[1], dtype=torch.int64)}
        for dropout in (*outputs, *gradients):
            source = x if dropout in outputs else dropout.args[0]
            dropout.target = torch.ops.stepwell.dropout.default
            dropout.args = (source, seeds[example.device], stream, p)
        for unused in (*masks, node):
            graph.erase_node(unused)
