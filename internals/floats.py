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
    kept = set()
    for node in graph.graph.nodes if constants else ():
        number, uses = node.meta.get("example_value"), {user.target for user in node.users} - _IGNORING
        if isinstance(number, torch.SymFloat) and uses and number.node.expr.free_symbols & constants:
            # torch 2.11 does not keep a float that reaches a tensor only through another float.
            if not (number.node.expr.is_Symbol and uses <= _ARITHMETIC):
                return set()
            kept.add(number.node.expr)
    return set(map(str, constants - kept))
