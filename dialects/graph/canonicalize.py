"""One spelling for each chain of views, with broadcasts as late as they can be.

A late broadcast keeps small things small: arithmetic on a bias is done once for the bias, and not once
for each element that it is added to. A constant is a scalar, broadcast if need be.
"""

from stepwell.dialects.core.index import Index, is_less, product
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.graph.builder import GraphBuilder, joint_shape, with_rank
from stepwell.dialects.graph.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, View
from stepwell.dialects.scalar import passes as scalar
from stepwell.dialects.scalar.ops import (
    Apply,
    Bitcast,
    Cast,
    Check,
    Constant,
    Elementwise,
    IndexValue,
    constant_of,
)

canonicalize = Rules(GraphBuilder)

# Folding and moving broadcasts make work for each other, so they share one walk.
canonicalize.rule(Apply, Cast, Bitcast)(scalar.fold_constants)
canonicalize.rule(Apply)(scalar.drop_neutral_operand)
canonicalize.rule(Cast)(scalar.skip_exact_cast)
canonicalize.rule(IndexValue)(scalar.fold_index)


def before_broadcast(value: Value) -> Value:
    broadcast = value.defined_by(Broadcast)
    return broadcast.x if broadcast else value


def uniform_constant(value: Value) -> int | float | None:
    """The number that every element of `value` is, if there is one."""
    return constant_of(before_broadcast(value))


def _repeat(op: Op, b: GraphBuilder, operands: dict[Value, Value]) -> Value:
    return b.emit(op.clone(operands))


@canonicalize.rule(Constant)
def shrink_constant(op: Constant, b: GraphBuilder) -> Value | None:
    result = op.result
    return b.broadcast(b.constant(op.value, result.dtype, result), result.shape) if result.rank else None


@canonicalize.rule(Check)
def drop_passing_check(op: Check, b: GraphBuilder) -> tuple[()] | None:
    return () if uniform_constant(op.condition) else None


@canonicalize.rule(Apply)
def fold_select(op: Apply, b: GraphBuilder) -> Value | None:
    if op.function == "select" and (condition := constant_of(op.inputs[0])) is not None:
        return b.broadcast(op.inputs[1 if condition else 2], op.result.shape)
    return None


@canonicalize.rule(Apply, Cast, Bitcast)
def compute_before_broadcast(op: Elementwise, b: GraphBuilder) -> Value | None:
    cores = {operand: before_broadcast(operand) for operand in op.operands}
    shape = joint_shape(core.shape for core in cores.values())
    if shape == op.result.shape and all(core.rank or core is operand for operand, core in cores.items()):
        return None
    smaller = {operand: b.broadcast(core, shape) if core.rank else core for operand, core in cores.items()}
    return b.broadcast(_repeat(op, b, smaller), op.result.shape)


@canonicalize.rule(Cast)
def round_before_reshape(op: Cast, b: GraphBuilder) -> Value | None:
    """Autocast rounds a linear layer's input after flattening it. In its first shape, it joins a norm."""
    reshape = op.x.defined_by(Reshape)
    if reshape and reshape.x.defined_by(Apply) and op.dtype.bytes < op.x.dtype.bytes:
        return b.reshape(_repeat(op, b, {op.x: reshape.x}), op.result.shape)
    return None


@canonicalize.rule(Reshape, Broadcast)
def drop_same_shape(op: View, b: GraphBuilder) -> Value | None:
    return op.x if op.x.shape == op.result.shape else None


@canonicalize.rule(Transpose, Reshape, Broadcast, Slice)
def view_of_scalar(op: View, b: GraphBuilder) -> Value | None:
    core = before_broadcast(op.x)
    if core.rank or (core is op.x and isinstance(op, Broadcast)):
        return None
    return b.broadcast(core, op.result.shape)


@canonicalize.rule(Broadcast)
def merge_broadcasts(op: Broadcast, b: GraphBuilder) -> Value | None:
    """A reshape that only adds leading ones is a broadcast too."""
    inner = op.x.op
    if isinstance(inner, Broadcast) or (
        isinstance(inner, Reshape) and with_rank(inner.x.shape, op.x.rank) == op.x.shape
    ):
        return b.broadcast(inner.x, op.result.shape)
    return None


