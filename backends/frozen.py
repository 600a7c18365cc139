"""The buffers that a program computes once from frozen weights."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch


class KeptBuffers:
    """Dynamo reuses a graph for other instances of a model, so each set of weights has its own buffers."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[list[int], list[Any]]] = {}

    def find(self, weights: Sequence[Any]) -> list[Any] | None:
        """Weights that have moved may have been replaced through `.data`, so they count as new."""
        addresses, buffers = self._entries.get(tuple(map(id, weights)), (None, None))
        return buffers if addresses == list(map(torch.Tensor.data_ptr, weights)) else None

    def remember(self, weights: Sequence[Any], buffers: list[Any]) -> None:
        if device := next((buffer.device for buffer in buffers if buffer.is_cuda), None):
            if torch.cuda.is_current_stream_capturing():
                return  # nothing has been computed yet
            torch.cuda.current_stream(device).synchronize()  # a later call may use another stream
        key = tuple(map(id, weights))
        if key not in self._entries:
            for weight in weights:
                weakref.finalize(weight, _forget, weakref.ref(self), key)
        self._entries[key] = list(map(torch.Tensor.data_ptr, weights)), buffers


def _forget(owner: "weakref.ref[KeptBuffers]", key: tuple[int, ...]) -> None:
    if kept := owner():
        kept._entries.pop(key, None)
