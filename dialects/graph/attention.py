"""Rewrites of attention."""

import math

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.graph.algebra import Attention
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.canonicalize import uniform_constant
from stepwell.dialects.graph.movement import View
from stepwell.dialects.scalar.ops import Cast, applied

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


def _with(op: Attention, b: GraphBuilder, bias: Value | None, mask: Value | None) -> tuple[Value, ...]:
    operands = op.query, op.key, op.value, op.scale, bias, mask
    return b.insert(Attention(*operands, op.causal, op.empty_rows_are_zero)).results


@find_masks.rule(Attention)
def bias_to_mask(op: Attention, b: GraphBuilder) -> tuple[Value, ...] | None:
    """torch turns a mask into a bias before it calls a kernel. Only a mask lets tiles be skipped."""
    if op.bias is not None and uniform_constant(op.bias) == 0:
        return _with(op, b, None, op.mask)
    mask = op.bias and _as_mask(op.bias, b)
    if mask is None:
        return None
    return _with(op, b, None, b.apply("and", mask, op.mask) if op.mask else mask)


@find_masks.rule(Attention)
def drop_full_mask(op: Attention, b: GraphBuilder) -> tuple[Value, ...] | None:
    return _with(op, b, op.bias, None) if op.mask and uniform_constant(op.mask) else None
