"""Where a CPU's arithmetic differs from a GPU's.

Functions that `approximations` and `ranged` lack come from SLEEF, the vector library in torch's x86
builds, or else a lane at a time from C's library.
"""

import math

from llvmlite import ir

from stepwell.backends.cpu.ranged import RANGED
from stepwell.backends.llvm import approximations
from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import I8, I16, I32, Code, Register, number_like, register_type, shaped_like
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


def has_short_nans(x: Value, depth: int = 8) -> bool:
    """Whether any NaN in it fits in bfloat16. Arithmetic passes on an operand's NaN, or makes a short one."""
    match x.op:
        case Cast(source):
            return source.dtype is DType.BF16 or not source.dtype.is_float
        case Constant(number):
            return not math.isnan(number)
        case Apply(inputs, "add" | "sub" | "mul" | "div" | "neg" | "max" | "min" | "sqrt" | "rsqrt") if depth:
            return all(has_short_nans(each, depth - 1) for each in inputs)
    return False


def looked_up(code: Code, table: Register, positions: Register) -> Register:
    """From a vector of 16 entries. AVX-512 permutes words, and AVX2 shuffles each byte of 16 bits apart."""
    lanes = getattr(positions.type, "count", 1)
    if positions.type == ir.VectorType(I32, 16) and host_cpu().has("avx512f"):
        words = code.bitcast(table, positions.type)
        found = code.external("llvm.x86.avx512.permvar.si.512", words.type, words, positions)
        return code.bitcast(found, table.type)
    if positions.type == ir.VectorType(I16, 32) and host_cpu().has("avx512bw"):
        entries = code.bitcast(code.joined([table, table]), positions.type)
        found = code.external("llvm.x86.avx512.permvar.hi.512", positions.type, entries, positions)
        return code.bitcast(found, ir.VectorType(table.type.element, lanes))
    if positions.type != ir.VectorType(I8, 32) or not host_cpu().has("avx2"):
        return code.from_lanes([code.extract_element(table, each) for each in code.lanes_of(positions)])
    # Bytes are interleaved within each half of a register, and each word then holds two entries. The
    # positions go where that leaves the entries in order.
    order = [16 * (at % 16 // 8) + 8 * (at % 2) + 4 * (at // 16) + at % 8 // 2 for at in range(lanes)]
    positions, as_bytes = code.picked(positions, order), code.bitcast(table, positions.type)
    halves = (code.picked(as_bytes, [*range(n, lanes, 2)] * 2) for n in (0, 1))
    both = code.joined(
        [code.external("llvm.x86.avx2.pshuf.b", half.type, half, positions) for half in halves]
    )
    words = []
    for first in (0, 8):
        pairs = [n for at in range(16) for n in (first + at + at // 8 * 8 + half for half in (0, lanes))]
        two = code.bitcast(code.picked(both, pairs), ir.VectorType(I32, 8))
        words += [code.shl(two, number_like(two, 16)), code.and_(two, number_like(two, -1 << 16))]
    # Each entry is in the upper half of a word, where widening a bfloat16 will want it.
    joined = code.joined(words)
    entries = code.trunc(code.lshr(joined, number_like(joined, 16)), ir.VectorType(I16, lanes))
    return code.bitcast(entries, ir.VectorType(table.type.element, lanes))


class CpuArithmetic(Arithmetic):
    def apply(self, function: str, dtype: DType, *operands: Register) -> Register:
        if function == "exp" and dtype is DType.F32:
            return approximations.exp(self.code, operands[0])
        if function in RANGED and dtype is DType.F32:
            return self._ranged(function, *operands)
        return super().apply(function, dtype, *operands)

    def _ranged(self, function: str, x: Register) -> Register:
        """A lane's result does not depend on whether its neighbours need the library."""
        code = self.code
        usual, is_right = RANGED[function](code, x)
        return code.either(
            code.in_all_lanes(is_right),
            lambda: [usual],
            lambda: [code.select(is_right, usual, self.library(function, DType.F32, x))],
        )[0]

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
