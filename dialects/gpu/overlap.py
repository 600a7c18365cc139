"""Passes that keep a pipeline's warps from waiting on work that they have only just started."""

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, is_multiple
from stepwell.dialects.core.ir import Builder, Yield, yielded
from stepwell.dialects.core.masks import Bound, Mask, needed
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.registers import registers_of
from stepwell.dialects.scalar.ops import Bind
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.accesses import descends
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import For, Kernel, Let, Load, Shared, Store, volume
from stepwell.dialects.tile.unrolling import unrolled

MOST_STEPS, ADDRESS_REGISTERS = 4, 64

_BOOKKEEPING = (gpu.Accumulator, gpu.Count, gpu.Slot, gpu.Wait, gpu.WgmmaResult, gpu.Arrive, Yield)


def overlap_products(kernel: Kernel) -> None:
    """In a loop that only multiplies, start each step's products before waiting for those of the last."""
    for loop in kernel.body.find(For):
        products = [op for op in loop.body if not isinstance(op, _BOOKKEEPING)]
        starts, results = loop.body.find(gpu.Accumulator), loop.body.find(gpu.WgmmaResult)
        only_accumulates = (
            products
            and all(isinstance(op, gpu.Wgmma) and isinstance(op.a.type, Shared) for op in products)
            and [start.x for start in starts] == loop.body.arguments
            and tuple(result.result for result in results) == yielded(loop.body)
        )
        has_spare_slots = all(count.symbol.limit != 2 for count in loop.body.find(gpu.Count))
        if only_accumulates and has_spare_slots and loop.body.find(gpu.Arrive):
            _carry_pending(loop, starts, results)
            _free_slots_a_step_later(loop, len(products), kernel.names)


def _carry_pending(loop: For, starts: list[gpu.Accumulator], results: list[gpu.WgmmaResult]) -> None:
    loop.update(initial=tuple(Builder.ahead_of(loop).emit(gpu.Accumulator(x)) for x in loop.initial))
    after = Builder.after(loop)
    for start, result, final in zip(starts, results, loop.results, strict=True):
        start.x.type = final.type = start.result.type
        start.replace_with(start.x)
        result.replace_with(result.accumulator)
        users, finished = list(final.users), after.emit(gpu.WgmmaResult(final))
        for user in users:
            user.replace_operand(final, finished)


def _free_slots_a_step_later(loop: For, in_flight: int, names: set[str]) -> None:
    def previous(turn: Symbol) -> Index:
        return (turn - 1) % (turn.size // 2)

    assert loop.body.last is not None
    end, after = Builder.ahead_of(loop.body.last), Builder.after(next(iter(loop.results[-1].users)))
    end.insert(gpu.WgmmaWait(in_flight))
    not_first: Mask = (Bound(loop.counter - 1, loop.counter.size),)
    for release in loop.body.find(gpu.Arrive):
        (count,) = (count for count in loop.body.find(gpu.Count) if count.symbol in release.symbols)
        end.insert(release).update(index=previous(count.symbol), mask=not_first)
        last = after.insert(gpu.Count(count.counter, fresh_symbol("turn", count.symbol.limit, names), step=0))
        has_steps = needed([Bound(0, loop.counter.size)])
        after.insert(release.clone({})).update(index=previous(last.symbol), mask=has_steps)


def batch_loads(kernel: Kernel) -> None:
    """A producer that passes operands through its registers waits for memory at every step. Let it load
    several steps at once, as far as its registers go."""
    for loop in kernel.body.find(For):
        loads = [op for op in loop.body if isinstance(op, Load)]
        is_producer = not loop.initial and any(isinstance(op, gpu.Write) for op in loop.body)
        is_producer = is_producer and not loop.body.find(Store)
        is_plain = not any(isinstance(op, For | Bind | Let | gpu.TensorProduct) for op in loop.body)
        if not (loads and is_producer and is_plain and gpu.warps_running(loop) < gpu.block_warps(kernel)):
            continue
        threads = WARP * gpu.warps_running(loop)
        held = sum(
            volume(load.axes) / threads * max(load.buffer.dtype.bytes / 4, 1 / load.run) for load in loads
        )
        room = registers_of(kernel.schedule, gpu.warps_running(loop)).producer - ADDRESS_REGISTERS
        fitting = (
            n for n in range(MOST_STEPS, 1, -1) if n * held <= room and is_multiple(loop.counter.size, n)
        )
        if steps := next(fitting, None):
            body = unrolled(loop, steps, kernel.names).body
            loop.erase()
            first = next(op for op in body if not isinstance(op, Load))
            for load in body.find(Load):
                body.insert(load, first)


def copy_asynchronously(kernel: Kernel) -> None:
    """Use `cp.async` for what a producer only moves, so that it can run several slots ahead."""
    target = gpu.target_of(kernel)
    if not target.has(Feature.ASYNC_COPY):
        return
    # A producer cannot fence copies that have not landed, so for `wgmma` the consumer fences after its wait.
    needs_fence = any(instruction.is_asynchronous for instruction in target.matrix_instructions)
    for barriers in kernel.body.find(gpu.MBarriers):
        users = list(barriers.result.users)
        # A ring may be filled in several places, each of which has the same writes.
        added = {_arrive_after_copies(arrive) for arrive in users if isinstance(arrive, gpu.Arrive)}
        (more,) = added or {None}
        if more is not None:
            barriers.arrivals += more
            for wait in users:
                if needs_fence and isinstance(wait, gpu.Wait):
                    Builder.after(wait).insert(gpu.Fence())


def _arrive_after_copies(arrive: gpu.Arrive) -> int | None:
    """Converts the writes ahead of `arrive`, if any can be, and says how many more arrivals there now are."""
    fence, more = arrive.previous, WARP * gpu.warps_running(arrive)
    if not isinstance(fence, gpu.Fence):
        return None
    writes: list[gpu.Write] = []
    while isinstance(write := (writes[-1] if writes else fence).previous, gpu.Write):
        writes.append(write)
    converted = [write for write in writes if _make_asynchronous(write)]
    if not converted:
        return None
    Builder.ahead_of(fence).insert(gpu.ArriveAfterCopies(arrive.barriers, arrive.index))
    if converted == writes:
        more -= arrive.arrivals
        fence.erase()
        arrive.erase()
    return more


def _make_asynchronous(write: gpu.Write) -> bool:
    load = write.x.defined_by(Load)
    if (
        not load
        or load.window
        or (load.along, load.run) != (write.along, write.run)
        or descends(load, load.along)
        or load.run * write.x.dtype.bytes < 4
    ):
        return False
    assert isinstance(write.row, Symbol)
    assert isinstance(write.column, Symbol)
    Builder.ahead_of(write).insert(
        gpu.CopyAsync(
            load.buffer,
            load.offset,
            write.matrix,
            write.row,
            write.column,
            mask=load.bounds,
            along=load.along,
            run=load.run,
        )
    )
    write.erase()
    if not load.result.users:
        load.erase()
    return True
