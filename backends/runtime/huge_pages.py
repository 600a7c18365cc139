"""Large buffers on a CPU, on huge pages where Linux gives those only to who asks.

malloc maps such a buffer afresh on each call. Faulting it in 4 kB at a time can take longer than filling it.
"""

import ctypes
import sys

import torch

from stepwell.internals.tensors import ALLOCATORS

HUGE_PAGE_BYTES = 2 << 20
LARGE_BYTES = 2 * HUGE_PAGE_BYTES
"""Such a buffer holds a whole huge page wherever it starts."""
_MADV_HUGEPAGE = 14

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def allocate_large(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The advice changes no contents, so it does not matter if Linux refuses it."""
    tensor = ALLOCATORS["cpu"](shape, strides, dtype)
    if _madvise and (size := tensor.nbytes) >= LARGE_BYTES:
        lead = -(start := tensor.data_ptr()) % HUGE_PAGE_BYTES
        length = (size - lead) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        _madvise(ctypes.c_void_p(start + lead), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor
