"""Products of Householder reflections are differentiated in float64.

torch's formula for their gradient inverts each reflection, and in float32 loses up to three digits to that.
How many is then decided by the order of our sums, and the error is often more than twice eager's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from stepwell.internals.tensors import example_of

_PRODUCTS = {
    **{product: product for product in (torch.linalg.householder_product, torch.orgqr, torch.ormqr)},
    "orgqr": Tensor.orgqr,
    "ormqr": Tensor.ormqr,
}
"""By the target of a node, which for a method is its name."""


def _in_float64(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(*given: Any, **named: Any) -> Tensor:
        args, kwargs = map_aggregate((given, named), lambda x: x.double() if isinstance(x, Tensor) else x)
        return product(*args, **kwargs).float()

    return widened


def widen_reflections(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op in ("call_function", "call_method") and node.target in _PRODUCTS:
            result = example_of(node)
            if result.requires_grad and result.dtype is torch.float32:
                node.op, node.target = "call_function", _in_float64(_PRODUCTS[node.target])
