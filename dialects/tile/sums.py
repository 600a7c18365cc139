"""Sums across a vector's lanes that round only once.

The lanes hold the largest partial sums of a row. Where those cancel, what adding them rounds away is large
beside the result. This happens once in a row, so more digits cost little.
"""

import math

from stepwell.dialects.core.index import Symbol
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.dialects.tile.ops import Kernel, Reduce, width

_HIGHEST_CEILING = 2.0**1023
"""Above it, adding a term could overflow. Such terms, NaN and infinities are summed plainly."""


def round_sums_once(kernel: Kernel) -> None:
    for op in kernel.body.find(Reduce):
        crosses_lanes = any(axis.name in kernel.schedule.lanes for axis in op.over)
        if op.combiner is Combiner.ADD and op.x.dtype.is_float and crosses_lanes:
            add_up = _in_two_parts if op.x.dtype is DType.F64 else _in_float64
            op.replace_with(add_up(ScalarBuilder.ahead_of(op), op.x, op.over))


def _in_float64(b: ScalarBuilder, x: Value, over: tuple[Symbol, ...]) -> Value:
    return b.cast(b.emit(Reduce(Combiner.ADD, b.cast(x, DType.F64), over)), x.dtype)


def _in_two_parts(b: ScalarBuilder, x: Value, over: tuple[Symbol, ...]) -> Value:
    """Adding a number above any partial sum rounds the terms to one grid, on which their sum is exact."""
    largest = b.emit(Reduce(Combiner.MAX, b.apply("abs", x), over))
    ceiling = b.apply("mul", largest, 2 * math.prod(map(width, over)))
    on_grid = b.apply("sub", b.apply("add", x, ceiling), ceiling)
    coarse = b.apply("select", b.apply("lt", ceiling, _HIGHEST_CEILING), on_grid, 0)
    parts = (b.emit(Reduce(Combiner.ADD, part, over)) for part in (coarse, b.apply("sub", x, coarse)))
    return b.apply("add", *parts)
