"""Taking tensor subclasses apart on each call, with no Python for each of them."""

from collections.abc import Sequence
from operator import attrgetter, call
from typing import Any

from stepwell.backends.runtime.picking import picker
from stepwell.internals.tensors import inner_paths


class Unwrapper:
    """Replaces each subclass by the tensors that it wraps. Guards keep it built as its example is."""

    def __init__(self, examples: Sequence[Any]) -> None:
        owners, order = list[int](), list[int]()
        self._getters: list[attrgetter[Any]] = []
        for position, example in enumerate(examples):
            paths, first = inner_paths(example), len(examples) + len(owners)
            order += range(first, first + len(paths)) if paths else [position]
            owners += [position] * len(paths)
            self._getters += map(attrgetter, paths)
        self._pick_owners, self._arrange = picker(owners), picker(order)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._arrange([*inputs, *map(call, self._getters, self._pick_owners(inputs))])
