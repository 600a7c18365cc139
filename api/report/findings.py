"""The lists that a report holds, which its tables and its page present."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from stepwell.backends.cuda.resources import Resources, can_assemble
from stepwell.report.recording import Recording
from stepwell.report.records import Buffer, Event, Fusion, Kernel, Separation, Step

if TYPE_CHECKING:
    from stepwell.frontend.importer.fallback import Fallback
    from stepwell.report.roofline import Rooflines


class Findings:
    """Sizes that are dynamic count as they were when traced."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @property
    def graphs(self) -> tuple[str, ...]:
        """Their names in the IR, which start with "inference", "forward" or "backward"."""
        return tuple(graph.name for graph in self._recording.graphs)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In the order of their first launches."""
        graphs = self._recording.graphs
        launches = sum((graph.launches for graph in graphs), Counter[str]())
        rooflines = self._recording.rooflines()
        return tuple(self._kernel(name, count, rooflines) for name, count in launches.items())

    def _kernel(self, name: str, launches: int, rooflines: "Rooflines | None") -> Kernel:
        graphs = [graph for graph in self._recording.graphs if name in graph.kernels]
        every, stopwatch = [graph.kernels[name] for graph in graphs], self._recording.stopwatch
        cost, seconds = every[0].cost, stopwatch.seconds.get(name) if stopwatch else None
        roofline = rooflines.of(name) if rooflines and seconds and cost.bytes else None
        estimate = next((each.estimate for each in every[0].candidates if each.chosen), None)
        estimated = rooflines.in_seconds(name, estimate) if rooflines and seconds and estimate else None
        splits = (split for graph in graphs for split in graph.decisions.splits.get(name, ()))
        return Kernel(
            name=name,
            launches=launches,
            schedule=every[0].schedule,
            bytes=cost.bytes,
            flops=cost.flops,
            operators=tuple(dict.fromkeys(operator for facts in every for operator in facts.operators)),
            sources=tuple(dict.fromkeys(source for facts in every for source in facts.sources)),
            cached=name in graphs[0].cached,
            seconds=seconds,
            roofline_seconds=roofline.seconds if roofline else None,
            declined=tuple(dict.fromkeys(every[0].declined)),
            candidates=tuple(every[0].candidates),
            splits=tuple(dict.fromkeys(splits)),
            estimated_seconds=estimated,
            bound=roofline.bound if roofline else None,
            _resources=partial(self._resources, name, every[0].schedule["target"]),
        )

    def _resources(self, name: str, target: str) -> Resources | None:
        return self._recording.listing(name).resources if target != "cpu" and can_assemble() else None

    @property
    def fallbacks(self) -> "tuple[Fallback, ...]":
        return tuple(self._recording.fallbacks)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for graph in self._recording.graphs for step in graph.steps)

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        return tuple(fusion for graph in self._recording.graphs for fusion in graph.decisions.fusions)

    @property
    def separations(self) -> tuple[Separation, ...]:
        return tuple(each for graph in self._recording.graphs for each in graph.decisions.separations)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(buffer for graph in self._recording.graphs for buffer in graph.buffers)

    @property
    def graph_breaks(self) -> tuple[Event, ...]:
        return tuple(self._recording.dynamo.graph_breaks if self._recording.dynamo else ())

    @property
    def recompiles(self) -> tuple[Event, ...]:
        return tuple(self._recording.dynamo.recompiles if self._recording.dynamo else ())

    @property
    def eager_frames(self) -> tuple[Event, ...]:
        return tuple(self._recording.dynamo.eager_frames if self._recording.dynamo else ())
