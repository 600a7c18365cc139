"""The scalar dialect's functions and casts, on LLVM scalars and vectors."""

import math
from abc import ABC, abstractmethod

from stepwell.backends.llvm import approximations, float8
from stepwell.backends.llvm.code import F32, I16, I32, Code, Register, number_like, register_type, shaped_like
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.functions import PHILOX_KEY_STEP, PHILOX_MULTIPLIER, PHILOX_ROUNDS

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER_INSTRUCTIONS = {
    **{name: name for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: f"{name}_" for name in ("and", "or", "not")},
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_INTRINSICS = {"abs": "fabs", **{n: n for n in ("sqrt", "fma", "floor", "ceil", "trunc", "rint", "copysign")}}
_BY_WAY_OF_I64 = DType.I64, DType.U32, DType.U8
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


class Arithmetic(ABC):
    """What differs between machines is left to a subclass."""

    def __init__(self, code: Code) -> None:
        self.code = code

    @abstractmethod
    def library(self, name: str, dtype: DType, *operands: Register) -> Register:
        """A function of C's math library."""

    @abstractmethod
    def exp2(self, x: Register, flush: bool) -> Register:
        """Of float32, within two units in the last place."""

    @abstractmethod
    def float_to_integer(self, x: Register, bits: int) -> Register:
        """To 32 or 64 bits. Out of range it gives what eager gives on this machine."""

    def reciprocal(self, x: Register) -> Register:
        """Of float32, within one unit in the last place."""
        return self.code.fdiv(number_like(x, 1), x)

    def reciprocal_root(self, x: Register, dtype: DType) -> Register:
        return self.code.fdiv(number_like(x, 1), self.code.intrinsic("sqrt", x))

    def float_extreme(self, function: str, a: Register, b: Register) -> Register:
        code = self.code
        keep = code.or_(
            code.fcmp_ordered(">" if function == "max" else "<", a, b), code.fcmp_unordered("uno", a, a)
        )
        return code.select(keep, a, b)

    def integer_to_float(self, x: Register, source: DType, target: DType) -> Register:
        convert = self.code.sitofp if source.is_signed else self.code.uitofp
        return convert(x, shaped_like(x, register_type(target)))

    def from_bfloat16(self, x: Register) -> Register:
        code, bits = self.code, self.code.zext(x, shaped_like(x, I32))
        return code.bitcast(code.shl(bits, number_like(bits, 16)), shaped_like(x, F32))

    def to_bfloat16(self, x: Register) -> Register:
        code, rounded = self.code, self.upper_half_rounded(x)
        kept = code.select(code.fcmp_unordered("uno", x, x), number_like(rounded, 0x7FC0), rounded)
        return code.trunc(kept, shaped_like(x, I16))

    def upper_half_rounded(self, x: Register) -> Register:
        """In 32 bits. A NaN stays one only if the lower half of its bits is zero."""
        code, bits = self.code, self.code.bitcast(x, shaped_like(x, I32))
        odd = code.and_(code.lshr(bits, number_like(bits, 16)), number_like(bits, 1))
        return code.lshr(code.add(bits, code.add(odd, number_like(bits, 0x7FFF))), number_like(bits, 16))

    def _round_to_tf32(self, x: Register) -> Register:
        code, bits = self.code, self.code.bitcast(x, shaped_like(x, I32))
        rounded = code.and_(code.add(bits, number_like(bits, 0x1000)), number_like(bits, -0x2000))
        return code.select(
            code.fcmp_unordered("uno", x, x), number_like(x, math.nan), code.bitcast(rounded, x.type)
        )

    def apply(self, function: str, dtype: DType, *operands: Register) -> Register:
        """`dtype` is that of the operands, or for `select` of the choices."""
        code, operands = self.code, tuple(self.code.matched(*operands))
        if function == "select":
            return code.select(*operands)
        if function in _COMPARISONS:
            on_floats = code.fcmp_unordered if function == "ne" else code.fcmp_ordered
            compare = (
                on_floats if dtype.is_float else code.icmp_signed if dtype.is_signed else code.icmp_unsigned
            )
            return compare(_COMPARISONS[function], *operands)
        return (self._on_floats if dtype.is_float else self._on_integers)(function, dtype, *operands)

    def _on_floats(self, function: str, dtype: DType, *operands: Register) -> Register:
        if function in _FLOAT_INSTRUCTIONS:
            return getattr(self.code, _FLOAT_INSTRUCTIONS[function])(*operands)
        if function in _INTRINSICS:
            return self.code.intrinsic(_INTRINSICS[function], *operands)
        if function in ("max", "min"):
            return self.float_extreme(function, *operands)
        if function == "round_tf32":
            return self._round_to_tf32(operands[0])
        if function == "recip_flush":
            (x,) = operands
            return self.reciprocal(x) if dtype is DType.F32 else self.code.fdiv(number_like(x, 1), x)
        if function == "rsqrt":
            return self.reciprocal_root(operands[0], dtype)
        if dtype is DType.F32 and function in ("exp2", "exp2_flush"):
            return self.exp2(operands[0], flush=function == "exp2_flush")
        if dtype is DType.F32 and function in approximations.FUNCTIONS:
            return approximations.FUNCTIONS[function](self, operands[0])
        return self.library({"rem": "fmod", "exp2_flush": "exp2"}.get(function, function), dtype, *operands)

    def _on_integers(self, function: str, dtype: DType, a: Register, *rest: Register) -> Register:
        code, sign = self.code, "s" if dtype.is_signed else "u"
        function = _ON_BOOLS.get(function, function) if dtype is DType.BOOL else function
        if function in _INTEGER_INSTRUCTIONS:
            return getattr(code, _INTEGER_INSTRUCTIONS[function])(a, *rest)
        zero = number_like(a, 0)
        if function == "abs":
            return code.select(self.apply("lt", dtype, a, zero), code.neg(a), a)
        (b,) = rest
        if function == "philox":
            return self._philox(a, b)
        if function in ("max", "min"):
            return code.intrinsic(sign + function, a, b)
        if function in ("shl", "shr"):
            last_bit = number_like(a, 8 * dtype.bytes - 1)
            if function == "shr" and dtype.is_signed:
                return code.ashr(a, code.intrinsic("umin", b, last_bit))
            # Without the `and`, NVPTX drops the test below and looks at only 32 bits of the count.
            shifted = (code.shl if function == "shl" else code.lshr)(a, code.and_(b, last_bit))
            return code.select(code.icmp_unsigned(">", b, last_bit), zero, shifted)
        # Dividing by 0, or the lowest number by -1, would trap.
        by_zero = code.icmp_signed("==", b, zero)
        negates = code.icmp_signed("==", b, number_like(b, -1)) if dtype.is_signed else by_zero
        result = getattr(code, sign + function)(
            a, code.select(code.or_(by_zero, negates), number_like(b, 1), b)
        )
        return (
            result
            if function == "rem"
            else code.select(by_zero, zero, code.select(negates, code.neg(a), result))
        )

    def _philox(self, counter: Register, key: Register) -> Register:
        code, word, half = self.code, shaped_like(counter, I32), number_like(counter, 32)
        left, right, key = (code.trunc(x, word) for x in (counter, code.lshr(counter, half), key))
        for _ in range(PHILOX_ROUNDS):
            wide = code.mul(code.zext(left, counter.type), number_like(counter, PHILOX_MULTIPLIER))
            left = code.xor(code.xor(code.trunc(code.lshr(wide, half), word), key), right)
            right, key = code.trunc(wide, word), code.add(key, number_like(key, PHILOX_KEY_STEP))
        return code.or_(code.shl(code.zext(left, counter.type), half), code.zext(right, counter.type))

    def cast(self, x: Register, source: DType, target: DType) -> Register:
        code, type = self.code, shaped_like(x, register_type(target))
        if source is target:
            return x
        if DType.F32 not in (source, target) and (source.is_narrow or target.is_narrow):
            return self.cast(self.cast(x, source, DType.F32), DType.F32, target)
        if source is DType.BF16:
            return self.from_bfloat16(x)
        if target is DType.BF16:
            return self.to_bfloat16(x)
        if source in float8.DTYPES:
            return float8.widened(code, x, source)
        if target in float8.DTYPES:
            return float8.rounded(code, x, target)
        if target is DType.BOOL:
            return self.apply("ne", source, x, number_like(x, 0))
        if source.is_float and target.is_float:
            return (code.fpext if target.bytes > source.bytes else code.fptrunc)(x, type)
        if source.is_float and target is DType.U64:
            is_large = code.fcmp_ordered(">=", x, number_like(x, 2.0**63))
            rest = self.float_to_integer(code.select(is_large, code.fsub(x, number_like(x, 2.0**63)), x), 64)
            return code.select(is_large, code.xor(rest, number_like(rest, -(2**63))), rest)
        if source.is_float:
            return code.trunc(self.float_to_integer(x, 64 if target in _BY_WAY_OF_I64 else 32), type)
        if target.is_float:
            return self.integer_to_float(x, source, target)
        if target.bytes == source.bytes and source is not DType.BOOL:
            return x
        if target.bytes < source.bytes:
            return code.trunc(x, type)
        return (code.sext if source.is_signed else code.zext)(x, type)
