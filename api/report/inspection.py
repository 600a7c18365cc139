"""Tracing a call, and lowering its graphs for a target that need not be here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from stepwell.arguments import check_call
from stepwell.backends.compile.driver import Executable, compile_module, interpret_module, lower_module
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.frontend.backend import make_backend
from stepwell.frontend.diagnostics.crashes import leaving_ir_on_crash
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.options import Options
from stepwell.internals.dynamo import keeping_traced_frames, tracing_once
from stepwell.lowering.settings import EMULATORS, TARGETS, Settings
from stepwell.report.dynamo import DynamoLog
from stepwell.report.recording import Recording
from stepwell.report.report import Report
from stepwell.report.timing import Stopwatch


class _RunAnywhere(Options):
    """Traces for its target, and runs on whatever device has the tensors."""

    def settings(self, device: torch.device) -> Settings:
        return Options(**{**vars(self), "target": "auto"}).settings(device)


def inspect_call(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
    target: str,
    options: Mapping[str, Any] | None,
    measure: bool,
) -> Report:
    check_call(fn, args)
    if target not in TARGETS:
        raise StepwellError(f"{target!r} is not a target; choose from {', '.join(map(repr, TARGETS))}")
    parsed = Options.parse(None, options)
    if parsed.target not in ("auto", target):
        raise StepwellError(
            f"the options ask for the target {parsed.target!r}, so pass target={parsed.target!r} too"
        )
    if measure and target in EMULATORS:
        raise StepwellError("the emulator cannot be timed; pass the target that the tensors' device runs")
    recording = Recording(target)
    recording.dynamo, recording.stopwatch = DynamoLog(), Stopwatch() if measure else None
    timed_targets = set[str]()

    def compile_graph(imported: Imported, settings: Settings) -> Executable:
        lowered, wanted = (
            Module(*(op.clone({}) for op in imported.module)),
            settings if measure else parsed.settings_for(target),
        )
        with leaving_ir_on_crash(lowered, wanted), recording.recorder(lowered, wanted) as recorder:
            lower_module(lowered, wanted, recorder)
        recording.fallbacks += imported.fallbacks
        if recording.stopwatch:
            timed_targets.add(settings.target)
            return recording.stopwatch.compile(imported.module, replace(settings, autotune=False))
        # The code after a graph break may depend on this graph's results.
        if imported.device.type == "cpu":
            return interpret_module(imported.module)
        return compile_module(imported.module, replace(settings, schedules={}))

    backend = make_backend(
        (Options if measure else _RunAnywhere)(**{**vars(parsed), "target": target}), compile_graph
    )
    with tracing_once(), keeping_traced_frames():
        torch.compile(fn, backend=backend, dynamic=False)(*args, **kwargs)
        recording.dynamo.catch_up()
    if timed_targets and target not in timed_targets:
        raise StepwellError(f"the target {target!r} cannot run on cpu, where the tensors are; move them")
    report = Report(recording)
    if unknown := sorted(parsed.schedules.keys() - {kernel.name for kernel in report.kernels}):
        names = ", ".join(kernel.name for kernel in report.kernels)
        raise StepwellError(f"the option 'schedules' names {', '.join(unknown)}, and the kernels are {names}")
    return report
