"""The `foreach` operators, with which optimizers step many tensors, as arithmetic on each tensor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stepwell.internals.operators import Decompositions, is_functional, overloads_of

aten = torch.ops.aten

_AS_ON_ONE_TENSOR = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc
"""
_ON_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_ON_ONE_TENSOR.split()},
    "addcdiv": lambda x, top, bottom, value=1: torch.addcdiv(x, top, bottom, value=value),
    "addcmul": lambda x, left, right, value=1: torch.addcmul(x, left, right, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """A list gives one item to each call. Any other argument goes to all."""
    count = next(len(argument) for argument in args if isinstance(argument, Sequence))
    columns = (argument if isinstance(argument, Sequence) else [argument] * count for argument in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


@cache
def optimizer_decompositions() -> Decompositions:
    """`addcmul` and `addcdiv` with their factors in a tensor stay whole."""
    whole = aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor
    return {
        overload: partial(_for_each, function)
        for name, function in _ON_ONE_TENSOR.items()
        for overload in overloads_of(getattr(aten, f"_foreach_{name}", None))
        if is_functional(overload) and overload not in whole
    }
