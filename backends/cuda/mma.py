"""Matrices in shared memory, and the instructions of the tensor cores that read them."""

import itertools

from stepwell.backends.cuda import ptx
from stepwell.backends.cuda.threads import ThreadEmitter
from stepwell.backends.llvm.code import F32, I8, I32, I64, Register
from stepwell.backends.llvm.tiles import Point
from stepwell.dialects.core.index import Index, Symbol, split_multiples
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Type
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu import swizzle
from stepwell.dialects.scalar.ops import constant_of
from stepwell.dialects.targets.gpu import MMA_SYNC, WGMMA
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.layout import WARP, thread_position

_OPERAND_TYPES = {
    DType.F16: "f16",
    DType.BF16: "bf16",
    DType.F32: "tf32",
    DType.I8: "s8",
    DType.F8E4M3: "e4m3",
    DType.F8E5M2: "e5m2",
}


class ProductEmitter(ThreadEmitter):
    def axes_of(self, type: Type) -> tuple[Symbol, ...]:
        return super().axes_of(type.tile if isinstance(type, gpu.Pending) else type)

    def integer(self, index: Index) -> Register:
        return self.indices.value(index, I32)

    def shared_address(self, value: Value, offset: Index = 0) -> Register:
        """The handle of a matrix or of mbarriers is an offset into shared memory."""
        return self.code.add(self.code.ptrtoint(self.shared, I32), self.integer(self.handles[value] + offset))

    def shared_pointer(self, value: Value, row: Index, column: Index) -> Register:
        code, matrix = self.code, gpu.shared_type(value)
        # The permutation repeats every eight rows, so whole periods are added after it, mostly as constants.
        period = 8 * swizzle.panel_bytes(matrix)
        periods, rest = split_multiples(swizzle.plain_offset(matrix, row, column), period)

        def permuted() -> Register:
            plain = self.integer(rest)
            chunk = code.and_(code.lshr(plain, I32(3)), I32(swizzle.chunk_mask(matrix)))
            return code.element_at(self.shared, code.xor(plain, chunk), I8)

        within = code.once(("permuted", rest, period), permuted)
        return code.element_at(within, self.integer(self.handles[value] + periods * period), I8)

    def fragments(self, value: Value, side: Symbol, first: int, step: int, k_first: bool) -> list[Register]:
        """Four blocks of 8 by 16 bytes, from the warp's `first` along `side` and `step` along K."""
        matrix, lane = gpu.shared_type(value), self.thread % WARP
        halves = lane // 8 % 2, lane // 16
        along_side, along_k = halves[::-1] if k_first else halves
        position = first + thread_position(self.layouts[side], self.thread // WARP * WARP) + 8 * along_side
        k_position, k_major = step + 16 // value.dtype.bytes * along_k, matrix.rows is side
        row, column = (position, k_position) if k_major else (k_position, position)
        address = self.code.ptrtoint(self.shared_pointer(value, row + lane % 8, column), I32)
        text = (
            f"ldmatrix.sync.aligned.m8n8.x4{'' if k_major else '.trans'}.shared.b16 {ptx.listed(0, 4)}, [$4];"
        )
        return ptx.instruction(self.code, text, address, results=[I32] * 4)

    def held_fragments(self, x: Value, rows: Symbol, first: int, k: Symbol, step: int) -> list[Register]:
        points = _fragment_order(rows, k, [step, step + 1, step + 8, step + 9], first)
        return [self.code.bitcast(self.packed(x, points[n : n + 2]), I32) for n in range(0, 8, 2)]

    def mma(self, op: gpu.Mma) -> None:
        rows, columns, k = op.axes
        k_step, dtype = MMA_SYNC.k(op.a.dtype), _OPERAND_TYPES[op.a.dtype]
        sums = ptx.listed(0, 4)
        text = f"mma.sync.aligned.m16n8k{k_step}.row.col.f32.{dtype}.{dtype}.f32"
        text += f" {sums}, {ptx.listed(4, 4)}, {ptx.listed(8, 2)}, {sums};"
        held = {(p[rows], p[columns]): self.register(op.accumulator, p) for p in self.points((rows, columns))}
        for step in range(0, tile.width(k), k_step):
            left = {
                row: self.fragments(op.a, rows, row, step, k_first=False)
                if isinstance(op.a.type, tile.Shared)
                else self.held_fragments(op.a, rows, row, k, step)
                for row in self.positions[rows][::2]
            }
            for first in self.positions[columns][::4]:
                right = self.fragments(op.b, columns, first, step, k_first=True)
                for (row, a), (column, b) in itertools.product(
                    left.items(), ((first, right[:2]), (first + 8, right[2:]))
                ):
                    keys = list(itertools.product((row, row + 8), (column, column + 1)))
                    updated = ptx.instruction(self.code, text, *a, *b, updates=[held[key] for key in keys])
                    held.update(zip(keys, updated, strict=True))
        self.define(op.results, [held[p[rows], p[columns]] for p in self.points(op.result.axes)])

    def descriptor(self, value: Value, k: Symbol, first: Index, step: int) -> Register:
        """For the part of a shared operand from `step` along K, and `first` along the other axis."""
        code, matrix = self.code, gpu.shared_type(value)
        k_major = matrix.columns is k

        def offset(other: Index, k_position: Index) -> Index:
            return swizzle.plain_offset(matrix, *((other, k_position) if k_major else (k_position, other)))

        def at_start() -> Register:
            start = code.lshr(code.and_(self.shared_address(value, offset(first, 0)), I32(0x3FFFF)), I32(4))
            return code.or_(code.zext(start, I64), I64(swizzle.descriptor_fields(matrix, k_major)))

        start, distance = code.once(("descriptor", value), at_start), offset(0, step) // 16
        if not distance:
            return start
        # LLVM would work out each step's descriptor ahead of the loop, and keep them all in registers.
        return ptx.instruction(code, f"add.s64 $0, $1, {distance};", start, results=[I64])[0]

    def wgmma(self, op: gpu.Wgmma) -> None:
        code, (rows, columns, k) = self.code, op.axes
        warpgroup = Symbol("warpgroup", self.thread_count // (WGMMA.warps * WARP))
        self.indices.bind(warpgroup, code.lshr(self.warp_number, I32(2)) if warpgroup.high else I32(0))
        order = _fragment_order(rows, columns, self.positions[columns])
        held = [self.register(op.accumulator, point) for point in order]
        start = op.accumulator.defined_by(gpu.Accumulator)
        from_zero = start is not None and constant_of(start.x) == 0
        steps, k_step = [], WGMMA.k(op.a.dtype)
        for step in range(0, tile.width(k), k_step):
            if isinstance(op.a.type, tile.Shared):
                a = [self.descriptor(op.a, k, WGMMA.m * warpgroup, step)]
            else:
                a = self.held_fragments(op.a, rows, 0, k, step)
            steps.append([*a, self.descriptor(op.b, k, 0, step)])
        # The registers pass through the fence, so that LLVM cannot write them after it.
        in_registers = [x for operands in steps for x in operands if x.type == I32]
        if not from_zero:
            in_registers += held
        fenced = iter(ptx.instruction(code, "wgmma.fence.sync.aligned;", updates=in_registers))
        steps = [[next(fenced) if x.type == I32 else x for x in operands] for operands in steps]
        held = list(fenced)
        count, dtype = len(order), _OPERAND_TYPES[op.a.dtype]
        sums, register = ("f32", F32) if op.a.dtype.is_float else ("s32", I32)
        transposed = "".join(
            ", 0" if x.type.columns is k else ", 1" for x in (op.a, op.b) if isinstance(x.type, tile.Shared)
        )
        # Only floats can be negated, and only 16-bit ones transposed.
        modifiers = (", 1, 1" if op.a.dtype.is_float else "") + (transposed if op.a.dtype.is_half else "")
        for operands in steps:
            a_text = f"${count}" if len(operands) == 2 else ptx.listed(count, 4)
            text = (
                f"wgmma.mma_async.sync.aligned.m64n{tile.width(columns)}k{k_step}.{sums}.{dtype}.{dtype}"
                f" {ptx.listed(0, count)}, {a_text}, ${count + len(operands) - 1},"
                f" {1 if held else 0}{modifiers};"
            )
            held = ptx.instruction(
                code, text, *operands, updates=held, results=[] if held else [register] * count
            )
        ptx.instruction(code, "wgmma.commit_group.sync.aligned;")
        by_point = {(point[rows], point[columns]): x for point, x in zip(order, held, strict=True)}
        self.define(
            op.results, [by_point[p[rows], p[columns]] for p in self.points(self.axes_of(op.result.type))]
        )


def _fragment_order(rows: Symbol, columns: Symbol, held_columns: list[int], top: int = 0) -> list[Point]:
    """A thread's registers for the tensor cores: a pair of columns in its upper row, then in its lower."""
    return [
        {rows: row, columns: first + step}
        for first in held_columns[::2]
        for row in (top, top + 8)
        for step in (0, 1)
    ]
