"""Arithmetic as a GPU does it.

It follows where each register's value came from, so that decoding a quantised weight, or arithmetic on 16-bit
floats, takes the few instructions that the GPU has for them. Those that end up unused are dropped by LLVM.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from stepwell.backends.cuda.fields import Field, byte_of, field_after
from stepwell.backends.cuda.ptx import instruction
from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import F32, F64, I16, I32, Code, Register, register_type
from stepwell.dialects.core.arrays import NUMPY
from stepwell.dialects.core.types import DType
from stepwell.dialects.targets.gpu import Feature, Gpu

_AND_THEN_XOR = 0xF0 & 0xCC ^ 0xAA
_ON_PAIRS = {"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "max": "max.NaN", "min": "min.NaN"}
_PAIRS = {DType.F16: "f16x2", DType.BF16: "bf16x2"}


class GpuArithmetic(Arithmetic):
    def __init__(self, code: Code, target: Gpu) -> None:
        super().__init__(code)
        self.target, self._has_pairs = target, target.has(Feature.BFLOAT16_ARITHMETIC)
        self._before_rounding: dict[Register, Register] = {}
        self._fields: dict[tuple[Register, DType], Field] = {}
        self._exact: dict[tuple[Register, DType], Register | None] = {}
        """The float32s that a 16-bit dtype holds exactly, each with its narrow register, if any."""
        self._applied: dict[Register, tuple[str, Sequence[Register]]] = {}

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
                self._exact |= {(x, half): None for half in _PAIRS}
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
        if function in _ON_PAIRS and dtype is DType.F32:
            self._applied[result] = function, operands
        return result

    def _is_exact(self, x: Register, half: DType) -> bool:
        if isinstance(x, ir.Constant):
            with np.errstate(over="ignore"):
                return bool(x.constant == float(NUMPY[half].type(x.constant)))
        return (x, half) in self._exact

    def _in_16_bits(self, x: Register, half: DType) -> str | None:
        """The opcode that gives `x` from its operands and rounds it, if those are exact."""
        function, operands = self._applied.get(x, ("", ()))
        is_exact = function and all(self._is_exact(each, half) for each in operands)
        return f"{_ON_PAIRS[function]}.{_PAIRS[half]}" if is_exact and self._has_pairs else None

    def _binary(self, opcode: str, *operands: Register) -> Register:
        return instruction(self.code, f"{opcode} $0, $1, $2;", *operands, results=[I32], pure=True)[0]

    def _word(self, low: Register, high: Register, half: DType) -> Register:
        lanes = [lane for x in (low, high) if (lane := self._exact.get((x, half))) is not None]
        if len(lanes) == 2:
            return self.code.bitcast(self.code.from_lanes(lanes), I32)
        return self._binary(f"cvt.rn.{_PAIRS[half]}.f32", high, low)

    def rounds_pairs_to(self, dtype: DType) -> bool:
        """The instruction for 8 bits saturates, which only a cast to e4m3 does."""
        return self._has_pairs and (dtype.is_half or dtype is DType.F8E4M3)

    def round_pair(self, low: Register, high: Register, dtype: DType) -> list[Register]:
        """Two neighbours in one instruction, which also does the last step of their arithmetic if it can."""
        if dtype.is_half:
            return self._round_halves(low, high, dtype)
        text = "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;"
        (both,) = instruction(self.code, text, high, low, results=[I16], pure=True)
        return self.code.lanes_of(self.code.bitcast(both, ir.VectorType(register_type(dtype), 2)))

    def _round_halves(self, low: Register, high: Register, half: DType) -> list[Register]:
        opcode, is_packed = self._in_16_bits(low, half), False
        if opcode and opcode == self._in_16_bits(high, half):
            pairs = list(zip(self._applied[low][1], self._applied[high][1], strict=True))
            word = self._binary(opcode, *(self._word(*pair, half) for pair in pairs))
            is_packed = all(self._exact.get((x, half), x) is not None for pair in pairs for x in pair)
        else:
            word = self._word(low, high, half)
        lanes = self.code.lanes_of(self.code.bitcast(word, ir.VectorType(register_type(half), 2)))
        if not is_packed:
            self._before_rounding |= zip(lanes, (low, high), strict=True)
        return lanes

    def cast(self, x: Register, source: DType, target: DType) -> Register:
        result = super().cast(x, source, target)
        if source.is_half and target is DType.F32:
            self._exact[result, source] = x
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
        """Rounding one number takes a slow unit. Rounded as the upper half of a pair, it is wide already.

        Widened bfloat16s are such pairs, so one instruction does their arithmetic and its rounding.
        """
        if (wide := self._before_rounding.get(x)) is None:
            return super().from_bfloat16(x)
        if opcode := self._in_16_bits(wide, DType.BF16):
            word = self._binary(opcode, *(self.code.bitcast(each, I32) for each in self._applied[wide][1]))
        else:
            word = self._binary("cvt.rn.bf16x2.f32", wide, F32(0))
        return self.code.bitcast(word, F32)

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
