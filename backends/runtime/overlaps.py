"""Whether tensors share memory, judged by their addresses."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from stepwell.dialects.core.arrays import span_of


def extent(x: Tensor) -> tuple[int, int]:
    start = x.data_ptr()
    return start, start + (x.nbytes if x.is_contiguous() else span_of(x) * x.itemsize)


def overlap(first: Tensor, second: Tensor | None) -> bool:
    """Whether any byte belongs to both. NumPy solves that from the addresses, and reads no memory."""
    if second is None:
        return False
    (start, end), (other_start, other_end) = extent(first), extent(second)
    if max(start, other_start) >= min(end, other_end):
        return False

    def outline(x: Tensor) -> Any:
        strides = tuple(stride * x.itemsize for stride in x.stride())
        where = {"data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": strides}
        interface = {"version": 3, "typestr": f"|V{x.itemsize}", **where}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(outline(first), outline(second)))


def lie_apart(tensors: Sequence[Tensor]) -> bool:
    reached = 0
    for start, end in sorted(map(extent, tensors)):
        if start < min(reached, end):
            return False
        reached = max(reached, end)
    return True
