"""Loads and stores of tiles whose registers are vectors.

Code that touches memory a lane at a time is slow to compile, so it is the last resort.
"""

from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from stepwell.backends.cpu.indices import LaneIndices, lane_number
from stepwell.backends.llvm.arithmetic import Arithmetic
from stepwell.backends.llvm.code import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Register,
    memory_type,
    shaped_like,
)
from stepwell.backends.llvm.tiles import Point, TileEmitter
from stepwell.dialects.core.index import (
    Index,
    Symbol,
    constant_part,
    highest,
    maximum,
    round_up,
    stride_along,
    symbols_of,
)
from stepwell.dialects.core.ir import symbols_in
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.ops import Cast
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.accesses import (
    GROUPS,
    NARROWEST_SQUARE,
    SHORT_STEPS,
    is_contiguous,
    run_start,
    window_of,
)
from stepwell.dialects.tile.layout import lane_count

MOST_SINGLY = 128
"""Up to this many scattered elements are moved one by one, which beats the gather instructions."""
ZERO_BYTES = 2048
NEIGHBOURS = 16
"""Masked loads whose offsets differ by fewer elements than this share one choice of an address."""

_AT_MANY = {"load": "gather", "store": "scatter"}
_PERMUTATIONS = {
    (8, 4): ("avx2", "llvm.x86.avx2.permd"),
    (16, 4): ("avx512f", "llvm.x86.avx512.permvar.si.512"),
    (16, 2): ("avx512bw", "llvm.x86.avx512.permvar.hi.256"),
}
"""For a number of lanes and their bytes, the feature and the instruction that permute them by a vector."""


