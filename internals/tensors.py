"""Tensors and their memory. What runs on every call avoids the dispatcher, which costs more than a kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""Takes a shape, strides and a dtype. A GPU's tensor goes on the current device."""

suggested_memory_format = suggest_memory_format

_bindings: Any = torch._C._dynamo.guards

ALLOCATORS: dict[str, Allocator] = {
    "cpu": _bindings._empty_strided_cpu,
    "cuda": _bindings._empty_strided_cuda,
}

reinterpret: Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...], int], torch.Tensor] = (
    _bindings._reinterpret_tensor
)
"""The same memory with another shape and strides, starting the given number of elements further on."""

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""How often a tensor has been updated in place. An inference tensor keeps no count, and raises."""

DATA_POINTER_FUNCTION: int = _bindings._torchinductor_pyobject_tensor_data_ptr
"""The address of `void *data_ptr(PyObject *tensor)`."""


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


def dynamo_example_of(part: Any) -> Any:
    """The fake value that a node of Dynamo's graph was traced with. Anything else stands for itself."""
    return part.meta.get("example_value") if isinstance(part, torch.fx.Node) else part


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is one of the wrappers of `torch.func`, which have no memory of their own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(tensor: torch.Tensor) -> bool:
    """By `vmap`, or by the older one that `is_grads_batched` uses."""
    functorch: Any = torch._C._functorch
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its elements lie at its address, by its strides. Any dispatch key that an ordinary tensor
    lacks says otherwise, as for a lazy negation, a tensor of zeros with no memory, or a wrapper."""
    return not _dispatch_keys(tensor) & ~_ordinary_keys(tensor.device.type)


def _dispatch_keys(tensor: torch.Tensor) -> int:
    keys: Any = torch._C._dispatch_keys(tensor)
    return int(keys.raw_repr())


@cache
def _ordinary_keys(device_type: str) -> int:
    with torch.inference_mode(False), _disable_current_modes(), torch._C._DisableFuncTorch():
        return _dispatch_keys(torch.empty(0, device=device_type))


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """One native call that says whether its arguments, all distinct, have the types, dispatch keys, dtypes,
    devices, sizes and strides of these. It keeps none of them alive."""
    guards = _bindings.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def inner_tensors(tree: Any) -> list[torch.Tensor]:
    """The tensors in it, with those that a subclass wraps in its place."""
    found = []
    for leaf in leaves(tree):
        if is_traceable_wrapper_subclass(leaf):
            found += inner_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif storage_id(leaf) is not None:
            found.append(leaf)
    return found


def inner_paths(example: Any) -> list[str]:
    """The dotted names of the tensors that a subclass wraps, in the order of `inner_tensors`."""
    names = example.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(example) else ()
    paths = []
    for name in names:
        if is_traceable_wrapper_subclass(part := getattr(example, name)):
            paths += [f"{name}.{path}" for path in inner_paths(part)]
        elif storage_id(part) is not None:
            paths.append(name)
    return paths


def may_overlap(sharers: Sequence[torch.Tensor]) -> bool:
    """AOTAutograd's cautious test on tensors of one storage. If it holds, their base is traced instead."""
    return len(_bindings.compute_overlapping_tensors(list(sharers), symbolic=True)) > 1


def has_tangents(tree: Any) -> bool:
    """Whether it holds a dual tensor of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(leaf).tangent is not None
        for leaf in leaves(tree)
        if isinstance(leaf, torch.Tensor)
    )


def storage_id(example: Any) -> int | None:
    """What identifies a tensor's storage, even a fake one's."""
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    while is_transformed(example):
        example = torch._C._functorch.get_unwrapped(example)
    return int(example.untyped_storage()._cdata)


def share_storage(first: Any, second: Any) -> bool:
    return (storage := storage_id(first)) is not None and storage == storage_id(second)


def was_updated(example: torch.Tensor) -> bool:
    """Whether its memory has been written since it was made."""
    return not example.is_inference() and example._version > 0


def with_memory(x: torch.Tensor) -> torch.Tensor:
    """Zeros that have no memory, as the gradient of `sgn` has none, crash an operator in a dispatch mode."""
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if x._is_zerotensor() else x
