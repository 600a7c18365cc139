"""Which accesses TMA can make, and the passes that hand them to it."""

from contextlib import suppress
from dataclasses import dataclass

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    calls_in,
    fresh_symbol,
    from_terms,
    highest,
    is_less,
    is_multiple,
    lowest,
    recombine,
    split_multiples,
    stride_along,
    substitute,
    symbols_of,
    terms_of,
    total,
    upper_bound,
)
from stepwell.dialects.core.ir import Builder, Value, substituted, symbols_in
from stepwell.dialects.core.masks import Bound, Mask
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_budget
from stepwell.dialects.gpu.pipeline import operand_bytes
from stepwell.dialects.gpu.swizzle import panel_columns, slot_bytes
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Bind, applied
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.declining import Declined, decline, declining
from stepwell.dialects.tile.ops import Access, Axis, Copy, Kernel, Load, Shared, Store, width
from stepwell.dialects.tile.passes import simplify

LONGEST_BOX = 256
LONGEST_DIMENSION = 2**31 - LONGEST_BOX
"""Coordinates are signed 32-bit integers, and the last box may overhang."""
FEWEST_STAGES = 3
"""A store goes through shared memory only if that leaves the operands this many slots."""


@dataclass(frozen=True)
class _Dimension:
    coordinate: Index
    size: Index | None
    stride: Index


@dataclass(frozen=True)
class _Pattern:
    """Which elements an access touches."""

    offset: Index
    mask: Mask
    bounds: Mask


def _is_size(index: Index) -> bool:
    return all(symbol.limit is None for symbol in symbols_of(index))


def _unbounded(coordinate: Index, stride: Index) -> _Dimension:
    last = upper_bound(coordinate) if lowest(coordinate) >= 0 else None
    return _Dimension(coordinate, None if last is None else last + 1, stride)


def _bounded(access: _Pattern, axis: Symbol, stride: Index) -> tuple[_Dimension | None, list[Bound]]:
    """The dimension that ends where the access is cut off along `axis`, and the bounds that it enforces."""
    required = [bound for bound in access.mask if axis in bound.symbols]
    optional = [bound for bound in access.bounds if axis in bound.symbols and bound not in required]
    for bound in (required + optional)[:1]:
        if stride_along(bound.index, axis) == 1 and _is_size(bound.limit):
            return _Dimension(bound.index, bound.limit, stride), [bound, *optional]
    return None, []


def _guarded(offset: Index, bound: Bound, tile_axes: set[Symbol]) -> _Dimension | None:
    """A dimension for a bound that holds or fails for a whole tile, as for a row above an image."""
    counters = [symbol for symbol in symbols_of(bound.index) if stride_along(bound.index, symbol) == 1]
    if bound.symbols & tile_axes or not _is_size(bound.limit):
        return None
    strides = (stride_along(offset, counter) for counter in sorted(counters, key=str))
    stride = next((n for n in strides if n is not None and _is_size(n) and lowest(n) > 0), None)
    return None if stride is None else _Dimension(bound.index, bound.limit, stride)


