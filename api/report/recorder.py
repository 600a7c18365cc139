"""Watching one graph go down the levels, and keeping what a report will tell of it."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import networkx as nx

from stepwell.dialects.core.ancestry import adopt_orphans
from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.origins import Origin
from stepwell.dialects.core.printer import lines_of
from stepwell.dialects.core.remarks import Remark, listening
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.host.ops import Launch, Program
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.tile.ops import Kernel as TileKernel
from stepwell.lowering.settings import Observer, Settings, gpu_of
from stepwell.report.costs import Cost, cost_of
from stepwell.report.decisions import Decisions
from stepwell.report.plans import Plan
from stepwell.report.records import Buffer, Candidate, Step
from stepwell.report.schedules import candidates
from stepwell.report.snapshots import Camera, Snapshot, label_of
from stepwell.report.work import location, locations, operators, work_in


class Row(NamedTuple):
    """A line of a level's last text. Whatever is made of its op descends from `mark`."""

    text: str
    mark: Origin | None


@dataclass
class KernelFacts:
    schedule: dict[str, Any]
    cost: Cost
    operators: list[str]
    sources: list[str]
    candidates: list[Candidate] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)


class Recorder(Observer):
    reads_code = False

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.gpu = settings.gpu or gpu_of(settings.target)
        self.steps: list[Step] = []
        self.decisions = Decisions(name)
        self.rows: dict[str, dict[str, list[Row]]] = {}
        """For each level, the last lines of each function by its label."""
        self.kernels: dict[str, KernelFacts] = {}
        self.tiled_kernels: list[str] = []
        self.launches = Counter[str]()
        self.cached: set[str] = set()
        self.buffers: list[Buffer] = []
        self.dataflow: nx.DiGraph[tuple[str, int]] = nx.DiGraph()
        self.ops: nx.DiGraph[tuple[str, int]] = nx.DiGraph()
        self._camera: Camera | None = Camera()
        self._step, self._seconds = "", 0.0

    @contextmanager
    def around(self, level: str, step: str, module: Module) -> Iterator[None]:
        if step == "lower":
            self._close("graph" if level == "loop" else "loop", module)
        elif not self.steps and step != "import" and self._camera:
            self._camera.take(module)
        self._step, self._seconds = step, -time.perf_counter()
        with listening(self._remarked):
            yield
        self._seconds += time.perf_counter()
        if level == "machine":
            self.steps.append(Step(self.name, level, step, self._seconds, Snapshot(), Snapshot()))

    def changed(self, level: str, step: str, module: Module) -> None:
        assert self._camera is not None
        if level == "loop":
            self.decisions.note_new_nests(step, module)
        before = self._camera.latest
        self.steps.append(Step(self.name, level, step, self._seconds, before, self._camera.take(module)))

    def finish(self, module: Module) -> None:
        if "loop" not in self.rows:
            self._close("loop", module)
        self._close("tile", module)
        self.tiled_kernels = [op.label for op in module if isinstance(op, TileKernel)]
        self._camera = None

    def _remarked(self, remark: Remark) -> None:
        started = time.perf_counter()
        if remark.topic == "cached":
            self.cached.update(map(label_of, remark.ops if self._step == "code" else ()))
        elif remark.topic == "declined":
            # These two steps lower copies of kernels, which the report's own lowering repeats.
            facts = self.kernels.get(label_of(remark.ops[0]))
            if facts and self._step not in ("code", "autotune"):
                facts.declined.append(remark.reason)
        elif remark.topic != "estimated":
            self.decisions.note(self._step, remark)
        self._seconds -= time.perf_counter() - started

    def _close(self, level: str, module: Module) -> None:
        """Keep a level's last text, and mark its ops so that those below lead back to their lines."""
        for function in module:
            if function.region is not None:
                adopt_orphans(function.region)
        if level == "graph":
            self._note_ops(module.find(Func))
        if level == "loop":
            self._note_program(module)
        self.rows[level] = {label_of(op): [self._marked(*line) for line in lines_of(op)] for op in module}

    def _marked(self, text: str, op: Op | None) -> Row:
        if op is not None:
            op.origin = Origin((op.origin,))
        return Row(text, op.origin if op else None)

    def _note_ops(self, functions: Iterable[Func]) -> None:
        for function in functions:
            nodes: dict[Op | None, tuple[str, int]] = {}
            for op in function.body:
                nodes[op] = node = (function.label, len(nodes))
                self.ops.add_node(node, name=op.name, source=location(op.origin))
                for x in op.operands:
                    if x.op is not None:
                        self.ops.add_edge(nodes[x.op], node, type=str(x.type))

    def _note_program(self, module: Module) -> None:
        kernels = {op.label: op for op in module if isinstance(op, Kernel)}
        for label, kernel in kernels.items():
            schedule = asdict(kernel.schedule) if kernel.schedule else {}
            facts = KernelFacts(schedule, cost_of(kernel), operators(kernel), locations(work_in(kernel)))
            facts.candidates += candidates(kernel, None if schedule.get("target") == "cpu" else self.gpu)
            self.kernels[label] = facts
        for tiled in module.find(TileKernel):  # It came from a file, and its tiles no longer tell its cost.
            self.kernels[tiled.label] = KernelFacts(
                asdict(tiled.schedule), Cost(0, 0, DType.F32, False), [], []
            )
        for program in module.find(Program):
            self.launches.update(launch.kernel for launch in program.body.find(Launch))
            plan = Plan(program, kernels)
            self.buffers += plan.buffers()
            self.dataflow.update(plan.dataflow())
            self.decisions.conclude(plan)
