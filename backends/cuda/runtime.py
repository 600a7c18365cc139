"""Running a segment on torch's current stream: launch by launch, or as a CUDA graph once sizes repeat."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache, cached_property
from typing import Any

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.cuda import driver, launcher
from stepwell.backends.cuda.graphs import Graph, GraphCache
from stepwell.backends.cuda.launcher import Mode
from stepwell.backends.cuda.ordering import parallel_edges
from stepwell.backends.llvm import machine
from stepwell.backends.runtime.addresses import address_reader
from stepwell.backends.runtime.segment import SEGMENT_SYMBOL, Segment
from stepwell.dialects.core.arrays import span_of
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.gpu.tma import LONGEST_DIMENSION
from stepwell.internals.tensors import ALLOCATORS, current_stream

FEWEST_LAUNCHES_FOR_A_GRAPH = 3

_context = struct.Struct("2Q").pack
_allocate = ALLOCATORS["cuda"]


@cache
def _primary_context(device: int) -> int:
    return driver.create("cuDevicePrimaryCtxRetain", device)


def _current_context(device: int) -> int | None:
    """None for the device's primary context, and else the id of the one that the caller made current."""
    handle, primary = ctypes.c_uint64(), _primary_context(device)
    driver.library().cuCtxGetCurrent(ctypes.byref(handle))
    if handle.value == primary:
        return None
    if not handle.value:  # A thread that has only used cached allocations has none yet.
        driver.call("cuCtxSetCurrent", primary)
        return None
    identity = ctypes.c_uint64()  # A later context may get the same handle, but never the same id.
    driver.call("cuCtxGetId", handle, ctypes.byref(identity))
    return identity.value


@cache
def _load(binary: Binary, name: str, device: int, context: int | None) -> int:
    """Into the current context, which the arguments name. Numba's loader costs two seconds of imports."""
    module = driver.create("cuModuleLoadData", binary.cubin)
    function = driver.create("cuModuleGetFunction", module, name.encode())
    driver.call("cuFuncSetAttribute", function, launcher.MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
    return function


class CudaSegment:
    """Its device must be the current one when it is called."""

    def __init__(self, segment: Segment, binaries: Mapping[str, Binary], device: torch.device) -> None:
        driver.require_supported()
        self.segment = segment
        self.device = torch.cuda.current_device() if device.index is None else device.index
        self.launched = launched = [(launch, binaries[launch.kernel]) for launch in segment.launches]
        aligned = {segment.whole_of(launch.buffers[n]) for launch, binary in launched for n in binary.aligned}
        written = {segment.whole_of(launch.buffers[n]) for launch, binary in launched for n in binary.written}
        self.aligned = {n: buffer in written for n, buffer in enumerate(segment.buffers) if buffer in aligned}
        """For each buffer that must be aligned, whether it is written."""
        dependent_launch = driver.has_dependent_launch()
        self.is_dependent = [dependent_launch and binary.is_dependent for _, binary in launched]
        *self.node_starts, self.words = itertools.accumulate(
            map(launcher.node_words, segment.launches), initial=0
        )
        self.nodes = nodes = dict[int | None, Any]()
        """By context, since a function belongs to the one that it was loaded into."""
        with torch.cuda.device(self.device):
            self._nodes_in(_current_context(self.device))
        own = machine.compile_glue(
            launcher.emit_segment(
                segment, [segment.buffers[n] for n in self.aligned], self.node_starts, dependent_launch
            )
        )
        imports = {
            name: machine.address_of(getattr(driver.library(), name)) for name in launcher.DRIVER_FUNCTIONS
        }
        launchers = dict.fromkeys(binary.host_code for _, binary in launched)
        self.library = machine.Library([own, *launchers], imports, [SEGMENT_SYMBOL])
        self.native = self.library.function(SEGMENT_SYMBOL, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
        self.pack, self.addresses = struct.Struct(f"{len(segment.sizes)}q").pack, address_reader()
        self.graphs = GraphCache(lambda sizes: Graph(sizes, copy(nodes[None])))
        self.is_worth_a_graph = len(launched) >= FEWEST_LAUNCHES_FOR_A_GRAPH
        self.lock = threading.Lock()

    def __call__(self, sizes: tuple[int, ...], tensors: Sequence[Any]) -> None:
        stream, launch = current_stream(self.device), driver.library().cuGraphLaunch
        arena = _allocate(self.segment.arena_size(sizes), (1,), torch.uint8)
        frame = self.pack(*sizes) + self.addresses((*tensors, arena))
        context = _current_context(self.device)
        # A graph would outlive a context of the caller's. The default stream cannot be captured.
        may_replay = (
            self.is_worth_a_graph
            and context is None
            and not (stream and torch.cuda.is_current_stream_capturing())
        )
        with self.lock:
            if may_replay and (graph := self.graphs.find(frame)):
                status = launch(graph.executable, stream)
            else:
                nodes = self._nodes_in(context)
                if may_replay and (graph := self.graphs.take(sizes, frame)):
                    status = self._point_at(graph, frame) or launch(graph.executable, stream)
                else:
                    status = self.native(frame, _context(Mode.LAUNCH, stream), nodes)
        if status == launcher.MISALIGNED:
            self._realigned(sizes, tensors)
        elif status == launcher.TOO_LONG_FOR_TMA:
            raise StepwellError(
                f"a dynamic size makes a tensor longer than the {LONGEST_DIMENSION} elements that TMA "
                "can address along one dimension; compile with dynamic=False, which avoids TMA there"
            )
        elif status:
            driver.check(status, "launching a kernel")

    def _nodes_in(self, context: int | None) -> Any:
        """The context must be the current one."""
        if context not in self.nodes:
            nodes = (ctypes.c_uint64 * self.words)()
            for start, (launch, binary) in zip(self.node_starts, self.launched, strict=True):
                nodes[start + launcher.FUNCTION] = _load(binary, launch.kernel, self.device, context)
            self.nodes[context] = nodes
        return self.nodes[context]

    def _point_at(self, graph: Graph, frame: bytes) -> int:
        """Record the graph, or update the nodes whose arguments differ."""
        context = (Mode.UPDATE, graph.executable) if graph.executable else (Mode.RECORD, graph.recording)
        status: int = self.native(frame, _context(*context), graph.nodes)
        if status == 0:
            if not graph.executable:
                graph.instantiate(self._edges([graph.nodes[n + launcher.HANDLE] for n in self.node_starts]))
            self.graphs.put(frame, graph)
        return status

    @cached_property
    def _parallel_edges(self) -> list[tuple[int, int]] | None:
        return parallel_edges(self.segment, [binary.written for _, binary in self.launched])

    def _edges(self, handles: list[int]) -> list[tuple[int, int, bool]]:
        """A launch without blocks has no handle."""
        if all(handles) and self._parallel_edges is not None:
            return [(handles[earlier], handles[later], False) for earlier, later in self._parallel_edges]
        chain = [node for node in zip(handles, self.is_dependent, strict=True) if node[0]]
        return [(earlier, *later) for (earlier, _), later in itertools.pairwise(chain)]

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
                if written:
                    changed.append(n)
        self(sizes, copies)
        for n in changed:
            tensors[n].data.copy_(copies[n])
