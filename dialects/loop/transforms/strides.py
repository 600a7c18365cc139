"""Choosing how the program's own buffers lie in memory.

A contraction wants each factor contiguous and aligned, which for sliding windows means channels last. Other
kernels only want their buffers to agree. So choices flow backwards, from each buffer's readers to its writer.
"""

from stepwell.dialects.core.index import (
    Symbol,
    calls_in,
    highest,
    is_multiple,
    product,
    round_up,
    stride_along,
    symbols_of,
)
from stepwell.dialects.core.ir import Block, Builder, Value, symbols_in
from stepwell.dialects.core.types import Tensor, index_over, row_major_strides
from stepwell.dialects.host.ops import Alias, Alloc, Program, is_fresh, storage_of
from stepwell.dialects.loop.analysis import MIN_CONTIGUOUS, axes_behind, factor_loads, stages_behind
from stepwell.dialects.loop.ops import Access, Load, Nest, Stage, Store, is_private
from stepwell.dialects.scalar.ops import Bind

FACTOR_WEIGHT, WRITER_WEIGHT = 8, 0.5
"""What the wishes of a contraction and of the buffer's writer count, beside that of any other reader."""
WORTH_REPACKING = 1 << 27
"""In a product with fewer multiplications, gathering a factor costs less than a launch to copy it."""
REUSE_WORTH_A_COPY = 96
SHORTEST_PRODUCT, LEAST_REUSE = 1 << 18, 4
"""The same two, for a factor that a CPU would gather. That takes it ten times as long as a copy."""
WORTH_A_VECTOR = 16
CACHE_LINE_BYTES = 64
ALIASING_BYTES = 2048
"""Rows that are a multiple of this apart fall into one or two sets of a CPU's L1 cache."""


def _arrangements(type: Tensor, pad: bool) -> list[Tensor]:
    """The buffer as it is, then with each dimension innermost, or two neighbours such as groups and their
    channels. The batch comes last. Perhaps they all follow once more, with rows padded to 16 bytes."""
    chunk, rank = 16 // type.dtype.bytes, len(type.shape)
    runs = [range(first, end) for first in reversed(range(rank)) for end in (first + 1, first + 2)]
    found = [type]
    for padded in (False, True) if pad else (False,):
        for inner in (run for run in runs if len(run) == 1 or (run.stop < rank and run.start and not padded)):
            order = sorted(range(rank), key=inner.__contains__)
            pitch = round_up(type.shape[order[-1]], chunk) if padded else type.shape[order[-1]]
            strides = row_major_strides([*(type.shape[dim] for dim in order[:-1]), pitch])
            found.append(type.with_strides([strides[order.index(dim)] for dim in range(rank)]))
    return list(dict.fromkeys(found))


def _is_vectorisable(access: Access, usable: list[Symbol], type: Tensor, program: Program) -> bool:
    offset, masked = type.offset(access.index), set(symbols_in(access.mask))
    return any(
        stride_along(offset, axis) == 1
        and axis not in masked
        and program.hint(axis.size) >= MIN_CONTIGUOUS
        and is_multiple(offset - axis, 16 // type.dtype.bytes)
        for axis in usable
    )


def _leading_axis(access: Access, program: Program) -> Symbol | None:
    """The axis along which the access's kernel would like it to be contiguous, if it has a say.

    A load follows the kernel's large stores, whose strides are settled by now. Without any, and for a store,
    it is the large loads of buffers that are not ours to arrange.
    """
    stage, nest, *_ = access.ancestors()
    assert isinstance(stage, Stage) and isinstance(nest, Nest)
    moving = [axis for axis in stage.declared if axis in symbols_of(access.offset)]
    large = [other for other in nest.body.find(Access) if _size(other, program) * 8 >= _size(access, program)]
    stores = [other for other in large if isinstance(other, Store) and isinstance(access, Load)]
    given = [
        a for a in large if isinstance(a, Load) and not is_private(a.buffer) and set(moving) <= a.symbols
    ]
    if not (stores or given) or not moving:
        return None
    followed = {axis: frozenset([axis]) for axis in moving}
    # A gathered position moves with its index's axes, and neighbours mostly gather from nearby.
    followed |= {b.symbol: axes_behind(stage, b) for b in stage.body.find(Bind) if b.symbol in access.symbols}
    settled = {a for a in stage.declared for other in stores or given if stride_along(other.offset, a) == 1}
    return next(
        (symbol for symbol, axes in followed.items() if axes & settled), moving[-1] if stores else None
    )


def _size(access: Access, program: Program) -> int:
    return program.hint(access.buffer.tensor.numel)


def choose_strides(program: Program) -> None:
    factors = dict(pair for nest in program.body.find(Nest) for pair in factor_loads(nest, program))

    products = {list(load.ancestors())[1] for load in factors}

    def weight(access: Access) -> float:
        return FACTOR_WEIGHT if access in factors else 1 if isinstance(access, Load) else WRITER_WEIGHT

    def is_result(access: Access) -> bool:
        """A divided index has no stride, so only a transposition would seem to suit it."""
        is_plain = not any(call for position in access.index for call in calls_in(position))
        return isinstance(access, Store) and is_plain and not products.isdisjoint(access.ancestors())

    def suits(type: Tensor, access: Access, axis: Symbol | None) -> bool:
        if isinstance(access, Load) and access in factors:
            return _is_vectorisable(access, factors[access], type, program)
        if axis is None and is_result(access):
            return _is_vectorisable(access, list(access.symbols), type, program)
        return axis is not None and stride_along(type.offset(access.index), axis) == 1

    def merit(type: Tensor, wishes: dict[Access, Symbol | None]) -> float:
        return sum(weight(access) for access, axis in wishes.items() if suits(type, access, axis))

    stored = (store.buffer for store in reversed(program.body.find(Store)))
    for buffer in dict.fromkeys(stored):
        alloc = buffer.defined_by(Alloc)
        if alloc and is_private(buffer):
            accesses = [user for user in buffer.users if isinstance(user, Access)]
            wishes = {a: None if a in factors else _leading_axis(a, program) for a in accesses}
            best_possible = sum(
                weight(a) for a, axis in wishes.items() if a in factors or axis or is_result(a)
            )
            if merit(alloc.type, wishes) < best_possible:
                options = _arrangements(alloc.type, pad=any(access in factors for access in accesses))
                alloc.type = buffer.type = max(options, key=lambda type: merit(type, wishes))


def align_scatters(program: Program, may_transpose: bool = False) -> None:
    """Give a buffer that a scatter adds to the strides of the updates, so that it adds whole vectors.

    With `may_transpose`, any long axis will do along which the positions stay the same.
    A result's strides are settled, so it is summed in a private buffer if the updates repay the copy.
    """
    for store in program.body.find(Store):
        stage, alloc = next(store.ancestors()), store.buffer.defined_by(Alloc)
        if not (store.combiner and alloc and isinstance(stage, Stage)):
            continue
        loads = (load for each in (stage, *stages_behind(stage.body)) for load in each.body.find(Load))
        updates = max(loads, key=lambda load: _size(load, program), default=None)
        along = [a for a in stage.parallel if updates and stride_along(updates.offset, a) == 1]
        if may_transpose:
            picked = {axis for bind in stage.body.find(Bind) for axis in axes_behind(stage, bind)}
            present = [a for a in stage.parallel if stride_along(store.offset, a) == 1]
            along = [a for a in (*present, *along, *stage.parallel) if a not in picked]
            along = [a for a in along if program.hint(a.size) >= WORTH_A_VECTOR]
        points, elements = program.hint(product(a.size for a in stage.parallel)), _size(store, program)
        if updates and along and points >= elements:
            options = _arrangements(alloc.type, pad=False)
            aligned = (type for type in options if stride_along(type.offset(store.index), along[0]) == 1)
            type = next(aligned, alloc.type)
            if is_private(store.buffer):
                alloc.type = store.buffer.type = type
            elif type != alloc.type and points >= 2 * elements:
                _sum_privately(program, alloc, type)


def _sum_privately(program: Program, alloc: Alloc, type: Tensor) -> None:
    result = alloc.result
    users = [op for op in program.body.walk() if result in map(storage_of, op.operands)]
    stores = [op for op in users if op is not program.body.last and not isinstance(op, Alias)]
    is_only_stored = all(isinstance(op, Store) and op.buffer is result for op in stores)
    if is_fresh(result) and alloc.parent is program.body and is_only_stored:
        private = Builder.ahead_of(alloc).emit(Alloc(type))
        for store in stores:
            store.update(buffer=private)
        _copy(private, result, Builder(program.body, program.body.last))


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


def _is_gathered(load: Load, k: Symbol, stage: Stage, program: Program) -> bool:
    """Whether its elements lie apart along K and along M or N, as in filters whose taps come last."""
    steps = (
        stride_along(load.offset, axis)
        for axis in stage.parallel
        if program.hint(axis.size) >= MIN_CONTIGUOUS
    )
    return stride_along(load.offset, k) not in (None, 1) and not {None, 1, 2} & set(steps)


def repack_factors(program: Program, on_cpu: bool = False) -> None:
    """Copy a factor whose strides are not ours to choose, if they suit a large contraction badly."""
    written = {store.buffer for store in program.body.find(Store)}
    copies: dict[Value, Value] = {}
    for nest in program.body.find(Nest):
        for load, usable in list(factor_loads(nest, program)):
            buffer, type, stage = load.buffer, load.buffer.tensor, next(load.ancestors())
            assert isinstance(stage, Stage)
            work = program.hint(product(axis.size for axis in stage.declared))
            is_slow = on_cpu and _is_gathered(load, usable[0], stage, program)
            least, reuse = (
                (SHORTEST_PRODUCT, LEAST_REUSE) if is_slow else (WORTH_REPACKING, REUSE_WORTH_A_COPY)
            )
            if is_private(buffer) or work < max(least, reuse * _size(load, program)):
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
    _copy(buffer, copy, b)
    return copy


def _copy(source: Value, target: Value, b: Builder) -> None:
    index = index_over(source.shape, "c")
    body = Builder(Block())
    body.insert(Store(target, index, body.emit(Load(source, index))))
    b.insert(Nest(Block())).body.insert(Stage(body.block, tuple(a for a in index if isinstance(a, Symbol))))
