"""Turning copies into shared memory into asynchronous ones.

In a pipeline, producer warps run ahead through the same loops and fill rings of slots, while the consumer
warps compute. Each slot has a `full` and a `free` barrier. Consumers that need all the registers fill their
ring themselves, a few steps ahead. Any other copy is made where it stands, and waited for.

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
from stepwell.dialects.gpu.swizzle import matrix_bytes, slot_bytes
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.targets.gpu import WARPGROUP, Feature
from stepwell.dialects.tile.declining import decline
from stepwell.dialects.tile.layout import WARP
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
    # Only in a pipeline do transfers share a matrix.
    allocated = _distinct(transfers) if cycling else transfers
    return sum(slot_bytes(each.type) * (_slots(each, stages) if each in cycling else 1) for each in allocated)


@dataclass
class _Ring:
    """The slots of the transfers that are used together."""

    transfers: list[Transfer]
    slots: int
    matrices: list[Value]
    full: Value
    free: Value | None
    writers: int
    each_thread: bool
    rank: Symbol | None
    """The block's number in its cluster, if the ring takes multicasts."""

    @classmethod
    def declare(
        cls,
        kernel: Kernel,
        transfers: list[Transfer],
        slots: int,
        writers: int,
        readers: int,
        rank: Symbol | None = None,
    ) -> "_Ring":
        rings = {
            each: gpu.declare(kernel, gpu.Allocate(each.type, slots)).result for each in _distinct(transfers)
        }
        matrices = [rings[original] for original in _originals(transfers)]
        # A lone producer warp only starts TMA, whose `gpu.expect` is its arrival. With several, all must
        # arrive, or the one that starts TMA could get a whole phase ahead of the others.
        if writers == 1:
            writers = 0
        copied_for = [user for each in transfers if isinstance(each, Copy) for user in each.result.users]
        each_thread = not all(isinstance(user, gpu.Wgmma) for user in copied_for)
        lanes = WARP if each_thread else 1
        arrivals = lanes * writers
        if any(isinstance(transfer, gpu.Fetch) for transfer in transfers):
            arrivals += 1
        full = gpu.declare(kernel, gpu.MBarriers(slots, arrivals)).result
        if each_thread or not any(isinstance(each, gpu.Fetch) and each.multicast for each in transfers):
            rank = None
        releases = lanes * readers * (width(rank) if rank else 1)
        free = gpu.declare(kernel, gpu.MBarriers(slots, releases)).result if readers else None
        return cls(transfers, slots, matrices, full, free, writers, each_thread, rank)

    def next_turn(self, b: Builder, counter: Value, names: set[str]) -> tuple[Index, Index, list[Value]]:
        """The slot that is next, the parity of its phase, and its matrices."""
        turn = fresh_symbol("turn", 2 * self.slots, names)
        b.insert(gpu.Count(counter, turn))
        slot, parity = turn % self.slots, turn // self.slots
        if not self.free:
            return slot, parity, self.matrices
        renamed = (
            () if r.type == t.type else axes_of(t.result)
            for r, t in zip(self.matrices, self.transfers, strict=True)
        )
        return (
            slot,
            parity,
            [b.emit(gpu.Slot(r, slot, axes)) for r, axes in zip(self.matrices, renamed, strict=True)],
        )

    def fill(
        self,
        b: Builder,
        slot: Index,
        matrices: Sequence[Value],
        values: dict[Value, Value],
        symbols: dict[Symbol, Index],
        parity: Index = 0,
    ) -> None:
        """`values` and `symbols` stand in for those that the transfers name."""
        pairs = [(each, matrices[self.transfers.index(each)]) for each in _distinct(self.transfers)]
        if fetched := sum(
            matrix_bytes(transfer.type) for transfer, _ in pairs if isinstance(transfer, gpu.Fetch)
        ):
            b.insert(gpu.Expect(self.full, slot, fetched))
        for transfer, matrix in pairs:
            if isinstance(transfer, gpu.Fetch):
                load = gpu.TmaLoad(
                    transfer.map, substituted(transfer.start, symbols), matrix, self.full, slot
                )
                if self.rank and transfer.multicast:
                    turn = slot + self.slots * parity
                    load.update(multicast=True, mask=(Bound((turn + self.rank) % self.rank.size, 1),))
                b.insert(load)
        copies = [(transfer, matrix) for transfer, matrix in pairs if isinstance(transfer, Copy)]
        for copy, matrix in copies:
            b.insert(gpu.Write(matrix, copy.rows, copy.columns, values.get(copy.x, copy.x)))
        if copies:
            b.insert(gpu.Fence())
        if self.writers:
            b.insert(gpu.Arrive(self.full, slot, each_thread=self.each_thread))

    def fill_next(
        self,
        b: Builder,
        counter: Value,
        names: set[str],
        values: dict[Value, Value],
        symbols: dict[Symbol, Index],
    ) -> None:
        slot, parity, matrices = self.next_free(b, counter, names)
        self.fill(b, slot, matrices, values, symbols, parity)

    def next_free(self, b: Builder, counter: Value, names: set[str]) -> tuple[Index, Index, list[Value]]:
        assert self.free is not None
        slot, parity, matrices = self.next_turn(b, counter, names)
        b.insert(gpu.Wait(self.free, slot, 1 - parity))  # every slot starts out free
        return slot, parity, matrices


