"""The operators that are rewritten into others while tracing, and so need no lowering.

An operator with a lowering is never decomposed: the lowering knows more, and it keeps eager's strides.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepwell.frontend.aten import lowering_of
from stepwell.frontend.internals import Decompositions, named_arguments, stock_decompositions

_BEYOND_CORE = ("_batch_norm_no_update", "_batch_norm_with_update_functional", "batch_norm_backward")
"""Decompositions that torch has, but leaves out of its core set."""

_FUSED_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")

torch.library.define(
    "stepwell::attention_backward",
    "(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor output, Tensor log_mass, Tensor? bias, "
    "SymInt? last_visible, float? scale) -> Tensor[]",
)


def _attention_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    bias = rest[2]
    return [torch.empty_like(operand) for operand in (query, key, value, bias) if operand is not None]


torch.library.register_fake("stepwell::attention_backward", _attention_gradients)


def _attention_backward(kernel: str) -> tuple[Any, Callable[..., Any]]:
    """One operator for all four kernels. It takes none of their random state, so none is saved."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_backward").default

    def decompose(*args: Any, **kwargs: Any) -> Any:
        given = named_arguments(operator, args, kwargs)
        if given["dropout_p"] != 0:
            return NotImplemented
        grad, query, key, value = args[:4]
        last_visible = key.shape[-2] - query.shape[-2] if kernel == "flash_attention" else 0
        gradients = torch.ops.stepwell.attention_backward(
            *(grad, query, key, value, given["out"], given["logsumexp"]),
            given.get("attn_mask", given.get("attn_bias")),
            last_visible if given["is_causal"] else None,
            given["scale"],
        )
        if "grad_input_mask" not in given:
            return tuple(gradients[:3])
        return *gradients[:3], gradients[3] if given["grad_input_mask"][3] and gradients[3:] else None

    return operator, decompose


@cache
def decompositions() -> Decompositions:
    stock = stock_decompositions(_BEYOND_CORE)
    kept = {operator: rule for operator, rule in stock.items() if lowering_of(operator) is None}
    return kept | dict(map(_attention_backward, _FUSED_ATTENTION))
