"""Sorting small integers in a narrower dtype, which takes fewer passes.

Keys are often positions, such as the experts that a top-k chose, and torch gives those as int64.
"""

import math

from stepwell.dialects.core.index import highest
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import SIGNED, DType
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Gather, Iota, View
from stepwell.dialects.graph.sorting.ops import ArgSort
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Apply, Cast, Constant

DEEPEST = 8
"""Positions are seldom more than a few views and gathers away from where they were masked or counted."""


def shorten_keys(op: ArgSort) -> None:
    greatest = _greatest(op.keys, DEEPEST)
    fitting = [dtype for dtype in SIGNED.values() if greatest <= Combiner.MIN.identity(dtype)]
    dtype = min([*fitting, op.keys.dtype], key=lambda dtype: dtype.bytes)
    op.update(keys=GraphBuilder.ahead_of(op).cast(op.keys, dtype))


def _greatest(x: Value, depth: int) -> float:
    """A bound on the elements, as far as the ops that made them show that none is negative."""
    if depth == 0 or x.dtype.is_float or x.dtype is DType.BOOL:
        return math.inf
    bound = math.inf
    match x.op:
        case Constant(value) if value >= 0:
            bound = value
        case Iota(dim):
            bound = highest(x.shape[dim]) - 1
        case ArgSort():
            bound = highest(x.shape[-1]) - 1
        case View(source) | Gather(source) | Cast(source):
            bound = _greatest(source, depth - 1)
        case Apply(inputs, "and"):
            bound = min(_greatest(operand, depth - 1) for operand in inputs)
    return bound if bound <= Combiner.MIN.identity(x.dtype) else math.inf
