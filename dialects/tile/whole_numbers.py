"""Skipping the rounding of 8-bit floats and small whole numbers to 16 bits, which changes nothing.

Decoding a quantised weight is mostly such roundings. They must stay until a kernel is tiled, because a
factor's dtype is what chooses the tensor cores.
"""

import math

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.ops import Apply, Bitcast, Cast, Constant, Masked, ScalarBuilder, constant_of
from stepwell.dialects.tile.ops import Broadcast, Dot

LARGEST_EXACT = 256
"""Both kinds of 16-bit float hold every whole number up to this."""

skip_exact_roundings = Rules(ScalarBuilder)


def _range(x: Value) -> tuple[float, float]:
    """Bounds on `x` if it is a whole number that comes from bytes, and else infinities."""
    if x.dtype in (DType.I8, DType.U8):
        return (-128, 127) if x.dtype.is_signed else (0, 255)
    low, high = -math.inf, math.inf
    match x.op:
        case Constant(number) if float(number).is_integer():
            low = high = number
        case Cast(source, dtype) if dtype.bytes > 1 and (dtype.is_float or dtype.is_signed):
            low, high = _range(source)
        case Apply((left, right), "add" | "sub" as function) if x.dtype.is_float or x.dtype.is_signed:
            (low, high), (least, most) = _range(left), _range(right)
            low, high = (low + least, high + most) if function == "add" else (low - most, high - least)
        case Masked(left, right):
            (low, high), (least, most) = _range(left), _range(right)
            low, high = min(low, least), max(high, most)
    return (low, high) if max(-low, high) <= LARGEST_EXACT else (-math.inf, math.inf)


def is_exact_in(x: Value, dtype: DType) -> bool:
    """Whether int8 or bfloat16 holds every value that `x` can have."""
    if isinstance(x.op, Masked | Broadcast):
        return all(constant_of(each) == 0 or is_exact_in(each, dtype) for each in x.op.operands)
    low, high = _range(x)
    if dtype is DType.I8:
        return low >= -128 and high <= 127
    is_float8 = isinstance(x.op, Cast) and x.op.x.dtype.is_float and x.op.x.dtype.bytes == 1
    return x.dtype is dtype or math.isfinite(high) or is_float8


def converted_exactly(b: ScalarBuilder, x: Value, dtype: DType) -> Value:
    """A cast of a value that `dtype` holds, and that therefore needs no rounding."""
    if x.dtype is dtype:
        return x
    if masked := x.defined_by(Masked):
        kept, otherwise = (converted_exactly(b, each, dtype) for each in masked.operands)
        return b.emit(Masked(kept, otherwise, masked.type.with_dtype(dtype), masked.mask))
    if dtype is not DType.BF16:
        is_widened = isinstance(x.op, Cast) and math.isfinite(_range(x.op.x)[1])
        return converted_exactly(b, x.op.operands[0], dtype) if x.op and is_widened else b.cast(x, dtype)
    upper = b.apply("shr", b.emit(Bitcast(b.cast(x, DType.F32), DType.I32)), 16)
    return b.emit(Bitcast(b.cast(upper, DType.I16), dtype))


def _unrounded(x: Value) -> Value | None:
    rounding = x.defined_by(Cast)
    if not rounding or not x.dtype.is_half:
        return None
    is_float8 = rounding.x.dtype.is_float and rounding.x.dtype.bytes == 1
    return rounding.x if is_float8 or math.isfinite(_range(x)[1]) else None


@skip_exact_roundings.rule(Cast)
def widen_directly(op: Cast, b: ScalarBuilder) -> Value | None:
    source = _unrounded(op.x) if op.dtype is DType.F32 else None
    return source and b.cast(source, DType.F32)


@skip_exact_roundings.rule(Dot)
def multiply_directly(op: Dot, b: ScalarBuilder) -> Value | None:
    sources = {x: source for x in (op.a, op.b) if (source := _unrounded(x))}
    return b.emit(op.clone({x: b.cast(y, DType.F32) for x, y in sources.items()})) if sources else None
