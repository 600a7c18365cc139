"""All that the page shows, as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from stepwell.dialects.core.printer import as_file
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.report.findings import Findings
from stepwell.report.page.panes import panes_of
from stepwell.report.recorder import Recorder
from stepwell.report.recording import Recording
from stepwell.report.records import Kernel
from stepwell.report.tables import NOTHING_COMPILED, scratch_bytes

_PROPERTIES = ("registers", "spills", "tile", "lost_seconds")


def _kernel(kernel: Kernel, recording: Recording) -> dict[str, Any]:
    gpu = next(graph.gpu for graph in recording.graphs if kernel.name in graph.kernels)
    names = [*(name for name in vars(kernel) if not name.startswith("_")), *_PROPERTIES]
    return {name: getattr(kernel, name) for name in names} | {
        "candidates": list(map(asdict, kernel.candidates)),
        "splits": list(map(asdict, kernel.splits)),
        "cores": gpu.multiprocessors if gpu and kernel.schedule["target"] != "cpu" else host_cpu().cores,
    }


def _graph(graph: Recorder) -> dict[str, Any]:
    """Launches go by their positions in the program."""
    return {
        "name": graph.name,
        "nodes": [fields for _, fields in graph.dataflow.nodes(data=True)],
        "edges": [
            (first[1], second[1], held["buffers"]) for first, second, held in graph.dataflow.edges(data=True)
        ],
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
        "preamble": as_file([]) + "\n",
        "panes": [vars(pane) for pane in panes],
        "locations": locations,
        "kernels": [_kernel(kernel, recording) for kernel in report.kernels],
        "graphs": list(map(_graph, recording.graphs)),
        "steps": steps,
        "fusions": list(map(asdict, report.fusions)),
        "separations": list(map(asdict, report.separations)),
        "buffers": list(map(asdict, report.buffers)),
        "scratch": scratch_bytes(report),
        "events": fallbacks
        + [{"kind": kind, **asdict(event)} for kind, each in events.items() for event in each],
    }
