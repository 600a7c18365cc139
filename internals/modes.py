"""Contexts that switch one of torch's global modes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

OperatorMode = TorchDispatchMode
"""The base of a context that sees each ATen operator, those of backward passes too."""

outside_tracing = _disable_current_modes
"""A context in which operators run on real tensors, and are not recorded."""

set_grad_enabled = torch._C._set_grad_enabled
"""The contexts of `torch.autograd` cost a small call a third of its time."""

without_autocast = torch._C._DisableAutocast
"""A context for ATen's part of a graph, whose casts are all explicit."""


@contextmanager
def seen_as_compiling() -> Iterator[None]:
    """Before 2.13, torch refuses other threads' compiled calls while FX traces, unless this flag is up.

    It is meant to reach those threads. From 2.13 on, Dynamo itself holds it up for the whole of a compile.
    """
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def traced_node(x: torch.Tensor) -> Node | None:
    """What computes `x` in the graph that is being recorded."""
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(x, mode.tracer, None)
    return slot.proxy.node if slot else None
