"""The parts of an `autograd.Function` that AOTAutograd's own wrappers use."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch._aot_autograd.functional_utils import gen_alias_from_base

from stepwell.internals.boundary import OutputView


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python that prepares each argument for `vmap` and its kin."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def mark_constant(ctx: Any, outputs: Sequence[torch.Tensor]) -> None:
    """They have no gradient, and autograd makes up no zeros for one."""
    ctx.mark_non_differentiable(*outputs)
    ctx._materialize_non_diff_grads = False


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is to be retained."""
    ctx.maybe_clear_saved_tensors()


def view_again(base: torch.Tensor, like: torch.Tensor, view: OutputView) -> torch.Tensor:
    steps: Any = SimpleNamespace(sequence=view.steps) if view.steps is not None else None
    return gen_alias_from_base(base, like, view.requires_grad, steps, replay_views=True)


def retained_autograd_node() -> Any:
    """The node that autograd is running, if it keeps the graph, as `create_graph` does."""
    return torch._C._autograd._get_current_graph_task_keep_graph() and torch._C._current_autograd_node()
