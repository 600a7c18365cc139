"""Where each position along an axis of a tile is held.

A layout writes the position in mixed radix, major digit first. Each digit counts through registers,
threads or vector lanes. A tile is laid out as its axes are, so two tiles that share an axis agree on it
and no layout is ever converted. Threads that no digit tells apart hold copies.
"""

import itertools
import math
import operator
from collections.abc import Iterable
from enum import Enum
from functools import reduce
from typing import NamedTuple, TypeAlias

from stepwell.dialects.core.index import Index, total

WARP = 32


class Unit(Enum):
    REGISTER = "register"
    THREAD = "thread"
    LANE = "lane"


class Digit(NamedTuple):
    unit: Unit
    size: int
    stride: int
    """A thread digit is `thread // stride % size`. Both are powers of two, apart from the size of a
    digit that counts all of a role's warps."""


Layout: TypeAlias = tuple[Digit, ...]


def registers(size: int) -> Digit:
    return Digit(Unit.REGISTER, size, 1)


def threads(size: int, stride: int) -> Digit:
    return Digit(Unit.THREAD, size, stride)


def lanes(size: int) -> Digit:
    return Digit(Unit.LANE, size, 1)


def layout_of(*digits: Digit) -> Layout:
    return tuple(digit for digit in digits if digit.size > 1)


def extent(layout: Layout) -> int:
    return math.prod(digit.size for digit in layout)


def _weighted(layout: Layout, unit: Unit) -> list[tuple[Digit, int]]:
    return [(digit, extent(layout[n + 1 :])) for n, digit in enumerate(layout) if digit.unit is unit]


def register_positions(layout: Layout) -> list[int]:
    """The positions that thread 0 holds, in order. With lanes, the first position of each vector."""
    steps = (range(0, digit.size * weight, weight) for digit, weight in _weighted(layout, Unit.REGISTER))
    return [sum(parts) for parts in itertools.product(*steps)]


def thread_position(layout: Layout, thread: Index) -> Index:
    """What a thread adds to each of `register_positions`."""
    return total(
        thread // digit.stride % digit.size * weight for digit, weight in _weighted(layout, Unit.THREAD)
    )


def thread_bits(layouts: Iterable[Layout]) -> int:
    """The bits of the thread number that these layouts use."""
    digits = (digit for layout in layouts for digit in layout if digit.unit is Unit.THREAD)
    return reduce(operator.or_, (bits_below(digit.size) * digit.stride for digit in digits), 0)


def bits_below(count: int) -> int:
    """The bits that the numbers below `count` use."""
    return (1 << (count - 1).bit_length()) - 1


def run_length(layout: Layout) -> int:
    """How many neighbouring positions one thread holds."""
    return layout[-1].size if layout and layout[-1].unit is not Unit.THREAD else 1


def lane_count(layout: Layout) -> int:
    return layout[-1].size if layout and layout[-1].unit is Unit.LANE else 1
