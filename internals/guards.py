"""A guard that Dynamo lacks before torch 2.13.

It skips the guards on a dict's tensors while they are the same objects, and so misses `model.half()` or any
other assignment to `.data`. Turning that off would double a model's time on the host.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource, LocalSource
from torch._guards import Guard

from stepwell.internals.dynamo import traced_frame
from stepwell.internals.tensors import matcher

_IS_GUARDED = "stepwell_guards_weights"
"""Marks a frame, as DDP compiles several graphs for one."""


def _layout(x: torch.Tensor) -> object:
    return x.dtype, x.device, x.shape, x.stride(), x.requires_grad


class _Unchanged:
    """Whether those of some tensors that are still alive lie in memory as they did."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._layouts = [(weakref.ref(x), _layout(x)) for x in tensors]
        self._native: tuple[Callable[..., bool], list[weakref.ref[torch.Tensor]]] = (lambda: False, [])

    def __call__(self, frame_locals: object) -> bool:
        matches, references = self._native
        if matches(*[reference() for reference in references]):
            return True
        alive = [(x, layout) for reference, layout in self._layouts if (x := reference()) is not None]
        if any(_layout(x) != layout for x, layout in alive):
            return False
        tensors = [x for x, _ in alive]
        self._native = matcher(tensors), list(map(weakref.ref, tensors))
        return True


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested


def guard_weights_too() -> None:
    """For the frame that is being compiled, if there is one."""
    if torch.__version__ >= "2.13" or (frame := traced_frame()) is None:
        return
    held: Iterable[Any] = (
        each.example for each in frame.graphargs if not isinstance(each.source, LocalSource)
    )
    if hasattr(frame, _IS_GUARDED) or not (tensors := {id(x): x for x in held if _is_plain(x)}):
        return
    setattr(frame, _IS_GUARDED, True)
    unchanged = _Unchanged(tensors.values())

    def weights_unchanged(builder: Any, guard: Guard) -> None:
        reason = "a weight's dtype, device, sizes, strides or requires_grad changed"
        builder.guard_manager.root.add_epilogue_lambda_guard(unchanged, [reason], None)

    install_guard(Guard(GlobalStateSource(), weights_unchanged))
