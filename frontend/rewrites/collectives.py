"""The collectives of torch.distributed. torch runs them, in the graph's order, and they are no fallbacks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

_NAMESPACES = ("_c10d_functional.", "_dtensor.")
_TRACED_WITH_INPUT_STRIDES = ("all_reduce", "all_reduce_coalesced", "broadcast")


def is_collective(operator_name: str) -> bool:
    return operator_name.startswith(_NAMESPACES)


def _on_contiguous(operator: Any, given: Tensor | list[Tensor], *rest: Any) -> Any:
    """The result is contiguous. Traced with other strides, it would be copied before it has arrived."""
    if all(tensor.is_contiguous() for tensor in ([given] if isinstance(given, Tensor) else given)):
        return NotImplemented
    return operator(
        given.contiguous() if isinstance(given, Tensor) else [x.contiguous() for x in given], *rest
    )


def collective_decompositions() -> dict[Any, Any]:
    names = _TRACED_WITH_INPUT_STRIDES if torch.distributed.is_available() else ()
    operators = [getattr(torch.ops._c10d_functional, name).default for name in names]
    return {operator: partial(_on_contiguous, operator) for operator in operators}
