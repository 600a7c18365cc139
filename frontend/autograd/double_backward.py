"""An error for differentiating a compiled backward pass.

torch raises one only where a saved tensor links the gradient to the inputs. Elsewhere it takes the gradient
for a constant, and a gradient penalty would silently add nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepwell.internals.autograd import retained_autograd_node
from stepwell.internals.tracing import BoxedCall


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "Stepwell does not support double backward: this gradient came from compiled code under "
            "create_graph=True. Run that part of the model in eager, such as with torch.compiler.disable."
        )


def _leaves_behind(edges: Sequence[tuple[Any, int]]) -> list[Tensor]:
    seen: dict[Any, None] = {}
    waiting = list(edges)
    while waiting:
        node, _ = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = None
            waiting += node.next_functions
    return [node.variable for node in seen if hasattr(node, "variable")]


def undifferentiable(
    gradients: Sequence[Any], edges: Sequence[tuple[Any, int]], tangents: Sequence[Any]
) -> tuple[Any, ...]:
    """The gradients that a node with these edges has computed, linked to all that they may depend on."""
    sources = [*_leaves_behind(edges), *tangents]
    link: Any = _Undifferentiable.apply
    return tuple(None if each is None else link(each, *sources) for each in gradients)


def _after_node(edges: Sequence[tuple[Any, int]], gradients: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Autograd runs a hook with gradients enabled only under `create_graph`."""
    return undifferentiable(gradients, edges, tangents) if torch.is_grad_enabled() else None


def refusing_double_backward(backward: BoxedCall) -> BoxedCall:
    """For a graph that AOTAutograd's wrappers run."""

    def run(arguments: list[Any]) -> Sequence[Any]:
        if (node := retained_autograd_node()) and __name__ not in node.metadata:
            node.metadata[__name__] = node.register_hook(partial(_after_node, node.next_functions))
        return backward(arguments)

    return run
