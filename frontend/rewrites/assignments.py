"""Rewrites of the updates in Dynamo's graph, which have to come before AOTAutograd sees them.

The gradient of `x[mask] = row` gathers the masked rows, whose number depends on data. Dynamo gives up on
such a frame and runs it eagerly. Written as a choice between `row` and `x`, the gradient is a plain sum.

AOTAutograd turns `x.index_copy_(...)` and its kin into ops that give a contiguous result, whatever the
strides of `x` were. A `copy_` keeps them.
"""

from collections.abc import Callable
from operator import setitem
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.frontend.rewrites.overlaps import rewrite_overlaps
from stepwell.frontend.values.strides import is_in_order
from stepwell.internals.operators import assert_on_device, overloads_of
from stepwell.internals.symbols import surely_holds
from stepwell.internals.tensors import dynamo_example_of


def assign_where(x: Tensor, mask: Tensor, row: Tensor, trailing: int) -> None:
    """`mask` covers the dimensions of `x` ahead of the last `trailing`."""
    row = row.reshape(row.shape[max(row.dim() - trailing, 0) :])
    x.copy_(torch.where(mask.to(x.device)[(..., *[None] * trailing)], row.to(x.device), x))


def assign_in_turn(x: Tensor, mask: Tensor, rows: Tensor) -> None:
    """Each set element of the mask finds its row by counting the set elements before it."""
    mask = mask.to(x.device)
    assert_on_device(mask.sum() == rows.shape[0], "the mask must pick as many places as there are rows")
    turns = (mask.flatten().cumsum(0) - 1).clamp(0, rows.shape[0] - 1).view(mask.shape)
    x.copy_(torch.where(mask[(..., *[None] * (rows.dim() - 1))], rows[turns], x))


def _as_choice(node: fx.Node) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """What to call in place of an assignment through one mask, and with what."""
    target, subscript, source = node.args
    parts: list[Any] = list(subscript) if isinstance(subscript, tuple) else [subscript]
    masks = [n for n, part in enumerate(parts) if part is not ... and part != slice(None)]
    if len(masks) != 1 or parts.count(...) > 1:
        return None
    before, picked, after = parts[: masks[0]], parts[masks[0]], parts[masks[0] + 1 :]
    match dynamo_example_of(target), dynamo_example_of(picked), dynamo_example_of(source):
        case (Tensor() as x, Tensor(dtype=torch.bool) as mask, Tensor(requires_grad=True) as rows) if (
            x.dtype is rows.dtype and mask.dim()
        ):
            trailing = len(after) if ... in before else x.dim() - mask.dim() - len(before)
            leading = rows.shape[: max(rows.dim() - trailing, 0)]
            if all(isinstance(size, int) and size == 1 for size in leading):
                return assign_where, (target, picked, source, trailing)
            if len(leading) == 1 and surely_holds(leading[0] > 1) and not before:
                return assign_in_turn, (target, picked, source)
    return None


def _through_a_copy(method: str) -> Callable[..., Tensor]:
    def update(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only now does `x` have eager's strides, which Dynamo may have mispredicted."""
        if is_in_order(x):
            return getattr(x, method)(*args, **kwargs)
        return x.copy_(getattr(x.clone(), method)(*args, **kwargs))

    return update


def _may_lose_strides(node: fx.Node) -> bool:
    name, x = str(node.target), dynamo_example_of(node.args[0])
    if not (name.endswith("_") and hasattr(Tensor, name[:-1]) and isinstance(x, Tensor)):
        return False
    tags = {tag for overload in overloads_of(getattr(torch.ops.aten, name, None)) for tag in overload.tags}
    keeps_them = tags & {torch.Tag.pointwise, torch.Tag.inplace_view}
    return not keeps_them


def rewrite_assignments(graph: fx.Graph) -> None:
    rewrite_overlaps(graph)
    for node in graph.nodes:
        if node.target is setitem and (call := _as_choice(node)):
            node.target, node.args = call
        elif node.op == "call_method" and _may_lose_strides(node):
            node.op, node.target = "call_function", _through_a_copy(node.target)
