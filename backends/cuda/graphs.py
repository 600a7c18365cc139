"""The CUDA graphs of one segment, and when a call is worth one.

A graph holds addresses and no memory. torch's allocator gives a loop the same addresses on each turn, so
a graph for each frame that recurs makes most calls one lookup and one launch.
"""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from stepwell.backends.cuda import driver

MOST_GRAPHS = 128
"""One segment may serve every layer of a model."""
MOST_REMEMBERED = 512
STALE_AFTER_CALLS = 4096

_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a CUgraphEdgeData

Sizes = tuple[int, ...]


class Graph:
    def __init__(self, sizes: Sizes, nodes: Any) -> None:
        self.sizes, self.nodes, self.last_call = sizes, nodes, 0
        self.recording = driver.create("cuGraphCreate", 0)
        self.executable = 0
        weakref.finalize(self, driver.call, "cuGraphDestroy", self.recording).atexit = False

    def instantiate(self, edges: Iterable[tuple[int, int, bool]]) -> None:
        """An edge has two nodes' handles, and says whether the later may start before the earlier ends."""
        for earlier, later, is_programmatic in edges:
            ends = (ctypes.byref(ctypes.c_uint64(handle)) for handle in (earlier, later))
            if is_programmatic:
                driver.call("cuGraphAddDependencies_v2", self.recording, *ends, _PROGRAMMATIC_EDGE, 1)
            else:
                driver.call("cuGraphAddDependencies", self.recording, *ends, 1)
        self.executable = driver.create("cuGraphInstantiateWithFlags", self.recording, 0)
        weakref.finalize(self, driver.call, "cuGraphExecDestroy", self.executable).atexit = False


class GraphCache:
    def __init__(self, new_graph: Callable[[Sizes], Graph]) -> None:
        self._new_graph, self._calls = new_graph, 0
        self._graphs: OrderedDict[bytes, Graph] = OrderedDict()
        self._seen: OrderedDict[Sizes | bytes, None] = OrderedDict()

    def find(self, frame: bytes) -> Graph | None:
        """The graph that has exactly these sizes and addresses."""
        self._calls += 1
        if graph := self._graphs.get(frame):
            self._graphs.move_to_end(frame)
            graph.last_call = self._calls
        return graph

    def take(self, sizes: Sizes, frame: bytes) -> Graph | None:
        """A graph to record or to update, or None if launching is cheaper.

        It leaves the cache until it is `put` back, so one that fails half way is not used again.
        """
        sizes_recur, frame_recurs = self._recurs(sizes), self._recurs(frame)
        if not sizes_recur:
            return None
        if len(self._graphs) >= MOST_GRAPHS:
            oldest = next(iter(self._graphs))
            if self._graphs[oldest].last_call + STALE_AFTER_CALLS < self._calls:
                del self._graphs[oldest]
        alike = next((key for key in reversed(self._graphs) if self._graphs[key].sizes == sizes), None)
        if len(self._graphs) < MOST_GRAPHS and (frame_recurs or alike is None):
            return self._new_graph(sizes)
        return None if alike is None else self._graphs.pop(alike)

    def put(self, frame: bytes, graph: Graph) -> None:
        self._graphs[frame], graph.last_call = graph, self._calls

    def _recurs(self, key: Sizes | bytes) -> bool:
        seen = key in self._seen
        self._seen[key] = None
        self._seen.move_to_end(key)
        if len(self._seen) > MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return seen
