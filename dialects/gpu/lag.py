"""Keeping the tensor cores busy while a chain works between its products.

`lag-products` starts a step's last products one step late, together with the next step's first ones, so
that they run beside that step's arithmetic. `take-turns` lets one warpgroup at a time start its products,
so that the others do their arithmetic meanwhile.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, lowest, maximum, minimum
from stepwell.dialects.core.ir import Block, Builder, Op, Value, Yield, yielded
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.registers import registers_of
from stepwell.dialects.targets.gpu import WARPGROUP
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.ops import For, Kernel, Shared
from stepwell.dialects.tile.passes import simplify
from stepwell.dialects.tile.unrolling import renamed_clone


def lag_products(kernel: Kernel) -> None:
    if not kernel.schedule.lag:
        return
    with declining(kernel, "lag"):
        loops = [loop for loop in kernel.body.find(For) if _last_products(loop)]
        if not loops or not kernel.body.find(gpu.Role):
            raise Declined("no loop that a producer feeds ends in products of what its first ones gave")
        producer = max(kernel.body.find(gpu.Role), key=lambda role: role.first_warp)
        if registers_of(kernel.schedule, producer.warps).consumer < (kernel.schedule.registers or 0):
            raise Declined("the consumers cannot get the registers that the schedule gives them")
        _Rotation(loops[-1], kernel.names).replace_loop()
        simplify(kernel)


def _last_products(loop: For) -> list[gpu.Wgmma]:
    """Those that take an operand from registers and only add to what the loop carries, behind all others."""
    products = [op for op in loop.body if isinstance(op, gpu.Wgmma)]

    def only_accumulates(product: gpu.Wgmma) -> bool:
        users = [user for result in product.result.users for user in result.result.users]
        return not isinstance(product.a.type, Shared) and users == [loop.body.last]

    last = [product for product in products if only_accumulates(product)]
    return last if last != products and last == products[len(products) - len(last) :] else []


def _up_to_last_product(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    end = 1 + max(n for n, op in enumerate(ops) if isinstance(op, gpu.Wgmma))
    return ops[:end], ops[end:]


class _Rotation:
    """Splits a loop's body into its early and its late part, and pairs each with the other's next step."""

    def __init__(self, loop: For, names: set[str]) -> None:
        self.loop, self.names, products = loop, names, _last_products(loop)
        ops = [op for op in loop.body if not isinstance(op, Yield)]
        late: set[Op | None] = {op for p in products for op in (p.accumulator.op, p, *p.result.users)}
        late.update(op for op in ops[ops.index(products[0]) :] if isinstance(op, gpu.Arrive))
        slots = {p.b.op for p in products if p.b.op in ops}
        turns = {symbol for op in (*slots, *late) if op for symbol in op.symbols}
        counts = {op.symbol: op for op in ops if isinstance(op, gpu.Count) and op.symbol in turns}
        if any(op.symbol.limit == 2 for op in ops if isinstance(op, gpu.Count)):
            raise Declined("a ring has only one slot")
        early = (op for op in ops if op not in late)
        early_turns = {
            s for op in early for x in op.operands if isinstance(x.op, gpu.Slot) for s in x.op.symbols
        }
        own = counts.keys() - early_turns
        late.update(op for op in ops if isinstance(op, gpu.Count | gpu.Slot | gpu.Wait) and op.symbols & own)
        self.early = [op for op in ops if op not in late]
        self.late = [op for op in ops if op in late or op in slots or op in counts.values()]
        self.waits: list[Op] = [op for op in ops if isinstance(op, gpu.Wait) and op.symbols & counts.keys()]
        self.counters = [count.counter for turn, count in counts.items() if turn not in own]
        """Of the rings that both parts read. The late part counts their turns by itself."""

        carried = dict(zip(loop.body.arguments, yielded(loop.body), strict=True))
        self.sums = {argument: x for argument, x in carried.items() if x.op in late}
        self.state = {argument: x for argument, x in carried.items() if x.op not in late}
        given = (x for op in self.late for x in op.operands if x.op not in self.late)
        self.passed = [x for x in dict.fromkeys(given) if x in carried or x.op in ops]
        """What the early part of a step leaves to its late part."""
        self.waiting = _dependent(self.early, [*self.sums, *(product.a for product in products)])
        if self.waiting.intersection(_up_to_last_product(self.early)[0]):
            raise Declined("a step's first products need the sums of the step before")

    def replace_loop(self) -> None:
        loop, b = self.loop, Builder.ahead_of(self.loop)
        self.second_counters = {x: Builder.after(x.op).emit(gpu.Counter()) for x in self.counters if x.op}
        if lowest(loop.counter.size) > 0:
            loop.replace_with(*self._all_steps(b, loop.initial))
            return
        body = Block(x.type for x in loop.initial)
        body.insert(Yield(self._all_steps(Builder(body), body.arguments)))
        once = fresh_symbol("any_step", minimum(loop.counter.size, 1), self.names)
        loop.replace_with(*b.insert(For(once, body, loop.initial)).results)

    def _all_steps(self, b: Builder, initial: Sequence[Value]) -> tuple[Value, ...]:
        loop, count = self.loop, len(self.state)
        first = dict(zip(loop.body.arguments, initial, strict=True))
        self._clone(b, self.early, first, {loop.counter: 0})
        starts = self._carried(first)
        step = fresh_symbol(loop.counter.name, maximum(loop.counter.size - 1, 0), self.names)
        body = Block(x.type for x in starts)
        self._step(Builder(body), step, body.arguments[:count], body.arguments[count:])
        results = b.insert(For(step, body, starts)).results
        last = self._late_values(results[count:])
        self._clone(b, self.late, last, {})
        finals = dict(zip(self.state, results, strict=False)) | {a: last[x] for a, x in self.sums.items()}
        return tuple(finals[argument] for argument in loop.body.arguments)

    def _step(self, b: Builder, step: Symbol, state: Sequence[Value], passed: Sequence[Value]) -> None:
        early = dict(zip(self.state, state, strict=True)), dict[Symbol, Index]({self.loop.counter: step + 1})
        late = self._late_values(passed), dict[Symbol, Index]()
        (start_early, work), (start_late, finish_late) = map(_up_to_last_product, (self.early, self.late))
        self._clone(b, start_early, *early)
        self._clone(b, start_late, *late)
        self._clone(b, [op for op in work if op not in self.waiting], *early)
        # The assembler moves the wait for a product to the top of its basic block, ahead of the arithmetic.
        # Waiting for a slot that is still full costs nothing, and ends that block.
        self._clone(b, self.waits[-1:], *late)
        self._clone(b, finish_late, *late)
        early[0].update({argument: late[0][x] for argument, x in self.sums.items()})
        self._clone(b, [op for op in work if op in self.waiting], *early)
        b.insert(Yield(self._carried(early[0])))

    def _carried(self, values: dict[Value, Value]) -> tuple[Value, ...]:
        return tuple(values.get(x, x) for x in (*self.state.values(), *self.passed))

    def _late_values(self, passed: Sequence[Value]) -> dict[Value, Value]:
        return dict(zip(self.passed, passed, strict=True)) | self.second_counters

    def _clone(
        self, b: Builder, ops: list[Op], values: dict[Value, Value], symbols: dict[Symbol, Index]
    ) -> None:
        for op in ops:
            b.insert(renamed_clone(op, values, symbols, self.names))


def _dependent(ops: Iterable[Op], values: Iterable[Value]) -> set[Op]:
    """The ops that write or read the registers of these values, which a product may still be using."""
    busy, found = set(values), set[Op]()
    for op in ops:
        inner = (op, *(op.region.walk() if op.region else ()))
        if any(x in busy for each in inner for x in (*each.operands, *each.results)):
            found.add(op)
            busy.update(op.results)
    return found


def wait_selectively(kernel: Kernel) -> None:
    """Let the wait for a product leave those that started after it in flight."""
    for result in kernel.body.find(gpu.WgmmaResult):
        result.in_flight = result.later_products


def take_turns(kernel: Kernel) -> None:
    if not kernel.schedule.take_turns:
        return
    with declining(kernel, "take_turns"):
        loops = [loop for loop in kernel.body.find(For) if _runs(loop.body) and not _has_inner_products(loop)]
        if not loops or kernel.schedule.warps < 2 * WARPGROUP:
            raise Declined("no loop has products of several warpgroups")
        for run in _runs(loops[-1].body):
            Builder.ahead_of(run[0]).insert(gpu.TakeTurn())
            Builder.after(run[-1]).insert(gpu.PassTurn())
        outermost = [op for op in (loops[-1], *loops[-1].ancestors()) if isinstance(op, For)][-1]
        Builder.ahead_of(outermost).insert(gpu.PassTurn(opens=True))


def _has_inner_products(loop: For) -> bool:
    return any(product.parent is not loop.body for product in loop.body.find(gpu.Wgmma))


def _runs(block: Block) -> list[list[Op]]:
    """The products that start together. No slot is freed between them, so a turn never waits for the next."""
    ops = (
        op for op in block if isinstance(op, gpu.Wgmma | gpu.WgmmaResult | gpu.Arrive | gpu.FirstWarp | For)
    )
    return [list(run) for starts, run in groupby(ops, lambda op: isinstance(op, gpu.Wgmma)) if starts]
