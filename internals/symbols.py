"""Symbolic numbers, and the guards on them."""

from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from stepwell.internals.tensors import dynamo_example_of

SymbolicNumber = torch.SymInt | torch.SymFloat | torch.SymBool


def expression_of(number: Any) -> Any:
    """The sympy expression behind a symbolic number, or else the number itself."""
    return number.node.expr if isinstance(number, SymbolicNumber) else number


def is_ragged(number: Any) -> bool:
    """Whether it stands for the lengths of a jagged tensor's rows, and so for no one number."""
    return isinstance(number, torch.SymInt) and bool(number.node.is_nested_int())


def traced_value(number: torch.SymInt) -> int | None:
    """What the number was when traced, unless it depends on data or is ragged."""
    hint = None if is_ragged(number) else number.node.hint
    return None if hint is None else int(hint)


def lower_bound(expression: Any, witness: torch.SymInt) -> Any:
    """What the guards promise about `expression`, whose symbols were traced together with `witness`."""
    return witness.node.shape_env.bound_sympy(expression).lower


def depends_on_data(examples: Any) -> bool:
    """Whether a size of one of these tensors does."""
    return bool(free_unbacked_symbols(examples))


def surely_holds(condition: bool | torch.SymBool) -> bool:
    """It adds no guard."""
    return statically_known_true(condition)


def are_surely_equal(first: Any, second: Any) -> bool:
    """Of numbers or shapes. It adds no guard."""
    return statically_known_true(sym_eq(first, second))


class SizeGuards:
    """What is known about a graph's symbolic sizes, as an expression that outlives the process."""

    def __init__(self, graph: fx.GraphModule) -> None:
        examples = [dynamo_example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        self.sizes = [example for example in examples if isinstance(example, torch.SymInt)]
        self.symbols = {size.node.expr for size in self.sizes if size.node.expr.is_Symbol}
        self.is_closed = set(free_symbols([each for each in examples if each is not None])) <= self.symbols
        numbers = (dynamo_example_of(node) for node in graph.graph.nodes)
        self.floats = set(free_symbols([number for number in numbers if isinstance(number, torch.SymFloat)]))
        self.shapes: Any = getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)
        self.earlier = len(self.shapes.guards) if self.shapes else 0

    def expression(self) -> str | None:
        """Call this after tracing. None if it may have relied on a float, or on a size that is no input."""
        if not (self.shapes and self.is_closed):
            return None
        for position, guard in enumerate(self.shapes.guards):
            others = guard.expr.free_symbols - self.symbols
            if others if position >= self.earlier else others & self.floats:
                return None
        pruned = self.shapes.get_pruned_guards(self.sizes)
        return self.shapes.produce_guards_expression(self.sizes, guards=pruned) or "True"

    def install(self, expression: str) -> bool:
        """Evaluating it on the symbolic sizes makes Dynamo guard on every part."""
        return bool(self.shapes and self.shapes.evaluate_guards_expression(expression, self.sizes))
