"""Whether two nests may become one, and should."""

from collections import Counter
from collections.abc import Callable, Sequence

from stepwell.dialects.core.function import Function
from stepwell.dialects.core.index import (
    fresh_symbol,
    lowest,
    product,
    symbols_of,
)
from stepwell.dialects.core.ir import Value
from stepwell.dialects.host.ops import storage_of
from stepwell.dialects.loop.analysis import (
    CHEAP_TOTAL,
    column_axis,
    reusing_contractions,
)
from stepwell.dialects.loop.fusion.moves import (
    MOST_PRODUCTS,
    Move,
    Refusal,
    Summary,
    adopting,
    adopting_a_box,
    digits_of,
    matching_axes,
    moves_between,
    stage_of,
)
from stepwell.dialects.loop.ops import Access, Load, Read, Stage, Store
from stepwell.dialects.scalar.ops import Bind, Check

MOST_OPS = 400
MOST_BUFFERS = 48
MOST_STREAMS = 16
SMALL_KERNEL = 1 << 16
"""A kernel with fewer points than this costs little more than its launch."""
SMALL_PRODUCT = 1 << 21
SHORT_VECTOR, SMALL_MATRIX = 2048, 1 << 24
# A kernel that reduces whole rows and then writes them has one block for each row.
FEW_ROWS, LONG_ROW = 1024, 16384
MOST_COLUMN_SUMS = 16384
"""The accumulators that a block can hold beside its rows."""
SHORTEST_HELD_ROW = 64


Plan = Callable[[Summary, Summary, Function], Move]
"""Says how a first nest and a later one can share a kernel. Raises `Refusal` if they should not."""


def _check_limits(first: Summary, second: Summary, first_may_scan: bool = False) -> None:
    if len(first.ops) + len(second.ops) > MOST_OPS:
        raise Refusal("the kernel would be too long")
    if len(first.reads | first.writes | second.reads | second.writes) > MOST_BUFFERS:
        raise Refusal("the kernel would take too many buffers")
    if any(stage.stop for stage in second.stages) and first.writes & second.reads:
        raise Refusal("a span is read before the loop that it limits")
    if second.scans or (first.scans and not first_may_scan):
        raise Refusal("a scan shares its kernel only with its epilogue")
    if len({buffer.tensor.on_host for nest in (first, second) for buffer in nest.reads | nest.writes}) > 1:
        raise Refusal("they run on different devices")
    if first.writes & second.writes:
        raise Refusal("both write one buffer")


def check_independent(first: Summary, second: Summary, move: Move) -> None:
    """For two nests that are to run side by side."""
    _check_limits(first, second)
    if first.writes & second.reads:
        raise Refusal("the consumer reads elements that other blocks produce")
    _check_overwrites(first, second, move)


def plan_products(first: Summary, second: Summary, program: Function) -> Move:
    """Products of one shape that share a factor run in one loop, each reading its own other factor."""
    _check_limits(first, second)
    products = [stage for nest in (first, second) for stage in nest.stages if stage.combiner]
    if (
        len(products) != len(reusing_contractions(products))
        or len(products) > MOST_PRODUCTS
        or products[0].precise
    ):
        raise Refusal("the accumulators would not fit in registers")
    if program.hint(product(axis.size for axis in products[0].parallel)) > SMALL_PRODUCT:
        raise Refusal("each product fills the machine by itself")
    own, theirs = products[-1].declared, products[0].declared
    if [axis.size for axis in own] != [axis.size for axis in theirs] or {*first.axes, *second.axes} != {
        *own,
        *theirs,
    }:
        raise Refusal("their iteration spaces differ")
    move = Move(second, dict(zip(own, theirs, strict=True)))
    factors = [{(load.buffer, move.offset(load)) for load in stage.body.find(Load)} for stage in products]
    if not set.intersection(*factors) or len({move.axes_of(stage)[1] for stage in products}) > 1:
        raise Refusal("they share no factor")
    if any(
        stage_of(load).combiner or move.offset(store) != move.offset(load)
        for store, load in _links(first, second)
    ):
        raise Refusal("the consumer reads elements that other blocks produce")
    if first.multiplies_a_vector and not _links(first, second):
        raise Refusal("products of one vector are joined once they have their epilogues")
    _check_overwrites(first, second, move)
    return move


