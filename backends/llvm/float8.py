"""Casts between float32 and the 8-bit floats, in integer instructions that every machine has."""

import math

from llvmlite import ir

from stepwell.backends.llvm.code import F32, I8, I16, I32, Code, Register, number_like, shaped_like
from stepwell.dialects.core.types import LARGEST_E4M3, DType

DTYPES = DType.F8E4M3, DType.F8E5M2

_NAN = 0x7F
_LIMITS = {DType.F8E4M3: LARGEST_E4M3, DType.F8E5M2: 2.0**16}
"""What larger numbers round as. The bits that 2**16 would have are those of infinity."""


def _bias(dtype: DType) -> int:
    return (1 << dtype.exponent_bits - 1) - 1


def widened(code: Code, x: Register, dtype: DType) -> Register:
    """With its fraction lined up with a float16's, it is that float16 times a power of two."""
    bits = code.sext(x, shaped_like(x, I16))
    bits = code.shl(bits, number_like(bits, DType.F16.fraction_bits - dtype.fraction_bits))
    if dtype is DType.F8E5M2:
        return code.fpext(code.bitcast(bits, shaped_like(x, ir.HalfType())), shaped_like(x, F32))
    # The sign has also landed in the exponent's top bit.
    half = code.bitcast(code.and_(bits, number_like(bits, ~0x4000)), shaped_like(x, ir.HalfType()))
    wide = code.fpext(half, shaped_like(x, F32))
    wide = code.fmul(wide, number_like(wide, 2.0 ** (_bias(DType.F16) - _bias(dtype))))
    is_nan = code.fcmp_ordered(">", code.intrinsic("fabs", wide), number_like(wide, LARGEST_E4M3))
    return code.select(is_nan, number_like(wide, math.nan), wide)


def rounded(code: Code, x: Register, dtype: DType) -> Register:
    """To nearest. Adding a power of two whose last place is the result's makes the adder do the rounding."""
    word, size = shaped_like(x, I32), code.intrinsic("fabs", x)
    size = code.intrinsic("minnum", size, number_like(x, _LIMITS[dtype]))
    bits, dropped = code.bitcast(size, word), DType.F32.fraction_bits - dtype.fraction_bits

    def number(n: int) -> Register:
        return number_like(bits, n)

    # Subnormal numbers have the last place of the least exponent.
    least = _bias(DType.F32) - _bias(dtype) + 1
    exponent = code.intrinsic("umax", code.lshr(bits, number(DType.F32.fraction_bits)), number(least))
    power = code.shl(code.add(exponent, number(dropped)), number(DType.F32.fraction_bits))
    # The sum's low bits count last places. They include the leading 1, which carries into the exponent.
    places = code.bitcast(code.fadd(size, code.bitcast(power, x.type)), word)
    result = code.add(places, code.shl(code.sub(exponent, number(least)), number(dtype.fraction_bits)))
    result = code.select(code.fcmp_unordered("uno", x, x), number(_NAN), result)
    sign = code.and_(code.lshr(code.bitcast(x, word), number(24)), number(0x80))
    return code.trunc(code.or_(result, sign), shaped_like(x, I8))
