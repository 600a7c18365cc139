"""Which Python floats stay inputs of a graph with dynamic shapes.

Dynamo makes each one symbolic. AOTAutograd keeps those that it can turn into tensors, and has Dynamo start
again with constants for the others. It decides that after tracing, which takes most of a first call.
"""

import operator

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch.utils._sympy.symbol import SymT, symbol_is_type

Restart = TensorifyScalarRestartAnalysis

_ARITHMETIC = {
    getattr(operator, prefix + name) for name in ("add", "sub", "mul", "truediv") for prefix in ("", "i")
}
_IGNORING = {operator.is_, operator.is_not, torch.nn.functional.embedding}
"""An embedding is handed its `norm_type`, and either makes it a constant or does not use it."""


def constant_floats() -> set[str]:
    """Their names, in Dynamo's own set."""
    return TensorifyState.force_specializations


def restart_with_constants(names: set[str]) -> None:
    """Unless Dynamo already takes them for constants."""
    if names - constant_floats():
        constant_floats().update(names)
        raise Restart


def foreseen_constants(graph: fx.GraphModule) -> set[str]:
    """The floats that tracing Dynamo's graph would make constants, or none if it cannot tell for them all."""
    context = TracingContext.try_get()
    sizes = context.fake_mode.shape_env if context and context.fake_mode else None
    constants = {each for each in (sizes.var_to_sources if sizes else ()) if symbol_is_type(each, SymT.FLOAT)}
    uses: dict[fx.Node, set[object]] = {}  # The functions that get a float, or one that follows from it.
    for node in reversed(graph.graph.nodes) if constants else ():
        if isinstance(number := node.meta.get("example_value"), torch.SymFloat):
            uses[node] = {use for user in node.users for use in uses.get(user, [user.target])} - _IGNORING
            if uses[node] and (symbols := number.node.expr.free_symbols):
                if not uses[node] <= _ARITHMETIC:
                    return set()
                constants -= symbols
    return set(map(str, constants))
