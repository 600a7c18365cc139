"""All that the page shows, as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import networkx as nx

from stepwell.report.findings import Findings
from stepwell.report.page.panes import panes_of
from stepwell.report.recording import Recording
from stepwell.report.records import Kernel
from stepwell.report.tables import NOTHING_COMPILED, scratch_bytes


def _kernel(kernel: Kernel) -> dict[str, Any]:
    public = {name: held for name, held in vars(kernel).items() if not name.startswith("_")}
    return public | {"registers": kernel.registers, "spills": kernel.spills}


def _picture(dataflow: "nx.DiGraph[tuple[str, int]]") -> dict[str, Any]:
    """Each node stands just above its first user, so work on weights does not pile up at the top."""
    rank = {node: n for n, nodes in enumerate(nx.topological_generations(dataflow)) for node in nodes}
    for node in reversed(list(dataflow)):
        rank[node] = min((rank[user] - 1 for user in dataflow[node]), default=rank[node])
    return {
        "nodes": [{**fields, "rank": rank[node]} for node, fields in dataflow.nodes(data=True)],
        "edges": [(edge[0][1], edge[1][1], dataflow.edges[edge]["type"]) for edge in dataflow.edges],
    }


def contents(report: Findings, recording: Recording, diffs: Sequence[str]) -> dict[str, Any]:
    panes, locations = panes_of(recording)
    steps = [
        {"graph": step.graph, "level": step.level, "name": step.name, "seconds": step.seconds}
        | {"added": diff.count("\n+"), "removed": diff.count("\n-")}
        for step, diff in zip(report.steps, diffs, strict=True)
    ]
    events = {
        "Graph break": report.graph_breaks,
        "Recompile": report.recompiles,
        "Left in eager": report.eager_frames,
    }
    fallbacks = [
        {"kind": "Fallback", "source": f.source, "reason": f"{f.op}: {f.reason}"} for f in report.fallbacks
    ]
    return {
        "targets": recording.targets,
        "notice": "" if report.graphs else NOTHING_COMPILED,
        "panes": [vars(pane) for pane in panes],
        "locations": locations,
        "kernels": list(map(_kernel, report.kernels)),
        "graphs": [{"name": graph.name, **_picture(graph.dataflow)} for graph in recording.graphs],
        "steps": steps,
        "fusions": list(map(asdict, report.fusions)),
        "buffers": list(map(asdict, report.buffers)),
        "scratch": scratch_bytes(report),
        "events": fallbacks
        + [{"kind": kind, **asdict(event)} for kind, each in events.items() for event in each],
    }
