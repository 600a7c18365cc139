"""The backward pass of `embedding_bag` as lookups and a scatter.

It finds each index's bag from the offsets, and takes none of the forward kernel's bookkeeping. That lets the
forward pass be compiled too, as its lowering makes no bookkeeping.
"""

from typing import Any

import torch
from torch import Tensor

from stepwell.internals.operators import named_arguments

aten = torch.ops.aten

_SUM, _MEAN = 0, 1


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gradient_rows(given: dict[str, Any]) -> Tensor:
    """For each index, the gradient of its bag. Padding, and whatever follows the last bag, gets zeros."""
    grad, indices = _widened(given["grad"]), given["indices"]
    positions, bags = torch.arange(indices.shape[0], device=indices.device), grad.shape[0]
    owners = torch.searchsorted(given["offsets"].long(), positions, right=True) - 1
    owners = owners.masked_fill(indices == given["padding_idx"], bags)
    grad = torch.constant_pad_nd(grad, (0, 0, 0, 1))
    if given["mode"] == _MEAN:
        sizes = owners.new_zeros(bags + 1).index_add(0, owners, torch.ones_like(owners))
        grad = grad / sizes[:, None]
    return grad.index_select(0, owners)


def _table_gradient(*args: Any, **kwargs: Any) -> Any:
    given = named_arguments(aten._embedding_bag_backward.default, args, kwargs)
    if given["mode"] not in (_SUM, _MEAN) or given["sparse"] or given["scale_grad_by_freq"]:
        return NotImplemented
    rows, weights = _gradient_rows(given), given["per_sample_weights"]
    if weights is not None:
        rows = rows * _widened(weights)[:, None]
    table = rows.new_zeros(given["num_weights"], rows.shape[1])
    return table.index_add(0, given["indices"], rows).to(given["grad"].dtype)


def _weights_gradient(*args: Any, **kwargs: Any) -> Any:
    given = named_arguments(aten._embedding_bag_per_sample_weights_backward.default, args, kwargs)
    indices = given["indices"]
    products = (_gradient_rows(given) * _widened(given["weight"].index_select(0, indices))).sum(1)
    return products.masked_fill(indices == given["padding_idx"], 0).to(given["grad"].dtype)


EMBEDDING_BAG_GRADIENTS = {
    aten._embedding_bag_backward.default: _table_gradient,
    aten._embedding_bag_per_sample_weights_backward.default: _weights_gradient,
}
