"""The float32 functions that are short polynomials for the usual arguments, and need a library for the rest.

The polynomials are minimax fits, lowest power first. Each function is within two units in the last place.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from stepwell.backends.llvm.approximations import LOG_2, LOG_2_REST, polynomial
from stepwell.backends.llvm.code import I32, Code, Register, number_like, shaped_like

Ranged = Callable[[Code, Register], tuple[Register, Register]]
"""It gives the result, and the lanes in which that is right."""

_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
"""Three float32 numbers whose sum has 72 of its bits."""
_LARGEST_ANGLE = 2.0**17
# sin(x)/x - 1 and cos(x) in x*x, for x up to a little over pi/4
_SIN = (0, -0.16666654, 0.00833211851, -0.000195090633)
_COS = (1, -0.5, 0.0416666453, -0.00138872889, 2.44292128e-05)
# (log(1 + x) - x)/x**2, where 1 + x is within a factor of sqrt(2) of 1
_LOG = (
    *(-0.5, 0.333333167, -0.250008104, 0.200022863, -0.166245541),
    *(0.141811917, -0.131287541, 0.128816489, -0.0785961515),
)
_SMALLEST_NORMAL, _HALF_ROOT, _INFINITY = np.array([2.0**-126, 0.5**0.5, np.inf], "f4").view("i4").tolist()


def _sine(quarter_turns: int, code: Code, x: Register) -> tuple[Register, Register]:
    """Of an angle that is larger by so many quarter turns."""
    shifter = number_like(x, 1.5 * 2**23 + quarter_turns)  # Adding it leaves the quadrant in the low bits.
    shifted, rest = code.intrinsic("fma", x, number_like(x, 2 / math.pi), shifter), x
    for part in _HALF_PI:
        rest = code.intrinsic("fma", code.fsub(shifted, shifter), number_like(x, -part), rest)
    square, quadrant = code.fmul(rest, rest), code.bitcast(shifted, shaped_like(x, I32))
    sine = code.intrinsic("fma", rest, polynomial(code, square, _SIN), rest)
    is_odd = code.icmp_signed("<", code.shl(quadrant, number_like(quadrant, 31)), number_like(quadrant, 0))
    bits = code.bitcast(code.select(is_odd, polynomial(code, square, _COS), sine), quadrant.type)
    sign = code.shl(code.lshr(quadrant, number_like(quadrant, 1)), number_like(quadrant, 31))
    result = code.bitcast(code.xor(bits, sign), x.type)
    if not quarter_turns:
        result = _keeping_zeros(code, x, result)
    return result, code.fcmp_ordered("<", code.intrinsic("fabs", x), number_like(x, _LARGEST_ANGLE))


def _keeping_zeros(code: Code, x: Register, result: Register) -> Register:
    """A sum loses the sign of a zero."""
    return code.select(code.fcmp_ordered("==", x, number_like(x, 0)), x, result)


def _log(code: Code, x: Register, correction: Register | None = None) -> tuple[Register, Register]:
    """n*log(2) + log(x / 2**n), plus a correction that is far smaller."""
    bits = code.bitcast(x, shaped_like(x, I32))
    power = code.ashr(code.sub(bits, number_like(bits, _HALF_ROOT)), number_like(bits, 23))
    scaled = code.bitcast(code.sub(bits, code.shl(power, number_like(bits, 23))), x.type)
    rest, n = code.fsub(scaled, number_like(x, 1)), code.sitofp(power, x.type)
    small = code.intrinsic("fma", n, number_like(x, LOG_2_REST), correction or number_like(x, 0))
    small = code.intrinsic("fma", code.fmul(rest, rest), polynomial(code, rest, _LOG), small)
    above = code.sub(bits, number_like(bits, _SMALLEST_NORMAL))
    is_normal = code.icmp_unsigned("<", above, number_like(bits, _INFINITY - _SMALLEST_NORMAL))
    return code.intrinsic("fma", n, number_like(x, LOG_2), code.fadd(rest, small)), is_normal


def _log1p(code: Code, x: Register) -> tuple[Register, Register]:
    """The logarithm of the rounded sum, corrected for what that rounding lost."""
    total = code.fadd(x, number_like(x, 1))
    lost = code.fsub(x, code.fsub(total, number_like(x, 1)))
    result, is_right = _log(code, total, code.fdiv(lost, total))
    return _keeping_zeros(code, x, result), is_right


RANGED: dict[str, Ranged] = {"sin": partial(_sine, 0), "cos": partial(_sine, 1), "log": _log, "log1p": _log1p}
