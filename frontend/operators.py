"""Operators of our own, which tracing puts into graphs. Each has a lowering."""

from typing import Any

import torch
from torch import Tensor

from stepwell.dialects.graph.attention import keeps_peak

SEED_ARGUMENTS = (1 << 62, [2])
"""What `randint` is given to draw a key and a first counter."""

COMPUTING = ("attention", "attention_backward", "dropout", "normalize", "softmax_statistics")
"""Those that may end up in a graph that torch runs."""

_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, SymInt? last_visible, float? scale, float p,"
    " Tensor? seed"
)


def _attention_results(
    query: Tensor, key: Tensor, value: Tensor, *more: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    log_mass, peak = (query.new_empty(rows, dtype=wide) for _ in range(2))
    order = more[5] if more[5:] and more[5] else tuple(range(query.dim()))
    output = torch.empty_permuted((*rows, value.shape[-1]), order, dtype=query.dtype, device=query.device)
    return output, log_mass, peak


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.numbers, ctx.in_float32 = inputs[4:7], inputs[9]
    ctx.save_for_backward(*inputs[:4], inputs[7], *output)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_attention(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *operands, seed, output, log_mass, peak = ctx.saved_tensors
    query, key, _, bias = operands
    keys, last_visible = key.shape[-2], ctx.numbers[0]
    has_mask = bias is not None or isinstance(last_visible, torch.SymInt) or bool(last_visible)
    if isinstance(keys, int) and not keeps_peak(query.itemsize == 2, has_mask, keys):
        peak = None  # It is zero, and need not be stored.
    saved = seed, grad, output, log_mass, peak
    found = torch.ops.stepwell.attention_backward(*operands, *ctx.numbers, *saved, ctx.in_float32)
    return tuple(found[n] if needed else None for n, needed in enumerate(ctx.needs_input_grad))


def _attention_gradients(*arguments: Any) -> list[Tensor]:
    return [torch.empty_like(operand) for operand in arguments[:4] if operand is not None]


# Row `i` sees the keys up to `i + last_visible`. A weight is `exp(score - peak - log_mass)`.
# `order` lists the result's dimensions as they lie in memory, outermost first.
# `in_float32` says that eager differentiates it in float32, and so never sees the rounded result.
torch.library.define(
    "stepwell::attention",
    f"({_ATTENTION}, int[]? order=None, bool in_float32=False) -> (Tensor, Tensor, Tensor)",
)
torch.library.register_fake("stepwell::attention", _attention_results)
torch.library.register_autograd(
    "stepwell::attention", _differentiate_attention, setup_context=_save_attention
)

torch.library.define(
    "stepwell::attention_backward",
    f"({_ATTENTION}, Tensor grad, Tensor output, Tensor log_mass, Tensor? peak, bool in_float32=False)"
    " -> Tensor[]",
)
torch.library.register_fake("stepwell::attention_backward", _attention_gradients)


def _similarities(query: Tensor, key: Tensor) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty((*query.shape[:-1], key.shape[-2]), dtype=wide)


def _modified_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [*map(torch.empty_like, (query, key, value)), _similarities(query, key)]


# `query @ key^T`, not yet rounded. Heads may share their keys.
torch.library.define("stepwell::similarities", "(Tensor query, Tensor key) -> Tensor")
torch.library.register_fake("stepwell::similarities", _similarities)

# Attention whose `scores`, if given, are a pointwise function of those similarities, with a derivative of
# `slope`. The last gradient is that of the scores. A row that sees no key has a `log_mass` of -inf.
_MODIFIED = "Tensor query, Tensor key, Tensor value, Tensor? scores, Tensor mask, float scale"
torch.library.define("stepwell::modified_attention", f"({_MODIFIED}) -> (Tensor, Tensor, Tensor)")
torch.library.register_fake("stepwell::modified_attention", _attention_results)
torch.library.define(
    "stepwell::modified_attention_backward",
    f"({_MODIFIED}, Tensor? slope, Tensor output, Tensor log_mass, Tensor grad, Tensor? grad_log_mass)"
    " -> Tensor[]",
)
torch.library.register_fake("stepwell::modified_attention_backward", _modified_gradients)


def _statistics(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    return x.new_empty(shape), x.new_empty(shape)


# For float32 or float64. The log-softmax is `x - peak - log_mass`, and the results are `log_mass, peak`.
torch.library.define("stepwell::softmax_statistics", "(Tensor x, int dim) -> (Tensor, Tensor)")
torch.library.register_fake("stepwell::softmax_statistics", _statistics)

# The result of a "layer", "group" or "batch" norm, from its statistics.
torch.library.define(
    "stepwell::normalize",
    "(Tensor x, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, str kind) -> Tensor",
)
torch.library.register_fake("stepwell::normalize", lambda x, *_: torch.empty_like(x))

torch.library.define("stepwell::dropout", "(Tensor x, Tensor seed, int stream, float p) -> Tensor")
torch.library.register_fake("stepwell::dropout", lambda x, *_: torch.empty_like(x))


torch.library.define("stepwell::pack", "(Tensor[] parts, int[] offsets) -> Tensor")
torch.library.define("stepwell::unpack", "(Tensor packed, int offset) -> Tensor")


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(*SEED_ARGUMENTS, device=device)
