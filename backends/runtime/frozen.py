"""The buffers that a program computes from frozen weights, and keeps until those change."""

import weakref
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepwell.internals.tensors import version_of


class _Entry(NamedTuple):
    addresses: list[int]
    have_versions: list[bool]
    versions: list[int]
    buffers: list[Any]


class KeptBuffers:
    """Dynamo reuses a graph for other instances of a model, so each set of weights has its own buffers."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def find(self, weights: Sequence[Any]) -> list[Any] | None:
        """Weights that have moved may have been replaced through `.data`, so they count as changed."""
        entry = self._entries.get(tuple(map(id, weights)))
        if entry is None or entry.addresses != list(map(torch.Tensor.data_ptr, weights)):
            return None
        versions = list(map(version_of, compress(weights, entry.have_versions)))
        return entry.buffers if versions == entry.versions else None

    def remember(self, weights: Sequence[Any], buffers: list[Any]) -> None:
        if device := next((buffer.device for buffer in buffers if buffer.is_cuda), None):
            if torch.cuda.is_current_stream_capturing():
                return  # nothing has been computed yet
            torch.cuda.current_stream(device).synchronize()  # a later call may use another stream
        key = tuple(map(id, weights))
        if key not in self._entries:
            for weight in weights:
                weakref.finalize(weight, _forget, weakref.ref(self), key)
        have_versions = [not weight.is_inference() for weight in weights]
        versions = list(map(version_of, compress(weights, have_versions)))
        addresses = list(map(torch.Tensor.data_ptr, weights))
        self._entries[key] = _Entry(addresses, have_versions, versions, buffers)
        if any(isinstance(weight, torch.nn.Parameter) for weight in weights):
            _told_of_fused_steps().add(self)

    def outdate(self, changed: set[int]) -> None:
        """Have the next call fold again, if it takes a weight with one of these ids."""
        for key, entry in list(self._entries.items()):
            if not changed.isdisjoint(key):
                entry.addresses.clear()


def _forget(owner: "weakref.ref[KeptBuffers]", key: tuple[int, ...]) -> None:
    if kept := owner():
        kept._entries.pop(key, None)


@cache
def _told_of_fused_steps() -> "weakref.WeakSet[KeptBuffers]":
    """torch's fused optimizers update their parameters without moving the version counters."""
    listeners = weakref.WeakSet[KeptBuffers]()

    def tell(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        changed = {id(p) for group in optimizer.param_groups if group.get("fused") for p in group["params"]}
        for kept in list(listeners):
            kept.outdate(changed)

    register_optimizer_step_post_hook(torch.compiler.disable(tell))
    return listeners
