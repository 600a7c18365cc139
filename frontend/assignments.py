"""A rewrite of Dynamo's graph, which has to come before autograd sees it.

The gradient of `x[mask] = row` gathers the masked rows, whose number depends on data. Dynamo gives up on
such a frame and runs it eagerly. Written as a choice between `row` and `x`, the gradient is a plain sum.
"""

from operator import setitem

import torch
from torch import Tensor, fx


def _assign_where(x: Tensor, mask: Tensor, row: Tensor) -> None:
    x.copy_(torch.where(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), row, x))


def _assigns_one_row(node: fx.Node) -> bool:
    examples = [part.meta.get("example_value") for part in node.args if isinstance(part, fx.Node)]
    match examples:
        case [Tensor() as x, Tensor(dtype=torch.bool) as mask, Tensor(requires_grad=True) as row]:
            alike = x.dtype is row.dtype and x.device == mask.device == row.device
            return alike and mask.dim() > 0 and row.dim() <= x.dim() - mask.dim()
    return False


def rewrite_masked_assignments(graph: fx.GraphModule) -> None:
    found = [node for node in graph.graph.nodes if node.target is setitem and _assigns_one_row(node)]
    for node in found:
        node.target = _assign_where
    if found:
        graph.recompile()
