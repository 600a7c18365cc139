"""Choosing how the program's own buffers lie in memory.

A contraction wants each factor contiguous and aligned, which for sliding windows means channels last. Other
kernels only want their buffers to agree. So choices flow backwards, from each buffer's readers to its writer.
"""

from stepwell.dialects.core.index import (
    Symbol,
    highest,
    is_multiple,
    product,
    round_up,
    stride_along,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Value, symbols_in
from stepwell.dialects.core.types import Tensor, index_over, row_major_strides
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import MIN_CONTIGUOUS, axes_behind, factor_loads
from stepwell.dialects.loop.ops import Access, Load, Nest, Stage, Store, is_private
from stepwell.dialects.scalar.ops import Bind

FACTOR_WEIGHT = 8
"""How much more a contraction's wish counts than another kernel's."""
WORTH_REPACKING = 1 << 27
"""In a product with fewer multiplications, gathering a factor costs less than a launch to copy it."""
REUSE_WORTH_A_COPY = 96
CACHE_LINE_BYTES = 64
ALIASING_BYTES = 2048
"""Rows that are a multiple of this apart fall into one or two sets of a CPU's L1 cache."""


def _arrangements(type: Tensor, pad: bool) -> list[Tensor]:
    """The buffer as it is, then with each dimension innermost, perhaps with rows padded to 16 bytes."""
    chunk, rank = 16 // type.dtype.bytes, len(type.shape)
    found = [type]
    for padded in (False, True) if pad else (False,):
        for inner in reversed(range(rank)):
            order = [dim for dim in range(rank) if dim != inner] + [inner]
            pitch = round_up(type.shape[inner], chunk) if padded else type.shape[inner]
            strides = row_major_strides([*(type.shape[dim] for dim in order[:-1]), pitch])
            found.append(type.with_strides([strides[order.index(dim)] for dim in range(rank)]))
    return list(dict.fromkeys(found))


def _is_vectorisable(load: Load, usable: list[Symbol], type: Tensor, program: Program) -> bool:
    offset, masked = type.offset(load.index), set(symbols_in(load.mask))
    return any(
        stride_along(offset, axis) == 1
        and axis not in masked
        and program.hint(axis.size) >= MIN_CONTIGUOUS
        and is_multiple(offset - axis, 16 // type.dtype.bytes)
        for axis in usable
    )


def _leading_axis(load: Load, program: Program) -> Symbol | None:
    """The axis along which the load's kernel would like it to be contiguous, if it has a say."""
    stage, nest, *_ = load.ancestors()
    assert isinstance(stage, Stage) and isinstance(nest, Nest)
    moving = [axis for axis in stage.declared if axis in symbols_of(load.offset)]
    stores = [store for store in nest.body.find(Store) if _size(store, program) * 8 >= _size(load, program)]
    if not stores or not moving:
        return None
    followed = {axis: frozenset([axis]) for axis in moving}
    # A gathered position moves with its index's axes, and neighbours mostly gather from nearby.
    followed |= {b.symbol: axes_behind(stage, b) for b in stage.body.find(Bind) if b.symbol in load.symbols}
    written = {axis for axis in stage.declared for store in stores if stride_along(store.offset, axis) == 1}
    return next((symbol for symbol, axes in followed.items() if axes & written), moving[-1])


def _size(access: Access, program: Program) -> int:
    return program.hint(access.buffer.tensor.numel)


def choose_strides(program: Program) -> None:
    factors = dict(pair for nest in program.body.find(Nest) for pair in factor_loads(nest, program))

    def weight(load: Load) -> int:
        return FACTOR_WEIGHT if load in factors else 1

    def suits(type: Tensor, load: Load, axis: Symbol | None) -> bool:
        if load in factors:
            return _is_vectorisable(load, factors[load], type, program)
        return axis is not None and stride_along(type.offset(load.index), axis) == 1

    def merit(type: Tensor, wishes: dict[Load, Symbol | None]) -> int:
        return sum(weight(load) for load, axis in wishes.items() if suits(type, load, axis))

    stored = (store.buffer for store in reversed(program.body.find(Store)))
    for buffer in dict.fromkeys(stored):
        alloc = buffer.defined_by(Alloc)
        if alloc and is_private(buffer):
            loads = [user for user in buffer.users if isinstance(user, Load)]
            wishes = {load: None if load in factors else _leading_axis(load, program) for load in loads}
            best_possible = sum(
                weight(load) for load, a in wishes.items() if load in factors or a is not None
            )
            if merit(alloc.type, wishes) < best_possible:
                options = _arrangements(alloc.type, pad=any(load in factors for load in loads))
                alloc.type = buffer.type = max(options, key=lambda type: merit(type, wishes))


def stagger_rows(program: Program) -> None:
    """Pad a factor's rows by a cache line, where a tile of them would otherwise evict itself."""
    loads = (load for nest in program.body.find(Nest) for load, _ in factor_loads(nest, program))
    for buffer in dict.fromkeys(load.buffer for load in loads):
        alloc = buffer.defined_by(Alloc)
        if alloc and is_private(buffer) and (padded := _staggered(alloc.type)):
            offsets = (padded.offset(user.index) for user in buffer.users if isinstance(user, Access))
            if all(stride_along(offset, a) is not None for offset in offsets for a in symbols_of(offset)):
                alloc.type = buffer.type = padded


def _staggered(type: Tensor) -> Tensor | None:
    strides = type.strides or ()
    moving = (n for n, size in zip(strides, type.shape, strict=True) if isinstance(n, int) and size != 1)
    pitch = min((n for n in moving if n and n * type.dtype.bytes % ALIASING_BYTES == 0), default=None)
    if pitch is None or not all(is_multiple(n, pitch) or highest(n) < pitch for n in strides):
        return None
    wider = pitch + CACHE_LINE_BYTES // type.dtype.bytes
    return type.with_strides([n // pitch * wider if is_multiple(n, pitch) else n for n in strides])


def repack_factors(program: Program) -> None:
    """Copy a factor whose strides are not ours to choose, if they suit a large contraction badly."""
    written = {store.buffer for store in program.body.find(Store)}
    copies: dict[Value, Value] = {}
    for nest in program.body.find(Nest):
        for load, usable in list(factor_loads(nest, program)):
            buffer, type = load.buffer, load.buffer.tensor
            work = program.hint(product(axis.size for axis in next(load.ancestors()).declared))
            if is_private(buffer) or work < max(WORTH_REPACKING, REUSE_WORTH_A_COPY * _size(load, program)):
                continue
            current, *others = (
                _is_vectorisable(load, usable, t, program) for t in _arrangements(type, pad=True)
            )
            if not current and any(others):
                if buffer not in copies or buffer in written:
                    copies[buffer] = copy_of(buffer, Builder.ahead_of(nest))
                load.update(buffer=copies[buffer])


def copy_of(buffer: Value, b: Builder) -> Value:
    copy = b.emit(Alloc(buffer.tensor.contiguous()))
    index = index_over(buffer.shape, "c")
    body = Builder(Block())
    body.insert(Store(copy, index, body.emit(Load(buffer, index))))
    b.insert(Nest(Block())).body.insert(Stage(body.block, tuple(a for a in index if isinstance(a, Symbol))))
    return copy
