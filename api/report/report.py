"""The report's public face."""

import os
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx

from stepwell.backends.cuda.resources import Resources, can_assemble
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.printer import as_file
from stepwell.lowering.pipeline import passes_of
from stepwell.lowering.settings import LEVELS
from stepwell.report.recording import Recording, levels_of
from stepwell.report.records import Buffer, Event, Fusion, Kernel, Step

if TYPE_CHECKING:
    from stepwell.frontend.importer.fallback import Fallback


class Report:
    """What some compilations made, and why. Sizes that are dynamic count as they were when traced."""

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
        return tuple(self._kernel(name, count) for name, count in launches.items())

    def _kernel(self, name: str, launches: int) -> Kernel:
        graphs = [graph for graph in self._recording.graphs if name in graph.kernels]
        every, stopwatch = [graph.kernels[name] for graph in graphs], self._recording.stopwatch
        cost, seconds = every[0].cost, stopwatch.seconds.get(name) if stopwatch else None
        return Kernel(
            name,
            launches,
            every[0].schedule,
            cost.bytes,
            cost.flops,
            tuple(dict.fromkeys(operator for facts in every for operator in facts.operators)),
            tuple(dict.fromkeys(source for facts in every for source in facts.sources)),
            name in graphs[0].cached,
            seconds,
            stopwatch.roofline(name, cost) if stopwatch and seconds and cost.bytes else None,
            partial(self._resources, name, every[0].schedule["target"]),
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
        return tuple(fusion for graph in self._recording.graphs for fusion in graph.fusions)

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

    def ir(
        self, level: str, *, before: str | None = None, after: str | None = None, sources: bool = False
    ) -> str:
        """The text at the end of "graph", "loop", "gpu", "llvm" or "ptx". The CPU has "cpu" and no "ptx".

        `before` or `after` name one of the level's steps instead. `sources` adds to the text at the end a
        comment on each line, which says where in the Python it came from.
        """
        if before is None and after is None:
            return self._recording.text(level, sources)
        self._recording.require_level(level)
        if sources or (before is not None and after is not None):
            raise StepwellError("pass only one of before, after and sources")
        steps = [step for step in self.steps if step.level == level]
        if not (chosen := [step for step in steps if step.name in (before, after)]):
            names = ", ".join(dict.fromkeys(repr(step.name) for step in steps)) or "none"
            raise StepwellError(
                f"{before or after!r} is not a step of the level {level!r}, which ran {names}"
            )
        snapshots = (step._before if after is None else step._after for step in chosen)
        functions = {label: lines for each in snapshots for label, lines in each.functions.items()}
        return as_file(map("\n".join, functions.values()))

    def networkx(self, nodes: str = "kernels") -> "nx.DiGraph[Any]":
        """A new graph of "kernels" (the launches), "ops" (of the graph dialect) or "passes"."""
        whole: nx.DiGraph[Any] = nx.DiGraph()
        if nodes == "passes":
            for target in self._recording.targets:
                for level in (level for level in LEVELS if level in levels_of(target)):
                    dag = passes_of(level, target).dag()
                    whole.add_nodes_from(((level, name), {"name": name}) for name in dag)
                    whole.add_edges_from(((level, earlier), (level, later)) for earlier, later in dag.edges)
        elif nodes in ("kernels", "ops"):
            for graph in self._recording.graphs:
                whole.update(graph.dataflow if nodes == "kernels" else graph.ops)
        else:
            raise StepwellError(f"{nodes!r} is not a kind of node; choose from 'kernels', 'ops', 'passes'")
        return whole

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no network."""
        from stepwell.report.page import save

        save(self, self._recording, path)

    def __repr__(self) -> str:
        from stepwell.report.tables import as_text

        return as_text(self, self._recording.targets)

    def _repr_html_(self) -> str:
        from stepwell.report.tables import as_html

        return as_html(self, self._recording.targets)
