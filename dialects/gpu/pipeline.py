"""Turning copies into shared memory into asynchronous ones.

In a pipeline, producer warps run ahead through the same loops and fill rings of slots, while the consumer
warps compute. Consumers that need all the registers fill their ring themselves, a few steps ahead. Any other
copy is made where it stands, and waited for.

In a cluster the blocks take turns to multicast a common tile, so its slot is free once all have read it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from operator import is_not

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, highest, maximum, minimum, substitute
from stepwell.dialects.core.ir import Block, Builder, Effect, Op, Value, substituted
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_budget
from stepwell.dialects.gpu.rings import Ring, Turn, new_counter
from stepwell.dialects.gpu.swizzle import matrix_bytes, slot_bytes
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.targets.gpu import WARPGROUP, Feature
from stepwell.dialects.tile.declining import decline
from stepwell.dialects.tile.ops import Copy, For, Kernel, Let, Load, axes_of, width
from stepwell.dialects.tile.passes import simplify

Transfer = Copy | gpu.Fetch
_ROW, _COLUMN = Symbol("any row", 2**30), Symbol("any column", 2**30)


def _contents(transfer: Transfer) -> object:
    """Equal for transfers that bring the same matrix, whatever they call its axes."""
    place = transfer.parent, width(transfer.type.rows), width(transfer.type.columns)
    if isinstance(transfer, gpu.Fetch):
        return place, transfer.map, transfer.start
    if (load := transfer.x.defined_by(Load)) and {transfer.rows, transfer.columns}.isdisjoint(
        axes_of(transfer.result)
    ):
        offset, bounds = substituted(
            (load.offset, load.bounds), {transfer.rows: _ROW, transfer.columns: _COLUMN}
        )
        return place, load.buffer, offset, frozenset(bounds)
    return transfer


def _originals(transfers: Sequence[Transfer]) -> list[Transfer]:
    """For each, the first that brings its matrix. A chain may multiply by one from both sides."""
    first: dict[object, Transfer] = {}
    return [first.setdefault(_contents(transfer), transfer) for transfer in transfers]


def twins_among(transfers: Sequence[Transfer]) -> list[list[Transfer]]:
    """The groups that share a matrix."""
    groups: dict[Transfer, list[Transfer]] = {}
    for transfer, original in zip(transfers, _originals(transfers), strict=True):
        groups.setdefault(original, []).append(transfer)
    return list(groups.values())


def _distinct(transfers: Sequence[Transfer]) -> list[Transfer]:
    return list(dict.fromkeys(_originals(transfers)))


def _is_from_consumers(transfer: Transfer) -> bool:
    """A copy of a tile that has their layout, such as a result on its way out."""
    own = set(axes_of(transfer.result))
    return isinstance(transfer, Copy) and not own.isdisjoint((transfer.rows, transfer.columns))


def _slots(transfer: Transfer, stages: int) -> int:
    return min(stages, transfer.slots) if isinstance(transfer, gpu.Fetch) and transfer.slots else stages


def operand_bytes(kernel: Kernel, stages: int) -> int:
    """The shared memory that the transfers will take, if those that repeat get so many slots."""
    transfers = [op for op in kernel.body.walk() if isinstance(op, Transfer)]
    cycling = [each for each in transfers if kernel.schedule.resident_blocks or _repeats(each) > 1]
    cycling = [each for each in cycling if not _is_from_consumers(each)]
    return _bytes_taken(kernel, transfers, cycling, stages)


def _bytes_taken(kernel: Kernel, transfers: list[Transfer], cycling: list[Transfer], stages: int) -> int:
    """Only those that go through a ring share a matrix. Where there is a producer, all do."""
    once = [each for each in transfers if each not in cycling]
    once = _distinct(once) if cycling and not kernel.schedule.self_fed else once
    repeated = (slot_bytes(each.type) * _slots(each, stages) for each in _distinct(cycling))
    return sum(slot_bytes(each.type) for each in once) + sum(repeated)


@dataclass
class _Feed:
    """The transfers that are used together, and their ring."""

    transfers: list[Transfer]
    matrices: list[Value]
    ring: Ring
    writers: int

    @classmethod
    def declare(
        cls,
        kernel: Kernel,
        transfers: list[Transfer],
        slots: int,
        writers: int,
        readers: int,
        rank: Symbol | None = None,
    ) -> "_Feed":
        allocated = {
            each: gpu.declare(kernel, gpu.Allocate(each.type, slots)).result for each in _distinct(transfers)
        }
        # A lone producer warp only starts TMA, whose `gpu.expect` is its arrival. With several, all must
        # arrive, or the one that starts TMA could get a whole phase ahead of the others.
        if writers == 1:
            writers = 0
        copied_for = [user for each in transfers if isinstance(each, Copy) for user in each.result.users]
        each_thread = not all(isinstance(user, gpu.Wgmma) for user in copied_for)
        fetches = [each for each in transfers if isinstance(each, gpu.Fetch)]
        if each_thread or not any(each.multicast for each in fetches):
            rank = None
        ring = Ring.declare(
            kernel, slots, writers, readers, has_tma=bool(fetches), each_thread=each_thread, rank=rank
        )
        return cls(transfers, [allocated[original] for original in _originals(transfers)], ring, writers)

    def next_turn(self, b: Builder, counter: Value, names: set[str]) -> tuple[Turn, list[Value]]:
        """With the matrices of its slot."""
        turn = self.ring.next_turn(b, counter, names)
        if not self.ring.free:
            return turn, self.matrices
        return turn, [
            b.emit(gpu.Slot(x, turn.slot, () if x.type == transfer.type else axes_of(transfer.result)))
            for x, transfer in zip(self.matrices, self.transfers, strict=True)
        ]

    def fill_next(
        self,
        b: Builder,
        counter: Value,
        names: set[str],
        values: dict[Value, Value],
        symbols: dict[Symbol, Index],
    ) -> Turn:
        """`values` and `symbols` stand in for those that the transfers name."""
        ring, (turn, matrices) = self.ring, self.next_turn(b, counter, names)
        if ring.free:
            b.insert(ring.until_free(turn))
        pairs = [(each, matrices[self.transfers.index(each)]) for each in _distinct(self.transfers)]
        fetches = [(transfer, matrix) for transfer, matrix in pairs if isinstance(transfer, gpu.Fetch)]
        if fetches:
            b.insert(gpu.Expect(ring.full, turn.slot, sum(matrix_bytes(fetch.type) for fetch, _ in fetches)))
        for fetch, matrix in fetches:
            load = b.insert(
                gpu.TmaLoad(fetch.map, substituted(fetch.start, symbols), matrix, ring.full, turn.slot)
            )
            if ring.rank and fetch.multicast:
                number = turn.slot + ring.slots * turn.parity
                load.update(multicast=True, mask=(Bound((number + ring.rank) % ring.rank.size, 1),))
        copies = [(transfer, matrix) for transfer, matrix in pairs if isinstance(transfer, Copy)]
        for copy, matrix in copies:
            b.insert(gpu.Write(matrix, copy.rows, copy.columns, values.get(copy.x, copy.x)))
        if copies:
            b.insert(gpu.Fence())
        if self.writers:
            b.insert(ring.publish(turn))
        return turn


def _producer_slice(transfer: Transfer, kernel: Kernel) -> set[Op] | None:
    """The ops that compute what a transfer copies and how often, if a producer could run them as well."""
    if _is_from_consumers(transfer):
        return None
    named = {op.symbol: op for op in kernel.body.walk() if isinstance(op, Bind | Let)}

    def naming(op: Op) -> list[Op]:
        return [named[symbol] for symbol in op.symbols if symbol in named]

    roots = [op for each in (transfer, *transfer.ancestors()) for op in naming(each)]
    ops = backward_slice([*roots, transfer.x.op if isinstance(transfer, Copy) else None], implicit=naming)
    arguments = {x for op in (transfer, *ops) for x in op.operands if x.op is None}
    is_pure = all(
        op.effect is Effect.NONE or isinstance(op, Let) or (isinstance(op, Bind) and not op.x.axes)
        for op in ops
    )
    return ops if is_pure and arguments <= set(kernel.body.arguments) else None


def users_in_block(transfers: Sequence[Transfer]) -> list[Op]:
    """The ops of the transfers' own block that use them, directly or inside their regions."""
    users = {op for t in transfers for user in t.result.users for op in (user, *user.ancestors())}
    return [op for op in transfers[0].parent or () if op in users]


