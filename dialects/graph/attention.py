"""Rewrites that find attention where it is written out, and its mask where that is a bias."""

import math
from dataclasses import dataclass, replace
from typing import TypeGuard

from stepwell.dialects.core.index import highest, lowest
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Attention, AttentionGradient, Matmul, Scored, Softmax
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import uniform_constant
from stepwell.dialects.graph.movement import Reshape, View
from stepwell.dialects.scalar.ops import Apply, Cast, Constant, Elementwise, applied

FEW_KEYS = 32
"""With more, attention in half precision saves a pass over the scores, as torch's fused kernels do."""


def keeps_peak(is_half: bool, has_mask: bool, most_keys: float) -> bool:
    """Adding a row's peak to the rest of its log-sum-exp loses digits. 16 bits do not show that, unless a
    bias makes the peak huge, or a mask leaves a row one key, whose score must get no gradient."""
    return not is_half or has_mask or most_keys <= FEW_KEYS


find_masks = Rules(GraphBuilder)


def _as_mask(bias: Value, b: GraphBuilder) -> Value | None:
    """Where `bias` is 0, if it is -inf everywhere else."""
    if view := bias.defined_by(View):
        mask = _as_mask(view.x, b)
        return mask and b.emit(view.clone({view.x: mask}))
    if (cast := bias.defined_by(Cast)) and cast.dtype.is_float:
        return _as_mask(cast.x, b)
    if choice := applied(bias, "select"):
        condition, values = choice[0], tuple(map(uniform_constant, choice[1:]))
        if values in ((0, -math.inf), (-math.inf, 0)):
            return b.broadcast(condition if values[0] == 0 else b.apply("not", condition), bias.shape)
    return None


def _with(op: Scored, b: GraphBuilder, bias: Value | None, mask: Value | None) -> tuple[Value, ...]:
    return b.insert(replace(op, bias=bias, mask=mask)).results


@find_masks.rule(Attention, AttentionGradient)
def bias_to_mask(op: Scored, b: GraphBuilder) -> tuple[Value, ...] | None:
    """torch turns a mask into a bias before it calls a kernel. Only a mask lets tiles be skipped."""
    if op.bias is not None and uniform_constant(op.bias) == 0:
        return _with(op, b, None, op.mask)
    mask = op.bias and _as_mask(op.bias, b)
    if mask is None:
        return None
    return _with(op, b, None, b.apply("and", mask, op.mask) if op.mask else mask)


@find_masks.rule(Attention, AttentionGradient)
def drop_full_mask(op: Scored, b: GraphBuilder) -> tuple[Value, ...] | None:
    """transformers passes such a mask only while it is traced. Eager then runs a fused kernel, which does not
    correct the gradients of 16-bit attention by that of a shift."""
    if not op.mask or not uniform_constant(op.mask):
        return None
    is_shift = isinstance(op, AttentionGradient) and op.of == "shift"
    if is_shift and not keeps_peak(op.query.dtype.is_half, bool(op.bias), lowest(op.key.shape[-2])):
        return (b.emit(Constant(0.0, op.result.tensor)),)
    return _with(op, b, op.bias, None)


@find_masks.rule(AttentionGradient)
def forget_peak(op: AttentionGradient, b: GraphBuilder) -> tuple[Value, ...] | None:
    """A mask that made the forward pass keep its peak may have folded away since."""
    is_half, keys = op.query.dtype.is_half, op.key.shape[-2]
    if op.peak_is_highest and not keeps_peak(is_half, bool(op.bias or op.mask), highest(keys)):
        return b.insert(replace(op, peak_is_highest=False)).results
    return None


recognize_attention = Rules(GraphBuilder)

_WIDEST_HEAD = 256
"""A fused kernel keeps whole rows of its operands on chip. Wider ones are better left as two matmuls."""


@dataclass(frozen=True)
class _Scores:
    """`query @ keys * scale + bias`, and -inf where `mask` does not hold.

    `similarity`, if given, stands in for the product.
    """

    query: Value
    keys: Value
    scale: Value
    bias: Value | None = None
    mask: Value | None = None
    similarity: Value | None = None


def _keeps_matrices(op: Op | None) -> TypeGuard[Reshape]:
    return isinstance(op, Reshape) and op.x.rank >= 2 and op.x.shape[-2:] == op.result.shape[-2:]


def _rebatched(x: Value, like: Value, b: GraphBuilder) -> Value:
    return b.reshape(x, like.shape[:-2] + x.shape[-2:])


def _compares_heads(op: Op | None, dtype: DType) -> TypeGuard[Matmul]:
    return isinstance(op, Matmul) and op.a.dtype is dtype and highest(op.a.shape[-1]) <= _WIDEST_HEAD