def _plan_scan_epilogue(first: Summary, second: Summary) -> Move:
    """Pointwise work on a scan's result. A scan in parts has padded that, so it may be read in part."""
    _check_limits(first, second, first_may_scan=True)
    links = _links(first, second)
    if any(stage.sorts for stage in first.stages) or not (links and second.is_pointwise):
        raise Refusal("a scan shares its kernel only with its epilogue")
    store, load = links[0]
    move = adopting(second, load, store) or adopting_a_box(second, load, store)
    if not move or any(move.offset(store) != move.offset(load) for store, load in links):
        raise Refusal("the consumer reads elements that other blocks produce")
    _check_overwrites(first, second, move)
    return move


def plan_merge(first: Summary, second: Summary, program: Function) -> Move:
    if first.scans:
        return _plan_scan_epilogue(first, second)
    _check_limits(first, second)
    if not second.streams:
        raise Refusal("a contraction would compute its operand many times over")
    if not first.streams and not second.is_pointwise:
        raise Refusal("a contraction's tile does not hold whole rows to reduce")
    links = _links(first, second)
    for move in moves_between(first, second, links):
        if all(move.offset(store) == move.offset(load) for store, load in links):
            _check_overwrites(first, second, move)
            is_epilogue = first.contracts and second.is_pointwise and len(second.axes) < len(first.axes)
            if first.streams and not is_epilogue:
                _check_rows(first, second, move, program)
            return move
    raise Refusal("the consumer reads elements that other blocks produce")


def _check_streams(first: Summary, second: Summary, program: Function) -> None:
    """A thread loads all its operands before it stores anything, so a large kernel takes only a few."""
    loaded = {load.buffer for nest in (first, second) for load in nest.loads}
    if sum(program.hint(buffer.tensor.numel) > SMALL_KERNEL for buffer in loaded) > MOST_STREAMS:
        raise Refusal("the operands would not fit in registers")


def plan_siblings(first: Summary, second: Summary, program: Function) -> Move:
    _check_streams(first, second, program)
    return plan_merge(first, second, program)


def _shared_accesses(first: Summary, second: Summary) -> list[tuple[Access, Load]]:
    """The pairs by which both nests go through all of one buffer, at every point of their axes."""

    def is_whole(access: Access, nest: Summary) -> bool:
        return set(nest.axes) <= symbols_of(access.offset)

    return [
        (earlier, load)
        for load in second.loads
        for earlier in (*first.loads, *first.stores)
        if earlier.buffer is load.buffer and is_whole(earlier, first) and is_whole(load, second)
    ]


def _aligned_by_input(first: Summary, second: Summary) -> Move:
    """For two nests of reductions, the move after which they read a common input at the same points."""
    _check_limits(first, second)
    if not (first.streams and second.streams):
        raise Refusal("a contraction's tile does not hold whole rows to reduce")
    links = _links(first, second)
    for earlier, load in _shared_accesses(first, second):
        move = matching_axes(first, second, [(earlier, load)])
        if move and all(move.offset(a) == move.offset(b) for a, b in [(earlier, load), *links]):
            _check_overwrites(first, second, move)
            return move
    raise Refusal("they read no input in the same order")


def plan_reductions(first: Summary, second: Summary, program: Function) -> Move:
    """Reductions of one input along the same axes read it once."""
    move = _aligned_by_input(first, second)
    _check_rows(first, second, move, program)
    return move


