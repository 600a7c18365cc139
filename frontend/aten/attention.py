"""Scaled dot-product attention, whichever of torch's four fused kernels was traced."""

import math
from collections.abc import Sequence

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape, Tensor
from stepwell.dialects.graph.algebra import Attention
from stepwell.dialects.scalar.functions import Combiner
from stepwell.frontend.aten.builder import Number, OpBuilder
from stepwell.frontend.aten.random import repeatable_dropout
from stepwell.frontend.aten.table import lowers


def _per_query_head(b: OpBuilder, x: Value, query: Value) -> Value:
    """Keys or values with the leading sizes of `query`. Neighbouring query heads may share a head."""
    *batch, heads, keys, width = x.shape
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
        return b.cast(b.apply("rsqrt", b.operand(query.shape[-1], DType.F64)), query.dtype.widened)
    return b.operand(scale, query.dtype.widened)


def _bias(b: OpBuilder, bias: Value, dtype: DType) -> Value:
    if bias.dtype is DType.BOOL:
        return b.where(bias, b.full(0, dtype), -math.inf)
    return b.cast(bias, dtype)


def _visible(b: OpBuilder, query: Value, key: Value, last_visible: Number) -> Value:
    return b.apply("le", b.iota(key.shape[-2]), b.add(b.iota(query.shape[-2], 1), last_visible))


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


def _scores(
    b: OpBuilder, query: Value, key: Value, bias: Value | None, last_visible: Number | None, factor: Value
) -> Value:
    """Row `i` sees the keys up to `i + last_visible`."""
    scores = b.mul(b.matmul(query, b.swap(key)), factor)
    if bias:
        scores = b.add(scores, _bias(b, bias, scores.dtype))
    if last_visible is None:
        return scores
    return b.where(_visible(b, query, key, last_visible), scores, -math.inf)


@lowers("stepwell:attention_with_dropout")
def attention_with_dropout(
    b: OpBuilder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    last_visible: Number | None,
    scale: Number | None,
    p: float,
    seed: Value,
) -> tuple[Value, Value]:
    key, value = _keys_and_values(b, query, key, value)
    scores, last = _scores(b, query, key, bias, last_visible, _scale(b, query, scale)), query.rank - 1
    peak = b.reduce(Combiner.MAX, scores, [last])
    log_mass = b.add(peak, b.apply("log", b.sum(b.apply("exp", b.sub(scores, peak)), [last])))
    log_mass = b.where(b.equal(peak, -math.inf), 0, log_mass)
    weights = repeatable_dropout(b, b.apply("exp", b.sub(scores, log_mass)), p, seed)
    return b.matmul(b.cast(weights, query.dtype), value), b.reshape(log_mass, query.shape[:-1])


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
) -> Sequence[Value]:
    """Recomputes the weights from the saved log of each row's mass."""
    key, value = _keys_and_values(b, query, key, value)
    factor, last = _scale(b, query, scale), query.rank - 1
    scores = _scores(b, query, key, bias, last_visible, factor)
    log_mass = b.reshape(b.slice(log_mass, last - 1, 0, query.shape[-2]), (*query.shape[:-1], 1))
    weights = b.apply("exp", b.sub(scores, b.cast(log_mass, scores.dtype)))
    expected = b.sum(b.mul(b.widen(grad), b.widen(output)), [last])
    weight_grad = repeatable_dropout(b, b.matmul(grad, b.swap(value)), p, seed)
    score_grad = b.mul(weights, b.sub(weight_grad, expected))
    narrow = b.cast(score_grad, query.dtype)
    gradients = (
        b.mul(b.matmul(narrow, key), factor),
        b.mul(b.matmul(b.swap(narrow), query), factor),
        b.matmul(b.swap(b.cast(repeatable_dropout(b, weights, p, seed), query.dtype)), grad),
        score_grad,
    )
    return [
        _summed_to(b, g, type)
        for g, type in zip(gradients, b.types, strict=False)
        if isinstance(type, Tensor)
    ]


def _summed_to(b: OpBuilder, grad: Value, type: Tensor) -> Value:
    """The gradient of an operand that was broadcast, or whose heads were shared."""
    shape = (1,) * (grad.rank - len(type.shape)) + type.shape
    grad = b.sum(grad, [dim for dim, size in enumerate(shape) if size == 1])
    *batch, heads, rows, width = grad.shape
    if heads != shape[-3]:
        grad = b.sum(b.reshape(grad, (*batch, shape[-3], heads // shape[-3], rows, width)), [len(batch) + 1])
    return b.reshape(grad, type.shape)
