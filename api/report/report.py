"""The report's public face."""

import os
from typing import Any

import networkx as nx

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.printer import as_file
from stepwell.lowering.pipeline import passes_of
from stepwell.lowering.settings import LEVELS
from stepwell.report.findings import Findings
from stepwell.report.page import save
from stepwell.report.recording import levels_of
from stepwell.report.tables import as_html, as_text


class Report(Findings):
    """What some compilations made, and why. Sizes that are dynamic count as they were when traced."""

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
        save(self, self._recording, path)

    def __repr__(self) -> str:
        return as_text(self, self._recording.targets)

    def _repr_html_(self) -> str:
        return as_html(self, self._recording.targets)
