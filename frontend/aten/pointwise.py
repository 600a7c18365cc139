"""Arithmetic, comparisons and logic on elements."""

import math
from functools import reduce

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.functions import Fault
from stepwell.dialects.scalar.ops import Bitcast
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, promoted
from stepwell.frontend.aten.table import lowers


def _unary(operator: str, function: str) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Value) -> Value:
        return b.apply(function, b.opmath(x))


def _rounding(operator: str, function: str) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Value) -> Value:
        return b.apply(function, b.widen(x)) if x.dtype.is_float else x


def _binary(operator: str, function: str) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Operand, y: Operand) -> Value:
        return b.apply(function, b.rounded(x, b.dtype), b.rounded(y, b.dtype))


def _comparison(operator: str, function: str, swapped: bool = False) -> None:
    @lowers(operator)
    def lower(b: OpBuilder, x: Value, y: Operand) -> Value:
        operands = [b.rounded(operand, promoted(x, y)) for operand in (x, y)]
        return b.apply(function, *(operands[::-1] if swapped else operands))


def _logical(function: str) -> None:
    @lowers(f"logical_{function}")
    def lower(b: OpBuilder, x: Value, y: Value) -> Value:
        return b.apply(function, b.cast(x, DType.BOOL), b.cast(y, DType.BOOL))


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "neg"),
):
    _unary(_name, _name)
_unary("bitwise_not", "not")
for _name in ("floor", "ceil", "trunc"):
    _rounding(_name, _name)
_rounding("round.default", "rint")
for _name in ("atan2", "copysign", "hypot"):
    _binary(_name, _name)
for _name in ("and", "or", "xor"):
    _binary(f"bitwise_{_name}", _name)
    _logical(_name)
for _name, _function in {
    **{"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"},
    **{"bitwise_left_shift": "shl", "bitwise_right_shift": "shr", "__lshift__": "shl", "__rshift__": "shr"},
}.items():
    _binary(_name, _function)
for _name in ("eq", "ne", "lt", "le"):
    _comparison(_name, _name)
_comparison("gt", "lt", swapped=True)
_comparison("ge", "le", swapped=True)


@lowers("add")
def add(b: OpBuilder, x: Operand, y: Operand, *, alpha: Number) -> Value:
    return b.add(b.opmath(x), b.scaled(b.opmath(y), alpha))


@lowers("sub")
def sub(b: OpBuilder, x: Operand, y: Operand, *, alpha: Number) -> Value:
    return b.sub(b.opmath(x), b.scaled(b.opmath(y), alpha))


@lowers("rsub")
def rsub(b: OpBuilder, x: Value, y: Operand, *, alpha: Number) -> Value:
    return sub(b, y, x, alpha=alpha)


@lowers("mul")
def mul(b: OpBuilder, x: Operand, y: Operand) -> Value:
    return b.mul(b.opmath(x), b.opmath(y))


@lowers("reciprocal")
def reciprocal(b: OpBuilder, x: Value) -> Value:
    return b.div(1, b.opmath(x))


def _division_operands(b: OpBuilder, x: Operand, y: Operand) -> tuple[Value, Value]:
    """Only the CPU reports an integer division by zero."""
    divisor = b.opmath(y)
    if not b.dtype.is_float and b.on_cpu:
        b.check(b.apply("ne", divisor, 0), Fault.DIVISION)
    return b.opmath(x), divisor


def _needs_wrap(b: OpBuilder, remainder: Value, divisor: Value) -> Value:
    """Where truncating and flooring differ: a remainder is left, and its sign is not the divisor's."""
    opposed = b.apply("xor", b.less(remainder, 0), b.less(divisor, 0))
    return b.apply("and", b.apply("ne", remainder, 0), opposed)