def _new_counter(kernel: Kernel, role: Block | None = None) -> Value:
    b = Builder(role, role.first) if role is not None else Builder(kernel.body, gpu.first_op_of_work(kernel))
    return b.emit(gpu.Counter())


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
    room = shared_budget(kernel) - sum(slot_bytes(each.type) for each in transfers if each not in cycling)
    fitting = kernel.schedule.stages
    while fitting > 1 and sum(slot_bytes(t.type) * _slots(t, fitting) for t in _distinct(cycling)) > room:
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
            ring = _Ring.declare(kernel, group, stages, writers, consumers)
            _feed_ahead(kernel, loop, ring, set().union(*map(slices.__getitem__, group)))
        simplify(kernel)
        return
    producers = WARPGROUP if any(isinstance(transfer, Copy) for transfer in slices) else 1
    rank = gpu.rank_of(kernel)
    rings = []
    for group in groups.values():
        slots = min(_repeats(group[0]), *(_slots(each, stages) for each in group))
        rings.append(_Ring.declare(kernel, group, max(slots, 1), producers, consumers, rank))

    names = kernel.names
    consumer = Block()
    while work := gpu.first_op_of_work(kernel):
        consumer.insert(work)
    producer = _producer(consumer, rings, set().union(*slices.values()), names)
    for ring in rings:
        _consume(ring, _new_counter(kernel, consumer), names)
    kernel.body.insert(gpu.Role(producer, consumers, producers))
    kernel.body.insert(gpu.Role(consumer, 0, consumers))
    simplify(kernel)


def _producer(work: Block, rings: list[_Ring], producer_ops: set[Op], names: set[str]) -> Block:
    """The loops around the transfers, and nothing of the computation."""
    filled_at = {_distinct(ring.transfers)[-1]: ring for ring in rings}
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
            elif isinstance(op, Transfer) and (ring := filled_at.get(op)):
                ring.fill_next(b, counters[op], names, values, {})
            elif isinstance(op, gpu.TmaPrefetch):
                b.insert(op)

    copy_loops(work, Builder(top))
    for transfer, ring in filled_at.items():
        if ring.rank:  # The block must outlive the other blocks' last arrivals at its barriers.
            drain = top.insert(For(fresh_symbol("drained", ring.slots, names), Block()))
            ring.next_free(Builder(drain.body), counters[transfer], names)
    return top


def _feed_ahead(kernel: Kernel, loop: For, ring: _Ring, producer_ops: set[Op]) -> None:
    """All slots but one are filled before the loop, and each step fills the one before its own."""
    names, step, lead, filled = kernel.names, loop.counter, ring.slots - 1, _new_counter(kernel)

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
        ring.fill_next(b, filled, names, values, symbols)
        if ring.writers:
            return For(count, b.block)
        alone = gpu.FirstWarp(Block())
        alone.body.insert(For(count, b.block))
        return alone

    Builder.ahead_of(loop).insert(filling(0, lead))
    last, refill = users_in_block(ring.transfers)[-1], filling(step + lead, 1)
    release = _consume(ring, _new_counter(kernel), names)
    # `wgmma` is asynchronous, so the next copy can start before its result is waited for.
    Builder.after(last if isinstance(last, gpu.Wgmma) else release).insert(refill)


def _consume(ring: _Ring, counter: Value, names: set[str]) -> Op:
    """Returns the op that frees the slot."""
    assert ring.free is not None
    b = Builder.ahead_of(users_in_block(ring.transfers)[0])
    slot, parity, matrices = ring.next_turn(b, counter, names)
    b.insert(gpu.Wait(ring.full, slot, parity))
    release = gpu.Arrive(ring.free, slot, each_thread=ring.each_thread, cluster=ring.rank is not None)
    Builder.after(end_of_use(ring.transfers)).insert(release)
    for transfer, matrix in zip(ring.transfers, matrices, strict=True):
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
            ring = _Ring.declare(kernel, [transfer], slots=1, writers=0, readers=0)
            role = next((op for op in transfer.ancestors() if isinstance(op, gpu.Role)), None)
            slot, parity, (matrix,) = ring.next_turn(
                b, _new_counter(kernel, role.body if role else None), names
            )
            ring.fill(b, slot, [matrix], {}, {})
            # Waiting only where the matrix is needed lets several copies be in flight.
            Builder.ahead_of(users_in_block([transfer])[0]).insert(gpu.Wait(ring.full, slot, parity))
        transfer.replace_with(matrix)
