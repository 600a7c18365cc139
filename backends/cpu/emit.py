"""A tile kernel as a native function.

It is `status kernel(i64 *arguments, i32 threads)`, where the arguments are its sizes and then its
buffers.
"""

from functools import partial

from llvmlite import ir

from stepwell.backends.cpu import matrix
from stepwell.backends.cpu.accesses import VectorAccesses
from stepwell.backends.cpu.arithmetic import CpuArithmetic, has_short_nans, looked_up
from stepwell.backends.cpu.sharing import Team
from stepwell.backends.llvm.code import (
    I1,
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Register,
    memory_type,
    shaped_like,
)
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.llvm.tiles import Point
from stepwell.dialects.core.index import Index, Symbol, ceil_div, highest, product, substitute
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.types import DType, unflatten
from stepwell.dialects.loop.transforms.strides import CACHE_LINE_BYTES
from stepwell.dialects.scalar.functions import LONG_FUNCTIONS, Fault
from stepwell.dialects.scalar.networks import network_steps
from stepwell.dialects.scalar.ops import Apply, Cast
from stepwell.dialects.targets.cpu import MATRIX_INSTRUCTIONS, host_cpu
from stepwell.dialects.tile import ops as tile

FAULTS = list(Fault)
"""A status of n stands for the nth of these, counting from 1."""
OUT_OF_MEMORY = len(FAULTS) + 1

_READ_DATA_INTO_L2 = 0, 2, 1
INTERLEAVED = 4


def emit_kernel(kernel: tile.Kernel) -> ir.Module:
    module = ir.Module(kernel.label)
    worker = _Worker(kernel, module).emit()
    code = Code(module, kernel.label, I32, [POINTER, I32])
    arguments, threads = code.function.args
    indices = Indices(code)
    _bind_sizes(kernel, indices, arguments)
    blocks = indices.value(product(axis.size for axis in kernel.grid))
    code.ret(Team.of(code, arguments, blocks, threads).run(worker, threads))
    return module


def _bind_sizes(kernel: tile.Kernel, indices: Indices, arguments: Register) -> None:
    for n, size in enumerate(kernel.sizes):
        indices.bind(size, indices.code.load(indices.code.element_at(arguments, n, I64), typ=I64))


