"""Evaluating scalar code at many points at once, which the loop and tile interpreters share.

Each axis owns one dimension of every array, so NumPy's broadcasting is broadcasting by name.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import Symbol, evaluate


class KernelMisbehaved(StepwellError):
    """An interpreter saw a kernel do something that would go wrong on a machine."""


class Space:
    def __init__(self, axes: Iterable[Symbol], sizes: Mapping[Symbol, int]) -> None:
        self.dims = {axis: dim for dim, axis in enumerate(dict.fromkeys(axes))}
        self.extents = {axis: int(evaluate(axis.size, sizes)) for axis in self.dims}
        self.coordinates = {
            axis: np.arange(n).reshape(self.shape([axis])) for axis, n in self.extents.items()
        }

    def shape(self, axes: Iterable[Symbol]) -> list[int]:
        present = set(axes)
        return [extent if axis in present else 1 for axis, extent in self.extents.items()]

    def spread(self, array: Any, axes: Iterable[Symbol]) -> Array:
        return np.broadcast_to(array, self.shape(axes))


def _check_bounds(memory: Array, offsets: Array, verb: str) -> None:
    if offsets.size and (offsets.min() < 0 or offsets.max() >= memory.size):
        span = f"{offsets.min()} to {offsets.max()}"
        raise KernelMisbehaved(f"out of bounds: {verb} elements {span} of a buffer that has {memory.size}")


def load(memory: Array, offset: Any, active: Any) -> Array:
    """The elements of flat `memory` at `offset`, and zero where not `active`."""
    offset, active = np.broadcast_arrays(offset, active)
    _check_bounds(memory, chosen := offset[active], "loads")
    loaded = np.zeros(offset.shape, memory.dtype)
    loaded[active] = memory[chosen]
    return loaded


def store(memory: Array, offset: Any, active: Any, values: Array, ufunc: Any = None) -> None:
    offset, active, values = np.broadcast_arrays(offset, active, values)
    _check_bounds(memory, chosen := offset[active], "stores")
    if ufunc:
        ufunc.at(memory, chosen, values[active])
    else:
        memory[chosen] = values[active]
