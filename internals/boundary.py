"""What a traced graph leaves for its caller to do, as plain data.

The forward graph returns `[*assigned, *outputs, *bases, *saved tensors, *saved numbers]`. The backward graph
takes `[*saved numbers, *saved tensors, *tangents]`, and returns a gradient or None for each input.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OutputView:
    """An output that autograd must know to be a view, and which is therefore taken again from its base."""

    position: int
    of_input: bool
    base: int
    """Its position among the inputs, or else among the forward graph's results."""
    is_base: bool
    requires_grad: bool
    steps: Any
    """torch's record of the view operations."""

    @property
    def can_be_pickled(self) -> bool:
        """To pickle these two steps, torch reads their sizes through a dangling reference."""
        return not any(
            type(step).__name__.startswith(("_unsafe_view", "resize_")) for step in self.steps or ()
        )


@dataclass(frozen=True)
class Saving:
    """How a forward graph is joined to its backward graph."""

    results: int
    """How many of the forward graph's results come ahead of the saved tensors."""
    tensors: int
    watched_inputs: tuple[int, ...]
    """Those that a saved tensor shares memory with, so that changing them in place must be noticed."""
    watched_results: tuple[int, ...]
    constant_results: tuple[int, ...]
    """The tensors that have no gradient."""
    unreached_inputs: tuple[int, ...]
    """Those that require a gradient and get none, so that autograd should not go on to what made them."""
    views_of_results: tuple[int, ...]
    """The saved tensors that view a result. Undetached, each would form a cycle with its autograd node."""
    tangents: tuple[int, ...]
    """The results whose gradients the backward graph takes."""
    takes_missing_tangents: bool
    """Whether a tangent may be None. It may not if the backward graph has to read a size from it."""
    deterministic: bool


@dataclass(frozen=True)
class Assumptions:
    """What tracing took for granted about the memory of a graph's inputs, and Dynamo does not guard."""

    updated: tuple[int, ...] = ()
    """The inputs that the graph changes. Which others share their memory is part of the graph."""
    anchored: tuple[int, ...] = ()
    """The inputs whose storage it addresses from the start, so that their offsets are part of the graph."""
    is_flat: bool = True
    """If not, the positions count the inner tensors of lists and subclasses, and no numbers."""


@dataclass(frozen=True)
class Boundary:
    outputs: int
    updated: tuple[int, ...]
    """The inputs that the graph overwrites."""
    assigned: tuple[int, ...]
    """The inputs whose new values it returns, as autograd has to see them being copied."""
    views: tuple[OutputView, ...]
    dynamic_dims: dict[int, set[int]]
    """By output. Dynamo is told, so that the graph after a break is symbolic at once."""
    leaves_grad_enabled: bool | None
    saving: Saving | None