def _zeros(module: ir.Module) -> Register:
    """Not on the stack, where LLVM would turn each choice of an address into a branch."""
    zeros = ir.GlobalVariable(module, ir.ArrayType(I64, ZERO_BYTES // 8), "zeros")
    zeros.linkage, zeros.global_constant, zeros.initializer = "private", True, zeros.value_type(None)
    zeros.type = POINTER
    return zeros


def _masked(code: Code, verb: str, align: int, pointer: Register, mask: Register, x: Register) -> Register:
    """`x` is what to store, or what a load gives in the lanes that it leaves out."""
    many, lanes = isinstance(pointer.type, ir.VectorType), x.type.count
    name = f"llvm.masked.{_AT_MANY[verb] if many else verb}.v{lanes}{x.type.element.intrinsic_name}"
    name += f".v{lanes}p0" if many else ".p0"
    if verb == "load":
        return code.external(name, x.type, pointer, I32(align), mask, x)
    return code.external(name, VOID, x, pointer, I32(align), mask)


def _has_masks(op: tile.Access, address: "_Address") -> bool:
    """Whether an instruction does the masked access, or else nothing better than LLVM's own gather would."""
    return op.buffer.dtype.bytes >= host_cpu().narrowest_masked or isinstance(
        address.pointer.type, ir.VectorType
    )


def _gaps(offset: Index, axis: Symbol, lanes: int) -> list[int] | None:
    """How far each lane lies from the lowest, if a few vectors span them all."""
    if isinstance(step := stride_along(offset, axis), int):
        first = 0 if step > 0 else lanes - 1
        return [(lane - first) * step for lane in range(lanes)] if step in SHORT_STEPS else None
    _, gaps = window_of(offset, axis, lanes) or (0, [0])
    return gaps if 0 < max(gaps) < max(SHORT_STEPS) * lanes else None


def _widened_to(op: tile.Load) -> int | None:
    """The bytes of the integers that its bytes become, if nothing else uses them."""
    found = {user.dtype if isinstance(user, Cast) else None for user in op.result.users}
    dtype = found.pop() if len(found) == 1 and op.buffer.dtype.bytes == 1 else None
    return dtype.bytes if dtype in (DType.I16, DType.I32) else None


@dataclass(frozen=True)
class _Address:
    """Where a register's lanes are: at neighbouring addresses from one pointer on, or at a vector of them."""

    pointer: Register
    taken: Register | None
    """Which lanes, unless all."""


class VectorAccesses(TileEmitter, ABC):
    def __init__(self, kernel: tile.Kernel, code: Code, arithmetic: Arithmetic) -> None:
        super().__init__(kernel, code, LaneIndices(code), arithmetic)
        self.zeros, self.waste = _zeros(code.module), code.stack(I64)
        """Where single elements are read from, and written to, if their mask leaves them out."""
        zero = code.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(0)], side_effect=False)
        self.never = code.icmp_unsigned("!=", zero, I32(0))
        """False, in a way that LLVM cannot see."""
        for lanes in sorted({lane_count(layout) for layout in self.layouts.values()} - {1}):
            self.indices.bind(lane_number(lanes), ir.VectorType(I64, lanes)(list(range(lanes))))

    def own_position(self, axis: Symbol) -> Index:
        lanes = lane_count(self.layouts[axis])
        return lane_number(lanes) if lanes > 1 else 0

    def load(self, op: tile.Load) -> Sequence[Register]:
        dtype = op.buffer.dtype

        def load_all(masked: bool) -> list[Register]:
            loaded: dict[tuple[int, ...], Register] = {}
            for points, rows in self._squares(op, masked):
                columns = self.code.transposed([self._read(op, row, len(rows)) for row in rows])
                loaded |= {tuple(point.values()): x for point, x in zip(points, columns, strict=False)}
            return [
                loaded.get(tuple(point.values())) or shared(point, masked) for point in self.points(op.axes)
            ]

        def shared(point: Point, masked: bool) -> Register:
            """Neighbouring windows load the same elements."""
            place = self.at((op.offset, op.bounds if masked else ()), point)
            return self.code.once((op, place), lambda: self._load_one(op, point, masked))

        if row := self._along_row(op):
            found = [self._load_from_row(op, point, row) for point in self.points(op.axes)]
        else:
            found = self.unless_inside(op.bounds, lambda: load_all(False), lambda: load_all(bool(op.bounds)))
        return [self.arithmetic.cast(x, DType.U8, dtype) for x in found] if dtype is DType.BOOL else found

    def store(self, op: tile.Store) -> None:
        code, dtype = self.code, op.buffer.dtype
        stored = DType.U8 if dtype is DType.BOOL else dtype

        def write(address: _Address, x: Register) -> None:
            if op.combiner:
                old = self.arithmetic.cast(
                    self._read(op, address, getattr(x.type, "count", 1)), stored, dtype
                )
                x = self.combined(op.combiner, dtype, [old, x])
            self._write(op, address, self.arithmetic.cast(x, dtype, stored))

        def store_all(masked: bool) -> list[Register]:
            if not masked and (groups := self._in_groups(op)):
                self._store_groups(op, *groups)
                return []
            squares = list(self._squares(op, masked))
            for points, rows in squares:
                columns = [self.register(op.x, point) for point in points]
                columns += columns[:1] * (len(rows) - len(columns))
                for row, x in zip(rows, code.transposed(columns), strict=True):
                    write(row, x)
            for point in () if squares else self.points(op.axes):
                addresses, x = self._addresses(op, point, masked), self.register(op.x, point)
                for address, part in zip(addresses, code.lanes_of(x) if addresses[1:] else [x], strict=True):
                    write(address, part)
            return []

        self.unless_inside(op.bounds, lambda: store_all(False), lambda: store_all(bool(op.bounds)))

    def _in_groups(self, op: tile.Store) -> tuple[Symbol, Symbol, int] | None:
        """Two axes and a count, if so many neighbours along the first lie side by side along the second.

        Complex numbers are such groups, and so are the words that a matrix instruction takes.
        """
        if len(op.axes) != 2 or op.combiner or op.symbols & self.gathered.keys() or op.x.dtype is DType.BOOL:
            return None
        for k, n in (op.axes, op.axes[::-1]):
            group, across = stride_along(op.offset, n), self.lanes([k])
            if not isinstance(group, int) or group not in GROUPS or tile.width(k) % group:
                continue
            is_square = group * op.buffer.dtype.bytes == 4 < across and tile.width(n) % (across // group) == 0
            if (self.lanes([n]) > 1 or is_square) and run_start(op.offset, k, group) is not None:
                return k, n, group
        return None

    def _store_groups(self, op: tile.Store, k: Symbol, n: Symbol, group: int) -> None:
        """Vectors along `k` are transposed as words, and those along `n` are interleaved."""
        code, count = self.code, self.lanes([k]) // group

        def write(point: Point, step: int, x: Register) -> None:
            self._write(op, self._address(op, point, {k: step, n: 0}, ()), x)

        for point in self.points(op.axes):
            if count and point[n] % count == 0:
                rows = (self.register(op.x, point | {n: point[n] + row}) for row in range(count))
                square = code.transposed([code.bitcast(row, ir.VectorType(I32, count)) for row in rows])
                for word, x in enumerate(square):
                    write(point, group * word, x)
            elif not count and point[k] % group == 0:
                rows = (self.register(op.x, point | {k: point[k] + row}) for row in range(group))
                lanes = self.lanes([n])
                order = [row * lanes + lane for lane in range(lanes) for row in range(group)]
                write(point, 0, code.picked(code.joined(list(rows)), order))

    def _across(self, op: tile.Access) -> Symbol | None:
        """The axis of the lanes, if they are not neighbours in memory."""
        axes = (axis for axis in op.axes if lane_count(self.layouts[axis]) > 1)
        return next((a for a in axes if not is_contiguous(op, a, self.lanes([a]), self.gathered)), None)

    def _address(self, op: tile.Access, point: Point, first: Mapping[Symbol, Index], mask: Mask) -> _Address:
        offset, element = self.at(op.offset, point, first), memory_type(op.buffer.dtype)
        return _Address(
            self.indices.address(self.handles[op.buffer], offset, element), self.indices.holds(mask)
        )

    def _addresses(self, op: tile.Access, point: Point, masked: bool) -> list[_Address]:
        """One for the whole register, or one for each lane."""
        code, lanes, across = self.code, self.lanes(op.axes), self._across(op)
        mask = self.at(op.bounds, point) if masked else ()
        if across is None:
            return [self._address(op, point, {axis: 0 for axis in op.axes}, mask)]
        singly = not masked and lanes * len(self.points(op.axes)) <= MOST_SINGLY
        if singly and not self._is_data(op, across):
            return [self._address(op, point, {across: lane}, ()) for lane in range(lanes)]
        offsets = code.splat(self.indices.value(self.at(op.offset, point)), lanes)
        pointers = code.element_at(self.handles[op.buffer], offsets, memory_type(op.buffer.dtype))
        pointers.type = ir.VectorType(POINTER, lanes)
        taken = self.indices.holds(mask)
        if not (singly or (isinstance(op, tile.Store) and op.combiner)):  # lanes may combine into one element
            return [_Address(pointers, taken or I1(1))]
        flags = code.lanes_of(code.splat(taken, lanes)) if taken else [None] * lanes
        return list(map(_Address, code.lanes_of(pointers), flags))

    def _squares(self, op: tile.Access, masked: bool) -> Iterator[tuple[list[Point], list[_Address]]]:
        """Vectors that run across memory are moved along it, and transposed. Gives registers, and rows."""
        across, lanes = self._across(op), self.lanes(op.axes)
        wide = (axis for axis in op.axes if axis is not across and tile.width(axis) >= NARROWEST_SQUARE)
        along = next((a for a in wide if is_contiguous(op, a, tile.width(a), self.gathered)), None)
        if across is None or along is None or op.symbols & self.gathered.keys():
            return
        for corner in (point for point in self.points(op.axes) if point[along] % lanes == 0):
            count, rows = min(lanes, tile.width(along) - corner[along]), []
            for row in range(lanes):
                mask = self.at(op.bounds, corner, {across: row, along: lane_number(lanes)}) if masked else ()
                rows.append(
                    self._address(
                        op, corner, {across: row}, mask + needed([Bound(lane_number(lanes), count)])
                    )
                )
            yield [corner | {along: corner[along] + step} for step in range(count)], rows

    def _along_row(self, op: tile.Load) -> Index:
        """For single elements: the terms of the offset that walk along a short row, masked as a whole."""
        if not op.bounds or self.lanes(op.axes) > 1 or op.symbols & self.gathered.keys():
            return 0
        steps = {a: stride_along(op.offset, a) for a in symbols_of(op.offset) - {*symbols_in(op.bounds)}}
        row: Index = constant_part(op.offset) % NEIGHBOURS
        for step, _, symbol in sorted(
            (n, a.name, a) for a, n in steps.items() if isinstance(n, int) and n > 0
        ):
            if highest(row + step * symbol) < ZERO_BYTES // op.buffer.dtype.bytes:
                row += step * symbol
        return row if symbols_of(row) else 0

    def _load_from_row(self, op: tile.Load, point: Point, row: Index) -> Register:
        """One choice of an address serves the row, even across iterations of a loop, and needs no branch."""
        code, element = self.code, memory_type(op.buffer.dtype)
        start, mask = self.at((op.offset - row, op.bounds), point)

        def choose() -> Register:
            pointer = self.indices.address(self.handles[op.buffer], start, element)
            return self._or_else(_Address(pointer, self.indices.holds(mask)), self.zeros)

        chosen = code.once((op.buffer, start, mask), choose)
        return self._read(op, _Address(self.indices.address(chosen, self.at(row, point), element), None), 1)

    def _load_one(self, op: tile.Load, point: Point, masked: bool) -> Register:
        across, lanes = self._across(op), self.lanes(op.axes)

        def as_addressed() -> Register:
            addresses = self._addresses(op, point, masked)
            return self.code.from_lanes([self._read(op, at, lanes // len(addresses)) for at in addresses])

        if across is None:
            if masked and op.buffer.dtype.bytes >= host_cpu().narrowest_masked:
                return self._load_row(op, point, dict.fromkeys(op.axes, 0), self.at(op.bounds, point), lanes)
            return as_addressed()
        if self._is_data(op, across):
            position = None if masked else self._gathered_position(op, across)
            return self._load_nearby(op, point, position, as_addressed) if position else as_addressed()
        gaps = _gaps(op.offset, across, lanes)
        if gaps and not masked and max(gaps) < lanes:
            least = self._address(op, point, {across: gaps.index(0)}, ())
            if (size := _widened_to(op)) and (max(gaps) + 1) % size == 0:
                return self._bytes_of_words(least.pointer, gaps, size)
            return self.code.picked(self._read(op, least, max(gaps) + 1), gaps)
        if run := self._longest_run(op, across):
            starts = range(0, lanes, run)
            return self.code.joined([self._load_run(op, point, across, n, run, masked) for n in starts])
        if gaps and max(gaps) >= lanes - 1 and (not masked or len(set(gaps)) == lanes):
            mask = self.at(op.bounds, point) if masked else ()
            return self._load_span(op, self._address(op, point, {across: gaps.index(0)}, mask), gaps)
        return as_addressed()

    def _load_span(self, op: tile.Load, address: _Address, gaps: list[int]) -> Register:
        """Lanes that lie so far from the address are picked from one stretch of memory."""
        code, lanes, span = self.code, len(gaps), max(gaps) + 1
        if address.taken is None:
            return self._picked_from_span(op, address.pointer, gaps)
        taken, element = code.splat(address.taken, lanes), memory_type(op.buffer.dtype)

        def whole() -> list[Register]:
            loaded = self._picked_from_span(op, address.pointer, gaps)
            return [code.select(taken, loaded, loaded.type(None))]

        def at_an_end() -> list[Register]:
            places = range(round_up(span, lanes))
            spread = code.picked(taken, [gaps.index(n) if n in gaps else lanes for n in places])
            nothing = ir.VectorType(element, len(places))(None)
            loaded = self._lane_by_lane("load", op, _Address(address.pointer, spread), nothing)
            return [code.picked(loaded, gaps)]

        # Spreading a mask over the span would take an instruction or more for each lane.
        return code.either(self._is_inside(op, address.pointer, span), whole, at_an_end)[0]

    def _is_inside(self, op: tile.Access, pointer: Register, count: int) -> Register:
        """Whether so many elements from there on all belong to the buffer."""
        first, at = (self.code.ptrtoint(each, I64) for each in (self.handles[op.buffer], pointer))
        starts = self.indices.value(maximum(op.buffer.tensor.span - count + 1, 0) * op.buffer.dtype.bytes)
        return self.code.icmp_unsigned("<", self.code.sub(at, first), starts)

    def _bytes_of_words(self, pointer: Register, gaps: list[int], size: int) -> Register:
        """Each lane shifts its byte out of a word of that size. Widening then takes no shuffle."""
        code, word = self.code, ir.IntType(8 * size)
        loaded = code.load(pointer, typ=ir.VectorType(word, (max(gaps) + 1) // size), align=1)
        words = code.picked(loaded, [n // size for n in gaps])
        return code.trunc(
            code.lshr(words, words.type([8 * (n % size) for n in gaps])), shaped_like(words, I8)
        )

    def _longest_run(self, op: tile.Load, across: Symbol) -> int | None:
        """Where an axis was merged from short rows, a vector is a few of them."""
        lanes = self.lanes([across])
        runs = (lanes // count for count in (2, 4) if lanes // count >= NARROWEST_SQUARE)
        return next((run for run in runs if is_contiguous(op, across, run, self.gathered)), None)

    def _load_run(
        self, op: tile.Load, point: Point, across: Symbol, start: int, run: int, masked: bool
    ) -> Register:
        self.indices.bind(lane_number(run), ir.VectorType(I64, run)(list(range(run))))
        mask = self.at(op.bounds, point, {across: start + lane_number(run)}) if masked else ()
        return self._load_row(op, point, {across: start}, mask, run)

    def _picked_from_span(self, op: tile.Load, pointer: Register, positions: list[int]) -> Register:
        """Whole vectors cover the span, and the last one overlaps. A masked load would take longer."""
        code, lanes, element = self.code, len(positions), memory_type(op.buffer.dtype)
        count = 1 << (max(positions) // lanes).bit_length()
        starts = [min(n * lanes, max(positions) + 1 - lanes) for n in range(count)]
        rows = [self._read(op, _Address(code.element_at(pointer, n, element), None), lanes) for n in starts]
        return code.picked(
            code.joined(rows), [n // lanes * lanes + n - starts[n // lanes] for n in positions]
        )

    def _load_row(
        self, op: tile.Load, point: Point, first: Mapping[Symbol, Index], mask: Mask, lanes: int
    ) -> Register:
        """A bound that is the same in all lanes only chooses the address, so rows share one vector mask."""
        uniform = tuple(b for b in mask if not isinstance(self._type_of((b,)), ir.VectorType))
        pointer = self._or_else(self._address(op, point, first, uniform), self.zeros)
        varying = self.indices.holds(tuple(bound for bound in mask if bound not in uniform))
        return self._read(op, _Address(pointer, varying), lanes)

    def _type_of(self, mask: Mask) -> ir.Type | None:
        return getattr(self.indices.holds(mask), "type", None)

    def _gathered_position(self, op: tile.Load, across: Symbol) -> Symbol | None:
        """The bound symbol that picks each lane from one contiguous row, if nothing else moves the lanes."""
        moving = [s for s in symbols_of(op.offset) if s is across or across in self.gathered.get(s, ())]
        if op.mask or len(moving) != 1 or moving[0] is across or stride_along(op.offset, moving[0]) != 1:
            return None
        feature, _ = _PERMUTATIONS.get((self.lanes(op.axes), op.buffer.dtype.bytes), ("", ""))
        return moving[0] if host_cpu().has(feature) else None

    def _load_nearby(
        self, op: tile.Load, point: Point, position: Symbol, scattered: Callable[[], Register]
    ) -> Register:
        """Padding and resampling gather from so short a stretch that one load and a permutation do."""
        code, lanes, size = self.code, self.lanes(op.axes), self.indices.value(position.size)
        bound = self.at(position, point)

        def locate() -> Register:
            positions = self.indices.value(bound)
            ends = (code.extract_element(positions, I32(lane)) for lane in (0, lanes - 1))
            start = code.intrinsic("smin", code.intrinsic("smin", *ends), code.sub(size, I64(lanes)))
            gaps = code.sub(positions, code.splat(start, lanes))
            fits = code.in_all_lanes(code.icmp_unsigned("<", gaps, code.splat(I64(lanes), lanes)))
            is_near = code.and_(fits, code.icmp_signed(">=", start, I64(0)))
            return start, code.trunc(gaps, ir.VectorType(I32, lanes)), is_near

        start, gaps, is_near = code.once((bound, "nearby"), locate)

        def permuted() -> list[Register]:
            element = memory_type(op.buffer.dtype)
            row = self.indices.address(self.handles[op.buffer], self.at(op.offset - position, point), element)
            stretch = self._read(op, _Address(code.element_at(row, start, element), None), lanes)
            (_, name), bits = _PERMUTATIONS[lanes, op.buffer.dtype.bytes], 8 * op.buffer.dtype.bytes
            picks = code.trunc(gaps, ir.VectorType(ir.IntType(bits), lanes))
            words = code.external(name, picks.type, code.bitcast(stretch, picks.type), picks)
            return [code.bitcast(words, stretch.type)]

        return code.either(is_near, permuted, lambda: [scattered()])[0]

    def _is_data(self, op: tile.Access, axis: Symbol) -> bool:
        """Whether the addresses along the axis depend on what was loaded."""
        return any(axis in self.gathered.get(symbol, ()) for symbol in op.symbols)

    def _read(self, op: tile.Access, address: _Address, lanes: int) -> Register:
        code, element = self.code, memory_type(op.buffer.dtype)
        type = ir.VectorType(element, lanes) if lanes > 1 else element
        if address.taken is None or lanes == 1:
            return code.load(self._or_else(address, self.zeros), typ=type, align=op.buffer.dtype.bytes)
        if _has_masks(op, address):
            return self._masked("load", op, address, type(None))

        def whole() -> list[Register]:
            loaded = self._read(op, _Address(address.pointer, None), lanes)
            return [code.select(code.splat(address.taken, lanes), loaded, type(None))]

        # Without masked loads of this width, each lane takes a branch. Inside the buffer there is no need.
        is_inside = self._is_inside(op, address.pointer, lanes)
        return code.either(is_inside, whole, lambda: [self._lane_by_lane("load", op, address, type(None))])[0]

    def _write(self, op: tile.Access, address: _Address, x: Register) -> None:
        if address.taken is None or not isinstance(x.type, ir.VectorType):
            self.code.store(x, self._or_else(address, self.waste), align=op.buffer.dtype.bytes)
        elif _has_masks(op, address):
            self._masked("store", op, address, x)
        else:
            self._lane_by_lane("store", op, address, x)

    def _lane_by_lane(self, verb: str, op: tile.Access, address: _Address, x: Register) -> Register:
        """A masked access that LLVM spells out, in a function of its own so that it does so only once."""
        arguments = address.pointer, self.code.splat(address.taken, x.type.count), x
        name, result = f"{verb} {x.type.count} {x.type.element}", x.type if verb == "load" else VOID
        if name not in self.code.module.globals:
            own = Code(self.code.module, name, result, [argument.type for argument in arguments])
            own.function.linkage = "internal"
            own.function.attributes.add("noinline")
            moved = _masked(own, verb, op.buffer.dtype.bytes, *own.function.args)
            own.ret(moved) if verb == "load" else own.ret_void()
        return self.code.external(name, result, *arguments)

    def _or_else(self, address: _Address, other: Register) -> Register:
        return (
            address.pointer
            if address.taken is None
            else self.code.select(address.taken, address.pointer, other)
        )

    def _masked(self, verb: str, op: tile.Access, address: _Address, x: Register) -> Register:
        mask = self._opaque_mask(self.code.splat(address.taken, x.type.count))
        return _masked(self.code, verb, op.buffer.dtype.bytes, address.pointer, mask, x)

    def _opaque_mask(self, mask: Register) -> Register:
        """LLVM 22 on x86 loads a whole register whose mask first proves false in instruction selection.

        So a mask is either a constant by then, or has no lane that is known to be false.
        """
        code, lanes = self.code, mask.type.count
        is_constant = code.external(f"llvm.is.constant.v{lanes}i1", I1, mask)
        return code.select(is_constant, mask, code.or_(mask, code.splat(self.never, lanes)))