class _Worker(VectorAccesses):
    """What each thread runs."""

    def __init__(self, kernel: tile.Kernel, module: ir.Module) -> None:
        code = Code(module, f"{kernel.label}.worker", VOID, [POINTER])
        super().__init__(kernel, code, CpuArithmetic(code))
        code.function.linkage = "internal"
        code.function.attributes.add("noinline")
        code.function.attributes.alignstack = CACHE_LINE_BYTES  # or spilled vectors straddle two lines
        self.team = Team(code, *code.function.args)
        self.end = code.append_basic_block()

    def emit(self) -> ir.Function:
        code, kernel = self.code, self.kernel
        arguments = self.team.arguments()
        _bind_sizes(kernel, self.indices, arguments)
        for n, buffer in enumerate(kernel.body.arguments, len(kernel.sizes)):
            self.handles[buffer] = code.load(code.element_at(arguments, n, I64), typ=POINTER)
        if has_tiles := any(op.has_tiles for op in kernel.body.find(tile.MultiplyPanels)):
            matrix.configure_tiles(code)
        scratch = [op.result for op in kernel.body.find(tile.Scratch)]
        for buffer in scratch:
            size = (buffer.tensor.numel * buffer.dtype.bytes // 64 + 1) * 64
            self.handles[buffer] = code.external("aligned_alloc", POINTER, I64(64), self.indices.value(size))
        for buffer in scratch:
            with code.when(
                code.icmp_unsigned("==", code.ptrtoint(self.handles[buffer], I64), I64(0)), likely=False
            ):
                self.leave(OUT_OF_MEMORY)
        self.take_blocks()
        code.position_at_end(self.end)
        if has_tiles:
            matrix.release_tiles(code)
        for buffer in scratch:
            code.external("free", VOID, self.handles[buffer])
        code.ret_void()
        return code.function

    def take_blocks(self) -> None:
        sizes = [axis.size for axis in self.kernel.grid]
        with self.team.blocks(self.end) as number:
            self.indices.bind(block := Symbol("block number", product(sizes)), number)
            for axis, index in zip(self.kernel.grid, unflatten(block, sizes), strict=True):
                self.indices.bind(axis, self.indices.value(index))
            self.region(self.kernel.body)

    def op(self, op: Op) -> None:
        if isinstance(op, tile.Prefetch):
            self.prefetch(op.buffer, op.offset)
        elif isinstance(op, tile.Sort):
            self.sort(op)
        elif isinstance(op, tile.Scan):
            self.scan(op)
        elif isinstance(op, tile.Lookup):
            self.look_up(op)
        elif isinstance(op, tile.MultiplyPanels):
            self.multiply_panels(op)
        elif isinstance(op, Apply) and op.function in LONG_FUNCTIONS and self.lanes(op.result.axes) > 1:
            self.interleaved(op)
        elif not isinstance(op, tile.Scratch):
            super().op(op)

    def prefetch(self, buffer: Value, offset: Index) -> None:
        address = self.indices.address(self.handles[buffer], offset, memory_type(buffer.dtype))
        self.code.external("llvm.prefetch.p0", VOID, address, *map(I32, _READ_DATA_INTO_L2))

    def element(self, op: Op, point: Point) -> Register:
        if isinstance(op, Cast) and (op.x.dtype, op.dtype) == (DType.F32, DType.BF16):
            x, has_instruction = self.register(op.x, point), host_cpu().has("avx512bf16")
            if has_instruction and self.lanes(op.x.axes) in (16, 32) and matrix.is_flushed(op.result):
                return matrix.rounded(self.code, x)
            if has_short_nans(op.x):
                return self.code.trunc(self.arithmetic.upper_half_rounded(x), shaped_like(x, I16))
        return super().element(op, point)

    def dot(self, op: tile.Dot) -> None:
        """Along a deferred axis, the first half of a vector's sums takes the terms of all its lanes."""
        if not (op.deferred and self.kernel.schedule.instruction):
            super().dot(op)
            return
        code, half = self.code, self.lanes(op.deferred) // 2

        def pairs(x: Value, point: Point) -> Register:
            held = self.register(x, point)
            return code.once((id(held), "paired"), lambda: matrix.paired(code, held))

        def total(point: Point) -> Register:
            low, high = code.split_vector(self.register(op.accumulator, point), half)
            return code.joined([matrix.bfloat16_dot(code, low, pairs(op.a, point), pairs(op.b, point)), high])

        self.define(op.results, [total(point) for point in self.points(op.result.axes)])

    def look_up(self, op: tile.Lookup) -> None:
        op.require(self.lanes([op.along]) == tile.width(op.along) == 16, "needs a table of 16 lanes")
        widths = op.table.dtype.bytes, op.position.dtype.bytes
        op.require(widths in ((2, 1), (2, 2), (4, 4)), "takes positions as wide as its entries, or bytes")
        points = (point | {op.along: 0} for point in self.points(op.result.axes))
        pairs = ((self.register(op.table, point), self.register(op.position, point)) for point in points)
        self.define(op.results, [looked_up(self.code, *pair) for pair in pairs])

    def multiply_panels(self, op: tile.MultiplyPanels) -> None:
        sums, rows, columns = (
            self.indices.address(self.handles[x], offset, memory_type(x.dtype))
            for x, offset in ((op.sums, op.sums_at), (op.rows, op.rows_at), (op.columns, 0))
        )
        own, adds = MATRIX_INSTRUCTIONS[op.instruction], self.indices.holds(op.adds) or I1(1)
        steps = self.indices.value(op.steps)
        pitch = op.pitch // own.group
        ahead = partial(self.prefetch_share, op)
        matrix.Panels(self.code, own, sums, rows, columns, *op.shape, pitch, steps, adds, ahead).multiply()

    def prefetch_share(self, op: tile.MultiplyPanels, step: Register) -> None:
        """One step's part of the lines."""
        if op.line and op.ahead:
            count = ceil_div(highest(op.line.size), max(highest(op.steps), 1))
            self.indices.bind(number := Symbol(f"{op.line} step", op.steps), step)
            for n in range(count):
                self.prefetch(op.ahead, substitute(op.ahead_at, {op.line: count * number + n}))

    def interleaved(self, op: Apply) -> None:
        """LLVM splits each step of a wide vector into registers, so their long chains overlap."""
        (x,), results = op.inputs, list[Register]()
        held, lanes = self.registers(x), self.lanes(x.axes)
        while rest := held[len(results) :]:
            count = min(1 << (len(rest).bit_length() - 1), INTERLEAVED)
            wide = self.arithmetic.apply(op.function, x.dtype, self.code.joined(rest[:count]))
            results += self.code.split_vector(wide, lanes)
        self.define(op.results, results)

    def sort(self, op: tile.Sort) -> None:
        """The axis lies along registers, so each lane sorts a row of its own."""
        op.require(self.lanes([op.along]) == 1, "cannot sort along a vector")
        held, length = dict(self.tiles[op.x]), tile.width(op.along)
        dim = op.x.axes.index(op.along)
        for run, distance in network_steps(length, op.bitonic):
            for low in (key for key in self.tiles[op.x] if not key[dim] & distance):
                high = (*low[:dim], low[dim] + distance, *low[dim + 1 :])
                pair = [self.arithmetic.apply(f, op.x.dtype, held[low], held[high]) for f in ("min", "max")]
                held[low], held[high] = reversed(pair) if low[dim] & run else pair
        self.define(op.results, held.values())

    def scan(self, op: tile.Scan) -> None:
        """A vector doubles the reach of its lanes at each step, and then takes in the vector before it."""
        code, dtype, lanes = self.code, op.x.dtype, self.lanes([op.along])
        held, dim = dict(self.tiles[op.x]), op.x.axes.index(op.along)
        for key, x in held.items():
            for reach in (1 << n for n in range(lanes.bit_length() - 1)):
                earlier = code.picked(x, [max(lane - reach, 0) for lane in range(lanes)])
                has_earlier = ir.VectorType(I1, lanes)([lane >= reach for lane in range(lanes)])
                x = code.select(has_earlier, self.combined(op.combiner, dtype, [earlier, x]), x)
            if key[dim]:
                before = held[(*key[:dim], key[dim] - lanes, *key[dim + 1 :])]
                last = code.picked(before, [lanes - 1] * lanes) if lanes > 1 else before
                x = self.combined(op.combiner, dtype, [last, x])
            held[key] = x
        self.define(op.results, held.values())

    def fail(self, fault: Fault) -> None:
        self.leave(FAULTS.index(fault) + 1)

    def leave(self, status: int) -> None:
        self.team.report(status)
        self.code.branch(self.end)

    def across(self, op: tile.Reduce, partial: list[Register]) -> list[Register]:
        if self.lanes(op.over) == 1:
            return partial
        return [self.horizontally(op, vector) for vector in partial]

    def horizontally(self, op: tile.Reduce, vector: Register) -> Register:
        while (half := vector.type.count // 2) >= 1:
            vector = self.combined(op.combiner, op.x.dtype, self.code.split_vector(vector, half))
        return self.code.extract_element(vector, I32(0))
