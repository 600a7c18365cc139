"""Which Python floats are inputs of a graph with dynamic shapes.

Dynamo would make each one symbolic, and pay on every call for a tensor of it and for guards in Python.
A model has hundreds that never change. So for Stepwell, one that a module or a global holds starts as a
constant, and becomes symbolic once it changes, as all do without `dynamic=True`.

Of the symbolic ones, AOTAutograd keeps those that it can turn into tensors. For the others it has Dynamo
start again with constants.
"""

from typing import Any

from torch._dynamo import config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import GuardSource

from stepwell.internals.dynamo import is_tracing_for_stepwell

Restart = TensorifyScalarRestartAnalysis

_wrap_symfloat = VariableBuilder.wrap_symfloat


def _wrap_float(self: VariableBuilder, value: float) -> Any:
    if self.source.guard_source is GuardSource.LOCAL or not is_tracing_for_stepwell():
        return _wrap_symfloat(self, value)
    with config.patch(assume_static_by_default=True):
        return _wrap_symfloat(self, value)


# A backend has no hook that runs before Dynamo traces, and a restart would trace the model twice.
VariableBuilder.wrap_symfloat = _wrap_float  # type: ignore[method-assign]


def constant_floats() -> set[str]:
    """Their names, in Dynamo's own set."""
    return TensorifyState.force_specializations


def restart_with_constants(names: set[str]) -> None:
    """Unless Dynamo already takes them for constants."""
    if names - constant_floats():
        constant_floats().update(names)
        raise Restart
