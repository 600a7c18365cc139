"""What compiled code holds on to, and how it launches."""

import ctypes
import gc
from contextlib import contextmanager
from unittest import mock

import torch

from stepwell.backends.cuda import driver


def tensor_bytes(device):
    """The memory that live tensors take. The CPU's allocator keeps no count, so they are looked for."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    storages = (x.untyped_storage() for x in tensors if torch._C._has_storage(x) and x.is_cpu)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


class _MallocInfo(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in names.split()]


def heap_bytes():
    """What malloc has handed out. Resident memory also counts the holes that earlier tests have left."""
    info = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))()
    return info.uordblks + info.hblkhd


@contextmanager
def graph_launches():
    """A mock whose `call_count` is the number of CUDA graphs that Stepwell has launched."""
    library = driver.library()
    with mock.patch.object(library, "cuGraphLaunch", wraps=library.cuGraphLaunch) as launches:
        yield launches
