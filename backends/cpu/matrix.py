"""`tile.multiply_panels` with AMX's tile registers, or with dot products in vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from llvmlite import ir

from stepwell.backends.llvm.code import F32, I8, I16, I32, I64, POINTER, VOID, Code, Register, register_type
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.scalar.ops import Masked
from stepwell.dialects.targets.cpu import MatrixInstruction
from stepwell.dialects.tile.ops import Dot, MultiplyPanels, Store

TILES, TILE_ROWS, TILE_ROW_BYTES = 8, 16, 64
_PALETTE = 1


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def configure_tiles(code: Code) -> None:
    """Each thread gives all the tile registers their largest shape. Other libraries choose their own."""
    header, unused = bytes([_PALETTE]).ljust(16, b"\0"), 16 - TILES
    row_bytes = TILE_ROW_BYTES.to_bytes(2, "little") * TILES + bytes(2 * unused)
    record = bytearray(header + row_bytes + bytes([TILE_ROWS]) * TILES + bytes(unused))
    stored = ir.GlobalVariable(code.module, ir.ArrayType(I8, len(record)), "tile configuration")
    stored.linkage, stored.global_constant, stored.initializer = "private", True, stored.value_type(record)
    stored.type = POINTER
    code.external("llvm.x86.ldtilecfg", VOID, stored)


def release_tiles(code: Code) -> None:
    """Linux need then not save their 8 kB when it switches threads."""
    code.external("llvm.x86.tilerelease", VOID)


@dataclass(frozen=True)
class Panels:
    """The operands of one `tile.multiply_panels`. Offsets in here count 32-bit words."""

    code: Code
    instruction: MatrixInstruction
    sums: Register
    rows: Register
    columns: Register
    height: int
    width: int
    pitch: int
    steps: Register
    adds: Register
    prefetch: Callable[[Register], None]
    """Emits the prefetches of the step with this number."""

    def multiply(self) -> None:
        """Two vectors of columns at a time."""
        starts = range(0, self.width, self.instruction.lanes)
        for first in range(0, len(starts), 2):
            (self._in_tiles if self.instruction.has_tiles else self._in_vectors)(starts[first : first + 2])

    def _at(
        self, pointer: Register, words: Register | int, step: Register | None = None, by: int = 0
    ) -> Register:
        moved = self.code.element_at(pointer, self.code.mul(step, I64(by)), I32) if step else pointer
        return self.code.element_at(moved, words, I32)

    def _in_tiles(self, starts: range) -> None:
        """Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the columns.

        The rows are loaded as data that is used once, so that they leave the columns in the L1 cache.
        """
        code, n, side = self.code, self.width, TILE_ROWS
        quarters = {2 * i + j: (i, j) for i, j in product((0, 1), range(len(starts)))}

        def move(name: str, tile: int, pointer: Register, pitch: int) -> None:
            code.external(f"llvm.x86.{name}64", VOID, I8(tile), pointer, I64(4 * pitch))

        def move_sums(name: str) -> None:
            for tile, (i, j) in quarters.items():
                move(name, tile, self._at(self.sums, side * i * n + starts[j]), n)

        def step(number: Register, _: list[Register]) -> list[Register]:
            for tile, (i, j) in quarters.items():
                if j == 0:
                    rows = self._at(self.rows, side * i * self.pitch, number, side)
                    move("tileloaddt1", 4 + i, rows, self.pitch)
                if i == 0:
                    move("tileloadd", 6 + j, self._at(self.columns, starts[j], number, side * n), n)
                code.external(f"llvm.x86.{self.instruction.name}", VOID, I8(tile), I8(4 + i), I8(6 + j))
            self.prefetch(number)
            return []

        with code.if_else(self.adds) as (later, first):
            with later:
                move_sums("tileloadd")
            with first:
                for tile in quarters:
                    code.external("llvm.x86.tilezero", VOID, I8(tile))
        code.repeat(self.steps, [], step)
        move_sums("tilestored")

    def _in_vectors(self, starts: range) -> None:
        code, instruction, lanes = self.code, self.instruction, self.instruction.lanes
        type, words = ir.VectorType(register_type(instruction.sums), lanes), ir.VectorType(I32, lanes)
        places = list(product(range(self.height), range(len(starts))))
        addresses = [self._at(self.sums, i * self.width + starts[j]) for i, j in places]
        dot = _DOTS[instruction.name]

        def step(number: Register, sums: list[Register]) -> list[Register]:
            at = [self._at(self.columns, start, number, self.width) for start in starts]
            columns = [code.load(pointer, typ=words, align=4) for pointer in at]
            at = [self._at(self.rows, i * self.pitch, number, 1) for i in range(self.height)]
            rows = [code.splat(code.load(pointer, typ=I32, align=4), lanes) for pointer in at]
            return [
                dot(code, so_far, rows[i], columns[j]) for so_far, (i, j) in zip(sums, places, strict=True)
            ]

        earlier = code.either(
            self.adds,
            lambda: [code.load(address, typ=type, align=4) for address in addresses],
            lambda: [type(None)] * len(places),
        )
        if dot is _byte_dot:
            excess = self._excess(words)
            earlier = [code.sub(x, excess[i]) for x, (i, _) in zip(earlier, places, strict=True)]
        for address, x in zip(
            addresses, code.repeat(code.mul(self.steps, I64(lanes)), earlier, step), strict=True
        ):
            code.store(x, address, align=4)

    def _excess(self, words: ir.VectorType) -> list[Register]:
        """What `_byte_dot` adds to each row's sums by making the columns unsigned."""
        code, zero, lanes = self.code, words(None), words.count

        def step(number: Register, sums: list[Register]) -> list[Register]:
            at = (self._at(self.rows, i * self.pitch, number, lanes) for i in range(len(sums)))
            rows = (code.load(pointer, typ=words, align=4) for pointer in at)
            return [_byte_dot(code, so_far, row, zero) for so_far, row in zip(sums, rows, strict=True)]

        sums = code.repeat(self.steps, [zero] * self.height, step)
        return [code.splat(code.external(f"llvm.vector.reduce.add.v{lanes}i32", I32, x), lanes) for x in sums]


