"""Small whole numbers that are a few bits of a 32-bit word, as quantised weights are."""

from dataclasses import dataclass, replace

from llvmlite import ir

from stepwell.backends.llvm.code import I8, I32, Code, Register
from stepwell.dialects.core.types import DType


@dataclass(frozen=True)
class Field:
    """The number in `width` bits of a word, plus `offset`."""

    word: Register
    start: int
    width: int
    is_signed: bool
    offset: int = 0

    @property
    def bias(self) -> int:
        """What flipping its sign bit adds."""
        return self.is_signed << self.width - 1

    def lies_within(self, lowest: int, highest: int) -> bool:
        return lowest <= self.offset - self.bias <= highest + 1 - (1 << self.width)

    def fits(self, dtype: DType) -> bool:
        if dtype.is_float:
            return dtype is DType.F32 and self.lies_within(-(1 << 15), 1 << 15)
        lowest = -(dtype.is_signed << 8 * dtype.bytes - 1)
        return dtype is not DType.BOOL and self.lies_within(lowest, lowest + (1 << 8 * dtype.bytes) - 1)


def byte_of(code: Code, x: Register, is_signed: bool) -> Field:
    """A byte that is a lane of a vector stays in that vector's word."""
    if isinstance(x, ir.ExtractElement):
        vector, lane = x.operands[0], x.operands[1].constant
        if isinstance(vector, ir.ShuffleVector):
            vector, lane = vector.operands[0], vector.operands[2].constant[lane].constant
        if vector.type.count % 4 == 0 and lane < vector.type.count:
            words = code.bitcast(vector, ir.VectorType(I32, vector.type.count // 4))
            return Field(code.extract_element(words, I32(lane // 4)), lane % 4 * 8, 8, is_signed)
    assert x.type == I8
    return Field(code.zext(x, I32), 0, 8, is_signed)


def field_after(function: str, field: Field, number: float) -> Field | None:
    """The result of a function of the field and a constant, if that is a field too."""
    if number % 1 != 0:
        return None
    whole = int(number)
    match function:
        case "add" | "sub":
            return replace(field, offset=field.offset + (whole if function == "add" else -whole))
        case "shr" if not field.offset and 0 <= whole < field.width:
            return replace(field, start=field.start + whole, width=field.width - whole)
        case "and" if not field.offset and 0 < whole < 1 << field.width and whole & whole + 1 == 0:
            return replace(field, width=whole.bit_length(), is_signed=False)
    return None
