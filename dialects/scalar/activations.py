"""Shorter forms of activation functions, for results that are about to be rounded to 16 bits.

Each errs by less than that rounding does.
"""

import math

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.origins import joined
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.ops import Apply, Cast, ScalarBuilder, constant_of

relax = Rules(ScalarBuilder)

_LOG2_E = math.log2(math.e)
_TANH_IS_X = 0.01
# log2(erfc(x)) / x on [0, 4], lowest power first, fitted for the absolute error of erfc
_LOG_ERFC = (-1.62793758, -0.918016807, -0.15022811, 0.0316582836, -0.0041298203, 0.000241094261)


def _adds_one(op: object) -> bool:
    return isinstance(op, Apply) and op.function == "add" and constant_of(op.inputs[1]) == 1


def _is_rounded_soon(x: Value) -> bool:
    """Whether only steps that keep a relative error small lie between `x` and 16 bits."""
    return x.dtype is DType.F32 and all(
        user.dtype.is_half
        if isinstance(user, Cast)
        else isinstance(user, Apply)
        and (user.function in ("mul", "div", "neg") or _adds_one(user))
        and _is_rounded_soon(user.result)
        for user in x.users
    )


def over_one_plus_exp(b: ScalarBuilder, x: Value, rate: float = 1) -> Value:
    growth = b.apply("exp2_flush", b.apply("mul", x, rate * _LOG2_E))
    return b.apply("recip_flush", b.apply("add", growth, 1))


@relax.rule(Apply)
def logistic(op: Apply, b: ScalarBuilder) -> Value | None:
    divisor = op.inputs[-1].defined_by(Apply)
    if op.function != "div" or not divisor or not _adds_one(divisor) or not _is_rounded_soon(op.result):
        return None
    growth = divisor.inputs[0].defined_by(Apply)
    if not growth or growth.function != "exp":
        return None
    # The new ops do the work of all three.
    b.origin = joined(each.origin for each in (growth, divisor, op))
    return b.apply("mul", op.inputs[0], over_one_plus_exp(b, growth.inputs[0]))


@relax.rule(Apply)
def by_a_constant(op: Apply, b: ScalarBuilder) -> Value | None:
    """A quotient of two bfloat16s is far from any tie, so a product with the reciprocal rounds the same."""
    if op.function != "div" or not (widened := op.inputs[0].defined_by(Cast)):
        return None
    divisor, casts = (
        constant_of(op.inputs[1]) or 0,
        (isinstance(u, Cast) and u.dtype for u in op.result.users),
    )
    is_short = 2**-100 < abs(divisor) < 2**100 and (math.frexp(divisor)[0] * 2**8).is_integer()
    if is_short and op.result.dtype is DType.F32 and {widened.x.dtype, *casts} == {DType.BF16}:
        return b.apply("mul", widened.result, 1 / divisor)
    return None


@relax.rule(Apply)
def tanh(op: Apply, b: ScalarBuilder) -> Value | None:
    return short_tanh(b, op.inputs[0]) if op.function == "tanh" and _is_rounded_soon(op.result) else None


def short_tanh(b: ScalarBuilder, x: Value) -> Value:
    # One form serves both signs. LLVM would narrow a `copysign` to 16 bits, where it takes six instructions.
    far = b.apply("fma", over_one_plus_exp(b, x, -2), 2, -1)
    return b.apply("select", b.apply("lt", b.apply("abs", x), _TANH_IS_X), x, far)


@relax.rule(Apply)
def erf_plus_one(op: Apply, b: ScalarBuilder) -> Value | None:
    """Once 1 is added, the digits that a separate form would save near zero are lost anyway."""
    is_short = op.function == "erf" and all(map(_adds_one, op.result.users)) and _is_rounded_soon(op.result)
    return short_erf(b, op.inputs[0]) if is_short else None


def short_erf(b: ScalarBuilder, x: Value) -> Value:
    """Its absolute error is small, and its relative error near zero is not."""
    magnitude = b.apply("min", b.apply("abs", x), 4)
    series = b.apply("fma", magnitude, _LOG_ERFC[-1], _LOG_ERFC[-2])
    for coefficient in reversed(_LOG_ERFC[:-2]):
        series = b.apply("fma", series, magnitude, coefficient)
    return b.apply("copysign", b.apply("sub", 1, b.apply("exp2_flush", b.apply("mul", series, magnitude))), x)
