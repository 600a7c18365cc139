"""Unrolling: a product takes several steps in one turn of its loop, which then counts and branches less."""

from stepwell.dialects.core.index import highest, is_multiple
from stepwell.dialects.core.ir import Yield
from stepwell.dialects.cpu.split_ranges import piece_of
from stepwell.dialects.tile.ops import Dot, For, Kernel, Load
from stepwell.dialects.tile.unrolling import unrolled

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
    turns = unrolled(loop, STEPS_IN_A_TURN, kernel.names)
    sums, done = turns.results, STEPS_IN_A_TURN * turns.counter.size
    if (rest := loop.counter.size % STEPS_IN_A_TURN) != 0:
        sums = piece_of(kernel, loop, done, rest, sums).results
    loop.replace_with(*sums)
