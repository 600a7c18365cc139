"""The operators that are rewritten into others while tracing, and so need no lowering.

torch's decomposition of an operator that has a lowering is not used: the lowering knows more, and it keeps
eager's strides.
"""

from functools import cache, partial
from typing import Any

import torch

from stepwell.frontend.aten import lowering_of
from stepwell.frontend.operators import draw_seed
from stepwell.frontend.rewrites.embedding_bag import EMBEDDING_BAG_GRADIENTS
from stepwell.frontend.rewrites.encoder_layer import ENCODER_LAYER, encoder_layer
from stepwell.frontend.rewrites.grid_sample import GRID_SAMPLE_BACKWARD, grid_sample_backward
from stepwell.frontend.rewrites.resampling import resampling_decompositions
from stepwell.internals.operators import Decompositions, named_arguments, stock_decompositions
from stepwell.internals.tensors import leaves

_BEYOND_CORE = (
    *("_batch_norm_no_update", "_batch_norm_with_update_functional", "batch_norm_backward"),
    *("as_strided_copy", "narrow_copy", "permute_copy", "unbind_copy", "view_copy"),
    *("dist", "grid_sampler_2d", "ldexp", "tril_indices", "triu_indices"),
)
"""Decompositions that torch has, but leaves out of its core set."""

_SPECIALIZED = {
    **dict.fromkeys(("convolution", "convolution_backward"), ("stride", "dilation")),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm"), ("beta",)),
    "linalg_vector_norm": ("ord",),
    "slice_backward": ("step",),
}
"""Arguments that decide what a lowering builds, and so may not be symbolic."""

ATTENTION_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def _attention_arguments(kernel: str, given: dict[str, Any]) -> tuple[Any, ...]:
    query, key = given["query"], given["key"]
    bias = given.get("attn_mask", given.get("attn_bias"))
    last_visible = key.shape[-2] - query.shape[-2] if kernel == "flash_attention" else 0
    limit = last_visible if given["is_causal"] else None
    return query, key, given["value"], bias, limit, given["scale"], given["dropout_p"]


def _attention_forward(kernel: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """With dropout, our own seed takes the place of the kernel's, and so reaches the backward pass."""
    given = named_arguments(operator, args, kwargs)
    if given["dropout_p"] == 0:
        return NotImplemented
    usual, *rest = operator(**{**given, "dropout_p": 0.0})
    seed = draw_seed(usual.device)
    output, log_mass, peak = torch.ops.stepwell.attention(*_attention_arguments(kernel, given), seed)
    rest[0] = log_mass + peak
    rest[1 if kernel == "efficient_attention" else 5] = seed
    return torch.ops.aten.copy(usual.new_empty_strided(usual.shape, usual.stride()), output), *rest


def _attention_backward(kernel: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """One operator for all four kernels. It takes none of their bookkeeping, so none is saved."""
    given = named_arguments(operator, args, kwargs)
    seed = given["philox_seed"] if given["dropout_p"] else None
    saved = seed, args[0], given["out"], given["logsumexp"], None
    gradients = torch.ops.stepwell.attention_backward(*_attention_arguments(kernel, given), *saved)
    if "grad_input_mask" not in given:
        return tuple(gradients[:3])
    return *gradients[:3], gradients[3] if given["grad_input_mask"][3] and gradients[3:] else None


def _specialize(operator: Any, names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    """Reading a symbolic number makes Dynamo guard on its value. The operator itself stays."""
    given = named_arguments(operator, args, kwargs)
    for number in leaves([given[name] for name in names]):
        if isinstance(number, torch.SymInt | torch.SymFloat):
            (int if isinstance(number, torch.SymInt) else float)(number)
    return NotImplemented


@cache
def decompositions() -> Decompositions:
    stock = stock_decompositions(_BEYOND_CORE)
    table = {operator: rule for operator, rule in stock.items() if lowering_of(operator) is None}
    for name, arguments in _SPECIALIZED.items():
        operator = getattr(torch.ops.aten, name).default
        table[operator] = partial(_specialize, operator, arguments)
    for kernel in ATTENTION_KERNELS:
        for suffix, rule in (("", _attention_forward), ("_backward", _attention_backward)):
            operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{suffix}").default
            table[operator] = partial(rule, kernel, operator)
    return (
        table
        | EMBEDDING_BAG_GRADIENTS
        | resampling_decompositions()
        | {ENCODER_LAYER: encoder_layer, GRID_SAMPLE_BACKWARD: grid_sample_backward}
    )
