"""Cross entropy that saves only its logits and two numbers for each row.

Autograd would save the whole log-softmax, often in float32. Over a large vocabulary that is a model's largest
tensor, and the backward pass can compute it again on its way.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.frontend.values.memory import DTYPES, example_of
from stepwell.internals.operators import Decompositions
from stepwell.internals.tracing import fill_in_examples

aten = torch.ops.aten

_MEAN = 1
"""Among torch's reductions."""


def open_log_softmaxes(joint: fx.Graph) -> None:
    """Write each out, so that the partitioner can choose to save its input."""
    for node in joint.find_nodes(op="call_function", target=aten._log_softmax.default):
        source, dim, _ = node.args
        x, result = example_of(node.all_input_nodes[0]), example_of(node)
        if not (x.dim() and x.dtype in DTYPES and x.is_contiguous() and isinstance(dim, int)):
            continue

        def call(target: Any, *args: Any, like: fx.Node = node, **kwargs: Any) -> fx.Node:
            with joint.inserting_before(like):
                made = joint.call_function(target, args, kwargs)
            made.meta = {key: value for key, value in like.meta.items() if key not in ("val", "tensor_meta")}
            return made

        wide = torch.promote_types(x.dtype, torch.float32)
        rows = source if x.dtype is wide else call(aten._to_copy.default, source, dtype=wide)
        # The partitioner will not compute a reader again that comes after one that it cannot fuse.
        before = call(aten.alias.default, rows)
        statistics = call(torch.ops.stepwell.softmax_statistics.default, rows, dim % x.dim())
        log_mass, peak = (call(getitem, statistics, n) for n in range(2))
        opened = call(aten.sub.Tensor, call(aten.sub.Tensor, before, peak), log_mass)
        if result.dtype is not wide:
            opened = call(aten._to_copy.default, opened, dtype=result.dtype)
        opened.meta["val"] = result
        node.replace_all_uses_with(opened)
        joint.erase_node(node)
        _bypass_detaches(opened)
        fill_in_examples(joint)


def _bypass_detaches(node: fx.Node) -> None:
    """Autograd saves a result through `detach`, which the partitioner never computes again."""
    while detaches := [user for user in node.users if _is_inner_detach(user)]:
        for detach in detaches:
            detach.replace_all_uses_with(node)
            node.graph.erase_node(detach)


def _is_inner_detach(node: fx.Node) -> bool:
    return node.target is aten.detach.default and all(user.op != "output" for user in node.users)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """As in eager, only one element of each row is written. The sum of a row then takes no pass over it."""
    rows = x if x.dim() > 1 else x[None]
    labels = target.long().reshape(rows.shape[0], *rows.shape[2:])
    counts = labels != ignored
    labels = torch.where(counts, labels, 0)
    share = -(grad / total_weight if reduction == _MEAN else grad)
    share = torch.where(counts, share if weight is None else share * weight[labels], 0)
    # `new_zeros` would read the rows as far as the partitioner can tell, and so have them saved.
    zeros = torch.zeros(rows.shape, dtype=rows.dtype, device=rows.device)
    return zeros.scatter(1, labels.unsqueeze(1), share.unsqueeze(1)).view(x.shape)


def loss_decompositions() -> Decompositions:
    return dict.fromkeys(
        (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward
    )