def end_of_use(transfers: Sequence[Transfer]) -> Op:
    """The op after which the transfers' slots are free. Products that follow each other end together."""
    last = users_in_block(transfers)[-1]
    if isinstance(last, gpu.Read):
        following = dropwhile(partial(is_not, last), last.parent or ())
        return next((op for op in following if isinstance(op, gpu.Fence)), last)
    end = op = next(iter(last.result.users)) if isinstance(last, gpu.Wgmma) else last
    while isinstance(op, gpu.Wgmma | gpu.WgmmaResult | gpu.Accumulator | gpu.Fetch) and op.next:
        end, op = op if isinstance(op, gpu.WgmmaResult) else end, op.next
    return end.next if isinstance(end.next, gpu.Fence) else end


def _repeats(op: Op) -> int:
    return math.prod(highest(loop.counter.size) for loop in op.ancestors() if isinstance(loop, For))


def _decline_pipeline(kernel: Kernel, reason: str) -> None:
    if kernel.schedule.stages > 1:
        decline(kernel, "stages", reason)
    if kernel.schedule.self_fed:
        decline(kernel, "self_fed", reason)


def _stages_that_fit(kernel: Kernel, transfers: list[Transfer], cycling: list[Transfer]) -> int:
    room, fitting = shared_budget(kernel), kernel.schedule.stages
    while fitting > 1 and _bytes_taken(kernel, transfers, cycling, fitting) > room:
        fitting -= 1
    if fitting < kernel.schedule.stages:
        decline(kernel, "stages", f"shared memory holds {fitting} of the {kernel.schedule.stages}")
    return fitting


