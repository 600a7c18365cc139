"""Tensors and their memory. What runs on every call avoids the dispatcher, which costs more than a kernel."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""Takes a shape, strides and a dtype. A GPU's tensor goes on the current device."""

_bindings: Any = torch._C._dynamo.guards

ALLOCATORS: dict[str, Allocator] = {
    "cpu": _bindings._empty_strided_cpu,
    "cuda": _bindings._empty_strided_cuda,
}

reinterpret: Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...], int], torch.Tensor] = (
    _bindings._reinterpret_tensor
)
"""The same memory with another shape and strides, from so many elements further on."""


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def library_path() -> str:
    """Of the extension module, through which the symbols of torch's OpenMP can be found."""
    return str(torch._C.__file__)


def leaves(tree: Any) -> list[Any]:
    return tree_leaves(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def base_of(view: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it to be a view of, or else itself."""
    return view if view._base is None else view._base


def example_of(part: Any) -> Any:
    """The fake value that Dynamo traced a node with. Anything else stands for itself."""
    return part.meta.get("example_value") if isinstance(part, torch.fx.Node) else part


def storage_of(example: Any) -> int | None:
    """What identifies a tensor's storage, even a fake one's."""
    is_strided = isinstance(example, torch.Tensor) and example.layout is torch.strided
    return example.untyped_storage()._cdata if is_strided else None


def share_storage(first: Any, second: Any) -> bool:
    return (storage := storage_of(first)) is not None and storage == storage_of(second)


def was_updated(example: torch.Tensor) -> bool:
    """Whether its memory has been written since it was made."""
    return not example.is_inference() and example._version > 0
