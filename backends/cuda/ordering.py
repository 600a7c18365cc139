"""Which launches of a segment must wait for which, where so few do that they had better run side by side.

In an optimizer's step, the small kernels then hide behind the large ones. A model's launches stay in one
chain, which starts each kernel early and costs the host less.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import networkx as nx

from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.core.index import evaluate
from stepwell.dialects.core.ir import Value
from stepwell.dialects.host.ops import owner_of

LEAST_WIDTH = 4
"""The launches for each one on the longest path."""
LEAST_BYTES = 256 << 20
"""Moving so many takes several times as long as it takes to start and to join the branches."""

Written = Sequence[Sequence[int]]
"""For each launch, the positions of the buffers that it writes."""


def parallel_edges(segment: Segment, written: Written) -> list[tuple[int, int]] | None:
    """Pairs of launches, the earlier first. None if they should form one chain."""
    buffers = dict.fromkeys(buffer for launch in segment.launches for buffer in launch.buffers)
    if segment.sizes or not all(isinstance(buffer.tensor.span, int) for buffer in buffers):
        return None
    if sum(map(_bytes, buffers)) < LEAST_BYTES:
        return None
    # What the data itself needs is cheap to find, and rules most segments out.
    if not _is_wide(_hazards(segment, written, lambda b: [b if b in segment.parts else owner_of(b)])):
        return None
    starts = sorted({evaluate(part.offset, {}) for part in segment.parts.values()})

    def places(buffer: Value) -> list[Hashable]:
        """Two parts of an arena overlap if one holds the other's start."""
        if (part := segment.parts.get(buffer)) and owner_of(buffer) is segment.arena:
            first = evaluate(part.offset, {})
            return [start for start in starts if first <= start < first + _bytes(buffer)]
        return [owner_of(buffer)]

    graph = _hazards(segment, written, places)
    return sorted(nx.transitive_reduction(graph).edges) if _is_wide(graph) else None


def _bytes(buffer: Value) -> int:
    return int(evaluate(buffer.tensor.span, {})) * buffer.dtype.bytes


def _is_wide(graph: "nx.DiGraph[int]") -> bool:
    return LEAST_WIDTH * len(list(nx.topological_generations(graph))) <= len(graph)


def _hazards(
    segment: Segment, written: Written, places: Callable[[Value], Iterable[Hashable]]
) -> "nx.DiGraph[int]":
    graph: nx.DiGraph[int] = nx.DiGraph()
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    for now, (launch, positions) in enumerate(zip(segment.launches, written, strict=True)):
        graph.add_node(now)
        for position, buffer in enumerate(launch.buffers):
            for place in places(buffer):
                earlier = [writer.get(place, now)]
                if position in positions:
                    earlier += readers.pop(place, ())
                    writer[place] = now
                else:
                    readers[place].append(now)
                graph.add_edges_from((other, now) for other in earlier if other != now)
    return graph