def _self_fed_loop(kernel: Kernel, cycling: list[Transfer], stages: int) -> For | None:
    """The loop in which the consumers fill their own rings, if the schedule asks for that and they can."""
    loop = next(cycling[0].ancestors())
    if not kernel.schedule.self_fed:
        return None
    if stages == 1:
        decline(kernel, "self_fed", "loading ahead needs at least two stages")
        return None
    if not isinstance(loop, For) or any(each.parent is not loop.body for each in cycling):
        decline(kernel, "self_fed", "the operands are loaded in more than one loop")
        return None
    if any(not bind.x.axes for bind in loop.body.find(Bind)):
        decline(kernel, "self_fed", "an address depends on data that each step loads")
        return None
    return loop


def build_pipeline(kernel: Kernel) -> None:
    transfers = [op for op in kernel.body.walk() if isinstance(op, Transfer)]
    slices = {t: found for t in transfers if (found := _producer_slice(t, kernel)) is not None}
    groups: dict[Op, list[Transfer]] = {}
    twins_of = {transfer: twins for twins in twins_among(list(slices)) for transfer in twins}
    for transfer in slices:
        twins = twins_of[transfer]
        groups.setdefault(end_of_use(twins), []).append(transfer)
        if twins[1:] and isinstance(transfer, Copy) and (load := transfer.x.defined_by(Load)):
            load.update(mask=load.bounds, edges=())  # What one may leave undefined, another needs as zero.
    cycling = [transfer for transfer in slices if _repeats(transfer) > 1]
    if not cycling:
        _decline_pipeline(kernel, "no loop loads operands that a producer could load ahead")
        return
    if not gpu.target_of(kernel).has(Feature.MBARRIERS):
        _decline_pipeline(kernel, f"{kernel.schedule.target} has no mbarriers")
        return
    stages, consumers = _stages_that_fit(kernel, transfers, cycling), kernel.schedule.warps
    if loop := _self_fed_loop(kernel, cycling, stages):
        for group in (group for group in groups.values() if group[0] in cycling):
            writers = consumers if any(isinstance(transfer, Copy) for transfer in group) else 1
            feed = _Feed.declare(kernel, group, stages, writers, consumers)
            _feed_ahead(kernel, loop, feed, set().union(*map(slices.__getitem__, group)))
        simplify(kernel)
        return
    producers = WARPGROUP if any(isinstance(transfer, Copy) for transfer in slices) else 1
    rank = gpu.rank_of(kernel)
    feeds = []
    for group in groups.values():
        slots = min(_repeats(group[0]), *(_slots(each, stages) for each in group))
        feeds.append(_Feed.declare(kernel, group, max(slots, 1), producers, consumers, rank))

    names = kernel.names
    consumer = Block()
    while work := gpu.first_op_of_work(kernel):
        consumer.insert(work)
    producer = _producer(consumer, feeds, set().union(*slices.values()), names)
    for feed in feeds:
        _consume(feed, new_counter(kernel, consumer), names)
    kernel.body.insert(gpu.Role(producer, consumers, producers))
    kernel.body.insert(gpu.Role(consumer, 0, consumers))
    simplify(kernel)