def _as_scores(x: Value, dtype: DType, b: GraphBuilder, is_linear: bool) -> _Scores | None:
    """`x` as the scores of operands of `dtype`, if nothing else needs `x` or the steps towards it.

    Rounding to `dtype` on the way is dropped: attention is free to keep its scores wide.
    """
    op = x.op
    if len(x.users) > 1 or x.dtype not in (dtype, dtype.widened):
        return None
    if _compares_heads(op, dtype):
        return _Scores(op.a, op.b, b.constant(1, x.dtype, x))
    if isinstance(op, Cast):
        return _as_scores(op.x, dtype, b, is_linear)
    if _keeps_matrices(op) and (inner := _as_scores(op.x, dtype, b, is_linear)):
        terms = inner.bias, inner.mask, inner.similarity
        reshaped = (term and b.reshape(b.broadcast(term, op.x.shape), x.shape) for term in terms)
        return _Scores(_rebatched(inner.query, x, b), _rebatched(inner.keys, x, b), inner.scale, *reshaped)
    if isinstance(op, Apply) and len(set(op.inputs)) == len(op.inputs):
        for position, operand in enumerate(op.inputs):
            inner = _as_scores(operand, dtype, b, is_linear) if _may_follow_scores(op, position) else None
            if scores := inner and _followed_by(inner, op, position, b):
                return scores
    if is_linear or not (product := _product_behind(x, dtype)):
        return None
    operands = _rebatched(product.a, x, b), _rebatched(product.b, x, b)
    return _Scores(*operands, b.constant(1, dtype.widened, x), similarity=b.widen(x))


def _product_behind(x: Value, dtype: DType) -> Matmul | None:
    """A product of which `x` is a pointwise function, if nothing else needs it or the steps between."""
    own: set[Op | None] = {x.op}
    pending = [x.op]
    while pending:
        if _compares_heads(op := pending.pop(), dtype):
            return op
        for operand in op.operands if op and (isinstance(op, Elementwise) or _keeps_matrices(op)) else ():
            if operand.rank and operand.op not in own and own.issuperset(operand.users):
                own.add(operand.op)
                pending.append(operand.op)
    return None


def _may_follow_scores(op: Apply, position: int) -> bool:
    """Whether `op` scales, biases or masks its operand at `position`."""
    if op.function == "select":
        return position > 0 and uniform_constant(op.inputs[3 - position]) == -math.inf
    if op.function == "mul" or (op.function == "div" and position == 0):
        return op.inputs[1 - position].rank == 0
    return op.function == "add"


def _followed_by(scores: _Scores, op: Apply, position: int, b: GraphBuilder) -> _Scores | None:
    if op.function == "select":
        mask = op.inputs[0] if position == 1 else b.apply("not", op.inputs[0])
        return replace(scores, mask=b.apply("and", scores.mask, mask) if scores.mask else mask)
    other = op.inputs[1 - position]
    if op.function == "add":
        return replace(scores, bias=b.apply("add", scores.bias, other) if scores.bias else other)
    if scores.mask and not 0 < (uniform_constant(other) or 0) < math.inf:
        return None  # only a positive factor leaves -inf as it is
    bias = scores.bias and b.apply(op.function, scores.bias, other)
    return replace(scores, scale=b.apply(op.function, scores.scale, other), bias=bias)


def _softmax_behind(weights: Value, dtype: DType) -> Softmax | None:
    op = weights.op
    if len(weights.users) > 1 or weights.dtype not in (dtype, dtype.widened):
        return None
    if isinstance(op, Cast) or _keeps_matrices(op):
        return _softmax_behind(op.x, dtype)
    return op if isinstance(op, Softmax) and op.dim == weights.rank - 1 else None


@recognize_attention.rule(Matmul)
def fuse_weighted_sum(op: Matmul, b: GraphBuilder) -> Value | None:
    """`softmax(scores) @ value`, as a model writes it out."""
    softmax = _softmax_behind(op.a, op.a.dtype)
    if softmax is None or op.a is op.b or highest(op.b.shape[-1]) > _WIDEST_HEAD:
        return None
    scores = _as_scores(softmax.x, op.a.dtype, b, True) or _as_scores(softmax.x, op.a.dtype, b, False)
    if scores is None:
        return None
    operands = scores.query, b.swap(scores.keys), _rebatched(op.b, softmax.x, b), scores.scale
    bias, mask = (term and b.broadcast(term, softmax.x.shape) for term in (scores.bias, scores.mask))
    zero = softmax.empty_rows_are_zero
    fused = Attention(*operands, bias, mask, empty_rows_are_zero=zero, similarity=scores.similarity)
    return b.reshape(b.insert(fused).results[0], op.result.shape)
