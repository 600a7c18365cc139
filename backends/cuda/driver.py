"""The CUDA driver's C interface, which native launchers link against as well."""

import ctypes
from functools import cache
from typing import Any

import torch

from stepwell.dialects.core.errors import StepwellError

OLDEST = (12, 0)
"""Tensor maps, the ids of contexts and the kernel nodes that we describe came with this version of CUDA."""
FIRST_WITH_PROGRAMMATIC_EDGES = (12, 3)

_OUT_OF_MEMORY = 2


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.cuGraphLaunch.argtypes = ctypes.c_void_p, ctypes.c_void_p
    return loaded


def check(status: int, doing: str) -> None:
    if status:
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(name))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else StepwellError
        raise kind(f"{doing} failed with {(name.value or b'an unknown CUDA error').decode()}")


def call(function: str, *arguments: Any) -> None:
    """Ints are passed in 64 bits, which suits handles, sizes and enums alike."""
    passed = (ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)
    check(getattr(library(), function)(*passed), function)


def create(function: str, *arguments: Any) -> int:
    """Call a function that gives a handle through its first parameter."""
    handle = ctypes.c_uint64()
    call(function, ctypes.byref(handle), *arguments)
    return handle.value


def version() -> tuple[int, int]:
    """The latest CUDA that the driver supports. It is given only cubins, so PTX's version does not matter."""
    number = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def require_supported() -> None:
    if (found := version()) < OLDEST:
        raise StepwellError(
            f"the NVIDIA driver supports CUDA {found[0]}.{found[1]}, and Stepwell needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later. Update the driver."
        )


def has_dependent_launch() -> bool:
    """Any launch may end up in a CUDA graph, where an older driver has no programmatic edges."""
    return version() >= FIRST_WITH_PROGRAMMATIC_EDGES