def plan_readers(first: Summary, second: Summary, program: Function) -> Move:
    """Pointwise work joins another memory-bound kernel that reads its large input in the same order."""
    if first.contracts or second.contracts:
        raise Refusal("a contraction would compute its operand many times over")
    if any(isinstance(op, Bind) or (isinstance(op, Access) and op.mask) for op in first.ops + second.ops):
        raise Refusal("they read no input in the same order")
    _check_streams(first, second, program)
    for earlier, load in _shared_accesses(first, second):
        if len(first.axes) == len(second.axes):
            move = matching_axes(first, second, [(earlier, load)])
        elif len(first.axes) > len(second.axes):
            move = adopting(second, load, earlier)
        else:
            move = adopting(first, earlier, load)
        is_large = program.hint(load.buffer.tensor.numel) > SMALL_KERNEL
        if move and is_large and move.offset(earlier) == move.offset(load):
            check_independent(first, second, move)
            _check_rows(first, second, move, program)
            return move
    raise Refusal("they read no input in the same order")


def plan_columns(first: Summary, second: Summary, program: Function) -> Move:
    """Sums down the columns of a matrix join a kernel that holds its rows, as a norm's backward pass does."""
    move = _aligned_by_input(first, second)
    stages = first.stages + second.stages
    reduced = Counter(move.axes_of(stage)[1] for stage in stages if stage.combiner)
    column = column_axis(first.stages, first.axes)
    if len(first.axes) != 2 or column is None or reduced.keys() != {(axis,) for axis in first.axes}:
        raise Refusal("their iteration spaces differ")
    (row,) = (axis for axis in first.axes if axis is not column)
    if not isinstance(column.size, int) or reduced[(row,)] * column.size > MOST_COLUMN_SUMS:
        raise Refusal("the accumulators would not fit in registers")
    if column.size < SHORTEST_HELD_ROW or program.hint(row.size) < FEW_ROWS:
        raise Refusal("there are too few rows to keep the machine busy")
    sums = [stage for stage in stages if move.axes_of(stage)[1] == (row,)]
    waiting = _waiting_for(sums, first, second)
    if any(row in (*move.axes_of(stage)[0], *move.axes_of(stage)[1]) for stage in waiting):
        raise Refusal("another kernel must run between them")
    if any(stage.mask or stage.maximum or stage.body.find(Check) for stage in stages):
        raise Refusal("a stage cannot be split into parts")
    return move


def _waiting_for(reductions: Sequence[Stage], first: Summary, second: Summary) -> list[Stage]:
    """The stages of both nests that need the result of one of these."""
    waiting: list[Stage] = []
    late = set[Value]()
    for stage in first.stages + second.stages:
        sources = {read.stage for read in stage.body.find(Read)}
        if sources.intersection([*reductions, *waiting]) or any(
            x.buffer in late for x in stage.body.find(Load)
        ):
            waiting.append(stage)
            late.update(store.buffer for store in stage.body.find(Store))
    return waiting


def plan_prologue(first: Summary, second: Summary, program: Function) -> Move:
    """Each block of a matrix-vector product computes the vector as a prologue, which beats a launch."""
    _check_limits(first, second)
    contractions = reusing_contractions(second.stages)
    if first.contracts or len(first.axes) != 1 or not contractions:
        raise Refusal("only work on one vector is repeated by a product's blocks")
    (axis,) = first.axes
    reductions = {stage.reduce for stage in second.stages if stage.combiner}
    (k_axis, *more), *others = reductions
    if more or others or k_axis.size != axis.size or any(found.is_product for found in contractions):
        raise Refusal("their iteration spaces differ")
    if (
        program.hint(axis.size) > SHORT_VECTOR
        or program.hint(product(a.size for a in second.axes)) > SMALL_MATRIX
    ):
        raise Refusal("too many blocks would repeat the producer")
    if any(lowest(other.size) == 0 for other in second.axes if other is not k_axis):
        raise Refusal("the product may be empty, and have no block to run the producer")
    move = Move(first, {axis: k_axis})
    if any(move.offset(store) != move.offset(load) for store, load in _links(first, second)):
        raise Refusal("the consumer reads elements that other blocks produce")
    _check_overwrites(first, second, move)
    return move


