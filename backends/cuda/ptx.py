"""PTX instructions that LLVM has no plain IR for, and arithmetic as a GPU does it."""

import struct
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from stepwell.backends.cuda.fields import Field, byte_of, field_after
from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import F32, F64, I1, I16, I32, I64, VOID, Code, Register, register_type
from stepwell.backends.llvm.indices import Indices
from stepwell.dialects.core.types import DType
from stepwell.dialects.targets.gpu import Feature, Gpu

GLOBAL, SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)

_AND_THEN_XOR = 0xF0 & 0xCC ^ 0xAA
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d", str(GLOBAL): "l"}


def instruction(
    code: Code,
    text: str,
    *operands: Register,
    results: Sequence[Any] = (),
    updates: Sequence[Register] = (),
    when: Register | None = None,
    pure: bool = False,
) -> list[Register]:
    """Inline PTX. `$n` counts through the new `results`, the registers that it `updates`, then the operands.

    Unless it is `pure`, it keeps its place among memory accesses and other such instructions.
    """
    outputs = [*results, *(register.type for register in updates)]
    inputs = [*operands, *([] if when is None else [when])]
    if when is not None:
        text = f"@${len(outputs) + len(operands)} {text}"
    constraints = [f"={_CONSTRAINTS[str(type)]}" for type in outputs] + [
        _CONSTRAINTS[str(x.type)] for x in inputs
    ]
    constraints += [str(len(results) + n) for n in range(len(updates))]
    if not pure:
        constraints.append("~{memory}")
    returned = VOID if not outputs else outputs[0] if len(outputs) == 1 else ir.LiteralStructType(outputs)
    signature = ir.FunctionType(returned, [x.type for x in (*inputs, *updates)])
    call = code.asm(signature, text, ",".join(constraints), [*inputs, *updates], not pure)
    if not pure:
        call.attributes.add("convergent")
    return [call] if len(outputs) == 1 else [code.extract_value(call, n) for n in range(len(outputs))]


def listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def to_words(code: Code, packed: Register, size: int) -> list[Register]:
    """`size` bytes as the registers that PTX moves them in."""
    if size <= 2:
        return [code.zext(code.bitcast(packed, ir.IntType(8 * size)), I16)]
    return code.lanes_of(code.bitcast(packed, I32 if size == 4 else ir.VectorType(I32, size // 4)))


def from_words(code: Code, words: Sequence[Register], type: Any, size: int) -> Register:
    return code.bitcast(
        code.trunc(words[0], ir.IntType(8 * size)) if size <= 2 else code.from_lanes(words), type
    )


def shuffle(code: Code, mode: str, x: Register, dtype: DType, lane: Register) -> Register:
    """`x` as another lane of the warp has it. Every lane must take part."""
    if dtype.bytes < 4:
        bits = I1 if dtype is DType.BOOL else ir.IntType(8 * dtype.bytes)
        moved = shuffle(code, mode, code.zext(code.bitcast(x, bits), I32), DType.I32, lane)
        return code.bitcast(code.trunc(moved, bits), x.type)
    name = f"llvm.nvvm.shfl.sync.{mode}.i32"
    words = [
        code.external(name, I32, I32(-1), word, lane, I32(31)) for word in to_words(code, x, dtype.bytes)
    ]
    return from_words(code, words, x.type, dtype.bytes)


class GpuArithmetic(Arithmetic):
    def __init__(self, code: Code, target: Gpu) -> None:
        super().__init__(code)
        self.target = target
        self._before_rounding: dict[Register, Register] = {}
        self._fields: dict[tuple[Register, DType], Field] = {}
        self._in_upper_half: set[Register] = set()
        """The float32s that bfloat16 holds exactly."""
        self._of_bfloat16s: dict[Register, tuple[str, Register, Register]] = {}

    def library(self, name: str, dtype: DType, *operands: Register) -> Register:
        suffix = "f" if dtype is DType.F32 else ""
        return self.code.external(f"__nv_{name}{suffix}", register_type(dtype), *operands)

    def _unary(self, opcode: str, x: Register, result: Any = F32) -> Register:
        return instruction(self.code, f"{opcode} $0, $1;", x, results=[result], pure=True)[0]

    def exp2(self, x: Register, flush: bool) -> Register:
        return self._unary("ex2.approx.ftz.f32" if flush else "ex2.approx.f32", x)

    def reciprocal(self, x: Register) -> Register:
        return self._unary("rcp.approx.ftz.f32", x)

    def reciprocal_root(self, x: Register, dtype: DType) -> Register:
        return self._unary("rsqrt.approx.f32", x) if dtype is DType.F32 else self.library("rsqrt", dtype, x)

    def float_extreme(self, function: str, a: Register, b: Register) -> Register:
        if a.type != F32 or not self.target.has(Feature.NAN_MIN_MAX):
            return super().float_extreme(function, a, b)
        return instruction(self.code, f"{function}.NaN.f32 $0, $1, $2;", a, b, results=[F32], pure=True)[0]

    def _field(self, x: Register, dtype: DType) -> Field | None:
        if (
            (x, dtype) not in self._fields
            and dtype in (DType.I8, DType.U8)
            and not isinstance(x, ir.Constant)
        ):
            return byte_of(self.code, x, dtype.is_signed)
        return self._fields.get((x, dtype))

    def _holding(self, field: Field | None, x: Register, dtype: DType) -> Register:
        """`x`, or a cheaper way to the float that it is. Converting an integer takes a slow unit."""
        if field and field.fits(dtype):
            x = self._as_float(field) if dtype.is_float else x
            self._fields[x, dtype] = field
            if dtype.is_float and field.lies_within(-256, 256):
                self._in_upper_half.add(x)
        return x

    def _as_float(self, field: Field) -> Register:
        """Under the exponent that makes its lowest bit count 1, a field is a float32 where it lies."""
        code, start = self.code, field.start % 16
        word, power = code.lshr(field.word, I32(field.start - start)), 23 - start
        mask, flipped = (1 << field.width) - 1 << start, 127 + power << 23 | field.bias << start
        text = f"lop3.b32 $0, $1, {mask}, {flipped}, {_AND_THEN_XOR};"
        (bits,) = instruction(code, text, word, results=[I32], pure=True)
        return code.fsub(code.bitcast(bits, F32), F32(2.0**power + field.bias - field.offset))

    def apply(self, function: str, dtype: DType, *operands: Register) -> Register:
        result = super().apply(function, dtype, *operands)
        if function in ("add", "sub", "and", "shr") and isinstance(operands[1], ir.Constant):
            x, number = operands[0], operands[1].constant
            field = self._field(x, dtype)
            if not field and function == "and" and dtype is DType.I32:
                field = Field(x, 0, 8, False)
            result = self._holding(field and field_after(function, field, number), result, dtype)
        if function in ("add", "sub", "mul") and all(map(self._is_bfloat16, operands)):
            self._of_bfloat16s[result] = function, operands[0], operands[1]
        return result

    def _is_bfloat16(self, x: Register) -> bool:
        if isinstance(x, ir.Constant):
            return x.type == F32 and not struct.unpack("<2H", struct.pack("<f", x.constant))[0]
        return x in self._in_upper_half

    def cast(self, x: Register, source: DType, target: DType) -> Register:
        result = super().cast(x, source, target)
        if source is target or source.is_float:
            return result
        return self._holding(self._field(x, source), result, target)

    def to_bfloat16(self, x: Register) -> Register:
        if not self.target.has(Feature.BFLOAT16):
            return super().to_bfloat16(x)
        rounded = self._unary("cvt.rn.bf16.f32", x, I16)
        self._before_rounding[rounded] = x
        return rounded

    def from_bfloat16(self, x: Register) -> Register:
        wide = self._before_rounding.get(x)
        result = super().from_bfloat16(x) if wide is None else self._rounded_in_place(wide)
        self._in_upper_half.add(result)
        return result

    def _rounded_in_place(self, x: Register) -> Register:
        """Rounding one number takes a slow unit. Rounded as the upper half of a pair, it is wide already.

        Widened bfloat16s are such pairs, so one instruction does their arithmetic and its rounding.
        """
        text, operands = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", [x]
        if x in self._of_bfloat16s and self.target.has(Feature.BFLOAT16_ARITHMETIC):
            function, *wide = self._of_bfloat16s[x]
            text, operands = f"{function}.rn.bf16x2 $0, $1, $2;", [self.code.bitcast(y, I32) for y in wide]
        return self.code.bitcast(instruction(self.code, text, *operands, results=[I32], pure=True)[0], F32)

    def float_to_integer(self, x: Register, bits: int) -> Register:
        return self._unary(f"cvt.rzi.s{bits}.{'f32' if x.type == F32 else 'f64'}", x, ir.IntType(bits))


class CallFreeArithmetic(GpuArithmetic):
    """For kernels with `wgmma`, which the assembler serialises if they call anything.

    PTX's exact float32 division and root are calls. Refining an estimate in float64 rounds to the same bits.
    """

    def apply(self, function: str, dtype: DType, *operands: Register) -> Register:
        if dtype is not DType.F32 or function not in ("div", "sqrt"):
            return super().apply(function, dtype, *operands)
        code, wide = self.code, [self.code.fpext(x, F64) for x in operands]
        x = wide[-1]
        if function == "div":
            estimate = self._unary("rcp.approx.ftz.f64", x, F64)
            residue, series, at_extremes = code.fneg(x), (1.0, 1.0), code.fmul(wide[0], estimate)
        else:
            estimate = self._unary("rsqrt.approx.ftz.f64", x, F64)
            residue, series = code.fneg(code.fmul(x, estimate)), (0.5, 0.375)
            at_extremes = code.select(code.fcmp_ordered("<", x, F64(0)), estimate, x)
        error = code.intrinsic("fma", residue, estimate, F64(1))
        correction = code.fmul(error, code.intrinsic("fma", error, F64(series[1]), F64(series[0])))
        refined = code.fmul(wide[0], code.intrinsic("fma", estimate, correction, estimate))
        return code.fptrunc(code.select(code.fcmp_unordered("uno", error, error), at_extremes, refined), F32)


class CallFreeIndices(Indices):
    """For the same kernels. PTX divides 64 bits by a variable in a call, and 32 bits in place."""

    def quotient(self, left: Register, right: Register) -> Register:
        code = self.code
        if left.type != I64 or isinstance(right, ir.Constant):
            return super().quotient(left, right)

        def in_32_bits() -> list[Register]:
            return [code.zext(code.udiv(code.trunc(left, I32), code.trunc(right, I32)), I64)]

        def take_bit(n: Register, held: list[Register]) -> list[Register]:
            (quotient, rest), bit = held, code.sub(I64(62), n)
            fits = code.icmp_unsigned(">=", code.lshr(rest, bit), right)
            found = code.or_(quotient, code.shl(code.zext(fits, I64), bit))
            return [found, code.select(fits, code.sub(rest, code.shl(right, bit)), rest)]

        def by_long_division() -> list[Register]:
            return code.repeat(I64(63), [I64(0), left], take_bit)[:1]

        is_small = code.icmp_unsigned("<", code.or_(left, right), I64(1 << 32))
        return code.once(
            ("quotient", left, right), lambda: code.either(is_small, in_32_bits, by_long_division)[0]
        )

    def remainder(self, left: Register, right: Register) -> Register:
        if left.type != I64 or isinstance(right, ir.Constant):
            return super().remainder(left, right)
        return self.code.sub(left, self.code.mul(self.quotient(left, right), right))
