"""Turning copies into shared memory into asynchronous ones.

In a pipeline, producer warps run ahead through the same loops and fill rings of slots, while the consumer
warps compute. Each slot has a `full` and a `free` barrier. Consumers that need all the registers fill their
ring themselves, a few steps ahead. What is left over is copied on the spot.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, highest, maximum, minimum, substitute
from stepwell.dialects.core.ir import Block, Builder, Effect, Op, Value, substituted
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_budget
from stepwell.dialects.gpu.swizzle import matrix_bytes, slot_bytes
from stepwell.dialects.targets.gpu import GPUS, WARPGROUP
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import Copy, For, Kernel, Let
from stepwell.dialects.tile.passes import simplify

Transfer = Copy | gpu.Fetch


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

    @classmethod
    def declare(
        cls, kernel: Kernel, transfers: list[Transfer], slots: int, writers: int, readers: int
    ) -> "_Ring":
        matrices = [gpu.declare(kernel, gpu.Allocate(transfer.type, slots)).result for transfer in transfers]
        fetches = any(isinstance(transfer, gpu.Fetch) for transfer in transfers)
        # Several producer warps all arrive, even if one fetches alone, or it could lap the others.
        writers *= writers > 1
        copied_for = [user for each in transfers if isinstance(each, Copy) for user in each.result.users]
        each_thread = not all(isinstance(user, gpu.Wgmma) for user in copied_for)
        lanes = WARP if each_thread else 1
        full = gpu.declare(kernel, gpu.MBarriers(slots, fetches + lanes * writers)).result
        free = gpu.declare(kernel, gpu.MBarriers(slots, lanes * readers)).result if readers else None
        return cls(transfers, slots, matrices, full, free, writers, each_thread)

    def next_turn(self, b: Builder, counter: Value, names: set[str]) -> tuple[Index, Index, list[Value]]:
        """The slot that is next, the parity of its phase, and its matrices."""
        turn = fresh_symbol("turn", 2 * self.slots, names)
        b.insert(gpu.Count(counter, turn))
        slot, parity = turn % self.slots, turn // self.slots
        return slot, parity, [b.emit(gpu.Slot(ring, slot)) if self.free else ring for ring in self.matrices]

    def fill(
        self,
        b: Builder,
        slot: Index,
        matrices: Sequence[Value],
        values: dict[Value, Value],
        symbols: dict[Symbol, Index],
    ) -> None:
        """`values` and `symbols` stand in for those that the transfers name."""
        pairs = list(zip(self.transfers, matrices, strict=True))
        if fetched := sum(
            matrix_bytes(transfer.type) for transfer, _ in pairs if isinstance(transfer, gpu.Fetch)
        ):
            b.insert(gpu.Expect(self.full, slot, fetched))
        for transfer, matrix in pairs:
            if isinstance(transfer, gpu.Fetch):
                b.insert(
                    gpu.TmaLoad(transfer.map, substituted(transfer.start, symbols), matrix, self.full, slot)
                )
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
        assert self.free is not None
        slot, parity, matrices = self.next_turn(b, counter, names)
        b.insert(gpu.Wait(self.free, slot, 1 - parity))  # every slot starts out free
        self.fill(b, slot, matrices, values, symbols)


def _new_counter(kernel: Kernel, role: Block | None = None) -> Value:
    b = Builder(role, role.first) if role is not None else Builder(kernel.body, gpu.first_op_of_work(kernel))
    return b.emit(gpu.Counter())


def _ingredients(transfer: Transfer, kernel: Kernel) -> set[Op] | None:
    """The ops that compute what a transfer copies, if other warps could run them as well."""
    if isinstance(transfer, gpu.Fetch):
        return set()
    if {transfer.rows, transfer.columns} & {transfer.type.rows, transfer.type.columns}:
        return None
    found: set[Op] = set()
    pending = [transfer.x]
    while pending:
        value = pending.pop()
        if value not in kernel.body.arguments and value.op not in found:
            if (
                value.op is None
                or value.op.effect is not Effect.NONE
                or value.op.symbols & gathered_axes(kernel).keys()
            ):
                return None
            found.add(value.op)
            pending += value.op.operands
    return found


def _users_in_block(transfers: Sequence[Transfer]) -> list[Op]:
    """The ops of the transfers' own block that use them, if only in a region."""
    users = {op for t in transfers for user in t.result.users for op in (user, *user.ancestors())}
    return [op for op in transfers[0].parent or () if op in users]


def _end_of_use(transfers: Sequence[Transfer]) -> Op:
    """The op after which the transfers' slots are free. Products that follow each other end together."""
    last = _users_in_block(transfers)[-1]
    end = op = next(iter(last.result.users)) if isinstance(last, gpu.Wgmma) else last
    if isinstance(last, For) and isinstance(last.next, gpu.Fence):
        return last.next
    while isinstance(op, gpu.Wgmma | gpu.WgmmaResult | gpu.Accumulator | gpu.Fetch) and op.next:
        end, op = op if isinstance(op, gpu.WgmmaResult) else end, op.next
    return end


