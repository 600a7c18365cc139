"""The float32 functions that models lean on, without branches or calls, so that they vectorise.

The polynomials are minimax fits, lowest power first. Each function is within a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from stepwell.backends.llvm.code import I32, Code, Register, number_like, shaped_like

_LOG2_E = float(np.float32(math.log2(math.e)))
_LOG2_E_REST = math.log2(math.e) - _LOG2_E
# 2**x on [-1/2, 1/2]
_EXP2 = (1, 0.693147203, 0.240226479, 0.0555033242, 0.00961843598, 0.00133988941, 0.00015353867)
LOG_2 = float(np.float32(math.log(2)))
LOG_2_REST = math.log(2) - LOG_2
# exp(x) on [-log(2)/2, log(2)/2]
_EXP = tuple(coefficient / math.log(2) ** power for power, coefficient in enumerate(_EXP2))
# tanh(x)/x - 1 in x*x, on [0, 5/8]
_TANH = (0, -0.333332839, 0.133314912, -0.0537434943, 0.0206505756, -0.00571703252)
# erf(x)/x - 1 in x*x, on [0, 1]
_ERF = (0.128379166, -0.376126271, 0.112836002, -0.0268544447, 0.00518953541, -0.00080208416, 7.8891198e-05)
# log2(erfc(x)) on [1, 4]
_LOG_ERFC = (
    -0.00082288398,
    -1.62466566,
    -0.923010504,
    -0.146635738,
    0.0304603035,
    -0.00398270483,
    0.000240469654,
)


class Primitives(Protocol):
    """What the approximations are built from. A GPU has an instruction for each."""

    code: Code

    def exp2(self, x: Register, flush: bool) -> Register: ...

    def reciprocal(self, x: Register) -> Register: ...


def polynomial(code: Code, x: Register, coefficients: Sequence[float]) -> Register:
    result = number_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = (
            code.intrinsic("fma", result, x, number_like(x, coefficient))
            if coefficient
            else code.fmul(result, x)
        )
    return result


def _clamped(code: Code, x: Register, low: float | None, high: float) -> Register:
    """NaN stays NaN."""
    for comparison, end in (("<", low), (">", high)):
        if end is not None:
            x = code.select(code.fcmp_ordered(comparison, x, number_like(x, end)), number_like(x, end), x)
    return x


def exp2(code: Code, x: Register, flush: bool) -> Register:
    x = _clamped(code, x, -127 if flush else -151, 128 if flush else 129)
    # Adding this leaves the nearest integer in the low bits.
    shifter = number_like(x, 1.5 * 2**23)
    shifted = code.fadd(x, shifter)
    result = polynomial(code, code.fsub(x, code.fsub(shifted, shifter)), _EXP2)
    power = code.sub(*(code.bitcast(value, shaped_like(x, I32)) for value in (shifted, shifter)))
    half = code.ashr(power, number_like(power, 1))
    for part in [power] if flush else [half, code.sub(power, half)]:  # two steps reach the subnormals
        scale = code.shl(code.add(part, number_like(part, 127)), number_like(part, 23))
        result = code.fmul(result, code.bitcast(scale, x.type))
    return result


def exp(code: Code, x: Register) -> Register:
    """2**n * exp(x - n*log(2)). With no instruction for 2**x, this is shorter than going through it."""
    x = _clamped(code, x, -105, 89)
    shifter = number_like(x, 1.5 * 2**23 + 2 * 127)
    shifted = code.intrinsic("fma", x, number_like(x, _LOG2_E), shifter)
    for part in (LOG_2, LOG_2_REST):
        x = code.intrinsic("fma", code.fsub(shifted, shifter), number_like(x, -part), x)
    # Two scales reach the subnormals. The low bits hold the sum of their biased exponents.
    both = code.bitcast(shifted, shaped_like(x, I32))
    first = code.shl(code.lshr(both, number_like(both, 1)), number_like(both, 23))
    result = polynomial(code, x, _EXP)
    for scale in (first, code.sub(code.shl(both, number_like(both, 23)), first)):
        result = code.fmul(result, code.bitcast(scale, x.type))
    return result


def _exp(machine: Primitives, x: Register) -> Register:
    """2**(x*log2(e)), corrected for what rounding that product lost."""
    code = machine.code
    x = _clamped(code, x, -105, 89)
    exponent = code.fmul(x, number_like(x, _LOG2_E))
    lost = code.intrinsic("fma", x, number_like(x, _LOG2_E), code.fneg(exponent))
    lost = code.intrinsic("fma", x, number_like(x, _LOG2_E_REST), lost)
    return code.fmul(machine.exp2(exponent, flush=False), polynomial(code, lost, (1, math.log(2))))


def _odd(
    code: Code, x: Register, near_zero: Sequence[float], reach: float, beyond: Callable[[Register], Register]
) -> Register:
    magnitude = code.intrinsic("fabs", x)
    near = code.intrinsic("fma", magnitude, polynomial(code, code.fmul(x, x), near_zero), magnitude)
    far = beyond(magnitude)
    return code.intrinsic(
        "copysign", code.select(code.fcmp_ordered("<", magnitude, number_like(x, reach)), near, far), x
    )


def _tanh(machine: Primitives, x: Register) -> Register:
    code = machine.code

    def beyond(magnitude: Register) -> Register:
        growth = machine.exp2(code.fmul(magnitude, number_like(x, 2 * _LOG2_E)), flush=True)
        return polynomial(code, machine.reciprocal(code.fadd(growth, number_like(x, 1))), (1, -2))

    return _odd(code, x, _TANH, 0.625, beyond)


def _erf(machine: Primitives, x: Register) -> Register:
    code = machine.code

    def beyond(magnitude: Register) -> Register:
        tail = machine.exp2(polynomial(code, _clamped(code, magnitude, None, 4), _LOG_ERFC), flush=True)
        return code.fsub(number_like(x, 1), tail)

    return _odd(code, x, _ERF, 1, beyond)


FUNCTIONS: dict[str, Callable[[Primitives, Register], Register]] = {"exp": _exp, "tanh": _tanh, "erf": _erf}
