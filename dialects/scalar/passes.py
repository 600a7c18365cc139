"""Rewrites of arithmetic that keep every bit of the result, and so hold at every level."""

import math
from dataclasses import replace

from stepwell.dialects.core.arrays import convert
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.rewriter import Rules, merge_common_subexpressions, remove_dead_code
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.scalar.functions import FLOATS
from stepwell.dialects.scalar.ops import (
    Apply,
    Bitcast,
    Cast,
    Check,
    Constant,
    Elementwise,
    IndexValue,
    Masked,
    ScalarBuilder,
    constant_of,
)

fold = Rules(ScalarBuilder)


def clean_up(block: Block) -> None:
    fold(block)
    merge_common_subexpressions(block)
    remove_dead_code(block)


def _stands_for(value: Value, result: Value) -> Value | None:
    """`value`, if it has the result's type. Where a tensor lies in memory does not matter."""
    type = replace(value.type, strides=None) if isinstance(value.type, Tensor) else value.type
    return value if type == result.type else None


@fold.rule(Apply, Cast, Bitcast)
def fold_constants(op: Elementwise, b: ScalarBuilder) -> Value | None:
    if any(constant_of(operand) is None for operand in op.operands):
        return None
    folded = op.evaluate({}, *(convert(constant_of(operand), operand.dtype) for operand in op.operands))
    if isinstance(op, Bitcast) and math.isnan(folded.item()):
        return None  # a constant does not keep a NaN's payload
    return b.emit(Constant(folded.item(), op.result.type))


@fold.rule(IndexValue)
def fold_index(op: IndexValue, b: ScalarBuilder) -> Value | None:
    return b.emit(Constant(op.index, op.type)) if isinstance(op.index, int) else None


@fold.rule(Apply)
def drop_neutral_operand(op: Apply, b: ScalarBuilder) -> Value | None:
    """Adding 0.0 is not neutral, as it turns -0.0 into 0.0."""
    dtype = op.result.dtype
    zero = 0.0 if dtype.is_float else False if dtype is DType.BOOL else 0
    neutral = {"add": -zero if dtype.is_float else zero, "or": zero, "xor": zero, "sub": zero}
    neutral |= {"mul": type(zero)(1), "div": type(zero)(1), "and": type(zero)(-1)}
    if op.function in neutral:
        for kept, other in (op.inputs, op.inputs[::-1])[: 1 if op.function in ("sub", "div") else 2]:
            if repr(constant_of(other)) == repr(neutral[op.function]):
                return _stands_for(kept, op.result)
    return None


@fold.rule(Apply)
def fold_select(op: Apply, b: ScalarBuilder) -> Value | None:
    if op.function == "select" and (condition := constant_of(op.inputs[0])) is not None:
        return _stands_for(op.inputs[1 if condition else 2], op.result)
    return None


@fold.rule(Cast)
def skip_exact_cast(op: Cast, b: ScalarBuilder) -> Value | None:
    """A cast up loses nothing, so a cast that follows it may start from its operand.

    A cast up to 16 bits stays, as a factor's dtype is what chooses the tensor cores.
    """
    if op.x.dtype is op.dtype:
        return op.x
    inner = op.x.defined_by(Cast)
    if not inner or not (inner.x.dtype.is_float and inner.dtype in FLOATS):
        return None
    return b.cast(inner.x, op.dtype) if inner.x.dtype.bytes < inner.dtype.bytes else None


@fold.rule(Masked)
def drop_empty_mask(op: Masked, b: ScalarBuilder) -> Value | None:
    return None if op.mask else _stands_for(op.x, op.result)


@fold.rule(Check)
def drop_passing_check(op: Check, b: ScalarBuilder) -> tuple[()] | None:
    return () if constant_of(op.condition) else None