def _repeats(op: Op) -> int:
    return math.prod(highest(loop.counter.size) for loop in op.ancestors() if isinstance(loop, For))


def build_pipeline(kernel: Kernel) -> None:
    transfers = [op for op in kernel.body.walk() if isinstance(op, Transfer)]
    ingredients = {t: found for t in transfers if (found := _ingredients(t, kernel)) is not None}
    groups: dict[Op, list[Transfer]] = {}
    for transfer in ingredients:
        groups.setdefault(_end_of_use([transfer]), []).append(transfer)
    cycling = [transfer for transfer in ingredients if _repeats(transfer) > 1]
    if not cycling or GPUS[kernel.schedule.target].is_turing:
        return
    room = shared_budget(kernel)
    room -= sum(slot_bytes(transfer.type) for transfer in transfers if transfer not in cycling)
    stages = max(
        min(kernel.schedule.stages, room // sum(slot_bytes(transfer.type) for transfer in cycling)), 1
    )
    consumers = kernel.schedule.warps
    loop = next(cycling[0].ancestors())
    is_one_loop = all(each.parent is loop.region for each in cycling)
    if kernel.schedule.self_fed and stages > 1 and is_one_loop and isinstance(loop, For):
        for group in (group for group in groups.values() if group[0] in cycling):
            writers = consumers if any(isinstance(transfer, Copy) for transfer in group) else 1
            ring = _Ring.declare(kernel, group, stages, writers, consumers)
            _feed_ahead(kernel, loop, ring, set().union(*map(ingredients.__getitem__, group)))
        simplify(kernel)
        return
    producers = WARPGROUP if any(isinstance(transfer, Copy) for transfer in ingredients) else 1
    rings = [
        _Ring.declare(kernel, group, max(min(stages, _repeats(group[0])), 1), producers, consumers)
        for group in groups.values()
    ]

    names = kernel.names
    consumer = Block()
    while work := gpu.first_op_of_work(kernel):
        consumer.insert(work)
    producer = _producer(consumer, rings, set().union(*ingredients.values()), names)
    for ring in rings:
        _consume(ring, _new_counter(kernel, consumer), names)
    kernel.body.insert(gpu.Role(producer, consumers, producers))
    kernel.body.insert(gpu.Role(consumer, 0, consumers))
    simplify(kernel)


def _producer(work: Block, rings: list[_Ring], ingredients: set[Op], names: set[str]) -> Block:
    """The loops around the transfers, and nothing of the computation."""
    filled_at = {ring.transfers[-1]: ring for ring in rings}
    enclosing = {loop for transfer in filled_at for loop in transfer.ancestors()}
    values: dict[Value, Value] = {}
    top = Block()

    def copy_loops(block: Block, b: Builder) -> None:
        for op in block:
            if isinstance(op, For) and op in enclosing:
                copy_loops(op.body, Builder(b.insert(For(op.counter, Block())).body))
            elif isinstance(op, Let) or op in ingredients:
                b.insert(op.clone(values))
            elif isinstance(op, Transfer) and (ring := filled_at.get(op)):
                ring.fill_next(b, Builder(top, top.first).emit(gpu.Counter()), names, values, {})

    copy_loops(work, Builder(top))
    return top


def _feed_ahead(kernel: Kernel, loop: For, ring: _Ring, ingredients: set[Op]) -> None:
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
            elif op in ingredients:
                b.insert(op.clone(values, symbols))
        ring.fill_next(b, filled, names, values, symbols)
        if ring.writers:
            return For(count, b.block)
        alone = gpu.FirstWarp(Block())
        alone.body.insert(For(count, b.block))
        return alone

    Builder.ahead_of(loop).insert(filling(0, lead))
    last, refill = _users_in_block(ring.transfers)[-1], filling(step + lead, 1)
    release = _consume(ring, _new_counter(kernel), names)
    # A warpgroup's product runs by itself, so the next copy need not wait for its result.
    Builder.after(last if isinstance(last, gpu.Wgmma) else release).insert(refill)


def _consume(ring: _Ring, counter: Value, names: set[str]) -> Op:
    """Returns the op that frees the slot."""
    assert ring.free is not None
    b = Builder.ahead_of(_users_in_block(ring.transfers)[0])
    slot, parity, matrices = ring.next_turn(b, counter, names)
    b.insert(gpu.Wait(ring.full, slot, parity))
    release = gpu.Arrive(ring.free, slot, each_thread=ring.each_thread)
    Builder.after(_end_of_use(ring.transfers)).insert(release)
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
            Builder.ahead_of(_users_in_block([transfer])[0]).insert(gpu.Wait(ring.full, slot, parity))
        transfer.replace_with(matrix)
