"""On a GPU, a scatter that adds many terms to each element adds them to several copies of its table.

Atomics sum in one serial run, whose error grows with its length. Eager's gradients of lookups keep partial
sums, and so do the copies. Fewer atomics then meet at one address, too.
"""

import math

from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Iota, Scatter
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Cast, Constant

LONGEST_RUN = 64
"""Of the terms for each element, on average."""


def spread_crowded_sums(func: Func) -> None:
    for op in func.body.find(Scatter):
        is_rounded = all(isinstance(user, Cast) and user.dtype.is_narrow for user in op.result.users)
        adds_floats = op.combiner is Combiner.ADD and op.x.dtype is DType.F32
        if not adds_floats or is_rounded or op.x.tensor.on_host:
            continue
        terms = func.hint(op.updates.tensor.numel) // max(func.hint(op.x.tensor.numel), 1)
        if terms > LONGEST_RUN:
            colliding = (dim for dim in range(len(op.domain)) if dim not in op.dims)
            dim = max(colliding, key=lambda dim: func.hint(op.domain[dim]), default=None)
            if dim is not None:
                copies = min(math.isqrt(terms), func.hint(op.domain[dim]))
                op.replace_with(_in_copies(op, dim, copies, GraphBuilder.ahead_of(op)))


def _in_copies(op: Scatter, dim: int, copies: int, b: GraphBuilder) -> Value:
    positions = b.emit(Iota(0, op.x.tensor.with_dtype(DType.I64).with_shape([op.domain[dim]])))
    copy = b.broadcast(b.along(b.apply("rem", positions, copies), dim, len(op.domain)), op.domain)
    zeros = b.broadcast(b.emit(Constant(0, op.x.tensor.with_shape(()))), (copies, *op.x.shape))
    sums = b.emit(Scatter(zeros, (copy, *op.indices), (None, *op.dims), op.updates, Combiner.ADD))
    return b.apply("add", op.x, b.sum(sums, 0, keepdim=False))