@canonicalize.rule(Transpose)
def simplify_transpose(op: Transpose, b: GraphBuilder) -> Value | None:
    if inner := op.x.defined_by(Transpose):
        return b.transpose(inner.x, [inner.perm[dim] for dim in op.perm])
    moved = [dim for dim in op.perm if op.x.shape[dim] != 1]
    if moved == sorted(moved):
        return b.reshape(op.x, op.result.shape)
    if broadcast := op.x.defined_by(Broadcast):
        core = b.reshape(broadcast.x, with_rank(broadcast.x.shape, op.x.rank))
        return b.broadcast(b.transpose(core, op.perm), op.result.shape)
    return None


@canonicalize.rule(Reshape)
def merge_reshapes(op: Reshape, b: GraphBuilder) -> Value | None:
    inner = op.x.defined_by(Reshape)
    return b.reshape(inner.x, op.result.shape) if inner else None


@canonicalize.rule(Reshape)
def reshape_before_broadcast(op: Reshape, b: GraphBuilder) -> Value | None:
    """Possible when no dimension of the result mixes repeated elements with distinct ones."""
    broadcast = op.x.defined_by(Broadcast)
    if broadcast is None:
        return None
    runs: list[tuple[bool, Index]] = []
    for size, own in zip(op.x.shape, with_rank(broadcast.x.shape, op.x.rank), strict=True):
        if size != 1:
            repeats = own == 1
            runs.append((repeats, size * (runs.pop()[1] if runs and runs[-1][0] == repeats else 1)))
    core: list[Index] = []
    covered: Index = 1
    for size in op.result.shape:
        if size != 1 and not runs:
            return None
        core.append(1 if size == 1 or runs[0][0] else size)
        covered *= size
        if runs and covered == runs[0][1]:
            runs, covered = runs[1:], 1
    return None if runs else b.broadcast(b.reshape(broadcast.x, core), op.result.shape)


@canonicalize.rule(Slice)
def simplify_slice(op: Slice, b: GraphBuilder) -> Value | None:
    size = op.x.shape[op.dim]
    if size == 1 and product(op.shape) == 1:
        return b.reshape(op.x, op.result.shape)
    if (op.start, op.shape, op.steps) == (0, (size,), (1,)):
        return op.x
    inner = op.x.defined_by(Slice)
    if inner and inner.dim == op.dim and len(inner.shape) == 1:
        (step,) = inner.steps
        steps = tuple(step * outer for outer in op.steps)
        return b.emit(Slice(inner.x, op.dim, inner.start + step * op.start, op.shape, steps))
    return None


@canonicalize.rule(Slice)
def slice_before_broadcast(op: Slice, b: GraphBuilder) -> Value | None:
    broadcast = op.x.defined_by(Broadcast)
    if broadcast is None:
        return None
    shape = with_rank(broadcast.x.shape, op.x.rank)
    if shape[op.dim] == 1:
        core = b.reshape(broadcast.x, shape[: op.dim] + (1,) * len(op.shape) + shape[op.dim + 1 :])
    else:
        core = _repeat(op, b, {op.x: b.reshape(broadcast.x, shape)})
    return b.broadcast(core, op.result.shape)


@canonicalize.rule(Slice)
def slice_one_part(op: Slice, b: GraphBuilder) -> Value | None:
    """A slice that stays inside what was padded, or inside one part of a concatenation, reads just that."""
    inner = op.x.op
    if not isinstance(inner, Pad | Concat) or inner.dim != op.dim or op.steps not in ((), (1,)):
        return None
    if isinstance(inner, Pad) and inner.step != 1:
        return None
    parts, start = ((inner.x,), inner.start) if isinstance(inner, Pad) else (inner.parts, 0)
    for part in parts:
        end = start + part.shape[op.dim]
        if is_less(start, op.start + 1) and is_less(op.start + product(op.shape), end + 1):
            return b.emit(Slice(part, op.dim, op.start - start, op.shape, op.steps))
        start = end
    return None