def _producer(work: Block, feeds: list[_Feed], producer_ops: set[Op], names: set[str]) -> Block:
    """The loops around the transfers, and nothing of the computation."""
    filled_at = {_distinct(feed.transfers)[-1]: feed for feed in feeds}
    enclosing = {loop for transfer in filled_at for loop in transfer.ancestors()}
    values: dict[Value, Value] = {}
    top = Block()
    counters = {transfer: Builder(top, top.first).emit(gpu.Counter()) for transfer in filled_at}

    def copy_loops(block: Block, b: Builder) -> None:
        for op in block:
            if isinstance(op, For) and op in enclosing:
                copy_loops(op.body, Builder(b.insert(For(op.counter, Block())).body))
            elif isinstance(op, Let) or op in producer_ops:
                b.insert(op.clone(values))
            elif isinstance(op, Transfer) and (feed := filled_at.get(op)):
                feed.fill_next(b, counters[op], names, values, {})
            elif isinstance(op, gpu.TmaPrefetch):
                b.insert(op)

    copy_loops(work, Builder(top))
    for transfer, feed in filled_at.items():
        if feed.ring.rank:  # The block must outlive the other blocks' last arrivals at its barriers.
            drain = top.insert(For(fresh_symbol("drained", feed.ring.slots, names), Block()))
            b = Builder(drain.body)
            b.insert(feed.ring.until_free(feed.ring.next_turn(b, counters[transfer], names)))
    return top


def _feed_ahead(kernel: Kernel, loop: For, feed: _Feed, producer_ops: set[Op]) -> None:
    """All slots but one are filled before the loop, and each step fills the one before its own."""
    names, step, lead, filled = kernel.names, loop.counter, feed.ring.slots - 1, new_counter(kernel)

    def filling(first: Index, most: int) -> Op:
        """`most` steps from `first` on, as far as the loop has them."""
        count = fresh_symbol("extra", minimum(maximum(step.size - first, 0), most), names)
        b, values = Builder(Block()), dict[Value, Value]()
        ahead = b.insert(Let(fresh_symbol(f"{step}_ahead", step.size, names), first + count)).symbol
        symbols: dict[Symbol, Index] = {step: ahead}
        for op in loop.body:
            if isinstance(op, Let):
                symbols[op.symbol] = substitute(op.index, symbols)
            elif op in producer_ops:
                b.insert(op.clone(values, symbols))
        feed.fill_next(b, filled, names, values, symbols)
        if feed.writers:
            return For(count, b.block)
        alone = gpu.FirstWarp(Block())
        alone.body.insert(For(count, b.block))
        return alone

    Builder.ahead_of(loop).insert(filling(0, lead))
    last, refill = users_in_block(feed.transfers)[-1], filling(step + lead, 1)
    release = _consume(feed, new_counter(kernel), names)
    # `wgmma` is asynchronous, so the next copy can start before its result is waited for.
    Builder.after(last if isinstance(last, gpu.Wgmma) else release).insert(refill)


def _consume(feed: _Feed, counter: Value, names: set[str]) -> Op:
    """Returns the op that frees the slot."""
    b = Builder.ahead_of(users_in_block(feed.transfers)[0])
    turn, matrices = feed.next_turn(b, counter, names)
    b.insert(feed.ring.until_full(turn))
    release = Builder.after(end_of_use(feed.transfers)).insert(feed.ring.release(turn))
    for transfer, matrix in zip(feed.transfers, matrices, strict=True):
        transfer.replace_with(matrix)
    return release


def copy_in_step(kernel: Kernel) -> None:
    """Give each transfer that is left one slot, which the warps that need it fill and wait for."""
    names = kernel.names
    for transfer in [op for op in kernel.body.walk() if isinstance(op, Transfer)]:
        b = Builder.ahead_of(transfer)
        if isinstance(transfer, Copy):
            matrix = gpu.declare(kernel, gpu.Allocate(transfer.type)).result
            b.insert(gpu.Write(matrix, transfer.rows, transfer.columns, transfer.x))
        else:
            feed = _Feed.declare(kernel, [transfer], slots=1, writers=0, readers=0)
            role = next((op for op in transfer.ancestors() if isinstance(op, gpu.Role)), None)
            turn = feed.fill_next(b, new_counter(kernel, role.body if role else None), names, {}, {})
            (matrix,) = feed.matrices
            # Waiting only where the matrix is needed lets several copies be in flight.
            Builder.ahead_of(users_in_block([transfer])[0]).insert(feed.ring.until_full(turn))
        transfer.replace_with(matrix)