def _pairs(code: Code, element: ir.Type, *words: Register) -> list[Register]:
    return [code.bitcast(x, ir.VectorType(element, 2 * x.type.count)) for x in words]


def is_flushed(x: Value) -> bool:
    """Whether only matrix instructions see it, which take subnormals for zero."""

    def flushes(user: Op) -> bool:
        if isinstance(user, Store):
            return any(isinstance(op, MultiplyPanels) for op in user.buffer.users)
        if isinstance(user, Masked):
            return is_flushed(user.result)
        return isinstance(user, Dot) and bool(user.deferred)

    return all(map(flushes, x.users))


def rounded(code: Code, x: Register) -> Register:
    """One or two vectors of float32 as bfloat16, in one instruction. It flushes subnormals."""
    halves, type = code.split_vector(x, 16), ir.VectorType(_BFloat(), 32)
    both = code.external("llvm.x86.avx512bf16.cvtne2ps2bf16.512", type, halves[-1], halves[0])
    return code.picked(code.bitcast(both, ir.VectorType(I16, 32)), range(x.type.count))


def paired(code: Code, x: Register) -> Register:
    """32 numbers that bfloat16 holds, as its pairs."""
    return code.bitcast(rounded(code, x) if x.type.element == F32 else x, ir.VectorType(I32, 16))


def bfloat16_dot(code: Code, sums: Register, a: Register, b: Register) -> Register:
    pairs = _pairs(code, _BFloat(), a, b)
    return code.external("llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(F32, 16), sums, *pairs)


def _integer_dot(code: Code, sums: Register, a: Register, b: Register) -> Register:
    """Where the CPU has VNNI, LLVM makes one `vpdpwssd` of the two instructions."""
    name = "avx512.pmaddw.d.512" if sums.type.count == 16 else "avx2.pmadd.wd"
    return code.add(sums, code.external(f"llvm.x86.{name}", sums.type, *_pairs(code, I16, a, b)))


def _byte_dot(code: Code, sums: Register, a: Register, b: Register) -> Register:
    """Of `a` and `b + 128`, as the instruction wants one factor unsigned."""
    unsigned = code.xor(b, code.splat(I32(0x80808080), b.type.count))
    return code.external("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, a)


_DOTS: dict[str, Callable[[Code, Register, Register, Register], Register]] = {
    "vdpbf16ps": bfloat16_dot,
    "vpdpbusd": _byte_dot,
    "vpdpwssd": _integer_dot,
    "vpmaddwd": _integer_dot,
}
