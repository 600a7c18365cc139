"""Where a CPU's arithmetic differs from a GPU's.

Functions that `approximations` lacks come from SLEEF, the vector library in torch's x86 builds, or else
a lane at a time from C's library.
"""

import math

from llvmlite import ir

from stepwell.backends.llvm import approximations
from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import Register, number_like, register_type, shaped_like
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.ops import Apply, Cast, Constant
from stepwell.dialects.targets.cpu import host_cpu

SLEEF_PREFIX = "Sleef_"
_SLEEF_BYTES = (64, 32)
_SLEEF_ERRORS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "tanh", "erf"), "u10"),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "atanh"), "u10"),
    "erfc": "u15",
    "hypot": "u05",
}
"""The error bound in each name, in tenths of an ulp. SLEEF's other functions overflow too early."""


def has_short_nans(x: Value, depth: int = 4) -> bool:
    """Whether any NaN in it fits in bfloat16. Arithmetic passes on an operand's NaN, or makes a short one."""
    match x.op:
        case Cast(source):
            return source.dtype is DType.BF16 or not source.dtype.is_float
        case Constant(number):
            return not math.isnan(number)
        case Apply(inputs, "add" | "sub" | "mul" | "div" | "neg" | "max" | "min") if depth:
            return all(has_short_nans(each, depth - 1) for each in inputs)
    return False


class CpuArithmetic(Arithmetic):
    def apply(self, function: str, dtype: DType, *operands: Register) -> Register:
        if function == "exp" and dtype is DType.F32:
            return approximations.exp(self.code, operands[0])
        return super().apply(function, dtype, *operands)

    def library(self, name: str, dtype: DType, *operands: Register) -> Register:
        code, is_single = self.code, dtype is DType.F32
        held = getattr(operands[0].type, "count", 1) * dtype.bytes
        widths = (n for n in _SLEEF_BYTES if n <= host_cpu().vector_bytes and held % n == 0)
        if name in _SLEEF_ERRORS and (lanes := next(widths, 0) // dtype.bytes):
            symbol = f"{SLEEF_PREFIX}{name}{'f' if is_single else 'd'}{lanes}_{_SLEEF_ERRORS[name]}"
            parts = zip(*(code.split_vector(x, lanes) for x in operands), strict=True)
            results = [code.external(symbol, part[0].type, *part) for part in parts]
            return code.from_lanes([lane for result in results for lane in code.lanes_of(result)])
        symbol = f"{name}f" if is_single else name
        each = zip(*map(code.lanes_of, operands), strict=True)
        return code.from_lanes([code.external(symbol, register_type(dtype), *lane) for lane in each])

    def exp2(self, x: Register, flush: bool) -> Register:
        return approximations.exp2(self.code, x, flush)

    def float_to_integer(self, x: Register, bits: int) -> Register:
        code = self.code
        converted = code.fptosi(x, shaped_like(x, ir.IntType(bits)))
        in_range = code.fcmp_ordered("<", code.intrinsic("fabs", x), number_like(x, 2.0 ** (bits - 1)))
        return code.select(in_range, converted, number_like(converted, -(2 ** (bits - 1))))
