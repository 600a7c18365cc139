"""Running a segment on torch's current stream: launch by launch, or as a CUDA graph once sizes repeat."""

import ctypes
import itertools
import struct
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.cuda import driver, launcher
from stepwell.backends.cuda.launcher import Mode
from stepwell.backends.cuda.toolchain import LoadedKernel
from stepwell.backends.llvm import machine
from stepwell.backends.segment import SEGMENT_SYMBOL, Segment
from stepwell.dialects.core.arrays import span_of
from stepwell.dialects.core.index import evaluate

MOST_GRAPHS = 8
"""For one segment. Each holds an arena."""
MOST_SIZES_REMEMBERED = 256
FEWEST_LAUNCHES_FOR_A_GRAPH = 3

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])

_context = struct.Struct("2Q").pack


@cache
def _primary_context(device: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(driver.create("cuDevicePrimaryCtxRetain", device))


@cache
def _load(binary: Binary, name: str, device: int) -> LoadedKernel:
    kernel = LoadedKernel(binary.cubin, name, device)
    driver.call("cuFuncSetAttribute", kernel.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
    return kernel


class _Graph:
    """A segment recorded for some sizes and one stream. It owns its arena, and no input or output."""

    def __init__(self, arena: torch.Tensor, nodes: Any) -> None:
        self.arena, self.nodes = arena, nodes
        self.recording = driver.create("cuGraphCreate", 0)
        self.executable = 0
        weakref.finalize(self, driver.call, "cuGraphDestroy", self.recording).atexit = False

    def instantiate(self, chain: list[tuple[int, bool]]) -> None:
        """`chain` has each node's handle, and whether it may start before the one ahead of it ends."""
        for (earlier, _), (later, early) in itertools.pairwise(chain):
            ends = (ctypes.byref(ctypes.c_uint64(handle)) for handle in (earlier, later))
            driver.call(
                "cuGraphAddDependencies_v2", self.recording, *ends, _PROGRAMMATIC_EDGE if early else None, 1
            )
        self.executable = driver.create("cuGraphInstantiateWithFlags", self.recording, 0)
        weakref.finalize(self, driver.call, "cuGraphExecDestroy", self.executable).atexit = False


class CudaSegment:
    def __init__(self, segment: Segment, binaries: Mapping[str, Binary], device: torch.device) -> None:
        self.segment = segment
        self.device = torch.cuda.current_device() if device.index is None else device.index
        launched = [(launch, binaries[launch.kernel]) for launch in segment.launches]
        aligned = {launch.buffers[n] for launch, binary in launched for n in binary.aligned}
        written = {launch.buffers[n] for launch, binary in launched for n in binary.written}
        self.aligned = {n: buffer in written for n, buffer in enumerate(segment.buffers) if buffer in aligned}
        """For each buffer that must be aligned, whether it is written."""
        self.starts_early = [binary.starts_early for _, binary in launched]
        *self.node_starts, words = itertools.accumulate(map(launcher.node_words, segment.launches), initial=0)
        self.nodes = (ctypes.c_uint64 * words)()
        with torch.cuda.device(self.device):
            driver.call("cuCtxSetCurrent", _primary_context(self.device))
            for start, (launch, binary) in zip(self.node_starts, launched, strict=True):
                self.nodes[start + launcher.FUNCTION] = _load(binary, launch.kernel, self.device).function
        own = machine.compile_glue(launcher.emit_segment(segment, [segment.buffers[n] for n in self.aligned]))
        imports = {
            name: machine.address_of(getattr(driver.library(), name)) for name in launcher.DRIVER_FUNCTIONS
        }
        launchers = dict.fromkeys(binary.host_code for _, binary in launched)
        self.library = machine.Library([own, *launchers], imports, [SEGMENT_SYMBOL])
        self.native = self.library.function(SEGMENT_SYMBOL, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
        self.pack = struct.Struct(f"{segment.frame_words}q").pack
        self.seen: OrderedDict[object, None] = OrderedDict()
        self.graphs: OrderedDict[object, _Graph] = OrderedDict()
        self.lock = threading.Lock()

    def __call__(self, sizes: tuple[int, ...], tensors: Sequence[Any]) -> None:
        if torch.cuda.current_device() != self.device:
            with torch.cuda.device(self.device):
                return self(sizes, tensors)
        # A thread that has only used cached allocations has no context yet.
        driver.library().cuCtxSetCurrent(_primary_context(self.device))
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        words = (*sizes, *map(torch.Tensor.data_ptr, tensors))
        with self.lock:
            if self._repeats(key := (sizes, stream)):
                status = self._replay(key, words)
            else:
                arena = self._arena(sizes)
                status = self.native(
                    self.pack(*words, arena.data_ptr()), _context(Mode.LAUNCH, stream), self.nodes
                )
        if status == launcher.MISALIGNED:
            return self._realigned(sizes, tensors)
        return driver.check(status, "launching a kernel")

    def _arena(self, sizes: tuple[int, ...]) -> torch.Tensor:
        size = evaluate(self.segment.arena_bytes, dict(zip(self.segment.sizes, sizes, strict=True)))
        return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", self.device))

    def _repeats(self, key: object) -> bool:
        if len(self.node_starts) < FEWEST_LAUNCHES_FOR_A_GRAPH or torch.cuda.is_current_stream_capturing():
            return False
        if key in self.graphs or key in self.seen:
            return True
        self.seen[key] = None
        if len(self.seen) > MOST_SIZES_REMEMBERED:
            self.seen.popitem(last=False)
        return False

    def _replay(self, key: tuple[tuple[int, ...], int], words: tuple[int, ...]) -> int:
        """A graph leaves the cache while it changes, so that one that fails half way is not used again."""
        sizes, stream = key
        graph = self.graphs.pop(key, None) or _Graph(
            self._arena(sizes), type(self.nodes).from_buffer_copy(self.nodes)
        )
        context = (
            _context(Mode.UPDATE, graph.executable)
            if graph.executable
            else _context(Mode.RECORD, graph.recording)
        )
        status: int = self.native(self.pack(*words, graph.arena.data_ptr()), context, graph.nodes)
        if status == 0 and not graph.executable:
            handles = (graph.nodes[start + launcher.HANDLE] for start in self.node_starts)
            graph.instantiate([node for node in zip(handles, self.starts_early, strict=True) if node[0]])
            self.seen.pop(key, None)
        if status in (0, launcher.MISALIGNED):
            self.graphs[key] = graph
        if len(self.graphs) > MOST_GRAPHS:
            self.graphs.popitem(last=False)
        return status or driver.library().cuGraphLaunch(
            ctypes.c_void_p(graph.executable), ctypes.c_void_p(stream)
        )

    def _realigned(self, sizes: tuple[int, ...], tensors: Sequence[Any]) -> None:
        """Run on copies of the memory that is not aligned. Dynamo reuses a graph for any storage offset."""
        copies, changed = list(tensors), []
        for n, written in self.aligned.items():
            if (tensor := tensors[n].detach()).data_ptr() % 16:
                copies[n] = (
                    tensor.as_strided([span_of(tensor)], [1])
                    .clone()
                    .as_strided(tensor.shape, tensor.stride())
                )
                changed += [n] * written
        self(sizes, copies)
        for n in changed:
            tensors[n].data.copy_(copies[n])
