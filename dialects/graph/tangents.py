"""Removing from a backward graph what depends only on gradients that are missing.

Eager never runs the backward formula of an output that the loss does not use. Running it on zeros would waste
time, and would give NaN wherever that output's derivative is not finite.
"""

from collections.abc import Collection

from stepwell.dialects.core.function import Return
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.rewriter import remove_dead_code
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.ops import Func, Materialize, Update
from stepwell.dialects.host.ops import is_in_memory
from stepwell.dialects.scalar.ops import Apply, Constant

Sources = frozenset[int]

_NEVER_MISSING = frozenset([-1])


def _is_sum(op: Op) -> bool:
    return isinstance(op, Apply) and op.function in ("add", "sub")


def tangent_sources(func: Func, tangents: Collection[int]) -> dict[Value, Sources]:
    """For each value that is computed from tangents, their positions among the arguments."""
    sources = {func.body.arguments[n]: frozenset([n]) for n in tangents}
    for op in func.body:
        found = [sources[operand] for operand in op.operands if operand in sources]
        if found:
            if _is_sum(op) and len(found) < len(op.operands):
                found.append(_NEVER_MISSING)  # A custom backward function need not be linear.
            sources |= dict.fromkeys(op.results, frozenset().union(*found))
    return sources


def is_missing(sources: Sources, missing: Sources) -> bool:
    return bool(sources) and sources <= missing


def _zeros_like(value: Value, b: GraphBuilder) -> Value:
    type = value.tensor
    zeros = b.emit(Constant(0, type.with_shape(type.shape)))
    return b.emit(Materialize(zeros, type)) if is_in_memory(type) else zeros


def drop_missing_tangents(func: Func, tangents: Collection[int], missing: Sources) -> None:
    """The function no longer reads those arguments, nor returns the buffers that need no others."""
    dead = {x for x, sources in tangent_sources(func, tangents).items() if is_missing(sources, missing)}
    for op in func.body:
        unneeded = [x for x in dict.fromkeys(op.operands) if x in dead]
        if not unneeded or (op.results and dead.issuperset(op.results)):
            continue
        if isinstance(op, Return):
            op.update(values=tuple(x for x in op.values if x not in dead))
        elif isinstance(op, Update) or not op.results:
            op.erase()
        elif _is_sum(op) and (live := _other_term(op, dead)):
            op.replace_with(live)
        else:
            for x in unneeded:
                _substitute_zeros(op, x, dead)
    for op in reversed(list(func.body)):
        if op.results and dead.issuperset(op.results) and not any(x.users for x in op.results):
            op.erase()
    remove_dead_code(func.body)


def _other_term(op: Op, dead: set[Value]) -> Value | None:
    assert isinstance(op, Apply)
    left, right = op.inputs
    term = left if right in dead else right if op.function == "add" else None
    return term if term and term.shape == op.result.shape else None


def _substitute_zeros(op: Op, x: Value, dead: set[Value]) -> None:
    """Only ATen can make a value that is opaque, so it does, from zeros."""
    if isinstance(x.type, Tensor):
        op.replace_operand(x, _zeros_like(x, GraphBuilder.ahead_of(op)))
    elif x.op:
        for operand in dead.intersection(x.op.operands):
            _substitute_zeros(x.op, operand, dead)