def plan_total(first: Summary, second: Summary, program: Function) -> Move:
    """Each block of a memory-bound kernel repeats a short reduction to one number, which beats a launch."""
    _check_limits(first, second)
    if second.contracts:
        raise Refusal("a contraction would compute its operand many times over")
    terms, points = (
        max(program.hint(product(axis.size for axis in stage.declared)) for stage in nest.stages)
        for nest in (first, second)
    )
    if terms > CHEAP_TOTAL or points > SMALL_MATRIX:
        raise Refusal("too many blocks would repeat the producer")
    if any(lowest(axis.size) == 0 for axis in second.axes):
        raise Refusal("the consumer may be empty, and have no block to run the producer")
    taken = {axis.name for axis in second.axes} | {symbol.name for op in second.ops for symbol in op.declared}
    move = Move(first, {axis: fresh_symbol("p", axis.size, taken) for axis in first.axes})
    _links(first, second)
    _check_overwrites(first, second, move)
    return move


def _links(first: Summary, second: Summary) -> list[tuple[Store, Load]]:
    """Each load of the second nest that reads what the first stores, with that store."""
    links = []
    for load in second.loads:
        for store in first.stores:
            if storage_of(store.buffer) is storage_of(load.buffer):
                whole = digits_of(store.offset, stage_of(store).parallel, store.buffer) is not None
                if store.buffer is not load.buffer or store.combiner or store.mask or load.mask or not whole:
                    raise Refusal("the buffer between them is written or read in part")
                links.append((store, load))
    return links


def _check_overwrites(first: Summary, second: Summary, move: Move) -> None:
    """A kernel may overwrite what it reads only if each point touches just its own element."""
    for buffer in (first.reads | second.reads) & (first.writes | second.writes):
        if buffer in first.writes and buffer not in first.reads and buffer not in second.writes:
            continue
        accesses = [
            a for n in (first, second) for a in (*n.loads, *n.stores) if storage_of(a.buffer) is buffer
        ]
        elements = {(access.buffer, move.offset(access)) for access in accesses}
        if not (first.is_pointwise and second.is_pointwise and len(elements) == 1):
            raise Refusal("one overwrites what the other still reads")


def _check_rows(first: Summary, second: Summary, move: Move, program: Function) -> None:
    """Every stage must work either on rows, or on the elements of those rows."""
    stages = first.stages + second.stages
    shapes = {stage: tuple(map(frozenset, move.axes_of(stage))) for stage in stages}
    reductions = {shape for shape in shapes.values() if shape[1]}
    rows, inner = next(iter(reductions), shapes[stages[0]])
    if len(reductions) > 1 or any(axes not in (rows, rows | inner) for axes, _ in shapes.values()):
        raise Refusal("their iteration spaces differ")
    row_count, row_length = (program.hint(product(axis.size for axis in axes)) for axes in (rows, inner))
    if row_count < FEW_ROWS and row_length > LONG_ROW:
        # Such a reduction will be split. Its parts can store what does not wait for the result.
        waiting = _waiting_for([stage for stage in stages if stage.combiner], first, second)
        sinks = [stage for stage in stages if stage.effects and shapes[stage][0] != rows]
        is_split = row_length >= 2 * LONG_ROW and move.domain is None
        # Once the rows are passed over again anyway, storing them in fewer bytes only gains.
        written, read = (sum(x.buffer.dtype.bytes for x in xs) for xs in (second.stores, second.loads[:1]))
        is_passed_again = second.is_pointwise and written <= read
        is_passed_again &= any(stage in waiting and stage in sinks for stage in first.stages)
        late = (stage for stage in sinks if not is_split or stage in waiting or stage.body.find(Check))
        if next(late, None) and not is_passed_again:
            raise Refusal("there are too few rows to keep the machine busy")
