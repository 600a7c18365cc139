"""Scaled dot-product attention, whichever of torch's four fused kernels was traced."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.index import highest, lowest, maximum, minimum, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape, Tensor
from stepwell.dialects.graph.algebra import Attention, AttentionGradient, Softmax
from stepwell.dialects.graph.attention import FEW_KEYS, keeps_peak
from stepwell.dialects.graph.builder import with_rank
from stepwell.frontend.aten.builder import Number, OpBuilder
from stepwell.frontend.aten.random import surviving_weights, survivors, survivors_gain
from stepwell.frontend.aten.table import lowers

_KEYS_FOR_A_GPU = 1 << 16
"""About four waves of blocks. Causal ones differ in length and fill each other's gaps, so two will do."""


def _per_query_head(b: OpBuilder, x: Value, query: Value) -> Value:
    """Keys or values with the leading sizes of `query`. Neighbouring query heads may share a head."""
    *batch, heads, keys, width = with_rank(x.shape, query.rank)
    x = b.reshape(x, (*batch, heads, keys, width))
    if heads not in (1, wanted := query.shape[-3]):
        repeated = b.broadcast(b.unsqueeze(x, x.rank - 2), (*batch, heads, wanted // heads, keys, width))
        x = b.reshape(repeated, (*batch, wanted, keys, width))
    return b.broadcast(x, (*query.shape[:-2], keys, width))


def _keys_and_values(b: OpBuilder, query: Value, key: Value, value: Value) -> tuple[Value, Value]:
    key, value = _per_query_head(b, key, query), _per_query_head(b, value, query)
    key = b.broadcast(key, (*key.shape[:-1], query.shape[-1]))
    return key, b.broadcast(value, (*key.shape[:-1], value.shape[-1]))


def _scale(b: OpBuilder, query: Value, scale: Number | None) -> Value:
    if scale is None:
        width = maximum(query.shape[-1], 1)  # Empty heads score zero, which must not be multiplied by inf.
        # At run time, a root in float64 would be a call, which serialises the kernel's products.
        dtype = DType.F32 if query.dtype.is_half and not isinstance(width, int) else DType.F64
        return b.cast(b.apply("rsqrt", b.operand(width, dtype)), query.dtype.widened)
    return b.operand(scale, query.dtype.widened)


def _bias(b: OpBuilder, bias: Value, dtype: DType) -> Value:
    if bias.dtype is DType.BOOL:
        return b.where(bias, b.full(0, dtype), -math.inf)
    return b.cast(bias, dtype)


def _visible(b: OpBuilder, query: Value, key: Value, last_visible: Number) -> Value:
    return b.apply("le", b.iota(key.shape[-2]), b.add(b.iota(query.shape[-2], 1), last_visible))


def _has_bias_from_mask(call: fx.Node) -> bool:
    """For cuDNN, torch turns a mask of bools into a bias of 0 and -65504."""
    if call.target is not torch.ops.aten._scaled_dot_product_cudnn_attention.default:
        return False
    source, node = call.meta.get("source_fn_stack"), call.args[3]
    while source and isinstance(node, fx.Node) and node.meta.get("source_fn_stack") == source and node.args:
        if node.target is torch.ops.aten.where.self:
            return True
        node = node.args[0]
    return False


@lowers("_scaled_dot_product_flash_attention_for_cpu")
@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def attention(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    *,
    is_causal: bool,
    scale: Number | None,
    attn_mask: Value | None = None,
    attn_bias: Value | None = None,
) -> tuple[Value, Value]:
    """Tracing has rewritten the calls that have dropout, and nothing reads a result after the second."""
    key, value = _keys_and_values(b, query, key, value)
    if bias := attn_mask or attn_bias:
        bias = b.broadcast(_bias(b, bias, query.dtype.widened), (*query.shape[:-1], key.shape[-2]))
    fused = Attention(query, key, value, _scale(b, query, scale), bias, None, is_causal, True)
    fused.bias_from_mask = _has_bias_from_mask(b.node)
    output, log_mass = b.insert(fused).results
    return output, _as_traced(b, log_mass, b.result_type(1).shape)


def _as_traced(b: OpBuilder, log_mass: Value, shape: Shape) -> Value:
    """One kernel pads its rows, one adds a dimension, and either may leave the result empty."""
    if 0 in shape:
        return b.full(0, log_mass.dtype)
    last = log_mass.rank - 1
    return b.reshape(b.pad(log_mass, last, 0, shape[last]), shape)


@lowers("_scaled_dot_product_flash_attention.default")
def flash_attention(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    *,
    is_causal: bool,
    scale: Number | None,
) -> tuple[Value, Value]:
    """This kernel lines the last query up with the last key, and the others the first with the first."""
    mask = None
    if is_causal and (surplus := key.shape[-2] - query.shape[-2]) != 0:
        is_causal, mask = False, _visible(b, query, key, surplus)
    return attention(b, query, key, value, is_causal=is_causal, scale=scale, attn_mask=mask)


def _scored(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    last_visible: Number | None,
    scale: Number | None,
    p: float,
    seed: Value | None,
) -> dict[str, Any]:
    """The fields that attention and its gradients share."""
    key, value = _keys_and_values(b, query, key, value)
    pairs, mask = (*query.shape[:-1], key.shape[-2]), None
    if bias and bias.dtype is DType.BOOL:
        bias, mask = None, bias
    if last_visible is not None and last_visible != 0:
        visible = _visible(b, query, key, last_visible)
        mask = b.apply("and", mask, visible) if mask else visible
    return {
        "query": query,
        "key": key,
        "value": value,
        "scale": _scale(b, query, scale),
        "bias": bias and b.broadcast(b.cast(bias, query.dtype.widened), pairs),
        "mask": mask and b.broadcast(mask, pairs),
        "causal": last_visible == 0,
        "kept": seed
        and (
            surviving_weights(b, seed, pairs, p) if query.dtype.is_half else survivors(b, seed, 0, pairs, p)
        ),
    }


def _needs_peak(scored: dict[str, Any]) -> bool:
    has_mask = bool(scored["bias"] or scored["mask"])
    return keeps_peak(scored["query"].dtype.is_half, has_mask, highest(scored["key"].shape[-2]))


@lowers("stepwell:attention")
def attention_for_training(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    last_visible: Number | None,
    scale: Number | None,
    p: float,
    seed: Value | None,
) -> Sequence[Value]:
    shared = _scored(b, query, key, value, bias, last_visible, scale, p, seed)
    fused = Attention(**shared, empty_rows_are_zero=True, gives_peak=_needs_peak(shared))
    output, log_mass, *peak = b.insert(fused).results
    return (
        b.scaled(output, survivors_gain(p)),
        log_mass,
        *(peak or [b.full(0, log_mass.dtype, log_mass.shape)]),
    )


@lowers("stepwell:attention_backward")
def attention_backward(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    last_visible: Number | None,
    scale: Number | None,
    p: float,
    seed: Value | None,
    grad: Value,
    output: Value,
    log_mass: Value,
    peak: Value | None,
    in_float32: bool,
) -> Sequence[Value]:
    shared = _scored(b, query, key, value, bias, last_visible, scale, p, seed)
    return _gradients(b, shared, p, grad, output, log_mass, peak, in_float32=in_float32)


@lowers("stepwell:similarities")
def similarities(b: OpBuilder, query: Value, key: Value) -> Value:
    return b.matmul(query, b.swap(_per_query_head(b, key, query)))


def _modified(
    b: OpBuilder, query: Value, key: Value, value: Value, scores: Value | None, mask: Value, scale: Number
) -> dict[str, Any]:
    shared = _scored(b, query, key, value, b.cast(mask, DType.BOOL), None, 1 if scores else scale, 0, None)
    return shared | {"similarity": scores and b.broadcast(scores, shared["mask"].shape)}


@lowers("stepwell:modified_attention")
def modified_attention(
    b: OpBuilder, query: Value, key: Value, value: Value, scores: Value | None, mask: Value, scale: Number
) -> Sequence[Value]:
    shared = _modified(b, query, key, value, scores, mask, scale)
    output, log_mass, peak = b.insert(Attention(**shared, gives_peak=True)).results
    is_empty = b.equal(log_mass, -math.inf)
    return b.where(b.unsqueeze(is_empty, -1), 0, output), log_mass, b.where(is_empty, -math.inf, peak)


@lowers("stepwell:modified_attention_backward")
def modified_attention_backward(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    scores: Value | None,
    mask: Value,
    scale: Number,
    slope: Value | None,
    output: Value,
    log_mass: Value,
    grad: Value,
    grad_log_mass: Value | None,
) -> Sequence[Value]:
    shared = _modified(b, query, key, value, scores, mask, scale)
    shared["slope"] = slope and b.broadcast(b.cast(slope, query.dtype.widened), shared["mask"].shape)
    log_mass = b.where(b.equal(log_mass, -math.inf), 0, log_mass)
    return _gradients(b, shared, 0, grad, output, log_mass, None, grad_log_mass)


def _gradients(
    b: OpBuilder,
    shared: dict[str, Any],
    p: float,
    grad: Value,
    output: Value,
    log_mass: Value,
    peak: Value | None,
    grad_log_mass: Value | None = None,
    in_float32: bool = False,
) -> Sequence[Value]:
    query = shared["query"]
    rows, wide, gain = query.shape[:-1], query.dtype.widened, survivors_gain(p)
    grad, output = (b.broadcast(x, (*rows, shared["value"].shape[-1])) for x in (grad, output))
    # Dropout's gain is taken out of `output` here, and put into every gradient at the end.
    expected = b.scaled(b.sum(b.mul(b.widen(grad), b.widen(output)), [len(rows)]), 1 - p)
    shared |= {
        "grad": grad,
        "peak": b.broadcast(peak, rows) if peak else b.full(0, wide, rows),
        "peak_is_highest": peak is not None and _needs_peak(shared),
        "log_mass": b.cast(b.reshape(b.slice(log_mass, len(rows) - 1, 0, rows[-1]), rows), wide),
        "expected": b.reshape(expected, rows),
    }
    shared["expected"] = _corrected(b, shared, in_float32 or not query.dtype.is_half)
    if grad_log_mass:
        shared["expected"] = b.sub(shared["expected"], b.cast(grad_log_mass, wide))

    def gradient(operand: str, type: Tensor) -> Value:
        if operand == "value" and rows[-1] == 1 and not query.dtype.is_half:
            # A lone row's forward kernel sums its scores in another order. Beside that kernel's peak, a
            # weight of 1 would be off by an ulp of its score, which 16 bits do not show.
            return b.mul(b.swap(_weights(b, shared)), b.widen(grad))
        summed = _heads_summed_at_once(b, shared, type) if operand in ("key", "value") else 1
        unordered = operand == "query" and query.dtype.is_half and not b.state.deterministic
        return b.emit(AttentionGradient(**shared, of=operand, summed_heads=summed, unordered=unordered))

    return [
        _summed_to(b, b.scaled(gradient(operand, type), gain), type)
        for operand, type in zip(("query", "key", "value", "bias"), b.types, strict=False)
        if isinstance(type, Tensor)
    ]


def _heads_summed_at_once(b: OpBuilder, shared: dict[str, Any], type: Tensor) -> int:
    """Of the query heads that share a key. One block then takes them all, so enough blocks must be left.

    A mask may give each head its own span.
    """
    *batch, heads, keys, _ = shared["key"].shape
    group = heads // with_rank(type.shape, 3)[-3]
    if (
        b.on_cpu
        or shared["mask"]
        or shared["bias"]
        or not isinstance(heads, int)
        or not isinstance(group, int)
    ):
        return 1
    points = b.memory.sizes.hint(product((*batch, heads, keys)))
    fewest = _KEYS_FOR_A_GPU // 2 if shared["causal"] else _KEYS_FOR_A_GPU
    return max(n for n in range(1, max(group, 1) + 1) if n == 1 or (group % n == 0 and points >= n * fewest))


def _corrected(b: OpBuilder, shared: dict[str, Any], always: bool) -> Value:
    """Shifting a row's scores changes nothing, so the gradient of a shift is what `expected` is off by.

    Unless `always`, this is done for few keys only. Their number at run time decides, and not its hint.
    """
    expected: Value = shared["expected"]
    keys = shared["key"].shape[-2]
    if always or highest(keys) <= FEW_KEYS:
        return b.add(expected, b.emit(AttentionGradient(**shared, of="shift")))
    if lowest(keys) > FEW_KEYS:
        return expected
    from_the_end = {"key": 2, "value": 2} | dict.fromkeys(("bias", "mask", "kept", "similarity", "slope"), 1)
    first_keys: dict[str, Any] = {
        name: b.slice(x, x.rank - from_the_end[name], 0, minimum(keys, FEW_KEYS))
        for name, x in shared.items()
        if name in from_the_end and x
    }
    shift = b.emit(AttentionGradient(**shared | first_keys, of="shift"))
    return b.add(expected, b.where(b.apply("le", b.operand(keys, DType.I64), FEW_KEYS), shift, 0))


def _weights(b: OpBuilder, scored: dict[str, Any]) -> Value:
    """Written out, and so with a softmax of their own."""
    query, key, bias, kept = (scored[name] for name in ("query", "key", "bias", "kept"))
    scores = b.mul(scored.get("similarity") or b.matmul(query, b.swap(key)), scored["scale"])
    scores = b.add(scores, bias) if bias else scores
    for visible in filter(None, (scored["mask"], scored["causal"] and _visible(b, query, key, 0))):
        scores = b.where(visible, scores, -math.inf)
    weights = b.emit(Softmax(scores, scores.rank - 1, empty_rows_are_zero=True))
    return b.where(kept, weights, 0) if kept else weights


def _summed_to(b: OpBuilder, grad: Value, type: Tensor) -> Value:
    """The gradient of an operand that was broadcast, or whose heads were shared."""
    shape = (1,) * (grad.rank - len(type.shape)) + type.shape
    if repeated := [dim for dim, size in enumerate(shape) if size == 1 and grad.shape[dim] != 1]:
        grad = b.sum(grad, repeated)
    *batch, heads, rows, width = grad.shape
    if heads != shape[-3]:
        grad = b.sum(b.reshape(grad, (*batch, shape[-3], heads // shape[-3], rows, width)), [len(batch) + 1])
    return b.reshape(grad, type.shape)
