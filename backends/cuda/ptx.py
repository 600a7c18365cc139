"""PTX instructions that LLVM has no plain IR for."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm.code import I1, I16, I32, I64, VOID, Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.dialects.core.types import DType

GLOBAL, SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)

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
