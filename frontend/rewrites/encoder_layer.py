"""The one operator that `nn.TransformerEncoderLayer` calls in inference, written out as eager computes it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.internals.dynamo import register_own_fake
from stepwell.internals.operators import has_kernel, named_arguments

ENCODER_LAYER = torch.ops.aten._transformer_encoder_layer_fwd.default

_KEY_PADDING = 1
"""The `mask_type` of a mask that has a row for each sequence."""


def _attend(x: Tensor, given: dict[str, Any]) -> Tensor:
    heads = given["num_heads"]
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for weight, bias in zip(given["qkv_weight"].chunk(3), given["qkv_bias"].chunk(3), strict=True)
    )
    scores = (query * (given["embed_dim"] // heads) ** -0.5) @ key.mT
    if (mask := given["mask"]) is not None:
        if given["mask_type"] == _KEY_PADDING:
            mask = mask[:, None, None]
        # Unlike in training, a floating-point mask is not added: whatever is not zero hides its key.
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    joined = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
    return F.linear(joined, given["proj_weight"], given["proj_bias"])


def _feed_forward(x: Tensor, given: dict[str, Any]) -> Tensor:
    x = F.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
    # On a GPU, eager takes cuBLAS's GELU.
    x = F.gelu(x, approximate="tanh" if x.is_cuda else "none") if given["use_gelu"] else x.relu()
    return F.linear(x, given["ffn_weight_2"], given["ffn_bias_2"])


def encoder_layer(*args: Any, **kwargs: Any) -> Tensor:
    given = named_arguments(ENCODER_LAYER, args, kwargs)
    x: Tensor = given["src"]
    for number, block in enumerate((_attend, _feed_forward), 1):
        norm = x.shape[-1:], given[f"norm_weight_{number}"], given[f"norm_bias_{number}"], given["eps"]
        if given["norm_first"]:
            x = block(F.layer_norm(x, *norm), given) + x
        else:
            x = F.layer_norm(block(x, given) + x, *norm)
    return x


# torch 2.11 cannot trace the operator with symbolic sizes, and Dynamo would leave the layer to eager.
if not has_kernel(ENCODER_LAYER, "Meta"):
    register_own_fake(ENCODER_LAYER, encoder_layer)