@lowers("div", "true_divide")
def div(b: OpBuilder, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    quotient = b.div(*_division_operands(b, x, y))
    if rounding_mode == "trunc" and b.dtype.is_float:
        return b.apply("trunc", b.rounded(quotient, b.dtype))
    return quotient


@lowers("floor_divide")
def floor_divide(b: OpBuilder, x: Operand, y: Operand) -> Value:
    x, y = _division_operands(b, x, y)
    quotient, remainder = b.div(x, y), b.apply("rem", x, y)
    borrow = b.cast(_needs_wrap(b, remainder, y), x.dtype)
    if not x.dtype.is_float:
        return b.sub(quotient, borrow)
    # `floor(x / y)` is one too large when the quotient rounds up to a whole number.
    whole = b.apply("rint", b.sub(b.div(b.sub(x, remainder), y), borrow))
    return b.where(b.equal(y, 0), quotient, b.apply("copysign", whole, quotient))


@lowers("fmod")
def fmod(b: OpBuilder, x: Operand, y: Operand) -> Value:
    return b.apply("rem", *_division_operands(b, b.operand(x, b.dtype), b.operand(y, b.dtype)))


@lowers("remainder")
def remainder(b: OpBuilder, x: Operand, y: Operand) -> Value:
    truncated, divisor = fmod(b, x, y), b.rounded(y, b.dtype)
    return b.where(_needs_wrap(b, truncated, divisor), b.add(truncated, divisor), truncated)


@lowers("pow")
def power(b: OpBuilder, x: Operand, exponent: Operand) -> Value:
    base = b.opmath(x)
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return b.apply("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent in (0, 1, 2, 3) or (exponent in (-1, -2) and b.dtype.is_float):
            product = reduce(b.mul, [base] * int(abs(exponent))) if exponent else b.full(1, base.dtype)
            return product if exponent >= 0 else b.div(1, product)
    if b.dtype.is_float:
        return b.apply("pow", base, b.opmath(exponent))
    return _integer_power(b, base, exponent)


def _integer_power(b: OpBuilder, base: Value, exponent: Operand) -> Value:
    """By squaring. A negative exponent leaves 0, unless the base is 1 or -1."""
    known = exponent if isinstance(exponent, int) and exponent >= 0 else None
    times, result, square = b.opmath(exponent), b.full(1, base.dtype), base
    value_bits = 8 * base.dtype.bytes - 1 if base.dtype.is_signed else 8 * base.dtype.bytes
    for bit in range(value_bits if known is None else known.bit_length()):
        result = b.where(b.equal(b.apply("and", times, 1 << bit), 0), result, b.mul(result, square))
        square = b.mul(square, square)
    vanishes = b.apply("and", b.less(times, 0), b.apply("ne", b.apply("abs", base), 1))
    return b.where(vanishes, 0, result)


@lowers("abs")
def absolute(b: OpBuilder, x: Value) -> Value:
    return x if x.dtype is DType.BOOL else b.apply("abs", b.widen(x))


@lowers("sign", "sgn")
def sign(b: OpBuilder, x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x
    x = b.widen(x)
    return b.sub(b.cast(b.less(0, x), x.dtype), b.cast(b.less(x, 0), x.dtype))


@lowers("signbit")
def signbit(b: OpBuilder, x: Value) -> Value:
    return b.less(b.apply("copysign", 1, b.widen(x)) if x.dtype.is_float else x, 0)


@lowers("angle")
def angle(b: OpBuilder, x: Value) -> Value:
    x = b.opmath(x)
    return b.where(b.is_nan(x), x, b.mul(b.cast(b.less(x, 0), x.dtype), math.pi))


@lowers("round.decimals")
def round_to_decimals(b: OpBuilder, x: Value, *, decimals: int) -> Value:
    shift, unshift = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    scale = 10.0 ** abs(decimals)
    return unshift(b.apply("rint", shift(b.widen(x), scale)), scale) if x.dtype.is_float else x


@lowers("nextafter")
def nextafter(b: OpBuilder, x: Value, y: Value) -> Value:
    x, y = b.cast(x, b.dtype), b.cast(y, b.dtype)
    if not b.dtype.is_half:
        return b.apply("nextafter", x, y)
    # Floats of one sign are ordered as their bits are.
    start, goal = b.widen(x), b.widen(y)
    outward = b.equal(b.less(start, goal), b.less(0, start))
    bits = b.add(b.emit(Bitcast(x, DType.I16)), b.where(outward, b.full(1, DType.I16), -1))
    tiniest = b.apply("copysign", b.widen(b.emit(Bitcast(b.full(1, DType.I16), b.dtype))), goal)
    stepped = b.where(b.equal(start, 0), tiniest, b.widen(b.emit(Bitcast(bits, b.dtype))))
    is_nan = b.apply("or", b.is_nan(start), b.is_nan(goal))
    return b.where(is_nan, math.nan, b.where(b.equal(start, goal), goal, stepped))


@lowers("prims:fma")
def fma(b: OpBuilder, left: Operand, right: Operand, addend: Operand) -> Value:
    """Dynamo writes this for `add_` and `addcmul_` whose factor is a tensor, as in an optimizer."""
    x, y, z = (b.opmath(operand) for operand in (left, right, addend))
    return b.apply("fma", x, y, z) if z.dtype.is_float else b.add(b.mul(x, y), z)


@lowers("fmax")
def fmax(b: OpBuilder, x: Value, y: Value) -> Value:
    x, y = b.rounded(x, b.dtype), b.rounded(y, b.dtype)
    return b.where(b.apply("or", b.is_nan(y), b.less(y, x)), x, y)


@lowers("fmin")
def fmin(b: OpBuilder, x: Value, y: Value) -> Value:
    x, y = b.rounded(x, b.dtype), b.rounded(y, b.dtype)
    return b.where(b.apply("or", b.is_nan(y), b.less(x, y)), x, y)


@lowers("clamp", "hardtanh")
def clamp(b: OpBuilder, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = b.rounded(x, b.dtype)
    for function, limit in (("max", low), ("min", high)):
        if limit is not None:
            x = b.apply(function, x, b.rounded(limit, b.dtype))
    return x


@lowers("where.self")
def where(b: OpBuilder, condition: Value, x: Operand, y: Operand) -> Value:
    return b.where(b.cast(condition, DType.BOOL), b.operand(x, b.dtype), b.operand(y, b.dtype))


@lowers("masked_fill")
def masked_fill(b: OpBuilder, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, mask, value, x)


@lowers("logical_not")
def logical_not(b: OpBuilder, x: Value) -> Value:
    return b.apply("not", b.cast(x, DType.BOOL))


@lowers("isnan")
def isnan(b: OpBuilder, x: Value) -> Value:
    return b.is_nan(b.widen(x))


@lowers("isinf")
def isinf(b: OpBuilder, x: Value) -> Value:
    return b.equal(b.apply("abs", b.widen(x)), math.inf) if x.dtype.is_float else b.full(False, DType.BOOL)


@lowers("_assert_async", "_assert_scalar")
def assertion(b: OpBuilder, condition: Operand) -> None:
    b.check(b.operand(condition, DType.BOOL), Fault.ASSERTION)


@lowers("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def traced_assertion(b: OpBuilder) -> None:
    """Tracing has checked these, or has put an `_assert_scalar` beside them."""
