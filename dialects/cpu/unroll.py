"""Unrolling: a product takes several steps in one turn of its loop, which then counts and branches less."""

from stepwell.dialects.core.index import fresh_symbol, highest, is_multiple
from stepwell.dialects.core.ir import Block, Builder, Value, Yield, yielded
from stepwell.dialects.cpu.split_ranges import piece_of
from stepwell.dialects.tile.ops import Dot, For, Kernel, Load

STEPS_IN_A_TURN = 4
WORTH_A_REST = 16
"""From so many steps on, a second loop takes those that fill no turn."""


def _is_product_loop(loop: For) -> bool:
    """Whether it only loads factors, and adds their product to a sum."""
    return [type(op) for op in loop.body if not isinstance(op, Load)] == [Dot, Yield]


def unroll_products(kernel: Kernel) -> None:
    for loop in filter(_is_product_loop, kernel.body.find(For)):
        if is_multiple(loop.counter.size, STEPS_IN_A_TURN) or highest(loop.counter.size) >= WORTH_A_REST:
            _unroll(kernel, loop)


def _unroll(kernel: Kernel, loop: For) -> None:
    turn = fresh_symbol(f"{loop.counter}_turn", loop.counter.size // STEPS_IN_A_TURN, kernel.names)
    body = Block(value.type for value in loop.initial)
    sums = tuple(body.arguments)
    for step in range(STEPS_IN_A_TURN):
        values: dict[Value, Value] = dict(zip(loop.body.arguments, sums, strict=True))
        for op in list(loop.body)[:-1]:
            body.insert(op.clone(values, {loop.counter: STEPS_IN_A_TURN * turn + step}))
        sums = tuple(values[x] for x in yielded(loop.body))
    body.insert(Yield(sums))
    sums, done = (
        Builder.ahead_of(loop).insert(For(turn, body, loop.initial)).results,
        STEPS_IN_A_TURN * turn.size,
    )
    if (rest := loop.counter.size % STEPS_IN_A_TURN) != 0:
        sums = piece_of(kernel, loop, done, rest, sums).results
    loop.replace_with(*sums)
