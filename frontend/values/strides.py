"""The order in which a traced tensor's dimensions lie in memory."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from stepwell.internals.symbols import traced_value


def usual(number: int | torch.SymInt) -> int:
    """A number as it was when traced, which adds no guard."""
    traced = traced_value(number) if isinstance(number, torch.SymInt) else number
    return 2 if traced is None else traced


def memory_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. Those that span nothing stay in place."""
    spanning = [dim for dim in range(x.dim()) if usual(x.size(dim)) > 1 and usual(x.stride(dim))]
    ordered = iter(sorted(spanning, key=lambda dim: -usual(x.stride()[dim])))
    return [next(ordered) if dim in spanning else dim for dim in range(x.dim())]


def is_in_order(x: Tensor) -> bool:
    """Convolutions read a layout even from the stride of a dimension of size 1, so that counts too."""
    dims = [(usual(size), usual(stride)) for size, stride in zip(x.shape, x.stride(), strict=True)]
    return memory_order(x) == list(range(x.dim())) and all(
        outer_stride >= inner_size * inner_stride
        for (outer_size, outer_stride), (inner_size, inner_stride) in pairwise(dims)
        if 1 in (outer_size, inner_size) and outer_stride
    )


def dense_strides(shape: list[Any], like: Tensor) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(memory_order(like)):
        strides[dim], step = step, step * shape[dim]
    return strides


def is_dense(x: Tensor) -> bool:
    shape = list(map(usual, x.shape))
    strides = zip(shape, map(usual, x.stride()), dense_strides(shape, x), strict=True)
    return all(size <= 1 or given == dense for size, given, dense in strides)