def _without(minor: Symbol, bound: Bound) -> Bound:
    """A limit that is a whole number of runs of a digit only limits the digits above it."""
    runs, rest = split_multiples(bound.index, minor.size)
    if rest is minor and minor not in symbols_of(runs) and is_multiple(bound.limit, minor.size):
        return Bound(runs, bound.limit // minor.size)
    return bound


def _digits(access: _Pattern, rows: Symbol) -> tuple[list[Symbol], _Pattern]:
    """The rows as digits, minor first, that the access does not divide. Pixels have two or three."""
    digits: list[Symbol] = []
    while True:
        calls = (
            call for index in (access.offset, *(b.index for b in access.bounds)) for call in calls_in(index)
        )
        radices = [call.right for call in calls if call.left is rows and call.function in ("//", "%")]
        radix = min((n for n in radices if isinstance(n, int) and width(rows) % n == 0), default=None)
        if radix is None:
            return [*digits, rows], access
        minor, major = (
            Symbol(f"{rows} {name}", n) for name, n in (("minor", radix), ("major", width(rows) // radix))
        )
        parts = {rows: radix * major + minor}
        masks = substituted((access.mask, access.bounds), parts)
        access = _Pattern(
            recombine(substitute(access.offset, parts)),
            *(tuple(_without(minor, bound) for bound in mask) for mask in masks),
        )
        digits, rows = [*digits, minor], major


def _dimensions(
    access: _Pattern, rows: list[Symbol], columns: Symbol
) -> tuple[list[_Dimension], Index] | None:
    """The access as coordinates in a strided box, columns first, and the offset of that box."""
    strides = {digit: stride_along(access.offset, digit) for digit in rows}
    pitches = {digit: n for digit, n in strides.items() if n is not None and _is_size(n) and lowest(n) > 0}
    if stride_along(access.offset, columns) != 1 or len(pitches) < len(rows):
        return None
    if any(len(bound.symbols & {columns, *rows}) > 1 for bound in access.bounds):
        return None  # TMA limits each dimension by itself.
    found = {axis: _bounded(access, axis, stride) for axis, stride in {columns: 1, **pitches}.items()}
    uniform = [bound for bound in access.bounds if not any(bound in bounds for _, bounds in found.values())]
    guarded = [each for bound in uniform if (each := _guarded(access.offset, bound, {columns, *rows}))]
    if len(guarded) < len(uniform):
        return None
    column, pitch = found[columns][0], pitches[rows[0]]
    rest = access.offset - (column.coordinate if column else columns)
    rest -= total((row.coordinate if (row := found[digit][0]) else digit) * pitches[digit] for digit in rows)
    rest -= total(each.coordinate * each.stride for each in guarded)
    fixed = from_terms({m: c for m, c in terms_of(rest).items() if all(map(_is_size, m))})
    rest -= fixed
    along_rows: list[_Dimension] = []
    for digit in reversed(rows):
        if not (row := found[digit][0]):
            whole_rows, rest = split_multiples(rest, pitches[digit])
            row = _unbounded(digit + whole_rows, pitches[digit])
        along_rows.insert(0, row)
    others: dict[Index, Index] = {}
    along_row: Index = columns
    for monomial, coefficient in terms_of(rest).items() if rest != 0 else ():
        term = from_terms({monomial: coefficient})
        counter = from_terms({tuple(atom for atom in monomial if not _is_size(atom)): 1})
        if not column and is_less(along_row + term, pitch):
            along_row += term
        else:
            others[counter] = others.get(counter, 0) + split_multiples(term, counter)[0]
    outer = [*map(_unbounded, others, others.values()), *guarded]
    return [column or _unbounded(along_row, 1), *along_rows, *outer], fixed


def _passes_32_bits(dimension: _Dimension) -> bool:
    """A padded access goes beyond the size. What depends on symbolic sizes is checked at each launch."""
    coordinate = dimension.coordinate
    is_static = isinstance(upper_bound(coordinate), int) and isinstance(upper_bound(-coordinate), int)
    reach = max(highest(coordinate), -lowest(coordinate)) if is_static else 0
    return max(reach, lowest(dimension.size or 0)) > LONGEST_DIMENSION


def _address(
    kernel: Kernel, access: Access, rows: Symbol, columns: Symbol, matrix: Shared, tf32: bool = False
) -> tuple[Value, tuple[Index, ...]] | None:
    """A tensor map and the coordinates of the tile in it, if TMA can make this access."""
    if gpu.target_of(kernel).has(Feature.TMA):
        with declining(kernel, "TMA"):
            return declare_map(kernel, access, rows, columns, matrix, tf32)
    return None


def declare_map(
    kernel: Kernel, access: Access, rows: Symbol, columns: Symbol, matrix: Shared, tf32: bool = False
) -> tuple[Value, tuple[Index, ...]]:
    if access.symbols & gathered_axes(kernel).keys():
        raise Declined("an address depends on data")
    # Strides must be positive, so the taps of a mirrored filter count from their other end.
    mirrored = {
        tap: tap.size - 1 - tap
        for tap in symbols_of(access.offset) - {rows, columns, *symbols_in(access.bounds)}
        if tap.limit is not None and highest(stride_along(access.offset, tap) or 0) < 0
    }
    if isinstance(access, Store) and any(not {rows, columns} & b.symbols for b in access.bounds):
        raise Declined("a whole tile may be left out")
    digits, pattern = _digits(_Pattern(substitute(access.offset, mirrored), access.mask, access.bounds), rows)
    if not (found := _dimensions(pattern, digits, columns)):
        raise Declined("a tile is not a strided box with contiguous rows")
    dimensions, offset = found
    sizes = tuple(dimension.size for dimension in dimensions if dimension.size is not None)
    strides = tuple(dimension.stride for dimension in dimensions)
    start = substituted(
        tuple(dimension.coordinate for dimension in dimensions),
        mirrored | dict.fromkeys((*digits, columns), 0),
    )
    chunk = 16 // matrix.dtype.bytes
    aligned = [offset, start[0], *strides[1:], *(sizes[:1] if isinstance(access, Store) else ())]
    if len(sizes) != len(dimensions) or min(map(lowest, strides)) <= 0:
        raise Declined("a coordinate may be negative or unbounded, or a stride may not be positive")
    if len(sizes) > 5 or width(rows) > LONGEST_BOX:
        raise Declined(f"a tile has more than five dimensions, or more than {LONGEST_BOX} rows")
    if any(map(_passes_32_bits, dimensions)):
        raise Declined("a coordinate does not fit in 32 bits")
    if not all(is_multiple(index, chunk) for index in aligned):
        raise Declined("rows are not known to be aligned to 16 bytes")
    box = (panel_columns(matrix), *map(width, digits))
    return gpu.declare(kernel, gpu.TensorMap(access.buffer, sizes, strides, box, offset, tf32)).result, start


def fetch_with_tma(kernel: Kernel) -> None:
    """A load that only goes to shared memory need not pass through registers."""
    for copy in kernel.body.find(Copy):
        unrounded = applied(copy.x, "round_tf32")
        load = (unrounded[0] if unrounded else copy.x).defined_by(Load)
        if load and (address := _address(kernel, load, copy.rows, copy.columns, copy.type, bool(unrounded))):
            copy.replace_with(Builder.ahead_of(copy).emit(gpu.Fetch(*address, copy.type)))
    simplify(kernel)


def prefetch_epilogue(kernel: Kernel) -> None:
    """Ask for the tiles that an epilogue loads to be brought into the L2 cache. The producer will do that
    once it has fetched the last operands, which is well before the epilogue starts."""
    accumulators = gpu.accumulator_axes(kernel)
    loads = [op for op in kernel.body if isinstance(op, Load) and frozenset(op.axes) in accumulators]
    if not kernel.schedule.resident_blocks or not gpu.target_of(kernel).has(Feature.TMA):
        return
    bound = {bind.symbol for bind in kernel.body.find(Bind)}
    products = [
        op for op in kernel.body if (op.region and op.region.find(gpu.Fetch)) or isinstance(op, gpu.Fetch)
    ]
    for load in (load for load in loads if products and not load.symbols & bound):
        rows, columns = sorted(load.axes, key=lambda axis: stride_along(load.offset, axis) == 1)
        matrix = Shared(load.type.dtype, rows, columns)
        if width(columns) * matrix.dtype.bytes % 32 == 0:
            with suppress(Declined):
                address = declare_map(kernel, load, rows, columns, matrix)
                Builder.after(products[-1]).insert(gpu.TmaPrefetch(*address, width(columns)))


def store_through_shared(kernel: Kernel) -> None:
    """An accumulator gives each thread two elements of many rows. Shared memory regroups them into rows."""
    accumulators = gpu.accumulator_axes(kernel)
    room = shared_budget(kernel) - operand_bytes(kernel, min(kernel.schedule.stages, FEWEST_STAGES))
    for store in kernel.body.find(Store):
        # Threads would wait for their own atomics, which TMA makes in the background.
        adds = store.combiner is Combiner.ADD and store.x.dtype is DType.F32
        is_narrow = store.x.dtype.bytes == 2 and not store.combiner
        if frozenset(store.axes) not in accumulators or not (adds or is_narrow):
            continue
        rows, columns = sorted(store.axes, key=lambda axis: stride_along(store.offset, axis) == 1)
        matrix = Shared(store.x.dtype, rows, columns)
        if width(columns) % 16 or store.symbols & gathered_axes(kernel).keys():
            continue
        if slot_bytes(matrix) > room:
            decline(kernel, "stores through shared memory", "the operands' slots leave no room")
            continue
        if not (address := _address(kernel, store, rows, columns, matrix)) and adds:
            continue
        room -= slot_bytes(matrix)
        # Later products may still run while a finished one is written.
        finished = store.x.defined_by(gpu.WgmmaResult)
        b = Builder.after(finished) if finished and adds else Builder.ahead_of(store)
        in_shared = b.emit(Copy(store.x, rows, columns, matrix))
        if address:
            b.insert(gpu.TmaStore(in_shared, *address, adds))
        else:
            own = {axis: fresh_symbol(f"{axis}_out", axis.limit, kernel.names) for axis in (rows, columns)}
            for axis in own.values():
                gpu.declare(kernel, Axis(axis))
            x = b.emit(gpu.Read(in_shared, own[rows], own[columns], Tile(matrix.dtype, tuple(own.values()))))
            b.insert(store.clone({store.x: x}, own))
        store.erase()
