"""Memory for a segment's temporary buffers.

malloc hands a large block back to the system, which must then clear and map its pages again on each call.
"""

from contextlib import suppress
from weakref import WeakValueDictionary

import torch

from stepwell.backends.runtime.huge_pages import allocate_large
from stepwell.internals.tensors import ALLOCATORS

SMALLEST_KEPT, LARGEST_KEPT = 4 << 20, 512 << 20


class Arenas:
    """Keeps one large arena between calls. Threads may share it, since a list's `pop` is atomic."""

    def __init__(self) -> None:
        self.spare: list[torch.Tensor] = []

    def take(self, shape: tuple[int]) -> torch.Tensor:
        if shape[0] >= SMALLEST_KEPT:
            with suppress(IndexError):
                if (arena := self.spare.pop()).numel() >= shape[0]:
                    return arena
                del arena
            return allocate_large(shape, (1,), torch.uint8)
        return ALLOCATORS["cpu"](shape, (1,), torch.uint8)

    def give_back(self, arena: torch.Tensor) -> None:
        if SMALLEST_KEPT <= arena.numel() <= LARGEST_KEPT:
            self.spare = [arena]


_in_use: WeakValueDictionary[None, Arenas] = WeakValueDictionary()


def shared_arenas() -> Arenas:
    """The same for all segments, and freed with the last of them."""
    return _in_use.setdefault(None, Arenas())
