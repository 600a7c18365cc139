"""Operators: their names, schemas and stock decompositions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

Decompositions = dict[Any, Callable[..., Any]]

assert_on_device = torch._assert_async
"""Checks a tensor of one bool without waiting for it."""


def named_decompositions(names: Iterable[str]) -> Decompositions:
    aten = torch.ops.aten
    return {**get_decompositions([getattr(aten, name) for name in names if hasattr(aten, name)])}


def stock_decompositions(beyond_core: Iterable[str]) -> Decompositions:
    """torch's decompositions into core ATen, and those that it has for the named operators."""
    return {**_core_aten_decompositions_post_autograd(), **named_decompositions(beyond_core)}


def operator_name(target: Any) -> str | None:
    """The path under `torch.ops`, such as "aten.add.Tensor"."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, OpOverload) else None


def namespace_of(target: Any) -> str | None:
    """Such as "aten", for an operator or one of its overloads."""
    return str(target).partition(".")[0] if isinstance(target, OpOverload | OpOverloadPacket) else None


def is_functional(target: Any) -> bool:
    return isinstance(target, OpOverload) and not target._schema.is_mutable


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of an operator in the order of its schema, defaults included."""
    return {
        formal.name: args[place] if place < len(args) else kwargs.get(formal.name, formal.default_value)
        for place, formal in enumerate(target._schema.arguments)
    }


def overloads_of(operator: Any) -> list[Any]:
    """Those of an overload, of a packet such as `torch.ops.aten.add`, or of a `torch.library.custom_op`."""
    if isinstance(operator, OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    overload = operator._opoverload if isinstance(operator, CustomOpDef) else operator
    return [overload] if isinstance(overload, OpOverload) else []


def has_kernel(overload: Any, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), dispatch_key)


def is_composite(overload: Any) -> bool:
    """Whether autograd splits the operator into others, or no dispatcher knows it. No graph then holds it."""
    is_known = torch._C._dispatch_has_kernel(overload.name())
    return not is_known or has_kernel(overload, "CompositeImplicitAutograd")
